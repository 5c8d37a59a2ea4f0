"""A simulated dVRK patient-side arm, with ideal joints and the real arm's state and clutch behaviour."""

import numpy as np
from scipy.spatial.transform import Rotation

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import IDENTITY_POSE, Pose
from stir_tracking.motion.arm.servo_controller import ArmState

TOOL_LENGTH = 0.0102  # metres, of a large needle driver
HOME_POSE = Pose(np.array([0.0, 0.0, 0.04]), Rotation.identity())
BASE_POSE = Pose(np.array([0.08, 0.0, -0.06]), Rotation.from_euler("y", -0.6))
RETRACTION_SPEED = 0.01  # m/s at which the operator retracts the clutched arm
SAG_SPEED = 0.002  # m/s at which a free arm sinks without an operator
STATE_BY_COMMAND = {"enable": "ENABLED", "disable": "DISABLED", "pause": "PAUSED", "resume": "ENABLED"}


class SimulatedArm:
    """Setpoints and commands are wrist poses in the dVRK's camera frame, whose pose on the cart is `endoscope_pose`."""

    def __init__(self, tool_length: float = TOOL_LENGTH) -> None:
        self.endoscope_pose = IDENTITY_POSE
        self.state = ArmState("ENABLED", is_homed=True, is_busy=False)
        self.is_free = False
        self.is_clutch_pressed = False
        self._wrist_pose = HOME_POSE
        self._tool_length = tool_length

    @property
    def setpoint(self) -> Pose:
        return self.endoscope_pose.inverse().compose(self._wrist_pose)

    @property
    def local_setpoint(self) -> Pose:
        return BASE_POSE.inverse().compose(self._wrist_pose)

    @property
    def tip(self) -> Pose:
        """In the camera frame. The real arm does not report it."""
        return self.setpoint.translate_along_z(self._tool_length)

    def servo(self, command: Pose) -> None:
        """CRTK's `servo_cp`. A busy arm executes it too, so it returns a clutched arm to position control."""
        if self.state.is_operational:
            self._wrist_pose = self.endoscope_pose.compose(command)
            self.is_free = False

    def free(self) -> None:
        """CRTK's `free`: zero effort, whether or not the clutch is pressed. `state` does not reflect it."""
        self.is_free |= self.state.is_operational

    def hold(self) -> None:
        """CRTK's `hold`: position control at the current pose, even while the clutch is pressed."""
        self.servo(self.setpoint)

    def set_clutch(self, is_pressed: bool) -> None:
        self.is_clutch_pressed = is_pressed
        if self.state.is_operational:
            self.state = self.state._replace(is_busy=is_pressed)
            self.is_free = is_pressed

    def apply_state_command(self, command: str) -> None:
        """CRTK's `state_command`."""
        if command in STATE_BY_COMMAND:
            self.state = self.state._replace(state=STATE_BY_COMMAND[command], is_busy=False)
        elif command in ("home", "unhome"):
            self.state = self.state._replace(is_homed=command == "home", is_busy=False)
        else:
            raise StirError(f"unknown state command {command!r}: use {', '.join(STATE_BY_COMMAND)}, home or unhome")
        self.is_free = False

    def advance_time(self, seconds: float) -> None:
        if self.is_free:
            speed = -RETRACTION_SPEED if self.is_clutch_pressed else SAG_SPEED
            self._wrist_pose = self._wrist_pose.translate_along_z(speed * seconds)
