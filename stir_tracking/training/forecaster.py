"""Trains the networks of `default` and `warp` on procedural tracks, or fine-tunes the first on a user's tracks."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from stir_tracking.datasets import surgwmbench
from stir_tracking.errors import StirError
from stir_tracking.forecasting.forecasters import DEFAULT_SIZE, MAX_FRAMES_PER_STEP, warn_default_size
from stir_tracking.forecasting.mixers import HISTORY_LENGTH, HORIZON, PATH_TIMES, HistoryMixer, Mixer, PathMixer
from stir_tracking.frames import Array, Size
from stir_tracking.sources.track_table import read_histories, read_image_size
from stir_tracking.training.loop import Schedule, compute_weights_digest, fit_model
from stir_tracking.training.synthetic_tracks import ProceduralClips, generate_clips

WINDOW_LENGTH = HISTORY_LENGTH + HORIZON
BATCH_SIZE = 512
PROCEDURAL_TRACK_COUNT = 2000

# Augmentation. Each fraction is of the histories.
NOISY_FRACTION = 0.5
NOISE_SIGMA_RANGE = (0.005, 0.011)  # image widths
MASKED_FRACTION = 0.15
ROW_MASK_PROBABILITY = 0.3
TRUNCATED_FRACTION = 0.04
SPARSE_FRACTION = 0.3
MISTRACKED_FRACTION = 0.1
FINE_MOTION_FRACTION = 0.15  # for warp only: frames distinguish fine motion from noise, and five points do not

COVERAGE_RADIUS = 5.99**0.5
"""In standard deviations: the circle that should contain 95% of real points."""
TARGET_COVERAGE = 0.965
"""Above 95%, because real tracks have more outliers than procedural ones."""


def extract_windows(tracks: Iterable[Array], stride: int = 1) -> Array:
    """Return the sliding windows (n, WINDOW_LENGTH, 2) of `tracks` that have no missing row."""
    parts = [
        sliding_window_view(track, WINDOW_LENGTH, axis=0)[::stride].swapaxes(1, 2)
        for track in tracks
        if len(track) >= WINDOW_LENGTH
    ]
    windows = np.concatenate([np.empty((0, WINDOW_LENGTH, 2)), *parts])
    return windows[np.isfinite(windows).all((1, 2))]


def read_track_windows(path: Path, size: Size | None, split: str, interpolation: str | None, stride: int) -> Array:
    """Return the windows of a table of tracks or of a SurgWMBench split, in image widths."""
    if not path.is_dir():
        size = size or read_image_size(path)
        tracks = [history.pixels / (size or DEFAULT_SIZE)[0] for history in read_histories(path).values()]
    else:
        tracks = []
        for entry in surgwmbench.find_clips(path, split):
            clip = entry.open()
            tracks.append(clip.anchors / clip.size[0])
            if interpolation:
                tracks.append(surgwmbench.read_dense_track(entry, interpolation) / clip.size[0])
    windows = extract_windows(tracks, stride)
    if not len(windows):
        raise StirError(f"{path} has no track of {WINDOW_LENGTH} evenly spaced points to train on")
    if size is None and not path.is_dir():
        warn_default_size()
    return windows


def train_history_mixer(
    windows: Array | None, schedule: Schedule, output_path: Path, checkpoint_path: Path
) -> list[float]:
    """Fine-tune the bundled weights on `windows`, or without them train from scratch. Return each step's loss."""
    torch.manual_seed(schedule.seed)
    mixer = HistoryMixer() if windows is None else HistoryMixer.load_bundled()
    if windows is None:
        windows = generate_clips(np.random.default_rng(schedule.seed), PROCEDURAL_TRACK_COUNT).anchors

    def forecast_batch(histories: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        perturbed = _perturb_histories(histories, protected_rows=torch.tensor(HISTORY_LENGTH - 1))
        return mixer(perturbed.masked_fill(_sample_truncation_mask(HISTORY_LENGTH - 1), torch.nan))

    return _train_mixer(mixer, forecast_batch, windows, schedule, output_path, checkpoint_path)


def train_path_mixer(schedule: Schedule, output_path: Path, checkpoint_path: Path) -> list[float]:
    """Train the network of `warp` from scratch on procedural tracks. Return each step's loss."""
    torch.manual_seed(schedule.seed)
    rng = np.random.default_rng(schedule.seed)
    mixer = PathMixer()
    clips = generate_clips(rng, PROCEDURAL_TRACK_COUNT, FINE_MOTION_FRACTION)
    paths, frames_per_step = (torch.tensor(array, dtype=torch.float32) for array in _simulate_tracking(clips, rng))
    path_rows = [int(HISTORY_LENGTH - 1 + time) for time in PATH_TIMES]

    def forecast_batch(histories: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        is_truncated = _sample_truncation_mask(HISTORY_LENGTH - 2)
        protected_rows = torch.randint(HISTORY_LENGTH, (BATCH_SIZE, 1, 1)).maximum(is_truncated.sum(1, keepdim=True))
        truncated_paths = paths[indices].masked_fill(is_truncated[:, path_rows], torch.nan)
        perturbed = _perturb_histories(histories, protected_rows).masked_fill(is_truncated, torch.nan)
        return mixer(perturbed, truncated_paths, frames_per_step[indices])

    # Manual labels are noisier than a tracker's output.
    label_sigmas = rng.lognormal(np.log(0.001), 0.7, (len(clips.anchors), 1, 1))
    windows = clips.anchors + rng.normal(0, label_sigmas, clips.anchors.shape)
    return _train_mixer(mixer, forecast_batch, windows, schedule, output_path, checkpoint_path)


def _train_mixer(
    mixer: Mixer,
    forecast_batch: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    windows: Array,
    schedule: Schedule,
    output_path: Path,
    checkpoint_path: Path,
) -> list[float]:
    """`forecast_batch` takes a batch of histories, and their indices in `windows`."""
    examples = torch.tensor(windows, dtype=torch.float32)
    histories, futures = examples.tensor_split([HISTORY_LENGTH], 1)
    # Errors are relative to those of `hold`, because the small errors of near steps would otherwise have little weight.
    hold_errors = (futures - histories[:, -1:]).norm(dim=-1).mean(0).clamp(min=1e-3)

    def compute_loss() -> Tensor:
        indices = torch.randint(len(examples), (BATCH_SIZE,))
        points, sigmas = forecast_batch(histories[indices], indices)
        errors = (points - futures[indices]).norm(dim=-1)
        log_ratios = ((errors.detach() + 1e-4) / (COVERAGE_RADIUS * sigmas)).log()
        quantile_loss = torch.maximum(TARGET_COVERAGE * log_ratios, (TARGET_COVERAGE - 1) * log_ratios).mean()
        return (errors / hold_errors).mean() + 0.3 * quantile_loss

    run_inputs = hashlib.sha256(windows.tobytes()).hexdigest(), compute_weights_digest(mixer)
    losses = fit_model(mixer, compute_loss, schedule, checkpoint_path, run_inputs)
    mixer.save_weights(output_path)
    return losses


def _perturb_histories(histories: Tensor, protected_rows: Tensor) -> Tensor:
    """Add noise, and set random rows other than `protected_rows` to NaN."""
    sigmas = torch.empty(BATCH_SIZE, 1, 1).uniform_(*NOISE_SIGMA_RANGE)
    sigmas *= torch.rand(BATCH_SIZE, 1, 1) < NOISY_FRACTION
    is_masked = torch.rand(BATCH_SIZE, HISTORY_LENGTH, 1) < ROW_MASK_PROBABILITY
    is_masked &= torch.rand(BATCH_SIZE, 1, 1) < MASKED_FRACTION
    is_masked &= torch.arange(HISTORY_LENGTH)[:, None] != protected_rows
    return (histories + sigmas * torch.randn_like(histories)).masked_fill(is_masked, torch.nan)


def _sample_truncation_mask(max_row_count: int) -> Tensor:
    """Return a mask (BATCH_SIZE, HISTORY_LENGTH, 1) of up to `max_row_count` leading rows of some histories."""
    row_counts = torch.randint(1, max_row_count + 1, (BATCH_SIZE, 1, 1))
    row_counts *= torch.rand(BATCH_SIZE, 1, 1) < TRUNCATED_FRACTION
    return torch.arange(HISTORY_LENGTH)[:, None] < row_counts


def _simulate_tracking(clips: ProceduralClips, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return each clip's past at PATH_TIMES with a tracker's errors, and the frames per step that the tracker used."""
    clip_shape = (len(clips.anchors), 1, 1)
    path_times = np.array(PATH_TIMES)
    history_frames = clips.frame_indices[:, :HISTORY_LENGTH]
    step_lengths = np.ptp(history_frames, axis=1) / (HISTORY_LENGTH - 1)
    frames, fractions = np.divmod(history_frames[:, -1:] + path_times * step_lengths[:, None], 1)
    lower = clips.paths[clips.track_indices, frames.astype(int)]
    upper = clips.paths[clips.track_indices, frames.astype(int) + 1]
    dense_paths = lower + fractions[..., None] * (upper - lower)

    def add_drift(paths: Array, times: Array) -> Array:
        increments = rng.standard_normal(paths.shape) * np.sqrt(np.diff(times, prepend=times[0]))[:, None]
        return paths + increments.cumsum(1) * rng.lognormal(np.log(0.0004), 0.8, clip_shape)

    step_times = np.arange(1 - HISTORY_LENGTH, 1)
    is_sparse = rng.random(clip_shape) < SPARSE_FRACTION
    interpolation = np.column_stack([np.interp(path_times, step_times, row) for row in np.eye(HISTORY_LENGTH)])
    sparse_paths = interpolation @ add_drift(clips.paths[clips.track_indices, history_frames], step_times)
    paths = np.where(is_sparse, sparse_paths, add_drift(dense_paths, path_times))
    # The tracker may lock on to the background, partly or fully. The background is static, or moves independently.
    weights = np.where(rng.random(clip_shape) < MISTRACKED_FRACTION, rng.uniform(-1, 1, clip_shape).clip(0), 1)
    background = paths[rng.permutation(len(paths))] * rng.uniform(-0.5, 0.5, clip_shape).clip(0)
    paths = weights * paths + (1 - weights) * background
    frames_per_step = np.where(is_sparse[:, 0, 0], 1, step_lengths / np.ceil(step_lengths / MAX_FRAMES_PER_STEP))
    return paths - paths[:, -1:], frames_per_step
