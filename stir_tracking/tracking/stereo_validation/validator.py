"""Runs all stereo checks on every frame, and selects the most likely fault."""

import math

import numpy as np

from stir_tracking.frames import Array, Frame, Size
from stir_tracking.geometry.misalignment import compute_disparity_corrections
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.tracking.method import MIN_DISPARITY, StereoCorrespondences
from stir_tracking.tracking.stereo_validation import faults
from stir_tracking.tracking.stereo_validation.epipolar_check import EpipolarCheck
from stir_tracking.tracking.stereo_validation.fallback_matcher import FallbackMatcher
from stir_tracking.tracking.stereo_validation.faults import StereoFault
from stir_tracking.tracking.stereo_validation.freeze_detection import (
    ImageChangeDetector,
    compute_mean_squared_difference,
)
from stir_tracking.tracking.stereo_validation.matches import (
    MIN_MATCH_COUNT,
    MatchRectifier,
    MatchStatistics,
    RectifiedMatches,
    compute_match_statistics,
)
from stir_tracking.tracking.stereo_validation.shape_check import ShapeCheck
from stir_tracking.tracking.stereo_validation.swap_detection import SwapDetector
from stir_tracking.tracking.stereo_validation.synchronization_check import LagEstimator, StereoMotionMonitor

MAX_DUPLICATE_COUNT = 3  # consecutive frames on which only one camera changes
MIN_IMAGE_DIFFERENCE = 1.0  # squared grey levels
# Raw disparities, as fractions of the image width.
MAX_SAME_CAMERA_DISPARITY = 0.0004
MAX_CONVERGENCE_DISPARITY = 0.004
# Seconds.
MIN_FROZEN_DURATION = 0.3  # before a frozen camera replaces a timing fault as the reported cause
FALLBACK_PERIOD = 1.0
STALE_TIMEOUT = 1.0
CONVERGENCE_TIMEOUT = 2.0


class StereoValidator:
    """Call `check_images` before the tracking method processes a frame, and `validate_frame` afterwards."""

    def __init__(self, camera: StereoCamera, size: Size, is_order_trusted: bool) -> None:
        self.fault: StereoFault | None = None
        self.skew = 0.0
        """Seconds between the two images: the larger of the stamps' skew and the estimated lag."""
        self._camera = camera
        self._size = size
        self._is_order_trusted = is_order_trusted
        self._rectifier = MatchRectifier(camera, size)
        self._fallback_matcher = FallbackMatcher(size)
        self._right_detector = ImageChangeDetector()
        self._motion_monitor = StereoMotionMonitor()
        self._lag_estimator = LagEstimator()
        self._epipolar_check = EpipolarCheck(size[0], self._rectifier.focal_length)
        self._swap_detector = SwapDetector(self._rectifier.focal_length, is_order_trusted)
        self._shape_check = ShapeCheck(self._rectifier)
        self._image_fault: StereoFault | None = None  # from comparing pixel values
        self._match_fault: StereoFault | None = None  # from the correspondences
        self._fallback_fault: StereoFault | None = None
        self._left_lead_count = 0  # new left images minus new right images, since both last changed together
        self._duplicate_count = 0
        self._stamp_skew = 0.0
        self._should_update_lag = True
        self._paired_at = -math.inf
        self._validated_at = -math.inf
        self._fallback_run_at = -math.inf
        self._near_convergence_at = -math.inf

    def check_images(self, frame: Frame, left_detector: ImageChangeDetector) -> bool:
        """Return whether `frame` has a right image that should be matched. `left_detector` has processed `frame`."""
        if frame.right is None:
            if frame.stamp - self._paired_at > STALE_TIMEOUT:
                self._image_fault = None
                self._match_fault = None
            return False
        self._paired_at = frame.stamp
        self._right_detector.update(frame.right, frame.stamp)
        if not compute_mean_squared_difference(left_detector.sampled_rows, self._right_detector.sampled_rows):
            has_contrast = np.ptp(left_detector.sampled_rows, axis=(0, 1)).any()
            self._image_fault = StereoFault(faults.SAME_CAMERA) if has_contrast else None
            return False
        left_difference = left_detector.difference
        right_difference = self._right_detector.difference
        if left_difference and right_difference:
            self._image_fault = None
            self._left_lead_count = 0
        elif left_difference or right_difference:
            # The images are from different times. A single duplicate, or a keyframe in one video, is not reported.
            if left_difference + right_difference > MIN_IMAGE_DIFFERENCE:
                self._left_lead_count += 1 if left_difference else -1
                self._duplicate_count += 1
            else:
                self._duplicate_count = 0
            if self._duplicate_count >= MAX_DUPLICATE_COUNT:
                self._image_fault = StereoFault(faults.RIGHT_FROZEN if left_difference else faults.LEFT_FROZEN)
            return False
        elif self._left_lead_count:
            return False  # a duplicate of a pair whose images were from different times
        self._duplicate_count = 0
        return self._image_fault is None

    def validate_frame(self, frame: Frame, correspondences: StereoCorrespondences | None) -> None:
        """Update `fault`. `frame` is as the method received it. Without `correspondences`, optical flow is used."""
        if frame.right is not None:
            matches = self._rectifier.rectify(
                correspondences or self._fallback_matcher.find_correspondences(frame.left, frame.right)
            )
            self._match_fault = self._validate_matches(frame, matches, is_fallback=correspondences is None)
            self._shape_check.drop_tracks(matches.is_tracked)
            # Any other fault distorts the shape, so the shape is compared across the gap afterwards.
            if not self._match_fault:
                self._shape_check.update(frame, frame.right, matches)
            self.skew = max(abs(frame.skew), self._lag_estimator.lag)
        elif correspondences is not None:
            self._motion_monitor.drop_tracks(correspondences.is_continuous)
            self._shape_check.drop_tracks(correspondences.is_continuous)
        self.fault = self._image_fault or self._match_fault or self._shape_check.fault

    @property
    def misalignment(self) -> Array | None:
        """The parameters of `geometry.misalignment`, or None if the calibration needs no correction."""
        return self._epipolar_check.parameters

    @property
    def direction_variance(self) -> float:
        """In square pixels, to add to lateral positions: either camera may be the one that is misaligned."""
        return self._epipolar_check.offset_variance * self._size[0] ** 2

    def correct_disparities(self, pixels: Array, disparities: Array) -> Array:
        """Remove the effect of the misalignment from the (n,) `disparities` at the (n, 2) left `pixels`."""
        if self.misalignment is None:
            return disparities
        left_camera = self._camera.left
        focal_length = self._camera.focal_length
        x, y, _ = left_camera.rays(left_camera.rectify(pixels)).T
        corrections = compute_disparity_corrections(self.misalignment, x, y, disparities / focal_length)
        return np.maximum(disparities + focal_length * corrections, MIN_DISPARITY * self._rectifier.rectified_width)

    def compute_disparity_variance(self, speeds: Array | None) -> Array | float:
        """Return the variance to add to disparities, in square pixels.

        If `skew` is nonzero, pass the points' `speeds` in pixels per second, NaN where unknown.
        """
        skew_error = 0.0 if speeds is None else self.skew * np.fmax(speeds / self._size[0], self._motion_monitor.speed)
        return (self._epipolar_check.disparity_variance + skew_error**2) * self._rectifier.rectified_width**2

    def _validate_matches(self, frame: Frame, matches: RectifiedMatches, is_fallback: bool) -> StereoFault | None:
        interval = frame.stamp - self._validated_at
        self._validated_at = frame.stamp
        elapsed = round(interval, 5) if interval < STALE_TIMEOUT else 0.0
        self._stamp_skew = max(abs(frame.skew), self._stamp_skew * (1 - elapsed / STALE_TIMEOUT))
        self._motion_monitor.update(matches, elapsed)
        was_frozen = self.fault and self.fault.cause in (faults.LEFT_FROZEN, faults.RIGHT_FROZEN)
        if was_frozen and not self._motion_monitor.fault:
            self._lag_estimator = LagEstimator()
            self._epipolar_check.end_hold_off()
        self._lag_estimator.add_frame(matches, frame.stamp, self._motion_monitor.speed)

        match_count = len(matches.matched_indices)
        if match_count * MIN_MATCH_COUNT < len(matches.left):
            left_count = np.count_nonzero(np.isfinite(matches.left))
            expected_count = MIN_MATCH_COUNT / 2 if is_fallback else max(MIN_MATCH_COUNT, left_count / MIN_MATCH_COUNT)
            if left_count >= 2 * MIN_MATCH_COUNT and match_count < expected_count:
                fault = self._motion_monitor.fault
                if not fault:
                    fault = StereoFault(faults.UNMATCHED) if is_fallback else self._validate_with_fallback(frame)
                if fault or match_count < MIN_MATCH_COUNT:
                    return fault
        return self._match_fault if match_count < MIN_MATCH_COUNT else self._run_checks(frame, matches, elapsed)

    def _validate_with_fallback(self, frame: Frame) -> StereoFault | None:
        """A method searches only where the calibration predicts a match, so it cannot tell why it finds none."""
        if frame.stamp - self._fallback_run_at >= FALLBACK_PERIOD:
            validator = StereoValidator(self._camera, self._size, self._is_order_trusted)
            validator.validate_frame(frame, None)
            self._fallback_fault = validator.fault
            self._fallback_run_at = frame.stamp
        return self._fallback_fault

    def _run_checks(self, frame: Frame, matches: RectifiedMatches, elapsed: float) -> StereoFault | None:
        statistics = compute_match_statistics(matches)
        # A plane approaches the convergence depth gradually, whereas a switch to one camera is a discontinuity.
        if not _is_same_camera(statistics):
            self._near_convergence_at = (
                frame.stamp if _is_near_convergence(statistics) and not self.fault else -math.inf
            )
        elif frame.stamp - self._near_convergence_at > CONVERGENCE_TIMEOUT:
            return StereoFault(faults.SAME_CAMERA)

        speed = self._motion_monitor.speed
        epipolar_check = self._epipolar_check
        epipolar_check.update(matches, statistics, elapsed, skew_error=self._stamp_skew * speed)
        was_unsynchronized = self.fault and self.fault.cause == faults.UNSYNCHRONIZED
        if epipolar_check.has_stepped and not (epipolar_check.fault and was_unsynchronized):
            self._lag_estimator = LagEstimator()  # the step would be an outlier in its regression
        # The two slowest estimators, of the lag and of the scale change, run on alternate frames.
        self._should_update_lag = not self._should_update_lag
        if self._should_update_lag:
            self._lag_estimator.update(self._stamp_skew, epipolar_check.parameters)

        previous_swap_fault = self._swap_detector.fault
        has_other_fault = bool(
            epipolar_check.fault or self._lag_estimator.fault or self._motion_monitor.fault or self._shape_check.fault
        )
        self._swap_detector.update(
            matches, statistics, frame, speed * elapsed, has_other_fault, not self._should_update_lag
        )
        if previous_swap_fault != self._swap_detector.fault and not has_other_fault:
            self._lag_estimator = LagEstimator()
        if self._swap_detector.ended_swap_start is not None:
            self._shape_check.discard_since(self._swap_detector.ended_swap_start)
        lag_fault = self._lag_estimator.fault
        if lag_fault and lag_fault.invalid_since is not None and not self._shape_check.fault:
            self._shape_check.discard_since(lag_fault.invalid_since)
        return self._select_fault()

    def _select_fault(self) -> StereoFault | None:
        """A freeze, a lag and an epipolar error can mimic one another, so the cause reported first has priority."""
        reported_cause = self._match_fault.cause if self._match_fault else ""
        if reported_cause == faults.EPIPOLAR_ERROR:
            timing_fault = self._epipolar_check.fault or self._lag_estimator.fault
        else:
            timing_fault = self._lag_estimator.fault or self._epipolar_check.fault
        frozen_fault = self._motion_monitor.fault
        is_timing_reported = timing_fault and reported_cause == timing_fault.cause
        if is_timing_reported and self._motion_monitor.fault_duration < MIN_FROZEN_DURATION:
            frozen_fault = None
        return frozen_fault or self._swap_detector.fault or timing_fault


def _is_near_convergence(statistics: MatchStatistics) -> bool:
    """Whether the raw offsets are small but horizontal, and therefore not noise."""
    return 2 * statistics.upper_raw_row_error < statistics.upper_raw_disparity < MAX_CONVERGENCE_DISPARITY


def _is_same_camera(statistics: MatchStatistics) -> bool:
    """Noise displaces matches along both axes, and depth only horizontally."""
    horizontal = statistics.upper_raw_disparity
    vertical = statistics.upper_raw_row_error
    is_isotropic = horizontal < MAX_SAME_CAMERA_DISPARITY + 2 * vertical
    return is_isotropic and max(horizontal, vertical) < 4 * MAX_SAME_CAMERA_DISPARITY
