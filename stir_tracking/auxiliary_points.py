"""Auxiliary points, which a region adds to a tracker and which are absent from the caller's `Tracks`.

They have negative ids, and are evicted when the caller's points need their capacity. They therefore change neither
the caller's ids nor the caller's tracks.
"""

import weakref
from typing import Protocol

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracks import Tracks, select_rows

FIRST_AUXILIARY_ID = -(2**62)
NO_ID = -1


class PointHost(Protocol):
    """A tracker, as of its latest frame."""

    @property
    def auxiliary_tracks(self) -> Tracks: ...

    @property
    def left_image(self) -> Array | None: ...

    def add_auxiliary(self, owner: object, pixels: Array, stamp: float | None = None) -> Array:
        """Return an id per pixel, or `NO_ID` if it is rejected. The points are removed once `owner` is collected."""

    def remove_auxiliary(self, ids: Array) -> None:
        """Unknown ids are ignored, because the host may have evicted those points."""


# `Region.measure` receives only a `Tracks`, which has no reference to its tracker so that it stays picklable.
_hosts_by_epoch: weakref.WeakValueDictionary[int, PointHost] = weakref.WeakValueDictionary()


def register_host(epoch: int, host: PointHost) -> None:
    """Register `host` for `epoch`, instead of its previous epoch. The registry does not keep it alive."""
    for previous_epoch in [key for key, value in _hosts_by_epoch.items() if value is host]:
        del _hosts_by_epoch[previous_epoch]
    _hosts_by_epoch[epoch] = host


def find_host(tracks: Tracks) -> PointHost | None:
    """Return the tracker that produced `tracks`, if they describe its latest frame."""
    host = _hosts_by_epoch.get(tracks.epoch)
    return host if host is not None and host.auxiliary_tracks.stamp == tracks.stamp else None


class AuxiliaryOwners:
    """A weak reference to each auxiliary point's owner, so that a discarded region does not leak its points."""

    def __init__(self) -> None:
        self._owners: dict[int, weakref.ref[object]] = {}

    def register(self, owner: object, ids: list[int]) -> None:
        self._owners.update(dict.fromkeys(ids, weakref.ref(owner)))

    def pop_orphans(self, present_ids: Array) -> Array:
        """Return the ids in `present_ids` whose owner has been collected."""
        owners = {point_id: self._owners[point_id] for point_id in present_ids.tolist()}
        self._owners = {point_id: owner for point_id, owner in owners.items() if owner() is not None}
        return np.array([point_id for point_id in owners if point_id not in self._owners], np.int64)


def split_tracks(tracks: Tracks) -> tuple[Tracks, Tracks]:
    """Return the caller's points and the auxiliary points."""
    is_auxiliary = tracks.ids < 0
    caller_tracks = select_rows(tracks, ~is_auxiliary) if is_auxiliary.any() else tracks
    return caller_tracks, select_rows(tracks, is_auxiliary)
