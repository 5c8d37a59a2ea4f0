"""Clearance from single points, and the height map from which a controller plans a collision-free crossing.

Tissue is assumed beneath each point, as a cone with its apex at that point.
"""

from typing import NamedTuple

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array

CONE_SLOPE = 2.0  # height per radius
CONE_SINE = 1 / np.hypot(1, CONE_SLOPE)  # of the half angle at the apex
CONE_COSINE = CONE_SLOPE * CONE_SINE
MAX_SAMPLE_COUNT = 64
CLEARANCE_TOLERANCE = 0.0005  # metres; keeps the mesh's discretization from raising the tool


class HeightMap(NamedTuple):
    """As in stir_msgs/Relief."""

    positions: Array
    """(n, 3), mesh vertices about `spacing` metres apart, then single points that the mesh does not represent."""
    up: Array
    """The unit normal of the patch's plane, towards the camera."""
    spacing: float

    @staticmethod
    def from_flat_array(positions: Array, up: Array, spacing: float) -> "HeightMap":
        """Validate a message's fields, in which `positions` has the shape (3 * n,)."""
        has_positions = len(positions) and len(positions) % 3 == 0 and np.isfinite(positions).all()
        if not (has_positions and abs(np.linalg.norm(up) - 1) < 0.01 and 0 < spacing < np.inf):
            raise StirError("a relief must have finite `positions`, an `up` of length 1, and a positive `spacing`")
        return HeightMap(positions.reshape(-1, 3), up / np.linalg.norm(up), spacing)

    def compute_crossing_height(self, start: Array, end: Array) -> float:
        """Return the height above `end` at which a crossing from `start` keeps the clearance that `end` has."""
        return max(self._compute_surface_rise(start, end), self._compute_peak_rise(start, end))

    def _compute_peak_rise(self, start: Array, end: Array) -> float:
        """Return the rise that clears the cone of every position, including those beside the line."""
        clearance = max(float(compute_cone_distances(end, self.positions, self.up).min()), 0.0)
        offsets = np.vstack([self.positions, start]) - end
        heights = offsets @ self.up
        lateral_offsets = offsets - heights[:, None] * self.up
        line = lateral_offsets[-1]
        from_end = lateral_offsets[:-1]
        fractions = (from_end @ line / (line @ line + 1e-18)).clip(0, 1)
        from_line = from_end - fractions[:, None] * line
        height_on_line, height_at_end = (
            (heights[:-1] + _compute_safe_heights(np.linalg.norm(vectors, axis=1), clearance)).max()
            for vectors in (from_line, from_end)
        )
        return float(height_on_line - height_at_end) - CLEARANCE_TOLERANCE

    def _compute_surface_rise(self, start: Array, end: Array) -> float:
        """Return the rise of the interpolated surface beneath the line. Beyond its edge the surface is level."""
        sample_count = min(int(2 * np.linalg.norm(end - start) / self.spacing) + 2, MAX_SAMPLE_COUNT)
        offsets = self.positions - np.linspace(start, end, sample_count)[:, None]
        squared_distances = ((offsets**2).sum(2) - (offsets @ self.up) ** 2) / (self.spacing / 2) ** 2
        weights = np.exp((squared_distances.min(1, keepdims=True) - squared_distances) / 2)
        heights = weights @ (self.positions @ self.up) / weights.sum(1)
        return float(heights.max() - heights[-1])


def compute_cone_distances(position: Array, apexes: Array, up: Array) -> Array:
    """Return the signed distance from `position` to each cone, which is negative inside it."""
    lateral_distances, heights = _split_offsets(position - apexes, up)
    is_apex_nearest = heights * CONE_SLOPE > lateral_distances
    flank_distances = lateral_distances * CONE_COSINE + heights * CONE_SINE
    return np.where(is_apex_nearest, np.hypot(lateral_distances, heights), flank_distances)


def compute_lifts(position: Array, apexes: Array, up: Array, clearance: float) -> Array:
    """Return, per cone, how far `position` must move along `up` to clear it by `clearance`. Negative if it does."""
    lateral_distances, heights = _split_offsets(position - apexes, up)
    return _compute_safe_heights(lateral_distances, clearance) - heights


def _split_offsets(offsets: Array, up: Array) -> tuple[Array, Array]:
    """Return the lateral distances and the heights of `offsets` (..., 3), relative to the unit vector `up`."""
    heights = offsets @ up
    return np.sqrt(((offsets**2).sum(-1) - heights**2).clip(0)), heights


def _compute_safe_heights(lateral_distances: Array, clearance: float) -> Array:
    """Return the height above an apex at which a position is `clearance` metres from the cone."""
    on_sphere = np.sqrt((clearance**2 - lateral_distances**2).clip(0))
    on_flank = clearance / CONE_SINE - CONE_SLOPE * lateral_distances
    return np.where(lateral_distances < clearance * CONE_COSINE, on_sphere, on_flank)
