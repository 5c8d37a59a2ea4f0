"""Runs several trackers on one clip, which is decoded once."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from stir_tracking.datasets.clips import NEAREST, Clip, Labels
from stir_tracking.errors import CalibrationError, DiscontinuityError, StereoWarning, StirError
from stir_tracking.evaluation.clip_result import CONTROL, ClipResult, MethodKey
from stir_tracking.evaluation.frame_scoring import FramePrediction
from stir_tracking.evaluation.metrics import compute_segment_sums
from stir_tracking.evaluation.running.clip_scorer import ClipScorer, read_scored_frames
from stir_tracking.evaluation.running.config import EvaluationConfig, get_cached_method
from stir_tracking.frames import Frame
from stir_tracking.pipeline.sequence_runner import SequenceRunner, TrackedFrame, create_offline_tracker
from stir_tracking.settings import MAX_POINTS, TrackerSettings
from stir_tracking.sources.queries import Query
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.tracks import MEASURED, Tracks

Observer = Callable[[Frame, Tracks], None]


class _TrackerRun:
    """Feeds a clip's frames to one `SequenceRunner`, and scores its results.

    After a tracker fails, its remaining frames are misses and the other runs continue. Depth is scored as on live
    video, without retraction.
    """

    def __init__(self, tracker: Tracker, clip: Clip, stride: int, should_collect_failure_cases: bool = False) -> None:
        self.scorer = ClipScorer(clip, should_collect_failure_cases)
        self.sample = FramePrediction.create_missing(len(clip.queries.pixels))
        self.failure = ""
        self.stereo_fault = ""
        self.observer: Observer | None = None
        self._tracker = tracker
        self._clip = clip
        self._stride = stride
        self._submitted_count = 0
        self._unread_frames: deque[Frame] = deque()
        self._unscored_frames: deque[tuple[int, Frame]] = deque()
        self._steps = self._run_tracker()

    def submit_frame(self, number: int, frame: Frame, is_last: bool) -> None:
        """Queue `frame` unless the stride skips it, and score each frame whose lookahead is complete."""
        is_on_stride = self._submitted_count % self._stride == 0
        self._submitted_count += 1
        if not (is_on_stride or is_last or frame.stamp in self._clip.labels):
            self.scorer.record_skipped_frame(number)
            return
        if not self.failure:
            self._unread_frames.append(replace(frame, number=number) if frame.number is None else frame)
        self._unscored_frames.append((number, frame))
        self.score_frames(remaining_count=0 if is_last else self._tracker.lookahead)

    def score_frames(self, remaining_count: int) -> None:
        """Track and score queued frames until `remaining_count` are left."""
        while len(self._unscored_frames) > remaining_count:
            if not self.failure:
                self.sample = self._track_next_frame()
            number, frame = self._unscored_frames.popleft()
            self.scorer.record_frame(number, frame, self.sample, is_dropped=bool(self.failure))
            if self.observer is not None:
                self.observer(frame, self._tracker.tracks)

    def _track_next_frame(self) -> FramePrediction:
        try:
            step = next(self._steps)
        except (DiscontinuityError, CalibrationError):  # errors of the clip, which end every run
            self._unscored_frames.clear()
            raise
        except StirError as error:
            self.failure = str(error)
            return FramePrediction.create_missing(len(self._clip.queries.pixels))
        tracks = step.tracks
        self.stereo_fault = self.stereo_fault or tracks.stereo_fault
        measured = (tracks.states == MEASURED).astype(float)
        measured_3d = (tracks.states_3d == MEASURED).astype(float)
        sample = FramePrediction(tracks.pixels, measured, tracks.positions, measured_3d, step.latency)
        return sample.mask_stale_points(tracks.pixel_variances)

    def _run_tracker(self) -> Iterator[TrackedFrame]:
        first_number, _ = self._unscored_frames[0]
        queries = [Query(u, v, first_number, "the clip") for u, v in self._clip.query_pixels.tolist()]
        yield from SequenceRunner(self._tracker, queries, self._clip.get_camera).track_frames(self._read_frames())

    def _read_frames(self) -> Iterator[Frame]:
        # A step is requested only once its lookahead is queued, so the queue runs empty only at the end of the clip.
        while self._unread_frames:
            yield self._unread_frames.popleft()


def track_clip(
    clip: Clip, methods: Sequence[MethodKey], config: EvaluationConfig, observer: Observer | None
) -> dict[MethodKey, ClipResult]:
    """Return the result of each tracker in `methods`. `observer` receives the tracks of the first one."""
    warnings.filterwarnings("ignore", category=StereoWarning)  # the result reports it, with the clip's name
    runs = {}
    for method in methods:
        tracker = _get_tracker(method, config.tracker, config.run_id)
        runs[method] = _TrackerRun(tracker, clip, method.skip, method.method != CONTROL.method)
    runs[methods[0]].observer = observer
    segment_runs = {}
    if config.evaluation.segments and clip.masks is not None:
        mask_pixels = np.argwhere(clip.masks[0])[:, ::-1]
        segment_settings = replace(config.tracker, max_points=MAX_POINTS)
        segment_clip = replace(clip, camera=None, calibrations=None, queries=Labels(mask_pixels))
        for method in methods:
            tracker = _get_tracker(method, segment_settings, config.run_id, "segments")
            segment_runs[method] = _TrackerRun(tracker, segment_clip, method.skip)
    clip_error = _feed_runs(clip, [*runs.values(), *segment_runs.values()])

    results = {}
    for method, run in runs.items():
        failure = run.failure or clip_error
        is_control = method.method == CONTROL.method
        result = _finish_control(run.scorer, clip, failure) if is_control else run.scorer.compute_result(failure)
        result.has_crashed = bool(run.failure and result.failure)
        if run.stereo_fault:
            result.notes.append(run.stereo_fault)
        if (segment_run := segment_runs.get(method)) and clip.masks is not None:
            end_pixels = segment_run.sample.pixels * np.nan if failure else segment_run.sample.pixels
            result.sums |= compute_segment_sums(mask_pixels if is_control else end_pixels, clip.masks[1])
            if segment_run.failure and not (failure or is_control):
                result.failure = f"the segments count as missed: {segment_run.failure}"
                result.has_crashed = True
        results[method] = result
    return results


def _feed_runs(clip: Clip, runs: Sequence[_TrackerRun]) -> str:
    """Submit every frame to every run. Return the error that ended the clip early, or an empty string."""
    try:
        for number, frame, is_last in read_scored_frames(clip):
            for run in runs:
                run.submit_frame(number, frame, is_last)
    except StirError as error:
        for run in runs:
            with suppress(StirError):  # another run reaches the same invalid frame
                run.score_frames(remaining_count=0)
        return str(error)
    return ""


def _finish_control(scorer: ClipScorer, clip: Clip, failure: str) -> ClipResult:
    """On STIR, the control predicts the start labels, in 3D too, and so needs no video."""
    if clip.protocol != NEAREST:
        return scorer.compute_result(failure)
    pixels, positions = clip.queries
    if not len(positions):
        positions = FramePrediction.create_missing(len(pixels)).positions
    return scorer.compute_result(
        final_sample=FramePrediction(pixels, np.ones(len(pixels)), positions, np.ones(len(positions)))
    )


def _get_tracker(method: MethodKey, settings: TrackerSettings, run_id: str, purpose: str = "") -> Tracker:
    settings = replace(settings, tracker=method.method)
    return get_cached_method(run_id, (method, purpose), lambda: create_offline_tracker(settings))
