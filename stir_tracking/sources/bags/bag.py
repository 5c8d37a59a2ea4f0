"""A recording in the image and CameraInfo topics of a bag."""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.settings import InputSettings, strip_transport_suffix
from stir_tracking.sources.bags.image_topic import ImageTopic, ImageTopicReader
from stir_tracking.sources.bags.reader import BagRecord, open_bag_reader, read_records
from stir_tracking.sources.frame_layout import make_frame
from stir_tracking.sources.messages.camera_info import CalibrationHistory, get_calibration_key
from stir_tracking.sources.messages.topic_decoder import IMAGE_TYPES
from stir_tracking.sources.recording import ReadRequest, Recording
from stir_tracking.sources.synchronization import MAX_QUEUE_SIZE, synchronize_streams
from stir_tracking.sources.videos.mono_stream import DEFAULT_RATE, compute_median_step

CAMERA_INFO_TYPE = "sensor_msgs/msg/CameraInfo"
RATE_SAMPLE_COUNT = 12
MAX_INITIAL_FAILURES = 25  # more undecodable images at the start mean that the topic's format is unsupported
MAX_CLOCK_OFFSET = 1.0  # seconds; times that differ by more are from different clocks
PRE_ROLL = MAX_QUEUE_SIZE + 2  # frames before a seek target, as synchronization depends on the preceding stamps


def open_bag(
    path: Path,
    left_topic: str | None = None,
    right_topic: str | None = None,
    settings: InputSettings | None = None,
    left_only: bool = False,
) -> Recording:
    """Open the image topics of a bag. A topic that is None is inferred from the topic names."""
    settings = settings or InputSettings()
    with open_bag_reader(path) as reader:
        topics = reader.topics
    image_topics = [name for name, topic in topics.items() if topic.msgtype in IMAGE_TYPES and topic.msgcount]
    if not image_topics:
        listing = ", ".join(f"{name} ({topic.msgtype})" for name, topic in topics.items())
        raise StirError(f"{path} contains no images: its topics are {listing or 'none'}")
    left, right = _select_image_topics(image_topics, left_topic, right_topic)
    return BagRecording(path, topics, left, None if settings.side_by_side or left_only else right, settings)


class BagRecording(Recording):
    """Each left image is a frame. Its number is its index on the topic, in which lost messages count."""

    def __init__(
        self, path: Path, topics: dict[str, Any], left_topic: str, right_topic: str | None, settings: InputSettings
    ) -> None:
        """`topics` contains rosbags' TopicInfo for each topic of the bag."""
        self._path = path
        self._topics = topics
        self._settings = settings
        records = islice(read_records(path, [left_topic]), RATE_SAMPLE_COUNT)
        stamps = [record.stamp for record in records if record.message is not None]
        self._period = compute_median_step(stamps) or 1 / DEFAULT_RATE
        self._left = ImageTopic(path, left_topic, self._period)
        self._right = ImageTopic(path, right_topic) if right_topic else None
        is_stereo = bool(right_topic) or settings.side_by_side
        super().__init__(topics[left_topic].msgcount, 1 / self._period, is_stereo, settings.is_rectified(left_topic))
        if is_stereo:
            self.camera_lookup = self._get_camera

    def read(self, request: ReadRequest) -> Generator[Frame, None, None]:
        settings = self._settings
        seek_point = self._left.find_seek_point_by_number(request.first - PRE_ROLL)
        left = ImageTopicReader(self._left, seek_point)
        right = None
        if self._right:
            right_seek_point = seek_point and self._right.find_seek_point_by_stamp(seek_point.stamp + settings.offset)
            right = ImageTopicReader(self._right, right_seek_point)
        pairs = synchronize_streams(left.read_images(), right.read_images() if right else (), settings)
        for index, pair in enumerate(pairs):
            number = pair.left.number
            if number > request.last:
                break
            if number < request.first:
                continue
            if (left_image := left.decode_image(pair.left)) is not None:
                right_image = right.decode_image(pair.right) if right and pair.right else None
                try:
                    yield make_frame(left_image, right_image, pair.stamp, settings, pair.skew, number)
                except StirError as error:
                    raise StirError(f"{self._path}, frame {number}: {error}") from None
            elif not (left.decoded_count or request.first) and index >= MAX_INITIAL_FAILURES:
                break
        if not (left.decoded_count or request.first):
            raise left.create_no_images_error()
        if not request.suppress_warnings:
            left.warn_of_failures("so those frames have no rows")
            if right:
                right.warn_of_failures("so those frames have no depth")

    def read_timeline(self) -> Iterator[tuple[int, float]]:
        return ((image.number, stamp) for stamp, image in ImageTopicReader(self._left).read_images())

    def _read_initial_camera(self) -> StereoCamera | None:
        return self._calibrations.get_initial_camera()

    def _get_camera(self, stamp: float) -> StereoCamera | None:
        return self._calibrations.get_camera(stamp + self._period / 2)

    @cached_property
    def _calibrations(self) -> CalibrationHistory:
        changes = self._read_calibration_changes()
        return CalibrationHistory(changes, self.is_rectified, lambda: next(self.frames()).size)

    def _read_calibration_changes(self) -> Iterator[tuple[int, float, Any]]:
        """Yield (camera index, stamp, CameraInfo) for each change, with stamps on the clock of the left images."""
        left_topic = self._left.name
        right_topic = self._right.name if self._right else _derive_right_topic(left_topic) or left_topic
        info_topics = [
            strip_transport_suffix(name).rpartition("/")[0] + "/camera_info" for name in (left_topic, right_topic)
        ]
        has_infos = all(name in self._topics and self._topics[name].msgtype == CAMERA_INFO_TYPE for name in info_topics)
        if info_topics[0] == info_topics[1] or not has_infos:
            return
        last_keys: list[object] = [None, None]
        with suppress(StirError):  # a truncated bag is reported when its frames are read
            for record in read_records(self._path, info_topics):
                if record.message is None:
                    continue
                # ROS 1 has upper-case matrix names.
                info = SimpleNamespace(**{name.lower(): value for name, value in vars(record.message).items()})
                camera_index = info_topics.index(record.topic)
                key = get_calibration_key(info)
                if last_keys[camera_index] is None:
                    yield camera_index, -math.inf, info
                elif last_keys[camera_index] != key:
                    yield camera_index, self._find_effective_stamp(record, camera_index), info
                last_keys[camera_index] = key

    def _find_effective_stamp(self, info: BagRecord, camera_index: int) -> float:
        """Return the stamp from which a CameraInfo applies.

        A latched message often has a zero or stale stamp. It then applies from the next recorded left image.
        """
        stamp = info.header_stamp - camera_index * self._settings.offset
        if info.header_stamp and abs(stamp - info.receive_time) < MAX_CLOCK_OFFSET:
            return stamp
        records = read_records(self._path, [self._left.name], info.receive_time)
        image = next((record for record in records if record.message is not None), None)
        if image is None:
            return math.inf
        return stamp if info.header_stamp and abs(stamp - image.stamp) < MAX_CLOCK_OFFSET else image.stamp


def _select_image_topics(topics: list[str], left: str | None, right: str | None) -> tuple[str, str | None]:
    """Return the left and right topic among `topics`. Leading and trailing slashes are ignored."""
    listing = f"the bag's image topics are {', '.join(topics)}"
    topics_by_name = {topic.strip("/"): topic for topic in topics}
    for name in filter(None, (left, right)):
        if name.strip("/") not in topics_by_name:
            raise StirError(f"there are no images on {name}: {listing}")
    if left is None:
        camera_topics = [topic for topic in topics if "overlay" not in topic.split("/")] or topics
        left_topics = [topic for topic in camera_topics if _derive_right_topic(topic) in camera_topics]
        if len(camera_topics) > 1 and (len(camera_topics) > 2 or not left_topics):
            raise StirError(f"{listing}: select one with `left_topic`, and for stereo another with `right_topic`")
        left = (left_topics or camera_topics)[0]
    left = topics_by_name[left.strip("/")]
    right = topics_by_name.get((right or _derive_right_topic(left)).strip("/"))
    if left == right:
        raise StirError(f"{left} cannot be both the left and the right topic: {listing}")
    return left, right


def _derive_right_topic(left_topic: str) -> str:
    """Return `left_topic` with its last "left" replaced by "right", or an empty string if it has none."""
    prefix, separator, suffix = left_topic.rpartition("left")
    return f"{prefix}right{suffix}" if separator else ""
