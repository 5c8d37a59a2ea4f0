"""The open recording, and the identity by which its workspace directory is found."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.frames import format_size
from stir_tracking.sources.seeking import read_first_frame
from stir_tracking.sources.source import SourceConfig
from stir_tracking.utils.atomic_write import write_json
from stir_tracking.utils.text import read_json
from stir_tracking.view.file_listing import FRAME_FILE_SUFFIXES
from stir_tracking.view.frame_cache import FrameCache
from stir_tracking.view.messages import to_valid_unicode

IDENTITY_FILE = "recording.json"
KEY_LENGTH = 8
FINGERPRINT_BLOCK_COUNT = 16
FINGERPRINT_BLOCK_BYTES = 1 << 16


class OpenRecording:
    """The left view of a recording, with its timestamps."""

    def __init__(self, source: SourceConfig, base_directory: Path) -> None:
        """The title is the recording's path relative to `base_directory`."""
        self.source = source
        self.reader = source.open(left_only=True)
        self.stamps = dict(self.reader.read_timeline())
        """Seconds, by frame number."""
        self.frame_numbers = list(self.stamps)
        self.image_size = read_first_frame(self.reader, 0).size
        self._calibration_status = self._check_calibration()
        self.frame_cache = FrameCache(self.reader, self.frame_numbers)
        self.title = _format_title(source, base_directory)

    def to_dict(self) -> dict[str, Any]:
        first_stamp = self.stamps[self.frame_numbers[0]]
        rate = self.reader.rate
        return {
            "path": to_valid_unicode(self.source.input.absolute()),
            "title": self.title,
            "about": f"{format_size(self.image_size)}, {rate:.4g} frames per second, {self._calibration_status}",
            "size": self.image_size,
            "rate": rate,
            "numbers": self.frame_numbers,
            "seconds": [round(stamp - first_stamp, 4) for stamp in self.stamps.values()],
        }

    def _check_calibration(self) -> str:
        """Return the header's 2D or 3D status. A mismatched right view or calibration raises before any annotating."""
        if not (self.reader.is_stereo or self.source.calibration):
            return "2D"
        _, camera = self.source.open_with_camera()
        if camera is None:
            return "2D, as it has no usable calibration"
        camera.check_size(self.image_size)
        return "calibrated for 3D"


class _IdentityRecord(NamedTuple):
    """The content of recording.json. The field names are its keys."""

    path: Path
    layout: tuple[Any, ...]
    fingerprints: dict[str, str]
    """By path relative to the recording, which is "." for a video."""

    def compare_files(self, recording_path: Path) -> list[bool]:
        return [compute_fingerprint(recording_path / name) == value for name, value in self.fingerprints.items()]


class RecordingIdentity:
    """Covers what determines the pixel that a point is on. The right video and the calibration are not part of it."""

    def __init__(self, source: SourceConfig) -> None:
        self._path = source.input.resolve()
        self._layout = (source.left_topic, source.settings.side_by_side)

    def find_directory(self, output_directory: Path) -> Path:
        """Return the workspace directory. A moved recording keeps it; a copy or a replacement gets a new one."""
        location = (self._path, self._path.is_file() and self._path.stat().st_size, *self._layout)
        records = _read_identity_records(output_directory)
        directory = output_directory / self._format_directory_name(location)
        if directory.exists() and directory not in records:
            return directory
        candidates = {candidate: record for candidate, record in records.items() if record.layout == self._layout}
        for candidate, record in candidates.items():
            if record.path == self._path and any(record.compare_files(self._path)):
                return candidate
        for candidate, record in candidates.items():
            has_same_content = all(record.fingerprints.values()) and all(record.compare_files(self._path))
            if has_same_content and not any(record.compare_files(record.path)):
                return candidate
        collision_count = 0
        while directory in records:
            collision_count += 1
            directory = output_directory / self._format_directory_name((*location, collision_count))
        return directory

    def write_record(self, directory: Path) -> None:
        fingerprints = {name: compute_fingerprint(self._path / name) for name in _sample_files(self._path)}
        write_json(directory / IDENTITY_FILE, _IdentityRecord(self._path, self._layout, fingerprints)._asdict())

    def _format_directory_name(self, location: tuple[Any, ...]) -> str:
        stem = re.sub(r"[^\w-]", "_", to_valid_unicode(self._path.stem))[:40]
        key = hashlib.sha256(os.fsencode(repr(location))).hexdigest()[:KEY_LENGTH]
        return f"{stem}-{key}"


def compute_fingerprint(path: Path) -> str:
    """Return a hash of evenly spaced blocks of a file, or an empty string if it cannot be read."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            digest = hashlib.sha256(str(size).encode())
            for offset in range(0, size, max(size // FINGERPRINT_BLOCK_COUNT, FINGERPRINT_BLOCK_BYTES)):
                file.seek(offset)
                digest.update(file.read(FINGERPRINT_BLOCK_BYTES))
    except OSError:
        return ""
    return digest.hexdigest()


def _sample_files(path: Path) -> list[str]:
    """Return three files of a directory, so that it is still recognized after a file is added or deleted."""
    for pattern in ("[!.]*", "[!.]*/[!.]*"):
        if files := sorted(file for file in path.glob(pattern) if file.suffix.lower() in FRAME_FILE_SUFFIXES):
            return [str(files[len(files) * quartile // 4].relative_to(path)) for quartile in (1, 2, 3)]
    return ["."]


def _read_identity_records(output_directory: Path) -> dict[Path, _IdentityRecord]:
    records = {}
    for path in sorted(output_directory.glob(f"*/{IDENTITY_FILE}")):
        with suppress(StirError, LookupError, TypeError, ValueError):
            fields = read_json(path)
            record = _IdentityRecord(Path(fields["path"]), tuple(fields["layout"]), dict(fields["fingerprints"]))
            records[path.parent] = record
    return records


def _format_title(source: SourceConfig, base_directory: Path) -> str:
    """File names such as video.mp4 repeat across recordings, so the title has at least one parent directory."""
    path = source.input.parent.resolve() / source.input.name
    part_count = len(path.relative_to(base_directory).parts) if path.is_relative_to(base_directory) else 3
    title = to_valid_unicode(Path(*path.parts[-max(part_count, 2) :]))
    return f"{title} {source.left_topic}" if source.left_topic else title
