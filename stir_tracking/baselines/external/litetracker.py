"""LiteTracker, which runs CoTracker3's online weights frame by frame. It uses this package's pixel convention."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stir_tracking.baselines.backends.interfaces import PointTrackerBackend, TrackingSession
from stir_tracking.baselines.external.base import ExternalBackend, to_prediction_arrays
from stir_tracking.baselines.external.cotracker3 import CoTracker3
from stir_tracking.frames import Array, get_image_size

MIN_KEYFRAME_CONFIDENCE = 0.9


class LiteTracker(ExternalBackend, PointTrackerBackend):
    repository = "ImFusionGmbH/lite-tracker"
    module_name = "src.lite_tracker"
    cloned_packages = ("src",)
    weights_url = CoTracker3.weights_url

    def instantiate_network(self) -> nn.Module:
        return self.load_weights(self.module.LiteTracker())

    def start_session(self, pixels: Array) -> TrackingSession:
        return LiteTrackerSession(self, pixels)

    def start_guided_session(self, pixels: Array) -> "GuidedLiteTrackerSession":
        return GuidedLiteTrackerSession(self, pixels)


class LiteTrackerSession:
    def __init__(self, backend: LiteTracker, pixels: Array) -> None:
        self._backend = backend
        self._network = backend.copy_network()
        self._queries = backend.to_query_tensor(pixels)
        self._should_autocast = backend.device != "cpu" and torch.cuda.is_bf16_supported()  # as in its authors' demo

    def __call__(self, images: Sequence[Array]) -> tuple[Array, Array]:
        with self._backend.enter_inference(), torch.autocast("cuda", torch.bfloat16, enabled=self._should_autocast):
            pixels, is_visible, _ = self._network(self._backend.to_video_tensor(images), queries=self._queries)
            return to_prediction_arrays(pixels[0], is_visible[0])


class GuidedLiteTrackerSession(LiteTrackerSession):
    """Adds NCT_TSO's two changes by intercepting `forward_window`, which passes features to the transformer."""

    def __init__(self, backend: LiteTracker, pixels: Array) -> None:
        super().__init__(backend, pixels)
        self._forward_window = type(self._network).forward_window
        self._keyframe_features: list[Tensor] = []
        """Per pyramid level, each point's features on the last refined frame where it had high confidence."""

    def track_image(self, rgb: Array, initial_pixels: Array, should_refine: bool) -> tuple[Array, Array]:
        """Track one image, starting from `initial_pixels` (n, 2). Return pixels (n, 2) and visibility (n,)."""
        network = self._network
        feature_extent = np.subtract(network.model_resolution[::-1], 1) / network.stride
        coordinates = self._backend.to_float_tensor(
            initial_pixels * feature_extent / np.subtract(get_image_size(rgb), 1)
        )
        forward = self._forward_with_keyframe if should_refine else self._forward_window
        network.forward_window = lambda **inputs: forward(network, **inputs | {"coords": coordinates[None, None]})
        pixels, is_visible = self([rgb])
        del network.forward_window
        return pixels[0], is_visible[0]

    def _forward_with_keyframe(self, network: Any, **inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Run a pass without side effects, and use it to initialize a pass with the keyframe's features."""
        trial_inputs = inputs | {name: inputs[name].clone() for name in ("vis", "conf")}
        inputs["coords"] = self._forward_window(copy.copy(network), **trial_inputs)[0] / network.stride
        support_pyramid = self._keyframe_features or inputs["track_feat_support_pyramid"]
        inputs["track_feat_support_pyramid"] = support_pyramid
        pixels, visibility, confidence = self._forward_window(network, **inputs)
        is_confident = (visibility.sigmoid() * confidence.sigmoid() > MIN_KEYFRAME_CONFIDENCE)[0, 0, :, None]
        self._keyframe_features = []
        for level, (feature_map, old_features) in enumerate(zip(inputs["fmaps_pyramid"], support_pyramid, strict=True)):
            coordinates = pixels[:, 0] / network.stride / 2**level
            _, new_features = network.get_track_feat(feature_map, coordinates, network.corr_radius)
            self._keyframe_features.append(torch.where(is_confident, new_features[:, None], old_features))
        return pixels, visibility, confidence
