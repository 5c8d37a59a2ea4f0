"""Reads a track table with the columns id, frame, u and v, such as tracks.csv, and the image size of its run."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size
from stir_tracking.sources.queries import PIXEL_ALIASES
from stir_tracking.sources.tables import MISSING_VALUE, TableRow, parse_table, read_table_text
from stir_tracking.tracks import LOST
from stir_tracking.utils.text import read_json, unescape_cell

MAX_FILE_BYTES = 256 << 20
MAX_GAP = 100  # steps; longer gaps are shortened to this


class TrackHistory(NamedTuple):
    pixels: Array
    """(T, 2), uniformly sampled. NaN where a row is missing or empty, or the point was lost."""
    last_frame: int
    step: int
    """Frames between samples."""


def read_histories(path: Path) -> dict[str, TrackHistory]:
    """Return each track by its id, in file order."""
    tracks: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
    for row in parse_table(read_table_text(path, MAX_FILE_BYTES), path, ("id", "frame", "u", "v"), PIXEL_ALIASES):
        track_id = unescape_cell(row.cells.get("id", ""))
        frame = row.parse_index("frame")
        if not track_id:
            raise StirError(f"{row.location} has no id")
        if frame in tracks[track_id]:
            raise StirError(f"{row.location}: id {track_id} already has a row for frame {frame}")
        is_lost = row.cells.get("state", "").lower() == LOST
        tracks[track_id][frame] = (
            (math.nan, math.nan) if is_lost else (_parse_coordinate(row, "u"), _parse_coordinate(row, "v"))
        )
    if not tracks:
        raise StirError(f"{path} contains no rows")
    return {track_id: _build_history(rows) for track_id, rows in tracks.items()}


def read_image_size(table_path: Path) -> Size | None:
    """Return the image size in the summary.json beside the table, or None if that is missing or invalid."""
    try:
        width, height = read_json(table_path.with_name("summary.json"))["image_size"]
        return (int(width), int(height)) if min(width, height) >= 1 else None
    except (StirError, KeyError, TypeError, ValueError, OverflowError):
        return None


def _parse_coordinate(row: TableRow, column: str) -> float:
    return math.nan if MISSING_VALUE.fullmatch(row.cells.get(column, "")) else row.parse_float(column)


def _build_history(rows: dict[int, tuple[float, float]]) -> TrackHistory:
    """Sample at the median frame interval. Each gap is rounded to a multiple of it, and filled with NaN."""
    frames = np.array(sorted(rows))
    gaps = np.diff(frames)
    step = int(np.sort(gaps)[(len(gaps) - 1) // 2]) if len(gaps) else 1
    indices = np.cumsum([0, *np.clip(np.ceil(gaps / step - 0.5), 1, MAX_GAP).astype(int)])
    pixels = np.full((indices[-1] + 1, 2), np.nan)
    pixels[indices] = [rows[frame] for frame in frames.tolist()]
    return TrackHistory(pixels, int(frames[-1]), step)
