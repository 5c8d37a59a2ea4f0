"""Publishes 25 Hz tracks to the `predictor` node, in a separate process, and measures the timing of its output.

Run it with ROS sourced, or as `make benchmark` does.
"""

import argparse
import time

import numpy as np
import rclpy
from geometry_msgs.msg import PoseStamped
from processes import run_nodes
from scan import FRAME_PERIOD, compute_breathing_position, create_measured_tracks
from std_msgs.msg import Header
from stir_msgs.msg import TrackedPoints, Trajectories
from stir_msgs.srv import StartScan

from stir_tracking.ros.messages.tracks import serialize_tracks


def spin_for(node, duration):
    deadline = time.monotonic() + duration
    while time.monotonic() < deadline:
        rclpy.spin_once(node, timeout_sec=0.05)


def record_receive_times(node, message_type, topic):
    times = []
    node.create_subscription(message_type, topic, lambda _: times.append(time.monotonic()), 100, raw=True)
    return times


def measure_timing(node, options):
    rng = np.random.default_rng(0)
    offsets = np.column_stack([rng.uniform(-0.012, 0.012, (options.points, 2)), np.zeros(options.points)])
    receive_times = {"predicted": record_receive_times(node, TrackedPoints, "predicted")}
    if options.scan:
        receive_times["target"] = record_receive_times(node, PoseStamped, "target")
    if options.forecasts:
        node.create_subscription(Trajectories, "forecasts", lambda _: None, 1, raw=True)
    publisher = node.create_publisher(TrackedPoints, "tracks", 10)
    client = node.create_client(StartScan, "start_scan")

    def publish_tracks():
        now = node.get_clock().now()
        stamp = now.nanoseconds / 1e9
        tracks = create_measured_tracks(
            stamp, offsets + compute_breathing_position(stamp) + rng.normal(0, 3e-5, offsets.shape)
        )
        publisher.publish(serialize_tracks(tracks, Header(stamp=now.to_msg(), frame_id="camera")))

    timer = node.create_timer(FRAME_PERIOD, publish_tracks)
    spin_for(node, 17)  # until the predictor's history is full
    if options.scan:
        client.call_async(StartScan.Request(ids=list(range(min(options.points, 64))), speed=0.002, spacing=0.002))
    spin_for(node, 1)
    start_time = time.monotonic()
    spin_for(node, options.seconds)
    timer.cancel()
    end_time = time.monotonic()
    spin_for(node, 1)
    for topic, times in receive_times.items():
        gaps = 1e3 * np.diff([receive_time for receive_time in times if start_time < receive_time < end_time])
        rate = len(gaps) / options.seconds
        print(f"{options.points} points, {topic}: {rate:.0f} Hz, p99 gap {np.percentile(gaps, 99):.1f} ms (target 15)")
    if options.scan:
        print(f"the target stopped {receive_times['target'][-1] - end_time:.2f} s after the tracks (timeout: 0.3)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--forecasts", action="store_true", help="Subscribe to `forecasts` too.")
    parser.add_argument("--scan", action="store_true", help="Run `scan_target` too, on 64 of the points.")
    options = parser.parse_args()
    executables = ["predictor", "scan_target"] if options.scan else ["predictor"]
    with run_nodes(*executables) as (node, _):
        measure_timing(node, options)


if __name__ == "__main__":
    main()
