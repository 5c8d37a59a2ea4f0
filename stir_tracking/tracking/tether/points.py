"""The state of the caller's points, and which of them are `measured`. Lengths are pixels of the working image."""

import math
from dataclasses import dataclass

from stir_tracking.tracking.tether.arrays import DeviceArray, compute_norms, get_namespace, select_vectors
from stir_tracking.tracking.tether.matcher import FeaturePyramid
from stir_tracking.tracking.tether.motion_field import MotionField
from stir_tracking.tracking.tether.motion_prior import RecurrentState
from stir_tracking.tracking.tether.network import DARK_LEVEL, MID_LOG_BRIGHTNESS
from stir_tracking.tracking.tether.point_update import AVERAGE_MATCH, QUERY_MATCH, PointUpdate, RawMatches

# Visibility logits at which a point becomes measured, and stops being measured.
ACQUIRE_LOGIT = 1.2
HOLD_LOGIT = 0.8
# Grades of a match at the point's position: the least logit, and the largest expected error.
CONCLUSIVE_MATCH = 3.5, 0.7
PRECISE_MATCH = 2.0, 1.5
GOOD_MATCH = 2.0, 2.5
FAIR_MATCH = 1.0, 3.0
MAX_CONFIRMED_ERROR = 1.5
MAX_CHROMATICITY_CHANGE = 0.5
GLARE_BRIGHTNESS = math.log(220 + DARK_LEVEL) - MID_LOG_BRIGHTNESS
MAX_GLARE_DRIFT = 5.0
MAX_TISSUE_DISTANCE = 2.0
RELOCALIZATION_DELAY = 0.31  # seconds
INITIAL_VARIANCE = 0.05
# From a squared error scale to a variance per axis.
VARIANCE_SCALE = 3.0
# An instrument rotates out of the image plane, which moves its surface against the part that was meant.
INSTRUMENT_VARIANCE = 4.0
# Widths per second: the fastest correction of an unmeasured point, and the least growth of its standard deviation.
MAX_CORRECTION_SPEED = 0.3
MIN_DRIFT_SPEED = 0.0035
UNCONSTRAINED_DRIFT_SPEED = 0.1  # without supports, or for a point that cannot be matched


@dataclass
class PointState(RecurrentState):
    is_matchable: DeviceArray
    """The query has texture, and that texture does not repeat nearby."""
    tissue_position: DeviceArray
    """The query, propagated by the motion field alone."""
    keyframe_distance: DeviceArray
    """From the position that its keyframe predicted when it was last measured, in units of that one's tolerance."""
    has_lost_scene: DeviceArray
    """The supports were lost, as in a scene cut, and neither the point nor its keyframe has been found since."""
    is_measured: DeviceArray
    unmeasured_time: DeviceArray
    """Seconds."""
    reported: DeviceArray
    """The reported position. It is continuous while the point is not measured."""
    variance: DeviceArray

    @staticmethod
    def from_queries(positions: DeviceArray, colours: DeviceArray, is_textured: DeviceArray) -> "PointState":
        zeros = positions[:, 0] * 0
        return PointState(
            **vars(RecurrentState.create(positions, colours)),
            is_matchable=is_textured | False,
            tissue_position=positions + 0,
            keyframe_distance=zeros + 0,
            has_lost_scene=zeros > 0,
            is_measured=is_textured | False,
            unmeasured_time=zeros + 0,
            reported=positions + 0,
            variance=zeros + INITIAL_VARIANCE,
        )

    @property
    def is_on_tissue(self) -> DeviceArray:
        """False for a point that moves against the scene, as on an instrument."""
        return self.keyframe_distance < MAX_TISSUE_DISTANCE

    def apply_registration(self, positions: DeviceArray, tolerances: DeviceArray) -> None:
        """Compare with the `positions` that a keyframe predicts, and move lost tissue points there."""
        distances = compute_norms(positions - self.position) / tolerances
        self.keyframe_distance = get_namespace(distances).where(self.is_measured, distances, self.keyframe_distance)
        self.has_lost_scene = self.has_lost_scene & False
        has_drifted = self.is_on_tissue & (self.unmeasured_time > RELOCALIZATION_DELAY) & (distances > 1)
        self.position = select_vectors(has_drifted, positions, self.position)
        self.residual_velocity = self.residual_velocity * ~has_drifted[:, None]

    def apply_update(
        self, update: PointUpdate, pyramid: FeaturePyramid, field: MotionField, elapsed: DeviceArray
    ) -> None:
        """Take the network's new state, and decide what to report."""
        xp = get_namespace(elapsed)
        width = pyramid.width
        prior_position = update.prior.position
        prior_motion = prior_position - self.position
        has_same_colour = compute_norms(update.colours - self.mean_colour) < MAX_CHROMATICITY_CHANGE
        vars(self).update(vars(update.state))
        tissue_position = self.tissue_position + field.compute_motion(self.tissue_position)
        self.tissue_position = tissue_position.clip(-width, 2 * width)

        # A highlight follows the light and not the tissue, so a query on one counts only while both agree.
        has_drifted = compute_norms(self.position - self.tissue_position) > MAX_GLARE_DRIFT
        follows_glare = (self.query_colour[:, 2] > GLARE_BRIGHTNESS) & has_drifted
        is_valid = self.is_matchable & pyramid.is_textured(self.position) & has_same_colour & ~follows_glare
        # Repeated searches in an unrelated scene find weak matches.
        is_valid = is_valid & (~self.has_lost_scene | self._has_match(update, QUERY_MATCH, *CONCLUSIVE_MATCH))
        logits = update.visibility_logits
        is_visible = (logits > ACQUIRE_LOGIT) | (self.is_measured & (logits > HOLD_LOGIT))
        is_confirmed = is_valid & self._is_confirmed(update)
        self.is_measured = (is_valid & is_visible) | is_confirmed
        self.has_lost_scene = self.has_lost_scene & ~self.is_measured
        self.unmeasured_time = (self.unmeasured_time + elapsed) * ~self.is_measured

        corrected = prior_position + pyramid.correct_shrinkage(self.position - prior_position)
        target = select_vectors(follows_glare, self.tissue_position, corrected)
        lag = target - self.reported - prior_motion
        remaining_fraction = (1 - MAX_CORRECTION_SPEED * width * elapsed / (compute_norms(lag) + 1e-9)).clip(min=0)
        self.reported = target - lag * (remaining_fraction * ~self.is_measured)[:, None]

        errors = xp.exp(update.log_errors)
        errors = xp.where(is_confirmed, errors.clip(max=MAX_CONFIRMED_ERROR), errors)
        # Precise matches are better on real video than the network expects.
        variance = VARIANCE_SCALE * errors**2 * errors.clip(max=1) ** 0.35
        instrument_weight = (2 * self.keyframe_distance / MAX_TISSUE_DISTANCE - 1).clip(0, 1)
        variance = variance + INSTRUMENT_VARIANCE * instrument_weight
        is_constrained = (field.weights > 0).any() & self.is_matchable
        drift_speed = (MIN_DRIFT_SPEED + UNCONSTRAINED_DRIFT_SPEED * ~is_constrained) * width
        grown_variance = (self.variance**0.5 + drift_speed * elapsed).clip(max=width) ** 2
        self.variance = xp.maximum(variance, grown_variance * ~self.is_measured)

    def _is_confirmed(self, update: PointUpdate) -> DeviceArray:
        """Real tissue changes its appearance faster than the training scenes, which the network takes for occlusion.

        Weaker matches, and the average template, which drifts on an instrument, count only for a point that its
        keyframe also predicts.
        """
        is_weakly_confirmed = self._has_match(update, QUERY_MATCH, *FAIR_MATCH)
        is_weakly_confirmed = is_weakly_confirmed | self._has_match(update, AVERAGE_MATCH, *PRECISE_MATCH)
        return self._has_match(update, QUERY_MATCH, *GOOD_MATCH) | (is_weakly_confirmed & (self.keyframe_distance < 1))

    def _has_match(self, update: PointUpdate, index: int, min_logit: float, max_error: float) -> DeviceArray:
        match = RawMatches(update.matches.starts[:, index], update.matches.outputs[:, index])
        is_near = compute_norms(match.positions - self.position) < MAX_CONFIRMED_ERROR
        return is_near & (match.logits > min_logit) & (match.log_errors < math.log(max_error))
