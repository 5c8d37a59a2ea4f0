"""The interface and common layers of the four world models.

Video is (batch, frames, 3, height, width) from -1 to 1, and points are normalized to 0 to 1. The attribute names of
submodules and parameters are keys in stored weights.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny
from torch import Tensor, nn

from stir_tracking.forecasting.world_models.sizes import WorldModelSizes


class WorldModel(nn.Module):
    """`history` is (batch, GIVEN, 3): x, y and 1, or three zeros for a masked point. `context` is its GIVEN frames.

    The autoencoder, `coder`, is trained first and then frozen. Without `is_joint`, the video does not depend on the
    points, and the trajectory head is not trained.
    """

    coder: nn.Module

    def __init__(self, sizes: WorldModelSizes, is_joint: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.is_joint = is_joint
        self.latent_shape = (sizes.frame[1] // sizes.cell, sizes.frame[0] // sizes.cell)

    def compute_autoencoder_loss(self, video: Tensor) -> Tensor:
        raise NotImplementedError

    def compute_losses(self, video: Tensor, history: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the video loss and the trajectory loss. `video` and `points` cover the complete clip."""
        raise NotImplementedError

    def predict_points(self, context: Tensor, history: Tensor) -> Tensor:
        """Return the future points (batch, FUTURE_LENGTH, 2). One context may serve a batch of histories."""
        raise NotImplementedError

    def predict_future(self, context: Tensor, history: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
        """Return at least `step_count` future frames and points."""
        raise NotImplementedError


class FrameAutoencoder(nn.Module):
    """Replaces the pretrained VAEs. It encodes `group_size` frames at once, to latents of about unit variance."""

    def __init__(self, sizes: WorldModelSizes, group_size: int = 1) -> None:
        super().__init__()
        self._channel_count = 3 * group_size
        level_count = int(math.log2(sizes.cell)) + 1
        widths = (sizes.coder_width,) * level_count
        block_counts = (0, *(1,) * (level_count - 1))
        self.network = AutoencoderTiny(
            self._channel_count,
            self._channel_count,
            widths,
            widths,
            latent_channels=sizes.latent,
            num_encoder_blocks=block_counts,
            num_decoder_blocks=block_counts[::-1],
        )
        self.norm = nn.BatchNorm2d(sizes.latent, affine=False)

    def encode_video(self, video: Tensor) -> Tensor:
        groups = video.reshape(-1, self._channel_count, *video.shape[3:])
        return self.norm(self.network.encoder(groups)).unflatten(0, (len(video), -1))

    def decode_latents(self, latents: Tensor) -> Tensor:
        groups = self.network.decoder(latents.flatten(0, 1))
        return groups.reshape(len(latents), -1, 3, *groups.shape[2:])

    def compute_loss(self, video: Tensor) -> Tensor:
        """Return the reconstruction error of four consecutive frames at a random offset."""
        frames = video[:, int(torch.randint(video.shape[1] - 3, ())) :][:, :4]
        return F.mse_loss(self.decode_latents(self.encode_video(frames)), frames)


def build_mlp(*widths: int, activation: type[nn.Module] = nn.GELU) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def concatenate_context(latents: Tensor, context: Tensor) -> Tensor:
    """Append all `context` channels to each frame of `latents` (batch, frames, channels, rows, columns)."""
    return torch.cat([latents, context.flatten(1, 2)[:, None].expand(-1, latents.shape[1], -1, -1, -1)], 2)


def compute_velocity_loss(predicted: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(predicted.diff(dim=1), target.diff(dim=1))
