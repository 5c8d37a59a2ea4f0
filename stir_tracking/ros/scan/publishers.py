"""The `scan_target` node's publishers."""

import math
import time
from array import array

import numpy as np
from builtin_interfaces.msg import Duration
from geometry_msgs.msg import Point, PoseStamped, Quaternion, Vector3
from geometry_msgs.msg import Pose as PoseMessage
from nav_msgs.msg import Path
from rclpy.node import Node
from scipy.spatial.transform import Rotation
from std_msgs.msg import ColorRGBA, Header
from stir_msgs.msg import Relief
from stir_msgs.msg import Surface as SurfaceMessage
from visualization_msgs.msg import Marker, MarkerArray

from stir_tracking.frames import Array
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.scanner import Scan, Step
from stir_tracking.motion.scanning.surface import Surface
from stir_tracking.ros.messages.convert import to_point_messages
from stir_tracking.ros.messages.poses import to_pose_message
from stir_tracking.tracks import Prediction

VISUALIZATION_PERIOD = 0.1  # seconds
PATH_SAMPLE_COUNT = 30
NAN_POSE = PoseMessage(
    position=Point(x=math.nan, y=math.nan, z=math.nan), orientation=Quaternion(**dict.fromkeys("xyzw", math.nan))
)
COLOURS = {"inliers": (0.2, 1.0, 0.5), "outliers": (1.0, 0.2, 0.2), "normal": (0.3, 0.6, 1.0), "path": (1.0, 0.9, 0.2)}


class ScanPublishers:
    def __init__(self, node: Node) -> None:
        self._target = node.create_publisher(PoseStamped, "target", 10)
        self._surface = node.create_publisher(SurfaceMessage, "surface", 10)
        self._relief = node.create_publisher(Relief, "relief", 1)
        self._path = node.create_publisher(Path, "path", 1)
        self._markers = node.create_publisher(MarkerArray, "markers", 1)
        self._last_visualization_time = -math.inf

    def publish_step(self, step: Step, scan: Scan | None, points: Prediction, header: Header) -> None:
        """Publish `target` first. `relief`, `path` and `markers` need a subscriber, and the last two are throttled."""
        message = SurfaceMessage(
            header=header,
            epoch=points.epoch,
            status=int(step.status),
            reason=step.reason,
            pose=NAN_POSE,
            residual=math.nan,
            progress=float(scan.progress) if scan else 0.0,
        )
        if not (scan and step.surface and step.pose and step.target):
            self._surface.publish(message)
            return
        self._target.publish(PoseStamped(header=header, pose=to_pose_message(step.target)))
        if self._relief.get_subscription_count():
            positions, (x, y, z), spacing = step.surface.height_map
            up = Vector3(x=x, y=y, z=z)
            self._relief.publish(
                Relief(header=header, positions=array("d", positions.tobytes()), spacing=spacing, up=up)
            )
        message.pose = to_pose_message(step.pose)
        message.residual = step.surface.residual
        message.inliers = scan.ids[step.surface.inliers].tolist()
        message.outliers = scan.ids[step.surface.outliers].tolist()
        self._surface.publish(message)

        has_subscriber = self._path.get_subscription_count() or self._markers.get_subscription_count()
        if has_subscriber and time.monotonic() - self._last_visualization_time > VISUALIZATION_PERIOD:
            self._last_visualization_time = time.monotonic()
            self._publish_visualization(scan, step.surface, step.pose, points, header)

    def _publish_visualization(
        self, scan: Scan, surface: Surface, centre: Pose, points: Prediction, header: Header
    ) -> None:
        surface_positions, axes = surface.compute_tangent_frames(scan.path.sample_coordinates(PATH_SAMPLE_COUNT))
        path_positions = surface_positions + scan.standoff * axes[..., 2]
        poses = map(to_pose_message, map(Pose, path_positions, Rotation.from_matrix(axes)))
        self._path.publish(Path(header=header, poses=[PoseStamped(header=header, pose=pose) for pose in poses]))
        inlier_positions = points.positions[np.isin(points.ids, scan.ids[surface.inliers])]
        outlier_positions = points.positions[np.isin(points.ids, scan.ids[surface.outliers])]
        normal_endpoints = centre.position + centre.rotation.apply([[0, 0, 0], [0, 0, 0.01]])
        markers = [
            _create_marker(header, "inliers", Marker.SPHERE_LIST, inlier_positions),
            _create_marker(header, "outliers", Marker.SPHERE_LIST, outlier_positions),
            _create_marker(header, "normal", Marker.ARROW, normal_endpoints),
            _create_marker(header, "path", Marker.LINE_STRIP, path_positions),
        ]
        self._markers.publish(MarkerArray(markers=markers))


def _create_marker(header: Header, name: str, marker_type: int, positions: Array) -> Marker:
    """Return a marker with a short lifetime, so that it expires when the scan stops."""
    red, green, blue = COLOURS[name]
    return Marker(
        header=header,
        ns=name,
        type=marker_type,
        action=Marker.ADD if len(positions) else Marker.DELETE,
        points=to_point_messages(positions),
        scale=Vector3(x=0.001 if marker_type == Marker.SPHERE_LIST else 0.0003, y=0.001, z=0.001),
        color=ColorRGBA(r=red, g=green, b=blue, a=1.0),
        lifetime=Duration(nanosec=round(3e9 * VISUALIZATION_PERIOD)),
    )
