"""Paired comparison of two methods: their per-clip differences, the mean, and its Student's t interval.

It needs only the per-clip scores, which the results.json of every release contains.
"""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from scipy.special import stdtrit

from stir_tracking.evaluation.clip_result import SECTIONS, get_source_video
from stir_tracking.evaluation.metric_definitions import METRICS, format_count, get_primary_metric

METRICS_3D = ("delta_avg_3d", "jaccard_3d")
COMPARED_METRICS = ("delta_avg_2d", "accuracy", "jaccard", "false_measured", *METRICS_3D, "ade_5", "ade_15", "psnr")
MIN_CLIP_COUNT = 6
"""One of two equal trackers wins five clips out of five once in 16 times, which is too often for 95% confidence."""
TIE_TOLERANCE = 1e-9

Comparison = dict[str, Any]
"""An element of "differences" in results.json. "first" is the leader, and "mean" is its score minus the other's."""


def compare_methods(results: Mapping[str, Any]) -> list[Comparison]:
    """Return the comparison of each pair of methods on each of COMPARED_METRICS that both have."""
    videos = {key: get_source_video(key, clip) for key, clip in results["clips"].items()}
    return [
        {"section": section, "metric": metric, **_compare_pair(pair, differences, videos, METRICS[metric].direction)}
        for section in SECTIONS
        for metric in COMPARED_METRICS
        for pair in combinations([name for name, scores in results[section].items() if metric in scores], 2)
        if (differences := compute_clip_differences(results, section, metric, *pair))
    ]


def compute_clip_differences(
    results: Mapping[str, Any], section: str, metric: str, first: str, second: str
) -> dict[str, float]:
    """Return the score of the method `first` minus that of `second`, for each clip on which both have one."""
    clips = results["clips"]
    scores = np.array(
        [[clip[section].get(name, {}).get(metric) for name in (first, second)] for clip in clips.values()], float
    )
    differences = (scores[:, 0] - scores[:, 1]).tolist()
    return {key: difference for key, difference in zip(clips, differences, strict=True) if np.isfinite(difference)}


def _compare_pair(
    pair: tuple[str, str], clip_differences: Mapping[str, float], videos: Mapping[str, str], direction: int
) -> Comparison:
    """The standard error is clustered by source video. With one clip per video, it is the ordinary one."""
    first, second = pair
    differences = np.array(list(clip_differences.values()))
    if direction * differences.mean() < 0:
        first, second = second, first
        differences = -differences
    mean = float(differences.mean())
    video_indices = np.unique([videos[key] for key in clip_differences], return_inverse=True)[1]
    video_residuals = np.bincount(video_indices, differences - mean)
    video_count = len(video_residuals)
    differing_video_count = len(np.unique(video_indices[abs(differences) > TIE_TOLERANCE]))
    interval = None
    is_significant = False
    if video_count >= MIN_CLIP_COUNT:
        standard_error = np.sqrt(video_count / (video_count - 1) * (video_residuals**2).sum()) / len(differences)
        margin = float(stdtrit(video_count - 1, 0.975) * standard_error)
        interval = [mean - margin, mean + margin]
        is_significant = abs(mean) > margin and differing_video_count >= MIN_CLIP_COUNT
    return {
        "first": first,
        "second": second,
        "clips": len(differences),
        "wins": int((direction * differences > TIE_TOLERANCE).sum()),
        "losses": int((direction * differences < -TIE_TOLERANCE).sum()),
        "differing_videos": differing_video_count,
        "mean": mean,
        "interval": interval,
        "better": first if is_significant else None,
    }


def rank_methods(results: Mapping[str, Any], section: str, metric: str) -> list[str]:
    """Return the names of the methods that have `metric`, the best first."""
    values = {name: scores[metric] for name, scores in results[section].items() if scores.get(metric) is not None}
    return sorted(values, key=lambda name: -METRICS[metric].direction * values[name])


def select_main_comparisons(results: Mapping[str, Any]) -> Iterator[tuple[str, list[Comparison]]]:
    """Yield the primary and the 3D metric, each with the best method's comparisons to the others in rank order."""
    for section in SECTIONS:
        for metric in dict.fromkeys([get_primary_metric(results, section), *METRICS_3D]):
            ranking = rank_methods(results, section, metric)
            by_pair = {
                frozenset((comparison["first"], comparison["second"])): comparison
                for comparison in results["differences"]
                if (comparison["section"], comparison["metric"]) == (section, metric)
            }
            pairs = [frozenset((ranking[0], name)) for name in ranking[1:]]
            if comparisons := [by_pair[pair] for pair in pairs if pair in by_pair]:
                yield metric, comparisons


def format_significance(comparison: Comparison) -> str:
    """Return a sentence that names the better method, or the reason why there is none."""
    first, second = comparison["first"], comparison["second"]
    differing_clip_count = comparison["wins"] + comparison["losses"]
    if comparison["better"]:
        return f"{first} is better than {second}."
    if not differing_clip_count:
        return f"{first} and {second} score the same on every clip."
    for noun, count in (("clip", differing_clip_count), ("video", comparison["differing_videos"])):
        if count < MIN_CLIP_COUNT:
            return (
                f"Too few {noun}s to rank {first} and {second}: "
                f"their scores differ on {format_count(count, noun)}, and the minimum is {MIN_CLIP_COUNT}."
            )
    return f"The difference between {first} and {second} is not significant."


def format_effect_size(comparison: Comparison) -> str:
    """Return a sentence with the wins, the losses and the mean difference, or "" for equal methods."""
    if not comparison["wins"]:
        return ""
    metric = METRICS[comparison["metric"]]
    unit = "percentage points" if metric.unit == "%" else metric.unit
    bounds = sorted(metric.direction * bound for bound in comparison["interval"] or ())
    return (
        f"{comparison['first']} is ahead on {comparison['wins']} of {format_count(comparison['clips'], 'clip')} "
        f"and behind on {comparison['losses']}, and leads by {abs(comparison['mean']):.1f} {unit} on average"
        + (f" (95% interval: {bounds[0]:.1f} to {bounds[1]:.1f})." if bounds else ".")
    )
