"""The faults of a stereo pair, with their messages."""

import math
from typing import NamedTuple

SAME_CAMERA = "both inputs show the same camera: switch the endoscope to 3D, or check the cables and the input names"
SWAPPED = "the cameras seem swapped: exchange left and right (or, if they are not, set `eye_order` to trusted)"
NEGATIVE_DISPARITY = (
    "the disparities are negative, so the cameras are swapped, or raw images are treated as rectified: "
    "exchange left and right, or set `geometry`"
)
LEFT_FROZEN = "the left image is frozen while the right one moves: check the left camera and its capture device"
RIGHT_FROZEN = "the right image is frozen while the left one moves: check the right camera and its capture device"
UNSYNCHRONIZED = "the cameras are unsynchronized, one lagging behind the other: synchronize them, or set `offset`"
EPIPOLAR_ERROR = (
    "stereo matches are off their rows (epipolar error), so the calibration is for another size, lens, zoom or "
    "geometry, or the cameras are unsynchronized: calibrate again, or set `geometry` or `offset`"
)
ZOOMED = (
    "the tissue's measured shape differs from before, so the zoom has changed and the calibration has not: "
    "restore the zoom, or calibrate again"
)
UNMATCHED = "the right image shows nothing of the left one: check that it is uncovered, and from the same endoscope"

MIN_FAULT_FREE_TIME = 0.2  # seconds without any fault before the next warning
MIN_REPEAT_INTERVAL = 5.0  # seconds without a fault of the same cause before the next warning


class StereoFault(NamedTuple):
    cause: str
    invalid_since: float | None = None
    """For a fault that is detected late, the stamp from which depths were invalid. None: from the current frame."""

    @property
    def message(self) -> str:
        return f"3D is withheld, because {self.cause}"


class WarningThrottle:
    """Limits an intermittent fault to one warning."""

    def __init__(self) -> None:
        self._last_stamp_by_cause: dict[str, float] = {}

    def should_warn(self, fault: StereoFault, stamp: float) -> bool:
        """Record that `fault` is active at `stamp`, and return whether to issue a warning."""
        time_since_any_fault = stamp - max(self._last_stamp_by_cause.values(), default=-math.inf)
        time_since_same_cause = stamp - self._last_stamp_by_cause.get(fault.cause, -math.inf)
        self._last_stamp_by_cause[fault.cause] = stamp
        return time_since_any_fault > MIN_FAULT_FREE_TIME and time_since_same_cause > MIN_REPEAT_INTERVAL
