"""A region's triangle mesh: its construction, its position in the image or in 3D, and its size and strain.

V is the vertex count, and F is the triangle count.
"""

from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import Delaunay

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.regions.gaussian_process import FieldFit
from stir_tracking.regions.polygon import compute_area, compute_edges, cross_2d, sample_interior

MAX_SUBDIVISIONS = 10
RAY_MODEL_RIDGE = 1e-6


class TriangleMesh(NamedTuple):
    vertices: Array
    """(V, 2) pixels. The first `outline_count` are the outline, in order."""
    triangles: Array
    outline_count: int


def triangulate_outline(corners: Array, spacing: float) -> TriangleMesh:
    """Return a conforming Delaunay triangulation: a missing boundary edge is bisected until it appears."""
    interior = sample_interior(corners, spacing)
    edges = compute_edges(corners)
    segment_counts = np.ceil(np.hypot(*edges.T) / spacing).astype(int)
    boundary = np.vstack(
        [
            np.linspace(corner, corner + edge, segment_count, endpoint=False)
            for corner, edge, segment_count in zip(corners, edges, segment_counts, strict=True)
        ]
    )
    # An enclosing box keeps the boundary off the convex hull, where collinear points give degenerate triangles.
    box = corners.mean(0) + 3 * np.ptp(corners, axis=0).max() * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    for _ in range(MAX_SUBDIVISIONS):
        vertices = np.vstack([boundary, interior, box])
        triangles = Delaunay(vertices).simplices
        mesh_edges = {(start, end) for triangle in triangles.tolist() for start in triangle for end in triangle}
        missing = [index for index in range(len(boundary)) if (index, (index + 1) % len(boundary)) not in mesh_edges]
        if missing:
            midpoints = boundary + compute_edges(boundary) / 2
            boundary = np.insert(boundary, np.add(missing, 1), midpoints[missing], axis=0)
            continue
        triangles = triangles[shapely.contains_xy(shapely.Polygon(boundary), vertices[triangles].mean(1))]
        sides = vertices[triangles[:, 1:]] - vertices[triangles[:, :1]]
        signed_areas = cross_2d(sides[:, 0], sides[:, 1]) / 2
        if not np.isclose(abs(signed_areas).sum(), compute_area(corners), rtol=1e-4):
            break
        triangles = np.where(signed_areas[:, None] > 0, triangles[:, ::-1], triangles)
        return TriangleMesh(vertices[: -len(box)], triangles, len(boundary))
    raise StirError("it touches or crosses itself: list its corners in boundary order")


class MeshEstimate(NamedTuple):
    """A mesh's vertices on one frame, with their uncertainty."""

    vertices: Array
    """(V, 3): metres, or pixels with z = 0."""
    error_terms: list[tuple[Array, Array]]
    """For each fitted channel: the vertices' derivative with respect to it, and its covariance factor."""

    def propagate_variances(self, jacobians: Array) -> Array:
        """Return the variances of n quantities, from their (n, V, 3) derivatives with respect to the vertices."""
        variances = [
            (((jacobians * derivative).sum(2) @ factor) ** 2).sum(1) for derivative, factor in self.error_terms
        ]
        return np.sum(variances, axis=0)


def estimate_image_mesh(pixels: Array, covariance_factor: Array) -> MeshEstimate:
    """Embed (V, 2) `pixels` in the plane z = 0. `covariance_factor` applies to both axes."""
    return MeshEstimate(np.pad(pixels, ((0, 0), (0, 1))), [(axis, covariance_factor) for axis in np.eye(3)[:2]])


def estimate_surface_mesh(
    pixel_fit: FieldFit, inverse_depth_fit: FieldFit, pixels: Array, positions: Array
) -> MeshEstimate | None:
    """Back-project the vertices. Return None if a depth is not positive, or fewer than 3 `positions` are finite.

    The mapping from pixels to rays is a cubic, fitted to the control points' `pixels` and `positions`.
    """
    has_position = np.isfinite(positions).all(1)
    if inverse_depth_fit.values.min() <= 0 or has_position.sum() < 3:
        return None
    centre = pixel_fit.values.mean(0)
    radius = pixel_fit.values.std(0).max()
    point_terms = _build_cubic_terms((pixels[has_position] - centre) / radius)
    vertex_terms = _build_cubic_terms((pixel_fit.values - centre) / radius)
    rays = positions[has_position] / positions[has_position, 2:]
    ridge = np.diag([1e-12] * 3 + [RAY_MODEL_RIDGE] * 7)
    ray_model = np.linalg.solve(point_terms.T @ point_terms + ridge, point_terms.T @ rays)
    depths = 1 / inverse_depth_fit.values
    vertices = vertex_terms @ ray_model * depths
    lateral_errors = [(depths * ray_model[term] / radius, pixel_fit.covariance_factor) for term in (1, 2)]
    return MeshEstimate(vertices, [*lateral_errors, (-vertices * depths, inverse_depth_fit.covariance_factor)])


class MeshMetrics(NamedTuple):
    values: Array
    """Area, perimeter, major strain and minor strain."""
    local_strains: Array
    """(F, 2): the major and the minor strain."""
    jacobians: Array
    """(5, V, 3): the derivatives of `values`, and of the shear between the principal axes, by vertex."""
    reference_jacobians: Array
    """The same with respect to the reference vertices."""


class ReferenceMesh:
    """A mesh in its reference configuration, where strains are 0. Vertices are (V, 3)."""

    def __init__(self, mesh: TriangleMesh, vertices: Array) -> None:
        self._mesh = mesh
        corners = vertices[mesh.triangles]
        normals, areas = _compute_normals_and_areas(corners)
        self.area_fractions = areas / areas.sum()
        """By triangle."""
        self._tangents = _compute_tangents(normals, self.area_fractions)
        planar_corners = (corners - corners[:, :1]) @ self._tangents
        homogeneous_corners = np.dstack([planar_corners, np.ones(planar_corners.shape[:2])])
        self._shape_gradients = np.linalg.inv(homogeneous_corners)[:, :2].transpose(0, 2, 1)

    def compute_metrics(self, vertices: Array) -> MeshMetrics:
        """Return the size of the mesh at `vertices`, and its strain relative to the reference configuration."""
        corners = vertices[self._mesh.triangles]
        normals, areas = _compute_normals_and_areas(corners)
        opposite_sides = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
        area_jacobian = self._sum_by_vertex(np.cross(normals[:, None], opposite_sides) / 2)

        edges = compute_edges(vertices[: self._mesh.outline_count])
        directions = _normalize_vectors(edges)
        perimeter_jacobian = np.zeros_like(vertices)
        perimeter_jacobian[: len(edges)] = np.roll(directions, 1, axis=0) - directions

        # The stretch tensor is the square root of the Cauchy-Green tensor, and so is invariant to rotation.
        deformation = corners.transpose(0, 2, 1) @ self._shape_gradients
        cauchy_green = deformation.transpose(0, 2, 1) @ deformation
        determinants = cauchy_green[:, 0, 0] * cauchy_green[:, 1, 1] - cauchy_green[:, 0, 1] ** 2
        area_ratios = np.sqrt(np.maximum(determinants, 0))
        stretch_sums = np.sqrt(cauchy_green[:, 0, 0] + cauchy_green[:, 1, 1] + 2 * area_ratios) + 1e-30
        stretch_differences = np.sqrt(np.maximum(stretch_sums**2 - 4 * area_ratios, 0))
        stretch_tensors = (cauchy_green + area_ratios[:, None, None] * np.eye(2)) / stretch_sums[:, None, None]
        eigenvalues, eigenvectors = np.linalg.eigh(np.tensordot(self.area_fractions, stretch_tensors, 1))
        stretches = eigenvalues[::-1]
        axes = eigenvectors[:, ::-1]

        scales = np.array([*stretches, stretches.mean()])[:, None, None]
        reference_jacobians = -scales * self._compute_stretch_jacobians(self._tangents, axes)
        return MeshMetrics(
            np.array([areas.sum(), np.linalg.norm(edges, axis=1).sum(), *(stretches.round(6) - 1)]),
            np.column_stack([stretch_sums + stretch_differences, stretch_sums - stretch_differences]) / 2 - 1,
            np.array([area_jacobian, perimeter_jacobian, *self._compute_stretch_jacobians(deformation, axes)]),
            np.concatenate([np.zeros((2, *vertices.shape)), reference_jacobians]),
        )

    def _compute_stretch_jacobians(self, deformation: Array, axes: Array) -> Array:
        """Return (3, V, 3), for the stretch along each of the two `axes` and the shear between them."""
        directions = _normalize_vectors((deformation @ axes).transpose(2, 0, 1))[:, :, None]
        weights = (self.area_fractions[:, None, None] * self._shape_gradients @ axes).transpose(2, 0, 1)[..., None]
        shear = (directions[0] * weights[1] + directions[1] * weights[0]) / 2
        return np.array([self._sum_by_vertex(jacobian) for jacobian in (*(directions * weights), shear)])

    def _sum_by_vertex(self, corner_vectors: Array) -> Array:
        """Accumulate (F, 3, 3) vectors at the triangles' corners into (V, 3)."""
        indices = self._mesh.triangles.ravel()
        vertex_count = len(self._mesh.vertices)
        return np.column_stack([np.bincount(indices, axis, vertex_count) for axis in corner_vectors.reshape(-1, 3).T])


def _build_cubic_terms(points: Array) -> Array:
    u, v = points.T
    return np.column_stack([u ** (degree - power) * v**power for degree in range(4) for power in range(degree + 1)])


def _normalize_vectors(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-30)


def _compute_normals_and_areas(corners: Array) -> tuple[Array, Array]:
    cross_products = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    return _normalize_vectors(cross_products), np.linalg.norm(cross_products, axis=1) / 2


def _compute_tangents(normals: Array, area_fractions: Array) -> Array:
    """Return (F, 3, 2): the mean plane's axes, minimally rotated onto each triangle so that tensors can be averaged."""
    mean_normal = _normalize_vectors(area_fractions @ normals)
    axes = np.linalg.svd(mean_normal[None])[2][1:].T
    projections = (normals @ axes) / (1 + normals @ mean_normal)[:, None]
    return axes - (normals + mean_normal)[:, :, None] * projections[:, None]
