"""A clip as a bag: images and calibration, with `queries` and `labels` topics of stir_msgs/Labels."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stir_tracking.datasets.clips import (
    ANCHORS,
    INDEXED,
    LAST_FRAME_STAMP,
    NEAREST,
    UNLABELLED,
    Clip,
    ClipEntry,
    Labels,
)
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size
from stir_tracking.sources.bags.bag import open_bag
from stir_tracking.sources.bags.reader import LABELS_TYPE, is_bag, open_bag_reader, read_messages
from stir_tracking.sources.queries import convert_queries_to_pixels, read_queries

if TYPE_CHECKING:
    from stir_tracking.outputs.bag_writer import BagWriter

FORMAT_VERSION = 2
"""Version 2 is needed for STIR_2026_CODE, and for a `labels` message without pixels, which marks test data."""
PROTOCOLS = (NEAREST, INDEXED, ANCHORS, INDEXED)
"""Indexed by the message's `protocol` code."""
STIR_2026_CODE = 3
FIRST_STAMP = 1.0  # in ROS, a stamp of zero means unset
DEFAULT_GRID = (0.3, 0.5, 0.7)  # fractions of the image's width and height


def find_clips(path: Path, query_file: str = "") -> list[ClipEntry]:
    """Return the entry of `path` if it is a bag. `query_file` supplies the queries of a bag that has none."""
    if not is_bag(path):
        return []
    try:
        queries = _read_label_records(path, "queries")
    except StirError:  # raised again, and reported, when the clip is opened
        queries = []
    key = queries[0].message.clip if queries else ""
    protocol_code = queries[0].message.protocol if queries else -1
    metadata = {"protocol": dict(enumerate(PROTOCOLS)).get(protocol_code, UNLABELLED)}
    return [ClipEntry(key or path.name, path, _read_clip, (Path(query_file),) if query_file else (), metadata)]


def _read_label_records(path: Path, topic_suffix: str) -> list[Any]:
    with open_bag_reader(path) as reader:
        topics = [topic for topic, info in reader.topics.items() if info.msgtype == LABELS_TYPE]
    return list(read_messages(path, [topic for topic in topics if topic.endswith(topic_suffix)]))


def _read_clip(entry: ClipEntry) -> Clip:
    recording = open_bag(entry.path)
    size = next(recording.frames()).size
    camera = recording.read_recorded_camera()
    query_records = _read_label_records(entry.path, "queries")
    if not query_records:
        return Clip(
            UNLABELLED,
            lambda: recording,
            size,
            duration=recording.frame_count / recording.rate,
            queries=Labels(_get_fallback_queries(entry, size)),
            labels={},
            camera=camera,
            calibrations=recording.camera_lookup,
        )
    message = query_records[0].message
    if message.version > FORMAT_VERSION:
        raise StirError(f"{entry.path} has labels of version {message.version}: upgrade stir_tracking to read them")
    protocol = PROTOCOLS[message.protocol]
    labels_by_stamp = {
        LAST_FRAME_STAMP if protocol == NEAREST else record.stamp: _decode_labels(record.message)
        for record in _read_label_records(entry.path, "labels")
    }
    if not labels_by_stamp:
        raise StirError(f"{entry.path} has queries but no labels: check whether it is truncated")
    return Clip(
        protocol,
        lambda: recording,
        size,
        duration=message.duration,
        queries=_decode_labels(message),
        labels={stamp: labels for stamp, labels in labels_by_stamp.items() if len(labels.pixels)},
        query_stamp=query_records[0].stamp,
        camera=camera,
        difficulty=message.difficulty,
        calibrations=recording.camera_lookup,
        is_stir_2026=message.protocol == STIR_2026_CODE,
        frame_count=recording.frame_count,
    )


def _get_fallback_queries(entry: ClipEntry, size: Size) -> Array:
    """Return the (N, 2) pixels of the entry's query file, or of a 3x3 grid if it has none."""
    if entry.files:
        return np.array([query[:2] for query in convert_queries_to_pixels(read_queries(entry.files[0]), size)])
    return np.array([(u, v) for v in DEFAULT_GRID for u in DEFAULT_GRID]) * size


def _decode_labels(message: Any) -> Labels:
    def decode_points(points: list[Any], is_visible: Array) -> Array:
        values = np.array([(point.x, point.y, point.z) for point in points]).reshape(-1, 3)
        return np.where(np.array(is_visible, bool)[:, None], values, np.nan) if len(is_visible) else values

    pixels = decode_points(message.pixels, message.visible)[:, :2]
    return Labels(pixels, decode_points(message.positions, message.visible_3d))


def write_clip(directory: Path, key: str, clip: Clip, storage: str, use_png: bool) -> None:
    """Write `clip` as the bag `directory`. `storage` is "mcap" or "sqlite3"."""
    from stir_tracking.outputs.bag_writer import open_bag_writer  # so that reading a dataset does not load it

    image_topic = "image_raw/compressed" if use_png else "image_raw"
    cameras = {"left": clip.camera.left, "right": clip.camera.right} if clip.camera else {}
    pending_labels = dict(clip.labels) or {LAST_FRAME_STAMP: Labels(np.empty((0, 2)))}
    has_written_queries = False
    with open_bag_writer(directory, storage) as bag:
        for expected_index, (index, frame) in enumerate(clip.read_frames()):
            if clip.is_stir_2026 and index != expected_index:
                raise StirError(f"frame {expected_index} cannot be read, and a bag would misnumber the later frames")
            stamp = FIRST_STAMP + frame.stamp
            for side, camera in cameras.items():
                bag.write_camera_info(f"/{side}/camera_info", camera, frame.size, stamp)
            for side, image in (("left", frame.left), ("right", frame.right)):
                if image is not None:
                    bag.write_image(f"/{side}/{image_topic}", image, stamp)
            if not has_written_queries and frame.stamp >= clip.query_stamp:
                _write_labels(bag, "/queries", stamp, key, clip, clip.queries)
                has_written_queries = True
            if frame.stamp in pending_labels:
                _write_labels(bag, "/labels", stamp, key, clip, pending_labels.pop(frame.stamp))
        # Labels without a frame are written too, so that they still count as misses.
        for label_stamp, labels in pending_labels.items():
            _write_labels(
                bag,
                "/labels",
                stamp if label_stamp == LAST_FRAME_STAMP else FIRST_STAMP + label_stamp,
                key,
                clip,
                labels,
            )


def _write_labels(bag: "BagWriter", topic: str, stamp: float, key: str, clip: Clip, labels: Labels) -> None:
    def encode_points(points: Array) -> list[Any]:
        return [bag.create_message("geometry_msgs/msg/Point", x=x, y=y, z=z) for x, y, z in points.tolist()]

    bag.write(
        topic,
        LABELS_TYPE,
        stamp,
        version=FORMAT_VERSION
        if clip.is_stir_2026 or not clip.labels
        else 1,  # the oldest version that can represent it
        clip=key,
        protocol=STIR_2026_CODE if clip.is_stir_2026 else PROTOCOLS.index(clip.protocol),
        duration=clip.duration,
        difficulty=clip.difficulty,
        pixels=encode_points(np.pad(labels.pixels, ((0, 0), (0, 1)))),
        visible=np.isfinite(labels.pixels).all(1),
        positions=encode_points(labels.positions),
        visible_3d=np.isfinite(labels.positions).all(1),
    )
