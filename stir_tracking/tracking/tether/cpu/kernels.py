"""The loops around the network, compiled by numba for the host processor. They release the GIL.

A template is int16 (channels, cells), with the channels of all levels concatenated. `maps` are the output of
`CompiledNetwork.encode_image`.
"""

import numba
import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.cpu.simd import LANE_COUNT, broadcast, load_vector, store_vector, sum_lanes
from stir_tracking.tracking.tether.network import (
    BLOCK_SIZE,
    BRIGHTNESS_FLOOR,
    CHANNELS,
    CONTRAST_GAIN,
    INPUT_OFFSET,
    MAP_PADDING,
    MAX_CONTRAST,
    MEAN_WEIGHT,
    SEARCH_SIDE,
    STRIDES,
    TEMPLATE_SIDE,
    VOLUME_SIZE,
)

ZERO_POINT = 128
INPUT_SCALE = 2.3 / 127
VOLUME_SCALE = 1.25 / 127
TEMPLATE_SCALE = 1 / 32000
TEMPLATE_CELLS = TEMPLATE_SIDE**2
_ROW_PITCH = SEARCH_SIDE + 1
_WINDOW_SIZE = _ROW_PITCH**2 * max(CHANNELS)
_kernel = numba.njit(nogil=True, cache=True, fastmath=True, error_model="numpy")
_f32 = np.float32


@_kernel
def normalize_rows(image: Array, means: Array, brightness: Array, output: Array) -> None:
    """`normalize_illumination`, quantized, on flat rows. `means` and `brightness` have one row per row of blocks."""
    for y in range(len(image)):
        block_row = min(max((y + 0.5) / BLOCK_SIZE - 0.5, 0.0), len(means) - 1.0)
        upper = int(block_row)
        lower = min(upper + 1, len(means) - 1)
        fraction = _f32(block_row % 1)
        for x in range(image.shape[1]):
            mean = means[upper, x] + fraction * (means[lower, x] - means[upper, x])
            divisor = brightness[upper, x] + fraction * (brightness[lower, x] - brightness[upper, x])
            contrast = (_f32(image[y, x]) - mean) * _f32(CONTRAST_GAIN) / (divisor + _f32(BRIGHTNESS_FLOOR))
            contrast = min(max(contrast, _f32(-MAX_CONTRAST)), _f32(MAX_CONTRAST))
            value = contrast + mean * _f32(MEAN_WEIGHT) - _f32(INPUT_OFFSET)
            output[y, x] = np.int32(value * _f32(1 / INPUT_SCALE) + _f32(ZERO_POINT + 0.5))


@_kernel
def sample_templates(maps: tuple[Array, ...], table: Array, indices: Array, positions: Array) -> None:
    """Write the template at each of `positions` to the row of `table` that `indices` names."""
    window = np.empty(_WINDOW_SIZE, np.float32)
    for row in range(len(indices)):
        first_channel = 0
        for level in range(len(maps)):
            channels = maps[level].shape[2]
            x, y = positions[row, 0], positions[row, 1]
            _sample_window(maps[level], x, y, STRIDES[level], np.int64(TEMPLATE_SIDE), window)
            template = table[indices[row]]
            for channel in range(channels):
                for cell in range(TEMPLATE_CELLS):
                    window_cell = cell // TEMPLATE_SIDE * _ROW_PITCH + cell % TEMPLATE_SIDE
                    value = window[np.uint64(window_cell * channels + channel)]
                    template[np.uint64(first_channel + channel), cell] = np.int32(value * _f32(1 / TEMPLATE_SCALE))
            first_channel += channels


@_kernel
def blend_templates(table: Array, target_type: int, source_type: int, rates: Array) -> None:
    """Interpolate in place within `table` (slots, types, elements)."""
    for slot in range(len(table)):
        target = table[slot, target_type]
        source = table[slot, source_type]
        for index in range(len(target)):
            target[index] += np.int16(rates[slot] * (_f32(source[index]) - _f32(target[index])))


@_kernel
def sample_bilinear(image: Array, coordinates: Array) -> Array:
    """Return samples (N, channels) of `image` at `coordinates` (N, 2), clamped to its edge."""
    samples = np.empty((len(coordinates), image.shape[2]), np.float32)
    for row in range(len(coordinates)):
        left = min(max(int(coordinates[row, 0]), 0), image.shape[1] - 2)
        top = min(max(int(coordinates[row, 1]), 0), image.shape[0] - 2)
        x = min(max(coordinates[row, 0] - left, 0), 1)
        y = min(max(coordinates[row, 1] - top, 0), 1)
        for channel in range(image.shape[2]):
            upper = (1 - x) * image[top, left, channel] + x * image[top, left + 1, channel]
            lower = (1 - x) * image[top + 1, left, channel] + x * image[top + 1, left + 1, channel]
            samples[row, channel] = upper + y * (lower - upper)
    return samples


@_kernel
def compute_volumes(maps: tuple[Array, ...], table: Array, indices: Array, positions: Array, volumes: Array) -> None:
    """Write quantized correlation `volumes` (levels, matches, VOLUME_SIZE), less their mean, which the head ignores."""
    window = np.empty(_WINDOW_SIZE, np.float32)
    products = np.empty(VOLUME_SIZE, np.float32)
    for row in range(len(indices)):
        offset = indices[row] * table.shape[1] * TEMPLATE_CELLS
        for level in range(len(maps)):
            channels = maps[level].shape[2]
            x, y = positions[row, 0], positions[row, 1]
            _sample_window(maps[level], x, y, STRIDES[level], np.int64(SEARCH_SIDE), window)
            _correlate_window(window, table, offset, channels, products)
            offset += channels * TEMPLATE_CELLS
            mean = _f32(0)
            for entry in range(VOLUME_SIZE):
                mean += products[entry] * _f32(1 / VOLUME_SIZE)
            for entry in range(VOLUME_SIZE):
                quantized = (products[entry] - mean) * _f32(TEMPLATE_SCALE / VOLUME_SCALE) + _f32(ZERO_POINT + 0.5)
                volumes[level, row, entry] = np.int32(min(max(quantized, _f32(0)), _f32(255)))


@_kernel
def _sample_window(features: Array, x: float, y: float, stride: int, side: int, window: Array) -> None:
    """Write bilinear samples of unit-length features, in rows of `_ROW_PITCH`. Only the cells read are normalized."""
    x = (x + 0.5) / stride + MAP_PADDING - side / 2
    y = (y + 0.5) / stride + MAP_PADDING - side / 2
    left, top = int(x), int(y)
    channels = features.shape[2]
    for row in range(side + 1):
        for column in range(side + 1):
            source = ((top + row) * features.shape[1] + left + column) * channels
            target = (row * _ROW_PITCH + column) * channels
            squares = broadcast(0.01)
            for lane in range(0, channels, LANE_COUNT):
                values = load_vector(features, source + lane) - broadcast(ZERO_POINT)
                squares = squares + values * values
            scale = broadcast(_f32(1) / np.sqrt(sum_lanes(squares)))
            for lane in range(0, channels, LANE_COUNT):
                values = load_vector(features, source + lane) - broadcast(ZERO_POINT)
                store_vector(window, target + lane, values * scale)

    fraction_x, fraction_y = broadcast(x - left), broadcast(y - top)
    row_stride = _ROW_PITCH * channels
    for row in range(side):
        for index in range(row * row_stride, row * row_stride + side * channels, LANE_COUNT):
            upper = load_vector(window, index)
            lower = load_vector(window, index + row_stride)
            upper = upper + fraction_x * (load_vector(window, index + channels) - upper)
            lower = lower + fraction_x * (load_vector(window, index + row_stride + channels) - lower)
            store_vector(window, index, upper + fraction_y * (lower - upper))


@_kernel
def _correlate_window(window: Array, table: Array, offset: int, channels: int, products: Array) -> None:
    """Accumulate a row of seven search cells at a time, in registers. Two overlapping vectors cover the template."""
    for row in range(SEARCH_SIDE):
        for lane in (0, TEMPLATE_CELLS - LANE_COUNT):
            sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = broadcast(0)
            for channel in range(channels):
                cells = load_vector(table, offset + channel * TEMPLATE_CELLS + lane)
                index = row * _ROW_PITCH * channels + channel
                sum0 = sum0 + cells * broadcast(window[np.uint64(index)])
                sum1 = sum1 + cells * broadcast(window[np.uint64(index + channels)])
                sum2 = sum2 + cells * broadcast(window[np.uint64(index + 2 * channels)])
                sum3 = sum3 + cells * broadcast(window[np.uint64(index + 3 * channels)])
                sum4 = sum4 + cells * broadcast(window[np.uint64(index + 4 * channels)])
                sum5 = sum5 + cells * broadcast(window[np.uint64(index + 5 * channels)])
                sum6 = sum6 + cells * broadcast(window[np.uint64(index + 6 * channels)])
            sums = (sum0, sum1, sum2, sum3, sum4, sum5, sum6)
            for column in range(SEARCH_SIDE):
                store_vector(products, (row * SEARCH_SIDE + column) * TEMPLATE_CELLS + lane, sums[column])
