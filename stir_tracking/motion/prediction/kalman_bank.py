"""A bank of Kalman filters for each axis of each point, weighted by their recent likelihood.

Points are the last dimension of every array. Positions are relative to the last measurement, so float32 suffices.
"""

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.prediction.dynamics import (
    INITIAL_VARIANCES,
    MODEL_COUNT,
    MODEL_PRIOR,
    PROCESS_NOISE,
    STATE_SIZE,
    FrequencyEstimator,
    compute_transition,
    integrate_unit_noise,
)

NOISE_TIME_CONSTANT = 2.0  # seconds
MODEL_SWITCH_TIME_CONSTANT = 300.0  # seconds
LIKELIHOOD_TIME_CONSTANT = 6.0  # seconds
PRIOR_SAMPLE_COUNT = 5
DEGREES_OF_FREEDOM = 6  # of the Student's t likelihood, so that one bad match does not select the model
MAX_GROUP_COUNT = 12
EPSILON = 1e-18
_PRIOR_WEIGHTS = MODEL_PRIOR.astype(np.float32)[:, None, None]
_INITIAL_COVARIANCES = INITIAL_VARIANCES[None, :, :, None] * np.eye(STATE_SIZE)


def take_points(array: Array, rows: Array) -> Array:
    """Return `array[..., rows]`, with zeros for a row of -1, which is a new point."""
    taken: Array = array.take(rows, -1) if array.shape[-1] else np.zeros((*array.shape[:-1], len(rows)), array.dtype)
    taken[..., rows < 0] = 0
    return taken


class SharedCovariances:
    """State covariances in units of the measurement noise, shared by groups of points whose filters have one age."""

    def __init__(self) -> None:
        self.covariances = _INITIAL_COVARIANCES.copy()  # (groups, models, STATE_SIZE, STATE_SIZE)
        self.group_indices: Array = np.zeros(0, int)  # per point
        self._ages = np.zeros(1)

    def update(self, transition: Array, process_noise: Array, relative_variances: Array, elapsed: float) -> Array:
        """Return each state's prior covariance with the position, as (models, STATE_SIZE, points)."""
        prior = transition @ self.covariances @ transition.T + process_noise
        member_counts = np.bincount(self.group_indices, None, len(prior)) + EPSILON
        precision_sums = np.bincount(self.group_indices, 1 / relative_variances, len(prior)) + EPSILON
        cross_covariances = prior[..., 0]
        gains = cross_covariances / (cross_covariances[..., :1] + (member_counts / precision_sums)[:, None, None])
        self.covariances = prior - cross_covariances[..., None] * gains[..., None, :]
        self._ages = self._ages + elapsed
        return cross_covariances.transpose(1, 2, 0).astype(np.float32).take(self.group_indices, -1)

    def start_group(self, point_mask: Array) -> None:
        """Move the masked points to a new group with the initial covariances."""
        self.group_indices[point_mask] = len(self._ages)
        covariances = np.concatenate([self.covariances, _INITIAL_COVARIANCES])
        ages = np.append(self._ages, 0)
        groups = np.unique(self.group_indices)
        if len(groups) > MAX_GROUP_COUNT:  # of the two groups with the closest ages, merge the older into the younger
            groups = np.delete(groups, (ages[groups[1:]] / (ages[groups[:-1]] + EPSILON)).argmax())
        self.covariances = covariances[groups]
        self._ages = ages[groups]
        self.group_indices = np.searchsorted(groups, self.group_indices)


class KalmanFilterBank:
    def __init__(self, axis_count: int) -> None:
        self._states = np.zeros((MODEL_COUNT, STATE_SIZE, axis_count, 0), np.float32)
        self._weights = np.zeros((MODEL_COUNT, axis_count, 0), np.float32)
        self._noise_variances = self._weights.copy()  # each model's estimate of the measurement noise
        self._sample_counts = np.zeros(0, np.float32)
        self._shared = SharedCovariances()
        self._frequency_estimator = FrequencyEstimator(axis_count)

    @property
    def noise_variances(self) -> Array:
        """(axes, points), the estimated variance of the measurement noise."""
        return np.einsum("man,man->an", self._weights, self._noise_variances)

    def select_points(self, rows: Array) -> None:
        self._states = take_points(self._states, rows)
        self._weights = take_points(self._weights, rows)
        self._noise_variances = take_points(self._noise_variances, rows)
        self._sample_counts = take_points(self._sample_counts, rows)
        self._shared.group_indices = take_points(self._shared.group_indices, rows)

    def initialize_points(self, point_mask: Array, variances: Array) -> None:
        """Reset the model weights and the noise. Where `variances` is NaN, the first innovations set the noise."""
        self._weights[..., point_mask] = _PRIOR_WEIGHTS
        self._noise_variances[..., point_mask] = np.nan_to_num(variances)
        self._sample_counts[point_mask] = PRIOR_SAMPLE_COUNT * np.isfinite(variances[0])

    def restart_points(self, point_mask: Array) -> None:
        """Reset the states and covariances, but keep the model weights and the noise estimates."""
        if point_mask.any():
            self._states[..., point_mask] = 0
            self._shared.start_group(point_mask)

    def update(self, displacements: Array, relative_variances: Array, adapt_mask: Array, elapsed: float) -> None:
        """Apply measured `displacements` (axes, points), whose variances are relative to the typical variance.

        Only the points in `adapt_mask` update their model weights and noise estimates.
        """
        self._frequency_estimator.update(displacements.T, elapsed)
        frequencies = self._frequency_estimator.frequencies
        transition = compute_transition(np.array(elapsed), frequencies)
        process_noise = np.tensordot(PROCESS_NOISE, integrate_unit_noise(elapsed, frequencies), 1)
        cross_covariances = self._shared.update(transition, process_noise, relative_variances.mean(0), elapsed)
        states = self._transform_states(transition)
        states[:, 0] -= displacements
        innovation_variances = cross_covariances[:, :1] + relative_variances
        corrections = states[:, 0] / innovation_variances
        self._adapt_models(adapt_mask, states[:, 0] * corrections, innovation_variances, elapsed)
        for model_index in range(MODEL_COUNT):  # one model at a time fits in the CPU cache
            states[model_index] -= cross_covariances[model_index][:, None] * corrections[model_index]
        self._states = states

    def predict(self, horizons: Array) -> tuple[Array, Array]:
        """Return the displacements from the last measurement and their variances, both (horizons, axes, points)."""
        frequencies = self._frequency_estimator.frequencies
        position_rows = compute_transition(horizons, frequencies)[:, 0]
        per_model = self._transform_states(position_rows)
        displacements = np.einsum("mtan,man->tan", per_model, self._weights)
        per_model -= displacements
        between_models = np.einsum("mtan,mtan,man->tan", per_model, per_model, self._weights)
        group_variances = ((self._shared.covariances @ position_rows.T) * position_rows.T).sum(2)
        group_variances += PROCESS_NOISE @ integrate_unit_noise(horizons, frequencies)[..., 0, 0].T
        point_variances = group_variances.transpose(1, 2, 0).astype(np.float32).take(self._shared.group_indices, -1)
        within_models = np.einsum("mtn,man->tan", point_variances, self._weights * self._noise_variances)
        return displacements, between_models + within_models

    def _transform_states(self, matrix: Array) -> Array:
        _, _, axis_count, point_count = self._states.shape
        product = matrix.astype(np.float32) @ self._states.reshape(MODEL_COUNT, STATE_SIZE, axis_count * point_count)
        return product.reshape(MODEL_COUNT, len(matrix), axis_count, point_count)

    def _adapt_models(self, mask: Array, squared_errors: Array, innovation_variances: Array, elapsed: float) -> None:
        """Update the model weights and noise estimates. `squared_errors` is already divided by the variances."""
        noise = self._noise_variances + EPSILON
        log_kernel = (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squared_errors / noise / DEGREES_OF_FREEDOM)
        log_weights = -0.5 * np.log(noise * innovation_variances) - log_kernel
        log_weights += np.log(self._weights + EPSILON) * float(np.exp(-elapsed / LIKELIHOOD_TIME_CONSTANT))
        weights = np.exp((log_weights - log_weights.max(0)).clip(-60))
        weights /= weights.sum(0)
        weights += (_PRIOR_WEIGHTS - weights) * float(-np.expm1(-elapsed / MODEL_SWITCH_TIME_CONSTANT))
        np.copyto(self._weights, weights, where=mask & (self._sample_counts > 0))
        self._sample_counts += mask * (1 + (self._sample_counts - 1) * float(np.expm1(-elapsed / NOISE_TIME_CONSTANT)))
        self._noise_variances += (squared_errors - self._noise_variances) * (mask / np.maximum(self._sample_counts, 1))
