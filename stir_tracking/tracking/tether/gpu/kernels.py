"""Template sampling and correlation on a GPU: one Triton kernel each for all levels, with no branch on the host."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stir_tracking.frames import Size
from stir_tracking.tracking.tether.gpu.matcher import LEVEL_CHANNELS, TEMPLATE_SHAPE, TorchMatcher, TorchPyramid
from stir_tracking.tracking.tether.matcher import Templates
from stir_tracking.tracking.tether.network import (
    CHANNELS,
    MAP_PADDING,
    PADDED_VOLUME_SIZE,
    SEARCH_SIDE,
    STRIDES,
    TEMPLATE_SIDE,
    TetherNetwork,
)

_TEMPLATE_SIDE = tl.constexpr(TEMPLATE_SIDE)
_TEMPLATE_CELLS = tl.constexpr(TEMPLATE_SHAPE[0])
_TEMPLATE_CHANNELS = tl.constexpr(TEMPLATE_SHAPE[1])
_SEARCH_SIDE = tl.constexpr(SEARCH_SIDE)
_PADDED_VOLUME_SIZE = tl.constexpr(PADDED_VOLUME_SIZE)
_MAP_PADDING = tl.constexpr(MAP_PADDING)
_CHANNEL_BLOCK = tl.constexpr(triton.next_power_of_2(max(CHANNELS)))
LAUNCH_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless this is stated, because its default is changing


class TritonMatcher(TorchMatcher):
    def __init__(self, network: TetherNetwork, device: torch.device) -> None:
        super().__init__(network, device)
        self.warm_up()

    def create_pyramids(self, size: Size, count: int) -> list[TorchPyramid]:
        return [TritonPyramid(self, size) for _ in range(count)]


class TritonPyramid(TorchPyramid):
    """All maps share one zero-padded allocation, so that one kernel reads every level.

    `_layout` has a row per level: the storage offset, padded width, stride, channel count and first template channel.
    """

    def __init__(self, matcher: TorchMatcher, size: Size) -> None:
        super().__init__(matcher, size)
        padding = MAP_PADDING
        shapes = [(rows + 2 * padding, columns + 2 * padding, channels) for _, channels, rows, columns in self.shapes]
        sizes = [math.prod(shape) for shape in shapes]
        self._storage = matcher.reference.new_zeros(sum(sizes), dtype=matcher.dtype)
        padded = [chunk.view(shape) for chunk, shape in zip(self._storage.split(sizes), shapes, strict=True)]
        self.maps = [level[None, padding:-padding, padding:-padding].permute(0, 3, 1, 2) for level in padded]
        layout = [
            [level.storage_offset(), level.shape[1], stride, level.shape[2], channels.start]
            for level, stride, channels in zip(padded, STRIDES, LEVEL_CHANNELS, strict=True)
        ]
        self._layout = matcher.reference.new_tensor(layout, dtype=torch.int32)

    def sample_templates(self, table: Tensor, positions: Tensor, write_mask: Tensor) -> None:
        positions = self.clamp_positions(positions).contiguous()
        write_mask = write_mask.contiguous()
        with torch.cuda.device_of(table):
            sampling_kernel[len(positions), len(STRIDES)](
                self._storage, self._layout, table, positions, write_mask, write_mask.shape[1], **LAUNCH_OPTIONS
            )

    def _compute_volumes(self, templates: Templates, positions: Tensor) -> Tensor:
        table, indices = templates
        volumes = table.new_empty(len(STRIDES), len(indices), PADDED_VOLUME_SIZE)
        inputs = table, indices.contiguous(), positions.contiguous()
        with torch.cuda.device_of(table):
            volume_kernel[len(positions), len(STRIDES)](self._storage, self._layout, *inputs, volumes, **LAUNCH_OPTIONS)
        return volumes


@triton.jit
def _sample_window(
    storage: tl.tensor, level: tl.tensor, position: tl.tensor, SIDE: tl.constexpr, CELLS: tl.constexpr
) -> tl.tensor:
    """Return bilinear samples (CELLS, _CHANNEL_BLOCK) around `position`. `level` points at a row of the layout."""
    start = tl.multiple_of(tl.load(level), 16)
    columns = tl.load(level + 1)
    stride = tl.load(level + 2)
    channels = tl.multiple_of(tl.load(level + 3), 16)
    x = (tl.load(position) + 0.5) / stride + (_MAP_PADDING - SIDE / 2)
    y = (tl.load(position + 1) + 0.5) / stride + (_MAP_PADDING - SIDE / 2)
    left, top = tl.floor(x), tl.floor(y)
    cell = tl.arange(0, CELLS)[:, None]
    channel = tl.arange(0, _CHANNEL_BLOCK)[None, :]
    mask = (cell < SIDE * SIDE) & (channel < channels)
    total = tl.zeros((CELLS, _CHANNEL_BLOCK), tl.float32)
    for tap in tl.static_range(4):
        column = left.to(tl.int32) + cell % SIDE + tap % 2
        row = top.to(tl.int32) + cell // SIDE + tap // 2
        weight = (1 - tl.abs(x - left - tap % 2)) * (1 - tl.abs(y - top - tap // 2))
        total += weight * tl.load(storage + start + (row * columns + column) * channels + channel, mask, 0.0)
    return total.to(storage.dtype.element_ty)


@triton.jit
def _compute_template_offsets(level: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets of one level's elements within a template, and their mask."""
    cell = tl.arange(0, 32)[:, None]
    channel = tl.arange(0, _CHANNEL_BLOCK)[None, :]
    channels = tl.multiple_of(tl.load(level + 3), 16)
    first_channel = tl.multiple_of(tl.load(level + 4), 16)
    return cell * _TEMPLATE_CHANNELS + first_channel + channel, (cell < _TEMPLATE_CELLS) & (channel < channels)


@triton.jit
def sampling_kernel(
    storage: tl.tensor,
    layout: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    write_mask: tl.tensor,
    TYPE_COUNT: tl.constexpr,
) -> None:
    slot = tl.program_id(0)
    level = layout + 5 * tl.program_id(1)
    template = _sample_window(storage, level, positions + 2 * slot, _TEMPLATE_SIDE, 32)
    offsets, mask = _compute_template_offsets(level)
    for template_type in tl.static_range(TYPE_COUNT):
        index = slot * TYPE_COUNT + template_type
        if tl.load(write_mask + index):
            tl.store(table + index * (_TEMPLATE_CELLS * _TEMPLATE_CHANNELS) + offsets, template, mask)


@triton.jit
def volume_kernel(
    storage: tl.tensor,
    layout: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    positions: tl.tensor,
    volumes: tl.tensor,
) -> None:
    row = tl.program_id(0)
    level = layout + 5 * tl.program_id(1)
    offsets, mask = _compute_template_offsets(level)
    template = tl.load(table + tl.load(indices + row) * (_TEMPLATE_CELLS * _TEMPLATE_CHANNELS) + offsets, mask, 0.0)
    volume = tl.dot(template, tl.trans(_sample_window(storage, level, positions + 2 * row, _SEARCH_SIDE, 64)))
    # The zero rows past the template's cells fill the padding.
    search_cell = tl.arange(0, 64)[None, :]
    entry = tl.arange(0, 32)[:, None] * (_SEARCH_SIDE * _SEARCH_SIDE) + search_cell
    output = volumes + (tl.program_id(1) * tl.num_programs(0) + row).to(tl.int64) * _PADDED_VOLUME_SIZE
    tl.store(output + entry, volume, (search_cell < _SEARCH_SIDE * _SEARCH_SIDE) & (entry < _PADDED_VOLUME_SIZE))
