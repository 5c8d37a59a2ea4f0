"""Subscribes to one camera's images, in whichever transport they are published."""

import ctypes
import importlib
import math
import os
import platform
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from builtin_interfaces.msg import Time
from rclpy.node import Node
from rclpy.serialization import deserialize_message
from rosbags.typesys import Stores, get_typestore
from sensor_msgs.msg import Image
from std_msgs.msg import Header

from stir_tracking.errors import StirError
from stir_tracking.ros.base.subscriptions import AdaptiveSubscription
from stir_tracking.ros.messages.convert import to_seconds
from stir_tracking.settings import TrackerNodeSettings, strip_transport_suffix
from stir_tracking.sources.messages.topic_decoder import (
    COMPRESSED_TYPE,
    FFMPEG_TYPE,
    FOXGLOVE_TYPE,
    IMAGE_TYPES,
    RAW_TYPE,
    LazyImage,
    TopicDecoder,
)

IMAGE_TIMEOUT = 1.0  # seconds
RATE_WINDOW = 2.0  # seconds
MAX_LISTED_TOPICS = 12
MIN_SOCKET_BUFFER = 4 << 20  # bytes
MAX_SOCKET_BUFFER = 32 << 20
_M_TRIM_THRESHOLD = -1  # mallopt parameters, from glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_TRANSPORT_SUFFIXES = (
    (COMPRESSED_TYPE, "/compressed"),
    (FFMPEG_TYPE, "/ffmpeg"),
    (COMPRESSED_TYPE, "/ffmpeg"),
    (FOXGLOVE_TYPE, "/foxglove"),
)
_TYPESTORE = get_typestore(Stores.ROS2_HUMBLE)


class ReceivedImage(NamedTuple):
    header: Header
    image: LazyImage


class ImageSubscriber:
    def __init__(
        self, node: Node, topic: str, settings: TrackerNodeSettings, on_image: Callable[[ReceivedImage], None]
    ) -> None:
        self._node = node
        self._on_image = on_image
        self._candidates = _list_candidate_topics(topic, settings.transport)
        installed = [
            (message_type, name)
            for type_name, name in self._candidates
            if (message_type := _import_message_type(type_name))
        ]
        self.subscription = AdaptiveSubscription(node, installed, self._on_message, settings.reliability, raw=True)
        self._decoder = TopicDecoder()
        self._arrival_times: deque[float] = deque([-math.inf], maxlen=500)
        self._last_image_time = -math.inf
        self._decode_error = ""
        self._was_stamp_zero = False

    @property
    def rate(self) -> float:
        """Messages per second over the last RATE_WINDOW."""
        now = time.monotonic()
        recent_times = [arrival_time for arrival_time in self._arrival_times if now - arrival_time < RATE_WINDOW]
        if len(recent_times) < 2 or now - recent_times[-1] >= IMAGE_TIMEOUT:
            return 0.0
        return (len(recent_times) - 1) / (recent_times[-1] - recent_times[0])

    def diagnose_timeout(self) -> str:
        """Return why no image has arrived within IMAGE_TIMEOUT, or "" if one has."""
        now = time.monotonic()
        if now - self._last_image_time <= IMAGE_TIMEOUT:
            return ""
        if now - self._arrival_times[-1] <= IMAGE_TIMEOUT:
            hint = self._decode_error or self._decoder.error or "no frame of its video has been decoded yet"
        elif not self.subscription.has_publisher:
            hint = self._diagnose_missing_publisher()
        elif self.subscription.is_reliable:
            hint = "its publisher has stopped, or is best effort while `reliability` is set to reliable"
        else:
            hint = "if its best-effort publisher is running, start that with the Fast DDS profile, or make it reliable"
        return f"no images on {self.subscription.topic}: {hint}"

    def _on_message(self, data: bytes) -> None:
        self._arrival_times.append(time.monotonic())
        try:
            message = decode_message(data, self.subscription.message_type)
            images = self._decoder.decode_message(self._ensure_stamp(message), message)
        except StirError as error:
            self._decode_error = str(error)
            return
        self._decode_error = ""
        for image in images:
            self._last_image_time = self._arrival_times[-1]
            self._on_image(ReceivedImage(_get_header(image.message), image))

    def _ensure_stamp(self, message: Any) -> float:
        """Stamp `message` if it is unstamped, and return the time in seconds to synchronize it by."""
        stamp = _get_header(message).stamp
        seconds = to_seconds(stamp)
        # One zero stamp is the start of a clip. Consecutive ones mean that the camera does not stamp its images.
        is_unstamped = seconds == 0 and self._was_stamp_zero
        self._was_stamp_zero = seconds == 0
        if not is_unstamped:
            return seconds
        stamp.sec, stamp.nanosec = self._node.get_clock().now().seconds_nanoseconds()
        return time.time()  # a bag's /clock has a resolution of only 25 ms

    def _diagnose_missing_publisher(self) -> str:
        published = [
            (type_names[0], topic)
            for topic, type_names in self._node.get_topic_names_and_types()
            if self._node.count_publishers(topic)
        ]
        for type_name, topic in published:
            if (type_name, topic) in self._candidates and not _import_message_type(type_name):
                package = type_name.partition("/")[0]
                return f"{topic} is video of the type {type_name}, so install {package} and restart the node"
            if topic == self.subscription.topic:
                return f"its type is {type_name}, so check `transport`, or republish it as {RAW_TYPE}"
        overlay_topic = self._node.resolve_topic_name("overlay")
        topics = sorted(topic for type_name, topic in published if type_name in IMAGE_TYPES and topic != overlay_topic)
        if not topics:
            return "no image topic has a publisher, so start the camera, or check ROS_DOMAIN_ID"
        listing = ", ".join(topics[:MAX_LISTED_TOPICS])
        if len(topics) > MAX_LISTED_TOPICS:
            listing += f" and {len(topics) - MAX_LISTED_TOPICS} more"
        return f"it has no publisher, so start the camera or remap the topic (there are images on {listing})"


def decode_message(data: bytes, message_type: type) -> Any:
    """Deserialize a raw message. The pixels of an Image are a view of `data`, which rclpy would copy twice."""
    if message_type is Image:
        # rosbags is stricter than rclpy (about trailing bytes, for example), and its exceptions vary by release.
        with suppress(Exception):
            image: Any = _TYPESTORE.deserialize_cdr(memoryview(data), RAW_TYPE)
            stamp = Time(sec=image.header.stamp.sec, nanosec=image.header.stamp.nanosec)
            image.header = Header(stamp=stamp, frame_id=image.header.frame_id)
            return image
    try:
        return deserialize_message(data, message_type)
    except (ValueError, RuntimeError) as error:
        raise StirError(
            f"a message is not a valid {message_type.__name__}: check that its publisher uses the same definition"
        ) from error


def configure_for_large_images() -> None:
    """Tune the allocator and Fast DDS for messages of several megabytes. Call this before `rclpy.init`."""
    # By default glibc unmaps every freed image, and the next one causes page faults.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)

    # The publisher sizes Fast DDS's shared memory, by default below one image. The subscriber sizes its socket buffer.
    # A user's own profile or transport setting takes precedence.
    if buffer_size := get_socket_buffer_size():
        os.environ.setdefault("FASTDDS_BUILTIN_TRANSPORTS", f"UDPv4?sockets_size={buffer_size}")


def get_socket_buffer_size() -> int:
    """Return the receive buffer size in bytes, or 0 if the kernel's limit is below MIN_SOCKET_BUFFER."""
    limit_path = Path("/proc/sys/net/core/rmem_max")
    limit = int(limit_path.read_text()) if limit_path.exists() else 0
    return min(limit, MAX_SOCKET_BUFFER) if limit >= MIN_SOCKET_BUFFER else 0


def _list_candidate_topics(topic: str, transport: str) -> list[tuple[str, str]]:
    """Return the (type name, topic) pairs on which the images may be published, in order of preference."""
    without_suffix = [(type_name, topic) for type_name in IMAGE_TYPES if type_name != RAW_TYPE]
    if strip_transport_suffix(topic) != topic:
        return without_suffix
    raw = [(RAW_TYPE, topic)]
    compressed = [(type_name, topic + suffix) for type_name, suffix in _TRANSPORT_SUFFIXES] + without_suffix
    return {"auto": raw + compressed, "raw": raw, "compressed": compressed}[transport]


def _import_message_type(type_name: str) -> type | None:
    """Return None if the type's package is not installed."""
    module, _, name = type_name.rpartition("/")
    try:
        return getattr(importlib.import_module(module.replace("/", ".")), name, None)
    except ImportError:
        return None


def _get_header(message: Any) -> Header:
    return message.header if hasattr(message, "header") else Header(stamp=message.timestamp, frame_id=message.frame_id)
