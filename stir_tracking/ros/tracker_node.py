"""The `tracker` node."""

import traceback
import warnings

from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point
from stir_msgs.msg import Latency

from stir_tracking.errors import StereoWarning, StirError
from stir_tracking.ros.base.diagnostics import ERROR, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.camera.image_subscriber import ReceivedImage, configure_for_large_images
from stir_tracking.ros.camera.stereo_subscriber import StereoSubscriber
from stir_tracking.ros.messages.convert import to_pixel_array
from stir_tracking.ros.tracker.clicks import ClickSubscriber
from stir_tracking.ros.tracker.diagnostics import TrackerDiagnostics
from stir_tracking.ros.tracker.live_tracker import LiveTracker
from stir_tracking.ros.tracker.publishers import TrackerPublishers
from stir_tracking.ros.tracker.services import TrackerServices
from stir_tracking.ros.tracker.worker import TrackingWorker
from stir_tracking.settings import InputSettings, TrackerNodeSettings, TrackerSettings
from stir_tracking.sources.synchronization import StereoPair
from stir_tracking.tracking.tracker import Tracker


class TrackerNode(StirNode):
    """The worker thread owns the tracker. The executor thread receives messages, and never blocks on the worker."""

    def __init__(self) -> None:
        super().__init__("tracker")
        settings = self.declare_settings(TrackerNodeSettings, self._on_node_settings)
        tracker_settings = self.declare_settings(TrackerSettings, self._on_tracker_settings)
        input_settings = self.declare_settings(InputSettings, self._on_input_settings)

        self._worker = TrackingWorker(self._on_failure)
        self._diagnostics = DiagnosticsPublisher(self)
        tracker = self._worker.create_on_thread(lambda: Tracker(settings=tracker_settings))
        self._live_tracker = LiveTracker(tracker, self._diagnostics)
        self._subscriber = StereoSubscriber(self, input_settings, settings, self._diagnostics, self._on_pair)
        self._outputs = TrackerPublishers(self, self._live_tracker, settings)
        self._clicks = ClickSubscriber(self, self._subscriber.left_topic, self._diagnostics, self._on_click)
        self._status = TrackerDiagnostics(self._diagnostics, self._live_tracker, self._subscriber)
        TrackerServices(self, self._live_tracker, self._worker, self._subscriber.synchronizer, settings)
        self.create_steady_timer(0.1, self._subscriber.poll_publishers)
        self.create_steady_timer(1.0, self._status.publish_status)
        self.get_logger().info(f"{tracker.settings.tracker} on {tracker.device}, from {self._subscriber.left_topic}")

    def stop_workers(self) -> None:
        self._worker.stop()

    def _on_pair(self, pair: StereoPair[ReceivedImage]) -> None:
        received_time = self.get_clock().now().to_msg()
        self._status.record_received(pair.left.image.number)
        self._worker.submit_latest(lambda: self._track_pair(pair, received_time))

    def _track_pair(self, pair: StereoPair[ReceivedImage], received_time: Time) -> None:
        try:
            frame, header = self._subscriber.decode_frame(pair)
            tracks = self._live_tracker.update(frame, self._subscriber.get_camera())
        except StirError as error:
            self._status.record_rejected(error)
            return
        self._status.record_tracked(pair.left.image.number)
        self._clicks.update_frame_ids(pair.left.header.frame_id, header.frame_id)
        try:
            latency = Latency(
                received=received_time,
                compute_time=self._live_tracker.compute_times[-1],
                frames_dropped=self._status.dropped_count,
            )
            self._outputs.publish(frame, tracks, header, latency)
        except Exception as error:  # the tracker's state is still valid, so it keeps its points
            self._diagnostics.report_transient(
                "output", DiagnosticProblem(ERROR, f"an output could not be published: {error!r}")
            )

    def _on_click(self, point: Point, stamp: float) -> None:
        self._worker.submit(lambda: self._live_tracker.add_clicked_points(to_pixel_array([point]), stamp))

    def _on_node_settings(self, settings: TrackerNodeSettings) -> None:
        self._worker.submit(lambda: self._outputs.apply_settings(settings))

    def _on_tracker_settings(self, settings: TrackerSettings) -> None:
        self._worker.submit(lambda: setattr(self._live_tracker.tracker, "settings", settings))

    def _on_input_settings(self, settings: InputSettings) -> None:
        self._subscriber.apply_settings(settings)

    def _on_failure(self, error: Exception) -> None:
        self.get_logger().error(traceback.format_exc())
        self._diagnostics.report_transient(
            "failure", DiagnosticProblem(ERROR, f"tracking failed and restarts without points: {error!r}")
        )
        self._live_tracker.reset("tracking failed")


def main() -> int:
    configure_for_large_images()
    warnings.simplefilter("ignore", StereoWarning)  # /diagnostics reports the fault while it persists
    return spin_node(TrackerNode)
