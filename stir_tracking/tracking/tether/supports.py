"""Support points: spread over the image to measure the scene's motion, each with one template until that degrades."""

from dataclasses import dataclass

import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import (
    DeviceArray,
    StructOfArrays,
    compute_distances,
    compute_norms,
    get_namespace,
    select_vectors,
)
from stir_tracking.tracking.tether.matcher import FeaturePyramid, Matches
from stir_tracking.tracking.tether.motion_field import MotionField

GRID_SHAPE = (8, 6)
SUPPORT_COUNT = GRID_SHAPE[0] * GRID_SHAPE[1]
# A template is resampled when its match is worse than either.
REFRESH_CONFIDENCE = 0.9
REFRESH_VARIANCE = 1.0
MIN_SPACING = 0.03  # of the width
MIN_MATCHED_FRACTION = 0.2
# Seconds.
UNMATCHED_TIMEOUT = 0.3
RESIDUAL_TIME_CONSTANT = 1.0
PEAK_RISE_TIME = 0.2
# Widths per second. A new support may be on an instrument.
TISSUE_RESIDUAL_SPEED = 0.01
INITIAL_RESIDUAL_SPEED = 0.1


@dataclass
class SupportState(StructOfArrays):
    is_active: DeviceArray
    position: DeviceArray
    velocity: DeviceArray
    unmatched_time: DeviceArray
    """Seconds since the template last matched."""
    is_continuous: DeviceArray
    """It matched on this frame and on the previous one."""
    residual_velocity: DeviceArray
    """The velocity relative to the motion field, averaged over `RESIDUAL_TIME_CONSTANT` so that noise cancels."""
    peak_residual_speed: DeviceArray
    """The recent peak of that speed. It is high on instruments."""

    @staticmethod
    def create(positions: DeviceArray, is_active: DeviceArray, width: int) -> "SupportState":
        zeros = positions[:, 0] * 0
        return SupportState(
            is_active=is_active,
            position=positions + 0,
            velocity=positions * 0,
            unmatched_time=zeros,
            is_continuous=zeros > 0,
            residual_velocity=positions * 0,
            peak_residual_speed=zeros + INITIAL_RESIDUAL_SPEED * width,
        )

    @property
    def is_visible(self) -> DeviceArray:
        return self.is_active & (self.unmatched_time == 0)

    def is_same_scene(self, flow: Matches) -> DeviceArray:
        """Return false on a blank frame or after a scene cut, when any match is probably accidental."""
        return (flow.confidences > REFRESH_CONFIDENCE).sum() >= MIN_MATCHED_FRACTION * self.is_active.sum()

    def fit_field(self, flow: Matches, is_matched: DeviceArray, width: int) -> MotionField:
        """Fit the motion field to `flow`. A reacquired support has weight 0.1, as its displacement includes drift."""
        relative_speed = self.peak_residual_speed / (TISSUE_RESIDUAL_SPEED * width)
        weights = is_matched * (0.1 + 0.9 * self.is_visible) / (relative_speed + 1) ** 4
        return MotionField(self.position, flow.positions - self.position, weights, width).downweight_outliers()

    def update_motion(
        self, flow: Matches, is_matched: DeviceArray, field_motion: DeviceArray, elapsed: DeviceArray
    ) -> DeviceArray:
        """Move each support to its match, or with the field. Return the mask of templates to resample."""
        xp = get_namespace(field_motion)
        self.is_continuous = is_matched & self.is_visible
        displacement = select_vectors(is_matched, flow.positions - self.position, field_motion)

        slow_rate = (elapsed * self.is_continuous / RESIDUAL_TIME_CONSTANT).clip(max=1)
        fast_rate = (elapsed * self.is_continuous / PEAK_RISE_TIME).clip(max=1)
        innovation = (displacement - field_motion) / elapsed - self.residual_velocity
        self.residual_velocity = self.residual_velocity + slow_rate[:, None] * innovation
        excess = compute_norms(self.residual_velocity) - self.peak_residual_speed
        self.peak_residual_speed = self.peak_residual_speed + xp.where(excess > 0, fast_rate, slow_rate) * excess

        self.position = self.position + displacement
        self.velocity = select_vectors(self.is_continuous, displacement, field_motion) / elapsed
        self.unmatched_time = (self.unmatched_time + elapsed) * ~is_matched
        return is_matched & ((flow.confidences < REFRESH_CONFIDENCE) | (flow.variances > REFRESH_VARIANCE))

    def reinitialize_expired(self, pyramid: FeaturePyramid, grid_positions: DeviceArray) -> DeviceArray:
        """Move lost and crowded supports to the emptiest textured grid positions. Return the mask of those moved."""
        xp = get_namespace(grid_positions)
        width = pyramid.width
        min_spacing = MIN_SPACING * width
        is_near = compute_distances(self.position, self.position) < min_spacing
        is_crowded = xp.tril(is_near & self.is_visible, -1).any(1)
        is_expired = ~self.is_active | (self.unmatched_time > UNMATCHED_TIMEOUT) | is_crowded

        clearances = xp.amin(compute_distances(grid_positions, self.position) + is_expired * width, 1).clip(max=width)
        clearances = clearances * pyramid.is_interior(grid_positions)
        targets = xp.argsort(-clearances)[is_expired.cumsum(0) - 1]
        is_reinitialized = is_expired & (clearances[targets] > min_spacing)
        # A blank image has no free position, so its expired supports stay active.
        self.is_active = self.is_active & ~(is_expired & is_reinitialized.any())
        self.replace_where(is_reinitialized, SupportState.create(grid_positions[targets], is_reinitialized, width))
        return is_reinitialized


def compute_grid_positions(size: Size) -> Array:
    """Return the positions (SUPPORT_COUNT, 2) at which supports start."""
    columns, rows = GRID_SHAPE if size[0] >= size[1] else GRID_SHAPE[::-1]
    fractions = np.stack(np.meshgrid((np.arange(columns) + 0.5) / columns, (np.arange(rows) + 0.5) / rows), -1)
    return fractions.reshape(-1, 2) * size - 0.5
