"""The regions, workspace and labels of release 551c1f6 are still readable. Never edit the files in released/."""

import hashlib
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import trimesh
from helpers import parse_columns, read_csv, read_json, run_cli
from rosbags.highlevel import AnyReader
from synthetic_runs import capture_figures
from test_view_server import ViewClient

from stir_tracking.outputs.region_tables import read_regions
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.source import SourceConfig
from stir_tracking.view.application import ViewApplication

RELEASE = Path(__file__).parent / "released" / "551c1f6"
WORKSPACE = RELEASE / "view" / "left-52593fcf"
RECORDED_SCENE_DIRECTORY = Path("/data/scene")


def compute_workspace_key(video_path):
    """The release names a workspace by its video's path and size, so users' workspaces are found only by this key."""
    identity = video_path, (RELEASE / "scene" / "left.mp4").stat().st_size, None, False
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:8]


@pytest.mark.parametrize("run", [RELEASE / "run", WORKSPACE / "run"], ids=["command", "page"])
def test_meshes_agree_with_the_region_table(run):
    rows = read_csv(run / "regions.csv")
    stored = [(frame, region) for frame, regions in read_regions(run) for region in regions]
    assert [(str(frame), region.name, region.state) for frame, region in stored] == [
        (row["frame"], row["region"], row["state"]) for row in rows
    ]
    assert [region.area for _, region in stored] == pytest.approx(parse_columns(rows, "area")[:, 0], rel=1e-4)


def test_run_is_plotted_with_its_region_and_distance(tmp_path):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    with capture_figures() as figures:
        assert run_cli("plot", run, "--frame", 14).status == 0
    assert {"area", "strain", "distance", "depth"} <= set(figures)
    expected_area = float(read_csv(run / "regions.csv")[14]["area"])
    assert trimesh.load(run / "plots" / "surface_patch.ply").area == pytest.approx(expected_area, rel=0.01)


@pytest.fixture
def page(tmp_path):
    """`stir view` on a copy of the workspace, with the video's path and key changed as if it had been stored here."""
    scene = RELEASE.resolve() / "scene"
    recorded_key = compute_workspace_key(RECORDED_SCENE_DIRECTORY / "left.mp4")
    key = compute_workspace_key(scene / "left.mp4")
    directory = shutil.copytree(RELEASE / "view" / f"left-{recorded_key}", tmp_path / f"left-{key}")
    for path in (directory / "tracked.json", directory / "clips" / ".stir-runs.json"):
        path.write_text(path.read_text().replace(str(RECORDED_SCENE_DIRECTORY), str(scene)).replace(recorded_key, key))
    for clip in list(directory.glob("clips/left-*")):
        clip.rename(clip.with_name(clip.name.replace(recorded_key, key)))
    source = SourceConfig(scene / "left.mp4", scene / "right.mp4", (scene / "left.yaml", scene / "right.yaml"))
    with closing(ViewApplication(source, TrackerSettings(), tmp_path)) as application:
        yield ViewClient(application)


def test_workspace_has_its_annotations_and_labels(page):
    response = page.send_workspace_request("work").json
    assert response["work"].items() >= read_json(WORKSPACE / "work.json")["work"].items()
    assert response["saved"].items() >= {"is_outdated": False, "are_clips_outdated": False, "notes": []}.items()


def test_workspace_has_its_result(page):
    markers = page.send_workspace_request("result/frames/0-7").json["7"]
    expected = parse_columns(read_csv(WORKSPACE / "run" / "tracks.csv")[-3:], "u", "v")
    assert np.array([markers[f"points/{name}"]["at"] for name in ("apex", "base", "late")]) == pytest.approx(expected)
    assert markers["regions/patch"]["status"] == "measured"


def test_workspace_results_are_replaced_without_backups(page, tmp_path):
    assert page.run_task("clip")["text"].startswith("Saved 4 labels in 2 clips.")
    assert page.run_task("track")["state"] == "done"
    assert not list(tmp_path.rglob("stir-backup"))


def test_labelled_clips_are_scored_on_every_label(tmp_path):
    """Of the four labels, one is hidden, and `control` reports every point as visible."""
    assert run_cli("evaluate", WORKSPACE / "clips", "--tracker", "control", "--out", tmp_path).status == 0
    results = read_json(tmp_path / "results.json")
    assert not results["failures"]
    assert results["trackers"]["control"]["occlusion_accuracy"] == 75


def test_region_messages_have_the_recorded_type_hash(current_typestore):
    with AnyReader([RELEASE / "regions_bag"]) as reader:
        recorded = {connection.msgtype: connection.digest for connection in reader.connections}
    assert recorded == {name: current_typestore.hash_rihs01(name) for name in recorded}
    assert "stir_msgs/msg/Regions" in recorded


def test_regions_bag_deserializes_with_current_messages(current_typestore):
    expected = read_json(RELEASE / "regions_bag.json")
    with AnyReader([RELEASE / "regions_bag"]) as reader:
        recorded = [
            (connection.msgtype, data)
            for connection, _, data in reader.messages()
            if connection.topic == "/rig/regions"
        ]
    message_type, data = recorded[-1]
    (region,) = current_typestore.deserialize_cdr(data, message_type).regions
    assert len(recorded) == expected["message_count"]
    assert {name: getattr(region, name) for name in expected["last_region"]} == expected["last_region"]
    assert [[corner.x, corner.y] for corner in region.outline] == expected["last_outline"]
    assert region.ids.tolist() == expected["last_ids"]


def test_regions_bag_converts_to_a_table_of_its_tracks(tmp_path):
    expected = read_json(RELEASE / "regions_bag.json")
    assert run_cli("convert", RELEASE / "regions_bag", "--to", "csv", "--out", tmp_path).status == 0
    ids = [int(row["id"]) for row in read_csv(tmp_path / "tracks.csv")]
    assert ids == expected["last_ids"] * expected["message_count"]
