"""Writes the STIR challenge's prediction files, and scores such files from any program.

The official scorers ignore omitted predictions and reject NaN, so a miss is written as a sentinel value.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.datasets import stir_2026, stir_points
from stir_tracking.datasets.clips import INDEXED, NEAREST, ClipEntry, Labels
from stir_tracking.datasets.dataset import STIR, STIR_2026, Dataset, is_incomplete, open_dataset
from stir_tracking.datasets.labelled import parse_frame_keys
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import (
    CONTROL,
    DIGEST_KEY,
    NATIVE_PIXELS_KEY,
    NO_LABELS_KEY,
    OUTSIDE_COUNT_KEY,
    TRACKERS,
    ClipResult,
    ClipResults,
    MethodKey,
    compute_label_digest,
    describe_clip,
)
from stir_tracking.evaluation.frame_scoring import FramePrediction, score_frame_2026
from stir_tracking.evaluation.metrics import MISS_ERROR, add_sums, compute_endpoint_sums, suppress_duplicates
from stir_tracking.frames import Array, Size
from stir_tracking.settings import EvaluationSettings
from stir_tracking.utils.atomic_write import write_json
from stir_tracking.utils.latency import FIRST_TIMED_FRAME_2026
from stir_tracking.utils.text import read_json

PREDICTION_FILES = ("positions*_all*.json", "results/*/*/preds.json")
MAX_FILE_STEM_LENGTH = 200
MISSING_LATENCY_MS = 1e6


def encode_predictions_2025(final_prediction: FramePrediction) -> dict[str, Any]:
    """Return a clip's entry in each 2025 file: pixels, and positions in millimetres."""
    return {
        "positions": _encode_points(final_prediction.pixels),
        "positions3d": _encode_points(1000 * final_prediction.positions),
    }


def encode_predictions_2026(predictions: Mapping[int, FramePrediction]) -> dict[str, Any]:
    """Return a clip's entry in each 2026 file, from its predictions by frame index."""

    def encode_frame(points: Array, flags: Array, latency: float) -> dict[str, Any]:
        milliseconds = 1000 * latency if np.isfinite(latency) else MISSING_LATENCY_MS
        return {"coords": _encode_points(points), "visibilities": (flags != 0).tolist(), "latency_ms": milliseconds}

    frames = [(str(index), predictions[index]) for index in sorted(predictions)]
    return {
        "mono": {key: encode_frame(frame.pixels, frame.measured, frame.latency) for key, frame in frames},
        "stereo": {key: encode_frame(frame.positions, frame.measured_3d, frame.latency) for key, frame in frames},
    }


def write_prediction_files(
    dataset: Dataset, clip_results: ClipResults, methods: Sequence[MethodKey], output_directory: Path
) -> None:
    contents: dict[str, dict[str, Any]] = defaultdict(dict)
    stems = _choose_file_stems(methods)
    for entry in dataset.entries:
        key = str(entry.path) if dataset.format_name == STIR else entry.key  # the 2025 scorer expects the data root
        for method, result in clip_results[entry.key].items():
            for file_type, content in result.predictions.items():
                if file_type.startswith("positions"):
                    contents[f"{file_type}_all{stems[method]}.json"][key] = content
                else:
                    contents[f"results/{file_type}/{stems[method]}/preds.json"][key] = content
    for file, clips in contents.items():
        write_json(output_directory / file, clips)


def _encode_points(points: Array) -> list[list[float]]:
    sentinel = -MISS_ERROR["2d"] if points.shape[1] == 2 else 0.0
    return list(np.where(np.isfinite(points).all(1, keepdims=True), points, sentinel).tolist())


def _choose_file_stems(methods: Sequence[MethodKey]) -> dict[MethodKey, str]:
    """Return a unique stem for each method, even for names such as a/b.py:C and a_b.py:C."""
    stems: dict[MethodKey, str] = {}
    for number, method in enumerate(methods, 1):
        stem = re.sub(r"[^\w@-]", "_", method.name)[-MAX_FILE_STEM_LENGTH:]
        stems[method] = f"{stem}.{number}" if stem in stems.values() else stem
    return stems


def score_prediction_file(
    path: Path, labels_path: Path, start_files: Sequence[Path], size: Size
) -> tuple[str, ClipResults, list[MethodKey]]:
    """Return the dataset's format name, the results by clip, and their methods.

    `labels_path` is a STIR dataset in either layout, or a file of end labels with its `start_files` and image `size`.
    """
    method = MethodKey(TRACKERS, f"{path.stem}_file" if path.stem == CONTROL.method else path.stem)
    clips = {}
    incomplete_results: ClipResults = {}
    if labels_path.is_dir():
        dataset = open_dataset(labels_path, EvaluationSettings())
        if dataset.format_name not in (STIR, STIR_2026):
            raise StirError(f"{labels_path} contains {dataset.format_name}: stir score needs STIR's labels")
        for entry in filter(is_incomplete, dataset.entries):
            incomplete_results[entry.key] = {method: ClipResult(failure=entry.metadata["incomplete"])}
        dataset = dataset._replace(entries=[entry for entry in dataset.entries if not is_incomplete(entry)])
        if dataset.format_name == STIR_2026:
            return STIR_2026, _score_file_2026(path, dataset, method) | incomplete_results, [method]
        clips = {entry.key: entry.open() for entry in dataset.entries}
        _check_has_labels(labels_path, any(clip.labels for clip in clips.values()))
    predictions = stir_points.read_points(path)
    dimension = stir_points.get_dimension(predictions, path)
    if labels_path.is_dir():
        labels = {key: stir_points.get_endpoint_labels(clip, dimension) for key, clip in clips.items() if clip.labels}
    else:
        labels = stir_points.read_endpoint_labels(labels_path, start_files, dimension, size)
    _check_overlap(path, labels_path, predictions, labels)
    results = {
        key: _score_clip_2025(method, key, predictions.get(key, np.empty(0)).reshape(-1, dimension), clip_labels)
        for key, clip_labels in labels.items()
        if len(clip_labels.ends)
    }
    results |= {key: {method: ClipResult({}, describe_clip(clip))} for key, clip in clips.items() if not clip.labels}
    unscored_keys = [
        key
        for key in {**predictions, **labels}
        if key not in results and (key in predictions or labels[key].outside_count)
    ]
    return STIR, results | _build_unscored_results(method, unscored_keys) | incomplete_results, [method, CONTROL]


def _check_has_labels(root: Path, has_labels: bool) -> None:
    if not has_labels:
        raise StirError(f"{root} has no labels to score against: pass the labelled dataset")


def _check_overlap(
    path: Path, labels_path: Path, predicted_keys: Collection[str], labelled_keys: Collection[str]
) -> None:
    if not set(predicted_keys) & set(labelled_keys):
        raise StirError(f"no clip of {path} is in {labels_path}: use files of one dataset")


def _build_unscored_results(method: MethodKey, keys: Collection[str]) -> ClipResults:
    return {key: {method: ClipResult(failure="not scored, because it has no labels in the image")} for key in keys}


def _score_clip_2025(
    method: MethodKey, key: str, points: Array, labels: stir_points.EndpointLabels
) -> dict[MethodKey, ClipResult]:
    query_count = len(labels.queries)
    has_2d_queries = labels.queries.shape[1] == 2
    space = f"{points.shape[1]}d"
    if len(points) > query_count:
        hint = "" if has_2d_queries else ", and pass the 2D start labels as `queries`"
        raise StirError(f"{key} has {len(points)} predictions for {query_count} queries: provide one per query{hint}")
    if space == "3d":
        # The origin is the sentinel for a point without depth: no tissue lies at the camera's centre.
        points = np.where(points.any(1, keepdims=True), points, np.nan)
    is_in_query_order = len(points) == query_count and has_2d_queries
    points = suppress_duplicates(points, labels.ends, labels.queries if is_in_query_order else None, space)
    sums = compute_endpoint_sums(points, labels.ends, query_count, space)
    metadata: dict[str, Any] = {"protocol": NEAREST, "points": query_count}
    if labels.outside_count:
        metadata[OUTSIDE_COUNT_KEY] = labels.outside_count
    if space == "2d":
        metadata[DIGEST_KEY] = compute_label_digest([Labels(labels.ends)])
    results = {method: ClipResult(sums, metadata)}
    if missing_count := sums[f"missing_{space}"]:
        results[method].failure = f"{missing_count} points are missing or repeated"
    if control_count := len(labels.starts):
        results[CONTROL] = ClipResult(compute_endpoint_sums(labels.starts, labels.ends, control_count, space), metadata)
    return results


def _score_file_2026(path: Path, dataset: Dataset, method: MethodKey) -> ClipResults:
    """Score a preds.json, in pixels or in metres."""
    content: Any = read_json(path)
    try:
        clips = {key: parse_frame_keys(path, frames.items()) for key, frames in content.items()}
        first_frame = next(frame for frames in clips.values() for frame in frames.values() if frame)
        is_3d = np.shape(first_frame["coords"])[-1] == 3
        results = {
            entry.key: {method: _score_clip_2026(clips.get(entry.key, {}), entry, is_3d)} for entry in dataset.entries
        }
    except StirError:
        raise
    except (AttributeError, LookupError, OverflowError, StopIteration, TypeError, ValueError) as error:
        raise StirError(
            f"{path} must map clips and frames to coords and visibilities, one for each query: {error!r}"
        ) from None
    _check_has_labels(dataset.root, any(by_method[method].sums for by_method in results.values()))
    _check_overlap(path, dataset.root, clips, results)
    return results | _build_unscored_results(method, [key for key in clips if key not in results])


def _score_clip_2026(frames: dict[int, Any], entry: ClipEntry, is_3d: bool) -> ClipResult:
    labels_by_frame = dict(sorted(stir_2026.read_labels(entry.path, is_3d).items()))
    try:
        clip = entry.open()
        metadata = describe_clip(clip)
        frame_count = clip.frame_count
    except StirError:  # the clip cannot be tracked, but scoring needs only its labels
        metadata = {"protocol": INDEXED, NATIVE_PIXELS_KEY: True}
        frame_count = 0
        if labels_by_frame:
            metadata[DIGEST_KEY] = compute_label_digest(labels_by_frame.values())
        else:
            metadata[NO_LABELS_KEY] = True
    result = ClipResult({}, metadata)
    frame_sums = []
    for index, labels in labels_by_frame.items():
        point_count = len(labels.pixels)
        prediction = FramePrediction.create_missing(point_count)
        if frame := frames.get(index):
            points = np.array(frame["coords"], float, ndmin=2)
            flags = stir_2026.parse_visibilities(frame["visibilities"])
            if points.shape != (point_count, 3 if is_3d else 2) or flags.shape != (point_count,):
                raise ValueError(f"{entry.key}, frame {index}")
            if is_3d:
                prediction = FramePrediction(prediction.pixels, prediction.measured, points, flags)
            else:
                prediction = FramePrediction(points, flags, prediction.positions, prediction.measured_3d)
        else:
            result.failure = "labelled frames are missing"
        frame_sums.append(score_frame_2026(prediction, labels))
    result.sums = {name: value for name, value in add_sums(frame_sums).items() if name.endswith("_3d") == is_3d}
    if labels_by_frame or frames:
        result.latencies = _parse_latencies(frames, frame_count or max([*labels_by_frame, *frames]) + 1)
    return result


def _parse_latencies(frames: dict[int, Any], frame_count: int) -> list[float]:
    """Return the latencies in seconds of the timed frames below `frame_count`.

    A missing latency is NaN, which invalidates the statistics, because that frame may have been the slowest.
    """
    values = [
        (frame or {}).get("latency_ms")
        for index, frame in frames.items()
        if FIRST_TIMED_FRAME_2026 <= index < frame_count
    ]
    if len(values) < frame_count - FIRST_TIMED_FRAME_2026:
        values.append(None)
    milliseconds = np.array(values, float)
    is_valid = (milliseconds > 0) & (milliseconds != MISSING_LATENCY_MS)
    return list(np.where(is_valid, milliseconds / 1000, np.nan).tolist())
