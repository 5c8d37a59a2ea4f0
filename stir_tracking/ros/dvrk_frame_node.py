"""The `dvrk_frame` node: publishes the tracker's optical frame as a tf child of the dVRK's camera frame."""

from rclpy.qos import qos_profile_sensor_data
from std_msgs.msg import Header
from stir_msgs.msg import TrackedPoints
from tf2_ros import StaticTransformBroadcaster

from stir_tracking.geometry.poses import OPTICAL_IN_DVRK
from stir_tracking.motion.settings import DvrkFrameSettings
from stir_tracking.ros.base.node import StirNode, spin_node
from stir_tracking.ros.messages.poses import to_transform_message


class DvrkFrameNode(StirNode):
    def __init__(self) -> None:
        super().__init__("dvrk_frame")
        self._parent_frame = self.declare_settings(DvrkFrameSettings).camera_frame.strip().lstrip("/")
        self._child_frame = ""
        self._broadcaster = StaticTransformBroadcaster(self)
        self.create_subscription(TrackedPoints, "tracks", self._on_tracks, qos_profile_sensor_data)

    def _on_tracks(self, tracks: TrackedPoints) -> None:
        if tracks.header.frame_id == self._child_frame:
            return
        self._child_frame = tracks.header.frame_id
        if self._child_frame == self._parent_frame:
            self.get_logger().error(
                f"the images have the frame_id {self._parent_frame}, whose x and y are mirrored: "
                "set the tracker's `frame_id`, or omit this node and start the follower with convention:=dvrk"
            )
            return
        header = Header(stamp=tracks.header.stamp, frame_id=self._parent_frame)
        self._broadcaster.sendTransform(to_transform_message(OPTICAL_IN_DVRK, header, self._child_frame))


def main() -> int:
    return spin_node(DvrkFrameNode)
