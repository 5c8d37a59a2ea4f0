"""The baselines of the STIR dataset paper: CSRT, and chained RAFT flow with or without stereo matching."""

import cv2
import numpy as np

from stir_tracking.baselines.strategy import MonoStrategy, StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingFrame, WorkingImage
from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.optional_dependencies import OPENCV_REQUIREMENT, format_install_command

CSRT_BOX_SIDE = 29


class Csrt(MonoStrategy):
    """One OpenCV CSRT tracker per point, with default parameters."""

    def initialize(self, image: WorkingImage) -> None:
        if not hasattr(cv2, "TrackerCSRT"):
            raise StirError(f"csrt needs OpenCV's contrib modules: run {format_install_command(OPENCV_REQUIREMENT)}")
        if min(image.size) < CSRT_BOX_SIDE:
            raise StirError(f"csrt needs at least {2 * CSRT_BOX_SIDE} pixels per side: choose another `tracker`")
        corners = np.maximum(self.pixels - CSRT_BOX_SIDE // 2, 0).astype(int)
        sides = np.minimum(CSRT_BOX_SIDE, image.size - corners)
        self._trackers = [cv2.TrackerCSRT.create() for _ in corners]
        for tracker, box in zip(self._trackers, np.hstack([corners, sides]).tolist(), strict=True):
            tracker.init(image.get_cached(_to_bgr), box)
        # Boxes have integer coordinates, and one at the image border is not centred on its point.
        self._offsets = self.pixels - (corners + sides // 2)

    def update(self, image: WorkingImage) -> None:
        results = [tracker.update(image.get_cached(_to_bgr)) for tracker in self._trackers]
        self.is_visible, boxes = map(np.array, zip(*results, strict=True))
        self.pixels = np.where(self.is_visible[:, None], self._offsets + boxes[:, :2] + boxes[:, 2:] // 2, self.pixels)


class FlowChain(MonoStrategy):
    """Accumulates frame-to-frame flow, without occlusion handling."""

    def initialize(self, image: WorkingImage) -> None:
        self._previous_image = image

    def update(self, image: WorkingImage) -> None:
        self.pixels = self.backends.flow.propagate_pixels(self._previous_image, image, self.pixels)
        self._previous_image = image


class FlowChainWithStereo(StereoStrategy):
    """`FlowChain` in the left view, with depth from each stereo pair."""

    def initialize(self, frame: WorkingFrame) -> None:
        self._chain = FlowChain(self.backends, frame.left, self.pixels)
        self._update_disparities(frame)

    def update(self, frame: WorkingFrame) -> None:
        self._chain.update(frame.left)
        self.pixels = self._chain.pixels
        self._update_disparities(frame)

    def _update_disparities(self, frame: WorkingFrame) -> None:
        disparities = np.full(len(self.pixels), np.nan)
        if self.camera and frame.right:
            left, right = self.camera.rectify_images(frame)
            disparities = self.backends.stereo.compute_disparities(left, right, self.camera.rectify_pixels(self.pixels))
            disparities = self.camera.mask_invalid(disparities * self.camera.disparity_scale)
        self.set_disparities(disparities)


def _to_bgr(rgb: Array) -> Array:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
