"""STIR's 2026 layout: SEQ/{left.mp4, right.mp4, calib.json}, with queries.json, annotations.json or both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.datasets.clips import Clip, ClipEntry, Labels
from stir_tracking.datasets.labelled import LABELS_FILE, build_indexed_clip, find_video, parse_frame_keys
from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.sources.videos.video import open_video
from stir_tracking.utils.path_lookup import glob_ignoring_case, resolve_ignoring_case
from stir_tracking.utils.text import read_json

QUERIES_FILE = "queries.json"
ANNOTATIONS_FILE = "annotations.json"
CALIBRATION_FILE = "calib.json"
MIN_DISPARITY = 1e-6
INVALID_COORDINATE = -1e5
"""Replaces an invalid coordinate of a visible label. The official scorer counts such a label, always as a miss."""
VISIBILITY_VALUES = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0, "none": np.nan}


def find_clips(directory: Path) -> list[ClipEntry]:
    """Return the entry of `directory` if it is a sequence. A queries.json alone could be any file of points."""
    has_recording = resolve_ignoring_case(directory, CALIBRATION_FILE).is_file() or glob_ignoring_case(
        directory, "left.*"
    )
    has_queries = resolve_ignoring_case(directory, QUERIES_FILE).is_file()
    is_test_data = has_queries and has_recording and not resolve_ignoring_case(directory, LABELS_FILE).exists()
    is_clip = is_test_data or resolve_ignoring_case(directory, ANNOTATIONS_FILE).is_file()
    return [ClipEntry(directory.name, directory, _read_clip)] if is_clip else []


def read_labels(directory: Path, is_3d: bool) -> dict[int, Labels]:
    """Return the labels by frame index. Like the official scorer, this needs no video, and in 2D no calibration."""
    return _read_annotations(
        directory, StereoCamera.load(resolve_ignoring_case(directory, CALIBRATION_FILE)) if is_3d else None
    )


def parse_visibilities(values: Any) -> Array:
    """Return (N,) values of 1, 0, or NaN for null. Strings are parsed, because bool("false") is true."""
    texts = [str(value).strip().lower() for value in np.array(values, object, ndmin=1).tolist()]
    if invalid := [text for text in texts if text not in VISIBILITY_VALUES]:
        raise ValueError(f"a visibility is {invalid[0]!r:.40}, and not true or false")
    return np.array([VISIBILITY_VALUES[text] for text in texts])


def _read_clip(entry: ClipEntry) -> Clip:
    directory = entry.path
    camera = StereoCamera.load(resolve_ignoring_case(directory, CALIBRATION_FILE))
    query_file = QUERIES_FILE if resolve_ignoring_case(directory, QUERIES_FILE).exists() else ANNOTATIONS_FILE
    query_record = _read_frame_records(resolve_ignoring_case(directory, query_file)).get(0)
    if query_record is None:
        raise StirError(f'{directory} has no queries: add them as "0/0" to {QUERIES_FILE} or {ANNOTATIONS_FILE}')
    return build_indexed_clip(
        entry,
        {0: Labels(_parse_pixels(query_record))} | _read_annotations(directory, camera),
        lambda: open_video(find_video(directory, "left"), find_video(directory, "right")),
        camera,
        is_stir_2026=True,
    )


def _read_frame_records(path: Path) -> dict[int, Mapping[str, Any]]:
    """Return the records of instance 0, the only one that the challenge scores, by frame index."""
    content = read_json(path) if path.exists() else {}
    try:
        items = [(key.partition("/"), record) for key, record in content.items()]
        return parse_frame_keys(path, [(frame, record) for (frame, _, instance), record in items if int(instance) == 0])
    except StirError:
        raise
    except (AttributeError, ValueError):
        raise StirError(f'{path} must map each "FRAME/INSTANCE", such as "0/0", to its left_x and left_y') from None


def _read_annotations(directory: Path, camera: StereoCamera | None) -> dict[int, Labels]:
    path = resolve_ignoring_case(directory, ANNOTATIONS_FILE)
    labels = {}
    for index, record in _read_frame_records(path).items():
        try:
            if index > 0:
                labels[index] = _parse_labels(record, camera)
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise StirError(f"{path}, frame {index}: {cause}") from None
    return labels


def _parse_pixels(record: Mapping[str, Any]) -> Array:
    x, y = (np.array(record[name], float, ndmin=1) for name in ("left_x", "left_y"))
    if x.shape != y.shape or x.ndim != 1:
        raise ValueError("left_x and left_y must be lists of equal length")
    return np.column_stack([x, y])


def _parse_labels(record: Mapping[str, Any], camera: StereoCamera | None) -> Labels:
    pixels = _parse_pixels(record)
    pixels = np.where(abs(pixels) < -INVALID_COORDINATE, pixels, INVALID_COORDINATE)
    disparities = np.array(record["disparity"], np.float32, ndmin=1)
    is_visible_left = parse_visibilities(record["left_visibility"]) == 1
    is_visible_right = parse_visibilities(record["right_visibility"]) == 1
    if {disparities.shape, is_visible_left.shape, is_visible_right.shape} != {(len(pixels),)}:
        raise ValueError("its lists differ in length")
    visible_pixels = np.where(is_visible_left[:, None], pixels, np.nan)
    if camera is None:
        return Labels(visible_pixels)
    positions = _triangulate_labels(pixels, disparities, camera)
    return Labels(visible_pixels, np.where((is_visible_left & is_visible_right)[:, None], positions, np.nan))


def _triangulate_labels(pixels: Array, disparities: Array, camera: StereoCamera) -> Array:
    """Return (N, 3) positions in metres as the official scorer does, including its float32 rounding.

    It ignores the offset between the principal points, and uses only the x component of the baseline.
    """
    matrix = camera.left.matrix
    pixels = pixels.astype(np.float32)
    right_columns = pixels[:, 0] - disparities
    disparities = np.fmax(pixels[:, 0] - right_columns, np.float32(MIN_DISPARITY))
    depths = matrix[0, 0] * camera.baseline * camera.right.rectification[0, 0] / disparities.astype(float)
    return np.column_stack([(pixels - matrix[:2, 2]) * depths[:, None] / matrix.diagonal()[:2], depths])
