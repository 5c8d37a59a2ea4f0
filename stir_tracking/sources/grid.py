"""Generates a grid of query points over the illuminated area of an image."""

import math
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame, format_size, get_image_size

DEFAULT_GRID_SIZE = 10
MIN_POINT_COUNT = 20
WORKING_WIDTH = 320
# Levels of the brightest channel, from 0 to 255.
MAX_BORDER_LEVEL = 45
NOISE_LEVEL = 8
BRIGHT_LEVEL = 110
MIN_RELATIVE_BRIGHTNESS = 0.18  # fraction of the image's level
# Fractions of the image's longer side.
MARGIN = 0.025
TEXT_RADIUS = 0.04
MIN_RELATIVE_AREA = 0.2  # fraction of the largest illuminated component; smaller ones are insets or logos
MIN_FADE_IN_GAIN = 1.2
SETTLING_TIME = 1.0  # seconds
MAX_DARK_TIME = 60.0  # seconds


def find_first_illuminated_frame(frames: Iterable[Frame]) -> Frame:
    """Return the first frame or, in a fade-in, the first bright one, so that templates match the later frames."""
    selected = None
    selected_level = 0.0
    start_stamp = math.inf
    for frame in frames:
        start_stamp = min(start_stamp, frame.stamp)
        brightness = _compute_brightness(frame.left)
        level = _compute_level(brightness)
        if level > MIN_FADE_IN_GAIN * selected_level and _segment_illuminated_area(brightness).any():
            selected = frame
            selected_level = level
        deadline = selected.stamp + SETTLING_TIME if selected else start_stamp + MAX_DARK_TIME
        if selected_level >= BRIGHT_LEVEL or frame.stamp > deadline:
            break
    if selected is None:
        raise StirError("the images are too dark for a grid: pass `points`, or a later `start`")
    return selected


def generate_grid_points(image: Array, grid_size: int | None = None, mask: Array | None = None) -> Array:
    """Return (N, 2) grid pixels in row-major order, inside the illuminated area and the (H, W) boolean `mask`.

    `grid_size` is the point count along that area's longer side. By default it grows until N >= `MIN_POINT_COUNT`.
    """
    size = get_image_size(image)
    if mask is not None and get_image_size(mask) != size:
        raise StirError(
            f"the mask is {format_size(get_image_size(mask))} but the left image is {format_size(size)}: "
            "use a mask of the same size"
        )
    if grid_size is not None and not 0 < grid_size <= max(size):
        raise StirError(f"`grid` is {grid_size}: pass a point count from 1 to the image's {max(size)} pixels")
    illuminated = _segment_illuminated_area(_compute_brightness(image))
    illuminated = cv2.resize(illuminated, size, interpolation=cv2.INTER_NEAREST)
    valid_mask = illuminated.astype(bool) if mask is None else illuminated.astype(bool) & mask
    if not valid_mask.any():
        raise StirError("the mask is set nowhere in the illuminated area: make it white where points are required")
    box = cv2.boundingRect(illuminated)
    count = grid_size or DEFAULT_GRID_SIZE
    points = _sample_grid(box, count, valid_mask)
    while grid_size is None and len(points) < MIN_POINT_COUNT and count < max(box[2:]):
        count = min(math.ceil(1.1 * count), max(box[2:]))
        points = _sample_grid(box, count, valid_mask)
    if not len(points):
        area = "illuminated area" if mask is None else "mask"
        raise StirError(f"no point of a grid of {count} is inside the {area}: increase `grid`")
    return points


def _sample_grid(box: Sequence[int], grid_size: int, valid_mask: Array) -> Array:
    """Return the grid points in `box` (x, y, width, height) whose four neighbouring pixels are in `valid_mask`."""
    spacing = max(box[2:]) / grid_size
    axes = []
    for start, length in zip(box[:2], box[2:], strict=True):
        count = max(round(length / spacing), 1)
        axes.append((start + (length - 1) / 2 + spacing * (np.arange(count) - (count - 1) / 2)).round(2))
    neighbour_columns, neighbour_rows = (
        [to_integer(axis).astype(int).clip(0, limit - 1) for to_integer in (np.floor, np.ceil)]
        for axis, limit in zip(axes, get_image_size(valid_mask), strict=True)
    )
    neighbours = [valid_mask[np.ix_(rows, columns)] for rows in neighbour_rows for columns in neighbour_columns]
    rows, columns = np.nonzero(np.all(neighbours, 0))
    return np.column_stack([axes[0][columns], axes[1][rows]])


def _compute_brightness(image: Array) -> Array:
    """Return the maximum over the channels, at the working resolution."""
    scale = min(WORKING_WIDTH / max(get_image_size(image)), 1)
    width, height = (max(round(scale * length), 1) for length in get_image_size(image))
    return np.asarray(cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).max(2))


def _compute_level(brightness: Array) -> float:
    """Return the 95th percentile of `brightness`, excluding overlaid text."""
    return float(np.percentile(cv2.erode(brightness, _create_disc_kernel(TEXT_RADIUS / 4, brightness)), 95))


def _segment_illuminated_area(brightness: Array) -> Array:
    """Return a uint8 mask that is 1 in the illuminated area, eroded by `MARGIN`."""
    # A border is dark and uniform, but seldom exactly black.
    edge_levels = np.concatenate([*brightness[[0, -1]], *brightness.T[[0, -1]]])
    low_level, quartile_level = np.percentile(edge_levels, [5, 25])
    has_border = quartile_level <= min(MAX_BORDER_LEVEL, low_level + NOISE_LEVEL / 2)
    border_level = quartile_level if has_border else 0.0
    threshold = max(border_level + NOISE_LEVEL, MIN_RELATIVE_BRIGHTNESS * _compute_level(brightness))
    mask: Array = (brightness > threshold).astype(np.uint8)
    mask = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, _create_disc_kernel(MARGIN / 4, mask))
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, _create_disc_kernel(TEXT_RADIUS, mask))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask)
    areas = np.append(0, statistics[1:, cv2.CC_STAT_AREA])
    mask = (areas > MIN_RELATIVE_AREA * areas.max())[labels].astype(np.uint8)
    return cv2.erode(mask, _create_disc_kernel(MARGIN, mask), borderType=cv2.BORDER_CONSTANT, borderValue=(0,))


def _create_disc_kernel(relative_radius: float, image: Array) -> Array:
    diameter = 2 * int(relative_radius * max(image.shape)) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
