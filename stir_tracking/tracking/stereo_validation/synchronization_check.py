"""Detects from the tissue's motion that one camera is frozen or lags. Lengths are fractions of the image width."""

import math
from collections import deque

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.geometry.misalignment import ROLL, SCALE
from stir_tracking.tracking.stereo_validation.faults import LEFT_FROZEN, RIGHT_FROZEN, UNSYNCHRONIZED, StereoFault
from stir_tracking.tracking.stereo_validation.matches import MIN_MATCH_COUNT, RectifiedMatches

MIN_DISPLACEMENT = 0.001  # well above the matching noise
MAX_FROZEN_RATIO = 0.25  # of a frozen camera's displacement to the other's
DISCONTINUITY_RATIO = 3.0  # of the displacement to the previous frame's
MAX_REFERENCE_AGE = 2.0  # seconds to wait for MIN_DISPLACEMENT
INITIAL_SPEED = 0.1  # per second, until the first measurement

DECAY_TIME = 0.25  # seconds, of the regression's sums
MEAN_DECAY_TIME = 0.12  # seconds, of the running means
MAX_LAG = 0.006  # seconds, beyond the skew of the stamps
MIN_VERTICAL_CORRELATION = 0.5
MIN_HORIZONTAL_CORRELATION = 0.93
MAX_VERTICAL_RATIO = 0.3  # of the vertical to the horizontal velocity deviation, in horizontal motion
HYSTERESIS = 0.7  # scales the thresholds while the fault is active
MIN_SAMPLE_COUNT = 30
MIN_SPEED_CHANGE = 0.006  # per second
_MAX_DEVIATIONS = np.array([0.2, 0.2, 0.016, 0.004, 1, 1])  # per column, to limit the effect of false matches


class StereoMotionMonitor:
    """Measures the tissue's speed, and detects motion in only one camera, regardless of the other's noise."""

    def __init__(self) -> None:
        self.fault: StereoFault | None = None
        self.fault_duration = 0.0
        self.speed = INITIAL_SPEED
        """The median over the matches, in image widths per second."""
        self._previous_max_displacement = math.inf
        self._previous_left_displacement = 0.0
        self._reference_points: Array | None = None
        self._reference_age = 0.0
        self._measurement_age = 0.0

    def drop_tracks(self, is_tracked: Array) -> None:
        """Call this on the frames that `update` does not receive."""
        if self._reference_points is not None:
            np.copyto(self._reference_points, np.nan, where=~is_tracked)

    def update(self, matches: RectifiedMatches, elapsed: float) -> None:
        self.fault_duration = self.fault_duration + elapsed if self.fault else 0.0
        self._reference_age += elapsed
        self._measurement_age += elapsed
        points = np.array([matches.left, matches.right])
        self.drop_tracks(matches.is_tracked)
        displacements = abs(points - (np.nan if self._reference_points is None else self._reference_points))
        displacements.sort()  # NaN sorts last
        left_count, right_count = [row.searchsorted(np.inf) for row in displacements]
        if left_count < MIN_MATCH_COUNT:
            self.fault = None
            self._set_reference(points)
            return
        if right_count < MIN_MATCH_COUNT:
            # Keep the reference for a while, because other points may be matched on the next frame.
            if self._reference_age > DECAY_TIME and len(matches.matched_indices) >= MIN_MATCH_COUNT:
                self._set_reference(points)
            return

        left_displacement = displacements.item(0, left_count // 2)
        right_displacement = displacements.item(1, right_count // 2)
        max_displacement = max(left_displacement, right_displacement)
        if elapsed:
            recent_speed = (left_displacement - self._previous_left_displacement) / self._measurement_age
            self.speed = max(left_displacement / self._reference_age, recent_speed)
        if max_displacement > MIN_DISPLACEMENT:
            self.fault = self._detect_frozen_camera(left_displacement, right_displacement)
        self._previous_max_displacement = max_displacement
        self._previous_left_displacement = left_displacement
        self._measurement_age = 0.0
        if max_displacement > MIN_DISPLACEMENT or self._reference_age > MAX_REFERENCE_AGE:
            self._set_reference(points)

    def _detect_frozen_camera(self, left_displacement: float, right_displacement: float) -> StereoFault | None:
        max_displacement = max(left_displacement, right_displacement)
        if min(left_displacement, right_displacement) > MAX_FROZEN_RATIO * max_displacement:
            return None
        cause = RIGHT_FROZEN if left_displacement > right_displacement else LEFT_FROZEN
        # A discontinuity in one camera means that it has resumed, or has been displaced.
        is_discontinuity = max_displacement > DISCONTINUITY_RATIO * (MIN_DISPLACEMENT + self._previous_max_displacement)
        has_changed_side = self.fault is not None and cause != self.fault.cause
        return None if is_discontinuity or has_changed_side else StereoFault(cause)

    def _set_reference(self, points: Array) -> None:
        """Measure displacements from `points`, shape (2, n), from now on."""
        self._reference_points = points
        self._reference_age = 0.0
        self._measurement_age = 0.0
        self._previous_left_displacement = 0.0


class LagEstimator:
    """Regresses the stereo offsets on the tissue's velocity: a lag displaces a match by the lag times that velocity.

    The row error then varies with the vertical velocity, which no calibration error causes. The disparity also varies
    with depth, so it is used only while the motion is horizontal.
    """

    def __init__(self) -> None:
        self.fault: StereoFault | None = None
        self.lag = 0.0
        """The magnitude in seconds, or 0 if none is detected."""
        self._history: deque[tuple[RectifiedMatches, float]] = deque(maxlen=3)
        # Columns: velocity (x, y), stereo offset (x, y), position (x, y).
        self._means: Array | float = np.nan
        self._product_sums = np.zeros((6, 6))
        self._sample_count = 0.0
        self._updated_at = -math.inf
        self._moved_at = -math.inf

    def add_frame(self, matches: RectifiedMatches, stamp: float, speed: float) -> None:
        self._history.append((matches, stamp))
        if speed > MIN_SPEED_CHANGE:
            self._moved_at = stamp

    def update(self, stamp_skew: float, misalignment: Array | None) -> None:
        """Accumulate the second newest frame, whose velocity is known from a central difference.

        `stamp_skew` is the lag in seconds that the stamps already report.
        """
        if len(self._history) < 3:
            return
        (oldest, oldest_stamp), (middle, _), (newest, stamp) = self._history
        interval = round(stamp - oldest_stamp, 5)
        if not 0 < interval < 2 * DECAY_TIME:
            return
        is_tracked = middle.is_tracked & newest.is_tracked
        velocities = np.where(is_tracked, (newest.left - oldest.left) * (1 / interval), np.nan)
        values = np.array([velocities, middle.offsets, middle.left]).T.copy().view(float)
        deviations = values - self._means
        is_valid = np.isfinite(deviations[:, 0] + deviations[:, 2])
        elapsed = stamp - self._updated_at
        self._updated_at = stamp
        self._means = np.where(is_valid[:, None], values - math.exp(-elapsed / MEAN_DECAY_TIME) * deviations, values)
        deviations = deviations[is_valid]
        if misalignment is not None:  # its offsets vary with the position, which correlates with the velocity
            roll = misalignment[ROLL]
            scale = misalignment[SCALE]
            deviations[:, 2:4] -= deviations[:, 4:] @ np.array([[scale, roll], [-roll, scale]])
        if len(deviations) >= MIN_MATCH_COUNT:
            if self._is_motion_horizontal():
                scale_change = _estimate_scale_change(values[is_valid, 5], deviations[:, 5])
                deviations[:, 2] -= scale_change * values[is_valid, 2]
            # A match that an instrument's edge drags along accelerates and leaves its row. Limit its leverage to that
            # of the MIN_MATCH_COUNT-th largest.
            speed_changes = np.hypot(deviations[:, 0], deviations[:, 1]) + 1e-12
            deviations[:, :4] *= np.minimum(np.sort(speed_changes)[-MIN_MATCH_COUNT] / speed_changes, 1)[:, None]
        deviations = np.minimum(np.maximum(deviations, -_MAX_DEVIATIONS), _MAX_DEVIATIONS)
        decay = math.exp(-elapsed / DECAY_TIME)
        self._product_sums = decay * self._product_sums + deviations.T.dot(deviations)
        self._sample_count = decay * self._sample_count + len(deviations)
        self._update_fault(stamp, stamp_skew)

    def _is_motion_horizontal(self) -> bool:
        return bool(self._product_sums[1, 1] <= MAX_VERTICAL_RATIO**2 * self._product_sums[0, 0])

    def _update_fault(self, stamp: float, stamp_skew: float) -> None:
        threshold_scale = HYSTERESIS if self.fault else 1
        min_correlations = {1: MIN_VERTICAL_CORRELATION}  # by axis
        if self._is_motion_horizontal():
            min_correlations[0] = MIN_HORIZONTAL_CORRELATION
        sums = self._product_sums.tolist()
        lags = []
        for axis, min_correlation in min_correlations.items():
            velocity_sum = sums[axis][axis]
            cross_sum = sums[axis][axis + 2]
            offset_sum = sums[axis + 2][axis + 2]
            if self._sample_count >= MIN_SAMPLE_COUNT and velocity_sum > MIN_SPEED_CHANGE**2 * self._sample_count:
                is_correlated = cross_sum**2 > (min_correlation * threshold_scale) ** 2 * velocity_sum * offset_sum
                lags.append(abs(cross_sum) / velocity_sum if is_correlated else 0.0)
        if lags:
            self.lag = max(lags)
        if self.lag > stamp_skew + MAX_LAG * threshold_scale and stamp - self._moved_at < 3 * DECAY_TIME:
            self.fault = self.fault or StereoFault(UNSYNCHRONIZED, stamp - 3 * DECAY_TIME)
        else:
            self.fault = None


def _estimate_scale_change(rows: Array, row_changes: Array) -> float:
    """Return the image's relative scale change, which equals the relative change of its disparity."""
    rows = rows - rows.mean()
    return float(rows @ row_changes / (rows @ rows + 1e-9))
