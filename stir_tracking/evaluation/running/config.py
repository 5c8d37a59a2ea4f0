"""The configuration of an evaluation, and the methods that a worker reuses across clips."""

import secrets
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from stir_tracking.settings import EvaluationSettings, TrackerSettings

_thread_state = threading.local()


@dataclass(frozen=True)
class EvaluationConfig:
    tracker: TrackerSettings
    evaluation: EvaluationSettings
    is_hardware_shared: bool = False
    """Several clips are tracked concurrently, which affects the measured latency."""
    run_id: str = field(default_factory=secrets.token_hex, repr=False)
    """Identifies this run in a process that outlives it, such as a cluster worker."""


def get_cached_method[T](run_id: str, key: Hashable, factory: Callable[[], T]) -> T:
    """Return this thread's method for `key`, because loading one takes longer than tracking a short clip.

    A new `run_id` clears the cache, because the method's files may have changed.
    """
    if getattr(_thread_state, "run_id", None) != run_id:
        _thread_state.run_id = run_id
        _thread_state.methods = {}
    if key not in _thread_state.methods:
        _thread_state.methods[key] = factory()
    return _thread_state.methods[key]
