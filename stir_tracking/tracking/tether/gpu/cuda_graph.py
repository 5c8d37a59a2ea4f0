"""Runs a frame's upload, the engine, and the result's download as one CUDA graph."""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.engine import TrackingEngine

MIN_CAPACITY = 64
CAPACITY_GROWTH = 4


class _CapturedFrame(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result_shapes: list[torch.Size]
    left_attributes: dict[str, Any]
    """Of the left pyramid after a replay. Each graph writes to its own tensors."""
    right_attributes: dict[str, Any]


class CudaGraphRunner:
    """Captures a graph for each point capacity and number of views up front, so that no later frame stalls."""

    def __init__(self, engine: TrackingEngine, size: Size) -> None:
        max_view_count = 2 if engine.stereo else 1
        max_capacity = engine.buffers.capacity
        self._engine = engine
        self._device = engine.matcher.reference.device
        self._upload_size = _compute_upload_size(size, engine.left.size)
        self._images = torch.zeros(max_view_count, *self._upload_size[::-1], 3, dtype=torch.uint8, pin_memory=True)
        self._elapsed = torch.zeros((), pin_memory=True)
        self._result = torch.zeros(0)
        self._result_ready = torch.cuda.Event(external=True)
        self._capacities = [min(MIN_CAPACITY, max_capacity)]
        while self._capacities[-1] < max_capacity:
            self._capacities.append(min(self._capacities[-1] * CAPACITY_GROWTH, max_capacity))
        with torch.cuda.device(self._device):
            pool = torch.cuda.graph_pool_handle()
            self._graphs = {
                (view_count, capacity): self._capture_frame(view_count, capacity, pool)
                for view_count in range(max_view_count, 0, -1)
                for capacity in reversed(self._capacities)
            }

    def __call__(self, images: Sequence[Array], elapsed: float, point_count: int) -> list[Array]:
        """Run one frame, and return the arrays of its `EngineResult`."""
        for image, buffer in zip(images, self._images.numpy(), strict=False):
            cv2.resize(image, self._upload_size, buffer, interpolation=cv2.INTER_AREA)
        self._elapsed.numpy()[()] = elapsed
        capacity = next(capacity for capacity in self._capacities if capacity >= point_count)
        graph, shapes, left_attributes, right_attributes = self._graphs[len(images), capacity]
        with torch.cuda.device(self._device):
            graph.replay()
            vars(self._engine.right).update(right_attributes)
            vars(self._engine.left).update(left_attributes, image=left_attributes["image"].clone())
        self._result_ready.synchronize()
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        arrays = np.split(self._result.numpy()[: ends[-1]].astype(float), ends[:-1])
        return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]

    def _capture_frame(self, view_count: int, capacity: int, pool: Any) -> _CapturedFrame:
        shapes: list[torch.Size] = []

        def send_result(arrays: list[Tensor]) -> None:
            """The host waits only for this. The rest of the graph runs while the caller uses the result."""
            shapes[:] = [array.shape for array in arrays]
            flat = torch.cat([array.flatten().float() for array in arrays])
            if len(flat) > len(self._result):  # only for the first and largest graph, before its capture
                self._result = torch.zeros(len(flat), pin_memory=True)
            self._result[: len(flat)].copy_(flat, non_blocking=True)
            self._result_ready.record()

        def run_frame() -> None:
            images = self._images[:view_count].to(self._device, non_blocking=True)
            elapsed = self._elapsed.to(self._device, non_blocking=True)
            self._engine.advance_frame(list(images), elapsed, capacity, send_result)

        # A warm-up lets libraries select and compile kernels, which they cannot do during capture.
        buffers = self._engine.buffers
        state: tuple[Any, ...] = (
            buffers.table,
            buffers.supports,
            buffers.support_history,
            buffers.points,
            buffers.depths,
        )
        saved_state = deepcopy(state)
        try:
            run_frame()
        finally:
            for buffer, saved in zip(state, saved_state, strict=True):
                buffer[:] = saved
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            run_frame()
        return _CapturedFrame(graph, shapes, dict(vars(self._engine.left)), dict(vars(self._engine.right)))


def _compute_upload_size(size: Size, working_size: Size) -> Size:
    """Halving is the fastest first step of downscaling, and leaves a quarter of the bytes to upload."""
    can_halve = all(side % 2 == 0 and side >= 2 * minimum for side, minimum in zip(size, working_size, strict=True))
    return (size[0] // 2, size[1] // 2) if can_halve else size
