"""The `predictor` node. Integer times are nanoseconds."""

import time
from collections import deque
from typing import NamedTuple

import numpy as np
from std_msgs.msg import Header
from stir_msgs.msg import TrackedPoints, Trajectories

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.predictor import Predictor
from stir_tracking.motion.settings import PredictorNodeSettings, PredictorSettings
from stir_tracking.ros.base.diagnostics import ERROR, WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.base.subscriptions import AdaptiveSubscription
from stir_tracking.ros.forecast_service import ForecastService
from stir_tracking.ros.messages.convert import from_nanoseconds, to_nanoseconds
from stir_tracking.ros.messages.poses import TransformLookup
from stir_tracking.ros.messages.tracks import deserialize_tracks, serialize_forecasts, serialize_tracks
from stir_tracking.settings import ForecastSettings
from stir_tracking.tracks import Tracks

MAX_STAMP_AGE = 60 * 10**9  # older stamps come from a bag, or from a machine with an unsynchronized clock
MAX_SIM_CLOCK_LAG = 50 * 10**6  # a bag publishes its clock at 40 Hz, so it can lag the images
FORECAST_STEP_COUNT = 10


class ReceivedTracks(NamedTuple):
    message: TrackedPoints
    """Without its points."""
    tracks: Tracks
    receive_time: int
    """On the monotonic clock."""

    @property
    def stamp(self) -> int:
        return to_nanoseconds(self.message.header.stamp)

    @property
    def time_since_receipt(self) -> int:
        return time.monotonic_ns() - self.receive_time


class PredictorNode(StirNode):
    def __init__(self) -> None:
        super().__init__("predictor")
        self._settings = self.declare_settings(PredictorNodeSettings, self._on_node_settings)
        self._predictor = Predictor()
        self._predictor.settings = self.declare_settings(PredictorSettings, self._on_predictor_settings)
        self._forecast_service = ForecastService(self, self.declare_settings(ForecastSettings).forecaster)
        self._fixed_frame = self._settings.fixed_frame.strip().lstrip("/")
        self._transforms = TransformLookup(self) if self._fixed_frame else None
        self._pending: deque[ReceivedTracks] = deque(maxlen=100)
        self._last_filtered = ReceivedTracks(TrackedPoints(), Tracks.empty(0), time.monotonic_ns())
        self._last_received_stamp = 0
        self._update_duration = 0
        self._is_forecast_due = False

        self._diagnostics = DiagnosticsPublisher(self)
        self._prediction_publisher = self.create_publisher(TrackedPoints, "predicted", 10)
        self._forecast_publisher = self.create_publisher(Trajectories, "forecasts", 10)
        self._tracks_subscription = AdaptiveSubscription(
            self, [(TrackedPoints, self.resolve_topic_name("tracks"))], self._on_tracks, "auto", raw=True
        )
        self._timer = self.create_steady_timer(1 / self._settings.rate, self._on_timer)
        self.create_steady_timer(0.5, self._publish_diagnostics)

    def stop_workers(self) -> None:
        self._forecast_service.stop()

    def _on_node_settings(self, settings: PredictorNodeSettings) -> None:
        if settings.rate != self._settings.rate:
            self._timer.timer_period_ns = round(1e9 / settings.rate)
            self._timer.reset()
        self._settings = settings

    def _on_predictor_settings(self, settings: PredictorSettings) -> None:
        self._predictor.settings = settings

    def _on_tracks(self, serialized: bytes) -> None:
        try:
            message, tracks = deserialize_tracks(serialized)
        except StirError as error:
            self._report_rejected_tracks(error)
            return
        received = ReceivedTracks(message, tracks, time.monotonic_ns())
        if self._transforms and received.stamp < self._last_received_stamp:
            self._transforms.clear()
        self._last_received_stamp = received.stamp
        epoch = message.epoch
        if epoch != self._predictor.epoch:
            self._pending.clear()
            self._predictor.clear(epoch)
            self._last_filtered = ReceivedTracks(TrackedPoints(epoch=epoch), Tracks.empty(epoch), received.receive_time)
        self._pending.append(received)
        # An update that would delay the timer runs after it instead, to keep the period of `predicted` constant.
        if self._timer.time_until_next_call() > self._update_duration:
            self._process_pending()

    def _process_pending(self) -> None:
        """Filter the queued tracks. Those without a transform after `tf_wait` are dropped, so their points time out."""
        while self._pending:
            try:
                camera_pose = self._get_camera_pose(self._pending[0])
            except StirError as error:
                if self._pending[0].time_since_receipt < 1e9 * self._settings.tf_wait:
                    return
                self._diagnostics.report_transient("tf", DiagnosticProblem(ERROR, f"dropping tracks: {error}"))
                self._pending.popleft()
            else:
                start_time = time.monotonic_ns()
                self._update_predictor(self._pending.popleft(), camera_pose)
                self._update_duration = time.monotonic_ns() - start_time

    def _get_camera_pose(self, received: ReceivedTracks) -> Pose | None:
        camera_frame = received.message.header.frame_id.lstrip("/")
        if self._transforms is None or camera_frame == self._fixed_frame:
            return None
        capture_time = received.stamp - round(1e9 * self._predictor.settings.camera_delay)
        return self._transforms.get_pose_at(self._fixed_frame, camera_frame, capture_time)

    def _update_predictor(self, received: ReceivedTracks, camera_pose: Pose | None) -> None:
        try:
            self._predictor.update(received.tracks, camera_pose)
        except StirError as error:
            self._report_rejected_tracks(error)
            return
        self._last_filtered = received
        self._is_forecast_due = bool(self._forecast_publisher.get_subscription_count())

    def _report_rejected_tracks(self, error: StirError) -> None:
        self._diagnostics.report_transient("tracks", DiagnosticProblem(WARN, f"rejected tracks: {error}"))

    def _on_timer(self) -> None:
        self._publish_prediction()
        if self._is_forecast_due:  # not in the same period as the update, to keep the period of `predicted` constant
            self._publish_forecasts()
        self._process_pending()

    def _publish_prediction(self) -> None:
        now, timeout_time = self._get_current_times()
        stamp = now + round(1e9 * self._settings.lead)
        prediction = self._predictor.at(stamp / 1e9, timeout_time / 1e9)
        latency = self._last_filtered.message.latency
        latency.published = self.get_clock().now().to_msg()
        header = self._create_header(stamp)
        self._prediction_publisher.publish(serialize_tracks(prediction, header, latency, self._last_filtered.stamp))

    def _publish_forecasts(self) -> None:
        self._is_forecast_due = False
        now, timeout_time = self._get_current_times()
        stamps = now / 1e9 + np.linspace(0, self._settings.horizon, FORECAST_STEP_COUNT + 1)
        predictions = [self._predictor.at(stamp, timeout_time / 1e9) for stamp in stamps]
        self._forecast_publisher.publish(serialize_forecasts(predictions, self._create_header(now)))

    def _get_current_times(self) -> tuple[int, int]:
        """Return the time on the images' clock, and the time for timeouts, which advances while sim time is paused."""
        now = self.get_clock().now().nanoseconds
        last = self._last_filtered
        extrapolated_time = last.stamp + last.time_since_receipt
        if self._has_clock_mismatch(now):
            return extrapolated_time, extrapolated_time
        return max(now, last.stamp) if last.tracks else now, max(now, extrapolated_time)

    def _has_clock_mismatch(self, now: int) -> bool:
        last = self._last_filtered
        age_on_receipt = now - last.stamp - last.time_since_receipt
        max_lag = MAX_SIM_CLOCK_LAG if self.get_clock().ros_time_is_active else 0
        return bool(last.tracks) and (now < last.stamp - max_lag or age_on_receipt > MAX_STAMP_AGE)

    def _create_header(self, stamp: int) -> Header:
        frame = self._fixed_frame or self._last_filtered.message.header.frame_id
        return Header(stamp=from_nanoseconds(stamp), frame_id=frame)

    def _publish_diagnostics(self) -> None:
        self._tracks_subscription.match_publishers()
        last = self._last_filtered
        timeout = self._predictor.settings.timeout
        _, timeout_time = self._get_current_times()
        age = (timeout_time - last.stamp) / 1e9
        warning = ""
        if last.time_since_receipt > 1e9 * timeout:
            warning = f"no usable tracks on {self._tracks_subscription.topic}: every point is lost"
        elif self._has_clock_mismatch(self.get_clock().now().nanoseconds):
            warning = "the images' stamps are not on this node's clock: set use_sim_time, or synchronise the machines"
        elif last.tracks and age > timeout:
            warning = f"tracks arrive {age:.1f} s late: every point is lost"
        self._diagnostics.publish([DiagnosticProblem(WARN, warning)] if warning else [], {"points": len(last.tracks)})


def main() -> int:
    return spin_node(PredictorNode)
