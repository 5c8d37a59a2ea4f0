"""Converts a dataset to another format. No file is overwritten, and an invalid clip is skipped with a warning."""

import re
import shutil
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from stir_tracking.datasets import labelled_bag, surgwmbench
from stir_tracking.datasets.dataset import BAGS, LABELLED, STIR_2026, SYNTHETIC, Dataset
from stir_tracking.errors import StirError, StirWarning
from stir_tracking.utils.output_directory import stage_outputs

BAG_FILES = ("*/metadata.yaml", "*/*.mcap", "*/*.db3")
SURGWMBENCH_FILES = ("manifests/*", "clips/*", "interpolations/*")


def convert_to_bags(dataset: Dataset, output_directory: Path, storage: str, use_png: bool) -> int:
    """Write a bag per clip, and return the bag count. `storage` is "mcap" or "sqlite3"."""
    if dataset.format_name == BAGS:
        raise StirError(f"{dataset.root} already contains bags")
    with _stage_dataset(dataset, output_directory, BAG_FILES) as staging_directory:
        for entry in tqdm(dataset.entries, unit="clip", disable=None):
            bag_directory = staging_directory / _get_directory_name(entry.key)
            with _skip_on_error(entry.key, bag_directory):
                labelled_bag.write_clip(bag_directory, entry.key, entry.open(), storage, use_png)
        if not (bag_count := len(list(staging_directory.iterdir()))):
            raise StirError("no bag was written")
    return bag_count


def convert_to_surgwmbench(dataset: Dataset, output_directory: Path) -> int:
    """Write `dataset` in SurgWMBench's layout, and return the trajectory count."""
    if dataset.format_name not in (LABELLED, STIR_2026, SYNTHETIC):
        raise StirError(
            f"{dataset.root} contains {dataset.format_name}: pass labelled clips, STIR 2026, or the word synthetic"
        )
    rows_by_video = []
    with _stage_dataset(dataset, output_directory, SURGWMBENCH_FILES) as staging_directory:
        for entry in tqdm(dataset.entries, unit="clip", disable=None):
            video_name = _get_directory_name(entry.key)
            with _skip_on_error(entry.key, staging_directory / "clips" / video_name):
                if not (clip := entry.open()).labels:
                    raise StirError("it has no labels to build trajectories from")
                if not (rows := surgwmbench.write_trajectories(staging_directory, video_name, clip)):
                    raise StirError(
                        "no point is visible on 20 consecutive labelled frames "
                        f"that are at least {surgwmbench.MIN_ANCHOR_GAP} frames apart"
                    )
                rows_by_video.append(rows)
        if not rows_by_video:
            raise StirError("no trajectory was written")
        surgwmbench.write_manifests(staging_directory, rows_by_video)
    return sum(map(len, rows_by_video))


@contextmanager
def _stage_dataset(dataset: Dataset, output_directory: Path, patterns: Sequence[str]) -> Iterator[Path]:
    """Yield a staging directory. Reject an output directory that has a dataset: the two would be scored as one."""
    name, count = Counter(_get_directory_name(entry.key) for entry in dataset.entries).most_common(1)[0]
    if count > 1:
        raise StirError(f"{count} clips of {dataset.root} would be written as {name}: rename them")
    with stage_outputs(output_directory, "convert", ()) as staging_directory:
        if existing_path := next((path for pattern in patterns for path in output_directory.glob(pattern)), None):
            raise StirError(
                f"{existing_path} already exists, so {output_directory} contains a dataset: "
                "choose another `output_directory`"
            )
        yield staging_directory


@contextmanager
def _skip_on_error(key: str, clip_directory: Path) -> Iterator[None]:
    try:
        yield
    except StirError as error:
        shutil.rmtree(clip_directory, ignore_errors=True)
        warnings.warn(f"skipped {key}: {error}", StirWarning, stacklevel=1)


def _get_directory_name(key: str) -> str:
    return re.sub(r"[^\w-]", "_", key)
