"""The follower and simulated_arm nodes, on the wall clock. The tests of a class share their node processes."""

import time

import numpy as np
import pytest
from crtk_msgs.msg import StringStamped
from geometry_msgs.msg import PoseStamped
from scan_harness import (
    FOLLOWER_PARAMETERS,
    OPTICAL_TO_DVRK,
    StubTracker,
    create_header,
    enable_follower,
    open_harness,
    start_predictor,
    to_position_array,
    wait_until_enabled,
)
from scan_helpers import FACING_CAMERA, UP, compute_clearances, create_tissue
from std_srvs.srv import SetBool
from stir_msgs.msg import Surface
from stir_msgs.srv import StartScan
from test_live_regions import set_parameters

from stir_tracking.geometry.poses import IDENTITY_POSE, Pose
from stir_tracking.ros.messages.convert import to_seconds
from stir_tracking.ros.messages.poses import to_pose_message

pytestmark = pytest.mark.real_time


class FollowerSetup:
    """A follower and a simulated arm that reports in `camera_frame`."""

    def __init__(self, harness, camera_frame, hold_timeout):
        self.harness = harness
        self.camera_frame = camera_frame
        harness.start_node("simulated_arm", obey=True, camera_frame=camera_frame)
        harness.start_node("follower", patience=hold_timeout, **FOLLOWER_PARAMETERS)
        self.commands = harness.record_topic(PoseStamped, "simulated_arm/servo_cp")
        self.tips = harness.record_topic(PoseStamped, "simulated_arm/tip")
        self._status_count = 0

    def reset(self):
        """Disable the follower, and ignore the diagnostics received so far."""
        enable_follower(self.harness, False)
        self._status_count = len(self.harness.list_statuses())

    def start_following(self):
        wait_until_enabled(self.harness)
        command_count = len(self.commands)
        self.harness.wait_until(lambda: len(self.commands) > command_count)

    def wait_for_diagnostic(self, fragment):
        self.harness.wait_until(
            lambda: any(fragment in status.message for status in self.harness.list_statuses()[self._status_count :])
        )

    def assert_commands_stop(self):
        """Compare stamps, because earlier commands may still be queued in this process."""
        deadline = time.time() + 0.25
        self.harness.spin_for(0.5)
        assert to_seconds(self.commands[-1].header.stamp) < deadline


class RidgeScanSetup(FollowerSetup):
    """The full pipeline on ridged tissue. The arm's frame has the same name as the images' frame."""

    OFFSET = 0.013 * UP
    TISSUE = create_tissue("ridge", 7, 0.004) + OFFSET
    STANDOFF = 0.002

    def __init__(self, harness):
        super().__init__(harness, "camera", hold_timeout=60)
        harness.start_node("scan_target", timeout=1)
        start_predictor(harness)
        surfaces = harness.record_topic(Surface, "surface")
        StubTracker(harness, lambda _: self.TISSUE)
        self.start_scan(15)
        harness.wait_until(lambda: self.tips and surfaces and surfaces[-1].status == Surface.OK)
        self.commands_before_enabling = list(self.commands)

    def start_scan(self, point_id):
        request = {"ids": [*range(49)], "through": [point_id], "standoff": self.STANDOFF}
        self.harness.wait_until(lambda: self.harness.call_service(StartScan, "start_scan", **request).success)

    def is_tip_above(self, point_id):
        distance = np.linalg.norm(
            to_position_array(self.tips[-1].pose.position) * OPTICAL_TO_DVRK - self.TISSUE[point_id]
        )
        return abs(distance - self.STANDOFF) < 2e-4


class FixedTargetSetup(FollowerSetup):
    """A constant target on the cart, with an adjustable `target_frame` and `target_age`."""

    TARGET = np.array([0.003, 0, 0.052])

    def __init__(self, harness):
        super().__init__(harness, f"ECM{harness.namespace[1:]}", hold_timeout=1)
        self._target_publisher = harness.get_publisher(PoseStamped, "target")
        self.endoscope_publisher = harness.get_publisher(PoseStamped, "simulated_arm/endoscope")
        self.target_frame = "simulated_Cart"
        self.target_age = 0
        self.target_timer = harness.node.create_timer(0.01, self._publish_target)

    def reset(self):
        self.target_frame = "simulated_Cart"
        self.target_age = 0
        super().reset()

    def _publish_target(self):
        header = create_header(time.time() - self.target_age, self.target_frame)
        pose = to_pose_message(Pose(self.TARGET, FACING_CAMERA))
        self._target_publisher.publish(PoseStamped(header=header, pose=pose))


def test_follower_without_arm_exits(harness):
    assert harness.start_node("follower").wait(60) == 1
    assert "needs an arm" in harness.log


def test_enabling_requires_tool_length_and_convention(harness):
    harness.start_node("follower", arm="simulated_arm")
    message = enable_follower(harness).message
    assert "tool_length" in message
    assert "convention" in message


class TestRidgeScan:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_nodes(cls, tmp_path_factory):
        with open_harness(tmp_path_factory) as harness:
            yield RidgeScanSetup(harness)

    @pytest.fixture
    def nodes(self, shared_nodes):
        shared_nodes.reset()
        return shared_nodes

    def test_no_command_is_sent_before_enabling(self, nodes):
        assert not nodes.commands_before_enabling

    def test_target_outside_workspace_prevents_enabling(self, nodes):
        nodes.start_scan(16)
        assert set_parameters(nodes.harness, "follower", workspace=0.001).successful
        nodes.harness.wait_until(lambda: "workspace" in enable_follower(nodes.harness).message)
        assert set_parameters(nodes.harness, "follower", workspace=0.05).successful

    def test_tip_crosses_ridge_with_clearance(self, nodes):
        nodes.start_scan(15)
        nodes.start_following()
        nodes.harness.wait_until(lambda: nodes.is_tip_above(15))
        nodes.start_scan(19)
        nodes.harness.wait_until(lambda: nodes.is_tip_above(19))
        tips = np.array([to_position_array(tip.pose.position) for tip in nodes.tips]) * OPTICAL_TO_DVRK
        assert compute_clearances("ridge", tips - nodes.OFFSET).min() > 0.001

    def test_first_command_is_near_initial_setpoint(self, nodes):
        nodes.start_following()
        assert to_position_array(nodes.commands[0].pose.position) == pytest.approx([0, 0, 0.04], abs=0.0002)

    def test_limits_cannot_change_while_enabled(self, nodes):
        nodes.start_following()
        assert "while it is enabled" in set_parameters(nodes.harness, "follower", max_speed=0.2).reason

    def test_clutch_stops_commands_and_prevents_enabling(self, nodes):
        nodes.start_following()
        assert nodes.harness.call_service(SetBool, "simulated_arm/clutch", data=True).success
        nodes.assert_commands_stop()
        message = enable_follower(nodes.harness).message
        nodes.harness.call_service(SetBool, "simulated_arm/clutch", data=False)
        assert "clutch" in message

    @pytest.mark.parametrize(
        ("state_commands", "fragment"), [(("pause", "resume"), "PAUSED"), (("unhome", "home"), "not homed")]
    )
    def test_transient_state_change_disables_follower(self, nodes, state_commands, fragment):
        nodes.start_following()
        for command in state_commands:
            nodes.harness.publish("simulated_arm/state_command", StringStamped(string=command))
        nodes.wait_for_diagnostic(fragment)
        nodes.assert_commands_stop()


class TestFixedTarget:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_nodes(cls, tmp_path_factory):
        with open_harness(tmp_path_factory) as harness:
            yield FixedTargetSetup(harness)

    @pytest.fixture
    def nodes(self, shared_nodes):
        shared_nodes.reset()
        return shared_nodes

    def test_missing_transform_prevents_enabling(self, nodes):
        nodes.target_frame = "unlinked"
        nodes.harness.wait_until(lambda: "no transform" in enable_follower(nodes.harness).message)

    def test_tip_stays_on_target_while_endoscope_moves(self, nodes):
        nodes.start_following()
        nodes.harness.wait_until(
            lambda: nodes.tips and np.allclose(to_position_array(nodes.tips[-1].pose.position), nodes.TARGET)
        )
        for translation in np.linspace([0, 0, 0], [0, 0.012, 0], 41):
            nodes.endoscope_publisher.publish(
                PoseStamped(pose=to_pose_message(IDENTITY_POSE._replace(position=translation)))
            )
            expected = nodes.TARGET - translation
            nodes.harness.wait_until(
                lambda expected=expected: np.allclose(
                    to_position_array(nodes.tips[-1].pose.position), expected, atol=1e-4
                )
            )
        assert {command.header.frame_id for command in nodes.commands} == {nodes.camera_frame}

    def test_hold_timeout_disables_follower(self, nodes):
        nodes.start_following()
        nodes.target_timer.cancel()
        nodes.wait_for_diagnostic("disabled")
        nodes.target_timer.reset()
        nodes.assert_commands_stop()

    @pytest.mark.parametrize("age", [5, -5])
    def test_target_with_past_or_future_stamp_prevents_enabling(self, nodes, age):
        nodes.target_age = age
        nodes.harness.wait_until(lambda: "target is stale" in enable_follower(nodes.harness).message)

    def test_disabling_stops_commands(self, nodes):
        nodes.start_following()
        assert enable_follower(nodes.harness, False).success
        nodes.assert_commands_stop()

    def test_target_frame_change_disables_follower(self, nodes):
        nodes.start_following()
        nodes.target_frame = nodes.camera_frame
        nodes.wait_for_diagnostic("disabled: the arm or the target has changed its frame")
