"""Detects a stalled video: bit-identical frames, or a frozen image to which capture or compression has added noise."""

import math
from collections import deque

import cv2
import numpy as np

from stir_tracking.frames import Array

SAMPLED_ROW_COUNT = 16

# Bit-identical frames. Both limits scale with frozen_after, so that increasing it relaxes every freeze rule.
DUPLICATE_TIMEOUT_FRACTION = 0.3  # 0.15 s at the default frozen_after
MAX_DRIFT_RATE = 0.02  # 1% of the image width at the default frozen_after
MAX_CADENCE = 0.21  # seconds between distinct images in a video whose frame rate was raised by repeating frames
CADENCE_HISTORY = 8  # images
SAMPLE_STEP = 4  # pixels

# Frozen images with added noise.
BLOCK_WIDTH = 8  # pixels, over which noise averages out and motion does not
MIN_BLOCK_CHANGE = 4  # grey levels
MIN_CHANGED_FRACTION = 0.005  # of the blocks
MIN_DRIFT_RATIO = 1.5  # of the accumulated difference to the frame-to-frame difference
MIN_DRIFT = 0.1  # squared grey levels
MAX_DARK_LEVEL = 8  # grey levels
MIN_SENSOR_NOISE = 0.9  # grey levels; a capture stage adds less
MAX_SENSOR_NOISE = 4.0
# A frozen image keeps its sensor noise pattern. A live one renews at least these fractions of it per frame.
MIN_RENEWAL = 0.6
MIN_RENEWAL_AFTER_STOP = 0.7
MIN_CHROMA_RENEWAL_AFTER_STOP = 0.9
# An abrupt stop: the frame-to-frame difference drops by this ratio, after this fraction of the blocks was changing.
STOP_DIFFERENCE_RATIO = 2.0
STOP_CHANGED_FRACTION = 0.1


class ImageChangeDetector:
    """Compares consecutive images on about SAMPLED_ROW_COUNT rows."""

    def __init__(self) -> None:
        self.sampled_rows: Array = np.empty(0, np.uint8)
        self.difference = math.inf
        """The mean squared difference from the previous image. 0 for a duplicate."""
        self.changed_at = 0.0
        """The stamp of the last image that was not a duplicate."""

    def update(self, image: Array, stamp: float) -> None:
        step = max(len(image) // SAMPLED_ROW_COUNT, 1)
        rows = image[step // 2 :: step].copy()
        self.difference = compute_mean_squared_difference(rows, self.sampled_rows)
        if self.difference:
            self.sampled_rows = rows
            self.changed_at = stamp


class FreezeDetector(ImageChangeDetector):
    """An image is live while anything in it moves, or while it has sensor noise.

    After an abrupt stop from full motion it is frozen at any noise level, unless all its noise is still renewed.
    """

    def __init__(self) -> None:
        super().__init__()
        self.live_at = -math.inf
        """The stamp of the last live image."""
        self._history: list[tuple[Array, float]] = []  # (sampled rows, difference) of the last two distinct images
        self._reference_rows: Array | None = None  # from when the motion ended
        self._has_stopped = False

    def update(self, image: Array, stamp: float) -> None:
        super().update(image, stamp)
        if self.difference:
            if not self._history or self._check_live():
                self.live_at = stamp
            self._history = [*self._history[-1:], (self.sampled_rows, self.difference)]

    def _check_live(self) -> bool:
        """Update the motion state, and return whether the current image is live."""
        rows = self.sampled_rows
        previous_rows, previous_difference = self._history[-1]
        # The smaller of two differences, because a single noisy image may be a codec's keyframe.
        noise = math.sqrt(min(self.difference, previous_difference) / 2)
        if not self._has_stopped and self._is_abrupt_stop():
            self._has_stopped = True
            self._reference_rows = None
        if noise > MIN_SENSOR_NOISE and not self._has_stopped:
            self._reference_rows = None
            return True
        if self._reference_rows is None:
            self._reference_rows = previous_rows
        blocks = _average_blocks(rows)
        if self._has_stopped:
            is_moving = _has_moved(blocks, _average_blocks(self._reference_rows))
        else:
            is_moving = self._has_drifted(blocks, self._reference_rows)
        if is_moving:
            self._has_stopped = False
            self._reference_rows = rows
            return True
        if self._has_stopped:
            return (
                noise > MIN_SENSOR_NOISE / 2
                and _compute_renewal(rows, previous_rows) > MIN_RENEWAL_AFTER_STOP
                and _compute_chroma_renewal(rows, previous_rows) > MIN_CHROMA_RENEWAL_AFTER_STOP
            )
        illuminated_fraction = int(np.count_nonzero(blocks > MAX_DARK_LEVEL)) / blocks.size
        has_sensor_noise = noise**2 > MIN_SENSOR_NOISE**2 * illuminated_fraction
        return has_sensor_noise or _compute_renewal(rows, previous_rows) > MIN_RENEWAL

    def _has_drifted(self, blocks: Array, reference_rows: Array) -> bool:
        """Noise does not accumulate over frames, but even the slowest motion does."""
        drift = compute_mean_squared_difference(self.sampled_rows, reference_rows)
        return (
            drift > max(MIN_DRIFT_RATIO * self.difference, MIN_DRIFT)
            or _compute_changed_fraction(blocks, _average_blocks(reference_rows)) > MIN_CHANGED_FRACTION
        )

    def _is_abrupt_stop(self) -> bool:
        if len(self._history) < 2:
            return False
        (older_rows, older_difference), (previous_rows, previous_difference) = self._history
        ratio = STOP_DIFFERENCE_RATIO
        has_dropped = ratio * self.difference < previous_difference and self.difference < 2 * MAX_SENSOR_NOISE**2
        was_steady = older_difference / ratio < previous_difference < older_difference * ratio
        if not (has_dropped and was_steady):
            return False
        previous_blocks = _average_blocks(previous_rows)
        was_moving = _compute_changed_fraction(previous_blocks, _average_blocks(older_rows)) > STOP_CHANGED_FRACTION
        return was_moving and not _has_moved(_average_blocks(self.sampled_rows), previous_blocks)


class DuplicateFrameDetector:
    """Decides for how long a bit-identical image still counts as a measurement.

    One duplicate, or as many as the video regularly has, is frame rate conversion. More is a stalled source.
    """

    def __init__(self) -> None:
        self.duration = 0.0
        """Seconds since the current image first arrived."""
        self.is_stalled = False
        """Whether the current image has been repeated more often than frame rate conversion explains."""
        self.interval = math.inf
        """Seconds between the last two distinct images."""
        self._changed_at = -math.inf
        self._duplicate_count = 0
        self._recent_counts: deque[int] = deque(maxlen=CADENCE_HISTORY)
        self._samples: Array | None = None

    def update(self, image: Array, has_changed: bool, stamp: float) -> None:
        """`has_changed` comes from a few rows, which can miss a small moving object, so duplicates are verified."""
        samples = None if has_changed else image[::SAMPLE_STEP, ::SAMPLE_STEP, 1].copy()
        if samples is not None and (self._samples is None or np.array_equal(samples, self._samples)):
            self._duplicate_count += 1
        else:
            self.interval = stamp - self._changed_at
            self._changed_at = stamp
            if self.interval <= MAX_CADENCE:
                self._recent_counts.append(self._duplicate_count)
            self._duplicate_count = 0
        self._samples = samples
        self.duration = stamp - self._changed_at
        # The second largest count, so that one earlier stall is not mistaken for the cadence.
        self.is_stalled = self._duplicate_count > max([1, *sorted(self._recent_counts)[-2:][:1]])

    def has_timed_out(self, frozen_after: float) -> bool:
        """Only a video that was changing has this short timeout. A static scene has all of `frozen_after` seconds."""
        timeout = DUPLICATE_TIMEOUT_FRACTION * frozen_after
        return self.is_stalled and self.interval <= MAX_CADENCE and self.duration > timeout

    def find_drifted(self, drifts: Array, width: int, frozen_after: float) -> Array:
        """Return a mask of the points whose `drifts`, in pixels, are too large for them to count as measured."""
        return drifts > MAX_DRIFT_RATE * frozen_after * width


def compute_mean_squared_difference(first: Array, second: Array) -> float:
    """Infinite if the shapes differ."""
    return cv2.norm(first, second, cv2.NORM_L2SQR) / first.size if first.shape == second.shape else math.inf


def _average_blocks(rows: Array) -> Array:
    return cv2.blur(rows, (BLOCK_WIDTH, 1))[:, ::BLOCK_WIDTH]


def _compute_changed_fraction(blocks: Array, other_blocks: Array, min_change: int = MIN_BLOCK_CHANGE) -> float:
    return np.count_nonzero(cv2.absdiff(blocks, other_blocks) > min_change) / blocks.size


def _has_moved(blocks: Array, other_blocks: Array) -> bool:
    """Whether the blocks differ by more than a codec's keyframe explains."""
    return (
        _compute_changed_fraction(blocks, other_blocks) > STOP_CHANGED_FRACTION / 2
        or _compute_changed_fraction(blocks, other_blocks, 3 * MIN_BLOCK_CHANGE) > MIN_CHANGED_FRACTION / 4
    )


def _extract_noise(rows: Array) -> Array:
    """A high-pass filter with unit gain for white noise."""
    return cv2.filter2D(rows, cv2.CV_32F, np.array([[1, -2, 1]]) / math.sqrt(6))


def _compute_renewal(rows: Array, previous_rows: Array) -> float:
    """Return the ratio of temporal to spatial noise."""
    temporal_noise = cv2.norm(rows, previous_rows, cv2.NORM_L1) / math.sqrt(2)
    return temporal_noise / (cv2.norm(_extract_noise(rows), cv2.NORM_L1) + 1)


def _compute_chroma_renewal(rows: Array, previous_rows: Array) -> float:
    """Return the ratio of temporal to spatial noise in the chroma, where tissue has almost no fine detail."""
    to_chroma = np.array([[-0.5, 1, -0.5]])
    noise = cv2.transform(_extract_noise(rows), to_chroma)
    previous_noise = cv2.transform(_extract_noise(previous_rows), to_chroma)
    return cv2.norm(noise, previous_noise, cv2.NORM_L1) / math.sqrt(2) / (cv2.norm(noise, cv2.NORM_L1) + 1)
