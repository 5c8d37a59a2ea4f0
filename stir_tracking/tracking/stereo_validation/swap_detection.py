"""Detects swapped left and right cameras.

Where the principal points differ, as on a da Vinci, rectified images match equally well in both orders, with near and
far exchanged. Both orders are therefore evaluated. Evidence is a log likelihood ratio in nats, positive for swapped.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array, Frame, get_image_size
from stir_tracking.tracking.method import MIN_DISPARITY
from stir_tracking.tracking.stereo_validation.faults import NEGATIVE_DISPARITY, SWAPPED, StereoFault
from stir_tracking.tracking.stereo_validation.matches import (
    MIN_MATCH_COUNT,
    MatchStatistics,
    RectifiedMatches,
    compute_medians,
)

FAULT_EVIDENCE = 1.6
CLEAR_EVIDENCE = 0.4
CONCLUSIVE_EVIDENCE = 8.0
ROW_NOISE = 0.0005  # of the image width
RESET_TIMEOUT = 0.5  # seconds without matches, in which the cables may have been exchanged

# The log-normal prior on the depth.
TYPICAL_DEPTH = 17.0  # in baselines: 70 mm for a da Vinci
NEAR_LOG_DEVIATION = 0.35
FAR_LOG_DEVIATION = 0.6
MAX_DEPTH_EVIDENCE = 2.2

# The relative disparity change that the image's scale change does not explain.
MAX_SEGMENT_RESIDUAL = 0.03  # at which a new motion segment starts
SCALE_RESIDUAL_NOISE = 0.004
SEGMENT_DECAY = 0.9  # of the squared residuals, per segment

# A sign flip of the raw offsets between two frames.
MIN_FLIP_CHANGE = 0.002  # of the image width
MAX_FLIP_RESIDUAL_RATIO = 0.35

# Shading.
SHADING_SLOPE = 2 / 2.2  # log grey level per log disparity: the inverse square law, after gamma encoding
SHADING_IMAGE_WIDTH = 160  # pixels
SHADING_BLUR_SIZE = (11, 11)
MIN_SHADING_MATCH_COUNT = 12
INDEPENDENT_FRACTION = 0.5  # of the matches, since neighbours have similar albedo
ALBEDO_NOISE = 0.01  # in log grey level
MAX_SHADING_RESIDUAL = 0.3


class _PreviousMatches(NamedTuple):
    matches: RectifiedMatches
    raw_disparity: float
    stamp: float


class SwapDetector:
    def __init__(self, focal_length: float, is_order_trusted: bool) -> None:
        self.fault: StereoFault | None = None
        self.ended_swap_start: float | None = None
        """Set only on the frame on which a swap is corrected: the stamp from which the cameras were swapped."""
        self._focal_length = focal_length
        self._is_order_trusted = is_order_trusted
        self._previous: _PreviousMatches | None = None
        self._reset(-math.inf)

    def update(
        self,
        matches: RectifiedMatches,
        statistics: MatchStatistics,
        frame: Frame,
        displacement: float,
        has_other_fault: bool,
        should_measure_scale: bool,
    ) -> None:
        """`displacement` is the left image's motion since the previous frame, as a fraction of the image width."""
        stamp = frame.stamp
        swap_start = self._start_stamp if self.fault else None
        previous = self._previous
        if previous is None or stamp - previous.stamp > RESET_TIMEOUT:
            self._reset(stamp)
        elif statistics.raw_disparity * previous.raw_disparity < 0 and _have_offsets_flipped(
            previous.matches, matches, displacement
        ):
            self._reset(stamp, flip_evidence=-FAULT_EVIDENCE if self.fault else 2 * FAULT_EVIDENCE)
        self._previous = _PreviousMatches(matches, statistics.raw_disparity, stamp)

        disparity, swapped_disparity, row_error, swapped_row_error, *_ = statistics
        if swapped_disparity < MIN_DISPARITY or swapped_row_error > 2 * row_error + ROW_NOISE:
            evidence = -CONCLUSIVE_EVIDENCE
        elif swapped_row_error < 4 * ROW_NOISE and (
            disparity < MIN_DISPARITY or row_error > 2 * swapped_row_error + ROW_NOISE
        ):
            evidence = CONCLUSIVE_EVIDENCE
        elif disparity < MIN_DISPARITY or self._is_order_trusted or has_other_fault:
            evidence = 0.0
            self._scale_change.discard_segment()
        else:
            evidence = (
                self._flip_evidence
                + self._compute_depth_evidence(disparity, swapped_disparity, frame.left, matches)
                + self._scale_change.update(matches, should_measure_scale)
            )

        was_reset = self._start_stamp == stamp
        is_order_confirmed = evidence == -CONCLUSIVE_EVIDENCE
        if evidence > (CLEAR_EVIDENCE if self.fault else FAULT_EVIDENCE):
            cause = SWAPPED if disparity > 0 else NEGATIVE_DISPARITY
            self.fault = self.fault or StereoFault(cause, None if was_reset else self._start_stamp)
        else:
            self.fault = None
            self._was_order_plausible |= is_order_confirmed
        is_corrected = not self.fault and (was_reset or is_order_confirmed)
        self.ended_swap_start = swap_start if is_corrected else None

    def _reset(self, stamp: float, flip_evidence: float = 0.0) -> None:
        self.fault = None
        self._start_stamp: float = stamp
        self._flip_evidence = flip_evidence
        self._was_order_plausible = False
        self._scale_change = ScaleChangeEvidence()

    def _compute_depth_evidence(
        self, disparity: float, swapped_disparity: float, image: Array, matches: RectifiedMatches
    ) -> float:
        """A very small depth suggests swapped cameras, unless the tissue was seen to approach or its shading fits."""
        cost = self._compute_depth_cost(disparity)
        swapped_cost = self._compute_depth_cost(swapped_disparity)
        self._was_order_plausible |= cost + FAULT_EVIDENCE / 2 < swapped_cost
        is_suspect = disparity > swapped_disparity and not self._was_order_plausible
        if not is_suspect or cost <= swapped_cost:
            return min(cost - swapped_cost, 0.0)
        shading_evidence = _compute_shading_evidence(image, matches)
        self._was_order_plausible |= shading_evidence > 2 * MAX_DEPTH_EVIDENCE
        return max(min(cost - swapped_cost, MAX_DEPTH_EVIDENCE) - shading_evidence, 0.0)

    def _compute_depth_cost(self, disparity: float) -> float:
        """Return the negative log prior of the depth, up to a constant."""
        log_ratio = math.log(self._focal_length / disparity / TYPICAL_DEPTH)
        return (log_ratio / (NEAR_LOG_DEVIATION if log_ratio < 0 else FAR_LOG_DEVIATION)) ** 2 / 2


class ScaleChangeEvidence:
    """Tissue that grows in the image is approaching. With swapped cameras, its disparity decreases instead."""

    def __init__(self) -> None:
        self._segment_start: RectifiedMatches | None = None
        self._is_tracked: Array = np.empty(0, bool)
        # Squared residuals as (input order, swapped order): of the finished motion segments, and of the current one.
        self._past_residuals = (0.0, 0.0)
        self._segment_residuals = (0.0, 0.0)

    def discard_segment(self) -> None:
        self._segment_start = None
        self._segment_residuals = (0.0, 0.0)

    def update(self, matches: RectifiedMatches, should_measure: bool) -> float:
        """Return the evidence so far. Without `should_measure`, only record which matches are still tracked."""
        start = self._segment_start
        if start is not None:
            self._is_tracked &= matches.is_tracked
        is_segment_finished = should_measure and (start is None or self._measure_segment(start, matches))
        residual = self._past_residuals[0] + self._segment_residuals[0]
        swapped_residual = self._past_residuals[1] + self._segment_residuals[1]
        if is_segment_finished:
            self._segment_start = matches
            self._is_tracked = np.ones_like(matches.is_tracked)
            self._past_residuals = (SEGMENT_DECAY * residual, SEGMENT_DECAY * swapped_residual)
            self._segment_residuals = (0.0, 0.0)
        return math.log((residual + SCALE_RESIDUAL_NOISE**2) / (swapped_residual + SCALE_RESIDUAL_NOISE**2))

    def _measure_segment(self, start: RectifiedMatches, current: RectifiedMatches) -> bool:
        """Update the current segment's residuals, and return whether the segment is finished."""
        indices = (self._is_tracked & np.isfinite(current.offsets + start.offsets)).nonzero()[0]
        if len(indices) < 2 * MIN_MATCH_COUNT:
            return True
        # Every point is paired with its counterpart in reverse order, which gives baselines in all directions.
        start_points = start.left[indices]
        points = current.left[indices]
        scales = abs(points - points[::-1]) / (abs(start_points - start_points[::-1]) + 1e-9)
        offsets = np.array([current.offsets, current.swapped_offsets, start.offsets, start.swapped_offsets])
        disparities = offsets.real.take(indices, 1)
        disparities += disparities[:, ::-1].copy()
        # One denominator for both orders, so that a zoom, which fits neither, favours neither.
        errors = abs(disparities[:2] - scales * disparities[2:]) / (disparities[2:].mean(0) + 1e-9)
        scale_differences = abs(scales - scales.repeat(2)[: len(indices)])
        *median_errors, deformation = compute_medians(errors[0], errors[1], scale_differences)
        # Deformation weakens the evidence, and the cap keeps one discontinuity from dominating it.
        residual, swapped_residual = (
            min(math.hypot(error, deformation), 2 * MAX_SEGMENT_RESIDUAL) for error in median_errors
        )
        self._segment_residuals = (residual**2, swapped_residual**2)
        return max(residual, swapped_residual) > MAX_SEGMENT_RESIDUAL


def _have_offsets_flipped(previous: RectifiedMatches, current: RectifiedMatches, displacement: float) -> bool:
    """Tissue that crosses the convergence depth also flips its raw offset, but with a much larger `displacement`."""
    indices = current.matched_indices
    nearest = abs(current.left[indices, None] - previous.left[previous.matched_indices]).argmin(1)
    previous_offsets = previous.raw_offsets[previous.matched_indices[nearest]]
    offsets = current.raw_offsets[indices]
    change, flipped_change = compute_medians(abs(offsets - previous_offsets), abs(offsets + previous_offsets))
    return change > max(MIN_FLIP_CHANGE, displacement / 2) and flipped_change < MAX_FLIP_RESIDUAL_RATIO * change


def _compute_shading_evidence(image: Array, matches: RectifiedMatches) -> float:
    """Return the log likelihood ratio, at least 0, of the input order against the swapped order and uniform lighting.

    The light is at the endoscope's tip, so nearer tissue is brighter.
    """
    disparities = np.array([matches.offsets.real, matches.swapped_offsets.real])
    indices = (disparities > MIN_DISPARITY).all(0).nonzero()[0]
    if len(indices) < MIN_SHADING_MATCH_COUNT:
        return 0.0
    width, height = get_image_size(image)
    size = (SHADING_IMAGE_WIDTH, max(SHADING_IMAGE_WIDTH * height // width, 1))
    blurred = cv2.blur(cv2.resize(image, size, interpolation=cv2.INTER_NEAREST), SHADING_BLUR_SIZE)
    columns, rows = (matches.pixels[indices] * size / (width, height)).astype(int).clip(0, np.subtract(size, 1)).T
    # Of the three channels, red varies least between blood, fat and muscle.
    brightness = np.log(blurred[rows, columns, 0] + 1.0)
    residuals = brightness - SHADING_SLOPE * np.vstack([np.log(disparities[:, indices]), np.zeros(len(indices))])

    # Fit and remove the unknown exposure and vignetting.
    design = np.column_stack([np.ones(len(indices)), abs(matches.left[indices]) ** 2])
    residuals = residuals.T - design @ np.linalg.lstsq(design, residuals.T, rcond=None)[0]
    variance, *alternative_variances = np.minimum(residuals**2, MAX_SHADING_RESIDUAL**2).mean(0) + ALBEDO_NOISE**2
    return max(INDEPENDENT_FRACTION * len(indices) / 2 * math.log(min(alternative_variances) / variance), 0.0)
