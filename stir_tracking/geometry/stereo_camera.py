"""Stereo geometry: from pixels and disparities to metres, and back."""

from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import numpy as np

from stir_tracking.errors import CalibrationError
from stir_tracking.frames import Array, Size, format_size
from stir_tracking.geometry.calibration import open_calibration, parse_camera_infos
from stir_tracking.geometry.pinhole_camera import MAX_BASELINE, MIN_BASELINE, RECALIBRATION_HINT, PinholeCamera

MAX_CENTRE_OFFSET = 0.1
"""The principal point's maximum offset from the image centre, as a fraction of a size that the calibration omits."""
MAX_DIAGONAL_OFFSET = 0.035
"""The same limit for an offset of equal sign on both axes, which resizing causes and a lens seldom does."""


@dataclass(frozen=True)
class StereoCamera:
    """A calibrated stereo pair. Positions are metres in the rectified left optical frame.

    Disparity is in rectified pixels, relative to each camera's own principal point, so it is always positive.
    """

    left: PinholeCamera
    right: PinholeCamera
    size: Size | None = None

    def __post_init__(self) -> None:
        left = self.left.projection
        right = self.right.projection
        if left[0, 3] != 0:
            cause = "the cameras are swapped" if right[0, 3] == 0 else "only the right P may contain the baseline"
            raise CalibrationError(
                f"the left camera's P[0,3] is {left[0, 3]:g}, not 0 ({cause}): pass left, then right"
            )
        if self.baseline == 0:
            raise CalibrationError(
                f"the baseline is zero, as in gscam's default or two monocular calibrations: {RECALIBRATION_HINT}"
            )
        if self.baseline < 0:
            raise CalibrationError(
                "the baseline is mirrored (the right camera is on the left): swap the cameras and calibrate again"
            )
        if not MIN_BASELINE <= self.baseline <= MAX_BASELINE:
            raise CalibrationError(
                f"a baseline of {self.baseline:g} m is outside the valid range of {MIN_BASELINE} to {MAX_BASELINE} m: "
                "calibrate with the size of the board's squares in metres"
            )
        if not np.allclose(left[[0, 1, 1], [0, 1, 2]], right[[0, 1, 1], [0, 1, 2]], rtol=1e-3):
            raise CalibrationError(
                f"the left and right projection matrices are not from one stereo calibration: {RECALIBRATION_HINT}"
            )

    @staticmethod
    def load(
        path: str | PathLike[str], right: str | PathLike[str] | None = None, *, rectified: bool = False
    ) -> "StereoCamera":
        """Read STIR's calib.json, an OpenCV YAML file, or ROS's left and right YAML files.

        Pass `rectified` if the images have already been rectified with this calibration.
        """
        with open_calibration(path, right, rectified) as calibration:
            camera = StereoCamera(*calibration)
        return camera.for_rectified_images() if rectified else camera

    @staticmethod
    def from_camera_info(left: Any, right: Any, *, rectified: bool = False) -> "StereoCamera":
        """Create a camera from two sensor_msgs/CameraInfo messages, from rclpy or from a bag."""
        camera = StereoCamera(*parse_camera_infos(left, right, rectified))
        return camera.for_rectified_images() if rectified else camera

    def for_rectified_images(self) -> "StereoCamera":
        """Return the camera whose raw pixels are this camera's rectified pixels."""
        left, right = (
            PinholeCamera(camera.projection[:, :3].copy(), np.zeros(5), np.eye(3), camera.projection)
            for camera in (self.left, self.right)
        )
        return replace(self, left=left, right=right)

    @property
    def focal_length(self) -> float:
        """Rectified pixels."""
        return float(self.left.projection[0, 0])

    @property
    def baseline(self) -> float:
        """Metres."""
        return float(-self.right.projection[0, 3] / self.right.projection[0, 0])

    def check_size(self, size: Size) -> None:
        """Raise `CalibrationError` if this calibration cannot apply to images of `size`."""
        mismatch = f"but the images are {format_size(size)}: use a calibration made at that size"
        if self.size is not None and self.size != size:
            raise CalibrationError(f"the calibration is for {format_size(self.size)} images, {mismatch}")
        centre = (self.left.matrix[:2, 2] + self.right.matrix[:2, 2]) / 2
        offset = centre / size - 0.5
        diagonal_offset = max(offset.min(), -offset.max())
        if self.size is None and (abs(offset).max() > MAX_CENTRE_OFFSET or diagonal_offset > MAX_DIAGONAL_OFFSET):
            raise CalibrationError(
                f"the calibration implies an image size of about {2 * centre[0]:.0f}x{2 * centre[1]:.0f}, {mismatch}, "
                "or, if that size is correct, add image_width and image_height to the file"
            )

    def back_project(self, pixels: Array, disparities: Array) -> Array:
        """Return the (N, 3) positions of (N, 2) left pixels with (N,) disparities."""
        return self.left.rays(self.left.rectify(pixels)) * (self.focal_length * self.baseline / disparities)[:, None]

    def project(self, positions: Array) -> tuple[Array, Array]:
        """Return the (N, 2) left and right pixels of (N, 3) positions."""
        homogeneous = np.column_stack([positions, np.ones(len(positions))])
        left, right = (
            camera.unrectify(homogeneous @ camera.projection[:2].T / positions[:, 2:])
            for camera in (self.left, self.right)
        )
        return left, right

    def compare(self, left: Array, right: Array) -> tuple[Array, Array]:
        """Return the (N,) disparities and epipolar errors (rectified left row minus right row) of (N, 2) matches."""
        offsets = (self.left.rectify(left) - self.left.centre) - (self.right.rectify(right) - self.right.centre)
        return offsets[:, 0], offsets[:, 1]

    def covariances(self, positions: Array, pixel_variances: Array, disparity_variances: Array) -> Array:
        """Return the (N, 3, 3) covariances of (N, 3) positions, from (N,) variances in square pixels.

        A pixel error displaces a point laterally, and a disparity error displaces it along its ray.
        """
        depths = positions[:, 2]
        lateral_variances = pixel_variances * (depths / self.left.matrix[0, 0]) ** 2
        relative_depth_variances = disparity_variances * (depths / (self.focal_length * self.baseline)) ** 2
        outer_products = positions[:, :, None] * positions[:, None, :]
        return (
            lateral_variances[:, None, None] * np.diag([1.0, 1.0, 0.0])
            + relative_depth_variances[:, None, None] * outer_products
        )
