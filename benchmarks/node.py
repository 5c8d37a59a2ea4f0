"""Publishes 1280x1024 stereo at 25 Hz to a `tracker` node in another process. Reports drops, latency and memory.

Run it with ROS sourced, or as `make benchmark` does.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
from processes import run_nodes
from rclpy.executors import SingleThreadedExecutor
from stir_msgs.msg import TrackedPoints
from stir_msgs.srv import AddPoints

from stir_tracking.datasets import stir
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.messages.convert import to_nanoseconds, to_point_messages
from stir_tracking.sources.synthetic import SyntheticScene

FRAME_RATE = 25
CLIP_FRAME_COUNT = 100
STIR = Path(__file__).resolve().parents[2] / "shared" / "data" / "stir"


def get_resident_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) / 1024


def load_clip(root, point_count):
    """Return (name, frames, camera, queries) of the first STIR clip under `root`, or else of the synthetic scene."""
    scene = SyntheticScene(seed=7)
    entry = next(
        (entry for directory in sorted(root.glob("*/left*/seq*")) for entry in stir.find_clips(directory)), None
    )
    if entry is None:
        return "the synthetic scene", list(scene.frames(CLIP_FRAME_COUNT)), scene.camera, scene.queries(point_count)
    clip = stir.read_clip(entry)
    frames = list(itertools.islice(clip.open_source().frames(), CLIP_FRAME_COUNT))
    return entry.key, frames, clip.camera, np.vstack([clip.query_pixels, scene.queries(point_count)])[:point_count]


def run_benchmark(node, tracker, options):
    name, frames, camera, queries = load_clip(options.data, options.points)
    publisher = StereoPublisher(node)
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    client = node.create_client(AddPoints, "add_points")
    latencies = []
    publish_times = []
    memory = []

    def on_tracks(message):
        now = node.get_clock().now().nanoseconds
        latency = message.latency
        stamps = [*map(to_nanoseconds, (message.header.stamp, latency.received, latency.published)), now]
        latencies.append((*np.diff(stamps) / 1e6, 1e3 * latency.compute_time))

    def spin_until(deadline):
        while (remaining := deadline - time.monotonic()) > 0:
            executor.spin_once(timeout_sec=remaining)

    def publish_frames(frames):
        deadline = time.monotonic()
        for frame in frames:
            start_time = time.monotonic()
            publisher.publish_frame(frame, camera, node.get_clock().now().to_msg())
            publish_times.append(1e3 * (time.monotonic() - start_time))
            deadline += 1 / FRAME_RATE
            spin_until(deadline - 0.002)
            memory.append(get_resident_megabytes(tracker))
            spin_until(deadline)
        spin_until(time.monotonic() + 1)

    node.create_subscription(TrackedPoints, "tracks", on_tracks, 100)
    client.wait_for_service()
    publish_frames(frames[2 * FRAME_RATE :: -1])
    executor.spin_until_future_complete(client.call_async(AddPoints.Request(pixels=to_point_messages(queries))))
    del latencies[:], publish_times[:], memory[:]
    publish_frames(itertools.islice(itertools.cycle(frames + frames[-2:0:-1]), 1, options.frames + 1))

    input_latency, node_latency, output_latency, compute = np.array(latencies).T
    total_latency = input_latency + node_latency + output_latency
    dropped_fraction = 1 - len(latencies) / options.frames
    print(
        f"{options.frames} pairs of {name}, {options.points} points: {dropped_fraction:.2%} dropped (target: under 1%)"
    )
    for label, times in {
        "compute": compute,
        "published to received": total_latency,
        "difference (target for p95: 5)": total_latency - compute,
        "  until the node has the pair": input_latency,
        "    of which the camera spends publishing": publish_times,
        "  in the node, besides compute": node_latency - compute,
        "  until `tracks` is received": output_latency,
    }.items():
        print("{}: p50 {:.1f}, p95 {:.1f}, p99 {:.1f} ms".format(label, *np.percentile(times, [50, 95, 99])))
    print("resident MB by fifths of the run:", *(f"{part.max():.0f}" for part in np.array_split(np.array(memory), 5)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=5000)
    parser.add_argument("--points", type=int, default=8)
    parser.add_argument("--data", type=Path, default=STIR, help="a directory in STIR's layout")
    options = parser.parse_args()
    with run_nodes("tracker") as (node, (tracker,)):
        run_benchmark(node, tracker, options)


if __name__ == "__main__":
    main()
