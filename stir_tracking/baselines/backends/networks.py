"""Pretrained flow, stereo and keypoint networks. Each imports its optional package only when it is built."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stir_tracking.baselines.backends.interfaces import Backend, DenseFlowBackend, KeypointBackend, StereoBackend
from stir_tracking.baselines.working_resolution import WorkingImage, sample_bilinear
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, get_image_size
from stir_tracking.utils.checkpoints import open_checkpoint
from stir_tracking.utils.devices import choose_device

PTLFLOW_MODELS = {
    "gmflow": ("gmflow", "sintel"),
    "sea_raft": ("sea_raft_m", "spring"),
    "waft": ("waft_dav2_a1", "tar-c-t"),
}
"""ptlflow's model and checkpoint names, by back end."""
RAFT_STEREO_ITERATION_COUNT = 32
ALIKED_KEYPOINT_COUNT = 2048
SUPERPOINT_REPOSITORY = "ETH-CVG/lightglue_superpoint"
ROMA_MIN_CERTAINTY = 0.5
ROMA_GRID_SPACING = 16


class PretrainedBackend(Backend):
    download_hint = "allow access to its model hub, or pass a file as BACK_END=FILE"
    cloned_packages: tuple[str, ...] = ()
    """The packages that it imports from a clone of its authors' repository."""

    @classmethod
    def find_cloned_files(cls) -> list[Path]:
        directories = [directory for name in cls.cloned_packages for directory in find_package_directories(name)]
        return [path for directory in directories for path in directory.rglob("*.py")]

    def load_model(self) -> None:
        self.device = str(choose_device(self.options.device, needs_triton=False))
        self.network: Any = self.build_network().eval().requires_grad_(False).to(self.device)

    def build_network(self) -> nn.Module:
        """Return the network with its trained weights, or raise. It never has random weights."""
        raise NotImplementedError

    def to_padded_tensor(self, rgb: Array, multiple: int = 1) -> Tensor:
        """Return (1, 3, height, width) from 0 to 1, padded at the bottom and right to a multiple of `multiple`."""
        tensor = torch.from_numpy(rgb).to(self.device).permute(2, 0, 1)[None] / 255
        return F.pad(tensor, (0, -rgb.shape[1] % multiple, 0, -rgb.shape[0] % multiple), "replicate")


class TorchvisionRaft(PretrainedBackend, DenseFlowBackend):
    min_image_side = 128

    def build_network(self) -> nn.Module:
        from torchvision.models import optical_flow

        is_small = self.options.name == "raft_small"
        factory = optical_flow.raft_small if is_small else optical_flow.raft_large
        if not self.options.weights:
            return factory(weights="C_T_V1", progress=False)  # the authors' weights, converted
        network = factory()
        with open_checkpoint(
            Path(self.options.weights), f"weights for {self.options.name}", "use torchvision's"
        ) as weights:
            if is_small and next(iter(weights)).startswith("module."):
                # The authors' raft-small.pth has the same layers in the same order, under other names.
                weights = dict(zip(network.state_dict(), weights.values(), strict=True))
            network.load_state_dict(weights)
        return network

    @torch.inference_mode()
    def compute_field(self, source: Array, target: Array) -> Array:
        pair = (2 * self.to_padded_tensor(rgb, 8) - 1 for rgb in (source, target))
        return _crop_flow(self.network(*pair, num_flow_updates=self.options.iteration_count)[-1], source)


class PtlflowNetwork(PretrainedBackend, DenseFlowBackend):
    min_image_side = 128

    def build_network(self) -> nn.Module:
        import ptlflow

        model_name, checkpoint_name = PTLFLOW_MODELS[self.options.name]
        network = ptlflow.get_model(model_name, None if self.options.weights else checkpoint_name)
        if self.options.weights:
            with open_checkpoint(
                Path(self.options.weights), f"a checkpoint of {model_name}", "use ptlflow's"
            ) as checkpoint:
                network.load_state_dict(checkpoint["state_dict"])
        return network

    @torch.inference_mode()
    def compute_field(self, source: Array, target: Array) -> Array:
        bgr_pair = torch.stack([self.to_padded_tensor(source), self.to_padded_tensor(target)], 1).flip(2)
        return _crop_flow(self.network({"images": bgr_pair})["flows"][0], source)


class RaftStereo(PretrainedBackend, StereoBackend):
    min_image_side = 128
    cloned_packages = ("core",)
    download_hint = "download iraftstereo_rvc.pth as RAFT-Stereo's README describes, and pass it as raft_stereo=FILE"

    def build_network(self) -> nn.Module:
        try:
            from core.raft_stereo import RAFTStereo
        except ModuleNotFoundError as error:
            if str(error.name).partition(".")[0] not in self.cloned_packages:
                raise
            raise StirError(
                "raft_stereo needs its authors' code: clone github.com/princeton-vl/RAFT-Stereo onto PYTHONPATH"
            ) from error
        if not self.options.weights:
            raise FileNotFoundError("it has no model hub")
        sizes = {"hidden_dims": [128] * 3, "corr_levels": 4, "corr_radius": 4, "n_downsample": 2, "n_gru_layers": 3}
        flags = dict.fromkeys(["shared_backbone", "slow_fast_gru", "mixed_precision"], False)
        network = RAFTStereo(Namespace(context_norm="instance", corr_implementation="reg", **sizes, **flags))
        with open_checkpoint(Path(self.options.weights), "RAFT-Stereo's weights", "use iraftstereo_rvc.pth") as weights:
            network.load_state_dict({name.removeprefix("module."): tensor for name, tensor in weights.items()})
        return network

    @torch.inference_mode()
    def compute_disparities(self, left: WorkingImage, right: WorkingImage, pixels: Array) -> Array:
        pair = (255 * self.to_padded_tensor(image.rgb, 32) for image in (left, right))
        _, flow = self.network(*pair, iters=RAFT_STEREO_ITERATION_COUNT, test_mode=True)
        return -sample_bilinear(_crop_flow(flow, left.rgb)[..., 0], pixels)


class AlikedMatcher(PretrainedBackend, KeypointBackend):
    """ALIKED with LightGlue."""

    download_hint = "allow access to its model hub, or copy ~/.cache/torch from a machine that has access"

    def build_network(self) -> nn.Module:
        from kornia.feature import ALIKED, LightGlue

        if self.options.weights:
            raise FileNotFoundError("kornia accepts no weights file")
        try:
            return nn.ModuleList([ALIKED.from_pretrained(max_num_keypoints=ALIKED_KEYPOINT_COUNT), LightGlue("aliked")])
        except RuntimeError as error:  # kornia raises this for a failed download
            raise OSError(str(error)) from error

    @torch.inference_mode()
    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        source_features = source.get_cached(self._detect_features)
        target_features = target.get_cached(self._detect_features)
        pairs = self.network[1]({"image0": source_features, "image1": target_features})["matches"][0]
        return (
            to_float64_array(source_features["keypoints"][0, pairs[:, 0]]),
            to_float64_array(target_features["keypoints"][0, pairs[:, 1]]),
        )

    def _detect_features(self, rgb: Array) -> dict[str, Tensor]:
        (features,) = self.network[0](self.to_padded_tensor(rgb))
        size = torch.tensor([get_image_size(rgb)], device=self.device)
        return {"keypoints": features.keypoints[None], "descriptors": features.descriptors[None], "image_size": size}


class SuperPointMatcher(PretrainedBackend, KeypointBackend):
    """SuperPoint with LightGlue. Its weights are for non-commercial use only."""

    download_hint = f"allow access to {SUPERPOINT_REPOSITORY} on Hugging Face, or pass a copy as superpoint=DIRECTORY"

    def build_network(self) -> nn.Module:
        from transformers import LightGlueForKeypointMatching

        network, loading_info = LightGlueForKeypointMatching.from_pretrained(
            self.options.weights or SUPERPOINT_REPOSITORY, use_safetensors=True, output_loading_info=True
        )
        if loading_info["missing_keys"]:
            raise FileNotFoundError("some layers are missing")
        return network

    @torch.inference_mode()
    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        pair = torch.stack([self.to_padded_tensor(image.rgb, 8) for image in (source, target)], 1)
        output = self.network(pair.mean(2, keepdim=True).expand_as(pair))
        source_pixels, target_pixels = output.keypoints[0] * pair.new_tensor(pair.shape[:2:-1])
        target_indices = output.matches[0, 0].long()
        is_matched = (target_indices >= 0) & (output.mask[0, 0] > 0)
        return to_float64_array(source_pixels[is_matched]), to_float64_array(target_pixels[target_indices[is_matched]])


class RomaMatcher(PretrainedBackend, KeypointBackend):
    """RoMa's dense matches, sampled on a grid."""

    def build_network(self) -> nn.Module:
        from romatch import roma_outdoor

        options = {"device": torch.device(self.device), "symmetric": False, "use_custom_corr": False}
        if not self.options.weights:
            return roma_outdoor(**options)
        with open_checkpoint(Path(self.options.weights), "RoMa's weights", "use roma_outdoor.pth") as weights:
            return roma_outdoor(weights=weights, **options)

    @torch.inference_mode()
    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        from PIL.Image import fromarray

        outputs = self.network.match(fromarray(source.rgb), fromarray(target.rgb), device=self.device)
        warp, certainty = (output[0, ::ROMA_GRID_SPACING, ::ROMA_GRID_SPACING] for output in outputs)
        pixels = (to_float64_array(warp[certainty > ROMA_MIN_CERTAINTY]) + 1) * np.tile(source.size, 2) / 2 - 0.5
        return pixels[:, :2], pixels[:, 2:]


def find_package_directories(package: str) -> list[Path]:
    """Return the directories of a top-level package, without importing it."""
    spec = find_spec(package)
    return list(map(Path, spec.submodule_search_locations or ())) if spec else []


def to_float64_array(tensor: Tensor) -> Array:
    return tensor.cpu().double().numpy()


def _crop_flow(flow: Tensor, rgb: Array) -> Array:
    """Convert padded `flow` (1, channels, height, width) to a channels-last array of the size of `rgb`."""
    return flow[0, :, : rgb.shape[0], : rgb.shape[1]].permute(1, 2, 0).float().cpu().numpy()
