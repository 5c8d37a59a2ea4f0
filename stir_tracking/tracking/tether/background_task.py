"""A task for the second core, in steps short enough for the intervals in which that core is idle."""

from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor


class BackgroundTask[Result]:
    """`steps` yields None after each step but the last, and then the result. `executor` must have one thread."""

    def __init__(self, executor: ThreadPoolExecutor, steps: Generator[Result | None, None, None]) -> None:
        self._executor = executor
        self._steps = steps
        self._futures: list[Future[list[Result | None]]] = []

    def submit_step(self) -> None:
        self._futures.append(self._executor.submit(lambda: [next(self._steps, None)]))

    def submit_remaining_steps(self) -> None:
        self._futures.append(self._executor.submit(lambda: list(self._steps)))

    def wait_for_result(self) -> Result:
        if all(value is None for future in self._futures for value in future.result()):
            self.submit_remaining_steps()
        return next(value for future in self._futures for value in future.result() if value is not None)
