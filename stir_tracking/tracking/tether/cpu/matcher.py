"""The matcher on a CPU. It computes only active rows, and runs the right view or half of a batch on a second thread."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any
from weakref import WeakSet

import cv2
import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.background_task import BackgroundTask
from stir_tracking.tracking.tether.cpu import kernels
from stir_tracking.tracking.tether.cpu.onnx_export import CompiledNetwork
from stir_tracking.tracking.tether.matcher import (
    COLOUR_BLUR_SIDE,
    TEXTURE_BLUR_SIDE,
    FeaturePyramid,
    Matcher,
    RowFunction,
    Templates,
    downscale_image,
)
from stir_tracking.tracking.tether.network import (
    BLOCK_SIZE,
    CHANNELS,
    MAP_PADDING,
    MEAN_WINDOW,
    STRIDES,
    VOLUME_SIZE,
    TetherNetwork,
)

BATCH_SIZE = 128  # the volumes of this many matches fit in the cache


class CpuMatcher(Matcher):
    reference = np.zeros(0)

    def __init__(self, network: TetherNetwork) -> None:
        super().__init__()
        self.network = CompiledNetwork(network)
        self._tasks: WeakSet[BackgroundTask[Any]] = WeakSet()  # a task ends when its keyframe releases it
        self.warm_up()

    def create_pyramids(self, size: Size, count: int) -> list["CpuPyramid"]:
        return [CpuPyramid(self, size) for _ in range(count)]

    def encode_images(self, pyramids: Sequence[Any], images: Sequence[Array]) -> None:
        self.run_parallel(lambda index: pyramids[index].encode_image(images[index]), range(len(images)))
        if len(images) > 1:
            for task in self._tasks:
                task.submit_step()

    def schedule_task(self, task: BackgroundTask[Any], is_stereo: bool) -> None:
        """Encoding two views needs both cores. So in stereo, each step waits for matching, when one core is idle."""
        if is_stereo:
            self._tasks.add(task)
        else:
            task.submit_remaining_steps()

    def run_module(self, name: str, *inputs: Array) -> Sequence[Array]:
        return self.network.run_module(name, inputs)

    def create_template_table(self, slot_count: int, type_count: int) -> Array:
        # Pages that are never written take no memory.
        return np.zeros((slot_count, type_count, sum(CHANNELS), kernels.TEMPLATE_CELLS), np.int16)

    def compute_dot_products(self, first: Array, second: Array) -> Array:
        return self.network.compute_dot_products(first, second)

    def run_parallel(self, function: Callable[[Any], None], items: Sequence[Any]) -> None:
        """Call `function` on each item. Both threads pull from one queue, so a descheduled thread delays nothing."""
        queue = iter(items)

        def drain_queue() -> None:
            for item in queue:
                function(item)

        future = self.executor.submit(drain_queue) if len(items) > 1 else None
        drain_queue()
        if future and not future.cancel():
            future.result()


class CpuPyramid(FeaturePyramid):
    def __init__(self, matcher: CpuMatcher, size: Size) -> None:
        super().__init__(matcher, size)
        self._matcher = matcher
        self._block_grid = size[0] // BLOCK_SIZE, size[1] // BLOCK_SIZE
        self._window_counts = _sum_windows(np.ones((*self._block_grid[::-1], 3), np.float32))

    def encode_image(self, image: Array) -> None:
        width, height = self.size
        image = downscale_image(image, self.size)
        half_image = cv2.resize(image, (width // 2, height // 2), interpolation=cv2.INTER_AREA)
        sums = _sum_windows(cv2.resize(half_image.astype(np.float32), self._block_grid, interpolation=cv2.INTER_AREA))
        means = cv2.resize(sums / self._window_counts, (width, len(sums)))
        brightness = cv2.transform(means, np.ones((3, 3), np.float32))
        normalized = np.empty((height, width, 3), np.uint8)
        kernels.normalize_rows(*(array.reshape(len(array), -1) for array in (image, means, brightness, normalized)))
        self.maps = self._matcher.network.encode_image(normalized)
        self._coarse_features: Array | None = None
        smoothed, blurred = (
            cv2.blur(half_image, (side, side), borderType=cv2.BORDER_REPLICATE)
            for side in (COLOUR_BLUR_SIDE, TEXTURE_BLUR_SIDE)
        )
        self.set_image(image, smoothed, blurred)

    def create_snapshot(self) -> FeaturePyramid:
        return copy(self)  # `encode_image` allocates new arrays

    def sample_templates(self, table: Array, positions: Array, write_mask: Array) -> None:
        positions = self.clamp_positions(positions)

        def sample_batch(indices: Array) -> None:
            slots = indices // write_mask.shape[1]
            kernels.sample_templates(self.maps, _flatten_table(table), indices, positions[slots])

        self._matcher.run_parallel(sample_batch, _split_batches(np.flatnonzero(write_mask)))

    def blend_templates(self, table: Array, target_type: int, source_type: int, rates: Array) -> None:
        kernels.blend_templates(table.reshape(*table.shape[:2], -1), target_type, source_type, rates.astype(np.float32))

    def _sample_smoothed(self, coordinates: Array) -> Array:
        samples = kernels.sample_bilinear(self._smoothed, coordinates.reshape(-1, 2).astype(np.float32))
        return samples.reshape(*coordinates.shape[:-1], 3)

    def get_coarse_features(self) -> Array:
        if self._coarse_features is None:
            unpadded = self.maps[-1][MAP_PADDING:-MAP_PADDING, MAP_PADDING:-MAP_PADDING]
            features = (unpadded.astype(np.float32) - kernels.ZERO_POINT).reshape(-1, CHANNELS[-1])
            self._coarse_features = features / np.sqrt(np.einsum("ij,ij->i", features, features) + 1)[:, None]
        return self._coarse_features

    def compute_similarity(self, templates: Templates) -> Array:
        centres = _flatten_table(templates.table)[templates.indices, -CHANNELS[-1] :, kernels.TEMPLATE_CELLS // 2]
        centres = centres * np.float32(kernels.TEMPLATE_SCALE)
        return self._matcher.compute_dot_products(centres, self.get_coarse_features())

    def apply_masked(
        self, active_mask: Array, function: RowFunction, templates: Templates, positions: Array, default: Array
    ) -> Array:
        result = default.copy()

        def run_batch(rows: Array) -> None:
            result[rows] = function(Templates(templates.table, templates.indices[rows]), positions[rows])

        self._matcher.run_parallel(run_batch, _split_batches(active_mask.nonzero()[0]))
        return result

    def _run_head(self, templates: Templates, positions: Array) -> Array:
        volumes = np.empty((len(STRIDES), len(positions), VOLUME_SIZE), np.uint8)
        kernels.compute_volumes(self.maps, _flatten_table(templates.table), templates.indices, positions, volumes)
        return self._matcher.network.run_head(volumes)


def _split_batches(indices: Array) -> list[Array]:
    return [indices[start : start + BATCH_SIZE] for start in range(0, len(indices), BATCH_SIZE)]


def _flatten_table(table: Array) -> Array:
    return table.reshape(-1, *table.shape[2:])


def _sum_windows(blocks: Array) -> Array:
    return cv2.boxFilter(blocks, -1, (MEAN_WINDOW, MEAN_WINDOW), normalize=False, borderType=cv2.BORDER_CONSTANT)
