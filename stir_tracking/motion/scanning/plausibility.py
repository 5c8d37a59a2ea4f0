"""Distinguishes tissue motion from a depth fault, such as a zoom that invalidates the calibration.

A rigid motion at a bounded speed is tissue or endoscope motion. A stereo fault also rescales the patch, or is too fast.
"""

from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.motion.scanning.surface import GATE_SIGMAS, MIN_NOISE_SIGMA, Status, Surface, SurfaceFitError

MAX_SCALE = 1.15  # in both directions of the patch, or of its heights together with its range
MAX_STRETCH = 1.5  # in one direction
RESUME_SCALE = 1.03
SHEAR_MARGIN = 1.02  # by which shear may hide a scale error
DEPTH_TOLERANCE = 0.001  # metres of possible depth error that do not raise the target
# Recession is motion away from the probe, which leads the target into tissue if false.
MAX_RECESSION_STEP = 0.005  # metres
MAX_RECESSION_SPEED = 0.06  # m/s
MAX_STEP = 0.015  # metres
MAX_SPEED = 0.2  # m/s
MAX_TISSUE_RECESSION = 0.025  # metres, across a gap or in a fixed frame
ASSUMED_RANGE = 0.1  # metres to the camera, where the points' frame does not give it
MAX_REPROJECTION_RATIO = 0.1  # of the pixels' standard deviation


class ShapeChange(NamedTuple):
    """Ratios of the current shape to the shape at the start of the scan."""

    scale: float
    """The isotropic part of the in-plane stretch."""
    stretches: Array
    """The two principal stretches, ascending."""
    height_scale: float
    """Of the heights above the best plane: the value nearest to 1 that the noise allows."""


class MotionValidator:
    """Compares each surface with the rest shape, and with the surface of the previous image."""

    def __init__(self, surface: Surface, pixels: Array, extrapolation: Array, image_stamp: float) -> None:
        self._surface = surface
        self._image_stamp = image_stamp
        self._extrapolation = extrapolation
        self._origin = surface.from_patch_frame(np.zeros(3))
        self._up = surface.up
        is_optical = _is_optical_frame(surface.inlier_positions, pixels[surface.inliers])
        self._range = float(np.linalg.norm(self._origin)) if is_optical else ASSUMED_RANGE
        self._min_recession = 0.0
        self._max_recession = 0.0
        self._excess_recession = 0.0
        self._is_suspended = False

    def validate(self, surface: Surface, pixels: Array, extrapolation: Array, image_stamp: float) -> float:
        """Return the metres by which the tissue may be nearer than it is measured, beyond `DEPTH_TOLERANCE`.

        `extrapolation` is the displacement that the predictor added since `image_stamp`. Raises `SurfaceFitError`,
        with `Status.NEW_EPOCH` if no later input can restore the scan.
        """
        shape = _measure_shape_change(surface)
        recession = float((self._origin - surface.from_patch_frame(np.zeros(3))) @ self._up)
        self._check_shape(shape, 1 + recession / self._range)
        if recession > MAX_TISSUE_RECESSION and not _is_optical_frame(
            surface.inlier_positions, pixels[surface.inliers]
        ):
            raise _create_error(f"has receded by {recession:.3f} m in a fixed frame")
        if image_stamp != self._image_stamp:
            self._check_speed(surface, shape, extrapolation, image_stamp)
        self._is_suspended = False

        # Growth is either stretch or overestimated depth. The latter cannot exceed the motion along the normal.
        self._min_recession = min(self._min_recession, recession)
        self._max_recession = max(self._max_recession, recession)
        depth_error = min(self._range * (shape.scale - 1), self._max_recession - self._min_recession)
        return max(depth_error - DEPTH_TOLERANCE, 0.0)

    def _check_shape(self, shape: ShapeChange, range_ratio: float) -> None:
        max_scale = RESUME_SCALE if self._is_suspended else MAX_SCALE
        ratios = shape.height_scale, range_ratio
        if _exceeds_ratio(shape.scale, max_scale):
            change = f"has {shape.scale:.2f} times its size"
        elif any(_exceeds_ratio(stretch, MAX_STRETCH) for stretch in shape.stretches):
            change = f"is stretched by {shape.stretches[0]:.2f} and {shape.stretches[1]:.2f}"
        elif min(ratios) > max_scale or max(ratios) < 1 / max_scale:
            change = f"has {shape.height_scale:.2f} times its height variation at {range_ratio:.2f} times its range"
        else:
            return
        self._is_suspended = True
        raise _create_error(change)

    def _check_speed(self, surface: Surface, shape: ShapeChange, extrapolation: Array, image_stamp: float) -> None:
        elapsed = abs(image_stamp - self._image_stamp)
        centre = surface.inlier_rest_positions[:, :2].mean(0, keepdims=True)
        position = surface.compute_positions(centre)[0] - extrapolation
        previous_position = self._surface.compute_positions(centre)[0] - self._extrapolation
        displacement = position - previous_position
        recession = float(-displacement @ surface.up)
        distance = float(np.linalg.norm(displacement))
        # The excess accumulates, so that a step that is spread over several images is detected too.
        excess = max(self._excess_recession + recession - MAX_RECESSION_SPEED * elapsed, 0.0)
        if excess > MAX_RECESSION_STEP or recession > MAX_TISSUE_RECESSION or distance > MAX_STEP + MAX_SPEED * elapsed:
            # If the size changed too, its return indicates the end of the fault, so the scan can resume.
            self._is_suspended = _exceeds_ratio(shape.scale, RESUME_SCALE)
            status = Status.OFF_THE_PATCH if self._is_suspended else Status.NEW_EPOCH
            raise _create_error(f"has moved by {distance:.4f} m in {elapsed:.2f} s", status)
        self._surface = surface
        self._image_stamp = image_stamp
        self._extrapolation = extrapolation
        self._excess_recession = excess


def _measure_shape_change(surface: Surface) -> ShapeChange:
    rest, current = (rows - rows.mean(0) for rows in (surface.inlier_rest_positions, surface.inlier_positions))
    projection = np.linalg.pinv(rest[:, :2])
    rest_jacobian = projection @ rest
    jacobian = projection @ current
    strain = np.linalg.solve(rest_jacobian @ rest_jacobian.T, jacobian @ jacobian.T)
    stretches = np.sqrt(np.sort(np.linalg.eigvals(strain).real).clip(0))
    scale = np.sqrt(stretches.prod())
    # Stretch in one direction only is no evidence of a scale error.
    scale = np.clip(1.0, min(scale, stretches[0] * SHEAR_MARGIN), max(scale, stretches[1] / SHEAR_MARGIN))

    rest_heights = (rest - rest[:, :2] @ rest_jacobian)[:, 2]
    heights = (current - rest[:, :2] @ jacobian) @ surface.up
    energy = rest_heights @ rest_heights + 1e-18
    height_scale = heights @ rest_heights / energy
    margin = GATE_SIGMAS * np.sqrt((np.var(heights - height_scale * rest_heights) + MIN_NOISE_SIGMA**2) / energy)
    return ShapeChange(float(scale), stretches, float(np.clip(1.0, height_scale - margin, height_scale + margin)))


def _is_optical_frame(positions: Array, pixels: Array) -> bool:
    """Return whether a pinhole camera at the origin, facing along z, projects `positions` to `pixels`."""
    if (positions[:, 2] <= 0).any() or not np.isfinite(pixels).all():
        return False
    rays = positions[:, :2] / positions[:, 2:]
    is_in_view = bool(abs(rays).max() < 1.5)
    rays = (rays - rays.mean(0)).ravel()
    pixels = (pixels - pixels.mean(0)).ravel()
    focal_length = max(float(rays @ pixels / (rays @ rays)), 0.0)
    return is_in_view and bool(np.std(pixels - focal_length * rays) < MAX_REPROJECTION_RATIO * np.std(pixels))


def _exceeds_ratio(ratio: float, limit: float) -> bool:
    return not 1 / limit <= ratio <= limit


def _create_error(change: str, status: Status = Status.OFF_THE_PATCH) -> SurfaceFitError:
    hint = "and start a new scan" if status == Status.NEW_EPOCH else "or start a new scan if the change is real"
    return SurfaceFitError(
        status, f"the surface {change}, which is implausible for tissue: check the zoom and the calibration, {hint}"
    )
