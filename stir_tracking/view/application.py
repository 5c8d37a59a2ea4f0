"""The server's state: the open workspace, and the directory from which other recordings can be opened."""

import threading
from pathlib import Path

from stir_tracking.errors import StirError
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.source import SourceConfig
from stir_tracking.view.file_listing import FileListing, is_recording_collection, scan_directory
from stir_tracking.view.recording import OpenRecording
from stir_tracking.view.workspace import Workspace


class ViewApplication:
    def __init__(
        self,
        default_source: SourceConfig,
        settings: TrackerSettings,
        output_directory: Path,
        should_force_listing: bool = False,
    ) -> None:
        """`default_source.input` is either the only recording that can be opened, or a directory of recordings.

        With `should_force_listing`, it is listed even if it is itself a recording, such as an image directory.
        """
        self.default_source = default_source
        self.output_directory = output_directory.absolute()
        self.has_listing = should_force_listing or is_recording_collection(default_source.input)
        self.listing: FileListing | None = None
        self.workspace: Workspace | None = None
        self._settings = settings
        self._lock = threading.Lock()
        if not self.has_listing:
            self.open_recording(default_source)

    def refresh_listing(self) -> FileListing:
        self.listing = scan_directory(self.default_source.input)
        return self.listing

    def open_recording(self, source: SourceConfig) -> None:
        """Replace the current workspace. It stays open if `source` cannot be read."""
        with self._lock:
            if self.workspace and self.workspace.is_busy:
                raise StirError(f"a task is running on {self.workspace.recording.title}: wait for it, or cancel it")
            base_directory = self.default_source.input if self.has_listing else Path()
            recording = OpenRecording(source, base_directory.resolve())
            self.close()
            self.workspace = Workspace(recording, self._settings, self.output_directory)

    def close(self) -> None:
        if workspace := self.workspace:
            self.workspace = None
            workspace.close()
