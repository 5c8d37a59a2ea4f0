"""One camera of a stereo pair. Rectification applies to points, never to images."""

from dataclasses import astuple, dataclass
from typing import Any

import cv2
import numpy as np

from stir_tracking.errors import CalibrationError
from stir_tracking.frames import Array

MIN_BASELINE = 0.0005  # metres
MAX_BASELINE = 0.2
RECALIBRATION_HINT = "calibrate the stereo pair with camera_calibration and use its left.yaml and right.yaml"
_undistort_points: Any = getattr(cv2, "undistortPointsIter", cv2.undistortPoints)  # one function since OpenCV 5


@dataclass(frozen=True, eq=False)
class PinholeCamera:
    """K (3, 3), D (4 to 14,), R (3, 3) and P (3, 4), as in sensor_msgs/CameraInfo."""

    matrix: Array
    distortion: Array
    rectification: Array
    projection: Array

    def __post_init__(self) -> None:
        if not all(np.isfinite(array).all() for array in astuple(self)):
            raise CalibrationError(f"the calibration contains NaN or infinity: {RECALIBRATION_HINT}")
        if min(*self.matrix.diagonal()[:2], *self.projection.diagonal()[:2]) <= 0:
            raise CalibrationError(
                f"the camera is uncalibrated (its focal length is not positive): {RECALIBRATION_HINT}"
            )
        if len(self.distortion) not in (4, 5, 8, 12, 14):
            raise CalibrationError(
                f"{len(self.distortion)} distortion coefficients match no lens model: pass 4, 5, 8, 12 or 14"
            )
        validate_rotation(self.rectification, "rectification matrix")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PinholeCamera) and all(map(np.array_equal, vars(self).values(), vars(other).values()))

    @property
    def centre(self) -> Array:
        """The principal point of the rectified image."""
        return self.projection[:2, 2]

    def rectify(self, pixels: Array) -> Array:
        """Convert (N, 2) raw pixels to rectified pixels."""
        if not len(pixels):
            return np.empty((0, 2))
        rectified = _undistort_points(
            np.array(pixels, dtype=float).reshape(-1, 1, 2),
            self.matrix,
            self.distortion,
            R=self.rectification,
            P=self.projection,
            criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4),
        )
        return rectified[:, 0]

    def unrectify(self, rectified: Array) -> Array:
        """Convert (N, 2) rectified pixels to raw pixels."""
        if not len(rectified):
            return np.empty((0, 2))
        rays = self.rays(rectified) @ self.rectification
        return cv2.projectPoints(rays, np.zeros(3), np.zeros(3), self.matrix, self.distortion)[0][:, 0]

    def rays(self, rectified: Array) -> Array:
        """Return the (N, 3) points at depth 1 that project to (N, 2) rectified pixels."""
        rays = np.ones((len(rectified), 3))
        rays[:, :2] = (rectified - self.centre) / self.projection.diagonal()[:2]
        return rays


def validate_rotation(matrix: Array, name: str) -> None:
    if not np.allclose(matrix @ matrix.T, np.eye(3), atol=0.01) or np.linalg.det(matrix) < 0:
        raise CalibrationError(f"the {name} is not a rotation: {RECALIBRATION_HINT}")
