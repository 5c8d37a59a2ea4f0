"""Atomic writes and renames, so that a failure such as a full disk never corrupts earlier results."""

import errno
import json
import math
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stir_tracking.errors import StirError

SCHEMA_VERSION = 1
_FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FULL_DISK_SQLITE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path to write. It becomes `path` on success, and is deleted on failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: NaN and infinity become null."""
    write_text(path, json.dumps(_to_json_value(content), indent=1) + "\n")


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Rename each (source, target) in order, creating directories, and roll back on failure.

    A target must not exist at the time of its rename.
    """
    created: list[Path] = []
    attempted: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            created += [parent for parent in reversed(target.parents) if not parent.exists()]
            target.parent.mkdir(parents=True, exist_ok=True)
            attempted.append((source, target))  # before the call, as an interrupt may arrive when it returns
            source.replace(target)
    except BaseException:
        for source, target in reversed(attempted):
            with suppress(FileNotFoundError):
                target.replace(source)
        remove_empty_directories(reversed(created))
        raise


def remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()


@contextmanager
def report_full_disk(directory: Path) -> Iterator[None]:
    """Raise `StirError` for an exception that is, or was raised while handling, a lack of space in `directory`."""
    try:
        yield
    except StirError:
        raise
    except Exception as error:
        if reason := _find_full_disk_cause(error):
            hint = "free space on its disk, or choose another output directory"
            raise StirError(f"cannot write to {directory} ({reason}): {hint}") from error
        raise


def _find_full_disk_cause(error: BaseException | None) -> str:
    """torch and Matplotlib raise unrelated exceptions when they close a file after a failed write."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _FULL_DISK_ERRNOS:
            return os.strerror(error.errno)
        if getattr(error, "sqlite_errorcode", 0) & 0xFF in _FULL_DISK_SQLITE_CODES:
            return str(error)
        error = error.__context__
    return ""
