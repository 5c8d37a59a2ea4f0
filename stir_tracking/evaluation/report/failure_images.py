"""Images of a run's worst clips and points. They have their own file, so that results.json contains no video data."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import FORECASTERS, SECTIONS, TRACKERS, ClipResults, MethodKey
from stir_tracking.evaluation.metric_definitions import METRICS, get_primary_metric
from stir_tracking.utils.atomic_write import write_json
from stir_tracking.utils.text import read_json

IMAGES_FILE = "pictures.json"
WORST_CLIP_COUNTS = {TRACKERS: 3, FORECASTERS: 2}
WORST_POINT_COUNT = 6

FailureImages = dict[str, dict[str, Any]]
"""By section and method name: the lists "clips" and "points", the worst first."""


def select_failure_images(
    results: Mapping[str, Any], clip_results: ClipResults, methods: Sequence[MethodKey]
) -> FailureImages:
    """Return each method's worst clips by the primary metric, and its points with the largest errors."""
    images: FailureImages = {section: {} for section in SECTIONS}
    for method in methods:
        metric = get_primary_metric(results, method.section)
        clips: list[dict[str, Any]] = []
        points = []
        for key, by_method in clip_results.items():
            if metric and (result := by_method.get(method)) and result.image:
                score = results["clips"][key][method.section][method.name].get(metric)
                clips.append({"clip": key, "score": score, "picture": result.image})
                points += [{"clip": key, **point} for point in result.worst_points]
        if clips:
            clips.sort(key=lambda clip: METRICS[metric].direction * (clip["score"] or 0))
            points.sort(key=lambda point: -point["error"])
            images[method.section][method.name] = {
                "clips": clips[: WORST_CLIP_COUNTS[method.section]],
                "points": points[:WORST_POINT_COUNT],
            }
    return images


def write_failure_images(directory: Path, stored_results: Mapping[str, Any], images: FailureImages) -> None:
    """Write `images`, if there are any, with a digest of `stored_results`, as read from results.json."""
    if any(images.values()):
        write_json(directory / IMAGES_FILE, {"of": _compute_digest(stored_results), **images})


def read_failure_images(directory: Path, stored_results: Mapping[str, Any]) -> FailureImages:
    """Return the images in `directory`, or none if they are missing, invalid, or belong to other results."""
    with suppress(StirError, KeyError, TypeError):
        content = read_json(directory / IMAGES_FILE)
        if content["of"] == _compute_digest(stored_results):
            return {section: dict(content[section]) for section in SECTIONS}
    return {section: {} for section in SECTIONS}


def _compute_digest(stored_results: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(stored_results["clips"], sort_keys=True).encode()).hexdigest()[:16]
