"""Like tf2, this interpolates, never extrapolates, reads time zero as the latest, and never clears static links."""

import bisect
from collections import defaultdict

import numpy as np
from geometry_msgs.msg import Quaternion, TransformStamped, Vector3
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.time import Time
from scipy.spatial.transform import Rotation, Slerp
from tf2_msgs.msg import TFMessage

LATCHED_QOS = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)
CACHE_NANOSECONDS = 10 * 10**9


class TransformException(Exception):
    pass


class Buffer:
    def __init__(self):
        self._parents = {}
        self._static = {}
        self._dynamic = defaultdict(list)

    def clear(self):
        self._dynamic.clear()

    def store_transforms(self, message, is_static):
        for link in message.transforms:
            t = link.transform.translation
            q = link.transform.rotation
            child = link.child_frame_id
            self._parents[child] = link.header.frame_id
            values = [t.x, t.y, t.z, q.x, q.y, q.z, q.w]
            stamp = Time.from_msg(link.header.stamp).nanoseconds
            history = self._dynamic[child]
            if is_static:
                self._static[child] = values
            elif not history or stamp > history[-1][0] - CACHE_NANOSECONDS:
                bisect.insort(history, (stamp, values))
                del history[: bisect.bisect(history, (stamp - CACHE_NANOSECONDS,))]

    def lookup_transform(self, target_frame, source_frame, time):
        if not (target_frame and source_frame) or "/" in (target_frame[0], source_frame[0]):
            raise TransformException("a frame id cannot be empty or start with a slash")
        target_path = self._list_ancestors(target_frame)
        source_path = self._list_ancestors(source_frame)
        if target_path[-1] != source_path[-1]:
            raise TransformException(f'"{target_frame}" does not exist, or is not connected')
        common = set(target_path) & set(source_path)
        target_path = [frame for frame in target_path if frame not in common]
        source_path = [frame for frame in source_path if frame not in common]
        histories = [self._dynamic[frame] for frame in target_path + source_path if frame not in self._static]
        stamp = time.nanoseconds or min((history[-1][0] for history in histories if history), default=0)
        matrix = np.linalg.solve(
            self._compose_transforms(target_path, stamp), self._compose_transforms(source_path, stamp)
        )
        result = TransformStamped(child_frame_id=source_frame)
        result.header.stamp = Time(nanoseconds=stamp).to_msg()
        result.header.frame_id = target_frame
        quaternion = Rotation.from_matrix(matrix[:3, :3]).as_quat()
        result.transform.translation = Vector3(**dict(zip("xyz", matrix[:3, 3].tolist(), strict=True)))
        result.transform.rotation = Quaternion(**dict(zip("xyzw", quaternion.tolist(), strict=True)))
        return result

    def _list_ancestors(self, frame):
        return [frame, *(self._list_ancestors(self._parents[frame]) if frame in self._parents else ())]

    def _compose_transforms(self, frames, stamp):
        total = np.eye(4)
        for frame in frames:
            values = self._static.get(frame) or self._interpolate(self._dynamic[frame], stamp)
            link = np.eye(4)
            link[:3, 3] = values[:3]
            link[:3, :3] = Rotation.from_quat(values[3:]).as_matrix()
            total = link @ total
        return total

    def _interpolate(self, history, stamp):
        if not history or not history[0][0] <= stamp <= history[-1][0]:
            raise TransformException("Lookup would require extrapolation")
        index = bisect.bisect(history, (stamp,))
        start, first = history[index - 1]
        end, second = history[index]
        if end == stamp:
            return second
        fraction = (stamp - start) / (end - start)
        quaternion = Slerp([0, 1], Rotation.from_quat([first[3:], second[3:]]))(fraction).as_quat()
        return [*np.average([first[:3], second[:3]], 0, [1 - fraction, fraction]), *quaternion]


class TransformListener:
    def __init__(self, buffer, node):
        node.create_subscription(TFMessage, "/tf", lambda message: buffer.store_transforms(message, False), 100)
        node.create_subscription(
            TFMessage, "/tf_static", lambda message: buffer.store_transforms(message, True), LATCHED_QOS
        )


class TransformBroadcaster:
    def __init__(self, node):
        self._publisher = node.create_publisher(TFMessage, "/tf", 100)

    def sendTransform(self, transform):
        self._publisher.publish(TFMessage(transforms=[transform]))


class StaticTransformBroadcaster(TransformBroadcaster):
    def __init__(self, node):
        self._publisher = node.create_publisher(TFMessage, "/tf_static", LATCHED_QOS)
