"""Finds the messages that an image topic has lost, so that later messages keep their frame numbers."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.sources.bags.reader import BagRecord, open_bag_reader, read_records
from stir_tracking.sources.messages.topic_decoder import get_codec
from stir_tracking.sources.videos.frame_headers import FrameHeader, create_header_parser, has_only_h264_parameters
from stir_tracking.sources.videos.frame_loss import CodedFrame, find_frame_loss

SEQUENCE_MODULUS = 1 << 32


def find_lost_messages(path: Path, topic: str, has_zero_origin: bool) -> dict[float, int]:
    """Return the number of messages lost just before a message, by that message's stamp.

    The topic is read only if a loss is detectable: by a video's counter, ROS 1's `seq`, or metadata.yaml's count.
    """
    first = next((record.message for record in read_records(path, [topic]) if record.message is not None), None)
    codec = get_codec(first) if first else ""
    parser = create_header_parser(codec)
    has_sequence = hasattr(getattr(first, "header", None), "seq")
    missing_count = _count_missing_messages(path, topic)
    if not (parser or has_sequence or missing_count > 0):
        return {}
    frames: list[CodedFrame] = []
    unreadable_counts: dict[float, int] = {}
    unreadable_count = 0
    with suppress(StirError):  # a truncated bag is reported when its frames are read
        for record in read_records(path, [topic]):
            if record.message is None or not len(record.message.data):
                unreadable_count += 1
                continue
            if parser:
                data = bytes(record.message.data)
                header = parser.parse(data)
                is_before_first_keyframe = not frames and not (header and header.is_keyframe)
                if is_before_first_keyframe or (codec == "h264" and has_only_h264_parameters(data)):
                    continue
            else:
                header = _get_sequence_header(record, frames) if has_sequence else None
            stamp = record.header_stamp if has_zero_origin else record.stamp
            frames.append(CodedFrame(stamp, bool(header and header.is_keyframe), header))
            unreadable_counts[stamp] = unreadable_count if len(frames) > 1 else 0
            unreadable_count = 0

    stamps = sorted(frame.stamp for frame in frames)
    if missing_count > 0 and not parser:
        counts = _count_gap_lengths(stamps)
    else:
        counts = {stamps[rank]: count for rank, count in find_frame_loss(frames).counts.items()}
    # An unreadable message has no stamp, but has a number already.
    counts = {
        stamp: count - unreadable_counts[stamp] for stamp, count in counts.items() if count > unreadable_counts[stamp]
    }
    if missing_count > 0 and not parser and sum(counts.values()) > missing_count:
        text = (
            f"{path} lacks {missing_count} of the messages that metadata.yaml counts on {topic}, and its stamps "
            "have more gaps than that: frame numbers count the remaining messages"
        )
        warnings.warn(text, StirWarning, stacklevel=1)
        return {}
    return counts


def _count_missing_messages(path: Path, topic: str) -> int:
    """Return how many more messages metadata.yaml counts than the storage files contain."""
    if not path.is_dir():
        return 0
    with open_bag_reader(path) as reader:
        storages = reader.readers[0].storage.storages  # type: ignore[union-attr]
        connections = (connection for storage in storages for connection in storage.connections)
        stored_count = sum(connection.msgcount for connection in connections if connection.topic == topic)
        return reader.topics[topic].msgcount - stored_count


def _get_sequence_header(record: BagRecord, previous: Sequence[CodedFrame]) -> FrameHeader:
    """Return ROS 1's `seq` as a frame counter. A publisher's restart resets it, and is treated as a keyframe."""
    sequence = record.message.header.seq
    last = previous[-1].header if previous else None
    return FrameHeader(sequence, SEQUENCE_MODULUS, is_keyframe=last is None or sequence < last.counter)


def _count_gap_lengths(stamps: Sequence[float]) -> dict[float, int]:
    intervals = {later: later - earlier for earlier, later in pairwise(stamps) if later > earlier}
    period = median(intervals.values() or [1])
    return {stamp: round(interval / period) - 1 for stamp, interval in intervals.items()}
