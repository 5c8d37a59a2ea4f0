"""A patch of tissue: its rest shape, and its rigid motion and deformation since the start of a scan.

Patch coordinates are metres in the rest plane, so they stay attached to the tissue. The deformation is a Gaussian
process, whose variance gives the surface's uncertainty away from the points.
"""

import itertools
from enum import IntEnum
from functools import cached_property, lru_cache
from math import comb
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.scanning.height_map import HeightMap

# Lengths are in metres.
SMOOTH_LENGTH_SCALE = 0.015
FOLD_LENGTH_SCALE = 0.007
REST_HEIGHT_SIGMA = 0.003
DEFORMATION_SIGMA = 0.0012
STRAIN_SIGMA = 0.15
MIN_NOISE_SIGMA = 0.00025  # of a point's distance from the surface
OUTLIER_SIGMA = 0.03  # an outlier costs as much as a point with this standard deviation
GATE_SIGMAS = 3.5
MIN_WIDTH = 0.0004
MIN_ASPECT_RATIO = 0.08
MAX_TRIPLE_COUNT = 40
FINITE_DIFFERENCE_STEP = 1e-4
MESH_CELL_COUNT = 16  # along the patch's longer side
MIN_PROTRUSION = 0.0005  # above the mesh, from which an obstacle is added to the height map


class Status(IntEnum):
    """As in stir_msgs/Surface."""

    IDLE = 0
    OK = 1
    TOO_FEW_POINTS = 2
    POINTS_IN_A_LINE = 3
    STALE = 4
    NEW_EPOCH = 5
    OFF_THE_PATCH = 6


class SurfaceFitError(StirError):
    """The points give no surface or no safe target, for the reason that `status` classifies."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class PatchObservation(NamedTuple):
    """A scan's points at one time, a row per point."""

    positions: Array
    pixels: Array
    variances: Array
    """The trace of each position's covariance."""
    is_visible: Array


class DeformationField:
    """A robust Gaussian process regression of `offsets` (n, k) on patch `coordinates` (n, 2).

    It grows the initial `inliers` mask as far as the gate allows, and then removes outliers one at a time.
    """

    def __init__(
        self, coordinates: Array, offsets: Array, noise: Array, inliers: Array, sigma: float, length_scale: float
    ) -> None:
        self._sigma = sigma
        self._length_scale = length_scale
        prior = self._compute_kernel(coordinates, coordinates) + np.diag(noise)
        is_growing = True
        while True:
            precision = np.linalg.inv(prior[inliers][:, inliers])
            cross_covariance = prior[:, inliers]
            weights = precision @ offsets[inliers]
            # Prediction errors, which for the inliers are leave-one-out errors.
            errors = offsets - cross_covariance @ weights
            variances = prior.diagonal() - (cross_covariance @ precision * cross_covariance).sum(1)
            errors[inliers] = weights / precision.diagonal()[:, None]
            variances[inliers] = 1 / precision.diagonal()
            z_scores = np.linalg.norm(errors, axis=1) / np.sqrt(variances)
            is_growing = is_growing and bool((z_scores[~inliers] < GATE_SIGMAS).any())
            if is_growing:
                inliers = inliers | (z_scores < GATE_SIGMAS)
            elif z_scores[inliers].max() > GATE_SIGMAS and inliers.sum() > 1:
                inliers = inliers & (np.arange(len(coordinates)) != (z_scores * inliers).argmax())
            else:
                break
        self.inliers = inliers
        self.residual = float(np.sqrt(((weights * noise[inliers, None]) ** 2).sum(1).mean()))
        self.cost = np.where(inliers, z_scores**2 + np.log(variances), np.log(OUTLIER_SIGMA**2)).sum()
        self._coordinates = coordinates[inliers]
        self._precision = precision
        self._weights = weights

    def predict_offsets(self, coordinates: Array) -> Array:
        return self._compute_kernel(coordinates, self._coordinates) @ self._weights

    def predict_sigmas(self, coordinates: Array) -> Array:
        """Return the posterior standard deviations, in metres."""
        cross_covariance = self._compute_kernel(coordinates, self._coordinates)
        explained = (cross_covariance @ self._precision * cross_covariance).sum(1)
        return np.sqrt((self._compute_kernel(coordinates, coordinates).diagonal() - explained).clip(0))

    def _compute_kernel(self, first: Array, second: Array) -> Array:
        """Return the sum of a constant, a squared-exponential and a linear kernel."""
        products = first @ second.T
        squared_distances = (first**2).sum(1)[:, None] + (second**2).sum(1) - 2 * products
        correlations = np.exp(squared_distances / (-2 * self._length_scale**2))
        return self._sigma**2 * (4 + correlations) + STRAIN_SIGMA**2 * products


class Patch:
    """The rest shape. Its first axis runs along the image's rows, and its normal faces the camera."""

    def __init__(self, observation: PatchObservation) -> None:
        is_visible = observation.is_visible
        _check_point_count(int(is_visible.sum()), len(is_visible), "visible")
        positions = observation.positions[is_visible]
        pixels = observation.pixels[is_visible]
        _check_not_collinear(positions, pixels)
        triangles = positions[_sample_triples(len(positions))]
        normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
        areas = np.linalg.norm(normals, axis=1)
        heights = abs((positions - triangles[:, :1]) @ normals[..., None])[..., 0] / (areas[:, None] + 1e-18)
        is_planar = _find_consensus(heights[areas >= 0.05 * areas.max()], REST_HEIGHT_SIGMA)
        centre, axes = _fit_plane_frame(positions[is_planar], pixels[is_planar])

        local_positions = (observation.positions - centre) @ axes
        self.coordinates: Array = local_positions[:, :2]
        noise = observation.variances[is_visible] + MIN_NOISE_SIGMA**2
        self._height_field = _fit_deformation(
            self.coordinates[is_visible], local_positions[is_visible, 2:], noise, is_planar, REST_HEIGHT_SIGMA
        )

        inlier_coordinates = self.coordinates[is_visible][self._height_field.inliers]
        self.spacing = max(float(np.ptp(inlier_coordinates, axis=0).max()), MIN_WIDTH) / MESH_CELL_COUNT
        xs, ys = (
            np.arange(column.min(), column.max() + 0.99 * self.spacing, self.spacing) for column in inlier_coordinates.T
        )
        self.mesh_shape = len(xs), len(ys)
        self.mesh: Array = np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)
        self.rest_mesh = self.compute_rest_positions(self.mesh)

    def compute_rest_positions(self, coordinates: Array) -> Array:
        """Return the (n, 3) positions of (n, 2) patch coordinates, in the patch's frame."""
        return np.column_stack([coordinates, self._height_field.predict_offsets(coordinates)])


class Surface:
    """The current pose and deformation of a patch. The masks `inliers` and `outliers` have the patch's rows."""

    def __init__(self, patch: Patch, observation: PatchObservation) -> None:
        self._patch = patch
        is_visible = observation.is_visible & np.isfinite(patch.coordinates[:, 0])
        _check_point_count(int(is_visible.sum()), len(is_visible), "visible")
        coordinates = patch.coordinates[is_visible]
        positions = observation.positions[is_visible]
        rest_positions = patch.compute_rest_positions(coordinates)
        _check_not_collinear(rest_positions, observation.pixels[is_visible])
        triples = _sample_triples(len(positions))
        rotations, translations = _fit_rigid_motion(rest_positions[triples], positions[triples])
        errors = np.linalg.norm(rest_positions @ rotations + translations - positions, axis=-1)
        is_rigid = _find_consensus(errors, DEFORMATION_SIGMA)
        self._rotation, self._translation = _fit_rigid_motion(rest_positions[is_rigid], positions[is_rigid])
        offsets = positions - rest_positions @ self._rotation - self._translation
        noise = observation.variances[is_visible] + MIN_NOISE_SIGMA**2
        self._deformation = _fit_deformation(coordinates, offsets, noise, is_rigid, DEFORMATION_SIGMA)

        self.inliers: Array = is_visible.copy()
        self.inliers[is_visible] = self._deformation.inliers
        self.outliers = is_visible & ~self.inliers
        self.residual = self._deformation.residual
        self.inlier_rest_positions: Array = rest_positions[self._deformation.inliers]
        self.inlier_positions: Array = positions[self._deformation.inliers]
        majority_count = max(3, len(positions) // 2 + 1)
        _check_point_count(int(self.inliers.sum()), len(positions), "on one surface", majority_count)
        _check_not_collinear(self.inlier_rest_positions, observation.pixels[self.inliers])
        self.up: Array = self._rotation[2]
        self.obstacle_positions: Array = np.zeros((0, 3))
        """The points that the target must clear besides the fit. The scanner sets them."""

    def to_patch_frame(self, positions: Array) -> Array:
        """Undo the patch's rigid motion."""
        return (positions - self._translation[0]) @ self._rotation.T

    def from_patch_frame(self, positions: Array) -> Array:
        return positions @ self._rotation + self._translation[0]

    def compute_positions(self, coordinates: Array) -> Array:
        """Return the current (n, 3) positions of (n, 2) patch coordinates."""
        rigid_positions = self.from_patch_frame(self._patch.compute_rest_positions(coordinates))
        return rigid_positions + self._deformation.predict_offsets(coordinates)

    def compute_tangent_frames(self, coordinates: Array) -> tuple[Array, Array]:
        """Return positions (n, 3), and rotation matrices (n, 3, 3) whose columns are two tangents and the normal."""
        steps = FINITE_DIFFERENCE_STEP * np.array([[0, 0], [1, 0], [0, 1]])
        stencil = (coordinates + steps[:, None]).reshape(-1, 2)
        positions, x_neighbours, y_neighbours = self.compute_positions(stencil).reshape(3, -1, 3)
        x_axes = _normalize(x_neighbours - positions)
        normals = _normalize(np.cross(x_neighbours - positions, y_neighbours - positions))
        return positions, np.stack([x_axes, np.cross(normals, x_axes), normals], -1)

    def compute_pose(self, coordinate: Array, standoff: float = 0.0) -> Pose:
        """Return the tangent frame at `coordinate` (2,), moved by `standoff` metres along the normal."""
        (position,), (axes,) = self.compute_tangent_frames(coordinate[None])
        return Pose(position + standoff * axes[:, 2], Rotation.from_matrix(axes))

    def compute_sigma(self, coordinate: Array) -> float:
        """Return the surface's standard deviation at `coordinate` (2,), in metres."""
        return float(self._deformation.predict_sigmas(coordinate[None])[0])

    def find_closest_point(self, position: Array) -> tuple[Array, float]:
        """Return the patch coordinate closest to `position`, and the distance, which is negative inside the tissue."""
        coordinate = self._patch.mesh[((self._mesh_positions - position) ** 2).sum(1).argmin()]
        (vertex,), (axes,) = self.compute_tangent_frames(coordinate[None])
        offset = (position - vertex) @ axes
        return coordinate + offset[:2], float(offset[2])

    def find_nearest_vertices(self, positions: Array) -> Array:
        """Return the mesh vertex above or beneath each position, or the nearest at the edge, in the patch's frame."""
        patch = self._patch
        cells = ((positions[:, :2] - patch.mesh[0]) / patch.spacing).round()
        columns, rows = cells.clip(0, np.subtract(patch.mesh_shape, 1)).astype(int).T
        return self.to_patch_frame(self._mesh_positions)[rows * patch.mesh_shape[0] + columns]

    @cached_property
    def height_map(self) -> HeightMap:
        """The mesh, followed by the obstacles that are above it or beyond its edge."""
        local_positions = self.to_patch_frame(self.obstacle_positions)
        offsets = local_positions - self.find_nearest_vertices(local_positions)
        is_off_mesh = (offsets[:, 2] > MIN_PROTRUSION) | (abs(offsets[:, :2]).max(1) > self._patch.spacing)
        positions = np.vstack([self._mesh_positions, self.obstacle_positions[is_off_mesh]])
        return HeightMap(positions, self.up, self._patch.spacing)

    @cached_property
    def _mesh_positions(self) -> Array:
        return self.from_patch_frame(self._patch.rest_mesh) + self._deformation.predict_offsets(self._patch.mesh)


def _fit_deformation(
    coordinates: Array, offsets: Array, noise: Array, inliers: Array, sigma: float
) -> DeformationField:
    """Fit a smooth field, or a shorter-scale one if it explains the outliers as a fold that the target must clear."""
    smooth = DeformationField(coordinates, offsets, noise, inliers, sigma, SMOOTH_LENGTH_SCALE)
    if (~smooth.inliers).sum() < 2:
        return smooth
    folded = DeformationField(coordinates, offsets, noise, smooth.inliers, REST_HEIGHT_SIGMA, FOLD_LENGTH_SCALE)
    return min(smooth, folded, key=lambda field: field.cost)


def _fit_plane_frame(positions: Array, pixels: Array) -> tuple[Array, Array]:
    """Return the best plane's centre, and its axes as columns, with the normal towards the camera.

    The pixels determine the camera's side in any frame. If they are all equal, the camera is assumed at the origin.
    """
    centre = positions.mean(0)
    x_axis, _, normal = np.linalg.svd(positions - centre, full_matrices=False)[2]
    right, down = np.linalg.lstsq(np.nan_to_num(pixels - pixels.mean(0)), positions - centre, rcond=None)[0]
    orientation = normal @ np.cross(down, right)
    if orientation:
        x_axis = _normalize(right - (right @ normal) * normal)
    normal = normal * np.sign(orientation or -normal @ centre or 1)
    return centre, np.column_stack([x_axis, np.cross(normal, x_axis), normal])


@lru_cache(maxsize=256)
def _sample_triples(point_count: int) -> Array:
    if comb(point_count, 3) <= MAX_TRIPLE_COUNT:
        return np.array(list(itertools.combinations(range(point_count), 3)))
    return np.random.default_rng(0).random((MAX_TRIPLE_COUNT, point_count)).argsort(1)[:, :3]


def _find_consensus(errors: Array, min_threshold: float) -> Array:
    """Return the inlier mask of the hypothesis with the least median in `errors` (hypotheses, points)."""
    point_count = errors.shape[1]
    medians = np.sort(errors, 1)[:, min(point_count // 2 + 1, point_count - 1)]
    return errors[medians.argmin()] <= max(2.5 * medians.min(), min_threshold)


def _fit_rigid_motion(source: Array, target: Array) -> tuple[Array, Array]:
    """Return the rotation and translation for which `source @ rotation + translation` fits `target` (Kabsch)."""
    source_centre = source.mean(-2, keepdims=True)
    target_centre = target.mean(-2, keepdims=True)
    left, _, right = np.linalg.svd((source - source_centre).swapaxes(-1, -2) @ (target - target_centre))
    left[..., 2] *= np.linalg.det(left @ right)[..., None]
    rotation = left @ right
    return rotation, target_centre - source_centre @ rotation


def _check_point_count(count: int, total_count: int, condition: str, min_count: int = 3) -> None:
    if count < min_count:
        reason = f"too few points: {count} of {total_count} are {condition} in 3D, and the surface needs {min_count}"
        raise SurfaceFitError(Status.TOO_FEW_POINTS, reason)


def _check_not_collinear(positions: Array, pixels: Array) -> None:
    """Check the pixels too, because depth noise spreads collinear points into a plane."""
    sigmas, pixel_sigmas = (
        np.linalg.svd(np.nan_to_num(rows - rows.mean(0)), compute_uv=False) / len(rows) ** 0.5
        for rows in (positions, pixels)
    )
    if sigmas[1] < max(MIN_WIDTH, MIN_ASPECT_RATIO * sigmas[0]) or pixel_sigmas[1] < MIN_ASPECT_RATIO * pixel_sigmas[0]:
        reason = "the visible points are collinear: add points on either side of the line"
        raise SurfaceFitError(Status.POINTS_IN_A_LINE, reason)


def _normalize(vectors: Array) -> Array:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
