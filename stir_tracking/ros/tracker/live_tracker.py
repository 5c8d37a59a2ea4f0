"""A `Tracker` and its regions, on a camera whose image size, clock or calibration may change."""

import math
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame, describe_discontinuity
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.regions import Region, RegionMeasurement
from stir_tracking.ros.base.diagnostics import WARN, DiagnosticProblem, DiagnosticsPublisher
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.tracks import Tracks, select_rows

EPOCH_WARNING_DURATION = 10.0  # seconds
REJECTED_ID = -1


class LiveTracker:
    """Not thread-safe: only the node's worker thread calls the methods."""

    def __init__(self, tracker: Tracker, diagnostics: DiagnosticsPublisher) -> None:
        self.tracker = tracker
        self.epoch_cause = "the node started"
        self.dropped_point_count = 0
        self.compute_times: deque[float] = deque(maxlen=100)
        self._diagnostics = diagnostics
        self._regions: dict[str, Region] = {}

    def update(self, frame: Frame, camera: StereoCamera | None) -> Tracks:
        """Track `frame`, in a new epoch if the size or the calibration has changed or the stamp has decreased."""
        tracker = self.tracker
        previous = tracker.tracks
        discontinuity = describe_discontinuity(frame.stamp - previous.stamp, previous.image_size, frame.size)
        if discontinuity and not math.isnan(previous.stamp):
            self.reset(discontinuity)
        elif tracker.camera is not None and camera != tracker.camera:
            self.reset("the calibration changed")
        if len(tracker.tracks):
            tracker.recalibrate(camera)  # the first calibration invalidates no 3D position, so the points are kept
        tracker.camera = camera
        start_time = time.perf_counter()
        tracks = tracker.update(frame)
        self.compute_times.append(time.perf_counter() - start_time)
        return tracks

    def reset(self, cause: str) -> int:
        """Drop all points, report `cause`, and return the new epoch."""
        point_count = len(self.tracker.tracks)
        self.tracker.reset()
        self.epoch_cause = cause
        self.dropped_point_count += point_count
        if point_count:
            noun = "point" if point_count == 1 else "points"
            message = f"a new epoch dropped {point_count} {noun}, because {cause}: add them again"
            self._diagnostics.clear_transient("epoch")  # so that every reset is logged
            self._diagnostics.report_transient("epoch", DiagnosticProblem(WARN, message), EPOCH_WARNING_DURATION)
        return self.tracker.tracks.epoch

    def add_points(self, pixels: Array, stamp: float | None) -> tuple[list[int], list[str], int]:
        """Return an id (or REJECTED_ID) and a rejection reason (or "") per row of `pixels`, and the epoch."""
        reasons = self.tracker.refusals(pixels, stamp)
        is_accepted = np.array([not reason for reason in reasons], bool)
        ids = np.full(len(pixels), REJECTED_ID)
        try:
            ids[is_accepted] = self.tracker.add(pixels[is_accepted], stamp)
        except StirError as error:
            reasons = [reason or str(error) for reason in reasons]
        if first_reason := next(filter(None, reasons), None):
            self._diagnostics.report_transient("point", DiagnosticProblem(WARN, f"rejected a point: {first_reason}"))
        return ids.tolist(), reasons, self.tracker.tracks.epoch

    def add_clicked_points(self, pixels: Array, stamp: float) -> None:
        """Ignores a `stamp` after the last frame's, because some viewers stamp clicks with their own clock."""
        self.add_points(pixels, stamp if 0 < stamp <= self.tracker.tracks.stamp else None)

    def remove_points(self, ids: Sequence[int]) -> list[str]:
        """Return a rejection reason (or "") per id."""
        existing_ids = set(self.tracker.tracks.ids.tolist())
        self.tracker.remove(existing_ids.intersection(ids))
        return ["" if point_id in existing_ids else f"no point has the id {point_id}" for point_id in ids]

    def add_region(self, name: str, outline: Array, stamp: float | None) -> list[int]:
        """Start tracking the polygon `outline`, (n, 2) in pixels, and return the ids of its seed points."""
        tracker = self.tracker
        if name in self._prune_regions():
            raise StirError(f"the region {name} already exists: remove it, or choose another name")
        if np.isnan(tracker.tracks.stamp):
            raise StirError("no frame has been tracked yet: add regions after the first frame")
        region = Region(name, outline, tracker.tracks.image_size)
        try:
            ids = tracker.add(region.seeds, stamp)
        except StirError as error:
            raise StirError(f"the region {name} needs {len(region.seeds)} points, but {error}") from None
        region.begin(tracker.tracks, ids, stamp)
        self._regions[name] = region
        return ids

    def remove_region(self, name: str) -> None:
        if name not in self._prune_regions():
            raise StirError(f"no region has the name {name}: it was removed, or belongs to an earlier epoch")
        self.tracker.remove(np.intersect1d(self._regions.pop(name).ids, self.tracker.tracks.ids).tolist())

    def measure_regions(self) -> list[tuple[RegionMeasurement, Array]]:
        """Return the measurement and the seed point ids of every region."""
        return [(region.measure(self.tracker.tracks), region.ids) for region in self._prune_regions().values()]

    def get_standalone_points(self) -> Tracks:
        """Return the tracks of the points that belong to no region."""
        tracks = self.tracker.tracks
        if not self._regions:
            return tracks
        seed_ids = np.concatenate([region.ids for region in self._regions.values()])
        return select_rows(tracks, ~np.isin(tracks.ids, seed_ids))

    def _prune_regions(self) -> dict[str, Region]:
        """Drop the regions that have no point left, as after a reset, and return the others."""
        ids = self.tracker.tracks.ids
        self._regions = {name: region for name, region in self._regions.items() if np.isin(region.ids, ids).any()}
        return self._regions
