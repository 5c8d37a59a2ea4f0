"""The `video_camera` node, alone and with the tracker."""

from contextlib import closing

import numpy as np
import pytest
from harness import Harness, create_header
from helpers import make_unrectified_camera, write_images, write_ros_yaml, write_video
from sensor_msgs.msg import Image
from stir_msgs.msg import TrackedPoint

from stir_tracking import Frame
from stir_tracking.ros.camera.stereo_publisher import StereoPublisher
from stir_tracking.ros.messages.convert import to_nanoseconds
from stir_tracking.sources.synthetic import SyntheticScene


def test_all_frames_are_published_with_their_timing_once_subscribed(harness, tmp_path):
    directory = write_images(tmp_path / "images", [np.full((24, 32, 3), 10 * index, np.uint8) for index in range(8)])
    (directory / "5.png").unlink()
    process = harness.start_node("video_camera", input=directory, fps=10)
    harness.wait_until(lambda: "subscribes" in harness.log)
    harness.spin_for(1.2)
    arrivals = []
    harness.node.create_subscription(
        Image, "left/image_raw", lambda image: arrivals.append((image, harness.node.get_clock().now().nanoseconds)), 20
    )
    harness.wait_until(lambda: process.poll() is not None)
    assert process.returncode == 0
    assert [image.data[0] for image, _ in arrivals] == [0, 10, 20, 30, 40, 60, 70]
    stamps = np.array([to_nanoseconds(image.header.stamp) for image, _ in arrivals])
    delays = np.diff(stamps) / 1e9 - [0.1, 0.1, 0.1, 0.1, 0.2, 0.1]
    assert delays.min() > -1e-6
    assert np.median(delays) < 1e-6
    assert all(arrival > stamp - 2e6 for (_, arrival), stamp in zip(arrivals, stamps, strict=True)), (
        "no image arrives before its stamp"
    )


def test_right_image_stamp_includes_the_skew(harness):
    received = [harness.record_topic(Image, f"{side}/image_raw") for side in ("left", "right")]
    publisher = StereoPublisher(harness.node)
    pixels = np.zeros((4, 4, 3), np.uint8)
    harness.wait_until(
        lambda: (
            publisher.publish_frame(Frame(pixels, pixels, 0, skew=0.004), None, create_header(0).stamp) or all(received)
        )
    )
    assert [images[0].header.stamp for images in received] == [create_header(0).stamp, create_header(0.004).stamp]


def test_looping_stereo_video_is_tracked_in_3d_within_one_epoch(tmp_path):
    scene = SyntheticScene((320, 256), instrument=False, camera=make_unrectified_camera((320, 256)))
    frames = [scene.frame(index / 100) for index in range(4)]
    videos = {
        name: write_video(tmp_path / f"{side} é.avi", [getattr(frame, side) for frame in frames], 10)
        for name, side in (("input", "left"), ("right", "right"))
    }
    left, right = write_ros_yaml(tmp_path, scene.camera)
    with closing(Harness(tmp_path, "/rehearsal")) as harness:
        harness.start_launch_file("video.launch.py", **videos, calibration=left, right_calibration=right, loop="true")
        harness.wait_until(lambda: harness.tracks, 60)
        harness.add_points([[160, 128]])

        def list_measured_3d():
            return [
                tracks
                for tracks in harness.tracks
                if tracks.points and tracks.points[0].state_3d == TrackedPoint.MEASURED
            ]

        harness.wait_until(lambda: len(list_measured_3d()) > 2 * len(frames), 60)
        expected_depth = scene.truth(scene.spots(np.array([[160.0, 128]])), 0.0).positions[0, 2]
        assert np.median([tracks.points[0].position.z for tracks in list_measured_3d()]) == pytest.approx(
            expected_depth, abs=0.002
        )
        assert (np.diff([to_nanoseconds(tracks.header.stamp) for tracks in harness.tracks]) > 0).all()
        assert len({tracks.epoch for tracks in harness.tracks}) == 1


def test_invalid_input_exits_with_the_cause(harness, tmp_path):
    video = write_video(tmp_path / "left.avi", [np.zeros((48, 64, 3), np.uint8)] * 2)
    calibration = dict(
        zip(("calibration", "right_calibration"), write_ros_yaml(tmp_path, make_unrectified_camera()), strict=True)
    )
    for parameters, expected_text in (
        (calibration, "side_by_side"),
        ({"right": video, **calibration}, "64x48"),
    ):
        assert harness.start_node("video_camera", input=video, **parameters).wait(30) == 1
        assert expected_text in harness.log
