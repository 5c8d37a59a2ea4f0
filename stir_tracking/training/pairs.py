"""Procedural pairs of frames with exact correspondence: tissue, a flap of it, and two instruments.

A motion says where each pixel of the first frame, counted from its centre, lies in the second.
The gap between the frames runs from near 0, for successive ones, to 1, for seconds apart.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stir_tracking.training.augmentation import augment_images
from stir_tracking.training.random_fields import (
    Shape,
    create_pixel_grid,
    draw_bernoulli,
    draw_log_uniform,
    draw_normal,
    draw_smooth_noise,
    draw_uniform,
    sample_images,
)
from stir_tracking.training.textures import convert_to_metal


class ImagePairs(NamedTuple):
    """Frames are RGB from 0 to 1. Points are (pairs, points, 2)."""

    first: Tensor
    second: Tensor
    start: Tensor
    end: Tensor
    is_visible: Tensor


class SceneLayer(NamedTuple):
    texture: Tensor
    motion: Tensor
    compute_alpha: Callable[[Tensor], Tensor]
    """Its opacity at positions in the second frame."""
    lights: tuple[Tensor, Tensor]
    is_tool: bool = False


def generate_pairs(textures: Tensor, count: int, shape: Shape, point_count: int) -> ImagePairs:
    """Return `count` pairs of `shape`, with layers drawn from `textures`."""
    extent = torch.tensor(shape[::-1]) - 1
    centre = extent.view(2, 1, 1) / 2
    pixels = (create_pixel_grid(shape) - centre).expand(count, 2, *shape)
    gap = draw_log_uniform(count, 0.01, 1).lerp(draw_uniform(count, 0.2, 1), draw_bernoulli(count, 0.4))
    light = draw_smooth_noise(count, 2, 3, shape) * 0.4
    lights = light, light + draw_smooth_noise(count, 2, 4, shape) * draw_uniform(count, 0, 0.35) * gap.sqrt()
    tissue, *others = textures[torch.randint(len(textures), (4, count))].float()

    motion = _draw_deformation(pixels, gap)
    frames = _composite_layer(
        [torch.zeros(())] * 2, SceneLayer(tissue, motion, lambda positions: positions[:, :1] * 0 + 1, lights), pixels
    )
    hidden = boundary = torch.zeros(count, 1, *shape)
    for create_layer, texture in zip((_create_flap, _create_tool, _create_tool), others, strict=True):
        layer = create_layer(texture, _draw_deformation(pixels, gap), motion, lights, gap)
        frames = _composite_layer(frames, layer, pixels)
        before, after = layer.compute_alpha(layer.motion), layer.compute_alpha(motion)
        on_top = before > 0.5
        hidden, motion = hidden.maximum(after).masked_fill(on_top, 0), layer.motion.where(on_top, motion)
        boundary = torch.stack(
            [boundary, _compute_boundary(before), _compute_boundary(after), 0.4 * on_top * layer.is_tool]
        ).amax(0)

    # Most mistakes happen at the edge of an occluder.
    indices = torch.multinomial((1 + 6 * boundary).flatten(1), point_count, replacement=True)[:, None]
    start, end, hidden = (
        values.flatten(2).take_along_dim(indices, 2).mT for values in (pixels + centre, motion + centre, hidden)
    )
    first, second = augment_images(frames, gap)
    return ImagePairs(first, second, start, end, (hidden[..., 0] < 0.5) & ((end >= 0) & (end <= extent)).all(-1))


def _create_flap(
    texture: Tensor, own_motion: Tensor, tissue_motion: Tensor, lights: tuple[Tensor, Tensor], gap: Tensor
) -> SceneLayer:
    count = len(gap)
    blob, level = (
        draw_smooth_noise(count, 1, 5, (64, 64)),
        draw_uniform(count, 0.2, 1.2) + 9 * draw_bernoulli(count, 0.55),
    )
    motion = tissue_motion.lerp(own_motion, draw_log_uniform(count, 0.1, 1))
    return SceneLayer(
        texture, motion, lambda positions: ((sample_images(blob, positions / 256) - level) * 60).clamp(0, 1), lights
    )


def _create_tool(
    texture: Tensor, own_motion: Tensor, tissue_motion: Tensor, lights: tuple[Tensor, Tensor], gap: Tensor
) -> SceneLayer:
    count = len(gap)
    own_motion = _rotate_vectors(own_motion, gap * 0.4 * draw_normal(count)) + draw_normal(count, 2) * (2 + 120 * gap)
    # Instruments that move slowly over tissue are the ones that drag points along, so slow ones are common.
    motion = tissue_motion.lerp(own_motion, draw_log_uniform(count, 0.06, 4).clamp(max=1))
    tip = draw_uniform(count, -0.45, 0.45, 2) * own_motion.shape[3] + 5000 * draw_bernoulli(count, 0.45)
    radius, direction = draw_log_uniform(count, 5, 60), draw_uniform(count, 0, 2 * math.pi)

    def compute_alpha(positions: Tensor) -> Tensor:
        along, across = _rotate_vectors(positions - tip, direction).split(1, 1)
        return (radius * (0.35 + along / (4 * radius)).clamp(0.35, 1) - along.clamp(max=0).hypot(across)).clamp(0, 1)

    rotated_light = lights[0] + draw_normal(count, 2) * 0.5 * gap.sqrt()  # a turning instrument catches other light
    return SceneLayer(convert_to_metal(texture), motion, compute_alpha, (lights[0], rotated_light), is_tool=True)


def _composite_layer(frames: list[Tensor], layer: SceneLayer, pixels: Tensor) -> list[Tensor]:
    """The layer over both frames, with its highlights and its shadow."""
    count, composited = len(pixels), []
    angle, zoom, shift = (
        draw_uniform(count, 0, 7),
        draw_log_uniform(count, 0.45, 1.8) / 256,
        draw_uniform(count, -0.3, 0.3, 2),
    )
    gloss, shine = draw_log_uniform(count, 40, 1500), draw_log_uniform(count, 0.1, 2.5) * draw_bernoulli(count, 0.85)
    darkness, shadow_offset, sharpness = (
        draw_uniform(count, 0, 0.75),
        9 * draw_normal(count, 2),
        draw_uniform(count, 0, 1),
    )
    for frame, positions, light in zip(frames, (layer.motion, pixels), layer.lights, strict=True):
        shadow = F.avg_pool2d(layer.compute_alpha(positions + shadow_offset), 8)
        shadow = F.interpolate(F.avg_pool2d(shadow, 5, 1, 2).lerp(shadow, sharpness), scale_factor=8, mode="bilinear")
        colour, slopes = sample_images(layer.texture, _rotate_vectors(positions, angle) * zoom + shift).split(3, 1)
        tilt = (slopes - light).square().sum(1, keepdim=True)
        lit = colour / (1 + tilt).sqrt() + shine * torch.exp(-tilt * gloss)
        composited.append(torch.lerp(frame * (1 - darkness * shadow), lit, layer.compute_alpha(positions)))
    return composited


def _compute_boundary(alpha: Tensor) -> Tensor:
    fraction = F.avg_pool2d(F.avg_pool2d(alpha, 4), 5, 1, 2, count_include_pad=False)
    return F.interpolate(4 * fraction * (1 - fraction), scale_factor=4, mode="bilinear")


def _draw_deformation(pixels: Tensor, gap: Tensor) -> Tensor:
    count, _, height, width = pixels.shape
    axis = draw_uniform(count, 0, math.pi)
    motion = _rotate_vectors(pixels, axis) * torch.exp(gap * (0.22 * draw_normal(count) + 0.14 * draw_normal(count, 2)))
    motion = _rotate_vectors(motion, gap * 0.25 * draw_normal(count) - axis) + (4 + 30 * gap) * draw_normal(count, 2)
    for cells, amplitude in ((3, 24), (7, 7), (16, 1.5)):
        motion = motion + draw_smooth_noise(count, 2, cells, (height, width)) * gap * draw_uniform(count, 0, amplitude)
    return motion


def _rotate_vectors(vectors: Tensor, angle: Tensor) -> Tensor:
    x, y = vectors.split(1, 1)
    return torch.cat([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], 1)
