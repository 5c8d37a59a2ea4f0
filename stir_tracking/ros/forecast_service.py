"""The predictor node's `forecast` service.

The forecaster runs in a subprocess, because importing torch or running a slow model would hold the node's GIL. A
worker thread waits for it, so that `predicted` keeps its rate.
"""

import multiprocessing
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from rclpy.callback_groups import MutuallyExclusiveCallbackGroup
from std_msgs.msg import Header
from stir_msgs.srv import Forecast

from stir_tracking.errors import StirError
from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.ros.base.node import StirNode
from stir_tracking.ros.messages.convert import to_image_message, to_pixel_array, to_point_messages, to_rgb

MAX_IMAGE_BYTES = 256 << 20


class ForecastService:
    def __init__(self, node: StirNode, forecaster_name: str) -> None:
        self._node = node
        self._executor = ThreadPoolExecutor(1)
        self._worker = ForecastWorker(forecaster_name)
        if forecaster_name != "default":  # reject a wrong name or file at start-up; the default loads on first use
            self._worker.call_forecaster()
        node.create_service(Forecast, "forecast", self._on_request, callback_group=MutuallyExclusiveCallbackGroup())

    def stop(self) -> None:
        self._worker.stop()
        self._executor.shutdown()

    async def _on_request(self, request: Forecast.Request, response: Forecast.Response) -> Forecast.Response:
        try:
            await self._node.await_future(self._executor.submit(self._fill_response, request, response))
        except StirError as error:
            response.reason = str(error)
        return response

    def _fill_response(self, request: Forecast.Request, response: Forecast.Response) -> None:
        history = to_pixel_array(request.history)
        size = (request.image_width, request.image_height) if request.image_width or request.image_height else None
        if len(request.mask) not in (0, len(history)):
            raise StirError(
                f"the mask has {len(request.mask)} entries for {len(history)} points: pass one per point, or none"
            )
        history[np.flatnonzero(np.logical_not(request.mask))] = np.nan
        forecast = self._worker.call_forecaster(history, request.steps, size, list(map(to_rgb, request.images)))
        if sum(image.nbytes for image in forecast.images) > MAX_IMAGE_BYTES:
            raise StirError(f"{request.steps} frames are too many for one response: reduce `steps`, or send no images")
        response.pixels = to_point_messages(forecast.pixels)
        response.variances = forecast.variances.tolist()
        response.images = [to_image_message(image, Header()) for image in forecast.images]


class ForecastWorker:
    """The subprocess, which starts at the first call and restarts if it has exited. Not thread-safe."""

    def __init__(self, forecaster_name: str) -> None:
        self._forecaster_name = forecaster_name
        self._process: BaseProcess | None = None

    def call_forecaster(self, *arguments: Any) -> Any:
        """Return `Forecaster.forecast(*arguments)`. Without arguments, only load the forecaster."""
        if self._process is None or not self._process.is_alive():
            context = multiprocessing.get_context("spawn")
            self._pipe, child_pipe = context.Pipe()
            process = context.Process(target=_serve_requests, args=(child_pipe, self._forecaster_name), daemon=True)
            with child_pipe:
                process.start()
            self._process = process
        try:
            self._pipe.send(arguments)
            result = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise StirError("the forecaster exited without a response, possibly out of memory: see the log") from None
        if isinstance(result, StirError):
            raise result
        return result

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()


def _serve_requests(pipe: Connection, forecaster_name: str) -> None:
    """Run until the pipe closes, which it does however the node exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    load_forecaster = cache(make_forecaster)
    with suppress(EOFError, ConnectionError):
        while True:
            arguments = pipe.recv()
            try:
                forecaster = load_forecaster(forecaster_name)
                pipe.send(forecaster.forecast(*arguments) if arguments else None)
            except StirError as error:
                pipe.send(StirError(str(error)))
            except ModuleNotFoundError as error:
                pipe.send(make_missing_module_error("the forecaster", error))
