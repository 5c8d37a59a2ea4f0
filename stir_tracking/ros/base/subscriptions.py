"""A subscription that adapts its topic, type and QoS to the publishers."""

from collections.abc import Callable, Sequence
from typing import Any

from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, ReliabilityPolicy

QUEUE_DEPTH = 5


class AdaptiveSubscription:
    """Subscribes to the first of `candidates`, (message type, topic) pairs, that has a publisher.

    With `reliability="auto"` it is reliable unless a publisher is best effort: a reliable reader receives nothing from
    a best-effort writer, and a best-effort reader loses large images. With `latched` it is transient local if all
    publishers are.
    """

    def __init__(
        self,
        node: Node,
        candidates: Sequence[tuple[type, str]],
        callback: Callable[[Any], None],
        reliability: str,
        latched: bool = False,
        raw: bool = False,
    ) -> None:
        self.message_type, self.topic = candidates[0]
        self.is_reliable = reliability != "best_effort"
        self.has_publisher = False
        self._node = node
        self._candidates = candidates
        self._callback = callback
        self._reliability = reliability
        self._should_latch = latched
        self._is_latched = False
        self._is_raw = raw
        self._subscription = self._subscribe()

    def match_publishers(self) -> None:
        """Resubscribe if the publishers have changed. Call this periodically."""
        for message_type, topic in self._candidates:
            type_name = f"{message_type.__module__.partition('.')[0]}/msg/{message_type.__name__}"
            publishers = self._node.get_publishers_info_by_topic(topic)
            profiles = [publisher.qos_profile for publisher in publishers if publisher.topic_type == type_name]
            self.has_publisher = bool(profiles)
            if not profiles:
                continue
            are_reliable = all(profile.reliability == ReliabilityPolicy.RELIABLE for profile in profiles)
            are_latched = all(profile.durability == DurabilityPolicy.TRANSIENT_LOCAL for profile in profiles)
            is_reliable = self._reliability == "reliable" or (self._reliability == "auto" and are_reliable)
            configuration = (message_type, topic, is_reliable, self._should_latch and are_latched)
            if configuration != (self.message_type, self.topic, self.is_reliable, self._is_latched):
                self._node.destroy_subscription(self._subscription)
                self.message_type, self.topic, self.is_reliable, self._is_latched = configuration
                self._subscription = self._subscribe()
            return

    def _subscribe(self) -> Any:
        profile = QoSProfile(
            depth=QUEUE_DEPTH,
            reliability=ReliabilityPolicy.RELIABLE if self.is_reliable else ReliabilityPolicy.BEST_EFFORT,
            durability=DurabilityPolicy.TRANSIENT_LOCAL if self._is_latched else DurabilityPolicy.VOLATILE,
        )
        return self._node.create_subscription(self.message_type, self.topic, self._callback, profile, raw=self._is_raw)
