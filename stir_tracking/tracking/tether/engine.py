"""The steps of one frame of tether, and the initialization of points."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import DeviceArray, get_namespace, select_vectors, to_numpy
from stir_tracking.tracking.tether.disparity import DepthState, DisparityEstimator
from stir_tracking.tracking.tether.match_source import PyramidMatchSource
from stir_tracking.tracking.tether.matcher import MATCH_CONFIDENCE, PRECISE_STEP, Matcher, Matches
from stir_tracking.tracking.tether.motion_field import MotionField, SampledField, propagate_positions
from stir_tracking.tracking.tether.motion_prior import SupportFeatures, SupportHistory, compute_support_features
from stir_tracking.tracking.tether.point_update import AVERAGE, PREVIOUS, TEMPLATE_TYPES, update_points
from stir_tracking.tracking.tether.points import PointState
from stir_tracking.tracking.tether.repetition import detect_repetition
from stir_tracking.tracking.tether.result import EngineResult, PointReports
from stir_tracking.tracking.tether.state_buffers import StateBuffers
from stir_tracking.tracking.tether.supports import SUPPORT_COUNT

MIN_ELAPSED = 1e-3  # seconds, so that two frames may have the same stamp
MOMENTUM = 0.8
INITIAL_ITERATIONS = 4
UNMATCHED_CONFIDENCE = 0.12
# A typical support's match in a static scene.
STATIC_CONFIDENCE = 0.99
STATIC_VARIANCE = 0.1


class QueryHistory(NamedTuple):
    """The frames between a past query frame and the current one."""

    fields: list[MotionField]
    elapsed: float
    has_scene_cut: bool


class TrackingEngine:
    def __init__(self, matcher: Matcher, size: Size, capacity: int) -> None:
        self.matcher = matcher
        self.buffers = StateBuffers(matcher, size, capacity)
        self.width = max(size)
        self.left, self.right, self.past = matcher.create_pyramids(size, 3)
        self.stereo: DisparityEstimator | None = None

    def advance_frame(
        self,
        images: Sequence[DeviceArray],
        elapsed: DeviceArray,
        point_count: int,
        send_result: Callable[[list[DeviceArray]], None],
    ) -> None:
        """Track the supports and the first `point_count` points into `images`: the left view, and perhaps the right.

        `send_result` receives the arrays of an `EngineResult` as soon as they are final.
        """
        xp = get_namespace(elapsed)
        pyramid, buffers = self.left, self.buffers
        slots = slice(SUPPORT_COUNT + point_count)
        point_slots = slice(SUPPORT_COUNT, slots.stop)
        supports = copy(buffers.supports)
        points = buffers.points[:point_count]
        depths = buffers.depths[slots]
        elapsed = elapsed.clip(min=MIN_ELAPSED)
        has_right = len(images) == 2
        self.matcher.encode_images([pyramid, self.right], images)

        # Match the supports from the positions that their velocities predict, and fit the motion field to them.
        starts = supports.position + MOMENTUM * elapsed * supports.velocity
        flow = pyramid.match_templates(buffers.get_templates(slice(SUPPORT_COUNT)), starts, supports.is_active)
        is_same_scene = supports.is_same_scene(flow)
        is_matched = (flow.confidences > MATCH_CONFIDENCE) & is_same_scene
        field = supports.fit_field(flow, is_matched, self.width)
        field_motion = field.compute_motion(field.positions)
        is_degraded = supports.update_motion(flow, is_matched, field_motion, elapsed)
        residuals = (field.displacements - field_motion) * supports.is_continuous[:, None]
        features = self._describe_supports(
            buffers.support_history, field.positions, flow, residuals, supports.is_continuous
        )
        is_reinitialized = supports.reinitialize_expired(pyramid, buffers.grid_positions)
        is_scene_cut = is_reinitialized.any() & ~is_same_scene

        # Update and report the points.
        points.has_lost_scene = points.has_lost_scene | ~is_same_scene
        average_rates = self._update_points(points, point_slots, features, field, elapsed) if point_count else None
        if not self.stereo:
            send_result(EngineResult.pack_arrays(supports, points, depths, field, is_scene_cut))

        # Resample templates. Only stereo matching needs a support's previous-frame template.
        never = is_degraded & False
        write_mask = xp.stack([is_degraded | is_reinitialized, never, supports.is_visible & has_right], 1)
        pyramid.sample_templates(buffers.table[:SUPPORT_COUNT], supports.position, write_mask)
        if point_count:
            self._update_templates(point_slots, points.position, average_rates)

        if self.stereo:
            positions = xp.concatenate([supports.position, points.position])
            is_new = xp.concatenate([is_reinitialized, points.is_measured & False])
            depths.replace_where(is_new, DepthState.create(positions))
            previous_depths = copy(depths)
            is_visible = xp.concatenate([supports.is_visible, points.is_measured])
            if has_right:
                self.stereo.measure_depths(depths, buffers.get_templates(slots, PREVIOUS), positions, is_visible)
            else:
                depths.is_measured = is_visible & False
                depths.row_error = depths.row_error * 0 - 1
            self.stereo.propagate_depths(depths, previous_depths, SampledField(field, positions), elapsed)
            send_result(EngineResult.pack_arrays(supports, points, depths, field, is_scene_cut))
            buffers.depths[slots] = depths
        history = buffers.support_history
        history[:] = history.advance_frame(supports.velocity * elapsed, residuals, supports.is_continuous)
        buffers.supports[:] = supports
        buffers.points[:point_count] = points

    def initialize_points(
        self, first_index: int, queries: Array, history: QueryHistory | None, has_right: bool
    ) -> PointReports:
        """Start points from `first_index` on at `queries` (N, 2): in `left` or, with a `history`, in `past`."""
        buffers = self.buffers
        pyramid = self.past if history else self.left
        slots = slice(SUPPORT_COUNT + first_index, SUPPORT_COUNT + first_index + len(queries))
        positions = buffers.upload(queries)
        write_mask = buffers.upload(np.ones((len(queries), len(TEMPLATE_TYPES)), bool))
        pyramid.sample_templates(buffers.table[slots], positions, write_mask)
        points = PointState.from_queries(positions, pyramid.sample_colours(positions), pyramid.is_textured(positions))
        points.is_matchable &= ~buffers.upload(detect_repetition(to_numpy(pyramid.image), queries))
        if history:
            self._track_to_present(points, slots, buffers.upload(propagate_positions(queries, history.fields)), history)
        depths = DepthState.create(positions)
        if self.stereo and has_right:
            is_visible = points.is_measured & points.is_matchable
            templates = buffers.get_templates(slots, PREVIOUS)
            self.stereo.measure_depths(depths, templates, points.position, is_visible, INITIAL_ITERATIONS)
        buffers.points[first_index : first_index + len(queries)] = points
        buffers.depths[slots] = depths
        return PointReports.from_arrays(PointReports.pack_arrays(points, depths))

    def _describe_supports(
        self,
        history: SupportHistory,
        positions: DeviceArray,
        flow: Matches,
        residuals: DeviceArray,
        is_matched: DeviceArray,
    ) -> SupportFeatures:
        """Describe the supports that `flow` moved from `positions`. Those outside `is_matched` get a negative logit."""
        xp = get_namespace(positions)
        confidences = xp.where(is_matched, flow.confidences, flow.confidences.clip(max=UNMATCHED_CONFIDENCE))
        logits = xp.log((confidences + 1e-5) / (1 + 1e-5 - confidences))
        log_errors = xp.log(flow.variances) / 2
        colours = self.left.sample_colours(flow.positions)
        motions = flow.positions - positions
        return compute_support_features(
            history, positions, motions, residuals, logits, log_errors, flow.last_offsets, colours
        )

    def _update_points(
        self, points: PointState, slots: slice, supports: SupportFeatures, field: MotionField, elapsed: DeviceArray
    ) -> DeviceArray:
        """Advance `points` in place. Return the rates for `_update_templates`."""
        reader = PyramidMatchSource(self.left, self.buffers.get_templates(slots))
        update = update_points(points, supports, reader, self.matcher.run_module, may_skip=True)
        points.apply_update(update, self.left, field, elapsed)
        return update.average_rates

    def _update_templates(self, slots: slice, positions: DeviceArray, average_rates: DeviceArray) -> None:
        never = average_rates < 0
        write_mask = get_namespace(never).stack([never, never, ~never], 1)
        self.left.sample_templates(self.buffers.table[slots], positions, write_mask)
        self.left.blend_templates(self.buffers.table[slots], AVERAGE, PREVIOUS, average_rates)

    def _track_to_present(
        self, points: PointState, slots: slice, propagated: DeviceArray, history: QueryHistory
    ) -> None:
        """Match from the `propagated` positions and update as in a static scene, instead of replaying the frames."""
        buffers = self.buffers
        queries = buffers.get_templates(slots)
        matches = self.left.match_templates(queries, propagated, points.is_matchable, INITIAL_ITERATIONS, PRECISE_STEP)
        is_found = matches.confidences > MATCH_CONFIDENCE
        points.position = select_vectors(is_found, matches.positions, propagated)
        points.reported = points.tissue_position = propagated
        points.is_measured = points.is_measured & False
        points.has_lost_scene = points.has_lost_scene | history.has_scene_cut

        positions = buffers.supports.position
        zeros = positions * 0
        static_flow = Matches(positions, zeros[:, 0] + STATIC_VARIANCE, zeros[:, 0] + STATIC_CONFIDENCE, zeros)
        is_matched = buffers.supports.is_visible & (not history.has_scene_cut)
        supports = self._describe_supports(SupportHistory.create(positions), positions, static_flow, zeros, is_matched)
        elapsed = buffers.upload(max(history.elapsed, MIN_ELAPSED))
        field = MotionField(positions, zeros, is_matched * 1.0, self.width)
        average_rates = self._update_points(points, slots, supports, field, elapsed)
        self._update_templates(slots, points.position, average_rates)
        points.velocity = points.residual_velocity = points.velocity * 0
