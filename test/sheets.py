"""A textured sheet that stretches, bends and moves in front of a stereo camera, with exact ground truth."""

import cv2
import numpy as np
from scipy.interpolate import RectBivariateSpline
from scipy.spatial.transform import Rotation

from stir_tracking.sources.synthetic import NODE_SPACING, SyntheticScene

RATE = 25.0
INITIAL_DEPTH = 0.07
BAR_DEPTH = 0.045


class DeformingSheet(SyntheticScene):
    """Lengths are metres. Stretch, approach and rotation grow linearly, and are complete on the last frame.

    An optional bar crosses the view from left to right in that time. A material point is a 2D position on the sheet.
    """

    def __init__(
        self, frame_count=40, stretch=(1, 1), approach=0.0, curvature=0.0, rotation=(0, 0, 0), bar_width=0.0, **scene
    ):
        """`rotation` is a rotation vector in degrees. `curvature` rolls the sheet isometrically onto a cylinder."""
        super().__init__(**{"size": (480, 384), **scene}, instrument=False)
        self.frame_count = frame_count
        self._stretch = np.array(stretch)
        self._approach = approach
        self._curvature = curvature
        self._rotation = np.radians(rotation)
        self._bar_width = bar_width

    def render_frames(self):
        return self.frames(self.frame_count, RATE)

    def compute_true_sizes(self, outline, times):
        """Return, by time, the area, perimeter, image area and image perimeter of the tissue initially in `outline`."""
        corners = np.array(outline, float)
        pixels = np.linspace(corners, np.roll(corners, -1, 0), 24, endpoint=False, axis=1).reshape(-1, 2)
        boundary = self.spots(pixels)
        return np.array([self._compute_size(boundary, time) for time in times])

    def compute_true_strains(self, time):
        return np.sort((self._stretch - 1) * self._compute_progress(time))[::-1]

    def render(self, camera_index, time):
        image = super().render(camera_index, time)
        if self._bar_width:
            centre = (self.camera.left, self.camera.right)[camera_index].centre
            u, v = np.meshgrid(*map(np.arange, self.size), sparse=True)
            x = (u - centre[0]) / self.camera.focal_length * BAR_DEPTH
            y = (v - centre[1]) / self.camera.focal_length * BAR_DEPTH
            bar_x = (0.022 + self._bar_width / 2) * (2 * self._compute_progress(time) - 1)
            across = (x + camera_index * self.camera.baseline + 0.2 * y - bar_x) / self._bar_width + 0.5
            maps = (array.astype(np.float32, "C") for array in np.broadcast_arrays(700 + y * 14000, 10 + 108 * across))
            is_covered = (across > 0) & (across < 1)
            image[is_covered] = cv2.remap(self._instrument_texture, *maps, cv2.INTER_LINEAR)[is_covered, :3]
        return image

    def _compute_progress(self, time):
        return time * RATE / (self.frame_count - 1)

    def _compute_positions(self, material_points, time):
        progress = self._compute_progress(time)
        x, y = (material_points * (1 + (self._stretch - 1) * progress)).T
        z = np.zeros_like(x)
        if self._curvature:
            angle = np.clip(x * self._curvature, -0.9, 0.9)
            excess = x - angle / self._curvature
            x = np.sin(angle) / self._curvature + excess * np.cos(angle)
            z = (1 - np.cos(angle)) / self._curvature + excess * np.sin(angle) * np.exp(-abs(excess) / 0.05)
        rotated = Rotation.from_rotvec(self._rotation * progress).apply(np.column_stack([x, y, z]))
        return rotated + np.array([0, 0, INITIAL_DEPTH - self._approach * progress])

    def _trace_rays(self, rays, origin, time):
        """Newton's method, with a bounded step."""

        def compute_residuals(material_points):
            positions = self._compute_positions(material_points, time)
            return positions[:, :2] - (origin, 0) - rays[:, :2] * positions[:, 2:]

        points = np.zeros((len(rays), 2))
        for _ in range(12):
            residuals = compute_residuals(points)
            if abs(residuals).max() < 1e-12:
                break
            jacobians = np.dstack([(compute_residuals(points + step) - residuals) / 1e-6 for step in 1e-6 * np.eye(2)])
            points = points - np.linalg.solve(jacobians, residuals[..., None])[..., 0].clip(-0.015, 0.015)
        return points

    def _render_texture(self, texture, node_coordinates, border_mode):
        """Uses splines, because linear interpolation would add ripples to a curved sheet's disparity."""
        nodes = [(np.arange(node_count) - 0.5) * NODE_SPACING - 0.5 for node_count in self._node_shape]
        splines = (RectBivariateSpline(*nodes, axis.reshape(self._node_shape)) for axis in node_coordinates.T)
        maps = (spline(np.arange(self.size[1]), np.arange(self.size[0])).astype(np.float32) for spline in splines)
        return cv2.remap(texture, *maps, cv2.INTER_LINEAR, borderMode=border_mode)

    def _compute_size(self, boundary, time):
        positions = self._compute_positions(boundary, time)
        pixels = self.camera.project(positions)[0]

        # Green's theorem: the area is the boundary integral of the area density's integral along x.
        edges = np.roll(boundary, -1, 0) - boundary
        midpoints = boundary + edges / 2
        nodes, weights = np.polynomial.legendre.leggauss(12)
        samples = (midpoints[:, None] * np.column_stack([(nodes + 1) / 2, np.ones(12)])).reshape(-1, 2)
        sample_positions = self._compute_positions(samples, time)
        tangents = [
            (self._compute_positions(samples + step, time) - sample_positions) / 1e-7 for step in 1e-7 * np.eye(2)
        ]
        density = np.linalg.norm(np.cross(*tangents), axis=1).reshape(-1, 12)
        area = abs((density @ weights / 2 * midpoints[:, 0]) @ edges[:, 1])
        image_area = cv2.contourArea(pixels.astype(np.float32))
        return area, _compute_ring_length(positions), image_area, _compute_ring_length(pixels)


def _compute_ring_length(points):
    return np.linalg.norm(np.roll(points, -1, 0) - points, axis=1).sum()
