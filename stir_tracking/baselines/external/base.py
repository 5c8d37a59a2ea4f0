"""The base class of external trackers. It locates the authors' code and weights, and downloads neither."""

import copy
import io
import shlex
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stir_tracking.baselines.backends.interfaces import wrap_exceptions
from stir_tracking.baselines.backends.networks import PretrainedBackend, to_float64_array
from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.utils.checkpoints import open_checkpoint

IGNORED_WARNINGS = r"torch.meshgrid: in an upcoming release|`torch.cuda.amp.autocast"
"""Deprecation warnings from the authors' code, on which a user cannot act."""
_build_lock = threading.Lock()


class ExternalBackend(PretrainedBackend):
    repository: str
    """OWNER/NAME on GitHub."""
    module_name: str
    """The module to import from a clone of `repository`."""
    weights_url: str

    def build_network(self) -> nn.Module:
        warnings.filterwarnings("ignore", IGNORED_WARNINGS)
        # Some of the authors' code prints, or seeds torch.
        with _build_lock, redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
            self.module = self.import_cloned_module(self.module_name)
            if weights_hint := self._format_weights_hint():
                raise StirError(f"{self.options.name} needs {weights_hint}")
            return self.instantiate_network()

    def instantiate_network(self) -> nn.Module:
        """Create the network from `module` and `weights_path`."""
        raise NotImplementedError

    @property
    def weights_path(self) -> Path:
        """The file that the user named, or else the one in torch's checkpoint cache."""
        return Path(self.options.weights or Path(torch.hub.get_dir(), "checkpoints", Path(self.weights_url).name))

    @property
    def checkpoint_arguments(self) -> tuple[Path, str, str]:
        """The path, description and hint that the readers of `utils.checkpoints` take."""
        return self.weights_path, f"a file of weights for {self.options.name}", f"get {self.weights_url}"

    def load_weights(self, network: nn.Module) -> nn.Module:
        """Load `weights_path` into `network`, and return it. The file must hold exactly the network's layers."""
        with open_checkpoint(*self.checkpoint_arguments) as checkpoint:
            state = checkpoint.get("model", checkpoint)
            network.load_state_dict({name.removeprefix("module."): tensor for name, tensor in state.items()})
        return network

    def copy_network(self) -> Any:
        """Return a copy with shared weights, for a network that stores the state of one video."""
        tensors = (*self.network.parameters(), *self.network.buffers())
        return copy.deepcopy(self.network, {id(tensor): tensor for tensor in tensors})

    def to_video_tensor(self, images: Sequence[Array]) -> Tensor:
        """Return (frames, 3, height, width) from 0 to 255."""
        stacked = images[0][None] if len(images) == 1 else np.stack(images)
        return torch.from_numpy(stacked).to(self.device).permute(0, 3, 1, 2).float()

    def to_float_tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def to_query_tensor(self, pixels: Array) -> Tensor:
        """Return (1, n, 3): frame 0, column and row."""
        return self.to_float_tensor(np.insert(pixels, 0, 0, axis=1)[None])

    @contextmanager
    def enter_inference(self) -> Iterator[None]:
        """Disable gradients, and attribute exceptions to the authors' code."""
        with self._wrap_exceptions(), torch.no_grad():
            yield

    def import_cloned_module(self, module_name: str) -> ModuleType:
        """Import a module of the authors' clone, or raise an error that names everything that is missing."""
        with self._wrap_exceptions():
            try:
                return import_module(module_name)
            except ModuleNotFoundError as error:
                import_error = error
        package = str(import_error.name).partition(".")[0]
        if package not in self.cloned_packages:
            raise make_missing_module_error(self.options.name, import_error)
        hint = f"its authors' code: clone https://github.com/{self.repository} onto PYTHONPATH"
        if package != import_error.name and (shadowing_file := getattr(sys.modules.get(package), "__file__", None)):
            hint += f", and keep {shadowing_file} from shadowing its `{package}`"
        if weights_hint := self._format_weights_hint():
            hint += f"; and {weights_hint}"
        raise StirError(f"{self.options.name} needs {hint}")

    def _wrap_exceptions(self) -> AbstractContextManager[None]:
        return wrap_exceptions(f"{self.options.name}, in the code of {self.repository},")

    def _format_weights_hint(self) -> str:
        """Return how to get the weights, or an empty string if they exist."""
        if self.weights_path.is_file():
            return ""
        if self.options.weights:
            return f"its weights, but there is no file {self.weights_path}: get {self.weights_url}"
        command = shlex.join(["curl", "-fL", "--create-dirs", "-o", str(self.weights_path), self.weights_url])
        return f"its weights: run `{command}`, or pass a file as {self.options.name}=FILE"


def to_prediction_arrays(pixels: Tensor, is_visible: Tensor) -> tuple[Array, Array]:
    return to_float64_array(pixels), is_visible.cpu().numpy()
