"""The counts and latencies in a run's summary.json."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stir_tracking.pipeline.sequence_runner import TrackedFrame
from stir_tracking.regions import RegionMeasurement
from stir_tracking.tracks import MEASURED, Tracks
from stir_tracking.utils.latency import WARM_UP_FRAMES, summarize_latency

MAX_LATENCY_SAMPLES = 1 << 15  # longer runs are subsampled uniformly
MAX_REPORTED_FAULTS = 20


@dataclass
class RunStatistics:
    is_stereo: bool
    frame_count: int = 0
    tracked_frame_count: int = 0
    has_3d: bool = False
    first_number: int = 0
    last_number: int = 0
    unpaired_count: int = 0
    withheld_count: int = 0
    measured_count: int = 0
    measured_3d_count: int = 0
    stereo_faults: list[str] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)
    latency_stride: int = 1

    def record_step(self, step: TrackedFrame) -> None:
        if self.frame_count >= WARM_UP_FRAMES and self.frame_count % self.latency_stride == 0:
            self.latencies.append(step.latency)
        if len(self.latencies) > MAX_LATENCY_SAMPLES:
            self.latencies = self.latencies[::2]
            self.latency_stride *= 2
        if not self.frame_count:
            self.first_number = step.number
        self.last_number = step.number
        self.frame_count += 1
        self.unpaired_count += self.is_stereo and not step.has_right_image
        self.measured_count += int((step.tracks.states == MEASURED).sum())
        self.measured_3d_count += int((step.tracks.states_3d == MEASURED).sum())
        if fault := step.tracks.stereo_fault:
            self.withheld_count += 1
            if fault not in self.stereo_faults and len(self.stereo_faults) < MAX_REPORTED_FAULTS:
                self.stereo_faults.append(fault)

    def record_output(self, tracks: Tracks, regions: Sequence[RegionMeasurement]) -> None:
        """Record the rows and the regions that were written for one frame."""
        self.tracked_frame_count += bool(len(tracks) or regions)
        positions = [tracks.positions, *(region.positions for region in regions)]
        self.has_3d = self.has_3d or any(np.isfinite(array).any() for array in positions)

    def to_dict(self) -> dict[str, Any]:
        return {
            "frames": self.frame_count,
            "tracked_frames": self.tracked_frame_count,
            "has_3d": self.has_3d,
            "first_frame": self.first_number,
            "last_frame": self.last_number,
            "unpaired_frames": self.unpaired_count,
            "withheld_frames": self.withheld_count,
            "stereo_faults": self.stereo_faults,
            "latency_ms": summarize_latency(self.latencies),
        }

    def describe_missing_depth(self) -> str:
        """Return a warning, or an empty string if depth is not missing or the tracker has reported the cause."""
        if self.unpaired_count:
            message = f"{self.unpaired_count} of {self.frame_count} frames had no right image, and so no measured depth"
            return f"{message}: set `offset` or `slop`" if self.unpaired_count > self.frame_count / 2 else message
        if not self.stereo_faults and self.measured_3d_count < self.measured_count / 2:
            fraction = self.measured_3d_count / self.measured_count
            return f"only {fraction:.0%} of the measurements have depth: check the calibration and `geometry`"
        return ""
