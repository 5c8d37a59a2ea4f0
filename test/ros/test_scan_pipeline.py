"""The predictor and scan_target nodes, on the wall clock. The tests of a class share their node processes."""

import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest
from geometry_msgs.msg import PoseStamped, TransformStamped
from harness import create_tracks_message
from nav_msgs.msg import Path
from scan_harness import OPTICAL_TO_DVRK, StubTracker, create_header, open_harness, start_predictor, to_position_array
from scan_helpers import CENTRE, create_grid
from std_srvs.srv import Trigger
from stir_msgs.msg import Surface, TrackedPoint, Trajectories
from stir_msgs.srv import StartScan
from tf2_msgs.msg import TFMessage
from visualization_msgs.msg import MarkerArray

from benchmarks.scan import create_measured_tracks
from stir_tracking.motion.scanner import CONTINUITY_TIMEOUT
from stir_tracking.motion.scanning.surface import Status
from stir_tracking.ros.messages.convert import to_seconds
from stir_tracking.ros.messages.poses import TransformLookup

pytestmark = pytest.mark.real_time


def get_image_age(message):
    return to_seconds(message.header.stamp) - to_seconds(message.image_stamp)


def get_image_stamps(messages):
    return sorted({to_seconds(message.image_stamp) for message in messages if message.points})


class TestPredictor:
    @pytest.fixture(scope="class")
    @classmethod
    def predictor(cls, tmp_path_factory):
        """A node, and its output for one point that moves at 10 mm/s for two seconds and then times out."""
        with open_harness(tmp_path_factory) as harness:
            predictions, _ = start_predictor(harness, camera_delay=0.04, timeout=0.6)
            forecasts = harness.record_topic(Trajectories, "forecasts")
            source = StubTracker(harness, lambda elapsed: CENTRE + np.array([0.01 * elapsed, 0, 0]))
            harness.wait_until(lambda: len(get_image_stamps(predictions)) > 50)
            source.stop()
            harness.spin_for(1)
            settled_stamp = get_image_stamps(predictions)[25]
            settled = [message for message in predictions if to_seconds(message.image_stamp) > settled_stamp]
            yield SimpleNamespace(
                harness=harness,
                predictions=predictions,
                settled=settled,
                last_forecast=forecasts[-1],
                start_time=source.start_time,
            )

    def test_prediction_compensates_latency_and_camera_delay(self, predictor):
        messages = [message for message in predictor.settled if get_image_age(message) < 0.15]
        times = np.array([to_seconds(message.header.stamp) for message in messages]) - predictor.start_time
        errors = [message.points[0].position.x for message in messages] - 0.01 * (times + 0.04)
        assert abs(errors).max() < 1.5e-4  # holding the last value would give 0.0012
        assert np.array([message.points[0].velocity.x for message in messages]) == pytest.approx(0.01, abs=0.002)
        assert messages[0].header.frame_id == "camera"

    def test_prediction_rate_exceeds_twice_the_image_rate(self, predictor):
        assert len(predictor.settled) > 2 * len(get_image_stamps(predictor.settled))

    def test_point_is_lost_after_timeout(self, predictor):
        states = [(get_image_age(message), message.points[0].state_3d) for message in predictor.settled]
        assert {state for age, state in states if age < 0.59} == {TrackedPoint.PREDICTED}
        assert {state for age, state in states if age > 0.61} == {TrackedPoint.LOST}

    def test_forecast_spans_horizon(self, predictor):
        (trajectory,) = predictor.last_forecast.trajectories
        assert np.ptp(trajectory.stamps) == pytest.approx(1)
        assert 0.004 < np.ptp(trajectory.positions[::3]) < 0.011

    def test_missing_tracks_are_reported(self, predictor):
        predictor.harness.wait_until(lambda: predictor.harness.has_diagnostic("no usable tracks"))

    def test_duplicate_ids_are_reported(self, predictor):
        tracks = create_measured_tracks(5.0, [CENTRE] * 2, ids=np.array([0, 0]))
        predictor.harness.publish("tracks", create_tracks_message(tracks, create_header(5.0)))
        predictor.harness.wait_until(lambda: predictor.harness.has_diagnostic("same id"))

    def test_prediction_uses_image_clock_on_clock_mismatch(self, predictor):
        harness = predictor.harness
        source = StubTracker(harness, lambda _: CENTRE, latency=1e8)
        harness.wait_until(lambda: harness.has_diagnostic("use_sim_time"))
        harness.wait_until(lambda: predictor.predictions[-1].points[0].state_3d == TrackedPoint.PREDICTED)
        source.stop()
        assert time.time() - to_seconds(predictor.predictions[-1].header.stamp) == pytest.approx(1e8, abs=5)


def test_fixed_frame_compensates_endoscope_motion(harness):
    fixed_frame = f"cart{harness.namespace[1:]}"
    predictions, _ = start_predictor(harness, fixed_frame=fixed_frame, camera_delay=0.03, tf_wait=0.5)
    source = StubTracker(harness, lambda elapsed: CENTRE - [0.02 * (elapsed - 0.03), 0, 0], latency=0.0)
    harness.wait_until(lambda: harness.has_diagnostic("tf has no transform"))
    assert not predictions[-1].points

    def broadcast_camera_pose():
        stamp = time.time() - 0.05  # lags the images, so that the predictor must wait
        message = TransformStamped(header=create_header(stamp, fixed_frame), child_frame_id="camera")
        message.transform.translation.x = 0.02 * (stamp - source.start_time)
        harness.publish("/tf", TFMessage(transforms=[message]))

    harness.get_publisher(TFMessage, "/tf")
    harness.node.create_timer(0.02, broadcast_camera_pose)
    harness.wait_until(lambda: predictions[-1].points)
    harness.spin_for(1)
    (point,) = predictions[-1].points
    assert to_position_array(point.position) == pytest.approx(CENTRE, abs=1e-5)
    assert abs(to_position_array(point.velocity)).max() < 1e-4
    assert predictions[-1].header.frame_id == fixed_frame


def test_status_values_match_surface_message():
    assert all(getattr(Surface, status.name) == status for status in Status)


class ScanSetup:
    """A predictor and a scan_target node, and the messages that they publish."""

    def __init__(self, harness):
        self.harness = harness
        harness.start_node("scan_target")
        _, self.predictor_process = start_predictor(harness)
        self.targets = harness.record_topic(PoseStamped, "target")
        self.surfaces = harness.record_topic(Surface, "surface")
        self.paths = harness.record_topic(Path, "path")
        self.markers = harness.record_topic(MarkerArray, "markers")
        self.response_without_tracks = harness.call_service(StartScan, "start_scan")
        self.epoch = 0

    def start_new_epoch(self):
        self.epoch += 1
        self.source.overrides = {"epoch": self.epoch}
        self.harness.wait_until(lambda: self.surfaces and self.surfaces[-1].epoch == self.epoch)

    def start_scan(self):
        """Publish a flat grid in a new epoch, and hold a target 2 mm above its centre."""
        harness = self.harness
        self.source = StubTracker(harness, lambda _: create_grid())
        self.start_new_epoch()
        harness.wait_until(
            lambda: harness.call_service(StartScan, "start_scan", ids=[*range(9)], through=[4], standoff=0.002).success
        )
        self.wait_for_target([0, 0, 0.068])
        harness.wait_until(lambda: self.surfaces[-1].status == Surface.OK)

    def wait_for_target(self, position):
        start_index = len(self.targets)
        self.harness.wait_until(
            lambda: (
                self.targets[start_index:]
                and np.allclose(to_position_array(self.targets[-1].pose.position), position, atol=1e-5)
            )
        )

    def assert_target_stops(self, status):
        self.harness.wait_until(lambda: self.surfaces[-1].status == status)
        self.harness.spin_for(0.4)
        target_count = len(self.targets)
        self.harness.spin_for(0.2)
        assert len(self.targets) == target_count
        assert self.surfaces[-1].reason
        assert np.isnan(self.surfaces[-1].pose.position.x)

    def assert_max_step(self):
        periods = np.diff([to_seconds(target.header.stamp) for target in self.targets])
        step_lengths = np.linalg.norm(
            np.diff([to_position_array(target.pose.position) for target in self.targets], axis=0), axis=1
        )
        assert step_lengths[periods <= CONTINUITY_TIMEOUT].max(initial=0) <= 0.001


class TestScanTarget:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_nodes(cls, tmp_path_factory):
        with open_harness(tmp_path_factory) as harness:
            yield ScanSetup(harness)

    @pytest.fixture
    def nodes(self, shared_nodes):
        """A running scan. Every test also checks `max_step` on all targets so far."""
        shared_nodes.start_scan()
        yield shared_nodes
        shared_nodes.source.stop()
        shared_nodes.assert_max_step()

    def test_start_without_tracks_is_rejected(self, shared_nodes):
        assert "no tracks" in shared_nodes.response_without_tracks.message

    def test_surface_path_and_markers_are_published(self, nodes):
        nodes.paths.clear()
        nodes.harness.wait_until(lambda: nodes.paths and nodes.markers)
        assert list(nodes.surfaces[-1].inliers) == list(range(9))
        assert len(nodes.markers[-1].markers[0].points) == 9
        assert to_position_array(nodes.paths[-1].poses[0].pose.position) == pytest.approx([0, 0, 0.068], abs=1e-5)

    def test_target_slews_to_reacquired_points(self, nodes):
        nodes.source.get_positions = lambda _: create_grid() + np.array([0.01, 0, 0])
        nodes.source.overrides["reacquired"] = np.ones(9, int)
        nodes.wait_for_target([0.01, 0, 0.068])

    def test_stop_scan_stops_target(self, nodes):
        assert nodes.harness.call_service(Trigger, "stop_scan").success
        nodes.assert_target_stops(Surface.IDLE)

    def test_new_epoch_stops_target(self, nodes):
        nodes.start_new_epoch()
        nodes.assert_target_stops(Surface.NEW_EPOCH)
        assert "dropped the scan's 9 points" in nodes.surfaces[-1].reason

    def test_omitted_standoff_is_10_mm(self, nodes):
        nodes.harness.wait_until(
            lambda: "standoff of 0.01 m" in nodes.harness.call_service(StartScan, "start_scan", through=[4]).message
        )
        nodes.wait_for_target([0, 0, 0.06])

    def test_target_stops_within_timeout_after_tracks_stop(self, nodes):
        nodes.source.stop()
        nodes.assert_target_stops(Surface.STALE)
        assert to_seconds(nodes.targets[-1].header.stamp) <= nodes.source.last_stamp + 0.3

    def test_missing_predictions_are_reported(self, nodes):
        nodes.predictor_process.send_signal(signal.SIGSTOP)
        try:
            nodes.harness.wait_until(lambda: "nothing arrives" in nodes.surfaces[-1].reason)
        finally:
            nodes.predictor_process.send_signal(signal.SIGCONT)


def test_scan_launch_moves_simulated_arm_without_servo_topics(tmp_path_factory):
    with open_harness(tmp_path_factory, "/simulation") as harness:
        targets = harness.record_topic(PoseStamped, "target")
        tips = harness.record_topic(PoseStamped, "simulated_arm/tip")
        transforms = TransformLookup(harness.node)
        harness.start_launch_file("scan.launch.py")
        harness.wait_until(lambda: len(targets) > 100, 90)
        harness.wait_until(
            lambda: (
                np.linalg.norm(
                    to_position_array(tips[-1].pose.position)
                    - to_position_array(targets[-1].pose.position) * OPTICAL_TO_DVRK
                )
                < 1e-3
            )
        )
        assert 0.055 < targets[-1].pose.position.z < 0.08
        topics = [name for name, _ in harness.node.get_topic_names_and_types() if not name.startswith("/rig")]
        assert not [name for name in topics if "servo" in name]
        optical_pose = transforms.get_latest_pose("simulated_ECM", targets[-1].header.frame_id, 0)
        assert optical_pose.rotation.apply([1, 2, 3]) == pytest.approx([-1, -2, 3])
