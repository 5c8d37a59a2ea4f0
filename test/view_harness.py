"""Starts `stir view`, in a subprocess or in a thread, and navigates its page."""

import logging
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from view_browsers import Position, Window, wait_until
from werkzeug.serving import make_server

from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.source import SourceConfig
from stir_tracking.view.application import ViewApplication
from stir_tracking.view.routes import create_flask_app
from stir_tracking.view.server import AccessControlMiddleware

logging.getLogger("werkzeug").setLevel(logging.WARNING)  # omits the access log from failure reports


@contextmanager
def serve_in_subprocess(*arguments: object, working_directory: Path | None = None) -> Iterator[SimpleNamespace]:
    """Yield the `url` and `port` of `stir view ARGUMENTS`. The process is killed on exit."""
    command = [sys.executable, "-m", "stir_tracking", "view", *map(str, arguments), "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=working_directory) as process:
        try:
            match = re.search(r"http://127.0.0.1:(\d+)/\S+", process.stdout.readline())
            yield SimpleNamespace(url=match[0], port=int(match[1]))
        finally:
            process.kill()


@contextmanager
def serve_in_thread(
    source: SourceConfig, output_directory: Path, tracker: str = "control"
) -> Iterator[SimpleNamespace]:
    """Yield the `url`, the `port` and the initial `workspace` of a server in this process."""
    with closing(ViewApplication(source, TrackerSettings(tracker), output_directory)) as application:
        middleware = AccessControlMiddleware(create_flask_app(application))
        server = make_server("127.0.0.1", 0, middleware, threaded=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.port}/{middleware.token}/"
            yield SimpleNamespace(url=url, port=server.port, workspace=application.workspace)
        finally:
            server.shutdown()


def wait_for_frame(window: Window, number: int) -> None:
    window.wait_for_element(f"#image[data-frame='{number}'][aria-busy=false]")


def go_to_frame(window: Window, number: int) -> None:
    window.fill_input("#frame", str(number))
    window.press_keys("Enter")
    wait_for_frame(window, number)


def wait_for_task(window: Window) -> str:
    """Return the final message of the task that was just started."""
    wait_until(lambda: not window.get_properties("#running"))
    return window.get_text("#task-text")


def get_bounds(window: Window, selector: str) -> dict[str, float]:
    return window.evaluate("(selector) => document.querySelector(selector).getBoundingClientRect().toJSON()", selector)


def to_screen_position(window: Window, image_size: Position, pixel: Position) -> Position:
    """Valid while the image is fitted to the canvas."""
    bounds = get_bounds(window, "#image")
    scale = min(bounds["width"] / image_size[0], bounds["height"] / image_size[1])
    centre = (bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)
    return [centre[axis] + (pixel[axis] - (image_size[axis] - 1) / 2) * scale for axis in (0, 1)]
