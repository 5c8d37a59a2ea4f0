"""A region's displacement in the image: which points are on its tissue, and the field fitted to them."""

from typing import NamedTuple

import numpy as np

from stir_tracking.auxiliary_points import PointHost
from stir_tracking.frames import Array
from stir_tracking.regions.appearance import detect_atypical_colour
from stir_tracking.regions.control_points import ControlPoints, PointObservations, select_fields
from stir_tracking.regions.gaussian_process import (
    OUTLIER_SIGMAS,
    FieldFit,
    FieldSamples,
    FitState,
    GaussianProcessField,
    find_nearest_state,
)
from stir_tracking.regions.interpolation import interpolate_motion
from stir_tracking.regions.segmentation import Segmentation, SegmentationInput, segment_points
from stir_tracking.tracks import MEASURED, PREDICTED, Tracks

STRAIN_LIMITS = (0.1, 0.4)  # between neighbours, beyond the region's own strain
MAX_DEPTH_SLOPE = 1.5  # between neighbours, beyond the region's own tilt
DRAG_DURATION = 0.2  # seconds before an occluder's detection in which a point at its edge may have been dragged
MIN_SOURCE_COUNT = 4
CONTEXT_PRIORITY = 0.003  # of a context point, as a fraction of the region
MAX_SCATTER = 0.2  # of the region's radius
STRAIN_RATE = 0.15  # of hidden tissue, per second
MAX_MEASURED_ERROR = 0.0125  # of the image's longer side: the standard deviation that anchors or an occluder may add


class ImageEstimate(NamedTuple):
    """One frame. Arrays are by slot."""

    points: PointObservations
    fit: FieldFit
    depth_segmentation: Segmentation
    is_ambiguous: bool
    """The points are visible, but may be on other tissue than was outlined, or on an occluder."""


class ImageModel:
    def __init__(self, field: GaussianProcessField, points: ControlPoints, weights: Array, stamp: float) -> None:
        """`weights` is the fraction of the region that each slot represents."""
        self._field = field
        self._points = points
        self._image_width = max(points.image_size)
        self._slots = slice(len(weights))
        self._weights = np.pad(weights + 1e-9, (0, len(points.positions) - len(weights)))
        zeros = np.zeros(len(weights))
        self._initial_state = FitState(stamp, 0 * points.seeds, 1.0, zeros, zeros, 0 * points.seeds)
        self._states: list[FitState] = []  # of the first and of the latest fit
        self._was_atypical = np.zeros_like(points.is_excluded)  # by row, on the first frame
        self._is_off_surface = np.zeros_like(points.is_excluded)

    def update(self, tracks: Tracks, host: PointHost | None) -> ImageEstimate:
        """Fit one frame, and maintain the auxiliary points if there is a `host`."""
        control = self._points
        slots = self._slots
        previous = find_nearest_state(self._states, tracks.stamp) or self._initial_state
        self._retract_depth_checks(tracks)
        observations = control.observe(tracks, host)
        rows = control.select_rows(observations)
        points = select_fields(observations, rows)
        is_mature = control.get_maturities(rows) == 1
        inputs = self._build_inputs(observations, rows, None if host is None else host.left_image, previous)
        depth = self._segment_depth(tracks, points, inputs, rows)

        anchor_factor = control.get_anchor_factor(rows)
        anchor_sigmas = np.pad(np.linalg.norm(anchor_factor, axis=1), (0, len(rows) - slots.stop))
        is_measured = (points.states == MEASURED) & ~control.is_excluded[rows]
        displacements = np.where(is_measured[:, None], points.pixels - control.positions, np.nan)
        sigmas = np.sqrt(points.pixel_variances)
        motion = segment_points(inputs, displacements, sigmas, anchor_sigmas, STRAIN_LIMITS, is_mature)
        shift, is_inconsistent = self._predict_shift(points, motion, rows, previous)
        if is_inconsistent.any():  # they may have linked an occluder to the tissue
            displacements[is_inconsistent] = np.nan
            motion = segment_points(inputs, displacements, sigmas, anchor_sigmas, STRAIN_LIMITS, is_mature)
        # A point that was initialized on an instrument stays on it. One that an instrument drags may return.
        control.is_excluded[rows] |= motion.is_instrument & self._was_atypical[rows]
        control.was_enclosed[rows] = (control.was_enclosed[rows] | motion.is_enclosed) & (motion.pieces < 0)
        displacements[~motion.is_tissue] = np.nan
        control.last_pixels = np.where((observations.states == MEASURED)[:, None], observations.pixels, np.nan)
        previous = previous._replace(values=previous.values + shift)
        was_measured = previous.hidden_durations + previous.outage_durations == 0
        if (motion.is_occluder[slots] & was_measured & is_mature[slots]).any():
            previous = self._undo_drag(previous, np.where(motion.pieces[:, None] >= 0, displacements, np.nan))
        bias_factor = np.column_stack([anchor_factor, motion.bias[slots]])
        samples = FieldSamples(
            displacements[slots],
            points.pixel_variances[slots],
            motion.pieces[slots],
            motion.roughness,
            bias_factor,
            anchor_sigmas[slots] ** 2,
        )
        fit = self._field.fit(samples, tracks.stamp, previous, STRAIN_RATE * self._field.radius)
        self._states = [*self._states[:1], fit.state]

        bias_variances = (fit.point_covariance_factor[:, : bias_factor.shape[1]] ** 2).sum(1)
        bias_sigma = np.sqrt((self._weights[slots] * fit.is_inlier) @ bias_variances)
        is_ambiguous = motion.is_ambiguous or depth.is_ambiguous or bias_sigma > MAX_MEASURED_ERROR * self._image_width
        if host is not None and control.is_removed(tracks):
            control.release(host)
        elif host is not None and not (motion.is_ambiguous or tracks.frozen):
            is_reference = motion.is_tissue & is_mature & (self._was_atypical[rows] | ~inputs.is_atypical)
            control.replenish(host, observations, rows, is_reference, fit, abs(tracks.stamp - previous.stamp))
        # A slot whose replacement is rejected is in its seed's state.
        uses_seed = ~fit.is_inlier & (observations.states[slots] == PREDICTED)
        slot_points = select_fields(observations, np.where(uses_seed, np.arange(slots.stop), rows[slots]))
        return ImageEstimate(slot_points, fit, select_fields(depth, slots), bool(is_ambiguous))

    def _build_inputs(
        self, observations: PointObservations, rows: Array, image: Array | None, previous: FitState
    ) -> SegmentationInput:
        control = self._points
        is_atypical = None if image is None else detect_atypical_colour(image, observations.pixels)
        if is_atypical is not None and not self._states:
            self._was_atypical = is_atypical & np.isfinite(observations.pixels).all(1)
        was_enclosed = control.was_enclosed[rows]
        slot_priorities = self._weights * control.get_maturities(rows) ** 4
        return SegmentationInput(
            positions=control.positions,
            spacings=control.spacings,
            weights=self._weights,
            priorities=np.where(self._weights > 0, slot_priorities, CONTEXT_PRIORITY * ~was_enclosed),
            is_atypical=np.zeros(len(rows), bool) if is_atypical is None else is_atypical[rows],
            has_colour=is_atypical is not None,
            has_separated=np.ptp(previous.jumps, axis=0).max() > STRAIN_LIMITS[0] * control.spacings[0],
            was_enclosed=was_enclosed,
        )

    def _segment_depth(
        self, tracks: Tracks, points: PointObservations, inputs: SegmentationInput, rows: Array
    ) -> Segmentation:
        """A point whose first depth lies beyond a discontinuity is on another surface, and is excluded."""
        control = self._points
        has_depth = (points.states_3d == MEASURED) & np.isfinite(points.inverse_depths) & (not tracks.stereo_fault)
        median_inverse_depth = float(np.median(points.inverse_depths[has_depth])) if has_depth.any() else 0.0
        slope = MAX_DEPTH_SLOPE * median_inverse_depth / self._image_width
        values = np.where(has_depth, points.inverse_depths, np.nan)[:, None]
        sigmas = np.sqrt(points.inverse_depth_variances)
        is_new = np.isnan(control.depth_check_stamps[rows])
        depth = segment_points(inputs, values, sigmas, np.zeros(len(rows)), (slope, slope), ~is_new, is_depth=True)
        if not depth.is_ambiguous and self._weights[has_depth].sum() >= 0.5:
            checked_rows = rows[has_depth & is_new]
            control.depth_check_stamps[checked_rows] = tracks.stamp
            self._is_off_surface[checked_rows] = ~depth.is_tissue[has_depth & is_new]
            control.is_excluded[checked_rows] |= self._is_off_surface[checked_rows]
        return depth

    def _retract_depth_checks(self, tracks: Tracks) -> None:
        """Undo the exclusions that are based on depth which the tracker has since retracted."""
        control = self._points
        is_retracted = abs(tracks.stamp - control.depth_check_stamps) <= abs(tracks.stamp - tracks.false_since)
        control.is_excluded[is_retracted & self._is_off_surface] = False
        control.depth_check_stamps[is_retracted] = np.nan

    def _predict_shift(
        self, points: PointObservations, motion: Segmentation, rows: Array, previous: FitState
    ) -> tuple[Array, Array]:
        """Return each slot's motion since the previous frame, and the mask of recent replacements that contradict it.

        It is interpolated from the mature tissue points in and around the region. Without context points, it is the
        median of the tracker's predictions, unless an instrument has scattered them.
        """
        control = self._points
        slots = self._slots
        increments = points.pixels - control.last_pixels[rows]
        is_mature = control.get_maturities(rows) == 1
        is_source = (motion.pieces >= 0) & is_mature & np.isfinite(increments).all(1)
        is_inconsistent = np.zeros(len(rows), bool)
        if is_source.sum() >= MIN_SOURCE_COUNT:
            shifts, sigmas = interpolate_motion(
                control.positions[is_source], increments[is_source], control.seeds, self._image_width
            )
            errors = np.linalg.norm(increments[slots] - shifts, axis=1)
            max_errors = OUTLIER_SIGMAS * np.sqrt(sigmas**2 + points.pixel_variances[slots])
            is_inconsistent[slots] = ~is_mature[slots] & (errors > max_errors)
            if is_source[slots.stop :].sum() >= MIN_SOURCE_COUNT:
                return shifts, is_inconsistent
        shifts = points.pixels[slots] - control.seeds - previous.values
        is_usable = (motion.is_tissue | (points.states != MEASURED))[slots] & np.isfinite(shifts).all(1)
        if len(shifts := shifts[is_usable]):
            shift = np.median(shifts, axis=0)
            if np.quantile(np.hypot(*(shifts - shift).T), 0.75) < MAX_SCATTER * self._field.radius:
                return shift, is_inconsistent
        return np.zeros(2), is_inconsistent

    def _undo_drag(self, state: FitState, displacements: Array) -> FitState:
        """Re-estimate the slots that moved with an occluder until it was detected, from the tissue points."""
        is_tissue = np.isfinite(displacements).all(1)
        is_dragged = ~is_tissue[self._slots] & (state.hidden_durations + state.outage_durations < DRAG_DURATION)
        if is_tissue.sum() < MIN_SOURCE_COUNT:
            return state
        sources = self._points.positions[is_tissue]
        targets = self._points.seeds[is_dragged]
        values = np.where(is_tissue[self._slots, None], displacements[self._slots], state.values)
        values[is_dragged] = interpolate_motion(sources, displacements[is_tissue], targets, self._image_width)[0]
        jumps = state.jumps.copy()
        jumps[is_dragged] = np.median(jumps[~is_dragged], axis=0) if not is_dragged.all() else 0
        return state._replace(values=values, jumps=jumps)
