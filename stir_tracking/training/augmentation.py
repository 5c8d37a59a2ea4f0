"""Simulates an endoscope and its video chain: lighting, smoke, blur, noise and compression."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from stir_tracking.training.random_fields import (
    draw_bernoulli,
    draw_log_uniform,
    draw_normal,
    draw_smooth_noise,
    draw_uniform,
)

BLUR_PADDING = 8  # pixels


def augment_images(frames: list[Tensor], gap: Tensor) -> list[Tensor]:
    """Degrade RGB frames (count, 3, H, W) from 0 to 1. Their lighting differs more as `gap` goes from 0 to 1."""
    count, _, height, width = frames[0].shape
    shape = (height, width)
    exposure = draw_log_uniform(count, 0.4, 1.7)
    exposure = exposure * torch.exp(draw_smooth_noise(count, 1, 3, shape) * draw_uniform(count, 0, 0.5))
    dirt = (draw_smooth_noise(count, 1, 24, shape) - 1.8).clamp(0, 0.6) * draw_bernoulli(count, 0.15)
    defocus = draw_log_uniform(count, 0.3, 1.3)
    gamma = draw_uniform(count, 0.7, 1.3)
    noise_sigma = draw_log_uniform(count, 0.001, 0.015)
    quantization_step = draw_log_uniform(count, 0.004, 0.05)
    augmented = []
    for frame in frames:
        change = draw_smooth_noise(count, 1, 4, shape) * 0.25 + draw_smooth_noise(count, 3, 12, shape) * 0.03
        change = change + draw_normal(count) * 0.25
        frame = frame * exposure * torch.exp(change * gap.sqrt()) * (1 - dirt)
        smoke = (draw_smooth_noise(count, 1, 6, shape) + 0.3 * draw_smooth_noise(count, 1, 20, shape)).sigmoid()
        smoke_colour = draw_uniform(count, 0.4, 0.8)
        frame = frame.lerp(smoke_colour, smoke * draw_uniform(count, 0, 0.8) * draw_bernoulli(count, 0.15))
        sigma = defocus + draw_uniform(count, 0, 2) * draw_bernoulli(count, 0.2)
        motion = draw_normal(count, 2) * 5 * draw_bernoulli(count, 0.2)
        frame = blur_images(F.pad(frame, (BLUR_PADDING,) * 4, "reflect"), motion.flatten(1), sigma)
        frame = frame[..., BLUR_PADDING:-BLUR_PADDING, BLUR_PADDING:-BLUR_PADDING]
        noise = torch.randn(count, 1, *shape) + 0.5 * torch.randn(count, 3, *shape)
        frame = frame.clamp(1e-4, 1) ** gamma + noise_sigma * noise
        augmented.append(compress_images(frame, quantization_step).clamp(0, 1))
    return augmented


def blur_images(images: Tensor, motion: Tensor, sigma: Tensor | None = None) -> Tensor:
    """Blur `images` (..., C, H, W) circularly, along `motion` (..., 2) and by a Gaussian `sigma` (..., 1, 1, 1)."""
    frequency_y = torch.fft.fftfreq(images.shape[-2])[:, None]
    frequency_x = torch.fft.rfftfreq(images.shape[-1])[None]
    motion_x, motion_y = motion[..., None, None, None, :].unbind(-1)
    gain = torch.sinc(frequency_x * motion_x + frequency_y * motion_y)
    if sigma is not None:
        gain = gain * torch.exp(-2 * math.pi**2 * sigma**2 * (frequency_x**2 + frequency_y**2))
    return torch.fft.irfft2(torch.fft.rfft2(images) * gain)


def compress_images(images: Tensor, quantization_step: Tensor) -> Tensor:
    """Quantize the 8x8 cosine transform of `images` (..., C, H, W), which removes faint detail as a codec does."""
    index = torch.arange(8.0)
    basis = torch.cos(math.pi * (index + 0.5) * index[:, None] / 8) * (0.5 + (8**-0.5 - 0.5) * (index == 0))[:, None]
    basis = (basis[:, None, :, None] * basis[None, :, None, :]).reshape(64, 64)
    blocks = images.unflatten(-1, (-1, 8)).unflatten(-3, (-1, 8)).transpose(-2, -3)
    coefficients = blocks.reshape(*images.shape[:-2], -1, 64) @ basis.T
    coefficients.div_(quantization_step).round_().mul_(quantization_step)
    return (coefficients @ basis).view(blocks.shape).transpose(-2, -3).reshape(images.shape)
