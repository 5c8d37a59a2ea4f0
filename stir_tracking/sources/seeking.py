"""Access to a recording's frames by range, by number, and in reverse."""

import math
import re
import shutil
import tempfile
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame, check_continuity
from stir_tracking.sources.prefetch import prefetch_items
from stir_tracking.sources.recording import ReadRequest, Recording
from stir_tracking.utils.disk_stack import open_disk_stack

STAMP_TOLERANCE = 1e-5  # seconds; a stamp copied from a table is rounded
MIN_UNIX_TIME = 1e8  # seconds; a larger time is an absolute stamp
MIN_SEEK_DISTANCE = 16  # frames; up to this distance, decoding is faster than seeking
MIN_CHUNK_LENGTH = 64  # frames, if disk space permits
MAX_CHUNK_BYTES = 1 << 30
_RANGE_BOUND = re.compile(r"(?P<frame>\d{1,12}) ?f|(?P<time>(\d+:){0,2}(\d+\.?\d*|\.\d+)(e[-+]?\d+)?) ?s?")


class FrameRange(NamedTuple):
    """A range of frame numbers, with both ends included."""

    first: int
    last: int
    frame_count: int
    """The frame count, which is less than `last - first + 1` if the numbers have gaps."""


class _RangeBound(NamedTuple):
    value: float
    is_frame_number: bool

    @staticmethod
    def parse(parameter: str, text: str) -> "_RangeBound":
        if not (match := _RANGE_BOUND.fullmatch(text.strip().lower().replace(",", "."))):
            raise StirError(
                f"`{parameter}` is {text[:30]!r}: pass seconds, as in 2.5 or 1:02.5, or a frame number, as in 120f"
            )
        if match["frame"]:
            return _RangeBound(int(match["frame"]), True)
        fields = reversed(match["time"].split(":"))
        return _RangeBound(sum(float(field) * 60**power for power, field in enumerate(fields)), False)

    def compute_offset(self, number: int, stamp: float, first_stamp: float) -> float:
        """Return how far a frame is past this bound. A time is relative to `first_stamp`, unless it is Unix time."""
        if self.is_frame_number:
            return number - self.value
        is_absolute = min(first_stamp, self.value) > MIN_UNIX_TIME
        return stamp - self.value if is_absolute else stamp - first_stamp - self.value


def find_frame_range(recording: Recording, start: str | None, end: str | None) -> FrameRange:
    """Return the frames from `start` to `end` inclusive, each a time or a frame such as 120f. Reads up to `end`."""
    start_bound = _RangeBound.parse("start", start or "0")
    end_bound = _RangeBound.parse("end", end) if end else None
    first = last = frame_count = 0
    first_stamp = last_stamp = math.nan
    for number, stamp in recording.read_timeline():
        if math.isnan(first_stamp):
            first_stamp = stamp
        if end_bound and end_bound.compute_offset(number, stamp, first_stamp) > STAMP_TOLERANCE:
            break
        check_continuity(number, stamp - last_stamp)
        last = number
        last_stamp = stamp
        if start_bound.compute_offset(number, stamp, first_stamp) >= -STAMP_TOLERANCE:
            first = first if frame_count else number
            frame_count += 1
    else:
        if math.isnan(first_stamp):
            next(recording.frames(), None)  # may raise a more specific error
            raise StirError("the input contains no readable image")
        if not frame_count:
            raise StirError(
                f"`start` {start} is past the input's end, which is at {last_stamp - first_stamp:g} s or frame {last}: "
                "pass seconds, or a frame number, as in 120f"
            )
    if not frame_count:
        raise StirError(f"there is no frame from `start` {start or 0} to `end` {end}: the end must be after the start")
    return FrameRange(first, last, frame_count)


class FrameReader:
    """Thread-safe random access to a recording. Decodes forward to a nearby frame, and seeks to any other."""

    def __init__(self, recording: Recording, use_fast_seek: bool = False) -> None:
        self._recording = recording
        self._use_fast_seek = use_fast_seek
        # Only the thread that opened an sqlite3 bag may read it.
        self._executor = ThreadPoolExecutor(1)
        self._frames: Generator[Frame, None, None] | None = None
        self._last_frame: Frame | None = None
        self._last_requested_number = 0

    def read_frame(self, number: int) -> Frame:
        """Return frame `number`. Raises `StirError` if it is missing or corrupt."""
        return self._executor.submit(self._decode_frame, number).result()

    def close(self) -> None:
        self._executor.submit(self._close_stream)
        self._executor.shutdown()

    def __enter__(self) -> "FrameReader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode_frame(self, number: int) -> Frame:
        frame = self._last_frame
        self._last_frame = None  # if decoding raises, the next call seeks
        # A seek decodes from the keyframe, at about half the cost per frame.
        max_distance = max(MIN_SEEK_DISTANCE, (number - self._recording.find_keyframe(number)) // 2)
        if frame is None or self._frames is None or not 0 <= number - self._last_requested_number <= max_distance:
            self._close_stream()
            self._frames = self._recording.read(
                ReadRequest(max(number, 0), suppress_warnings=True, use_fast_seek=self._use_fast_seek)
            )
            frame = None
        if frame is None or (frame.number or 0) < number:
            frame = next((candidate for candidate in self._frames if (candidate.number or 0) >= number), None)
        self._last_frame = frame
        self._last_requested_number = number
        if frame is None or frame.number != number:
            raise StirError(f"frame {number} is missing or corrupt")
        return frame

    def _close_stream(self) -> None:
        if self._frames is not None:
            self._frames.close()


def read_first_frame(recording: Recording, first: int) -> Frame:
    """Return the first valid frame whose number is at least `first`."""
    with closing(recording.read_range(first)) as frames:
        if (frame := next(frames, None)) is None:
            suffix = f" at or after frame {first}" if first else ""
            raise StirError(f"the input contains no readable image{suffix}")
    return frame


def read_frames_forward(recording: Recording, first: int, last: int) -> Generator[Frame, None, None]:
    """Yield the frames from `first` to `last`, prefetched in a background thread. Warns of corrupt frames."""
    return prefetch_items(recording.read(ReadRequest(first, last)), lambda frame: 2 * frame.left.nbytes)


def read_frames_backward(
    recording: Recording, first: int, last: int, max_chunk_bytes: int = MAX_CHUNK_BYTES
) -> Generator[Frame, None, None]:
    """Yield the frames from `last` to `first`. Decoders run forward, so chunks are reversed in a temporary file."""
    available_bytes = min(max_chunk_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 4)
    frame_bytes = read_first_frame(recording, first).left.nbytes * (2 if recording.is_stereo else 1)
    max_chunk_length = max(available_bytes // frame_bytes, 1)
    with open_disk_stack() as chunk:
        while last >= first:
            earliest = max(last + 1 - max_chunk_length, first)
            start = recording.find_keyframe(max(last + 1 - MIN_CHUNK_LENGTH, earliest))
            if start < earliest:
                start = max(recording.find_keyframe(last), earliest)
            with closing(recording.read_range(start, last)) as frames:
                for frame in frames:
                    chunk.push(frame)
            yield from chunk.drain()
            last = start - 1
