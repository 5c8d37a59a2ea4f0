"""The benchmarks' metrics. Each clip yields additive sums, and `compute_metrics` turns any total of them into scores.

A group of clips or a bootstrap sample is therefore just another total. A NaN prediction is a miss. Errors are capped at
the error of a miss, so that omitting a prediction never improves a score.

A `space` is "2d", in pixels, or "3d", in millimetres.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from scipy.spatial import cKDTree

from stir_tracking.datasets.clips import is_outside
from stir_tracking.frames import Array, Size

MetricSums = dict[str, float]

DELTA_THRESHOLDS = {"2d": (4, 8, 16, 32, 64), "3d": (2, 4, 8, 16, 32)}
PAPER_THRESHOLDS = {"2d": (2, 5, 10, 15), "3d": (1, 2, 5, 10)}
ACCURACY_THRESHOLDS = (2, 4, 8, 16, 32)
HORIZONS = (5, 10, 15)
REFERENCE_WIDTH = 1280
FALSE_MEASURED_THRESHOLD = 32  # pixels
MISS_ERROR = {"2d": 1640.0, "3d": 1000.0}
"""The endpoint error of a missing point: the diagonal of STIR's images, or one metre."""
PIXELS_PER_UNIT = {"2d": 1, "3d": 10}  # approximate, at STIR's typical depth
DUPLICATE_PREDICTION_RADIUS = 0.5  # pixels
COINCIDENT_QUERY_RADIUS = 4  # pixels
IMAGE_METRICS = ("psnr", "rollout_psnr", "ssim", "lpips")


def compute_point_errors(points: Array, labels: Array) -> Array:
    """Return the Euclidean distances over the last axis, without warnings for non-finite input."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.linalg.norm(points - labels, axis=-1)


def _compute_nearest_distances(points: Array, labels: Array, space: str) -> Array:
    errors = np.full(len(points), MISS_ERROR[space])
    is_finite = np.isfinite(points).all(1)
    errors[is_finite] = cKDTree(labels).query(points[is_finite])[0]
    return np.minimum(errors, MISS_ERROR[space])


def suppress_duplicates(points: Array, labels: Array, queries: Array | None, space: str) -> Array:
    """Return `points` with each duplicate of a better prediction set to NaN.

    Any number of points may have the same nearest label, so repeating a good prediction would raise the score. Trackers
    do merge points, though: a duplicate is kept if the two queries coincide, or are closer to each other than it is to
    its label. `queries` has a pixel for each point, or is None if the correspondence is unknown.
    """
    scale = PIXELS_PER_UNIT[space]
    errors = _compute_nearest_distances(points, labels, space)
    order = np.array([index for index in errors.argsort(kind="stable") if errors[index] < MISS_ERROR[space]], int)
    tree = cKDTree(points[order])
    is_kept = np.ones(len(points), bool)
    for rank, index in enumerate(order):
        if is_kept[index]:
            neighbour_ranks = np.array(tree.query_ball_point(points[index], DUPLICATE_PREDICTION_RADIUS / scale))
            duplicates = order[neighbour_ranks[neighbour_ranks > rank]]
            separation = np.inf if queries is None else np.linalg.norm(queries[duplicates] - queries[index], axis=1)
            is_kept[duplicates] &= separation <= np.maximum(scale * errors[duplicates], COINCIDENT_QUERY_RADIUS)
    return np.where(is_kept[:, None], points, np.nan)


def compute_endpoint_sums(points: Array, labels: Array, expected_count: int, space: str) -> MetricSums:
    """Return the sums of STIR 2024/2025, by nearest label. Any shortfall from `expected_count` points is missed."""
    omitted_errors = [MISS_ERROR[space]] * (expected_count - len(points))
    errors = np.append(_compute_nearest_distances(points, labels, space), omitted_errors)
    sums: MetricSums = {f"points_{space}": len(errors), f"missing_{space}": (errors == MISS_ERROR[space]).sum()}
    sums |= {f"delta_{threshold}_{space}": int((errors <= threshold).sum()) for threshold in DELTA_THRESHOLDS[space]}
    sums |= {f"under_{threshold}_{space}": int((errors < threshold).sum()) for threshold in PAPER_THRESHOLDS[space]}
    return sums | (create_mean_sums(f"endpoint_error_{space}", errors.mean()) if len(errors) else {})


def compute_accuracy_sums(
    points: Array, visibilities: Array, labels: Array, suffix: str = "", unit: float = 1
) -> MetricSums:
    """Return the sums of STIR 2026, for `points` and `labels` that correspond row by row.

    Hidden labels are NaN. `visibilities` is (N,): 1, 0, or NaN without a prediction. Thresholds are multiples of
    `unit`, and `suffix` is appended to each key.
    """
    is_visible = np.isfinite(labels).all(1)
    is_predicted_visible = visibilities == 1
    errors = compute_point_errors(points, labels)
    sums: MetricSums = {
        "labels": len(labels),
        "visible": int(is_visible.sum()),
        "positives": (visibilities != 0).sum(),  # includes NaN, so that omitting a flag cannot avoid a false positive
        "correct_flags": (visibilities == is_visible).sum(),
    }
    for threshold in ACCURACY_THRESHOLDS:
        is_within = errors < threshold * unit
        sums[f"within_{threshold}"] = int(is_within.sum())
        sums[f"true_positives_{threshold}"] = (is_within & is_predicted_visible).sum()
    return {name + suffix: value for name, value in sums.items()}


def compute_precision_sums(points: Array, measured_flags: Array, labels: Array) -> MetricSums:
    """Count the points whose flag is 1, and those of them that are far from their label, if it is visible."""
    is_measured = measured_flags == 1
    is_far = np.isfinite(labels).all(1) & ~(compute_point_errors(points, labels) <= FALSE_MEASURED_THRESHOLD)
    return {"measured_on_labels": is_measured.sum(), "false_measured": (is_measured & is_far).sum()}


def compute_displacement_sums(points: Array, labels: Array, size: Size, prefix: str = "") -> MetricSums:
    """Return the sums of SurgWMBench's ADE and FDE. `points` is (..., steps, 2), and leading axes are averaged.

    The error of a miss is the image's diagonal. A label outside the image is excluded.
    """
    errors = np.fmin(compute_point_errors(points, labels), np.hypot(*size)).reshape(-1, len(labels)).mean(0)
    is_scored = ~is_outside(labels, size)
    sums: MetricSums = {}
    for horizon in HORIZONS:
        if is_scored[:horizon].any():
            sums |= create_mean_sums(f"{prefix}ade_{horizon}", errors[:horizon][is_scored[:horizon]].mean())
        if is_scored[horizon - 1]:
            sums |= create_mean_sums(f"{prefix}fde_{horizon}", errors[horizon - 1])
    return sums


def compute_segment_sums(points: Array, end_mask: Array) -> MetricSums:
    """Return the chamfer and IoU sums of the start mask's tracked (N, 2) pixels. One NaN misses the entire segment."""
    if not np.isfinite(points).all():
        return create_mean_sums("chamfer_2d", 2 * MISS_ERROR["2d"]) | create_mean_sums("iou", 0)
    end_pixels = np.argwhere(end_mask)[:, ::-1]
    forward_distance = _compute_nearest_distances(points, end_pixels, "2d").mean()
    backward_distance = _compute_nearest_distances(end_pixels, points, "2d").mean()
    tracked_set = set(map(tuple, points.round().astype(int).tolist()))
    end_set = set(map(tuple, end_pixels.tolist()))
    iou = 100 * len(tracked_set & end_set) / len(tracked_set | end_set)
    return create_mean_sums("chamfer_2d", forward_distance + backward_distance) | create_mean_sums("iou", iou)


def create_mean_sums(name: str, value: float) -> MetricSums:
    """Return one clip's sums for the metric `name`, which is averaged over clips with equal weight."""
    return {f"sum:{name}": value, f"squares:{name}": value**2, f"clips:{name}": 1}


def add_sums(terms: Iterable[MetricSums]) -> MetricSums:
    total: MetricSums = {}
    for sums in terms:
        for name, value in sums.items():
            total[name] = total.get(name, 0) + value
    return total


def compute_metrics(sums: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metrics by name, with fractions in percent. The sums may be arrays, over bootstrap samples."""
    sums = {name: np.asarray(value, float) for name, value in sums.items()}
    with np.errstate(divide="ignore", invalid="ignore"):
        metrics = dict(_compute_endpoint_metrics(sums))
        for suffix in ("", "_3d"):
            if f"labels{suffix}" in sums:
                metrics.update(_compute_accuracy_metrics(sums, suffix))
        metrics.update(_compute_clip_means(sums))
        for perturbation in ("noise", "mask"):
            if f"{perturbation}_ade_5" in metrics:
                # No perturbation changes the error of a failed forecast, so it would look robust.
                increase = 100 * (metrics[f"{perturbation}_ade_5"] / metrics["ade_5"] - 1)
                metrics[f"pdr_{perturbation}"] = np.where(sums.get("failed_forecasts", 0), np.nan, increase)
        if "measured_on_labels" in sums:
            metrics["false_measured"] = 100 * sums["false_measured"] / sums["measured_on_labels"]
        if "outputs" in sums:
            metrics["measured"] = 100 * sums["measured"] / sums["outputs"]
            metrics["dropped"] = 100 * sums["dropped"] / sums["frames"]
    return metrics


def _compute_endpoint_metrics(sums: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    for space, thresholds in DELTA_THRESHOLDS.items():
        if f"points_{space}" in sums:
            names = [f"delta_{threshold}_{space}" for threshold in thresholds]
            names += [f"under_{threshold}_{space}" for threshold in PAPER_THRESHOLDS[space]]
            percentages = [100 * sums[name] / sums[f"points_{space}"] for name in names]
            yield f"delta_avg_{space}", np.mean(percentages[: len(thresholds)], 0)
            yield from zip(names, percentages, strict=True)
            yield f"missing_{space}", sums[f"missing_{space}"]


def _compute_accuracy_metrics(sums: Mapping[str, Array], suffix: str) -> Iterator[tuple[str, Array]]:
    """As in the challenge, a zero denominator gives 0."""
    visible_count = sums[f"visible{suffix}"]
    within_counts = np.array([sums[f"within_{threshold}{suffix}"] for threshold in ACCURACY_THRESHOLDS])
    true_positives = np.array([sums[f"true_positives_{threshold}{suffix}"] for threshold in ACCURACY_THRESHOLDS])
    union_counts = visible_count + sums[f"positives{suffix}"] - true_positives
    for name, fractions in (("accuracy", within_counts / visible_count), ("jaccard", true_positives / union_counts)):
        percentages = 100 * np.nan_to_num(fractions)
        yield name + suffix, percentages.mean(0)
        for threshold, percentage in zip(ACCURACY_THRESHOLDS, percentages, strict=True):
            yield f"{name}_{threshold}{suffix}", percentage
    yield f"occlusion_accuracy{suffix}", 100 * np.nan_to_num(sums[f"correct_flags{suffix}"] / sums[f"labels{suffix}"])


def _compute_clip_means(sums: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
    for name in [key.removeprefix("sum:") for key in sums if key.startswith("sum:")]:
        clip_count = sums[f"clips:{name}"]
        mean = sums[f"sum:{name}"] / clip_count
        # "clips_without_frames" counts the clips without predicted frames. One of them invalidates the image metrics.
        yield (
            name,
            np.where(sums.get("clips_without_frames", 0), np.nan, mean) if name.startswith(IMAGE_METRICS) else mean,
        )
        if name.startswith("endpoint_error"):
            variance = np.maximum(sums[f"squares:{name}"] / clip_count - mean**2, 0)
            yield f"{name}_se", np.sqrt(variance / (clip_count - 1))
