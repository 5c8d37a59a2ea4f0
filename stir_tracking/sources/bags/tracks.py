"""Reads the TrackedPoints messages of a bag."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.sources.bags.reader import TRACKS_TYPE, is_bag, open_bag_reader, read_records, time_to_seconds
from stir_tracking.tracks import STATES, Tracks


def select_tracks_topic(path: Path, topic: str | None) -> str:
    """Return the full name of the TrackedPoints topic `topic`. The default is the tracker's, not the predictor's."""
    if not path.exists():
        raise StirError(f"{path} does not exist: check the path")
    if not is_bag(path):
        raise StirError(f"{path} is not a bag: pass a directory with metadata.yaml, or its .mcap or .db3 file")
    with open_bag_reader(path) as reader:
        topics = reader.topics
    candidates = [name for name, info in topics.items() if info.msgtype == TRACKS_TYPE and info.msgcount]
    if not candidates:
        listing = ", ".join(f"{name} ({info.msgcount} of {info.msgtype})" for name, info in topics.items())
        raise StirError(f"{path} contains no tracks: its topics are {listing or 'none'}")
    if topic is None:
        selected = [name for name in candidates if name.rpartition("/")[2] == "tracks"] or candidates
    else:
        selected = [name for name in candidates if name.strip("/") == topic.strip("/")]
    if len(selected) != 1:
        raise StirError(f"{path} has tracks on {', '.join(candidates)}: select one with `topic`")
    return selected[0]


def read_recorded_tracks(path: Path, topic: str) -> Iterator[tuple[int, Tracks]]:
    """Yield each message's index on the topic and its tracks. Corrupt messages are skipped, with a warning."""
    corrupt_count = 0
    for index, record in enumerate(read_records(path, [topic])):
        if record.message is not None and (tracks := _message_to_tracks(record.message)) is not None:
            yield index, tracks
        else:
            corrupt_count += 1
    if corrupt_count:
        warnings.warn(
            f"{corrupt_count} of the messages on {topic} are corrupt, and have no rows", StirWarning, stacklevel=1
        )


def _message_to_tracks(message: Any) -> Tracks | None:
    """Return None if the message has an unknown state code."""
    points = message.points

    def get_column(name: str, dtype: type = float) -> Any:
        return np.array([getattr(point, name) for point in points], dtype)

    def get_stamps(name: str) -> Any:
        return np.array([time_to_seconds(getattr(point, name)) or np.nan for point in points], float)

    state_codes = np.array([get_column("state", int), get_column("state_3d", int)])
    if (state_codes >= len(STATES)).any():
        return None
    return Tracks(
        stamp=time_to_seconds(message.header.stamp),
        epoch=message.epoch,
        image_size=(message.image_width, message.image_height),
        ids=get_column("id", np.int64),
        pixels=np.column_stack([get_column("u"), get_column("v")]),
        pixel_variances=get_column("pixel_variance"),
        states=STATES[state_codes[0]],
        last_measured=get_stamps("last_measured"),
        positions=np.array([(point.position.x, point.position.y, point.position.z) for point in points]).reshape(-1, 3),
        covariances=get_column("covariance").reshape(-1, 3, 3),
        states_3d=STATES[state_codes[1]],
        last_measured_3d=get_stamps("last_measured_3d"),
        reacquired=get_column("reacquired", np.int64),
        row_error=np.nan,
        frozen=False,
    )
