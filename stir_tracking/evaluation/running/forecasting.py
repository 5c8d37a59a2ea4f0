"""Runs SurgWMBench's tasks for one forecaster on one clip."""

import math
import time
import zlib
from itertools import takewhile

import numpy as np

from stir_tracking.datasets.clips import Clip
from stir_tracking.datasets.surgwmbench import AnchoredClip
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import ClipResult, describe_clip
from stir_tracking.evaluation.image_metrics import compute_image_metric_sums, compute_psnr_sums
from stir_tracking.evaluation.metrics import compute_displacement_sums
from stir_tracking.evaluation.running.thumbnails import render_frame_strip
from stir_tracking.forecasting.forecasters import MAX_FRAMES_PER_STEP, Forecast, Forecaster
from stir_tracking.forecasting.world_models.sizes import CONTEXT_LENGTH
from stir_tracking.frames import Array, Size
from stir_tracking.settings import EvaluationSettings
from stir_tracking.sources.images import read_image

PERTURBATION_COUNT = 8  # samples of noise, and of masks, per clip
TASK_PREFIXES = ("", "rollout_", "noise_", "mask_")


def forecast_clip(key: str, clip: Clip, forecaster: Forecaster, settings: EvaluationSettings) -> ClipResult:
    """Score the clean, rollout, noise and mask tasks. `key` seeds the perturbations. A failure is scored as a miss."""
    history, future = np.split(clip.anchors, [CONTEXT_LENGTH])
    result = ClipResult(metadata=describe_clip(clip), reimplements=forecaster.reimplemented_model)
    task_pixels = [np.full_like(future, np.nan)] * len(TASK_PREFIXES)
    try:
        frames = _read_anchor_frames(clip) if settings.frames or forecaster.needs_images else []
        past_frames = frames[:CONTEXT_LENGTH]
        future_frames = frames[CONTEXT_LENGTH:]
        context = _read_dense_context(clip) if frames and forecaster.uses_intermediate_frames else past_frames
        result.has_dense_context = len(context) > CONTEXT_LENGTH
        result.has_crashed = True  # until every task has finished
        start_time = time.perf_counter()
        forecast = forecaster.forecast(history, len(future), clip.size, context)
        result.latencies.append(time.perf_counter() - start_time)
        rollout = _run_rollout(forecaster, history, context, past_frames, len(future), clip.size)
        if len(rollout.images) != len(forecast.images):
            raise StirError("the forecaster returned frames for only some of its steps")
        if forecaster.predicts_points:
            histories = _perturb_history(key, history, np.array(clip.size), settings)
            perturbed_pixels = _forecast_perturbed(forecaster, histories, context, len(future), clip.size)
            task_pixels = [forecast.pixels, rollout.pixels, *np.split(perturbed_pixels, 2)]
        if frames and forecast.images:
            image_sums = compute_image_metric_sums(forecast.images, future_frames)
            result.sums |= image_sums | compute_psnr_sums(rollout.images, future_frames, "rollout_")
            result.image = render_frame_strip(forecast.images, future_frames, history, forecast.pixels, future)
        result.has_crashed = False
    except StirError as error:
        result.failure = str(error)
        result.sums["failed_forecasts"] = 1
    if not result.image:
        result.sums["clips_without_frames"] = 1
    if forecaster.predicts_points:
        for prefix, pixels in zip(TASK_PREFIXES, task_pixels, strict=True):
            result.sums |= compute_displacement_sums(pixels, future, clip.size, prefix)
    return result


def _read_anchor_frames(clip: Clip) -> list[Array]:
    frames = [frame.left for frame in clip.open_source().frames() if frame.stamp in clip.labels]
    if len(frames) != len(clip.labels):
        raise StirError(f"the video has {len(frames)} frames for {len(clip.labels)} anchors")
    return frames


def _read_dense_context(clip: Clip) -> list[Array]:
    """Return the frames from the first anchor to the last input anchor, and never a later one."""
    if isinstance(clip, AnchoredClip):
        return [read_image(path) for path in _subsample_frames(clip.history_paths)]
    first_stamp, *_, last_stamp = list(clip.labels)[:CONTEXT_LENGTH]
    frames = takewhile(lambda frame: frame.stamp <= last_stamp, clip.open_source().frames())
    return _subsample_frames([frame.left for frame in frames if frame.stamp >= first_stamp])


def _subsample_frames[T](frames: list[T]) -> list[T]:
    """Return at most MAX_FRAMES_PER_STEP frames per step, evenly spaced and ending on the last."""
    stride = math.ceil((len(frames) - 1) / (CONTEXT_LENGTH - 1) / MAX_FRAMES_PER_STEP)
    return frames[::-stride][::-1]


def _perturb_history(key: str, history: Array, size: Array, settings: EvaluationSettings) -> Array:
    """Return PERTURBATION_COUNT noisy histories, then as many masked ones."""
    rng = np.random.default_rng(zlib.crc32(key.encode()))
    noisy = (history + settings.noise * size * rng.standard_normal((PERTURBATION_COUNT, CONTEXT_LENGTH, 2))).clip(
        0, size
    )
    masked = np.where(rng.random((PERTURBATION_COUNT, CONTEXT_LENGTH, 1)) < settings.mask, np.nan, history)
    return np.concatenate([noisy, masked])


def _forecast_perturbed(
    forecaster: Forecaster, histories: Array, images: list[Array], step_count: int, size: Size
) -> Array:
    """Return pixels (n, step_count, 2). The forecast of a fully masked history is the image centre."""
    pixels = np.tile(np.divide(size, 2), (len(histories), step_count, 1))
    has_points = ~np.isnan(histories).all((1, 2))
    pixels[has_points] = forecaster.forecast_pixels(histories[has_points], step_count, size, images)
    return pixels


def _run_rollout(
    forecaster: Forecaster, history: Array, context: list[Array], past_frames: list[Array], step_count: int, size: Size
) -> Forecast:
    """Forecast autoregressively. The first step uses `context`; later ones, `past_frames` and the predicted frames."""
    predicted_frames: list[Array] = []
    for _ in range(step_count):
        forecast = forecaster.forecast(history, 1, size, context)
        history = np.vstack([history, forecast.pixels])
        predicted_frames.extend(forecast.images)
        context = [*past_frames, *predicted_frames]
    return Forecast(history[-step_count:], np.full(step_count, np.nan), predicted_frames)
