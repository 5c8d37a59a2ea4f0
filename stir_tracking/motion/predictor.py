"""Predicts each point's position and velocity at any time, to bridge delayed video and a high-rate controller."""

from typing import Any

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.prediction.trajectory_model import MAX_COAST_TIME, TrajectoryModel
from stir_tracking.motion.settings import PredictorSettings
from stir_tracking.tracks import LOST, MEASURED, STATES, Prediction, Tracks

MAX_GAP_PERIODS = 4.5  # frame periods without tracks that restart the filters, if also longer than MAX_COAST_TIME
# Metres and m/s. A faster change is passed on unfiltered, because smoothing would make it resemble tissue motion.
MAX_STEP, MAX_SPEED = 0.003, 0.06
MAX_VARIANCE = 1e12
ROUNDING_TOLERANCE = 1e-6  # relative to the trace; allows for a covariance that was stored as float32


class Predictor:
    """Keywords are the fields of `PredictorSettings`. Times are seconds on the clock that stamps the images."""

    def __init__(self, **settings: Any) -> None:
        self.settings = PredictorSettings.from_keywords(settings)
        self.clear()

    def clear(self, epoch: int = 0) -> None:
        """Discard all points and their filter state."""
        self._last_tracks = Tracks.empty(epoch)
        self._frame_period = 0.1
        self._pixel_model = TrajectoryModel(2)
        self._position_model = TrajectoryModel(3, MAX_STEP, MAX_SPEED)

    @property
    def epoch(self) -> int:
        return self._last_tracks.epoch

    def update(self, tracks: Tracks, camera_pose: Pose | None = None) -> None:
        """Filter one frame's tracks. With the `camera_pose` at capture time, positions are in its parent frame."""
        if len(np.unique(tracks.ids)) != len(tracks):
            raise StirError("two points have the same id: the ids in `tracks` must be unique")
        if tracks.epoch != self.epoch or tracks.stamp < self._last_tracks.stamp:
            self.clear(tracks.epoch)
        previous = self._last_tracks
        self._last_tracks = tracks
        rows = previous.rows_of(tracks.ids)
        if not np.array_equal(tracks.ids, previous.ids):
            self._pixel_model.select_points(rows)
            self._position_model.select_points(rows)

        elapsed = float(np.nan_to_num(tracks.stamp - previous.stamp))
        if elapsed > min(max(MAX_GAP_PERIODS * self._frame_period, MAX_COAST_TIME), self.settings.timeout):
            self._pixel_model.restart_all()
            self._position_model.restart_all()
        elapsed = min(elapsed, self.settings.timeout)
        self._frame_period += (elapsed - self._frame_period) / 4

        positions = tracks.positions
        covariances = _replace_invalid_with_nan(tracks.covariances)
        if camera_pose is not None:
            rotation = camera_pose.rotation.as_matrix()
            positions = positions @ rotation.T + camera_pose.position
            covariances = rotation @ covariances @ rotation.T
        pixel_covariances = _replace_invalid_with_nan(tracks.pixel_variances[:, None, None]) * np.eye(2)
        is_reacquired = tracks.reacquired != np.append(previous.reacquired, 0)[rows]
        is_measured = tracks.states == MEASURED
        is_measured_3d = tracks.states_3d == MEASURED
        is_stale = np.zeros_like(is_measured)
        is_stale_3d = is_measured & ~is_measured_3d
        self._pixel_model.update(tracks.pixels, pixel_covariances, is_measured, is_stale, is_reacquired, elapsed)
        self._position_model.update(positions, covariances, is_measured_3d, is_stale_3d, is_reacquired, elapsed)

    def at(self, stamp: float, now: float | None = None) -> Prediction:
        """Return the points as predicted for `stamp`. The timeout is evaluated at `now`, which defaults to `stamp`."""
        tracks = self._last_tracks
        now = stamp if now is None else now
        horizon = max(float(np.nan_to_num(stamp - tracks.stamp)) + self.settings.camera_delay, 0)
        # When the tracks stop, a point stays at the position at which it timed out.
        hold_time = min(max(now - tracks.stamp - self.settings.timeout, 0), horizon) if len(tracks) else 0
        pixels = self._pixel_model.predict(horizon, hold_time)
        positions = self._position_model.predict(horizon, hold_time)

        def compute_states(input_states: Array, last_measured: Array, values: Array) -> Array:
            measured_stamps = np.where(input_states == MEASURED, np.fmax(last_measured, tracks.stamp), last_measured)
            has_value = (input_states != LOST) & np.isfinite(values[:, 0])
            is_predicted = has_value & (now - measured_stamps <= self.settings.timeout)
            return STATES[is_predicted.astype(int)]

        predicted_fields = {
            "stamp": stamp,
            "pixels": pixels.values,
            "pixel_variances": np.trace(pixels.covariances, 0, 1, 2) / 2,
            "states": compute_states(tracks.states, tracks.last_measured, pixels.values),
            "positions": positions.values,
            "covariances": positions.covariances,
            "states_3d": compute_states(tracks.states_3d, tracks.last_measured_3d, positions.values),
            "image_stamp": tracks.stamp,
            "pixel_velocities": pixels.velocities,
            "velocities": positions.velocities,
        }
        return Prediction(**vars(tracks) | predicted_fields)


def is_valid_covariance(covariances: Array) -> Array:
    """Return which of (n, k, k) matrices are finite, symmetric and positive semi-definite. Others mean "unknown"."""
    is_valid = (abs(covariances) < MAX_VARIANCE).all((1, 2))
    matrices = np.where(is_valid, covariances.transpose(1, 2, 0), 0.0)
    tolerance = ROUNDING_TOLERANCE * abs(matrices.trace()) + np.finfo(float).tiny
    is_valid &= (abs(matrices - matrices.transpose(1, 0, 2)) <= tolerance).all((0, 1))
    is_valid &= (matrices.diagonal() >= 0).all(1)
    # The pivots of Gaussian elimination have the signs of the eigenvalues, and take a tenth of the time to compute.
    while len(matrices):
        pivots = matrices[0, 0] + tolerance
        is_valid &= pivots > 0
        matrices = matrices[1:, 1:] - matrices[1:, :1] * matrices[:1, 1:] / np.where(is_valid, pivots, np.inf)
    return is_valid


def _replace_invalid_with_nan(covariances: Array) -> Array:
    return np.where(is_valid_covariance(covariances)[:, None, None], covariances, np.nan)
