"""The `simulated_arm` node: a `SimulatedArm` with the dVRK's topic names."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from geometry_msgs.msg import PoseStamped
from rclpy.qos import DurabilityPolicy, QoSProfile
from sensor_msgs.msg import Joy
from std_msgs.msg import Empty, Header
from std_srvs.srv import SetBool
from tf2_ros import TransformBroadcaster

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import OPTICAL_IN_DVRK
from stir_tracking.motion.arm.follower import Follower
from stir_tracking.motion.arm.simulated import TOOL_LENGTH, SimulatedArm
from stir_tracking.motion.settings import FollowerSettings, SimulationSettings
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.messages.poses import from_pose_message, to_pose_message, to_transform_message
from stir_tracking.ros.scan.arm_topics import TargetInput, import_crtk_messages

UPDATE_RATE = 100  # Hz
TF_RATE = 50  # Hz
CART_FRAME = "simulated_Cart"
BASE_FRAME = "simulated_arm_base"
LATCHED_QOS = QoSProfile(depth=10, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class SimulatedArmNode(StirNode):
    """Unless `obey` is set, it has no command topics and does not need crtk_msgs."""

    def __init__(self) -> None:
        super().__init__("simulated_arm")
        self._settings = self.declare_settings(SimulationSettings)
        self._arm = SimulatedArm()
        self._commands_in_flight: deque[tuple[float, Callable[[], None]]] = deque()
        topics = ("setpoint_cp", "measured_cp", "local/setpoint_cp", "tip")
        self._pose_publishers = {topic: self.create_publisher(PoseStamped, f"~/{topic}", 1) for topic in topics}
        if self._settings.obey:
            self._create_command_interface()
        else:
            self._create_target_follower()
        self.create_steady_timer(1 / UPDATE_RATE, self._update_arm)

    def _create_command_interface(self) -> None:
        crtk = import_crtk_messages()
        arm = self._arm
        broadcaster = TransformBroadcaster(self)
        state_publisher = self.create_publisher(crtk.OperatingState, "~/operating_state", LATCHED_QOS)
        button_publisher = self.create_publisher(Joy, "~/IO/arm_clutch", LATCHED_QOS)

        def publish_state() -> None:
            state_publisher.publish(crtk.OperatingState(header=self._create_header(""), **arm.state._asdict()))

        def broadcast_endoscope_pose() -> None:
            header = self._create_header(CART_FRAME)
            camera_frame = self._settings.camera_frame.lstrip("/")
            broadcaster.sendTransform(to_transform_message(arm.endoscope_pose, header, camera_frame))

        def on_state_command(message: Any) -> None:
            arm.apply_state_command(message.string)
            publish_state()

        def on_clutch(request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
            button_publisher.publish(Joy(header=self._create_header(""), buttons=[int(request.data)]))
            arm.set_clutch(request.data)
            publish_state()
            response.success = arm.state.is_busy == request.data
            return response

        def on_endoscope(message: PoseStamped) -> None:
            arm.endoscope_pose = from_pose_message(message.pose)

        def on_servo(message: PoseStamped) -> None:
            self._queue_command(partial(arm.servo, from_pose_message(message.pose)))

        self._subscribe_command(PoseStamped, "servo_cp", on_servo)
        self._subscribe_command(Empty, "free", lambda _: self._queue_command(arm.free))
        self._subscribe_command(Empty, "hold", lambda _: self._queue_command(arm.hold))
        self._subscribe_command(PoseStamped, "endoscope", on_endoscope)
        self._subscribe_command(crtk.StringStamped, "state_command", on_state_command, depth=10)
        self.create_service(SetBool, "~/clutch", on_clutch)
        self.create_steady_timer(1 / TF_RATE, broadcast_endoscope_pose)
        publish_state()

    def _subscribe_command(
        self, message_type: type, topic: str, callback: Callable[[Any], None], depth: int = 1
    ) -> None:
        """Subscribe to a private topic, and log invalid messages."""

        def on_message(message: Any) -> None:
            try:
                callback(message)
            except StirError as error:
                self.get_logger().warning(str(error), throttle_duration_sec=5)

        self.create_subscription(message_type, f"~/{topic}", on_message, depth)

    def _queue_command(self, command: Callable[[], None]) -> None:
        self._commands_in_flight.append((time.monotonic() + self._settings.command_latency, command))
        self._execute_due_commands()

    def _execute_due_commands(self) -> None:
        while self._commands_in_flight and self._commands_in_flight[0][0] <= time.monotonic():
            _, command = self._commands_in_flight.popleft()
            command()

    def _create_target_follower(self) -> None:
        settings = FollowerSettings(tool_length=TOOL_LENGTH, convention="dvrk")
        target_input = TargetInput(self, settings.timeout)
        follower = Follower(OPTICAL_IN_DVRK.compose(self._arm.setpoint), settings)

        def move_to_target() -> None:
            with suppress(StirError):  # the arm holds
                target, height_map, _ = target_input.read_target()
                self._arm.servo(OPTICAL_IN_DVRK.compose(follower.compute_command(target, 1 / UPDATE_RATE, height_map)))

        self.create_steady_timer(1 / UPDATE_RATE, move_to_target)

    def _update_arm(self) -> None:
        self._execute_due_commands()
        self._arm.advance_time(1 / UPDATE_RATE)
        header = self._create_header(self._settings.camera_frame)
        setpoint = self._arm.setpoint
        for topic, topic_header, pose in (
            ("setpoint_cp", header, setpoint),
            ("measured_cp", header, setpoint),
            ("local/setpoint_cp", Header(stamp=header.stamp, frame_id=BASE_FRAME), self._arm.local_setpoint),
            ("tip", header, self._arm.tip),
        ):
            self._pose_publishers[topic].publish(PoseStamped(header=topic_header, pose=to_pose_message(pose)))

    def _create_header(self, frame: str) -> Header:
        return Header(stamp=self.get_clock().now().to_msg(), frame_id=frame)


def main() -> int:
    return spin_node(SimulatedArmNode)
