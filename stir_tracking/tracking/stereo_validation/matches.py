"""One frame's rectified stereo correspondences. Lengths are fractions of the image width, so limits fit any size."""

from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.tracking.method import StereoCorrespondences

MIN_MATCH_COUNT = 6
"""Fewer correspondences than this are no evidence."""


class RectifiedMatches(NamedTuple):
    """Arrays of shape (n,). Points and offsets are complex numbers, column + row * 1j, and NaN where unknown."""

    left: Array
    right: Array
    offsets: Array
    """Left minus right: the real part is the disparity, and the imaginary part is the row error."""
    swapped_offsets: Array
    """The offsets that would result if the two images were swapped."""
    raw_offsets: Array
    """The offsets before rectification."""
    is_tracked: Array
    """Whether the row is the same tissue as on the previous frame."""
    matched_indices: Array
    """The rows that were found in both images."""
    pixels: Array
    """(n, 2), in the caller's left image."""


class MatchRectifier:
    def __init__(self, camera: StereoCamera, size: Size) -> None:
        self.rectified_width = size[0] * camera.focal_length / float(camera.left.matrix[0, 0])
        """The image width in rectified pixels."""
        self.focal_length = camera.focal_length / self.rectified_width
        self._cameras = (camera.left, camera.right)
        self._image_width = size[0]
        self._projection = np.diag([*camera.left.projection.diagonal()[:2] / self.rectified_width, 1])

    def rectify(self, correspondences: StereoCorrespondences) -> RectifiedMatches:
        count = len(correspondences.left)
        pixels = np.concatenate([correspondences.left, correspondences.right], dtype=float)[:, None]
        # Five iterations suffice here. `PinholeCamera.rectify` iterates to a precision that no match has.
        by_left_camera, by_right_camera = [
            _to_complex(
                cv2.undistortPoints(
                    pixels, camera.matrix, camera.distortion, None, camera.rectification, self._projection
                )
            )
            for camera in self._cameras
        ]
        left = by_left_camera[:count]
        right = by_right_camera[count:]
        offsets = left - right
        raw_points = _to_complex(pixels)
        return RectifiedMatches(
            left=left,
            right=right,
            offsets=offsets,
            swapped_offsets=by_left_camera[count:] - by_right_camera[:count],
            raw_offsets=(raw_points[:count] - raw_points[count:]) * (1 / self._image_width),
            is_tracked=correspondences.is_continuous,
            matched_indices=np.isfinite(offsets).nonzero()[0],
            pixels=correspondences.left,
        )


class MatchStatistics(NamedTuple):
    """Over the matched rows: trimeans of the disparities, upper quartiles of magnitudes (`upper_`), else medians."""

    disparity: float
    swapped_disparity: float
    row_error: float
    swapped_row_error: float
    raw_disparity: float
    upper_row_error: float
    upper_raw_disparity: float
    upper_raw_row_error: float


def compute_match_statistics(matches: RectifiedMatches) -> MatchStatistics:
    offsets = matches.offsets
    swapped = matches.swapped_offsets
    raw = matches.raw_offsets
    table = np.array(
        [offsets.real, swapped.real, abs(offsets.imag), abs(swapped.imag), raw.real, abs(raw.real), abs(raw.imag)]
    )
    table.sort()  # NaN sorts last
    count = len(matches.matched_indices)
    lower, median, upper = (table[:, quartile * count // 4].tolist() for quartile in (1, 2, 3))
    # A median disparity would alternate between the foreground and the background.
    trimeans = ((lower[row] + 2 * median[row] + upper[row]) / 4 for row in (0, 1))
    return MatchStatistics._make([*trimeans, *median[2:5], upper[2], upper[5], upper[6]])


def compute_medians(*rows: Array) -> list[float]:
    """Return the upper median of equally long rows without NaN, ten times faster than `np.median`."""
    table = np.array(rows)
    table.sort()
    return list(table[:, table.shape[1] // 2].tolist())


def _to_complex(pixels: Array) -> Array:
    return pixels.ravel().view(complex)
