"""Tracks points through an entire video in one call, forward and backward from each query."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stir_tracking.errors import StirError, replace_parameter_names
from stir_tracking.frames import Array
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.pipeline.frame_sequence import ArraySequence, FrameSequence, RecordingSequence
from stir_tracking.pipeline.sequence_runner import SequenceRunner, TrackedFrame
from stir_tracking.settings import InputSettings
from stir_tracking.sources.queries import Query
from stir_tracking.sources.seeking import find_frame_range
from stir_tracking.tracking.tracker import DEFAULT_FRAME_PERIOD, Tracker
from stir_tracking.tracks import MEASURED

Video = Array | Sequence[Array] | str | os.PathLike[str]
MAX_MEAN_NUMBER_STEP = 2000
"""Limits the result's size, as it has a row per frame number."""
_PARAMETER_NAMES = {"calibration": "`camera`", "input": "`frames`"}


@dataclass(frozen=True, eq=False)
class VideoTracks:
    """Row t is frame number t, and column n is query n. A frame that is missing from a file is NaN and not visible."""

    stamps: Array
    """(T,), seconds."""
    pixels: Array
    """(T, N, 2)."""
    visible: Array
    """(T, N), true where measured."""
    pixel_variances: Array
    """(T, N), per axis."""
    positions: Array | None = None
    """(T, N, 3), metres. Like the next two fields, None without a calibration."""
    visible_3d: Array | None = None
    covariances: Array | None = None


def track_video(
    frames: Video,
    queries: ArrayLike,
    fps: float | None = None,
    right: Video | None = None,
    camera: StereoCamera | None = None,
    *,
    left_topic: str | None = None,
    right_topic: str | None = None,
    **settings: Any,
) -> VideoTracks:
    """Return the track of each query, a row of (frame, u, v), on every frame.

    `frames` and `right` are RGB uint8 of shape (T, H, W, 3), or paths. `fps` defaults to 25 for arrays, and to a file's
    frame rate. `left_topic` and `right_topic` select the images in a bag. Other keywords are the fields of
    `TrackerSettings` and `InputSettings`.
    """
    points = _parse_queries(queries)
    input_keywords = {name: settings.pop(name) for name, _ in InputSettings.definitions() if name in settings}
    input_settings = InputSettings(**input_keywords)
    if fps is not None and not (isinstance(fps, Real) and 0 < fps <= 1000):
        raise StirError(f"`fps` is {fps!r}: it must be above 0 and at most 1000")
    settings.setdefault("history", 0.0)
    tracker = Tracker(camera=camera, **settings)
    if right is not None and isinstance(right, str | os.PathLike) != isinstance(frames, str | os.PathLike):
        raise StirError("only one of `frames` and `right` is a path: pass both as paths, or both as arrays")

    sequence: FrameSequence
    if isinstance(frames, str | os.PathLike):
        # Imported here, so that callers with arrays do not load the video and bag libraries.
        from stir_tracking.sources.source import SourceConfig

        right_path = Path(right) if isinstance(right, str | os.PathLike) else None
        source = SourceConfig(Path(frames), right_path, (), left_topic, right_topic, fps, input_settings)
        with _translate_parameter_names():
            recording, tracker.camera = source.open_with_camera(camera)
        frame_range = find_frame_range(recording, None, None)
        if frame_range.last > MAX_MEAN_NUMBER_STEP * frame_range.frame_count:
            raise StirError(
                f"{frames} has {frame_range.frame_count} frames with numbers up to {frame_range.last}: "
                "number them consecutively"
            )
        sequence = RecordingSequence(recording, frame_range)
        runner = SequenceRunner(tracker, points, recording.camera_lookup)
    else:
        if left_topic or right_topic:
            raise StirError("`frames` is not a bag, so it has no topics: omit `left_topic` and `right_topic`")
        sequence = ArraySequence(frames, right, fps or 1 / DEFAULT_FRAME_PERIOD, input_settings)
        if camera is not None and sequence.first_frame.right is None:
            raise StirError("`camera` requires both views: pass `right` or `side_by_side`")
        runner = SequenceRunner(tracker, points)

    sequence.check_queries(points, tracker.settings.max_points)
    with closing(sequence.run_tracker(runner, should_track_backward=True)) as steps:
        return stack_tracked_frames(steps, sequence.last_number + 1, len(points), has_3d=tracker.camera is not None)


def stack_tracked_frames(
    steps: Iterable[TrackedFrame], frame_count: int, point_count: int, has_3d: bool
) -> VideoTracks:
    """Stack `steps` into arrays with `frame_count` rows and `point_count` columns."""
    value_shapes: dict[str, tuple[int, ...]] = {"pixels": (2,), "pixel_variances": ()}
    state_fields = {"visible": "states"}
    if has_3d:
        value_shapes |= {"positions": (3,), "covariances": (3, 3)}
        state_fields |= {"visible_3d": "states_3d"}
    stamps = np.full(frame_count, math.nan)
    values = {name: np.full((frame_count, point_count, *shape), math.nan) for name, shape in value_shapes.items()}
    masks = {name: np.zeros((frame_count, point_count), bool) for name in state_fields}
    for step in steps:
        stamps[step.number] = step.tracks.stamp
        for name, array in values.items():
            array[step.number, step.tracks.ids] = getattr(step.tracks, name)
        for name, mask in masks.items():
            mask[step.number, step.tracks.ids] = getattr(step.tracks, state_fields[name]) == MEASURED
    return VideoTracks(stamps, **values, **masks)


@contextmanager
def _translate_parameter_names() -> Iterator[None]:
    """Replace the fields of `SourceConfig` with the parameters of `track_video`, in errors and warnings."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            yield
    except StirError as error:
        error.args = (replace_parameter_names(error, _PARAMETER_NAMES),)
        raise
    finally:
        for warning in caught:
            warnings.warn(replace_parameter_names(warning.message, _PARAMETER_NAMES), warning.category, stacklevel=4)


def _parse_queries(queries: ArrayLike) -> list[Query]:
    try:
        rows = np.array(np.asarray(queries), dtype=float, ndmin=2)
    except (TypeError, ValueError):
        rows = np.empty(1)
    if rows.size and (rows.ndim != 2 or rows.shape[1] != 3):
        raise StirError("`queries` must be rows of (frame, u, v), as in [[0, 640, 512], [90, 700, 400]]")
    points = []
    for index, (frame, u, v) in enumerate(rows.reshape(-1, 3).tolist()):
        if not (frame.is_integer() and frame >= 0):
            raise StirError(f"query {index}: its frame is {frame:g}, but must be a non-negative integer")
        points.append(Query(u, v, int(frame), f"query {index}"))
    return points
