"""Caches each clip's results on disk, so that a killed run resumes. The key covers code, weights, settings and data."""

import hashlib
import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import stir_tracking
from stir_tracking.baselines.registry import (
    CLASSICAL_BACKENDS,
    BackendChoice,
    find_cloned_files,
    is_plugin,
    parse_tracker_name,
)
from stir_tracking.datasets.clips import ClipEntry
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import TRACKERS, ClipResult, MethodKey
from stir_tracking.evaluation.running.config import EvaluationConfig
from stir_tracking.utils.atomic_write import write_text
from stir_tracking.utils.text import read_json

FileSignature = tuple[str, int, int, int, int]
"""Path, inode, size, mtime and ctime. A copy can preserve the size and the mtime, but never the ctime."""


class ResultCache:
    def __init__(self, directory: Path, config: EvaluationConfig, methods: Sequence[MethodKey]) -> None:
        self._directory = directory
        package_paths = sorted(Path(stir_tracking.__file__).parent.rglob("*"))
        code = [path.read_bytes() for path in package_paths if path.is_file() and "__pycache__" not in path.parts]
        self._run_digest = _compute_digest([repr(config).encode(), *code])
        self._files = {method: list(_list_method_files(method, config.tracker.weights)) for method in methods}
        self._signatures = {method: _read_signatures(files) for method, files in self._files.items()}

    def compute_paths(self, entry: ClipEntry) -> dict[MethodKey, Path]:
        """Return the cache file of each method for the clip `entry`."""
        clip_key = repr((entry.key, entry.metadata, _read_signatures([entry.path, *entry.files])))
        keys = {method: f"{self._run_digest}{clip_key}{self._compute_key(method)}" for method in self._signatures}
        return {method: self._directory / f"{_compute_digest([key.encode()])}.json" for method, key in keys.items()}

    def check_files_unchanged(self) -> None:
        """Workers load a method's files at different times, so a change may have mixed two versions in one result."""
        for method, files in self._files.items():
            if _read_signatures(files) != self._signatures[method]:
                raise StirError(f"the files of {method.name} changed during the run: run it again")

    def _compute_key(self, method: MethodKey) -> str:
        if method.section == TRACKERS and is_plugin(method.method):
            return secrets.token_hex()  # never a cache hit, because the files that a plug-in reads are unknown
        return f"{method}{self._signatures[method]}{_read_signatures(_list_download_directories(method))}"

    @staticmethod
    def load_result(path: Path) -> ClipResult | None:
        try:
            return ClipResult(**read_json(path))
        except (StirError, TypeError):
            return None

    @staticmethod
    def store_result(path: Path, result: ClipResult) -> None:
        """A failure is not stored, so that the next run retries it."""
        if not result.failure:
            write_text(path, json.dumps(asdict(result), default=lambda number: number.item()))


def _list_method_files(method: MethodKey, matcher_weights: str) -> Iterator[Path]:
    """Yield the weights and code that the user specified or cloned for `method`."""
    if method.section != TRACKERS:
        names = [method.method] if Path(method.method).is_file() else []
    elif is_plugin(method.method):
        module = method.method.rpartition(":")[0]
        names = [module] if module.endswith(".py") else []
    else:
        names = [matcher_weights, *(backend.weights for backend in _list_backends(method))]
    yield from map(Path, filter(None, names))
    for backend in _list_backends(method):
        yield from find_cloned_files(backend.name)


def _list_download_directories(method: MethodKey) -> list[Path]:
    """Return the directories into which published networks and LPIPS download their weights."""
    needs_lpips = method.section != TRACKERS and find_spec("torchmetrics") is not None
    if not needs_lpips and all(
        backend.name in ("matcher", *CLASSICAL_BACKENDS.values()) for backend in _list_backends(method)
    ):
        return []
    import torch

    return [Path(torch.hub.get_dir(), "checkpoints")]


def _list_backends(method: MethodKey) -> list[BackendChoice]:
    is_published = method.section == TRACKERS and method.method.lower() != "tether" and not is_plugin(method.method)
    return list(parse_tracker_name(method.method)[1].values()) if is_published else []


def _read_signatures(paths: Iterable[Path]) -> list[FileSignature]:
    """Return the signature of each file in `paths`, recursing into directories."""
    stats = {file: file.stat() for path in paths for file in (path, *path.rglob("*")) if file.is_file()}
    return sorted(
        (str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()
    )


def _compute_digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]
