"""One recording's directory: its annotations, its last run, its labelled clips, and the task that writes to them."""

import secrets
import shlex
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stir_tracking.errors import StirError
from stir_tracking.pipeline.job import TrackingJob
from stir_tracking.pipeline.track_job import PARTIAL_TABLE, run_job
from stir_tracking.settings import TrackerSettings
from stir_tracking.utils.atomic_write import write_json
from stir_tracking.utils.output_directory import PARTIAL_MANIFEST, lock_output_directory
from stir_tracking.utils.text import read_json
from stir_tracking.view.annotations import find_range_error
from stir_tracking.view.clips import are_clips_outdated, plan_clips, write_clips
from stir_tracking.view.job import create_job, format_command
from stir_tracking.view.messages import format_count, format_page_message
from stir_tracking.view.recording import KEY_LENGTH, OpenRecording, RecordingIdentity, compute_fingerprint
from stir_tracking.view.store import AnnotationSnapshot, AnnotationStore
from stir_tracking.view.task import TaskCancelledError, WorkspaceTask

if TYPE_CHECKING:  # it imports matplotlib, which would delay opening a recording
    from stir_tracking.view.result import PageResult

RUN_FILES = ("tracks.csv", "regions.csv", "outlines.csv", "distances.csv", "summary.json")
DOWNLOAD_PATTERNS = (*(f"run/{name}" for name in RUN_FILES), "run/plots/[!.]*", "clips/[!.]*/[!.]*")


class Workspace:
    def __init__(self, recording: OpenRecording, settings: TrackerSettings, output_directory: Path) -> None:
        """Find or create the recording's directory in `output_directory`, and lock it until `close`."""
        identity = RecordingIdentity(recording.source)
        self.recording = recording
        self.directory = identity.find_directory(output_directory)
        self.key = self.directory.name[-KEY_LENGTH:]
        self.result_revision = secrets.token_hex(8)
        """Changes with each run, so that no window combines the data of two runs."""
        self.task: WorkspaceTask | None = None
        self._settings = settings
        self._run_directory = self.directory / "run"
        self._clips_directory = self.directory / "clips"
        self._provenance_path = self.directory / "tracked.json"  # the last run's inputs and warnings
        self._result: PageResult | None = None
        self._result_lock = threading.Lock()
        self._task_lock = threading.Lock()
        with ExitStack() as stack:
            stack.callback(recording.frame_cache.close)
            stack.enter_context(lock_output_directory(self.directory))
            self.store = AnnotationStore(self.directory, recording)
            identity.write_record(self.directory)
            self._exit_stack = stack.pop_all()
        recording.frame_cache.start_prefetching(is_paused=lambda: self.is_busy)

    @property
    def is_busy(self) -> bool:
        return self.task is not None and self.task.is_running

    @property
    def has_run(self) -> bool:
        return (self._run_directory / "summary.json").exists()

    def load_result(self) -> "PageResult | None":
        """Return the last run, which is read once and cached, or None if there is no run."""
        with self._result_lock:
            if self._result is None and self.has_run:
                from stir_tracking.view.result import PageResult

                self._result = PageResult(self._run_directory)
            return self._result

    def list_downloads(self) -> list[str]:
        """Return the relative paths that the page may download. Symlinks that leave the directory are excluded."""
        matches = [path for pattern in DOWNLOAD_PATTERNS for path in sorted(self.directory.glob(pattern))]
        files = [path for path in matches if path.is_file() and self.directory.resolve() in path.resolve().parents]
        return [*self.store.snapshot.points_files, *(str(path.relative_to(self.directory)) for path in files)]

    def compute_status(self) -> dict[str, Any]:
        """Return the errors, downloads, command and warnings for the saved annotations, and what is outdated."""
        snapshot = self.store.snapshot
        provenance = read_json(self._provenance_path) if self._provenance_path.exists() else {}
        fingerprints = self._compute_calibration_fingerprints()
        has_same_calibration = provenance.get("calibration", fingerprints) == fingerprints
        has_same_inputs = provenance.get("from") == self._describe_inputs(snapshot)
        can_track = snapshot.points_files and not snapshot.item_errors
        clip_plans = plan_clips(snapshot.annotations, self.recording, self._clips_directory)
        return {
            "problems": snapshot.item_errors,
            "range_error": find_range_error(snapshot.annotations, self.recording.frame_numbers),
            "files": self.list_downloads(),
            "command": format_command(self._create_job(snapshot), self.directory) if can_track else "",
            "notes": [*map(format_page_message, provenance.get("notes", [])), *self.store.backup_messages],
            "is_outdated": self.has_run and not (has_same_inputs and has_same_calibration),
            "are_clips_outdated": are_clips_outdated(clip_plans, self._clips_directory),
        }

    def start_task(self, task_type: Any) -> WorkspaceTask:
        """Start a task on the annotations as they are saved now. Only one task runs at a time."""
        with self._task_lock:
            snapshot = self.store.snapshot
            definitions: dict[str, tuple[str, Callable[[WorkspaceTask], str]]] = {
                "track": ("Tracking", partial(self._run_tracking, snapshot)),
                "figures": ("Drawing figures and video", self._draw_figures),
                "clip": ("Saving the labelled clip", partial(self._save_clips, snapshot)),
            }
            if not isinstance(task_type, str) or task_type not in definitions:
                raise StirError(f"unknown task {task_type!r:.40}: use one of {', '.join(definitions)}")
            if self.is_busy:
                raise StirError("another task is running: wait for it, or cancel it")
            self.task = WorkspaceTask(task_type, *definitions[task_type])
            return self.task

    def close(self) -> None:
        if self.task:
            self.task.cancel()
            self.task.join()
        self._exit_stack.close()

    def _create_job(self, snapshot: AnnotationSnapshot) -> TrackingJob:
        return create_job(snapshot.annotations, self.recording.source, self._settings)

    def _describe_inputs(self, snapshot: AnnotationSnapshot) -> dict[str, Any]:
        return {"command": format_command(self._create_job(snapshot), Path()), "files": snapshot.points_files}

    def _compute_calibration_fingerprints(self) -> list[str]:
        return [compute_fingerprint(path) for path in self.recording.source.calibration]

    def _run_tracking(self, snapshot: AnnotationSnapshot, task: WorkspaceTask) -> str:
        if snapshot.item_errors:
            raise StirError(f"Fix the errors in the list first: {next(iter(snapshot.item_errors.values()))}")
        if range_error := find_range_error(snapshot.annotations, self.recording.frame_numbers):
            raise StirError(range_error)
        fingerprints = self._compute_calibration_fingerprints()
        try:
            summary = run_job(self._create_job(snapshot), self._run_directory, task.report_progress)
        except TaskCancelledError:
            for name in (PARTIAL_TABLE, PARTIAL_MANIFEST):
                (self._run_directory / name).unlink(missing_ok=True)
            raise
        with self._result_lock:
            self._result = None
            self.result_revision = secrets.token_hex(8)
        provenance = {
            "from": self._describe_inputs(snapshot),
            "calibration": fingerprints,
            "notes": task.warning_messages,
        }
        write_json(self._provenance_path, provenance)
        return _format_run_summary(summary)

    def _draw_figures(self, task: WorkspaceTask) -> str:
        from stir_tracking.outputs.plots import plot_run

        plot_run(self._run_directory, video=True, progress=task.report_progress)
        return " ".join(["The figures are under Download.", *task.warning_messages])

    def _save_clips(self, snapshot: AnnotationSnapshot, task: WorkspaceTask) -> str:
        plans = plan_clips(snapshot.annotations, self.recording, self._clips_directory)
        backup_paths = write_clips(plans, self.recording, self._clips_directory, task.report_progress)
        label_count = sum(plan.label_count for plan in plans)
        sentences = [
            f"Saved {format_count(label_count, 'label')} in {format_count(len(plans), 'clip')}.",
            *(f"A clip with no current label is now {path}." for path in backup_paths),
            *task.warning_messages,
        ]
        if plans:
            sentences.append(f"To score: {shlex.join(['stir', 'evaluate', str(self._clips_directory)])}")
        return " ".join(sentences)


def _format_run_summary(summary: dict[str, Any]) -> str:
    text = f"Tracked {format_count(summary['tracked_frames'], 'frame')} in {'3D' if summary['has_3d'] else '2D'}."
    if summary["withheld_frames"]:
        scope = f" on {format_count(summary['withheld_frames'], 'frame')}" if summary["has_3d"] else ""
        text += f" Depth was withheld{scope}."
    return f"{text} Space plays the result."
