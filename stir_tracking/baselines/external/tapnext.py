"""TAPNext in PyTorch, through its authors' wrapper for TAPNext++, which takes BGR images."""

from collections.abc import Sequence

import torch
from torch import nn

from stir_tracking.baselines.backends.interfaces import PointTrackerBackend, TrackingSession
from stir_tracking.baselines.external.base import ExternalBackend
from stir_tracking.frames import Array
from stir_tracking.utils.checkpoints import report_checkpoint_errors

DEFAULT_RESOLUTION = 256
RESOLUTION_BY_FILE_STEM = {"tapnextpp_512": 512}
"""Only the file name identifies weights that were trained on larger frames."""
PIXEL_CENTRE = 0.5  # of the first pixel, in TAPNext's coordinates


class TapNext(ExternalBackend, PointTrackerBackend):
    repository = "google-deepmind/tapnet"
    module_name = "tapnet.tapnextpp.votsp2026.model"
    cloned_packages = ("tapnet",)
    weights_url = "https://storage.googleapis.com/dm-tapnet/tapnext/bootstapnext_ckpt.npz"

    def instantiate_network(self) -> nn.Module:
        device = torch.device(self.device)
        path = self.weights_path
        with report_checkpoint_errors(*self.checkpoint_arguments):
            if path.suffix.lower() != ".npz":
                resolution = RESOLUTION_BY_FILE_STEM.get(path.stem, DEFAULT_RESOLUTION)
                # This loader unpickles tensors only.
                return self.module.TAPNextPP.from_checkpoint(path, device, input_resolution=resolution)
            utilities = self.import_cloned_module("tapnet.tapnext.tapnext_torch_utils")
            network = self.module.tapnext_torch.TAPNext((DEFAULT_RESOLUTION, DEFAULT_RESOLUTION))
            return self.module.TAPNextPP(utilities.restore_model_from_jax_checkpoint(network, path), device)

    def start_session(self, pixels: Array) -> TrackingSession:
        state = None

        def track_images(images: Sequence[Array]) -> tuple[Array, Array]:
            nonlocal state
            with self.enter_inference():
                queries = pixels + PIXEL_CENTRE if state is None else None
                tracked, is_visible, state = self.network.track_frame(images[0][..., ::-1], queries, state)
                return tracked[None].astype(float) - PIXEL_CENTRE, is_visible[None]

        return track_images
