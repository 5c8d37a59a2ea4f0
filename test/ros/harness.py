"""The ROS test harness: a camera and a client in this process, and the installed nodes in separate processes."""

import itertools
import shutil
import signal
import subprocess
import sys
import time
from array import array
from pathlib import Path

import numpy as np
import rclpy
from ament_index_python import get_package_prefix
from diagnostic_msgs.msg import DiagnosticArray
from geometry_msgs.msg import Point
from helpers import encode_image_rows
from rcl_interfaces.srv import SetParameters
from rclpy.executors import SingleThreadedExecutor
from rclpy.parameter import Parameter
from rclpy.serialization import deserialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from std_srvs.srv import Trigger
from stir_msgs.msg import TrackedPoints
from stir_msgs.srv import AddPoints

from stir_tracking.ros.messages.convert import from_nanoseconds, to_camera_info_message
from stir_tracking.ros.messages.tracks import serialize_tracks

START_NANOSECONDS = 1_800_000_000 * 10**9 + 123
_namespaces = (f"/rig{index}" for index in itertools.count())


def create_header(seconds, frame_id="/rig/left_frame"):
    return Header(stamp=from_nanoseconds(START_NANOSECONDS + round(1e9 * seconds)), frame_id=frame_id)


def create_image_message(pixels, seconds, encoding="rgb8", padding=0):
    rows = np.pad(encode_image_rows(pixels, encoding), ((0, 0), (0, padding)))
    height, width = pixels.shape[:2]
    data = array("B", rows.tobytes())
    return Image(
        header=create_header(seconds), height=height, width=width, encoding=encoding, step=rows.shape[1], data=data
    )


def create_tracks_message(tracks, header):
    return deserialize_message(serialize_tracks(tracks, header), TrackedPoints)


class Harness:
    def __init__(self, log_directory, namespace=None):
        self.namespace = namespace or next(_namespaces)
        self.node = rclpy.create_node("rig", namespace=self.namespace)
        self._executor = SingleThreadedExecutor()
        self._executor.add_node(self.node)
        self._log_path = log_directory / "nodes.log"
        self._publishers = {}
        self.processes = []
        self.tracks = self.record_topic(TrackedPoints, "tracks")
        self._diagnostics = self.record_topic(DiagnosticArray, "/diagnostics")

    @property
    def log(self):
        return self._log_path.read_text()

    def read_node_log(self, node):
        return "\n".join(line for line in self.log.splitlines() if f"[{self.namespace[1:]}.{node}]" in line)

    def start_process(self, *command):
        with self._log_path.open("a") as log:
            self.processes.append(subprocess.Popen(command, stdout=log, stderr=log))
        return self.processes[-1]

    def start_node(self, executable, remap=(), file=None, **parameters):
        arguments = [part for name, value in parameters.items() for part in ("-p", f"{name}:={value}")]
        arguments += ["--params-file", file] if file else []
        arguments += [part for rule in (f"__ns:={self.namespace}", *remap) for part in ("-r", rule)]
        return self.start_process(
            f"{get_package_prefix('stir_tracking')}/lib/stir_tracking/{executable}", "--ros-args", *arguments
        )

    def start_tracker(self, **parameters):
        process = self.start_node("tracker", **parameters)
        self.wait_until(lambda: self.node.count_publishers(f"{self.namespace}/tracks") and self.list_statuses())
        return process

    def reset_tracker(self):
        """Drop the tracker's points, and its stamp history, which setting an input parameter clears."""
        default_slop = Parameter("slop", value=0.0).to_parameter_msg()
        self.call_service(SetParameters, "tracker/set_parameters", parameters=[default_slop])
        self.call_service(Trigger, "reset")
        self.tracks.clear()

    def start_launch_file(self, name, **arguments):
        launcher = ["ros2", "launch", "--noninteractive", "stir_tracking"]
        if not shutil.which("ros2"):
            launcher = [sys.executable, Path(__file__).with_name("run_launch.py")]
        return self.start_process(*launcher, name, *(f"{key}:={value}" for key, value in arguments.items()))

    def record_topic(self, interface_type, topic):
        """Return a list to which the messages on `topic` are appended."""
        received = []
        self.node.create_subscription(interface_type, topic, received.append, 100)
        return received

    def get_publisher(self, interface_type, topic, qos=10):
        """Return the cached publisher for `topic`. A new one waits for a subscriber."""
        if topic not in self._publishers:
            self._publishers[topic] = self.node.create_publisher(interface_type, topic, qos)
            self.wait_until(self._publishers[topic].get_subscription_count)
            self.spin_for(0.1)
        return self._publishers[topic]

    def publish(self, topic, message):
        self.get_publisher(type(message), topic).publish(message)

    def publish_calibration(self, camera):
        for side in ("left", "right"):
            self.publish(
                f"{side}/camera_info", to_camera_info_message(getattr(camera, side), camera.size, create_header(0))
            )
        self.spin_for(0.1)

    def publish_frame(self, frame, skew=0.004, **image_format):
        self.get_publisher(Image, "left/image_raw")
        if frame.right is not None:
            self.get_publisher(Image, "right/image_raw")
        self.publish("left/image_raw", create_image_message(frame.left, frame.stamp, **image_format))
        if frame.right is not None:
            self.publish("right/image_raw", create_image_message(frame.right, frame.stamp + skew, **image_format))

    def track_frame(self, frame, **options):
        """Publish `frame`, and return its tracks."""
        count = len(self.tracks)
        self.publish_frame(frame, **options)
        self.wait_until(lambda: len(self.tracks) > count)
        return self.tracks[-1]

    def call_service(self, interface_type, service, **fields):
        client = self.node.create_client(interface_type, service)
        self.wait_until(client.service_is_ready)
        self.spin_for(0.1)
        # A killed node's service stays discoverable for a while, and drops the request.
        for _ in range(6):
            future = client.call_async(interface_type.Request(**fields))
            deadline = time.monotonic() + 5
            self.wait_until(lambda future=future, deadline=deadline: future.done() or time.monotonic() > deadline)
            if future.done():
                break
        self.node.destroy_client(client)
        return future.result()

    def add_points(self, pixels, **fields):
        return self.call_service(
            AddPoints, "add_points", pixels=[Point(x=float(u), y=float(v)) for u, v in pixels], **fields
        )

    def list_statuses(self):
        prefix = self.namespace.lstrip("/") + "/"
        return [status for report in self._diagnostics for status in report.status if status.name.startswith(prefix)]

    def has_diagnostic(self, *fragments):
        """Whether the latest diagnostic status contains all `fragments`."""
        return any(all(fragment in status.message for fragment in fragments) for status in self.list_statuses()[-1:])

    def get_diagnostic_value(self, key):
        return next((entry.value for entry in self.list_statuses()[-1].values if entry.key == key), None)

    def wait_until(self, condition, timeout=30):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out; node log:\n{self.log}"
            self._executor.spin_once(timeout_sec=0.005)

    def spin_for(self, seconds):
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() > end, seconds + 5)

    def close(self):
        """Stop the nodes with SIGINT, and check that they exit cleanly."""
        running = [process for process in self.processes if process.poll() is None]
        for process in running:
            process.send_signal(signal.SIGINT)
        try:
            assert [process.wait(20) for process in running] == [0] * len(running), self.log
            assert not self.processes or "Traceback" not in self.log, self.log
        finally:
            for process in running:
                process.kill()
            self._executor.shutdown()
            self.node.destroy_node()
