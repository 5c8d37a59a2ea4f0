"""The tracker node's input: encodings, transports, QoS, synchronization and calibration."""

import itertools
from array import array
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from harness import Harness, create_header, create_image_message
from helpers import add_sensor_noise, make_unrectified_camera, write_ros_yaml
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header
from stir_msgs.msg import TrackedPoint

from stir_tracking import Frame
from stir_tracking.ros.camera.image_subscriber import get_socket_buffer_size
from stir_tracking.ros.messages.convert import to_camera_info_message
from stir_tracking.sources.synthetic import SyntheticScene

QUERY = np.array([[300.0, 250.0]])
SIDES = ("left", "right")


@pytest.fixture(scope="module")
def frames(open_scene):
    return list(open_scene.frames(13))


@pytest.fixture(scope="module")
def small_frame():
    return SyntheticScene((160, 128), seed=4).frame(0)


@pytest.fixture
def best_effort_harness(get_shared_tracker) -> Harness:
    """A node separate from that of `control_harness`."""
    shared_harness: Harness = get_shared_tracker(tracker="control", reliability="auto")
    for side in SIDES:
        shared_harness.get_publisher(Image, f"{side}/image_raw", qos_profile_sensor_data)
    return shared_harness


def assert_tracked(tracks, scene, seconds):
    expected = scene.truth(scene.spots(QUERY), seconds)
    (point,) = tracks.points
    assert point.state == point.state_3d == TrackedPoint.MEASURED
    np.testing.assert_allclose([point.u, point.v], expected.pixels[0], atol=1.5)
    assert point.position.z == pytest.approx(expected.positions[0, 2], abs=0.001)


def start_tracking(harness: Harness, camera, frame):
    harness.publish_calibration(camera)
    harness.track_frame(frame)
    harness.add_points(QUERY)


def wait_for_stamp(harness: Harness, seconds):
    harness.wait_until(lambda: harness.tracks and harness.tracks[-1].header.stamp == create_header(seconds).stamp)


def publish_until(harness: Harness, condition, frame, rate=25, **options):
    for index in range(300):
        harness.publish_frame(replace(frame, stamp=index / rate), **options)
        harness.spin_for(1 / rate)
        if condition():
            return
    pytest.fail(harness.log)


def test_every_encoding_is_tracked_with_and_without_row_padding(tether_harness, open_scene, frames):
    start_tracking(tether_harness, open_scene.camera, frames[0])
    formats = itertools.product(["rgb8", "bgr8", "yuv422", "yuv422_yuy2", "mono8"], [0, 7])
    for frame, (encoding, padding) in zip(frames[1:], formats, strict=False):
        assert_tracked(tether_harness.track_frame(frame, encoding=encoding, padding=padding), open_scene, frame.stamp)


def test_compressed_side_by_side_interlaced_images_are_tracked_with_calibration_files(harness, tmp_path):
    scene = SyntheticScene((640, 512), seed=4, instrument=False, camera=make_unrectified_camera())
    left_path, right_path = write_ros_yaml(tmp_path, scene.camera)
    harness.start_tracker(side_by_side=True, field="bottom", calibration=left_path, right_calibration=right_path)
    for frame in scene.frames(4):
        side_by_side = np.hstack([frame.left, frame.right])
        side_by_side[::2] = np.roll(side_by_side[::2], 30, axis=1)
        data = array("B", cv2.imencode(".png", side_by_side[..., ::-1])[1].tobytes())
        harness.publish(
            "left/image_raw/compressed", CompressedImage(header=create_header(frame.stamp), format="png", data=data)
        )
        wait_for_stamp(harness, frame.stamp)
        if frame.stamp == 0:
            harness.add_points(QUERY)
    assert_tracked(harness.tracks[-1], scene, frame.stamp)


def test_h264_frames_keep_their_stamps_across_a_lost_packet(harness, open_scene, frames):
    harness.start_tracker()
    harness.publish_calibration(open_scene.camera)
    encoders = {side: av.CodecContext.create("libx264", "w") for side in SIDES}
    for encoder in encoders.values():
        encoder.width, encoder.height = open_scene.size
        encoder.pix_fmt = "yuv420p"
        encoder.options = {"tune": "zerolatency", "preset": "veryfast", "qp": "12", "g": "4"}
    for index, frame in enumerate(frames[:6]):
        for side, encoder in encoders.items():
            (packet,) = encoder.encode(av.VideoFrame.from_ndarray(getattr(frame, side)))
            message = CompressedImage(header=create_header(frame.stamp), format="h264", data=array("B", bytes(packet)))
            if index != 2:
                harness.publish(f"{side}/image_raw/compressed", message)
        if index not in (2, 3):
            wait_for_stamp(harness, frame.stamp)
        if index == 0:
            harness.add_points(QUERY)
    assert [tracks.header.stamp for tracks in harness.tracks] == [
        create_header(index / 25).stamp for index in (0, 1, 4, 5)
    ]
    assert_tracked(harness.tracks[-1], open_scene, 0.2)


def test_image_rect_topic_is_not_rectified_again(harness):
    camera = make_unrectified_camera()
    scene = SyntheticScene(camera.size, seed=4, instrument=False, camera=camera.for_rectified_images())
    harness.start_tracker(remap=[f"{side}/image_raw:={side}/image_rect" for side in SIDES])
    harness.publish_calibration(camera)
    for frame in scene.frames(2):
        for side in reversed(SIDES):
            harness.publish(f"{side}/image_rect", create_image_message(getattr(frame, side), frame.stamp))
        wait_for_stamp(harness, frame.stamp)
        if frame.stamp == 0:
            harness.add_points(QUERY)
    assert_tracked(harness.tracks[-1], scene, 0.04)


def test_unstamped_images_are_paired_while_simulated_time_is_paused(harness, small_frame):
    harness.start_tracker(tracker="control", use_sim_time=True, slop=0.5)
    for count in range(1, 4):
        for side in reversed(SIDES):
            message = create_image_message(small_frame.left, 0)
            message.header = Header(frame_id="x" * count)
            harness.publish(f"{side}/image_raw", message)
        harness.wait_until(lambda count=count: len(harness.tracks) == count)
    assert [tracks.header.frame_id for tracks in harness.tracks] == ["x", "xx", "xxx"]
    assert {tracks.image_width for tracks in harness.tracks} == {160}


def test_best_effort_camera_is_received(best_effort_harness, small_frame):
    publish_until(best_effort_harness, lambda: len(best_effort_harness.tracks) >= 5, small_frame)


@pytest.mark.skipif(not get_socket_buffer_size(), reason="net.core.rmem_max is too small without the Fast DDS profile")
def test_large_frames_from_a_best_effort_camera_arrive(best_effort_harness):
    large_image = np.zeros((1024, 1280, 3), np.uint8)
    for index in range(20):
        best_effort_harness.publish_frame(Frame(large_image, large_image, index / 25))
        best_effort_harness.spin_for(0.05)
    best_effort_harness.wait_until(lambda: len(best_effort_harness.tracks) >= 18, 5)


def test_large_frames_from_a_reliable_camera_are_not_dropped(control_harness):
    large_image = np.zeros((1080, 1920, 3), np.uint8)
    history = [control_harness.track_frame(Frame(large_image, large_image, index / 25)) for index in range(10)]
    assert history[-1].latency.frames_dropped == history[0].latency.frames_dropped


def test_slow_tracker_takes_the_newest_pair_and_counts_the_drops(tether_harness, open_scene, frames):
    initial_count = tether_harness.track_frame(frames[0]).latency.frames_dropped
    tether_harness.add_points(open_scene.queries(1500))
    for frame in frames[1:]:
        tether_harness.publish_frame(frame)
        tether_harness.spin_for(0.02)
    wait_for_stamp(tether_harness, frames[-1].stamp)
    dropped_count = tether_harness.tracks[-1].latency.frames_dropped - initial_count
    assert dropped_count > 0
    assert dropped_count == len(frames) - len(tether_harness.tracks)


def test_looping_bag_is_tracked_in_a_new_epoch_per_pass(control_harness, small_frame):
    for _ in range(3):
        for index in range(4):
            control_harness.track_frame(replace(small_frame, stamp=index / 25))
        for index in range(10, 20):  # unpaired images fill the queue
            control_harness.publish("right/image_raw", create_image_message(small_frame.right, index / 25))
            control_harness.spin_for(0.01)
    assert len(control_harness.tracks) == 12
    assert len({tracks.epoch for tracks in control_harness.tracks}) == 3


def test_missing_images_are_reported_with_the_available_topics(harness):
    harness.start_tracker(tracker="control")
    harness.node.create_publisher(Image, "/endoscope/left/image_color", 1)
    harness.wait_until(
        lambda: harness.has_diagnostic(
            f"no images on {harness.namespace}/left/image_raw", "/endoscope/left/image_color"
        )
    )
    assert harness.has_diagnostic("no calibration")
    assert "no images on" in harness.log


def test_skew_above_the_slop_is_reported_with_an_offset(control_harness, small_frame):
    def is_skew_reported():
        """The first report may cover only part of a second, and so few frames."""
        get_value = control_harness.get_diagnostic_value
        return (
            any(control_harness.has_diagnostic("skew", f"offset to {offset}") for offset in (0.4, 0.5))
            and int(get_value("frames_unpaired")) > 5
            and all(5 < float(get_value(f"{side}_rate_hz")) < 30 for side in SIDES)
        )

    publish_until(control_harness, is_skew_reported, small_frame, skew=0.5)
    assert not control_harness.tracks


def test_lost_image_at_60_hz_does_not_shift_the_pairs(harness, small_frame):
    harness.start_tracker(tracker="control", offset=0.5)
    for index in range(10):
        harness.track_frame(replace(small_frame, stamp=index / 60), skew=0.502)
    harness.publish("left/image_raw", create_image_message(small_frame.left, 10 / 60))
    harness.publish("right/image_raw", create_image_message(small_frame.right, 11 / 60 + 0.502))
    harness.spin_for(0.2)
    assert len(harness.tracks) == 10
    harness.publish("left/image_raw", create_image_message(small_frame.left, 11 / 60))
    wait_for_stamp(harness, 11 / 60)
    assert len(harness.tracks) == 11
    harness.wait_until(
        lambda: (
            (harness.get_diagnostic_value("frames_unpaired"), harness.get_diagnostic_value("skew_ms")) == ("1", "2.0")
        )
    )


def test_tracking_continues_in_2d_without_the_right_camera(tether_harness, open_scene, frames):
    start_tracking(tether_harness, open_scene.camera, frames[0])
    for frame in frames[1:3]:
        (point,) = tether_harness.track_frame(replace(frame, right=None)).points
        assert point.state == TrackedPoint.MEASURED
        assert point.state_3d == TrackedPoint.PREDICTED
    tether_harness.track_frame(frames[3])
    assert_tracked(tether_harness.track_frame(frames[4]), open_scene, frames[4].stamp)


def test_invalid_calibration_is_reported_and_gives_2d_only(tether_harness, open_scene, frames):
    start_tracking(tether_harness, replace(open_scene.camera, size=(320, 240)), frames[0])
    tether_harness.wait_until(lambda: tether_harness.has_diagnostic("2D only", "320x240", "640x512"))
    tether_harness.publish(
        "right/camera_info", to_camera_info_message(open_scene.camera.left, (320, 240), create_header(0))
    )
    tether_harness.wait_until(lambda: tether_harness.has_diagnostic("2D only", "gscam", "camera_calibration"))
    (point,) = tether_harness.track_frame(frames[1]).points
    assert point.state == TrackedPoint.MEASURED
    assert point.state_3d == TrackedPoint.LOST
    assert np.isnan(point.position.z)


def test_diagnostics_change_from_frozen_to_epipolar_error(tether_harness, open_scene, frames):
    tether_harness.publish_calibration(open_scene.camera)
    frame = frames[0]
    publish_until(tether_harness, lambda: tether_harness.has_diagnostic("frozen"), frame, rate=10)
    for index in range(1000, 1100):
        tether_harness.track_frame(
            Frame(add_sensor_noise(frame.left, index), np.roll(add_sensor_noise(frame.right, index), 4, 0), index / 10)
        )
        tether_harness.spin_for(0.05)
        if tether_harness.has_diagnostic("off their rows"):
            break
    assert tether_harness.has_diagnostic("off their rows")
    assert not tether_harness.has_diagnostic("frozen")
