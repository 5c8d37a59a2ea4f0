"""The format-independent representation of a labelled clip."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame, Size, format_size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.sources.recording import FrameSource

NEAREST = "nearest"
"""The protocol of STIR up to 2025: labels on the last frame only, matched to predictions by nearest neighbour."""
INDEXED = "indexed"
"""The protocol in which label i of each labelled frame belongs to query i."""
ANCHORS = "anchors"
"""SurgWMBench's protocol: one point, labelled on a sequence of anchor frames."""
UNLABELLED = "unlabelled"

LAST_FRAME_STAMP = math.inf
"""The stamp of labels that belong to the last frame, whose real stamp is unknown before decoding."""
UNCHECKED_COORDINATE = -1e6
"""The coordinates of an unchecked label. It is outside the image, so it is not scored, and a bag can store it."""


class Labels(NamedTuple):
    """Ground truth for one frame. The row of a hidden point is NaN."""

    pixels: Array
    """(N, 2)."""
    positions: Array = np.empty((0, 3))
    """(N, 3) in metres, or empty. Under NEAREST, the rows do not correspond to those of `pixels`."""

    @property
    def is_unchecked(self) -> Array:
        return np.asarray(self.pixels[:, 0] == UNCHECKED_COORDINATE)


def is_outside(pixels: Array, size: Size) -> Array:
    """Return which of (N, 2) `pixels` lie outside the image. NaN is not outside.

    The tolerance of one pixel allows for labels whose origin is the image's corner.
    """
    return np.asarray(((pixels < -1) | (pixels > size)).any(1))


@dataclass(frozen=True)
class Clip:
    protocol: str
    open_source: Callable[[], FrameSource]
    """Opened on demand, so that the labels of a clip with a corrupt video still count as misses."""
    size: Size
    duration: float
    """In seconds."""
    queries: Labels
    labels: Mapping[float, Labels]
    """Keyed by the exact stamp of their frame. Empty for test data."""
    query_stamp: float = -math.inf
    """The queries are on the first frame at or after this stamp."""
    camera: StereoCamera | None = None
    difficulty: str = ""
    masks: tuple[Array, Array] | None = None
    """STIR's left start and end masks."""
    frame_indices: Mapping[float, int] = field(default_factory=dict)
    """The frame index of each label's stamp, for formats that key labels by frame index."""
    calibrations: Callable[[float], StereoCamera | None] | None = None
    """Maps a frame's stamp to its camera, for formats whose calibration can change during a clip."""
    is_stir_2026: bool = False
    """The 2026 challenge's rules apply: native pixels, every label is scored, and every frame needs a prediction."""
    frame_count: int = 0
    """Under INDEXED: the frame count that the recording declares."""
    is_truncated: bool = False
    """Under INDEXED: the recording ends before its last declared frame."""
    notes: tuple[str, ...] = ()
    """Which labels are missing, and why."""

    def read_frames(self) -> Iterator[tuple[int, Frame]]:
        """Yield each frame with its index. Raise StirError if the frame of the queries or end labels is missing."""
        source = self.open_source()
        last_index = -1
        has_started = self.protocol == UNLABELLED
        for frame in source.frames():
            index = last_index + 1 if frame.number is None else frame.number
            if not has_started and frame.stamp > self.query_stamp and index > last_index + 1:
                raise StirError(f"frame {index - 1}, which holds the queries, cannot be read")
            last_index = index
            has_started = has_started or frame.stamp >= self.query_stamp
            yield index, frame
        if self.protocol == NEAREST and (source.is_truncated or last_index + 1 < source.frame_count):
            raise StirError(f"the video is truncated after frame {last_index}, before the frame of its end labels")

    def get_camera(self, stamp: float) -> StereoCamera | None:
        return self.camera if self.calibrations is None else self.calibrations(stamp)

    def is_scored(self, labels: Labels) -> Array:
        """Return an (N,) mask of the labels that count towards the metrics."""
        return self.is_trackable(labels) | self.is_stir_2026

    def is_trackable(self, labels: Labels) -> Array:
        """Return an (N,) mask that excludes labels outside the image and, under INDEXED, those whose query is."""
        is_inside = ~is_outside(labels.pixels, self.size)
        return is_inside & ~is_outside(self.queries.pixels, self.size) if self.protocol == INDEXED else is_inside

    @property
    def anchors(self) -> Array:
        """Under ANCHORS: the (T, 2) pixels of the point on the labelled frames, in order."""
        return np.concatenate([labels.pixels for labels in self.labels.values()])

    @property
    def query_pixels(self) -> Array:
        """The queries, clamped to the image: a tracker would reject one that lies slightly outside."""
        return self.queries.pixels.clip(-0.5, np.array(self.size) - 0.5)


@dataclass(frozen=True)
class ClipEntry:
    """A reference to a clip that is cheap to list, and to send to another process."""

    key: str
    path: Path
    reader: Callable[["ClipEntry"], Clip]
    files: tuple[Path, ...] = ()
    """The other paths that `reader` reads."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Format-specific arguments for `reader`."""

    def open(self) -> Clip:
        """Read the clip's labels. Raise StirError if they are malformed, or all outside the image."""
        try:
            clip = self.reader(self)
            if not any(clip.is_trackable(labels).any() for labels in clip.labels.values() or [clip.queries]):
                raise StirError(
                    f"the labels of {self.path} lie outside its {format_size(clip.size)} images: "
                    "check whether they are for another size"
                )
            return clip
        except StirError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise StirError(f"the labels of {self.path} are not in their dataset's format: {error!r}") from error
