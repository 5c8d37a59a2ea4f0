"""Backward tracking, regions and distances, through `track_video`, `stir track` and `run_job`."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_cli_error,
    parse_columns,
    read_csv,
    read_json,
    run_cli,
    write_images,
    write_ros_yaml,
    write_video,
)

from benchmarks.track_video import compute_accuracy, score_first_frame, write_input
from stir_tracking import StirError, track_video
from stir_tracking.datasets.synthetic import write_scene
from stir_tracking.errors import StirWarning
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.pipeline.job import TrackingJob
from stir_tracking.pipeline.track_job import run_job
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.queries import Query, format_points_file
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.utils.output_directory import stage_outputs

FRAME_COUNT = 9
QUERY_FRAMES = [8, 0, 4]
SQUARE = "u,v,frame\n120,90,{0}\n200,90,{0}\n200,170,{0}\n120,170,{0}\n"
CONTROL = TrackerSettings(tracker="control")
SCENE = SyntheticScene((320, 256), seed=4, instrument=False)


class StereoClip:
    """A clip as arrays and as files, with three queries on different frames."""

    def __init__(self, directory):
        frames = list(SCENE.frames(FRAME_COUNT))
        self.left = np.array([frame.left for frame in frames])
        self.right = np.array([frame.right for frame in frames])
        self.truths = [SCENE.truth(SCENE.spots(SCENE.queries(3)), frame.stamp) for frame in frames]
        self.queries = [[number, *self.truths[number].pixels[index]] for index, number in enumerate(QUERY_FRAMES)]
        self.left_path = write_video(directory / "left.avi", self.left)
        self.right_path = write_images(directory / "right", self.right)
        self.calibration_paths = tuple(write_ros_yaml(directory, SCENE.camera))
        self.points_path = directory / "points.csv"
        points = [Query(u, v, number, "", name) for (number, u, v), name in zip(self.queries, "ab0", strict=True)]
        self.points_path.write_text(format_points_file(points))

    def run_track(self, output_directory, *flags):
        return run_cli("track", self.left_path, "--points", self.points_path, "--out", output_directory, *flags)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return StereoClip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def array_result(clip):
    return track_video(clip.left, clip.queries, right=clip.right, camera=SCENE.camera)


@pytest.fixture(scope="module")
def backward_run(clip, tmp_path_factory):
    """The output directory of `stir track --backward` with a region and two distances."""
    directory = tmp_path_factory.mktemp("backward_run")
    (directory / "patch.csv").write_text(SQUARE.format(4))
    flags = ["--right", clip.right_path, "--calibration", *clip.calibration_paths, "--backward", "--video"]
    flags += ["--region", directory / "patch.csv", "--distance", "a", "b", "--distance", "0", "1", "gap"]
    result = clip.run_track(directory, *flags)
    assert result.err == ""
    assert result.status == 0
    return directory


def test_every_query_is_tracked_on_every_frame(clip, array_result):
    assert array_result.visible.all()
    assert array_result.visible_3d.all()
    assert array_result.stamps.tolist() == [number / 25 for number in range(FRAME_COUNT)]
    np.testing.assert_allclose(array_result.pixels, [truth.pixels for truth in clip.truths], atol=1)
    np.testing.assert_allclose(array_result.positions, [truth.positions for truth in clip.truths], atol=0.0015)


def test_track_passes_through_its_query(clip, array_result):
    np.testing.assert_allclose(array_result.pixels[QUERY_FRAMES, range(3)], np.array(clip.queries)[:, 1:], atol=1e-3)


def test_single_query_on_a_path_matches_arrays(clip, array_result):
    result = track_video(str(clip.left_path), clip.queries[2], right=clip.right_path, camera=SCENE.camera)
    np.testing.assert_allclose(result.pixels[:, 0], array_result.pixels[:, 2], atol=1e-3)
    np.testing.assert_allclose(result.positions[:, 0], array_result.positions[:, 2], atol=1e-6)


def test_command_with_regions_matches_track_video(backward_run, array_result):
    rows = read_csv(backward_run / "tracks.csv")
    expected_keys = [[number, number / 25, point_id] for number in range(FRAME_COUNT) for point_id in range(3)]
    assert parse_columns(rows, "frame", "stamp", "id").tolist() == expected_keys
    np.testing.assert_allclose(parse_columns(rows, "u", "v"), array_result.pixels.reshape(-1, 2), atol=2e-3)
    np.testing.assert_allclose(parse_columns(rows, *"xyz"), array_result.positions.reshape(-1, 3), atol=1e-6)


def test_region_is_measured_before_and_after_its_frame(backward_run):
    rows = read_csv(backward_run / "regions.csv")
    assert {(row["region"], row["state"], row["strain_since"]) for row in rows} == {("patch", "measured", "0.160000")}
    assert [int(row["frame"]) for row in rows] == list(range(FRAME_COUNT))
    assert parse_columns(rows, "area_pixels", "strain_major")[4] == pytest.approx([6400, 0], abs=0.01)
    areas = parse_columns(rows, "area")[:, 0]
    assert areas == pytest.approx([areas[4]] * FRAME_COUNT, rel=0.05)


def test_distances_are_measured_on_every_frame(backward_run, clip):
    rows = read_csv(backward_run / "distances.csv")
    assert [(row["pair"], row["first"]) for row in rows] == [("a-b", "0"), ("gap", "2")] * FRAME_COUNT
    expected = [np.linalg.norm(truth.positions[0] - truth.positions[1]) for truth in clip.truths]
    assert parse_columns(rows[::2], "distance")[:, 0] == pytest.approx(expected, abs=5e-4)


def test_summary_records_the_queries_and_the_source(backward_run, clip):
    summary = read_json(backward_run / "summary.json")
    assert summary["points"] == 3
    assert summary["image_size"] == [320, 256]
    assert summary["queries"][1]["name"] == "b"
    assert SourceConfig.from_summary(summary) == SourceConfig(clip.left_path, clip.right_path, clip.calibration_paths)


def test_swapped_views_give_no_depth_in_either_pass(clip):
    with pytest.warns(StirWarning, match="swapped") as caught:
        result = track_video(clip.right, clip.queries, right=clip.left, camera=SCENE.camera)
    assert len(caught) == 1
    assert result.visible.any()
    assert not result.visible_3d.any()


@pytest.fixture
def images_without_frame_2(clip, tmp_path):
    directory = write_images(tmp_path / "images", clip.left[:5])
    (directory / "2.png").unlink()
    return directory


def test_row_index_is_the_frame_number(images_without_frame_2):
    result = track_video(images_without_frame_2, [[3, 10, 20]], fps=50, tracker="control")
    assert result.positions is None
    assert result.visible[:, 0].tolist() == [True, True, False, True, True]
    np.testing.assert_array_equal(result.stamps, [0, 0.02, np.nan, 0.06, 0.08])


def test_query_on_a_missing_frame_is_rejected(images_without_frame_2):
    with pytest.raises(StirError, match="query 0: frame 2 is missing"):
        track_video(images_without_frame_2, [[2, 10, 20]], tracker="control")


def test_missing_calibration_warning_names_the_camera_parameter(clip):
    with pytest.warns(StirWarning, match="`camera`") as caught:
        track_video(clip.left_path, [[0, 10, 20]], right=clip.right_path, tracker="control")
    assert [warning.filename for warning in caught] == [__file__]


def test_left_topic_resolves_an_ambiguous_bag(clip, tmp_path):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        bag.write_image("/endoscope/image", clip.left[0], 1.0)
        bag.write_image("/room/image", clip.left[0], 2.0)
    with pytest.raises(StirError, match="`left_topic`"):
        track_video(tmp_path / "bag", [[0, 10, 20]], tracker="control")
    result = track_video(tmp_path / "bag", [[0, 10, 20]], tracker="control", left_topic="/room/image")
    assert result.stamps.tolist() == [2.0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"queries": [[10, 20]]}, r"\(frame, u, v\)"),
        ({"queries": [[0.5, 10, 20]]}, "non-negative integer"),
        ({"queries": [[-1, 10, 20]]}, "non-negative integer"),
        ({"queries": [[0, 1, 1], [9, 10, 20]]}, "query 1: frame 9 is past the last"),
        ({"queries": [[0, 400, 20]]}, "outside"),
        ({"frames": np.zeros((256, 320, 3), np.uint8)}, r"\(T, H, W, 3\)"),
        ({"frames": np.zeros((2, 3, 64, 64), np.uint8)}, "height, width, 3"),
        ({"frames": np.zeros((2, 64, 64, 3))}, "uint8"),
        ({"frames": []}, "empty"),
        ({"frames": iter([])}, "unindexed"),
        ({"frames": "nowhere.mp4"}, "does not exist"),
        ({"right": np.zeros((2, 256, 320, 3), np.uint8)}, "9 left frames but 2"),
        ({"right": "right.mp4"}, "both as paths"),
        ({"camera": SCENE.camera}, "pass `right`"),
        ({"left_topic": "/image"}, "not a bag"),
        ({"max_points": 2}, "increase `max_points`"),
        ({"fps": 0}, "fps"),
        ({"timeuot": 1}, "timeout"),
    ],
)
def test_invalid_argument_is_rejected(overrides, message, clip):
    with pytest.raises(StirError, match=message):
        track_video(**{"frames": clip.left, "queries": clip.queries, "tracker": "control"} | overrides)


@pytest.mark.parametrize(
    ("name", "text", "first_number"),
    [
        ("a.json", "[[120, 90], [200, 90], [200, 170], [120, 170], [120, 90]]", 0),
        ("ImageJ.txt", "120.0\t170.0\r\n200.0\t170.0\r\n200.0\t90.0\r\n120.0\t90.0\r\n", 0),
        ("lesión 2.csv", "\ufeffX;Y;Start frame\n120,0;90;3\n200;90;\n200;170;\n120;170;\n", 3),
    ],
)
def test_outline_file_formats_are_read(name, text, first_number, clip, tmp_path):
    (tmp_path / name).write_text(text)
    flags = ["--region", tmp_path / name, "--grid", 0, "--end", "4f", "--tracker", "control", "--out", tmp_path]
    assert run_cli("track", clip.left_path, *flags).err == ""
    rows = read_csv(tmp_path / "regions.csv")
    assert [int(row["frame"]) for row in rows] == list(range(first_number, 5))
    assert rows[0]["region"] == Path(name).stem
    assert float(rows[0]["area_pixels"]) == pytest.approx(6400)
    assert rows[0]["area"] == ""


@pytest.mark.parametrize(
    ("outline", "flags", "fragments"),
    [
        (SQUARE.format(0) + "110,120,3\n", [], ["line 6", "one frame"]),
        (SQUARE.format(9), [], ["region patch", "past the last"]),
        ("u,v\n5,5\n50,50\n", [], ["region patch"]),
        (SQUARE.format(0), ["--max-points", 5], ["regions need", "--max-points"]),
        (SQUARE.format(0), ["--region", "elsewhere/patch.json"], ["patch", "2 times"]),
        (SQUARE.format(0), ["--distance", "a", "3"], ["no point '3'", "a, b"]),
        (SQUARE.format(0), ["--distance", "a"], ["two points"]),
    ],
)
def test_invalid_region_or_distance_is_rejected_before_writing(outline, flags, fragments, clip, tmp_path):
    (tmp_path / "patch.csv").write_text(outline)
    assert_cli_error(clip.run_track(tmp_path / "out", "--region", tmp_path / "patch.csv", *flags), *fragments)
    assert not (tmp_path / "out").exists()


def test_outline_file_is_never_overwritten(clip, tmp_path):
    (tmp_path / "regions.csv").write_text(SQUARE.format(0))
    assert_cli_error(clip.run_track(tmp_path, "--region", tmp_path / "regions.csv"), "is an input")


def test_rerun_removes_stale_regions_and_plots(clip, tmp_path):
    output_directory = tmp_path / "out"
    (tmp_path / "patch.csv").write_text(SQUARE.format(0))
    clip.run_track(output_directory, "--region", tmp_path / "patch.csv", "--tracker", "control")
    with stage_outputs(output_directory / "plots", "plot", ["*.png"]) as staging_directory:
        (staging_directory / "area.png").touch()
    clip.run_track(output_directory, "--tracker", "control")
    assert {path.name for path in output_directory.glob("[!.]*")} == {"tracks.csv", "summary.json", "stir-backup"}


@pytest.fixture
def backward_job(clip):
    return TrackingJob(SourceConfig(clip.left_path), [Query(9, 9, 5, "")], backward=True, settings=CONTROL)


def test_progress_counts_both_passes(backward_job, tmp_path):
    calls = []
    run_job(backward_job, tmp_path, lambda *arguments: calls.append(arguments))
    assert calls == [(index + 1, 2 * FRAME_COUNT) for index in range(2 * FRAME_COUNT)]


@pytest.mark.parametrize("cancel_count", [3, 12], ids=["backward pass", "forward pass"])
def test_cancelled_job_keeps_earlier_results(cancel_count, backward_job, tmp_path):
    def cancel_job(completed_count, _):
        if completed_count == cancel_count:
            raise InterruptedError

    run_job(backward_job, tmp_path)
    expected = (tmp_path / "tracks.csv").read_bytes()
    with pytest.raises(InterruptedError):
        run_job(backward_job, tmp_path, cancel_job)
    assert (tmp_path / "tracks.csv").read_bytes() == expected


def measure_backward_pass_memory(path, frame_count, output_directory):
    """Return the peak bytes that are allocated from the first backward frame to the first forward frame."""

    def on_progress(completed_count, _):
        if completed_count == 1:
            tracemalloc.start()
        elif completed_count == frame_count + 1:
            raise InterruptedError(tracemalloc.get_traced_memory()[1])

    job = TrackingJob(SourceConfig(path), [Query(9, 9, frame_count - 1, "")] * 100, backward=True, settings=CONTROL)
    try:
        with pytest.raises(InterruptedError) as caught:
            run_job(job, output_directory, on_progress)
    finally:
        tracemalloc.stop()
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("input_type", "frame_counts"), [("video", (250, 500)), ("directory", (70, 140)), ("bag", (70, 140))]
)
def test_backward_pass_memory_does_not_grow_with_length(input_type, frame_counts, clip, tmp_path):
    """Each frame has 15 kB of image and more than that of tracks. The limit is 4 kB per added frame."""
    images = [image[:64, :80].copy() for image in clip.left]
    peaks = []
    for frame_count in frame_counts:
        directory = tmp_path / str(frame_count)
        directory.mkdir()
        path = write_input(input_type, directory, images, frame_count)
        peaks.append(measure_backward_pass_memory(path, frame_count, tmp_path / "out"))
    assert peaks[1] - peaks[0] < 4000 * (frame_counts[1] - frame_counts[0])


def test_demo_scene_can_be_tracked(tmp_path):
    scene = SyntheticScene((320, 256), seed=4)
    write_scene(scene, tmp_path, 2)
    write_scene(scene, tmp_path, 3)
    flags = ["--right", tmp_path / "right.mp4", "--calibration", tmp_path / "calib.json", "--out", tmp_path]
    assert run_cli("track", tmp_path / "left.mp4", "--region", tmp_path / "patch.csv", *flags).err == ""
    assert [(row["state"], row["space"]) for row in read_csv(tmp_path / "regions.csv")] == [("measured", "surface")] * 3


def test_demo_scene_does_not_overwrite_an_edited_file(tmp_path):
    write_scene(SCENE, tmp_path, 2)
    (tmp_path / "left.mp4").write_text("user data")
    assert_cli_error(run_cli("demo", "--scene", "--out", tmp_path), "left.mp4 already exists")


def test_backward_accuracy_on_real_tissue(data):
    """On the two shortest clips. The benchmark uses all of them."""
    clips = [data / "in-vivo" / name for name in ("vivo-pulling_gt", "vivo-cholecystectomy")]
    assert compute_accuracy([score_first_frame(clip) for clip in clips]) >= 85
