"""Applies an observation to a point's reported state, its templates and its motion.

Lengths are fractions of the working image's width, speeds are widths per second, and times are seconds.
"""

from stir_tracking.tracking.tether.arrays import DeviceArray, compute_norms, get_namespace, select_vectors
from stir_tracking.tracking.tether.matcher import FeaturePyramid, Matches
from stir_tracking.tracking.tether.motion_field import SampledField
from stir_tracking.tracking.tether.observation import (
    AT_GUESS,
    BY_REFRESHED,
    HIGH_CONFIDENCE,
    HIGH_VARIANCE,
    LOW_VARIANCE,
    MEDIUM_VARIANCE,
    VERY_HIGH_CONFIDENCE,
    Observation,
    PointPrior,
)
from stir_tracking.tracking.tether.points import PointState
from stir_tracking.tracking.tether.supports import (
    REFRESH_VARIANCE,
    RESIDUAL_TIME_CONSTANT,
    TISSUE_RESIDUAL_SPEED,
    SupportState,
)

HOLD_CONFIDENCE = 0.6
MAX_CORRECTION_SPEED = 0.3
# From the matcher's squared expected error to a variance per axis. Precise matches are better than it expects.
VARIANCE_SCALE = 0.9
VARIANCE_POWER = 1.3
VARIANCE_FLOOR = 0.003
# An instrument rotates out of the image plane, which shifts its surface against the queried part. This variance is
# added in full at twice this distance from the position that the keyframe predicts.
INSTRUMENT_VARIANCE = 4.0
INSTRUMENT_DISTANCE = 0.03
# Growth of an unmeasured point's standard deviation: at least, without supports, and per unit of their residual speed.
MIN_DRIFT_SPEED = 0.0035
UNSUPPORTED_DRIFT_SPEED = 0.1
RESIDUAL_DRIFT_GAIN = 3.5
MIN_INSTRUMENT_SPEED = 0.08
MIN_SEARCH_RADIUS = 0.009
MAX_SEARCH_RADIUS = 0.25
SEARCH_RADIUS_SPEED = 0.22
CONFIDENT_VARIANCE = 0.3
DRIFT_VARIANCE_PER_FRAME = 0.02


def compute_drift_speeds(field: SampledField, supports: SupportState, width: int) -> DeviceArray:
    """Return pixels per second. The field fits deforming tissue less well, which the supports' residuals show."""
    residual_speeds = field.interpolate_scalar(compute_norms(supports.residual_velocity), supports.is_active)
    base_speeds = (MIN_DRIFT_SPEED + UNSUPPORTED_DRIFT_SPEED * field.sparsity) * width
    return base_speeds + RESIDUAL_DRIFT_GAIN * residual_speeds.clip(min=0)


def update_report(
    points: PointState,
    observation: Observation,
    prior: PointPrior,
    drift_speeds: DeviceArray,
    elapsed: DeviceArray,
    width: int,
) -> None:
    """Decide `is_measured`, with hysteresis. Other points move at a limited speed, and their variance grows."""
    xp = get_namespace(elapsed)
    confidence = observation.confidence
    is_trusted = (confidence > HIGH_CONFIDENCE) | (points.is_measured & (confidence > HOLD_CONFIDENCE))
    points.is_measured = is_trusted & (observation.variance < HIGH_VARIANCE) & ~points.is_repetitive

    motion = select_vectors(observation.is_found, prior.guess - points.position, prior.motion)
    lag = observation.position - points.reported - motion
    remaining_fraction = (1 - MAX_CORRECTION_SPEED * width * elapsed / (compute_norms(lag) + 1e-9)).clip(min=0)
    points.reported = observation.position - lag * (remaining_fraction * ~points.is_measured)[:, None]

    speed = drift_speeds + compute_norms(points.residual_velocity)
    speed = speed + points.is_repetitive * (UNSUPPORTED_DRIFT_SPEED * width)
    predicted_variance = (points.variance**0.5 + speed * elapsed).clip(max=width) ** 2
    measured_variance = VARIANCE_SCALE * observation.variance**VARIANCE_POWER + VARIANCE_FLOOR
    instrument_weight = (points.keyframe_distance / (INSTRUMENT_DISTANCE * width) - 1).clip(0, 1)
    measured_variance = measured_variance + INSTRUMENT_VARIANCE * instrument_weight
    points.variance = xp.where(points.is_measured, measured_variance, predicted_variance)


def select_templates_to_refresh(
    points: PointState, observation: Observation, candidates: Matches, width: int
) -> DeviceArray:
    """Return the mask of points whose refreshed template has degraded while their position is still certain.

    A point that moves against the field only since its query template degraded is dragged by an instrument's edge.
    """
    xp = get_namespace(observation.position)
    _, variances, confidences = candidates
    is_certain = observation.is_anchored & (confidences[AT_GUESS] > VERY_HIGH_CONFIDENCE)
    relative_speed = compute_norms(points.residual_velocity) / (TISSUE_RESIDUAL_SPEED * width)
    points.is_confident = is_certain & points.is_measured & (variances[AT_GUESS] < CONFIDENT_VARIANCE)
    points.is_mobile = points.is_mobile | (is_certain & (variances[AT_GUESS] < MEDIUM_VARIANCE) & (relative_speed > 1))

    is_degraded = (variances[BY_REFRESHED] > LOW_VARIANCE) & (confidences[BY_REFRESHED] > 0)
    is_reliable = (observation.confidence > VERY_HIGH_CONFIDENCE) & (observation.variance < REFRESH_VARIANCE)
    refresh_mask = is_degraded & is_reliable & (points.is_mobile | (relative_speed < 0.5))
    points.refreshed_drift = xp.where(refresh_mask, observation.variance, points.refreshed_drift)
    points.previous_drift = observation.variance + DRIFT_VARIANCE_PER_FRAME
    return refresh_mask


def update_motion(
    points: PointState,
    observation: Observation,
    prior: PointPrior,
    field_motion: DeviceArray,
    is_scene_cut: DeviceArray,
    elapsed: DeviceArray,
    pyramid: FeaturePyramid,
) -> None:
    xp = get_namespace(elapsed)
    width = pyramid.width
    is_continuous = observation.is_found & points.is_tracked
    displacement = observation.position - points.position
    moves_with_owner = points.has_owner & ~observation.is_found & ~points.is_tracked
    rate = (elapsed * (is_continuous | moves_with_owner) / RESIDUAL_TIME_CONSTANT).clip(max=1)
    innovation = (displacement - field_motion) / elapsed - points.residual_velocity
    points.residual_velocity = points.residual_velocity + rate[:, None] * innovation
    points.velocity = displacement * is_continuous[:, None] / elapsed

    # Imprecise matches drift with an instrument's edge, so they do not reset the search radius.
    is_localized = observation.is_anchored & (observation.variance < MEDIUM_VARIANCE)
    radius = xp.where(is_localized, MIN_SEARCH_RADIUS * width, points.search_radius * ~is_scene_cut)
    radius = radius + SEARCH_RADIUS_SPEED * width * elapsed * (radius > 0)
    points.search_radius = radius.clip(max=MAX_SEARCH_RADIUS * width)
    # A point that outruns the tissue is not on the lens: it is a highlight on an instrument.
    excess_speed = (compute_norms(displacement) - compute_norms(field_motion)) / elapsed
    outruns_tissue = is_continuous & is_localized & (excess_speed > MIN_INSTRUMENT_SPEED * width)
    points.has_lens_artifact = points.has_lens_artifact & ~outruns_tissue
    is_on_artifact = pyramid.is_near_lens_artifact(observation.position, points.has_lens_artifact)
    points.expected = select_vectors(is_localized & ~is_on_artifact, observation.position, prior.expected)
    points.unanchored_time = (points.unanchored_time + elapsed) * ~is_localized
    points.position = observation.position
    points.is_tracked = observation.is_found
