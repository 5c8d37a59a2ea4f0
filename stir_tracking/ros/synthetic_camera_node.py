"""The `synthetic_camera` node: publishes the synthetic scene, and adds points whenever the tracker has none."""

import math
import time

from rclpy.client import Client
from stir_msgs.msg import Surface, TrackedPoints
from stir_msgs.srv import AddPoints, StartScan

from stir_tracking.motion.settings import SimulationSettings
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.messages.convert import to_point_messages
from stir_tracking.sources.scene_effects import SceneEffects
from stir_tracking.sources.synthetic import SyntheticScene

IMAGE_SIZE = (640, 512)
FRAME_RATE = 25
RETRY_INTERVAL = 3.0  # seconds; a request sent during discovery can be lost


class SyntheticCameraNode(StirNode):
    def __init__(self) -> None:
        super().__init__("synthetic_camera")
        self._settings = self.declare_settings(SimulationSettings)
        self._scene = SyntheticScene(IMAGE_SIZE, events=SceneEffects(has_probe=self._settings.scan, duration=2.0))
        self._publisher = StereoPublisher(self)
        self._start_nanoseconds = 0
        self._request_times: dict[str, float] = {}
        self._has_points = False
        self._has_scan_started = False
        self._add_points_client = self.create_client(AddPoints, "add_points")
        self.create_subscription(TrackedPoints, "tracks", self._on_tracks, 10)
        if self._settings.scan:
            self._start_scan_client = self.create_client(StartScan, "start_scan")
            self.create_subscription(Surface, "surface", self._on_surface, 1)
        self.create_steady_timer(1 / FRAME_RATE, self._publish_frame)

    def _publish_frame(self) -> None:
        now = self.get_clock().now()
        if not self._has_points:
            # Hold the scene at its start, where no instrument occludes the points. The sub-millisecond remainder
            # varies the sensor noise, so that the images do not count as frozen.
            self._start_nanoseconds = now.nanoseconds - now.nanoseconds % 10**6
        frame = self._scene.frame((now.nanoseconds - self._start_nanoseconds) / 1e9)
        self._publisher.publish_frame(frame, self._scene.camera, now.to_msg())

    def _on_tracks(self, tracks: TrackedPoints) -> None:
        self._has_points = bool(tracks.points)
        if not self._has_points:
            pixels = self._scene.grid() if self._settings.scan else self._scene.queries()
            self._send_request(self._add_points_client, AddPoints.Request(pixels=to_point_messages(pixels)))

    def _on_surface(self, surface: Surface) -> None:
        if self._has_points and not self._has_scan_started:
            self._has_scan_started = surface.status == Surface.OK
            if not self._has_scan_started:
                request = StartScan.Request(standoff=0.002, speed=0.003, spacing=0.003)
                self._send_request(self._start_scan_client, request)

    def _send_request(self, client: Client, request: object) -> None:
        """Send at most one request per service and RETRY_INTERVAL."""
        now = time.monotonic()
        if client.service_is_ready() and now - self._request_times.get(client.srv_name, -math.inf) > RETRY_INTERVAL:
            self._request_times[client.srv_name] = now
            client.call_async(request)


def main() -> int:
    return spin_node(SyntheticCameraNode)
