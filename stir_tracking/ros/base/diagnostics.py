"""Reports a node's current problems on /diagnostics, and logs every problem once."""

import re
import threading
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node

OK = DiagnosticStatus.OK
WARN = DiagnosticStatus.WARN
ERROR = DiagnosticStatus.ERROR
TRANSIENT_DURATION = 3.0  # seconds


class DiagnosticProblem(NamedTuple):
    level: bytes
    text: str

    @property
    def deduplication_key(self) -> str:
        """The text without its numeric values. Digits within a name or an image size are kept."""
        return re.sub(r"(?<![\w.])[-+]?\d[\d.]*(?![\w.])", "", self.text)


class _TransientProblem(NamedTuple):
    problem: DiagnosticProblem
    expires_at: float

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self.expires_at


class DiagnosticsPublisher:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._publisher = node.create_publisher(DiagnosticArray, "/diagnostics", 10)
        self._lock = threading.Lock()
        self._transients: dict[str, _TransientProblem] = {}
        self._logged_keys: set[str] = set()

    def report_transient(self, category: str, problem: DiagnosticProblem, duration: float = TRANSIENT_DURATION) -> None:
        """Report a one-time event for `duration` seconds, or until the next one in `category`. Thread-safe."""
        with self._lock:
            previous = self._transients.pop(category, None)
            self._transients[category] = _TransientProblem(problem, time.monotonic() + duration)
        is_repeat = previous and previous.is_active and previous.problem.deduplication_key == problem.deduplication_key
        if not is_repeat:
            self._node.get_logger().warning(problem.text)

    def clear_transient(self, category: str) -> None:
        with self._lock:
            self._transients.pop(category, None)

    def publish(self, persistent: Sequence[DiagnosticProblem], values: Mapping[str, object]) -> None:
        """Publish one status: the active transient problems, newest first, and `persistent`, sorted by severity."""
        with self._lock:
            transient = [entry.problem for entry in reversed(self._transients.values()) if entry.is_active]
        self._log_changes(persistent, transient)
        problems = sorted([*transient, *persistent], key=lambda problem: problem.level, reverse=True)
        status = DiagnosticStatus(
            level=max((problem.level for problem in problems), default=OK),
            name=self._node.get_fully_qualified_name().lstrip("/"),
            message="; ".join(problem.text for problem in problems) or "OK",
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        message = DiagnosticArray(status=[status])
        message.header.stamp = self._node.get_clock().now().to_msg()
        self._publisher.publish(message)

    def _log_changes(self, persistent: Sequence[DiagnosticProblem], transient: Sequence[DiagnosticProblem]) -> None:
        for problem in persistent:
            if problem.deduplication_key not in self._logged_keys:
                self._node.get_logger().warning(problem.text)
        if self._logged_keys and not (persistent or transient):
            self._node.get_logger().info("all reported problems have cleared")
        self._logged_keys = {problem.deduplication_key for problem in (*persistent, *transient)}
