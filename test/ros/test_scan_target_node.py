"""The scan_target and dvrk_frame nodes, with one input message at a time."""

from contextlib import suppress

import pytest
from geometry_msgs.msg import PoseStamped
from harness import create_tracks_message
from rosgraph_msgs.msg import Clock
from scan_harness import create_header, open_harness
from scan_helpers import create_grid, create_prediction
from stir_msgs.msg import Surface
from stir_msgs.srv import StartScan

from stir_tracking.errors import StirError
from stir_tracking.ros.messages.poses import TransformLookup


class SimTimeScanSetup:
    """A scan_target node whose clock advances only when a prediction is published."""

    def __init__(self, harness):
        self.harness = harness
        self.surfaces = harness.record_topic(Surface, "surface")
        self.targets = harness.record_topic(PoseStamped, "target")
        self._now = 5.0
        harness.start_node("scan_target", use_sim_time=True, timeout=1)

    def publish_prediction(self, frame, elapsed=0.001):
        """Return the latest `surface` message."""
        self._now += elapsed
        header = create_header(self._now, frame)
        self.harness.publish("/clock", Clock(clock=header.stamp))
        self.harness.publish("predicted", create_tracks_message(create_prediction(self._now, create_grid()), header))
        self.harness.spin_for(0.02)
        return self.surfaces[-1] if self.surfaces else Surface()

    def start_scan(self, frame):
        self.harness.wait_until(
            lambda: self.publish_prediction(frame) and self.harness.call_service(StartScan, "start_scan").success
        )
        self.targets.clear()
        self.harness.wait_until(
            lambda: (
                self.publish_prediction(frame).status == Surface.OK
                and self.targets
                and self.targets[-1].header.frame_id == frame
            )
        )


class TestSimTime:
    @pytest.fixture(scope="class")
    @classmethod
    def nodes(cls, tmp_path_factory):
        with open_harness(tmp_path_factory) as harness:
            yield SimTimeScanSetup(harness)

    def test_frame_change_ends_scan(self, nodes):
        nodes.start_scan("camera")
        nodes.harness.wait_until(lambda: nodes.publish_prediction("cart").status == Surface.NEW_EPOCH)
        assert "another frame" in nodes.surfaces[-1].reason
        assert nodes.targets[-1].header.frame_id == "camera"

    def test_target_becomes_stale_while_sim_time_is_paused(self, nodes):
        nodes.start_scan("cart")
        nodes.harness.wait_until(lambda: "the last image is" in nodes.publish_prediction("cart", elapsed=0).reason)
        assert nodes.surfaces[-1].status == Surface.STALE


def test_optical_frame_is_rotated_180_degrees_from_ecm_by_default(harness):
    transforms = TransformLookup(harness.node)
    harness.start_node("dvrk_frame")

    def publish_tracks_and_get_pose():
        harness.publish(
            "tracks", create_tracks_message(create_prediction(5, create_grid()), create_header(5, "left_optical"))
        )
        with suppress(StirError):
            return transforms.get_latest_pose("ECM", "left_optical", 0)

    harness.wait_until(publish_tracks_and_get_pose)
    pose = transforms.get_latest_pose("ECM", "left_optical", 0)
    assert pose.rotation.apply([1, 2, 3]) == pytest.approx([-1, -2, 3])
    assert not pose.position.any()
