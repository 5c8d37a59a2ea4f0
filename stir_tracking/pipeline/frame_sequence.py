"""The set-up that `stir track` and `track_video` share: the frames to track, from a recording or from arrays."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame, Size, describe_invalid_pixel
from stir_tracking.pipeline.sequence_runner import SequenceRunner, TrackedFrame, check_query_frames
from stir_tracking.settings import InputSettings
from stir_tracking.sources.frame_layout import make_frame
from stir_tracking.sources.queries import Query
from stir_tracking.sources.recording import ALL_FRAMES, Recording
from stir_tracking.sources.seeking import FrameRange, read_first_frame, read_frames_backward, read_frames_forward

FrameGenerator = Generator[Frame, None, None]


class FrameSequence(ABC):
    """Numbered frames that can be read in both directions."""

    first_number: int
    last_number: int
    first_frame: Frame
    """The first frame that can be decoded."""

    @abstractmethod
    def read_forward(self) -> FrameGenerator: ...

    @abstractmethod
    def read_backward(self) -> FrameGenerator: ...

    @property
    def size(self) -> Size:
        return self.first_frame.size

    def check_queries(self, queries: Sequence[Query], max_points: int, has_explicit_end: bool = False) -> None:
        """Raise `StirError` unless `queries` fit in `max_points`, and lie in the image and in the frame range."""
        if len(queries) > max_points:
            raise StirError(f"{len(queries)} points exceed the limit of {max_points}: increase `max_points`")
        for query in queries:
            if reason := describe_invalid_pixel(query.u, query.v, self.size):
                raise StirError(f"{query.location}: {reason}")
        if has_explicit_end and (late := next((query for query in queries if query.frame > self.last_number), None)):
            raise StirError(
                f"{late.location}: frame {late.frame} is past the last frame up to `end`, {self.last_number}"
            )
        check_query_frames(queries, self.last_number)

    def needs_backward_pass(self, queries: Sequence[Query]) -> bool:
        return any(query.frame > self.first_number for query in queries)

    def run_tracker(self, runner: SequenceRunner, should_track_backward: bool) -> Generator[TrackedFrame, None, None]:
        """Yield the result for each frame. Closing the generator closes the input."""
        has_backward_pass = should_track_backward and self.needs_backward_pass(runner.queries)
        with closing(self.read_forward()) as frames, closing(self.read_backward()) as reversed_frames:
            yield from runner.run_passes(frames, reversed_frames if has_backward_pass else None)


class RecordingSequence(FrameSequence):
    """A range of a video, an image directory or a bag."""

    def __init__(self, recording: Recording, frame_range: FrameRange) -> None:
        self.recording = recording
        self.frame_range = frame_range
        self.first_number = frame_range.first
        self.last_number = frame_range.frame_count - 1 if frame_range.last == ALL_FRAMES.last else frame_range.last
        self.first_frame = read_first_frame(recording, frame_range.first)

    def read_forward(self) -> FrameGenerator:
        return read_frames_forward(self.recording, self.frame_range.first, self.frame_range.last)

    def read_backward(self) -> FrameGenerator:
        return read_frames_backward(self.recording, self.frame_range.first, self.frame_range.last)


class ArraySequence(FrameSequence):
    """Images in memory. `left` and `right` are indexable, with RGB uint8 items of shape (height, width, 3)."""

    def __init__(self, left: Any, right: Any, fps: float, settings: InputSettings) -> None:
        frame_count = _count_images(left, "frames")
        if right is not None and _count_images(right, "right") != frame_count:
            raise StirError(f"there are {frame_count} left frames but {len(right)} in `right`: pass equal counts")
        if right is not None and settings.side_by_side:
            raise StirError("with `side_by_side`, each image already contains the right view: omit `right`")
        self._left = left
        self._right = right
        self._fps = fps
        self._settings = settings
        self.first_number = 0
        self.last_number = frame_count - 1
        self.first_frame = next(self.read_forward())

    def read_forward(self) -> FrameGenerator:
        return self._read_frames(range(self.last_number + 1))

    def read_backward(self) -> FrameGenerator:
        return self._read_frames(range(self.last_number, -1, -1))

    def _read_frames(self, numbers: Iterable[int]) -> FrameGenerator:
        for number in numbers:
            right = None if self._right is None else np.asarray(self._right[number])
            yield make_frame(np.asarray(self._left[number]), right, number / self._fps, self._settings, number=number)


def _count_images(images: Any, parameter_name: str) -> int:
    shape = tuple(getattr(images, "shape", ()))
    is_indexable = hasattr(images, "__getitem__") and hasattr(images, "__len__")
    if not is_indexable or len(shape) not in (0, 4) or not len(images):
        actual = f"has shape {shape}" if shape else f"is an empty or unindexed {type(images).__name__}"
        raise StirError(
            f"`{parameter_name}` {actual}: pass RGB uint8 of shape (T, H, W, 3), a list of images, or a path"
        )
    return len(images)
