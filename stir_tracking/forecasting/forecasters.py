"""The interface that extrapolates an evenly spaced history of pixels, and the forecasters that need no network."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Array, Frame, Size, format_size, get_image_size

DEFAULT_SIZE = (1920, 1080)
MAX_FRAMES_PER_STEP = 10
"""More frames per step do not improve `warp`."""


def warn_default_size() -> None:
    """Warn that the input has neither a size nor images."""
    message = f"the image size is unknown, so {format_size(DEFAULT_SIZE)} is assumed: pass the points' image `size`"
    warnings.warn(message, StirWarning, stacklevel=1)


class Forecast(NamedTuple):
    pixels: Array
    """(steps, 2)."""
    variances: Array
    """(steps,), per axis in square pixels. NaN from a forecaster that has no variance."""
    images: Sequence[Array] = ()
    """One RGB frame per step, or none."""


class Forecaster:
    needs_images = False
    predicts_points = True
    max_step_count = 10_000
    uses_size = True
    """Its result depends on the image size, by which it distinguishes noise from motion."""
    uses_intermediate_frames = False
    """It uses the frames between those of the history's points."""
    reimplemented_model = ""
    """The published model of which this is a compact version."""

    def forecast(self, history: Array, steps: int, size: Size | None = None, images: Sequence[Array] = ()) -> Forecast:
        """Extrapolate `history` (rows, 2), in which missing rows are NaN, by `steps` rows.

        `size` is the image size that the pixels refer to: by default that of `images`, else DEFAULT_SIZE. The last of
        `images` belongs to the last row. Pass one per row, or more, evenly spaced from the first row to the last.
        """
        history, size = self._validate_inputs(history, steps, size, images)
        forecast = self._extrapolate_history(history, _find_known_rows(history), steps, size, images)
        if len(forecast.images) not in (0, steps):
            raise StirError(f"the forecaster returned {len(forecast.images)} frames for {steps} steps")
        self._validate_pixels(forecast.pixels)
        return forecast

    def forecast_pixels(
        self, histories: Array, steps: int, size: Size | None = None, images: Sequence[Array] = ()
    ) -> Array:
        """Return only the pixels (n, steps, 2), for `histories` (n, rows, 2) that have the same `images`."""
        histories, size = self._validate_inputs(histories, steps, size, images)
        pixels = self._extrapolate_pixels(histories, steps, size, images)
        self._validate_pixels(pixels)
        return pixels

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        """Implement `forecast` for validated inputs. `known_rows` holds the indices of the rows that are not NaN."""
        raise NotImplementedError

    def _extrapolate_pixels(self, histories: Array, steps: int, size: Size, images: Sequence[Array]) -> Array:
        """Implement `forecast_pixels` for validated inputs."""
        forecasts = (
            self._extrapolate_history(history, _find_known_rows(history), steps, size, images) for history in histories
        )
        return np.array([forecast.pixels for forecast in forecasts])

    def _validate_pixels(self, pixels: Array) -> None:
        if self.predicts_points and not np.isfinite(pixels).all():
            raise StirError("the forecaster returned points that are NaN or infinite: check its weights")

    def _validate_inputs(
        self, history: Array, steps: int, size: Size | None, images: Sequence[Array]
    ) -> tuple[Array, Size]:
        """Return `history` with incomplete rows set to NaN, and the image size."""
        if not 1 <= steps <= self.max_step_count:
            raise StirError(f"a forecast of {steps} steps is out of range: request 1 to {self.max_step_count}")
        if self.needs_images and len({Frame(image, stamp=0.0).size for image in images}) != 1:
            raise StirError("this forecaster needs frames: pass the history's images, all of one size")
        if size and (min(size) if self.needs_images else size[0]) < 1:
            raise StirError(f"the image size is {format_size(size)}: pass a positive width and height")
        is_known = np.isfinite(history).all(-1, keepdims=True)
        if not np.any(is_known, -2).all():
            raise StirError("the history has no known point: pass at least one")
        if not size and len(images):
            size = get_image_size(images[-1])
        if not size and self.uses_size:
            warn_default_size()
        return np.where(is_known, history, np.nan), size or DEFAULT_SIZE


def _find_known_rows(history: Array) -> Array:
    return np.flatnonzero(np.isfinite(history[:, 0]))


def compute_step_indices(row_count: int, image_count: int) -> Array:
    """Return the indices of the images that lie an integer number of steps before the last one, oldest first."""
    index_count = row_count if 1 < row_count < image_count else image_count
    return np.linspace(0, image_count - 1, index_count).round().astype(int)


class HoldForecaster(Forecaster):
    """Repeats the last known point, and the last image if there is one."""

    uses_size = False

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        return Forecast(np.tile(history[known_rows[-1]], (steps, 1)), np.full(steps, np.nan), list(images[-1:]) * steps)


class CopyForecaster(HoldForecaster):
    """`HoldForecaster` as a world model, so that its frames are always scored."""

    needs_images = True


class ConstantVelocityForecaster(Forecaster):
    """Extrapolates the line through the last two known points."""

    uses_size = False

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        previous_row, last_row = known_rows[-2:][[0, -1]]
        velocity = (history[last_row] - history[previous_row]) / max(last_row - previous_row, 1)
        step_offsets = len(history) - last_row + np.arange(steps)
        return Forecast(history[last_row] + step_offsets[:, None] * velocity, np.full(steps, np.nan))
