"""A long-running operation in a thread, with progress and cancellation."""

import secrets
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.view.messages import format_page_message

MIN_ESTIMATION_SECONDS = 2.0  # an earlier estimate of the remaining time is too noisy


class TaskCancelledError(Exception):
    pass


class WorkspaceTask:
    def __init__(self, task_type: str, description: str, function: Callable[["WorkspaceTask"], str]) -> None:
        """Start `function`, which returns the message for the user. `description` is displayed while it runs."""
        self.warning_messages: list[str] = []
        self.status: dict[str, Any] = {}
        """The JSON that the page polls. Its state is running, done, cancelled or failed."""
        self._id = secrets.token_hex(8)
        self._type = task_type
        self._description = description
        self._is_cancelled = False
        self._first_progress_time: float | None = None
        self._set_status("running", description)
        self._thread = threading.Thread(target=self._run_function, args=[function], daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return bool(self.status["state"] == "running")

    def report_progress(self, done_count: int, total_count: int) -> None:
        """Update the status. Raise `TaskCancelledError` if the task was cancelled."""
        if self._is_cancelled:
            raise TaskCancelledError
        self._first_progress_time = self._first_progress_time or time.monotonic()
        elapsed_seconds = time.monotonic() - self._first_progress_time
        text = f"{self._description}: {100 * done_count // max(total_count, done_count, 1)}%"
        if elapsed_seconds > MIN_ESTIMATION_SECONDS and 0 < done_count < total_count:
            remaining_seconds = elapsed_seconds * (total_count - done_count) / done_count
            duration = f"{remaining_seconds / 60:.0f} min" if remaining_seconds > 90 else f"{remaining_seconds:.0f} s"
            text += f", about {duration} left"
        self._set_status("running", text, done=done_count, total=total_count)

    def cancel(self) -> None:
        self._is_cancelled = True

    def join(self) -> None:
        self._thread.join()

    def _set_status(self, state: str, text: str, **progress: int) -> None:
        self.status = {"id": self._id, "kind": self._type, "state": state, "text": text, **progress}

    def _run_function(self, function: Callable[["WorkspaceTask"], str]) -> None:
        show_warning = warnings.showwarning

        def record_warning(message: Warning | str, category: type[Warning], *arguments: Any) -> None:
            if issubclass(category, StirWarning) and str(message) not in self.warning_messages:
                self.warning_messages.append(str(message))
            show_warning(message, category, *arguments)

        warnings.showwarning = record_warning  # type: ignore[assignment]
        state = "failed"
        try:
            text = function(self)
            state = "done"
        except TaskCancelledError:
            text = "Cancelled. Earlier results are unchanged."
            state = "cancelled"
        except (StirError, OSError) as error:
            text = str(error)
        except ModuleNotFoundError as error:
            text = str(make_missing_module_error("this", error))
        except Exception as error:  # otherwise the page would poll forever after a bug
            traceback.print_exc()
            text = f"{self._description} failed with {error!r}: see the traceback in the terminal"
        warnings.showwarning = show_warning
        self._set_status(state, format_page_message(text))
