"""A region's control points: its seeds, a replacement for each seed that fails, and context points around the outline.

A seed and its replacement share a slot, which is the seed's position on the first frame. A region therefore never has
more than twice its seeds plus `MAX_CONTEXT_COUNT` points. All but the seeds are auxiliary points of the tracker.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from stir_tracking.auxiliary_points import NO_ID, PointHost
from stir_tracking.frames import Array, Size
from stir_tracking.regions.appearance import detect_atypical_colour, detect_black_border, match_colours, sample_patches
from stir_tracking.regions.gaussian_process import FieldFit
from stir_tracking.regions.polygon import build_lattice, compute_signed_distances
from stir_tracking.tracks import LOST, MEASURED, Tracks

CONTEXT_MARGIN = 0.1  # of the image's longer side
NEAR_CONTEXT_SPACING = 1 / 16  # of the image's longer side
FAR_CONTEXT_SPACING = 1 / 7  # of the image's longer side
MAX_CONTEXT_COUNT = 80
REPLACEMENT_DELAY = 0.1  # seconds for which a slot is unobserved before it gets a replacement
VALIDATION_TIME = 0.1  # seconds in which one failed check removes a new replacement
REPLACEMENT_TIMEOUT = 1.0  # seconds for which a replacement may be unobserved on visible tissue
RELEASE_DELAY = 1.0  # seconds for which a seed must be back before its replacement is removed
MATURITY_TIME = 1.0  # seconds after which a replacement identifies the tissue as reliably as a seed
MAX_VALIDATION_ERROR = 0.25  # point spacings
MAX_ANCHOR_SIGMA = 0.05  # of the image's longer side
REFERENCE_COUNT = 3
MIN_SEED_FRACTION = 0.5
IMAGE_MARGIN = 0.01  # of the image's longer side
DEFAULT_PIXEL_SIGMA = 0.001  # of the image's longer side
DEFAULT_DEPTH_SIGMA = 0.005  # of the depth
MIN_SIGMA_RATIO = 0.01  # of the default


class PointObservations(NamedTuple):
    """The control points' rows of one frame's tracks. A removed or excluded point is lost, and its values are NaN."""

    pixels: Array
    pixel_variances: Array
    positions: Array
    inverse_depths: Array
    """Fitted instead of depth, because a plane is affine in it, and its noise is proportional to the disparity's."""
    inverse_depth_variances: Array
    states: Array
    states_3d: Array
    has_variances: bool
    """False if the method reports none. Defaults then weight the points, and no standard deviation is reported."""

    @staticmethod
    def from_tracks(tracks: Tracks, ids: Array) -> "PointObservations":
        """Return a row for each of `ids`, which may be absent from `tracks`."""
        rows = tracks.rows_of(ids)

        def gather_rows(values: Array, fill_value: object = np.nan) -> Array:
            return np.concatenate([values, np.full((1, *values.shape[1:]), fill_value)])[rows]

        positions = gather_rows(tracks.positions)
        depths = positions[:, 2]
        depth_variances = _regularize_variances(gather_rows(tracks.covariances[:, 2, 2]), DEFAULT_DEPTH_SIGMA * depths)
        pixel_variances = gather_rows(tracks.pixel_variances)
        states = gather_rows(tracks.states, LOST)
        needs_variance = states == MEASURED if MEASURED in states else rows >= 0
        return PointObservations(
            pixels=gather_rows(tracks.pixels),
            pixel_variances=_regularize_variances(pixel_variances, DEFAULT_PIXEL_SIGMA * max(tracks.image_size)),
            positions=positions,
            inverse_depths=1 / depths,
            inverse_depth_variances=depth_variances / depths**4,
            states=states,
            states_3d=gather_rows(tracks.states_3d, LOST),
            has_variances=bool(np.isfinite(pixel_variances[needs_variance]).all()),
        )

    def concatenate(self, other: "PointObservations") -> "PointObservations":
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in self._fields[:-1]
        }
        return self._replace(**arrays)


def select_fields[Record: tuple[Any, ...]](record: Record, rows: Array | slice) -> Record:
    """Return a copy of a named tuple with only `rows` of each array."""
    return type(record)(*(field[rows] if isinstance(field, np.ndarray) else field for field in record))


class ControlPoints:
    """Rows are the seeds, then their replacements, then the context points."""

    def __init__(self, seeds: Array, ids: Array, corners: Array, spacing: float, image_size: Size) -> None:
        self.seeds = seeds
        self.image_size = image_size
        self._seed_ids = ids
        self._spacing = spacing
        slot_count = self._slot_count = len(seeds)
        context, context_spacing = _sample_context(corners, image_size)
        self.positions = np.vstack([seeds, context])
        """By slot, followed by the context points."""
        self.spacings = np.repeat([spacing, context_spacing], [slot_count, len(context)])
        self._auxiliary_ids = np.full(len(self.positions), NO_ID)
        self.is_excluded = np.zeros(slot_count + len(self.positions), bool)
        """By row: the point was initialized on an instrument or on another surface."""
        self.was_enclosed = np.zeros_like(self.is_excluded)
        self.depth_check_stamps = np.full(len(self.is_excluded), np.nan)
        """By row: when the point's depth was first compared with its neighbours'."""
        self.last_pixels = np.full((len(self.is_excluded), 2), np.nan)
        """By row: the pixel on the previous frame, if it was measured there."""
        self._last_colours = np.zeros((slot_count, 0))
        self._anchor_factor = np.zeros((slot_count, 0))
        self._is_validated, self._is_superseded = np.zeros((2, slot_count), bool)
        self._ages, self._unobserved_durations, self._seed_durations = np.zeros((3, slot_count))

    def add_context(self, host: PointHost | None, stamp: float | None) -> None:
        """The image's black border gets none: it is static, and would appear to enclose the moving tissue."""
        if host is not None and host.left_image is not None:
            indices = np.arange(self._slot_count, len(self.positions))
            indices = indices[~detect_black_border(host.left_image, self.positions[indices])]
            self._auxiliary_ids[indices] = host.add_auxiliary(self, self.positions[indices], stamp)

    def observe(self, tracks: Tracks, host: PointHost | None) -> PointObservations:
        """Return every row. An excluded point is lost."""
        ids = np.where(self.is_excluded, NO_ID, np.concatenate([self._seed_ids, self._auxiliary_ids]))
        auxiliary_tracks = tracks if host is None else host.auxiliary_tracks
        seeds = PointObservations.from_tracks(tracks, ids[: self._slot_count])
        return seeds.concatenate(PointObservations.from_tracks(auxiliary_tracks, ids[self._slot_count :]))

    def select_rows(self, observations: PointObservations) -> Array:
        """Return the row that represents each of `positions`. A seed has priority, because it has no anchor error."""
        seed_rows = np.arange(self._slot_count)
        replacement_rows = self._slot_count + seed_rows
        context_rows = np.arange(2 * self._slot_count, len(observations.states))
        states = observations.states
        is_seed_measured = states[seed_rows] == MEASURED
        distances = np.linalg.norm(observations.pixels[seed_rows] - observations.pixels[replacement_rows], axis=1)
        self._is_superseded &= is_seed_measured & ~(distances < MAX_VALIDATION_ERROR * self._spacing)
        is_usable = (states[replacement_rows] == MEASURED) | (self._is_validated & (states[seed_rows] == LOST))
        uses_replacement = is_usable & (self._is_superseded | ~is_seed_measured)
        return np.concatenate([np.where(uses_replacement, replacement_rows, seed_rows), context_rows])

    def get_maturities(self, rows: Array) -> Array:
        """Return 1 for a seed, and less for a recent replacement, which may be on a tissue-coloured occluder."""
        maturities = np.minimum(self._ages / MATURITY_TIME, 1)
        return np.pad(maturities, (self._slot_count, len(rows) - self._slot_count), constant_values=1)[rows]

    def get_anchor_factor(self, rows: Array) -> Array:
        """Return the covariance factor of each slot's offset from its point: the fit's error when that was added."""
        return self._anchor_factor * (rows[: self._slot_count, None] >= self._slot_count)

    def replenish(
        self,
        host: PointHost,
        observations: PointObservations,
        rows: Array,
        is_reference: Array,
        fit: FieldFit,
        elapsed: float,
    ) -> None:
        """Validate, remove and add replacements. `is_reference` marks those of `rows` that show the tissue's colour."""
        slot_count = self._slot_count
        ids = self._auxiliary_ids[:slot_count]
        has_replacement = ids != NO_ID
        replacements = select_fields(observations, slice(slot_count, 2 * slot_count))
        expected_pixels = self.seeds + fit.state.values
        is_seed_inlier = fit.is_inlier & (rows[:slot_count] < slot_count)
        is_unoccluded = self._detect_tissue(host.left_image, expected_pixels, observations.pixels[rows], is_reference)
        # Pale tissue resembles steel, so a replacement on it is accepted only while most seeds confirm a clear view.
        is_atypical = None
        if host.left_image is not None and is_seed_inlier.mean() < MIN_SEED_FRACTION:
            is_atypical = detect_atypical_colour(host.left_image, expected_pixels)
        if is_atypical is None:
            is_atypical = np.zeros(slot_count, bool)
        is_unoccluded &= ~is_atypical
        self._ages += elapsed
        self._unobserved_durations = np.where(fit.is_inlier, 0, self._unobserved_durations + elapsed)
        self._seed_durations = np.where(is_seed_inlier, self._seed_durations + elapsed, 0)

        is_consistent = np.hypot(*(replacements.pixels - expected_pixels).T) < MAX_VALIDATION_ERROR * self._spacing
        is_pending = has_replacement & ~self._is_validated
        has_failed = is_pending & ~(is_unoccluded & is_consistent & (fit.is_inlier | (self._ages == 0)))
        timeouts = np.minimum(self._ages / 2, REPLACEMENT_TIMEOUT)
        has_failed |= self._is_validated & is_unoccluded & (self._unobserved_durations > timeouts)
        self._is_validated |= is_pending & (self._ages >= VALIDATION_TIME)
        has_failed |= has_replacement & is_atypical & (replacements.states == MEASURED)
        is_removed = has_failed | (has_replacement & (self._seed_durations > RELEASE_DELAY))
        host.remove_auxiliary(ids[is_removed])
        ids[is_removed] = NO_ID
        self._is_validated[is_removed] = False

        is_inside = _is_inside_image(expected_pixels, self.image_size)
        is_located = np.linalg.norm(fit.point_covariance_factor, axis=1) < MAX_ANCHOR_SIGMA * max(self.image_size)
        is_needed = (ids == NO_ID) & (self._unobserved_durations >= REPLACEMENT_DELAY)
        if len(slots := np.flatnonzero(is_needed & is_unoccluded & is_inside & is_located)):
            ids[slots] = host.add_auxiliary(self, expected_pixels[slots])
            self._ages[slots] = 0
            self._is_superseded[slots] = True
            new_rows = slot_count + slots
            self.is_excluded[new_rows] = False
            self.was_enclosed[new_rows] = False
            self.depth_check_stamps[new_rows] = np.nan
            self.last_pixels[new_rows] = expected_pixels[slots]
            self._set_anchors(slots, fit.point_covariance_factor)

    def _detect_tissue(self, image: Array | None, slot_pixels: Array, pixels: Array, is_reference: Array) -> Array:
        """Return whether each slot shows its last colour, or that of one of the nearest reference points."""
        if image is None:
            return np.zeros(self._slot_count, bool)
        colours = np.median(sample_patches(image, pixels), axis=1)
        if self._last_colours.shape[1] != colours.shape[1]:
            self._last_colours = np.full((self._slot_count, colours.shape[1]), np.nan)
        slots = np.flatnonzero(is_reference[: self._slot_count])
        is_vacant = self.is_excluded[: self._slot_count] & (self._auxiliary_ids[: self._slot_count] == NO_ID)
        self._last_colours[is_vacant] = np.nan
        self._last_colours[slots] = colours[slots]
        nearest = cdist(self.seeds, self.positions[is_reference]).argsort(1)[:, :REFERENCE_COUNT]
        references = np.concatenate([self._last_colours[:, None], colours[is_reference][nearest]], axis=1)
        return match_colours(sample_patches(image, slot_pixels), references)

    def is_removed(self, tracks: Tracks) -> bool:
        """Whether the caller has removed every seed, which ends the region."""
        return not np.isin(self._seed_ids, tracks.ids).any()

    def release(self, host: PointHost) -> None:
        """Remove all auxiliary points."""
        host.remove_auxiliary(self._auxiliary_ids)
        self._auxiliary_ids[:] = NO_ID
        self._is_validated[:] = False

    def _set_anchors(self, slots: Array, fit_factor: Array) -> None:
        """The leading columns of `fit_factor` are those of the anchors, so a new anchor inherits their errors."""
        factor = np.pad(self._anchor_factor, ((0, 0), (0, fit_factor.shape[1] - self._anchor_factor.shape[1])))
        factor[slots] = fit_factor[slots]
        factor[self._auxiliary_ids[: self._slot_count] == NO_ID] = 0
        variances, modes = np.linalg.eigh(factor @ factor.T)
        is_significant = variances > 1e-4 * variances[-1]
        self._anchor_factor = modes[:, is_significant] * np.sqrt(variances[is_significant])


def _sample_context(corners: Array, image_size: Size) -> tuple[Array, float]:
    """Return a fine lattice around the outline plus a coarse one over the rest of the image, and the fine spacing."""
    width = max(image_size)
    centre = (corners.min(0) + corners.max(0)) / 2
    margin = CONTEXT_MARGIN * width

    def sample_band(spacing: float, min_distance: float, max_distance: float) -> Array:
        pixels = centre + spacing * build_lattice(np.full(2, np.ceil(width / spacing)))
        pixels = pixels[_is_inside_image(pixels, image_size)]
        distances = -compute_signed_distances(corners, pixels)
        return pixels[(distances > min_distance) & (distances < max_distance)]

    near_spacing = NEAR_CONTEXT_SPACING * width
    far = sample_band(FAR_CONTEXT_SPACING * width, margin + near_spacing / 2, np.inf)
    while len(near := sample_band(near_spacing, near_spacing / 4, margin)) + len(far) > MAX_CONTEXT_COUNT:
        near_spacing *= 1.1
    return np.vstack([near, far]), near_spacing


def _is_inside_image(pixels: Array, image_size: Size) -> Array:
    centre = np.divide(image_size, 2)
    return (abs(pixels - centre) < centre - IMAGE_MARGIN * max(image_size)).all(1)


def _regularize_variances(variances: Array, default_sigma: Array | float) -> Array:
    """Replace NaN with the default, and apply a lower bound."""
    min_variance = (MIN_SIGMA_RATIO * default_sigma) ** 2
    return np.where(np.isnan(variances), default_sigma**2, np.maximum(variances, min_variance))
