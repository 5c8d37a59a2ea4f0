"""Disparity: the same matcher, from the left view to the right, with a check against the epipolar line."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stir_tracking.frames import Array, Size, rescale_pixels
from stir_tracking.geometry.misalignment import PARAMETER_COUNT, compute_row_offsets
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.tracking.method import MAX_DISPARITY, MIN_DISPARITY
from stir_tracking.tracking.tether.arrays import DeviceArray, StructOfArrays, get_namespace, select_best, to_device
from stir_tracking.tracking.tether.matcher import PRECISE_STEP, FeaturePyramid, Templates
from stir_tracking.tracking.tether.motion_field import SampledField
from stir_tracking.tracking.tether.network import STRIDES
from stir_tracking.tracking.tether.supports import SUPPORT_COUNT

MAX_ROW_ERROR = 0.003  # of the width
MISALIGNMENT_STEP = 1e-4  # a smaller change of a parameter is not uploaded
# The confidence to continue the previous frame's disparity, to accept a new one, and to skip the next search.
HOLD_CONFIDENCE = 0.6
ACQUIRE_CONFIDENCE = 0.85
SKIP_SEARCH_CONFIDENCE = 0.97
# From the matcher's squared expected error to a variance along the row, in working pixels.
VARIANCE_SCALE = 1.4
VARIANCE_POWER = 1.5
VARIANCE_FLOOR = 0.002
SMOOTHING_TIME = 0.12  # seconds
# Growth of an unmeasured depth's standard deviation, in fractions of the depth per second.
MIN_DRIFT_RATE = 0.01
UNSUPPORTED_DRIFT_RATE = 0.1


@dataclass
class DepthState(StructOfArrays):
    """A row for each support, and then one for each point."""

    disparity: DeviceArray
    """As `StereoCamera` defines it. Zero until it is first measured."""
    variance: DeviceArray
    """Of the logarithm of disparity."""
    is_measured: DeviceArray
    is_confident: DeviceArray
    """The next frame needs no epipolar search."""
    row_error: DeviceArray
    """Negative without a confident match."""
    right_position: DeviceArray

    @staticmethod
    def create(positions: DeviceArray) -> "DepthState":
        """Return an unknown depth for each of `positions`."""
        zeros = positions[:, 0] * 0
        return DepthState(zeros, zeros + 0, zeros > 0, zeros > 0, zeros - 1, positions * 0)


class TabulatedMap:
    """A smooth 2D map as a bilinear table from `low` to `high`, so that camera geometry can run in a CUDA graph."""

    NODE_COUNT = 97

    def __init__(self, low: Array, high: Array, function: Callable[[Array], Array], reference: DeviceArray) -> None:
        nodes = np.stack(np.meshgrid(*np.linspace(low, high, self.NODE_COUNT).T), -1)
        values = function(nodes.reshape(-1, 2)).reshape(nodes.shape)
        self.bounds = values.min((0, 1)), values.max((0, 1))
        slope_x = np.diff(values, axis=1)
        slope_y = np.diff(values, axis=0)
        coefficients = np.stack([values[:-1, :-1], slope_x[:-1], slope_y[:, :-1], np.diff(slope_x, axis=0)])
        self._coefficients = to_device(reference, coefficients)
        self._low = to_device(reference, low)
        self._scale = to_device(reference, (self.NODE_COUNT - 1) / (high - low))

    def __call__(self, positions: DeviceArray) -> DeviceArray:
        xp = get_namespace(positions)
        coordinates = ((positions - self._low) * self._scale).clip(0, self.NODE_COUNT - 1.001)
        cell = xp.asarray(coordinates, dtype=xp.int64)
        corner, slope_x, slope_y, slope_xy = self._coefficients[:, cell[..., 1], cell[..., 0]]
        fraction = coordinates - cell
        return corner + fraction[..., :1] * slope_x + fraction[..., 1:] * (slope_y + fraction[..., :1] * slope_xy)


class DisparityEstimator:
    """Rectified coordinates here are relative to each camera's principal point, so left minus right is disparity."""

    def __init__(self, right: FeaturePyramid, camera: StereoCamera, size: Size) -> None:
        self._right = right
        reference = right.cell_centres

        def tabulate_rectification(view: PinholeCamera) -> TabulatedMap:
            def rectify(positions: Array) -> Array:
                return view.rectify(rescale_pixels(positions, right.size, size)) - view.centre

            return TabulatedMap(np.array([-8.0, -8.0]), np.array(right.size) + 8.0, rectify, reference)

        def unrectify_right(rectified: Array) -> Array:
            return rescale_pixels(camera.right.unrectify(rectified + camera.right.centre), size, right.size)

        self._rectify_left = tabulate_rectification(camera.left)
        self._rectify_right = tabulate_rectification(camera.right)
        self._unrectify_right = TabulatedMap(*self._rectify_right.bounds, unrectify_right, reference)
        self._rectified_cells = self._rectify_right(right.cell_centres)
        self._x_axis = to_device(reference, [1.0, 0.0])
        self._y_axis = to_device(reference, [0.0, 1.0])
        self._rectified_width = size[0] * camera.focal_length / float(camera.left.matrix[0, 0])
        self._scale = self._rectified_width / right.size[0]  # rectified pixels per working pixel
        self._min_disparity = MIN_DISPARITY * self._rectified_width
        self._max_disparity = MAX_DISPARITY * self._rectified_width
        self._focal_lengths = camera.left.projection.diagonal()[:2].tolist()
        self._host_misalignment = np.zeros(PARAMETER_COUNT)
        self._misalignment = to_device(reference, np.zeros(PARAMETER_COUNT))

    def set_misalignment(self, parameters: Array | None) -> None:
        """Call between frames. Writes in place, because a CUDA graph reads the buffer at its captured address."""
        parameters = np.zeros(PARAMETER_COUNT) if parameters is None else parameters
        if abs(parameters - self._host_misalignment).max() > MISALIGNMENT_STEP * parameters.any():
            self._host_misalignment = parameters.copy()
            self._misalignment[:] = to_device(self._misalignment, parameters)

    def measure_depths(
        self,
        depths: DepthState,
        templates: Templates,
        positions: DeviceArray,
        is_visible: DeviceArray,
        max_iterations: int = 2,
    ) -> None:
        """Update `depths` by matching from the previous disparity and, if that was uncertain, an epipolar search."""
        xp = get_namespace(positions)
        left = self._rectify_left(positions)
        needs_search = is_visible & ~depths.is_confident
        searched = self._right.apply_masked(needs_search, self._search_epipolar_line, templates, left, depths.disparity)
        guesses = xp.stack([depths.disparity, searched])
        focal_x, focal_y = self._focal_lengths
        row_offsets = focal_y * compute_row_offsets(
            self._misalignment, left[:, 0] / focal_x, left[:, 1] / focal_y, guesses / focal_x
        )
        starts = self._unrectify_right(left - guesses[..., None] * self._x_axis - row_offsets[..., None] * self._y_axis)
        active_mask = xp.stack([is_visible & (depths.disparity > 0), needs_search])
        templates = templates._replace(indices=xp.stack([templates.indices] * 2))
        matches = self._right.match_templates(templates, starts, active_mask, max_iterations, PRECISE_STEP)

        offsets = left - self._rectify_right(matches.positions)
        disparity = offsets[..., 0]
        is_continuous = depths.is_measured & (abs(disparity - depths.disparity) < STRIDES[0] * self._scale)
        is_valid = (matches.confidences > ACQUIRE_CONFIDENCE) | (
            is_continuous & (matches.confidences > HOLD_CONFIDENCE)
        )
        is_valid = is_valid & (disparity > self._min_disparity) & (disparity < self._max_disparity)
        is_on_line = abs(offsets[..., 1] - row_offsets) < MAX_ROW_ERROR * self._rectified_width
        # A valid match off the line scores at most 1/3: it reports its row error, but measures nothing.
        scores = matches.confidences * (is_valid * 1.0 + (is_valid & is_on_line) * 2.0) / 3
        score, disparity, variance, row_error, depths.right_position = select_best(
            scores, scores, disparity, matches.variances, abs(offsets[..., 1]), matches.positions
        )

        depths.is_measured = score > 0.5
        depths.is_confident = score > SKIP_SEARCH_CONFIDENCE
        depths.disparity = xp.where(depths.is_measured, disparity, depths.disparity)
        variance = (VARIANCE_SCALE * variance**VARIANCE_POWER + VARIANCE_FLOOR) * self._scale**2
        variance = variance * (1 + self._right.matcher.small_offset_gain / 2)  # the correction amplifies noise
        log_variance = variance / disparity.clip(min=self._min_disparity) ** 2
        depths.variance = xp.where(depths.is_measured, log_variance, depths.variance)
        depths.row_error = xp.where(score > 0, row_error, -1.0)

    def propagate_depths(
        self, depths: DepthState, previous: DepthState, field: SampledField, elapsed: DeviceArray
    ) -> None:
        """Change each unmeasured depth as the nearby supports' depths changed, and smooth the measured ones."""
        xp = get_namespace(elapsed)
        is_continuous = previous.is_measured & depths.is_measured
        log_change = xp.log((depths.disparity + 1e-9) / (previous.disparity + 1e-9)) * is_continuous
        predicted_change = field.interpolate_scalar(log_change[:SUPPORT_COUNT], is_continuous[:SUPPORT_COUNT])

        # An innovation within the noise is smoothed. A real step exceeds the noise, and passes.
        innovation = log_change - predicted_change
        smoothing = is_continuous * xp.exp(elapsed / -SMOOTHING_TIME) * depths.variance
        smoothing = smoothing / (depths.variance + innovation**2 + 1e-12)
        smoothing[:SUPPORT_COUNT] *= 0
        is_known = previous.disparity > 0
        is_propagated = is_known & ~depths.is_measured
        correction = xp.where(is_propagated, predicted_change, -smoothing * innovation).clip(-1, 1)
        disparity = (depths.disparity * xp.exp(correction)).clip(self._min_disparity, self._max_disparity)
        depths.disparity = xp.where(is_known, disparity, depths.disparity)

        sparsity = xp.where(is_continuous[:SUPPORT_COUNT].any(), field.sparsity, 1.0)
        drift_rate = UNSUPPORTED_DRIFT_RATE * sparsity + MIN_DRIFT_RATE
        depths.variance = xp.where(is_propagated, (depths.variance**0.5 + drift_rate * elapsed) ** 2, depths.variance)

    def _search_epipolar_line(self, templates: Templates, left: DeviceArray) -> DeviceArray:
        """Return the disparity of the most similar coarse cell on the epipolar line of each rectified `left` point."""
        disparities, row_errors = (left[:, axis, None] - self._rectified_cells[:, axis] for axis in (0, 1))
        cell_size = STRIDES[-1] * self._scale
        is_in_range = (disparities > -cell_size / 2) & (disparities < self._max_disparity)
        is_on_line = (abs(row_errors) < 0.75 * cell_size) & is_in_range
        best_cells = (self._right.compute_similarity(templates) + 3 * is_on_line).argmax(1)
        return left[:, 0] - self._rectified_cells[best_cells, 0]
