"""Backward tracking: accuracy on the first frame, peak memory by input length, and the time to open and seek."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
import numpy as np

from stir_tracking import track_video
from stir_tracking.evaluation.metrics import compute_accuracy_sums, compute_metrics
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.seeking import FrameReader
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.synthetic import SyntheticScene

DATA = Path(__file__).parents[2] / "shared" / "data"
CYCLE_LENGTH = 250  # frames: x264's default keyframe interval
RUN_AND_PRINT_STATUS = (
    "from stir_tracking.cli.main import main; assert not main(); print(open('/proc/self/status').read())"
)


def score_first_frame(clip):
    """Return the metric sums on the first frame, with the labels of the last frame as the queries."""
    labels = {int(frame): points for frame, points in json.loads((clip / "labels.json").read_text()).items()}
    last = max(labels)
    pairs = np.array([(start, end) for start, end in zip(labels[0], labels[last], strict=True) if end])
    result = track_video(clip / "video.mp4", [[last, *end] for end in pairs[:, 1]])
    return compute_accuracy_sums(result.pixels[0], result.visible[0], pairs[:, 0])


def compute_accuracy(clip_sums):
    return float(
        compute_metrics({name: np.sum([sums[name] for sums in clip_sums]) for name in clip_sums[0]})["accuracy"]
    )


def report_accuracy(options):
    print("| clip | points | accuracy on the first frame |\n|---|---|---|")
    clip_sums = []
    for clip in sorted((options.data / "in-vivo").glob("vivo-*")):
        clip_sums.append(score_first_frame(clip))
        print(f"| {clip.name} | {clip_sums[-1]['labels']} | {compute_accuracy(clip_sums[-1:]):.1f} |", flush=True)
    label_count = sum(sums["labels"] for sums in clip_sums)
    print(f"| all | {label_count} | {compute_accuracy(clip_sums):.1f} |\n\nTarget: 85\n")


def write_video(path, images, length, rate=25):
    """Encode one GOP, and repeat its packets for `length` frames."""
    cycle = path.with_name("cycle.mp4")
    with av.open(str(cycle), "w") as file:
        stream = file.add_stream("h264", rate, options={"preset": "veryfast", "sc_threshold": "0", "b": "8M"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for index in range(CYCLE_LENGTH):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(get_ping_pong_image(images, index))))
        file.mux(stream.encode())
    return repeat_video(cycle, CYCLE_LENGTH / rate, length // CYCLE_LENGTH, path)


def repeat_video(segment_path, segment_seconds, repeat_count, path):
    """Write the segment's packets `repeat_count` times to `path`, without encoding them again. Return `path`."""
    with av.open(str(path), "w") as container:
        for index in range(repeat_count):
            with av.open(str(segment_path)) as segment:
                if index == 0:
                    stream = container.add_stream_from_template(segment.streams.video[0])
                for packet in filter(lambda packet: packet.size, segment.demux()):
                    time_offset = round(index * segment_seconds / packet.time_base)
                    packet.pts += time_offset
                    packet.dts += time_offset
                    packet.stream = stream
                    container.mux(packet)
    return path


def get_ping_pong_image(images, index):
    """Return image `index` of the endless sequence that plays `images` forward and then backward."""
    return images[abs((index + len(images) - 1) % (2 * len(images) - 2) - len(images) + 1)]


def write_input(input_type, directory, images, length):
    if input_type == "video":
        return write_video(directory / "video.mp4", images, length)
    if input_type == "bag":
        with open_bag_writer(directory / "bag", "mcap") as bag:
            for index in range(length):
                bag.write_image("/left/image_raw", get_ping_pong_image(images, index), 100 + index / 25)
        return directory / "bag"
    for index in range(length):
        image = get_ping_pong_image(images, index)
        (directory / f"{index}.ppm").write_bytes(b"P6 %d %d 255 " % image.shape[1::-1] + image.tobytes())
    return directory


def report_memory(options):
    scene = SyntheticScene((320, 256))
    images = [scene.render(0, index / 25) for index in range(26)]
    lengths = (250, 5000)
    print(f"| input | peak MB at {lengths[0]} frames | at {lengths[1]} |\n|---|---|---|")
    for input_type in ("video", "directory", "bag"):
        peaks = []
        for length in lengths:
            with tempfile.TemporaryDirectory() as name:
                source = write_input(input_type, Path(name), images, length)
                points = Path(name) / "points.csv"
                points.write_text("u,v,frame\n" + "".join(f"{u},{v},{length - 1}\n" for u, v in scene.queries(50)))
                flags = "--points", points, "--backward", "--tracker", options.tracker, "--out", f"{name}/out"
                status = subprocess.check_output([sys.executable, "-c", RUN_AND_PRINT_STATUS, "track", source, *flags])
                peaks.append(f"{int(status.partition(b'VmHWM:')[2].split()[0]) / 1024:.0f}")
        print(f"| {input_type} | {' | '.join(peaks)} |", flush=True)
    print("\nTarget: memory that does not grow\n")


def report_seeking(options):
    scene = SyntheticScene((1920, 1080))
    with tempfile.TemporaryDirectory() as directory:
        images = [scene.render(0, index / 25) for index in range(26)]
        path = write_video(Path(directory) / "video.mp4", images, 18_000, 30)
        start_time = time.perf_counter()
        recording = SourceConfig(path).open(left_only=True)
        with FrameReader(recording) as reader:
            reader.read_frame(0)
            open_time = time.perf_counter() - start_time
            megabytes = path.stat().st_size >> 20
            print(f"10 minutes of 1080p, {megabytes} MB: first frame after {open_time:.2f} s (target: 2)")
            random_numbers = np.random.default_rng(0).integers(18_000, size=20).tolist()
            for name, numbers in (
                ("a keyframe", map(recording.find_keyframe, random_numbers)),
                ("any frame", random_numbers),
            ):
                times = [time.perf_counter()] + [
                    reader.read_frame(number) and time.perf_counter() for number in numbers
                ]
                print(f"{name}: median {1000 * np.median(np.diff(times)):.0f} ms, max {1000 * max(np.diff(times)):.0f}")


def main():
    parts = {"accuracy": report_accuracy, "memory": report_memory, "seeking": report_seeking}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--tracker", default="tether", help="The tracker for the memory part.")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
