"""The labelled clip format, a video beside a labels.json, and the parts that STIR 2026 shares with it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.datasets.clips import INDEXED, UNCHECKED_COORDINATE, Clip, ClipEntry, Labels
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.sources.recording import FrameSource
from stir_tracking.sources.videos.mono_stream import DEFAULT_RATE
from stir_tracking.sources.videos.video import open_video
from stir_tracking.utils.atomic_write import write_text
from stir_tracking.utils.path_lookup import resolve_ignoring_case
from stir_tracking.utils.text import read_json

LABELS_FILE = "labels.json"
VIDEO_SUFFIXES = (".mp4", ".avi", ".mkv", ".mov")
DEFAULT_IMAGE_SIZE = (1280, 1024)

# A label's origin: the values of "how" in labels.json.
CHOSEN = "chosen"
MOVED = "moved"
CONFIRMED = "confirmed"
HIDDEN = "hidden"
UNCHECKED = "unchecked"
CHECKED_ORIGINS = (CHOSEN, MOVED, CONFIRMED, HIDDEN)


def find_clips(directory: Path) -> list[ClipEntry]:
    """Return the entry of `directory` if it is a labelled clip."""
    return (
        [ClipEntry(directory.name, directory, _read_clip)]
        if resolve_ignoring_case(directory, LABELS_FILE).is_file()
        else []
    )


def write_labels(directory: Path, labels: Mapping[int, Sequence[tuple[Sequence[float] | None, str] | None]]) -> None:
    """Write labels.json, a line per frame. A label is its pixel and its origin, or None if it is unchecked."""
    rows = {
        frame_index: [{"at": label[0], "how": label[1]} if label else {"how": UNCHECKED} for label in points]
        for frame_index, points in labels.items()
    }
    lines = ",\n".join(f'"{frame_index}": {json.dumps(row)}' for frame_index, row in rows.items())
    write_text(directory / LABELS_FILE, f"{{\n{lines}\n}}\n")


def parse_frame_keys(path: Path, items: Iterable[tuple[str, Any]]) -> dict[int, Any]:
    """Return the JSON `items` of the file `path` by frame index. A key may be written as 25, 025 or 25.0."""
    values = {}
    for key, value in items:
        if not re.fullmatch(r"\s*\d{1,9}(\.0*)?\s*", key):
            raise StirError(f"{path} has the invalid frame {key!r:.40}: frame indices are integers that count from 0")
        if (frame_index := int(float(key))) in values:
            raise StirError(f"{path} has frame {frame_index} twice: remove one")
        values[frame_index] = value
    return values


def find_video(directory: Path, keyword: str) -> Path:
    """Return the only video under `directory` whose relative path contains the lowercase `keyword`."""
    videos = [path for path in directory.rglob("[!.]*") if path.suffix.lower() in VIDEO_SUFFIXES]
    matches = [path for path in videos if keyword in str(path.relative_to(directory)).lower()]
    if len(matches) != 1:
        raise StirError(f"{directory} must contain one video with {keyword!r} in its name, but has {len(matches)}")
    return matches[0]


def build_indexed_clip(
    entry: ClipEntry,
    labels_by_frame: dict[int, Labels],
    open_source: Callable[[], FrameSource],
    camera: StereoCamera | None = None,
    is_stir_2026: bool = False,
) -> Clip:
    """Return a clip under the INDEXED protocol. Frame 0 is removed from `labels_by_frame`, and becomes the queries."""
    queries = labels_by_frame.pop(0, None)
    if queries is None or not len(queries.pixels) or not (abs(queries.pixels) < -UNCHECKED_COORDINATE).all():
        raise StirError(f"{entry.path} has no queries: frame 0 must have coordinates for every point")
    for index, labels in labels_by_frame.items():
        if len(labels.pixels) != len(queries.pixels):
            raise StirError(f"{entry.path}: frame {index} does not have one label for each of the queries")
    try:
        source = open_source()
        rate = source.rate
        stamps = source.stamps
        size = next(source.frames()).size
        is_truncated = source.is_truncated
    except StirError:  # raised again when the frames are read, and then every label is a miss
        rate = DEFAULT_RATE
        stamps = {}
        size = _compute_bounding_size([queries, *labels_by_frame.values()])
        is_truncated = False
    # Frames that the video lacks get stamps after its end, which cannot collide with those of its frames.
    last_stamp = max(stamps.values(), default=0.0)
    frame_indices = {stamps.get(index, last_stamp + index / rate): index for index in sorted(labels_by_frame)}
    if len(frame_indices) < len(labels_by_frame):
        raise StirError(f"{entry.path}: two labelled frames of the video have the same timestamp")
    return Clip(
        INDEXED,
        open_source,
        size,
        duration=max((stamps.get(index, index / rate) for index in labels_by_frame), default=last_stamp),
        queries=queries,
        labels={stamp: labels_by_frame[index] for stamp, index in frame_indices.items()},
        camera=camera,
        frame_indices=frame_indices,
        is_stir_2026=is_stir_2026,
        frame_count=len(stamps),
        is_truncated=is_truncated,
    )


def _compute_bounding_size(frames: list[Labels]) -> Size:
    """Return an image size that contains every label, and is at least DEFAULT_IMAGE_SIZE."""
    pixels = np.nan_to_num(np.concatenate([labels.pixels for labels in frames]), posinf=0)
    width, height = np.ceil(np.maximum(pixels.max(0), DEFAULT_IMAGE_SIZE)).tolist()
    return int(width), int(height)


def _read_clip(entry: ClipEntry) -> Clip:
    path = resolve_ignoring_case(entry.path, LABELS_FILE)
    labels_by_frame = {}
    for index, points in parse_frame_keys(path, read_json(path).items()).items():
        try:
            pixels = np.array([_parse_label(point) for point in points], float).reshape(len(points), 2)
        except (TypeError, ValueError) as error:
            raise StirError(f"{path}, frame {index}, is not in the format of labels: {error}") from None
        labels_by_frame[index] = Labels(pixels)
    unchecked_frames = [
        index for index, labels in labels_by_frame.items() if index and len(labels.pixels) and labels.is_unchecked.all()
    ]
    if unchecked_frames and len(unchecked_frames) == len(labels_by_frame.keys() - {0}):
        raise StirError(f"{entry.path} has no label that a person has checked: move or confirm some in stir view")
    for index in unchecked_frames:
        del labels_by_frame[index]
    return build_indexed_clip(entry, labels_by_frame, lambda: open_video(find_video(entry.path, "video")))


def _parse_label(label: Any) -> Any:
    """Return the (u, v) of one JSON label. A bare [u, v], or null for a hidden point, counts as checked.

    An unchecked label is a tracker's prediction, so it must not be scored.
    """
    if not isinstance(label, dict):
        return (np.nan, np.nan) if label in (None, [], "") else _parse_pixel(label)
    if label["how"] == UNCHECKED:
        return UNCHECKED_COORDINATE, UNCHECKED_COORDINATE
    if label["how"] not in CHECKED_ORIGINS:
        raise ValueError(f"how is {label['how']!r:.40}, and not one of {', '.join([*CHECKED_ORIGINS, UNCHECKED])}")
    return (np.nan, np.nan) if label["how"] == HIDDEN else _parse_pixel(label["at"])


def _parse_pixel(value: Any) -> Array:
    """[null, null] is a hidden point, but a single null is an error."""
    pixel = np.array(value, float)
    if pixel.shape != (2,) or not (np.isfinite(pixel).all() or np.isnan(pixel).all()):
        raise ValueError(f"{value!r:.40} is neither [u, v] nor null")
    return pixel
