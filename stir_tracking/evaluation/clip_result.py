"""The result of one tracker or forecaster on one clip: plain data, for the cache and for other processes."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stir_tracking.datasets.clips import ANCHORS, UNLABELLED, Clip, Labels
from stir_tracking.evaluation.metrics import MetricSums

TRACKERS = "trackers"
FORECASTERS = "forecasters"
SECTIONS = (TRACKERS, FORECASTERS)

# Optional keys of a clip's metadata in results.json.
OUTSIDE_COUNT_KEY = "labels_outside"
NO_LABELS_KEY = "no_answers"
NATIVE_PIXELS_KEY = "native_pixels"
DIGEST_KEY = "labels_digest"


@dataclass(frozen=True)
class MethodKey:
    """Identifies a tracker or forecaster in the results."""

    section: str
    method: str
    skip: int = 1
    """The tracker receives every `skip`th frame."""

    @property
    def name(self) -> str:
        return self.method if self.skip == 1 else f"{self.method}@skip{self.skip}"


CONTROL = MethodKey(TRACKERS, "control")
HOLD = MethodKey(FORECASTERS, "hold")


@dataclass
class ClipResult:
    sums: MetricSums = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """The clip's metadata, from `describe_clip`. Empty if the clip could not be opened."""
    latencies: list[float] = field(default_factory=list)
    """The latency of each frame in seconds, without the warm-up frames."""
    predictions: dict[str, Any] = field(default_factory=dict)
    """This clip's entry in each of the challenge's files."""
    worst_points: list[dict[str, Any]] = field(default_factory=list)
    """Dictionaries with the keys "point", "frame", "error", "measured" and "picture"."""
    image: str = ""
    """A tracker's worst labelled frame, or a forecaster's frames, as a JPEG in base64."""
    reimplements: str = ""
    """The published forecaster that the method reimplements, if any."""
    has_dense_context: bool = False
    """The forecaster also received the frames between the anchors."""
    failure: str = ""
    has_crashed: bool = False
    """The method caused the failure, not the clip."""
    notes: list[str] = field(default_factory=list)
    """Which labels the clip lacks, and why the tracker withheld 3D."""


ClipResults = dict[str, dict[MethodKey, ClipResult]]
"""By clip key, then by method."""


def describe_clip(clip: Clip) -> dict[str, Any]:
    """Return the metadata that results.json stores for `clip`."""
    required = {"protocol": clip.protocol, "duration": clip.duration, "points": len(clip.queries.pixels)}
    outside_counts = (int((~clip.is_scored(labels) & ~labels.is_unchecked).sum()) for labels in clip.labels.values())
    optional = {
        "width": clip.size[0],
        DIGEST_KEY: compute_label_digest(clip.labels.values() or [clip.queries]),
        "difficulty": clip.difficulty,
        OUTSIDE_COUNT_KEY: sum(outside_counts),
        NO_LABELS_KEY: not clip.labels and clip.protocol != UNLABELLED,
        NATIVE_PIXELS_KEY: clip.is_stir_2026,
    }
    return required | {name: value for name, value in optional.items() if value}


def get_source_video(key: str, metadata: Mapping[str, Any]) -> str:
    """Return a name that is shared by the clips cut from one video, whose scores are not independent.

    SurgWMBench's keys are PATIENT/TRAJECTORY, and `stir view` names its clips RECORDING-from-FRAME.
    """
    return key.partition("/")[0] if metadata.get("protocol") == ANCHORS else re.sub(r"-from-\d+$", "", key)


def compute_label_digest(frames: Iterable[Labels]) -> str:
    """Return a hash of a clip's labels, by which a merge detects that they changed between runs."""
    text = repr([labels.pixels.astype(float).round(3).tolist() for labels in frames])
    return hashlib.sha256(text.encode()).hexdigest()[:12]
