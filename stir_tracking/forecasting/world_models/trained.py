"""Builds and saves world models, and runs a trained one as a forecaster."""

import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch
from torch import Tensor

from stir_tracking.forecasting.forecasters import Forecast, Forecaster, compute_step_indices
from stir_tracking.forecasting.mixers import get_recent_rows
from stir_tracking.forecasting.world_models.sizes import CONTEXT_LENGTH, FUTURE_LENGTH, WORLD_MODELS, WorldModelSizes
from stir_tracking.frames import Array, Size, get_image_size
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.utils.checkpoints import save_checkpoint
from stir_tracking.utils.devices import choose_device

if TYPE_CHECKING:
    from stir_tracking.forecasting.world_models.base import WorldModel

FILE_FORMAT = "stir_tracking world model 1"


def build_world_model(name: str, sizes: WorldModelSizes, is_joint: bool) -> "WorldModel":
    """Return the model `name` of WORLD_MODELS, with random weights."""
    try:
        return pkgutil.resolve_name(f"{__package__}.{WORLD_MODELS[name].class_path}")(sizes, is_joint)
    except ModuleNotFoundError as error:
        raise make_missing_module_error(name, error, "world") from error


def save_world_model(path: Path, name: str, model: "WorldModel") -> None:
    metadata = {"format": FILE_FORMAT, "kind": name, "sizes": model.sizes._asdict(), "joint": model.is_joint}
    save_checkpoint(path, metadata | {"weights": model.state_dict()})


def resize_for_model(image: Array, sizes: WorldModelSizes) -> Array:
    return cv2.resize(image, sizes.frame, interpolation=cv2.INTER_AREA)


def to_model_video(images: Array, device: torch.device) -> Tensor:
    """Convert uint8 (..., height, width, 3) to (..., 3, height, width) from -1 to 1."""
    return torch.from_numpy(images).to(device).movedim(-1, -3) / 127.5 - 1


def to_model_history(points: Tensor) -> Tensor:
    """Convert normalized `points` (..., 2) to (..., 3): x, y and 1, or three zeros where they are NaN."""
    is_known = points[..., :1].isfinite()
    return torch.cat([points.nan_to_num().clamp(0, 1) * is_known, is_known], -1)


class WorldModelForecaster(Forecaster):
    """Sampling is seeded, so equal inputs give equal frames."""

    needs_images = True
    max_step_count = FUTURE_LENGTH

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._model = build_world_model(checkpoint["kind"], WorldModelSizes(**checkpoint["sizes"]), checkpoint["joint"])
        self._model.load_state_dict(checkpoint["weights"])
        self._device = choose_device("auto", needs_triton=False)
        self._model.eval().requires_grad_(False).to(self._device)
        self.predicts_points = self._model.is_joint
        self.reimplemented_model = checkpoint["kind"]

    def _extrapolate_history(
        self, history: Array, known_rows: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            torch.manual_seed(0)
            video, points = self._model.predict_future(*self._prepare_inputs(history[None], size, images), steps)
        video = (127.5 * (video[0, :steps].clamp(-1, 1) + 1)).round().byte()
        frames = [
            cv2.resize(frame, get_image_size(images[-1])) for frame in video.movedim(1, -1).contiguous().cpu().numpy()
        ]
        return Forecast(self._to_pixels(points, steps, size)[0], np.full(steps, np.nan), frames)

    def _extrapolate_pixels(self, histories: Array, steps: int, size: Size, images: Sequence[Array]) -> Array:
        return self._to_pixels(self._model.predict_points(*self._prepare_inputs(histories, size, images)), steps, size)

    def _to_pixels(self, points: Tensor, steps: int, size: Size) -> Array:
        return points[:, :steps].double().cpu().numpy() * (size if self.predicts_points else np.nan)

    def _prepare_inputs(self, histories: Array, size: Size, images: Sequence[Array]) -> tuple[Tensor, Tensor]:
        """Return the context and the histories. Short ones are padded with the first frame and with masked points."""
        indices = compute_step_indices(histories.shape[1], len(images))[-CONTEXT_LENGTH:]
        frames = [resize_for_model(images[index], self._model.sizes) for index in indices]
        context = np.array([frames[0]] * (CONTEXT_LENGTH - len(frames)) + frames)
        points = torch.tensor(get_recent_rows(histories) / size).float()
        return to_model_video(context[None], self._device), to_model_history(points.to(self._device))
