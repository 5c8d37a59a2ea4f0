"""Conversion of poses to and from messages, and tf lookups."""

from geometry_msgs.msg import Point, Quaternion, Transform, TransformStamped, Vector3
from geometry_msgs.msg import Pose as PoseMessage
from rclpy.node import Node
from rclpy.time import Time
from std_msgs.msg import Header
from tf2_ros import Buffer, TransformException, TransformListener

from stir_tracking.errors import StirError
from stir_tracking.geometry.poses import Pose
from stir_tracking.ros.messages.convert import to_point_messages, to_seconds


def to_pose_message(pose: Pose) -> PoseMessage:
    x, y, z, w = pose.rotation.as_quat().tolist()
    return PoseMessage(position=to_point_messages(pose.position[None])[0], orientation=Quaternion(x=x, y=y, z=z, w=w))


def to_transform_message(pose: Pose, header: Header, child_frame: str) -> TransformStamped:
    x, y, z = pose.position.tolist()
    transform = Transform(translation=Vector3(x=x, y=y, z=z), rotation=to_pose_message(pose).orientation)
    return TransformStamped(header=header, child_frame_id=child_frame, transform=transform)


def from_pose_message(message: PoseMessage) -> Pose:
    """Raises `StirError` unless the position is finite and the quaternion is normalized."""
    return _create_pose(message.position, message.orientation)


def _create_pose(position: Point | Vector3, rotation: Quaternion) -> Pose:
    return Pose.from_quaternion([position.x, position.y, position.z], [rotation.x, rotation.y, rotation.z, rotation.w])


class TransformLookup:
    """Returns a child frame's pose in a parent frame. It never blocks, because the listener needs the same thread."""

    def __init__(self, node: Node) -> None:
        self._buffer = Buffer()
        self._listener = TransformListener(self._buffer, node)
        self.clear = self._buffer.clear

    def get_pose_at(self, parent: str, child: str, nanoseconds: int) -> Pose:
        return self._query_buffer(parent, child, max(nanoseconds, 1))[0]  # to tf, zero means the latest

    def get_latest_pose(self, parent: str, child: str, min_stamp: float) -> Pose:
        """Raises `StirError` if the transform is not static and is older than `min_stamp`, in seconds."""
        pose, stamp = self._query_buffer(parent, child, 0)
        if 0 < stamp < min_stamp:
            raise StirError(f"the transform from {child} to {parent} is stale")
        return pose

    def _query_buffer(self, parent: str, child: str, nanoseconds: int) -> tuple[Pose, float]:
        try:
            message = self._buffer.lookup_transform(parent, child, Time(nanoseconds=nanoseconds))
        except TransformException as error:
            raise StirError(f"tf has no transform from {child} to {parent}: {error}") from error
        pose = _create_pose(message.transform.translation, message.transform.rotation)
        return pose, to_seconds(message.header.stamp)
