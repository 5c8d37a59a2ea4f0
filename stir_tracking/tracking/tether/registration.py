"""Registers a keyframe to the current image, by matching the coarsest features of both."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import compute_distances, compute_norms, to_device, to_numpy
from stir_tracking.tracking.tether.matcher import INTERIOR_MARGIN, FeaturePyramid, Matcher
from stir_tracking.tracking.tether.network import STRIDES

CELL_SIZE = STRIDES[-1]
MIN_SIMILARITY = 0.5
# Fractions of the image's cells: the fewest inliers to consider, and enough to need no verification.
MIN_INLIER_FRACTION = 0.04
CONCLUSIVE_INLIER_FRACTION = 0.2
VERIFICATION_SAMPLE_COUNT = 32
MIN_VERIFIED_COUNT = 8
VERIFICATION_CONFIDENCE = 0.9
MAX_ZOOM = 3
MAX_ANISOTROPY = 1.6


class WarpedKeyframe:
    """A keyframe of `size`, encoded as `pyramid` after the 3x3 affine `warp`."""

    def __init__(self, pyramid: FeaturePyramid, warp: Array, size: Size) -> None:
        self.pyramid = pyramid
        self.warp = warp
        self.cell_positions = transform_points(np.linalg.inv(warp), to_numpy(pyramid.cell_centres))
        """The centres of the pyramid's cells, in the unwarped keyframe."""
        upper_limit = np.array(size) - INTERIOR_MARGIN
        is_inside = ((self.cell_positions > INTERIOR_MARGIN) & (self.cell_positions < upper_limit)).all(1)
        self.valid_mask = is_inside & to_numpy(pyramid.is_interior(pyramid.cell_centres))


class Registration(NamedTuple):
    pose: Array
    """The 3x3 affine map from the keyframe to the current image."""
    inlier_positions: Array
    """In the keyframe."""
    residuals: Array
    """The inliers' offsets from `pose`: the tissue's deformation."""

    def map_points(self, positions: Array) -> tuple[Array, Array]:
        """Map keyframe `positions` (N, 2) to the current image. Also return each one's tolerance in pixels."""
        weights = 1 / (1 + (compute_distances(positions, self.inlier_positions) / (2.5 * CELL_SIZE)) ** 2) ** 2
        total_weights = weights.sum(1) + 0.2
        deformation = np.einsum("ij,jk->ik", weights, self.residuals) / total_weights[:, None]
        return transform_points(self.pose, positions) + deformation, CELL_SIZE / 4 * (1 + 1 / total_weights)


def transform_points(pose: Array, positions: Array) -> Array:
    return positions @ pose[:2, :2].T + pose[:2, 2]


def is_plausible_pose(pose: Array) -> bool:
    linear = pose[:2, :2]
    major, minor = np.linalg.svd(linear, compute_uv=False)
    return bool(np.linalg.det(linear) > 0 and minor > 1 / MAX_ZOOM and major < min(MAX_ZOOM, MAX_ANISOTROPY * minor))


def register_keyframe(
    matcher: Matcher, warps: Sequence[WarpedKeyframe], current: FeaturePyramid
) -> Registration | None:
    """Return the affine fit with the most inliers over all `warps`, or the first conclusive one. None if all fail."""
    cell_count = len(current.cell_centres)
    best = None
    best_count = max(MIN_INLIER_FRACTION * cell_count, MIN_VERIFIED_COUNT)
    for warped in warps:
        scores = matcher.compute_dot_products(warped.pyramid.get_coarse_features(), current.get_coarse_features())
        sources, targets = _find_mutual_matches(scores, warped, current)
        if len(sources) <= best_count:
            continue
        affine, flags = cv2.estimateAffine2D(sources, targets, None, cv2.RANSAC, CELL_SIZE, maxIters=200, refineIters=3)
        if affine is None or (is_inlier := flags[:, 0] > 0).sum() <= best_count or not is_plausible_pose(affine):
            continue
        pose = np.vstack([affine, [0, 0, 1]])
        residuals = targets - transform_points(pose, sources)
        is_near = compute_norms(residuals) < 2 * CELL_SIZE
        registration = Registration(pose, sources[is_near], residuals[is_near])
        if is_inlier.sum() > CONCLUSIVE_INLIER_FRACTION * cell_count:
            return registration
        if _verify_matches(matcher, warped, sources[is_inlier], current, targets[is_inlier]):
            best = registration
            best_count = int(is_inlier.sum())
    return best


def _find_mutual_matches(scores: Array, warped: WarpedKeyframe, current: FeaturePyramid) -> tuple[Array, Array]:
    """Return mutual nearest neighbours' positions in both images. A parabola per axis refines the current one."""
    best_cells = scores.argmax(1)
    best_scores = scores[np.arange(len(scores)), best_cells]
    is_valid = warped.valid_mask & to_numpy(current.is_interior(current.cell_centres))[best_cells]
    rows = np.flatnonzero((best_scores >= scores.max(0)[best_cells]) & (best_scores > MIN_SIMILARITY) & is_valid)
    strides = np.array([1, current.size[0] // CELL_SIZE])
    before, after = (scores[rows[:, None], best_cells[rows, None] + step] for step in (-strides, strides))
    shifts = CELL_SIZE / 2 * (after - before) / (2 * best_scores[rows, None] - before - after + 1e-6)
    return warped.cell_positions[rows], to_numpy(current.cell_centres)[best_cells[rows]] + shifts


def _verify_matches(
    matcher: Matcher, warped: WarpedKeyframe, sources: Array, current: FeaturePyramid, targets: Array
) -> bool:
    """Coarse cells of unrelated scenes can agree by their outlines. Full templates rarely do."""
    rows = np.unique(np.linspace(0, len(sources) - 1, VERIFICATION_SAMPLE_COUNT).astype(int))
    positions = to_device(matcher.reference, transform_points(warped.warp, sources[rows]))
    templates = matcher.extract_templates(warped.pyramid, positions)
    matches = current.match_templates(templates, to_device(matcher.reference, targets[rows]), templates.indices >= 0)
    return int((matches.confidences > VERIFICATION_CONFIDENCE).sum()) >= MIN_VERIFIED_COUNT
