"""Regions, saved points and parameter updates on running nodes."""

import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped
from harness import Harness, create_header
from rcl_interfaces.srv import DescribeParameters, GetParameters, SetParametersAtomically
from rclpy.parameter import Parameter
from scan_harness import StubTracker, start_predictor, to_position_array
from scan_helpers import create_grid
from sensor_msgs.msg import Image
from std_srvs.srv import Trigger
from stir_msgs.msg import Region, Regions, TrackedPoint, Trajectories
from stir_msgs.srv import AddRegion, RemoveRegion, ScanRegion

from benchmarks.scan import create_measured_tracks
from stir_tracking import Tracker, regions
from stir_tracking.ros.messages.convert import to_pixel_array, to_point_messages, to_seconds
from stir_tracking.sources.queries import read_queries

L_SHAPE = np.array([[200, 150], [280, 150], [280, 270], [420, 270], [420, 350], [200, 350]])


def add_region(harness: Harness, name, outline, **fields):
    return harness.call_service(
        AddRegion, "add_region", name=name, outline=to_point_messages(np.array(outline)), **fields
    )


def set_parameters(harness: Harness, node, **values):
    parameters = [Parameter(name, value=value).to_parameter_msg() for name, value in values.items()]
    return harness.call_service(
        SetParametersAtomically, f"{node}/set_parameters_atomically", parameters=parameters
    ).result


@pytest.fixture(scope="module")
def frames(open_scene):
    return list(open_scene.frames(8))


@pytest.fixture(scope="module")
def save_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("points") / "saved"


@pytest.fixture
def region_harness(get_shared_tracker, save_directory, open_scene, frames) -> Harness:
    """A calibrated tracker node that has tracked the first frame."""
    shared_harness: Harness = get_shared_tracker(save_folder=save_directory, max_points=100)
    shared_harness.publish_calibration(open_scene.camera)
    shared_harness.track_frame(frames[0], skew=0)
    return shared_harness


def track_and_receive(harness: Harness, frames, message_type=Regions, topic="regions"):
    """Track `frames`, and return the message on `topic` for the last of them."""
    messages = harness.record_topic(message_type, topic)
    harness.spin_for(0.2)  # for the node to discover the subscription
    for frame in frames:
        harness.track_frame(frame, skew=0)
    harness.wait_until(lambda: messages and messages[-1].header == harness.tracks[-1].header)
    return messages[-1]


def test_published_region_equals_the_python_api(region_harness, open_scene, frames):
    response = add_region(region_harness, "flap", L_SHAPE)
    (actual,) = track_and_receive(region_harness, frames[1:6]).regions

    tracker = Tracker(camera=open_scene.camera)
    region = regions.Region("flap", L_SHAPE, open_scene.size)
    tracker.update(frames[0])
    ids = tracker.add(region.seeds)
    region.begin(tracker.tracks, ids)
    expected = [region.measure(tracker.update(frame)) for frame in frames[1:6]][-1]
    assert (actual.name, actual.state, actual.on_surface, actual.ids) == ("flap", Region.MEASURED, True, response.ids)
    for name in ("area", "area_sigma", "perimeter", "strain_major", "strain_minor", "area_pixels"):
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-3)
    assert to_pixel_array(actual.outline) == pytest.approx(expected.outline, abs=0.01)
    assert to_seconds(actual.strain_since) == pytest.approx(to_seconds(create_header(0).stamp), abs=1e-5)


def test_overlay_shows_the_region_outline(region_harness, frames):
    published = region_harness.record_topic(Regions, "regions")
    add_region(region_harness, "flap", L_SHAPE)
    message = track_and_receive(region_harness, frames[1:3], Image, "overlay")
    region_harness.wait_until(lambda: published and published[-1].header == message.header)
    overlay = np.frombuffer(message.data, np.uint8).reshape(512, 640, 3)
    outline = to_pixel_array(published[-1].regions[0].outline).round().astype(int)
    assert np.median([overlay[v, u].min() for u, v in outline]) > 240


@pytest.mark.parametrize(
    ("name", "outline", "expected_text"),
    [
        ("bow", [[100, 100], [200, 200], [200, 100], [100, 200]], "itself"),
        ("", L_SHAPE, "name"),
        ("all", [[0, 0], [639, 0], [639, 511], [0, 511]], "max_points"),
    ],
    ids=["self-intersecting", "empty name", "too many points"],
)
def test_invalid_region_is_rejected(region_harness, name, outline, expected_text):
    response = add_region(region_harness, name, outline)
    assert not response.success
    assert expected_text in response.message


def test_region_before_the_first_frame_is_rejected(region_harness):
    region_harness.reset_tracker()
    assert "no frame" in add_region(region_harness, "flap", L_SHAPE).message


def test_duplicate_region_name_is_rejected(region_harness):
    assert add_region(region_harness, "flap", L_SHAPE).success
    assert "already" in add_region(region_harness, "flap", L_SHAPE).message


def test_remove_region_removes_only_its_points(region_harness, frames):
    add_region(region_harness, "flap", L_SHAPE)
    region_harness.add_points([[500, 100]])
    assert region_harness.call_service(RemoveRegion, "remove_region", name="flap").success
    assert "no region" in region_harness.call_service(RemoveRegion, "remove_region", name="flap").message
    assert len(region_harness.track_frame(frames[1], skew=0).points) == 1


def test_region_added_on_an_earlier_frame_is_tracked_to_the_present(region_harness, open_scene, frames):
    for frame in frames[1:7]:
        region_harness.track_frame(frame, skew=0)
    assert add_region(region_harness, "flap", L_SHAPE, stamp=create_header(0).stamp).success
    (region,) = track_and_receive(region_harness, frames[7:]).regions
    expected = open_scene.truth(open_scene.spots(L_SHAPE[:1]), frames[7].stamp).pixels[0]
    assert to_pixel_array(region.outline)[0] == pytest.approx(expected, abs=1.5)


def test_reset_removes_the_regions(region_harness, frames):
    epoch = add_region(region_harness, "flap", L_SHAPE).epoch
    region_harness.reset_tracker()
    message = track_and_receive(region_harness, frames[1:2])
    assert message.epoch != epoch
    assert not message.regions


def test_save_points_without_measured_points_is_rejected(region_harness):
    assert "none to save" in region_harness.call_service(Trigger, "save_points").message


def test_save_points_writes_a_new_file_without_region_points(region_harness, frames, save_directory):
    add_region(region_harness, "flap", L_SHAPE)
    region_harness.add_points([[500, 100]])
    point = region_harness.track_frame(frames[1], skew=0).points[-1]
    messages = " ".join(region_harness.call_service(Trigger, "save_points").message for _ in range(2))
    paths = list(save_directory.iterdir())
    assert len(paths) == 2
    assert all(str(path) in messages for path in paths)
    assert [query[:2] for query in read_queries(paths[0])] == [(point.u, point.v)]


def test_scan_of_a_concave_region_stays_inside_its_outline(harness):
    harness.start_node("scan_target", timeout=2)
    start_predictor(harness, timeout=2)
    targets = harness.record_topic(PoseStamped, "target")
    tissue = create_grid(5, 0.003)
    StubTracker(harness, lambda _: tissue)
    corners = [0, 1, 16, 19, 24, 20]
    pixels = create_measured_tracks(0, tissue).pixels
    region = Region(
        name="flap", ids=[*range(25)], pixels=to_point_messages(pixels), outline=to_point_messages(pixels[corners])
    )

    def request_scan(name, epochs_ago=0):
        harness.publish(
            "regions", Regions(epoch=create_measured_tracks(0, tissue).epoch - epochs_ago, regions=[region])
        )
        return harness.call_service(ScanRegion, "scan_region", name=name, standoff=0.002, speed=0.04, spacing=0.003)

    assert "no region other" in request_scan("other").message
    harness.wait_until(lambda: "too little" in request_scan("flap").message)
    region.on_surface = True
    region.state = Region.MEASURED
    harness.wait_until(lambda: "no region flap" in request_scan("flap", epochs_ago=1).message)
    assert "max_step is 5" in set_parameters(harness, "scan_target", max_step=5).reason
    assert set_parameters(harness, "scan_target", max_speed=0.01).successful
    harness.wait_until(lambda: "speed is 0.04" in request_scan("flap").message)
    assert set_parameters(harness, "scan_target", max_speed=0.1).successful
    harness.wait_until(lambda: request_scan("flap").success)
    harness.wait_until(lambda: targets and targets[-1].pose.position.y > 0.004 and targets[-1].pose.position.x > 0.005)
    outline = (1e3 * tissue[corners, :2]).astype(np.float32)
    distances_mm = [
        cv2.pointPolygonTest(outline, (1e3 * to_position_array(target.pose.position)[:2]).tolist(), True)
        for target in targets
    ]
    assert min(distances_mm) > -0.5
    assert max(distances_mm) > 1


def test_only_live_parameters_are_writable(control_harness):
    names = ["timeout", "offset", "trajectory_length", "width", "weights", "mono", "save_folder"]
    descriptors = control_harness.call_service(
        DescribeParameters, "tracker/describe_parameters", names=names
    ).descriptors
    assert [descriptor.read_only for descriptor in descriptors] == [False] * 3 + [True] * 4
    assert not set_parameters(control_harness, "tracker", width=256).successful


def test_parameter_of_the_wrong_type_is_rejected(control_harness):
    assert "float" in set_parameters(control_harness, "tracker", timeout="long").reason


def test_one_invalid_parameter_rejects_the_atomic_update(control_harness):
    assert "-1 to 1" in set_parameters(control_harness, "tracker", timeout=5, offset=float("nan")).reason
    assert (
        control_harness.call_service(GetParameters, "tracker/get_parameters", names=["timeout"]).values[0].double_value
        != 5
    )


def test_live_tracker_parameters_take_effect_within_the_epoch(control_harness, frames):
    trajectories = control_harness.record_topic(Trajectories, "trajectories")
    assert set_parameters(control_harness, "tracker", offset=0.3, trajectory_length=2, frozen_after=0).successful
    first = control_harness.track_frame(frames[0], skew=0.3)
    control_harness.add_points([[300, 250]])
    history = [control_harness.track_frame(replace(frames[0], stamp=stamp), skew=0.3) for stamp in (0.04, 0.08)]
    assert set_parameters(control_harness, "tracker", timeout=0.05).successful
    history.append(control_harness.track_frame(replace(frames[0], stamp=0.12), skew=0.3))
    assert [tracks.points[0].state for tracks in history] == [TrackedPoint.PREDICTED] * 2 + [TrackedPoint.LOST]
    control_harness.wait_until(lambda: trajectories and trajectories[-1].header == history[-1].header)
    assert len(trajectories[-1].trajectories[0].stamps) == 2
    assert history[-1].epoch == first.epoch
    control_harness.wait_until(lambda: control_harness.get_diagnostic_value("frames_tracked") == "4")
    assert control_harness.get_diagnostic_value("frames_unpaired") == "0"


def test_live_predictor_parameters_take_effect(harness):
    predicted, _ = start_predictor(harness)
    assert not set_parameters(harness, "predictor", fixed_frame="world").successful
    assert set_parameters(harness, "predictor", lead=0.8, rate=10).successful
    change_time = time.time()

    def list_new_messages():
        return [message for message in predicted if to_seconds(message.latency.published) > change_time]

    harness.wait_until(lambda: len(list_new_messages()) > 3)
    stamps = np.array([to_seconds(message.header.stamp) for message in list_new_messages()])
    publish_times = np.array([to_seconds(message.latency.published) for message in list_new_messages()])
    assert np.median(stamps - publish_times) == pytest.approx(0.8, abs=0.05)
    assert np.median(np.diff(publish_times)) > 0.07
