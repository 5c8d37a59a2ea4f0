"""The tracker node's camera input: synchronized frames, their calibration, and diagnostics for both."""

import math
import os
import time
from collections.abc import Callable
from functools import partial

from rclpy.node import Node
from sensor_msgs.msg import CameraInfo
from std_msgs.msg import Header

from stir_tracking.errors import CalibrationError, StirError
from stir_tracking.frames import Frame, Size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.ros.base.diagnostics import ERROR, WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.base.subscriptions import AdaptiveSubscription
from stir_tracking.ros.camera.image_subscriber import IMAGE_TIMEOUT, ImageSubscriber, ReceivedImage, decode_message
from stir_tracking.ros.camera.synchronizer import LiveSynchronizer
from stir_tracking.ros.messages.convert import normalize_frame_id, to_seconds
from stir_tracking.settings import InputSettings, TrackerNodeSettings
from stir_tracking.sources.frame_layout import make_frame
from stir_tracking.sources.messages.camera_info import get_calibration_key
from stir_tracking.sources.synchronization import StereoPair

SIDES = ("left", "right")
_STAMP_END_OFFSET = 12  # bytes into a serialized message


class StereoSubscriber:
    def __init__(
        self,
        node: Node,
        input_settings: InputSettings,
        settings: TrackerNodeSettings,
        diagnostics: DiagnosticsPublisher,
        on_pair: Callable[[StereoPair[ReceivedImage]], None],
    ) -> None:
        self._input_settings = input_settings
        self._settings = settings
        self._diagnostics = diagnostics
        has_right_topic = not (settings.mono or input_settings.side_by_side)
        self.synchronizer = LiveSynchronizer(input_settings, has_right_topic, on_pair)
        # Resolved before transport suffixes are added, so that a remapping also applies to the compressed topics.
        topics = [node.resolve_topic_name(f"{side}/image_raw") for side in (SIDES if has_right_topic else SIDES[:1])]
        self.left_topic = topics[0]
        self._image_subscribers = [
            ImageSubscriber(node, topic, settings, partial(self.synchronizer.add_image, camera_index))
            for camera_index, topic in enumerate(topics)
        ]
        self._subscriptions = [subscriber.subscription for subscriber in self._image_subscribers]

        self._is_rectified = input_settings.is_rectified(self.left_topic)
        self._camera_infos: dict[int, CameraInfo] = {}
        self._camera_info_bytes = [b"", b""]
        # The calibration, or the reason why there is none. One attribute, because two threads use it.
        self._camera_or_error: StereoCamera | str = ""
        self._image_size: Size | None = None
        if settings.calibration:
            left_path, right_path = map(os.path.expanduser, (settings.calibration, settings.right_calibration))
            self._load_calibration(partial(StereoCamera.load, left_path, right_path or None))
        elif settings.right_calibration:
            raise StirError("`right_calibration` is set without `calibration`: set that to the left camera's file")
        elif not settings.mono:
            self._camera_info_topics = [node.resolve_topic_name(f"{side}/camera_info") for side in SIDES]
            self._report_missing_camera_info()
            for camera_index, topic in enumerate(self._camera_info_topics):
                callback = partial(self._on_camera_info, camera_index)
                self._subscriptions.append(
                    AdaptiveSubscription(
                        node, [(CameraInfo, topic)], callback, settings.reliability, latched=True, raw=True
                    )
                )

    def apply_settings(self, input_settings: InputSettings) -> None:
        self._input_settings = input_settings
        self.synchronizer.apply_settings(input_settings)

    def poll_publishers(self) -> None:
        """Adapt to changed publishers, and detect a stopped right camera. Call this periodically."""
        for subscription in self._subscriptions:
            subscription.match_publishers()
        self.synchronizer.check_right_timeout()

    def decode_frame(self, pair: StereoPair[ReceivedImage]) -> tuple[Frame, Header]:
        """Return the frame and the header for its outputs. An invalid right image is reported and omitted."""
        left = pair.left.image.decode_rgb()
        try:
            right = pair.right.image.decode_rgb() if pair.right else None
        except StirError as error:
            right = None
            self._diagnostics.report_transient(
                "right image", DiagnosticProblem(WARN, f"rejected an image of the right camera: {error}")
            )
        header = pair.left.header
        frame = make_frame(left, right, to_seconds(header.stamp), self._input_settings, pair.skew)
        self._image_size = frame.size
        frame_id = normalize_frame_id(self._settings.frame_id or header.frame_id)
        return frame, Header(stamp=header.stamp, frame_id=frame_id)

    def get_camera(self) -> StereoCamera | None:
        """Return the calibration, if it is valid for the last decoded frame."""
        camera = self._get_camera_or_error()
        return None if isinstance(camera, str) else camera

    def find_problems(self) -> list[DiagnosticProblem]:
        problems = [
            DiagnosticProblem(level, message)
            for level, subscriber in zip((ERROR, WARN), self._image_subscribers, strict=False)
            if (message := subscriber.diagnose_timeout())
        ]
        skew = self.synchronizer.skew
        has_timed_out = time.monotonic() - self.synchronizer.last_output_time > IMAGE_TIMEOUT
        if not problems and has_timed_out and math.isfinite(skew):
            offset = self._input_settings.offset + skew
            hint = f"set offset to {offset:.3f}, or increase slop"
            if abs(offset) > 1:
                hint = "the cameras are stamped by different clocks, so synchronize those"
            message = (
                f"no pairs: the skew between the left and right stamps is {1e3 * skew:+.0f} ms, but the slop is "
                f"{1e3 * self.synchronizer.slop:.0f} ms: {hint}"
            )
            problems.append(DiagnosticProblem(ERROR, message))
        if isinstance(error := self._get_camera_or_error(), str) and error:
            problems.append(DiagnosticProblem(WARN, f"2D only: {error}"))
        return problems

    def get_diagnostic_values(self) -> dict[str, object]:
        subscribers = zip(SIDES, self._image_subscribers, strict=False)
        return {
            **{f"{side}_rate_hz": f"{subscriber.rate:.1f}" for side, subscriber in subscribers},
            "skew_ms": f"{1e3 * self.synchronizer.skew:.1f}",
            "frames_unpaired": self.synchronizer.unpaired_count,
        }

    def _get_camera_or_error(self) -> StereoCamera | str:
        camera = "" if self._settings.mono else self._camera_or_error
        try:
            if self._image_size and not isinstance(camera, str):
                camera.check_size(self._image_size)
        except CalibrationError as error:
            return str(error)
        return camera

    def _on_camera_info(self, camera_index: int, data: bytes) -> None:
        # Most cameras send one with every image. Comparing the bytes keeps deserialization off the per-frame path.
        content = data[_STAMP_END_OFFSET:]
        if content == self._camera_info_bytes[camera_index]:
            return
        self._camera_info_bytes[camera_index] = content
        try:
            camera_info = decode_message(data, CameraInfo)
        except StirError as error:
            self._diagnostics.report_transient(
                "camera_info", DiagnosticProblem(WARN, f"rejected a camera_info: {error}")
            )
            return
        previous = self._camera_infos.get(camera_index)
        if previous is not None and get_calibration_key(camera_info) == get_calibration_key(previous):
            return
        self._camera_infos[camera_index] = camera_info
        if len(self._camera_infos) == len(SIDES):
            self._load_calibration(partial(StereoCamera.from_camera_info, self._camera_infos[0], self._camera_infos[1]))
        else:
            self._report_missing_camera_info()

    def _report_missing_camera_info(self) -> None:
        topics = [topic for index, topic in enumerate(self._camera_info_topics) if index not in self._camera_infos]
        self._camera_or_error = f"no calibration: publish {' and '.join(topics)}, or set the calibration parameter"

    def _load_calibration(self, create_camera: Callable[..., StereoCamera]) -> None:
        try:
            self._camera_or_error = create_camera(rectified=self._is_rectified)
        except StirError as error:
            self._camera_or_error = str(error)
