from contextlib import closing

import pytest
from harness import Harness, create_image_message
from stir_msgs.msg import TrackedPoint, TrackedPoints


@pytest.mark.real_time
def test_demo_tracks_in_3d_without_a_camera(harness):
    tracks = harness.record_topic(TrackedPoints, "/tracks")
    harness.start_launch_file("demo.launch.py")

    def count_points_on_tissue(message):
        return sum(
            point.state_3d == TrackedPoint.MEASURED and 0.06 < point.position.z < 0.08 for point in message.points
        )

    harness.wait_until(lambda: tracks and count_points_on_tissue(tracks[-1]) == 8, 60)


def test_dvrk_launch_uses_the_rig_namespace_and_publishes_no_arm_command(tmp_path, scene):
    with closing(Harness(tmp_path, "/jhu_daVinci")) as harness:
        harness.start_launch_file("dvrk.launch.py", rig="jhu_daVinci", image="image_color")
        for side in ("right", "left"):
            harness.publish(f"{side}/image_color", create_image_message(scene.frame(0).left, 0))
        harness.wait_until(lambda: harness.tracks)
        topics = [name for name, _ in harness.node.get_publisher_names_and_types_by_node("tracker", harness.namespace)]
        assert "/jhu_daVinci/tracks" in topics
        assert not any("servo" in name or "move" in name for name in topics)
