"""In the style of SENDD: match keypoints, and interpolate depth and 3D flow at the points from the nearest ones."""

import numpy as np
from scipy.spatial import KDTree

from stir_tracking.baselines.strategy import StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingFrame
from stir_tracking.frames import Array

NEIGHBOUR_COUNT = 8
MAX_KEYPOINT_DISTANCE = 100.0  # pixels
DISTANCE_SCALE = 10.0  # pixels
RESIDUAL_SCALE = 1.0  # pixels


class Sendd(StereoStrategy):
    """3D flow is represented as image flow and a change of disparity."""

    def initialize(self, frame: WorkingFrame) -> None:
        self._previous_image = frame.left
        self._previous_stereo = self._match_stereo(frame)
        self.set_disparities(_interpolate_values(*self._previous_stereo, self.pixels)[:, 0])

    def update(self, frame: WorkingFrame) -> None:
        sources, targets = self.backends.keypoints.match_keypoints(self._previous_image, frame.left)
        stereo = self._match_stereo(frame)
        keypoint_changes = _interpolate_values(*stereo, targets) - _interpolate_values(*self._previous_stereo, sources)
        disparity_changes = _interpolate_values(sources, keypoint_changes, self.pixels)[:, 0]
        flow = _interpolate_values(sources, targets - sources, self.pixels)
        self.pixels = self.pixels + np.nan_to_num(flow)
        self.is_visible = np.isfinite(flow[:, 0])
        # After a frame without depth, the disparity is reinitialized from the stereo matches.
        measured = _interpolate_values(*stereo, self.pixels)[:, 0]
        propagated = np.where(self.is_visible_3d, self.disparities + disparity_changes, np.nan)
        self.set_disparities(np.where(propagated > 0, propagated, measured))
        self._previous_image = frame.left
        self._previous_stereo = stereo

    def _match_stereo(self, frame: WorkingFrame) -> tuple[Array, Array]:
        """Return the left pixels (n, 2) and disparities (n, 1) of the keypoints that match across the views."""
        if not (self.camera and frame.right):
            return np.empty((0, 2)), np.empty((0, 1))
        left_pixels, right_pixels = self.backends.keypoints.match_keypoints(frame.left, frame.right)
        disparities, is_on_line = self.camera.compute_disparities(left_pixels, right_pixels)
        return left_pixels[is_on_line], disparities[is_on_line, None]


def _interpolate_values(keypoints: Array, values: Array, queries: Array) -> Array:
    """Interpolate `values` (n, channels) of `keypoints` (n, 2) at `queries` (m, 2). NaN without a keypoint nearby.

    A neighbour's weight falls with its distance, and with its value's deviation from the neighbours' median.
    """
    is_valid = np.isfinite(values[:, 0])
    if is_valid.sum() < NEIGHBOUR_COUNT:
        return np.full((len(queries), values.shape[1]), np.nan)
    distances, neighbours = KDTree(keypoints[is_valid]).query(queries, NEIGHBOUR_COUNT)
    neighbour_values = values[is_valid][neighbours]
    squared_residuals = np.square(neighbour_values - np.median(neighbour_values, 1, keepdims=True)).sum(2)
    weights = 1 / ((distances**2 + DISTANCE_SCALE**2) * (squared_residuals + RESIDUAL_SCALE**2) ** 2)
    mean = (weights[..., None] * neighbour_values).sum(1) / weights.sum(1, keepdims=True)
    return np.where(distances[:, :1] < MAX_KEYPOINT_DISTANCE, mean, np.nan)
