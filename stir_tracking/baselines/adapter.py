"""Runs a strategy as a `TrackingMethod`: resizes the frames, and keeps one strategy per batch of added points."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.baselines.backends.interfaces import BackendSet
from stir_tracking.baselines.strategy import IndependentViewsStrategy, MonoStrategy, StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingCamera, WorkingFrame, WorkingImage
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame, Size, rescale_pixels
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.tracking.method import Estimates, HistoryEntry


class _ResizedFrame(NamedTuple):
    frame_index: int
    stamp: float
    left: Array
    right: Array | None


@dataclass
class _PointBatch:
    strategy: StereoStrategy
    active_rows: Array
    """The indices of the strategy's points that have not been removed."""
    is_stale: bool = False
    """Its stereo matches were made with an earlier calibration."""
    window_seconds: float = 0.0
    """The processing time of its last window."""


class BaselineAdapter:
    """Variances are NaN unless a plug-in returns them, and infinite where a method returns no pixel."""

    def __init__(
        self,
        strategy_class: type[MonoStrategy] | type[StereoStrategy],
        backends: BackendSet,
        compute_scale: Callable[[Size], float],
    ) -> None:
        self._create_strategy = (
            partial(IndependentViewsStrategy, strategy_class)
            if issubclass(strategy_class, MonoStrategy)
            else strategy_class
        )
        self._backends = backends
        self._compute_scale = compute_scale
        self.device = backends.device
        self.lookahead = backends.lookahead

    def start(self, size: Size, camera: StereoCamera | None) -> None:
        width, height = (max(int(side * self._compute_scale(size) + 1e-6), 1) for side in size)
        self._full_size = size
        self._working_size = width, height
        self._batches: list[_PointBatch] = []
        self._future_frames: list[_ResizedFrame] | None = None
        self._frame_index = -1
        self._final_frame_index = np.inf
        self._wait_seconds = 0.0
        self.recalibrate(camera)
        self._backends.validate_image_size(self._working_size)

    def recalibrate(self, camera: StereoCamera | None) -> None:
        self._camera = WorkingCamera(camera, self._full_size, self._working_size) if camera else None
        for batch in self._batches:
            batch.is_stale = True

    def set_lookahead_frames(self, frame: Frame, ahead: Sequence[Frame] | None) -> None:
        current_index = self._frame_index + 1
        if current_index > self._final_frame_index:
            raise StirError(
                f"a frame came after the recording's end: pass {self.lookahead} frames ahead while that many remain"
            )
        if ahead is None:
            self._future_frames = None
            return
        future_frames = (self._future_frames or [])[1:]
        for future_frame in ahead[len(future_frames) : self.lookahead]:
            previous_stamp = future_frames[-1].stamp if future_frames else frame.stamp
            if future_frame.size != self._full_size or future_frame.stamp < previous_stamp:
                break  # a new epoch starts there, which ends the tracks
            future_frames.append(self._resize_frame(current_index + 1 + len(future_frames), future_frame))
        self._future_frames = future_frames
        if len(future_frames) < self.lookahead:
            self._final_frame_index = current_index + len(future_frames)

    def advance(self, frame: Frame, elapsed: float) -> _ResizedFrame:
        self._frame_index += 1
        resized = self._resize_frame(self._frame_index, frame)
        self._frame = _build_working_frame(resized, self._future_frames)
        self._wait_seconds = max((self._update_batch(batch, frame.stamp) for batch in self._batches), default=0.0)
        for batch in self._batches:
            # Strategies match the views on initialization, so a stale one restarts from its current pixels.
            if batch.is_stale and not batch.strategy.is_waiting and (self._frame.right or not self._camera):
                batch.strategy = self._create_strategy(self._backends, self._camera, self._frame, batch.strategy.pixels)
                batch.is_stale = False
        return resized

    def add_points(self, pixels: Array, entries: Sequence[HistoryEntry]) -> None:
        frames = [*(_build_working_frame(entry.frame_data, None) for entry in entries[:-1]), self._frame]
        working_pixels = rescale_pixels(pixels, self._full_size, self._working_size)
        strategy = self._create_strategy(self._backends, self._camera, frames[0], working_pixels)
        for frame in frames[1:]:
            strategy.update(frame)
        self._batches.append(_PointBatch(strategy, np.arange(len(pixels))))

    def keep_points(self, kept: Array) -> None:
        """A batch keeps tracking all its points until the last one is removed."""
        masks = np.split(kept, np.cumsum([len(batch.active_rows) for batch in self._batches])[:-1])
        for batch, mask in zip(self._batches, masks, strict=True):
            batch.active_rows = batch.active_rows[mask]
        self._batches = [batch for batch in self._batches if len(batch.active_rows)]

    def get_estimates(self) -> Estimates:
        def gather_rows(attribute: str, *row_shape: int) -> Array:
            parts = (getattr(batch.strategy, attribute)[batch.active_rows] for batch in self._batches)
            return np.concatenate([np.empty((0, *row_shape)), *parts])

        pixels = gather_rows("pixels", 2)
        point_counts = [len(batch.active_rows) for batch in self._batches]
        is_stale = np.array([batch.is_stale for batch in self._batches], bool).repeat(point_counts)
        return Estimates(
            pixels=rescale_pixels(pixels, self._working_size, self._full_size),
            variances=np.where(gather_rows("has_pixel") > 0, gather_rows("variances"), np.inf),
            is_visible=(gather_rows("is_visible") > 0) & self._frame.left.contains_pixels(pixels),
            disparities=gather_rows("disparities"),
            disparity_variances=gather_rows("disparity_variances"),
            is_visible_3d=(gather_rows("is_visible_3d") > 0) & ~is_stale,
            positions=gather_rows("positions", 3),
            covariances=gather_rows("covariances", 3, 3),
            wait_time=self._wait_seconds,
        )

    def _update_batch(self, batch: _PointBatch, stamp: float) -> float:
        """Update `batch`. Return the seconds by which its latency in live video would exceed this call's duration."""
        previous_end_index = batch.strategy.window_end_index
        start_time = time.perf_counter()
        batch.strategy.update(self._frame)
        if self._future_frames is None:
            return 0.0
        end_index = batch.strategy.window_end_index
        end_stamp = next((frame.stamp for frame in self._future_frames if frame.frame_index == end_index), stamp)
        if end_index == previous_end_index:
            return end_stamp - stamp + batch.window_seconds
        batch.window_seconds = time.perf_counter() - start_time
        return end_stamp - stamp

    def _resize_frame(self, frame_index: int, frame: Frame) -> _ResizedFrame:
        resize = partial(cv2.resize, dsize=self._working_size, interpolation=cv2.INTER_AREA)
        right = None if frame.right is None else resize(frame.right)
        return _ResizedFrame(frame_index, frame.stamp, resize(frame.left), right)


def _build_working_frame(frame: _ResizedFrame, future_frames: Sequence[_ResizedFrame] | None) -> WorkingFrame:
    def build_image(rgb: Array, future_images: Sequence[Array | None]) -> WorkingImage:
        images = [rgb]
        for image in future_images:
            images.append(images[-1] if image is None else image)  # a missing image repeats the previous one
        return WorkingImage(rgb, frame.frame_index, None if future_frames is None else images[1:])

    left = build_image(frame.left, [future.left for future in future_frames or ()])
    if frame.right is None:
        return WorkingFrame(left, None)
    return WorkingFrame(left, build_image(frame.right, [future.right for future in future_frames or ()]))
