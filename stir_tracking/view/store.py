"""Stores the annotations in work.json, and writes the points files that are derived from them."""

import json
import os
import threading
from collections.abc import Container
from pathlib import Path
from typing import Any, NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.utils.atomic_write import SCHEMA_VERSION, replace_atomically, write_text
from stir_tracking.utils.output_directory import move_to_backup
from stir_tracking.utils.text import read_json
from stir_tracking.view.annotations import AnnotationParser, Annotations, create_empty_document, find_item_errors
from stir_tracking.view.job import format_points_files
from stir_tracking.view.recording import OpenRecording


class EditConflictError(Exception):
    """The edit is based on a revision that another window has replaced."""


class AnnotationSnapshot(NamedTuple):
    document: Any
    """The JSON form of `annotations`, as the page sent it."""
    revision: str
    annotations: Annotations
    item_errors: dict[str, str]
    points_files: dict[str, str]
    """The text of each file, by its path relative to the workspace directory."""


class AnnotationStore:
    def __init__(self, directory: Path, recording: OpenRecording) -> None:
        self.backup_messages: list[str] = []
        """One for each points file that was edited externally and backed up."""
        self._directory = directory
        self._path = directory / "work.json"
        self._parser = AnnotationParser(recording.image_size, recording.stamps)
        self._lock = threading.Lock()
        stored: Any = {"work": create_empty_document(), "revision": ""}
        if self._path.exists():
            stored = read_json(self._path)
        try:
            # Released files may lack `removed_points`.
            self.snapshot = self._create_snapshot({"removed_points": []} | stored["work"], stored["revision"])
        except (StirError, LookupError, TypeError) as error:
            raise StirError(f"{self._path} is invalid for {recording.title} ({error}): move it away") from None
        self._write_points_files(self.snapshot.points_files)

    def save_document(self, document: Any, revision: str, base_revisions: Container[str]) -> None:
        """Store `document` as `revision`. Raise `EditConflictError` if `base_revisions` lacks the stored revision."""
        with self._lock:
            if self.snapshot.revision not in base_revisions:
                raise EditConflictError("the annotations were changed in another window")
            snapshot = self._create_snapshot(document, revision)
            with replace_atomically(self._path) as temporary_path, temporary_path.open("w") as file:
                file.write(json.dumps({"schema_version": SCHEMA_VERSION, "revision": revision, "work": document}))
                file.flush()
                os.fsync(file.fileno())  # labels take hours to make, and must survive a power failure
            previous_files = self.snapshot.points_files
            self.snapshot = snapshot
            self._write_points_files(previous_files)

    def _create_snapshot(self, document: Any, revision: str) -> AnnotationSnapshot:
        annotations = self._parser.parse_document(document)
        item_errors = find_item_errors(annotations, self._parser.image_size)
        points_files = format_points_files(annotations, item_errors)
        return AnnotationSnapshot(document, revision, annotations, item_errors, points_files)

    def _write_points_files(self, previous_files: dict[str, str]) -> None:
        """A file that matches neither `previous_files` nor its new text was edited by the user, and is backed up."""
        for name in previous_files.keys() | self.snapshot.points_files.keys():
            path = self._directory / name
            new_text = self.snapshot.points_files.get(name)
            existing_text = path.read_bytes().decode(errors="replace") if path.is_file() else None
            if existing_text == new_text:
                continue
            if existing_text not in (None, previous_files.get(name)):
                backup_path = move_to_backup(path, self._directory)
                self.backup_messages.append(f"{name} was edited outside this page. That version is now {backup_path}.")
            if new_text is None:
                path.unlink(missing_ok=True)
            else:
                write_text(path, new_text)
