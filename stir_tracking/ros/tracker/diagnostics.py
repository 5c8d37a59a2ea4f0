"""Counts the tracker node's frames, and builds its status for /diagnostics."""

import math
import time

from stir_tracking.baselines.registry import describe_tracker
from stir_tracking.errors import StirError
from stir_tracking.ros.base.diagnostics import ERROR, WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.camera.image_subscriber import IMAGE_TIMEOUT
from stir_tracking.ros.camera.stereo_subscriber import StereoSubscriber
from stir_tracking.ros.tracker.live_tracker import LiveTracker
from stir_tracking.utils.latency import summarize_latency

MAX_DROP_RATE = 2  # frames per second, above which a warning is reported


class TrackerDiagnostics:
    """A `frame_index` counts the messages on the left image topic, from 0."""

    def __init__(
        self, publisher: DiagnosticsPublisher, live_tracker: LiveTracker, subscriber: StereoSubscriber
    ) -> None:
        self.dropped_count = 0
        self._publisher = publisher
        self._live_tracker = live_tracker
        self._subscriber = subscriber
        self._received_count = 0
        self._tracked_count = 0
        self._untracked_count = 0
        self._last_tracked_time = -math.inf
        self._last_rejected_time = -math.inf

    def record_received(self, frame_index: int) -> None:
        self._received_count = frame_index + 1

    def record_tracked(self, frame_index: int) -> None:
        self._tracked_count += 1
        self._last_tracked_time = time.monotonic()
        self.dropped_count = max(frame_index + 1 - self._tracked_count, 0)

    def record_rejected(self, error: StirError) -> None:
        self._last_rejected_time = time.monotonic()
        level = ERROR if self._last_rejected_time - self._last_tracked_time > IMAGE_TIMEOUT else WARN
        self._publisher.report_transient("image", DiagnosticProblem(level, f"rejected an image: {error}"))

    def publish_status(self) -> None:
        """Call this once per second."""
        tracker = self._live_tracker.tracker
        tracks = tracker.tracks
        problems = self._subscriber.find_problems()
        if time.monotonic() - self._last_tracked_time < IMAGE_TIMEOUT:
            if tracks.frozen:
                problems.append(DiagnosticProblem(WARN, "the image is frozen: the camera keeps sending the same image"))
            if tracks.stereo_fault:
                problems.append(DiagnosticProblem(WARN, tracks.stereo_fault))
        compute_ms = summarize_latency(list(self._live_tracker.compute_times))["p95"]
        # Unlike dropped_count, this also grows while the worker is blocked on one frame.
        untracked_count = self._received_count - self._tracked_count
        drop_rate = untracked_count - self._untracked_count
        self._untracked_count = untracked_count
        if drop_rate > MAX_DROP_RATE and self._last_rejected_time < time.monotonic() - IMAGE_TIMEOUT:
            message = (
                f"dropping {drop_rate} frames per second, with {compute_ms:.0f} ms of tracking per frame. If that is "
                "below the frame period, images arrive in bursts or unpaired: use the Fast DDS profile, or set offset"
            )
            problems.append(DiagnosticProblem(WARN, message))
        values = {
            "tracker": tracker.settings.tracker,
            **describe_tracker(tracker.settings.tracker),
            "device": tracker.device,
            "points": len(tracks),
            "points_dropped": self._live_tracker.dropped_point_count,
            "epoch_began_because": self._live_tracker.epoch_cause,
            **self._subscriber.get_diagnostic_values(),
            "frames_tracked": self._tracked_count,
            "frames_dropped": self.dropped_count,
            "compute_ms_p95": f"{compute_ms:.1f}",
            "row_error_px": f"{tracks.row_error:.2f}",
        }
        self._publisher.publish(problems, values)
