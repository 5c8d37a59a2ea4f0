"""Reads the messages of ROS 2 bags (sqlite3 and MCAP) and ROS 1 bags, without ROS."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.rosbag2 import Reader
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from stir_tracking.errors import StirError
from stir_tracking.sources.messages.topic_decoder import FFMPEG_TYPE, FOXGLOVE_TYPE
from stir_tracking.utils.text import read_yaml

BAG_SUFFIXES = (".mcap", ".db3", ".bag", ".bag.active")
LABELS_TYPE = "stir_msgs/msg/Labels"
TRACKS_TYPE = "stir_msgs/msg/TrackedPoints"
MAX_METADATA_BYTES = 4 << 20
# rosbags has no definitions of these third-party types.
_VIDEO_DEFINITIONS = {
    FFMPEG_TYPE: "std_msgs/Header header\nint32 width\nint32 height\nstring encoding\nuint64 pts\nuint8 flags\n"
    "bool is_bigendian\nuint8[] data",
    FOXGLOVE_TYPE: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format",
}


class BagRecord(NamedTuple):
    topic: str
    receive_time: float
    """The time at which the message was recorded, in seconds."""
    message: Any
    """None if it cannot be deserialized."""

    @property
    def header_stamp(self) -> float:
        return time_to_seconds(self.message.header.stamp if hasattr(self.message, "header") else self.message.timestamp)

    @property
    def stamp(self) -> float:
        """The header stamp, or the receive time if that is zero."""
        return self.header_stamp or self.receive_time


def time_to_seconds(time: Any) -> float:
    """Convert a builtin_interfaces/Time message."""
    return float(time.sec + time.nanosec / 1e9)


def is_bag(path: Path) -> bool:
    return path.name.lower().endswith(BAG_SUFFIXES) or (path / "metadata.yaml").is_file()


@cache
def load_typestore() -> Typestore:
    """Return the message types for writing, and for reading bags that embed no definitions."""
    store = get_typestore(Stores.ROS2_HUMBLE)
    # The .msg files here are symbolic links into stir_msgs. They are packaged, so that a pip install needs no ROS.
    definitions = {f"stir_msgs/msg/{path.stem}": path.read_text() for path in Path(__file__).parent.glob("*.msg")}
    for name, definition in (definitions | _VIDEO_DEFINITIONS).items():
        store.register(get_types_from_msg(definition, name))
    return store


@contextmanager
def open_bag_reader(path: Path) -> Iterator[AnyReader]:
    """Yield an open reader for the bag. Any exception in the block is converted to `StirError`."""
    if (path / "metadata.yaml").is_file():
        read_yaml(path / "metadata.yaml", MAX_METADATA_BYTES)  # rosbags would expand YAML aliases without a limit
    elif path.suffix != path.suffix.lower():
        raise StirError(f"{path} has capitals in its extension: rename it to end in {path.suffix.lower()}")
    try:
        reader = AnyReader([path], default_typestore=load_typestore())
        if path.is_dir():  # a ROS 2 bag, even if its name ends in .bag
            reader.is2 = True
            reader.readers = [Reader(path)]
        with reader:
            yield reader
    except StirError:
        raise
    except Exception as error:  # the exception types depend on the storage format and the compression
        if path.is_file() and ".bag" in path.name.lower()[-len(".bag.active") :]:
            format_name = "ROS 1 bag"
            hint = "`rosbag reindex`, and rename it to end in .bag"
        else:
            format_name = "bag"
            hint = "`mcap recover` or sqlite3's `.recover`, and then `ros2 bag reindex`"
        cause = " ".join(str(error).split())
        raise StirError(
            f"{path} cannot be read as a {format_name} ({cause}): if it is truncated (cut off), repair it with {hint}"
        ) from error


def read_records(path: Path, topics: Sequence[str], start_time: float = 0.0) -> Iterator[BagRecord]:
    """Yield the records on `topics` in receive order, including corrupt ones, from `start_time` in seconds."""
    start = round(1e9 * start_time) - 1000 if start_time else None  # a float64 resolves Unix time to about 1 µs
    with open_bag_reader(path) as reader:
        connections = [connection for connection in reader.connections if connection.topic in topics]
        for connection, nanoseconds, data in reader.messages(connections, start) if connections else ():
            try:
                message = reader.deserialize(data, connection.msgtype)
            except (AnyReaderError, ValueError, AssertionError):
                message = None
            yield BagRecord(connection.topic, nanoseconds / 1e9, message)


def read_messages(path: Path, topics: Sequence[str]) -> Iterator[BagRecord]:
    """Yield the records on `topics` in receive order. Raises `StirError` at a corrupt one."""
    for record in read_records(path, topics):
        if record.message is None:
            raise StirError(f"{path} has a corrupt message on {record.topic}, recorded at {record.receive_time:.3f}")
        yield record
