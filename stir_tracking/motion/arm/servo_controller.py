"""Connects a `Follower` to a CRTK arm: checks its state, relates its frame, and allows for endoscope motion."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import IDENTITY_POSE, OPTICAL_IN_DVRK, Pose
from stir_tracking.motion.arm.follower import Follower
from stir_tracking.motion.scanning.height_map import HeightMap
from stir_tracking.motion.settings import FollowerSettings

MAX_SETPOINT_ERROR = 0.001  # metres between the last command and the arm's setpoint, beyond what latency explains
MAX_DRAG = 0.001  # metres by which endoscope motion may displace the tool
SETTLING_TIME = 0.03  # seconds after a command by which the setpoint reflects it
MAX_CONVENTION_ANGLE = np.radians(45)
OPTICAL_POSE_BY_CONVENTION = {"dvrk": OPTICAL_IN_DVRK, "optical": IDENTITY_POSE}


class ArmPreemptedError(StirError):
    """The operator or another client controls the arm, so the follower must not resume automatically."""


class ArmState(NamedTuple):
    """As in crtk_msgs/OperatingState."""

    state: str
    is_homed: bool
    is_busy: bool

    @property
    def is_operational(self) -> bool:
        return self.state == "ENABLED" and self.is_homed

    def check_available(self) -> None:
        """Raise `ArmPreemptedError` unless the arm is enabled, homed and not busy."""
        if self.state != "ENABLED":
            raise ArmPreemptedError(f"the arm is {self.state or 'in no state'}, not ENABLED")
        if not self.is_homed:
            raise ArmPreemptedError("the arm is not homed")
        if self.is_busy:
            raise ArmPreemptedError("the arm is busy: its clutch is pressed, or another move is in progress")


class ArmFeedback(NamedTuple):
    stamp: float
    setpoint: Pose
    local_setpoint: Pose | None = None
    """The same setpoint in the arm's base frame, which does not move with the endoscope."""


class FrameConfig(NamedTuple):
    """The tf frames of the arm, the target and the images, and the `convention` setting of the arm's frame."""

    arm_frame: str
    target_frame: str
    image_frame: str
    """Empty if unknown."""
    convention: str

    def resolve_transform(self, lookup: Callable[[str, str], Pose]) -> Pose:
        """Return the pose of the target's frame in the arm's frame. `lookup(parent, child)` queries tf."""
        if not (self.arm_frame and self.target_frame):
            raise StirError("the target or the arm's setpoint has an empty frame_id: set the arm's base frame")
        transform = IDENTITY_POSE if self.arm_frame == self.target_frame else lookup(self.arm_frame, self.target_frame)
        if self.arm_frame != (self.image_frame or self.target_frame):
            return transform
        # The dVRK's registration gives its camera frame the image frame's name, so tf cannot distinguish the two.
        if self.convention not in OPTICAL_POSE_BY_CONVENTION:
            raise StirError(
                f"the arm and the images both name the frame {self.arm_frame}: set `convention` to dvrk or optical"
            )
        return OPTICAL_POSE_BY_CONVENTION[self.convention].compose(transform)

    def check_convention(self, lookup: Callable[[str, str], Pose]) -> None:
        """Raise `StirError` if the image frame's orientation in tf contradicts `convention`."""
        if self.convention not in OPTICAL_POSE_BY_CONVENTION or self.image_frame in ("", self.arm_frame):
            return
        expected = OPTICAL_POSE_BY_CONVENTION[self.convention].rotation  # its own inverse
        angle = (expected * lookup(self.arm_frame, self.image_frame).rotation).magnitude()
        if angle > MAX_CONVENTION_ANGLE:
            raise StirError(
                f"the rotation of {self.image_frame} in {self.arm_frame} differs by {np.degrees(angle):.0f} degrees "
                f"between tf and `convention` {self.convention}: correct one of them"
            )


class ServoController:
    """Commands the arm from one enabling to the next. It plans in the target's frame, so the arm's frame may move.

    `transform` is the result of `FrameConfig.resolve_transform`.
    """

    def __init__(self, settings: FollowerSettings, feedback: ArmFeedback, transform: Pose, now: float) -> None:
        self._settings = settings
        self._command_stamp = now
        self._follower = Follower(transform.inverse().compose(feedback.setpoint), settings)
        self._initial_frame_pose: Pose | None = None

    def compute_command(
        self, feedback: ArmFeedback, transform: Pose, target: Pose, height_map: HeightMap | None, now: float
    ) -> Pose:
        """Return the next `servo_cp` pose. On a `StirError`, the caller must send nothing."""
        settings = self._settings
        setpoint = transform.inverse().compose(feedback.setpoint)
        tip = setpoint.translate_along_z(settings.tool_length)
        if feedback.local_setpoint:
            self._check_drag(feedback.local_setpoint.compose(setpoint.inverse()), tip)
        commanded_tip = self._follower.command.translate_along_z(settings.tool_length)
        setpoint_error = np.linalg.norm(commanded_tip.position - tip.position)
        if setpoint_error > MAX_SETPOINT_ERROR + settings.max_speed * settings.timeout:
            raise ArmPreemptedError(
                f"the arm's setpoint is {setpoint_error:.4f} m from the last command: "
                "it ignores commands, or something else moves it"
            )
        if feedback.stamp > self._command_stamp + SETTLING_TIME:
            self._follower.command = setpoint
        command = self._follower.compute_command(target, now - self._command_stamp, height_map)
        self._command_stamp = now
        return transform.compose(command)

    def _check_drag(self, frame_pose: Pose, tip: Pose) -> None:
        """`frame_pose` is the target's frame in the arm's base. If it changes, a constant command moves the tool."""
        self._initial_frame_pose = self._initial_frame_pose or frame_pose
        if np.linalg.norm(frame_pose.compose(tip).position - self._initial_frame_pose.compose(tip).position) > MAX_DRAG:
            raise StirError(
                "the endoscope or the arm's base has moved, and would drag the tool: "
                "move it slowly, and set the predictor's `fixed_frame`"
            )
