"""Clicks in image viewers. A separate module, because every running tracker receives Foxglove's global topic."""

import itertools

import numpy as np
from geometry_msgs.msg import Point, PointStamped
from harness import Harness, create_header, create_image_message
from std_msgs.msg import Header

GLOBAL_TOPIC = "/foxglove/cursor/click"
_stamps = itertools.count(0.0, 0.01)


def track_image(harness: Harness, frame_id):
    """Let pending clicks arrive, track a black image, and return the u coordinates of the points."""
    harness.spin_for(0.3)
    message = create_image_message(np.zeros((64, 64, 3), np.uint8), 0)
    message.header = create_header(next(_stamps), frame_id)
    harness.publish("left/image_raw", message)
    harness.wait_until(lambda: harness.tracks and harness.tracks[-1].header.stamp == message.header.stamp)
    return [point.u for point in harness.tracks[-1].points]


def test_clicks_on_every_supported_topic_add_points(get_shared_tracker):
    harness: Harness = get_shared_tracker(tracker="control", mono=True)
    track_image(harness, "/camera")
    harness.publish("left/image_raw_mouse_left", Point(x=10.0, y=15.0))
    harness.publish("overlay_mouse_left", Point(x=20.0, y=25.0))
    harness.publish(GLOBAL_TOPIC, PointStamped(header=harness.tracks[-1].header, point=Point(x=30.0, y=35.0)))
    harness.publish("left/image_raw/compressed_mouse_left", Point(x=40.0, y=45.0))
    track_image(harness, "/camera")
    assert [(point.u, point.v) for point in harness.tracks[-1].points] == [(10, 15), (20, 25), (30, 35), (40, 45)]


def test_foxglove_click_reaches_only_its_tracker(harness, get_shared_tracker):
    other_harness: Harness = get_shared_tracker(tracker="control", mono=True)
    harness.start_tracker(tracker="control", mono=True)

    def track_both(frame_id, other_frame_id):
        points = [track_image(harness, frame_id), track_image(other_harness, other_frame_id)]
        harness.spin_for(0.3)  # for the trackers to exchange their frame ids
        return points

    def publish_click(u, frame_id, topic=GLOBAL_TOPIC):
        harness.publish(topic, PointStamped(header=Header(frame_id=frame_id), point=Point(x=float(u))))

    def have_trackers_discovered_each_other():
        publish_click(-9, "")  # outside the image, so that it adds no point
        harness.spin_for(0.05)
        return "may be meant" in harness.read_node_log("tracker") and "may be meant" in other_harness.read_node_log(
            "tracker"
        )

    track_both("/a/left", "b/left")
    harness.wait_until(lambda: harness.get_publisher(PointStamped, GLOBAL_TOPIC).get_subscription_count() == 2)
    harness.wait_until(have_trackers_discovered_each_other)
    for u, frame_id in enumerate(["a/left", "b/left", "a/right", ""]):
        publish_click(u, frame_id)
    assert track_both("/decklink_frame", "/decklink_frame") == [[0], [1]]
    publish_click(4, "/decklink_frame")
    publish_click(5, "/decklink_frame", "foxglove/cursor/click")
    assert track_both("a", "b") == [[0, 5], [1]]
    other_harness.wait_until(
        lambda: other_harness.has_diagnostic("rejected a click", f"{other_harness.namespace}/foxglove/cursor/click")
    )
