"""Times `Tracker.update`, from a 1280x1024 frame in host memory to tracks in host memory, beside other trackers.

It plays real clips, or the synthetic scene where they are absent. With a clone of LiteTracker on PYTHONPATH,
`--trackers tether csrt litetracker` times that too, on untrained weights unless it is named as litetracker=FILE:
it does the same work whatever its weights.
"""

import argparse
import importlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import cv2
import numpy as np

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.baselines.registry import EXTERNAL_TRACKERS
from stir_tracking.pipeline.sequence_runner import iterate_with_lookahead
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.sources.videos.video import open_video

SIZE = (1280, 1024)
RATE = 25
CLIP_FRAMES = 150
WARM_UP = 10
MIN_FRAMES = 3
PEER_WARM_UP = 16  # by then an external tracker's window is full
PEER_MIN_FRAMES = 8
IN_VIVO = ("vivo-tool-work", "vivo-distal-gastrectomy", "long-087")
# On two CPU cores: a row's p95 as a fraction of another's.
CPU_TARGETS = [
    (("tether", "2D", 8), ("csrt", "2D", 8), 1 / 12),
    (("tether", "stereo", 8), ("csrt", "2D", 8), 1 / 9),
    (("tether", "2D", 8), ("litetracker", "2D", 8), 1 / 10),
    (("tether", "2D", 1024), ("tether", "2D", 8), 5),
    (("tether", "2D, one core busy", 8), ("tether", "2D", 8), 2),
    (("tether", "stereo, one core busy", 8), ("tether", "stereo", 8), 2),
]
FIRST_RESULT_SCRIPT = """
import numpy, stir_tracking, sys
tracker = stir_tracking.Tracker(device=sys.argv[1])
tracker.update(stir_tracking.Frame(numpy.random.default_rng(0).integers(0, 255, (1024, 1280, 3), "uint8"), stamp=0))
print(tracker.add([[640, 512]]), flush=True)
"""


def read_clips(data):
    """Return each clip's frames, and its camera if it is stereo."""
    clips = []
    for calibration in sorted(data.glob("stir/*/calib.json")):
        frames = open_video(*sorted(calibration.parent.rglob("*.mp4"))).frames()
        clips.append((list(itertools.islice(frames, CLIP_FRAMES)), StereoCamera.load(calibration)))
    for video in (path for name in IN_VIVO for path in data.glob(f"in-vivo/{name}/video.mp4")):
        frames = itertools.islice(open_video(video).frames(), CLIP_FRAMES)
        clips.append(([Frame(cv2.resize(frame.left, SIZE), stamp=0) for frame in frames], None))
    scene = SyntheticScene(seed=7)
    return clips or [(list(scene.frames(CLIP_FRAMES)), scene.camera)]


def create_queries(count):
    return np.random.default_rng(count).uniform(0.15, 0.85, (count, 2)) * SIZE


def cycle_frames(frames, camera):
    """Yield the frames forward and backward, indefinitely."""
    for index, frame in enumerate(itertools.cycle(frames + frames[-2:0:-1])):
        yield Frame(frame.left, frame.right if camera else None, index / RATE)


def measure_milliseconds(call, *arguments):
    start_time = time.perf_counter()
    call(*arguments)
    return 1e3 * (time.perf_counter() - start_time)


def time_frames(tracker, frames, points, count, seconds, is_peer):
    """Per frame, its latency and the processor time of all threads. A slow method stops early."""
    warm_up, min_frame_count = (PEER_WARM_UP, PEER_WARM_UP + PEER_MIN_FRAMES) if is_peer else (WARM_UP, MIN_FRAMES)
    clip = iterate_with_lookahead(cycle_frames(frames, tracker.camera), tracker.lookahead)
    times = []
    total_time = 0
    tracker.update(*next(clip))
    tracker.add(create_queries(points))
    for frame, future_frames in itertools.islice(clip, count + warm_up):
        start_time = time.process_time()
        latency = measure_milliseconds(tracker.update, frame, future_frames)
        times.append((latency + 1e3 * tracker.wait, 1e3 * (time.process_time() - start_time)))
        if (total_time := total_time + latency) > 1e3 * seconds and len(times) >= min_frame_count:
            break
    return times[warm_up:] if is_peer or len(times) > 2 * warm_up else times


def attach_weights(name, directory):
    if name != "litetracker":
        return name
    import torch

    try:
        with redirect_stdout(io.StringIO()):
            network = importlib.import_module("src.lite_tracker").LiteTracker()
    except ModuleNotFoundError:
        sys.exit(
            "litetracker needs its authors' code: clone https://github.com/ImFusionGmbH/lite-tracker onto PYTHONPATH"
        )
    torch.save(network.state_dict(), file := Path(directory, "untrained.pth"))
    return f"{name}={file}"


def is_timed(name, mode, count, peer_points):
    if name == "tether":
        return "busy" not in mode or count == 8
    return "busy" not in mode and count in peer_points if name in EXTERNAL_TRACKERS else (mode, count) == ("2D", 8)


def time_rows(names, clips, options):
    """Prints a table, and returns each row's mean and p95."""
    modes = ("2D", "stereo", "2D, one core busy", "stereo, one core busy")
    rows = {}
    print("| tracker | device | mode | points | frames | mean ms | p95 ms | p99 ms | CPU ms |\n" + "|---" * 9 + "|")
    for mode, count, specification in itertools.product(modes, options.points, names):
        name = specification.partition("=")[0]
        if not is_timed(name, mode, count, options.peer_points):
            continue
        times = []
        with occupy_core("busy" in mode):
            for frames, camera in clips:
                if camera or "2D" in mode:
                    tracker = Tracker(specification, camera=None if "2D" in mode else camera, device=options.device)
                    times += time_frames(
                        tracker, frames, count, options.frames, options.seconds, name in EXTERNAL_TRACKERS
                    )
        latencies, cpu_times = np.transpose(times)
        p95, p99 = np.percentile(latencies, [95, 99])
        rows[name, mode, count] = latencies.mean(), p95
        figures = " | ".join(f"{value:.2f}" for value in (latencies.mean(), p95, p99, cpu_times.mean()))
        print(f"| {name} | {tracker.device} | {mode} | {count} | {len(times)} | {figures} |", flush=True)
    return rows


def print_ratios(rows):
    for (name, *case), figures in rows.items():
        if name in EXTERNAL_TRACKERS and (tether_figures := rows.get(("tether", *case))):
            mean, p95 = np.divide(figures, tether_figures)
            print("tether", *case, f"is {mean:.1f} times as fast as {name} in the mean, and {p95:.1f} times at p95")
    for row, other, target in CPU_TARGETS:
        if {row, other} <= rows.keys():
            print(
                *row, "over", *other, f"is {rows[row][1] / rows[other][1]:.3f} (target on two CPU cores: {target:.3f})"
            )


def time_late_points(tracker, frames):
    """Return the times of one frame together with adding a point on the frame of one second earlier."""
    times = []
    for index, frame in enumerate(itertools.islice(cycle_frames(frames, tracker.camera), 12 * RATE)):
        latency = measure_milliseconds(tracker.update, frame)
        if index and index % RATE == 0:
            times.append(latency + measure_milliseconds(tracker.add, create_queries(index)[:1], frame.stamp - 1))
    return times


@contextmanager
def occupy_core(is_enabled):
    with subprocess.Popen([sys.executable, "-c", f"while {is_enabled}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path(__file__).resolve().parents[2] / "shared" / "data")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--points", type=int, nargs="+", default=[8, 64, 1024])
    parser.add_argument("--trackers", nargs="+", default=["tether", "csrt"])
    parser.add_argument("--peer-points", type=int, nargs="+", default=[8], help="those of --points that a peer gets")
    parser.add_argument("--frames", type=int, default=200, help="per clip")
    parser.add_argument("--seconds", type=float, default=4, help="most time per clip and row")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        names = [attach_weights(name, directory) for name in options.trackers]
        clips = read_clips(options.data)
        print_ratios(time_rows(names, clips, options))
    late = max(time_late_points(Tracker(camera=clips[0][1], device=options.device), clips[0][0]))
    print(f"a stereo frame, and a point added a second late: at most {late:.1f} ms (a frame lasts {1e3 / RATE:.0f})")
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", FIRST_RESULT_SCRIPT, options.device], stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        print(f"from starting Python to the first result: {time.perf_counter() - start_time:.1f} s (target: 5)")


if __name__ == "__main__":
    main()
