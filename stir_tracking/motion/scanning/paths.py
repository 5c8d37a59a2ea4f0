"""Scan paths in patch coordinates, which are metres in the patch's rest plane."""

import numpy as np
from scipy.spatial import ConvexHull, QhullError

from stir_tracking.errors import StirError
from stir_tracking.frames import Array

MAX_LINE_COUNT = 1000


class ScanPath:
    """A polyline through `corners` (n, 2), parameterized by arc length."""

    def __init__(self, corners: Array) -> None:
        self.corners = corners
        self.distances = np.r_[0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum()]
        self.length = float(self.distances[-1])

    def interpolate_coordinates(self, distances: Array) -> Array:
        """Return the (..., 2) coordinates at the arc lengths `distances`."""
        return np.stack([np.interp(distances, self.distances, column) for column in self.corners.T], -1)

    def sample_coordinates(self, sample_count: int) -> Array:
        """Return the corners and `sample_count` evenly spaced samples, in path order."""
        return self.interpolate_coordinates(np.union1d(self.distances, np.linspace(0, self.length, sample_count)))


def compute_convex_hull(coordinates: Array) -> Array:
    try:
        return coordinates[ConvexHull(coordinates).vertices]
    except QhullError:
        raise StirError("a raster needs a region: pass three or more points that are not collinear") from None


def create_closed_path(outline: Array) -> ScanPath:
    return ScanPath(np.vstack([outline, outline[:1]]))


def create_raster_path(outline: Array, spacing: float) -> ScanPath:
    """Return a serpentine path inside `outline` (n, 2), on lines along the first axis at most `spacing` apart.

    Each segment connects to the nearest unvisited one along the boundary, so the path never leaves a concave outline.
    """
    min_y, max_y = outline[:, 1].min(), outline[:, 1].max()
    line_count = np.ceil((max_y - min_y) / spacing)
    if line_count > MAX_LINE_COUNT:
        raise StirError(
            f"a spacing of {spacing:g} m gives {line_count:.0f} lines, more than {MAX_LINE_COUNT}: increase `spacing`"
        )
    if not line_count:
        raise StirError("a raster needs a region: the outline has zero area")
    boundary = create_closed_path(outline)
    perimeter = boundary.length
    line_ys = max_y - (np.arange(line_count) + 0.5) * (max_y - min_y) / line_count
    segments = np.vstack([_clip_line(boundary, y) for y in line_ys])
    waypoints = list(segments[0])  # arc lengths on the boundary
    is_unvisited = np.arange(len(segments)) > 0
    while is_unvisited.any():
        current = waypoints[-1]
        offsets = (segments - current + perimeter / 2) % perimeter - perimeter / 2
        segment_index, end_index = divmod(int(np.where(is_unvisited[:, None], abs(offsets), np.inf).argmin()), 2)
        offset = offsets[segment_index, end_index]
        direction = np.sign(offset)
        corner_distances = np.sort(direction * (boundary.distances[:-1] - current) % perimeter)
        waypoints.extend((current + direction * corner_distances[corner_distances < abs(offset)]) % perimeter)
        waypoints.extend(segments[segment_index, [end_index, 1 - end_index]])
        is_unvisited[segment_index] = False
    return ScanPath(boundary.interpolate_coordinates(np.array(waypoints)))


def _clip_line(boundary: ScanPath, y: float) -> Array:
    """Return the endpoints (n, 2) of the segments of the line at `y` inside `boundary`, as arc lengths on it."""
    offsets = boundary.corners[:, 1] - y
    (edges,) = np.diff(offsets > 0).nonzero()
    fractions = offsets[edges] / (offsets[edges] - offsets[edges + 1])
    crossings = boundary.distances[edges] + fractions * np.diff(boundary.distances)[edges]
    return crossings[boundary.interpolate_coordinates(crossings)[:, 0].argsort()].reshape(-1, 2)
