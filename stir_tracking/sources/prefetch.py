"""Prefetches items in background threads, for all readers. Results and exceptions keep their order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import islice, repeat

MAX_PREFETCH_COUNT = 8
MAX_PREFETCH_BYTES = 64 << 20


def prefetch_items[Item](items: Iterator[Item], count_bytes: Callable[[Item], int]) -> Generator[Item, None, None]:
    """Yield `items`, which one background thread iterates. `count_bytes` returns an item's size."""
    with ThreadPoolExecutor(1) as executor:
        jobs = repeat(partial(next, items, None))
        try:
            for item in _run_in_order(executor, jobs, lambda item: 1 if item is None else count_bytes(item)):
                if item is None:
                    return
                yield item
        finally:
            if isinstance(items, Generator):
                executor.submit(items.close)  # only the thread that opened an sqlite3 connection may close it


def prefetch_results[Item](
    jobs: Iterable[Callable[[], Item]], count_bytes: Callable[[Item], int], thread_count: int
) -> Generator[Item, None, None]:
    """Yield the results of independent `jobs`, which run in a thread pool."""
    with ThreadPoolExecutor(thread_count) as executor:
        yield from _run_in_order(executor, iter(jobs), count_bytes)


def _run_in_order[Item](
    executor: Executor, jobs: Iterator[Callable[[], Item]], count_bytes: Callable[[Item], int]
) -> Iterator[Item]:
    pending: deque[Future[Item]] = deque(map(executor.submit, islice(jobs, 1)))
    try:
        while pending:
            item = pending.popleft().result()
            queue_size = min(max(MAX_PREFETCH_BYTES // count_bytes(item), 1), MAX_PREFETCH_COUNT)
            pending.extend(map(executor.submit, islice(jobs, max(queue_size - len(pending), 0))))
            yield item
    finally:
        for future in pending:
            future.cancel()
