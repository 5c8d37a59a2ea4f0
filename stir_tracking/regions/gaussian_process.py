"""Robust regression of a smooth field over a region, from noisy values at its control points.

The model is a plane plus a Gaussian process, whose variance is estimated from the marginal likelihood in each fit.
Discontinuities between pieces of tissue are subtracted before the fit, and added to its result.
A covariance factor is a matrix L for which L @ L.T is the covariance.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from stir_tracking.frames import Array
from stir_tracking.regions.interpolation import build_interpolation, estimate_jumps

MAX_MODE_COUNT = 48
GRADIENT_NEIGHBOUR_COUNT = 9
KERNEL_LENGTH = 8.0  # of the region's radius
KERNEL_VARIANCES = np.logspace(-1, 8, 28)  # candidates, relative to the median variance of a point
MAX_ITERATIONS = 6
PLANE_ITERATIONS = 8
OUTLIER_SIGMAS = 4.0
OUTLIER_WEIGHT = 1e-9  # keeps a fit with very few inliers solvable
NOISE_CORRELATION_LENGTH = 0.03  # of the image's longer side
CORRELATED_NOISE_FRACTION = 0.5  # of a point's variance
TEXTURE_OFFSET = 0.0025  # of the image's longer side: from a patch's centre to the centroid of its texture
SMOOTHING_ERROR = 0.07  # of the non-planar part of the field
MIN_MEASURED_COUNT = 4
MIN_MEASURED_FRACTION = 0.1
JUMP_ERROR = 0.12  # of a discontinuity, at each adjacent point
HIDDEN_INITIAL_VARIANCE = 4.0  # relative to that of a measured point
HIDDEN_VARIANCE_TIME = 0.2  # seconds in which that relative variance grows by 1
# Hidden tissue deforms unobserved: by a base strain plus a fraction of the visible deformation, within a time constant.
HIDDEN_DURATION = 0.1  # seconds at `drift_rate`
HIDDEN_DEFORMATION_RATIO = 1.0
HIDDEN_TIME_CONSTANT = 0.25  # seconds
HIDDEN_CORRELATION_LENGTH = 0.7  # of the region's radius
HIDDEN_MODE_COUNT = 12


class FieldSamples(NamedTuple):
    """The input of one fit. Arrays are by point."""

    values: Array
    """(points, channels), and NaN where a point is not measured."""
    variances: Array
    pieces: Array
    """As `Segmentation.pieces`."""
    roughness: float
    """As `Segmentation.roughness`."""
    bias_factor: Array
    """(points, k): the covariance factor of the errors that `variances` omits."""
    bias_variances: Array | float = 0.0
    """The part of that covariance's diagonal by which a point's weight is reduced."""


class FitState(NamedTuple):
    """The state that one fit passes to the next. Arrays are by point."""

    stamp: float
    values: Array
    median_variance: float
    hidden_durations: Array
    """Seconds for which a point has been hidden while other points were measured."""
    outage_durations: Array
    """Seconds for which it has been hidden together with the other points."""
    jumps: Array
    """The part of `values` that is due to discontinuities between pieces."""


class FieldFit(NamedTuple):
    values: Array
    """(V, channels), at the mesh's vertices."""
    covariance_factor: Array
    """(V, k), the same for each channel."""
    is_inlier: Array
    """By point. An unmeasured point is not an inlier."""
    state: FitState
    point_covariance_factor: Array
    """(points, k). The leading columns are due to those of `FieldSamples.bias_factor`."""


def find_nearest_state(states: list[FitState], stamp: float) -> FitState | None:
    """Return the state that is nearest in time to `stamp`. The later entry wins a tie."""
    return min(reversed(states), key=lambda state: abs(state.stamp - stamp), default=None)


class GaussianProcessField:
    def __init__(self, points: Array, vertices: Array, image_width: float) -> None:
        """`points` and `vertices` are pixels on the region's first frame."""
        point_count = len(points)
        coordinates = np.vstack([points, vertices]) - vertices.mean(0)
        self.radius = float(np.sqrt(2 * (coordinates**2).sum(1).mean()))
        coordinates /= self.radius
        self._points = coordinates[:point_count]
        self._basis = _build_basis(coordinates, min(MAX_MODE_COUNT, point_count))
        self._point_basis = self._basis[:point_count]
        self._vertex_basis = self._basis[point_count:]
        self._gradients = _compute_gradients(self._points, coordinates, self._basis) * image_width / self.radius

        # Neighbours are matched on overlapping patches, so their errors are correlated.
        squared_distances = cdist(points, points, "sqeuclidean")
        correlation = np.exp(-0.5 * squared_distances / (NOISE_CORRELATION_LENGTH * image_width) ** 2)
        self._noise_factor = np.linalg.cholesky(
            CORRELATED_NOISE_FRACTION * correlation + (1 - CORRELATED_NOISE_FRACTION) * np.eye(point_count)
        )

        self._distances = cdist(self._points, self._points)
        vertex_interpolation = build_interpolation(self._points, coordinates[point_count:])
        self._interpolation = np.vstack([np.eye(point_count), vertex_interpolation])
        self._neighbours = self._distances.argsort(1)[:, 1:5]
        eigenvalues, modes = np.linalg.eigh(np.exp(-0.5 * (self._distances / HIDDEN_CORRELATION_LENGTH) ** 2))
        self._hidden_modes = modes[:, -HIDDEN_MODE_COUNT:] * np.sqrt(eigenvalues[-HIDDEN_MODE_COUNT:].clip(0))

    def fit(self, samples: FieldSamples, stamp: float, previous: FitState | None, drift_rate: float) -> FieldFit:
        """Fit one frame. Without `previous`, at least three points must be measured.

        A hidden point keeps its previous value, plus the change of the other points. The tracker's prediction is not
        used, because an instrument can drag it. `drift_rate` is the expected change of the values per second, over a
        distance of the region's radius.
        """
        point_count = len(samples.values)
        is_measured = np.isfinite(samples.values).all(1) & np.isfinite(samples.variances)
        if previous is not None and is_measured.sum() < max(MIN_MEASURED_COUNT, MIN_MEASURED_FRACTION * point_count):
            is_measured = np.zeros_like(is_measured)  # too few points to detect an outlier
        if previous is None or is_measured.any():
            median_variance = float(np.median(samples.variances[is_measured]))
        else:
            median_variance = previous.median_variance
        if previous is None:
            predicted = np.tile(np.median(samples.values[is_measured], axis=0), (point_count, 1))
            previous_jumps = np.zeros_like(samples.values)
            hidden_durations = np.where(is_measured, 0, np.inf)
            outage_durations = np.zeros(point_count)
            tilt_sigma = np.inf
        else:
            predicted = previous.values
            previous_jumps = previous.jumps
            elapsed = abs(stamp - previous.stamp)
            fraction = is_measured.mean()
            hidden_durations = np.where(is_measured, 0, previous.hidden_durations + elapsed * fraction)
            outage_durations = np.where(is_measured, 0, previous.outage_durations + elapsed * (1 - fraction) ** 3)
            tilt_sigma = drift_rate * (elapsed + previous.outage_durations.mean())

        # Subtract the discontinuities and the mean, and scale to units of the median standard deviation.
        pieces = np.where(is_measured, samples.pieces, -1)
        jumps, jump_changes = estimate_jumps(self._points, pieces, samples.values, predicted, previous_jumps)
        predicted = predicted + jump_changes - jumps
        mean = predicted.mean(0)
        sigma = np.sqrt(median_variance)
        predicted = (predicted - mean) / sigma
        values = np.where(is_measured[:, None], samples.values - jumps - mean, 0) / sigma
        hidden_variances = HIDDEN_INITIAL_VARIANCE + (hidden_durations / HIDDEN_VARIANCE_TIME) ** 2
        hidden_variances = np.minimum(hidden_variances, 1 / OUTLIER_WEIGHT)
        noise_variances = np.where(is_measured, samples.variances / median_variance, hidden_variances)
        variances = noise_variances + is_measured * samples.bias_variances / median_variance
        change, passes_test = self._fit_planar_change(values - predicted, variances, is_measured, tilt_sigma / sigma)
        values = np.where(is_measured[:, None], values, predicted + change)

        for _ in range(MAX_ITERATIONS):
            is_inlier = passes_test
            weights = np.where(is_inlier | ~is_measured, 1 / variances, OUTLIER_WEIGHT)
            covariance, prior_precisions, noise_scale = self._compute_posterior(values, weights, int(is_inlier.sum()))
            gain = covariance @ (self._point_basis.T * weights)
            coefficients = gain @ values
            fitted = self._point_basis @ coefficients
            fit_variances = ((self._point_basis @ covariance) * self._point_basis).sum(1)
            # Test the leave-one-out residuals.
            redundancies = 1 - np.minimum(fit_variances * weights, 0.999)
            squared_residuals = ((values - fitted) ** 2).mean(1) / redundancies**2
            limits = OUTLIER_SIGMAS**2 * noise_scale * (variances + fit_variances / redundancies)
            passes_test = is_measured & (squared_residuals < limits)
            if (passes_test == is_inlier).all():
                break

        # A match measures its patch at the texture's centroid, which biases a gradient, and smooths curvature.
        squared_gradients = ((self._gradients @ coefficients) ** 2).sum(0).mean(1)
        noise_sigmas = np.sqrt(noise_scale * noise_variances + TEXTURE_OFFSET**2 * squared_gradients)
        noise_error = (gain * noise_sigmas) @ self._noise_factor
        smoothing_error = SMOOTHING_ERROR * (prior_precisions > 0)[:, None] * coefficients
        prior_error = covariance * np.sqrt(noise_scale * prior_precisions)
        drift_error = (gain * (drift_rate / sigma * outage_durations)) @ self._point_basis[:, :3]
        bias_error = gain @ (samples.bias_factor * is_measured[:, None]) / sigma
        coefficient_errors = np.column_stack([bias_error, noise_error, prior_error, smoothing_error, drift_error])
        # A discontinuity may lie anywhere between the points on its two sides.
        jump_sizes = np.linalg.norm(jumps[:, None] - jumps[self._neighbours], axis=2).max(1)
        jump_error = np.diag(JUMP_ERROR * jump_sizes)[:, jump_sizes > sigma]
        hidden_error = self._compute_hidden_error(samples.roughness, is_measured, hidden_durations, drift_rate)
        point_errors = np.column_stack([jump_error, hidden_error])
        factor = np.column_stack([sigma * self._basis @ coefficient_errors, self._interpolation @ point_errors])
        factor[:, : bias_error.shape[1]] += self._interpolation @ (samples.bias_factor * ~is_measured[:, None])

        vertex_jumps = (self._interpolation @ jumps)[point_count:]
        point_values = mean + sigma * np.where((is_measured | np.isinf(hidden_durations))[:, None], fitted, values)
        return FieldFit(
            values=mean + sigma * self._vertex_basis @ coefficients + vertex_jumps,
            covariance_factor=factor[point_count:],
            is_inlier=is_inlier,
            state=FitState(stamp, point_values + jumps, median_variance, hidden_durations, outage_durations, jumps),
            point_covariance_factor=factor[:point_count],
        )

    def _compute_hidden_error(
        self, roughness: float, is_measured: Array, hidden_durations: Array, drift_rate: float
    ) -> Array:
        """Return a covariance factor by point, which grows with the distance from the nearest measured point."""
        if not is_measured.any():
            return np.zeros((len(is_measured), 0))
        slope = np.hypot(HIDDEN_DURATION * drift_rate, HIDDEN_DEFORMATION_RATIO * roughness * self.radius)
        saturation = -np.expm1(-hidden_durations / HIDDEN_TIME_CONSTANT)
        return (slope * saturation * self._distances[:, is_measured].min(1))[:, None] * self._hidden_modes

    def _fit_planar_change(
        self, changes: Array, variances: Array, is_measured: Array, tilt_sigma: float
    ) -> tuple[Array, Array]:
        """Return a robust plane through `changes`, and its inlier mask. An instrument cannot bend this initial fit."""
        if not is_measured.any():
            return np.zeros_like(changes), is_measured
        design = self._point_basis[:, :3]
        weights = is_measured / variances
        # Many points override the tilt prior, so that abrupt motion is tracked. A few must not tilt the hidden part.
        tilt_precision = (1 - is_measured.mean()) ** 4 / (tilt_sigma**2 + OUTLIER_WEIGHT) + OUTLIER_WEIGHT
        ridge = np.diag([0, 1, 1]) * tilt_precision
        for _ in range(PLANE_ITERATIONS):
            weighted_design = design.T * weights
            plane = design @ np.linalg.solve(weighted_design @ design + ridge, weighted_design @ changes)
            squared_residuals = ((changes - plane) ** 2).mean(1)
            total_variances = variances + np.median(squared_residuals[is_measured])
            weights = is_measured / total_variances / (1 + squared_residuals / (4 * total_variances)) ** 2
        return plane, is_measured & (squared_residuals < OUTLIER_SIGMAS**2 * total_variances)

    def _compute_posterior(self, values: Array, weights: Array, inlier_count: int) -> tuple[Array, Array, float]:
        """Return the coefficients' covariance and prior precisions, and a scale for the points' variances, from 1."""
        channel_count = values.shape[1]
        weighted_basis = self._point_basis.T * weights
        normal = weighted_basis @ self._point_basis
        moments = weighted_basis @ values

        # Eliminate the three coefficients of the plane, which have a flat prior.
        solution = np.linalg.solve(normal[:3, :3], np.column_stack([normal[:3, 3:], moments[:3]]))
        plane_coefficients = solution[:, -channel_count:]
        eigenvalues, modes = np.linalg.eigh(normal[3:, 3:] - normal[3:, :3] @ solution[:, :-channel_count])
        eigenvalues = eigenvalues.clip(0)
        mode_energies = ((modes.T @ (moments[3:] - normal[3:, :3] @ plane_coefficients)) ** 2).sum(1)
        plane_residual = weights @ ((values - self._point_basis[:, :3] @ plane_coefficients) ** 2).sum(1)

        # Average over the candidate kernel variances, weighted by their marginal likelihood.
        residuals = plane_residual - (mode_energies / (eigenvalues + 1 / KERNEL_VARIANCES[:, None])).sum(1)
        degrees_of_freedom = channel_count * max(inlier_count - 3, 1)
        noise_scales = np.maximum(residuals / degrees_of_freedom, 1)
        log_determinants = channel_count * np.log1p(KERNEL_VARIANCES[:, None] * eigenvalues).sum(1)
        deviances = log_determinants + degrees_of_freedom * np.log(noise_scales) + residuals / noise_scales
        likelihoods = np.exp((deviances.min() - deviances) / 2)
        kernel_variance = np.exp(np.average(np.log(KERNEL_VARIANCES), weights=likelihoods))
        prior_precisions = np.concatenate([np.zeros(3), np.full(len(eigenvalues), 1 / kernel_variance)])
        covariance = np.linalg.inv(normal + np.diag(prior_precisions))
        return covariance, prior_precisions, float(np.average(noise_scales, weights=likelihoods))


def _build_basis(coordinates: Array, mode_count: int) -> Array:
    """Return (n, 3 + `mode_count`): a plane, and the leading modes of a Matern 5/2 kernel orthogonal to it."""
    plane = np.column_stack([np.ones(len(coordinates)), coordinates])
    distances = np.sqrt(5) / KERNEL_LENGTH * cdist(coordinates, coordinates)
    kernel = (1 + distances + distances**2 / 3) * np.exp(-distances)
    projection = np.eye(len(coordinates)) - plane @ np.linalg.pinv(plane)
    eigenvalues, modes = np.linalg.eigh(projection @ kernel @ projection)
    amplitudes = np.sqrt(eigenvalues[-mode_count:].clip(0) / eigenvalues[-1])
    return np.column_stack([plane, modes[:, -mode_count:] * amplitudes])


def _compute_gradients(points: Array, coordinates: Array, basis: Array) -> Array:
    """Return (2, points, modes): each mode's gradient at each point, from a plane through the nearest `coordinates`."""
    nearest = cdist(points, coordinates).argsort(1)[:, :GRADIENT_NEIGHBOUR_COUNT]
    designs = np.dstack([coordinates[nearest] - points[:, None], np.ones(nearest.shape)])
    return (np.linalg.pinv(designs, 1e-3)[:, :2] @ basis[nearest]).transpose(1, 0, 2)
