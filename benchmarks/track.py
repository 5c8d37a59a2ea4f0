"""Measures the ratio of `stir track`'s time to the tracker's alone, on the same 1280x1024 frames. 1 means free I/O.

Both run in this process, which excludes start-up and imports. The tracker alone reads its frames from memory.
"""

import argparse
import itertools
import json
import tempfile
import time
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import av
import cv2
import numpy as np

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.cli.main import main as run_command
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.sources.videos.video import open_video

DATA = Path(__file__).parents[2] / "shared" / "data" / "stir"
SIDES = ("left", "right")
CYCLE_LENGTH = 200  # frames: a clip played forward and then backward
# Input format, whether it is stereo, point count, cycle count, and whether the overlay is written.
ROWS = [
    ("H.264", False, 8, 1, False),
    ("H.264", True, 8, 1, False),
    ("H.264", False, 8, 10, False),
    ("H.264", True, 8, 10, False),
    ("H.264", True, 80, 1, False),
    ("H.264", False, 1024, 1, False),
    ("H.264", True, 1024, 1, False),
    ("H.264", False, 8, 1, True),
    ("H.264", True, 1024, 1, True),
    ("JPEG directory", False, 8, 1, False),
    ("PNG directory", False, 8, 1, False),
    ("JPEG bag", False, 8, 1, False),
]


def load_clip(data, directory):
    """Return frames and their calibration file: a real clip if `data` has one, and else the synthetic scene."""
    if (calibration := next(iter(sorted(data.glob("*/calib.json"))), None)) is not None:
        videos = [min(calibration.parent.glob(f"{side}*/*/frames/*.mp4")) for side in SIDES]
        return list(itertools.islice(open_video(*videos).frames(), CYCLE_LENGTH // 2 + 1)), calibration
    scene = SyntheticScene(seed=7)
    entries = {"M1": scene.camera.left.matrix.tolist(), "M2": scene.camera.right.matrix.tolist(), "D1": [], "D2": []}
    (directory / "calib.json").write_text(json.dumps(entries | {"R": [0, 0, 0], "T": [-scene.camera.baseline, 0, 0]}))
    return list(scene.frames(CYCLE_LENGTH // 2 + 1)), directory / "calib.json"


def write_h264(path, images):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("h264", 25, options={"preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for image in images:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        file.mux(stream.encode())


def write_input(input_format, directory, side, images, cycle_count):
    extension = ".h264" if input_format == "H.264" else ""
    path = directory / f"{side} {input_format} {cycle_count}{extension}"
    if path.exists():
        return path
    if input_format == "H.264" and cycle_count == 1:
        write_h264(path, images)
    elif input_format == "H.264":
        path.write_bytes(cycle_count * write_input(input_format, directory, side, images, 1).read_bytes())
    else:
        suffix = ".png" if "PNG" in input_format else ".jpg"
        encoded = enumerate(cycle_count * [cv2.imencode(suffix, image[..., ::-1])[1].ravel() for image in images])
        if "bag" in input_format:
            with open_bag_writer(path, "mcap") as bag:
                for index, data in encoded:
                    message = "sensor_msgs/msg/CompressedImage"
                    bag.write(f"/{side}/image/compressed", message, 1 + index / 25, format="jpeg", data=data)
        else:
            path.mkdir()
            for index, data in encoded:
                (path / f"{index}{suffix}").write_bytes(data.tobytes())
    return path


def time_tracker(frames, cycle_count, camera, points, device):
    start_time = time.perf_counter()
    tracker = Tracker(camera=camera, history=0.0, device=device)
    for index, frame in enumerate(cycle_count * frames):
        tracker.update(Frame(frame.left, frame.right if camera else None, index / 25))
        if index == 0:
            tracker.add(points)
    return time.perf_counter() - start_time


def time_command(*arguments):
    start_time = time.perf_counter()
    with redirect_stdout(StringIO()):
        if run_command(["track", *map(str, arguments)]):
            raise SystemExit(1)
    return time.perf_counter() - start_time


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="STIR's layout. Without it, the synthetic scene.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=range(len(ROWS)), help="Indices of the rows to run.")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        clip, calibration = load_clip(options.data, directory)
        frames = clip + clip[-2:0:-1]
        camera = StereoCamera.load(calibration)
        print(f"calibration: {calibration}\n")
        print("| input | mode | points | frames | --video | tracker, ms | command, ms | ratio |\n" + "|---" * 8 + "|")
        for input_format, is_stereo, point_count, cycle_count, has_overlay in (ROWS[row] for row in options.rows):
            points = np.random.default_rng(0).uniform(0.2, 0.8, (point_count, 2)) * frames[0].size
            (directory / "points.json").write_text(json.dumps(points.tolist()))
            left, *right = (
                write_input(input_format, directory, side, [getattr(frame, side) for frame in frames], cycle_count)
                for side in (SIDES if is_stereo else SIDES[:1])
            )
            flags = ["--points", directory / "points.json", "--out", directory / "out", "--device", options.device]
            if is_stereo:
                flags += ["--right", *right, "--calibration", calibration]
            if has_overlay:
                flags.append("--video")
            tracker_arguments = (camera if is_stereo else None, points, options.device)
            time_tracker(frames[:3], 1, *tracker_arguments)  # warm-up
            tracker_time = time_tracker(frames, cycle_count, *tracker_arguments)
            command_time = time_command(left, *flags)
            frame_count = cycle_count * len(frames)
            print(
                f"| {input_format} | {'stereo' if is_stereo else '2D'} | {point_count} | {frame_count} "
                f"| {'yes' if has_overlay else 'no'} "
                f"| {1e3 * tracker_time / frame_count:.1f} | {1e3 * command_time / frame_count:.1f} "
                f"| {command_time / tracker_time:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
