"""Measures the time and memory that `stir evaluate` adds to decoding and tracking, on a short and a long clip."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2

from stir_tracking.sources.synthetic import SyntheticScene

PERIOD_FRAMES = 200
PLAIN_LOOP = """
import json, pathlib, sys
from stir_tracking import Tracker
from stir_tracking.sources.videos.video import open_video
directory = pathlib.Path(sys.argv[1])
trackers = [Tracker(name, history=0) for name in ("tether", "control")]
for frame in open_video(directory / "video.mp4").frames():
    for tracker in trackers:
        tracker.update(frame)
        if frame.stamp == 0:
            tracker.add(json.loads((directory / "labels.json").read_text())["0"])
"""


def write_clip(directory, scene, images, frame_count):
    writer = cv2.VideoWriter(str(directory / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, scene.size)
    for index in range(frame_count):
        writer.write(images[index % PERIOD_FRAMES])
    writer.release()
    material_points = scene.spots(scene.queries())
    labels = {index: scene.truth(material_points, index / 25).pixels.tolist() for index in range(0, frame_count, 25)}
    (directory / "labels.json").write_text(json.dumps(labels))


def measure_process(*arguments):
    """Run Python with `arguments`, and return its duration in seconds and its peak resident memory in MiB."""
    start_time = time.perf_counter()
    peak_memory = 0
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            page_count = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
            peak_memory = max(peak_memory, page_count * os.sysconf("SC_PAGE_SIZE") / 2**20)
            time.sleep(0.05)
    return time.perf_counter() - start_time, peak_memory


def main():
    scene = SyntheticScene(seed=7)
    images = [cv2.cvtColor(frame.left, cv2.COLOR_RGB2BGR) for frame in scene.frames(PERIOD_FRAMES)]
    print("| frames | plain loop s | stir evaluate s | added | peak MB |\n" + "|---" * 5 + "|")
    for frame_count in (200, 2000):
        with tempfile.TemporaryDirectory() as directory:
            write_clip(Path(directory), scene, images, frame_count)
            loop_time, _ = measure_process("-c", PLAIN_LOOP, directory)
            command_time, peak_memory = measure_process(
                "-m", "stir_tracking", "evaluate", directory, "--out", f"{directory}/out"
            )
            overhead = command_time / loop_time - 1
            print(
                f"| {frame_count} | {loop_time:.1f} | {command_time:.1f} | {overhead:.0%} | {peak_memory:.0f} |",
                flush=True,
            )
    print("\nTarget: at most 10% added, and memory that does not grow")


if __name__ == "__main__":
    main()
