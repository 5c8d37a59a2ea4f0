"""The tracker node's services. They await the worker thread without blocking the image callbacks."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from rclpy.callback_groups import ReentrantCallbackGroup
from std_srvs.srv import Trigger
from stir_msgs.srv import AddPoints, AddRegion, RemovePoints, RemoveRegion

from stir_tracking.errors import StirError
from stir_tracking.ros.base.node import StirNode
from stir_tracking.ros.camera.synchronizer import LiveSynchronizer
from stir_tracking.ros.messages.convert import to_pixel_array, to_seconds
from stir_tracking.ros.tracker.live_tracker import REJECTED_ID, LiveTracker
from stir_tracking.ros.tracker.worker import TrackingWorker
from stir_tracking.settings import TrackerNodeSettings
from stir_tracking.sources.queries import Query, format_points_file
from stir_tracking.tracks import MEASURED, Tracks, select_rows

FAILURE_MESSAGE = "tracking failed: see the node's log"


class TrackerServices:
    def __init__(
        self,
        node: StirNode,
        live_tracker: LiveTracker,
        worker: TrackingWorker,
        synchronizer: LiveSynchronizer,
        settings: TrackerNodeSettings,
    ) -> None:
        self._node = node
        self._live_tracker = live_tracker
        self._worker = worker
        self._synchronizer = synchronizer
        self._settings = settings
        # In the default, mutually exclusive callback group, a pending service would block the image callbacks.
        create_service = partial(node.create_service, callback_group=ReentrantCallbackGroup())
        create_service(AddPoints, "add_points", self._add_points)
        create_service(RemovePoints, "remove_points", self._remove_points)
        create_service(AddRegion, "add_region", self._add_region)
        create_service(RemoveRegion, "remove_region", self._remove_region)
        create_service(Trigger, "save_points", self._save_points)
        create_service(Trigger, "reset", self._reset_tracker)

    async def _add_points(self, request: AddPoints.Request, response: AddPoints.Response) -> AddPoints.Response:
        pixels = to_pixel_array(request.pixels)
        stamp = to_seconds(request.stamp) or None
        result = await self._run_on_worker(lambda: self._live_tracker.add_points(pixels, stamp))
        failure_result = ([REJECTED_ID] * len(pixels), [FAILURE_MESSAGE] * len(pixels), 0)
        response.ids, response.reasons, response.epoch = result or failure_result
        return response

    async def _remove_points(
        self, request: RemovePoints.Request, response: RemovePoints.Response
    ) -> RemovePoints.Response:
        reasons = await self._run_on_worker(lambda: self._live_tracker.remove_points(request.ids))
        response.reasons = reasons or [""] * len(request.ids)  # a failure resets the tracker, which removes them too
        return response

    async def _add_region(self, request: AddRegion.Request, response: AddRegion.Response) -> AddRegion.Response:
        def add_region() -> None:
            stamp = to_seconds(request.stamp) or None
            response.epoch = self._live_tracker.tracker.tracks.epoch
            response.ids = self._live_tracker.add_region(request.name, to_pixel_array(request.outline), stamp)

        return await self._fill_response(response, add_region)

    async def _remove_region(
        self, request: RemoveRegion.Request, response: RemoveRegion.Response
    ) -> RemoveRegion.Response:
        return await self._fill_response(response, lambda: self._live_tracker.remove_region(request.name))

    async def _save_points(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        directory = Path(self._settings.save_folder)
        return await self._fill_response(
            response, lambda: _save_measured_points(self._live_tracker.get_standalone_points(), directory)
        )

    async def _reset_tracker(self, _: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        self._synchronizer.clear()
        self._worker.submit_latest(None)
        return await self._fill_response(response, lambda: f"epoch {self._live_tracker.reset('reset was called')}")

    async def _fill_response(self, response: Any, task: Callable[[], str | None]) -> Any:
        """Run `task` on the worker, and set `response.success` and `response.message` from its result or error."""

        def run_task() -> tuple[bool, str]:
            try:
                return True, task() or ""
            except StirError as error:
                return False, str(error)

        response.success, response.message = await self._run_on_worker(run_task) or (False, FAILURE_MESSAGE)
        return response

    async def _run_on_worker[Result](self, task: Callable[[], Result]) -> Result | None:
        return await self._node.await_future(self._worker.submit(task))


def _save_measured_points(tracks: Tracks, directory: Path) -> str:
    """Write a points file and return a summary. An occluded point is omitted, because its pixel shows the occluder."""
    measured = select_rows(tracks, tracks.states == MEASURED)
    if not len(measured):
        raise StirError("no point is measured, so there is none to save")
    rows = zip(measured.pixels.tolist(), measured.ids.tolist(), strict=True)
    text = format_points_file(
        [Query(u, v, 0, "", f"id {point_id}", has_explicit_frame=False) for (u, v), point_id in rows]
    )
    try:
        path = _write_new_file(directory.expanduser().resolve(), text)
    except (OSError, RuntimeError) as error:
        raise StirError(f"cannot save points in {directory}: {error}") from None
    return f"saved the {len(measured)} measured of {len(tracks)} points in {path}"


def _write_new_file(directory: Path, text: str) -> Path:
    """The name is generated, so that a service client can neither choose a path nor overwrite a file."""
    directory.mkdir(parents=True, exist_ok=True)
    stem = time.strftime("points-%Y%m%d-%H%M%S")
    for number in count(1):
        path = directory / (f"{stem}.csv" if number == 1 else f"{stem}-{number}.csv")
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    try:
        path.write_text(text, encoding="utf-8")
    except OSError:
        path.unlink()
        raise
    return path
