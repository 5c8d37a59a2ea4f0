"""Analog (nearest-neighbour) forecasting, for motion such as a heartbeat, which repeats but is not sinusoidal.

An analog is a past sample whose preceding motion resembles the most recent motion. Its continuation is the forecast.
"""

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.prediction.kalman_bank import EPSILON, take_points

SAMPLE_PERIOD = 0.02  # seconds between history samples, independent of the frame rate
HISTORY_LENGTH = 800  # samples
# The comparison window has SEGMENT_COUNT displacements over SEGMENT_LENGTH samples each. Older ones weigh less.
SEGMENT_LENGTH = 2
SEGMENT_COUNT = 15
SEGMENT_DECAY = 0.8
MIN_LAG = 6  # samples; a more recent analog has too short a continuation
ANALOG_COUNT = 8
SIMILARITY_EXPONENT = 3
MAX_REFERENCE_POINT_COUNT = 32
SCALE_REGULARIZATION = 0.03  # bounds the weight of a signal with very small errors
ERROR_TIME_CONSTANT = 3.0  # seconds


class AnalogForecaster:
    """All points share the analogs' times, and each uses its own history. Points are the last dimension."""

    def __init__(self, axis_count: int) -> None:
        self._history = np.zeros((HISTORY_LENGTH, axis_count, 0), np.float32)  # a ring buffer of positions
        self._positions = np.zeros((axis_count, 0), np.float32)
        self._mean_errors = self._positions.copy()  # mean absolute error of the one-step forecast
        self._now = 0.0  # in samples, like all stored times
        self._start_times = np.zeros(0)
        self._analog_times = np.zeros(0)
        self._analog_weights = np.zeros((0, 0), np.float32)

    def select_points(self, rows: Array) -> None:
        self._history = take_points(self._history, rows)
        self._positions = take_points(self._positions, rows)
        self._mean_errors = take_points(self._mean_errors, rows)
        self._start_times = take_points(self._start_times, rows)
        self._analog_weights = take_points(self._analog_weights, rows)

    def initialize_points(self, point_mask: Array) -> None:
        """Invalidate the history of the masked points."""
        self._start_times[point_mask] = self._now

    def update(self, displacements: Array, reference_mask: Array, elapsed: float) -> None:
        """Record `displacements` (axes, points), and select analogs from the points in `reference_mask`."""
        averaging_times = np.minimum((self._now - self._start_times) * SAMPLE_PERIOD, ERROR_TIME_CONSTANT)
        gains = (elapsed / (averaging_times + elapsed + EPSILON)).astype(np.float32)
        errors = abs(displacements - self.predict(np.array([elapsed]))[0])
        self._mean_errors += gains * (errors - self._mean_errors)

        previous_time = self._now
        self._now = round(self._now + elapsed / SAMPLE_PERIOD, 4)
        samples = np.arange(int(previous_time) + 1, int(self._now) + 1)[-HISTORY_LENGTH:]
        fractions = ((samples - previous_time) / (self._now - previous_time + EPSILON)).astype(np.float32)
        self._history[samples % HISTORY_LENGTH] = self._positions + fractions[:, None, None] * displacements
        self._positions += displacements
        if reference_mask.any():
            self._select_analogs(np.flatnonzero(reference_mask))
        else:
            self._analog_times = self._analog_times[:0]
            self._analog_weights = self._analog_weights[:0]

    def predict(self, horizons: Array) -> Array:
        """Return displacements from the last measurement, (horizons, axes, points). Analogs end at the present."""
        if not len(self._analog_times):  # einsum would read the empty array's memory, which may hold NaN
            return np.zeros((len(horizons), *self._positions.shape), np.float32)
        end_times = np.minimum(self._analog_times + horizons[:, None] / SAMPLE_PERIOD, int(self._now))
        origins = self._history[self._analog_times.astype(int) % HISTORY_LENGTH]
        displacements = _interpolate_history(self._history, end_times) - origins
        return np.einsum("tman,mn->tan", displacements, self._analog_weights)

    def _select_analogs(self, rows: Array) -> None:
        ages = np.minimum(self._now - self._start_times[rows], HISTORY_LENGTH - 2)
        mature_rows = rows[ages >= ages.max() / 2]
        reference_count = min(len(mature_rows), MAX_REFERENCE_POINT_COUNT)
        reference_rows = mature_rows[np.linspace(0, len(mature_rows) - 1, reference_count).astype(int)]
        first_sample = max(int(self._start_times[reference_rows].max()) + 1, int(self._now) - HISTORY_LENGTH + 2)
        distances = self._compute_distances(reference_rows, first_sample)
        nearest = distances.argsort()[:ANALOG_COUNT]
        self._analog_times = (first_sample + SEGMENT_LENGTH + nearest).astype(float)
        similarities = (distances[nearest[:1]] / distances[nearest]) ** SIMILARITY_EXPONENT
        weights = similarities[:, None] * (self._analog_times[:, None] > self._start_times)
        # An analog that matches no better than zero motion has no predictive value.
        confidence = 1 - distances.min(initial=1) ** 2
        self._analog_weights = (confidence * weights / (weights.sum(0) + EPSILON)).astype(np.float32)

    def _compute_distances(self, rows: Array, first_sample: int) -> Array:
        """Return the latest window's distance to the window at each sample from `first_sample + SEGMENT_LENGTH` on.

        The distances are relative to its distance to zero motion.
        """
        candidate_count = int(self._now) - MIN_LAG - first_sample - SEGMENT_LENGTH + 1
        if candidate_count < 1:
            return np.zeros(0)
        history = self._history.take(rows, -1)
        past = history[np.arange(first_sample, first_sample + candidate_count + SEGMENT_LENGTH) % HISTORY_LENGTH]
        recent_times = (self._now - SEGMENT_LENGTH * np.arange(SEGMENT_COUNT + 1)).clip(first_sample)
        recent = _interpolate_history(history, recent_times)
        recent[0] = self._positions[:, rows]
        scales = self._mean_errors[:, rows].astype(float)
        scales += SCALE_REGULARIZATION * scales.mean() + EPSILON
        past_segments = ((past[SEGMENT_LENGTH:] - past[:-SEGMENT_LENGTH]) / scales).reshape(candidate_count, -1)
        recent_segments = ((recent[:-1] - recent[1:]) / scales).reshape(SEGMENT_COUNT, -1)
        recent_energies = (recent_segments**2).sum(1)[:, None]
        past_energies = np.einsum("ts,ts->t", past_segments, past_segments)
        squared_distances = recent_energies + past_energies - 2 * recent_segments @ past_segments.T
        # Zero motion is assumed before `first_sample`.
        padded = np.concatenate([np.repeat(recent_energies, SEGMENT_LENGTH * SEGMENT_COUNT, 1), squared_distances], 1)
        window_distances = sum(
            SEGMENT_DECAY**index * row[SEGMENT_LENGTH * (SEGMENT_COUNT - index) :][:candidate_count]
            for index, row in enumerate(padded)
        )
        zero_motion_distance = SEGMENT_DECAY ** np.arange(SEGMENT_COUNT) @ recent_energies
        return np.maximum(window_distances / (zero_motion_distance + EPSILON), 1e-9)


def _interpolate_history(history: Array, times: Array) -> Array:
    samples = times.astype(int)
    fractions = (times - samples).astype(np.float32)[..., None, None]
    positions: Array = history[samples % HISTORY_LENGTH]
    positions += fractions * (history[(samples + 1) % HISTORY_LENGTH] - positions)
    return positions
