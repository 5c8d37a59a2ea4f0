"""NCT_TSO: a motion model initializes the tracker on each frame, and rejects triangulations that deviate from it."""

from collections import deque
from typing import TYPE_CHECKING, cast

import numpy as np

from stir_tracking.baselines.strategy import MonoStrategy, PixelKalmanFilter, StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingFrame, WorkingImage
from stir_tracking.frames import Array

if TYPE_CHECKING:
    from stir_tracking.baselines.external.litetracker import LiteTracker

MAX_VISIBLE_ERROR = 1.5  # forward-backward error in pixels
MAX_CONFIDENT_ERROR = 0.5
REFINEMENT_INTERVAL = 20  # frames
MAX_KEYFRAME_COUNT = 4
MIN_CONFIDENT_FRACTION = 0.5  # of the points, for a frame to become a keyframe
VELOCITY_GAIN = 0.8  # weight of the last displacement in the smoothed velocity
MAX_INNOVATION = 0.01  # metres


class GuidedFlowStrategy(MonoStrategy):
    """Replaces LiteTracker with flow: from the first frame, else periodically from keyframes, else from the last."""

    def initialize(self, image: WorkingImage) -> None:
        self._first = image, self.pixels
        self._previous = self._first
        self._keyframes = deque[tuple[WorkingImage, Array]](maxlen=MAX_KEYFRAME_COUNT)
        self._filter = PixelKalmanFilter(self.pixels)
        self._update_count = 0

    def update(self, image: WorkingImage, initial_pixels: Array | None = None) -> None:
        predicted = _predict_pixels(self._filter, initial_pixels)
        self._update_count += 1
        should_refine = self._update_count % REFINEMENT_INTERVAL == 0
        pixels = predicted
        errors = np.full(len(predicted), np.inf)
        for source, source_pixels in (self._first, *(self._keyframes if should_refine else ()), self._previous):
            active_mask = (errors > MAX_VISIBLE_ERROR) & np.isfinite(source_pixels[:, 0])
            if active_mask.any():
                queries = np.where(active_mask[:, None], source_pixels, predicted)
                matches, match_errors = self.backends.flow.propagate_with_errors(source, image, queries, predicted)
                pixels = np.where(active_mask[:, None], matches, pixels)
                errors = np.where(active_mask, match_errors, errors)
        self.is_visible = errors <= MAX_VISIBLE_ERROR
        self.pixels = np.where(self.is_visible[:, None], pixels, self.pixels)
        self._filter.correct(self.pixels)
        self._previous = image, np.where(self.is_visible[:, None], self.pixels, np.nan)
        is_confident = errors < MAX_CONFIDENT_ERROR
        if should_refine and is_confident.mean() >= MIN_CONFIDENT_FRACTION:
            self._keyframes.append((image, np.where(is_confident[:, None], self.pixels, np.nan)))


class GuidedLiteTrackerStrategy(MonoStrategy):
    """LiteTracker, initialized from a prediction on each frame, and periodically refined with its keyframe."""

    def initialize(self, image: WorkingImage) -> None:
        self._session = cast("LiteTracker", self.backends.points).start_guided_session(self.pixels)
        self._filter = PixelKalmanFilter(self.pixels)
        self._update_count = 0
        self._session([image.rgb])

    def update(self, image: WorkingImage, initial_pixels: Array | None = None) -> None:
        predicted = _predict_pixels(self._filter, initial_pixels)
        self._update_count += 1
        should_refine = self._update_count % REFINEMENT_INTERVAL == 0
        self.set_pixels(*self._session.track_image(image.rgb, predicted, should_refine))
        self._filter.correct(self.pixels)


def _predict_pixels(kalman_filter: PixelKalmanFilter, overrides: Array | None) -> Array:
    """Advance the filter and return its prediction, replaced by `overrides` where those are finite."""
    predicted = kalman_filter.predict()
    return predicted if overrides is None else np.where(np.isfinite(overrides), overrides, predicted)


class NctTso(StereoStrategy):
    mono_class: type[GuidedFlowStrategy] | type[GuidedLiteTrackerStrategy] = GuidedFlowStrategy

    def initialize(self, frame: WorkingFrame) -> None:
        self._left = self.mono_class(self.backends, frame.left, self.pixels)
        self._right = None
        if self.camera and frame.right:
            matches = self.camera.search_epipolar_lines(frame, self.pixels)
            right_pixels = np.where(np.isfinite(matches), matches, self.pixels)
            self._right = self.mono_class(self.backends, frame.right, right_pixels)
            self.set_disparities(self.camera.compute_disparities(self.pixels, matches)[0])
            self._previous_positions = self.camera.triangulate_points(self.pixels, self.disparities)
            self._velocities = np.zeros_like(self._previous_positions)

    def update(self, frame: WorkingFrame) -> None:
        if not (self.camera and self._right and frame.right):
            self._left.update(frame.left)
            self.pixels = self._left.pixels
            self.is_visible = self._left.is_visible
            self.is_visible_3d = np.zeros_like(self.is_visible)
            return
        predicted = self._previous_positions + self._velocities
        predicted_left, predicted_right = self.camera.project_points(predicted)
        self._left.update(frame.left, predicted_left)
        self._right.update(frame.right, predicted_right)
        self.pixels = self._left.pixels
        self.is_visible = self._left.is_visible

        disparities, is_on_line = self.camera.compute_disparities(self.pixels, self._right.pixels)
        measured = self.camera.triangulate_points(self.pixels, disparities)
        is_consistent = np.linalg.norm(measured - predicted, axis=1) < MAX_INNOVATION
        self.set_disparities(disparities, self.is_visible & self._right.is_visible & is_on_line & is_consistent)
        # A rejected point keeps its depth, because continued extrapolation would diverge.
        positions = self.camera.triangulate_points(self.pixels, self.disparities)
        displacements = (positions - self._previous_positions) * self.is_visible_3d[:, None]
        self._velocities += VELOCITY_GAIN * (displacements - self._velocities)
        self._previous_positions = positions


class NctTsoOnLiteTracker(NctTso):
    mono_class = GuidedLiteTrackerStrategy
