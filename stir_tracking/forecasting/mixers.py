"""Mixers: small networks that predict each future step as a weighted sum of recent displacements.

Their features are only lengths, as fractions of the image width, and angles. So they are equivariant to translation
and rotation. The attribute names of submodules are keys in stored weights.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stir_tracking.forecasting.forecasters import Forecast, Forecaster
from stir_tracking.frames import Array, Size
from stir_tracking.utils.checkpoints import open_checkpoint, save_checkpoint

HISTORY_LENGTH = 5
HORIZON = 15
PATH_TIMES = (-4.0, -3.0, -2.0, -1.0, -0.6, -0.4, -0.2, 0.0)
"""In steps. The current velocity is the most informative, so the last step is sampled more densely."""


class Mixer(nn.Module):
    """Returns points (n, HORIZON, 2) and their standard deviation per axis (n, HORIZON), in image widths."""

    file_format: ClassVar[str]
    bundled_weights_path: ClassVar[Path]
    """The file that is bundled with the package."""

    def save_weights(self, path: Path) -> None:
        save_checkpoint(path, {"format": self.file_format, "weights": self.state_dict()})

    @classmethod
    def from_checkpoint(cls, checkpoint: dict[str, Any]) -> Self:
        mixer = cls()
        mixer.load_state_dict(checkpoint["weights"])
        return mixer

    @classmethod
    def load_bundled(cls) -> Self:
        with open_checkpoint(cls.bundled_weights_path, "a forecaster") as checkpoint:
            return cls.from_checkpoint(checkpoint)


class HistoryMixer(Mixer):
    """The network of the `default` forecaster."""

    file_format = "stir_tracking forecaster 2"
    bundled_weights_path = Path(__file__).with_name("forecaster.pt")

    def __init__(self) -> None:
        super().__init__()
        self.mix = _MixingNetwork(
            basis_count=4, direction_count=7, vector_count=12, extra_feature_count=HISTORY_LENGTH, min_length=1e-3
        )

    def forward(self, history: Tensor) -> tuple[Tensor, Tensor]:
        """`history` is (n, HISTORY_LENGTH, 2). Any row but the last may be NaN."""
        filled = _interpolate_gaps(history)
        # Higher-order differences distinguish noise from motion.
        vectors = [*(filled.diff(order, 1) for order in range(1, HISTORY_LENGTH)), filled[:, -1:] - filled[:, [0, 2]]]
        return self.mix(history[:, -1:], torch.cat(vectors, 1), history[..., 0].isnan())


class PathMixer(Mixer):
    """The network of `warp`. It fuses a tracked path with the history, either of which may be wrong."""

    file_format = "stir_tracking warp 1"
    bundled_weights_path = Path(__file__).with_name("warp.pt")

    def __init__(self) -> None:
        super().__init__()
        extra_count = 2 * HISTORY_LENGTH + 1
        self.mix = _MixingNetwork(
            basis_count=12, direction_count=12, vector_count=25, extra_feature_count=extra_count, min_length=5e-4
        )

    def forward(self, history: Tensor, path: Tensor, frames_per_step: Tensor) -> tuple[Tensor, Tensor]:
        """`path` is sampled at PATH_TIMES, and NaN before the first frame. `history` needs one known row within it."""
        times = path.new_tensor(PATH_TIMES)
        path_at_steps = path[:, times % 1 == 0]
        offset = (history - path_at_steps).nanmean(1, keepdim=True)
        residuals = history - path_at_steps - offset
        velocities = path.diff(dim=1) / times.diff()[:, None]
        residual_changes = _interpolate_gaps(residuals).diff(dim=1)
        vectors = [velocities, residuals, velocities.diff(dim=1), residual_changes, history.diff(2, 1)]
        extra_features = [residuals[..., 0].isnan(), path_at_steps[..., 0].isnan(), 2 / frames_per_step[:, None]]
        return self.mix(path[:, -1:] + offset, torch.cat(vectors, 1).nan_to_num(), torch.cat(extra_features, 1))


class HistoryMixerV1(Mixer):
    """The network that release 0.1.0 trained, kept so that users' files of it load."""

    file_format = "stir_tracking forecaster 1"

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2 * HISTORY_LENGTH**2 + HISTORY_LENGTH + 1, 128),
            nn.GELU(),
            nn.Linear(128, 128),
            nn.GELU(),
            nn.Linear(128, HORIZON * (HISTORY_LENGTH + 1)),
        )

    def forward(self, history: Tensor) -> tuple[Tensor, Tensor]:
        is_known = history[..., 0].isfinite()
        last_point = history[:, -1:]
        offsets = (history - last_point).nan_to_num()
        scale = offsets.flatten(1).norm(dim=1, keepdim=True) + 1e-4
        normalized = offsets / scale[..., None]
        distances = (normalized[:, None] - normalized[:, :, None]).norm(dim=-1)
        features = [(normalized @ normalized.mT).flatten(1), distances.flatten(1), is_known, scale.log() / 2 + 2]
        output = self.layers(torch.cat(features, 1)).view(-1, HORIZON, HISTORY_LENGTH + 1)
        return last_point + output[..., :-1] @ offsets, output[..., -1].exp() * scale.sqrt() / 4


class _MixingNetwork(nn.Module):
    """An MLP that outputs weights for the first `basis_count` of `vector_count` 2D vectors.

    Its features are the lengths of all vectors, and the cosines between the first `direction_count`. A vector much
    shorter than `min_length` has no direction.
    """

    def __init__(
        self, basis_count: int, direction_count: int, vector_count: int, extra_feature_count: int, min_length: float
    ) -> None:
        super().__init__()
        self._basis_count = basis_count
        self._direction_count = direction_count
        self._min_length = min_length
        self._pair_indices = torch.triu_indices(direction_count, direction_count, 1)
        feature_count = vector_count + self._pair_indices.shape[1] + extra_feature_count
        width = 112
        self.hidden = nn.ModuleList(nn.Linear(input_width, width) for input_width in (feature_count, width, width))
        self.out = nn.Linear(width, HORIZON * (basis_count + 1))
        nn.init.zeros_(self.out.weight)
        nn.init.zeros_(self.out.bias)

    def forward(self, origin: Tensor, vectors: Tensor, extra_features: Tensor) -> tuple[Tensor, Tensor]:
        lengths = (vectors.square().sum(-1) + self._min_length**2).sqrt()
        directions = (vectors / lengths[..., None])[:, : self._direction_count]
        cosines = (directions @ directions.mT)[(..., *self._pair_indices)]
        features = torch.cat([(lengths / 0.01).log(), cosines, extra_features], 1)
        for layer in self.hidden:
            features = F.silu(layer(features))
        weights, log_sigmas = self.out(features).view(len(features), HORIZON, -1).cumsum(1).tensor_split([-1], -1)
        return origin + weights @ vectors[:, : self._basis_count], 0.03 * (0.3 * log_sigmas[..., 0]).exp()


def _interpolate_gaps(rows: Tensor) -> Tensor:
    """Fill the NaN rows of (n, HISTORY_LENGTH, 2) linearly. The first and last known rows are extended outwards."""
    is_known = rows[..., 0].isfinite()
    indices = torch.arange(HISTORY_LENGTH)
    lower = indices.where(is_known, -1).cummax(1).values
    upper = indices.where(is_known, HISTORY_LENGTH).flip(1).cummin(1).values.flip(1)
    lower = lower.where(lower >= 0, upper)
    upper = upper.where(upper < HISTORY_LENGTH, lower)
    fractions = (indices - lower) / (upper - lower).clamp(min=1)
    lower_rows = rows.take_along_dim(lower[..., None], 1)
    upper_rows = rows.take_along_dim(upper[..., None], 1)
    return torch.lerp(lower_rows, upper_rows, fractions[..., None])


class MixerForecaster(Forecaster):
    """The `default` forecaster: a mixer on the last HISTORY_LENGTH points."""

    def __init__(self, mixer: Mixer) -> None:
        self._mixer = mixer.requires_grad_(False)

    def forecast_batch(self, histories: Array, step_offsets: Array, size: Size) -> tuple[Array, Array]:
        """Return pixels and variances at `step_offsets` after `histories` (n, rows, 2), whose last rows are known."""
        last_points = histories[:, -1:]
        inputs = torch.tensor((get_recent_rows(histories) - last_points) / size[0], dtype=torch.float32)
        offsets, variances = convert_to_pixels(self._mixer(inputs), step_offsets, size)
        return last_points + offsets, variances

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        step_offsets = len(history) - known_rows[-1] + np.arange(steps)
        (pixels,), (variances,) = self.forecast_batch(history[None, : known_rows[-1] + 1], step_offsets, size)
        return Forecast(pixels, variances)


def get_recent_rows(histories: Array) -> Array:
    """Return the last rows (n, HISTORY_LENGTH, 2). A shorter history is padded with NaN at the start."""
    return np.concatenate([np.full((len(histories), HISTORY_LENGTH, 2), np.nan), histories], 1)[:, -HISTORY_LENGTH:]


def convert_to_pixels(output: tuple[Tensor, Tensor], step_offsets: Array, size: Size) -> tuple[Array, Array]:
    """Return a mixer's `output` at `step_offsets` as pixels and variances.

    Beyond HORIZON steps the point is held, and its variance grows linearly.
    """
    points, sigmas = output
    indices = np.minimum(step_offsets, HORIZON) - 1
    variances = np.maximum.accumulate(sigmas.double().numpy() * size[0], 1) ** 2
    return points.double().numpy()[:, indices] * size[0], variances[:, indices] * np.maximum(step_offsets / HORIZON, 1)
