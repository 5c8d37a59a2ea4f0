"""Frame numbers, stamps and stereo pairing of video files and image directories."""

import os
import struct
from datetime import UTC, datetime

import cv2
import numpy as np
import pytest
from helpers import write_images, write_video
from hypothesis import given
from hypothesis import strategies as st
from media_fixtures import (
    corrupt_packet,
    decode_image_index,
    truncate_file,
    write_indexed_images,
    write_indexed_video,
    zero_two_packets,
)

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.settings import InputSettings
from stir_tracking.sources.frame_layout import make_frame
from stir_tracking.sources.videos.video import open_video

pytestmark = pytest.mark.filterwarnings("error::stir_tracking.errors.StirWarning")


def read_frame_records(*paths, **options):
    """Return (frame number, stamp, image index) for each frame."""
    return [
        (frame.number, frame.stamp, decode_image_index(frame.left)) for frame in open_video(*paths, **options).frames()
    ]


def read_pair_indices(*paths, **options):
    """Return (left image index, right image index or None) for each frame."""
    return [
        (decode_image_index(frame.left), decode_image_index(frame.right))
        for frame in open_video(*paths, **options).frames()
    ]


@pytest.mark.parametrize("should_prefetch", [False, True])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.mov", "a.h264"])
def test_constant_rate_video_has_exact_stamps(name, should_prefetch, tmp_path):
    assert read_frame_records(
        write_indexed_video(tmp_path / name, range(25), rate=30), should_prefetch=should_prefetch
    ) == [(n, n / 30, n) for n in range(25)]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mjpeg")])
def test_variable_rate_video_keeps_its_stamp_gaps(name, codec, tmp_path):
    indices = [*range(10), *range(25, 40)]
    path = write_indexed_video(tmp_path / name, indices, codec)
    assert read_frame_records(path) == [(number, index / 25, index) for number, index in enumerate(indices)]


def test_explicit_rate_rescales_stamps_and_preserves_gaps(tmp_path):
    indices = [*range(10), *range(25, 40)]
    path = write_indexed_video(tmp_path / "a.mp4", indices)
    assert [stamp for _, stamp, _ in read_frame_records(path, rate=50)] == [index / 50 for index in indices]


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "libx264"), ("a.mp4", "mpeg4"), ("a.avi", "mjpeg")]
)
def test_corrupt_frames_are_skipped_without_renumbering(name, codec, kept_fraction, tmp_path):
    path = write_indexed_video(tmp_path / name, range(30), codec, **({"coder": "cavlc"} if codec == "libx264" else {}))
    expected_images = [frame.left for frame in open_video(path).frames()]
    corrupt_packet(path, 14, kept_fraction)
    with pytest.warns(StirWarning, match="corrupt and skipped"):
        frames = list(open_video(path).frames())
    assert set(range(30)) > {frame.number for frame in frames} >= {*range(10), *range(20, 30)}
    for frame in frames:
        assert frame.stamp == frame.number / 25
        np.testing.assert_array_equal(frame.left, expected_images[frame.number])


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "libx264"), ("a.avi", "mjpeg")])
@pytest.mark.parametrize("first_index", range(11, 17))
def test_zeroed_bytes_do_not_renumber_later_frames(name, codec, first_index, tmp_path):
    path = write_indexed_video(tmp_path / name, range(30), codec)
    zero_two_packets(path, first_index)
    with pytest.warns(StirWarning, match="corrupt and skipped"):
        frames = read_frame_records(path)
    assert len(frames) >= 20
    assert frames == [(index, index / 25, index) for _, _, index in frames]


@pytest.mark.parametrize(("name", "evidence"), [("a.avi", "declares 40 frames"), ("a.mkv", "declares 1.600 s")])
def test_truncated_video_is_reported(name, evidence, tmp_path):
    path = write_indexed_video(tmp_path / name, range(40), "mjpeg")
    truncate_file(path)
    with pytest.warns(StirWarning, match=evidence):
        assert open_video(path).is_truncated


def test_truncated_video_yields_its_remaining_frames(tmp_path):
    path = write_indexed_video(tmp_path / "a.avi", range(30), "mjpeg")
    truncate_file(path)
    with pytest.warns(StirWarning):
        frames = read_frame_records(path)
    assert len(frames) > 8
    assert frames == [(n, n / 25, n) for n in range(len(frames))]


def set_display_matrix(path, a, b, c, d):
    data = bytearray(path.read_bytes())
    offset = data.index(b"tkhd") + 44
    data[offset : offset + 20] = struct.pack(">5i", *(round(65536 * value) for value in (a, b, 0, c, d)))
    path.write_bytes(data)
    return path


@pytest.mark.parametrize(
    ("matrix", "transform"),
    [
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),
        ((-1, 0, 0, -1), lambda image: np.rot90(image, 2)),
        ((0, -1, 1, 0), np.rot90),
        ((-1, 0, 0, 1), np.fliplr),
    ],
)
def test_display_matrix_is_applied(matrix, transform, tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", range(2))
    stored = [frame.left for frame in open_video(path).frames()]
    oriented = [frame.left for frame in open_video(set_display_matrix(path, *matrix)).frames()]
    np.testing.assert_array_equal(oriented, list(map(transform, stored)))


def test_oblique_display_rotation_is_rejected(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", range(2))
    with pytest.raises(StirError, match="90 degrees"):
        read_frame_records(set_display_matrix(path, 0.7, 0.7, -0.7, 0.7))


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "12:30 100%d é", "-"])
def test_path_with_special_characters_is_read(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    video = write_indexed_video(tmp_path / "a.mp4", range(2)).rename(f"{name}.mp4")
    assert (
        read_frame_records(video)
        == read_frame_records(write_indexed_images(tmp_path / name, range(2)))
        == [(0, 0, 0), (1, 0.04, 1)]
    )


def test_latin1_metadata_is_ignored(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", range(2))
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert len(read_frame_records(path)) == 2


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("notes.txt", b"words\n" * 999, "unsupported"),
        ("empty.mp4", b"", "truncated"),
        ("wide.y4m", b"YUV4MPEG2 W9000 H2 F25:1 Cmono\nFRAME\n" + bytes(18000), "9000x2"),
    ],
    ids=["text", "empty", "oversized"],
)
def test_invalid_video_file_is_rejected(name, data, cause, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StirError, match=cause):
        read_frame_records(tmp_path / name)


def test_concatenated_videos_are_rejected(tmp_path):
    (tmp_path / "joined.ts").write_bytes(2 * write_indexed_video(tmp_path / "a.ts", range(30)).read_bytes())
    with pytest.raises(StirError, match="goes back"):
        read_frame_records(tmp_path / "joined.ts")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_videos_pair_by_time(suffix, tmp_path):
    left_indices = [index for index in range(20) if index != 15]
    right_indices = [index for index in range(2, 20) if index not in (5, 6)]
    left = write_indexed_video(tmp_path / f"left{suffix}", left_indices)
    right = write_indexed_video(tmp_path / f"right{suffix}", right_indices)
    assert read_pair_indices(left, right, should_prefetch=True) == [
        (i, i if i in right_indices else None) for i in left_indices
    ]


def test_videos_of_different_rates_pair_by_time(tmp_path):
    left = write_indexed_video(tmp_path / "left.mp4", range(10))
    right = write_indexed_video(tmp_path / "right.mp4", range(20), rate=50)
    assert read_pair_indices(left, right) == [(i, 2 * i) for i in range(10)]


def test_videos_of_equal_length_and_different_rates_require_an_explicit_rate(tmp_path):
    left = write_indexed_video(tmp_path / "left.mp4", range(10))
    right = write_indexed_video(tmp_path / "right.mp4", range(10), rate=30)
    with pytest.raises(StirError, match="25 and 30"):
        read_pair_indices(left, right)
    assert read_pair_indices(left, right, rate=25) == [(i, i) for i in range(10)]


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_gapless_videos_of_unequal_length_are_rejected(suffix, tmp_path):
    left, right = (write_video(tmp_path / f"{n}{suffix}", [np.zeros((32, 32, 3), np.uint8)] * n) for n in (5, 4))
    with pytest.raises(StirError, match=r"has 5 frames but .* has 4"):
        open_video(left, right)


@given(st.sets(st.integers(0, 12)), st.sets(st.integers(0, 12)))
def test_directories_with_missing_images_pair_by_number(tmp_path_factory, left_indices, right_indices):
    directory = tmp_path_factory.mktemp("stereo")
    left_indices = sorted(left_indices | {6})
    right_indices = right_indices | {6}
    left = write_indexed_images(directory / "left", left_indices, "cam0_{}".format)
    right = write_indexed_images(directory / "right", right_indices, "cam1_{:03}".format)
    assert read_pair_indices(left, right, rate=25) == [(i, i if i in right_indices else None) for i in left_indices]


@pytest.mark.parametrize("indices", [[6], [0, 6], [3, 6, 7, 12]])
def test_directory_frame_numbers_start_from_the_lowest(indices, tmp_path):
    directory = write_indexed_images(tmp_path / "images", indices, "cam0_{}".format)
    assert read_frame_records(directory, rate=25) == [(i - indices[0], (i - indices[0]) / 25, i) for i in indices]


def test_directory_of_mixed_pixel_types_is_read_in_numeric_order(tmp_path):
    images = [np.full((4, 6, 3), index, np.uint8) for index in range(12)]
    directory = write_images(tmp_path / "é f", images, "f{}.PNG")
    cv2.imwrite(str(directory / "f1.PNG"), np.full((4, 6), 257, np.uint16))
    cv2.imwrite(str(directory / "f2.PNG"), np.full((4, 6, 4), 2, np.uint8))
    actual = [(frame.left[0, 0, 0], frame.stamp) for frame in open_video(directory, rate=10).frames()]
    assert actual == [(index, index / 10) for index in range(12)]


def format_date(time, pattern):
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


@pytest.mark.parametrize(
    ("start", "format_name"),
    [
        (1.7e9, lambda t: f"{t:.6f}"),
        (1.7e9, lambda t: f"{t!r}"),
        (1.7e9, lambda t: f"left_{round(t * 1e3)}"),
        (1.7e9, lambda t: f"{round(t * 1e6)}"),
        (1.7e9, lambda t: f"{round(t * 1e3) * 10**6}"),
        (1.7e9, lambda t: f"{int(t)}_{round(t % 1 * 1e3) * 10**6}"),
        (1.7e9, lambda t: f"{int(t)}.{round(t % 1 * 1e3) * 10**6}"),
        (1.7e9, lambda t: f"frame{round(t % 100 * 25)}_{t:.3f}"),
        (1.7e9, lambda t: format_date(t, "%Y-%m-%d_%H-%M-%S.%f")),
        (1.7e9, lambda t: format_date(t + 1e-4, "img_%Y%m%dT%H%M%S_%f")[:-3]),
        (0, lambda t: f"{t:g}"),
        (0, lambda t: f"{round(t * 1e3):08}ms"),
        (5000, lambda t: f"{round(t * 1e9)}"),
        (5000, lambda t: f"{round(t * 1e6)}"),
    ],
)
def test_times_in_file_names_are_the_stamps(start, format_name, tmp_path):
    times = {index: round(start + 0.8 + index / 25, 2) for index in (0, 1, 2, 4, 5, 6, 7, 10, 11, 30)}
    frames = read_frame_records(write_indexed_images(tmp_path / "f", times, lambda index: format_name(times[index])))
    np.testing.assert_allclose(frames, [(n, times[i], i) for n, i in enumerate(times)], atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["20240105_123045_{:03}", "take2.{:02}", "1700000000_{}", "v1.5 ({})", "{:012}"])
def test_counter_after_a_constant_time_is_a_frame_number(name, tmp_path):
    indices = [1, 2, 3, 9, 10, 11]
    assert read_frame_records(write_indexed_images(tmp_path / "f", indices, name.format)) == [
        (i - 1, (i - 1) / 25, i) for i in indices
    ]


def test_stepped_numbers_without_a_rate_cause_a_warning(tmp_path):
    with pytest.warns(StirWarning, match="steps of 40.*`fps`"):
        open_video(write_indexed_images(tmp_path / "images", range(5), lambda index: 40 * index))


def test_stepped_numbers_are_stamped_by_the_explicit_rate(tmp_path):
    directory = write_indexed_images(tmp_path / "images", range(5), lambda index: 40 * index)
    assert read_frame_records(directory, rate=1000) == [(40 * i, i / 25, i) for i in range(5)]


@pytest.mark.parametrize("prefixes", [("cam0_", "cam1_"), ("left", "right")])
def test_directory_with_two_image_series_is_rejected(prefixes, tmp_path):
    directory = write_indexed_images(tmp_path / "images", range(6), lambda index: f"{prefixes[index % 2]}{index // 2}")
    with pytest.raises(StirError, match="more than one series"):
        open_video(directory)


@pytest.fixture
def timed_directories(tmp_path):
    left = write_indexed_images(tmp_path / "left", [0, 1, 2, 4, 5], lambda index: f"{1.7e9 + index / 25:.3f}")
    right = write_indexed_images(tmp_path / "right", [1, 2, 3, 4, 5], lambda index: f"{1.7e9 + index / 25 + 0.007:.3f}")
    return left, right


def test_directories_pair_by_time(timed_directories):
    assert read_pair_indices(*timed_directories) == [(0, None), (1, 1), (2, 2), (4, 4), (5, 5)]


@pytest.mark.parametrize("offset", [0, 0.005])
def test_skew_excludes_the_offset(offset, timed_directories):
    skews = [frame.skew for frame in open_video(*timed_directories, InputSettings(offset=offset)).frames()]
    assert skews == pytest.approx([0] + 4 * [0.007 - offset], abs=1e-5)


def test_directories_without_a_common_time_are_rejected(timed_directories, tmp_path):
    with pytest.raises(StirError, match="no time in common"):
        open_video(timed_directories[0], write_indexed_images(tmp_path / "numbered", range(5)))


@pytest.mark.parametrize(("field", "first_row"), [("top", 0), ("bottom", 1)])
@pytest.mark.parametrize("height", [8, 9])
def test_deinterlacing_preserves_row_coordinates(field, first_row, height):
    ramp = np.repeat(10 * np.arange(height, dtype=np.uint8), 12).reshape(height, 4, 3)
    interlaced = ramp.copy()
    interlaced[1 - first_row :: 2] = 255
    np.testing.assert_array_equal(make_frame(interlaced, None, 0, InputSettings(field=field)).left[1:-1], ramp[1:-1])
