"""The `video_camera` node: publishes a mono or stereo recording on camera topics, in real time."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame
from stir_tracking.ros.base.node import ShutdownFlag, StirNode, spin_node
from stir_tracking.ros.camera.settings import VideoCameraSettings
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.messages.convert import from_nanoseconds
from stir_tracking.settings import InputSettings
from stir_tracking.sources.recording import ALL_FRAMES
from stir_tracking.sources.source import SourceConfig

CONNECTION_DELAY = 1.0  # seconds for a subscriber's other topics to connect, and for the last images to reach it
MAX_LAG = 0.1  # seconds by which an image may be published after its stamp


class VideoCameraNode(StirNode):
    def __init__(self) -> None:
        super().__init__("video_camera")
        self._settings = self.declare_settings(VideoCameraSettings)
        input_settings = self.declare_settings(InputSettings)
        self.check_parameters()
        self._stop_event = threading.Event()
        warnings.showwarning = lambda message, *_, **__: self.get_logger().warning(str(message))
        self._recording, self._camera = _create_source_config(self._settings, input_settings).open_with_camera()
        with closing(self._recording.read_range(0)) as frames:
            first_frame = next(frames, None)
        if first_frame is None:
            raise StirError(f"{self._settings.input} contains no readable image")
        if self._camera:
            self._camera.check_size(first_frame.size)
        self._image_size = first_frame.size
        self._publisher = StereoPublisher(self)

    def run(self, spin_executor: Callable[[], None], shutdown: ShutdownFlag) -> int:
        with ThreadPoolExecutor(1) as thread_pool:
            playback = thread_pool.submit(self._publish_recording)
            playback.add_done_callback(lambda _: setattr(shutdown, "is_set", True))
            try:
                spin_executor()
            finally:
                self._stop_event.set()
            playback.result()
        return 0

    def _publish_recording(self) -> None:
        self._wait_for_subscriber()
        start_time = time.monotonic()
        start_nanoseconds = self.get_clock().now().nanoseconds
        total_delay = 0.0
        for playback_time, frame in self._schedule_frames():
            lag = time.monotonic() - start_time - total_delay - playback_time
            if lag > MAX_LAG:  # shift the schedule, because a real camera never catches up in a burst
                if playback_time > CONNECTION_DELAY:
                    self.get_logger().warning("cannot decode the video in real time: playback is slower", once=True)
                total_delay += lag
            if self._stop_event.wait(max(-lag, 0)):
                return
            camera = self._camera
            if camera and self._recording.camera_lookup:
                camera = self._recording.camera_lookup(frame.stamp)
            stamp = from_nanoseconds(start_nanoseconds + round(1e9 * (playback_time + total_delay)))
            self._publisher.publish_frame(frame, camera, stamp)
        self.get_logger().info("the video has ended")
        self._stop_event.wait(CONNECTION_DELAY)

    def _wait_for_subscriber(self) -> None:
        """Otherwise a short video would end before the tracker has loaded."""
        left_publisher = self._publisher.left_publisher
        self.get_logger().info(f"playback starts once a node subscribes to {left_publisher.topic_name}")
        start_time = time.monotonic() + CONNECTION_DELAY
        while time.monotonic() < start_time and not self._stop_event.wait(0.1):
            self._publisher.publish_calibration(self._camera, self._image_size, self.get_clock().now().to_msg())
            if not left_publisher.get_subscription_count():
                start_time = time.monotonic() + CONNECTION_DELAY

    def _schedule_frames(self) -> Iterator[tuple[float, Frame]]:
        """Yield (seconds since the start, frame). Where a stamp does not increase, time advances by a frame period."""
        playback_time = 0.0
        previous_stamp = None
        frame_range = ALL_FRAMES
        while True:
            has_frames = False
            with closing(self._recording.read(frame_range)) as frames:
                for frame in frames:
                    if previous_stamp is not None:
                        interval = frame.stamp - previous_stamp
                        playback_time += interval if interval > 0 else 1 / self._recording.rate
                    previous_stamp = frame.stamp
                    has_frames = True
                    yield playback_time, frame
            if not has_frames:
                raise StirError(f"{self._settings.input} no longer contains a readable image")
            if not self._settings.loop:
                return
            frame_range = ALL_FRAMES._replace(suppress_warnings=True)  # the first pass has issued the warnings


def _create_source_config(settings: VideoCameraSettings, input_settings: InputSettings) -> SourceConfig:
    if not settings.input:
        raise StirError("`input` is not set: set it to a video, an image directory or a bag")
    if settings.right_calibration and not settings.calibration:
        raise StirError("`right_calibration` is set without `calibration`: set that to the left camera's file")
    # A shell does not expand the ~ in input:=~/left.mp4.
    return SourceConfig(
        Path(settings.input).expanduser(),
        Path(settings.right).expanduser() if settings.right else None,
        tuple(Path(path).expanduser() for path in (settings.calibration, settings.right_calibration) if path),
        settings.left_topic or None,
        settings.right_topic or None,
        settings.fps or None,
        input_settings,
    )


def main() -> int:
    return spin_node(VideoCameraNode)
