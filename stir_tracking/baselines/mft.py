"""MFT and MoriLabNU's variant: chain flow over several frame gaps, and select the unoccluded chain of least variance.

MFT's network, `mft_raft`, predicts occlusion and variance. With other flow, both come from the forward-backward error.
"""

from collections import deque
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.baselines.strategy import MonoStrategy
from stir_tracking.baselines.working_resolution import WorkingImage
from stir_tracking.frames import Array


class FlowChainEnd(NamedTuple):
    """The points on one image, with the occlusion probability and variance accumulated along their flow chains."""

    image: WorkingImage
    pixels: Array
    occlusions: Array
    variances: Array


class Mft(MonoStrategy):
    frame_gaps: tuple[int, ...] = (1, 2, 4, 8, 16, 32)
    """Flow from the first frame is used in addition to these."""
    occlusion_threshold = 0.02

    def initialize(self, image: WorkingImage) -> None:
        self._first = FlowChainEnd(image, self.pixels, *np.zeros((2, len(self.pixels))))
        self._recent = deque[FlowChainEnd](maxlen=max(self.frame_gaps))

    def update(self, image: WorkingImage) -> None:
        sources = [self._first, *(self._recent[-gap] for gap in self.frame_gaps if gap <= len(self._recent))]
        chains = [self._extend_chain(source, image) for source in sources]
        pixels, occlusions, variances = map(np.array, zip(*chains, strict=True))
        # Where every chain is occluded, argmin selects the one from the first frame.
        best_chains = np.where(occlusions <= self.occlusion_threshold, variances, np.inf).argmin(0)
        selection = best_chains, np.arange(len(self.pixels))
        self._recent.append(FlowChainEnd(image, pixels[selection], occlusions[selection], variances[selection]))
        self.pixels = pixels[selection]
        max_occlusion = max(self.occlusion_threshold, self.backends.flow.max_visible_occlusion)
        self.is_visible = occlusions[selection] <= max_occlusion

    def _extend_chain(self, source: FlowChainEnd, image: WorkingImage) -> tuple[Array, Array, Array]:
        flow = self.backends.flow
        pixels, occlusions, variances = flow.propagate_with_uncertainty(source.image, image, source.pixels)
        occlusions = np.where(image.contains_pixels(pixels), occlusions, 1)
        return pixels, np.maximum(source.occlusions, occlusions), source.variances + variances


class MoriLab(Mft):
    frame_gaps = (*Mft.frame_gaps, 64)
    occlusion_threshold = 0.05

    def initialize(self, image: WorkingImage) -> None:
        super().initialize(image.get_cached(equalize_contrast))

    def update(self, image: WorkingImage) -> None:
        super().update(image.get_cached(equalize_contrast))


def equalize_contrast(rgb: Array) -> WorkingImage:
    """Apply CLAHE to the HSV value channel."""
    hsv = cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL)
    hsv[..., 2] = cv2.createCLAHE(2.0, (8, 8)).apply(hsv[..., 2])
    return WorkingImage(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL))
