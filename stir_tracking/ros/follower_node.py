"""The `follower` node: an example that moves a CRTK arm to `target`. No launch file starts it by default."""

import time

from geometry_msgs.msg import PoseStamped
from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from std_srvs.srv import SetBool
from stir_msgs.msg import TrackedPoints

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.arm.servo_controller import ArmPreemptedError, ArmState, FrameConfig, ServoController
from stir_tracking.motion.settings import FollowerSettings
from stir_tracking.ros.base.diagnostics import WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.messages.poses import TransformLookup, to_pose_message
from stir_tracking.ros.scan.arm_topics import CLUTCH_TOPICS, LATEST_ONLY_QOS, ArmInput, ClutchGuard, TargetInput

SERVO_RATE = 200  # Hz


class FollowerNode(StirNode):
    """It holds by sending no command, so that the arm stays at its last setpoint."""

    def __init__(self) -> None:
        super().__init__("follower")
        self._settings = self.declare_settings(FollowerSettings, self._on_settings)
        self.check_parameters()
        arm = self._settings.arm.rstrip("/")
        if not arm:
            raise StirError("the follower needs an arm: pass its namespace, as in -p arm:=/PSM1")
        self._transforms = TransformLookup(self)
        self._diagnostics = DiagnosticsPublisher(self)
        self._target_input = TargetInput(self, self._settings.timeout)
        self._clutch = ClutchGuard(self, arm)
        self._arm_input = ArmInput(self, arm, self._settings.timeout, self._on_arm_state)
        self._servo_publisher = self.create_publisher(PoseStamped, f"{arm}/servo_cp", 1)
        self._controller: ServoController | None = None  # None while disabled
        self._frames = FrameConfig("", "", "", self._settings.convention)
        self._serialized_tracks = b""
        self._warning = ""
        self._last_command_time = 0.0
        self.create_subscription(TrackedPoints, "tracks", self._on_tracks, LATEST_ONLY_QOS, raw=True)
        self.create_service(SetBool, "~/enable", self._on_enable)
        self.create_steady_timer(1 / SERVO_RATE, self._publish_command)
        self.create_steady_timer(1.0, self._publish_diagnostics)

    def _on_settings(self, settings: FollowerSettings) -> None:
        if self._controller is not None:
            raise StirError("the follower's limits cannot change while it is enabled: disable it first")
        self._settings = settings

    def _on_enable(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        self._controller = None
        self._warning = ""
        try:
            if request.data:
                self._start_controller()
            response.success = True
        except StirError as error:
            response.message = str(error)
        return response

    def _start_controller(self) -> None:
        """Enable the follower, provided that a trial command, which is not sent, passes every check."""
        self._settings.check_required()
        feedback, arm_frame = self._arm_input.read_feedback()
        target, height_map, target_frame = self._target_input.read_target()
        self._frames = FrameConfig(arm_frame, target_frame, self._get_image_frame(), self._settings.convention)
        transform = self._frames.resolve_transform(self._get_transform)
        now = self._get_time()
        self._frames.check_convention(self._get_transform)
        controller = ServoController(self._settings, feedback, transform, now)
        controller.compute_command(feedback, transform, target, height_map, now)
        self._controller = controller
        self._last_command_time = time.monotonic()

    def _stop_controller(self, error: StirError) -> None:
        self._controller = None
        self._warning = f"disabled: {error}"

    def _publish_command(self) -> None:
        if self._controller is None:
            self._clutch.publish_recovery(self._get_time())
            return
        try:
            feedback, arm_frame = self._arm_input.read_feedback()
            target, height_map, target_frame = self._target_input.read_target()
            if (arm_frame, target_frame) != (self._frames.arm_frame, self._frames.target_frame):
                raise ArmPreemptedError("the arm or the target has changed its frame")
            transform = self._frames.resolve_transform(self._get_transform)
            command = self._controller.compute_command(feedback, transform, target, height_map, self._get_time())
        except StirError as error:
            self._warning = f"holding: {error}"
            has_timed_out = time.monotonic() - self._last_command_time > self._settings.patience
            if isinstance(error, ArmPreemptedError) or has_timed_out:
                self._stop_controller(error)
            return
        self._warning = ""
        self._last_command_time = time.monotonic()
        header = Header(stamp=self.get_clock().now().to_msg(), frame_id=arm_frame)
        self._servo_publisher.publish(PoseStamped(header=header, pose=to_pose_message(command)))
        self._clutch.recovery.record_servo(self._get_time())

    def _on_arm_state(self, state: ArmState, stamp: float) -> None:
        self._clutch.recovery.record_state(state, stamp)
        try:
            if self._controller:
                state.check_available()
        except ArmPreemptedError as error:
            self._stop_controller(error)

    def _on_tracks(self, serialized: bytes) -> None:
        """Only the frame_id is needed, and deserializing every message would delay commands."""
        self._serialized_tracks = serialized

    def _get_image_frame(self) -> str:
        if self._serialized_tracks:
            return deserialize_message(self._serialized_tracks, TrackedPoints).header.frame_id.lstrip("/")
        if self.count_publishers(topic := self.resolve_topic_name("tracks")):
            raise StirError(f"no message has arrived on {topic}, which provides the images' frame_id")
        return ""

    def _get_transform(self, parent: str, child: str) -> Pose:
        return self._transforms.get_latest_pose(parent, child, self._get_time() - self._settings.timeout)

    def _get_time(self) -> float:
        return self.get_clock().now().nanoseconds / 1e9

    def _publish_diagnostics(self) -> None:
        is_enabled = self._controller is not None
        problems = [DiagnosticProblem(WARN, self._warning)] if self._warning else []
        if is_enabled and not self._clutch.has_button:
            topics = ", ".join(CLUTCH_TOPICS)
            problems.append(
                DiagnosticProblem(WARN, f"the arm publishes none of {topics}: a late servo_cp cannot be undone")
            )
        self._diagnostics.publish(problems, {"enabled": is_enabled})


def main() -> int:
    return spin_node(FollowerNode)
