"""The matcher in plain torch, on any device. It computes inactive rows too, so that its shapes are fixed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import DeviceArray
from stir_tracking.tracking.tether.matcher import (
    COLOUR_BLUR_SIDE,
    TEXTURE_BLUR_SIDE,
    FeaturePyramid,
    Matcher,
    RowFunction,
    Templates,
)
from stir_tracking.tracking.tether.network import (
    CHANNELS,
    STRIDES,
    TEMPLATE_SIDE,
    ConvBlock,
    TetherNetwork,
    VolumeEmbedding,
    compute_volumes,
    normalize_illumination,
    sample_windows,
)

TEMPLATE_SHAPE = (TEMPLATE_SIDE**2, sum(CHANNELS))
LEVEL_CHANNELS = [slice(end - count, end) for end, count in zip(accumulate(CHANNELS), CHANNELS, strict=True)]


class FusedConvBlock(nn.Module):
    """`ConvBlock` as one kernel, with the batch norm folded into its weights."""

    def __init__(self, block: ConvBlock) -> None:
        super().__init__()
        self.conv = fuse_conv_bn_eval(block.conv, block.norm)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        if not x.is_cuda:
            return F.relu(self.conv(x) if skip is None else self.conv(x) + skip)
        arguments = self.conv.bias, list(self.conv.stride), [1, 1], [1, 1], 1
        if skip is None:
            return torch.cudnn_convolution_relu(x, self.conv.weight, *arguments)
        return torch.cudnn_convolution_add_relu(x, self.conv.weight, skip, 1, *arguments)


class FoldedEmbedding(nn.Module):
    """`VolumeEmbedding` with its weights centred once."""

    def __init__(self, embedding: VolumeEmbedding) -> None:
        super().__init__()
        self.weight = nn.Parameter(embedding.compute_centred_weight())
        self.bias = embedding.bias

    def forward(self, volumes: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, volumes, self.weight)


def fuse_network(network: TetherNetwork, device: torch.device, dtype: torch.dtype) -> TetherNetwork:
    """Rewrite `network` in place for inference on `device`."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, ConvBlock):
                setattr(parent, name, FusedConvBlock(child))
            elif isinstance(child, VolumeEmbedding):
                setattr(parent, name, FoldedEmbedding(child))
    for module in (network.encoder, network.head):  # the per-point network stays in 32 bits
        module.to(dtype)
    return network.to(device, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]


class TorchMatcher(Matcher):
    def __init__(self, network: TetherNetwork, device: torch.device) -> None:
        super().__init__()
        self.reference = torch.zeros(0, device=device)
        self.dtype = torch.half if device.type == "cuda" else torch.float
        self.network = fuse_network(network, device, self.dtype)

    def create_pyramids(self, size: Size, count: int) -> list["TorchPyramid"]:
        return [TorchPyramid(self, size) for _ in range(count)]

    def encode_images(self, pyramids: Sequence[Any], images: Sequence[DeviceArray]) -> None:
        """Encode both views as one batch."""
        tensors = [torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image for image in images]
        batch = torch.stack([tensor.to(self.reference.device) for tensor in tensors]).permute(0, 3, 1, 2).to(self.dtype)
        batch = F.interpolate(batch, pyramids[0].size[::-1], mode="bilinear", antialias=True).round_()
        planar = batch.to(torch.float32, memory_format=torch.contiguous_format)
        maps = self.network.encoder(normalize_illumination(planar).to(self.dtype, memory_format=torch.channels_last))
        norms = [torch.linalg.vector_norm(level, dim=1, keepdim=True).clamp_(min=1e-4) for level in maps]
        half_size = F.avg_pool2d(planar, 2)
        smoothed, blurred = (
            F.avg_pool2d(half_size, side, 1, side // 2, count_include_pad=False).round_().permute(0, 2, 3, 1)
            for side in (COLOUR_BLUR_SIDE, TEXTURE_BLUR_SIDE)
        )
        for index, pyramid in enumerate(pyramids[: len(batch)]):
            for level, norm, output in zip(maps, norms, pyramid.maps, strict=True):
                torch.div(level[index, None], norm[index, None], out=output)
            pyramid.set_image(batch[index].permute(1, 2, 0).to(torch.uint8), smoothed[index], blurred[index])

    def run_module(self, name: str, *inputs: Tensor) -> Sequence[Tensor]:
        return self.network.run_module(name, *inputs)

    def create_template_table(self, slot_count: int, type_count: int) -> Tensor:
        return self.reference.new_zeros(slot_count, type_count, *TEMPLATE_SHAPE, dtype=self.dtype)

    def compute_dot_products(self, first: Tensor, second: Tensor) -> Array:
        return (first @ second.T).float().cpu().numpy()


class TorchPyramid(FeaturePyramid):
    def __init__(self, matcher: TorchMatcher, size: Size) -> None:
        super().__init__(matcher, size)
        self._matcher = matcher
        self.shapes = [
            (1, channels, size[1] // stride, size[0] // stride)
            for channels, stride in zip(CHANNELS, STRIDES, strict=True)
        ]
        self.maps = [matcher.reference.new_zeros(shape, dtype=matcher.dtype) for shape in self.shapes]

    def create_snapshot(self) -> FeaturePyramid:
        (snapshot,) = self._matcher.create_pyramids(self.size, 1)
        for output, level in zip(snapshot.maps, self.maps, strict=True):
            output.copy_(level)
        snapshot.image = self.image
        snapshot._texture_mask = self._texture_mask.clone()
        return snapshot

    def sample_templates(self, table: Tensor, positions: Tensor, write_mask: Tensor) -> None:
        templates = torch.cat(sample_windows(self.maps, self.clamp_positions(positions)[None], TEMPLATE_SIDE), -1)[0]
        table.copy_(torch.where(write_mask[..., None, None], templates[:, None], table))

    def blend_templates(self, table: Tensor, target_type: int, source_type: int, rates: Tensor) -> None:
        table[:, target_type].lerp_(table[:, source_type], rates[:, None, None].to(table.dtype))

    def _sample_smoothed(self, coordinates: Tensor) -> Tensor:
        grid = (4 * coordinates + 2) / (self.last_pixel + 1) - 1
        image = self._smoothed.permute(2, 0, 1)[None]
        samples = F.grid_sample(image, grid.reshape(1, 1, -1, 2), padding_mode="border", align_corners=False)
        return samples[0, :, 0].T.reshape(*coordinates.shape[:-1], 3)

    def get_coarse_features(self) -> Tensor:
        return self.maps[-1][0].permute(1, 2, 0).clone(memory_format=torch.contiguous_format).flatten(0, 1)

    def compute_similarity(self, templates: Templates) -> Tensor:
        centres = templates.table.flatten(0, 1)[:, TEMPLATE_SHAPE[0] // 2, LEVEL_CHANNELS[-1]]
        return centres[templates.indices] @ self.get_coarse_features().T

    def apply_masked(
        self, active_mask: Tensor, function: RowFunction, templates: Templates, positions: Tensor, default: Tensor
    ) -> Tensor:
        mask = active_mask if default.ndim == 1 else active_mask[:, None]
        return torch.where(mask, function(templates, positions), default)

    def _run_head(self, templates: Templates, positions: Tensor) -> Tensor:
        return self._matcher.network.head(self._compute_volumes(templates, positions))

    def _compute_volumes(self, templates: Templates, positions: Tensor) -> Tensor:
        levels = templates.table.flatten(0, 1)[templates.indices][None].split(CHANNELS, -1)
        return compute_volumes(levels, self.maps, positions[None])
