"""`stir evaluate` with failing methods, changing files, invalid labels and locked output directories."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_cli_error, read_json, run_cli, write_video

import stir_tracking
from stir_tracking.forecasting.mixers import HistoryMixer
from stir_tracking.utils.output_directory import lock_output_directory

PLUGIN_TEMPLATE = """
import sys, time
import numpy as np

class Custom:
    def __init__(self, image, pixels):
        self.pixels = pixels
        self.visible = np.ones(len(pixels))
        self.step_count = 0

    def step(self, image):
        self.step_count += 1
        if self.step_count > 1:
            {}
        return self.pixels, self.visible
"""
QUERIES = [[40, 40], [90, 60]]


def write_clip(directory, labels=None):
    """Write four frames of a static 160x128 scene."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    image = rng.integers(40, 200, (32, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    write_video(directory / "video.avi", [image + rng.integers(0, 3, image.shape, np.uint8) for _ in range(4)])
    (directory / "labels.json").write_text(json.dumps(labels or {0: QUERIES, 1: QUERIES, 3: QUERIES}))
    return directory


@pytest.fixture
def run_evaluate(tmp_path):
    """Return a function that runs the command. Its result also has `results`, and the first method's `metrics`."""

    def run_command(*flags, root=tmp_path / "clip"):
        if not root.exists():
            write_clip(root)
        result = run_cli("evaluate", root, "--out", tmp_path / "out", *flags)
        result.results = read_json(tmp_path / "out" / "results.json")
        result.metrics = next(iter((result.results["trackers"] or result.results["forecasters"]).values()))
        return result

    return run_command


def write_plugin(directory, line):
    """Write a plug-in that executes `line` from its second step on, and return the flag that selects it."""
    (directory / "custom.py").write_text(PLUGIN_TEMPLATE.format(line))
    return "--tracker", f"{directory / 'custom.py'}:Custom"


@pytest.mark.parametrize(
    "line",
    [
        "1 / 0",
        "sys.exit(0)",
        "return None",
        "return 'no', 'no'",
        "return self.pixels[:1], self.visible[:1]",
        "return self.pixels * np.nan, self.visible",
        "return self.pixels * 1e30, self.visible",
        "return self.pixels, self.visible * np.nan",
    ],
)
def test_plugin_exception_or_invalid_output_fails_the_run(line, run_evaluate, tmp_path):
    result = run_evaluate(*write_plugin(tmp_path, line))
    assert result.status == 1
    assert "the run failed" in result.err.splitlines()[-1]
    assert [result.metrics[name] for name in ("accuracy", "measured", "dropped", "failed_clips")] == [50, 50, 50, 1]
    assert result.results["trackers"]["control"]["accuracy"] == 100
    assert list(result.results["accuracy_gate"].values()) == [False, True]


def test_nan_for_an_occluded_point_counts_as_a_miss(run_evaluate, tmp_path):
    result = run_evaluate(*write_plugin(tmp_path, "return self.pixels * [[1], [np.nan]], [True, False]"))
    assert result.status == 0
    assert result.metrics["accuracy"] == 75


def test_plugin_crash_on_stir_is_a_miss_in_metrics_and_prediction_files(run_evaluate, stir_root, tmp_path):
    metrics = run_evaluate(*write_plugin(tmp_path, "1 / 0"), "--segments", "--skip", 5, root=stir_root / "01").metrics
    assert [metrics[name] for name in ("endpoint_error_2d", "endpoint_error_3d", "chamfer_2d")] == [1640, 1000, 3280]
    (file,) = (tmp_path / "out").glob("positions_all*Custom*.json")
    assert list(read_json(file).values()) == [[[-1640, -1640]] * 4]


@pytest.fixture
def write_shifting_plugin(tmp_path, monkeypatch):
    """Return a function that writes an importable plug-in, which imports a helper module."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "custom_helper.py").write_text("")
    template = "import custom_helper" + PLUGIN_TEMPLATE
    yield lambda shift: (tmp_path / "custom.py").write_text(template.format(f"self.pixels += {shift}"))
    for name in ("custom", "custom_helper"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["{}/custom.py:Custom", "custom:Custom"])
def test_changed_plugin_is_reloaded(name, write_shifting_plugin, run_evaluate, tmp_path):
    for shift, expected_accuracy in ((0, 100), (9, 50)):
        write_shifting_plugin(shift)
        assert run_evaluate("--tracker", name.format(tmp_path)).metrics["accuracy"] == expected_accuracy


def test_changed_plugin_dependency_is_rejected(write_shifting_plugin, run_evaluate, tmp_path):
    write_shifting_plugin(0)
    assert run_evaluate("--tracker", "custom:Custom").status == 0
    (tmp_path / "custom_helper.py").write_text("changed = True")
    assert_cli_error(run_evaluate("--tracker", "custom:Custom"), "custom_helper.py changed")


def transform_weights(path, transform):
    """Rewrite the file in place and restore its mtime, as `cp -p` or an archive would."""
    content = torch.load(path, weights_only=True)
    stat = path.stat()
    for tensor in content.get("weights", content).values():
        tensor.copy_(transform(tensor))
    with path.open("wb") as file:
        torch.save(content, file)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def test_changed_weights_are_reloaded(run_evaluate, tmp_path):
    weights = Path(shutil.copy(Path(stir_tracking.__file__).parent / "tracking" / "tether" / "matcher.pt", tmp_path))
    transform_weights(weights, torch.clone)
    flags = "--weights", weights, "--width", 160
    assert run_evaluate(*flags).metrics["jaccard"] > 90
    transform_weights(weights, torch.zeros_like)
    assert run_evaluate(*flags).metrics["jaccard"] < 10


def test_forecaster_with_nan_weights_fails_the_run(run_evaluate, surgwmbench_root, tmp_path):
    weights = Path(shutil.copy(HistoryMixer.bundled_weights_path, tmp_path))
    transform_weights(weights, torch.clone)
    assert run_evaluate("--forecaster", weights, root=surgwmbench_root).metrics["ade_5"] < 99
    transform_weights(weights, lambda tensor: tensor * np.nan)
    result = run_evaluate("--forecaster", weights, root=surgwmbench_root)
    assert result.status == 1
    assert "NaN" in result.err
    assert result.metrics["ade_5"] == pytest.approx(np.hypot(640, 512))
    assert result.metrics["pdr_noise"] is None


def test_forecast_rejects_nan_weights(tmp_path):
    weights = Path(shutil.copy(HistoryMixer.bundled_weights_path, tmp_path))
    transform_weights(weights, lambda tensor: tensor * np.nan)
    (tmp_path / "t.csv").write_text("id,frame,u,v\n0,0,1,1\n0,1,9,1\n")
    assert_cli_error(run_cli("forecast", tmp_path / "t.csv", "--horizon", 2, "--forecaster", weights), "NaN")


def test_labels_outside_the_image_are_not_scored_in_a_directory_or_a_bag(run_evaluate, tmp_path):
    labels = {0: [[40, 40], [158, 60], [500, 60]], 3: [[40, 40], [161, 60], [159, 60]], 2: [[40, -9], None, None]}
    write_clip(tmp_path / "clip", labels)
    run_cli("convert", tmp_path / "clip", "--out", tmp_path / "bags")
    for root in (tmp_path / "clip", tmp_path / "bags"):
        result = run_evaluate("--tracker", "control", root=root)
        assert [result.metrics[name] for name in ("accuracy", "jaccard", "occlusion_accuracy")] == [100, 50, 50]
        assert result.results["clips"]["clip"]["labels_outside"] == 4
        assert "outside the image: 4" in result.err


def test_labels_for_another_image_size_are_reported(tmp_path):
    root = write_clip(tmp_path / "large", {0: [[900, 700]], 3: [[900, 700]]})
    assert "outside its 160x128" in run_cli("evaluate", root, "--tracker", "control", "--out", tmp_path / "out").err


def test_anchor_outside_the_image_is_not_scored(run_evaluate, surgwmbench_root, tmp_path):
    root = shutil.copytree(surgwmbench_root, tmp_path / "data", copy_function=os.link)
    for path in root.glob("clips/*/*/annotation.json"):
        content = read_json(path)
        for index, anchor in enumerate(content["human_anchors"]):
            anchor["coord_px"] = [9000, 9] if index == 9 else [9, 9 + 3 * (index > 4)]
        path.unlink()
        path.write_text(json.dumps(content))
    metrics = run_evaluate("--forecaster", "hold", root=root).metrics
    assert [metrics[name] for name in ("ade_5", "ade_15", "fde_10")] == [3, 3, 3]
    assert "fde_5" not in metrics


def test_run_without_a_readable_clip_fails(run_evaluate, tmp_path):
    (write_clip(tmp_path / "clip") / "video.avi").write_text("not a video")
    result = run_evaluate("--tracker", "control")
    assert result.status == 1
    assert result.metrics["accuracy"] == 0
    assert "no clip" in result.err


def test_score_backs_up_the_report_of_evaluate_and_keeps_its_predictions(run_evaluate, stir_root, tmp_path):
    output_directory = tmp_path / "out"
    run_evaluate("--tracker", "control", "--skip", 13, root=stir_root / "01")
    (output_directory / "notes.txt").write_text("user data")
    assert (output_directory / "positions3d_allcontrol.json").exists()
    expected = {path.name: path.read_bytes() for path in output_directory.glob("[!.]*.*")}
    assert (
        run_cli(
            "score", output_directory / "positions_allcontrol.json", stir_root / "01", "--out", output_directory
        ).status
        == 0
    )
    backups = {path.name: path.read_bytes() for path in output_directory.glob("stir-backup/*/*")}
    assert backups.keys() == {"results.json", "report.html", "clips.csv", "differences.csv"}
    assert {path.name: path.read_bytes() for path in output_directory.glob("[!.]*.*")} | backups == expected
    assert not (output_directory / "report.html").exists()


def test_convert_rejects_a_directory_with_another_dataset(tmp_path):
    for name, status in (("one", 0), ("other", 1)):
        assert run_cli("convert", write_clip(tmp_path / name), "--out", tmp_path / "bags").status == status
    assert [path.name for path in (tmp_path / "bags").glob("[!.]*")] == ["one"]


def test_every_command_rejects_a_locked_output_directory(stir_root, tmp_path):
    (tmp_path / "t.csv").write_text("id,frame,u,v\n0,0,1,1\n")
    with lock_output_directory(tmp_path):
        for command in (
            ["evaluate", "synthetic"],
            ["score", tmp_path / "t.csv", stir_root],
            ["forecast", tmp_path / "t.csv", "--horizon", 1, "--forecaster", "hold"],
            ["convert", "synthetic"],
            ["convert", "synthetic", "--to", "surgwmbench"],
            ["train", "forecaster"],
        ):
            assert_cli_error(run_cli(*command, "--out", tmp_path), "another run")


def test_workers_exit_when_their_parent_is_killed(tmp_path):
    def wait_until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def is_alive(pid):
        try:
            return "zombie" not in Path(f"/proc/{pid}/status").read_text()
        except OSError:
            return False

    flags = write_plugin(tmp_path, f"open('{tmp_path}/busy', 'w'); time.sleep(90)")
    command = "evaluate", write_clip(tmp_path / "clip"), *flags, "--jobs", "2", "--out", tmp_path
    with subprocess.Popen([sys.executable, "-m", "stir_tracking", *command], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until((tmp_path / "busy").exists)
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        finally:
            process.kill()
    assert children
    wait_until(lambda: not any(map(is_alive, children)))
