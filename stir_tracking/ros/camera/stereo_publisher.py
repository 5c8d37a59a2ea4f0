"""Publishes frames on a stereo camera's topics, for the camera nodes and the evaluator."""

from builtin_interfaces.msg import Time
from rclpy.node import Node
from sensor_msgs.msg import CameraInfo, Image
from std_msgs.msg import Header

from stir_tracking.frames import OPTICAL_FRAME, Frame, Size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.ros.messages.convert import (
    from_nanoseconds,
    to_camera_info_message,
    to_image_message,
    to_nanoseconds,
)


class StereoPublisher:
    def __init__(self, node: Node) -> None:
        self.left_publisher = node.create_publisher(Image, "left/image_raw", 5)
        self._right_publisher = node.create_publisher(Image, "right/image_raw", 5)
        self._camera_info_publishers = [
            node.create_publisher(CameraInfo, f"{side}/camera_info", 5) for side in ("left", "right")
        ]
        self._camera_infos: list[CameraInfo] = []
        self._cache_key: tuple[StereoCamera | None, Size] = (None, (0, 0))

    def publish_calibration(self, camera: StereoCamera | None, size: Size, stamp: Time) -> None:
        """Publish both camera_info topics for images of `size`, or nothing if `camera` is None."""
        if (camera, size) != self._cache_key:
            self._cache_key = (camera, size)
            self._camera_infos = [
                to_camera_info_message(pinhole_camera, size, Header(frame_id=OPTICAL_FRAME))
                for pinhole_camera in ((camera.left, camera.right) if camera else ())
            ]
        for publisher, camera_info in zip(self._camera_info_publishers, self._camera_infos, strict=False):
            camera_info.header.stamp = stamp
            publisher.publish(camera_info)

    def publish_frame(self, frame: Frame, camera: StereoCamera | None, stamp: Time) -> None:
        """Publish the calibration and the images. The right image's stamp is `stamp` plus `frame.skew`."""
        self.publish_calibration(camera, frame.size, stamp)
        # The right image goes first, so that a tracker never treats the left one as unpaired.
        if frame.right is not None:
            right_stamp = from_nanoseconds(to_nanoseconds(stamp) + round(1e9 * frame.skew))
            self._right_publisher.publish(
                to_image_message(frame.right, Header(stamp=right_stamp, frame_id=OPTICAL_FRAME))
            )
        self.left_publisher.publish(to_image_message(frame.left, Header(stamp=stamp, frame_id=OPTICAL_FRAME)))
