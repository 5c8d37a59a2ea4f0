"""Keyframes: the images on which points were queried, kept to relocalize points and to resample query templates.

A background task registers each keyframe to the current image a few times a second, which predicts the positions of
its lost points. When the view has rotated or zoomed, the task also warps the keyframe to match and encodes it again.
"""

from collections.abc import Callable, Generator, Sequence
from functools import partial, reduce
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array
from stir_tracking.tracking.tether.arrays import compute_norms, to_numpy
from stir_tracking.tracking.tether.background_task import BackgroundTask
from stir_tracking.tracking.tether.engine import TrackingEngine
from stir_tracking.tracking.tether.matcher import FeaturePyramid, Matcher
from stir_tracking.tracking.tether.motion_field import MotionField, propagate_positions
from stir_tracking.tracking.tether.registration import (
    CELL_SIZE,
    Registration,
    WarpedKeyframe,
    is_plausible_pose,
    register_keyframe,
    transform_points,
)
from stir_tracking.tracking.tether.result import EngineResult, PointReports

MAX_KEYFRAME_COUNT = 12
REGISTRATION_PERIOD = 0.11  # seconds
MAX_DISTORTION = 0.12  # a rotation of 5 degrees, or a zoom of 8%
WARP_PADDING = 2 * CELL_SIZE  # keeps a template at the image edge complete
SEARCH_ANGLE_STEP = 45  # degrees
NO_KEYFRAME = 0


class KeyframeUpdate(NamedTuple):
    registration: Registration | None
    """To the image of one period ago."""
    warped: WarpedKeyframe | None
    """A new source of query templates."""


class Keyframe:
    """A pose is a 3x3 affine map from this keyframe to the current image. `fields` are those since the keyframe."""

    def __init__(
        self, matcher: Matcher, pyramid: FeaturePyramid, fields: Sequence[MotionField], is_stereo: bool
    ) -> None:
        self._matcher = matcher
        self._is_stereo = is_stereo
        self._image = to_numpy(pyramid.image)
        self._size = pyramid.size
        self._task: BackgroundTask[KeyframeUpdate] | None = None
        # Since the task started.
        self._fields: list[MotionField] = []
        self._elapsed = 0.0
        self._has_scene_cut = False
        # Only the background task changes these.
        self._warps = [WarpedKeyframe(pyramid.create_snapshot(), np.eye(3), pyramid.size)]
        self._pose = _compose_fields(fields)
        self._template_pose = np.eye(3)
        self._search_angle_index = 0
        self._is_lost = False

    def advance_frame(
        self,
        pyramid: FeaturePyramid,
        result: EngineResult,
        elapsed: float,
        apply_update: Callable[[KeyframeUpdate, list[MotionField]], None],
    ) -> None:
        """Call `apply_update` once a period. It waits for the task, so that results do not depend on thread timing."""
        self._fields.append(result.field)
        self._elapsed += elapsed
        self._has_scene_cut |= result.is_scene_cut
        if self._elapsed < REGISTRATION_PERIOD:
            return
        if self._task:
            apply_update(self._task.wait_for_result(), self._fields)
        steps = self._compute_update(pyramid.create_snapshot(), self._fields, self._has_scene_cut)
        self._task = BackgroundTask(self._matcher.executor, steps)
        self._matcher.schedule_task(self._task, self._is_stereo)
        self._fields = []
        self._elapsed = 0.0
        self._has_scene_cut = False

    def _compute_update(
        self, current: FeaturePyramid, fields: list[MotionField], has_scene_cut: bool
    ) -> Generator[KeyframeUpdate | None, None, None]:
        recent_motion = _compose_fields(fields)
        if not self._is_lost:
            self._pose = recent_motion @ self._pose
        self._is_lost = self._is_lost or has_scene_cut or not is_plausible_pose(self._pose)
        registration = register_keyframe(self._matcher, self._warps, current)
        if not registration and self._is_lost:
            # The endoscope may have rolled while it faced elsewhere.
            self._search_angle_index = self._search_angle_index % (360 // SEARCH_ANGLE_STEP - 1) + 1
            centre = self._size[0] / 2, self._size[1] / 2
            rotation = cv2.getRotationMatrix2D(centre, self._search_angle_index * SEARCH_ANGLE_STEP, 1)
            rotated = yield from self._encode_warped(np.vstack([rotation, [0, 0, 1]]))
            registration = register_keyframe(self._matcher, [rotated], current)
        if registration:
            self._pose = registration.pose
            self._is_lost = False

        next_pose = recent_motion @ self._pose  # the templates come into use one period from now
        warped = None
        if not self._is_lost and self._needs_new_warp(next_pose):
            warped = yield from self._encode_warped(next_pose)
            self._template_pose = next_pose
            self._warps[:-1] = [warped]
        yield KeyframeUpdate(registration, warped)

    def _needs_new_warp(self, pose: Array) -> bool:
        """True after a rotation or zoom, and after a pan to points that the previous warp did not cover."""
        change = pose @ np.linalg.inv(self._template_pose)
        centre = np.array(self._size) / 2
        has_panned = compute_norms(transform_points(change, centre) - centre) > 1.5 * CELL_SIZE
        is_distorted = _compute_distortion(pose) > MAX_DISTORTION
        return _compute_distortion(change) > MAX_DISTORTION or (is_distorted and has_panned)

    def _encode_warped(self, pose: Array) -> Generator[None, None, WarpedKeyframe]:
        size = self._size[0] + 2 * WARP_PADDING, self._size[1] + 2 * WARP_PADDING
        warp = pose.copy()
        warp[:2, 2] += WARP_PADDING
        image = cv2.warpAffine(self._image, warp[:2], size, borderMode=cv2.BORDER_REPLICATE)
        (pyramid,) = self._matcher.create_pyramids(size, 1)
        yield None
        self._matcher.encode_images([pyramid], [image])
        return WarpedKeyframe(pyramid, warp, self._size)


class KeyframeStore:
    """Each point's keyframe and its position there. Keyframes have separate timers, so points stay independent."""

    def __init__(self, engine: TrackingEngine) -> None:
        self._engine = engine
        self.clear()

    def clear(self) -> None:
        self._keyframes: dict[int, Keyframe] = {}
        self._keys = np.empty(0, int)
        self._positions = np.empty((0, 2))

    def add_keyframe(self, pyramid: FeaturePyramid, fields: list[MotionField], reports: PointReports) -> int:
        """Return the new keyframe's key. A full store evicts the keyframe with the fewest points.

        Those of its points that are measured in `reports` move to the new keyframe, if that is the current frame.
        """
        key = max(self._keys, default=NO_KEYFRAME) + 1
        if len(self._keyframes) == MAX_KEYFRAME_COUNT:
            evicted_key = min(reversed(self._keyframes), key=lambda candidate: (self._keys == candidate).sum())
            is_transferred = (self._keys == evicted_key) & reports.is_measured & (not fields)
            self._keys[is_transferred] = key
            self._positions[is_transferred] = reports.position[is_transferred]
            del self._keyframes[evicted_key]
        self._keyframes[key] = Keyframe(self._engine.matcher, pyramid, fields, self._engine.stereo is not None)
        return key

    def add_points(self, key: int, positions: Array) -> None:
        """Append points at `positions` (N, 2) of keyframe `key`, which may be `NO_KEYFRAME`."""
        self._keys = np.concatenate([self._keys, np.full(len(positions), key)])
        self._positions = np.concatenate([self._positions, positions])

    def select_points(self, indices: Array) -> None:
        self._keys = self._keys[indices]
        self._positions = self._positions[indices]
        self._keyframes = {key: keyframe for key, keyframe in self._keyframes.items() if key in self._keys}

    def advance_frame(self, result: EngineResult, elapsed: float) -> None:
        for key, keyframe in self._keyframes.items():
            keyframe.advance_frame(self._engine.left, result, elapsed, partial(self._apply_update, key, result))

    def _apply_update(self, key: int, result: EngineResult, update: KeyframeUpdate, fields: list[MotionField]) -> None:
        buffers = self._engine.buffers
        is_member = self._keys == key
        if update.registration:
            if len(unmeasured := np.flatnonzero(is_member & ~result.reports.is_measured)):
                positions, tolerances = update.registration.map_points(self._positions[unmeasured])
                buffers.relocalize_points(unmeasured, propagate_positions(positions, fields), tolerances)
            measured = np.flatnonzero(is_member & result.reports.is_measured)
            predicted = transform_points(_compose_fields(fields) @ update.registration.pose, self._positions[measured])
            buffers.set_keyframe_distances(measured, compute_norms(predicted - result.reports.position[measured]))
        if warped := update.warped:
            positions = transform_points(warped.warp, self._positions)
            is_inside = ((positions > CELL_SIZE) & (positions < np.array(warped.pyramid.size) - CELL_SIZE)).all(1)
            buffers.resample_query_templates(warped.pyramid, positions, is_member & is_inside)


def _compose_fields(fields: Sequence[MotionField]) -> Array:
    """Return the 3x3 similarity of successive frames' `fields`."""
    return reduce(np.matmul, (field.fit_similarity() for field in reversed(fields)), np.eye(3))


def _compute_distortion(pose: Array) -> float:
    return float(np.linalg.norm(pose[:2, :2] - np.eye(2)))
