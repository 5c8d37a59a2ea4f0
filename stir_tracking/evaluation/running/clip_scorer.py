"""Scores a stream of tracker outputs on one clip. The outputs come from a `Tracker` or from a node."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from stir_tracking.datasets.clips import ANCHORS, LAST_FRAME_STAMP, NEAREST, Clip, Labels
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import ClipResult, describe_clip
from stir_tracking.evaluation.frame_scoring import FramePrediction, score_frame
from stir_tracking.evaluation.metrics import MetricSums, compute_displacement_sums
from stir_tracking.evaluation.prediction_files import encode_predictions_2025, encode_predictions_2026
from stir_tracking.evaluation.running.failure_cases import FailureCaseCollector
from stir_tracking.frames import Array, Frame, format_size
from stir_tracking.utils.latency import FIRST_TIMED_FRAME_2026, WARM_UP_FRAMES


def read_scored_frames(clip: Clip) -> Iterator[tuple[int, Frame, bool]]:
    """Yield (number, frame, is_last) for each frame of `clip`, starting at the query frame."""
    frames = ((number, frame) for number, frame in clip.read_frames() if frame.stamp >= clip.query_stamp)
    current = next(frames, None)
    if current is None:
        raise StirError("the recording ends before its queries")
    if (size := current[1].size) != clip.size:
        raise StirError(f"its frames are {format_size(size)}, but its labels are for {format_size(clip.size)}")
    while current is not None:
        upcoming = next(frames, None)
        yield *current, upcoming is None
        current = upcoming


class ClipScorer:
    def __init__(self, clip: Clip, should_collect_failure_cases: bool) -> None:
        self._clip = clip
        self._should_collect_failure_cases = should_collect_failure_cases
        self._missing_sample = FramePrediction.create_missing(len(clip.queries.pixels))
        self._samples_by_stamp: dict[float, FramePrediction] = {}
        self._samples_by_number: dict[int, FramePrediction] = {}
        self._skipped_numbers: list[int] = []
        self._counts: Counter[str] = Counter()
        self._latencies: list[float] = []
        self._failure_cases: FailureCaseCollector | None = None
        self._latest: tuple[int, Array, FramePrediction] | None = None

    def record_frame(self, number: int, frame: Frame, sample: FramePrediction, is_dropped: bool = False) -> None:
        """Record the tracker's output. Call this for every frame that it receives, starting at the query frame."""
        clip = self._clip
        self._counts.update(
            frames=1, dropped=int(is_dropped), outputs=len(sample.pixels), measured=int((sample.measured == 1).sum())
        )
        is_warm = number >= FIRST_TIMED_FRAME_2026 if clip.is_stir_2026 else self._counts["frames"] > WARM_UP_FRAMES
        if is_warm and not is_dropped:
            self._latencies.append(sample.latency)
        if clip.is_stir_2026:
            self._samples_by_number[number] = sample
        if self._should_collect_failure_cases and self._latest is None:
            self._failure_cases = FailureCaseCollector(clip, frame.left)
        self._latest = number, frame.left, sample
        if (labels := clip.labels.get(frame.stamp)) is not None:
            self._samples_by_stamp[frame.stamp] = sample
            if self._failure_cases:
                self._failure_cases.record_frame(number, frame.left, sample, labels)

    def record_skipped_frame(self, number: int) -> None:
        """A frame that the tracker does not receive repeats the previous prediction."""
        if self._clip.is_stir_2026:
            self._skipped_numbers.append(number)

    def compute_result(self, failure: str = "", final_sample: FramePrediction | None = None) -> ClipResult:
        """Return the clip's result. Labels without an output are misses. `final_sample` overrides the last output."""
        clip = self._clip
        result = ClipResult(
            dict(self._counts), describe_clip(clip), self._latencies, failure=failure, notes=list(clip.notes)
        )
        if clip.protocol == NEAREST:
            if final_sample is None:
                final_sample = self._latest[2] if self._latest and not failure else self._missing_sample
            self._samples_by_stamp[LAST_FRAME_STAMP] = final_sample
            result.predictions = encode_predictions_2025(final_sample)
            if self._failure_cases and self._latest and clip.labels:
                self._failure_cases.record_frame(*self._latest[:2], final_sample, clip.labels[LAST_FRAME_STAMP])
        elif clip.is_stir_2026:
            samples = self._samples_by_number
            for number in self._skipped_numbers:
                samples[number] = samples.get(number - 1, self._missing_sample)
            required = dict.fromkeys([*range(clip.frame_count), *clip.frame_indices.values()], self._missing_sample)
            result.predictions = encode_predictions_2026(required | samples)
            if unreadable_count := len(required.keys() - samples.keys()):
                result.failure = failure or f"{unreadable_count} frames cannot be read, and are written as misses"
            if clip.is_truncated:
                result.failure = (
                    failure or f"its video is truncated: frames from {clip.frame_count} on have no prediction"
                )
        scored_labels = {stamp: labels for stamp, labels in clip.labels.items() if stamp > clip.query_stamp}
        if absent_count := sum(stamp not in self._samples_by_stamp for stamp in scored_labels):
            result.failure = failure or f"{absent_count} labelled frames are not in the recording"
        result.sums |= self._compute_metric_sums(scored_labels)
        if self._failure_cases:
            result.image = self._failure_cases.render_worst_frame()
            result.worst_points = self._failure_cases.describe_worst_points()
        return result

    def _compute_metric_sums(self, labels_by_stamp: dict[float, Labels]) -> MetricSums:
        samples = [self._samples_by_stamp.get(stamp, self._missing_sample) for stamp in labels_by_stamp]
        if self._clip.protocol == ANCHORS:
            anchors = np.concatenate([labels.pixels for labels in labels_by_stamp.values()])
            return compute_displacement_sums(
                np.concatenate([sample.pixels for sample in samples]), anchors, self._clip.size
            )
        sums: Counter[str] = Counter()
        for sample, labels in zip(samples, labels_by_stamp.values(), strict=True):
            sums.update(score_frame(self._clip, sample, labels))
        return dict(sums)
