"""Estimates a small, constant misalignment of the cameras from the row offsets, and rejects any other row error.

Errors and limits are fractions of the image width.
"""

import math

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.geometry.misalignment import PARAMETER_COUNT, YAW, compute_row_basis
from stir_tracking.tracking.stereo_validation.faults import EPIPOLAR_ERROR, StereoFault
from stir_tracking.tracking.stereo_validation.matches import MatchStatistics, RectifiedMatches

MAX_RESIDUAL = 0.002
MATCH_NOISE = 0.0003
MIN_LIMIT_PIXELS = 1.2  # the matching precision in a small image
MAX_ROW_OFFSET = 0.0075  # the largest correctable median row offset
MAX_YAW_SHIFT = 0.03  # the largest tolerated disparity shift from yaw
STEP_RATIO = 4.0  # times the mean residual
PRIOR_DEVIATION = 0.01  # per parameter
OUTLIER_SCALE = 0.0008
FIT_ITERATIONS = 4
# Seconds.
AVERAGING_TIME = 4.0
UPDATE_PERIOD = 0.15
MIN_HOLD_OFF = 0.2  # because unsynchronized cameras have no row error while the motion reverses
MAX_HOLD_OFF = 0.5
INITIAL_SETTLING_TIME = 0.5  # for which the first misalignment must be constant
SETTLING_TIME = 2.0  # the same, after a step


class MisalignmentEstimator:
    """Robust least squares on the mean normal equations of recent frames, whose errors are not independent."""

    def __init__(self, focal_length: float) -> None:
        self.parameters = np.zeros(PARAMETER_COUNT)
        self.mean_square_offset = 0.0
        """The mean square of the modelled row offsets at the matches."""
        self.yaw_shift = 0.0
        """The disparity shift from the estimated yaw, less the part that matching noise explains."""
        self.age = 0.0
        self._focal_length = focal_length
        self._moments = np.zeros((PARAMETER_COUNT + 1, PARAMETER_COUNT + 1))
        self._weight_sum = 0.0
        self._frame_count = 0

    def compute_residuals(self, samples: Array) -> Array:
        """`samples` has a row per basis function, and a last row of measured row offsets."""
        return abs(samples[-1] - self.parameters @ samples[:-1])

    def initialize(self, samples: Array) -> None:
        residuals = abs(samples[-1] - np.median(samples[-1]))
        for _ in range(FIT_ITERATIONS):
            self._accumulate(samples, residuals / max(OUTLIER_SCALE, 2 * np.median(residuals)), 1.0)
            self._solve()
            residuals = self.compute_residuals(samples)
        self._frame_count = 1

    def update(self, samples: Array, residuals: Array, elapsed: float) -> None:
        self._frame_count += 1
        self.age += elapsed
        self._accumulate(samples, residuals / OUTLIER_SCALE, max(1 / self._frame_count, elapsed / AVERAGING_TIME))
        self._solve()

    def _accumulate(self, samples: Array, scaled_residuals: Array, gain: float) -> None:
        weights = 1 / (1 + scaled_residuals**2) ** 2
        self._moments += gain * ((samples * weights) @ samples.T - self._moments)
        self._weight_sum += gain * (float(weights.sum()) - self._weight_sum)

    def _solve(self) -> None:
        normal = self._moments[:-1, :-1]
        projections = self._moments[:-1, -1]
        square_sum = self._moments[-1, -1]
        inverse = np.linalg.inv(normal + np.eye(PARAMETER_COUNT) * (MATCH_NOISE / PRIOR_DEVIATION) ** 2)
        self.parameters = inverse @ projections
        self.mean_square_offset = float(self.parameters @ normal @ self.parameters) / self._weight_sum
        noise_variance = (square_sum - self.parameters @ projections) / max(self._weight_sum - PARAMETER_COUNT, 1)
        excess = self.parameters[YAW] ** 2 - 2**2 * noise_variance * inverse[YAW, YAW]
        self.yaw_shift = self._focal_length * math.sqrt(max(excess, 0.0))


class EpipolarCheck:
    def __init__(self, image_width: int, focal_length: float) -> None:
        self.fault: StereoFault | None = None
        self.has_stepped = False
        """Whether the row error jumped on this frame, out of its limit or back into it."""
        self.parameters: Array | None = None
        """The misalignment to correct, as in `geometry.misalignment`. None while it is within the matching noise."""
        self.offset_variance = 0.0
        """The mean square of that correction, which is also taken as the variance of the left camera's direction."""
        self.disparity_variance = 0.0
        """What displaces matches across their rows also displaces them along the rows, where it is not observable."""
        self._focal_length = focal_length
        self._limit = max(MAX_RESIDUAL, MIN_LIMIT_PIXELS / image_width)
        self._estimator: MisalignmentEstimator | None = None
        self._candidate: MisalignmentEstimator | None = None
        self._is_initialized = False
        self._mean_error = 0.0
        self._error = 0.0
        self._hold_off = 0.0
        self._candidate_error = 0.0
        self._time_since_update = 0.0

    def end_hold_off(self) -> None:
        self._hold_off = 0.0

    def update(self, matches: RectifiedMatches, statistics: MatchStatistics, elapsed: float, skew_error: float) -> None:
        """`skew_error` is the row error that the skew of the stamps explains."""
        if not self._is_initialized:
            self._initialize(self._build_samples(matches), statistics, skew_error)
        self._time_since_update += elapsed
        error = statistics.row_error
        is_valid = self._is_within_limits(error, statistics.upper_row_error, self._mean_error, skew_error)
        is_update_due = self._time_since_update >= UPDATE_PERIOD or not elapsed
        if is_update_due or self.fault or not is_valid or self.parameters is not None:
            is_valid, error = self._update_model(self._build_samples(matches), statistics, elapsed, skew_error)

        self._mean_error += (min(error, self._limit) - self._mean_error) * elapsed / AVERAGING_TIME
        self.has_stepped = self._error > STEP_RATIO * error if self.fault else not is_valid and elapsed > 0
        self._error = error
        if is_valid:
            self._hold_off -= elapsed
        else:
            self._hold_off = min(max(self._hold_off + elapsed, MIN_HOLD_OFF), MAX_HOLD_OFF)
        self.fault = StereoFault(EPIPOLAR_ERROR) if self._hold_off > 1e-6 else None
        self._update_correction(skew_error)

    def _update_model(
        self, samples: Array, statistics: MatchStatistics, elapsed: float, skew_error: float
    ) -> tuple[bool, float]:
        """Return whether the frame is valid, and its median residual."""
        residuals = self._estimator.compute_residuals(samples) if self._estimator else abs(samples[-1])
        error, upper_error = _compute_quantiles(residuals)
        if self._estimator and self._is_within_limits(error, upper_error, self._mean_error, skew_error):
            if self._time_since_update >= UPDATE_PERIOD:
                self._estimator.update(samples, residuals, min(self._time_since_update, MAX_HOLD_OFF))
                self._time_since_update = 0.0
            self._candidate = None
            return self._is_correctable(self._estimator, statistics, skew_error), error
        if self._is_within_limits(statistics.row_error, statistics.upper_row_error, self._mean_error, skew_error):
            # The calibration fits without the correction, so that is obsolete.
            self._estimator = self._fit_estimator(samples)
            self._candidate = None
            return True, statistics.row_error
        self._update_candidate(samples, statistics, elapsed, skew_error)
        return False, error

    def _build_samples(self, matches: RectifiedMatches) -> Array:
        left = matches.left[matches.matched_indices] / self._focal_length
        offsets = matches.offsets[matches.matched_indices]
        samples = np.array([*compute_row_basis(left.real, left.imag, offsets.real / self._focal_length), offsets.imag])
        samples[:-1] *= self._focal_length
        return samples

    def _fit_estimator(self, samples: Array) -> MisalignmentEstimator:
        estimator = MisalignmentEstimator(self._focal_length)
        estimator.initialize(samples)
        return estimator

    def _initialize(self, samples: Array, statistics: MatchStatistics, skew_error: float) -> None:
        """One frame cannot show that a misalignment is constant, so the model must fit it closely."""
        estimator = self._fit_estimator(samples)
        error, upper_error = _compute_quantiles(estimator.compute_residuals(samples))
        is_close = error < self._limit / 2 and upper_error < self._limit
        if is_close and self._is_correctable(estimator, statistics, skew_error):
            self._estimator = estimator
        self._mean_error = min(error if self._estimator else statistics.row_error, self._limit)
        self._is_initialized = True

    def _update_candidate(self, samples: Array, statistics: MatchStatistics, elapsed: float, skew_error: float) -> None:
        """Adopt a new misalignment once it has been constant for the settling time."""
        if candidate := self._candidate:
            residuals = candidate.compute_residuals(samples)
            error, upper_error = _compute_quantiles(residuals)
            if self._is_within_limits(error, upper_error, self._candidate_error, skew_error):
                candidate.update(samples, residuals, elapsed)
                settling_time = SETTLING_TIME if self._estimator else INITIAL_SETTLING_TIME
                if candidate.age >= settling_time and self._is_correctable(candidate, statistics, skew_error):
                    self._estimator = candidate
                    self._candidate = None
                    self._mean_error = error
                return
        self._candidate = self._fit_estimator(samples)
        self._candidate_error = _compute_quantiles(self._candidate.compute_residuals(samples))[0]

    def _is_within_limits(self, error: float, upper_error: float, mean_error: float, skew_error: float) -> bool:
        step_limit = STEP_RATIO * (mean_error + MATCH_NOISE / 2)
        return error - skew_error <= min(self._limit, step_limit) and upper_error <= 2 * (self._limit + skew_error)

    def _is_correctable(self, estimator: MisalignmentEstimator, statistics: MatchStatistics, skew_error: float) -> bool:
        max_offset = max(MAX_ROW_OFFSET, self._limit) + skew_error
        return statistics.row_error <= max_offset and estimator.yaw_shift <= MAX_YAW_SHIFT

    def _update_correction(self, skew_error: float) -> None:
        self.parameters = None
        self.offset_variance = 0.0
        self.disparity_variance = max(self._error**2 - MATCH_NOISE**2, 0.0)
        if estimator := self._estimator:
            self.offset_variance = max(estimator.mean_square_offset - (MATCH_NOISE + skew_error) ** 2, 0.0)
            self.disparity_variance += self.offset_variance + estimator.yaw_shift**2
            if self.offset_variance:
                self.parameters = estimator.parameters * (self.offset_variance / estimator.mean_square_offset)


def _compute_quantiles(residuals: Array) -> tuple[float, float]:
    """Return the median and the upper quartile."""
    ordered = np.sort(residuals)
    return ordered.item(len(ordered) // 2), ordered.item(3 * len(ordered) // 4)
