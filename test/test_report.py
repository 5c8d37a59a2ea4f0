"""The report's tables, page and failure images, and the merging of several runs."""

import json
import re
import shutil
from base64 import b64decode
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, read_csv, read_json, run_cli, write_video
from layouts import evaluate_dataset

RELEASED = Path(__file__).parent / "released"
LABEL_SHIFTS = (0, 1.5, 3, 3, 6, 6, 30)  # at a width of 640, so they are scored as twice as large
UNSAFE_NAME = "=1+1, <b>é"
CLIP_NAMES = [*(f"clip{index}" for index in range(6)), UNSAFE_NAME]
QUERIES = [[100, 30], [300, 30]]
SHIFT_TRACKER = """
class ShiftTracker:
    def __init__(self, image, pixels): self.pixels = pixels
    def step(self, image): return self.pixels + [[{}, 0], [0, 0]], [True, True]
"""


def write_clip(directory, shift, labels=None):
    """By default the first point's label moves right by `shift`. The last frame has a red patch there."""
    directory.mkdir(parents=True)
    images = np.full((13, 64, 640, 3), 90, np.uint8)
    column = round(100 + shift)
    images[-1, 20:40, column - 10 : column + 10] = (250, 0, 0)
    write_video(directory / "video.avi", images)
    (directory / "labels.json").write_text(json.dumps(labels or {0: QUERIES, 12: [[100 + shift, 30], QUERIES[1]]}))
    return directory


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs of one tracker name. `near` shifts the first point by 3 pixels, and `far` by -40."""
    directory = tmp_path_factory.mktemp("runs")
    for name, shift in zip(CLIP_NAMES, LABEL_SHIFTS, strict=True):
        write_clip(directory / "data" / name, shift)
    tracker = f"{directory / 'plugin.py'}:ShiftTracker"
    for name, shift in (("near", 3), ("far", -40)):
        (directory / "plugin.py").write_text(SHIFT_TRACKER.format(shift))
        evaluate_dataset(directory / "data", directory / name, tracker)
    return SimpleNamespace(directory=directory, near=directory / "near", far=directory / "far", tracker=tracker)


def run_report(output_directory, *paths):
    """Run `stir report`, which must succeed, and return its console output, results and page."""
    result = run_cli("report", *paths, "--out", output_directory)
    assert result.status == 0, result.err
    return SimpleNamespace(
        directory=output_directory,
        stdout=result.out,
        stderr=result.err,
        results=read_json(output_directory / "results.json"),
        page=(output_directory / "report.html").read_text(),
    )


def write_edited_results(run_directory, path, edit_results):
    results = read_json(run_directory / "results.json")
    edit_results(results)
    path.write_text(json.dumps(results))
    return path


def read_control_rows(run_directory):
    return {row["clip"]: row for row in read_csv(run_directory / "clips.csv") if row["name"] == "control"}


def read_failure_images(runs):
    return read_json(runs.near / "pictures.json")["trackers"][runs.tracker]


def test_clip_table_has_the_scores_of_each_clip(runs):
    rows = read_control_rows(runs.near)
    assert [float(rows[name]["accuracy"]) for name in CLIP_NAMES[:6]] == [100, 90, 80, 80, 70, 70]


def test_clip_table_escapes_a_name_that_is_a_spreadsheet_formula(runs):
    assert read_control_rows(runs.near)[f"'{UNSAFE_NAME}"]["false_measured"] == "50.0"


def test_difference_table_has_the_comparison(runs):
    (row,) = [row for row in read_csv(runs.far / "differences.csv") if row["metric"] == "accuracy"]
    assert (row["first"], row["better"], row["wins"]) == ("control", "control", "6")
    assert float(row["mean"]) == pytest.approx(190 / 7)
    assert float(row["low"]) < float(row["mean"])


def test_page_sorts_clips_by_the_lead_of_the_best_method(runs):
    page = (runs.near / "report.html").read_text()
    leads = re.findall(r"<td>(clip\d)</td>.*?>([-.\d]+)</td>\s*</tr>", page, re.DOTALL)
    assert (leads[0], leads[-1]) == (("clip0", "-20.00"), ("clip3", "20.00"))


def test_false_measured_is_pooled_over_clips_and_shown(runs):
    assert read_json(runs.near / "results.json")["trackers"]["control"]["false_measured"] == pytest.approx(100 / 14)
    assert 'id="false_measured"' in (runs.near / "report.html").read_text()


def test_false_measured_excludes_its_threshold_and_hidden_points(tmp_path):
    clip = write_clip(tmp_path / "clip", 0, {0: [[100, 30]] * 4, 12: [[116, 30], [116.5, 30], None, [100, 30]]})
    assert evaluate_dataset(clip, tmp_path)["trackers"]["control"]["false_measured"] == 25


def test_failure_images_are_sorted_worst_first(runs):
    images = read_failure_images(runs)
    assert [point["error"] for point in images["points"]] == [54, 6, 6, 6, 3]
    assert [images["points"][0][name] for name in ("clip", "point", "frame", "measured")] == [UNSAFE_NAME, 0, 12, True]
    assert images["clips"][0]["clip"] == UNSAFE_NAME


def test_worst_point_image_shows_the_prediction_on_the_labelled_frame(runs):
    jpeg = b64decode(read_failure_images(runs)["points"][0]["picture"])
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR).astype(int)
    redness = image[..., 2] - image[..., 0]
    patch_columns = np.nonzero(redness > 150)[1]
    prediction_columns = np.nonzero(redness < -150)[1]
    assert image.shape[1] / 2 < prediction_columns.min() < patch_columns.min()


def test_failure_images_are_in_the_page_but_not_in_the_results(runs):
    encoded_image = read_failure_images(runs)["points"][0]["picture"]
    assert encoded_image in (runs.near / "report.html").read_text()
    assert encoded_image not in (runs.near / "results.json").read_text()


@pytest.fixture(scope="module")
def merged(runs, tmp_path_factory):
    return run_report(tmp_path_factory.mktemp("merged"), runs.directory)


def test_different_results_of_one_name_get_their_run_names(runs, merged):
    assert set(merged.results["trackers"]) == {f"{runs.tracker} [near]", f"{runs.tracker} [far]", "control"}
    assert "2 different runs are named" in merged.stderr


@pytest.mark.parametrize("run_name", ["near", "far"])
def test_merge_keeps_the_scores_of_each_run(run_name, runs, merged):
    original = read_json(runs.directory / run_name / "results.json")
    name = f"{runs.tracker} [{run_name}]"
    assert merged.results["trackers"][name] == original["trackers"][runs.tracker]
    assert merged.results["clips"]["clip1"]["trackers"][name] == original["clips"]["clip1"]["trackers"][runs.tracker]


def test_merge_compares_methods_across_runs(runs, merged):
    conclusion = f"{runs.tracker} [near] is better than {runs.tracker} [far]."
    assert conclusion in merged.stdout
    assert merged.page.index(conclusion) < merged.page.index("<table")


def test_merged_page_has_the_failure_images_of_both_runs(merged):
    assert merged.page.count("Worst points of") == 2


def test_page_warns_about_hardware_only_for_published_results(merged):
    assert "other data and other hardware" in merged.page
    assert "different machines" not in merged.page


def test_page_escapes_clip_names(merged):
    assert "<b>é" not in merged.page


def test_internal_links_of_the_page_resolve(merged):
    assert set(re.findall('href="#([^"]*)', merged.page)) <= set(re.findall('id="([^"]*)', merged.page))


def test_merging_a_merged_report_changes_no_score(merged, tmp_path):
    report = run_report(tmp_path, merged.directory, merged.directory / "results.json")
    assert report.results["trackers"] == merged.results["trackers"]


@pytest.fixture(scope="module")
def mixed_report(runs, tmp_path_factory):
    """The merge of `near`, a copy of it, and `far` on other hardware beside the images of `near`."""

    def replace_hardware(results):
        results["hardware"]["trackers"] = dict.fromkeys(results["trackers"], "Other CPU, 1 cores")

    directory = tmp_path_factory.mktemp("mixed")
    copy = shutil.copy(runs.near / "results.json", directory / "copy.json")
    shutil.copy(runs.near / "pictures.json", directory)
    edited = write_edited_results(runs.far, directory / "edited.json", replace_hardware)
    return run_report(directory / "out", runs.near, copy, edited)


def test_latency_from_other_hardware_is_marked(mixed_report):
    assert "different machines" in mixed_report.page
    assert "(2) Latency was measured on Other CPU" in mixed_report.page


def test_copy_of_a_run_is_merged_once(mixed_report):
    assert len(mixed_report.results["trackers"]) == 3


def test_failure_images_of_another_run_are_ignored(mixed_report):
    assert mixed_report.page.count("Worst points of") == 1


@pytest.mark.parametrize(
    ("edit_results", "message"),
    [
        (lambda results: results["settings"].update(dataset="STIR"), "STIR and labelled clips"),
        (lambda results: results["clips"].pop("clip2"), "clip2"),
        (lambda results: results["clips"]["clip1"].update(native_pixels=True), "native pixels"),
        (lambda results: results["clips"]["clip1"]["trackers"]["control"].update(accuracy=1), "labels or rules differ"),
        (lambda results: results["trackers"]["control"].update(accuracy="good"), "not a number"),
        (lambda results: results.pop("trackers"), "is not the results.json"),
        (lambda results: results.update(schema_version=2), "upgrade"),
    ],
)
def test_incompatible_or_invalid_results_are_rejected(edit_results, message, runs, tmp_path):
    edited = write_edited_results(runs.far, tmp_path / "edited.json", edit_results)
    assert_cli_error(run_cli("report", runs.near, edited, "--out", tmp_path / "out"), message)
    assert not (tmp_path / "out").exists()


def test_runs_with_edited_labels_are_rejected(tmp_path):
    for name, shift in (("before", 5), ("after", 5.5)):
        evaluate_dataset(write_clip(tmp_path / name / "clip", shift), tmp_path / name)
    assert_cli_error(
        run_cli("report", tmp_path / "before", tmp_path / "after", "--out", tmp_path), "labels of clip differ"
    )


def test_report_does_not_overwrite_its_input(runs):
    assert_cli_error(run_cli("report", runs.near, "--out", runs.near), "overwritten")


def test_directory_without_results_is_rejected(tmp_path):
    assert_cli_error(run_cli("report", tmp_path), "contains no results.json")


@pytest.mark.parametrize("command", ["report", "evaluate"])
def test_foreign_clip_table_is_not_overwritten(command, runs, tmp_path):
    (tmp_path / "clips.csv").write_text("my list of clips")
    assert_cli_error(
        run_cli(command, runs.near if command == "report" else "synthetic", "--out", tmp_path), "clips.csv"
    )


def test_results_of_earlier_releases_merge_with_current_ones(tmp_path):
    evaluate_dataset(RELEASED / "ba19887" / "labelled_bag", tmp_path / "current")
    report = run_report(tmp_path / "out", RELEASED / "ba19887", RELEASED / "2cfad9d", tmp_path / "current")
    accuracies = {name: round(scores["accuracy"]) for name, scores in report.results["trackers"].items()}
    assert accuracies == {"tether": 97, "csrt": 63, "control": 13}
    assert "release 0.1.0" in report.stderr
    assert "Too few clips" in report.stdout


def test_official_prediction_files_of_487_clips_are_compared(data, tmp_path):
    directory = data / "stir-scores"
    end_file = directory / "STIR_Origin_GT_2D_end_points.json"
    for name in ("CSRT", "RAFT"):
        run_cli("score", directory / f"positions_all{name}.json", end_file, "--out", tmp_path / name)
    report = run_report(tmp_path / "both", tmp_path)
    assert "positions_allCSRT is better than control" in report.stdout
    assert "MFT (published)" in report.page
    assert len(read_csv(tmp_path / "both" / "clips.csv")) == 3 * 487
