"""The loop that runs a tracker over recorded frames. `stir track`, `track_video` and the evaluator all use it."""

import time
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from stir_tracking.errors import StereoWarning, StirError, StirWarning
from stir_tracking.frames import Array, Frame, check_continuity
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.queries import Query
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.tracks import LOST, STATES, Tracks, get_point_arrays, select_rows
from stir_tracking.utils.disk_stack import open_disk_stack

FORWARD = 1
BACKWARD = -1
RETRACTION_DELAY = 1.0  # seconds
MAX_DELAYED_FRAMES = 60


class TrackedFrame(NamedTuple):
    number: int
    image: Array | None
    """The left image, if the runner keeps images."""
    has_right_image: bool
    tracks: Tracks
    """A point's id is the index of its query."""
    latency: float
    """Seconds that the result would have taken on live video."""
    backward_result: Any = None
    """The value that `on_backward_step` returned for this frame."""
    live_result: Any = None
    """The value that `on_live_step` returned for this frame."""


@dataclass(frozen=True)
class SequenceRunner:
    tracker: Tracker
    queries: Sequence[Query]
    get_camera: Callable[[float], StereoCamera | None] | None = None
    """Returns the calibration at a timestamp. None: the tracker's calibration applies to every frame."""
    should_keep_images: bool = False
    on_backward_step: Callable[[TrackedFrame], object] = lambda step: None
    on_frame: Callable[[], object] = lambda: None
    on_live_step: Callable[[TrackedFrame, int, Tracker], object] = lambda step, direction, tracker: None
    """Called while the tracker is still on that frame, before depth is retracted. Backward stamps are negated."""

    def run_passes(
        self, frames: Iterable[Frame], reversed_frames: Iterable[Frame] | None = None
    ) -> Generator[TrackedFrame, None, None]:
        """Yield the result for each frame in time order, with invalid depth retracted.

        With `reversed_frames`, each point is also tracked backward from its query frame. Each pass starts at its end
        of the recording, so that no track depends on the frames of the other queries.
        """
        if reversed_frames is None:
            yield from self._run_pass(frames, FORWARD)
            return
        withheld_count = 0
        with open_disk_stack() as stack:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", StereoWarning)  # in reverse, it would report a lag as a lead
                for step in self._run_pass(reversed_frames, BACKWARD):
                    stack.push(step._replace(backward_result=self.on_backward_step(step), live_result=None))
            backward_steps = stack.drain()
            backward = None
            for step in self._run_pass(frames, FORWARD):
                if backward is None or backward.number < step.number:
                    backward = next((other for other in backward_steps if other.number >= step.number), None)
                if backward is None or backward.number != step.number or len(step.tracks) == len(self.queries):
                    yield step
                    continue
                withheld_count += bool(backward.tracks.stereo_fault and not step.tracks.stereo_fault)
                yield step._replace(
                    tracks=_merge_passes(step.tracks, backward.tracks), backward_result=backward.backward_result
                )
        if withheld_count:
            message = f"3D was withheld on {withheld_count} frames of the backward pass: stereo validation failed"
            warnings.warn(message, StirWarning, stacklevel=1)

    def track_frames(self, frames: Iterable[Frame], direction: int = FORWARD) -> Iterator[TrackedFrame]:
        """Yield the result for each frame as the tracker reports it, reading `tracker.lookahead` frames ahead.

        A frame that would start a new epoch, and so drop the points, raises `DiscontinuityError`.
        """
        tracker = self.tracker
        pending_ids = defaultdict(list)
        for query_id, query in enumerate(self.queries):
            pending_ids[query.frame].append(query_id)
        added_ids = np.empty(0, np.int64)
        number = -1
        tracker.reset()
        if direction == BACKWARD:
            frames = (replace(frame, stamp=-frame.stamp, skew=-frame.skew) for frame in frames)
        for frame, ahead in iterate_with_lookahead(frames, tracker.lookahead):
            number = number + 1 if frame.number is None else frame.number
            if skipped := [start for start in pending_ids if direction * start < direction * number]:
                query = self.queries[pending_ids[skipped[0]][0]]
                raise StirError(f"{query.location}: frame {query.frame} is missing or corrupt: use frame {number}")
            self._prepare_tracker(frame, number, direction)
            start_time = time.perf_counter()
            tracker.update(frame, ahead)
            latency = time.perf_counter() - start_time + tracker.wait
            if new_ids := pending_ids.pop(number, None):
                tracker.add([self.queries[query_id][:2] for query_id in new_ids])
                added_ids = np.append(added_ids, new_ids)
            image = frame.left if self.should_keep_images and direction == FORWARD else None
            tracks = replace(tracker.tracks, ids=added_ids).by_rising_id()
            step = TrackedFrame(number, image, frame.right is not None, tracks, latency)
            yield step._replace(live_result=self.on_live_step(step, direction, tracker))
            self.on_frame()
        if direction == FORWARD:
            check_query_frames(self.queries, number)

    def _prepare_tracker(self, frame: Frame, number: int, direction: int) -> None:
        """Validate `frame`, and apply its calibration. An error here is the recording's, and not the tracker's."""
        camera = self.get_camera(direction * frame.stamp) if self.get_camera else self.tracker.camera
        previous = self.tracker.tracks
        if not np.isnan(previous.stamp):
            later_number = number if direction == FORWARD else number + 1
            check_continuity(later_number, frame.stamp - previous.stamp, previous.image_size, frame.size)
        if camera is not None:
            camera.check_size(frame.size)
        self.tracker.recalibrate(camera)

    def _run_pass(self, frames: Iterable[Frame], direction: int) -> Iterator[TrackedFrame]:
        steps = self.track_frames(frames, direction)
        if self.tracker.camera is not None or self.get_camera is not None:
            retracted = retract_invalid_depth((step.tracks, step) for step in steps)
            steps = (step._replace(tracks=tracks) for tracks, step in retracted)
        if direction == BACKWARD:
            steps = (step._replace(tracks=_negate_stamps(step.tracks)) for step in steps)
        return steps


def create_offline_tracker(settings: TrackerSettings, camera: StereoCamera | None = None) -> Tracker:
    """Return a tracker without frame history, because `SequenceRunner` adds every point on the latest frame."""
    return Tracker(camera=camera, settings=replace(settings, history=0.0))


def check_query_frames(queries: Sequence[Query], last_number: int) -> None:
    if queries and (query := max(queries, key=lambda query: query.frame)).frame > last_number:
        raise StirError(
            f"{query.location}: frame {query.frame} is past the last frame, {last_number} (frames count from 0)"
        )


def iterate_with_lookahead(frames: Iterable[Frame], lookahead: int) -> Iterator[tuple[Frame, list[Frame]]]:
    """Yield each frame with up to `lookahead` later frames. A read error is raised after the frames before it."""
    buffer: deque[Frame] = deque()

    def drain_buffer(remaining_count: int) -> Iterator[tuple[Frame, list[Frame]]]:
        while len(buffer) > remaining_count:
            yield buffer.popleft(), list(buffer)

    try:
        for frame in frames:
            buffer.append(frame)
            yield from drain_buffer(lookahead)
    except StirError:
        yield from drain_buffer(0)
        raise
    yield from drain_buffer(0)


def retract_invalid_depth[Payload](steps: Iterable[tuple[Tracks, Payload]]) -> Iterator[tuple[Tracks, Payload]]:
    """Yield `steps` up to `RETRACTION_DELAY` late, without the depth that a later stereo fault invalidates.

    An error is raised after the steps before it.
    """
    buffer: deque[tuple[Tracks, Payload]] = deque()
    try:
        for tracks, payload in steps:
            for index, (earlier, earlier_payload) in enumerate(list(buffer)):
                if earlier.stamp >= tracks.false_since and not earlier.stereo_fault:
                    buffer[index] = _remove_depth(earlier, tracks.stereo_fault), earlier_payload
            buffer.append((tracks, payload))
            while tracks.stamp - buffer[0][0].stamp > RETRACTION_DELAY or len(buffer) > MAX_DELAYED_FRAMES:
                yield buffer.popleft()
    except (Exception, KeyboardInterrupt):
        yield from buffer
        raise
    yield from buffer


def _remove_depth(tracks: Tracks, stereo_fault: str) -> Tracks:
    return replace(
        tracks,
        positions=tracks.positions * np.nan,
        covariances=tracks.covariances * np.nan,
        states_3d=np.full(len(tracks), LOST, STATES.dtype),
        last_measured_3d=tracks.last_measured_3d * np.nan,
        stereo_fault=stereo_fault,
    )


def _negate_stamps(tracks: Tracks) -> Tracks:
    names = ("stamp", "last_measured", "last_measured_3d", "false_since")
    return replace(tracks, **{name: -getattr(tracks, name) for name in names})


def _merge_passes(forward: Tracks, backward: Tracks) -> Tracks:
    """Add the points that only `backward` has. A stereo fault in the forward pass invalidates their depth too."""
    backward = select_rows(backward, ~np.isin(backward.ids, forward.ids))
    if forward.stereo_fault and not backward.stereo_fault:
        backward = _remove_depth(backward, forward.stereo_fault)
    arrays: dict[str, Any] = {
        name: np.concatenate([rows, getattr(backward, name)]) for name, rows in get_point_arrays(forward).items()
    }
    return replace(forward, **arrays).by_rising_id()
