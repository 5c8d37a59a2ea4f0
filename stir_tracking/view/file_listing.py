"""The files in a directory that the page may open. The page refers to a file by its index, never by a path."""

import os
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stir_tracking.errors import StirError
from stir_tracking.geometry.calibration import MAX_FILE_BYTES, OPENCV_KEYS, ROS_KEYS, STIR_KEYS, UNSUPPORTED_FORMAT_KEYS
from stir_tracking.sources.bags.reader import is_bag
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.videos.image_sequence import IMAGE_SUFFIXES
from stir_tracking.view.messages import to_valid_unicode

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".mts", ".wmv", ".h264")
CALIBRATION_SUFFIXES = (".json", ".yaml", ".yml")
# The files that contain the frames of a recording that is a directory.
FRAME_FILE_SUFFIXES = (*IMAGE_SUFFIXES, ".mcap", ".db3")
MAX_DIRECTORY_COUNT = 2000
# A calibration file has all keys of one set: a camera matrix, or the extrinsics, which OpenCV may store separately.
CALIBRATION_KEY_SETS = [
    *({keys[0].lower()} for keys in (*STIR_KEYS, *OPENCV_KEYS, ROS_KEYS)),
    *({key.lower() for key in keys[4:]} for keys in OPENCV_KEYS),
    *({key} for key in UNSUPPORTED_FORMAT_KEYS),
]


@dataclass
class FileListing:
    root: Path
    recordings: list[Path] = field(default_factory=list)
    calibrations: list[Path] = field(default_factory=list)
    is_truncated: bool = False

    def to_dict(self) -> dict[str, Any]:
        return {
            "folder": to_valid_unicode(self.root),
            "recordings": [to_valid_unicode(path.relative_to(self.root)) for path in self.recordings],
            "calibrations": [to_valid_unicode(path.relative_to(self.root)) for path in self.calibrations],
            "is_cut": self.is_truncated,
        }

    def parse_form(self, form: Any, defaults: SourceConfig) -> SourceConfig:
        """Return `defaults` with the non-empty fields of the page's form. A file is an index, as a decimal string."""
        recordings = {str(index): path for index, path in enumerate(self.recordings)}
        calibrations = {str(index): path for index, path in enumerate(self.calibrations)}
        settings = defaults.settings
        if "side_by_side" in form:
            settings = replace(settings, side_by_side=True)
        if "rectified" in form:
            settings = replace(settings, geometry="rectified")
        try:
            calibration = [calibrations[form[name]] for name in ("calibration", "right_calibration") if form.get(name)]
            return replace(
                defaults,
                input=recordings[form["input"]],
                right=recordings[form["right"]] if form.get("right") else defaults.right,
                calibration=tuple(calibration) or defaults.calibration,
                left_topic=form.get("left_topic", "").strip() or defaults.left_topic,
                right_topic=form.get("right_topic", "").strip() or defaults.right_topic,
                fps=float(form["fps"]) if form.get("fps") else defaults.fps,
                settings=settings,
            )
        except (LookupError, TypeError, ValueError, AttributeError):
            raise StirError("invalid selection: select a recording and its calibration from the lists") from None


def is_recording_collection(path: Path) -> bool:
    """Return whether `path` is a directory that is not itself a recording. Images next to videos are ignored."""
    if not path.is_dir() or is_bag(path):
        return False
    suffixes = {child.suffix.lower() for child in path.iterdir()}
    return not suffixes.isdisjoint(VIDEO_SUFFIXES) or suffixes.isdisjoint(FRAME_FILE_SUFFIXES)


def scan_directory(root: Path) -> FileListing:
    """List `root` breadth-first, without hidden files, symlinks that leave it, workspaces and virtual environments."""
    listing = FileListing(root.resolve())
    pending_directories = deque([listing.root])
    for _ in range(MAX_DIRECTORY_COUNT):
        if not pending_directories:
            break
        with suppress(OSError):
            pending_directories += _add_directory_entries(listing, pending_directories.popleft())
    listing.is_truncated = bool(pending_directories)
    return listing


def _add_directory_entries(listing: FileListing, directory: Path) -> list[Path]:
    """Add the recordings and calibrations in `directory` to `listing`, and return the subdirectories to scan."""
    all_entries = [entry for entry in os.scandir(directory) if not entry.name.startswith(".")]
    entries = [
        entry for entry in all_entries if not entry.is_symlink() or listing.root in Path(entry).resolve().parents
    ]
    # Opening a directory as a recording reads all of its files, including the targets of external symlinks.
    has_external_symlink = len(entries) < len(all_entries)
    files = sorted(Path(entry) for entry in entries if not entry.is_dir())
    other_files = [path for path in files if path.suffix.lower() not in IMAGE_SUFFIXES]
    image_count = len(files) - len(other_files)
    is_bag_directory = is_bag(directory)
    if (is_bag_directory or image_count > 1) and not has_external_symlink:
        listing.recordings.append(directory)
    if is_bag_directory:
        return []
    listing.recordings += [path for path in other_files if path.suffix.lower() in VIDEO_SUFFIXES or is_bag(path)]
    listing.calibrations += filter(_is_calibration, other_files)
    subdirectories = sorted(Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))
    return [path for path in subdirectories if not any(map(os.path.exists, (path / "work.json", path / "pyvenv.cfg")))]


def _is_calibration(path: Path) -> bool:
    """Checks only the keys, so that an invalid calibration is listed, and opening it reports the error."""
    try:
        if path.suffix.lower() not in CALIBRATION_SUFFIXES or not 0 < path.stat().st_size <= MAX_FILE_BYTES:
            return False
        text = path.read_bytes().replace(b"\0", b"").decode("ascii", "replace")  # UTF-8 or UTF-16
    except OSError:
        return False
    keys = set(re.findall(r"""\b(\w+)["']?\s*:""", text.lower()))
    return any(key_set <= keys for key_set in CALIBRATION_KEY_SETS)
