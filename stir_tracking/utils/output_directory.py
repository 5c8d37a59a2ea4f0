"""Commits a run to its output directory. Only unmodified results of the same command are ever deleted."""

import fcntl
import hashlib
import os
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.utils.atomic_write import remove_empty_directories, rename_all, report_full_disk, write_json
from stir_tracking.utils.text import read_json

STAGING_DIRECTORY = ".stir-partial"
BACKUP_DIRECTORY = "stir-backup"
"""Contains the files that a run displaced. The search for clips skips it."""
MANIFEST = ".stir-runs.json"
"""Records which run wrote each file, and the file's digest at that time."""
PARTIAL_MANIFEST = ".stir-partial.json"
"""Lists the partial files of a failed run, which leaves `MANIFEST` unchanged."""
TRACK_TABLE = "tracks.csv"
PLOT_DIRECTORY = "plots"
DERIVED_COMMANDS = ("plot", "forecast")
"""Their results are computed from the tables of the run that wrote `TRACK_TABLE`."""
MAX_LISTED_FILES = 8


class RunRecord(NamedTuple):
    command: str
    patterns: list[str]
    """Globs for every file that this type of run may write."""
    files: dict[str, str]
    """The digest of each file, by its path relative to the output directory."""


@contextmanager
def lock_output_directory(output_directory: Path) -> Iterator[None]:
    """Create `output_directory`, and lock it against other runs. The lock is released even if the process is killed."""
    should_remove = not output_directory.exists()  # if the run fails
    if output_directory.exists() and not output_directory.is_dir():
        raise StirError(f"{output_directory} is a file: specify an output directory")
    output_directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(output_directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        should_remove = False
        raise StirError(
            f"another run is writing to {output_directory}: wait for it, or choose another `output_directory`"
        ) from None
    else:
        yield
        should_remove = False
    finally:
        if should_remove:
            remove_empty_directories([output_directory])
        os.close(descriptor)


@contextmanager
def stage_outputs(
    output_directory: Path,
    command: str,
    patterns: Sequence[str],
    inputs: Iterable[Path | None] = (),
    partial_names: Mapping[str, str] | None = None,
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files move to `output_directory` on success. A failure changes nothing.

    `patterns` are globs for all that this type of run may write; without any, the run is not recorded. `inputs` are
    the files that it reads, which never move. `partial_names` maps a result's name to a file in `output_directory`
    that the caller writes instead of a staged one, and that remains after a failure.
    """
    partial_names = partial_names or {}
    with report_full_disk(output_directory), lock_output_directory(output_directory):
        staging_directory = output_directory / STAGING_DIRECTORY
        shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed run
        with _track_partial_files(output_directory, command, list(partial_names.values())):
            staging_directory.mkdir()
            try:
                yield staging_directory
                sources = {name: staging_directory / name for name in _list_files(staging_directory, ["**/*"])}
                sources |= {name: output_directory / partial_name for name, partial_name in partial_names.items()}
                input_paths = {path.resolve() for path in inputs if path is not None}
                check_writable(output_directory, sources, input_paths)
                digests = {name: _compute_digest(path) if patterns else "" for name, path in sources.items()}
                _commit(output_directory, RunRecord(command, list(patterns), digests), sources, input_paths)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)


def check_writable(output_directory: Path, names: Iterable[str], inputs: Iterable[Path | None]) -> None:
    """Raise if one of `names` is an input or a directory. Call it to fail early: a commit checks it too."""
    input_paths = {path.resolve() for path in inputs if path is not None}
    for name in names:
        if (output_directory / name).resolve() in input_paths or (output_directory / name).is_dir():
            raise StirError(
                f"{output_directory / name} is an input or a directory, and would be overwritten: "
                "choose another `output_directory`"
            )


def check_replaceable(output_directory: Path, names: Iterable[str]) -> None:
    """Raise if one of `names` is a user's file. For names that users' own inputs commonly have."""
    records = _read_manifest(output_directory)
    for name in names:
        if (output_directory / name).is_file() and not _is_unmodified(output_directory, name, records):
            raise StirError(
                f"{output_directory / name} already exists, and would be overwritten: choose another `output_directory`"
            )


def move_to_backup(path: Path, output_directory: Path) -> Path:
    """Back up a file or directory within `output_directory`. Returns the new path, relative to that."""
    backup = _choose_backup_directory(output_directory) / path.relative_to(output_directory)
    rename_all([(path, backup)])
    return backup.relative_to(output_directory)


@contextmanager
def _track_partial_files(directory: Path, command: str, names: list[str]) -> Iterator[None]:
    """Back up a partial file that no run recorded, and record the one that a failed run leaves."""
    records = _read_manifest(directory, PARTIAL_MANIFEST)
    if modified := [
        name for name in names if os.path.lexists(directory / name) and not _is_unmodified(directory, name, records)
    ]:
        backup_directory = _choose_backup_directory(directory)
        rename_all([(directory / name, backup_directory / name) for name in modified])
        _warn_of_backup(modified, backup_directory)
    try:
        yield
    except BaseException:
        with suppress(OSError):  # on a full disk the file stays unrecorded, so the next run backs it up
            if digests := {name: _compute_digest(directory / name) for name in _list_files(directory, names)}:
                _write_manifest(directory, [RunRecord(command, names, digests)], PARTIAL_MANIFEST)
        raise
    if names:
        (directory / PARTIAL_MANIFEST).unlink(missing_ok=True)


def _commit(directory: Path, run: RunRecord, sources: Mapping[str, Path], input_paths: set[Path]) -> None:
    """Move `sources` into `directory`. Each file that they displace is deleted or backed up."""
    staging_directory = directory / STAGING_DIRECTORY
    records = _read_manifest(directory)
    replaced = [
        record for record in records if record.command == run.command and set(record.patterns) & set(run.patterns)
    ]
    patterns = [pattern for record in (run, *replaced) for pattern in record.patterns]
    matching_names = set(_list_files(directory, patterns))
    displaced = {name for record in (run, *replaced) for name in record.files}
    for record in records:
        if record.files.keys() & run.files.keys():  # its other files could be mistaken for this run's
            displaced |= record.files.keys() & matching_names
    if _has_table_changes(directory, run, displaced):
        displaced |= _list_derived_files(directory, records)
    names = sorted(name for name in displaced if (directory / name).is_file() or (directory / name).is_symlink())
    names = [name for name in names if (directory / name).resolve() not in input_paths]
    deleted = [name for name in names if _is_unmodified(directory, name, replaced)]
    backed_up = sorted(set(names) - set(deleted))

    # Old files move first, so that a kill during the commit never leaves a mixture of two runs.
    backup_directory = _choose_backup_directory(directory)
    trash_directory = staging_directory / STAGING_DIRECTORY
    moves = [(directory / name, backup_directory / name) for name in backed_up]
    moves += [(directory / name, trash_directory / name) for name in deleted]
    if run.patterns:
        remaining = [
            record._replace(files={name: digest for name, digest in record.files.items() if name not in displaced})
            for record in records
            if record not in replaced
        ]
        _write_manifest(staging_directory, [*remaining, run])
        if (directory / MANIFEST).is_file():
            moves.append((directory / MANIFEST, trash_directory / MANIFEST))
        moves.append((staging_directory / MANIFEST, directory / MANIFEST))
    rename_all([*moves, *((source, directory / name) for name, source in sources.items())])
    remove_empty_directories(directory / parent for name in names for parent in Path(name).parents[:-1])

    if backed_up:
        _warn_of_backup(backed_up, backup_directory)
    unrelated_names = [name for name in _list_files(directory, patterns) if name not in run.files]
    if unrelated_names := [name for name in unrelated_names if (directory / name).resolve() not in input_paths]:
        message = f"not from this run, and left unchanged in {directory}: {', '.join(unrelated_names)}"
        warnings.warn(message, StirWarning, stacklevel=1)


def _has_table_changes(directory: Path, run: RunRecord, displaced: set[str]) -> bool:
    """Return whether `run` replaces `TRACK_TABLE`, and adds, removes or changes a table."""
    if TRACK_TABLE not in run.files or not (directory / TRACK_TABLE).is_file():
        return False
    digests = {
        name: _compute_digest(directory / name) for name in _list_files(directory, ["*.csv"]) if name in displaced
    }
    return digests != {name: digest for name, digest in run.files.items() if name.endswith(".csv")}


def _list_derived_files(directory: Path, records: Sequence[RunRecord]) -> set[str]:
    names = {name for record in records if record.command in DERIVED_COMMANDS for name in record.files}
    plot_records = [] if (directory / PLOT_DIRECTORY).is_symlink() else _read_manifest(directory / PLOT_DIRECTORY)
    names |= {
        f"{PLOT_DIRECTORY}/{name}" for record in plot_records if record.command == "plot" for name in record.files
    }
    if {record.command for record in plot_records} == {"plot"}:
        names.add(f"{PLOT_DIRECTORY}/{MANIFEST}")
    return names


def _warn_of_backup(names: Sequence[str], backup_directory: Path) -> None:
    names = [name for name in names if Path(name).name != MANIFEST]
    listing = ", ".join(names[:MAX_LISTED_FILES])
    if len(names) > MAX_LISTED_FILES:
        listing += f" and {len(names) - MAX_LISTED_FILES} more"
    if names:
        message = f"moved to {backup_directory}, because you or another command wrote them: {listing}"
        warnings.warn(message, StirWarning, stacklevel=1)


def _list_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return sorted({str(path.relative_to(directory)) for path in paths if path.is_file()})


def _read_manifest(directory: Path, name: str = MANIFEST) -> list[RunRecord]:
    """Return no records if the manifest is missing or invalid, so that every file counts as the user's."""
    try:
        records = [RunRecord(**entry) for entry in read_json(directory / name)]
        paths = [Path(path) for record in records for path in (*record.patterns, *record.files.keys())]
    except (StirError, TypeError, AttributeError):
        return []
    return records if all(path.parts and not path.is_absolute() and ".." not in path.parts for path in paths) else []


def _write_manifest(directory: Path, records: Iterable[RunRecord], name: str = MANIFEST) -> None:
    write_json(directory / name, [record._asdict() for record in records if record.files])


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_unmodified(directory: Path, name: str, records: Iterable[RunRecord]) -> bool:
    """Return whether `directory / name` is a regular file with the content that one of `records` wrote."""
    path = directory / name
    digests = [record.files[name] for record in records if name in record.files]
    return bool(digests) and path.is_file() and not path.is_symlink() and _compute_digest(path) in digests


def _choose_backup_directory(output_directory: Path) -> Path:
    """Return a path in `output_directory` that is named by the time, and does not exist yet."""
    timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
    names = (f"{timestamp}_{index}" if index else timestamp for index in count())
    return next(path for name in names if not (path := output_directory / BACKUP_DIRECTORY / name).exists())
