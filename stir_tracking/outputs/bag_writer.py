"""Writes images and their calibration as a ROS 2 bag, without ROS."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer

from stir_tracking.frames import OPTICAL_FRAME, Array, Size
from stir_tracking.geometry.calibration import build_camera_info_fields
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.sources.bags.reader import load_typestore


class BagWriter:
    """Serializes messages with a header into an open rosbags `Writer`."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.store = load_typestore()
        self._connections: dict[str, Any] = {}

    def create_message(self, message_type: str, **fields: Any) -> Any:
        return self.store.types[message_type](**fields)

    def write(self, topic: str, message_type: str, stamp: float, **fields: Any) -> None:
        """Write a message with `fields`. `stamp`, in seconds, is both its header stamp and its recording time."""
        nanoseconds = round(1e9 * stamp)
        time = self.create_message("builtin_interfaces/msg/Time", sec=nanoseconds // 10**9, nanosec=nanoseconds % 10**9)
        header = self.create_message("std_msgs/msg/Header", stamp=time, frame_id=OPTICAL_FRAME)
        message = self.create_message(message_type, header=header, **fields)
        if topic not in self._connections:
            self._connections[topic] = self._writer.add_connection(topic, message_type, typestore=self.store)
        self._writer.write(self._connections[topic], nanoseconds, self.store.serialize_cdr(message, message_type))

    def write_image(self, topic: str, image: Array, stamp: float) -> None:
        """Write an RGB image losslessly: as PNG if `topic` ends in /compressed, and otherwise raw."""
        if topic.endswith("/compressed"):
            data = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].ravel()
            self.write(topic, "sensor_msgs/msg/CompressedImage", stamp, format="rgb8; png compressed bgr8", data=data)
        else:
            height, width = image.shape[:2]
            layout = {"height": height, "width": width, "encoding": "rgb8", "is_bigendian": 0, "step": 3 * width}
            self.write(topic, "sensor_msgs/msg/Image", stamp, **layout, data=np.ravel(image))

    def write_camera_info(self, topic: str, camera: PinholeCamera, size: Size, stamp: float) -> None:
        roi = self.create_message(
            "sensor_msgs/msg/RegionOfInterest", x_offset=0, y_offset=0, height=0, width=0, do_rectify=False
        )
        fields = build_camera_info_fields(camera, size)
        self.write(topic, "sensor_msgs/msg/CameraInfo", stamp, **fields, binning_x=0, binning_y=0, roi=roi)


@contextmanager
def open_bag_writer(directory: Path, storage: str) -> Iterator[BagWriter]:
    """Create a bag in `directory`. `storage` is mcap or sqlite3."""
    with Writer(directory, version=8, storage_plugin=StoragePlugin[storage.upper()]) as writer:
        yield BagWriter(writer)
