"""A dataset that was copied through Windows or macOS yields the same clips."""

import json
import shutil

import numpy as np
import pytest
from helpers import assert_cli_error, run_cli, write_video
from layouts import SMALL_SIZE, write_labelled_clip, write_stir, write_stir_2026

from stir_tracking import StirError
from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.settings import EvaluationSettings


def write_surgwmbench(root):
    (clip := root.with_name("clip")).mkdir()
    write_video(clip / "video.avi", [np.full((32, 48, 3), level, np.uint8) for level in range(58)])
    (clip / "labels.json").write_text(json.dumps({index: [[index / 4, 9]] for index in range(58)}))
    assert run_cli("convert", clip, "--to", "surgwmbench", "--out", root).status == 0


def read_clip_contents(root):
    clips = [entry.open() for entry in open_dataset(root, EvaluationSettings(split="all")).entries]
    return [(clip.queries, dict(clip.labels), clip.duration, next(clip.read_frames())[1].left) for clip in clips]


@pytest.mark.parametrize(
    "write_dataset",
    [
        lambda root: write_stir(root, "01", 3, size=SMALL_SIZE),
        lambda root: write_stir_2026(root / "a", 3, size=SMALL_SIZE),
        lambda root: write_labelled_clip(root / "a", 3, size=SMALL_SIZE),
        write_surgwmbench,
    ],
    ids=["STIR", "STIR 2026", "labelled clips", "SurgWMBench"],
)
def test_uppercase_names_backslashes_and_metadata_files_do_not_change_the_clips(write_dataset, tmp_path):
    write_dataset(tmp_path / "original")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "my copy [2]")
    for path in sorted(copy.rglob("[!.]*"), reverse=True):
        if path.suffix == ".jsonl":
            path.write_text(path.read_text().replace("/", "\\\\"), encoding="utf-8-sig", newline="\r\n")
        path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
        path.with_name("Thumbs.db").write_bytes(b"\xd0\xcf")
        path.rename(path.with_name(path.name.upper()))
    np.testing.assert_equal(read_clip_contents(copy), read_clip_contents(tmp_path / "original"))


def test_bag_with_uppercase_suffix_gets_a_rename_hint(tmp_path):
    (tmp_path / "A.MCAP").touch()
    assert_cli_error(run_cli("track", tmp_path / "A.MCAP", "--out", tmp_path / "out"), "rename", ".mcap")


def test_names_that_differ_only_in_case_are_rejected(tmp_path):
    for name in ("Labels.json", "labels.JSON"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(StirError, match=r"Labels\.json and labels\.JSON"):
        read_clip_contents(tmp_path)
