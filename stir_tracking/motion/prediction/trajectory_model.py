"""Predicts point trajectories, in pixels or metres, as a blend of Kalman filters, analogs and the recent mean."""

from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.prediction.analog_forecast import AnalogForecaster
from stir_tracking.motion.prediction.blending import CandidatePredictions, OnlineBlender
from stir_tracking.motion.prediction.kalman_bank import EPSILON, NOISE_TIME_CONSTANT, KalmanFilterBank, take_points

MAX_COAST_TIME = 0.3  # seconds without a measurement that do not restart the filters
GATE_SIGMAS = 6.0  # a reacquired point that is further from its prediction restarts
MEAN_TIME_CONSTANT = 0.25  # seconds, of the recent mean
UNRELIABLE_VARIANCE_FACTOR = 10.0
MAX_VARIANCE_FACTOR = 1e6  # also the factor for a missing value
NOISE_ESTIMATE_MARGIN = 1.6  # allows for the error of the estimated measurement noise
VELOCITY_TIME_STEP = 1e-3  # seconds, for finite differences
MAX_COORDINATE = 1e6


class StatePrediction(NamedTuple):
    """Shapes are (points, axes), and (points, axes, axes) for the covariances."""

    values: Array
    velocities: Array
    covariances: Array


class TrajectoryModel:
    """Filters in the eigenbasis of each point's first covariance, so that depth noise stays out of the other axes."""

    def __init__(self, axis_count: int, max_step: float = np.inf, max_speed: float = 0.0) -> None:
        """An unpredicted displacement of more than `max_step + max_speed * elapsed` restarts its point."""
        self._max_step = max_step
        self._max_speed = max_speed
        self._filters = KalmanFilterBank(axis_count)
        self._analogs = AnalogForecaster(axis_count)
        self._blender = OnlineBlender(axis_count)
        self._basis = np.zeros((axis_count, axis_count, 0))
        self._last_values = np.zeros((axis_count, 0))
        self._offsets_to_mean = np.zeros((axis_count, 0), np.float32)
        self._typical_variances = np.zeros((axis_count, 0))  # running mean of the input; NaN if it was never known
        self._bias_covariances = np.zeros((axis_count, axis_count, 0))  # NaN where the last covariance was unknown
        self._is_initialized: Array = np.zeros(0, bool)
        self._is_running: Array = np.zeros(0, bool)
        self._has_value: Array = np.zeros(0, bool)
        self._ages = np.zeros(0)  # seconds since the last restart
        self._coast_times = np.zeros(0)  # seconds since the last reliable measurement

    def select_points(self, rows: Array) -> None:
        """Keep the points at `rows`, in that order. A row of -1 is a new point."""
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(self, name, take_points(value, rows))
        for component in (self._filters, self._analogs, self._blender):
            component.select_points(rows)

    def restart_all(self) -> None:
        """Make every point restart at its next value."""
        self._is_running[:] = False
        self._has_value[:] = False

    def update(
        self,
        values: Array,
        covariances: Array,
        is_measured: Array,
        is_stale: Array,
        is_reacquired: Array,
        elapsed: float,
    ) -> None:
        """Filter `values` (points, axes) with `covariances` (points, axes, axes), which are all NaN where unknown.

        A value that is not measured was propagated by the tracker: it is smooth, but drifts. If it is also stale, it
        may not have moved with the tissue.
        """
        has_value = np.all(abs(values) < MAX_COORDINATE, axis=1)
        has_covariance = np.isfinite(covariances[:, 0, 0])
        if not (has_value.any() or self._is_running.any()):  # as for the 3D positions of monocular input
            return
        is_measured = is_measured & has_value
        is_new = ~self._is_initialized | (is_measured & has_covariance & np.isnan(self._typical_variances[0]))
        if is_new.any():
            self._initialize_points(is_new, covariances[is_new], is_measured[is_new])
        values = np.einsum("ijn,ni->jn", self._basis, np.where(has_value[:, None], values, 0))
        covariances = np.einsum("ijn,ikn->jkn", self._basis, np.einsum("nil,lkn->ikn", covariances, self._basis))
        variances = covariances.diagonal().T.clip(EPSILON)

        # A measurement with an unknown covariance counts as a stale value, unless the point never had a known one.
        is_reliable = is_measured & (has_covariance | np.isnan(self._typical_variances[0]))
        is_short_gap = self._coast_times + elapsed * ~is_reliable <= MAX_COAST_TIME
        is_unreliable = is_short_gap & ~is_reliable & (is_stale | is_measured)
        is_unweighted = is_unreliable & ~has_covariance
        is_continuing = self._is_running & ~is_new & (has_value | is_short_gap)
        is_continuing &= ~(is_reacquired & is_measured & ~is_short_gap)
        is_coasting = ~has_value
        step_lengths = np.linalg.norm(values - self._last_values, axis=0)
        has_jumped = is_reliable & (self._ages > 0) & (step_lengths > self._max_step + self._max_speed * elapsed)
        if (is_continuing & (is_reacquired | has_jumped | is_coasting | is_unweighted)).any():
            expected, is_outside_gate = self._gate_values(values, variances, elapsed)
            is_continuing &= ~(is_outside_gate & (is_reacquired | has_jumped) & is_measured)
            is_coasting |= is_outside_gate & is_continuing & is_unweighted
            values = np.where(is_coasting, expected, values)

        variance_ratios = np.nan_to_num(variances / self._typical_variances.clip(EPSILON), nan=1.0)
        factors = np.where(is_unreliable, variance_ratios * UNRELIABLE_VARIANCE_FACTOR, 1.0)
        factors = np.where(is_reliable, variance_ratios.mean(0), factors)
        factors = np.where(is_coasting, MAX_VARIANCE_FACTOR, np.where(is_continuing, factors, 1.0))
        factors = factors.clip(1 / MAX_VARIANCE_FACTOR, MAX_VARIANCE_FACTOR)
        displacements = ((values - self._last_values) * is_continuing).astype(np.float32)
        adapt_mask = is_continuing & has_value & ~is_unreliable
        self._filters.update(displacements, factors.astype(np.float32), adapt_mask, elapsed)
        self._filters.restart_points(~is_continuing & has_value)
        self._analogs.update(displacements, is_continuing & (is_measured if is_measured.any() else has_value), elapsed)
        self._analogs.initialize_points(is_new)
        mean_decay = float(np.exp(-elapsed / MEAN_TIME_CONSTANT))
        self._offsets_to_mean = (self._offsets_to_mean - displacements) * is_continuing * mean_decay

        variance_changes = -np.expm1(-elapsed / NOISE_TIME_CONSTANT) * (variances - self._typical_variances)
        self._typical_variances += np.where(is_measured & has_covariance & is_continuing, variance_changes, 0)
        self._last_values = values
        self._has_value = has_value
        self._is_running = has_value | is_continuing
        self._ages = (self._ages + elapsed) * is_continuing
        self._coast_times = (self._coast_times + elapsed) * ~is_reliable
        # Input variance that does not appear as noise is a bias, which no filter can average out.
        noise_variances = self._filters.noise_variances
        noise_fractions = NOISE_ESTIMATE_MARGIN * noise_variances * np.where(is_reliable, factors, 1) / variances
        bias_scales = np.sqrt((1 - noise_fractions).clip(0))
        self._bias_covariances = covariances * bias_scales[:, None] * bias_scales

        measurements = np.where(is_measured & ~is_unreliable, values, np.nan)
        self._blender.update(measurements, noise_variances, self._ages, elapsed)
        horizons = self._blender.compute_horizons()
        self._blender.record_prediction(horizons, measurements, self._predict_candidates(horizons))

    def predict(self, horizon: float, hold_time: float = 0.0) -> StatePrediction:
        """Predict `horizon` seconds ahead, with no motion in the last `hold_time`. NaN for points without a value."""
        axis_count, point_count = self._last_values.shape
        if not self._has_value.any():
            shape = (point_count, axis_count)
            return StatePrediction(*(np.full(size, np.nan) for size in (shape, shape, (*shape, axis_count))))
        motion_time = horizon - hold_time
        horizons = np.array([motion_time, horizon if hold_time else motion_time + VELOCITY_TIME_STEP])
        displacements, variances = self._predict_displacements(horizons)
        basis = np.where(self._has_value, self._basis, np.nan)
        velocities = (displacements[1] - displacements[0]) * (0.0 if hold_time else 1 / VELOCITY_TIME_STEP)
        covariances = self._bias_covariances + variances[1 if hold_time else 0] * np.eye(axis_count)[..., None]
        return StatePrediction(
            np.einsum("ijn,jn->ni", basis, self._last_values + displacements[0]),
            np.einsum("ijn,jn->ni", basis, velocities),
            np.einsum("ikn,lkn->nil", np.einsum("ijn,jkn->ikn", basis, covariances), basis),
        )

    def _gate_values(self, values: Array, variances: Array, elapsed: float) -> tuple[Array, Array]:
        """Return the expected values, and which points are more than `GATE_SIGMAS` from them on any axis."""
        (displacements,), (predicted_variances,) = self._predict_displacements(np.array([elapsed]))
        input_variances = np.nan_to_num(variances + self._bias_covariances.diagonal().T)
        total_variances = predicted_variances + self._filters.noise_variances + input_variances
        innovations = values - self._last_values - displacements
        return self._last_values + displacements, (innovations**2 > GATE_SIGMAS**2 * total_variances).any(0)

    def _predict_displacements(self, horizons: Array) -> tuple[Array, Array]:
        return self._blender.blend_candidates(horizons, self._predict_candidates(horizons))

    def _predict_candidates(self, horizons: Array) -> CandidatePredictions:
        from_filters, variances = self._filters.predict(horizons)
        from_analogs = self._analogs.predict(horizons) * (self._ages > 0)
        from_mean = np.broadcast_to(self._offsets_to_mean, from_filters.shape)
        return CandidatePredictions(np.stack([from_filters, from_analogs, from_mean]), variances)

    def _initialize_points(self, point_mask: Array, covariances: Array, is_measured: Array) -> None:
        variances, basis = np.linalg.eigh(np.nan_to_num(covariances))
        variances = np.where(np.isfinite(covariances[:, 0, 0]), variances.T.clip(EPSILON), np.nan)
        self._basis[..., point_mask] = basis.transpose(1, 2, 0)
        self._typical_variances[:, point_mask] = variances
        self._is_initialized[point_mask] = is_measured
        self._filters.initialize_points(point_mask, variances)
