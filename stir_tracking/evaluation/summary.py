"""Aggregates per-clip results into the content of results.json: totals, bootstrap intervals, groups and failures."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtrit

from stir_tracking.baselines.registry import describe_tracker
from stir_tracking.datasets.clips import NEAREST
from stir_tracking.errors import StirError, StirWarning
from stir_tracking.evaluation.clip_result import (
    NO_LABELS_KEY,
    OUTSIDE_COUNT_KEY,
    SECTIONS,
    TRACKERS,
    ClipResult,
    ClipResults,
    MethodKey,
    get_source_video,
)
from stir_tracking.evaluation.comparison import compare_methods
from stir_tracking.evaluation.metrics import MetricSums, add_sums, compute_metrics
from stir_tracking.utils.atomic_write import SCHEMA_VERSION
from stir_tracking.utils.latency import summarize_latency

BOOTSTRAP_SAMPLE_COUNT = 1000
MIN_BOOTSTRAP_VIDEO_COUNT = 10
SHORT_CLIP_SECONDS = 3
LONG_CLIP_SECONDS = 7
IN_VIVO = "in vivo"
EX_VIVO = "ex vivo"
MAX_WARNING_COUNT = 10
ACCURACY_GATE_RATIO = 0.9
ACCURACY_GATE_METRICS = ("delta_avg_2d", "jaccard")


def summarize_results(
    clip_results: ClipResults,
    methods: Sequence[MethodKey],
    settings: Mapping[str, Any],
    in_vivo_collections: Collection[str] = (),
    hardware: str = "",
) -> dict[str, Any]:
    """Return the content of results.json, without its "published" key."""

    def compute_scores(keys: Collection[str]) -> dict[str, dict[str, Any]]:
        table: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
        for method in methods:
            if sums := [clip_results[key][method].sums for key in keys if method in clip_results[key]]:
                table[method.section][method.name] = _compute_total_metrics(sums)
        return table

    metadata = collect_clip_metadata(clip_results)
    groups = defaultdict(list)
    for key in clip_results:
        for group in _assign_groups(key, metadata[key], in_vivo_collections):
            groups[group].append(key)

    totals = compute_scores(clip_results)
    descriptions: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    intervals: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for method in methods:
        by_clip = {key: by_method[method] for key, by_method in clip_results.items() if method in by_method}
        if description := _describe_method(method, by_clip.values()):
            descriptions[method.section][method.name] = description
        if by_clip:
            scores = totals[method.section][method.name]
            scores["latency_ms"] = summarize_latency(
                [latency for result in by_clip.values() for latency in result.latencies]
            )
            if failed_count := sum(bool(result.failure and result.metadata) for result in by_clip.values()):
                scores["failed_clips"] = failed_count
            intervals[method.section][method.name] = _compute_bootstrap_intervals(_sum_by_video(by_clip))

    failures = [
        {"clip": key, "row": method.name, "reason": result.failure, "crashed": result.has_crashed}
        for key, by_method in clip_results.items()
        for method, result in by_method.items()
        if result.failure
    ]
    results = {
        "schema_version": SCHEMA_VERSION,
        "settings": dict(settings),
        **totals,
        "methods": descriptions,
        "hardware": {section: dict.fromkeys(names, hardware) for section, names in totals.items()},
        "accuracy_gate": apply_accuracy_gate(totals[TRACKERS], failures),
        "intervals": intervals,
        "groups": {group: {"clips": len(keys), **compute_scores(keys)} for group, keys in sorted(groups.items())},
        "failures": failures,
        "notes": [
            {"clip": key, "reason": reason}
            for key, by_method in clip_results.items()
            for reason in _collect_notes(metadata[key], by_method.values())
        ],
        "clips": {key: metadata[key] | compute_scores([key]) for key in clip_results},
    }
    return results | {"differences": compare_methods(results)}


def collect_clip_metadata(clip_results: ClipResults) -> dict[str, dict[str, Any]]:
    """Return the most complete metadata that any method recorded, by clip key."""
    return {
        key: max((result.metadata for result in by_method.values()), key=len, default={})
        for key, by_method in clip_results.items()
    }


def apply_accuracy_gate(
    trackers: Mapping[str, Mapping[str, Any]], failures: Iterable[Mapping[str, Any]]
) -> dict[str, bool]:
    """Return whether each tracker may compete on latency: it never crashed, and has 90% of the best accuracy."""
    crashed_names = {failure["row"] for failure in failures if failure.get("crashed")}
    for metric in ACCURACY_GATE_METRICS:
        if values := {name: scores[metric] for name, scores in trackers.items() if metric in scores}:
            threshold = ACCURACY_GATE_RATIO * max(values.values())
            return {name: name not in crashed_names and value >= threshold for name, value in values.items()}
    return {}


def emit_failure_warnings(results: Mapping[str, Any]) -> None:
    """Emit a StirWarning for each distinct failure and note, up to MAX_WARNING_COUNT."""
    records = (*results["failures"], *results["notes"])
    lines = list(dict.fromkeys(f"{record['clip']}: {record['reason']}" for record in records))
    if len(lines) > MAX_WARNING_COUNT:
        lines[MAX_WARNING_COUNT:] = [f"and {len(lines) - MAX_WARNING_COUNT} more, listed in results.json"]
    for line in lines:
        warnings.warn(line, StirWarning, stacklevel=1)


def _collect_notes(metadata: Mapping[str, Any], results: Iterable[ClipResult]) -> Iterator[str]:
    if OUTSIDE_COUNT_KEY in metadata:
        yield f"labels not scored, because they or their queries lie outside the image: {metadata[OUTSIDE_COUNT_KEY]}"
    yield from dict.fromkeys(note for result in results for note in result.notes)


def _describe_method(method: MethodKey, results: Collection[ClipResult]) -> Mapping[str, Any] | None:
    """Return the method's entry under "methods". A tracker that is not in the registry has none."""
    if method.section == TRACKERS:
        with suppress(StirError):
            return describe_tracker(method.method)
    elif original := max((result.reimplements for result in results), default=""):
        return {"back_end": original, "reimplementation": True}
    elif any(result.has_dense_context for result in results):
        extra_input = "the frames between the anchors too, which is more than the benchmark gives"
        return {"back_end": extra_input, "reimplementation": False}
    return None


def _compute_total_metrics(terms: Iterable[MetricSums]) -> dict[str, float]:
    return {name: float(value) for name, value in compute_metrics(add_sums(terms)).items()}


def _sum_by_video(results: Mapping[str, ClipResult]) -> list[MetricSums]:
    """Return the sums of each source video that has any, from one method's results by clip key."""
    by_video = defaultdict(list)
    for key, result in results.items():
        by_video[get_source_video(key, result.metadata)].append(result.sums)
    return [sums for terms in by_video.values() if (sums := add_sums(terms))]


def _compute_bootstrap_intervals(video_sums: Sequence[MetricSums]) -> dict[str, list[float]]:
    """Return the 95% interval of each metric that enough videos have, by resampling the videos with replacement."""
    video_count = len(video_sums)
    if video_count < MIN_BOOTSTRAP_VIDEO_COUNT:
        return {}
    names = list(dict.fromkeys(name for sums in video_sums for name in sums))
    table = np.array([[sums.get(name, 0) for name in names] for sums in video_sums], float)
    probabilities = np.full(video_count, 1 / video_count)
    draw_counts = np.random.default_rng(0).multinomial(video_count, probabilities, BOOTSTRAP_SAMPLE_COUNT)
    samples = compute_metrics(dict(zip(names, (draw_counts @ table).T, strict=True)))
    estimates = _compute_total_metrics(video_sums)
    video_counts = Counter(name for sums in video_sums for name in compute_metrics(sums))
    intervals = {}
    for name, values in samples.items():
        if (count := video_counts[name]) >= MIN_BOOTSTRAP_VIDEO_COUNT and np.isfinite(estimates[name]):
            # Plain percentiles are too narrow for few videos. These have the width of Student's t interval.
            tail = ndtr(np.sqrt(count / (count - 1)) * stdtrit(count - 1, 0.025))
            intervals[name] = np.quantile(values[np.isfinite(values)], [tail, 1 - tail]).tolist()
    return intervals


def _assign_groups(key: str, metadata: Mapping[str, Any], in_vivo_collections: Collection[str]) -> Iterator[str]:
    if NO_LABELS_KEY in metadata:
        return
    if "difficulty" in metadata:
        yield f"difficulty {metadata['difficulty']}"
    elif np.isfinite(duration := metadata.get("duration", np.nan)):
        yield "short" if duration < SHORT_CLIP_SECONDS else "medium" if duration <= LONG_CLIP_SECONDS else "long"
    if in_vivo_collections and metadata.get("protocol") == NEAREST:
        collection = key.split("/")[0].lstrip("0")
        yield IN_VIVO if collection in {name.strip().lstrip("0") for name in in_vivo_collections} else EX_VIVO
