"""A clip that lacks files is named and listed under `failures`, and the other clips are still processed."""

import json
import shutil
from types import SimpleNamespace

import av
import numpy as np
import pytest
from helpers import read_json, run_cli
from layouts import SMALL_SIZE, evaluate_dataset, write_labelled_clip, write_stir, write_stir_2026

from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.settings import EvaluationSettings

INCOMPLETE_2025_KEYS = {"01/right/seq01", "01/left/seq02", "02", "no_left"}


def get_failed_keys(results):
    return {failure["clip"] for failure in results["failures"]}


def write_truncated_video(path):
    width, height = SMALL_SIZE
    with av.open(str(path), "w", container_options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mjpeg", 25, width=width, height=height, pix_fmt="yuvj420p")
        for _ in range(14):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((height, width, 3), np.uint8))))
    with av.open(str(path)) as container:
        offset = [packet.pos for packet in container.demux(video=0)][7]
    path.write_bytes(path.read_bytes()[:offset])


@pytest.fixture(scope="module")
def run_2026(tmp_path_factory):
    """An evaluation of one complete clip beside every type of incomplete one. Its output is under the root."""
    root = tmp_path_factory.mktemp("incomplete")
    complete = root / "seq00"
    write_stir_2026(complete, 3, size=SMALL_SIZE)
    (complete / "queries.json").write_text(json.dumps({"0/0": read_json(complete / "annotations.json")["0/0"]}))
    (complete / "annotations.json").unlink()
    expected_keys = {"seq01", "seq02", "seq03.zip", "truncated_mp4"}
    for letter, name in zip("abcd", ["left.mp4", "right.mp4", "calib.json", "queries.json"], strict=True):
        shutil.copytree(complete, root / f"without_{letter}", ignore=shutil.ignore_patterns(name))
        (root / f"other/only_{letter}").mkdir(parents=True)
        shutil.copy(complete / name, root / f"other/only_{letter}")
        expected_keys |= {f"without_{letter}", f"other/only_{letter}"}
    (root / "seq01").mkdir()
    (root / "seq02").symlink_to("unmounted")
    for name in ("seq00.zip", "seq03.zip", "seq04.txt", "README.md"):
        (root / name).touch()
    shutil.copytree(complete, root / "truncated_mp4")
    for name in ("left.mp4", "right.mp4"):
        write_truncated_video(root / "truncated_mp4" / name)
    return SimpleNamespace(root=root, expected_keys=expected_keys, results=evaluate_dataset(root, root / "out"))


def test_incomplete_2026_clips_are_listed_as_failures(run_2026):
    assert get_failed_keys(run_2026.results) == run_2026.expected_keys


def test_complete_clip_beside_incomplete_ones_is_tracked(run_2026):
    assert len(read_json(run_2026.root / "out/results/mono/control/preds.json")["seq00"]) == 14


def test_earlier_output_under_the_root_is_not_listed_as_a_clip(run_2026):
    assert get_failed_keys(evaluate_dataset(run_2026.root, run_2026.root / "out")) == run_2026.expected_keys


@pytest.fixture(scope="module")
def run_2025(tmp_path_factory):
    directory = tmp_path_factory.mktemp("incomplete")
    root = directory / "root"
    write_stir(root, "01", 3, size=SMALL_SIZE)
    shutil.copytree(root / "01/right/seq00", root / "01/right/seq01")
    shutil.copytree(root / "01", root / "no_left", ignore=shutil.ignore_patterns("left"))
    (root / "01/left/seq02").mkdir()
    (root / "02").mkdir()
    result = run_cli("evaluate", root, "--tracker", "control", "--out", directory / "out")
    assert result.status == 0, result.err
    (root / "01/left/seq02").rmdir()  # the other commands reject a left sequence without masks
    return SimpleNamespace(root=root, output_directory=directory / "out", stderr=result.err)


def test_incomplete_2025_clips_are_listed_as_failures(run_2025):
    assert get_failed_keys(read_json(run_2025.output_directory / "results.json")) == INCOMPLETE_2025_KEYS


def test_incomplete_clips_are_named_on_stderr(run_2025):
    assert {key for key in INCOMPLETE_2025_KEYS if key in run_2025.stderr} == INCOMPLETE_2025_KEYS


def test_masks_command_skips_incomplete_clips(run_2025):
    assert run_cli("masks", run_2025.root).status == 0


def test_score_command_names_incomplete_clips(run_2025, tmp_path):
    result = run_cli("score", run_2025.output_directory / "positions_allcontrol.json", run_2025.root, "--out", tmp_path)
    assert result.status == 0
    assert "01/right/seq01" in result.err


@pytest.fixture
def labelled_root(tmp_path):
    root = tmp_path / "root"
    write_labelled_clip(root / "clip0", 3, frame_count=4, size=SMALL_SIZE)
    shutil.copytree(root / "clip0", root / "extra", ignore=shutil.ignore_patterns("labels.json"))
    return root


def test_video_without_labels_is_listed_as_a_failure(labelled_root, tmp_path):
    assert get_failed_keys(evaluate_dataset(labelled_root, tmp_path / "out")) == {"extra"}


def test_conversion_skips_an_incomplete_clip(labelled_root, tmp_path):
    assert "skipped extra" in run_cli("convert", labelled_root, "--out", tmp_path / "bags").err


def test_empty_directory_numbered_like_the_bags_is_listed_as_a_failure(labelled_root, tmp_path):
    run_cli("convert", labelled_root, "--out", tmp_path / "bags")
    (tmp_path / "bags/clip1").mkdir()
    assert get_failed_keys(evaluate_dataset(tmp_path / "bags", tmp_path / "out")) == {"clip1"}


@pytest.mark.parametrize("missing_manifest", [None, "test", "all"])
def test_split_all_lists_each_surgwmbench_clip_once(missing_manifest, tmp_path):
    rows = {
        split: json.dumps({"patient_id": split, "trajectory_id": "t", "annotation_path": "a", "frames_dir": "f"})
        for split in ("test", "train", "val")
    }
    (tmp_path / "manifests").mkdir()
    for name, text in (rows | {"all": "\n".join(rows.values())}).items():
        if name != missing_manifest:
            (tmp_path / f"manifests/{name}.jsonl").write_text(text)
    entries = open_dataset(tmp_path, EvaluationSettings(split="all")).entries
    assert sorted(entry.key for entry in entries) == ["test/t", "train/t", "val/t"]
