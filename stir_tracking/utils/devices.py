"""Selects the torch device, and falls back to the CPU if the GPU is unusable."""

import os
import re
import shutil
import sysconfig
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

from stir_tracking.errors import StirError, StirWarning

MIN_TRITON_CAPABILITY = (7, 0)


def choose_device(name: str, needs_triton: bool = True) -> torch.device:
    """Resolve the `device` setting `name`. With `needs_triton`, the device must support tether's Triton kernels."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name := name.lower()):
        raise StirError(f"`device` is {name!r}: choose auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if name != "auto" and index >= torch.cuda.device_count():
        raise StirError(
            f"`device` {name} is not available: torch finds {torch.cuda.device_count()} CUDA GPUs. "
            "Choose cpu, or install torch with CUDA"
        )
    device = torch.device("cuda", index)
    problem = (needs_triton and _find_toolchain_problem()) or _find_gpu_problem(device, needs_triton)
    return _fall_back_to_cpu(name, problem) if problem else device


def build_on_device[T](name: str, device: torch.device, build: Callable[[torch.device], T]) -> T:
    """Return `build(device)`, where `device` is what the setting `name` resolved to.

    If that fails on a GPU, `auto` warns and returns the result for the CPU, and any other name raises `StirError`.
    """
    try:
        return build(device)
    except Exception as error:  # torch, Triton, cuDNN and the C compiler have no common exception type
        if device.type == "cpu" or isinstance(error, StirError):
            raise
        cause = f"compiling or capturing for the GPU failed ({summarize_error(error)})"
        fallback = _fall_back_to_cpu(name, f"{cause}: check its free memory, its driver and torch's build")
    return build(fallback)


def summarize_error(error: Exception) -> str:
    """Return the type and first line of the root cause. A failed CUDA graph capture raises a second exception."""
    while isinstance(cause := error.__cause__ if error.__suppress_context__ else error.__context__, Exception):
        error = cause
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"


def _fall_back_to_cpu(name: str, reason: str) -> torch.device:
    if name.lower() != "auto":
        raise StirError(f"`device` {name} cannot be used, because {reason}, or choose cpu")
    warnings.warn(f"running on the CPU and not on the GPU, because {reason}", StirWarning, stacklevel=3)
    return torch.device("cpu")


def _find_toolchain_problem() -> str:
    try:
        import_module("triton")
    except ImportError:
        return "Triton is missing: install a CUDA build of torch, which includes it"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return "Triton finds no C compiler: install gcc"
    if not (Path(sysconfig.get_config_var("INCLUDEPY")) / "Python.h").exists():
        return "Triton finds no Python.h: install python3-dev"
    return ""


def _find_gpu_problem(device: torch.device, needs_triton: bool) -> str:
    try:
        major, minor = torch.cuda.get_device_capability(device)
        if needs_triton and (major, minor) < MIN_TRITON_CAPABILITY:
            return f"the GPU's compute capability, {major}.{minor}, is too low for Triton: use a newer GPU"
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:  # torch raises either
        reason = str(error).partition("\n")[0]
        return f"this torch cannot run on the GPU ({reason}): install a build that supports the GPU and its driver"
    return ""
