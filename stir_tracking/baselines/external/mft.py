"""MFT's RAFT, which also predicts occlusion and variance, and its authors' dense tracker on that network."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stir_tracking.baselines.backends.interfaces import DenseFlowBackend, PointTrackerBackend, TrackingSession
from stir_tracking.baselines.backends.networks import find_package_directories
from stir_tracking.baselines.external.base import ExternalBackend
from stir_tracking.baselines.working_resolution import WorkingImage
from stir_tracking.frames import Array

FRAME_GAPS = [np.inf, 1, 2, 4, 8, 16, 32]
CHAIN_OCCLUSION_THRESHOLD = 0.02
MAX_VISIBLE_OCCLUSION = 0.5
CHECKPOINT_PATH = "checkpoints/raft-things-sintel-kubric-splitted-occlusion-uncertainty-non-occluded-base-sintel.pth"


def _find_cloned_weights() -> list[Path]:
    paths = [directory.parent / CHECKPOINT_PATH for directory in find_package_directories("MFT")]
    return [path for path in paths if path.is_file()]


class _MftNetwork(ExternalBackend):
    """Replaces the authors' wrapper, which needs a GPU."""

    repository = "serycjon/MFT"
    module_name = "MFT.raft"
    cloned_packages = ("MFT",)
    weights_url = f"https://github.com/serycjon/MFT/raw/HEAD/{CHECKPOINT_PATH}"
    min_image_side = 128

    @classmethod
    def find_cloned_files(cls) -> list[Path]:
        return super().find_cloned_files() + _find_cloned_weights()

    @property
    def weights_path(self) -> Path:
        cloned_paths = [] if self.options.weights else _find_cloned_weights()
        return cloned_paths[0] if cloned_paths else super().weights_path

    def instantiate_network(self) -> nn.Module:
        config = Namespace(occlusion_module="separate_with_uncertainty", small=False, mixed_precision=False)
        return self.load_weights(self.module.RAFT(config))

    def run_network(self, source: Array, target: Array) -> tuple[Tensor, Tensor, Tensor]:
        """Return the flow, occlusion probability and variance between two RGB images, as (channels, height, width)."""
        pair = self.to_video_tensor([source, target])
        padder = self.module.InputPadder(pair.shape)
        outputs = self.network(*padder.pad(pair[:1], pair[1:]), iters=self.options.iteration_count, test_mode=True)
        flow, logits, log_variance = (padder.unpad(outputs[name][0]) for name in ("flow", "occlusion", "uncertainty"))
        return flow, logits.softmax(0)[1:], log_variance.exp()


class MftRaft(_MftNetwork, DenseFlowBackend):
    max_visible_occlusion = MAX_VISIBLE_OCCLUSION

    def compute_field(self, source: Array, target: Array) -> Array:
        with self.enter_inference():
            return torch.cat(self.run_network(source, target)).permute(1, 2, 0).cpu().numpy()

    def propagate_with_uncertainty(
        self, source: WorkingImage, target: WorkingImage, pixels: Array
    ) -> tuple[Array, Array, Array]:
        samples = self.sample_field(source, target, pixels)
        return pixels + samples[:, :2], samples[:, 2], samples[:, 3]


class MftOriginal(_MftNetwork, PointTrackerBackend):
    def instantiate_network(self) -> nn.Module:
        self._tracker_class = self.import_cloned_module("MFT.MFT").MFT
        self._sample_result = self.import_cloned_module("MFT.point_tracking").convert_to_point_tracking
        return super().instantiate_network()

    def start_session(self, pixels: Array) -> TrackingSession:
        config = Namespace(
            flow_config=Namespace(of_class=lambda _: self),
            deltas=FRAME_GAPS,
            occlusion_threshold=CHAIN_OCCLUSION_THRESHOLD,
            timers_enabled=False,
            cache_delta_infinity=False,
        )
        tracker = self._tracker_class(config)
        tracker.device = self.device
        queries = torch.tensor(pixels, dtype=torch.float32)
        process_image = tracker.init

        def track_images(images: Sequence[Array]) -> tuple[Array, Array]:
            nonlocal process_image
            with self.enter_inference():
                tracked, occlusions = self._sample_result(process_image(images[0]).result, queries)
            process_image = tracker.track
            return tracked[None].astype(float), occlusions[None] <= MAX_VISIBLE_OCCLUSION

        return track_images

    def compute_flow(self, source: Array, target: Array, **_: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """The callback of the authors' tracker, which passes on the session's RGB images unchanged."""
        flow, occlusion, variance = self.run_network(source, target)
        return flow, {"occlusion": occlusion, "sigma": variance.sqrt()}
