"""The names, units and descriptions of the main metrics, and their formatting for the terminal and the report."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from stir_tracking.evaluation.clip_result import NATIVE_PIXELS_KEY, SECTIONS

HIGHER = 1
LOWER = -1


class MetricDefinition(NamedTuple):
    name: str
    unit: str
    direction: int
    """Which values are better: HIGHER, LOWER, or 0 for neither."""
    description: str

    @property
    def heading(self) -> str:
        return f"{self.name} {self.unit}".strip()


_DELTA = "The percentage of points that end within {} of the nearest label, averaged over these five thresholds."
_ERROR = "The distance from a point's final position to the nearest label, averaged per clip and then over clips."
_CHAMFER = "The mean distance from the tracked mask to the true mask, plus the same in the other direction."
_ACCURACY = (
    "The percentage of visible labels whose point is closer than 2, 4, 8, 16 and 32 pixels, averaged over these five "
    "thresholds. The STIR challenge calls it ATA, average tracking accuracy."
)
_JACCARD = (
    "Like accuracy, but a point counts only if the tracker also reports it as measured. A hidden or misplaced point "
    "that is reported as measured is a false positive. The 2026 challenge ranks by it, as AJ, average Jaccard."
)
_VISIBILITY = (
    "The percentage of correct visibility flags: measured where the point is visible, and not where it is hidden. "
    "The challenge calls it OA, occlusion accuracy."
)
_FALSE_MEASURED = (
    "The percentage of measured points on labelled frames that lie over 32 pixels from their label. "
    "A hidden point has no label coordinates, so it counts under visibility instead."
)
_ADE = "Average displacement error: the mean distance from the true path over the next {} labelled points."
_FDE = "Final displacement error: the distance from the true point, {} labelled points ahead."
_ROLLOUT = "ADE@15, with each step computed from the forecaster's own output."
_PDR = "Performance degradation rate: how much ADE@5 rises when {}. Ignoring the history scores 0, so read it with ADE."
_PSNR = "Peak signal-to-noise ratio: how closely {} predicted frames match the real ones."
_MEASURED = "The percentage of all predictions that the tracker reports as measured. It does not indicate accuracy."
METRICS = {
    "delta_avg_2d": MetricDefinition("δ 2D", "%", HIGHER, _DELTA.format("4, 8, 16, 32 and 64 pixels")),
    "delta_avg_3d": MetricDefinition("δ 3D", "%", HIGHER, _DELTA.format("2, 4, 8, 16 and 32 mm")),
    "endpoint_error_2d": MetricDefinition("error", "px", LOWER, _ERROR),
    "endpoint_error_3d": MetricDefinition("error", "mm", LOWER, "The same in 3D."),
    "chamfer_2d": MetricDefinition("chamfer", "px", LOWER, _CHAMFER),
    "iou": MetricDefinition("IoU", "%", HIGHER, "Intersection over union of the tracked mask and the true mask."),
    "accuracy": MetricDefinition("accuracy", "%", HIGHER, _ACCURACY),
    "jaccard": MetricDefinition("Jaccard", "%", HIGHER, _JACCARD),
    "occlusion_accuracy": MetricDefinition("visibility", "%", HIGHER, _VISIBILITY),
    "false_measured": MetricDefinition("false measured", "%", LOWER, _FALSE_MEASURED),
    "accuracy_3d": MetricDefinition("3D accuracy", "%", HIGHER, "Accuracy, with thresholds of 2 to 32 mm."),
    "jaccard_3d": MetricDefinition("3D Jaccard", "%", HIGHER, "Jaccard, with thresholds of 2 to 32 mm."),
    "ade_5": MetricDefinition("ADE@5", "px", LOWER, _ADE.format(5)),
    "fde_5": MetricDefinition("FDE@5", "px", LOWER, _FDE.format(5)),
    "ade_15": MetricDefinition("ADE@15", "px", LOWER, _ADE.format(15)),
    "fde_15": MetricDefinition("FDE@15", "px", LOWER, _FDE.format(15)),
    "rollout_ade_15": MetricDefinition("rollout ADE@15", "px", LOWER, _ROLLOUT),
    "pdr_noise": MetricDefinition("PDR noise", "%", LOWER, _PDR.format("noise is added to the input points")),
    "pdr_mask": MetricDefinition("PDR mask", "%", LOWER, _PDR.format("some input points are dropped")),
    "psnr_5": MetricDefinition("PSNR@5", "dB", HIGHER, _PSNR.format("the first five")),
    "psnr": MetricDefinition("PSNR", "dB", HIGHER, _PSNR.format("all")),
    "ssim": MetricDefinition("SSIM", "", HIGHER, "Structural similarity of predicted and real frames, up to 1."),
    "lpips": MetricDefinition("LPIPS", "", LOWER, "Learned perceptual distance between predicted and real frames."),
    "measured": MetricDefinition("measured", "%", 0, _MEASURED),
    "dropped": MetricDefinition("dropped", "%", LOWER, "The percentage of frames without a prediction."),
    "failed_clips": MetricDefinition("failed clips", "", LOWER, "Clips that are corrupt, or where the method failed."),
}
_PRIMARY_METRICS = ("delta_avg_2d", "accuracy", "ade_15", "psnr", "delta_avg_3d", "jaccard_3d")


def select_table_metrics(method_scores: Collection[Mapping[str, Any]]) -> list[str]:
    """Return the keys of METRICS that any method has, without "dropped" if it is always zero."""
    return [
        metric
        for metric in METRICS
        if any(metric in scores and (scores[metric] or metric != "dropped") for scores in method_scores)
    ]


def get_primary_metric(results: Mapping[str, Any], section: str) -> str:
    """Return the metric that ranks the methods of `section`, or "" for data without labels."""
    is_stir_2026 = any(NATIVE_PIXELS_KEY in clip for clip in results["clips"].values())
    candidates = ("jaccard", *_PRIMARY_METRICS) if is_stir_2026 else _PRIMARY_METRICS
    return next((metric for metric in candidates if any(metric in scores for scores in results[section].values())), "")


def format_number(value: float | None) -> str:
    if isinstance(value, int):
        return str(value)
    return "-" if value is None or not math.isfinite(value) else f"{value:.2f}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_score_table(results: Mapping[str, Any]) -> str:
    """Return a plain-text table of the main metrics for each section of `results`."""
    tables = []
    for section in SECTIONS:
        if methods := results[section]:
            metrics = select_table_metrics(methods.values())
            rows = [[section, *metrics, "p95 ms"]]
            for name, scores in methods.items():
                rows.append([name, *map(format_number, [*map(scores.get, metrics), scores["latency_ms"]["p95"]])])
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            tables.append("\n".join("  ".join(map(str.rjust, row, widths)) for row in rows))
    return "\n\n".join(tables)
