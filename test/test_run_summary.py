"""summary.json and the `name` column describe the rows that a run wrote."""

import csv

import pytest
from helpers import read_csv, read_json, run_cli, write_images, write_ros_yaml

from stir_tracking.outputs.plots.run_data import read_run
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.sources.track_table import read_histories

FRAME_COUNT = 4


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording")
    scene = SyntheticScene((320, 256), seed=4, instrument=False)
    frames = list(scene.frames(FRAME_COUNT))
    write_images(directory / "left", [frame.left for frame in frames])
    write_images(directory / "right", [frame.right for frame in frames])
    write_ros_yaml(directory, scene.camera)
    (directory / "patch.csv").write_text("u,v,frame\n120,90,2\n200,90,2\n200,160,2\n120,160,2\n")
    return directory


def test_names_are_text_in_the_last_column(recording, tmp_path):
    names = ["apex", "", "=1+1", 'a, "b"; c', "100%s", "né"]
    with (tmp_path / "points.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["u", "v", "name"], *([50 + 9 * i, 60, name] for i, name in enumerate(names))])
    flags = ["--points", tmp_path / "points.csv", "--region", recording / "patch.csv", "--tracker", "control"]
    assert run_cli("track", recording / "left", *flags, "--out", tmp_path).status == 0
    rows = read_csv(tmp_path / "tracks.csv")
    assert list(rows[0])[-2:] == ["cov_zz", "name"]
    assert [row["name"] for row in rows] == ["apex", "", "'=1+1", *names[3:]] * FRAME_COUNT
    assert len(read_histories(tmp_path / "tracks.csv")) == len(names)
    assert len(read_run(tmp_path).points.names) == len(names)


@pytest.mark.parametrize(("has_region", "expected"), [(False, 1), (True, 2)])
def test_tracked_frames_counts_frames_with_a_row_or_a_region(has_region, expected, recording, tmp_path):
    (tmp_path / "points.csv").write_text("u,v,frame\n100,100,3\n")
    flags = ["--points", tmp_path / "points.csv"]
    if has_region:
        flags += ["--region", recording / "patch.csv"]
    result = run_cli("track", recording / "left", *flags, "--tracker", "control", "--out", tmp_path)
    summary = read_json(tmp_path / "summary.json")
    assert (summary["frames"], summary["tracked_frames"]) == (FRAME_COUNT, expected)
    assert f"through {expected} frames" in result.out


@pytest.mark.parametrize(("left", "right", "expected"), [("left", "right", True), ("right", "left", False)])
def test_has_3d_requires_a_position(left, right, expected, recording, tmp_path):
    flags = ["--right", recording / right, "--calibration", recording / "left.yaml", recording / "right.yaml"]
    assert run_cli("track", recording / left, *flags, "--out", tmp_path).status == 0
    assert any(row["z"] != "nan" for row in read_csv(tmp_path / "tracks.csv")) == expected
    assert read_json(tmp_path / "summary.json")["has_3d"] is expected
