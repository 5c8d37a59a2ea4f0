"""The forecasters that need no frames, `stir forecast`, their training, and SurgWMBench's tasks."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from helpers import assert_cli_error, parse_columns, read_csv, read_json, run_cli
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.forecast import (
    LENGTH_SAMPLERS,
    compute_noisy_error_ratio,
    cut_clips,
    generate_procedural_clips,
    score_forecaster,
)
from stir_tracking import StirError
from stir_tracking.datasets import surgwmbench
from stir_tracking.errors import StirWarning
from stir_tracking.evaluation.running.forecasting import forecast_clip
from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.forecasting.forecasters import HoldForecaster
from stir_tracking.settings import EvaluationSettings
from stir_tracking.training import loop
from stir_tracking.training.forecaster import extract_windows, read_track_windows

FORECASTERS = {name: make_forecaster(name) for name in ("hold", "constant_velocity", "default")}
DEFAULT_FORECASTER = FORECASTERS["default"]
RANDOM_WALK = np.random.default_rng(0).normal(5, 3, (5, 2)).cumsum(0)
ONE_ROW_TABLE = "id,frame,u,v\n0,0,1,1\n"


def run_forecast(directory, table, *flags):
    (directory / "tracks.csv").write_text(table)
    return run_cli("forecast", directory / "tracks.csv", "--out", directory, "--horizon", "2", *flags)


def format_table(*tracks):
    rows = (f"{point},{frame},{u},{v}\n" for point, track in enumerate(tracks) for frame, (u, v) in enumerate(track))
    return "id,frame,u,v\n" + "".join(rows)


@pytest.mark.parametrize(("name", "expected"), [("hold", [[4, 2], [4, 2]]), ("constant_velocity", [[8, 4], [10, 5]])])
def test_analytic_forecaster_skips_missing_rows(name, expected):
    history = np.array([[0, 0], [np.nan] * 2, [4, 2], [np.nan] * 2])
    assert FORECASTERS[name].forecast(history, 2).pixels.tolist() == expected


def test_history_without_known_point_is_rejected():
    with pytest.raises(StirError, match="no known point"):
        DEFAULT_FORECASTER.forecast(np.full((1, 2), np.nan), 2)


@st.composite
def generate_history(draw):
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    row_count = draw(st.integers(1, 9))
    history = rng.normal(0, 30, (row_count, 2)).cumsum(0)
    history[rng.permutation(row_count)[: rng.integers(row_count)]] = np.nan
    return history


@given(st.sampled_from(list(FORECASTERS)), generate_history(), st.integers(1, 40))
def test_forecast_is_finite_and_equivariant_to_rigid_motion(name, history, step_count):
    rotation = np.array([[0.6, 0.8], [-0.8, 0.6]])
    pixels = FORECASTERS[name].forecast(history, step_count, (1920, 1080)).pixels
    transformed = FORECASTERS[name].forecast(history @ rotation + 700, step_count, (1920, 1080)).pixels
    assert pixels.shape == (step_count, 2)
    assert np.isfinite(pixels).all()
    np.testing.assert_allclose(transformed, pixels @ rotation + 700, atol=0.05)


@given(generate_history(), st.integers(1, 40))
def test_default_variance_is_positive_and_non_decreasing(history, step_count):
    variances = DEFAULT_FORECASTER.forecast(history, step_count, (1920, 1080)).variances
    assert variances[0] > 0
    assert (np.diff(variances) >= 0).all()


@pytest.fixture(scope="module")
def procedural_clips():
    return generate_procedural_clips()


def test_default_accuracy_on_noisy_procedural_clips(procedural_clips):
    assert compute_noisy_error_ratio(procedural_clips) < 0.92


def test_default_accuracy_on_procedural_clips(procedural_clips):
    default, constant_velocity = (
        score_forecaster(name, procedural_clips[::20], np.random.default_rng(0))
        for name in ("default", "constant_velocity")
    )
    assert default["ade_5"] < 0.9 * min(constant_velocity["ade_5"], 1)
    assert default["pdr"] < 0.25
    assert 0.94 < default["coverage"] < 0.985


def test_default_accuracy_on_real_tracks(data):
    paths = sorted((data / "motion" / "instrument-2d").glob("*.csv"))
    clips = np.array(list(cut_clips(paths, LENGTH_SAMPLERS["log-uniform"], np.random.default_rng(1))))
    scores = score_forecaster("default", clips, np.random.default_rng(2))
    assert scores["ade_5"] < 0.825
    assert scores["pdr"] < 0.25
    assert 0.92 < scores["coverage"] < 0.98


@pytest.mark.parametrize("missing_rows", [[], [1], [2, 3], [4], [0, 4]])
def test_default_extrapolates_constant_velocity_across_gaps(missing_rows):
    line = np.arange(6.0)[:, None] * [24, -10]
    history = line[:5].copy()
    history[missing_rows] = np.nan
    assert DEFAULT_FORECASTER.forecast(history, 1, (1920, 1080)).pixels == pytest.approx(line[5:], abs=10)


def test_default_is_equivariant_to_resolution():
    small = DEFAULT_FORECASTER.forecast(RANDOM_WALK, 15, (640, 360))
    large = DEFAULT_FORECASTER.forecast(3 * RANDOM_WALK, 15, (1920, 1080))
    assert large.pixels == pytest.approx(3 * small.pixels, abs=0.01)
    assert large.variances == pytest.approx(9 * small.variances, rel=1e-3)


@pytest.mark.filterwarnings("error::stir_tracking.errors.StirWarning")
def test_size_defaults_to_image_size():
    forecast = DEFAULT_FORECASTER.forecast(RANDOM_WALK, 3, images=[np.zeros((48, 64, 3), np.uint8)])
    np.testing.assert_array_equal(forecast.pixels, DEFAULT_FORECASTER.forecast(RANDOM_WALK, 3, (64, 48)).pixels)


def test_unknown_size_warns_and_changes_result():
    with pytest.warns(StirWarning, match="1920x1080 is assumed"):
        pixels = DEFAULT_FORECASTER.forecast(RANDOM_WALK, 3).pixels
    assert abs(pixels - DEFAULT_FORECASTER.forecast(RANDOM_WALK, 3, (64, 48)).pixels).max() > 0.1


def test_command_takes_size_from_flag_then_summary_then_default(tmp_path):
    def get_outputs(*flags):
        result = run_forecast(tmp_path, format_table(RANDOM_WALK, RANDOM_WALK), "--variance", *flags)
        return result.err, (tmp_path / "forecast.csv").read_text()

    _, small_table = get_outputs("--size", 320, 256)
    warning, default_table = get_outputs()
    assert warning.count("1920x1080 is assumed") == 1
    assert default_table != small_table
    (tmp_path / "summary.json").write_text('{"image_size": [320, 256]}')
    assert get_outputs() == ("", small_table)
    assert get_outputs("--size", 1920, 1080) == ("", default_table)


def test_training_takes_size_from_summary(tmp_path):
    pixels = np.arange(40.0).reshape(20, 2)
    (tmp_path / "summary.json").write_text('{"image_size": [320, 256]}')
    (tmp_path / "tracks.csv").write_text(format_table(pixels))
    np.testing.assert_allclose(read_track_windows(tmp_path / "tracks.csv", None, "train", None, 1), [pixels / 320])


def test_each_id_uses_its_own_frame_step(tmp_path):
    table = "My tracks\nID;Frame;U;V\n7;20;2,0;0\n=a;1;0;0\n7;0;0;0\n7;10;1;0\n\n7;40;4;0\n=a;2;0;5\n"
    assert run_forecast(tmp_path, table, "--forecaster", "constant_velocity").status == 0
    rows = read_csv(tmp_path / "forecast.csv")
    assert [row["id"] for row in rows] == ["7", "7", "'=a", "'=a"]
    assert parse_columns(rows, "frame", "u", "v").tolist() == [[50, 5, 0], [60, 6, 0], [3, 0, 10], [4, 0, 15]]


def test_variance_flag_adds_column(tmp_path):
    run_forecast(tmp_path, ONE_ROW_TABLE + "0,1,9,1\n", "--variance")
    assert parse_columns(read_csv(tmp_path / "forecast.csv"), "variance").min() > 0


def test_lost_rows_are_missing_history(tmp_path):
    run_forecast(tmp_path, "frame,id,u,v,state\n0,0,1,1,measured\n1,0,99,99,lost\n", "--forecaster", "hold")
    assert parse_columns(read_csv(tmp_path / "forecast.csv"), "frame", "u").tolist() == [[2, 1], [3, 1]]


@pytest.mark.parametrize(
    ("table", "flags", "fragments"),
    [
        (ONE_ROW_TABLE + "0,0,2,2\n", [], ["line 3", "frame 0"]),
        ("u,v\n1,1\n", [], ["id,frame,u,v"]),
        (ONE_ROW_TABLE, ["--horizon", "99999"], ["10000"]),
        (ONE_ROW_TABLE, ["--forecaster", "best"], ["constant_velocity"]),
        (ONE_ROW_TABLE, ["--forecaster", __file__], ["stir train"]),
        (ONE_ROW_TABLE, ["--forecaster", "warp"], ["needs frames"]),
    ],
    ids=["duplicate frame", "missing columns", "long horizon", "unknown name", "invalid weights", "no frames"],
)
def test_invalid_input_is_one_line_error(table, flags, fragments, tmp_path):
    assert_cli_error(run_forecast(tmp_path, table, *flags), *fragments)


def test_fine_tuning_fits_user_tracks(tmp_path):
    angles = 0.5 * np.arange(200)
    circle = 200 * np.column_stack([np.cos(angles), np.sin(angles)])
    (tmp_path / "tracks.csv").write_text(format_table(circle))
    assert run_cli("train", "forecaster", tmp_path / "tracks.csv", "--steps", 200, "--out", tmp_path).status == 0
    tuned_error, bundled_error = (
        abs(make_forecaster(name).forecast(circle[:5], 15, (1920, 1080)).pixels - circle[5:20]).mean()
        for name in (str(tmp_path / "forecaster.pt"), "default")
    )
    assert tuned_error < 0.3 * bundled_error


@pytest.mark.parametrize("model", ["forecaster", "warp"])
def test_interrupted_training_resumes_identically(model, tmp_path, monkeypatch):
    def save_and_interrupt(path, checkpoint, save=loop.save_checkpoint):
        save(path, checkpoint)
        if len(checkpoint["losses"]) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("stir_tracking.training.forecaster.PROCEDURAL_TRACK_COUNT", 10)
    command = "train", model, "--steps", 4, "--out"
    assert run_cli(*command, tmp_path / "reference").status == 0
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(
        loop, loop.save_checkpoint.__name__, save_and_interrupt
    )  # a restarted run would be interrupted again
    assert run_cli(*command, tmp_path).status == 130
    assert_cli_error(run_cli(*command, tmp_path, "--seed", 1), "other settings")
    assert run_cli(*command, tmp_path).status == 0
    reference, resumed = (torch.load(path / f"{model}.pt")["weights"] for path in (tmp_path / "reference", tmp_path))
    torch.testing.assert_close(resumed, reference, rtol=0, atol=0)
    assert not list(tmp_path.glob("*.checkpoint"))
    assert make_forecaster(str(tmp_path / f"{model}.pt")).needs_images == (model == "warp")


@pytest.mark.parametrize(
    ("row_count", "stride", "window_count"), [(0, 1, 0), (19, 1, 0), (20, 3, 1), (25, 1, 6), (26, 7, 1), (27, 7, 2)]
)
def test_sliding_window_count(row_count, stride, window_count):
    assert len(extract_windows([np.zeros((row_count, 2))], stride)) == window_count


@pytest.mark.parametrize("method", surgwmbench.INTERPOLATIONS)
def test_interpolation_passes_through_anchors(method, surgwmbench_root):
    entry = surgwmbench.find_clips(surgwmbench_root, "test")[0]
    anchors = np.concatenate([labels.pixels for labels in entry.open().labels.values()])
    track = surgwmbench.read_dense_track(entry, method)
    np.testing.assert_array_equal(track[entry.metadata["row"]["sampled_indices"]], anchors)
    assert np.allclose(track[1], (2 * anchors[0] + anchors[1]) / 3) == (method == "linear")


@pytest.mark.parametrize("method", surgwmbench.INTERPOLATIONS)
def test_computed_interpolation_equals_stored_file(method, surgwmbench_root):
    entry = surgwmbench.find_clips(surgwmbench_root, "test")[0]
    stored_track = surgwmbench.read_dense_track(entry, method)
    entry.metadata["row"]["interpolation_files"] = {}
    np.testing.assert_allclose(surgwmbench.read_dense_track(entry, method), stored_track)


def test_surgwmbench_scores_every_task(surgwmbench_root, tmp_path):
    assert run_cli("evaluate", surgwmbench_root, "--out", tmp_path).status == 0
    results = read_json(tmp_path / "results.json")
    paths = sorted(surgwmbench_root.glob("clips/*/*/annotation.json"))
    anchors = np.array([[anchor["coord_px"] for anchor in read_json(path)["human_anchors"]] for path in paths])
    errors = np.linalg.norm(anchors[:, 5:] - anchors[:, 4:5], axis=2)
    hold = results["forecasters"]["hold"]
    assert [hold[name] for name in ("ade_5", "fde_10", "ade_15", "rollout_ade_15")] == pytest.approx(
        [errors[:, :5].mean(), errors[:, 9].mean(), errors.mean(), errors.mean()]
    )
    assert hold["latency_ms"]["p95"] > 0
    assert results["trackers"]["control"]["ade_15"] == pytest.approx(errors.mean())
    assert results["trackers"]["tether"]["ade_5"] < 2
    assert results["forecasters"]["constant_velocity"]["pdr_noise"] > results["forecasters"]["default"]["pdr_noise"]
    assert list(results["groups"]) == ["difficulty unknown"]


def test_perturbations_have_configured_noise_and_mask_rate(surgwmbench_root):
    batches = []

    class RecordingForecaster(HoldForecaster):
        def forecast_pixels(self, histories, *arguments):
            batches.append(histories)
            return super().forecast_pixels(histories, *arguments)

    clip = surgwmbench.find_clips(surgwmbench_root, "test")[0].open()
    for index in range(25):
        forecast_clip(f"clip {index}", clip, RecordingForecaster(), EvaluationSettings(noise=0.005, mask=0.2))
    noisy = np.concatenate([batch[:8] for batch in batches])
    masked = np.concatenate([batch[8:] for batch in batches])
    assert (noisy - np.nanmean(masked, 0)).std((0, 1)) == pytest.approx([0.005 * 640, 0.005 * 512], rel=0.08)
    assert np.isnan(masked).mean() == pytest.approx(0.2, abs=0.04)


def test_zero_noise_and_mask_flags_disable_perturbation(surgwmbench_root, tmp_path):
    run_cli("evaluate", surgwmbench_root, "--forecaster", "hold", "--noise", 0, "--mask", 0, "--out", tmp_path)
    hold = read_json(tmp_path / "results.json")["forecasters"]["hold"]
    assert [hold["noise_ade_5"], hold["mask_ade_5"]] == pytest.approx([hold["ade_5"]] * 2)


@pytest.fixture(scope="module")
def irregular_root(surgwmbench_root, tmp_path_factory):
    """Two clips: one with an escaped character in its file name, and one whose indices contradict its annotation."""
    root = shutil.copytree(surgwmbench_root, tmp_path_factory.mktemp("irregular") / "data")
    manifest_path = root / "manifests" / "test.jsonl"
    renamed_row, invalid_row = map(json.loads, manifest_path.read_text().splitlines()[:2])
    (root / renamed_row["annotation_path"]).rename(root / "a*.json")
    renamed_row |= {"annotation_path": "a\uf021.json", "difficulty": "low"}
    invalid_row["sampled_indices"][3] += 1
    manifest_path.write_text("\n\n".join(map(json.dumps, [renamed_row, invalid_row])))
    return root


def test_irregular_manifest_scores_valid_clip_and_reports_invalid_one(irregular_root, tmp_path):
    result = run_cli("evaluate", irregular_root, "--forecaster", "hold", "--out", tmp_path)
    assert "sampled_indices" in result.err
    assert list(read_json(tmp_path / "results.json")["groups"]) == ["difficulty low"]


def test_frames_flag_scores_predicted_frames(irregular_root, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", None)  # it would download weights
    run_cli("evaluate", irregular_root, "--forecaster", "hold", "--frames", "--out", tmp_path)
    hold = read_json(tmp_path / "results.json")["forecasters"]["hold"]
    assert 10 < hold["psnr"] < 40
    assert 0.1 < hold["ssim"] < 1
    assert hold["lpips"] is None


def test_forecaster_fine_tuned_on_surgwmbench_is_scored(surgwmbench_root, irregular_root, tmp_path):
    flags = "--split", "test", "--interpolation", "pchip", "--steps", 5, "--out", tmp_path
    assert run_cli("train", "forecaster", surgwmbench_root, *flags).status == 0
    run_cli("evaluate", irregular_root, "--forecaster", tmp_path / "forecaster.pt", "--out", tmp_path)
    assert read_json(tmp_path / "results.json")["forecasters"][str(tmp_path / "forecaster.pt")]["ade_5"] > 0
