"""Track-On2 and Track-On-R. They resize frames themselves."""

from collections.abc import Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from stir_tracking.baselines.backends.interfaces import PointTrackerBackend, TrackingSession
from stir_tracking.baselines.external.base import ExternalBackend, to_prediction_arrays
from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.optional_dependencies import format_install_command
from stir_tracking.utils.checkpoints import open_checkpoint

ENCODER_MODULE = "model.vit_adapter.dinov3_adapter.dinov3_vit_adapter"
PIXEL_CENTRE = 0.5  # of the first pixel, in Track-On's coordinates
SUPPORT_GRID_SIDE = 20  # its authors' demo tracks a grid of support points in addition to the queries


class TrackOn(ExternalBackend, PointTrackerBackend):
    repository = "gorkaydemir/track_on"
    module_name = "model.trackon_predictor"
    cloned_packages = ("model", "utils", "dataset")
    weights_url = "https://huggingface.co/gorkaydemir/track_on_r/resolve/main/track_on_r.pt"

    def instantiate_network(self) -> nn.Module:
        encoder_module = self.import_cloned_module(ENCODER_MODULE)
        offline_loader = SimpleNamespace(from_pretrained=_load_cached_encoder)
        # The file is first verified to hold only tensors. The authors' loader then reads it again, and accepts no
        # missing layers except the encoder's.
        with patch.object(encoder_module, "AutoModel", offline_loader), open_checkpoint(*self.checkpoint_arguments):
            return self.module.Predictor(checkpoint_path=str(self.weights_path))

    def start_session(self, pixels: Array) -> TrackingSession:
        predictor = self.copy_network()

        def track_images(images: Sequence[Array]) -> tuple[Array, Array]:
            with self.enter_inference():
                frame = self.to_video_tensor(images)
                queries = None
                if not predictor.t:
                    grid = self.module.get_points_on_a_grid(SUPPORT_GRID_SIDE, frame.shape[2:], self.device)[0]
                    queries = torch.cat([self.to_float_tensor(pixels + PIXEL_CENTRE), grid])
                outputs = predictor.forward_frame(frame, queries)
                tracked, is_visible = (output[None, : len(pixels)] for output in outputs)
                return to_prediction_arrays(tracked - PIXEL_CENTRE, is_visible)

        return track_images


def _load_cached_encoder(name: str, **_: Any) -> nn.Module:
    """Load DINOv3 from local files only. The authors' call contacts Hugging Face on every start."""
    try:
        encoder, loading_info = import_module("transformers").AutoModel.from_pretrained(
            name, local_files_only=True, use_safetensors=True, output_loading_info=True
        )
    except OSError:
        loading_info = None
    if loading_info is None or loading_info["missing_keys"]:
        raise StirError(
            f"track_on also needs DINOv3's weights: request access at https://huggingface.co/{name}, "
            f"and run `hf download {name}`"
        )
    if not hasattr(encoder, "layer"):
        raise StirError(
            f"track_on needs an earlier transformers: run {format_install_command('transformers>=4.56,<5')}"
        )
    return encoder
