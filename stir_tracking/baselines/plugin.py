"""Loads a user's tracker class, and validates what its `step` method returns. See docs/baselines.md."""

import importlib
import runpy
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stir_tracking.baselines.backends.interfaces import wrap_exceptions
from stir_tracking.baselines.strategy import MonoStrategy, StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingFrame, WorkingImage
from stir_tracking.frames import Array

MAX_COORDINATE = 1e6  # pixels; a larger one is treated as missing
MAX_DEPTH = 5.0  # metres; beyond any endoscope's range, so that positions in millimetres are detected
ROW_SHAPES = {
    "pixels": (2,),
    "visible": (),
    "variances": (),
    "positions": (3,),
    "visible_3d": (),
    "covariances": (3, 3),
}

_load_lock = threading.Lock()
_imported_modules: dict[str, tuple[Path, int]] = {}
"""The file and its ctime in nanoseconds, for each module that a plug-in imported into this process."""


class PluginPrediction(NamedTuple):
    """The validated result of `step`, with one row per point. Values that the plug-in omitted are NaN."""

    pixels: Array
    is_visible: Array
    variances: Array
    positions: Array
    is_visible_3d: Array
    covariances: Array


def load_plugin(name: str) -> type[MonoStrategy] | type[StereoStrategy]:
    """Return a strategy class that runs the plug-in `name`, which is FILE.py:CLASS or MODULE:CLASS."""
    location, _, class_name = name.rpartition(":")
    wrap_plugin_exceptions = partial(wrap_exceptions, f"the plug-in {name}")
    with _load_lock, wrap_plugin_exceptions():
        plugin_class: Callable[..., Any] = _load_namespace(location)[class_name]

    class MonoPlugin(MonoStrategy):
        def initialize(self, image: WorkingImage) -> None:
            with wrap_plugin_exceptions():
                self._plugin = plugin_class(image.rgb.copy(), self.pixels.copy())

        def update(self, image: WorkingImage) -> None:
            with wrap_plugin_exceptions():
                prediction = _validate_result(self._plugin.step(image.rgb.copy()), len(self.pixels), is_stereo=False)
            self.set_pixels(prediction.pixels, prediction.is_visible)
            self.variances = prediction.variances

    class StereoPlugin(StereoStrategy):
        def initialize(self, frame: WorkingFrame) -> None:
            left, right = _copy_images(frame)
            camera = self.camera.full_camera if self.camera else None
            with wrap_plugin_exceptions():
                self._plugin = plugin_class(left, self.pixels.copy(), right, camera)

        def update(self, frame: WorkingFrame) -> None:
            with wrap_plugin_exceptions():
                prediction = _validate_result(self._plugin.step(*_copy_images(frame)), len(self.pixels), is_stereo=True)
            self.set_pixels(prediction.pixels, prediction.is_visible)
            self.variances = prediction.variances
            self.positions = prediction.positions
            self.covariances = prediction.covariances
            if self.camera:
                depths = self.positions[:, 2]
                disparities = self.camera.full_camera.focal_length * self.camera.full_camera.baseline / depths
                self.set_disparities(disparities)
                variances = self.covariances[:, 2, 2] * (disparities / depths) ** 2
                self.disparity_variances = np.where(self.is_visible_3d, variances, self.disparity_variances)
                self.is_visible_3d = prediction.is_visible_3d

    return StereoPlugin if getattr(plugin_class, "uses_stereo", False) is True else MonoPlugin


def _copy_images(frame: WorkingFrame) -> tuple[Array, Array | None]:
    return frame.left.rgb.copy(), frame.right.rgb.copy() if frame.right else None


def _load_namespace(location: str) -> dict[str, Any]:
    """Execute the file or module `location`, even if this process has run an earlier version. Return its globals."""
    if _imported_modules.pop(location, None):
        sys.modules.pop(location, None)
    for module_name, (path, ctime_ns) in _imported_modules.items():
        if module_name in sys.modules and path.is_file() and path.stat().st_ctime_ns != ctime_ns:
            raise ImportError(f"{path} changed after it was imported: restart this process, or the cluster's workers")
    previous_modules = set(sys.modules)
    try:
        importlib.invalidate_caches()
        return runpy.run_path(location) if location.endswith(".py") else vars(importlib.import_module(location))
    finally:
        for module_name in set(sys.modules) - previous_modules:
            path = Path(str(getattr(sys.modules[module_name], "__file__", "")))
            if path.is_file():
                _imported_modules[module_name] = path, path.stat().st_ctime_ns


def _validate_result(result: Any, point_count: int, is_stereo: bool) -> PluginPrediction:
    """Convert the return value of `step`. Raise `ValueError` if it violates the protocol."""
    returned = _convert_to_arrays(result, point_count)
    if "positions" in returned and not is_stereo:
        raise ValueError("step may return positions only if its class has uses_stereo = True")
    arrays = {key: np.full((point_count, *shape), np.nan) for key, shape in ROW_SHAPES.items()} | returned

    pixels = arrays["pixels"]
    is_visible = _convert_to_mask(arrays, "visible")
    has_pixel = abs(pixels).max(1) < MAX_COORDINATE
    _reject_rows(is_visible & ~has_pixel, pixels, "the pixel {} for a point that it marks visible")

    variances = arrays["variances"]
    if "variances" in returned:
        is_invalid = (variances <= 0) | (is_visible & ~np.isfinite(variances))
        _reject_rows(is_invalid, variances, "the variance {}: it must be above 0, and finite for a visible point")

    positions = arrays["positions"]
    has_position = np.isfinite(positions).all(1)
    is_visible_3d = is_visible & (_convert_to_mask(arrays, "visible_3d") if "visible_3d" in returned else has_position)
    _reject_rows(is_visible_3d & ~has_position, positions, "the position {} for a point that it marks visible in 3D")
    is_in_range = (positions[:, 2] > 0) & (positions[:, 2] < MAX_DEPTH)
    message = f"the position {{}}: it must be in metres, with z from 0 to {MAX_DEPTH:g}"
    _reject_rows(is_visible_3d & ~is_in_range, positions, message)
    has_position &= is_in_range & has_pixel

    covariances = arrays["covariances"]
    if "covariances" in returned:
        is_invalid = (is_visible_3d | np.isfinite(covariances).all((1, 2))) & ~_is_valid_covariance(covariances)
        _reject_rows(is_invalid, covariances, "the covariance {}: it must be finite, symmetric and positive definite")
    return PluginPrediction(
        np.where(has_pixel[:, None], pixels, np.nan),
        is_visible,
        variances,
        np.where(has_position[:, None], positions, np.nan),
        is_visible_3d,
        np.where(has_position[:, None, None], covariances, np.nan),
    )


def _convert_to_arrays(result: Any, point_count: int) -> dict[str, Array]:
    if not isinstance(result, Mapping):
        values = [] if result is None else list(result)
        if len(values) != 2:
            raise ValueError("step must return (pixels, visible), or a dict with those keys")
        result = {"pixels": values[0], "visible": values[1]}
    if unknown_keys := [key for key in result if key not in ROW_SHAPES]:
        raise ValueError(f"step returned {unknown_keys[0]!r}: the keys are {', '.join(ROW_SHAPES)}")
    arrays = {key: np.array(value, float) for key, value in result.items() if value is not None}
    required_keys = ["pixels", "visible"]
    if "visible_3d" in arrays or "covariances" in arrays:
        required_keys.append("positions")
    for key in required_keys:
        if key not in arrays:
            raise ValueError(f"step must return {key} too")
    for key, array in arrays.items():
        expected_shape = (point_count, *ROW_SHAPES[key])
        if array.shape != expected_shape:
            raise ValueError(f"step must return {key} of shape {expected_shape}, not {array.shape}")
    return arrays


def _convert_to_mask(arrays: dict[str, Array], key: str) -> Array:
    if not ((arrays[key] >= 0) & (arrays[key] <= 1)).all():
        raise ValueError(f"step must return {key} as booleans, or as values from 0 to 1")
    return arrays[key] > 0.5


def _is_valid_covariance(matrices: Array) -> Array:
    matrices = np.where(np.isfinite(matrices).all((1, 2), keepdims=True), matrices, 0)
    is_symmetric = abs(matrices - matrices.swapaxes(1, 2)).max((1, 2)) <= 1e-4 * abs(matrices).max((1, 2))
    return is_symmetric & (np.linalg.eigvalsh(matrices)[:, 0] > 0)


def _reject_rows(is_invalid: Array, rows: Array, message_template: str) -> None:
    """Raise `ValueError` with the first invalid row, if there is one."""
    if is_invalid.any():
        raise ValueError(f"step returned {message_template.format(rows[is_invalid][0].tolist())}")
