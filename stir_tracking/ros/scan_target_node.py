"""The `scan_target` node."""

import time
from typing import Any

from rclpy.serialization import deserialize_message
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from stir_msgs.msg import Regions, TrackedPoints
from stir_msgs.srv import ScanRegion, StartScan

from stir_tracking.errors import StirError
from stir_tracking.motion.scanner import DEFAULT_STANDOFF, Area, Scanner, Step
from stir_tracking.motion.scanning.surface import Status
from stir_tracking.motion.settings import ScanSettings
from stir_tracking.ros.base.diagnostics import WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.messages.convert import to_pixel_array
from stir_tracking.ros.messages.tracks import deserialize_tracks, to_prediction
from stir_tracking.ros.scan.publishers import ScanPublishers

INPUT_TIMEOUT = 0.1  # seconds without a prediction, after which a timer publishes `surface`


class ScanTargetNode(StirNode):
    """It publishes a target only in response to a prediction, so `target` stops when `predicted` stops."""

    def __init__(self) -> None:
        super().__init__("scan_target")
        self._scanner = Scanner()
        self._scanner.settings = self.declare_settings(ScanSettings, self._on_settings)
        self._scan_publishers = ScanPublishers(self)
        self._diagnostics = DiagnosticsPublisher(self)
        self._points = to_prediction(TrackedPoints())
        self._frame = ""
        self._serialized_regions = b""
        self._last_prediction_time = time.monotonic()
        self._last_image_time = self._last_prediction_time
        self._last_step = self._scanner.step(self._points)

        self.create_subscription(TrackedPoints, "predicted", self._on_predicted, 1, raw=True)
        self.create_subscription(Regions, "regions", self._on_regions, 1, raw=True)
        self.create_service(StartScan, "start_scan", self._on_start)
        self.create_service(ScanRegion, "scan_region", self._on_start)
        self.create_service(Trigger, "stop_scan", self._on_stop)
        self.create_steady_timer(INPUT_TIMEOUT, self._check_input_timeout)
        self.create_steady_timer(1.0, self._publish_diagnostics)

    def _on_predicted(self, serialized: bytes) -> None:
        try:
            message, points = deserialize_tracks(serialized)
        except StirError as error:
            self._diagnostics.report_transient("predicted", DiagnosticProblem(WARN, f"rejected a prediction: {error}"))
            return
        self._last_prediction_time = time.monotonic()
        if points.image_stamp != self._points.image_stamp:
            self._last_image_time = self._last_prediction_time
        if len(points) and message.header.frame_id != self._frame:
            if self._frame:
                self._scanner.change_frame()
            self._frame = message.header.frame_id
        self._points = points
        self._publish_step(self._scanner.step(points, self._get_time()), message.header)

    def _get_time(self) -> float:
        """Return the ROS time in seconds. While sim time is paused, the image still ages by the monotonic clock."""
        now = self.get_clock().now().nanoseconds / 1e9
        image_stamp = self._points.image_stamp
        return now if now < image_stamp else max(now, image_stamp + time.monotonic() - self._last_image_time)

    def _check_input_timeout(self) -> None:
        if time.monotonic() - self._last_prediction_time > INPUT_TIMEOUT:
            stale_step = Step(Status.STALE, f"stale input: nothing arrives on {self.resolve_topic_name('predicted')}")
            header = Header(stamp=self.get_clock().now().to_msg(), frame_id=self._frame)
            self._publish_step(stale_step if self._scanner.scan else self._scanner.step(self._points), header)

    def _publish_step(self, step: Step, header: Header) -> None:
        self._last_step = step
        self._scan_publishers.publish_step(step, self._scanner.scan, self._points, header)

    def _on_settings(self, settings: ScanSettings) -> None:
        self._scanner.settings = settings

    def _on_regions(self, serialized: bytes) -> None:
        """Deserializing every message would delay targets."""
        self._serialized_regions = serialized

    def _on_start(self, request: StartScan.Request | ScanRegion.Request, response: Any) -> Any:
        try:
            if isinstance(request, ScanRegion.Request):
                selection = self._select_region(request.name)
            else:
                selection = {"ids": request.ids, "through": request.through}
            scan = self._scanner.start(
                self._points,
                standoff=request.standoff or DEFAULT_STANDOFF,  # an omitted field is zero
                speed=request.speed,
                spacing=request.spacing,
                now=self._get_time(),
                **selection,
            )
            response.success = True
            response.message = f"the path is {scan.path.length:.4f} m long, at a standoff of {scan.standoff:g} m"
        except StirError as error:
            response.message = str(error)
        return response

    def _select_region(self, name: str) -> dict[str, Any]:
        """Return the `ids` and `area` arguments of `Scanner.start` for the region `name`."""
        message = deserialize_message(self._serialized_regions, Regions) if self._serialized_regions else Regions()
        region = next((region for region in message.regions if region.name == name), None)
        if region is None or message.epoch != self._points.epoch:
            topic = self.resolve_topic_name("regions")
            raise StirError(f"no region {name} is on {topic} in the epoch of the predicted points: add it")
        if not region.on_surface or region.state != region.MEASURED:
            raise StirError(f"too little of the region {name} is measured in 3D: uncover it, and check the calibration")
        return {"ids": region.ids, "area": Area(to_pixel_array(region.outline), to_pixel_array(region.pixels))}

    def _on_stop(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._scanner.stop(reason="the scan was stopped")
        response.success = True
        return response

    def _publish_diagnostics(self) -> None:
        step = self._last_step
        problems = [] if step.status in (Status.OK, Status.IDLE) else [DiagnosticProblem(WARN, step.reason)]
        self._diagnostics.publish(problems, {"status": step.status.name})


def main() -> int:
    return spin_node(ScanTargetNode)
