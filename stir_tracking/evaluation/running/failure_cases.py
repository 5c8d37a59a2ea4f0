"""Collects a tracker's worst frame and worst points on a clip, and retains only the images that show them."""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from stir_tracking.datasets.clips import INDEXED, NEAREST, Clip, Labels
from stir_tracking.evaluation.frame_scoring import FramePrediction
from stir_tracking.evaluation.metrics import REFERENCE_WIDTH, compute_point_errors
from stir_tracking.evaluation.running.thumbnails import render_close_ups, render_thumbnail
from stir_tracking.frames import Array

POINTS_PER_CLIP = 3


class _FailureCase(NamedTuple):
    error: float
    frame_number: int
    image: Array
    sample: FramePrediction
    label_pixels: Array


class FailureCaseCollector:
    def __init__(self, clip: Clip, first_image: Array) -> None:
        self._clip = clip
        self._first_image = first_image
        self._worst_frame: _FailureCase | None = None
        self._worst_points: dict[int, _FailureCase] = {}

    def record_frame(self, number: int, image: Array, sample: FramePrediction, labels: Labels) -> None:
        label_pixels = np.where(self._clip.is_trackable(labels)[:, None], labels.pixels, np.nan)
        targets = label_pixels
        if self._clip.protocol == NEAREST:
            candidates = label_pixels[np.isfinite(label_pixels).all(1)]
            _, nearest_indices = cKDTree(candidates).query(np.nan_to_num(sample.pixels, posinf=0, neginf=0))
            targets = candidates[nearest_indices]
        errors = np.nan_to_num(compute_point_errors(sample.pixels, targets), posinf=0)
        if self._worst_frame is None or errors.sum() > self._worst_frame.error:
            self._worst_frame = _FailureCase(errors.sum(), number, image, sample, label_pixels)
        cases = self._worst_points
        for index in errors.argsort()[-POINTS_PER_CLIP:].tolist():
            if errors[index] > (cases[index].error if index in cases else 0):
                cases[index] = _FailureCase(errors[index], number, image, sample, targets)
        self._worst_points = dict(sorted(cases.items(), key=lambda item: -item[1].error)[:POINTS_PER_CLIP])

    def render_worst_frame(self) -> str:
        """Return a base64 JPEG, or an empty string if no frame was recorded."""
        if (case := self._worst_frame) is None:
            return ""
        return render_thumbnail(
            case.image, case.sample.pixels, case.label_pixels, should_connect_pairs=self._clip.protocol != NEAREST
        )

    def describe_worst_points(self) -> list[dict[str, Any]]:
        """Return a record per point for the report. Errors are in the pixel scale of the metrics."""
        clip = self._clip
        scale = REFERENCE_WIDTH / clip.size[0] if clip.protocol == INDEXED and not clip.is_stir_2026 else 1
        return [
            {
                "point": index,
                "frame": case.frame_number,
                "error": scale * float(case.error),
                "measured": bool(case.sample.measured[index] == 1),
                "picture": render_close_ups(
                    self._first_image,
                    clip.queries.pixels[index],
                    case.image,
                    case.sample.pixels[index],
                    case.label_pixels[index],
                ),
            }
            for index, case in self._worst_points.items()
        ]
