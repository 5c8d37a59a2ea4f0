"""Splits points at the discontinuities of their displacement or depth, and classifies each group.

A group is an occluder if it has an instrument's colour, or if tissue that moves as one surface encloses it. Groups that
lie side by side are pieces of tissue that have separated.
"""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from stir_tracking.frames import Array
from stir_tracking.regions.control_points import select_fields
from stir_tracking.regions.polygon import compute_signed_distances

MIN_POINT_COUNT = 7
MIN_GROUP_SIZE = 4
MIN_INNER_COUNT = 2
MAX_LINK_LENGTH = 1.5  # point spacings: caps the tolerance between neighbours across a hidden strip
NOISE_SIGMAS = 2.0
ROUGHNESS_FACTOR = 3.0  # times the median slope between neighbours
MAX_SURFACE_MISMATCH = 0.4  # between the groups that enclose another, as a fraction of their offset from it
MIN_ENCLOSED_FRACTION = 0.7
MIN_ALTERNATIVE_WEIGHT = 0.15  # fraction of the region


class SegmentationInput(NamedTuple):
    """Arrays are by point."""

    positions: Array
    """Pixels on the region's first frame."""
    spacings: Array
    weights: Array
    """The fraction of the region that a point represents, and 0 for a context point."""
    priorities: Array
    """The group with the largest sum is the main piece."""
    is_atypical: Array
    has_colour: bool
    has_separated: bool
    was_enclosed: Array
    """`Segmentation.is_enclosed`, when the point was last in a group."""


class Segmentation(NamedTuple):
    """Arrays are by point."""

    is_tissue: Array
    pieces: Array
    """0 for the main piece, higher for one that has separated from it, and -1 for a point in no piece."""
    is_instrument: Array
    """In a group that has both an instrument's colour and a discontinuity on all sides."""
    is_occluder: Array
    """In any group that is not a piece."""
    is_enclosed: Array
    """In an occluder that tissue encloses, or has enclosed."""
    bias: Array
    """(points, channels): one standard deviation of the error, should tissue and occluder have been confused."""
    is_ambiguous: bool
    """An enclosed group was excluded on its motion or depth alone, and may be a mobile part of the tissue."""
    roughness: float = 0.0
    """The median slope between neighbours, beyond the dominant gradient."""


def segment_points(
    points: SegmentationInput,
    values: Array,
    sigmas: Array,
    offset_sigmas: Array,
    slope_limits: tuple[float, float],
    is_separable: Array,
    is_depth: bool = False,
) -> Segmentation:
    """Segment by `values`, which is (points, channels), and NaN where not measured.

    `sigmas` are independent errors, and `offset_sigmas` are errors that are common to neighbours.
    Beyond the dominant gradient, a slope between neighbours under the first of `slope_limits` is continuous, and one
    over the second is a discontinuity. Only a group in which most points have `is_separable` becomes a piece.
    """
    is_valid = np.isfinite(values).all(1)
    rows = np.flatnonzero(is_valid)
    is_instrument, is_occluder, is_enclosed = np.zeros((3, len(values)), bool)
    result = Segmentation(is_valid, is_valid - 1, is_instrument, is_occluder, is_enclosed, np.zeros_like(values), False)
    if len(rows) < MIN_POINT_COUNT:
        return result
    points = select_fields(points, rows)
    residuals, edges = _remove_gradient(points.positions, values[rows])
    lengths = np.linalg.norm(np.diff(points.positions[edges], axis=1)[:, 0], axis=1)
    differences = np.linalg.norm(np.diff(residuals[edges], axis=1)[:, 0], axis=1)
    lengths = np.minimum(lengths, MAX_LINK_LENGTH * points.spacings[edges].mean(1)) + 1e-9
    noise = NOISE_SIGMAS * (sigmas[rows][edges].min(1) + np.ptp(offset_sigmas[rows][edges], axis=1))
    slopes = (differences - noise) / lengths
    roughness = float(np.median(differences / lengths))
    max_slope = np.clip(ROUGHNESS_FACTOR * roughness, *slope_limits)
    labels = _label_components(len(rows), edges[slopes <= max_slope])
    groups = [labels == label for label in np.flatnonzero(np.bincount(labels) >= MIN_GROUP_SIZE)]
    if not groups:
        return result._replace(roughness=roughness)

    is_grouped = np.any(groups, axis=0)
    if typical_groups := [group for group in groups if points.is_atypical[group].mean() <= 0.5]:
        is_instrument[rows] = is_grouped & ~np.any(typical_groups, axis=0)
        groups = typical_groups
    groups.sort(key=lambda group: points.priorities[group].sum(), reverse=True)
    result.pieces[rows], is_enclosed[rows], result.bias[rows], is_ambiguous = _classify_groups(
        points, groups, residuals, is_separable[rows], max_slope * lengths.max(), is_depth
    )
    is_member = result.pieces[rows] >= 0
    is_occluder[rows] = is_grouped & ~is_member

    # A point in no group counts if a path of moderate slopes leads to it. The fit then tests it as an outlier.
    is_eligible = is_member | (~is_grouped & ~points.is_atypical)
    labels = _label_components(len(rows), edges[(slopes <= slope_limits[1]) & is_eligible[edges].all(1)])
    result.is_tissue[rows] = np.isin(labels, labels[is_member])
    return result._replace(is_ambiguous=is_ambiguous, roughness=roughness)


def _classify_groups(
    points: SegmentationInput,
    groups: list[Array],
    residuals: Array,
    is_separable: Array,
    max_jump: float,
    is_depth: bool,
) -> tuple[Array, Array, Array, bool]:
    """Return `pieces`, `is_enclosed`, `bias` and `is_ambiguous`. `groups` are masks, by descending priority."""
    positions = points.positions
    weights = points.weights
    enclosures = [_find_enclosure(index, groups, positions, residuals) for index in range(len(groups))]
    # An occluder may since have covered the points that enclosed it.
    was_enclosed = np.array(
        [2 * (points.was_enclosed & is_separable)[group].sum() > is_separable[group].sum() for group in groups]
    )
    for index in np.flatnonzero(was_enclosed).tolist():
        if not enclosures[index].any():
            enclosures[index] = np.any(np.array(groups)[~was_enclosed], axis=0)

    # An instrument extends beyond the outline. An organ that was outlined with a margin does not.
    main_index = 0
    surroundings = enclosures[0]
    has_alternative = weights[surroundings].sum() >= MIN_ALTERNATIVE_WEIGHT or not points.has_colour
    if surroundings.any() and (was_enclosed[0] or (has_alternative and (weights[groups[0]] == 0).any())):
        main_index = next(index for index, group in enumerate(groups) if surroundings[group].any())
    main = groups[main_index]
    is_ambiguous = False
    pieces = main - 1
    is_enclosed = np.zeros_like(main)
    bias = np.zeros_like(residuals)
    for index, group in enumerate(groups):
        if index == main_index or (main_index == 0 and surroundings[group].any()):
            continue
        is_established = is_separable[group].mean() > 0.5
        if enclosures[index].any():
            is_enclosed[group] = True
            may_be_tissue = is_established and points.has_colour and not is_depth
            if index == 0 or (may_be_tissue and weights[group].sum() >= MIN_ALTERNATIVE_WEIGHT):
                is_ambiguous = True
                bias[group] = _compute_offsets(positions, residuals, group, enclosures[index]) / 2
        elif (
            not points.has_separated
            and (group & is_separable & (weights > 0)).sum() < MIN_INNER_COUNT
            and np.linalg.norm(np.median(_compute_offsets(positions, residuals, group, main), axis=0)) > max_jump
        ):
            is_enclosed[group] = True  # context that moves on its own: an instrument, or another organ
        elif is_established:
            pieces[group] = index + 1
    is_atypical = main & points.is_atypical
    is_typical = main & ~points.is_atypical
    if is_atypical.any() and is_typical.any():
        bias[is_atypical] = _compute_offsets(positions, residuals, is_atypical, is_typical) / 2
    return pieces, is_enclosed, bias, is_ambiguous


def _compute_offsets(positions: Array, residuals: Array, is_target: Array, is_reference: Array) -> Array:
    """Return each target's residual relative to the nearest reference points."""
    nearest = cdist(positions[is_target], positions[is_reference]).argsort(1)[:, :3]
    return residuals[is_target] - np.median(residuals[is_reference][nearest], axis=1)


def _remove_gradient(positions: Array, values: Array) -> tuple[Array, Array]:
    """Return `values` minus the median gradient of the Delaunay triangles, and the triangles' edges."""
    triangles = Delaunay(positions, qhull_options="QJ").simplices
    sides = positions[triangles[:, 1:]] - positions[triangles[:, :1]]
    differences = values[triangles[:, 1:]] - values[triangles[:, :1]]
    is_regular = abs(np.linalg.det(sides)) > 0.1 * (sides**2).sum((1, 2))
    if is_regular.any():
        gradient = np.median(np.linalg.solve(sides[is_regular], differences[is_regular]), axis=0)
    else:
        gradient = np.linalg.lstsq(positions - positions.mean(0), values - values.mean(0), rcond=1e-3)[0]
    return values - positions @ gradient, triangles[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2)


def _label_components(point_count: int, edges: Array) -> Array:
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(point_count, point_count))
    return connected_components(graph, directed=False)[1]


def _find_enclosure(index: int, groups: list[Array], positions: Array, residuals: Array) -> Array:
    """Return the mask of the points that enclose `groups[index]` and move as one surface. It may be all False."""
    offsets = np.array([residuals[group].mean(0) for group in groups])
    differences = cdist(offsets, offsets)
    for other in np.flatnonzero(differences[index] > 0):
        is_similar = differences[other] < MAX_SURFACE_MISMATCH * differences[other, index]
        surface = np.any(np.array(groups)[is_similar], axis=0)
        hull = cv2.convexHull(positions[surface].astype(np.float32))
        if (compute_signed_distances(hull, positions[groups[index]]) > -1).mean() >= MIN_ENCLOSED_FRACTION:
            return surface
    return np.zeros(len(positions), bool)
