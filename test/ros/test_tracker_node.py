"""The tracker node's outputs and services."""

import itertools
import sys
from dataclasses import replace

import numpy as np
import pytest
from geometry_msgs.msg import Point, PointStamped
from harness import Harness, create_header, create_image_message
from helpers import make_unrectified_camera, parse_columns, read_csv, run_cli, write_images, write_ros_yaml
from sensor_msgs.msg import Image, PointCloud2
from std_srvs.srv import Trigger
from stir_msgs.msg import TrackedPoint, Trajectories
from stir_msgs.srv import AddPoints, RemovePoints

from benchmarks.scan import create_measured_tracks
from stir_tracking import Frame
from stir_tracking.ros.messages.convert import to_nanoseconds
from stir_tracking.ros.tracker.publishers import to_cloud_message
from stir_tracking.tracks import Tracks

BLACK_IMAGE = np.zeros((64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def frames(open_scene):
    return list(open_scene.frames(12))


@pytest.fixture
def tether_harness(get_shared_tracker, open_scene) -> Harness:
    shared_harness: Harness = get_shared_tracker(trajectory_length=4)
    shared_harness.publish_calibration(open_scene.camera)
    return shared_harness


@pytest.fixture
def control_harness(get_shared_tracker) -> Harness:
    return get_shared_tracker(tracker="control", frame_id="scope")


def track_query(harness: Harness, frames):
    """Add a point on the first frame, and return its TrackedPoint on the others."""
    harness.track_frame(frames[0])
    harness.add_points([[300, 250]])
    return [harness.track_frame(frame).points[0] for frame in frames[1:]]


def wait_for_last_frame(harness: Harness, messages):
    """Return the element of `messages` that belongs to the last tracked frame."""
    harness.wait_until(lambda: messages and messages[-1].header == harness.tracks[-1].header)
    return messages[-1]


def subscribe_to_output(harness: Harness, message_type, topic):
    messages = harness.record_topic(message_type, topic)
    harness.spin_for(0.2)  # for the node to discover the subscription
    return messages


def test_default_point_is_lost():
    assert TrackedPoint().state == TrackedPoint().state_3d == TrackedPoint.LOST


def test_node_output_equals_stir_track(tether_harness, scene, tmp_path):
    # At double speed, so that the instrument occludes some points within fewer frames.
    frames = [replace(scene.frame(2 * index / 25), stamp=index / 25) for index in range(35)]
    queries = scene.queries()
    left = write_images(tmp_path / "left", [frame.left for frame in frames])
    right = write_images(tmp_path / "right", [frame.right for frame in frames])
    points_path = tmp_path / "points.json"
    points_path.write_text(str(queries.tolist()))
    calibration = write_ros_yaml(tmp_path, scene.camera)
    run_cli("track", left, "--right", right, "--calibration", *calibration, "--points", points_path, "--out", tmp_path)
    rows = read_csv(tmp_path / "tracks.csv")[len(queries) :]

    tether_harness.publish_calibration(scene.camera)
    assert not tether_harness.track_frame(frames[0], skew=0).points
    tether_harness.add_points(queries)
    points = [point for frame in frames[1:] for point in tether_harness.track_frame(frame, skew=0).points]
    np.testing.assert_allclose([(point.u, point.v) for point in points], parse_columns(rows, "u", "v"), atol=1e-3)
    positions = [(point.position.x, point.position.y, point.position.z) for point in points]
    np.testing.assert_allclose(positions, parse_columns(rows, *"xyz"), atol=1e-6)
    np.testing.assert_allclose(
        [point.covariance[8] for point in points], parse_columns(rows, "cov_zz")[:, 0], rtol=1e-5
    )
    assert [("lost", "predicted", "measured")[point.state] for point in points] == [row["state"] for row in rows]
    assert {row["state"] for row in rows} >= {"predicted", "measured"}
    last = tether_harness.tracks[-1]
    assert all((point.last_measured == last.image_stamp) == (point.state == point.MEASURED) for point in last.points)


def test_tracks_have_the_image_stamp_frame_id_and_size(tether_harness, frames):
    track_query(tether_harness, frames[:3])
    assert [tracks.header.stamp for tracks in tether_harness.tracks] == [
        create_header(frame.stamp).stamp for frame in frames[:3]
    ]
    last = tether_harness.tracks[-1]
    assert last.header.frame_id == "rig/left_frame"
    assert (last.image_width, last.image_height) == (640, 512)


def test_frame_id_parameter_overrides_the_image_frame_id(control_harness):
    assert control_harness.track_frame(Frame(BLACK_IMAGE, BLACK_IMAGE, 0)).header.frame_id == "scope"


def test_compute_time_is_within_the_node_latency(tether_harness, frames):
    latency = tether_harness.track_frame(frames[0]).latency
    assert 0 < latency.compute_time < (to_nanoseconds(latency.published) - to_nanoseconds(latency.received)) / 1e9


def test_skew_increases_the_covariance(tether_harness, frames):
    tether_harness.track_frame(frames[0], skew=0)
    tether_harness.add_points([[300, 250]])
    points = [
        tether_harness.track_frame(frames[index], skew=skew).points[0]
        for index, skew in enumerate([0, 0, 0, 0, 0.012], 1)
    ]
    assert points[-1].covariance[8] > 2 * points[-2].covariance[8]


def test_trajectories_contain_the_last_frames(tether_harness, frames):
    messages = subscribe_to_output(tether_harness, Trajectories, "trajectories")
    points = track_query(tether_harness, frames[:7])[-4:]
    (trajectory,) = wait_for_last_frame(tether_harness, messages).trajectories
    assert list(trajectory.pixels) == [value for point in points for value in (point.u, point.v)]
    assert list(trajectory.positions[2::3]) == [point.position.z for point in points]
    assert list(trajectory.states) == list(trajectory.states_3d) == [TrackedPoint.MEASURED] * 4
    np.testing.assert_allclose(np.diff(trajectory.stamps), 0.04, atol=1e-6)
    assert messages[-1].epoch == tether_harness.tracks[-1].epoch


def test_trajectories_have_separate_2d_and_3d_states(tether_harness, frames):
    messages = subscribe_to_output(tether_harness, Trajectories, "trajectories")
    track_query(tether_harness, [*frames[:2], replace(frames[2], right=None)])
    (trajectory,) = wait_for_last_frame(tether_harness, messages).trajectories
    assert trajectory.states[-1] == TrackedPoint.MEASURED
    assert trajectory.states_3d[-1] == TrackedPoint.PREDICTED


def test_cloud_is_published(tether_harness, frames):
    clouds = subscribe_to_output(tether_harness, PointCloud2, "cloud")
    point = track_query(tether_harness, frames[:3])[-1]
    cloud = wait_for_last_frame(tether_harness, clouds)
    assert cloud.width == 1
    assert np.frombuffer(cloud.data, np.float32)[2] == pytest.approx(point.position.z)


def test_overlay_marks_the_point(tether_harness, frames):
    overlays = subscribe_to_output(tether_harness, Image, "overlay")
    point = track_query(tether_harness, frames[:3])[-1]
    overlay = np.frombuffer(wait_for_last_frame(tether_harness, overlays).data, np.uint8).reshape(512, 640, 3)
    assert overlay[round(point.v), round(point.u), 1] == 255


def test_cloud_contains_only_points_with_a_position():
    positions = [[0.01, 0.02, 0.07], [0, 0, 0.06], [np.nan] * 3, [0.03, 0, 0.08]]
    states = np.array(["measured", "lost", "predicted", "predicted"])
    cloud = to_cloud_message(
        create_measured_tracks(0, positions, ids=np.arange(4) + 7, states_3d=states), create_header(0)
    )
    dtype = [(field.name, {field.FLOAT32: "<f4", field.UINT32: "<u4"}[field.datatype]) for field in cloud.fields]
    points = np.frombuffer(cloud.data, dtype)
    assert [field.offset for field in cloud.fields] == [0, 4, 8, 12, 16]
    assert (cloud.height, cloud.width, cloud.point_step, cloud.row_step) == (1, 2, 20, 40)
    assert cloud.is_dense
    assert points[["id", "state"]].tolist() == [(7, TrackedPoint.MEASURED), (10, TrackedPoint.PREDICTED)]
    np.testing.assert_allclose(points[["x", "y", "z"]].tolist(), positions[::3], rtol=1e-6)


def test_cloud_of_no_points_is_empty():
    assert not to_cloud_message(Tracks.empty(0), create_header(0)).data


def test_add_points_before_the_first_frame_is_rejected(tether_harness):
    assert "no frame" in tether_harness.add_points([[1, 1]]).reasons[0]


def test_add_points_rejects_invalid_points_individually(tether_harness, frames):
    tether_harness.track_frame(frames[0])
    response = tether_harness.add_points([[np.nan, 5], [300, 250], [9999, 5], [200, 200]])
    first_id = response.ids[1]
    assert list(response.ids) == [-1, first_id, -1, first_id + 1]
    assert "NaN" in response.reasons[0]
    assert not response.reasons[1]
    assert "outside" in response.reasons[2]


def test_add_points_rejects_a_stamp_outside_the_history(tether_harness, frames):
    tether_harness.track_frame(frames[0])
    assert "recent frames" in tether_harness.add_points([[1, 1]], stamp=create_header(-60).stamp).reasons[0]


def test_point_added_on_an_earlier_frame_is_tracked_to_the_present(tether_harness, frames, open_scene):
    for frame in frames[:11]:
        tether_harness.track_frame(frame)
    tether_harness.add_points([[300, 250]], stamp=create_header(0.08).stamp)
    (point,) = tether_harness.track_frame(frames[11]).points
    expected = open_scene.truth(open_scene.spots(np.array([[300, 250]]), 0.08), 0.44).pixels[0]
    np.testing.assert_allclose([point.u, point.v], expected, atol=1)


def test_remove_points_rejects_unknown_ids_individually(tether_harness, frames):
    (point,) = track_query(tether_harness, frames[:2])
    reasons = tether_harness.call_service(RemovePoints, "remove_points", ids=[point.id, 777]).reasons
    assert list(map(bool, reasons)) == [False, True]
    assert not tether_harness.track_frame(frames[2]).points


def test_truncated_image_is_dropped_and_tracking_continues(tether_harness, frames):
    track_query(tether_harness, frames[:2])
    dropped_count = tether_harness.tracks[-1].latency.frames_dropped
    truncated = create_image_message(frames[2].left, frames[2].stamp)
    del truncated.data[-1000:]
    tether_harness.publish("left/image_raw", truncated)
    tether_harness.publish("right/image_raw", create_image_message(frames[2].right, frames[2].stamp))
    tether_harness.wait_until(lambda: tether_harness.has_diagnostic("truncated"))
    tracks = tether_harness.track_frame(frames[3])
    assert tracks.points[0].state == TrackedPoint.MEASURED
    assert tracks.latency.frames_dropped == dropped_count + 1


def test_reset_starts_a_new_epoch_without_points(tether_harness, frames):
    track_query(tether_harness, frames[:2])
    epoch = tether_harness.tracks[-1].epoch
    assert tether_harness.call_service(Trigger, "reset").success
    tracks = tether_harness.track_frame(frames[1])
    assert tracks.epoch != epoch
    assert not tracks.points


def test_new_epoch_reports_its_cause_and_the_dropped_point_count(control_harness, open_scene, frames):
    frame = replace(frames[0], stamp=1)
    control_harness.track_frame(frame)
    control_harness.add_points([[5, 5]])
    control_harness.publish_calibration(open_scene.camera)
    assert len(control_harness.track_frame(frame).points) == 1, "the first calibration keeps the points"
    control_harness.publish_calibration(make_unrectified_camera())
    frames_by_cause = {
        "calibration changed": frame,
        "time went back by 1 s": replace(frame, stamp=0),
        "size changed from 640x512 to 64x64": Frame(BLACK_IMAGE, BLACK_IMAGE, 2),
    }
    for count, (cause, next_frame) in enumerate(frames_by_cause.items(), 1):
        assert not control_harness.track_frame(next_frame).points
        control_harness.wait_until(
            lambda count=count, cause=cause: control_harness.has_diagnostic(f"dropped {count} point", cause)
        )
        assert cause in control_harness.log
        assert cause in control_harness.get_diagnostic_value("epoch_began_because")
        control_harness.add_points([[5, 5]] * (count + 1))
    assert control_harness.get_diagnostic_value("points_dropped") == "6"
    assert control_harness.has_diagnostic("2D only", "64x64"), "the warning hides no other problem"


BLOCKING_ADD_SCRIPT = """
import pathlib, time
from stir_tracking import Tracker
from stir_tracking.ros.tracker_node import main
original_add = Tracker.add
def add_after_release(*arguments):
    while not pathlib.Path({release_path!r}).exists():
        time.sleep(0.01)
    return original_add(*arguments)
Tracker.add = add_after_release
raise SystemExit(main())
"""


def test_images_and_diagnostics_are_processed_while_add_points_blocks(harness, tmp_path):
    release_path = tmp_path / "release"
    script = BLOCKING_ADD_SCRIPT.format(release_path=str(release_path))
    harness.start_process(
        sys.executable, "-c", script, "--ros-args", "-r", f"__ns:={harness.namespace}", "-p", "tracker:=control"
    )
    client = harness.node.create_client(AddPoints, "add_points")
    harness.wait_until(lambda: harness.list_statuses() and client.service_is_ready())
    harness.track_frame(Frame(BLACK_IMAGE, BLACK_IMAGE, 0))
    try:
        harness.publish("foxglove/cursor/click", PointStamped(header=create_header(0), point=Point(x=5.0)))
        future = client.call_async(AddPoints.Request(pixels=[Point(x=6.0)], stamp=create_header(0).stamp))
        harness.spin_for(0.2)
        for index in range(1, 21):
            harness.publish_frame(Frame(BLACK_IMAGE, BLACK_IMAGE, index / 25), skew=0.002)
            harness.spin_for(0.02)
        harness.wait_until(lambda: harness.get_diagnostic_value("skew_ms") == "2.0")
        assert not future.done()
        assert any("dropping" in status.message for status in harness.list_statuses())
    finally:
        release_path.touch()
    harness.wait_until(lambda: future.done() and harness.tracks[-1].header.stamp == create_header(0.8).stamp)
    assert len(harness.tracks) == 2
    assert sorted(point.u for point in harness.tracks[-1].points) == [5, 6]


def test_invalid_parameter_exits_with_its_value(harness):
    assert harness.start_node("tracker", timeout=-1).wait(30) == 1
    assert "timeout is -1" in harness.log.replace("`", "")


def test_failing_output_keeps_the_points(harness, tmp_path, monkeypatch):
    (tmp_path / "sensor_msgs_py.py").write_text("raise ImportError('it is not installed')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    harness.record_topic(PointCloud2, "cloud")
    harness.start_tracker(tracker="control", mono=True)
    frames = (Frame(BLACK_IMAGE, stamp=stamp) for stamp in itertools.count(0.0, 0.04))
    epoch = harness.track_frame(next(frames)).epoch
    assert list(harness.add_points([[30, 25]]).ids) == [0]
    harness.wait_until(lambda: harness.track_frame(next(frames)) and "it is not installed" in harness.log)
    tracks = harness.track_frame(next(frames))
    assert tracks.epoch == epoch
    assert len(tracks.points) == 1
