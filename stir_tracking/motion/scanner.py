"""Moves a target along a path that is attached to the tissue, or reports why there is no safe target."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.interpolate import RBFInterpolator

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.geometry.poses import MAX_STEP_DURATION, MotionLimits, Pose
from stir_tracking.motion.predictor import is_valid_covariance
from stir_tracking.motion.scanning.height_map import compute_cone_distances, compute_lifts
from stir_tracking.motion.scanning.obstacles import NO_OBSTACLES, ObstacleMap, Obstacles
from stir_tracking.motion.scanning.paths import ScanPath, compute_convex_hull, create_closed_path, create_raster_path
from stir_tracking.motion.scanning.plausibility import MotionValidator
from stir_tracking.motion.scanning.surface import Patch, PatchObservation, Status, Surface, SurfaceFitError
from stir_tracking.motion.settings import ScanSettings
from stir_tracking.tracks import LOST, Prediction

# Lengths are in metres.
MAX_POINT_COUNT = 256
MAX_STANDOFF = 0.1
MAX_SPACING = 0.1
DEFAULT_STANDOFF = 0.01  # the default; a hand-eye registration can have an error of several millimetres
STANDOFF_TOLERANCE = 0.001  # the documented bound is 2 mm, of which the remainder is for the surface's error
MAX_SURFACE_SIGMA = 0.0015
MAX_TARGET_LAG = 0.001  # progress along the path pauses while the target is further from its goal
MAX_LIFT_ITERATIONS = 8
MAX_OBSTACLE_LIFT = 0.025
PROBE_TEST_LIFT = 0.01  # a target that lags above this lift pauses, which tests whether the obstacle moves with it
VISIBILITY_TIMEOUT = 0.1  # seconds before the last image in which a point must have been measured to be visible
CONTINUITY_TIMEOUT = 0.2  # seconds without a target, after which the motion limits do not apply to the next one
AREA_SMOOTHING = 0.01  # of the map from pixels to patch coordinates, against depth noise


class Step(NamedTuple):
    """The result of `Scanner.step`. `surface`, `pose` and `target` are None unless the status is OK."""

    status: Status
    reason: str = ""
    surface: Surface | None = None
    pose: Pose | None = None
    """The tangent frame at the patch's centre."""
    target: Pose | None = None


class Area(NamedTuple):
    """An outline (n, 2) among a scan's points, in pixels of one image."""

    outline: Array
    pixels: Array
    """The pixels of the scan's `ids` in that image, in the same order."""


@dataclass
class Scan:
    """A running scan. Units are metres and seconds."""

    epoch: int
    ids: Array
    patch: Patch
    path: ScanPath
    standoff: float
    speed: float
    validator: MotionValidator
    obstacle_map: ObstacleMap
    travelled: float = 0.0

    @property
    def progress(self) -> float:
        return self.travelled / self.path.length if self.path.length else 1.0


class Scanner:
    """Keywords are the fields of `ScanSettings`."""

    def __init__(self, **settings: Any) -> None:
        self.settings = ScanSettings.from_keywords(settings)
        self.scan: Scan | None = None
        self._last_scan: Scan | None = None
        self._last_target: Pose | None = None
        self._last_target_stamp = np.nan
        self._idle_step: Step
        self.stop()

    def start(
        self,
        points: Prediction,
        ids: Sequence[int] = (),
        standoff: float = DEFAULT_STANDOFF,
        speed: float = 0.0,
        through: Sequence[int] = (),
        spacing: float = 0.0,
        now: float | None = None,
        area: Area | None = None,
    ) -> Scan:
        """Fit the surface to `ids` (default: all points), and plan a path `through` point ids (default: `ids`).

        With a `spacing`, the path is a raster over those points' convex hull. With an `area`, it is a raster inside
        that outline, or without a `spacing` the outline itself. Units are metres and seconds. On an error, a running
        scan continues.
        """
        _check_range("standoff", standoff, MAX_STANDOFF, "metres")
        _check_range("speed", speed, self.settings.max_speed, "metres per second")
        _check_range("spacing", spacing, MAX_SPACING, "metres")
        try:
            self._check_image_age(points, now)
            if not len(points):
                raise SurfaceFitError(Status.TOO_FEW_POINTS, "too few points: add some, and again after each new epoch")
            point_ids = list(ids) or points.ids.tolist()
            scan_ids, patch, surface, path = _plan_scan(points, point_ids, list(through), spacing, area)
        except SurfaceFitError as error:
            if self._idle_step.status != Status.NEW_EPOCH or len(points):
                self._idle_step = Step(error.status, str(error))
            raise
        rows = points.rows_of(scan_ids)
        extrapolation = _compute_extrapolation(points, rows[surface.inliers])
        validator = MotionValidator(surface, points.pixels[rows], extrapolation, points.image_stamp)
        obstacle_map = ObstacleMap(self._locate_known_obstacles(points), surface)
        self.scan = Scan(points.epoch, scan_ids, patch, path, standoff, speed, validator, obstacle_map)
        self._last_scan = self.scan
        return self.scan

    def stop(self, status: Status = Status.IDLE, reason: str = "no scan has been started") -> None:
        """End the scan. `step` then reports `status` and `reason`."""
        self.scan = None
        self._idle_step = Step(status, reason)

    def change_frame(self) -> None:
        """Declare that the points are now in another frame, which invalidates the patch and the last target."""
        self._last_target = None
        self._last_scan = None
        if self.scan:
            self.stop(Status.NEW_EPOCH, "the points are now in another frame: start a new scan")

    def step(self, points: Prediction, now: float | None = None) -> Step:
        """Return the target for `points.stamp`. The image's age is evaluated at `now`, which defaults to that stamp.

        Consecutive targets satisfy the motion limits, except across a gap of more than `CONTINUITY_TIMEOUT`.
        """
        # A predictor that has received no tracks publishes epoch 0 with no points.
        if self.scan and points.epoch != self.scan.epoch and (points.epoch or len(points)):
            cause = f"the tracker began a new epoch and dropped the scan's {len(self.scan.ids)} points"
            self.stop(Status.NEW_EPOCH, f"{cause}: add them again, and start a new scan")
        if not self.scan:
            return self._idle_step
        try:
            self._check_image_age(points, now)
            return self._advance_scan(self.scan, points)
        except SurfaceFitError as error:
            if error.status == Status.NEW_EPOCH:
                self.stop(error.status, str(error))
            return Step(error.status, str(error))

    def _advance_scan(self, scan: Scan, points: Prediction) -> Step:
        surface, obstacles, depth_margin = _update_surface(scan, points)
        coordinate = scan.path.interpolate_coordinates(np.array(scan.travelled))
        if surface.compute_sigma(coordinate) > MAX_SURFACE_SIGMA:
            reason = "too few points are visible near the target: add some around it"
            raise SurfaceFitError(Status.OFF_THE_PATCH, reason)
        goal = _compute_goal(surface, coordinate, scan.standoff)
        obstacle_lift = _compute_obstacle_lift(goal.position, obstacles, surface.up, scan.standoff)
        lift = obstacle_lift + depth_margin
        goal = goal._replace(position=goal.position + lift * surface.up)

        target = goal
        elapsed = 0.0
        if self._last_target and abs(points.stamp - self._last_target_stamp) <= CONTINUITY_TIMEOUT:
            elapsed = points.stamp - self._last_target_stamp
            limits = MotionLimits(self.settings.max_speed, self.settings.max_step, self.settings.max_turn)
            target = limits.step_toward(self._last_target, goal, elapsed)
            if obstacle_lift > PROBE_TEST_LIFT and (goal.position - target.position) @ surface.up > MAX_TARGET_LAG:
                raise SurfaceFitError(Status.OFF_THE_PATCH, "a point rises with the target, and may be on the probe")
            if np.linalg.norm(target.position - goal.position) >= STANDOFF_TOLERANCE / 4:
                _check_clearance(surface, target.position - depth_margin * surface.up, scan.standoff)

        is_touching = scan.standoff < STANDOFF_TOLERANCE and not lift
        scan.obstacle_map.probe_points.record_target(surface.to_patch_frame(target.position), points.stamp, is_touching)
        self._last_target = target
        self._last_target_stamp = points.stamp
        if np.linalg.norm(goal.position - target.position) < MAX_TARGET_LAG:
            scan.travelled = min(scan.travelled + scan.speed * np.clip(elapsed, 0, MAX_STEP_DURATION), scan.path.length)
        return Step(Status.OK, "", surface, surface.compute_pose(np.zeros(2)), target)

    def _locate_known_obstacles(self, points: Prediction) -> Obstacles:
        """Return the last scan's obstacles and the accurately predicted points, as the probe may now occlude them."""
        known = NO_OBSTACLES
        if self._last_scan and self._last_scan.epoch == points.epoch:
            with suppress(SurfaceFitError):  # its patch is out of view or has changed: its obstacles have no position
                surface = Surface(self._last_scan.patch, _create_observation(points, self._last_scan.ids))
                known = _update_obstacles(self._last_scan, points, surface)
        is_accurate = (points.states_3d != LOST) & (np.trace(points.covariances, 0, 1, 2) < MAX_SURFACE_SIGMA**2)
        is_added = is_accurate & ~np.isin(points.ids, known.ids)
        return Obstacles(np.r_[known.ids, points.ids[is_added]], np.r_[known.positions, points.positions[is_added]])

    def _check_image_age(self, points: Prediction, now: float | None) -> None:
        age = (points.stamp if now is None else now) - points.image_stamp
        if np.isnan(age):
            raise SurfaceFitError(Status.STALE, "stale input: no tracks have arrived")
        if abs(age) > self.settings.timeout:
            hint = "" if 0 < age < 3600 else ": set use_sim_time, or synchronise the clocks"
            raise SurfaceFitError(Status.STALE, f"stale input: the last image is {age:.2f} s old{hint}")


def _update_surface(scan: Scan, points: Prediction) -> tuple[Surface, Obstacles, float]:
    """Return the validated surface, its obstacles, and the metres by which both may be nearer than measured."""
    observation = _create_observation(points, scan.ids)
    surface = Surface(scan.patch, observation)
    extrapolation = _compute_extrapolation(points, points.rows_of(scan.ids[surface.inliers]))
    depth_margin = scan.validator.validate(surface, observation.pixels, extrapolation, points.image_stamp)
    obstacles = _update_obstacles(scan, points, surface)
    surface.obstacle_positions = obstacles.positions
    return surface, obstacles, depth_margin


def _update_obstacles(scan: Scan, points: Prediction, surface: Surface) -> Obstacles:
    return scan.obstacle_map.update(points.ids, points.positions, _get_visible_mask(points), surface, points.stamp)


def _compute_extrapolation(points: Prediction, rows: Array) -> Array:
    """Return the mean displacement that the predictor has added to `rows` since the last image."""
    return np.nan_to_num(points.velocities[rows]).mean(0) * (points.stamp - points.image_stamp)


def _compute_obstacle_lift(position: Array, obstacles: Obstacles, up: Array, standoff: float) -> float:
    """Return the metres along `up` that give `position` its standoff from every obstacle."""
    lifts = compute_lifts(position, obstacles.positions - STANDOFF_TOLERANCE / 2 * up, up, standoff)
    lift = float(lifts.max(initial=0))
    if lift > MAX_OBSTACLE_LIFT:
        raise SurfaceFitError(
            Status.OFF_THE_PATCH,
            f"point {obstacles.ids[lifts.argmax()]} would raise the target by {lift:.3f} m, more than "
            f"{MAX_OBSTACLE_LIFT} m: remove the point if it is on an instrument",
        )
    return lift


def _compute_goal(surface: Surface, coordinate: Array, standoff: float) -> Pose:
    """Return the pose at `standoff` above `coordinate`, raised further where the sides of a concavity are nearer."""
    goal = surface.compute_pose(coordinate, standoff)
    for _ in range(MAX_LIFT_ITERATIONS):
        _, distance = surface.find_closest_point(goal.position)
        deficit = standoff - STANDOFF_TOLERANCE / 2 - distance
        if deficit <= STANDOFF_TOLERANCE / 10:
            return goal
        goal = goal._replace(position=goal.position + 1.5 * deficit * surface.up)
    raise SurfaceFitError(Status.OFF_THE_PATCH, "the tissue around the target is too concave for the `standoff`")


def _check_clearance(surface: Surface, position: Array, standoff: float) -> None:
    """Reject a target that lags its goal, if it violates the standoff or is above an uncertain part of the surface."""
    coordinate, distance = surface.find_closest_point(position)
    distance = compute_cone_distances(position, surface.obstacle_positions, surface.up).min(initial=distance)
    if distance < standoff - STANDOFF_TOLERANCE:
        reason = "the target cannot keep its standoff within `max_speed` and `max_step`"
        raise SurfaceFitError(Status.OFF_THE_PATCH, reason)
    if surface.compute_sigma(coordinate) > MAX_SURFACE_SIGMA:
        raise SurfaceFitError(Status.OFF_THE_PATCH, "the target would cross tissue on which no points are visible")


def _plan_scan(
    points: Prediction, ids: list[int], through: list[int], spacing: float, area: Area | None
) -> tuple[Array, Patch, Surface, ScanPath]:
    """Return the scan's sorted ids, their patch, its current surface, and the path."""
    scan_ids = np.unique(ids + through).astype(np.int64)
    if len(scan_ids) > MAX_POINT_COUNT:
        raise StirError(f"a scan can use at most {MAX_POINT_COUNT} points, not {len(scan_ids)}: pass fewer `ids`")
    if len(unknown_ids := np.setdiff1d(scan_ids, points.ids)):
        raise StirError(f"no point has the id {unknown_ids[0]}: it was removed, or belongs to an earlier epoch")
    observation = _create_observation(points, scan_ids)
    patch = Patch(observation)
    surface = Surface(patch, observation)
    rows = scan_ids.searchsorted(through or ids)

    if area is not None:
        if through or len(area.pixels) != len(ids) or len(area.outline) < 3:
            raise StirError("an `area` needs three or more corners and a pixel for each id, and excludes `through`")
        is_inlier = surface.inliers[rows]
        outline = _map_outline_to_patch(area.outline, area.pixels[is_inlier], patch.coordinates[rows][is_inlier])
        path = create_raster_path(outline, spacing) if spacing else create_closed_path(outline)
        return scan_ids, patch, surface, path

    coordinates = patch.coordinates[surface.inliers if spacing and not through else rows]
    if np.isnan(coordinates).any():
        raise StirError("a point of the path has never had a depth: select one that is visible in both views")
    if spacing:
        return scan_ids, patch, surface, create_raster_path(compute_convex_hull(coordinates), spacing)
    for row in rows[surface.outliers[rows]]:
        _, height = surface.find_closest_point(observation.positions[row])
        if height > STANDOFF_TOLERANCE:
            raise StirError(
                f"point {scan_ids[row]} is {height:.4f} m above the fitted surface, so the path would pass "
                "beneath it: omit it, or add points around it"
            )
    return scan_ids, patch, surface, ScanPath(coordinates)


def _map_outline_to_patch(outline: Array, pixels: Array, coordinates: Array) -> Array:
    """Return the patch coordinates of `outline`, interpolated from the `coordinates` of the surrounding `pixels`."""
    if not (np.isfinite(outline).all() and np.isfinite(pixels).all()):
        raise StirError("`area` contains NaN or infinity: pass finite pixels")
    extent = np.ptp(pixels, axis=0).max() or 1.0
    try:
        return RBFInterpolator(pixels / extent, coordinates, smoothing=AREA_SMOOTHING)(outline / extent)
    except np.linalg.LinAlgError:
        raise StirError("the pixels of `area` lie on a line: pass the pixels of the scan's points") from None


def _create_observation(points: Prediction, ids: Array) -> PatchObservation:
    """Return the rows of `ids`. A removed point, or one with an unknown covariance, counts as not visible."""
    has_covariance = is_valid_covariance(points.covariances)
    variances = np.trace(np.where(has_covariance[:, None, None], points.covariances, np.nan), 0, 1, 2).clip(0, 1)
    is_visible = _get_visible_mask(points)
    columns = points.positions, points.pixels, variances, is_visible & has_covariance, is_visible & ~has_covariance
    table = np.vstack([np.column_stack(columns), np.full(8, np.nan)])[points.rows_of(ids)]  # row -1 is the NaN row
    is_usable, is_unknown = table[:, 6:].T == 1
    if is_usable.sum() < 3 and is_unknown.any():
        reason = f"too few points: {is_unknown.sum()} of {len(ids)} have a covariance that is NaN or negative"
        raise SurfaceFitError(Status.TOO_FEW_POINTS, reason)
    return PatchObservation(table[:, :3], table[:, 3:5], table[:, 5], is_usable)


def _get_visible_mask(points: Prediction) -> Array:
    is_recent = points.image_stamp - points.last_measured_3d <= VISIBILITY_TIMEOUT
    return (points.states_3d != LOST) & is_recent & np.isfinite(points.positions).all(1)


def _check_range(name: str, value: float, limit: float, unit: str) -> None:
    if not 0 <= value <= limit:
        raise StirError(f"{name} is {value:g}: `{name}` must be 0 to {limit:g} {unit}")
