"""Scores past predictions against later measurements, to learn the candidates' weights and the blend's variance."""

from collections import deque
from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.prediction.kalman_bank import EPSILON, take_points

HORIZONS = np.array([0.04, 0.12, 0.32, 0.8])  # seconds; the learned values are interpolated between them
# Per candidate: the Kalman filters, the analog forecast, and the recent mean.
PRIOR_WEIGHTS = np.array([1, 0, 0], np.float32)[:, None, None, None]
CANDIDATE_COUNT = len(PRIOR_WEIGHTS)
PRIOR_STRENGTH = 0.004  # seconds of data that PRIOR_WEIGHTS is equivalent to
FORGETTING_TIME_CONSTANT = 2.0  # seconds
POOLING_WEIGHT = 1.5  # of the mean statistics of all points, relative to a point's own
ROBUST_LOSS_SCALE = 2.0  # in variances; the loss is quadratic below it, and saturates above it
MIN_RELATIVE_IMPROVEMENT = 0.06  # on the filters' squared error, at which the learned weights apply in full

# A motion stop shows as a deficit in the logarithm of the squared error, relative to the predicted variance.
ERROR_RATIO_TIME_CONSTANT = 0.2  # seconds
TYPICAL_LOG_DEFICIT = 2.5
MAX_EXCESS_LOG_DEFICIT = 6.0
STOP_FORGETTING_GAIN = 4.0

CHI_SQUARED_95 = {2: 5.991, 3: 7.815}
TARGET_MISS_RATE = 0.025  # below 5%, because the confidence region is only inflated after a miss
NOISE_MARGIN = 2.0  # so that noise in the later measurement does not count as a miss
LOG_INFLATION_RATE = 5.0  # per second of misses
MAX_LOG_INFLATION = 4.0


class CandidatePredictions(NamedTuple):
    displacements: Array
    """(candidates, horizons, axes, points), from the last measurement."""
    variances: Array
    """(horizons, axes, points), of the first candidate."""


class PendingPrediction(NamedTuple):
    time: float
    horizons: Array
    origins: Array
    displacements: Array
    variances: Array


class OnlineBlender:
    """Fits the weights by robust running least squares, per horizon and axis. Points are the last dimension."""

    def __init__(self, axis_count: int) -> None:
        shape = (len(HORIZONS), axis_count, 0)
        self._pending: deque[PendingPrediction] = deque(maxlen=256)
        self._frame_periods: deque[float] = deque(maxlen=9)
        self._now = 0.0
        # The last column is the right-hand side.
        self._normal_equations = np.zeros((CANDIDATE_COUNT, CANDIDATE_COUNT + 1, *shape), np.float32)
        self._losses = np.zeros((2, *shape), np.float32)  # of the blend, and of the filters alone
        self._fitted_weights = np.zeros((CANDIDATE_COUNT, *shape), np.float32)
        self._applied_weights = self._fitted_weights.copy()
        self._variance_factors = np.zeros(shape, np.float32)
        self._log_error_ratios = np.zeros(shape, np.float32)  # recent squared errors over the filters' variance
        self._log_inflations = np.zeros((len(HORIZONS), 1, 0), np.float32)

    def select_points(self, rows: Array) -> None:
        for _ in range(len(self._pending)):
            time, horizons, *arrays = self._pending.popleft()
            self._pending.append(PendingPrediction(time, horizons, *(take_points(array, rows) for array in arrays)))
        mean_log_inflations = _average_over_points(self._log_inflations)
        self._normal_equations = take_points(self._normal_equations, rows)
        self._losses = take_points(self._losses, rows)
        self._fitted_weights = take_points(self._fitted_weights, rows)
        self._applied_weights = take_points(self._applied_weights, rows)
        self._variance_factors = take_points(self._variance_factors, rows)
        self._log_error_ratios = take_points(self._log_error_ratios, rows)
        self._log_inflations = take_points(self._log_inflations, rows)
        self._fitted_weights[..., rows < 0] = PRIOR_WEIGHTS
        self._log_inflations[..., rows < 0] = mean_log_inflations

    def compute_horizons(self) -> Array:
        """Return `HORIZONS` rounded to multiples of the frame period, so that each coincides with a measurement."""
        period = max(sorted(self._frame_periods)[len(self._frame_periods) // 2], 1e-3)
        return np.maximum(np.rint(HORIZONS / period), 1) * period

    def record_prediction(self, horizons: Array, origins: Array, candidates: CandidatePredictions) -> None:
        """Store `candidates` for scoring. `origins` (axes, points) is the last measurement, or NaN without one."""
        self._pending.append(PendingPrediction(self._now, horizons, origins, *candidates))

    def update(self, values: Array, noise_variances: Array, ages: Array, elapsed: float) -> None:
        """Refit to `values` (axes, points), NaN where not measured. `ages` is seconds since each point's restart."""
        self._now += elapsed
        self._frame_periods.append(elapsed)
        while self._pending and self._pending[0].time + self._pending[0].horizons[-1] < self._now - elapsed:
            self._pending.popleft()
        if self._pending:
            self._score_due_predictions(values, noise_variances, ages, elapsed)

        equations = _pool_statistics(self._normal_equations)
        weights = self._fitted_weights
        for _ in range(2):  # projected Gauss-Seidel sweeps
            for index in reversed(range(CANDIDATE_COUNT)):
                residual = equations[index, -1] - np.einsum("khan,khan->han", equations[index, :-1], weights)
                residual += PRIOR_STRENGTH * (PRIOR_WEIGHTS[index] - weights[index])
                weights[index] = (weights[index] + residual / (equations[index, index] + PRIOR_STRENGTH)).clip(0, 1)
        weights[:2] /= weights[:2].sum(0).clip(1)  # a motion that filters and analogs both predict must count once
        # The weights apply, and the variance shrinks, only to the extent that the blend has outperformed the filters.
        blend_loss, filter_loss = _pool_statistics(self._losses) + 10 * PRIOR_STRENGTH
        loss_ratio = blend_loss / filter_loss
        confidence = ((1 - loss_ratio) / MIN_RELATIVE_IMPROVEMENT).clip(0, 1)
        self._applied_weights = PRIOR_WEIGHTS + confidence * (weights - PRIOR_WEIGHTS)
        self._variance_factors = np.minimum(loss_ratio, 1) * np.exp(self._log_inflations)

    def blend_candidates(self, horizons: Array, candidates: CandidatePredictions) -> tuple[Array, Array]:
        """Return the blended displacements and their variances, both (horizons, axes, points)."""
        interpolation = np.array([np.interp(horizons, HORIZONS, row) for row in np.eye(len(HORIZONS))], np.float32)
        weights = np.einsum("ht,khan->ktan", interpolation, self._applied_weights)
        displacements = np.einsum("ktan,ktan->tan", weights, candidates.displacements)
        return displacements, candidates.variances * np.einsum("ht,han->tan", interpolation, self._variance_factors)

    def _score_due_predictions(self, values: Array, noise_variances: Array, ages: Array, elapsed: float) -> None:
        time_offsets = abs(np.array([pending.time + pending.horizons for pending in self._pending]) - self._now)
        due = [self._pending[index] for index in time_offsets.argmin(0)]  # one per horizon
        predicted = np.stack([pending.displacements[:, index] for index, pending in enumerate(due)], 1)
        variances = np.stack([pending.variances[index] for index, pending in enumerate(due)])
        observed = (values - np.stack([pending.origins for pending in due])).astype(np.float32)
        is_continuous = ages >= self._now - np.array([pending.time for pending in due])[:, None] - 1e-6
        is_on_time = time_offsets.min(0) < self.compute_horizons()[0] / 2
        is_valid = (np.isfinite(observed[:, 0]) & is_continuous & is_on_time[:, None])[:, None]
        observed = np.where(is_valid, observed, np.float32(0))
        durations = is_valid * np.float32(elapsed)
        blended = np.einsum("khan,khan->han", self._fitted_weights, predicted)
        squared_errors = np.stack([observed - blended, observed - predicted[0]]) ** 2

        log_ratios = np.log((squared_errors.mean(0) + EPSILON) / (variances + noise_variances + EPSILON))
        gain = float(-np.expm1(-elapsed / ERROR_RATIO_TIME_CONSTANT))
        self._log_error_ratios += (log_ratios - self._log_error_ratios) * is_valid * gain
        # Errors far below the variance mean that a motion has stopped: weight them fully, and forget the past faster.
        excess_deficits = (-self._log_error_ratios - TYPICAL_LOG_DEFICIT).clip(0, MAX_EXCESS_LOG_DEFICIT)
        loss_scales = ROBUST_LOSS_SCALE * (variances + noise_variances) * np.exp(-excess_deficits) + EPSILON
        sample_weights = durations / (squared_errors[0] + loss_scales)
        decay = np.exp(-elapsed / FORGETTING_TIME_CONSTANT * (1 + STOP_FORGETTING_GAIN * excess_deficits))
        self._normal_equations *= decay
        self._normal_equations += (sample_weights * predicted)[:, None] * np.concatenate([predicted, observed[None]])
        self._losses = decay * self._losses + durations * squared_errors / (squared_errors.mean(0) + loss_scales)

        total_variances = variances * self._variance_factors + NOISE_MARGIN * noise_variances + EPSILON
        chi_squared = (squared_errors[0] / total_variances).sum(1, keepdims=True)
        misses = (chi_squared > CHI_SQUARED_95[len(values)]).astype(np.float32)
        log_inflations = self._log_inflations + LOG_INFLATION_RATE * durations * (misses - TARGET_MISS_RATE)
        self._log_inflations = log_inflations.clip(0, MAX_LOG_INFLATION)


def _average_over_points(array: Array) -> Array:
    return array.sum(-1, keepdims=True) / max(array.shape[-1], 1)


def _pool_statistics(sums: Array) -> Array:
    """Add the mean statistics of all points and of all axes to each point's own."""
    means = _average_over_points(sums)
    return sums + POOLING_WEIGHT * (means + 2 * means.mean(-2, keepdims=True))
