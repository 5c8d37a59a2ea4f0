"""Detects a dataset's format from its files, and lists its clips, including incomplete ones."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from stir_tracking.datasets import labelled, labelled_bag, stir, stir_2026, surgwmbench, synthetic
from stir_tracking.datasets.clips import ANCHORS, Clip, ClipEntry
from stir_tracking.errors import StirError
from stir_tracking.settings import EvaluationSettings
from stir_tracking.sources.bags.reader import is_bag
from stir_tracking.utils.output_directory import BACKUP_DIRECTORY
from stir_tracking.utils.path_lookup import glob_ignoring_case

STIR = "STIR"
STIR_2026 = "STIR 2026"
SURGWMBENCH = "SurgWMBench"
LABELLED = "labelled clips"
BAGS = "bags"
SYNTHETIC = "synthetic"

MAX_SEARCH_DEPTH = 4
SYNTHETIC_CLIP_COUNT = 3
SYNTHETIC_SIZE = (640, 512)
_ARCHIVE_SUFFIX = re.compile(r"\.(zip|7z|rar|tgz|tar(\.\w+)?)$", re.IGNORECASE)


class Dataset(NamedTuple):
    format_name: str
    root: Path
    entries: list[ClipEntry]


class _ClipLayout(NamedTuple):
    requirement: str
    """The files of a complete clip, for the error message."""
    file_patterns: Sequence[str]
    """Lowercase globs for the entries of a directory that belongs to a clip."""


_LAYOUTS = {
    STIR: _ClipLayout(
        "the directory COLLECTION/left/seqNN", ["frames", "segmentation", "*_icg*.png", "left*", "right*"]
    ),
    STIR_2026: _ClipLayout(
        "queries.json or annotations.json, calib.json and both videos",
        ["calib.json", "queries*", "annotations*", "left*", "right*"],
    ),
    LABELLED: _ClipLayout("labels.json beside its video", [f"*video*{suffix}" for suffix in labelled.VIDEO_SUFFIXES]),
    BAGS: _ClipLayout("metadata.yaml and its .mcap or .db3 file", ["*.mcap.*", "*.db3.*"]),
}
"""SurgWMBench needs no layout, because its manifests list the clips."""


def open_dataset(root: Path, settings: EvaluationSettings) -> Dataset:
    """List the clips under `root`: a dataset, a directory above it, one of its clips, or the word "synthetic"."""
    if str(root) == SYNTHETIC and not root.exists():
        seeds = range(SYNTHETIC_CLIP_COUNT)
        return Dataset(SYNTHETIC, root, [synthetic.create_synthetic_entry(seed, SYNTHETIC_SIZE) for seed in seeds])
    if not root.exists():
        raise StirError(f"{root} does not exist: check the path")
    finders: dict[str, Callable[[Path], list[ClipEntry]]] = {
        SURGWMBENCH: lambda path: (
            surgwmbench.find_clips(path, settings.split, settings.dense) if surgwmbench.list_manifests(path) else []
        ),
        STIR: stir.find_clips,
        STIR_2026: stir_2026.find_clips,
        LABELLED: labelled.find_clips,
        BAGS: partial(labelled_bag.find_clips, query_file=settings.points),
    }
    unrecognised_paths: list[Path] = []

    def search_directory(path: Path, depth: int) -> Iterator[tuple[str, ClipEntry]]:
        for format_name, find_clips in finders.items():
            if entries := find_clips(path):
                yield from ((format_name, entry) for entry in entries)
                return
        unrecognised_paths.append(path)
        if depth < MAX_SEARCH_DEPTH and path.is_dir():
            for child in sorted(path.iterdir()):
                if child.name.startswith((".", "__")) or child.name == BACKUP_DIRECTORY:
                    continue
                if child.is_dir() or is_bag(child):
                    yield from search_directory(child, depth + 1)
                else:  # possibly an archive or a broken link
                    unrecognised_paths.append(child)

    absolute_root = Path(os.path.normpath(root.absolute()))
    matches = list(search_directory(absolute_root, 0))
    format_names = sorted({format_name for format_name, _ in matches})
    if not format_names:
        raise StirError(
            f"{root} contains no clips of STIR or SurgWMBench, no labelled clips and no bags: pass a dataset directory"
        )
    if len(format_names) > 1:
        raise StirError(f"{root} contains {' and '.join(format_names)}: pass the directory of one dataset")
    entries = [entry for _, entry in matches]
    if layout := _LAYOUTS.get(format_names[0]):
        entries += _find_incomplete_clips(absolute_root, entries, unrecognised_paths, layout)
    key, count = Counter(entry.key for entry in entries).most_common(1)[0]
    if count > 1:
        raise StirError(f"{root} contains {count} clips named {key}: pass the directory of one dataset")
    return Dataset(format_names[0], root, entries)


def has_anchors(dataset: Dataset) -> bool:
    """Return whether `dataset` has clips under the ANCHORS protocol, on which forecasters are scored."""
    protocols = (entry.metadata.get("protocol") for entry in dataset.entries)
    return dataset.format_name == SURGWMBENCH or ANCHORS in protocols


def is_incomplete(entry: ClipEntry) -> bool:
    return entry.reader is _reject_incomplete_clip


def _find_incomplete_clips(
    root: Path, entries: Sequence[ClipEntry], candidates: Iterable[Path], layout: _ClipLayout
) -> list[ClipEntry]:
    """Return an entry that fails to open for each of `candidates` that resembles a clip, or a directory of clips.

    `candidates` are the paths under `root` that are not clips, each before its descendants.
    """
    used_paths = {path for entry in entries for file in (entry.path, *entry.files) for path in (file, *file.parents)}
    numbering_patterns = {_mask_digits(path) for path in used_paths if re.search(r"\d", path.name)}
    incomplete: dict[Path, ClipEntry] = {}
    for path in candidates:
        extracted = path.with_name(_ARCHIVE_SUFFIX.sub("", path.name))
        if extracted in used_paths or any(ancestor in incomplete for ancestor in (extracted, *path.parents)):
            continue
        matches_numbering = _mask_digits(extracted) in numbering_patterns and (extracted != path or not path.is_file())
        if matches_numbering or (
            path.is_dir() and any(glob_ignoring_case(path, pattern) for pattern in layout.file_patterns)
        ):
            metadata = {"incomplete": f"{path} is incomplete: a clip needs {layout.requirement}"}
            incomplete[path] = ClipEntry(str(path.relative_to(root)), path, _reject_incomplete_clip, (), metadata)
    return list(incomplete.values())


def _mask_digits(path: Path) -> tuple[Path, str]:
    return path.parent, re.sub(r"\d+", "#", path.name.lower())


def _reject_incomplete_clip(entry: ClipEntry) -> Clip:
    raise StirError(entry.metadata["incomplete"])
