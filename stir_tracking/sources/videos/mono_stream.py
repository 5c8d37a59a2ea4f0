"""The interface to one camera's images, which a video file and an image directory implement."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from stir_tracking.frames import Array
from stir_tracking.sources.recording import ReadRequest

DEFAULT_RATE = 25.0
NUMBER_CLOCK = "numbers"
TIME_CLOCK = "times"


class IndexedImage(NamedTuple):
    number: int
    image: Array


@dataclass(eq=False)
class MonoStream(ABC):
    path: Path
    stamps: dict[int, float]
    """Seconds by frame number, in ascending order."""
    rate: float
    clock: str
    """`NUMBER_CLOCK` or `TIME_CLOCK` for an image directory, and the container's format name for a video."""
    start_time: float
    """That clock's value at stamp 0, in seconds."""
    is_truncated: bool = False

    @abstractmethod
    def read_images(self, request: ReadRequest, should_prefetch: bool) -> Generator[IndexedImage, None, None]:
        """Yield the valid RGB images in the requested range. `should_prefetch` decodes in background threads."""

    def find_keyframe(self, number: int) -> int:
        """Return the number of the last image, at or before `number`, that can be decoded independently."""
        return number

    @property
    def is_contiguous(self) -> bool:
        """Whether the stamps have no gap."""
        return all(later - earlier < 1.5 / self.rate for earlier, later in pairwise(self.stamps.values()))

    def set_rate(self, rate: float) -> None:
        """Rescale all times to `rate` frames per second. Gaps are preserved."""
        self.stamps = {number: round(stamp * self.rate, 6) / rate for number, stamp in self.stamps.items()}
        self.start_time = self.start_time * self.rate / rate
        self.rate = rate


def compute_median_step(values: Iterable[float]) -> float:
    """Return the median difference between the sorted distinct `values`, or 0 if all are equal."""
    return median([later - earlier for earlier, later in pairwise(sorted(set(values)))] or [0])
