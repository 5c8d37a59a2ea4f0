"""Runs commands on a tmpfs that has too few free pages, and writes attempts.json. Needs `unshare -rm`."""

import json
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from helpers import run_cli, write_video

from stir_tracking.errors import StirError
from stir_tracking.utils.output_directory import stage_outputs

DISK = Path("disk")
OUTPUT_DIRECTORY = DISK / "out"
STEP_COUNT = int(os.environ.get("STIR_FULL_DISK_STEPS", 2))
TRACK = ["track", "clip/video.avi", "--points", "points.json", "--tracker", "control"]
ARGUMENTS = {
    "track": [*TRACK, "--end", "3f", "--video", "--region", "patch.json", "--distance", 0, 1],
    "forecast": ["forecast", "run/tracks.csv", "--horizon", 20, "--forecaster", "hold"],
    "plot": ["plot", "run", "--only", 0],
    "evaluate": ["evaluate", "clip", "--tracker", "control"],
    "mcap": ["convert", "clip", "--to", "mcap"],
    "sqlite3": ["convert", "clip", "--to", "sqlite3"],
    "surgwmbench": ["convert", "clip", "--to", "surgwmbench"],
}


def write_inputs():
    image = np.random.default_rng(0).integers(0, 255, (32, 48, 3), np.uint8)
    Path("clip").mkdir()
    write_video(Path("clip/video.avi"), [image] * 58)
    Path("clip/labels.json").write_text(json.dumps({index: [[20, 20]] for index in range(0, 58, 3)}))
    Path("points.json").write_text(json.dumps([[5 + index, 9] for index in range(20)]))
    Path("patch.json").write_text("[[5, 5], [40, 5], [40, 28], [5, 28]]")
    assert run_cli(*TRACK, "--end", "3f", "--out", "run").status == 0
    Path("run/summary.json").unlink()  # without it `stir plot` omits the overlay, which is slow to draw


def run_command(name):
    if name != "weights":
        return run_cli(*ARGUMENTS[name], "--out", OUTPUT_DIRECTORY)
    import torch

    from stir_tracking.utils.checkpoints import save_checkpoint

    try:
        with stage_outputs(OUTPUT_DIRECTORY, "train", ["matcher.pt"]) as staging_directory:
            save_checkpoint(staging_directory / "matcher.pt", {"weight": torch.zeros(20_000)})
    except StirError as error:
        return SimpleNamespace(status=1, err=str(error))
    return SimpleNamespace(status=0, err="")


def read_results():
    paths = (path for path in OUTPUT_DIRECTORY.rglob("*") if path.is_file() and "cache" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.name not in ("tracks.partial.csv", ".stir-partial.json")}


def sweep_free_space(name):
    """Yield an attempt for several amounts of free space, up to one page less than the command requires."""
    assert run_command(name).status == 0
    required_pages = shutil.disk_usage(DISK).used // mmap.PAGESIZE
    expected = read_results()
    is_conversion = ARGUMENTS.get(name, [""])[0] == "convert"  # it never replaces a dataset
    shutil.copytree(OUTPUT_DIRECTORY, name)
    for free_pages in np.unique(np.linspace(1, required_pages - 1, STEP_COUNT, dtype=int)).tolist():
        shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)
        if not is_conversion:
            shutil.copytree(name, OUTPUT_DIRECTORY, ignore=shutil.ignore_patterns("cache"))
        before = read_results()
        (DISK / "filler").write_bytes(bytes(shutil.disk_usage(DISK).free - free_pages * mmap.PAGESIZE))
        result = run_command(name)
        (DISK / "filler").unlink()
        partial_table = OUTPUT_DIRECTORY / "tracks.partial.csv"
        after = read_results()
        yield {
            "free_pages": free_pages,
            "status": result.status,
            "error": result.err,
            "is_intact": after == before if result.status else after.keys() == expected.keys(),
            "partial_table": partial_table.read_text() if partial_table.exists() else "",
        }
    shutil.rmtree(OUTPUT_DIRECTORY, ignore_errors=True)


if __name__ == "__main__":
    write_inputs()
    DISK.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", DISK], check=True)
    Path("attempts.json").write_text(json.dumps({name: list(sweep_free_space(name)) for name in sys.argv[1:]}))
