"""Conversions to and from ROS messages. Fields are assigned Python types, because rclpy corrupts NumPy scalars.

Dependencies that only some nodes need, such as OpenCV, are imported on use.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point
from sensor_msgs.msg import CameraInfo, CompressedImage, Image
from std_msgs.msg import Header

from stir_tracking.frames import Array, Size

if TYPE_CHECKING:
    from stir_tracking.geometry.pinhole_camera import PinholeCamera


def to_nanoseconds(stamp: Time) -> int:
    return stamp.sec * 10**9 + stamp.nanosec


def to_seconds(stamp: Time) -> float:
    return stamp.sec + stamp.nanosec / 1e9


def from_nanoseconds(nanoseconds: int) -> Time:
    sec, nanosec = divmod(nanoseconds, 10**9)
    return Time(sec=sec, nanosec=nanosec)


def normalize_frame_id(frame_id: str) -> str:
    """Strip the leading slash of the dVRK's default frame ids, which tf2 rejects."""
    return frame_id.strip().lstrip("/")


def to_pixel_array(points: Sequence[Point]) -> Array:
    """Return the x and y of `points`, shape (n, 2)."""
    return np.array([(point.x, point.y) for point in points]).reshape(-1, 2)


def to_point_messages(coordinates: Array) -> list[Point]:
    """Convert (n, 2) pixels or (n, 3) positions."""
    return [Point(**dict(zip("xyz", row, strict=False))) for row in np.asarray(coordinates, float).tolist()]


def to_rgb(message: Image | CompressedImage) -> Array:
    from stir_tracking.sources.messages.images import message_to_rgb

    return message_to_rgb(message)


def to_image_message(image: Array, header: Header) -> Image:
    """Convert a (height, width, 3) uint8 RGB image."""
    height, width = image.shape[:2]
    message = Image(header=header, height=height, width=width, encoding="rgb8", step=3 * width)
    # Assigning to `data` would validate every byte in Python.
    message.data.frombytes(np.ascontiguousarray(image).data.cast("B"))
    return message


def to_camera_info_message(camera: "PinholeCamera", size: Size, header: Header) -> CameraInfo:
    from stir_tracking.geometry.calibration import build_camera_info_fields

    fields = build_camera_info_fields(camera, size)
    return CameraInfo(header=header, **fields | {"d": fields["d"].tolist()})
