"""Validates a region's outline, and samples points on and inside it. `corners` is always (n, 2) pixels, in order.

Seed counts depend on the rounding of `compute_area`, `compute_perimeter` and `compute_signed_distances`, because a
square or an evenly divided perimeter lies exactly on their thresholds. Shapely rounds differently, so it is used only
for validation and containment.
"""

from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.typing import ArrayLike

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size, format_size, parse_pixels

MAX_INPUT_CORNERS = 20_000
MAX_CORNERS = 1000
TARGET_CORNERS = 128
MIN_DEVIATION, MAX_DEVIATION = 0.05, 1.25  # pixels, by which simplification may move the outline
MAX_AREA_ERROR = 0.005  # relative, from simplification or from removing an overshoot
MIN_WIDTH_FRACTION = 0.01  # of the image's longer side
MIN_WIDTH_PIXELS = 4.0
MIN_EDGE_LENGTH = 0.01  # pixels
MAX_OVERSHOOT = 0.01  # of the perimeter


class _Intersection(NamedTuple):
    first_edge: int
    second_edge: int
    pixel: Array


def validate_outline(outline: ArrayLike, image_size: Size) -> Array:
    """Return the corners of a simple polygon, in input order and without duplicates, or raise `StirError`."""
    corners = parse_pixels(outline, "its corners")
    if len(corners) > MAX_INPUT_CORNERS:
        raise StirError(f"it has {len(corners)} corners, which exceeds the limit of {MAX_INPUT_CORNERS}")
    # Drawing programs put the image's far edge at its width, not at its width minus half a pixel.
    is_inside = ((corners >= -0.5) & (corners <= image_size)).all(1)
    if not is_inside.all():
        u, v = corners[is_inside.argmin()]
        raise StirError(f"its corner ({u:g}, {v:g}) is outside the {format_size(image_size)} image")
    corners = _remove_duplicates(np.minimum(corners, np.array(image_size) - 0.5))
    if len(corners) < 3:
        raise StirError("it has fewer than 3 distinct corners: list them in boundary order")
    _check_width(shapely.multipoints(corners).convex_hull, image_size)
    corners = _remove_overshoots(_simplify_outline(corners))
    _check_width(shapely.Polygon(corners), image_size)
    return corners


def compute_edges(corners: Array) -> Array:
    """Return the vector from each corner to the next. The corners may also be 3D."""
    return np.roll(corners, -1, axis=0) - corners


def compute_perimeter(corners: Array) -> float:
    return float(np.linalg.norm(compute_edges(corners), axis=1).sum())


def compute_area(corners: Array) -> float:
    return abs(float(cross_2d(corners, compute_edges(corners)).sum())) / 2


def cross_2d(first: Array, second: Array) -> Array:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def compute_signed_distances(corners: Array, pixels: Array) -> Array:
    """Return each pixel's distance to the boundary: positive inside, and negative outside."""
    contour = corners.astype(np.float32)
    return np.array([cv2.pointPolygonTest(contour, pixel, True) for pixel in pixels.tolist()])


def sample_boundary(corners: Array, spacing: float) -> Array:
    """Return evenly spaced pixels on the boundary, at most `spacing` apart."""
    ring = np.vstack([corners, corners[:1]])
    arc_lengths = np.cumsum([0, *np.hypot(*compute_edges(corners).T)])
    sample_count = int(np.ceil(arc_lengths[-1] / spacing))
    samples = np.linspace(0, arc_lengths[-1], sample_count, endpoint=False)
    return np.column_stack([np.interp(samples, arc_lengths, coordinates) for coordinates in ring.T])


def sample_interior(corners: Array, spacing: float) -> Array:
    """Return the pixels of an equilateral triangular lattice that are over half a `spacing` inside the boundary."""
    centre = (corners.max(0) + corners.min(0)) / 2
    steps = spacing * np.array([1, np.sqrt(0.75)])
    pixels = centre + steps * build_lattice(np.ceil(np.ptp(corners, axis=0) / 2 / steps))
    return pixels[compute_signed_distances(corners, pixels) > spacing / 2]


def build_lattice(half_sizes: Array) -> Array:
    """Return a unit grid from `-half_sizes` to `half_sizes`, in which the odd rows are shifted by half a column."""
    columns, rows = np.meshgrid(*(np.arange(-half_size, half_size + 1) for half_size in half_sizes))
    return np.column_stack([(columns + rows % 2 / 2).ravel(), rows.ravel()])


def _remove_duplicates(corners: Array) -> Array:
    return corners[np.hypot(*compute_edges(corners).T) > MIN_EDGE_LENGTH]


def _check_width(polygon: shapely.Polygon, image_size: Size) -> None:
    """The width is the hydraulic diameter: a square's side, a disc's diameter, or up to twice a strip's width."""
    min_width = max(MIN_WIDTH_FRACTION * max(image_size), MIN_WIDTH_PIXELS)
    if 4 * polygon.area / polygon.length < min_width:
        raise StirError(f"it is too small or too thin to measure: draw it at least {min_width:.0f} pixels wide")


def _simplify_outline(corners: Array) -> Array:
    """Reduce a traced outline towards `TARGET_CORNERS`, as far as its shape and its area are preserved."""
    simplified = corners
    tolerance = MIN_DEVIATION
    area = compute_area(corners)
    while len(simplified) > TARGET_CORNERS and tolerance <= MAX_DEVIATION:
        candidate = cv2.approxPolyDP(corners.astype(np.float32), tolerance, True)[:, 0].astype(float)
        is_usable = abs(compute_area(candidate) - area) <= MAX_AREA_ERROR * area and len(candidate) <= MAX_CORNERS
        if is_usable and (len(simplified) > MAX_CORNERS or not _find_self_intersection(candidate)):
            simplified = candidate
        tolerance *= 1.3
    if len(simplified) > MAX_CORNERS:
        raise StirError(
            f"it needs more than {MAX_CORNERS} corners to stay within {MAX_DEVIATION} pixels and "
            f"{MAX_AREA_ERROR:.1%} of its area: smooth it, or split it into several regions"
        )
    return simplified


def _remove_overshoots(corners: Array) -> Array:
    """Remove small loops, as where a freehand outline overshoots its start. Any other self-intersection raises."""
    removed_area = 0.0
    while intersection := _find_self_intersection(corners):
        first_edge, second_edge, pixel = intersection
        loops = (
            np.vstack([pixel, corners[first_edge + 1 : second_edge + 1]]),
            np.vstack([pixel, corners[second_edge + 1 :], corners[: first_edge + 1]]),
        )
        overshoot, remainder = sorted(loops, key=compute_perimeter)
        removed_area += compute_area(overshoot)
        is_too_long = np.ptp(overshoot, axis=0).max() > MAX_OVERSHOOT * compute_perimeter(remainder)
        if is_too_long or removed_area > MAX_AREA_ERROR * compute_area(remainder):
            u, v = pixel
            raise StirError(f"it crosses itself at ({u:.0f}, {v:.0f}): list its corners in boundary order")
        corners = _remove_duplicates(remainder)
    return corners


def _find_self_intersection(corners: Array) -> _Intersection | None:
    """Return the first intersection of two edges that are neither adjacent nor parallel."""
    edges = compute_edges(corners)
    segments = shapely.linestrings(np.stack([corners, np.roll(corners, -1, axis=0)], axis=1))
    edge_pairs = shapely.STRtree(segments).query(segments, "dwithin", distance=1e-9)
    first, second = edge_pairs
    is_nonadjacent = (second - first > 1) & (second - first < len(corners) - 1)
    is_crossing = is_nonadjacent & (abs(cross_2d(edges[first], edges[second])) > 1e-9)
    if not is_crossing.any():
        return None
    first, second = min(edge_pairs.T[is_crossing].tolist())
    fraction = cross_2d(corners[second] - corners[first], edges[second]) / cross_2d(edges[first], edges[second])
    return _Intersection(first, second, corners[first] + fraction * edges[first])
