"""Serves frames as JPEG, with a latency low enough for scrubbing.

Decoding one frame of a video may require hundreds of others. While the server is idle, two threads therefore prefetch:
previews from the entire recording, to display during a drag, and the frames before the current one, for stepping back.
"""

import math
import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice, takewhile

import cv2

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame
from stir_tracking.sources.recording import ReadRequest, Recording
from stir_tracking.sources.seeking import FrameReader

JPEG_QUALITY = 90
# Both limits apply to the recent frames and to the previews separately.
MAX_CACHE_BYTES = 256 << 20
MAX_CACHED_FRAME_COUNT = 1500  # one for each pixel of the slider
INITIAL_PREVIEW_COUNT = 100  # keyframes, which are decoded within seconds
LOOKBACK_FRAME_COUNT = 80
LOOKBACK_CHUNK_FRAME_COUNT = 30  # bounds the delay, as the frame nearest to the current one is decoded last
IDLE_SECONDS = 0.4  # without a request


class FrameCache:
    def __init__(self, recording: Recording, frame_numbers: list[int]) -> None:
        self._recording = recording
        self._frame_numbers = frame_numbers
        # Keyframes have their own reader, so they never wait for a slow seek.
        self._keyframe_reader = FrameReader(recording)
        self._interframe_reader = FrameReader(recording, use_fast_seek=True)
        self._recent_jpegs: dict[int, bytes] = {}
        self._preview_jpegs: dict[int, bytes] = {}
        self._lock = threading.Lock()
        self._close_event = threading.Event()
        self._threads: list[threading.Thread] = []
        self._current_number = frame_numbers[0]
        self._is_stepping_back = False
        self._last_request_time = math.inf  # not idle during a request, or before the page's first one

    def read_frame(self, number: int) -> Frame:
        """Decode a frame, bypassing the cache."""
        reader = self._keyframe_reader if self._is_keyframe(number) else self._interframe_reader
        return reader.read_frame(number)

    def get_jpeg(self, number: int) -> bytes:
        """Return the left image of a frame, and make it the current frame for prefetching."""
        self._is_stepping_back = 0 < self._current_number - number < LOOKBACK_FRAME_COUNT / 4
        self._current_number = number
        self._last_request_time = math.inf
        try:
            cached_jpeg = self._recent_jpegs.get(number) or self._preview_jpegs.get(number)
            return cached_jpeg or self._add_recent_frame(self.read_frame(number))
        finally:
            self._last_request_time = time.monotonic()

    def find_nearest_available(self, number: int) -> int:
        """Return the nearest frame number that is cached or is the preceding keyframe."""
        self._last_request_time = max(self._last_request_time, time.monotonic())
        with self._lock:
            candidates = [self._recording.find_keyframe(number), *self._recent_jpegs, *self._preview_jpegs]
        return min(candidates, key=lambda candidate: abs(candidate - number))

    def start_prefetching(self, is_paused: Callable[[], bool]) -> None:
        """Start the threads, unless every frame is a keyframe. No preview is decoded while `is_paused` is true."""
        if all(map(self._is_keyframe, self._frame_numbers)):
            return
        self._threads = [
            threading.Thread(target=self._prefetch_preceding_frames, daemon=True),
            threading.Thread(target=self._prefetch_previews, args=[is_paused], daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._close_event.set()
        for thread in self._threads:
            thread.join()
        self._keyframe_reader.close()
        self._interframe_reader.close()

    def _is_keyframe(self, number: int) -> bool:
        return self._recording.find_keyframe(number) == number

    def _is_cached(self, number: int) -> bool:
        return number in self._recent_jpegs or number in self._preview_jpegs

    def _is_idle(self) -> bool:
        return time.monotonic() - self._last_request_time > IDLE_SECONDS

    def _add_recent_frame(self, frame: Frame) -> bytes:
        jpeg = _encode_jpeg(frame)
        with self._lock:
            self._recent_jpegs[frame.number or 0] = jpeg
            while len(self._recent_jpegs) > _estimate_capacity(jpeg):
                del self._recent_jpegs[next(iter(self._recent_jpegs))]
        return jpeg

    def _add_preview(self, frame: Frame) -> bytes:
        jpeg = _encode_jpeg(frame)
        with self._lock:
            self._preview_jpegs[frame.number or 0] = jpeg
        return jpeg

    def _prefetch_preceding_frames(self) -> None:
        handled_number = None
        while not self._close_event.wait(IDLE_SECONDS / 8):
            current_number = self._current_number
            if current_number == handled_number or not self._is_cached(current_number):
                continue
            if not (self._is_stepping_back or self._is_idle()):
                continue
            handled_number = current_number
            index = bisect_left(self._frame_numbers, current_number)
            preceding_numbers = self._frame_numbers[max(index - LOOKBACK_FRAME_COUNT, 0) : index]
            missing_numbers = [number for number in preceding_numbers if not self._is_cached(number)]
            chunk = missing_numbers[-LOOKBACK_CHUNK_FRAME_COUNT:]
            if chunk and current_number - chunk[-1] <= LOOKBACK_FRAME_COUNT - LOOKBACK_CHUNK_FRAME_COUNT:
                self._prefetch_range(max(chunk[0], self._recording.find_keyframe(chunk[-1])), chunk[-1])
                if self._is_cached(chunk[-1]):
                    handled_number = None  # earlier frames may still be missing

    def _prefetch_range(self, first: int, last: int) -> None:
        """Stops early if the current frame moves away from the range."""
        with (
            suppress(StirError),
            closing(
                self._recording.read(ReadRequest(first, last, suppress_warnings=True, use_fast_seek=True))
            ) as frames,
        ):
            for frame in frames:
                if self._close_event.is_set() or not first <= self._current_number <= last + 2 * LOOKBACK_FRAME_COUNT:
                    return
                self._add_recent_frame(frame)

    def _prefetch_previews(self, is_paused: Callable[[], bool]) -> None:
        """Caches a sample of keyframes, then evenly spaced frames. A decoding error is reported only on request."""

        def wait_until_idle() -> bool:
            """Return False if the cache was closed."""
            while (is_paused() or not self._is_idle()) and not self._close_event.wait(IDLE_SECONDS):
                pass
            return not self._close_event.is_set()

        keyframe_numbers = list(filter(self._is_keyframe, self._frame_numbers))
        for number in keyframe_numbers[:: len(keyframe_numbers) // INITIAL_PREVIEW_COUNT + 1]:
            if wait_until_idle():
                with suppress(StirError), closing(self._recording.read_range(number, number)) as frames:
                    for frame in islice(frames, 1):
                        self._add_preview(frame)
        stride = 1
        with suppress(StirError), closing(self._recording.read_range(0)) as frames:
            for index, frame in enumerate(takewhile(lambda _: wait_until_idle(), frames)):
                if index % stride == 0:
                    capacity = _estimate_capacity(self._add_preview(frame))
                    stride = max(stride, math.ceil(len(self._frame_numbers) / capacity))


def _estimate_capacity(jpeg: bytes) -> float:
    """Return how many images of this size a cache may contain."""
    return min(MAX_CACHE_BYTES / len(jpeg), MAX_CACHED_FRAME_COUNT)


def _encode_jpeg(frame: Frame) -> bytes:
    image = cv2.cvtColor(frame.left, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()
