"""Interpolation between scattered points, and the discontinuities that a smooth field cannot represent."""

import numpy as np
from scipy.spatial import Delaunay
from scipy.spatial.distance import cdist

from stir_tracking.frames import Array

MOTION_LENGTH = 0.25  # correlation length of tissue motion, as a fraction of the image's longer side
MOTION_NOISE = 0.02  # variance of a point's noise, relative to that of the non-affine motion
MOTION_ITERATIONS = 3
JUMP_ITERATIONS = 4
OUTLIER_RATIO = 3.0  # a residual of this many medians halves a point's weight


def build_interpolation(sources: Array, targets: Array) -> Array:
    """Return (targets, sources) weights: barycentric within the convex hull of `sources`, and nearest outside it."""
    weights = np.eye(len(sources))[cdist(targets, sources).argmin(1)]
    if len(sources) > 3 and np.linalg.matrix_rank(sources - sources[0], 1e-3) == 2:
        triangulation = Delaunay(sources)
        simplices = triangulation.find_simplex(targets, tol=1e-6)
        rows = np.flatnonzero(simplices >= 0)
        transforms = triangulation.transform[simplices[rows]]
        coordinates = np.einsum("nij,nj->ni", transforms[:, :2], targets[rows] - transforms[:, 2])
        weights[rows] = 0
        weights[rows[:, None], triangulation.simplices[simplices[rows]]] = np.c_[coordinates, 1 - coordinates.sum(1)]
    return weights


def interpolate_motion(sources: Array, motions: Array, targets: Array, image_width: float) -> tuple[Array, Array]:
    """Return a Gaussian process's mean and standard deviation at `targets`, for an affine plus a Matern 3/2 kernel.

    The kernel's amplitude is estimated from the leave-one-out residuals at `sources`. Outliers, such as points that
    an occluder drags, are down-weighted.
    """
    points = (np.vstack([sources, targets]) - sources.mean(0)) / (MOTION_LENGTH * image_width)
    source_count = len(sources)
    median = np.median(motions, axis=0)
    distances = np.sqrt(3) * cdist(points, points[:source_count])
    kernel = (1 + distances) * np.exp(-distances) + points @ points[:source_count].T + 1
    cross_kernel = kernel[source_count:]
    noise_variances = np.full(source_count, MOTION_NOISE)
    for _ in range(MOTION_ITERATIONS):
        precision = np.linalg.inv(kernel[:source_count] + np.diag(noise_variances))
        coefficients = precision @ (motions - median)
        squared_residuals = ((noise_variances[:, None] * coefficients) ** 2).sum(1)
        ratios = squared_residuals / (OUTLIER_RATIO**2 * np.median(squared_residuals) + 1e-12)
        noise_variances = MOTION_NOISE * (1 + ratios.clip(max=1e3) ** 2)
    amplitude = np.sqrt(np.quantile((coefficients**2).mean(1) / precision.diagonal(), 0.63))  # the mean, if Gaussian
    prior_variances = 2 + MOTION_NOISE + (points[source_count:] ** 2).sum(1)
    variances = prior_variances - (cross_kernel @ precision * cross_kernel).sum(1)
    return median + cross_kernel @ coefficients, amplitude * np.sqrt(variances)


def estimate_jumps(
    points: Array, pieces: Array, values: Array, previous_values: Array, previous_jumps: Array
) -> tuple[Array, Array]:
    """Return each point's offset from the plane common to all pieces, and its piece's motion since the previous fit.

    A point whose piece is -1 keeps its `previous_jumps`, plus the change that is interpolated from the other points.
    """
    is_member = pieces >= 0
    labels = np.unique(pieces[is_member])
    if not len(labels) or (len(labels) == 1 and not previous_jumps.any()):
        return previous_jumps, np.zeros_like(previous_jumps)
    members = points[is_member]
    membership = (pieces[is_member, None] == labels[1:]).astype(float)
    interpolation = build_interpolation(members, points)
    jumps = _fit_offsets(members, membership, values[is_member])
    changes = _fit_offsets(members, membership, (values - previous_values)[is_member])
    return previous_jumps + interpolation @ (jumps - previous_jumps[is_member]), interpolation @ changes


def _fit_offsets(points: Array, membership: Array, values: Array) -> Array:
    """Fit one plane plus an offset per column of `membership`, by least absolute deviations."""
    design = np.column_stack([np.ones(len(points)), points, membership])
    weights = np.ones((len(points), 1))
    for _ in range(JUMP_ITERATIONS):
        coefficients = np.linalg.lstsq(design * weights, values * weights, rcond=None)[0]
        residuals = np.linalg.norm(values - design @ coefficients, axis=1, keepdims=True)
        weights = (residuals + np.median(residuals) + 1e-12) ** -0.5
    return membership @ coefficients[3:]
