"""Trains tether's matcher on procedural image pairs."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from stir_tracking.tracking.tether.network import TetherNetwork
from stir_tracking.training.loop import Schedule, fingerprint, fit
from stir_tracking.training.losses import compute_matching_loss
from stir_tracking.training.pairs import ImagePairs, generate_pairs
from stir_tracking.training.textures import generate_tissue_textures
from stir_tracking.utils.checkpoints import store

IMAGE_SHAPE = (256, 320)
BATCH_SIZES = {"cuda": 24, "cpu": 2}
POINT_COUNTS = {"cuda": 192, "cpu": 48}
MAX_TEXTURE_COUNTS = {"cuda": 8192, "cpu": 256}
TEXTURE_BATCH_SIZE = 8


def create_pair_sampler(
    device: torch.device, step_count: int, batch_size: int | None = None
) -> Callable[[], ImagePairs]:
    """Return a function that draws a batch. A short run generates no more textures than it can use."""
    pair_count = batch_size or BATCH_SIZES[device.type]
    texture_count = min(step_count * pair_count, MAX_TEXTURE_COUNTS[device.type])
    with device:
        batches = range(0, texture_count, TEXTURE_BATCH_SIZE)
        textures = torch.cat([generate_tissue_textures(TEXTURE_BATCH_SIZE).half() for _ in batches])

    def sample_pairs() -> ImagePairs:
        with device:
            return generate_pairs(textures, pair_count, IMAGE_SHAPE, POINT_COUNTS[device.type])

    return sample_pairs


def train_matcher(
    schedule: Schedule,
    device: torch.device,
    output_path: Path,
    checkpoint: Path,
    initial_weights: Path | None,
    batch_size: int | None,
) -> list[float]:
    """Write the weights to `output_path`, and return each step's loss."""
    torch.manual_seed(schedule.seed)
    network = TetherNetwork.load(initial_weights) if initial_weights else TetherNetwork()
    network.to(device).train().requires_grad_()
    sample_pairs = create_pair_sampler(device, schedule.steps, batch_size)

    def compute_loss() -> Tensor:
        pairs = sample_pairs()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            return compute_matching_loss(network, pairs)

    losses = fit(network, compute_loss, schedule, checkpoint, (fingerprint(network), batch_size, device.type))
    store(output_path, network.cpu().state_dict())
    return losses
