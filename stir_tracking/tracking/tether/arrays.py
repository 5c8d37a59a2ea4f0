"""Array operations in the common subset of NumPy and torch, so that the per-frame logic is written once.

A CPU runs that logic on NumPy, whose small operations are faster. A GPU runs it on torch as one CUDA graph, so shapes
are fixed and nothing branches on a value.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

DeviceArray = Any
"""A NumPy array or a torch tensor."""


def get_namespace(array: DeviceArray) -> Any:
    """Return the module, `numpy` or `torch`, that operates on `array`."""
    return torch if isinstance(array, torch.Tensor) else np


def to_device(reference: DeviceArray, values: Any) -> DeviceArray:
    """Return host `values` on the device of `reference`. This uploads, so a captured frame must not call it."""
    values = np.asarray(values)
    if isinstance(reference, torch.Tensor):
        return torch.tensor(values.astype(np.float32) if values.dtype == float else values, device=reference.device)
    return values


def to_numpy(array: DeviceArray) -> Any:
    return array.cpu().numpy() if isinstance(array, torch.Tensor) else array


def compute_norms(vectors: DeviceArray) -> DeviceArray:
    """Return the lengths (...) of `vectors` (..., 2)."""
    return (vectors[..., 0] ** 2 + vectors[..., 1] ** 2) ** 0.5


def compute_log_norms(vectors: DeviceArray, floor: float = 0.1) -> DeviceArray:
    """Return half the logarithm of the length of each vector's first two elements, with a soft `floor` on it."""
    return 0.25 * get_namespace(vectors).log(vectors[..., 0] ** 2 + vectors[..., 1] ** 2 + floor**2)


def compute_softmax(logits: DeviceArray) -> DeviceArray:
    """Normalize over the last axis."""
    if isinstance(logits, torch.Tensor):
        return logits.softmax(-1)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def stop_gradient(array: DeviceArray) -> DeviceArray:
    return array.detach() if isinstance(array, torch.Tensor) else array


def compute_distances(first: DeviceArray, second: DeviceArray) -> DeviceArray:
    """Return the distances (M, N) between points (M, 2) and (N, 2). One axis at a time is several times faster."""
    return ((first[:, :1] - second[:, 0]) ** 2 + (first[:, 1:] - second[:, 1]) ** 2) ** 0.5


def select_vectors(mask: DeviceArray, if_true: DeviceArray, if_false: DeviceArray) -> DeviceArray:
    """Like `where`, with one element of `mask` (...) for each vector (..., D)."""
    return get_namespace(mask).where(mask[..., None], if_true, if_false)


def select_best(scores: DeviceArray, *arrays: DeviceArray) -> list[DeviceArray]:
    """From each array (candidates, points, ...), return every point's entry with the highest of `scores`."""
    best_candidates = scores.argmax(0)
    point_indices = get_namespace(best_candidates).ones_like(best_candidates).cumsum(0) - 1
    return [array[best_candidates, point_indices] for array in arrays]


@dataclass
class StructOfArrays:
    """A dataclass whose fields all have one row per point. Indexing applies to every field."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Any) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def __setitem__(self, rows: Any, other: Self) -> None:
        for name, values in vars(self).items():
            values[rows] = getattr(other, name)

    def replace_where(self, mask: DeviceArray, other: Self) -> None:
        """Rebind each field to a new array that has the rows of `other` where `mask` is true."""
        for name, values in vars(self).items():
            where = select_vectors if values.ndim > 1 else get_namespace(mask).where
            setattr(self, name, where(mask, getattr(other, name), values))
