"""The points that a target must clear: every measured point that is not on the probe, even while it is occluded."""

from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.scanning.surface import Surface

SNAPSHOT_PERIOD = 0.15  # seconds
MAX_TISSUE_DRIFT = 0.003  # metres, relative to the patch
MAX_TISSUE_STRAIN = 0.2

MIN_TRAVEL = 0.003  # metres of target motion in one comparison
MISMATCH_RATIO = 0.35  # of the target's displacement
MIN_STEP = 0.002  # metres
MIN_PAUSE = 0.15  # seconds
MAX_PAUSE_DRIFT_RATIO = 0.15  # of the step; a bump that grows this slowly cannot match the step in time
RESPONSE_TIMEOUT = 0.6  # seconds in which the probe must repeat a step of the target
CONTACT_RADIUS = 0.001  # metres


class Obstacles(NamedTuple):
    ids: Array
    positions: Array


NO_OBSTACLES = Obstacles(np.zeros(0, np.int64), np.zeros((0, 3)))


class ObstacleMap:
    """Stores each point in the patch's frame, because the probe occludes a bump exactly when it must clear it."""

    def __init__(self, initial: Obstacles, surface: Surface) -> None:
        """`initial` holds points that were measured before the scan, at their positions on `surface`."""
        self.probe_points = ProbePointClassifier()
        self.probe_points.select_rows(np.full(len(initial.ids), -1))
        self._ids = initial.ids
        local_positions = surface.to_patch_frame(initial.positions)
        self._first_positions = local_positions
        self._older_snapshot = local_positions
        self._newer_snapshot = local_positions
        self._last_positions = local_positions
        self._vertex_offsets = np.full_like(local_positions, np.nan)
        self._snapshot_stamp = -np.inf

    def update(self, ids: Array, positions: Array, is_visible: Array, surface: Surface, stamp: float) -> Obstacles:
        """Record the visible `positions` (n, 3), and return the obstacles, including the occluded ones."""
        if not np.array_equal(ids, self._ids):
            self._select_ids(ids)
        local_positions = np.where(is_visible[:, None], surface.to_patch_frame(positions), np.nan)
        self.probe_points.update(local_positions, stamp)
        self._record_visible(local_positions, is_visible, stamp)
        positions = np.where(is_visible[:, None], positions, self._locate_occluded(is_visible, surface))
        is_obstacle = np.isfinite(positions[:, 0]) & ~self.probe_points.is_on_probe
        return Obstacles(ids[is_obstacle], positions[is_obstacle])

    def _select_ids(self, ids: Array) -> None:
        row_by_id = {point_id: row for row, point_id in enumerate(self._ids.tolist())}
        rows = np.array([row_by_id.get(point_id, -1) for point_id in ids.tolist()], int)
        self._ids = ids
        self.probe_points.select_rows(rows)
        self._first_positions = _take_rows(self._first_positions, rows)
        self._older_snapshot = _take_rows(self._older_snapshot, rows)
        self._newer_snapshot = _take_rows(self._newer_snapshot, rows)
        self._last_positions = _take_rows(self._last_positions, rows)
        self._vertex_offsets = _take_rows(self._vertex_offsets, rows)

    def _record_visible(self, local_positions: Array, is_visible: Array, stamp: float) -> None:
        visible_mask = is_visible[:, None]
        if abs(stamp - self._snapshot_stamp) >= SNAPSHOT_PERIOD:
            self._older_snapshot = np.where(visible_mask, self._newer_snapshot, self._older_snapshot)
            self._newer_snapshot = np.where(visible_mask, local_positions, self._newer_snapshot)
            self._snapshot_stamp = stamp
        self._first_positions = np.where(np.isnan(self._first_positions), local_positions, self._first_positions)
        self._older_snapshot = np.where(np.isnan(self._older_snapshot), local_positions, self._older_snapshot)
        self._newer_snapshot = np.where(np.isnan(self._newer_snapshot), local_positions, self._newer_snapshot)
        self._last_positions = np.where(visible_mask, local_positions, self._last_positions)
        self._vertex_offsets[is_visible] = np.nan

    def _locate_occluded(self, is_visible: Array, surface: Surface) -> Array:
        """An occluded point keeps its offset from the nearest mesh vertex, so it deforms with the surface."""
        positions = np.full((len(is_visible), 3), np.nan)
        # A point that has slid across the patch is on an instrument, which does not stay at its last position.
        drifts = np.linalg.norm((self._last_positions - self._first_positions)[:, :2], axis=1)
        max_drifts = MAX_TISSUE_DRIFT + MAX_TISSUE_STRAIN * np.linalg.norm(self._first_positions[:, :2], axis=1)
        (rows,) = (~is_visible & (drifts <= max_drifts)).nonzero()
        if len(rows):
            # An occluder's edge corrupts the last depths, so only a height that was sustained is kept.
            snapshots = (self._older_snapshot, self._newer_snapshot, self._last_positions)
            heights = np.min([snapshot[rows, 2] for snapshot in snapshots], axis=0)
            local_positions = np.column_stack([self._last_positions[rows, :2], heights])
            vertices = surface.find_nearest_vertices(local_positions)
            offsets = self._vertex_offsets[rows]
            self._vertex_offsets[rows] = np.where(np.isnan(offsets), local_positions - vertices, offsets)
            positions[rows] = surface.from_patch_frame(vertices + self._vertex_offsets[rows])
        return positions


class ProbePointClassifier:
    """Identifies tracked points that are on the probe, from their response to the target's motion.

    A growing bump lifts the target, so rising together is no evidence. Only motion that the target initiates counts:
    lateral travel along the path, and the step after a pause.

    Positions are in the patch's frame, whose z axis is its normal. A point that is not visible is NaN.
    """

    def __init__(self) -> None:
        self.is_on_probe: Array = np.zeros(0, bool)
        self._positions = np.zeros((0, 3))
        self._travel_origins = np.zeros((0, 3))
        self._pause_origins = np.zeros((0, 3))
        self._step_origins = np.zeros((0, 3))
        self._target = np.full(3, np.nan)
        self._target_origin = np.full(3, np.nan)
        self._target_step = np.full(3, np.nan)
        self._step_stamp = -np.inf
        self._travel_stamp = -np.inf
        self._pause_stamp = -np.inf
        self._is_target_new = False

    def select_rows(self, rows: Array) -> None:
        """Reorder the state. A row of -1 is a new point."""
        self.is_on_probe = np.append(self.is_on_probe, False)[rows]
        self._positions = _take_rows(self._positions, rows)
        self._travel_origins = _take_rows(self._travel_origins, rows)
        self._pause_origins = _take_rows(self._pause_origins, rows)
        self._step_origins = _take_rows(self._step_origins, rows)

    def update(self, positions: Array, stamp: float) -> None:
        """Update `is_on_probe` from the points' `positions` (n, 3)."""
        self._positions = positions
        if self._is_target_new:
            self._pause_origins = positions
            self._pause_stamp = stamp
            self._is_target_new = False
        self._compare_travel(stamp)
        if abs(stamp - self._step_stamp) <= RESPONSE_TIMEOUT:
            self.is_on_probe |= _match_displacement(positions - self._step_origins, self._target_step)

    def record_target(self, target: Array, stamp: float, is_touching: bool) -> None:
        """`is_touching`: the target is on the fitted surface, so the probe covers the tissue there."""
        step = target - self._target
        step_length = np.linalg.norm(step)
        if step_length >= MIN_STEP and stamp - self._pause_stamp >= MIN_PAUSE:
            drifts = np.linalg.norm(self._positions - self._pause_origins, axis=1)
            is_stationary = drifts < MAX_PAUSE_DRIFT_RATIO * step_length
            self._step_origins = np.where(is_stationary[:, None], self._positions, np.nan)
            self._target_step = step
            self._step_stamp = stamp
        if is_touching:
            self.is_on_probe |= np.linalg.norm(self._positions - target, axis=1) < CONTACT_RADIUS
        self._target = target
        self._is_target_new = True

    def _compare_travel(self, stamp: float) -> None:
        travel = self._target - self._target_origin
        is_lateral = np.linalg.norm(travel[:2]) >= MIN_TRAVEL
        is_overdue = np.linalg.norm(travel) >= MIN_TRAVEL and abs(stamp - self._travel_stamp) > RESPONSE_TIMEOUT
        if is_lateral or is_overdue:
            displacements = self._positions - self._travel_origins
            self.is_on_probe &= ~(np.linalg.norm(displacements, axis=1) < MISMATCH_RATIO * MIN_TRAVEL)
            if is_lateral:
                self.is_on_probe |= _match_displacement(displacements[:, :2], travel[:2])
        elif np.isfinite(travel).all():
            if np.linalg.norm(travel) < MIN_TRAVEL:
                self._travel_stamp = stamp
            return
        self._travel_origins = self._positions
        self._target_origin = self._target
        self._travel_stamp = stamp


def _take_rows(positions: Array, rows: Array) -> Array:
    """Return `positions[rows]`, with NaN for a row of -1."""
    return np.vstack([positions, np.full(3, np.nan)])[rows]


def _match_displacement(displacements: Array, expected: Array) -> Array:
    return np.linalg.norm(displacements - expected, axis=1) < MISMATCH_RATIO * np.linalg.norm(expected)
