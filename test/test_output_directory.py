"""A run replaces only its own earlier results, and backs up every other file that it displaces."""

import json
import warnings

import numpy as np
import pytest
from helpers import run_cli, write_images

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.utils.atomic_write import write_text
from stir_tracking.utils.output_directory import MANIFEST, stage_outputs

PATTERNS = ("a.csv", "b.mp4", "results/*/c.json")


def commit_files(output_directory, text, *names, patterns=PATTERNS, inputs=()):
    with stage_outputs(output_directory, "track", patterns, inputs) as staging_directory:
        for name in names:
            write_text(staging_directory / name, text)


def read_tree(output_directory):
    paths = (path for path in output_directory.rglob("*") if path.name != MANIFEST)
    return {str(path.relative_to(output_directory)): path.is_dir() or path.read_text() for path in paths}


def test_rerun_replaces_only_the_files_of_the_previous_run(tmp_path):
    commit_files(tmp_path, "first", "a.csv", "b.mp4", "results/x/c.json")
    commit_files(tmp_path, "unrelated", "weights.pt", patterns=["weights.pt"])
    (tmp_path / "notes.txt").write_text("user data")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        commit_files(tmp_path, "second", "a.csv")
    assert read_tree(tmp_path) == {"a.csv": "second", "weights.pt": "unrelated", "notes.txt": "user data"}


def read_backups(output_directory):
    return sorted((path.name, path.read_text()) for path in output_directory.glob("stir-backup/**/*") if path.is_file())


def test_other_commands_files_move_only_on_a_collision(tmp_path):
    with stage_outputs(tmp_path, "demo", ["b.mp4", "report.html"]) as staging_directory:
        write_text(staging_directory / "b.mp4", "demo")
        write_text(staging_directory / "report.html", "demo")
    with pytest.warns(StirWarning, match="not from this run.*b.mp4"):
        commit_files(tmp_path, "first", "a.csv")
    assert read_tree(tmp_path) == {"a.csv": "first", "b.mp4": "demo", "report.html": "demo"}
    with pytest.warns(StirWarning, match="moved to .*stir-backup.*b.mp4"):
        commit_files(tmp_path, "second", "a.csv", "b.mp4")
    assert read_backups(tmp_path) == [("b.mp4", "demo")]
    assert (tmp_path / "report.html").read_text() == "demo"


def test_unrelated_user_file_is_kept_with_a_warning(tmp_path):
    commit_files(tmp_path, "first", "a.csv")
    (tmp_path / "b.mp4").write_text("user data")
    with pytest.warns(StirWarning, match="not from this run.*b.mp4"):
        commit_files(tmp_path, "second", "a.csv")
    assert read_tree(tmp_path) == {"a.csv": "second", "b.mp4": "user data"}


@pytest.mark.parametrize("name", ["b.mp4", "results/x/c.json"])
@pytest.mark.parametrize(("in_first_run", "in_second_run"), [(True, True), (True, False), (False, True)])
def test_user_content_is_backed_up_every_time(name, in_first_run, in_second_run, tmp_path):
    for text in ("edit 1", "edit 2"):
        commit_files(tmp_path, "first", "a.csv", *([name] if in_first_run else []))
        write_text(tmp_path / name, text)
        with pytest.warns(StirWarning, match=f"moved to .*{name}"):
            commit_files(tmp_path, "second", "a.csv", *([name] if in_second_run else []))
        assert (tmp_path / name).exists() == in_second_run
    assert [text for _, text in read_backups(tmp_path)] == ["edit 1", "edit 2"]


def test_symbolic_link_is_backed_up_and_its_target_is_untouched(tmp_path):
    (tmp_path / "target.csv").write_text("user data")
    (tmp_path / "a.csv").symlink_to(tmp_path / "target.csv")
    with pytest.warns(StirWarning, match="moved to .*a.csv"):
        commit_files(tmp_path, "first", "a.csv")
    assert read_backups(tmp_path) == [("a.csv", "user data")]
    assert (tmp_path / "target.csv").read_text() == "user data"


def test_failed_commit_is_rolled_back(tmp_path):
    commit_files(tmp_path, "first", "a.csv", "b.mp4")
    (tmp_path / "b.mp4").write_text("edited")
    (tmp_path / "results").write_text("a file where a directory is required")
    expected_tree = read_tree(tmp_path)
    expected_manifest = (tmp_path / MANIFEST).read_text()
    with pytest.raises(NotADirectoryError):
        commit_files(tmp_path, "second", "a.csv", "results/x/c.json")
    assert read_tree(tmp_path) == expected_tree
    assert (tmp_path / MANIFEST).read_text() == expected_manifest


def test_input_file_is_neither_removed_nor_overwritten(tmp_path):
    commit_files(tmp_path, "first", "a.csv", "b.mp4")
    with pytest.raises(StirError, match="is an input"):
        commit_files(tmp_path, "second", "a.csv", "b.mp4", inputs=[tmp_path / "b.mp4"])
    assert read_tree(tmp_path) == {"a.csv": "first", "b.mp4": "first"}
    commit_files(tmp_path, "second", "a.csv", inputs=[tmp_path / "b.mp4", None])
    assert read_tree(tmp_path) == {"a.csv": "second", "b.mp4": "first"}


def test_concurrent_run_is_rejected(tmp_path):
    with stage_outputs(tmp_path / "out", "track", PATTERNS) as staging_directory:
        write_text(staging_directory / "a.csv", "first")
        with pytest.raises(StirError, match="another run"):
            commit_files(tmp_path / "out", "second", "b.mp4")
    assert read_tree(tmp_path / "out") == {"a.csv": "first"}


def test_run_without_patterns_writes_no_manifest(tmp_path):
    commit_files(tmp_path, "bag", "bag/metadata.yaml", patterns=())
    assert [path.name for path in tmp_path.rglob("*")] == ["bag", "metadata.yaml"]


def test_failed_run_changes_nothing(tmp_path):
    commit_files(tmp_path, "first", "a.csv", "b.mp4")
    for output_directory in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt), stage_outputs(output_directory, "track", PATTERNS) as staging_directory:
            write_text(staging_directory / "a.csv", "second")
            raise KeyboardInterrupt
    assert read_tree(tmp_path) == {"a.csv": "first", "b.mp4": "first"}


def test_invalid_manifest_never_deletes_files_outside_the_directory(tmp_path):
    commit_files(tmp_path / "out", "same", "a.csv")
    (tmp_path / "a.csv").write_text("same")
    (run,) = json.loads((tmp_path / "out" / MANIFEST).read_text())
    run["files"] = {"../a.csv": run["files"]["a.csv"]}
    for record in (json.dumps([run]), "[1]", "{"):
        (tmp_path / "out" / MANIFEST).write_text(record)
        commit_files(tmp_path / "out", "second", "a.csv")
    assert (tmp_path / "a.csv").exists()


@pytest.fixture
def run_track(tmp_path):
    """Return a function that runs `stir track` into `tmp_path / "out"`."""
    image = np.random.default_rng(0).integers(0, 255, (48, 64, 3), np.uint8)
    arguments = [write_images(tmp_path / "images", [image] * 3), "--tracker", "control", "--out", tmp_path / "out"]
    return lambda *flags: run_cli("track", *arguments, *flags)


@pytest.mark.parametrize("name", ["tracks.csv", "distances.csv", "summary.json", "tracks.partial.csv"])
def test_track_backs_up_a_file_that_the_user_wrote(name, run_track, tmp_path):
    run_track()
    (tmp_path / "out" / name).write_text("user data")
    result = run_track("--distance", 0, 1)
    assert result.status == 0
    assert name in result.err
    assert read_backups(tmp_path / "out") == [(name, "user data")]


def test_rerun_after_a_failure_replaces_the_partial_table(run_track, tmp_path):
    (tmp_path / "images/3.png").write_text("not an image")
    assert run_track().status == 1
    assert (tmp_path / "out/tracks.partial.csv").exists()
    (tmp_path / "images/3.png").unlink()
    assert run_track().err == ""
    assert set(read_tree(tmp_path / "out")) == {"tracks.csv", "summary.json"}


def test_forecast_is_backed_up_only_when_its_tracks_change(run_track, tmp_path):
    output_directory = tmp_path / "out"
    run_track()
    assert (
        run_cli(
            "forecast",
            output_directory / "tracks.csv",
            "--horizon",
            1,
            "--forecaster",
            "hold",
            "--out",
            output_directory,
        ).err
        == ""
    )
    forecast = (output_directory / "forecast.csv").read_text()
    assert set(read_tree(output_directory)) == {"tracks.csv", "summary.json", "forecast.csv"}
    assert run_track().err == ""
    assert (output_directory / "forecast.csv").exists()
    assert "forecast.csv" in run_track("--grid", 3).err
    assert read_backups(output_directory) == [("forecast.csv", forecast)]
    assert not (output_directory / "forecast.csv").exists()


def test_rerun_replaces_the_results_in_a_manifest_of_an_earlier_release(run_track, tmp_path):
    """That release lists forecast.csv among the patterns of `stir track`."""
    digest = "a7937b64b8caa58f03721bb6bacf5c78cb235febe0e70b1b84cd99541461a08e"  # of "first"
    names = ["tracks.csv", "summary.json", "overlay.mp4"]
    for name in names:
        write_text(tmp_path / "out" / name, "first")
    record = {"command": "track", "patterns": [*names, "forecast.csv"], "files": dict.fromkeys(names, digest)}
    (tmp_path / "out" / MANIFEST).write_text(json.dumps([record]))
    assert run_track().err == ""
    assert set(read_tree(tmp_path / "out")) == {"tracks.csv", "summary.json"}
