"""A tracker's prediction for one frame, and its metric sums against that frame's labels."""

from typing import NamedTuple

import numpy as np

from stir_tracking.datasets.clips import NEAREST, Clip, Labels
from stir_tracking.evaluation.metrics import (
    REFERENCE_WIDTH,
    MetricSums,
    compute_accuracy_sums,
    compute_endpoint_sums,
    compute_precision_sums,
    suppress_duplicates,
)
from stir_tracking.frames import Array


class FramePrediction(NamedTuple):
    """A row per query. The flags are 1 for measured, 0 for not measured, and NaN without a prediction."""

    pixels: Array
    measured: Array
    positions: Array
    """In metres."""
    measured_3d: Array
    latency: float = np.nan
    """The latency in seconds."""

    @staticmethod
    def create_missing(point_count: int) -> "FramePrediction":
        """Return a prediction in which every point is a miss."""
        nans = np.full((point_count, 3), np.nan)
        return FramePrediction(nans[:, :2], nans[:, 0], nans, nans[:, 0])

    def mask_stale_points(self, pixel_variances: Array) -> "FramePrediction":
        """Return a copy with NaN for each point of infinite variance: its coordinates are from an earlier frame."""
        is_stale = np.isinf(pixel_variances)[:, None]
        return self._replace(
            pixels=np.where(is_stale, np.nan, self.pixels), positions=np.where(is_stale, np.nan, self.positions)
        )


def score_frame(clip: Clip, prediction: FramePrediction, labels: Labels) -> MetricSums:
    """Return the metric sums of one labelled frame of `clip`, under the clip's protocol."""
    if clip.is_stir_2026:
        return score_frame_2026(prediction, labels)
    is_scored = clip.is_scored(labels)
    if clip.protocol == NEAREST:
        sums = _score_endpoints(prediction.pixels, labels.pixels[is_scored], clip.queries.pixels, "2d")
        if len(labels.positions):
            sums |= _score_endpoints(1000 * prediction.positions, 1000 * labels.positions, clip.queries.pixels, "3d")
        return sums
    scale = REFERENCE_WIDTH / clip.size[0]
    pixels = scale * prediction.pixels[is_scored]
    true_pixels = scale * labels.pixels[is_scored]
    flags = prediction.measured[is_scored]
    sums = compute_accuracy_sums(pixels, flags, true_pixels) | compute_precision_sums(pixels, flags, true_pixels)
    if len(labels.positions):
        positions = 1000 * prediction.positions[is_scored]
        sums |= compute_accuracy_sums(
            positions, prediction.measured_3d[is_scored], 1000 * labels.positions[is_scored], "_3d"
        )
    return sums


def score_frame_2026(prediction: FramePrediction, labels: Labels) -> MetricSums:
    """Return the sums as the official scorer computes them: in native pixels and metres, and in float32.

    The precision decides ties. A point without depth is scored at the origin, as in our prediction files.
    """
    lacks_depth = np.isnan(prediction.positions) & (prediction.measured_3d == 0)[:, None]
    positions = np.where(lacks_depth, 0, prediction.positions)
    with np.errstate(over="ignore"):
        pixels, positions, true_pixels, true_positions = (
            array.astype(np.float32) for array in (prediction.pixels, positions, *labels)
        )
    sums = compute_accuracy_sums(pixels, prediction.measured, true_pixels)
    sums |= compute_precision_sums(pixels, prediction.measured, true_pixels)
    if len(true_positions):
        sums |= compute_accuracy_sums(positions, prediction.measured_3d, true_positions, "_3d", unit=0.001)
    return sums


def _score_endpoints(points: Array, labels: Array, queries: Array, space: str) -> MetricSums:
    labels = labels[np.isfinite(labels).all(1)]
    if len(points) == len(queries):  # false only for the control in 3D, whose points are the 3D start labels
        points = suppress_duplicates(points, labels, queries, space)
    return compute_endpoint_sums(points, labels, len(points), space)
