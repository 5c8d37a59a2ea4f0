"""Converts the tracks that a node recorded in a bag to tracks.csv and summary.json."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.outputs.region_tables import REGION_FILES
from stir_tracking.outputs.table import TRACK_COLUMNS, format_track_rows
from stir_tracking.sources.bags.tracks import read_recorded_tracks, select_tracks_topic
from stir_tracking.utils.atomic_write import SCHEMA_VERSION, write_json
from stir_tracking.utils.output_directory import stage_outputs

# The region files of a `stir track` run must not remain beside this table: `stir plot` would read them as one run.
TABLE_FILES = ("tracks.csv", "summary.json", *REGION_FILES)


def convert_bag_to_table(bag: Path, topic: str | None, output_directory: Path) -> dict[str, Any]:
    """Write the table, with a unique id per point, and return the content of summary.json."""
    topic = select_tracks_topic(bag, topic)
    epoch_indices: dict[int, int] = {}
    id_map = _UniqueIdMap()
    summary: dict[str, Any] = {"schema_version": SCHEMA_VERSION, "bag": bag.absolute(), "topic": topic, "frames": 0}
    with stage_outputs(output_directory, "convert", TABLE_FILES, [bag]) as staging_directory:
        with (staging_directory / "tracks.csv").open("wb") as table:
            table.write(f"{TRACK_COLUMNS},epoch,recorded_id\n".encode())
            for number, tracks in read_recorded_tracks(bag, topic):
                summary["frames"] += 1
                if len(tracks):
                    epoch = epoch_indices.setdefault(tracks.epoch, len(epoch_indices))
                    summary.setdefault("image_size", tracks.image_size)
                    ids = np.array([id_map.assign_id(epoch, recorded_id) for recorded_id in tracks.ids.tolist()])
                    extra_columns = [np.full(len(ids), epoch), tracks.ids[ids.argsort()]]
                    table.write(format_track_rows(number, replace(tracks, ids=ids).by_rising_id(), extra_columns))
        if not epoch_indices:
            raise StirError(f"the messages on {topic} contain no points: none had been added when {bag} was recorded")
        summary |= {"points": len(id_map.assigned_ids), "epochs": [str(epoch) for epoch in epoch_indices]}
        write_json(staging_directory / "summary.json", summary)
    if count := id_map.renumbered_count:
        message = f"{count} points reuse an id of an earlier epoch, and were renumbered: see the column recorded_id"
        warnings.warn(message, StirWarning, stacklevel=1)
    return summary


class _UniqueIdMap:
    """A restarted node counts ids from 0 again. A recorded id is kept unless an earlier epoch has used it."""

    def __init__(self) -> None:
        self._ids: dict[tuple[int, int], int] = {}
        self._max_id = -1
        self.assigned_ids: set[int] = set()
        self.renumbered_count = 0

    def assign_id(self, epoch: int, recorded_id: int) -> int:
        if (epoch, recorded_id) not in self._ids:
            unique_id = self._max_id + 1 if recorded_id in self.assigned_ids else recorded_id
            self._ids[epoch, recorded_id] = unique_id
            self._max_id = max(unique_id, self._max_id)
            self.assigned_ids.add(unique_id)
            self.renumbered_count += unique_id != recorded_id
        return self._ids[epoch, recorded_id]
