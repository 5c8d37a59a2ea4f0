"""tether as a `TrackingMethod`: maps the caller's points to the engine's slots, and converts their pixels."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from stir_tracking.errors import StirWarning
from stir_tracking.frames import Array, Frame, Size, rescale_pixels
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.settings import TrackerSettings
from stir_tracking.tracking.method import Estimates, HistoryEntry, StereoCorrespondences
from stir_tracking.tracking.tether.arrays import DeviceArray, to_numpy
from stir_tracking.tracking.tether.disparity import DisparityEstimator
from stir_tracking.tracking.tether.engine import QueryHistory, TrackingEngine
from stir_tracking.tracking.tether.keyframes import NO_KEYFRAME, KeyframeStore
from stir_tracking.tracking.tether.matcher import EDGE_TOLERANCE, TRIAL_SIZE, Matcher, compute_working_size
from stir_tracking.tracking.tether.motion_field import MotionField
from stir_tracking.tracking.tether.network import TetherNetwork
from stir_tracking.tracking.tether.result import EngineResult
from stir_tracking.utils.devices import build_on_device, choose_device, summarize_error

# The network reports a template on the outermost pixels as out of view. A query there is tracked this far inside.
EDGE_INSET = 3.0


class FrameSnapshot(NamedTuple):
    """What the frame history keeps of a frame."""

    image: DeviceArray
    has_right: bool
    field: MotionField
    is_scene_cut: bool


def create_matcher(weights: str, device: torch.device) -> Matcher:
    """Import only the implementation for `device`: each needs libraries that the other does not."""
    if device.type == "cuda":
        from stir_tracking.tracking.tether.gpu.kernels import TritonMatcher

        return TritonMatcher(TetherNetwork.load(weights), device)
    from stir_tracking.tracking.tether.cpu.matcher import CpuMatcher

    return CpuMatcher(TetherNetwork.load(weights))


class Tether:
    def __init__(self, settings: TrackerSettings) -> None:
        self._settings = settings
        self._prepared_for: tuple[Size, StereoCamera | None] | None = None
        build_on_device(settings.device, choose_device(settings.device), self._load_matcher)

    def start(self, size: Size, camera: StereoCamera | None) -> None:
        self._point_slots: Array = np.empty(0, np.int64)
        self._edge_offsets: Array = np.empty((0, 2))
        if (size, camera) != self._prepared_for:
            build_on_device(self._settings.device, torch.device(self.device), partial(self._build_engine, size, camera))
        self._engine.buffers.clear()
        self._keyframes.clear()
        self.set_misalignment(None)

    def recalibrate(self, camera: StereoCamera | None) -> None:
        if (self._size, camera) != self._prepared_for:
            self._set_camera(camera)
            try:
                self._capture_graphs()
            except Exception as error:  # the points' templates exist only on the GPU, so the CPU cannot take over
                cause = f"capturing for the new calibration failed ({summarize_error(error)})"
                warnings.warn(f"running without a CUDA graph, and so slower, because {cause}", StirWarning, 2)
        self._engine.buffers.clear_depths()
        self.set_misalignment(None)

    def set_misalignment(self, parameters: Array | None) -> None:
        if self._engine.stereo:
            self._engine.stereo.set_misalignment(parameters)

    def advance(self, frame: Frame, elapsed: float) -> FrameSnapshot:
        images = [frame.left] if frame.right is None else [frame.left, frame.right]
        point_count = len(self._point_slots)
        self._result = EngineResult(self._run_frame(images, elapsed, point_count), point_count, self._engine.width)
        self._keyframes.advance_frame(self._result, elapsed)
        return FrameSnapshot(self._engine.left.image, len(images) == 2, self._result.field, self._result.is_scene_cut)

    def add_auxiliary(self, pixels: Array, entries: Sequence[HistoryEntry]) -> None:
        self.add_points(pixels, entries, has_keyframe=False)

    def add_points(self, pixels: Array, entries: Sequence[HistoryEntry], has_keyframe: bool = True) -> None:
        engine = self._engine
        snapshots = [entry.frame_data for entry in entries]
        fields = [snapshot.field for snapshot in snapshots[1:]]
        requested = rescale_pixels(pixels, self._size, self._working_size)
        queries = requested.clip(EDGE_INSET, np.array(self._working_size) - 1 - EDGE_INSET)
        history = None
        if fields:
            self._matcher.encode_images([engine.past], [snapshots[0].image])
            has_scene_cut = any(snapshot.is_scene_cut for snapshot in snapshots[1:])
            history = QueryHistory(fields, entries[-1].stamp - entries[0].stamp, has_scene_cut)
        first_slot = len(self._point_slots)
        reports = engine.initialize_points(first_slot, queries, history, snapshots[-1].has_right)

        key = NO_KEYFRAME
        if has_keyframe:
            key = self._keyframes.add_keyframe(engine.past if history else engine.left, fields, self._result.reports)
        self._keyframes.add_points(key, queries)
        self._result.reports = self._result.reports.concatenate(reports)
        self._point_slots = np.concatenate([self._point_slots, first_slot + np.arange(len(queries))])
        self._edge_offsets = np.concatenate([self._edge_offsets, requested - queries])

    def keep_points(self, kept: Array) -> None:
        """Keep the slots contiguous, by moving the last remaining points into the freed slots."""
        freed_slots = self._point_slots[~kept]
        slots = self._point_slots[kept]
        point_count = len(slots)
        targets = freed_slots[freed_slots < point_count]
        sources = slots[slots >= point_count]
        self._engine.buffers.compact_points(targets, sources)
        previous_slots = np.arange(point_count)
        previous_slots[targets] = sources
        slots[slots >= point_count] = targets
        self._keyframes.select_points(previous_slots)
        self._result.reports = self._result.reports[previous_slots]
        self._point_slots = slots
        self._edge_offsets = self._edge_offsets[kept]

    def get_estimates(self) -> Estimates:
        result = self._result
        reports = result.reports[self._point_slots]
        row_errors = np.concatenate([result.row_errors, reports.row_error])
        row_errors = np.sort(row_errors[row_errors >= 0])
        positions = reports.position + self._edge_offsets
        extent = np.add(self._working_size, 2 * EDGE_TOLERANCE)
        is_inside = (abs(2 * positions + 1 - self._working_size) <= extent).all(1)
        return Estimates(
            pixels=self._to_input_pixels(positions),
            variances=reports.variance * (max(self._size) / max(self._working_size)) ** 2,
            is_visible=reports.is_measured & is_inside,
            disparities=np.where(reports.disparity > 0, reports.disparity, np.nan),
            disparity_variances=reports.log_disparity_variance * reports.disparity**2,
            is_visible_3d=reports.is_measured_3d,
            row_error=float(row_errors[len(row_errors) // 2]) if len(row_errors) else np.nan,
            correspondences=StereoCorrespondences(
                np.where(result.is_visible[:, None], self._to_input_pixels(result.left_positions), np.nan),
                np.where(result.row_errors[:, None] >= 0, self._to_input_pixels(result.right_positions), np.nan),
                result.is_continuous,
            ),
        )

    def _to_input_pixels(self, positions: Array) -> Array:
        return rescale_pixels(positions, self._working_size, self._size)

    def _load_matcher(self, device: torch.device) -> None:
        self._matcher = create_matcher(self._settings.weights, device)
        self.device = str(device)
        if device.type == "cuda":
            from stir_tracking.tracking.tether.gpu.cuda_graph import CudaGraphRunner

            # A GPU that cannot capture a graph fails here, before `device` is logged or stored.
            CudaGraphRunner(TrackingEngine(self._matcher, TRIAL_SIZE, capacity=1), TRIAL_SIZE)

    def _build_engine(self, size: Size, camera: StereoCamera | None, device: torch.device) -> None:
        self._prepared_for = None
        if str(device) != self.device:
            self._load_matcher(device)
        self._size = size
        self._working_size = compute_working_size(size, self._settings.width)
        self._engine = TrackingEngine(self._matcher, self._working_size, self._settings.max_points)
        self._keyframes = KeyframeStore(self._engine)
        self._set_camera(camera)
        self._capture_graphs()

    def _set_camera(self, camera: StereoCamera | None) -> None:
        """Frames run without a graph, and `start` builds a new engine, until `_capture_graphs` succeeds."""
        self._prepared_for = None
        self._camera = camera
        self._engine.stereo = DisparityEstimator(self._engine.right, camera, self._size) if camera else None
        self._run_frame: Callable[[Sequence[Array], float, int], list[Array]] = self._run_without_graph

    def _capture_graphs(self) -> None:
        if self.device != "cpu":
            from stir_tracking.tracking.tether.gpu.cuda_graph import CudaGraphRunner

            self._run_frame = CudaGraphRunner(self._engine, self._size)
        self._prepared_for = self._size, self._camera

    def _run_without_graph(self, images: Sequence[Array], elapsed: float, point_count: int) -> list[Array]:
        outputs: list[Array] = []
        interval = self._engine.buffers.upload(float(elapsed))
        self._engine.advance_frame(images, interval, point_count, lambda arrays: outputs.extend(map(to_numpy, arrays)))
        return outputs
