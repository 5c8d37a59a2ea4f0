"""Procedural tissue for training. No real image is used."""

import torch
from torch import Tensor

from stir_tracking.training.random_fields import (
    create_pixel_grid,
    draw_bernoulli,
    draw_log_uniform,
    draw_smooth_noise,
    draw_uniform,
    sample_images,
    standardize_images,
)

SIDE = 512
Range = tuple[float, float]


def generate_tissue_textures(count: int) -> Tensor:
    """(count, 5, SIDE, SIDE): the colour, and the two slopes."""

    def draw_noise(slope: Range, lowest: Range, highest: Range, stretch: Tensor | float = 1.0) -> Tensor:
        frequency_y, frequency_x = torch.fft.fftfreq(SIDE)[:, None] * SIDE, torch.fft.rfftfreq(SIDE)[None] * SIDE
        cycles = ((frequency_x * stretch) ** 2 + frequency_y**2).sqrt().clamp(min=1)
        gain = (cycles + draw_log_uniform(count, *lowest)) ** -draw_uniform(count, *slope)
        gain = gain * torch.exp(-((cycles / draw_log_uniform(count, *highest)) ** 2))
        return standardize_images(torch.fft.irfft2(torch.fft.rfft2(torch.randn(count, 1, SIDE, SIDE)) * gain))

    colour = _draw_colours(count).expand(count, 3, SIDE, SIDE)
    for _ in ("organs", "fat", "blood"):
        edge = (draw_noise((1.6, 2.6), (1, 6), (30, 200)) - draw_uniform(count, 0, 1.5)) * draw_log_uniform(
            count, 1, 30
        )
        colour = colour.lerp(
            _draw_colours(count), edge.sigmoid() * draw_uniform(count, 0, 1) * draw_bernoulli(count, 0.6)
        )
    for _ in range(3):
        vessels = torch.exp(-((draw_noise((1.4, 2.2), (2, 10), (12, 70)) / draw_log_uniform(count, 0.02, 0.15)) ** 2))
        vessels *= (
            (3 * draw_noise((2, 3), (1, 5), (10, 30)) - 1).sigmoid()
            * draw_uniform(count, 0, 0.7)
            * draw_bernoulli(count, 0.45)
        )
        colour = colour * (1 - vessels * torch.cat([draw_uniform(count, 0.1, 0.7), draw_uniform(count, 0.7, 1, 2)], 1))
    spots = (6 * (draw_noise((0, 1), (1, 10), (20, 120)) - draw_uniform(count, 2, 3.2))).sigmoid() * draw_bernoulli(
        count, 0.4
    )
    colour = colour.lerp(_draw_colours(count) * draw_uniform(count, 0.3, 1.2), spots * draw_uniform(count, 0.2, 1))
    fibres = draw_noise((0.6, 1.5), (2, 20), (60, 250), draw_log_uniform(count, 2, 10)) * draw_bernoulli(count, 0.4)
    lobules = draw_noise((0.5, 1.5), (5, 30), (15, 70)).abs().sqrt() * draw_bernoulli(count, 0.4) * 2
    for detail in (draw_noise((0.8, 1.8), (1, 10), (60, 400)), draw_noise((1, 2), (1, 10), (30, 200)), fibres, lobules):
        colour = colour * torch.exp(detail * draw_log_uniform(count, 0.012, 0.14) * draw_uniform(count, 0.5, 1.2, 3))

    height = draw_noise((1.9, 2.8), (1, 6), (30, 200)) + (fibres + lobules) * draw_log_uniform(count, 0.003, 0.05)
    slopes = torch.cat(torch.gradient(height, dim=(3, 2)), 1)
    slopes *= draw_log_uniform(count, 0.08, 0.5) / slopes.std((1, 2, 3), keepdim=True)
    warp = (
        draw_smooth_noise(count, 2, 8, (SIDE, SIDE)) * draw_uniform(count, 0, 0.06)
        + create_pixel_grid((SIDE, SIDE)) * (2 / SIDE)
        - 1
    )
    return sample_images(torch.cat([colour, slopes], 1), warp)


def convert_to_metal(texture: Tensor) -> Tensor:
    count, grey = len(texture), standardize_images(texture[:, :3].mean(1, keepdim=True))
    bands = grey.lerp(torch.sin(grey * draw_uniform(count, 1, 5)) * 1.5, draw_bernoulli(count, 0.5))
    grey = torch.exp(bands.clamp(-2, 2) * draw_log_uniform(count, 0.05, 1)) * draw_log_uniform(count, 0.08, 0.9)
    colour = torch.lerp(grey * draw_uniform(count, 0.85, 1.1, 3), texture[:, :3], draw_uniform(count, 0, 0.4))
    return torch.cat([colour, texture[:, 3:]], 1)


def _draw_colours(count: int) -> Tensor:
    red = draw_uniform(count, 0.35, 0.95)
    green = red * draw_uniform(count, 0.25, 0.9)
    tissue = torch.cat([red, green, green * draw_uniform(count, 0.5, 1.2)], 1)
    return tissue.lerp(draw_uniform(count, 0.1, 0.9, 3), draw_bernoulli(count, 0.12))
