"""Trains a world model on a SurgWMBench split: first its autoencoder, then its video and trajectory predictors."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stir_tracking.datasets import surgwmbench
from stir_tracking.errors import StirError
from stir_tracking.forecasting.world_models.sizes import ANCHOR_COUNT, CONTEXT_LENGTH, WorldModelSizes
from stir_tracking.forecasting.world_models.trained import (
    build_world_model,
    resize_for_model,
    save_world_model,
    to_model_history,
    to_model_video,
)
from stir_tracking.frames import Array
from stir_tracking.sources.images import read_image
from stir_tracking.training.loop import WORLD_MODEL_STAGES, Schedule, fit_model, get_stage_checkpoint

FRAME_CACHE_BYTES = 2 << 30


class VideoWindow(NamedTuple):
    frame_paths: list[Path]
    points: Array
    """(ANCHOR_COUNT, 2), normalized to 0 to 1."""


@dataclass(frozen=True, repr=False)
class WorldModelConfig:
    name: str
    sizes: WorldModelSizes
    is_joint: bool
    noise_sigma: float
    mask_probability: float

    def __repr__(self) -> str:
        """Stored checkpoints hold a digest of this text, and would not resume if it changed."""
        sizes = ", ".join(f"{key}={value!r}" for key, value in self.sizes._asdict().items())
        return (
            f"Course(kind={self.name!r}, sizes=Sizes({sizes}), joint={self.is_joint!r}, "
            f"noise={self.noise_sigma!r}, mask={self.mask_probability!r})"
        )


def read_video_windows(root: Path, split: str, interpolation: str | None, stride: int) -> list[VideoWindow]:
    """Return a window of each clip's anchors; with an `interpolation`, also sliding windows over all its frames."""
    windows = []
    for entry in surgwmbench.find_clips(root, split):
        clip = entry.open()
        paths = surgwmbench.list_frame_paths(entry)
        anchor_paths = [paths[index] for index in entry.metadata["row"]["sampled_indices"]]
        windows.append(VideoWindow(anchor_paths, clip.anchors / clip.size))
        if interpolation:
            track = surgwmbench.read_dense_track(entry, interpolation) / clip.size
            spans = (slice(start, start + ANCHOR_COUNT) for start in range(0, len(track) - ANCHOR_COUNT + 1, stride))
            windows += [VideoWindow(paths[span], track[span]) for span in spans]
    if not windows:
        raise StirError(f"the {split} split of {root} has no clips: choose another `split`")
    return windows


def train_world_model(
    windows: list[VideoWindow],
    config: WorldModelConfig,
    schedule: Schedule,
    device: torch.device,
    output_path: Path,
    checkpoint_path: Path,
) -> list[float]:
    """Train and save the model. Return the loss of each step of the second stage."""
    torch.manual_seed(schedule.seed)
    sizes = config.sizes
    model = build_world_model(config.name, sizes, config.is_joint).to(device)

    @lru_cache(FRAME_CACHE_BYTES // (3 * sizes.frame[0] * sizes.frame[1]))
    def load_frame(path: Path) -> Array:
        return resize_for_model(read_image(path), sizes)

    def sample_batch() -> tuple[Tensor, Tensor]:
        batch = [windows[index] for index in torch.randint(len(windows), (sizes.batch,)).tolist()]
        frames = np.array([list(executor.map(load_frame, window.frame_paths)) for window in batch])
        points = np.array([window.points for window in batch])
        return to_model_video(frames, device), torch.tensor(points, dtype=torch.float32, device=device)

    def compute_autoencoder_loss() -> Tensor:
        return model.compute_autoencoder_loss(sample_batch()[0])

    def compute_model_loss() -> Tensor:
        video, points = sample_batch()
        noisy = points[:, :CONTEXT_LENGTH] + config.noise_sigma * torch.randn_like(points[:, :CONTEXT_LENGTH])
        is_masked = torch.rand_like(noisy[..., :1]) < config.mask_probability
        history = to_model_history(noisy.masked_fill(is_masked, torch.nan))
        video_loss, trajectory_loss = model.compute_losses(video, history, points)
        return video_loss + trajectory_loss if config.is_joint else video_loss

    coder_checkpoint, model_checkpoint = (get_stage_checkpoint(checkpoint_path, stage) for stage in WORLD_MODEL_STAGES)
    coder_schedule = replace(schedule, steps=math.ceil(schedule.steps / 2))
    run_inputs = config, len(windows), windows[0].frame_paths[0], device.type
    with ThreadPoolExecutor() as executor:
        fit_model(model.coder, compute_autoencoder_loss, coder_schedule, coder_checkpoint, run_inputs)
        model.coder.eval().requires_grad_(False)
        losses = fit_model(model, compute_model_loss, schedule, model_checkpoint, run_inputs)
    save_world_model(output_path, config.name, model.cpu())
    return losses
