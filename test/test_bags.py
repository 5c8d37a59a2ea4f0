"""Reading bags: image and video formats, corrupt messages, and calibration changes."""

import itertools
import struct
import tracemalloc
import zlib
from dataclasses import replace
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, encode_image_rows, make_unrectified_camera, parse_columns, read_csv, run_cli
from hypothesis import given
from hypothesis import strategies as st
from media_fixtures import BAG_IMAGES, LOW_LATENCY, create_video_bag, encode_packets, identify_bag_image
from rosbags import rosbag1
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from stir_tracking import StirError
from stir_tracking.errors import StirWarning
from stir_tracking.geometry.calibration import build_camera_info_fields
from stir_tracking.outputs.bag_writer import BagWriter, open_bag_writer
from stir_tracking.settings import InputSettings
from stir_tracking.sources.bags.bag import open_bag
from stir_tracking.sources.messages.images import message_to_rgb
from stir_tracking.sources.messages.topic_decoder import COMPRESSED_TYPE, FFMPEG_TYPE, FOXGLOVE_TYPE, RAW_TYPE
from stir_tracking.sources.synthetic import SyntheticScene, create_endoscope_camera

SIZE = (128, 96)
VALID_INDICES = [0, 1, 3, 5, 7, 8, 9]  # the left images of corrupt_bag


def assert_frames_match_images(frames, expected_indices):
    assert [identify_bag_image(frame.left) for frame in frames] == expected_indices
    assert [frame.stamp for frame in frames] == pytest.approx([100 + index / 25 for index in expected_indices])


def track_point(bag_path, directory, pixel, *flags):
    (directory / "points.json").write_text(str([pixel]))
    return run_cli("track", bag_path, "--points", directory / "points.json", "--out", directory / "out", *flags)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("message_type", "format_name", "encoder", "options"),
    [
        (COMPRESSED_TYPE, "H.264", "libx264", {"tune": "zerolatency", "profile": "baseline"}),
        (FFMPEG_TYPE, "libx264", "libx264", {"g": "20", "bf": "3"}),
        (FFMPEG_TYPE, "hevc;yuv420p;bgr8;bgr8", "libx265", LOW_LATENCY),
        (FOXGLOVE_TYPE, "h265", "libx265", LOW_LATENCY),
    ],
)
def test_video_topic_yields_every_frame_in_display_order(message_type, format_name, encoder, options, tmp_path):
    packets = encode_packets(30, encoder, options)
    frames = list(create_video_bag(tmp_path / "bag", packets, message_type, format_name).frames())
    assert_frames_match_images(frames, list(range(30)))
    assert [frame.number for frame in frames] == list(range(30))


@pytest.mark.parametrize(
    ("fault", "encoder", "skipped"),
    [
        ("lost", "libx264", range(3, 8)),
        ("lost", "libx265", range(3, 8)),
        ("lost keyframe", "libx264", range(8, 16)),
        ("truncated", "libx264", range(3, 8)),
        ("late start", "libx264", range(8)),
    ],
)
def test_frames_predicted_from_a_lost_or_corrupt_packet_are_skipped(fault, encoder, skipped, tmp_path):
    packets = encode_packets(20, encoder)
    index, data = packets.pop(skipped[0])
    if fault == "truncated":
        packets.insert(index, (index, data[:20]))
    recording = create_video_bag(tmp_path / "bag", packets, format_name=encoder)
    with pytest.warns(StirWarning, match="cannot be used"):
        frames = list(recording.frames())
    assert_frames_match_images(frames, [index for index in range(20) if index not in skipped])
    assert frames[-1].number == (11 if fault == "late start" else 19)


@pytest.mark.filterwarnings("error")
def test_parameter_sets_in_a_separate_message_are_decoded(tmp_path):
    (_, first), *rest = encode_packets(4)
    slice_offset = first.tobytes().index(b"\0\0\1\x65")
    recording = create_video_bag(tmp_path / "bag", [(0, first[:slice_offset]), (0, first[slice_offset:]), *rest])
    assert_frames_match_images(list(recording.frames()), [0, 1, 2, 3])


def test_b_frames_stamped_in_decoding_order_are_rejected(tmp_path):
    packets = [(order, data) for order, (_, data) in enumerate(encode_packets(20, options={"bf": "2"}))]
    with pytest.raises(StirError, match="B-frames"):
        list(create_video_bag(tmp_path / "bag", packets).frames())


def test_video_topic_without_a_keyframe_is_rejected(tmp_path):
    with pytest.raises(StirError, match=r"h264 video .* keyframe"):
        list(create_video_bag(tmp_path / "bag", encode_packets(8)[1:]).frames())


def test_unsupported_codec_is_rejected(tmp_path):
    with pytest.raises(StirError, match="codec 'libtheora' is not supported"):
        list(create_video_bag(tmp_path / "bag", encode_packets(2), FFMPEG_TYPE, "libtheora").frames())


def test_oversized_video_frame_is_rejected(tmp_path):
    context = av.CodecContext.create("libx264", "w")
    context.width, context.height = 4608, 4608
    context.pix_fmt = "gray"
    context.options = LOW_LATENCY | {"preset": "ultrafast"}
    (packet,) = context.encode(av.VideoFrame.from_ndarray(np.zeros((4608, 4608), np.uint8), "gray"))
    with pytest.raises(StirError, match="over 18,874,368 pixels"):
        list(create_video_bag(tmp_path / "bag", [(0, np.frombuffer(bytes(packet), np.uint8))]).frames())


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
@pytest.mark.parametrize("suffix", ["", ".png", ".jpg"])
def test_bayer_image_is_demosaiced(pattern, suffix):
    mosaic = np.empty((96, 128), np.uint8)
    for index, colour in enumerate(pattern):
        row, column = divmod(index, 2)
        mosaic[row::2, column::2] = BAG_IMAGES[0][row::2, column::2, "rgb".index(colour)]
    if suffix:
        message = SimpleNamespace(format=f"bayer_{pattern}8; compressed ", data=cv2.imencode(suffix, mosaic)[1])
    else:
        message = SimpleNamespace(height=96, width=128, step=128, encoding=f"bayer_{pattern}8", data=mosaic.tobytes())
    assert np.abs(message_to_rgb(message).astype(int) - BAG_IMAGES[0]).mean() < 3


@st.composite
def draw_raw_message(draw):
    """Return an Image message of any encoding and row padding, and its expected RGB array."""
    encoding = draw(st.sampled_from(["rgb8", "bgr8", "yuv422", "yuv422_yuy2", "mono8"]))
    half_width = draw(st.integers(1, 9))
    image = np.repeat(np.random.default_rng(half_width).integers(40, 215, (5, half_width, 3), np.uint8), 2, axis=1)
    rows = np.pad(encode_image_rows(image, encoding), ((0, 0), (0, draw(st.integers(0, 7)))))
    fields = {"height": 5, "width": 2 * half_width, "step": rows.shape[1], "encoding": encoding}
    return SimpleNamespace(**fields, data=rows.tobytes()), image[..., [1, 1, 1]] if encoding == "mono8" else image


@given(draw_raw_message())
def test_raw_image_is_converted_to_rgb(case):
    message, expected = case
    np.testing.assert_allclose(message_to_rgb(message).astype(int), expected, atol=3)


@given(draw_raw_message())
def test_truncated_raw_image_is_rejected(case):
    message, _ = case
    message.data = message.data[:-1]
    with pytest.raises(StirError, match="truncated"):
        message_to_rgb(message)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize("kept_fraction", [0, 0.01, 0.6])
def test_truncated_compressed_image_is_rejected(suffix, kept_fraction):
    data = cv2.imencode(suffix, BAG_IMAGES[0])[1].tobytes()
    with pytest.raises(StirError, match="truncated"):
        message_to_rgb(SimpleNamespace(format=suffix, data=data[: int(kept_fraction * len(data))]))


def test_oversized_compressed_image_is_rejected_before_allocation():
    png = bytearray(cv2.imencode(".png", BAG_IMAGES[0])[1].tobytes())
    png[16:24] = struct.pack(">II", 9000, 9000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    tracemalloc.start()
    with pytest.raises(StirError, match="9000x9000"):
        message_to_rgb(SimpleNamespace(format="png", data=png))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2e7


@pytest.fixture(scope="module")
def corrupt_bag(tmp_path_factory):
    """A stereo bag with four corrupt messages, its frames, and the warnings from reading them."""
    path = tmp_path_factory.mktemp("corrupt") / "bag"
    faults = {("left", 2): "short image", ("left", 4): "short cdr", ("left", 6): "stamp", ("right", 8): "short image"}
    layout = {"height": 96, "width": 128, "encoding": "rgb8", "is_bigendian": 0, "step": 384}
    with Writer(path, version=8) as writer:
        bag = BagWriter(writer)
        for side, skew, receive_delay in (("left", 0, 0), ("right", 0.003, 30)):
            connection = writer.add_connection(f"/{side}/image_raw", RAW_TYPE, typestore=bag.store)
            for index in range(10):
                fault = faults.get((side, index))
                seconds = 600 if fault == "stamp" else 100
                stamp = bag.create_message(
                    "builtin_interfaces/msg/Time", sec=seconds, nanosec=round(1e9 * (index / 25 + skew))
                )
                header = bag.create_message("std_msgs/msg/Header", stamp=stamp, frame_id="")
                pixels = BAG_IMAGES[index].ravel()
                message = bag.create_message(
                    RAW_TYPE, header=header, **layout, data=pixels[1:] if fault == "short image" else pixels
                )
                data = bytes(bag.store.serialize_cdr(message, RAW_TYPE))
                receive_time = 10**9 * (100 + index + receive_delay)
                writer.write(connection, receive_time, data[:30] if fault == "short cdr" else data)
    with pytest.warns(StirWarning) as caught:
        frames = list(open_bag(path).frames())
    return SimpleNamespace(path=path, frames=frames, warnings=[str(warning.message) for warning in caught])


def test_corrupt_left_images_are_skipped(corrupt_bag):
    assert_frames_match_images(corrupt_bag.frames, VALID_INDICES)


def test_corrupt_images_cause_one_warning_per_topic(corrupt_bag):
    assert [text[:17] for text in corrupt_bag.warnings] == ["3 images on /left", "1 image on /right"]


def test_corrupt_right_image_leaves_a_mono_frame(corrupt_bag):
    indices = [None if frame.right is None else identify_bag_image(frame.right) for frame in corrupt_bag.frames]
    assert indices == [0, 1, 3, 5, 7, None, 9]


def test_skew_is_from_header_stamps_not_receive_times(corrupt_bag):
    assert corrupt_bag.frames[0].skew == pytest.approx(0.003)


def test_rows_keep_their_numbers_and_stamps_after_corrupt_images(corrupt_bag, tmp_path):
    track_point(corrupt_bag.path, tmp_path, [50, 50], "--tracker", "control")
    rows = parse_columns(read_csv(tmp_path / "out" / "tracks.csv"), "frame", "stamp")
    np.testing.assert_allclose(rows, [(index, 100 + index / 25) for index in VALID_INDICES])


@pytest.mark.parametrize(("name", "start"), [("bag", 0), ("clip.bag", 100)], ids=["zero stamp", "ROS 1 suffix"])
def test_ros2_bag_yields_its_header_stamps(name, start, tmp_path):
    stamps = [start + index / 25 for index in range(3)]
    with open_bag_writer(tmp_path / name, "mcap") as bag:
        for image, stamp in zip(BAG_IMAGES, stamps, strict=False):
            bag.write_image("/image", image, stamp)
    assert [frame.stamp for frame in open_bag(tmp_path / name).frames()] == pytest.approx(stamps, abs=1e-9)


@pytest.fixture(scope="module")
def ros1_bag_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ros1") / "a.bag"
    store = get_typestore(Stores.ROS1_NOETIC)
    types = store.types
    info_type = "sensor_msgs/msg/CameraInfo"
    roi = types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    with rosbag1.Writer(path) as writer:
        for side in ("left", "right"):
            image_connection = writer.add_connection(f"/{side}/image_raw", RAW_TYPE, typestore=store)
            info_connection = writer.add_connection(f"/{side}/camera_info", info_type, typestore=store)
            fields = build_camera_info_fields(getattr(create_endoscope_camera(SIZE), side), SIZE)
            fields = {key.upper() if len(key) == 1 else key: value for key, value in fields.items()}
            for index in range(3):
                stamp = types["builtin_interfaces/msg/Time"](100, index * 40_000_000)
                header = types["std_msgs/msg/Header"](0, stamp, "")
                info = types[info_type](header, **fields, binning_x=0, binning_y=0, roi=roi)
                image = types[RAW_TYPE](header, 96, 128, "rgb8", 0, 384, BAG_IMAGES[index].ravel())
                for connection, message in ((info_connection, info), (image_connection, image)):
                    writer.write(connection, 10**11 + stamp.nanosec, store.serialize_ros1(message, connection.msgtype))
    return path


def test_ros1_bag_yields_stereo_frames(ros1_bag_path):
    frames = list(open_bag(ros1_bag_path).frames())
    assert_frames_match_images(frames, [0, 1, 2])
    assert [identify_bag_image(frame.right) for frame in frames] == [0, 1, 2]


def test_ros1_bag_provides_its_calibration(ros1_bag_path):
    assert open_bag(ros1_bag_path).read_recorded_camera() == create_endoscope_camera(SIZE)


@pytest.mark.parametrize("name", ["a.bag", "a.bag.active"])
def test_truncated_ros1_bag_is_rejected_with_a_repair_hint(name, ros1_bag_path, tmp_path):
    (tmp_path / name).write_bytes(ros1_bag_path.read_bytes()[:50000])
    assert_cli_error(track_point(tmp_path / name, tmp_path, [50, 50]), "ROS 1", "rosbag reindex")


@pytest.fixture(scope="module", params=["other baseline", "other size"])
def recalibrated_run(request, tmp_path_factory):
    """The result of stir track on a bag whose calibration is wrong for frames 0 to 2, and correct for 3 to 5."""
    directory = tmp_path_factory.mktemp("recalibrated")
    scene = SyntheticScene((320, 256), seed=2, instrument=False)
    if request.param == "other baseline":
        right = replace(scene.camera.right, projection=scene.camera.right.projection * [1, 1, 1, 1.2])
        initial_camera = replace(scene.camera, right=right)
        initial_depth_scale = 1.2
    else:
        initial_camera = replace(scene.camera, size=(640, 480))
        initial_depth_scale = np.nan
    with open_bag_writer(directory / "bag", "mcap") as bag:
        for index, frame in enumerate(scene.frames(6)):
            camera = initial_camera if index < 3 else scene.camera
            for side, skew in (("left", 0), ("right", 0.007)):
                bag.write_image(f"/{side}/image_raw", getattr(frame, side), 100 + frame.stamp + skew)
                bag.write_camera_info(
                    f"/{side}/camera_info", getattr(camera, side), camera.size, 100 + frame.stamp + skew
                )
    result = track_point(directory / "bag", directory, [150, 125])
    material_points = scene.spots(np.array([[150.0, 125.0]]))
    true_depths = np.array([scene.truth(material_points, index / 25).positions[0, 2] for index in range(6)])
    return SimpleNamespace(
        stderr=result.err,
        rows=read_csv(directory / "out" / "tracks.csv"),
        expected_depths=true_depths * np.repeat([initial_depth_scale, 1], 3),
    )


def test_calibration_change_is_reported_once_with_its_stamp(recalibrated_run):
    assert recalibrated_run.stderr.count("calibration changes") == 1
    assert "100.127" in recalibrated_run.stderr


def test_depth_uses_the_calibration_at_each_stamp(recalibrated_run):
    np.testing.assert_allclose(
        parse_columns(recalibrated_run.rows, "z")[:, 0], recalibrated_run.expected_depths, rtol=0.03
    )


def test_point_stays_measured_across_a_calibration_change(recalibrated_run):
    assert {row["state"] for row in recalibrated_run.rows} == {"measured"}
    assert {row["state_3d"] for row in recalibrated_run.rows[3:]} == {"measured"}


@pytest.mark.parametrize("fixed_stamp", [None, 0, 7], ids=["image stamp", "zero stamp", "stale stamp"])
def test_calibration_change_applies_to_the_correct_frame_in_simulated_time(fixed_stamp, tmp_path):
    cameras = [create_endoscope_camera(SIZE), replace(make_unrectified_camera(), size=SIZE)]
    wall_clock = itertools.count(18 * 10**17, 10**9)
    with Writer(tmp_path / "bag", version=8) as writer:

        def write_at_wall_time(connection, _, data):
            writer.write(connection, next(wall_clock), data)

        bag = BagWriter(SimpleNamespace(add_connection=writer.add_connection, write=write_at_wall_time))
        for index in range(20):
            stamp = 100 + index / 25
            for side in ("left", "right"):
                camera = getattr(cameras[index >= 15], side)
                bag.write_camera_info(
                    f"/{side}/camera_info", camera, SIZE, stamp if fixed_stamp is None else fixed_stamp
                )
            for side in ("left", "right"):
                bag.write_image(f"/{side}/image_raw", BAG_IMAGES[index], stamp)
    recording = open_bag(tmp_path / "bag")
    with pytest.warns(StirWarning, match="changes at the stamp 100.600"):
        actual = [recording.camera_lookup(frame.stamp) for frame in recording.frames()]
    assert actual == [cameras[0]] * 15 + [cameras[1]] * 5


@pytest.mark.parametrize(
    ("topic", "is_rectified"),
    [
        ("/rig/left/image_rect", True),
        ("/rig/left/image_rect_color/compressed", True),
        ("/camera/infra1/image_rect_raw", True),
        ("/zed/left/color/rect/image", True),
        ("/stereo/rectified/left/image", True),
        ("/left_rectified", True),
        ("/rectal_rig/left/image_raw", False),
        ("/rig_rectum/left/image_color", False),
        ("/rect/left/image_raw", False),
        ("/rect_rig/left/image", False),
        ("/left/image_rectangle", False),
        ("/left/image_unrectified", False),
        ("/left/image_not_rectified", False),
        ("", False),
    ],
)
def test_rectification_is_inferred_from_the_topic_name(topic, is_rectified):
    assert InputSettings().is_rectified(topic) == is_rectified
