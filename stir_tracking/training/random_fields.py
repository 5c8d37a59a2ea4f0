"""Random scalars and images, shaped (count, channels, height, width), on torch's default device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, int]
"""Height and width."""


def draw_uniform(count: int, low: float, high: float, channels: int = 1) -> Tensor:
    return low + (high - low) * torch.rand(count, channels, 1, 1)


def draw_log_uniform(count: int, low: float, high: float) -> Tensor:
    return draw_uniform(count, math.log(low), math.log(high)).exp()


def draw_normal(count: int, channels: int = 1) -> Tensor:
    return torch.randn(count, channels, 1, 1)


def draw_bernoulli(count: int, probability: float) -> Tensor:
    return (torch.rand(count, 1, 1, 1) < probability).float()


def draw_smooth_noise(count: int, channels: int, grid_side: int, shape: Shape) -> Tensor:
    """Interpolate a `grid_side` x `grid_side` grid of normal samples to `shape`."""
    coarse = F.interpolate(torch.randn(count, channels, grid_side, grid_side), scale_factor=4, mode="bicubic")
    return F.interpolate(coarse, shape, mode="bilinear")


def standardize_images(images: Tensor) -> Tensor:
    return (images - images.mean((2, 3), keepdim=True)) / images.std((2, 3), keepdim=True)


def create_pixel_grid(shape: Shape) -> Tensor:
    """Return each pixel's x and y, (1, 2, height, width)."""
    return torch.stack(torch.meshgrid(torch.arange(shape[1]) + 0.0, torch.arange(shape[0]) + 0.0, indexing="xy"))[None]


def sample_images(images: Tensor, coordinates: Tensor) -> Tensor:
    """`coordinates` (count, 2, H, W) run from -1 to 1 across an image, which is mirrored beyond."""
    return F.grid_sample(images, coordinates.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False)
