"""Serializes `Tracks` as TrackedPoints or Trajectories in CDR, the ROS 2 wire format, and back.

This is hand-written because rclpy and rosbags create a Python object per field, which for a few hundred points takes
longer than a control period. Publishers accept the bytes directly, and subscriptions with `raw=True` deliver them.
"""

import struct
from collections.abc import Sequence

import numpy as np
from builtin_interfaces.msg import Time
from rclpy.serialization import deserialize_message, serialize_message
from std_msgs.msg import Header
from stir_msgs.msg import Latency, TrackedPoints

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.ros.messages.convert import from_nanoseconds, to_nanoseconds, to_seconds
from stir_tracking.tracks import STATES, Prediction, Tracks, encode_states

_LITTLE_ENDIAN = b"\x00\x01"
_ENCAPSULATION = _LITTLE_ENDIAN + bytes(2)  # every number is aligned to its size, counted from the end of this prefix
_HEADER_FIELDS = struct.Struct("<iII")  # the stamp, and the length of frame_id including its null terminator
_IMAGE_FIELDS = struct.Struct("<iIII")  # image_stamp, image_width, image_height
_TRACKING_FIELDS = struct.Struct("<QiIiIdQI")  # epoch, latency, the point count
_POINT_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        ("states", "u1", 2),
        ("pixel", "<f8", 2),
        ("pixel_variance", "<f8"),
        ("pixel_velocity", "<f8", 2),
        ("position", "<f8", 3),
        ("velocity", "<f8", 3),
        ("covariance", "<f8", (3, 3)),
        ("last_measured", [("sec", "<i4"), ("nanosec", "<u4")], 2),
        ("reacquired", "<u4"),
    ],
    align=True,
)
_POINT_PADDING = 4  # bytes before the first point, and after every point but the last


def serialize_tracks(
    tracks: Tracks, header: Header, latency: Latency | None = None, image_nanoseconds: int | None = None
) -> bytes:
    """Serialize `tracks` as TrackedPoints.

    A float cannot hold a stamp exactly, so `header` supplies the exact `tracks.stamp`, and for a `Prediction`,
    `image_nanoseconds` supplies the exact `image_stamp`.
    """
    latency = latency or Latency()
    image_seconds = tracks.stamp
    if image_nanoseconds is None:
        image_nanoseconds = to_nanoseconds(header.stamp)
    elif isinstance(tracks, Prediction):
        image_seconds = tracks.image_stamp
    data = _serialize_header(header) + _IMAGE_FIELDS.pack(*divmod(image_nanoseconds, 10**9), *tracks.image_size)
    data += _get_padding(len(data), 8)
    times = (latency.received.sec, latency.received.nanosec, latency.published.sec, latency.published.nanosec)
    data += _TRACKING_FIELDS.pack(tracks.epoch, *times, latency.compute_time, latency.frames_dropped, len(tracks))

    points = np.zeros(len(tracks), _POINT_DTYPE)
    points["id"] = tracks.ids
    points["states"] = np.column_stack([encode_states(tracks.states), encode_states(tracks.states_3d)])
    points["pixel"] = tracks.pixels
    points["pixel_variance"] = tracks.pixel_variances
    points["pixel_velocity"] = tracks.pixel_velocities if isinstance(tracks, Prediction) else np.nan
    points["position"] = tracks.positions
    points["velocity"] = tracks.velocities if isinstance(tracks, Prediction) else np.nan
    points["covariance"] = tracks.covariances
    points["reacquired"] = tracks.reacquired
    # Relative to the image and rounded to microseconds, so that a point measured on this image has its exact stamp.
    offsets = np.column_stack([tracks.last_measured, tracks.last_measured_3d]) - image_seconds
    was_measured = np.isfinite(offsets)
    microseconds = np.rint(1e6 * np.where(was_measured, offsets, 0)).astype(np.int64)
    stamps = np.where(was_measured, image_nanoseconds + 1000 * microseconds, 0)
    points["last_measured"]["sec"], points["last_measured"]["nanosec"] = np.divmod(stamps, 10**9)
    return b"".join([data, bytes(_POINT_PADDING), points.view(np.uint8).data])[:-_POINT_PADDING]


def deserialize_tracks(data: bytes) -> tuple[TrackedPoints, Prediction]:
    """Deserialize TrackedPoints. Return the message without its points, and all its content as a `Prediction`."""
    if not data.startswith(_LITTLE_ENDIAN):
        data = serialize_message(deserialize_message(data, TrackedPoints))
    try:
        message, points = _unpack_message(data)
    except (struct.error, ValueError) as error:
        raise StirError(
            "the TrackedPoints message is truncated or corrupt: build the same stir_msgs for every node"
        ) from error
    if (points["states"] >= len(STATES)).any():
        raise StirError(f"a point has the state {points['states'].max()}: use LOST, PREDICTED or MEASURED")
    last_measured = points["last_measured"]["sec"] + points["last_measured"]["nanosec"] / 1e9
    last_measured[last_measured == 0] = np.nan
    return message, Prediction(
        stamp=to_seconds(message.header.stamp),
        image_stamp=to_seconds(message.image_stamp) or np.nan,
        epoch=message.epoch,
        image_size=(message.image_width, message.image_height),
        ids=points["id"].copy(),
        reacquired=points["reacquired"].astype(np.int64),
        states=STATES[points["states"][:, 0]],
        states_3d=STATES[points["states"][:, 1]],
        pixels=points["pixel"].copy(),
        pixel_variances=points["pixel_variance"].copy(),
        pixel_velocities=points["pixel_velocity"].copy(),
        positions=points["position"].copy(),
        velocities=points["velocity"].copy(),
        covariances=points["covariance"].copy(),
        last_measured=last_measured[:, 0],
        last_measured_3d=last_measured[:, 1],
        row_error=np.nan,
        frozen=False,
    )


def to_prediction(message: TrackedPoints) -> Prediction:
    return deserialize_tracks(serialize_message(message))[1]


def serialize_forecasts(steps: Sequence[Tracks], header: Header) -> bytes:
    """Serialize one `Tracks` per time step as Trajectories. All steps must hold the same points."""
    point_count = len(steps[0])
    sequences = {
        "stamps": np.array([np.full(point_count, step.stamp) for step in steps], "<f8"),
        "pixels": np.array([step.pixels for step in steps], "<f8"),
        "positions": np.array([step.positions for step in steps], "<f8"),
        "states": np.array([encode_states(step.states) for step in steps], "u1"),
        "states_3d": np.array([encode_states(step.states_3d) for step in steps], "u1"),
    }
    fields = {"id": steps[0].ids.astype("<i8")}
    for name, values in sequences.items():
        fields[f"{name}_length"] = np.full(point_count, values.size // max(point_count, 1), "<u4")
        fields[name] = values.swapaxes(0, 1)
    dtype = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in fields.items()], align=True)
    trajectories = np.zeros(point_count, dtype)
    for name, values in fields.items():
        trajectories[name] = values
    data = _serialize_header(header)
    data += _get_padding(len(data), 8) + struct.pack("<QI", steps[0].epoch, point_count) + bytes(_POINT_PADDING)
    return b"".join([data, trajectories.view(np.uint8).data])


def _get_padding(offset: int, alignment: int) -> bytes:
    return bytes((len(_ENCAPSULATION) - offset) % alignment)


def _serialize_header(header: Header) -> bytes:
    """Return a message's bytes up to the end of its header, padded to a multiple of four."""
    frame_id = header.frame_id.encode() + b"\0"
    data = _ENCAPSULATION + _HEADER_FIELDS.pack(header.stamp.sec, header.stamp.nanosec, len(frame_id)) + frame_id
    return data + _get_padding(len(data), 4)


def _unpack_message(data: bytes) -> tuple[TrackedPoints, Array]:
    """Return the message without its points, and the points as an array of `_POINT_DTYPE`."""
    sec, nanosec, frame_id_length = _HEADER_FIELDS.unpack_from(data, len(_ENCAPSULATION))
    offset = len(_ENCAPSULATION) + _HEADER_FIELDS.size
    frame_id = data[offset : offset + frame_id_length].rstrip(b"\0").decode()
    offset += frame_id_length
    offset += len(_get_padding(offset, 4))
    *image_stamp, width, height = _IMAGE_FIELDS.unpack_from(data, offset)
    offset += _IMAGE_FIELDS.size
    offset += len(_get_padding(offset, 8))
    epoch, *times, compute_time, dropped_count, point_count = _TRACKING_FIELDS.unpack_from(data, offset)
    offset += _TRACKING_FIELDS.size + _POINT_PADDING
    message = TrackedPoints(
        header=Header(stamp=Time(sec=sec, nanosec=nanosec), frame_id=frame_id),
        image_stamp=_to_time(*image_stamp),
        image_width=width,
        image_height=height,
        epoch=epoch,
        latency=Latency(
            received=_to_time(*times[:2]),
            published=_to_time(*times[2:]),
            compute_time=compute_time,
            frames_dropped=dropped_count,
        ),
    )
    return message, np.frombuffer(data + bytes(_POINT_PADDING), _POINT_DTYPE, point_count, offset)


def _to_time(sec: int, nanosec: int) -> Time:
    return from_nanoseconds(sec * 10**9 + nanosec)
