"""The follower's recovery from commands that are in flight as the clutch changes, through rclpy."""

import time

import numpy as np
import pytest
from crtk_msgs.msg import OperatingState
from geometry_msgs.msg import PoseStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from scan_harness import FOLLOWER_PARAMETERS, create_header, open_harness, wait_until_enabled
from scan_helpers import FACING_CAMERA
from std_msgs.msg import Empty
from std_srvs.srv import SetBool

from stir_tracking.geometry.poses import Pose
from stir_tracking.ros.messages.poses import to_pose_message

pytestmark = pytest.mark.real_time


class DelayedArm:
    """A follower with a constant target, and a simulated arm that executes its commands 0.1 s late."""

    def __init__(self, harness):
        self.harness = harness
        harness.start_node("simulated_arm", obey=True, camera_frame="camera", command_latency=0.1)
        harness.start_node("follower", patience=60, **FOLLOWER_PARAMETERS)
        self.free_commands = harness.record_topic(Empty, "simulated_arm/free")
        self.hold_commands = harness.record_topic(Empty, "simulated_arm/hold")
        self._tips = harness.record_topic(PoseStamped, "simulated_arm/tip")
        self._servo_commands = harness.record_topic(PoseStamped, "simulated_arm/servo_cp")
        publisher = harness.get_publisher(PoseStamped, "target")
        pose = to_pose_message(Pose(np.array([0, 0, 0.05]), FACING_CAMERA))
        harness.node.create_timer(
            0.02, lambda: publisher.publish(PoseStamped(header=create_header(time.time()), pose=pose))
        )
        self._clutch_client = harness.node.create_client(SetBool, "simulated_arm/clutch")
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._state_publisher = harness.get_publisher(OperatingState, "simulated_arm/operating_state", latched_qos)
        harness.wait_until(lambda: self._clutch_client.service_is_ready() and self._tips)

    def set_clutch(self, is_pressed):
        future = self._clutch_client.call_async(SetBool.Request(data=is_pressed))
        self.harness.wait_until(future.done)

    def publish_state(self, is_busy):
        header = create_header(time.time())
        self._state_publisher.publish(OperatingState(header=header, state="ENABLED", is_homed=True, is_busy=is_busy))

    def start_following(self):
        wait_until_enabled(self.harness)
        command_count = len(self._servo_commands)
        self.harness.wait_until(lambda: len(self._servo_commands) > command_count + 30)

    def measure_retraction(self):
        """Return the metres by which the tip retracts in 0.3 s, once every command in flight has arrived."""
        self.harness.spin_for(0.8)
        start_depth = self._tips[-1].pose.position.z
        self._tips.clear()
        self.harness.wait_until(lambda: len(self._tips) >= 30)
        return start_depth - self._tips[-1].pose.position.z


@pytest.fixture(scope="module")
def shared_arm(tmp_path_factory):
    with open_harness(tmp_path_factory) as harness:
        yield DelayedArm(harness)


@pytest.fixture
def arm(shared_arm):
    shared_arm.set_clutch(False)
    shared_arm.free_commands.clear()
    shared_arm.hold_commands.clear()
    return shared_arm


def test_disabled_follower_ignores_clutch(arm):
    arm.set_clutch(True)
    assert arm.measure_retraction() > 0.002
    assert not arm.free_commands


def test_busy_state_without_clutch_does_not_free_arm(arm):
    arm.start_following()
    for is_busy in (True, False):  # as during another client's trajectory
        arm.publish_state(is_busy)
        arm.harness.spin_for(0.4)
    assert not arm.free_commands
    assert not arm.hold_commands


def test_clutch_frees_arm_despite_servo_in_flight(arm):
    arm.start_following()
    arm.set_clutch(True)
    assert arm.measure_retraction() > 0.002
    assert arm.free_commands
    arm.set_clutch(False)
    assert arm.measure_retraction() == pytest.approx(0, abs=1e-9)
    assert not arm.hold_commands


def test_clutch_release_holds_arm_despite_free_in_flight(arm):
    arm.start_following()
    arm.set_clutch(True)
    arm.harness.wait_until(lambda: arm.free_commands)
    arm.set_clutch(False)
    assert arm.measure_retraction() == pytest.approx(0, abs=1e-9)
    assert arm.hold_commands
