"""Settings of the predictor, the scanner, the follower and the simulation."""

import math
from dataclasses import dataclass

from stir_tracking.errors import StirError
from stir_tracking.settings import Settings, define_setting, define_timeout_setting

MAX_TOOL_LENGTH = 0.2  # metres


@dataclass(frozen=True)
class PredictorSettings(Settings):
    camera_delay: float = define_setting(0.0, "Seconds from an image's exposure to its stamp.", (0.0, 1))
    timeout: float = define_timeout_setting()


@dataclass(frozen=True)
class PredictorNodeSettings(Settings):
    rate: float = define_setting(100.0, "Publishing rate of predicted, in Hz.", (1, 1000), is_dynamic=True)
    lead: float = define_setting(
        0.0,
        "Seconds to predict beyond the current time, to compensate for the arm's latency.",
        (0.0, 1),
        is_dynamic=True,
    )
    fixed_frame: str = define_setting("", "The tf frame to filter and publish in. Empty: the camera's frame.")
    tf_wait: float = define_setting(
        0.1, "Timeout in seconds for the transform at an image's capture time.", (0.0, 1), is_dynamic=True
    )
    horizon: float = define_setting(
        1.0, "Horizon of forecasts in seconds, divided into ten steps.", (0.01, 10), is_dynamic=True
    )


@dataclass(frozen=True)
class ScanSettings(Settings):
    timeout: float = define_setting(
        0.3, "Age in seconds of the last image at which the target stops.", (0.01, 10), is_dynamic=True
    )
    max_speed: float = define_setting(
        0.05, "Maximum speed of the target in m/s, including the tissue's motion.", (0.0001, 1), is_dynamic=True
    )
    max_step: float = define_setting(
        0.001, "Maximum distance in metres between consecutive targets.", (0.00001, 0.1), is_dynamic=True
    )
    max_turn: float = define_setting(1.0, "Maximum angular speed of the target in rad/s.", (0.001, 10), is_dynamic=True)


@dataclass(frozen=True)
class FollowerSettings(Settings):
    arm: str = define_setting("", "The arm's namespace, such as /PSM1. Required.")
    tool_length: float = define_setting(
        math.nan, "Metres from setpoint_cp along its z axis to the tip, 0 to 0.2. Required."
    )
    convention: str = define_setting(
        "unstated",
        "The frame of setpoint_cp: the camera frame with dVRK axes or with optical axes, or another frame. Required.",
        choices=("unstated", "dvrk", "optical", "other"),
    )
    timeout: float = define_setting(
        0.1, "Age in seconds of the target or the setpoint at which the arm holds.", (0.01, 1)
    )
    patience: float = define_setting(
        2.0, "Hold timeout in seconds, after which the follower must be enabled again.", (0.0, 60), is_dynamic=True
    )
    max_speed: float = define_setting(0.02, "Maximum speed in m/s.", (0.0001, 0.2), is_dynamic=True)
    max_step: float = define_setting(
        0.0002, "Maximum distance in metres between consecutive commands.", (0.00001, 0.002), is_dynamic=True
    )
    max_turn: float = define_setting(0.5, "Maximum angular speed in rad/s.", (0.001, 3), is_dynamic=True)
    workspace: float = define_setting(
        0.05,
        "Maximum distance in metres from the tip's position at the time of enabling.",
        (0.001, 0.3),
        is_dynamic=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tool_length < 0 or self.tool_length > MAX_TOOL_LENGTH:
            raise StirError(f"`tool_length` is {self.tool_length:g}: it must be 0 to {MAX_TOOL_LENGTH} metres")

    def check_required(self) -> None:
        """Require `tool_length` and `convention`. The arm reports neither, and a wrong default errs by centimetres."""
        missing = []
        if math.isnan(self.tool_length):
            missing.append("`tool_length` (metres from setpoint_cp to the tip)")
        if self.convention == "unstated":
            missing.append("`convention` (dvrk, optical or other, for the frame of setpoint_cp)")
        if missing:
            raise StirError(f"the follower must be started with {' and '.join(missing)}")


@dataclass(frozen=True)
class DvrkFrameSettings(Settings):
    camera_frame: str = define_setting("ECM", "The dVRK's camera frame, which becomes the optical frame's parent.")


@dataclass(frozen=True)
class SimulationSettings(Settings):
    scan: bool = define_setting(
        False, "synthetic_camera: render a probe over a patch of points, and start a scan of it."
    )
    obey: bool = define_setting(
        False, "simulated_arm: execute servo_cp commands, instead of following target directly."
    )
    camera_frame: str = define_setting(
        "simulated_ECM", "simulated_arm: name of the dVRK camera frame that it reports in."
    )
    command_latency: float = define_setting(
        0.0, "simulated_arm: latency in seconds of servo_cp, free and hold.", (0.0, 1)
    )
