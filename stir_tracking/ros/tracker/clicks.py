"""Subscribes to the clicks of image viewers, and filters out those that are meant for another tracker."""

from collections.abc import Callable

from diagnostic_msgs.msg import KeyValue
from geometry_msgs.msg import Point, PointStamped
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile

from stir_tracking.ros.base.diagnostics import WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.ros.messages.convert import normalize_frame_id, to_seconds
from stir_tracking.settings import strip_transport_suffix

FOXGLOVE_CLICK_TOPIC = "foxglove/cursor/click"
FRAME_IDS_TOPIC = "/_stir_tracking/camera_frames"
MAX_TRACKERS = 64


class ClickSubscriber:
    """Calls `on_click(point, stamp)` for rqt_image_view's and Foxglove's clicks. `stamp` is 0 if there is none.

    By default Foxglove publishes the clicks on all images to one global topic. Such a click is accepted only if its
    frame id belongs to this tracker and to no other. Trackers exchange their frame ids on FRAME_IDS_TOPIC.
    """

    def __init__(
        self, node: Node, left_topic: str, diagnostics: DiagnosticsPublisher, on_click: Callable[[Point, float], None]
    ) -> None:
        self._node = node
        self._node_name = node.get_fully_qualified_name()
        self._diagnostics = diagnostics
        self._on_click = on_click
        self._frame_ids: set[str] = set()
        self._frame_ids_by_tracker: dict[str, set[str]] = {}
        base_topics = (strip_transport_suffix(left_topic), node.resolve_topic_name("overlay"))
        for topic in {left_topic, *base_topics, *(f"{base_topic}/compressed" for base_topic in base_topics)}:
            node.create_subscription(Point, f"{topic}_mouse_left", lambda point: on_click(point, 0.0), 10)
        self._global_topic = node.resolve_topic_name(f"/{FOXGLOVE_CLICK_TOPIC}")
        self._local_topic = node.resolve_topic_name(FOXGLOVE_CLICK_TOPIC)
        node.create_subscription(PointStamped, self._global_topic, self._on_global_click, 10)
        if self._local_topic != self._global_topic:
            node.create_subscription(PointStamped, self._local_topic, self._accept_click, 10)
        latched_qos = QoSProfile(depth=MAX_TRACKERS, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._frame_ids_publisher = node.create_publisher(KeyValue, FRAME_IDS_TOPIC, latched_qos)
        node.create_subscription(KeyValue, FRAME_IDS_TOPIC, self._on_frame_ids, latched_qos)

    def update_frame_ids(self, image_frame_id: str, overlay_frame_id: str) -> None:
        frame_ids = {normalize_frame_id(image_frame_id), normalize_frame_id(overlay_frame_id)}
        if frame_ids != self._frame_ids:
            self._frame_ids = frame_ids
            self._frame_ids_publisher.publish(KeyValue(key=self._node_name, value="\n".join(frame_ids)))

    def _on_frame_ids(self, message: KeyValue) -> None:
        self._frame_ids_by_tracker[message.key] = set(message.value.split("\n"))

    def _on_global_click(self, click: PointStamped) -> None:
        frame_id = normalize_frame_id(click.header.frame_id)
        subscribers = {
            f"{endpoint.node_namespace.rstrip('/')}/{endpoint.node_name}"
            for endpoint in self._node.get_subscriptions_info_by_topic(self._global_topic)
        }
        other_trackers = sorted(
            name
            for name, frame_ids in self._frame_ids_by_tracker.items()
            if name in subscribers - {self._node_name} and (not frame_id or frame_id in frame_ids)
        )
        if frame_id and self._frame_ids and frame_id not in self._frame_ids:
            if not other_trackers:
                self._reject_click(f"its frame id {frame_id!r} is neither the left image's nor the overlay's")
        elif other_trackers:
            topic = self._local_topic if self._local_topic != self._global_topic else "a separate, remapped topic"
            self._reject_click(
                f"it may be meant for {other_trackers[0]}, so set Foxglove's click topic to {topic} for this tracker"
            )
        else:
            self._accept_click(click)

    def _accept_click(self, click: PointStamped) -> None:
        self._on_click(click.point, to_seconds(click.header.stamp))

    def _reject_click(self, reason: str) -> None:
        self._diagnostics.report_transient("point", DiagnosticProblem(WARN, f"rejected a click: {reason}"))
