"""A point on an instrument moves with its owner: the nearest support that has the same residual velocity.

Lengths are fractions of the working image's width, and speeds are widths per second.
"""

from stir_tracking.tracking.tether.arrays import (
    DeviceArray,
    compute_distances,
    compute_norms,
    get_namespace,
    select_vectors,
)
from stir_tracking.tracking.tether.observation import CHROMATICITY_STEP
from stir_tracking.tracking.tether.points import PointState
from stir_tracking.tracking.tether.supports import SupportState

MIN_RESIDUAL_SPEED = 0.02
MAX_DISTANCE = 0.3
MAX_VELOCITY_MISMATCH = 0.7  # of the point's residual speed


def select_prior_motion(
    points: PointState, support_motion: DeviceArray, is_support_matched: DeviceArray, field_motion: DeviceArray
) -> DeviceArray:
    """Return each point's prior displacement (N, 2): its owner's if that matched, and otherwise the field's."""
    has_matched_owner = points.has_owner & is_support_matched[points.owner]
    return select_vectors(has_matched_owner, support_motion[points.owner], field_motion)


def assign_owners(
    points: PointState,
    supports: SupportState,
    chromaticities: DeviceArray,
    weights: DeviceArray,
    is_reinitialized: DeviceArray,
    width: int,
) -> None:
    """Update `owner` from the supports' `chromaticities` and field `weights`. A point at rest keeps its owner.

    Deforming tissue has residual velocity too. So the point's colour must be nearer the owner's than the tissue's is.
    """
    xp = get_namespace(is_reinitialized)
    speed = compute_norms(points.residual_velocity)
    tissue_chromaticity = (weights[:, None] * chromaticities).sum(0) / (weights.sum() + 1e-30)
    max_colour_distance = compute_norms(tissue_chromaticity - chromaticities) - CHROMATICITY_STEP
    has_same_colour = compute_distances(points.chromaticity, chromaticities) < max_colour_distance
    mismatch = compute_distances(points.residual_velocity, supports.residual_velocity)
    is_eligible = supports.is_visible & has_same_colour & (mismatch < MAX_VELOCITY_MISMATCH * speed[:, None])
    distances = compute_distances(points.position, supports.position) + width * ~is_eligible

    is_moving = points.is_mobile & (points.is_measured | points.has_owner) & (speed > MIN_RESIDUAL_SPEED * width)
    owner_mismatch = compute_norms(points.residual_velocity - supports.residual_velocity[points.owner])
    has_separated = points.is_measured & (owner_mismatch > MIN_RESIDUAL_SPEED * width)
    keeps_owner = points.has_owner & ~has_separated & ~is_reinitialized[points.owner]
    points.has_owner = xp.where(is_moving, xp.amin(distances, 1) < MAX_DISTANCE * width, keeps_owner)
    points.owner = xp.where(is_moving, distances.argmin(1), points.owner)
