"""`warp`: forecasts the point from its tracked path, and renders frames by warping the last along a grid's forecast."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import cv2
import numpy as np
import torch

from stir_tracking.forecasting.forecasters import MAX_FRAMES_PER_STEP, Forecast, Forecaster, compute_step_indices
from stir_tracking.forecasting.mixers import (
    HISTORY_LENGTH,
    PATH_TIMES,
    HistoryMixer,
    MixerForecaster,
    PathMixer,
    convert_to_pixels,
    get_recent_rows,
)
from stir_tracking.frames import Array, Frame, Size, get_image_size, rescale_pixels
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.tracks import MEASURED

# Tracking the history's point.
TRACKING_IMAGE_SIDE = 720  # the longer side, in pixels
LUCAS_KANADE_WINDOW = (15, 15)
LUCAS_KANADE_MAX_LEVEL = 3
CANDIDATE_RADIUS = 0.04  # fraction of the image width
CANDIDATES_PER_SIDE = 7
SELECTED_CANDIDATE_COUNT = 8
DISTANCE_WEIGHT = 0.0006  # of a candidate's squared distance from the point, relative to its squared residuals
RESIDUAL_TOLERANCE = 0.01  # fraction of the image width

# Rendering frames.
GRID_COLUMN_COUNT = 32
STEP_SECONDS = 0.16  # SurgWMBench's anchors are about four frames apart
UPSAMPLING_FACTOR = 4  # warp nodes per grid point, along each axis
BLUR_PER_SPEED = 0.15  # per step
BLUR_SIGMAS = (0.002, 0.008, 0.03)  # fractions of the image width


class WarpForecaster(Forecaster):
    """Moving regions are blurred more with each step, which approximates the mean of the possible frames."""

    needs_images = True
    max_step_count = 100

    def __init__(self, mixer: PathMixer, is_dense: bool) -> None:
        """With `is_dense`, it tracks through all the images; without, through one per step."""
        self._mixer = mixer.requires_grad_(False)
        self.uses_intermediate_frames = is_dense
        self._default_forecaster = MixerForecaster(HistoryMixer.load_bundled())
        self._tracker = Tracker(history=0.0)

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        indices = compute_step_indices(len(history), len(images))[-HISTORY_LENGTH:]
        frames = self._render_frames([images[index] for index in indices], steps)
        (forecast,) = self._forecast_points(history[None], steps, size, images)
        return forecast._replace(images=frames)

    def _extrapolate_pixels(self, histories: Array, steps: int, size: Size, images: Sequence[Array]) -> Array:
        return np.array([forecast.pixels for forecast in self._forecast_points(histories, steps, size, images)])

    def _forecast_points(self, histories: Array, steps: int, size: Size, images: Sequence[Array]) -> list[Forecast]:
        row_count = histories.shape[1]
        indices = compute_step_indices(row_count, len(images))[-min(HISTORY_LENGTH, row_count) :]
        selected_images = (
            images[indices[0] :] if self.uses_intermediate_frames else [images[index] for index in indices]
        )
        grey_images = _to_tracking_images(selected_images)
        return [self._forecast_point(history, len(indices), grey_images, steps, size) for history in histories]

    def _forecast_point(
        self, history: Array, row_count: int, grey_images: Sequence[Array], steps: int, size: Size
    ) -> Forecast:
        """`grey_images` span the last `row_count` rows of `history`."""
        recent_rows = history[-row_count:]
        path = None
        if row_count > 1 and not np.isnan(recent_rows).all():
            path = _estimate_path(recent_rows, compute_step_indices(row_count, len(grey_images)), grey_images, size)
        if path is None:
            return self._default_forecaster.forecast(history, steps, size)
        frames_per_step = min((len(grey_images) - 1) / (row_count - 1), MAX_FRAMES_PER_STEP)
        times = np.linspace(1 - row_count, 0, len(path))
        origin = path[-1]
        samples = np.column_stack([np.interp(PATH_TIMES, times, axis, left=np.nan) for axis in (path - origin).T])
        inputs = (get_recent_rows(recent_rows[None]) - origin) / size[0], samples[None] / size[0], [frames_per_step]
        output = self._mixer(*(torch.tensor(values, dtype=torch.float32) for values in inputs))
        (offsets,), (variances,) = convert_to_pixels(output, 1 + np.arange(steps), size)
        return Forecast(origin + offsets, variances)

    def _render_frames(self, images: Sequence[Array], steps: int) -> list[Array]:
        """Return the `steps` frames after `images`, which are one step apart."""
        width, height = get_image_size(images[-1])
        grid_shape = (max(round(GRID_COLUMN_COUNT * min(height / width, 2)), 2), GRID_COLUMN_COUNT)
        grid = rescale_pixels(_build_grid(grid_shape).reshape(-1, 2), grid_shape[::-1], (width, height))
        histories = self._track_grid(images, grid)
        step_offsets = 1 + np.arange(steps)
        pixels, _ = self._default_forecaster.forecast_batch(histories, step_offsets, (width, height))
        displacements = (pixels - histories[:, -1:]).swapaxes(0, 1)
        # The forecaster's variance allows for a static point to start moving, as instruments do. Tissue does not.
        speeds = np.nan_to_num(np.linalg.norm(np.diff(histories, axis=1), axis=2)).max(1, initial=0)
        sigmas = BLUR_PER_SPEED * np.outer(step_offsets, speeds)
        blurred = [_blur_image(images[-1], sigma * width) for sigma in BLUR_SIGMAS]
        fields = np.dstack([displacements, sigmas]).reshape(steps, *grid_shape, 3).astype(np.float32, order="C")
        return [_warp_image(images[-1], blurred, field) for field in fields]

    def _track_grid(self, images: Sequence[Array], grid: Array) -> Array:
        """Track `grid` backwards from the last image. Return (points, images, 2), NaN where not measured."""
        self._tracker.reset()
        self._tracker.update(Frame(images[-1], stamp=0.0))
        self._tracker.add(grid)
        pixels = [grid]
        for index, image in enumerate(images[-2::-1], 1):
            tracks = self._tracker.update(Frame(image, stamp=index * STEP_SECONDS))
            pixels.append(np.where((tracks.states == MEASURED)[:, None], tracks.pixels, np.nan))
        return np.stack(pixels[::-1], 1)


def _to_tracking_images(images: Sequence[Array]) -> list[Array]:
    scale = TRACKING_IMAGE_SIDE / max(get_image_size(images[0]))
    size = [max(round(scale * side), 1) for side in get_image_size(images[0])]
    return [cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_AREA) for image in images]


def _estimate_path(history: Array, image_indices: Array, grey_images: Sequence[Array], size: Size) -> Array | None:
    """Return the path (images, 2) of the structure that moves like `history`, whose rows lie on `image_indices`.

    A point may lie on a thin tip or, through noise, beside the instrument. So candidates around it are tracked, and
    those that fit the history best are selected. Returns None if a straight line fits the history far better than they
    do, as when an instrument passes over the point.
    """
    is_known = np.isfinite(history[:, 0])
    points = history[is_known]
    indices = image_indices[is_known]
    tracking_size = get_image_size(grey_images[0])
    axis = np.linspace(-CANDIDATE_RADIUS, CANDIDATE_RADIUS, CANDIDATES_PER_SIDE) * size[0]
    candidates = rescale_pixels(points[-1] + np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2), size, tracking_size)
    backward = _track_lucas_kanade(candidates, grey_images[indices[-1] :: -1])
    forward = _track_lucas_kanade(candidates, grey_images[indices[-1] :])
    paths = rescale_pixels(np.stack([*backward[::-1], *forward[1:]], 1), tracking_size, size)

    differences = points - paths[:, indices]
    offsets = differences.mean(1, keepdims=True)
    costs = np.square(differences - offsets).mean(1).sum(1) + DISTANCE_WEIGHT * np.square(offsets).sum((1, 2))
    # The median rejects a candidate that jumps, as one on a specular highlight does.
    displacements = np.median(np.diff(paths[costs.argsort()[:SELECTED_CANDIDATE_COUNT]], axis=1), 0)
    path = np.vstack([[0, 0], displacements.cumsum(0)])
    path += (points - path[indices]).mean(0)

    design_matrix = np.vander(indices, 2)
    line = design_matrix @ np.linalg.lstsq(design_matrix, points, rcond=None)[0]
    path_residual = np.linalg.norm(points - path[indices], axis=1).mean()
    line_residual = np.linalg.norm(points - line, axis=1).mean()
    return None if len(points) > 2 and path_residual > 2 * line_residual + RESIDUAL_TOLERANCE * size[0] else path


def _track_lucas_kanade(pixels: Array, grey_images: Sequence[Array]) -> list[Array]:
    """Return `pixels` on every image. A lost point does not move, and so fits a moving history badly."""
    path = [pixels.astype(np.float32)]
    for source, target in pairwise(grey_images):
        tracked, status, _ = cv2.calcOpticalFlowPyrLK(  # type: ignore[call-overload]
            source, target, path[-1], None, winSize=LUCAS_KANADE_WINDOW, maxLevel=LUCAS_KANADE_MAX_LEVEL
        )
        path.append(np.where(status, tracked, path[-1]))
    return path


def _warp_image(image: Array, blurred_images: Sequence[Array], grid_field: Array) -> Array:
    """Warp and blur `image` by `grid_field` (rows, columns, 3): the displacement and the blur sigma, in pixels."""
    size = get_image_size(image)
    field_size = (UPSAMPLING_FACTOR * grid_field.shape[1], UPSAMPLING_FACTOR * grid_field.shape[0])
    field = cv2.resize(grid_field, field_size)
    # Splat each node to its destination. Faster nodes belong to instruments, so they are written last.
    targets = np.round(_build_grid(field_size[::-1]) + field[..., :2] * np.divide(field_size, size))
    targets = targets.astype(int).clip(0, np.subtract(field_size, 1))
    order = np.linalg.norm(field[..., :2], axis=-1).argsort(None)
    splatted = field.copy()
    splatted[targets[..., 1].ravel()[order], targets[..., 0].ravel()[order]] = field.reshape(-1, 3)[order]
    splatted = cv2.blur(splatted, (3, 3))

    blended = image
    for blurred, sigma in zip(blurred_images, BLUR_SIGMAS, strict=True):
        weights = cv2.resize(np.clip(np.log2(splatted[..., 2] / (sigma * size[0]) + 1e-6) / 2 + 1, 0, 1), size)
        blended = cv2.blendLinear(blended, blurred, 1 - weights, weights)
    source_pixels = cv2.subtract(_get_pixel_grid(size), cv2.resize(splatted[..., :2], size))
    return cv2.remap(blended, source_pixels, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)  # type: ignore[call-overload]


def _blur_image(image: Array, sigma: float) -> Array:
    """Apply a Gaussian blur, on a downscaled copy for speed."""
    size = get_image_size(image)
    factor = max(sigma / 2, 1)
    downscaled = cv2.resize(image, [max(round(side / factor), 1) for side in size], interpolation=cv2.INTER_AREA)
    return cv2.resize(cv2.GaussianBlur(downscaled, (0, 0), sigma / factor), size)


def _build_grid(shape: tuple[int, ...]) -> Array:
    """Return (rows, columns, 2): each node's column and row."""
    return np.moveaxis(np.indices(shape, np.float32)[::-1], 0, -1)


@lru_cache(1)
def _get_pixel_grid(size: Size) -> Array:
    return _build_grid(size[::-1]).copy()
