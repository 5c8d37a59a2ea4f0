"""Pairs live left and right images, and falls back to the left camera alone when the right one times out."""

import math
import time
from collections import deque
from collections.abc import Callable
from statistics import median

from stir_tracking.ros.camera.image_subscriber import ReceivedImage
from stir_tracking.settings import InputSettings
from stir_tracking.sources.synchronization import LEFT, RIGHT, StereoPair, StereoSynchronizer

RIGHT_IMAGE_TIMEOUT = 0.5  # seconds


class LiveSynchronizer:
    """While both cameras publish, only complete pairs are output: a left image is stale once known to be unpaired."""

    def __init__(
        self, settings: InputSettings, is_stereo: bool, on_pair: Callable[[StereoPair[ReceivedImage]], None]
    ) -> None:
        self.unpaired_count = 0
        """The number of left images that had no matching right image."""
        self.last_output_time = -math.inf
        self._is_stereo = is_stereo
        self._on_pair = on_pair
        self._clock_offsets = [math.nan, math.nan]  # per camera: the last stamp minus its arrival time
        self._recent_skews: deque[float] = deque(maxlen=9)
        self._last_arrival_time = -math.inf
        self._last_pair_time = -math.inf
        self._waiting_since = math.inf
        self._latest_unpaired: StereoPair[ReceivedImage] | None = None
        self.apply_settings(settings)

    def apply_settings(self, settings: InputSettings) -> None:
        """Also discards the queued images, whose stamps include the previous offset."""
        self._settings = settings
        self._synchronizer: StereoSynchronizer[ReceivedImage] = StereoSynchronizer(settings)
        self.clear()

    def clear(self) -> None:
        self._synchronizer.clear()
        self._is_left_only = not self._is_stereo
        self._stop_waiting()

    @property
    def slop(self) -> float:
        return self._synchronizer.slop

    @property
    def skew(self) -> float:
        """Seconds by which the right stamps are later, after subtracting the offset.

        Without recent pairs, the estimate assumes that both cameras have the same transport latency.
        """
        if self._last_arrival_time - self._last_pair_time < RIGHT_IMAGE_TIMEOUT:
            return median(self._recent_skews)
        if self._is_left_only:
            return math.nan
        return self._clock_offsets[RIGHT] - self._settings.offset - self._clock_offsets[LEFT]

    def add_image(self, camera_index: int, received: ReceivedImage) -> None:
        self._last_arrival_time = time.monotonic()
        self._clock_offsets[camera_index] = received.image.stamp - self._last_arrival_time
        if camera_index == RIGHT:
            self._is_left_only = False
            self._stop_waiting()
        self._process_pairs(self._synchronizer.add(camera_index, received.image.stamp, received))
        if self._is_left_only:
            self._process_pairs(self._synchronizer.flush())
        elif self._synchronizer.pending_count or self._latest_unpaired:
            self._waiting_since = min(self._waiting_since, self._last_arrival_time)

    def check_right_timeout(self) -> None:
        """Switch to left-only output if a left image has waited for RIGHT_IMAGE_TIMEOUT."""
        if time.monotonic() - self._waiting_since > RIGHT_IMAGE_TIMEOUT:
            self._process_pairs(self._synchronizer.flush())
            if self._latest_unpaired:
                self._is_left_only = True
                self._output_pair(self._latest_unpaired)

    def _stop_waiting(self) -> None:
        self._waiting_since = math.inf
        self._latest_unpaired = None

    def _process_pairs(self, pairs: list[StereoPair[ReceivedImage]]) -> None:
        for pair in pairs:
            if pair.right is not None:
                self._last_pair_time = self._last_arrival_time
                self._recent_skews.append(pair.skew)
            elif self._is_stereo:
                self.unpaired_count += 1
            if pair.right is not None or self._is_left_only:
                self._output_pair(pair)
            else:
                self._latest_unpaired = pair

    def _output_pair(self, pair: StereoPair[ReceivedImage]) -> None:
        self._stop_waiting()
        self.last_output_time = time.monotonic()
        self._on_pair(pair)
