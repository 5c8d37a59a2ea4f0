"""A label is scored on its own frame, or is a miss. It is never scored on another frame."""

import json
import shutil
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import read_json, run_cli
from layouts import SMALL_SIZE, render_scene, write_stir

from stir_tracking import StereoCamera
from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.settings import EvaluationSettings

BRIGHTNESS_TRACKER = """
class BrightnessTracker:
    def __init__(self, image, pixels): pass
    def step(self, image): return [[round(image.mean() / 20) * 10, 9]], [True]
"""


def write_numbered_video(path, timestamps, corrupt_indices=(), size=(96, 64), **options):
    """Frame n has the brightness 20 n, for which BrightnessTracker predicts (10 n, 9). `timestamps` count 1/25 s."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("png", 25, width=size[0], height=size[1], pix_fmt="rgb24")
        for index, timestamp in enumerate(timestamps):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), 20 * index, np.uint8))
            frame.pts = timestamp
            frame.time_base = Fraction(1, 25)
            for packet in stream.encode(frame):
                if index in corrupt_indices:
                    packet.update(bytes(packet.size))
                container.mux(packet)


def write_numbered_clip(directory, timestamps, corrupt_indices):
    directory.mkdir()
    write_numbered_video(directory / "video.mov", timestamps, corrupt_indices)
    (directory / "labels.json").write_text(json.dumps({index: [[10 * index, 9]] for index in (0, 2, 4)}))
    return directory


def evaluate_brightness_tracker(root, directory):
    """Return the tracker's accuracy, and whether any failure is listed."""
    (directory / "plugin.py").write_text(BRIGHTNESS_TRACKER)
    run_cli("evaluate", root, "--tracker", f"{directory / 'plugin.py'}:BrightnessTracker", "--out", directory / "out")
    results = read_json(directory / "out" / "results.json")
    return next(iter(results["trackers"].values()))["accuracy"], bool(results["failures"])


@pytest.fixture
def small_stir_root(tmp_path):
    write_stir(tmp_path / "data", "01", 3, size=SMALL_SIZE)
    return tmp_path / "data"


@pytest.mark.parametrize("is_bag", [False, True], ids=["directory", "bag"])
@pytest.mark.parametrize(
    ("timestamps", "corrupt_indices", "expected_accuracy"),
    [([0, 1, 4, 5, 9], [], 100), (range(5), [1], 100), (range(5), [2], 50), ([0, 1, 4], [], 50)],
    ids=["timestamp gaps", "corrupt earlier frame", "corrupt labelled frame", "too short"],
)
def test_labels_are_matched_by_frame_index(timestamps, corrupt_indices, expected_accuracy, is_bag, tmp_path):
    root = write_numbered_clip(tmp_path / "clip", timestamps, corrupt_indices)
    if is_bag:
        run_cli("convert", root, "--out", tmp_path / "bags")
        root = tmp_path / "bags"
    assert evaluate_brightness_tracker(root, tmp_path) == (expected_accuracy, expected_accuracy < 100)


def test_corrupt_query_frame_misses_every_label(tmp_path):
    assert evaluate_brightness_tracker(write_numbered_clip(tmp_path / "clip", range(5), [0]), tmp_path) == (0, True)


def test_clip_with_corrupt_query_frame_is_not_converted(tmp_path):
    clip = write_numbered_clip(tmp_path / "clip", range(5), [0])
    assert run_cli("convert", clip, "--out", tmp_path / "bags").status == 1


@pytest.mark.parametrize("fault", ["truncated", "corrupt"])
def test_stir_end_labels_are_missed_without_the_last_frame(fault, small_stir_root, tmp_path):
    for video in small_stir_root.rglob("*.mp4"):
        write_numbered_video(video, range(8), [7] if fault == "corrupt" else [], SMALL_SIZE, movflags="faststart")
        if fault == "truncated":
            with av.open(str(video)) as container:
                offsets = [packet.pos for packet in container.demux() if packet.size]
            video.write_bytes(video.read_bytes()[: offsets[4]])
    result = run_cli("evaluate", small_stir_root, "--tracker", "csrt", "--skip", 99, "--out", tmp_path / "out")
    assert result.status == 1
    assert "before the frame of its end labels" in result.err
    assert read_json(tmp_path / "out" / "results.json")["trackers"]["csrt@skip99"]["missing_2d"] == 4


def test_video_of_another_size_than_its_labels_is_rejected(small_stir_root, tmp_path):
    for video in small_stir_root.rglob("*.mp4"):
        write_numbered_video(video, range(2))
    result = run_cli("evaluate", small_stir_root, "--tracker", "csrt", "--out", tmp_path / "out")
    assert result.status == 1
    assert "96x64" in result.err
    assert "320x256" in result.err


@pytest.fixture
def recalibrated_bag(tmp_path):
    """Return a bag whose baseline doubles on its second frame, and the first baseline."""
    scene, frames, _ = render_scene(3, 14, SMALL_SIZE)
    first_camera = scene.camera
    projection = first_camera.right.projection.copy()
    projection[0, 3] *= 2
    second_camera = StereoCamera(first_camera.left, replace(first_camera.right, projection=projection), SMALL_SIZE)
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for frame, camera in zip(frames[:2], (first_camera, second_camera), strict=True):
            for side in ("left", "right"):
                bag.write_camera_info(f"/{side}/camera_info", getattr(camera, side), frame.size, 1 + frame.stamp)
                bag.write_image(f"/{side}/image_raw", getattr(frame, side), 1 + frame.stamp)
    return tmp_path / "bag", first_camera.baseline


def test_each_frame_of_a_bag_uses_its_own_calibration(recalibrated_bag):
    path, baseline = recalibrated_bag
    clip = open_dataset(path, EvaluationSettings()).entries[0].open()
    with pytest.warns(UserWarning, match="calibration changes"):
        baselines = [clip.get_camera(frame.stamp).baseline for _, frame in clip.read_frames()]
    assert baselines == pytest.approx([baseline, 2 * baseline])


def test_calibration_change_is_a_warning_in_an_evaluation(recalibrated_bag, tmp_path):
    result = run_cli("evaluate", recalibrated_bag[0], "--tracker", "control", "--out", tmp_path / "out")
    assert result.status == 0
    assert "calibration changes" in result.err


def test_identical_left_and_right_videos_miss_in_3d_with_a_note(stir_root, tmp_path):
    root = shutil.copytree(stir_root / "01", tmp_path / "01")
    shutil.copy(next(root.glob("left/*/frames/*")), next(root.glob("right/*/frames/*")))
    result = run_cli("evaluate", root, "--width", 256, "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    assert [results["trackers"]["tether"][name] for name in ("delta_avg_2d", "delta_avg_3d")] == [100, 0]
    (note,) = results["notes"]
    assert result.err == f"stir evaluate: 01/left/seq00: {note['reason']}\n"
