"""Seeking and reading backward yield exactly the frames that a sequential read yields."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from media_fixtures import (
    BAG_IMAGES,
    LOW_LATENCY,
    corrupt_packet,
    create_video_bag,
    encode_packets,
    write_indexed_images,
    write_indexed_video,
)

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.seeking import FrameReader, read_frames_backward
from stir_tracking.sources.source import SourceConfig
from stir_tracking.sources.videos import video_file

pytestmark = pytest.mark.filterwarnings("error::stir_tracking.errors.StirWarning")
OPEN_GOP = {"x264-params": "open-gop=1:b-adapt=0:bframes=3"}
VIDEO_FORMATS = [
    *((name, "libx264", {}) for name in ("a.mp4", "a.mkv", "a.avi", "a.ts", "a.h264")),
    *((name, "libx264", OPEN_GOP) for name in ("a.mp4", "a.avi")),
    ("a.mp4", "libx264", {"x264-params": "intra-refresh=1:bframes=0"}),
    ("a.mp4", "libx265", {"x265-params": "keyint=10:log-level=none"}),
    ("a.avi", "mpeg4", {"bf": "2"}),
    ("a.mpg", "mpeg2video", {"bf": "2"}),
    ("a.webm", "libvpx", {}),
    ("a.avi", "mjpeg", {}),
]


def serialize_frame(frame):
    return frame.number, frame.stamp, frame.skew, frame.left.tobytes(), frame.right is None or frame.right.tobytes()


def assert_seeking_matches_sequential_read(recording, seek_targets=(38, 9, 10, 11, 19, 20, 21, 27, 30, 0)):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StirWarning)
        frames = list(recording.frames())
    assert len(frames) > 20
    assert {(frame.number, frame.stamp) for frame in frames} <= set(recording.read_timeline())

    def get_expected_frames(first, last):
        return [serialize_frame(frame) for frame in frames if first <= frame.number <= last]

    for first in seek_targets:
        actual = list(map(serialize_frame, recording.read_range(first, first + 3)))
        assert actual == get_expected_frames(first, first + 3), first
    reversed_frames = read_frames_backward(recording, 2, 37, max_chunk_bytes=14 * frames[0].left.nbytes)
    assert list(map(serialize_frame, reversed_frames)) == get_expected_frames(2, 37)[::-1]


@pytest.fixture(scope="module", params=VIDEO_FORMATS, ids=lambda parameters: "-".join(parameters[:2]))
def video(request, tmp_path_factory):
    name, codec, options = request.param
    return SourceConfig(
        write_indexed_video(tmp_path_factory.mktemp("video") / name, range(45), codec, **options)
    ).open()


@pytest.fixture(scope="module", params=["mcap", "sqlite3"])
def bag_source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("stereo") / "bag"
    with open_bag_writer(path, request.param) as writer:
        for index, image in enumerate(BAG_IMAGES):
            stamp = 1.7e9 + index / 25
            if index != 5:
                writer.write_image("/left/image_raw", image, stamp)
            if index not in (20, 31):
                writer.write_image("/right/image_raw", image[::-1].copy(), stamp + 0.007 * (-1) ** index)
    return SourceConfig(path)


@pytest.fixture(scope="module")
def bag(bag_source):
    return bag_source.open()


def test_seeking_in_a_video(video):
    assert_seeking_matches_sequential_read(video)


def test_fast_seek_yields_the_same_frames(video):
    expected = list(map(serialize_frame, video.frames()))
    with FrameReader(video, use_fast_seek=True) as reader:
        for number in (37, 38, 44, 19, 0):
            assert serialize_frame(reader.read_frame(number)) == expected[number]


def test_seeking_does_not_decode_from_the_start(video, monkeypatch):
    decoded_frames = []
    decode_packets = video_file._decode_packets

    def record_frames(*arguments):
        for frame in decode_packets(*arguments):
            decoded_frames.append(frame)
            yield frame

    monkeypatch.setattr(video_file, "_decode_packets", record_frames)
    next(video.read_range(43, 43))
    assert 0 < len(decoded_frames) < 30


@pytest.mark.parametrize("packet_index", [10, 14])
def test_seeking_in_a_corrupt_video(packet_index, tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", range(45), coder="cavlc")
    corrupt_packet(path, packet_index)
    assert_seeking_matches_sequential_read(SourceConfig(path).open())


@pytest.fixture
def stereo_source_with_gaps(tmp_path):
    left = write_indexed_images(tmp_path / "left", {*range(45)} - {19, 20})
    return SourceConfig(left, write_indexed_video(tmp_path / "right.mp4", [0, *range(12, 45)]))


def test_seeking_in_stereo_inputs_with_different_gaps(stereo_source_with_gaps):
    assert_seeking_matches_sequential_read(stereo_source_with_gaps.open())


def test_left_only_keeps_the_stereo_timeline(stereo_source_with_gaps):
    frames = stereo_source_with_gaps.open(left_only=True).frames()
    expected = [(number, stamp, None) for number, stamp in stereo_source_with_gaps.open().read_timeline()]
    assert [(frame.number, frame.stamp, frame.right) for frame in frames] == expected


def test_seeking_in_a_bag_that_has_not_been_read(bag_source):
    assert next(bag_source.open().read_range(30)).stamp == pytest.approx(1.7e9 + 31 / 25, abs=1e-6)


def test_seeking_in_a_stereo_bag(bag):
    assert_seeking_matches_sequential_read(bag)


@pytest.mark.parametrize("stream_type", ["late start", "b-frames", "open gop", "parameter sets once"])
def test_seeking_in_a_video_topic(stream_type, tmp_path):
    options = {"b-frames": {"g": "8"}, "open gop": {"g": "8"} | OPEN_GOP}.get(stream_type, LOW_LATENCY)
    packets = encode_packets(40, options=options)
    if stream_type == "parameter sets once":
        packets[1:] = [(index, data[max(data.tobytes().find(b"\0\0\1\x65"), 0) :]) for index, data in packets[1:]]
    elif stream_type == "late start":
        packets = packets[3:]
    assert_seeking_matches_sequential_read(create_video_bag(tmp_path / "bag", packets), (38, 9, 19, 27, 0))


def test_frame_reader_is_thread_safe(bag):
    frames = list(map(serialize_frame, bag.frames()))
    requested = [3, 4, 4, 9, 38, 2, 30, 31]
    with FrameReader(bag) as reader, ThreadPoolExecutor(3) as executor:
        assert list(map(serialize_frame, executor.map(reader.read_frame, requested))) == [frames[n] for n in requested]


@pytest.mark.parametrize("number", [39, -1])
def test_frame_reader_recovers_from_a_missing_frame(number, bag):
    with FrameReader(bag) as reader:
        with pytest.raises(StirError, match=f"frame {number} is missing"):
            reader.read_frame(number)
        assert serialize_frame(reader.read_frame(0)) == serialize_frame(next(bag.frames()))
