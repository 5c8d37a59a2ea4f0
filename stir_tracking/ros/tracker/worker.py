"""The thread that does all tracking. It runs service calls in order, and only the latest of the pending frames."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class TrackingWorker:
    """If a task raises, `on_failure` is called and the result is None, so that the node keeps working."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._thread_pool = ThreadPoolExecutor(1)
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._latest_task: Callable[[], None] | None = None

    def create_on_thread[Result](self, factory: Callable[[], Result]) -> Result:
        """Call `factory` on the thread, because some torch settings are thread-local. Blocks, and may raise."""
        return self._thread_pool.submit(factory).result()

    def submit_latest(self, task: Callable[[], None] | None) -> None:
        """Queue `task`, replacing the previous `submit_latest` task if that is still pending. None only cancels."""
        with self._lock:
            has_pending_task = self._latest_task is not None
            self._latest_task = task
        if not has_pending_task:
            self.submit(self._run_latest_task)

    def submit[Result](self, task: Callable[[], Result]) -> "Future[Result | None]":
        """Queue `task` after all pending ones."""
        return self._thread_pool.submit(self._run_task, task)

    def stop(self) -> None:
        self._thread_pool.shutdown(cancel_futures=True)

    def _run_task[Result](self, task: Callable[[], Result]) -> Result | None:
        try:
            return task()
        except Exception as error:
            self._on_failure(error)
            return None

    def _run_latest_task(self) -> None:
        with self._lock:
            task = self._latest_task
            self._latest_task = None
        if task is not None:
            task()
