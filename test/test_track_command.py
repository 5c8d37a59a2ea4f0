"""`stir track` on videos, image directories and bags."""

import resource
import shutil
import sqlite3
import subprocess
import sys
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
import yaml
from helpers import (
    assert_cli_error,
    parse_columns,
    read_csv,
    read_json,
    run_cli,
    run_tracker,
    stack_field,
    write_images,
    write_ros_yaml,
    write_video,
)
from rosbags.rosbag2 import CompressionFormat, CompressionMode, Writer

from stir_tracking import Tracker
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.bags.reader import load_typestore, open_bag_reader
from stir_tracking.sources.synthetic import SyntheticScene

SCENE = SyntheticScene((320, 256), seed=3)
QUERIES = [[150, 125], [100, 150]]
FRAME_COUNT = 13
CONTROL_FLAGS = ("--tracker", "control")


@pytest.fixture(scope="module")
def frames():
    return list(SCENE.frames(FRAME_COUNT))


@pytest.fixture(scope="module")
def expected_history(frames):
    return run_tracker(Tracker(camera=SCENE.camera), frames, QUERIES)


@pytest.fixture(scope="module")
def input_directory(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    write_video(directory / "left.avi", [frame.left for frame in frames])
    write_images(directory / "right", [frame.right for frame in frames])
    write_video(directory / "both.avi", [np.hstack([frame.left, frame.right]) for frame in frames[:4]])
    (directory / "points.json").write_text(str(QUERIES))
    return directory


@pytest.fixture(scope="module")
def calibration_flags(input_directory):
    return "--calibration", *write_ros_yaml(input_directory, SCENE.camera)


@pytest.fixture
def run_track(input_directory, tmp_path):
    """Return a function that tracks `QUERIES` into `tmp_path`. A relative input is in `input_directory`."""
    common_flags = ["--points", input_directory / "points.json", "--out", tmp_path]
    return lambda path, *flags: run_cli("track", input_directory / path, *common_flags, *flags)


@pytest.fixture(scope="module")
def stereo_run(input_directory, calibration_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stereo_run")
    flags = ["--right", input_directory / "right", *calibration_flags, "--points", input_directory / "points.json"]
    result = run_cli("track", input_directory / "left.avi", *flags, "--video", "--out", directory)
    assert result.err == ""
    assert result.status == 0
    return directory


def assert_table_matches(directory, history):
    rows = read_csv(directory / "tracks.csv")
    np.testing.assert_allclose(parse_columns(rows, "u", "v"), stack_field(history, "pixels").reshape(-1, 2), atol=1e-3)
    np.testing.assert_allclose(parse_columns(rows, *"xyz"), stack_field(history, "positions").reshape(-1, 3), atol=1e-6)


def write_stereo_bag(path, frames, cameras, storage="mcap", topic="image_raw", skew=0.007):
    """`cameras` has the calibration of each frame."""
    with open_bag_writer(path, storage) as bag:
        for frame, camera in zip(frames, cameras, strict=True):
            for side, delay in (("left", 0), ("right", skew)):
                stamp = 100 + frame.stamp + delay
                bag.write_camera_info(f"/rig/{side}/camera_info", getattr(camera, side), camera.size, stamp)
                if (image := getattr(frame, side)) is not None:
                    bag.write_image(f"/rig/{side}/{topic}", image, stamp)
    return path


def list_file_names(directory):
    return {path.name for path in directory.glob("[!.]*")}


def test_two_inputs_match_the_tracker(stereo_run, expected_history):
    assert_table_matches(stereo_run, expected_history)


def test_side_by_side_input_matches_the_tracker(run_track, calibration_flags, expected_history, tmp_path):
    assert run_track("both.avi", "--side-by-side", *calibration_flags).err == ""
    assert_table_matches(tmp_path, expected_history[:4])


def test_table_has_the_documented_columns(stereo_run):
    last_row = read_csv(stereo_run / "tracks.csv")[-1]
    expected = {"frame": "12", "stamp": "0.480000", "id": "1", "state": "measured", "state_3d": "measured"}
    assert ",".join(last_row).startswith("frame,stamp,id,u,v,state,x,y,z,state_3d")
    assert {name: last_row[name] for name in expected} == expected


def test_summary_has_counts_settings_and_latency(stereo_run):
    summary = read_json(stereo_run / "summary.json")
    latency = summary["latency_ms"]
    assert summary["schema_version"] == 1
    assert summary["frames"] == FRAME_COUNT
    assert summary["settings"]["tracker"] == "tether"
    assert 0 < latency["p50"] <= latency["p95"] <= latency["p99"]


def test_overlay_marks_a_measured_point_in_green(stereo_run):
    video = cv2.VideoCapture(str(stereo_run / "overlay.mp4"))
    u, v = QUERIES[0]
    assert video.get(cv2.CAP_PROP_FRAME_COUNT) == FRAME_COUNT
    assert video.read()[1][v, u, 1] > 200


@pytest.mark.parametrize(("storage", "topic"), [("mcap", "image_raw"), ("sqlite3", "image_raw/compressed")])
def test_bag_with_its_calibration_matches_the_tracker(storage, topic, run_track, frames, expected_history, tmp_path):
    bag = write_stereo_bag(tmp_path / "bag", frames[:4], [SCENE.camera] * 4, storage, topic)
    if storage == "sqlite3":
        with sqlite3.connect(bag / "bag.db3") as database:  # Humble records no message definitions
            database.execute("DELETE FROM message_definitions")
    assert run_track(bag).err == ""
    assert_table_matches(tmp_path, expected_history[:4])


def test_unpaired_left_image_is_tracked_in_2d(run_track, frames, tmp_path):
    bag_frames = [*frames[:3], replace(frames[3], right=None), *frames[4:6]]
    run_track(write_stereo_bag(tmp_path / "bag", bag_frames, [SCENE.camera] * 6, skew=-0.007))
    assert [row["frame"] for row in read_csv(tmp_path / "tracks.csv") if row["state_3d"] != "measured"] == ["3", "3"]


def test_invalid_recorded_calibration_disables_only_3d(run_track, frames, tmp_path):
    cameras = [replace(SCENE.camera, size=(320, 200))] * 2
    result = run_track(write_stereo_bag(tmp_path / "bag", frames[:2], cameras), *CONTROL_FLAGS)
    assert result.status == 0
    assert "2D only" in result.err
    assert "320x200" in result.err
    assert {row["z"] for row in read_csv(tmp_path / "tracks.csv")} == {"nan"}


def test_calibration_change_in_a_bag_applies_to_later_frames(run_track, frames, expected_history, tmp_path):
    right = replace(SCENE.camera.right, projection=SCENE.camera.right.projection * (1, 1, 1, 2))
    cameras = [SCENE.camera] * 4 + [replace(SCENE.camera, right=right)] * 4
    assert run_track(write_stereo_bag(tmp_path / "bag", frames[:8], cameras, skew=0)).status == 0
    depths = parse_columns(read_csv(tmp_path / "tracks.csv"), "z").reshape(8, 2)
    ratios = depths / stack_field(expected_history, "positions")[:8, :, 2]
    np.testing.assert_allclose(ratios[[0, 3, 6, 7]].T, [[1, 1, 2, 2]] * 2, rtol=0.02)


def test_ambiguous_topics_require_left_topic(run_track, frames, tmp_path):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for topic in ("/endoscope/image", "/room/image"):
            bag.write_image(topic, frames[0].left, 1.0)
    assert_cli_error(run_track(tmp_path / "bag"), "/endoscope/image", "/room/image", "--left-topic")
    assert run_track(tmp_path / "bag", "--left-topic", "/room/image", *CONTROL_FLAGS).status == 0


def test_ids_are_in_file_order_and_rows_start_at_the_query_frame(run_track, tmp_path):
    (tmp_path / "p.csv").write_text("u,v,frame\n300,250,11\n200,100,1\n")
    run_track("left.avi", "--points", tmp_path / "p.csv", *CONTROL_FLAGS)
    rows = parse_columns(read_csv(tmp_path / "tracks.csv"), "frame", "id", "u")
    assert rows[9:].tolist() == [[10, 1, 200], [11, 0, 300], [11, 1, 200], [12, 0, 300], [12, 1, 200]]


@pytest.mark.parametrize(
    ("points", "flags", "fragments"),
    [
        ("u,v\n1,1\n900,1\n", [], ["line 3", "outside", "320x256"]),
        ("u,v\nnan,1\n", [], ["line 2", "NaN"]),
        ("u,v,frame\n5,5,13\n", [], ["past the last"]),
        ("u,v,frame\n5,5,4\n", ["--end", "3f"], ["past the last", "--end"]),
        ("u,v\n1,1\n2,2\n", ["--max-points", "1"], ["--max-points"]),
        ("u,v\n5,5\n", ["--tracker", "best"], ["csrt"]),
        ("u,v\n1,1\n", ["--right", "nowhere.mp4"], ["nowhere.mp4"]),
        ("u,v\n1,1\n", ["--calibration", "calib.json"], ["calibration", "--right"]),
        ("u,v\n1,1\n", ["--fps", "0"], ["--fps"]),
        ("u,v\n0.5,0.25\n", [], ["within 0 to 1", "--units"]),
        ("u,v\n1,1\n", ["--fast"], ["--fast"]),
    ],
)
def test_invalid_input_is_rejected_before_writing(points, flags, fragments, run_track, tmp_path):
    (tmp_path / "p.csv").write_text(points)
    assert_cli_error(
        run_track("left.avi", "--points", tmp_path / "p.csv", "--out", tmp_path / "out", *flags), *fragments
    )
    assert not (tmp_path / "out").exists()


@pytest.fixture
def images_with_gap(frames, tmp_path):
    """Frames 0, 1, 4 and 5, at an odd size."""
    directory = write_images(tmp_path / "images", [frame.left[:151, :201] for frame in frames[:6]])
    for number in (2, 3):
        (directory / f"{number}.png").unlink()
    return directory


def test_table_and_overlay_keep_frame_numbers_and_stamps(run_track, images_with_gap, tmp_path):
    (tmp_path / "p.csv").write_text("t,x,y\n1,0.5,0.5\n5,0,0\n")
    flags = ["--points", tmp_path / "p.csv", "--units", "fractions", "--video", *CONTROL_FLAGS]
    assert run_track(images_with_gap, *flags).err == ""
    rows = parse_columns(read_csv(tmp_path / "tracks.csv"), "frame", "stamp", "id", "u")
    assert rows.tolist() == [[1, 0.04, 0, 100], [4, 0.16, 0, 100], [5, 0.2, 0, 100], [5, 0.2, 1, -0.5]]
    with av.open(str(tmp_path / "overlay.mp4")) as video:
        assert video.streams.video[0].codec_context.name == "h264"
        assert [frame.time for frame in video.decode()] == pytest.approx([0, 0.04, 0.16, 0.2])


def test_query_on_a_missing_frame_is_rejected(run_track, images_with_gap, tmp_path):
    (tmp_path / "p.csv").write_text("t,x,y\n3,50,50\n")
    result = run_track(images_with_gap, "--points", tmp_path / "p.csv", *CONTROL_FLAGS)
    assert_cli_error(result, "line 2", "frame 3 is missing")


def test_stereo_input_without_a_calibration_warns(run_track, input_directory):
    result = run_track("left.avi", "--right", input_directory / "right", *CONTROL_FLAGS)
    assert result.status == 0
    assert "3D" in result.err
    assert "--calibration" in result.err


def test_rerun_removes_stale_outputs_and_keeps_user_files(run_track, tmp_path):
    run_track("left.avi", "--video", *CONTROL_FLAGS)
    (tmp_path / "notes.csv").touch()
    assert run_track("left.avi", *CONTROL_FLAGS).err == ""
    assert list_file_names(tmp_path) == {"tracks.csv", "summary.json", "notes.csv"}


def test_input_video_is_never_overwritten(run_track, tmp_path):
    run_track("left.avi", "--video", *CONTROL_FLAGS)
    assert_cli_error(run_track(tmp_path / "overlay.mp4", "--video", *CONTROL_FLAGS), "is an input")
    assert list_file_names(tmp_path) == {"tracks.csv", "summary.json", "overlay.mp4"}


def test_failure_keeps_earlier_results_and_completed_rows(run_track, frames, tmp_path):
    directory = write_images(tmp_path / "images", [frame.left for frame in frames[:4]])
    run_track(directory, *CONTROL_FLAGS)
    expected = (tmp_path / "tracks.csv").read_text()
    (directory / "2.png").write_text("not an image")
    assert_cli_error(run_track(directory, *CONTROL_FLAGS), "2.png")
    assert (tmp_path / "tracks.csv").read_text() == expected
    assert len(read_csv(tmp_path / "tracks.partial.csv")) == 4


@pytest.mark.parametrize("name", ["junk.mcap", "junk.db3"])
def test_corrupt_bag_is_reported_in_one_line(name, run_track, tmp_path, capfd):
    (tmp_path / name).write_bytes(b"junk" * 99)
    assert_cli_error(run_track(tmp_path / name), name)
    assert capfd.readouterr().err == ""


def test_corrupt_video_is_reported_in_one_line_by_a_subprocess(tmp_path):
    """Native libraries write to the process's stderr, and read their log levels on import."""
    (tmp_path / "junk.mp4").write_bytes(b"junk" * 99)
    command = [sys.executable, "-m", "stir_tracking", "track", tmp_path / "junk.mp4"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1
    assert "junk.mp4" in result.stderr


def test_bag_recorded_by_ros_is_tracked(data, run_track, tmp_path):
    (tmp_path / "p.json").write_text("[[0, 1]]")
    assert run_track(data / "bags" / "images_sqlite3", "--points", tmp_path / "p.json").status == 0
    assert [float(row["stamp"]) for row in read_csv(tmp_path / "tracks.csv")] == [0, 1, 2]


@pytest.mark.parametrize("name", ["talker_mcap", "talker_sqlite3"])
def test_bag_without_images_is_rejected(name, data, run_track):
    assert_cli_error(run_track(data / "bags" / name), "no image", "/topic")


@pytest.mark.parametrize(("left_input", "cause"), [("right", "swapped"), ("left.avi", "same")])
def test_stereo_fault_is_reported_and_withholds_3d(
    left_input, cause, run_track, input_directory, calibration_flags, tmp_path
):
    result = run_track(left_input, "--right", input_directory / "left.avi", *calibration_flags, "--end", "5f")
    (message,) = result.err.splitlines()
    summary = read_json(tmp_path / "summary.json")
    assert cause in message
    assert [cause in fault for fault in summary["stereo_faults"]] == [True]
    assert summary["withheld_frames"] == 6
    assert {row["state_3d"] for row in read_csv(tmp_path / "tracks.csv")} == {"lost"}


def test_10_bit_data_in_a_16_bit_file_warns(run_track, frames, tmp_path):
    directory = write_images(tmp_path / "dark", [4 * frames[0].left.astype(np.uint16)])
    assert "16-bit" in run_track(directory, *CONTROL_FLAGS).err


@pytest.fixture
def sqlite_bag(frames, tmp_path):
    return write_stereo_bag(tmp_path / "bag", frames[:4], [SCENE.camera] * 4, "sqlite3")


def split_bag(bag, directory, compression_mode):
    """Return a copy of `bag` that has two storage files."""
    with open_bag_reader(bag) as reader:
        records = list(reader.messages())
        message_types = {connection.topic: connection.msgtype for connection in reader.connections}
    half = len(records) // 2
    for name, part in (("part0", records[:half]), ("part1", records[half:])):
        writer = Writer(directory / name, version=8)
        writer.set_compression(CompressionMode[compression_mode], CompressionFormat.ZSTD)
        with writer:
            connections = {
                topic: writer.add_connection(topic, message_type, typestore=load_typestore())
                for topic, message_type in message_types.items()
            }
            for connection, stamp, payload in part:
                writer.write(connections[connection.topic], stamp, payload)
    copy = directory / "part0"
    (second_file,) = (directory / "part1").glob("part1*")
    shutil.copy(second_file, copy)
    original = yaml.safe_load((bag / "metadata.yaml").read_text())["rosbag2_bagfile_information"]
    metadata = yaml.safe_load((copy / "metadata.yaml").read_text())
    information = metadata["rosbag2_bagfile_information"]
    information["relative_file_paths"].append(second_file.name)
    information |= {key: original[key] for key in ("duration", "message_count", "topics_with_message_count")}
    (copy / "metadata.yaml").write_text(yaml.dump(metadata))
    return copy


@pytest.mark.parametrize("compression_mode", ["FILE", "MESSAGE", "NONE"])
def test_split_and_compressed_bag_matches_the_original(compression_mode, sqlite_bag, run_track, tmp_path):
    assert run_track(sqlite_bag, *CONTROL_FLAGS).status == 0
    expected = read_csv(tmp_path / "tracks.csv")
    assert len(expected) == 4 * len(QUERIES)
    assert run_track(split_bag(sqlite_bag, tmp_path, compression_mode), *CONTROL_FLAGS).status == 0
    assert read_csv(tmp_path / "tracks.csv") == expected


def test_bag_without_metadata_is_rejected(sqlite_bag, run_track):
    (sqlite_bag / "metadata.yaml").unlink()
    assert_cli_error(run_track(sqlite_bag), "no metadata.yaml", "ros2 bag reindex", ".db3")


def test_file_size_limit_keeps_the_earlier_video_and_tracks(input_directory, tmp_path):
    arguments = ["track", input_directory / "left.avi", "--points", input_directory / "points.json", *CONTROL_FLAGS]
    arguments += ["--video", "--out", tmp_path]
    run_cli(*arguments)
    expected = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limit = (tmp_path / "overlay.mp4").stat().st_size // 2
    result = subprocess.run(
        [sys.executable, "-B", "-m", "stir_tracking", *arguments],
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert result.returncode == 1
    assert "disk" in result.stderr
    assert {path: path.read_bytes() for path in expected} == expected
