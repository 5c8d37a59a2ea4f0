"""The training loop. It is seeded, and an interrupted run resumes with identical results."""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from tqdm import trange

from stir_tracking.errors import StirError
from stir_tracking.utils.checkpoints import open_checkpoint, save_checkpoint

CHECKPOINT_SECONDS = 20.0
WARM_UP_FRACTION = 0.05
MAX_WARM_UP_STEP_COUNT = 200
MAX_GRADIENT_NORM = 2.0
WORLD_MODEL_STAGES = ("coder", "model")


@dataclass(frozen=True)
class Schedule:
    """The fields are keys in adapt.json, and checkpoints store a digest of the `repr`."""

    steps: int
    rate: float
    """The peak learning rate."""
    seed: int = 0
    weight_decay: float = 0.01

    def compute_learning_rate(self, step: int) -> float:
        """Linear warm-up, a plateau, and linear decay over the second half."""
        warm_up = (step + 1) / min(WARM_UP_FRACTION * self.steps, MAX_WARM_UP_STEP_COUNT)
        decay = 0.01 + 2 * (1 - step / self.steps)
        return self.rate * min(warm_up, 1, decay)


class TrainingStep(Protocol):
    """An optimization step, and all the state that it keeps between calls."""

    def run_step(self, learning_rate: float) -> float:
        """Sample a batch with torch's generator and update the weights. Return the loss, or NaN after divergence."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class AdamWStep:
    def __init__(self, model: nn.Module, compute_loss: Callable[[], Tensor], weight_decay: float) -> None:
        self._model = model
        self._compute_loss = compute_loss
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._parameters, betas=(0.9, 0.98), weight_decay=weight_decay, fused=True)

    def run_step(self, learning_rate: float) -> float:
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.zero_grad()
        loss = self._compute_loss()
        loss.backward()
        if not nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM).isfinite():
            return math.nan
        self._optimizer.step()
        return loss.item()

    def state_dict(self) -> dict[str, Any]:
        return {"model": self._model.state_dict(), "optimiser": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        self._optimizer.load_state_dict(state["optimiser"])


def get_stage_checkpoint(checkpoint_path: Path, stage: str) -> Path:
    return checkpoint_path.with_stem(f"{checkpoint_path.stem}-{stage}")


def remove_checkpoints(checkpoint_path: Path) -> None:
    """Call this once the weights are committed: until then, only the checkpoints survive a failure."""
    for path in (checkpoint_path, *(get_stage_checkpoint(checkpoint_path, stage) for stage in WORLD_MODEL_STAGES)):
        path.unlink(missing_ok=True)


def compute_weights_digest(model: nn.Module) -> str:
    """Return a digest of the parameters. It identifies a run's initial weights, whose file may be overwritten."""
    arrays = (parameter.detach().cpu().numpy() for parameter in model.parameters())
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def fit_model(
    model: nn.Module, compute_loss: Callable[[], Tensor], schedule: Schedule, checkpoint_path: Path, run_inputs: object
) -> list[float]:
    """Call `run_training` with AdamW on `model`. `compute_loss` samples its batch with torch's generator."""
    return run_training(AdamWStep(model, compute_loss, schedule.weight_decay), schedule, checkpoint_path, run_inputs)


def run_training(
    training_step: TrainingStep, schedule: Schedule, checkpoint_path: Path, run_inputs: object
) -> list[float]:
    """Run `training_step`, resuming from `checkpoint_path` if it exists. Return the loss of each step.

    torch's generator is reseeded for each step. `run_inputs` is everything else that determines the result: a
    checkpoint is rejected if its `repr` differs.
    """
    run_digest = hashlib.sha256(repr((schedule, run_inputs)).encode()).hexdigest()
    losses = []
    if checkpoint_path.exists():
        with open_checkpoint(checkpoint_path, "a checkpoint", "delete it") as checkpoint:
            if checkpoint["run"] != run_digest:
                raise StirError(
                    f"{checkpoint_path} belongs to a run with other settings: "
                    "delete it, or choose another `output_directory`"
                )
            training_step.load_state_dict(checkpoint)
            losses = checkpoint["losses"]

    last_save_time = time.monotonic()
    progress_bar = trange(
        len(losses), schedule.steps, initial=len(losses), total=schedule.steps, desc=checkpoint_path.stem, disable=None
    )
    for step in progress_bar:
        torch.manual_seed(schedule.seed * 1_000_003 % 2**62 + step)
        losses.append(training_step.run_step(schedule.compute_learning_rate(step)))
        if not math.isfinite(losses[-1]):
            raise StirError(f"training diverged at step {step}: lower `rate`")
        progress_bar.set_postfix(loss=f"{sum(losses[-20:]) / len(losses[-20:]):.4g}", refresh=False)
        if time.monotonic() - last_save_time > CHECKPOINT_SECONDS or step + 1 == schedule.steps:
            save_checkpoint(checkpoint_path, {"run": run_digest, **training_step.state_dict(), "losses": losses})
            last_save_time = time.monotonic()
    return losses
