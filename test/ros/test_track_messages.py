"""The hand-written CDR code against rclpy's, and the deserialization of images."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from geometry_msgs.msg import Point, Vector3
from harness import create_image_message, create_tracks_message
from rclpy.serialization import deserialize_message, serialize_message
from sensor_msgs.msg import Image
from std_msgs.msg import Header
from stir_msgs.msg import Latency, TrackedPoint, TrackedPoints, Trajectories

from stir_tracking import StirError
from stir_tracking.ros.camera.image_subscriber import decode_message
from stir_tracking.ros.messages.convert import from_nanoseconds, to_rgb
from stir_tracking.ros.messages.tracks import deserialize_tracks, serialize_forecasts, serialize_tracks, to_prediction

IMAGE_NANOSECONDS = 1_800_000_000_123_456_789


def create_message(count, frame_id):
    rng = np.random.default_rng(count)
    points = [
        TrackedPoint(
            id=2**40 + index,
            state=index % 3,
            state_3d=(index + 1) % 3,
            u=rng.random(),
            v=rng.random(),
            pixel_variance=rng.random(),
            pixel_velocity=rng.random(2),
            position=Point(x=rng.random(), y=rng.random(), z=rng.random()),
            velocity=Vector3(x=rng.random(), y=rng.random(), z=rng.random()),
            covariance=rng.random(9),
            last_measured=from_nanoseconds(IMAGE_NANOSECONDS - index * 140_000_000),
            last_measured_3d=from_nanoseconds(IMAGE_NANOSECONDS * (index % 2)),
            reacquired=2**32 - 1 - index,
        )
        for index in range(count)
    ]
    return TrackedPoints(
        header=Header(stamp=from_nanoseconds(IMAGE_NANOSECONDS + 55_555_555), frame_id=frame_id),
        image_stamp=from_nanoseconds(IMAGE_NANOSECONDS),
        image_width=1280,
        image_height=1024,
        epoch=2**63 + 5,
        latency=Latency(
            received=from_nanoseconds(IMAGE_NANOSECONDS + 1),
            published=from_nanoseconds(IMAGE_NANOSECONDS + 10**9),
            compute_time=0.25,
            frames_dropped=7,
        ),
        points=points,
    )


@pytest.mark.parametrize("count", [0, 1, 4])
def test_all_fields_round_trip_at_every_alignment(count):
    for frame_id in ["x" * length for length in range(9)] + ["caméra"]:
        message = create_message(count, frame_id)
        metadata, tracks = deserialize_tracks(serialize_message(message))
        assert (
            deserialize_message(
                serialize_tracks(tracks, metadata.header, metadata.latency, IMAGE_NANOSECONDS), TrackedPoints
            )
            == message
        )
        for row, point in enumerate(message.points):
            assert (tracks.ids[row], tracks.reacquired[row]) == (point.id, point.reacquired)
            assert (tracks.states[row], tracks.states_3d[row]) == (("lost", "predicted", "measured") * 2)[row:][:2]
            assert [*tracks.pixels[row], tracks.pixel_variances[row]] == [point.u, point.v, point.pixel_variance]
            assert (tracks.positions[row, 2], tracks.velocities[row, 0]) == (point.position.z, point.velocity.x)
            assert tracks.covariances[row, 0, 1] == point.covariance[1]
            assert np.isnan(tracks.last_measured_3d[row]) == (row % 2 == 0)
        message.points = []
        assert metadata == message


def test_nan_values_round_trip():
    tracks = to_prediction(create_message(2, ""))
    tracks.covariances[0] = tracks.positions[0] = np.nan
    round_tripped = to_prediction(create_tracks_message(tracks, Header(stamp=from_nanoseconds(IMAGE_NANOSECONDS))))
    np.testing.assert_array_equal(round_tripped.covariances, tracks.covariances)
    np.testing.assert_array_equal(round_tripped.positions, tracks.positions)


def test_big_endian_message_is_deserialized():
    data = bytes(4) + struct.pack(">iII4siIIIQiIiIdQI", 5, 6, 4, b"cam", 5, 6, 640, 512, 9, 0, 0, 0, 0, 0.5, 3, 0)
    metadata, tracks = deserialize_tracks(data)
    assert (metadata.header.frame_id, tracks.image_size, tracks.epoch) == ("cam", (640, 512), 9)


@pytest.mark.parametrize("length", [10, 30, 100, 400])
def test_truncated_message_is_rejected(length):
    with pytest.raises(StirError, match="truncated"):
        deserialize_tracks(serialize_message(create_message(2, "camera"))[:length])


@pytest.mark.parametrize(("count", "length"), [(0, 2), (1, 1), (3, 4), (3, 11)])
def test_rclpy_deserializes_forecasts(count, length):
    tracks = to_prediction(create_message(count, ""))
    forecasts = [replace(tracks, stamp=5.0 + step, pixels=tracks.pixels + step) for step in range(length)]
    for header in (Header(frame_id="x" * size) for size in range(8)):
        message = deserialize_message(serialize_forecasts(forecasts, header), Trajectories)
        assert (message.header, message.epoch, len(message.trajectories)) == (header, tracks.epoch, count)
        for row, trajectory in enumerate(message.trajectories):
            assert (trajectory.id, list(trajectory.stamps)) == (
                tracks.ids[row],
                [forecast.stamp for forecast in forecasts],
            )
            assert list(trajectory.pixels) == [value for forecast in forecasts for value in forecast.pixels[row]]
            assert list(trajectory.positions) == list(tracks.positions[row]) * length
            assert (list(trajectory.states), list(trajectory.states_3d)) == (
                [row % 3] * length,
                [(row + 1) % 3] * length,
            )


@pytest.mark.parametrize("trailing_bytes", [b"", bytes(16)], ids=["exact", "trailing bytes"])
def test_image_is_decoded_at_every_alignment(trailing_bytes):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    expected = create_image_message(pixels, 1.5)
    for length in range(4):
        expected.header.frame_id = "x" * length
        actual = decode_message(serialize_message(expected) + trailing_bytes, Image)
        assert actual.header == expected.header
        np.testing.assert_array_equal(to_rgb(actual), pixels)


def test_decoded_image_shares_memory_with_the_serialized_message():
    data = serialize_message(create_image_message(np.zeros((16, 24, 3), np.uint8), 0))
    assert np.shares_memory(to_rgb(decode_message(data, Image)), np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("length", [10, 100])
def test_truncated_image_message_is_rejected(length):
    data = serialize_message(create_image_message(np.zeros((16, 24, 3), np.uint8), 0))
    with pytest.raises(StirError, match="not a valid Image"):
        decode_message(data[:length], Image)
