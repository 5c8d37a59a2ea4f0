"""Frames after a lost one keep their numbers, and valid variable-rate video is not renumbered."""

import sqlite3
from contextlib import closing

import av
import numpy as np
import pytest
from helpers import assert_cli_error, parse_columns, read_csv, run_cli
from media_fixtures import (
    create_indexed_image,
    create_video_bag,
    decode_image_index,
    encode_packets,
    identify_bag_image,
    write_indexed_video,
    zero_two_packets,
)
from rosbags.rosbag1 import Writer
from rosbags.typesys import Stores, get_typestore

from stir_tracking.errors import StirWarning
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.bags.bag import open_bag
from stir_tracking.sources.seeking import FrameReader
from stir_tracking.sources.videos.video import open_video

pytestmark = pytest.mark.filterwarnings("error::stir_tracking.errors.StirWarning")
FRAME_COUNT = 40
X265_PARAMETERS = "log-level=none:pools=none:frame-threads=1:scenecut=0"
ENCODINGS = {
    "h264.mkv": ("libx264", {"bf": "0"}),
    "h264-b.mkv": ("libx264", {"bf": "3", "b_strategy": "0"}),
    "h264-b.ts": ("libx264", {"bf": "3", "b_strategy": "0"}),
    "hevc.mkv": ("libx265", {"x265-params": X265_PARAMETERS}),
    "mpeg2.ts": ("mpeg2video", {}),
    "mpeg2-b.ts": ("mpeg2video", {"bf": "2"}),
    "mpeg4.mkv": ("mpeg4", {}),
}


def encode_video(path, indices):
    codec, options = ENCODINGS[path.name]
    return write_indexed_video(path, indices, codec, **options)


def remove_packets(source, target, lost_numbers, **options):
    """Copy a constant-rate video without the frames in `lost_numbers`."""
    with av.open(str(source)) as reader, av.open(str(target), "w", container_options=options) as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        demuxed = [packet for packet in reader.demux(video=0) if packet.size]
        stamps = sorted(packet.pts for packet in demuxed)
        for packet in demuxed:
            if stamps.index(packet.pts) not in lost_numbers:
                packet.stream = stream
                writer.mux(packet)
    return target


def assert_numbers_match_images(path, lost_numbers):
    recording = open_video(path)
    with pytest.warns(StirWarning, match="skipped"):
        frames = list(recording.frames())
    assert [(frame.number, frame.stamp) for frame in frames] == [
        (decode_image_index(f.left), f.number / 25) for f in frames
    ]
    frame_numbers = {frame.number for frame in frames}
    assert frame_numbers >= {*range(6), *range(31, FRAME_COUNT)}
    assert not frame_numbers & set(lost_numbers)
    with FrameReader(recording) as reader:
        assert decode_image_index(reader.read_frame(35).left) == 35
    return frames


@pytest.mark.parametrize("name", ENCODINGS)
def test_lost_packet_keeps_its_number(name, tmp_path):
    source = encode_video(tmp_path / name, range(FRAME_COUNT))
    expected = [frame.left for frame in open_video(source).frames()]
    for lost_numbers in ([13], [14], [15, 16], [19], [20]):
        path = remove_packets(source, tmp_path / f"lost-{name}", lost_numbers)
        for frame in assert_numbers_match_images(path, lost_numbers):
            np.testing.assert_array_equal(frame.left, expected[frame.number])


@pytest.mark.parametrize("name", ["h264.mkv", "h264-b.mkv"])
@pytest.mark.parametrize("lost_numbers", [[13], [14], [20]])
def test_lost_packet_in_an_elementary_stream(name, lost_numbers, tmp_path):
    source = encode_video(tmp_path / name, range(FRAME_COUNT))
    assert_numbers_match_images(remove_packets(source, tmp_path / "lost.h264", lost_numbers), lost_numbers)


@pytest.mark.parametrize(("suffix", "codec"), [(".mkv", "mjpeg"), (".mkv", "libx264"), (".ts", "mpeg4")])
def test_overwritten_bytes_do_not_shift_later_frames(suffix, codec, tmp_path):
    source = write_indexed_video(
        tmp_path / f"source{suffix}", range(FRAME_COUNT), codec, g="10" if codec == "libx264" else "1"
    )
    options = {"cluster_time_limit": "200"} if suffix == ".mkv" else {}
    path = remove_packets(source, tmp_path / f"lost{suffix}", [], **options)
    zero_two_packets(path, 13)
    assert_numbers_match_images(path, [])


@pytest.mark.parametrize("name", ENCODINGS)
def test_variable_rate_video_is_not_renumbered(name, tmp_path):
    for skipped in ([14], [10], [19, 20], [3, 7, 8, 12, 21, 22, 23, 30, 33]):
        indices = [index for index in range(FRAME_COUNT) if index not in skipped]
        frames = open_video(encode_video(tmp_path / name, indices)).frames()
        assert [(frame.number, decode_image_index(frame.left)) for frame in frames] == list(enumerate(indices))


def test_loss_in_variable_rate_video_is_counted_by_the_encoder(tmp_path):
    indices = [0, 1, 3, 4, 7, 8, 10, 11, 14, 15, 17, 20, 21, 23, 26, 27, 29, 30, 33, 34, 36, 37, 39]
    path = remove_packets(encode_video(tmp_path / "h264.mkv", indices), tmp_path / "lost.mkv", [13])
    with pytest.warns(StirWarning, match="frames 13 to 19"):
        frames = list(open_video(path).frames())
    assert [indices[frame.number] for frame in frames] == [decode_image_index(frame.left) for frame in frames]


@pytest.fixture(scope="module", params=["video", "bag"])
def input_without_frame_14(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lost")
    if request.param == "video":
        return remove_packets(encode_video(directory / "h264.mkv", range(FRAME_COUNT)), directory / "lost.mkv", [14])
    create_video_bag(directory / "bag", [packet for packet in encode_packets(FRAME_COUNT) if packet[0] != 14])
    return directory / "bag"


def track_from_frame(path, frame_number, directory):
    (directory / "points.csv").write_text(f"u,v,frame\n20,20,{frame_number}\n")
    return run_cli("track", path, "--points", directory / "points.csv", "--tracker", "control", "--out", directory)


def test_query_after_a_lost_frame_starts_on_its_frame(input_without_frame_14, tmp_path):
    assert track_from_frame(input_without_frame_14, 39, tmp_path).status == 0
    assert parse_columns(read_csv(tmp_path / "tracks.csv"), "frame", "stamp") % 100 == pytest.approx(
        np.array([[39, 1.56]])
    )


def test_query_on_a_lost_frame_is_rejected(input_without_frame_14, tmp_path):
    result = track_from_frame(input_without_frame_14, 14, tmp_path)
    result.err = result.err.splitlines()[-1]
    assert_cli_error(result, "frame 14 is missing")


def test_video_topic_keeps_its_numbers_when_seeking(tmp_path):
    remaining_packets = [packet for packet in encode_packets(FRAME_COUNT) if packet[0] not in (3, 4, 12)]
    with FrameReader(create_video_bag(tmp_path / "bag", remaining_packets)) as reader:
        assert [identify_bag_image(reader.read_frame(number).left) for number in (39, 1, 33, 16, 8)] == [
            39,
            1,
            33,
            16,
            8,
        ]


@pytest.mark.parametrize("is_deleted", [True, False], ids=["deleted from storage", "never recorded"])
def test_raw_topic_is_renumbered_only_if_metadata_counts_the_message(is_deleted, tmp_path):
    indices = [index for index in range(12) if index != 5]
    with open_bag_writer(tmp_path / "bag", "sqlite3") as bag:
        for index in range(12) if is_deleted else indices:
            bag.write_image("/left/image_raw", create_indexed_image(index), 100 + index / 25)
    with closing(sqlite3.connect(tmp_path / "bag/bag.db3")) as database, database:
        database.execute("DELETE FROM messages WHERE timestamp = 100200000000")
    frames = [(frame.number, decode_image_index(frame.left)) for frame in open_bag(tmp_path / "bag").read_range(0)]
    assert frames == list(zip(indices if is_deleted else range(11), indices, strict=True))


@pytest.mark.parametrize("has_sequence_gap", [True, False])
def test_ros1_topic_is_renumbered_only_if_its_sequence_skips(has_sequence_gap, tmp_path):
    store = get_typestore(Stores.ROS1_NOETIC)
    indices = [index for index in range(12) if index != 5]
    sequence = indices if has_sequence_gap else list(range(11))
    with Writer(tmp_path / "a.bag") as writer:
        connection = writer.add_connection("/left/image_raw", "sensor_msgs/msg/Image", typestore=store)
        for number, index in zip(sequence, indices, strict=True):
            stamp = store.types["builtin_interfaces/msg/Time"](100, index * 40_000_000)
            header = store.types["std_msgs/msg/Header"](700 + number, stamp, "")
            message = store.types[connection.msgtype](
                header, 64, 64, "rgb8", 0, 192, create_indexed_image(index).ravel()
            )
            writer.write(connection, 10**11 + stamp.nanosec, store.serialize_ros1(message, connection.msgtype))
    frames = [(frame.number, decode_image_index(frame.left)) for frame in open_bag(tmp_path / "a.bag").read_range(0)]
    assert frames == list(zip(sequence, indices, strict=True))
