"""Helpers for the tests of the predictor, scan_target and follower nodes."""

import time
from contextlib import closing

import numpy as np
from harness import Harness, create_tracks_message
from std_msgs.msg import Header
from std_srvs.srv import SetBool
from stir_msgs.msg import TrackedPoints

from benchmarks.scan import FRAME_PERIOD, create_measured_tracks
from stir_tracking.ros.messages.convert import from_nanoseconds

FOLLOWER_PARAMETERS = {"arm": "simulated_arm", "tool_length": 0.0102, "convention": "dvrk", "timeout": 0.5}
OPTICAL_TO_DVRK = np.array([-1, -1, 1])


def open_harness(tmp_path_factory, namespace=None):
    """Return a context manager for a `Harness` whose nodes several tests share."""
    return closing(Harness(tmp_path_factory.mktemp("nodes"), namespace))


def create_header(stamp, frame="camera"):
    return Header(stamp=from_nanoseconds(round(1e9 * stamp)), frame_id=frame)


def to_position_array(point):
    return np.array([point.x, point.y, point.z])


class StubTracker:
    """Publishes `get_positions(time)` as 25 Hz tracks with `latency` seconds of delay, instead of the tracker."""

    def __init__(self, harness, get_positions, latency=0.06):
        self.get_positions = get_positions
        self.overrides = {}
        self.start_time = time.time()
        self._latency = latency
        self._publisher = harness.get_publisher(TrackedPoints, "tracks")
        self.stop = harness.node.create_timer(FRAME_PERIOD, self._publish_tracks).cancel

    def _publish_tracks(self):
        self.last_stamp = time.time() - self._latency
        tracks = create_measured_tracks(
            self.last_stamp, self.get_positions(self.last_stamp - self.start_time), **self.overrides
        )
        self._publisher.publish(create_tracks_message(tracks, create_header(self.last_stamp)))


def start_predictor(harness, **parameters):
    """Return the list that receives `predicted`, and the process, once the node publishes."""
    predictions = harness.record_topic(TrackedPoints, "predicted")
    process = harness.start_node("predictor", forecaster="hold", **parameters)
    harness.wait_until(lambda: predictions)
    return predictions, process


def enable_follower(harness, is_enabled=True):
    return harness.call_service(SetBool, "follower/enable", data=is_enabled)


def wait_until_enabled(harness):
    harness.wait_until(lambda: enable_follower(harness).success)
