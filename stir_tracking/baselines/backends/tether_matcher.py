"""tether's matching network as a back end, without tether's tracking logic."""

import cv2
import numpy as np

from stir_tracking.baselines.backends.interfaces import FlowBackend, KeypointBackend
from stir_tracking.baselines.working_resolution import WorkingImage, to_grey
from stir_tracking.frames import Array, get_image_size, rescale_pixels
from stir_tracking.settings import TrackerSettings
from stir_tracking.tracking.tether.arrays import select_vectors, to_device, to_numpy
from stir_tracking.tracking.tether.matcher import FeaturePyramid, compute_working_size
from stir_tracking.tracking.tether.method import create_matcher
from stir_tracking.utils.devices import build_on_device, choose_device

REFINEMENT_STEP_COUNT = 3
MIN_CONFIDENCE = 0.9
MAX_CORNER_COUNT = 300
MIN_CORNER_QUALITY = 0.001
MIN_CORNER_DISTANCE = 12  # pixels


class TetherMatcherBackend(FlowBackend, KeypointBackend):
    def load_model(self) -> None:
        self.device, self._matcher = build_on_device(
            self.options.device,
            choose_device(self.options.device),
            lambda device: (str(device), create_matcher(self.options.weights, device)),
        )

    def propagate_pixels(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, initial_pixels: Array | None = None
    ) -> Array:
        return self._match_pixels(source, target, pixels, pixels if initial_pixels is None else initial_pixels)[0]

    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        grey = source.get_cached(to_grey)
        corners = cv2.goodFeaturesToTrack(grey, MAX_CORNER_COUNT, MIN_CORNER_QUALITY, MIN_CORNER_DISTANCE)
        if corners is None:
            return np.empty((0, 2)), np.empty((0, 2))
        pixels = corners[:, 0].astype(float)
        matches, confidences = self._match_pixels(source, target, pixels, pixels)
        is_confident = confidences > MIN_CONFIDENCE
        return pixels[is_confident], matches[is_confident]

    def _match_pixels(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, initial_pixels: Array
    ) -> tuple[Array, Array]:
        """Return matches (n, 2) and confidences (n,). A global search replaces a local match that fails."""
        source_features = source.get_cached(self._encode_image)
        target_features = target.get_cached(self._encode_image)
        reference = self._matcher.reference
        queries = to_device(reference, rescale_pixels(pixels, source.size, source_features.size))
        initial = to_device(reference, rescale_pixels(initial_pixels, source.size, source_features.size))
        templates = self._matcher.extract_templates(source_features, queries)
        active_mask = templates.indices >= 0
        local_match = target_features.match_templates(templates, initial, active_mask, REFINEMENT_STEP_COUNT)
        is_unmatched = local_match.confidences < 0.5
        candidates = target_features.search_templates(templates, is_unmatched, initial)
        global_match = target_features.match_templates(templates, candidates, is_unmatched, REFINEMENT_STEP_COUNT)
        matches = to_numpy(
            select_vectors(global_match.confidences > MIN_CONFIDENCE, global_match.positions, local_match.positions)
        )
        confidences = np.maximum(to_numpy(local_match.confidences), to_numpy(global_match.confidences))
        return rescale_pixels(matches.astype(float), source_features.size, source.size), confidences

    def _encode_image(self, rgb: Array) -> FeaturePyramid:
        pyramids = self._matcher.create_pyramids(compute_working_size(get_image_size(rgb), TrackerSettings.width), 1)
        self._matcher.encode_images(pyramids, [rgb])
        return pyramids[0]
