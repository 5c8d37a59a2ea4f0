"""The tracker node's output topics, and their messages."""

from array import array

import numpy as np
from rclpy.node import Node
from sensor_msgs.msg import Image, PointCloud2, PointField
from std_msgs.msg import Header
from stir_msgs.msg import Latency, Region, Regions, TrackedPoints, Trajectories, Trajectory

from stir_tracking.frames import Array, Frame
from stir_tracking.outputs.overlay import OverlayOutline, Trail, TrailBuffer, draw_outlines, draw_tracks
from stir_tracking.regions import SURFACE, RegionMeasurement
from stir_tracking.ros.messages.convert import from_nanoseconds, to_image_message, to_point_messages
from stir_tracking.ros.messages.tracks import serialize_tracks
from stir_tracking.ros.tracker.live_tracker import LiveTracker
from stir_tracking.settings import TrackerNodeSettings
from stir_tracking.tracks import LOST, Tracks, encode_states, select_rows

_CLOUD_FIELDS = [
    PointField(name=name, offset=4 * index, datatype=PointField.FLOAT32 if index < 3 else PointField.UINT32, count=1)
    for index, name in enumerate(("x", "y", "z", "id", "state"))
]
_REGION_FLOAT_FIELDS = [
    name for name, type_name in Region.get_fields_and_field_types().items() if type_name == "double"
]


class TrackerPublishers:
    def __init__(self, node: Node, live_tracker: LiveTracker, settings: TrackerNodeSettings) -> None:
        self._clock = node.get_clock()
        self._live_tracker = live_tracker
        self._tracks_publisher = node.create_publisher(TrackedPoints, "tracks", 10)
        self._trajectories_publisher = node.create_publisher(Trajectories, "trajectories", 10)
        self._regions_publisher = node.create_publisher(Regions, "regions", 10)
        self._cloud_publisher = node.create_publisher(PointCloud2, "cloud", 10)
        self._overlay_publisher = node.create_publisher(Image, "overlay", 1)
        self.apply_settings(settings)

    def apply_settings(self, settings: TrackerNodeSettings) -> None:
        """Also clears the trajectories."""
        self._trails = TrailBuffer(settings.trajectory_length)

    def publish(self, frame: Frame, tracks: Tracks, header: Header, latency: Latency) -> None:
        """Publish `tracks` first, for low latency, and then the other topics that have subscribers."""
        latency.published = self._clock.now().to_msg()
        self._tracks_publisher.publish(serialize_tracks(tracks, header, latency))

        regions = self._live_tracker.measure_regions()
        if self._regions_publisher.get_subscription_count():
            messages = [_to_region_message(region, seed_ids, tracks) for region, seed_ids in regions]
            self._regions_publisher.publish(Regions(header=header, epoch=tracks.epoch, regions=messages))
        points = self._live_tracker.get_standalone_points()
        self._trails.extend(points)
        if self._trajectories_publisher.get_subscription_count():
            messages = [_to_trajectory_message(trail) for trail in self._trails]
            self._trajectories_publisher.publish(Trajectories(header=header, epoch=tracks.epoch, trajectories=messages))
        if self._cloud_publisher.get_subscription_count():
            self._cloud_publisher.publish(to_cloud_message(tracks, header))
        if self._overlay_publisher.get_subscription_count():
            overlay = draw_tracks(frame.left, points, self._trails)
            draw_outlines(
                overlay, [OverlayOutline(region.name, region.outline, region.image_state) for region, _ in regions]
            )
            self._overlay_publisher.publish(to_image_message(overlay, header))


def to_cloud_message(tracks: Tracks, header: Header) -> PointCloud2:
    """Return a dense cloud of the points that are not lost in 3D."""
    # Imported on use: the node also runs where sensor_msgs_py is not installed.
    from sensor_msgs_py.point_cloud2 import create_cloud, dtype_from_fields

    columns = [*tracks.positions.T, tracks.ids, encode_states(tracks.states_3d)]
    points = np.rec.fromarrays(columns, dtype=dtype_from_fields(_CLOUD_FIELDS))
    has_position = (tracks.states_3d != LOST) & np.isfinite(tracks.positions).all(1)
    cloud: PointCloud2 = create_cloud(header, _CLOUD_FIELDS, points[has_position])
    cloud.is_dense = True
    return cloud


def _to_trajectory_message(trail: Trail) -> Trajectory:
    return Trajectory(
        id=trail.id,
        stamps=array("d", trail.stamps.tobytes()),
        pixels=array("d", trail.pixels.tobytes()),
        positions=array("d", trail.positions.tobytes()),
        states=array("B", trail.states[:, 0].tobytes()),
        states_3d=array("B", trail.states[:, 1].tobytes()),
    )


def _to_region_message(region: RegionMeasurement, seed_ids: Array, tracks: Tracks) -> Region:
    seeds = select_rows(tracks, np.isin(tracks.ids, seed_ids))
    state, image_state = encode_states(np.array([region.state, region.image_state])).tolist()
    return Region(
        name=region.name,
        on_surface=region.space == SURFACE,
        state=state,
        image_state=image_state,
        strain_since=from_nanoseconds(round(1e9 * region.strain_since)),
        outline=to_point_messages(region.outline),
        positions=to_point_messages(region.positions[: region.outline_count]),
        ids=seeds.ids.tolist(),
        pixels=to_point_messages(seeds.pixels),
        **{name: getattr(region, name) for name in _REGION_FLOAT_FIELDS},
    )
