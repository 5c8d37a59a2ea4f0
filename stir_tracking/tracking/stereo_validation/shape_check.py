"""Requires the tissue's metric shape to agree with what it was, which it does not after a change of zoom.

Frames are compared with a short-term and a long-term reference frame, through the matches tracked since. A reference
whose tracks are lost (a large step, a blackout, an occlusion, a cut) is compared through its images instead. Zooms are
natural logarithms, relative to the first frame.
"""

import math
from dataclasses import dataclass

import numpy as np

from stir_tracking.frames import Array, Frame
from stir_tracking.tracking.stereo_validation.faults import ZOOMED, StereoFault
from stir_tracking.tracking.stereo_validation.keyframe_matching import StereoKeyframe, match_keyframes
from stir_tracking.tracking.stereo_validation.matches import MatchRectifier, RectifiedMatches
from stir_tracking.tracking.stereo_validation.zoom_estimation import (
    MIN_ZOOM_MATCH_COUNT,
    ZoomEstimator,
    ZoomMeasurement,
)

FAULT_ZOOM = 0.05
CLEAR_ZOOM = 0.035
MAX_RESIDUAL_FRACTION = 1 / 3  # of the largest zoom: the most that may be measurement error after zooming back
DEFORMATION_NOISE = 0.04
MAX_DEFORMATION_RATE = 0.25  # per second
MAX_DEFORMATION = 0.3  # more deformation means false matches
MIN_SCALE_STEP = 0.015  # between frames, from which a frame is compared without waiting for the period
MAX_LOST_REFERENCES = 4
MAX_SEARCH_BURST = 16.0  # image searches
SEARCH_RATE = 0.5  # the mean number of image searches per second
RETRY_FRACTION = 0.5  # the delay between searches, as a fraction of the time since the last discontinuity
# Seconds.
SHORT_LIFETIME = 0.5
LONG_LIFETIME = 10.0
LOST_LIFETIME = 30.0
LONG_PERIOD = 0.25
SETTLING_TIME = 0.4
MAX_RETRY_DELAY = 2.0
DECAY_TIME = 60.0  # of a zoom below FAULT_ZOOM, so that measurement errors do not accumulate
UNVERIFIED_TIMEOUT = 3.0  # after which a view that matches no reference is treated as another recording


@dataclass(eq=False)
class ShapeReference:
    matches: RectifiedMatches
    keyframe: StereoKeyframe
    estimator: ZoomEstimator
    is_tracked: Array
    """Per match: whether it has been tracked on every frame since."""
    lost_at: float = math.inf
    searched_at: float = -math.inf

    def measure(
        self, before: RectifiedMatches, after: RectifiedMatches, mask: Array, stamp: float
    ) -> ZoomMeasurement | None:
        """Return None if the matches are too few, or imply an implausible deformation."""
        measurement = self.estimator.measure(before, after, mask, stamp)
        limit = min(DEFORMATION_NOISE + MAX_DEFORMATION_RATE * (stamp - self.estimator.stamp), MAX_DEFORMATION)
        return measurement if measurement and measurement.deformation < limit else None


class ShapeCheck:
    def __init__(self, rectifier: MatchRectifier) -> None:
        self.fault: StereoFault | None = None
        self._rectifier = rectifier
        self._zoom = 0.0
        self._peak_zoom = 0.0  # of the current fault
        self._peak_tolerance = 0.0
        self._short_term: ShapeReference | None = None
        self._long_term: ShapeReference | None = None
        self._last_valid: ShapeReference | None = None  # during a fault: the reference from before it
        self._lost_references: list[ShapeReference] = []
        self._previous: tuple[RectifiedMatches, float] | None = None
        self._search_budget = MAX_SEARCH_BURST
        self._unverified_time: float | None = None
        self._stamp = -math.inf
        self._changed_at = -math.inf
        self._long_compared_at = -math.inf
        self._interrupted_at = -math.inf
        self._searched_at = -math.inf

    def drop_tracks(self, is_tracked: Array) -> None:
        """Call on every frame, also on those that `update` does not receive."""
        for reference in filter(None, (self._short_term, self._long_term)):
            reference.is_tracked &= is_tracked

    def discard_since(self, stamp: float) -> None:
        """Drop the references from `stamp` on, whose depths have turned out to be invalid."""
        self._short_term, self._long_term, self._last_valid, *lost = (
            reference if reference and reference.estimator.stamp < stamp else None
            for reference in (self._short_term, self._long_term, self._last_valid, *self._lost_references)
        )
        self._lost_references = list(filter(None, lost))
        if self._changed_at >= stamp and not self._last_valid:
            self._zoom = 0.0
            self.fault = None

    def update(self, frame: Frame, right: Array, matches: RectifiedMatches) -> None:
        stamp = frame.stamp
        elapsed = min(frame.stamp - self._stamp, SHORT_LIFETIME)
        self._stamp = stamp
        self._search_budget = min(self._search_budget + SEARCH_RATE * elapsed, MAX_SEARCH_BURST)
        has_matches = len(matches.matched_indices) >= MIN_ZOOM_MATCH_COUNT
        if has_matches and not self._short_term:
            self._interrupted_at = stamp  # tracking resumes
        self._compare_tracked(matches)

        keyframe = None
        invalid_since = None
        if references := self._select_for_search():
            keyframe = StereoKeyframe(frame, right)
            invalid_since = self._compare_lost(references, keyframe)
        if self._unverified_time is not None and has_matches:
            self._unverified_time += elapsed
        self._update_fault(elapsed, invalid_since)

        if has_matches and (not self._short_term or stamp - self._short_term.estimator.stamp >= SHORT_LIFETIME):
            self._short_term = self._create_reference(matches, keyframe or StereoKeyframe(frame, right))
            if not self._long_term or stamp - self._long_term.estimator.stamp >= LONG_LIFETIME:
                self._long_term = self._create_reference(matches, self._short_term.keyframe)

    def _create_reference(self, matches: RectifiedMatches, keyframe: StereoKeyframe) -> ShapeReference:
        estimator = ZoomEstimator(self._rectifier.focal_length, self._stamp, self._zoom)
        return ShapeReference(matches, keyframe, estimator, np.isfinite(matches.offsets))

    def _compare_tracked(self, matches: RectifiedMatches) -> None:
        stamp = self._stamp
        previous = self._previous
        self._previous = (matches, stamp)
        short = self._short_term
        has_stepped = bool(short and previous and _has_scale_step(previous[0], matches, short.is_tracked))
        if short and previous and has_stepped and previous[1] > short.estimator.measured_at:
            short.measure(short.matches, previous[0], short.is_tracked, previous[1])  # the start of the step
        if short and (has_stepped or self.fault or stamp - short.estimator.stamp >= SHORT_LIFETIME):
            if measurement := short.measure(short.matches, matches, short.is_tracked, stamp):
                self._apply_measurement(measurement, short)
                if self.fault and stamp - self._changed_at < SETTLING_TIME and measurement.tolerance < math.inf:
                    self._zoom = measurement.zoom  # a zoom in progress, of which every new reference would lose a part
            else:
                self._interrupted_at = stamp
                self._short_term = None
                if self.fault and self._unverified_time is None:
                    self._unverified_time = 0.0
                self._mark_long_term_lost()
                self._mark_lost(short)
        if (long := self._long_term) and (has_stepped or stamp - self._long_compared_at >= LONG_PERIOD):
            self._long_compared_at = stamp
            if not (measurement := long.measure(long.matches, matches, long.is_tracked, stamp)):
                self._mark_long_term_lost()
            elif self._apply_measurement(measurement, long):
                self._short_term = None

    def _mark_long_term_lost(self) -> None:
        if self._long_term:
            self._mark_lost(self._long_term)
        self._long_term = None

    def _mark_lost(self, reference: ShapeReference) -> None:
        reference.lost_at = self._stamp
        self._lost_references = [
            *(other for other in self._lost_references if other.keyframe is not reference.keyframe),
            reference,
        ]
        if len(self._lost_references) > MAX_LOST_REFERENCES:
            del self._lost_references[MAX_LOST_REFERENCES // 2]  # the oldest are from before a long occlusion

    def _select_for_search(self) -> list[ShapeReference]:
        """Return all references after a discontinuity, and then one at a time at growing intervals."""
        self._lost_references = [
            reference for reference in self._lost_references if self._stamp - reference.lost_at < LOST_LIFETIME
        ]
        references = list(filter(None, [*reversed(self._lost_references), self._last_valid]))
        if not references or self._search_budget < 1:
            return []
        if self._searched_at < self._interrupted_at:
            return references
        delay = min(RETRY_FRACTION * (self._searched_at - self._interrupted_at), MAX_RETRY_DELAY)
        # Half of the budget is reserved for the next discontinuity.
        if self._stamp - self._searched_at < delay or self._search_budget < MAX_SEARCH_BURST / 2:
            return []
        return [min(references, key=lambda reference: reference.searched_at)]

    def _compare_lost(self, references: list[ShapeReference], keyframe: StereoKeyframe) -> float | None:
        """Return the stamp at which a reference was lost, if that was earlier and it changes the zoom."""
        if not keyframe.has_texture:
            self._interrupted_at = self._stamp
            return None
        self._searched_at = self._stamp
        for reference in references:
            self._search_budget -= 1
            reference.searched_at = self._stamp
            if not (pair := match_keyframes(reference.keyframe, keyframe, MIN_ZOOM_MATCH_COUNT)):
                continue
            before, after = map(self._rectifier.rectify, pair)
            if not (measurement := reference.measure(before, after, after.is_tracked, self._stamp)):
                continue
            self._unverified_time = None
            # References from the same discontinuity, or a later one, have nothing to add.
            self._lost_references = [other for other in self._lost_references if other.lost_at < reference.lost_at]
            if self._apply_measurement(measurement, reference):
                self._short_term = None
                self._long_term = None
                return reference.lost_at if reference.lost_at < self._stamp else None
            break
        return None

    def _apply_measurement(self, measurement: ZoomMeasurement, reference: ShapeReference) -> bool:
        """Return whether the measurement contradicts the estimate, and so replaces it."""
        if abs(measurement.zoom - self._zoom) <= measurement.tolerance:
            return False
        self._zoom = measurement.zoom
        self._changed_at = self._stamp
        self._peak_tolerance = max(self._peak_tolerance, measurement.tolerance)
        if not self._last_valid and abs(reference.estimator.zoom) < FAULT_ZOOM < abs(self._zoom):
            self._last_valid = reference
        return True

    def _update_fault(self, elapsed: float, invalid_since: float | None) -> None:
        if self.fault and self._stamp - self._changed_at >= SETTLING_TIME:
            is_restored = abs(self._zoom) < min(self._peak_tolerance, MAX_RESIDUAL_FRACTION * self._peak_zoom)
            is_other_recording = (self._unverified_time or 0.0) > UNVERIFIED_TIMEOUT
            if is_restored or is_other_recording:
                self._zoom = 0.0
                self._short_term = None
                self._long_term = None
                if self._last_valid and not is_restored:
                    self._mark_lost(self._last_valid)
        if abs(self._zoom) > (CLEAR_ZOOM if self.fault else FAULT_ZOOM):
            self.fault = self.fault or StereoFault(ZOOMED, invalid_since)
            self._peak_zoom = max(self._peak_zoom, abs(self._zoom))
            return
        self.fault = None
        self._last_valid = None
        self._unverified_time = None
        self._peak_zoom = 0.0
        self._peak_tolerance = 0.0
        decay = math.exp(-elapsed / DECAY_TIME)
        self._zoom *= decay
        for reference in filter(None, (self._short_term, self._long_term)):
            reference.estimator.zoom *= decay


def _has_scale_step(previous: RectifiedMatches, current: RectifiedMatches, is_tracked: Array) -> bool:
    """A quick test of whether the image's scale has changed. True also if too few matches remain to tell."""
    indices = (is_tracked & np.isfinite(previous.offsets + current.offsets)).nonzero()[0]
    if len(indices) < MIN_ZOOM_MATCH_COUNT:
        return True
    before = previous.left[indices]
    after = current.left[indices]
    before = before - before[::-1]
    after = after - after[::-1]
    scale = abs(np.vdot(before, after)) / (np.vdot(before, before).real + 1e-12)
    return bool(abs(scale - 1) > MIN_SCALE_STEP)
