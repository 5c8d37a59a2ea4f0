"""CCG_DGIST: flow propagates the points, and keypoint matches against keyframes validate and reinitialize them."""

from collections import deque

import cv2
import numpy as np
from scipy.spatial import KDTree

from stir_tracking.baselines.strategy import MonoStrategy
from stir_tracking.baselines.working_resolution import WorkingImage
from stir_tracking.frames import Array

KEYFRAME_INTERVAL = 3  # frames
MAX_KEYFRAME_COUNT = 15
REFRESH_INTERVAL = 15  # frames
MAX_DISCREPANCY = 4.0  # pixels between the flow's and the keypoints' estimate; 8 at STIR's full size
NEIGHBOUR_COUNT = 16
MIN_INLIER_COUNT = 6
RANSAC_THRESHOLD = 2.0  # pixels


class CcgDgist(MonoStrategy):
    """A point that is not visible does not move until it is reinitialized."""

    def initialize(self, image: WorkingImage) -> None:
        self._previous_image = image
        self._update_count = 0
        self._keyframes = deque([(image, self.pixels)], MAX_KEYFRAME_COUNT)

    def update(self, image: WorkingImage) -> None:
        self._update_count += 1
        flow_pixels = self.backends.flow.propagate_pixels(self._previous_image, image, self.pixels)
        self._previous_image = image
        keypoint_pixels = self._propagate_by_keypoints(*self._keyframes[-1], image)
        is_inconsistent = np.linalg.norm(keypoint_pixels - flow_pixels, axis=1) > MAX_DISCREPANCY
        self.is_visible = self.is_visible & ~is_inconsistent
        self.pixels = np.where(self.is_visible[:, None], flow_pixels, self.pixels)
        if self._update_count % KEYFRAME_INTERVAL == 0:
            self._reinitialize_points(image, ~self.is_visible | (self._update_count % REFRESH_INTERVAL == 0))
            self._keyframes.append((image, np.where(self.is_visible[:, None], self.pixels, np.nan)))

    def _reinitialize_points(self, image: WorkingImage, active_mask: Array) -> None:
        """Set the points of `active_mask` to the median of the keyframes' estimates."""
        if not active_mask.any():
            return
        estimates = np.array([self._propagate_by_keypoints(*entry, image, active_mask) for entry in self._keyframes])
        has_estimate = np.isfinite(estimates[..., 0]).any(0)
        self.pixels[has_estimate] = np.nanmedian(estimates[:, has_estimate], 0)
        self.is_visible = self.is_visible | has_estimate

    def _propagate_by_keypoints(
        self, keyframe: WorkingImage, pixels: Array, image: WorkingImage, active_mask: Array | bool = True
    ) -> Array:
        """Map `pixels` of `keyframe` to `image` by a robust affine fit to the nearest matches. NaN if that fails."""
        sources, targets = self.backends.keypoints.match_keypoints(keyframe, image)
        propagated = np.full_like(pixels, np.nan)
        if len(sources) < NEIGHBOUR_COUNT:
            return propagated
        indices = np.flatnonzero(np.isfinite(pixels[:, 0]) & active_mask)
        _, neighbourhoods = KDTree(sources).query(pixels[indices], NEIGHBOUR_COUNT)
        for index, neighbours in zip(indices, neighbourhoods, strict=True):
            affine, inliers = cv2.estimateAffine2D(
                sources[neighbours], targets[neighbours], ransacReprojThreshold=RANSAC_THRESHOLD
            )
            if affine is not None and inliers.sum() >= MIN_INLIER_COUNT:
                propagated[index] = affine @ [*pixels[index], 1]
        return propagated
