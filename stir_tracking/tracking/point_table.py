"""The per-point state of `Tracker`: ids, measurement times, and the last valid depth."""

from typing import Any

import numpy as np

from stir_tracking.auxiliary_points import FIRST_AUXILIARY_ID
from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.tracking.frame_history import STAMP_TOLERANCE
from stir_tracking.tracks import STATES

HELD_DEPTH_DRIFT_RATE = 0.1  # growth of a held depth's standard deviation, as a fraction of the depth per second
# Fields with two columns are (2D, 3D). While a depth is held, the method's disparity is ignored.
_ROW_DTYPE = np.dtype(
    [
        ("id", np.int64),
        ("last_measured", float, 2),
        ("is_measured", bool, 2),
        ("reacquired_count", np.int64),
        ("speed", float),
        ("is_held", bool),
        ("disparity", float),
        ("disparity_std", float),
    ],
    align=True,
)


class PointTable:
    """A row per point, in the order of the method's `Estimates`."""

    def __init__(self) -> None:
        self._rows = np.zeros(0, _ROW_DTYPE)
        self._next_ids = {False: 0, True: FIRST_AUXILIARY_ID}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def speeds(self) -> Array:
        """(n,), pixels per second, or NaN. A writable view."""
        return self._rows["speed"]

    def clear(self) -> None:
        """Remove every point. Ids are not reused."""
        self._rows = self._rows[:0]

    def add_points(self, count: int, stamp: float, is_auxiliary: bool = False) -> list[int]:
        """Add `count` points that are measured in 2D at `stamp`, and return their ids."""
        rows = np.zeros(count, _ROW_DTYPE)
        rows["id"] = self._next_ids[is_auxiliary] + np.arange(count)
        rows["last_measured"] = stamp, np.nan
        rows["is_measured"] = True, False
        rows["speed"] = np.nan
        self._next_ids[is_auxiliary] += count
        self._rows = np.concatenate([self._rows, rows])
        return list(rows["id"].tolist())

    def remove_points(self, ids: Array) -> Array:
        """Return the mask of the rows that remain."""
        if len(unknown_ids := ids[~np.isin(ids, self._rows["id"])]):
            raise StirError(f"no point has the id {unknown_ids[0]}: it was removed, or belongs to an earlier epoch")
        keep_mask = ~np.isin(self._rows["id"], ids)
        self._rows = self._rows[keep_mask]
        return keep_mask

    def record_measurements(self, is_measured: Array, stamp: float) -> None:
        """`is_measured` is (n, 2), for 2D and 3D. `stamp` is the time at which the image last changed."""
        rows = self._rows
        rows["reacquired_count"] += (is_measured & ~rows["is_measured"] & ~np.isnan(rows["last_measured"])).any(1)
        rows["is_measured"] = is_measured
        rows["last_measured"][is_measured] = stamp

    def clear_depths(self) -> None:
        self._rows["last_measured"][:, 1] = np.nan
        self._rows["is_measured"][:, 1] = False

    def hold_depths(self, invalid_since: float | None) -> None:
        """Hold each depth until it is measured again. Depths measured at or after `invalid_since` are discarded."""
        self._rows["is_held"] = True
        if invalid_since is not None:
            last_measured = self._rows["last_measured"][:, 1]
            last_measured[last_measured >= invalid_since] = np.nan

    def grow_held_uncertainty(self, elapsed: float) -> None:
        if self._rows["is_held"].any():
            self._rows["disparity_std"] += HELD_DEPTH_DRIFT_RATE * elapsed * self._rows["disparity"]

    def update_disparities(self, disparities: Array, variances: Array) -> tuple[Array, Array]:
        """Store the (n,) inputs where no depth is held, and return the current disparities and variances."""
        rows = self._rows
        is_held = rows["is_held"] & ~rows["is_measured"][:, 1]
        rows["is_held"] = is_held
        rows["disparity"] = np.where(is_held, rows["disparity"], disparities)
        rows["disparity_std"] = np.where(is_held, rows["disparity_std"], np.sqrt(variances))
        return np.where(np.isnan(rows["last_measured"][:, 1]), np.nan, rows["disparity"]), rows["disparity_std"] ** 2

    def build_track_fields(self, stamp: float, timeout: float) -> dict[str, Any]:
        """Return the fields of `Tracks` that this table determines."""
        rows = self._rows
        is_within_timeout = stamp - rows["last_measured"] <= timeout + STAMP_TOLERANCE
        states = STATES[np.where(rows["is_measured"], 2, is_within_timeout)]
        return {
            "ids": rows["id"].copy(),
            "states": states[:, 0],
            "states_3d": states[:, 1],
            "last_measured": rows["last_measured"][:, 0].copy(),
            "last_measured_3d": rows["last_measured"][:, 1].copy(),
            "reacquired": rows["reacquired_count"].copy(),
        }
