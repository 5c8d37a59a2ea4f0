"""Pairs left and right images by stamp, for live topics, bags, videos and image directories."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from stir_tracking.settings import InputSettings

LEFT, RIGHT = 0, 1
MAX_QUEUE_SIZE = 8  # images per camera
MIN_PERIOD = 0.01  # seconds; assumed until a camera's period is measured


@dataclass(frozen=True)
class StereoPair[Image]:
    stamp: float
    """The left image's stamp."""
    left: Image
    right: Image | None = None
    skew: float = 0.0
    """The right stamp minus the left stamp, in seconds, after subtracting the configured offset."""


class StereoSynchronizer[Image]:
    """Pairs two images if they are mutual nearest neighbours in time, within the slop.

    Each left image is emitted once, in order, with or without a match, as soon as no later image can change the result.
    """

    def __init__(self, settings: InputSettings) -> None:
        self._settings = settings
        self._queues: list[deque[tuple[float, Image]]] = [deque(), deque(maxlen=MAX_QUEUE_SIZE)]
        self._recent_stamps: list[deque[float]] = [deque(maxlen=MAX_QUEUE_SIZE), deque(maxlen=MAX_QUEUE_SIZE)]
        self._periods = [math.inf, math.inf]

    @property
    def slop(self) -> float:
        """The limit on the skew of a pair, in seconds."""
        return self._settings.compute_slop(self._periods[LEFT])

    @property
    def pending_count(self) -> int:
        """The number of left images that have not been emitted."""
        return len(self._queues[LEFT])

    def add(self, camera_index: int, stamp: float, image: Image) -> list[StereoPair[Image]]:
        """Queue an image from the `LEFT` or `RIGHT` camera, and return the pairs that are now final."""
        stamp -= camera_index * self._settings.offset
        stamps = self._recent_stamps[camera_index]
        pairs = self._handle_time_reversal(camera_index, stamps[-1], stamp) if stamps and stamp < stamps[-1] else []
        stamps.append(stamp)
        if intervals := [later - earlier for earlier, later in pairwise(stamps) if later > earlier]:
            self._periods[camera_index] = median(intervals)
        self._queues[camera_index].append((stamp, image))
        while self.pending_count > MAX_QUEUE_SIZE or (self.pending_count and self._is_next_pair_final()):
            pairs.append(self._pop_pair())
        return pairs

    def flush(self) -> list[StereoPair[Image]]:
        """Return a pair for each queued left image, without waiting for closer matches."""
        return [self._pop_pair() for _ in range(self.pending_count)]

    def clear(self) -> None:
        for queue in self._queues:
            queue.clear()

    def _handle_time_reversal(self, camera_index: int, previous_stamp: float, stamp: float) -> list[StereoPair[Image]]:
        """Restart after a decreasing stamp, as when a bag loops. The other camera may have restarted already."""
        self._recent_stamps[camera_index].clear()
        if camera_index == RIGHT:
            return []
        pairs = self.flush()
        midpoint = (previous_stamp + stamp) / 2
        self._queues[RIGHT] = deque((entry for entry in self._queues[RIGHT] if entry[0] <= midpoint), MAX_QUEUE_SIZE)
        return pairs

    def _is_next_pair_final(self) -> bool:
        left_queue, right_queue = self._queues
        if not right_queue:
            return False
        left_stamp = left_queue[0][0]
        skew = right_queue[self._find_nearest_right_index()][0] - left_stamp
        period = min(self._periods)
        if abs(skew) < min(self.slop, (period if period < math.inf else MIN_PERIOD) / 2):
            return True
        # A closer right image may still arrive, or a left image that is closer to this right image.
        return right_queue[-1][0] >= left_stamp and (not 0 < skew < self.slop or len(left_queue) > 1)

    def _find_nearest_right_index(self) -> int:
        left_stamp = self._queues[LEFT][0][0]
        distances = [abs(right_stamp - left_stamp) for right_stamp, _ in self._queues[RIGHT]]
        return distances.index(min(distances))

    def _pop_pair(self) -> StereoPair[Image]:
        left_queue, right_queue = self._queues
        right_index = self._find_nearest_right_index() if right_queue else None
        left_stamp, left = left_queue.popleft()
        if right_index is None:
            return StereoPair(left_stamp, left)
        right_stamp, right = right_queue[right_index]
        skew = round(right_stamp - left_stamp, 6)  # the resolution of Unix time in a float64
        is_next_left_closer = left_queue and abs(right_stamp - left_queue[0][0]) < abs(right_stamp - left_stamp)
        if abs(skew) >= self.slop or is_next_left_closer:
            return StereoPair(left_stamp, left)
        for _ in range(right_index + 1):
            right_queue.popleft()
        return StereoPair(left_stamp, left, right, skew)


def synchronize_streams[Image](
    left_stream: Iterable[tuple[float, Image]], right_stream: Iterable[tuple[float, Image]], settings: InputSettings
) -> Iterator[StereoPair[Image]]:
    """Yield a pair for each left image of two recorded (stamp, image) streams. Reads only a few images ahead."""
    synchronizer: StereoSynchronizer[Image] = StereoSynchronizer(settings)
    right_entries = _add_merge_times(right_stream)
    right = next(right_entries, None)
    for merge_time, left in _add_merge_times(left_stream):
        while right is not None and right[0] - settings.offset <= merge_time:
            yield from synchronizer.add(RIGHT, *right[1])
            right = next(right_entries, None)
        yield from synchronizer.add(LEFT, *left)
    if right is not None:
        yield from synchronizer.add(RIGHT, *right[1])
    yield from synchronizer.flush()


def _add_merge_times[Image](stream: Iterable[tuple[float, Image]]) -> Iterator[tuple[float, tuple[float, Image]]]:
    """Yield each entry with the minimum of its stamp and the next, so that an outlier cannot block the stream."""
    previous = None
    for entry in stream:
        if previous is not None:
            yield min(previous[0], entry[0]), previous
        previous = entry
    if previous is not None:
        yield previous[0], previous
