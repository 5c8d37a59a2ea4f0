"""Test data has no labels, and still yields the challenge's prediction files."""

import json
import shutil
from types import SimpleNamespace

import cv2
import external_tracker_stubs
import numpy as np
import pytest
from helpers import assert_cli_error, read_json, run_cli
from layouts import SIZE, SMALL_SIZE, evaluate_dataset, read_strict_json, render_scene, write_stir, write_stir_2026

from stir_tracking import StirError
from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.settings import EvaluationSettings

FAST_FLAGS = ("--width", 256)
UNLABELLED_METRICS = {"measured", "dropped", "latency_ms"}
STEP_TRACKER = """
class StepTracker:
    def __init__(self, image, pixels): self.pixels, self.steps = pixels, 0
    def step(self, image):
        self.steps += 1
        {}
        return self.pixels + [self.steps, 0], [True] * len(self.pixels)
"""


def write_step_tracker(directory, statement=""):
    """Return the name of a plug-in that runs `statement`, and moves its points one pixel right, in each step."""
    (directory / "plugin.py").write_text(STEP_TRACKER.format(statement))
    return f"{directory / 'plugin.py'}:StepTracker"


def read_predicted_frames(output_directory, tracker_pattern, file_type="mono", clip="seq"):
    (path,) = output_directory.glob(f"results/{file_type}/{tracker_pattern}/preds.json")
    return read_strict_json(path)[clip]


def remove_files(root, pattern):
    for path in list(root.glob(pattern)):
        path.unlink()


def write_test_data_2026(directory, size):
    """Write a sequence with queries and no annotations, and return the annotation record of frame 0."""
    write_stir_2026(directory, 3, size=size)
    record = read_json(directory / "annotations.json")["0/0"]
    queries = {"0/1": {"left_x": [1], "left_y": [1]}, "0/0": {name: record[name] for name in ("left_x", "left_y")}}
    (directory / "queries.json").write_text(json.dumps(queries))
    (directory / "annotations.json").unlink()
    return record


@pytest.fixture
def sequence_2026(tmp_path):
    write_test_data_2026(tmp_path / "data" / "seq", SMALL_SIZE)
    return tmp_path / "data" / "seq"


@pytest.fixture
def root_2025(tmp_path):
    write_stir(tmp_path / "data", "01", 3, size=SMALL_SIZE)
    return tmp_path / "data"


@pytest.fixture(scope="module")
def submission_2025(stir_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("submission")
    root = shutil.copytree(stir_root / "01", directory / "01")
    remove_files(root, "**/*icgend*")
    remove_files(root, "right/**/*.png")
    result = run_cli("evaluate", root, "--out", directory / "out", *FAST_FLAGS)
    assert (result.status, result.err) == (0, "")
    return SimpleNamespace(root=root, output_directory=directory / "out", stdout=result.out)


def test_2025_test_data_is_tracked_but_not_scored(submission_2025):
    results = read_strict_json(submission_2025.output_directory / "results.json")
    assert set(results["trackers"]["tether"]) == UNLABELLED_METRICS
    assert [results[name] for name in ("differences", "accuracy_gate", "failures")] == [[], {}, []]


def test_missing_labels_are_reported(submission_2025):
    assert "lack of labels: 1 of 1 clip" in submission_2025.stdout
    assert "no labels to score against" in (submission_2025.output_directory / "report.html").read_text()


@pytest.mark.parametrize(("stem", "space"), [("positions_alltether", "2d"), ("positions3d_alltether", "3d")])
def test_2025_prediction_file_scores_against_the_withheld_labels(stem, space, submission_2025, stir_root, tmp_path):
    path = submission_2025.output_directory / f"{stem}.json"
    assert list(read_strict_json(path)) == [str(submission_2025.root / "left" / "seq00")]
    assert run_cli("score", path, stir_root / "01", "--out", tmp_path).status == 0
    assert read_json(tmp_path / "results.json")["trackers"][stem][f"delta_avg_{space}"] >= 95


def test_scoring_against_2025_test_data_is_rejected(submission_2025, tmp_path):
    path = submission_2025.output_directory / "positions_alltether.json"
    assert_cli_error(run_cli("score", path, submission_2025.root, "--out", tmp_path), "no labels")


def test_masks_command_accepts_test_data(submission_2025):
    assert run_cli("masks", submission_2025.root).out == "Wrote 0 masks\n"


@pytest.mark.parametrize(
    ("missing_files", "expected_metrics", "note"),
    [
        ("**/icgendseg.png", set(), "stir masks"),
        ("**/*_icgend.png", {"delta_avg_2d"}, "2D only"),
        ("right/**/*seg.png", {"delta_avg_2d"}, "2D only"),
    ],
)
def test_2025_clip_is_scored_on_its_available_labels(missing_files, expected_metrics, note, root_2025, tmp_path):
    shutil.copytree(root_2025 / "01", root_2025 / "02")
    remove_files(root_2025 / "01", missing_files)
    results = evaluate_dataset(root_2025, tmp_path / "out")
    partial, complete = (results["clips"][f"{name}/left/seq00"]["trackers"]["control"] for name in ("01", "02"))
    assert {name for name in partial if "avg" in name} == expected_metrics
    assert note in results["notes"][0]["reason"]
    assert results["trackers"]["control"]["delta_avg_3d"] == complete["delta_avg_3d"]
    positions = read_strict_json(tmp_path / "out" / "positions3d_allcontrol.json")
    assert [np.shape(points) for points in positions.values()] == [(4, 3), (4, 3)]


def test_clip_with_an_empty_end_mask_converts_to_a_bag_of_test_data(root_2025, tmp_path):
    cv2.imwrite(str(next(root_2025.glob("01/left/**/icgendseg.png"))), np.zeros(SMALL_SIZE[::-1], np.uint8))
    assert run_cli("convert", root_2025, "--out", tmp_path / "bags").status == 0
    results = evaluate_dataset(tmp_path / "bags", tmp_path / "out", write_step_tracker(tmp_path))
    assert results["clips"]["01/left/seq00"]["no_answers"]
    assert not results["failures"]
    tracked, control = (
        read_strict_json(next(tmp_path.glob(f"out/positions_all*{name}.json")))["01/left/seq00"]
        for name in ("StepTracker", "control")
    )
    assert np.subtract(tracked, control).tolist() == [[13, 0]] * 4


def test_point_file_named_queries_does_not_hide_a_dataset(root_2025):
    (root_2025 / "queries.json").write_text("[[9, 9]]")
    assert open_dataset(root_2025, EvaluationSettings()).format_name == "STIR"


@pytest.fixture(scope="module")
def submission_2026(tmp_path_factory):
    directory = tmp_path_factory.mktemp("submission")
    write_test_data_2026(directory / "data" / "seq", SIZE)
    results = evaluate_dataset(directory / "data", directory / "out", "tether", *FAST_FLAGS)
    return SimpleNamespace(
        root=directory / "data", output_directory=directory / "out", scores=results["trackers"]["tether"]
    )


def test_2026_test_data_is_tracked_but_not_scored(submission_2026):
    assert set(submission_2026.scores) == UNLABELLED_METRICS


@pytest.mark.parametrize(("file_type", "field", "tolerance"), [("mono", "pixels", 1.5), ("stereo", "positions", 0.004)])
def test_2026_prediction_file_has_every_frame(file_type, field, tolerance, submission_2026):
    frames = read_predicted_frames(submission_2026.output_directory, "tether", file_type)
    assert list(frames) == [str(index) for index in range(14)]
    for frame, truth in zip(frames.values(), render_scene(3, 14, SIZE)[2], strict=True):
        assert frame["coords"] == pytest.approx(getattr(truth, field), abs=tolerance)


def test_2026_latency_counts_from_frame_11(submission_2026):
    frames = read_predicted_frames(submission_2026.output_directory, "tether")
    latencies = [frames[key]["latency_ms"] for key in ("11", "12", "13")]
    assert submission_2026.scores["latency_ms"]["p95"] == pytest.approx(np.percentile(latencies, 95))


def test_scoring_against_2026_test_data_is_rejected(submission_2026, tmp_path):
    path = submission_2026.output_directory / "results/mono/tether/preds.json"
    assert_cli_error(run_cli("score", path, submission_2026.root, "--out", tmp_path), "no labels")


def test_test_data_is_not_converted_to_surgwmbench(sequence_2026, tmp_path):
    assert "no labels" in run_cli("convert", sequence_2026, "--to", "surgwmbench", "--out", tmp_path / "out").err


def test_skipped_frames_of_a_2026_bag_repeat_the_last_prediction(sequence_2026, tmp_path):
    assert run_cli("convert", sequence_2026, "--out", tmp_path / "bags").status == 0
    evaluate_dataset(tmp_path / "bags", tmp_path / "out", write_step_tracker(tmp_path), "--skip", 5)
    frames = read_predicted_frames(tmp_path / "out", "*StepTracker*")
    columns = np.array([frame["coords"][0][0] for frame in frames.values()])
    assert columns - columns[0] == pytest.approx([0] * 5 + [1] * 5 + [2] * 3 + [3])


def test_frames_after_a_crash_are_written_as_finite_misses(sequence_2026, tmp_path):
    tracker = write_step_tracker(tmp_path, "assert self.steps < 9")
    assert run_cli("evaluate", sequence_2026, "--tracker", tracker, "--out", tmp_path / "out").status == 1
    frames = read_predicted_frames(tmp_path / "out", "*StepTracker*")
    assert len(frames) == 14
    assert frames["13"] == {"coords": [[-1640, -1640]] * 4, "visibilities": [True] * 4, "latency_ms": 1e6}


def test_point_without_depth_is_written_as_hidden_at_the_origin(sequence_2026, tmp_path):
    shutil.copy(sequence_2026 / "left.mp4", sequence_2026 / "right.mp4")
    evaluate_dataset(sequence_2026, tmp_path / "out", "tether", *FAST_FLAGS)
    last_frame = read_predicted_frames(tmp_path / "out", "tether", "stereo")["13"]
    assert (last_frame["coords"], last_frame["visibilities"]) == ([[0, 0, 0]] * 4, [False] * 4)


@pytest.fixture(scope="module")
def partly_labelled_run(tmp_path_factory):
    """An evaluation of one sequence without annotations, and one with annotations on frame 13 only.

    The control's error is 5 native pixels, within three of the five thresholds. Scaled to 1280, it is within one.
    """
    directory = tmp_path_factory.mktemp("partly_labelled")
    root = directory / "data"
    record = write_test_data_2026(root / "seq", SMALL_SIZE)
    shutil.copytree(root / "seq", root / "labelled")
    shifted_record = record | {"left_x": [x + 5 for x in record["left_x"]]}
    (root / "labelled" / "annotations.json").write_text(json.dumps({"13/0": shifted_record}))
    evaluate_dataset(root, directory / "out")
    return SimpleNamespace(root=root, output_directory=directory / "out")


@pytest.mark.parametrize("is_bag", [False, True], ids=["directory", "bag"])
def test_partly_labelled_2026_data_is_scored_in_native_pixels(is_bag, partly_labelled_run, tmp_path):
    output_directory = partly_labelled_run.output_directory
    if is_bag:
        output_directory = tmp_path / "out"
        run_cli("convert", partly_labelled_run.root, "--out", tmp_path / "bags")
        evaluate_dataset(tmp_path / "bags", output_directory)
    scores = read_json(output_directory / "results.json")["trackers"]["control"]
    assert (scores["accuracy"], scores["jaccard"]) == (60, 60)
    for clip in ("labelled", "seq"):
        assert len(read_predicted_frames(output_directory, "control", clip=clip)) == 14


@pytest.fixture
def root_without_queries(partly_labelled_run, tmp_path):
    root = shutil.copytree(partly_labelled_run.root, tmp_path / "data")
    (root / "labelled" / "queries.json").unlink()
    return root


def test_2026_clip_without_queries_cannot_be_opened(root_without_queries):
    (entry,) = open_dataset(root_without_queries / "labelled", EvaluationSettings()).entries
    with pytest.raises(StirError, match=r"queries\.json"):
        entry.open()


def test_2026_clip_without_queries_can_be_scored(partly_labelled_run, root_without_queries, tmp_path):
    path = partly_labelled_run.output_directory / "results/mono/control/preds.json"
    assert run_cli("score", path, root_without_queries, "--out", tmp_path).status == 0
    results = read_json(tmp_path / "results.json")
    assert results["trackers"]["preds"]["accuracy"] == 60
    assert not results["failures"]


@pytest.mark.parametrize(
    ("queries", "message"),
    [
        ({"0/0": {"left_x": [9, 9], "left_y": [9]}}, "equal length"),
        ({"0/0": {"left_x": [float("inf")], "left_y": [9]}}, "coordinates for every point"),
        ({"0/0": {"left_x": [900], "left_y": [700]}}, "another size"),
        ([[9, 9]], "FRAME/INSTANCE"),
        ({"0/0": {"left_x": [9], "left_y": [9]}, "00/0": {"left_x": [8], "left_y": [9]}}, "frame 0 twice"),
    ],
)
def test_invalid_2026_queries_are_rejected(queries, message, sequence_2026):
    (sequence_2026 / "queries.json").write_text(json.dumps(queries))
    (entry,) = open_dataset(sequence_2026, EvaluationSettings()).entries
    with pytest.raises(StirError, match=message):
        entry.open()


@pytest.fixture(scope="module")
def windowed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("windowed")
    write_stir_2026(directory / "seq", 3)
    with pytest.MonkeyPatch.context() as monkeypatch:
        name = external_tracker_stubs.install_windowed_tracker(monkeypatch, directory)
        results = evaluate_dataset(directory / "seq", directory / "out", name)
    return SimpleNamespace(output_directory=directory / "out", scores=results["trackers"][name])


def test_windowed_prediction_is_scored_on_its_own_frame(windowed_run):
    assert windowed_run.scores["accuracy_4"] == 100


def test_windowed_latency_includes_the_wait_for_later_frames(windowed_run):
    assert read_predicted_frames(windowed_run.output_directory, "cotracker*")["1"]["latency_ms"] > 12 * 40


def test_report_names_a_non_commercial_licence(windowed_run):
    assert "non-commercial" in (windowed_run.output_directory / "report.html").read_text()


def test_windowed_tracker_predicts_the_frames_before_an_input_error(tmp_path, monkeypatch):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for index, frame in enumerate(render_scene(3, 14, SMALL_SIZE)[1][:6]):
            bag.write_image("/camera/image_raw", frame.left if index < 3 else frame.left[:128], 1 + frame.stamp)
    name = external_tracker_stubs.install_windowed_tracker(monkeypatch, tmp_path)
    assert "size changes" in run_cli("evaluate", tmp_path / "bag", "--tracker", name, "--out", tmp_path).err
    results = read_json(tmp_path / "results.json")
    assert results["trackers"][name]["measured"] == 100
    assert not any(failure["crashed"] for failure in results["failures"])
