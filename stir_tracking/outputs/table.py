"""Formats and writes tracks.csv."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracks import Tracks
from stir_tracking.utils.text import escape_cell

TRACK_COLUMNS = "frame,stamp,id,u,v,state,x,y,z,state_3d,pixel_variance,cov_xx,cov_xy,cov_xz,cov_yy,cov_yz,cov_zz"
MAX_ROW_BYTES = 1 << 20
_FORMAT_3D = "%d,%.3f,%.3f,%s,%.7f,%.7f,%.7f,%s" + ",%.7g" * 7
_FORMAT_2D = "%d,%.3f,%.3f,%s,nan,nan,nan,%s,%.7g" + ",nan" * 6


@contextmanager
def open_partial_table(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing. After a failed write it ends with a complete row, as a truncated number would parse."""
    path.unlink(missing_ok=True)
    try:
        with path.open("wb") as file:
            yield file
    except OSError:
        if path.exists():
            with path.open("r+b") as file:
                offset = file.seek(max(file.seek(0, os.SEEK_END) - MAX_ROW_BYTES, 0))
                file.truncate(offset + file.read().rfind(b"\n") + 1)
        raise


def format_text_cells(texts: Sequence[str]) -> Array:
    """Return a CSV cell for each text: on one line, quoted if necessary, and never evaluated as a formula."""
    cells = (escape_cell(" ".join(text.splitlines())) for text in texts)
    return np.array(
        ['"' + cell.replace('"', '""') + '"' if set(cell) & set(',;\t"') else cell for cell in cells], object
    )


def format_track_rows(frame_number: int, tracks: Tracks, extra_columns: Sequence[Array] = ()) -> bytes:
    """Return one frame's rows. `extra_columns` contain integers, or cells from `format_text_cells`.

    All rows are formatted in one call, because a call per row would take longer than some trackers do.
    """
    if np.isnan(tracks.positions).all():
        point_format = _FORMAT_2D
        columns = [tracks.states_3d, tracks.pixel_variances]
    else:
        point_format = _FORMAT_3D
        upper_triangles = tracks.covariances.reshape(-1, 9)[:, [0, 1, 2, 4, 5, 8]]
        columns = [tracks.positions, tracks.states_3d, tracks.pixel_variances, upper_triangles]
    cells = np.column_stack([tracks.ids, tracks.pixels, tracks.states, *columns, *extra_columns])
    row_format = f"{frame_number},{tracks.stamp:.6f},{point_format}{',%s' * len(extra_columns)}\n"
    return (row_format * len(tracks) % tuple(cells.ravel().tolist())).encode()
