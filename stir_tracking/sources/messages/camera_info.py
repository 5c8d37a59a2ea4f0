"""Calibrations from CameraInfo messages that change over time."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from stir_tracking.errors import CalibrationError, StirWarning
from stir_tracking.frames import Size
from stir_tracking.geometry.stereo_camera import StereoCamera

MAX_WARNING_COUNT = 5


def get_calibration_key(info: Any) -> tuple[Any, ...]:
    """Return a key that is equal for messages with the same calibration. Messages contain stamps and arrays."""
    roi = info.roi
    matrices = (np.asarray(matrix, float).tobytes() for matrix in (info.d, info.k, info.r, info.p))
    window = (info.binning_x, info.binning_y, roi.x_offset, roi.y_offset, roi.width, roi.height)
    return (info.width, info.height, info.distortion_model, *window, *matrices)


class CalibrationHistory:
    """Each camera's calibration applies from its stamp until the next. The first also applies before its stamp."""

    def __init__(
        self, changes: Iterable[tuple[int, float, Any]], is_rectified: bool, get_image_size: Callable[[], Size]
    ) -> None:
        """`changes` are (camera index, stamp, CameraInfo), in stamp order."""
        self._is_rectified = is_rectified
        self._get_image_size = cache(get_image_size)
        self._changes: list[list[tuple[float, Any]]] = [[], []]
        for camera_index, stamp, info in changes:
            self._changes[camera_index].append((stamp, info))
        self._cameras: dict[tuple[int, ...], StereoCamera | None] = {}

    def get_initial_camera(self) -> StereoCamera | None:
        """Return None if either camera has no calibration. Raises `CalibrationError` if it is invalid."""
        return self._create_camera((0, 0)) if all(self._changes) else None

    def get_camera(self, stamp: float) -> StereoCamera | None:
        """Return the camera at `stamp`, or None if it is missing or invalid. Warns of the first few changes."""
        if not all(self._changes):
            return None
        indices = tuple(max(bisect_right(changes, stamp, key=lambda c: c[0]) - 1, 0) for changes in self._changes)
        if indices not in self._cameras:
            self._cameras[indices] = None
            try:
                camera = self._create_camera(indices)
                camera.check_size(self._get_image_size())
                self._cameras[indices] = camera
                consequence = "later frames use the new calibration"
            except CalibrationError as error:
                consequence = f"later frames are 2D only, because {error}"
            if any(indices) and len(self._cameras) <= MAX_WARNING_COUNT:
                change_stamp = max(changes[index][0] for changes, index in zip(self._changes, indices, strict=True))
                text = f"the recorded calibration changes at the stamp {change_stamp:.3f}: {consequence}"
                warnings.warn(text, StirWarning, stacklevel=1)
        return self._cameras[indices]

    def _create_camera(self, indices: tuple[int, ...]) -> StereoCamera:
        left, right = (changes[index][1] for changes, index in zip(self._changes, indices, strict=True))
        return StereoCamera.from_camera_info(left, right, rectified=self._is_rectified)
