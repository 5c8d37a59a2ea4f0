"""First-order model of a small error in the relative orientation of two calibrated cameras.

Coordinates are rectified and normalized: pixels from the principal point, divided by the focal length. The six
parameters are the right camera's pitch, roll, relative focal length error, yaw and principal row error, and the tilt
of the baseline. Signs are such that each adds to the row offset (left row minus right row).
"""

from typing import Any

from stir_tracking.frames import Array

PITCH, ROLL, SCALE, YAW, PRINCIPAL_ROW, BASELINE_TILT = range(6)
PARAMETER_COUNT = 6


def compute_row_basis(x: Any, y: Any, disparity: Any) -> list[Any]:
    """The derivative of the row offset by each parameter, at left coordinates. Takes arrays or tensors."""
    right_x = x - disparity
    return [1 + y * y, right_x, y, right_x * y, y * 0 + 1, disparity]


def compute_row_offsets(parameters: Any, x: Any, y: Any, disparity: Any) -> Any:
    """The left row minus the right row of a correct match. Takes arrays or tensors."""
    return sum(parameters[index] * term for index, term in enumerate(compute_row_basis(x, y, disparity)))


def compute_disparity_corrections(parameters: Array, x: Array, y: Array, disparity: Array) -> Array:
    """The amount to add to measured disparities.

    Yaw is omitted. A calibration offsets a yaw error with a principal column error, which leaves the same row offsets
    and no disparity error, so the estimated yaw only bounds the disparity error.
    """
    right_x = x - disparity
    return parameters[ROLL] * y - (parameters[SCALE] + parameters[PITCH] * y) * right_x
