"""An outline on the tissue that deforms with tracked points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist

from stir_tracking.auxiliary_points import PointHost, find_host
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size
from stir_tracking.regions.control_points import ControlPoints
from stir_tracking.regions.gaussian_process import (
    FieldFit,
    FieldSamples,
    FitState,
    GaussianProcessField,
    find_nearest_state,
)
from stir_tracking.regions.image_model import ImageEstimate, ImageModel
from stir_tracking.regions.measurement import IMAGE, SURFACE, RegionMeasurement, check_names
from stir_tracking.regions.mesh import (
    MeshEstimate,
    MeshMetrics,
    ReferenceMesh,
    estimate_image_mesh,
    estimate_surface_mesh,
    triangulate_outline,
)
from stir_tracking.regions.polygon import (
    compute_area,
    compute_perimeter,
    sample_boundary,
    sample_interior,
    validate_outline,
)
from stir_tracking.tracks import LOST, MEASURED, PREDICTED, Tracks

SEED_SPACING = 1 / 24  # of the image's longer side
MIN_INTERIOR_SEEDS, MAX_INTERIOR_SEEDS = 16, 90
MAX_BOUNDARY_SEEDS = 60
MESH_SPACING = 0.7  # of the seed spacing
MEASURED_THRESHOLD = 0.5  # fraction of the region that must be measured
PREDICTED_THRESHOLD = 0.2  # fraction of the region that must be measured or predicted
ERROR_CORRELATION = 0.5  # between a point's current and reference errors; the common part cancels in a strain
RELATIVE_STRAIN_ERROR = 0.01  # the match of a stretched patch is slightly biased
DEPTH_DRIFT_RATE = 0.05  # fraction of its depth by which hidden tissue may move per second
AREA, PERIMETER, STRAIN_MAJOR, STRAIN_MINOR = range(4)  # indices of `MeshMetrics.values`


class _StrainReference(NamedTuple):
    """The configuration in which strains are 0."""

    stamp: float
    estimate: MeshEstimate
    mesh: ReferenceMesh
    earlier_strain: float
    """The image strain that had accumulated before `stamp`."""


class _SpaceMeasurement(NamedTuple):
    """The result in one space: the image or the surface."""

    state: str
    is_inlier: Array
    """By seed."""
    values: Array
    sigmas: Array
    local_strains: Array

    def to_fields(self, **indices: int) -> dict[str, float]:
        """Return the fields NAME and NAME_sigma for each keyword NAME, whose value is an index of `values`."""
        values = {name: float(self.values[index]) for name, index in indices.items()}
        return values | {f"{name}_sigma": float(self.sigmas[index]) for name, index in indices.items()}


class Region:
    """Add `seeds` to a tracker, call `begin` with the tracks of that frame, and then `measure` on each frame."""

    def __init__(self, name: str, outline: ArrayLike, image_size: Size) -> None:
        """`outline` is (n, 2) pixels in boundary order. An invalid name or outline raises `StirError`."""
        check_names([name])
        self.name = name
        try:
            corners = validate_outline(outline, image_size)
            spacing_limits = np.sqrt(compute_area(corners) / np.array([MAX_INTERIOR_SEEDS, MIN_INTERIOR_SEEDS]))
            spacing = np.clip(SEED_SPACING * max(image_size), *spacing_limits)
            self._mesh = triangulate_outline(corners, MESH_SPACING * spacing)
        except StirError as error:
            raise StirError(f"the outline of region {name} is invalid, because {error}") from None
        boundary_spacing = max(spacing, compute_perimeter(corners) / MAX_BOUNDARY_SEEDS)
        self.seeds = np.vstack([sample_boundary(corners, boundary_spacing), sample_interior(corners, spacing)])
        """(n, 2): the pixels of the initial control points."""
        self.ids = np.empty(0, np.int64)
        self._corners = corners
        self._spacing = float(spacing)
        self._image_size = image_size

    def begin(self, tracks: Tracks, ids: Sequence[int] | Array, stamp: float | None = None) -> None:
        """Start the region. `ids` are those of `seeds`, in order. Pass `stamp` if they start on an earlier frame."""
        host = find_host(tracks)
        self.initialize(tracks, ids, host, stamp)
        self.evaluate(self.track(tracks, host), tracks)

    def measure(self, tracks: Tracks) -> RegionMeasurement:
        """Measure one frame. Pass frames in order, forward or backward, because a hidden part keeps its last shape.

        If `tracks` is the tracker's latest frame, the region also maintains its auxiliary points there.
        """
        return self.evaluate(self.track(tracks, find_host(tracks)), tracks)

    def initialize(
        self, tracks: Tracks, ids: Sequence[int] | Array, host: PointHost | None, stamp: float | None = None
    ) -> None:
        """`initialize`, `track` and `evaluate` are the stages of `begin` and `measure`, for callers that delay 3D."""
        if len(ids) != len(self.seeds) or tracks.rows_of(np.array(ids)).min() < 0:
            raise StirError(f"region {self.name} needs the id of each of its {len(self.seeds)} seeds in the tracks")
        self.ids = np.array(ids)
        vertices, triangles, _ = self._mesh
        self._field = GaussianProcessField(self.seeds, vertices, max(self._image_size))
        initial = estimate_image_mesh(vertices, np.zeros((len(vertices), 1)))
        reference_mesh = ReferenceMesh(self._mesh, initial.vertices)
        self._image_reference = _StrainReference(np.nan if stamp is None else stamp, initial, reference_mesh, 0.0)
        seed_by_triangle = cdist(vertices[triangles].mean(1), self.seeds).argmin(1)
        self._area_fractions = np.bincount(seed_by_triangle, reference_mesh.area_fractions, len(ids))
        self._seed_by_vertex = cdist(vertices, self.seeds).argmin(1)
        self._surface_reference: _StrainReference | None = None
        self._is_surface_reference_valid = False
        self._depth_states: list[FitState] = []  # of the first and of the latest fit
        points = ControlPoints(self.seeds, self.ids, self._corners, self._spacing, self._image_size)
        points.add_context(host, stamp)
        first_stamp = tracks.stamp if stamp is None else stamp
        self._image_model = ImageModel(self._field, points, self._area_fractions, first_stamp)

    def track(self, tracks: Tracks, host: PointHost | None) -> ImageEstimate:
        """Fit the displacement in the image. `host` must be on the frame of `tracks`."""
        if not len(self.ids):
            raise StirError(f"region {self.name} has no points yet: add its seeds to the tracker, and call begin")
        return self._image_model.update(tracks, host)

    def evaluate(self, estimate: ImageEstimate, tracks: Tracks) -> RegionMeasurement:
        """Fit the depth and compute the measurement. `tracks` supplies the stamp and the stereo fault."""
        if np.isnan(self._image_reference.stamp):
            self._image_reference = self._image_reference._replace(stamp=tracks.stamp)
        fit = estimate.fit._replace(values=self._mesh.vertices + estimate.fit.values)
        mesh = estimate_image_mesh(fit.values, fit.covariance_factor)
        image_state = self._compute_state(fit.is_inlier, estimate.points.states, estimate.is_ambiguous)
        image = self._measure_mesh(mesh, self._image_reference, image_state, fit.is_inlier)
        surface, positions = self._measure_surface(estimate, fit, image, tracks)
        if not estimate.points.has_variances:
            image = image._replace(sigmas=np.full(4, np.nan))
            surface = surface._replace(sigmas=np.full(4, np.nan))
        primary = image if self._surface_reference is None else surface
        return RegionMeasurement(
            name=self.name,
            stamp=tracks.stamp,
            state=primary.state,
            space=IMAGE if self._surface_reference is None else SURFACE,
            seen=round(float(self._area_fractions[primary.is_inlier].sum()), 6),
            strain_since=(self._surface_reference or self._image_reference).stamp,
            image_state=image.state,
            **surface.to_fields(area=AREA),
            **primary.to_fields(perimeter=PERIMETER, strain_major=STRAIN_MAJOR, strain_minor=STRAIN_MINOR),
            **image.to_fields(area_pixels=AREA, perimeter_pixels=PERIMETER),
            **image.to_fields(image_strain_major=STRAIN_MAJOR, image_strain_minor=STRAIN_MINOR),
            pixels=fit.values,
            positions=positions,
            measured=primary.is_inlier[self._seed_by_vertex],
            triangles=self._mesh.triangles,
            local_strains=primary.local_strains,
            outline_count=self._mesh.outline_count,
        )

    def _measure_surface(
        self, estimate: ImageEstimate, pixel_fit: FieldFit, image: _SpaceMeasurement, tracks: Tracks
    ) -> tuple[_SpaceMeasurement, Array]:
        """Return the 3D measurement, and the vertices' (V, 3) positions, which are NaN if it is lost."""
        points = estimate.points
        reference = self._surface_reference
        if reference and abs(tracks.stamp - reference.stamp) <= abs(tracks.stamp - tracks.false_since):
            self._is_surface_reference_valid = False  # the tracker has retracted the depth of that frame
            self._depth_states = []
        depth_fit = None if tracks.stereo_fault else self._fit_inverse_depth(estimate, tracks.stamp)
        missing_positions = np.full((len(pixel_fit.values), 3), np.nan)
        if depth_fit and (mesh := estimate_surface_mesh(pixel_fit, depth_fit, points.pixels, points.positions)):
            state = self._compute_state(depth_fit.is_inlier, points.states_3d, estimate.is_ambiguous)
            if state == MEASURED and not self._is_surface_reference_valid:
                earlier_strain = float(abs(image.values[STRAIN_MAJOR:]).max())
                reference_mesh = ReferenceMesh(self._mesh, mesh.vertices)
                self._surface_reference = _StrainReference(tracks.stamp, mesh, reference_mesh, earlier_strain)
                self._is_surface_reference_valid = True
            if self._surface_reference and self._is_surface_reference_valid:
                surface = self._measure_mesh(mesh, self._surface_reference, state, depth_fit.is_inlier)
                return surface, missing_positions if state == LOST else mesh.vertices
        return self._build_lost_measurement(np.zeros(len(self.ids), bool)), missing_positions

    def _fit_inverse_depth(self, estimate: ImageEstimate, stamp: float) -> FieldFit | None:
        """Return None until enough of the region has had depth."""
        points = estimate.points
        segmentation = estimate.depth_segmentation
        previous = find_nearest_state(self._depth_states, stamp)
        is_measured = segmentation.is_tissue & estimate.fit.is_inlier
        if previous is None and self._area_fractions[is_measured].sum() < MEASURED_THRESHOLD:
            return None
        values = np.where(is_measured, points.inverse_depths, np.nan)[:, None]
        drift_rate = DEPTH_DRIFT_RATE * float(np.nanmedian(previous.values if previous else values))
        samples = FieldSamples(
            values, points.inverse_depth_variances, segmentation.pieces, segmentation.roughness, segmentation.bias
        )
        fit = self._field.fit(samples, stamp, previous, drift_rate)
        self._depth_states = [*self._depth_states[:1], fit.state]
        return fit

    def _compute_state(self, is_inlier: Array, point_states: Array, is_ambiguous: bool) -> str:
        if is_ambiguous and (point_states == MEASURED).any():
            return PREDICTED
        if self._area_fractions[is_inlier].sum() >= MEASURED_THRESHOLD:
            return MEASURED
        known_fraction = self._area_fractions[is_inlier | (point_states == PREDICTED)].sum()
        return PREDICTED if known_fraction >= PREDICTED_THRESHOLD else LOST

    def _measure_mesh(
        self, mesh: MeshEstimate, reference: _StrainReference, state: str, is_inlier: Array
    ) -> _SpaceMeasurement:
        if state == LOST:
            return self._build_lost_measurement(is_inlier)
        metrics = reference.mesh.compute_metrics(mesh.vertices)
        sigmas = _compute_sigmas(metrics, mesh, reference)
        return _SpaceMeasurement(state, is_inlier, metrics.values, sigmas, metrics.local_strains)

    def _build_lost_measurement(self, is_inlier: Array) -> _SpaceMeasurement:
        local_strains = np.full((len(self._mesh.triangles), 2), np.nan)
        return _SpaceMeasurement(LOST, is_inlier, np.full(4, np.nan), np.full(4, np.nan), local_strains)


def _compute_sigmas(metrics: MeshMetrics, mesh: MeshEstimate, reference: _StrainReference) -> Array:
    """Return the standard deviations of `metrics.values`."""
    current_variances = mesh.propagate_variances(metrics.jacobians)
    reference_variances = reference.estimate.propagate_variances(metrics.reference_jacobians)
    common_variances = 2 * ERROR_CORRELATION * np.sqrt(current_variances * reference_variances)
    variances, (shear_variance,) = np.split(current_variances + reference_variances - common_variances, [4])
    # If the strains are nearly equal, noise determines the principal axes, and its shear separates the two strains.
    strain_difference = metrics.values[STRAIN_MAJOR] - metrics.values[STRAIN_MINOR]
    axis_variance = shear_variance**2 / (shear_variance + (strain_difference / 4) ** 2 + 1e-30)
    variances[STRAIN_MAJOR:] += axis_variance + reference.earlier_strain**2
    variances[STRAIN_MAJOR:] += (RELATIVE_STRAIN_ERROR * metrics.values[STRAIN_MAJOR:]) ** 2
    return np.sqrt(variances)
