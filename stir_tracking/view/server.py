"""The HTTP server. It listens on loopback, and accepts only requests from the user's own page."""

import errno
import logging
import os
import re
import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Iterable
from contextlib import closing
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from waitress import create_server
from werkzeug import Request, Response
from werkzeug.utils import redirect

from stir_tracking.errors import StirError
from stir_tracking.view.application import ViewApplication
from stir_tracking.view.routes import create_flask_app

ADDRESS = "127.0.0.1"
DEFAULT_PORT = 8750
THREAD_COUNT = 8  # more than a browser's concurrent requests, so that a slow frame blocks no other request
MAX_REQUEST_BYTES = 64 << 20
ONE_TIME_TOKEN_LIFETIME_SECONDS = 120
# Other host names are rejected, against DNS rebinding. Any port is accepted, as an SSH tunnel may use another.
LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # keeps patient images out of the browser's disk cache
}


class AccessControlMiddleware:
    """Serves `app` under /TOKEN/. The token is not a cookie, because browsers send those to every port of a host."""

    def __init__(self, app: WSGIApplication) -> None:
        self.token = secrets.token_urlsafe(24)
        self._app = app
        self._expiry_by_one_time_token: dict[str, float] = {}

    def create_one_time_token(self) -> str:
        """Return a token that redirects to the page once, for a command line that other local users can read."""
        token = secrets.token_urlsafe(24)
        self._expiry_by_one_time_token[token] = time.monotonic() + ONE_TIME_TOKEN_LIFETIME_SECONDS
        return token

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        def start_secured_response(status: str, headers: list[tuple[str, str]], *exc_info: Any) -> Any:
            return start_response(status, list((dict(headers) | SECURITY_HEADERS).items()), *exc_info)

        return self._select_handler(environ)(environ, start_secured_response)

    def _select_handler(self, environ: WSGIEnvironment) -> WSGIApplication:
        if not _is_same_origin(Request(environ)):
            return Response("stir view accepts only requests from its own page, on 127.0.0.1 or localhost.", 403)
        token, separator, subpath = environ["PATH_INFO"].removeprefix("/").partition("/")
        is_valid_token = secrets.compare_digest(token.encode(), self.token.encode())
        if is_valid_token and separator:
            environ.update(SCRIPT_NAME=f"/{token}", PATH_INFO=f"/{subpath}")
            return self._app
        if is_valid_token or self._expiry_by_one_time_token.pop(token, 0) > time.monotonic():
            return redirect(f"/{self.token}/")
        return Response("This link is incomplete or expired: open the link that stir view printed at startup.", 403)


def run_server(application: ViewApplication, port: int | None, should_open_browser: bool) -> None:
    """Print the page's link, and serve until interrupted. With `port` None, use the default port or a free one."""
    with closing(application), _create_listener(port) as listener:
        middleware = AccessControlMiddleware(create_flask_app(application))
        port = listener.getsockname()[1]
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)
        server = create_server(
            middleware, sockets=[listener], threads=THREAD_COUNT, max_request_body_size=MAX_REQUEST_BYTES
        )
        print(f"Open http://{ADDRESS}:{port}/{middleware.token}/")
        if "SSH_CONNECTION" in os.environ:
            print(f"From your own machine, first run: ssh -N -L {port}:{ADDRESS}:{port} {socket.gethostname()}")
        elif should_open_browser and ("DISPLAY" in os.environ or "WAYLAND_DISPLAY" in os.environ):
            url = f"http://{ADDRESS}:{port}/{middleware.create_one_time_token()}"
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        print(f"Changes are saved automatically under {application.output_directory}. Ctrl+C stops.", flush=True)
        server.run()


def _create_listener(port: int | None) -> socket.socket:
    """A fixed default port keeps an SSH tunnel, and unsaved changes in the browser's storage, valid after a restart."""
    try:
        return socket.create_server((ADDRESS, DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return socket.create_server((ADDRESS, 0))
        reason = os.strerror(error.errno or 0)
        raise StirError(f"cannot listen on port {port}: {reason}: choose another `port`") from None


def _is_same_origin(request: Request) -> bool:
    """Only a navigation may come from another site, such as a link in a browser-based terminal."""
    host = request.headers.get("Host", "")
    is_navigation = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
    return (
        LOOPBACK_HOST_PATTERN.fullmatch(host) is not None
        and request.headers.get("Origin") in (None, f"http://{host}")
        and (is_navigation or request.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin"))
    )
