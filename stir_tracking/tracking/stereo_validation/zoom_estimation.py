"""Measures the zoom between two stereo views of the same tissue, from the change of its triangulated shape.

A zoom Z multiplies the image and the raw shift between the cameras, but not the offset between their principal points.
The disparity that the true focal length requires is therefore `disparity + (Z - 1) * offset`. Lengths are fractions
of the image width. Zooms, magnifications and size changes are natural logarithms.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracking.method import MIN_DISPARITY
from stir_tracking.tracking.stereo_validation.matches import RectifiedMatches, compute_medians

MIN_ZOOM_MATCH_COUNT = 10
MAX_ITERATIONS = 3
MIN_SENSITIVITY = 0.15  # offset over disparity, below which the size does not show a zoom
# The tolerance on the size. Tissue can dilate, but only gradually, and not without deforming.
MIN_SIZE_CHANGE = 0.015
NOISE_FACTOR = 3.0  # times the deformation
DILATION_FACTOR = 10.0  # times the deformation
MAX_DILATION_RATE = 0.35  # per second
MAX_DILATION = 0.35
DISPARITY_BIAS = 0.01  # that a valid calibration may have without any row error
MIN_HEIGHT_CORRELATION = 0.85
MIN_MAGNIFICATION = 0.25
MAGNIFICATION_NOISE = 0.05
MAX_ADVANCE_RATE = 3.0  # magnification per second: 200 mm/s at a depth of 70 mm


class ZoomMeasurement(NamedTuple):
    zoom: float
    tolerance: float
    """How far the tissue's deformation and the calibration's error can have moved `zoom`."""
    deformation: float
    """Half the interquartile range of the size changes, after the zoom is removed."""


@dataclass(eq=False)
class ZoomEstimator:
    """Compares later views with one reference view, which was taken at `stamp` with `zoom`."""

    focal_length: float
    stamp: float
    zoom: float
    _last_magnification: float = 0.0
    _last_change: float = 0.0
    _last_age: float = 0.0

    @property
    def measured_at(self) -> float:
        return self.stamp + self._last_age

    def measure(
        self, reference: RectifiedMatches, current: RectifiedMatches, mask: Array, stamp: float
    ) -> ZoomMeasurement | None:
        """`mask` selects rows that are the same tissue in both views. None if too few of them have stereo matches."""
        indices = (mask & np.isfinite(reference.offsets + current.offsets)).nonzero()[0]
        if (count := len(indices)) < MIN_ZOOM_MATCH_COUNT:
            return None
        left, rectified_offsets, raw_offsets = (
            np.array([[view.left, view.offsets, view.raw_offsets] for view in (reference, current)])
            .take(indices, 2)
            .swapaxes(0, 1)
        )
        disparities = rectified_offsets.real
        offsets = (rectified_offsets - raw_offsets).real
        pair_indices = (np.arange(count) + np.array([[count // 2], [count // 3], [count // 5]])) % count
        (offset,) = compute_medians(offsets[1])
        factors = np.full((2, 1), math.exp(self.zoom))  # of the reference view, and of the current one
        age = stamp - self.stamp
        elapsed = age - self._last_age
        self._last_age = age

        for iteration in range(MAX_ITERATIONS):
            corrected = np.maximum(disparities + (factors - 1) * offsets, MIN_DISPARITY)
            ratio, deformation = _compare_sizes(left / corrected, self.focal_length * factors / corrected, pair_indices)
            reference_disparity, disparity = compute_medians(*corrected)
            sensitivity = abs(offset) * factors.item(1) / disparity
            if iteration == 0 and sensitivity < MIN_SENSITIVITY:
                zoom, tolerance = self._measure_from_heights(left, corrected, pair_indices, elapsed)
                return ZoomMeasurement(zoom, tolerance, deformation)
            factors[1] = max(factors.item(1) + (ratio - 1) * disparity / offset, 0.1)
            if abs(ratio - 1) < 2 * MIN_SIZE_CHANGE:
                break

        dilation = min(MAX_DILATION_RATE * age, MAX_DILATION)
        size_change = min(NOISE_FACTOR * deformation + dilation, DILATION_FACTOR * deformation) + MIN_SIZE_CHANGE
        bias = DISPARITY_BIAS * abs(factors.item(0) / reference_disparity - factors.item(1) / disparity)
        zoom = math.log(factors.item(1))
        # Since the last measurement there has been less time to dilate, so a small step shows too.
        step = zoom - self.zoom - self._last_change
        self._last_change = zoom - self.zoom
        max_step = MAX_DILATION_RATE * elapsed + deformation + MIN_SIZE_CHANGE
        if abs(step) * sensitivity > max_step + bias:
            size_change = min(size_change, max_step)
        return ZoomMeasurement(zoom, (size_change + bias) / sensitivity, deformation)

    def _measure_from_heights(
        self, left: Array, disparities: Array, pair_indices: Array, elapsed: float
    ) -> tuple[float, float]:
        """Return the zoom and its tolerance for equal principal points, where a zoom keeps sizes but reduces heights.

        The deviation of the disparities from a plane grows by the image's magnification under a zoom, and by its
        square when the camera advances.
        """
        magnification = math.log(_compare_sizes(left, 0 * disparities, pair_indices)[0])
        max_advance = MAX_ADVANCE_RATE * elapsed
        is_too_fast = abs(magnification - self._last_magnification) > max(max_advance, 2 * MAGNIFICATION_NOISE)
        self._last_magnification = magnification
        if abs(magnification) < MIN_MAGNIFICATION and not is_too_fast:
            return self.zoom + magnification / 2, abs(magnification) / 2 + MAGNIFICATION_NOISE  # none, or all of it

        before, after = map(_remove_plane, left, disparities)
        before_norm, after_norm = (float(np.linalg.norm(heights)) + 1e-12 for heights in (before, after))
        is_zoom = is_too_fast
        is_correlated = before @ after > MIN_HEIGHT_CORRELATION * before_norm * after_norm
        if abs(magnification) >= MIN_MAGNIFICATION and is_correlated:
            flattening = 2 * magnification - math.log(after_norm / before_norm)
            is_zoom = abs(flattening - magnification) < abs(flattening) / (1 if is_too_fast else 2)
        return (self.zoom + magnification, abs(magnification) / 3) if is_zoom else (self.zoom, math.inf)


def _compare_sizes(lateral: Array, depths: Array, pair_indices: Array) -> tuple[float, float]:
    """Return the median ratio of the second view's distances to the first's, and half the IQR of its logarithm."""
    distances = (
        np.hypot(abs(lateral[:, None] - lateral[:, pair_indices]), depths[:, None] - depths[:, pair_indices]) + 1e-9
    )
    ratios = np.sort(distances[1] / distances[0], axis=None)
    lower, median, upper = (ratios.item(quartile * len(ratios) // 4) for quartile in (1, 2, 3))
    return median, math.log(upper / lower) / 2


def _remove_plane(positions: Array, values: Array) -> Array:
    design = np.column_stack([positions.real, positions.imag, np.ones(len(values))])
    return values - design @ np.linalg.lstsq(design, values, rcond=None)[0]
