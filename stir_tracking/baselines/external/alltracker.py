"""AllTracker: dense flow from the first frame to a window of frames, sampled at the points.

Its authors' entry points take a complete video, and need a GPU. This calls the two steps that they consist of.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stir_tracking.baselines.backends.interfaces import PointTrackerBackend, TrackingSession
from stir_tracking.baselines.external.base import ExternalBackend, to_prediction_arrays
from stir_tracking.frames import Array, get_image_size

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = np.array([0.229, 0.224, 0.225])[:, None, None]
ITERATION_COUNT = 4
MIN_VISIBILITY_SCORE = 0.6  # visibility times confidence, as in its authors' evaluation


class AllTracker(ExternalBackend, PointTrackerBackend):
    repository = "aharley/alltracker"
    module_name = "nets.alltracker"
    cloned_packages = ("nets", "utils")
    weights_url = "https://huggingface.co/aharley/alltracker/resolve/main/alltracker.pth"
    window_length = 16
    stride = 8
    min_image_side = 193  # its pyramid halves an eighth of the frame five times, after padding to a multiple of 64

    def instantiate_network(self) -> nn.Module:
        # init_weights would download an encoder, which the weights file then overwrites.
        return self.load_weights(self.module.Net(self.window_length, init_weights=False))

    def start_session(self, pixels: Array) -> TrackingSession:
        return _AllTrackerSession(self, pixels)


class _AllTrackerSession:
    def __init__(self, backend: AllTracker, queries: Array) -> None:
        self._backend = backend
        self._queries = queries
        self._first_features: Tensor | None = None
        self._overlap: list[Tensor] = []
        """The features, coarse flow and coarse visibility of the frames that the next window overlaps."""

    def __call__(self, images: Sequence[Array]) -> tuple[Array, Array]:
        backend = self._backend
        with backend.enter_inference():
            video = backend.to_video_tensor(images) / 255
            video = (video - backend.to_float_tensor(IMAGENET_MEAN)) / backend.to_float_tensor(IMAGENET_STD)
            padder = backend.module.InputPadder(video.shape)
            padded = padder.pad(video.contiguous())[0]
            # The only effect of is_training here is that the frames stay on their device.
            features = backend.network.get_fmaps(padded, 1, len(images), None, is_training=True)
            if self._first_features is None:
                self._first_features = features[:1]
                overlap_length = 0
                flow = visibility = torch.zeros_like(features[:1, :2])
            else:
                overlap_features, flow, visibility = self._overlap
                overlap_length = len(overlap_features)
                features = torch.cat([overlap_features, features])
            features, flow, visibility = map(self._pad_window, (features, flow, visibility))
            flows, visibilities, flow, visibility, _ = backend.network.forward_window(
                self._first_features, features[None], visibility, iters=ITERATION_COUNT, flows8=flow
            )
            self._overlap = [tensor[backend.stride :] for tensor in (features, flow, visibility)]
            fields = torch.cat([flows[-1], visibilities[-1].sigmoid()], 1)[overlap_length:][: len(images)]
            samples = self._sample_fields(padder.unpad(fields), np.array(get_image_size(images[0])))
            scores = samples[..., 2] * samples[..., 3]
            displacements, is_visible = to_prediction_arrays(samples[..., :2], scores >= MIN_VISIBILITY_SCORE)
        return self._queries + displacements, is_visible

    def _pad_window(self, frames: Tensor) -> Tensor:
        """Repeat the last frame up to the window length."""
        return frames[torch.arange(self._backend.window_length).clamp(max=len(frames) - 1)]

    def _sample_fields(self, fields: Tensor, size: Array) -> Tensor:
        """Return `fields` at the queries, as (frames, n, channels)."""
        grid = self._backend.to_float_tensor(2 * self._queries / (size - 1) - 1).expand(len(fields), 1, -1, -1)
        return F.grid_sample(fields, grid, padding_mode="border", align_corners=True)[:, :, 0].transpose(1, 2)
