"""Blocking service clients for the evaluator's main thread. A call returns a response or raises `RemoteNodeError`."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from rclpy.node import Node
from std_msgs.msg import Header
from stir_msgs.srv import Forecast as ForecastService

from stir_tracking.errors import StirError
from stir_tracking.forecasting.forecasters import Forecast, Forecaster
from stir_tracking.frames import Array, Size
from stir_tracking.ros.messages.convert import to_image_message, to_pixel_array, to_point_messages, to_rgb


class RemoteNodeError(StirError):
    """A failure of the node under evaluation, as opposed to an invalid clip."""


def wait_until(condition: Callable[[], Any], timeout: float) -> bool:
    """Poll `condition` for up to `timeout` seconds, and return whether it became true."""
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


class BlockingServiceClient:
    def __init__(self, node: Node, service_type: type, name: str, timeout: float) -> None:
        self.name = node.resolve_service_name(name)
        self._client = node.create_client(service_type, name)
        self._timeout = timeout

    def is_ready(self) -> bool:
        return bool(self._client.service_is_ready())

    def call(self, timeout: float | None = None, /, **fields: Any) -> Any:
        """Send a request with `fields` and return the response. `timeout` overrides the client's, in seconds."""
        timeout = timeout or self._timeout
        if not wait_until(self.is_ready, timeout):
            raise RemoteNodeError(f"no node provides the service {self.name}")
        future = self._client.call_async(self._client.srv_type.Request(**fields))
        completion = threading.Event()
        future.add_done_callback(lambda _: completion.set())
        if not completion.wait(timeout):
            self._client.remove_pending_request(future)
            raise RemoteNodeError(f"{self.name} did not respond within {timeout:g} s")
        return future.result()


class RemoteForecaster(Forecaster):
    def __init__(self, node: Node, timeout: float) -> None:
        self.client = BlockingServiceClient(node, ForecastService, "forecast", timeout)

    def warm_up(self, timeout: float) -> None:
        """Send an unscored request, because a node may load its forecaster on the first call."""
        self.client.call(timeout, history=to_point_messages(np.zeros((1, 2))), steps=1, image_width=1, image_height=1)

    def _extrapolate_history(
        self, history: Array, known: Array, steps: int, size: Size, images: Sequence[Array]
    ) -> Forecast:
        response = self.client.call(
            history=to_point_messages(np.nan_to_num(history)),
            mask=np.isfinite(history[:, 0]).tolist(),
            images=[to_image_message(image, Header()) for image in images],
            steps=steps,
            image_width=size[0],
            image_height=size[1],
        )
        if len(response.pixels) != steps:
            raise RemoteNodeError(
                response.reason or f"{self.client.name} returned {len(response.pixels)} points for {steps} steps"
            )
        return Forecast(
            to_pixel_array(response.pixels), np.array(response.variances), list(map(to_rgb, response.images))
        )
