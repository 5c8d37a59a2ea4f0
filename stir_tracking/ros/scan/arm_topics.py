"""The topics of a node that moves an arm: scan targets, a CRTK arm's feedback, and its clutch."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from geometry_msgs.msg import PoseStamped
from rclpy.qos import QoSProfile, ReliabilityPolicy
from sensor_msgs.msg import Joy
from std_msgs.msg import Empty
from stir_msgs.msg import Relief

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.arm.clutch import ClutchRecovery
from stir_tracking.motion.arm.servo_controller import ArmFeedback, ArmState
from stir_tracking.motion.scanning.height_map import HeightMap
from stir_tracking.ros.base.node import StirNode
from stir_tracking.ros.base.subscriptions import AdaptiveSubscription
from stir_tracking.ros.messages.convert import to_seconds
from stir_tracking.ros.messages.poses import from_pose_message

LATEST_ONLY_QOS = QoSProfile(depth=1, reliability=ReliabilityPolicy.BEST_EFFORT)
MAX_LEAD = 1.0  # seconds by which a stamp may be in the future
DISCOVERY_PERIOD = 0.2  # seconds
# The first that has a publisher is used: the button's input (dVRK 2.4 and later), then the arm's event.
CLUTCH_TOPICS = ("IO/arm_clutch", "arm_clutch", "manip_clutch")
BUTTON_PRESSED = 1  # 0 is released, and 2 is a completed click


def import_crtk_messages() -> ModuleType:
    """Import `crtk_msgs` on demand, because only workspaces that control an arm have it."""
    try:
        import crtk_msgs.msg
    except ImportError:
        raise StirError("an arm's state needs the package crtk_msgs: source the dVRK's workspace") from None
    return crtk_msgs.msg


class LatestMessage:
    """The latest message on a topic, which is valid while its stamp and its receipt are both within `timeout`."""

    def __init__(self, node: StirNode, message_type: type, topic: str, timeout: float) -> None:
        self._node = node
        self._topic = node.resolve_topic_name(topic)
        self._timeout = timeout
        self._message = message_type()
        self._receive_time = -np.inf
        node.create_subscription(message_type, topic, self._on_message, LATEST_ONLY_QOS)

    @property
    def stamp(self) -> float:
        return to_seconds(self._message.header.stamp)

    @property
    def frame(self) -> str:
        return self._message.header.frame_id.lstrip("/")

    @property
    def has_publisher(self) -> bool:
        return self._node.count_publishers(self._topic) > 0

    def read_message(self) -> Any:
        """Return the message, or raise `StirError` if it is stale."""
        age = self._node.get_clock().now().nanoseconds / 1e9 - self.stamp
        has_valid_stamp = self.stamp and -MAX_LEAD < age < self._timeout
        if time.monotonic() - self._receive_time > self._timeout or not has_valid_stamp:
            raise StirError(f"{self._topic} is stale: it has no message within the `timeout` of {self._timeout:g} s")
        return self._message

    def read_pose(self) -> Pose:
        return from_pose_message(self.read_message().pose)

    def _on_message(self, message: Any) -> None:
        self._message = message
        self._receive_time = time.monotonic()


class TargetInput:
    def __init__(self, node: StirNode, timeout: float) -> None:
        self._target = LatestMessage(node, PoseStamped, "target", timeout)
        self._relief = LatestMessage(node, Relief, "relief", timeout)

    def read_target(self) -> tuple[Pose, HeightMap | None, str]:
        """Return the target, the height map and their frame. The map is None only if `relief` has no publisher."""
        target = self._target.read_pose()
        frame = self._target.frame
        if not self._relief.has_publisher:
            return target, None, frame
        relief = self._relief.read_message()
        if self._relief.frame != frame:
            raise StirError(f"the relief and the target are in different frames: {self._relief.frame} and {frame}")
        up = np.array([relief.up.x, relief.up.y, relief.up.z])
        return target, HeightMap.from_flat_array(np.array(relief.positions), up, relief.spacing), frame


class ArmInput:
    """`on_state` receives every change of state, however brief, with its stamp."""

    def __init__(self, node: StirNode, arm: str, timeout: float, on_state: Callable[[ArmState, float], None]) -> None:
        self._setpoint = LatestMessage(node, PoseStamped, f"{arm}/setpoint_cp", timeout)
        self._local_setpoint = LatestMessage(node, PoseStamped, f"{arm}/local/setpoint_cp", timeout)
        self._state: ArmState | None = None
        self._on_state = on_state
        # The dVRK publishes its state only when it changes, and latches it.
        topics = [(import_crtk_messages().OperatingState, node.resolve_topic_name(f"{arm}/operating_state"))]
        self._state_subscription = AdaptiveSubscription(node, topics, self._on_state_message, "auto", latched=True)
        node.create_steady_timer(DISCOVERY_PERIOD, self._discover_publisher)

    def read_feedback(self) -> tuple[ArmFeedback, str]:
        """Return the setpoints and the frame of `setpoint_cp`. Raises `StirError` unless the arm may be commanded."""
        if self._state is None:
            raise StirError(f"no message has arrived on {self._state_subscription.topic}")
        self._state.check_available()
        local_setpoint = self._local_setpoint.read_pose() if self._local_setpoint.has_publisher else None
        return ArmFeedback(self._setpoint.stamp, self._setpoint.read_pose(), local_setpoint), self._setpoint.frame

    def _on_state_message(self, message: Any) -> None:
        self._state = ArmState(message.state, message.is_homed, message.is_busy)
        self._on_state(self._state, to_seconds(message.header.stamp))

    def _discover_publisher(self) -> None:
        self._state_subscription.match_publishers()
        if not self._state_subscription.has_publisher:
            self._state = None


class ClutchGuard:
    """Connects a `ClutchRecovery` to the clutch button, and to CRTK's `free` and `hold`."""

    def __init__(self, node: StirNode, arm: str) -> None:
        self.recovery = ClutchRecovery()
        self._is_pressed = False
        self._publishers = {name: node.create_publisher(Empty, f"{arm}/{name}", 1) for name in ("free", "hold")}
        topics = [(Joy, node.resolve_topic_name(f"{arm}/{topic}")) for topic in CLUTCH_TOPICS]
        self._button = AdaptiveSubscription(node, topics, self._on_button, "auto", latched=True)
        node.create_steady_timer(DISCOVERY_PERIOD, self._discover_button)

    @property
    def has_button(self) -> bool:
        return self._button.has_publisher

    def publish_recovery(self, now: float) -> None:
        if command := self.recovery.select_command(self._is_pressed, now):
            self._publishers[command].publish(Empty())

    def _on_button(self, message: Joy) -> None:
        self._is_pressed = list(message.buttons[:1]) == [BUTTON_PRESSED]

    def _discover_button(self) -> None:
        self._button.match_publishers()
        self._is_pressed &= self._button.has_publisher
