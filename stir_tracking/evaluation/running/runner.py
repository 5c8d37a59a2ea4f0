"""Scores every method on every clip of a dataset: in this process, in a process pool, or on a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
from tqdm import tqdm

from stir_tracking.datasets.clips import ANCHORS, ClipEntry
from stir_tracking.datasets.dataset import Dataset
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import FORECASTERS, TRACKERS, ClipResult, ClipResults, MethodKey
from stir_tracking.evaluation.running.cache import ResultCache
from stir_tracking.evaluation.running.config import EvaluationConfig, get_cached_method
from stir_tracking.evaluation.running.forecasting import forecast_clip
from stir_tracking.evaluation.running.tracking import Observer, track_clip
from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.settings import EvaluationSettings, TrackerSettings
from stir_tracking.tracking.tracker import Tracker


def evaluate_entry(
    entry: ClipEntry, methods: Sequence[MethodKey], config: EvaluationConfig, observer: Observer | None = None
) -> dict[MethodKey, ClipResult]:
    """Return the result of each method on one clip. `observer` receives the tracks of the first tracker."""
    try:
        clip = entry.open()
    except StirError as error:
        return {method: ClipResult(failure=str(error)) for method in methods}
    trackers = [method for method in methods if method.section == TRACKERS]
    results = track_clip(clip, trackers, config, observer) if trackers else {}
    for method in methods:
        if method.section == FORECASTERS and clip.protocol == ANCHORS:
            forecaster = get_cached_method(config.run_id, method, partial(make_forecaster, method.method))
            results[method] = forecast_clip(entry.key, clip, forecaster, config.evaluation)
    return results


def create_evaluation_config(
    dataset: Dataset,
    methods: Sequence[MethodKey],
    tracker: TrackerSettings,
    evaluation: EvaluationSettings,
    is_hardware_shared: bool,
) -> EvaluationConfig:
    """Resolve the device. Every method is instantiated, so that an invalid one raises before a clip is opened."""
    devices = set()
    for method in methods:
        if method.section == TRACKERS:
            devices.add(Tracker(settings=replace(tracker, tracker=method.method)).device)
        else:
            make_forecaster(method.method)
    return EvaluationConfig(replace(tracker, device=max(devices, default="cpu")), evaluation, is_hardware_shared)


def evaluate_dataset(
    dataset: Dataset,
    methods: Sequence[MethodKey],
    config: EvaluationConfig,
    output_directory: Path,
    jobs: int = 1,
    cluster: str | None = None,
) -> ClipResults:
    """Return the results by clip and method. Those that are cached in `output_directory` are not computed again."""
    cache = ResultCache(output_directory / "cache", config, methods)
    paths = {entry.key: cache.compute_paths(entry) for entry in dataset.entries}
    results: ClipResults = {}
    tasks = []
    for entry in dataset.entries:
        cached = {method: result for method, path in paths[entry.key].items() if (result := cache.load_result(path))}
        results[entry.key] = cached
        if uncached := [method for method in methods if method not in cached]:
            tasks.append((entry, uncached))
    clip_count = len(dataset.entries)
    with _open_executor(jobs, cluster) as executor:
        if executor is None:
            completed = ((entry, evaluate_entry(entry, uncached, config)) for entry, uncached in tasks)
        else:
            futures = {executor.submit(evaluate_entry, entry, uncached, config): entry for entry, uncached in tasks}
            completed = ((futures[future], future.result()) for future in as_completed(futures))
        for entry, clip_results in tqdm(
            completed, total=clip_count, initial=clip_count - len(tasks), unit="clip", disable=None
        ):
            for method, result in clip_results.items():
                cache.store_result(paths[entry.key][method], result)
            results[entry.key] |= clip_results
    cache.check_files_unchanged()
    return results


@contextmanager
def _open_executor(jobs: int, cluster: str | None) -> Iterator[Executor | None]:
    if cluster:
        from distributed import Client

        try:
            client = Client(cluster, timeout=10)
        except (OSError, ValueError) as error:
            raise StirError(f"no Dask cluster responds at {cluster}: {error}") from None
        with client:
            yield client.get_executor(pure=False)
    elif jobs > 1:
        thread_count = max((os.cpu_count() or 1) // jobs, 1)
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _initialize_worker, (thread_count,))
        try:
            yield pool
        except BrokenExecutor:
            raise StirError(
                "a worker was killed, possibly for lack of memory: decrease `jobs` and run again to resume"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield None


def _initialize_worker(thread_count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(thread_count)  # torch is not loaded yet
    cv2.setNumThreads(thread_count)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C terminates a worker immediately, without a traceback
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """`join` waits on a pipe, which closes even if the parent is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
