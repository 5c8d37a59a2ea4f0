"""`stir score` agrees with the official scorers, and only a better prediction raises a file's score."""

import json
import shutil

import numpy as np
import pytest
from helpers import assert_cli_error, read_json, run_cli
from layouts import SMALL_SIZE, write_stir_2026

CLIP_KEY = "1/left/seq0"
NAN = float("nan")
STARTS = [[100, 100], [500, 100], [900, 100]]
ENDS = [[100, 110], [500, 110]]
EXACT = [100, 110]
NEAR = [500, 120]
FAR = [900, 410]
ENDPOINT_METRICS = ("delta_avg_2d", "endpoint_error_2d", "missing_2d")


def run_score(directory, predictions, labels_path, *flags):
    (directory / "preds.json").write_text(json.dumps(predictions))
    return run_cli("score", directory / "preds.json", labels_path, "--out", directory / "out", *flags)


def run_score_2025(directory, predictions, *flags, ends=ENDS, starts=STARTS):
    """Score against label files. A list stands for the points of the clip CLIP_KEY."""
    predictions, ends, starts = (
        content if isinstance(content, dict) else {CLIP_KEY: content} for content in (predictions, ends, starts)
    )
    (directory / "end.json").write_text(json.dumps(ends))
    (directory / "start.json").write_text(json.dumps(starts))
    return run_score(directory, predictions, directory / "end.json", *flags)


def read_scores(directory, name="preds"):
    return read_json(directory / "out" / "results.json")["trackers"][name]


def score_2025(directory, predictions, *flags, **labels):
    result = run_score_2025(directory, predictions, *flags, **labels)
    assert result.status == 0, result.err
    return read_scores(directory)


def score_2026(directory, frames):
    """Score `frames` as the predictions for the sequence DIRECTORY/seq."""
    result = run_score(directory, {"seq": frames}, directory / "seq")
    assert result.status == 0, result.err
    return read_scores(directory)


def test_complete_file_has_the_official_score(tmp_path):
    scores = score_2025(tmp_path, [EXACT, NEAR, FAR])
    assert [scores[name] for name in ENDPOINT_METRICS] == pytest.approx([800 / 15, 170, 0])


@pytest.mark.parametrize("replacement", [[], [[NAN, NAN]], [[None, 5]], [[1e308, -1e308]], [EXACT], [[100.1, 110.2]]])
def test_omitted_invalid_or_duplicate_prediction_is_a_miss(replacement, tmp_path):
    scores = score_2025(tmp_path, [EXACT, NEAR, *replacement])
    assert [scores[name] for name in ENDPOINT_METRICS] == pytest.approx([800 / 15, 550, 1])


def test_extra_predictions_are_rejected(tmp_path):
    assert_cli_error(run_score_2025(tmp_path, [EXACT, NEAR, FAR, [101, 110]]), CLIP_KEY, "4 predictions for 3 queries")


def test_coincident_queries_may_have_equal_predictions(tmp_path):
    assert score_2025(tmp_path, [EXACT, EXACT], starts=[[100, 100], [101, 101]])["delta_avg_2d"] == 100


def test_start_labels_are_required(tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps({CLIP_KEY: ENDS}))
    assert_cli_error(run_score(tmp_path, {CLIP_KEY: [EXACT]}, tmp_path / "labels.json"), "--queries")


def test_start_labels_of_other_clips_are_rejected(tmp_path):
    assert_cli_error(run_score_2025(tmp_path, [EXACT], starts={"2/left/seq0": STARTS}), "lack", CLIP_KEY)


LABELS_3D = {"ends": [[0, 0, 50], [20, 0, 50]], "starts": [[0, 0, 53]]}


def score_3d(directory, predictions):
    (directory / "pixels.json").write_text(json.dumps({CLIP_KEY: STARTS}))
    flags = ("--queries", directory / "pixels.json", "--queries", directory / "start.json")
    return score_2025(directory, predictions, *flags, **LABELS_3D)


@pytest.mark.parametrize("third", [[], [[0, 0, 0]], [[0, 0, 50]]], ids=["omitted", "origin", "duplicate"])
def test_every_2d_query_needs_a_3d_prediction(third, tmp_path):
    scores = score_3d(tmp_path, [*LABELS_3D["ends"], *third])
    assert (scores["delta_avg_3d"], scores["endpoint_error_3d"]) == pytest.approx((200 / 3, 1000 / 3))


def test_3d_control_uses_the_3d_start_labels(tmp_path):
    score_3d(tmp_path, LABELS_3D["ends"])
    assert read_scores(tmp_path, "control")["endpoint_error_3d"] == 3


def test_extra_3d_predictions_get_a_hint_about_2d_start_labels(tmp_path):
    assert_cli_error(run_score_2025(tmp_path, LABELS_3D["ends"], **LABELS_3D), "2D start labels")


@pytest.mark.parametrize(("flags", "expected"), [((), 0), (("--size", 1920, 1080), 50)])
def test_end_label_outside_the_image_is_not_scored(flags, expected, tmp_path):
    ends = [[100, 100], [1500, 100], [-40, 100], [NAN, 0]]
    scores = score_2025(tmp_path, [[1500, 100], [-40, 100]], *flags, ends=ends, starts=[[100, 100], [900, 100]])
    assert scores["delta_avg_2d"] == expected


def test_start_label_outside_the_image_is_rejected(tmp_path):
    assert_cli_error(run_score_2025(tmp_path, [EXACT], starts=[[1500, 100]]), "--size")


def compute_error_interval(directory, clip_count):
    """Return the interval of the endpoint error, where clip i has an error of i pixels."""
    predictions = {f"{index}/left/seq0": [[index, 0]] for index in range(clip_count)}
    labels = {key: [[0, 0]] for key in predictions}
    score_2025(directory, predictions, ends=labels, starts=labels)
    return read_json(directory / "out" / "results.json")["intervals"]["trackers"]["preds"].get("endpoint_error_2d")


def test_nine_clips_have_no_bootstrap_interval(tmp_path):
    assert compute_error_interval(tmp_path, 9) is None


def test_bootstrap_interval_approximates_the_t_interval(tmp_path):
    assert compute_error_interval(tmp_path, 10) == pytest.approx([4.5 - 2.17, 4.5 + 2.17], abs=0.25)


def test_removing_distant_points_from_the_official_file_does_not_raise_its_score(data, tmp_path):
    end_file = data / "stir-scores" / "STIR_Origin_GT_2D_end_points.json"
    ends = {key.split("/", 1)[1]: rows for key, rows in read_json(end_file).items()}
    close_points = {
        key: [row for row in rows if np.linalg.norm(np.subtract(ends[key.split("/", 3)[3]], row), axis=1).min() <= 64]
        for key, rows in read_json(end_file.with_name("positions_allCSRT.json")).items()
    }
    run_score(tmp_path, close_points, end_file)
    assert 52.4 < read_scores(tmp_path)["delta_avg_2d"] <= 52.57
    assert read_scores(tmp_path)["endpoint_error_2d"] > 70.41


def test_official_end_labels_need_their_start_labels(data, tmp_path):
    directory = data / "stir-scores"
    end_file = shutil.copy(directory / "STIR_Origin_GT_2D_end_points.json", tmp_path)
    assert_cli_error(run_cli("score", directory / "positions_allCSRT.json", end_file, "--out", tmp_path), "--queries")


@pytest.fixture
def frames_2026(tmp_path):
    """Predictions for tmp_path/seq that are exact on labelled frame 6, and wrong and slow on labelled frame 13."""
    write_stir_2026(tmp_path / "seq", 3, size=SMALL_SIZE)
    labels = read_json(tmp_path / "seq" / "annotations.json")["6/0"]
    exact = {"coords": np.transpose([labels["left_x"], labels["left_y"]]).tolist(), "visibilities": [True] * 4}
    frames = {index: exact | {"latency_ms": 10} for index in range(13)}
    return frames | {13: exact | {"coords": [[0, 0]] * 4, "latency_ms": 40}}


def test_2026_frames_beyond_the_video_are_ignored(frames_2026, tmp_path):
    scores = score_2026(tmp_path, frames_2026)
    assert (scores["jaccard"], scores["latency_ms"]["mean"]) == pytest.approx((100 / 3, 20))
    extra_frames = {index: frames_2026[0] | {"latency_ms": 1} for index in range(14, 99)}
    assert score_2026(tmp_path, frames_2026 | extra_frames) == scores


@pytest.mark.parametrize("empty_frame", [None, {"coords": [[None, None]] * 4, "visibilities": [None] * 4}])
def test_omitting_a_wrong_2026_frame_improves_no_score(empty_frame, frames_2026, tmp_path):
    scores = score_2026(tmp_path, frames_2026 | {13: empty_frame})
    assert scores["jaccard"] == pytest.approx(100 / 3)
    assert scores["latency_ms"]["mean"] is None


def test_2026_frame_of_the_wrong_shape_is_rejected(frames_2026, tmp_path):
    frames_2026[13]["coords"] = [[0] * 4] * 2
    assert_cli_error(run_score(tmp_path, {"seq": frames_2026}, tmp_path / "seq"), "frame 13")


# Ties, two of which only float32 decides, hidden points, a label outside the image, and missing depth.
EDGE_CASE_LABELS = {
    "left_x": [320, 320, 126.2, 0.3, 700, 320, 320, 320, 320],
    "left_y": [256] * 9,
    "disparity": [40, 40, 40, 0, 40, 40, 40, 80, None],
    "left_visibility": [True] * 5 + [False] + [True] * 3,
    "right_visibility": [True] * 6 + [False] + [True] * 2,
}
EDGE_CASE_PIXELS = [[u, 256] for u in (322, 352, 128.2, 2.3, 703, 320, 320, 400, 320)]
EDGE_CASE_POSITIONS = [[0.002, 0, 0.05], [0, 0.032, 0.05], [-0.019, 0, 0.053], [0, 0, 9], [0.038, 0, 0.05]]
EDGE_CASE_POSITIONS += [[0, 0, 0.05], [0, 0, 0.05], [0, 0, 0], [0, 0, 0.05]]
# From run.py of stir-challenge-2026-metrics at 1bea25f, on these files: at 2, 4, 8, 16 and 32, then the average.
OFFICIAL_SCORES = {
    "": {
        "jaccard": [0.142857, 0.6, 0.6, 0.6, 0.6, 0.508571],
        "accuracy": [0.25, 0.75, 0.75, 0.75, 0.75, 0.65],
        "occlusion_accuracy": 0.777778,
    },
    "_3d": {
        "jaccard": [0.071429, 0.25, 0.25, 0.25, 0.25, 0.214286],
        "accuracy": [0.142857, 0.428571, 0.428571, 0.428571, 0.571429, 0.4],
        "occlusion_accuracy": 0.666667,
    },
}


def build_edge_case_frames(coordinates):
    flags = [True] * 7 + [False, True]
    return {
        index: {"coords": coordinates, "visibilities": flags, "latency_ms": 100.0 - 5 * index} for index in range(15)
    }


@pytest.fixture
def annotations_path(tmp_path):
    """Write EDGE_CASE_LABELS as tmp_path/seq, without videos, and with a baseline that is not horizontal."""
    (directory := tmp_path / "seq").mkdir()
    matrix = [[500, 0, 320], [0, 500, 256], [0, 0, 1]]
    calibration = {
        "K_left": matrix,
        "K_right": matrix,
        "R_left_to_right": np.eye(3).tolist(),
        "t_left_to_right": [-0.004, 0.002, 0],
        "D_left": [0] * 5,
        "D_right": [0] * 5,
    }
    (directory / "calib.json").write_text(json.dumps(calibration))
    (directory / "annotations.json").write_text(json.dumps({"12/0": EDGE_CASE_LABELS, "12/1": {}}))
    return directory / "annotations.json"


@pytest.mark.parametrize(("suffix", "coordinates"), [("", EDGE_CASE_PIXELS), ("_3d", EDGE_CASE_POSITIONS)])
def test_2026_scores_equal_those_of_the_official_scorer(suffix, coordinates, annotations_path, tmp_path):
    scores = score_2026(tmp_path, build_edge_case_frames(coordinates))
    expected = OFFICIAL_SCORES[suffix]
    for name in ("jaccard", "accuracy"):
        values = [scores[f"{name}{threshold}{suffix}"] / 100 for threshold in ("_2", "_4", "_8", "_16", "_32", "")]
        assert values == pytest.approx(expected[name], abs=1e-6)
    assert scores[f"occlusion_accuracy{suffix}"] / 100 == pytest.approx(expected["occlusion_accuracy"], abs=1e-6)
    assert scores["latency_ms"]["p95"] == pytest.approx(44.25)


def test_2026_files_exported_from_a_spreadsheet_score_the_same(annotations_path, tmp_path):
    frames = build_edge_case_frames(EDGE_CASE_PIXELS)
    expected = score_2026(tmp_path, frames)
    text_labels = {name: [str(value).upper() for value in values] for name, values in EDGE_CASE_LABELS.items()}
    annotations_path.write_text(json.dumps({"012/0": text_labels | {"disparity": [1] * 9}}), encoding="utf-8-sig")
    text_frames = {
        f"{index}.0": frame | {"visibilities": list(map(str, frame["visibilities"]))} for index, frame in frames.items()
    }
    assert score_2026(tmp_path, text_frames) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [({"left_visibility": ["unknown"] * 9}, "not true or false"), ({"disparity": [1]}, "length")],
)
def test_invalid_2026_annotations_are_rejected(override, message, annotations_path, tmp_path):
    annotations_path.write_text(json.dumps({"12/0": EDGE_CASE_LABELS | override}))
    result = run_score(tmp_path, {"seq": build_edge_case_frames(EDGE_CASE_PIXELS)}, tmp_path / "seq")
    assert_cli_error(result, "annotations.json, frame 12", message)
