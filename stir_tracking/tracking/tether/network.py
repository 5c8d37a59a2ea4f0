"""tether's network, and its matcher: an image encoder, and a head that locates a template within a search window."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stir_tracking.tracking.tether.arrays import DeviceArray, get_namespace
from stir_tracking.tracking.tether.point_network import (
    MATCH_EMBEDDING_SIZE,
    AttentionRefinement,
    MatchFusion,
    ResidualMlp,
    SupportAttention,
)
from stir_tracking.utils.checkpoints import open_checkpoint

WEIGHTS_PATH = Path(__file__).with_name("tether.pt")
MATCHER_COMPLEMENT_PATH = Path(__file__).with_name("matcher_complement.pt")
STRIDES = (2, 4, 8, 16)
CHANNELS = (16, 32, 64, 96)
SIDE_MULTIPLE = 32
TEMPLATE_SIDE = 5  # cells
SEARCH_SIDE = 7
VOLUME_SIZE = TEMPLATE_SIDE**2 * SEARCH_SIDE**2
PADDED_VOLUME_SIZE = VOLUME_SIZE + -VOLUME_SIZE % 16  # tensor cores need aligned rows
HEAD_OUTPUT_SIZE = 4 + MATCH_EMBEDDING_SIZE
DARK_LEVEL = 12  # of 255; below it, colour is mostly noise
MID_LOG_BRIGHTNESS = 4.3
READ_MARGIN = 2.0  # pixels outside the image at which a window may be centred
MAP_PADDING = 5  # cells of zeros around a map, enough for a search window at READ_MARGIN

# Illumination normalization.
BLOCK_SIZE = 8  # pixels
MEAN_WINDOW = 5  # blocks
CONTRAST_GAIN = 12
MAX_CONTRAST = 2
BRIGHTNESS_FLOOR = 0.18 * 255
MEAN_WEIGHT = 0.5 / 255
INPUT_OFFSET = 0.2


class ConvBlock(nn.Module):
    """Convolution, batch norm, an optional skip connection and ReLU."""

    def __init__(self, input_channels: int, output_channels: int, stride: int = 1) -> None:
        super().__init__()
        # A 4x4 kernel at stride 2 keeps feature cells centred on the pixels that they cover.
        self.conv = nn.Conv2d(input_channels, output_channels, 2 + stride, stride, 1, bias=False)
        self.norm = nn.BatchNorm2d(output_channels)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x = self.norm(self.conv(x))
        return F.relu(x if skip is None else x + skip)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = ConvBlock(channels, channels)
        self.second = ConvBlock(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(self.first(x), x)


def normalize_illumination(images: Tensor) -> Tensor:
    """Map RGB (N, 3, H, W) from 0 to 255 to the encoder's input. Dividing by the local mean cancels the lighting."""
    mean = F.avg_pool2d(F.avg_pool2d(images, BLOCK_SIZE), MEAN_WINDOW, 1, MEAN_WINDOW // 2, count_include_pad=False)
    mean = F.interpolate(mean, scale_factor=BLOCK_SIZE, mode="bilinear")
    contrast = (images - mean).div_(mean.sum(1, keepdim=True).add_(BRIGHTNESS_FLOOR)).mul_(CONTRAST_GAIN)
    return contrast.clamp_(-MAX_CONTRAST, MAX_CONTRAST).add_(mean, alpha=MEAN_WEIGHT).sub_(INPUT_OFFSET)


class PyramidEncoder(nn.Module):
    """Maps normalized images to a feature map at each of `STRIDES`. The features are not yet of unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            [
                ConvBlock(3, 16, 2),
                nn.Sequential(ConvBlock(16, 32, 2), ConvBlock(32, 32)),
                nn.Sequential(ConvBlock(32, 64, 2), ResidualBlock(64)),
                nn.Sequential(ConvBlock(64, 96, 2), ResidualBlock(96)),
                nn.Sequential(ConvBlock(96, 128, 2), ResidualBlock(128)),
            ]
        )
        self.lateral = nn.ModuleList(nn.Conv2d(channels, channels, 1) for channels in CHANNELS)
        self.down = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for coarse, fine in [(64, 32), (96, 64), (128, 96)])

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [x := stage(x) for stage in self.stages]
        coarse_to_fine = []
        for level in (3, 2, 1):
            context = F.interpolate(self.down[level - 1](x), scale_factor=2, mode="bilinear")
            x = self.lateral[level](maps[level]) + context
            coarse_to_fine.append(x)
        return [self.lateral[0](maps[0]), *reversed(coarse_to_fine)]


def sample_windows(maps: Sequence[Tensor], positions: Tensor, side: int) -> list[Tensor]:
    """Sample bilinearly around `positions` (images, points, 2): per level, (images, points, side**2, channels)."""
    offsets = torch.cartesian_prod(*[torch.arange(side, device=positions.device) - side // 2] * 2).flip(1)
    windows = []
    for level, stride in zip(maps, STRIDES, strict=True):
        x, y = ((positions[:, :, None] + 0.5) / stride + offsets).unbind(-1)
        grid = torch.stack([2 * x / level.shape[3] - 1, 2 * y / level.shape[2] - 1], -1)
        windows.append(F.grid_sample(level, grid, align_corners=False).permute(0, 2, 3, 1))
    return windows


def compute_volumes(templates: Sequence[Tensor], maps: Sequence[Tensor], positions: Tensor) -> Tensor:
    """Correlate every template cell with every search window cell: (levels, matches, PADDED_VOLUME_SIZE)."""
    pairs = zip(templates, sample_windows(maps, positions, SEARCH_SIDE), strict=True)
    volumes = torch.stack([(template @ window.mT).reshape(-1, VOLUME_SIZE) for template, window in pairs])
    return F.pad(volumes, (0, PADDED_VOLUME_SIZE - VOLUME_SIZE))


class VolumeEmbedding(nn.Module):
    """Maps each correlation volume to a vector that does not depend on the volume's mean."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(len(STRIDES), VOLUME_SIZE, 128) * VOLUME_SIZE**-0.5)
        self.bias = nn.Parameter(torch.zeros(len(STRIDES), 1, 128))

    def compute_centred_weight(self) -> Tensor:
        """Centring the weights equals centring every volume."""
        padding = (0, 0, 0, PADDED_VOLUME_SIZE - VOLUME_SIZE)
        return F.pad(2 * (self.weight - self.weight.mean(1, keepdim=True)), padding)

    def forward(self, volumes: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, volumes, self.compute_centred_weight())


class MatchHead(nn.Module):
    """Maps volumes to rows of: the encoded x and y offset, the log error, the visibility logit, an embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = VolumeEmbedding()
        self.enter = nn.Sequential(nn.GELU(), nn.Linear(128 * len(STRIDES), 256))
        self.blocks = nn.ModuleList(ResidualMlp() for _ in range(2))
        self.out = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, HEAD_OUTPUT_SIZE))

    def forward(self, volumes: Tensor) -> Tensor:
        x = self.enter(self.embed(volumes).transpose(0, 1).flatten(1))
        for block in self.blocks:
            x = block(x)
        return self.out(x).float()


def decode_offsets(outputs: DeviceArray) -> DeviceArray:
    """Return the offsets (..., 2) in pixels from `MatchHead`'s outputs. The sinh scale is finest near zero."""
    return 2 * get_namespace(outputs).sinh(outputs[..., :2].clip(-4.5, 4.5))


def compute_colour_features(rgb: DeviceArray) -> DeviceArray:
    """Map RGB (..., 3) from 0 to 255 to log red over green, log blue over green, and log brightness.

    The encoder normalizes colour away, but colour is what distinguishes a jaw from the tissue behind it.
    """
    xp = get_namespace(rgb)
    logs = xp.log(rgb + DARK_LEVEL)
    return xp.concatenate([2 * (logs[..., ::2] - logs[..., 1:2]), logs.mean(-1)[..., None] - MID_LOG_BRIGHTNESS], -1)


class TetherNetwork(nn.Module):
    """All of tether's weights: the matcher (`encoder` and `head`), and the per-point network."""

    POINT_MODULES = ("attention", "refinement", "fusion")

    def __init__(self) -> None:
        super().__init__()
        self.encoder = PyramidEncoder()
        self.head = MatchHead()
        self.attention = SupportAttention()
        self.refinement = AttentionRefinement()
        self.fusion = MatchFusion()

    @classmethod
    def load(cls, path: str | Path = "") -> "TetherNetwork":
        """Return the network for inference, with the weights at `path`, or by default the shipped ones."""
        network = cls()
        with open_checkpoint(Path(path or WEIGHTS_PATH), "a matcher") as weights:
            has_point_network = any(key.startswith("fusion.") for key in weights)
            network.load_state_dict(weights if has_point_network else _add_point_network(weights))
        return network.eval().requires_grad_(False)

    def run_module(self, name: str, *inputs: Tensor) -> Sequence[Tensor]:
        return self.get_submodule(name)(*inputs)


def _add_point_network(matcher_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Migrate weights that contain only a matcher, with a per-point network that was trained for such matchers."""
    weights = torch.load(MATCHER_COMPLEMENT_PATH, weights_only=True)
    for key in ("head.out.1.weight", "head.out.1.bias"):  # the complement has the rows of the match embedding
        weights[key] = torch.cat([matcher_weights[key].float(), weights[key].float()])
    return matcher_weights | weights
