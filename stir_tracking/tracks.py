"""`Tracks`, which a tracker produces for each frame."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stir_tracking.frames import Array, Size

# Plain strings, so that they can be compared, printed and written without conversion.
MEASURED = "measured"
PREDICTED = "predicted"
LOST = "lost"
STATES = np.array([LOST, PREDICTED, MEASURED], dtype=object)
"""Indexed by the state code of `stir_msgs`."""


def encode_states(states: Array) -> Array:
    """Return the index in `STATES` of each state."""
    return 2 * (states == MEASURED) + (states == PREDICTED)


@dataclass(frozen=True, eq=False)
class Tracks:
    """All points at one timestamp, a row per point, in ascending order of id. Missing values are NaN."""

    stamp: float
    epoch: int
    image_size: Size
    ids: Array
    pixels: Array
    """(n, 2), in the caller's left image."""
    pixel_variances: Array
    """(n,), per axis, in square pixels."""
    states: Array
    last_measured: Array
    """(n,), the stamp of the last non-duplicate image in which the point was measured."""
    positions: Array
    """(n, 3), metres in the rectified left optical frame."""
    covariances: Array
    """(n, 3, 3), square metres."""
    states_3d: Array
    last_measured_3d: Array
    reacquired: Array
    """(n,), how many times the point was measured again after a gap, in 2D or in 3D."""
    row_error: float
    """Median distance of stereo matches from the calibration's epipolar line, in pixels, before any correction."""
    frozen: bool
    """The image has not changed for too long to count as a measurement."""
    stereo_fault: str = field(default="", kw_only=True)
    """Why 3D is withheld: the likely cause and its remedy, in one line. Empty while stereo validation passes."""
    false_since: float = field(default=np.nan, kw_only=True)
    """If that fault was detected late, the stamp from which the depths already reported are invalid."""

    def __len__(self) -> int:
        return len(self.ids)

    def rows_of(self, ids: Array) -> Array:
        """Return the row index of each of `ids`, or -1 for an absent id."""
        rows_by_id = dict(zip(self.ids.tolist(), range(len(self)), strict=True))
        return np.array([rows_by_id.get(point_id, -1) for point_id in ids.tolist()], int)

    def by_rising_id(self) -> "Tracks":
        """Return a copy that is sorted by id."""
        return select_rows(self, self.ids.argsort())

    @staticmethod
    def empty(epoch: int) -> "Tracks":
        """Return the tracks of an epoch before its first frame."""
        return Tracks(
            stamp=np.nan,
            epoch=epoch,
            image_size=(0, 0),
            ids=np.empty(0, np.int64),
            pixels=np.empty((0, 2)),
            pixel_variances=np.empty(0),
            states=np.empty(0, object),
            last_measured=np.empty(0),
            positions=np.empty((0, 3)),
            covariances=np.empty((0, 3, 3)),
            states_3d=np.empty(0, object),
            last_measured_3d=np.empty(0),
            reacquired=np.empty(0, np.int64),
            row_error=np.nan,
            frozen=False,
        )


@dataclass(frozen=True, eq=False)
class Prediction(Tracks):
    """The points predicted for `stamp`, from the images up to `image_stamp`. No point is `measured`."""

    image_stamp: float
    pixel_velocities: Array
    velocities: Array


def get_point_arrays(tracks: Tracks) -> dict[str, Any]:
    """Return the fields that have a row for each point."""
    return {name: rows for name, rows in vars(tracks).items() if isinstance(rows, np.ndarray)}


def select_rows(tracks: Tracks, selection: Array) -> Tracks:
    """Return the rows that `selection`, a mask or an index array, selects."""
    return replace(tracks, **{name: rows[selection] for name, rows in get_point_arrays(tracks).items()})
