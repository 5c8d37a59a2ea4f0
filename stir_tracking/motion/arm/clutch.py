"""Restores the control mode that the clutch selects, when a command was in flight as the clutch changed."""

import math
from typing import Literal

from stir_tracking.motion.arm.servo_controller import ArmState

MAX_COMMAND_LATENCY = 0.25  # seconds from sending a command to its execution
REPEAT_PERIOD = 0.02  # seconds

ModeCommand = Literal["free", "hold"]


class ClutchRecovery:
    """A dVRK runs `free` when its clutch is pressed and `hold` when it is released. A later command overrides that.

    So a late `servo_cp` or `hold` is followed by `free`, and a late `free` by `hold`. Each is repeated until the late
    command must have arrived, because ROS does not order messages across topics. Times are on the arm's clock.
    """

    def __init__(self) -> None:
        self._state: ArmState | None = None
        self._state_stamp = -math.inf
        self._position_command_stamp = -math.inf
        self._free_stamp = -math.inf
        self._sent_stamp = -math.inf
        self._sent_command: ModeCommand | None = None

    def record_servo(self, now: float) -> None:
        """Record that a `servo_cp` was sent."""
        self._position_command_stamp = now
        self._free_stamp = -math.inf

    def record_state(self, state: ArmState, stamp: float) -> None:
        """`stamp` is when the state changed, so that a delay in receiving it does not cancel the recovery."""
        if state != self._state:
            self._state = state
            self._state_stamp = stamp

    def select_command(self, is_clutch_pressed: bool, now: float) -> ModeCommand | None:
        """Return the command to send now. `is_busy` alone never frees the arm, because a trajectory also sets it."""
        state = self._state
        if state is None or not state.is_operational or state.is_busy != is_clutch_pressed:
            return None
        command: ModeCommand = "free" if is_clutch_pressed else "hold"
        deadline = (self._position_command_stamp if is_clutch_pressed else self._free_stamp) + MAX_COMMAND_LATENCY
        if min(self._state_stamp, now) >= deadline:
            return None
        is_repeat = command == self._sent_command
        if is_repeat and (self._sent_stamp >= deadline or abs(now - self._sent_stamp) < REPEAT_PERIOD):
            return None
        self._sent_command = command
        self._sent_stamp = now
        if is_clutch_pressed:
            self._free_stamp = now
        else:
            self._position_command_stamp = now
        return command
