"""Checkpoints, which are loaded without executing code and saved atomically."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import BadZipFile

import torch

from stir_tracking.errors import StirError
from stir_tracking.utils.atomic_write import replace_atomically

_FORMAT_ERRORS = (
    UnpicklingError,
    BadZipFile,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    AttributeError,
)


@contextmanager
def open_checkpoint(path: Path, description: str, hint: str = "create one with stir train") -> Iterator[Any]:
    """Yield the checkpoint's content. A format error in the block is attributed to the file."""
    with report_checkpoint_errors(path, description, hint):
        yield torch.load(path, map_location="cpu", weights_only=True)


@contextmanager
def report_checkpoint_errors(path: Path, description: str, hint: str) -> Iterator[None]:
    """Convert errors from loading `path` to a `StirError` that names the expected `description` and ends in `hint`."""
    if not path.is_file():
        raise StirError(f"there is no file {path}: specify the path of {description}")
    if not os.access(path, os.R_OK):
        raise StirError(f"{path} is not readable: change its permissions")
    try:
        yield
    except StirError:
        raise
    except (*_FORMAT_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # torch raises EINVAL for some truncated files
            raise
        raise StirError(f"{path} is not {description} that this release can load: {hint}") from None


def save_checkpoint(path: Path, content: Any) -> None:
    with replace_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        torch.save(content, file)
