"""Matches each point's templates, and decides which matches to accept.

Lengths are fractions of the working image's width, times are seconds, and variances are in working pixels squared.
"""

from typing import NamedTuple

from stir_tracking.tracking.tether.arrays import DeviceArray, compute_norms, get_namespace, select_best, select_vectors
from stir_tracking.tracking.tether.matcher import CONVERGED_STEP, MATCH_CONFIDENCE, FeaturePyramid, Matches, Templates
from stir_tracking.tracking.tether.points import REFRESHED, PointState

# A point's candidates: its query template from three starts, its refreshed template, and the frame-to-frame flow.
AT_GUESS, AT_EXPECTED, AT_SEARCH, BY_REFRESHED, BY_FLOW = range(5)
BY_QUERY = slice(BY_REFRESHED)
BY_STORED = slice(BY_FLOW)

SAME_POSITION = 0.012
LONG_FRAME_INTERVAL = 0.11  # above it, a moving instrument is never at one position twice, so nothing is confirmed
FLOW_ONLY_TIMEOUT = 0.31
CHROMATICITY_STEP = 0.1  # each such change after the first divides the odds of a match by e
HIGH_CONFIDENCE = 0.85
VERY_HIGH_CONFIDENCE = 0.97
LOW_VARIANCE = 0.5
MEDIUM_VARIANCE = 2.0
HIGH_VARIANCE = 5.0


class PointPrior(NamedTuple):
    """Each point's position according to the motion field and one template."""

    flow: Matches
    """Of a confident point's query template, and of any other point's previous-frame template."""
    motion: DeviceArray
    """Of the tissue there, or of the point's owner."""
    expected: DeviceArray
    guess: DeviceArray


class Observation(NamedTuple):
    is_found: DeviceArray
    is_anchored: DeviceArray
    """The query template matched."""
    confidence: DeviceArray
    """Of the query or the refreshed template."""
    position: DeviceArray
    variance: DeviceArray


def predict_points(points: PointState, flow: Matches, motion: DeviceArray, width: int) -> PointPrior:
    # Far outside the image the field only extrapolates, and must not diverge.
    expected = (points.expected + motion).clip(-width, 2 * width)
    guess = select_vectors(flow.confidences > MATCH_CONFIDENCE, flow.positions, points.position + motion)
    return PointPrior(flow, motion, expected, guess)


def match_candidates(points: PointState, pyramid: FeaturePyramid, queries: Templates, prior: PointPrior) -> Matches:
    """Return the candidates (5, points). A confident point whose flow matched needs no more matches."""
    xp = get_namespace(prior.expected)
    flow = prior.flow
    has_flow = flow.confidences > MATCH_CONFIDENCE
    is_settled = points.is_confident & has_flow
    is_uncertain = points.is_active & ~is_settled
    is_displaced = is_uncertain & (compute_norms(prior.expected - prior.guess) > CONVERGED_STEP)
    needs_search = is_uncertain & ~(has_flow & (points.unanchored_time == 0))
    active_mask = xp.stack([is_uncertain, is_displaced, needs_search, is_uncertain])
    searched = pyramid.search_templates(queries, needs_search, prior.guess)
    starts = xp.stack([prior.guess, prior.expected, searched, prior.guess])
    indices = xp.stack([queries.indices, queries.indices, queries.indices, queries.indices + REFRESHED])
    stored = pyramid.match_templates(Templates(queries.table, indices), starts, active_mask)

    positions, variances, confidences = (
        xp.concatenate([of_stored, of_flow[None]]) for of_stored, of_flow in zip(stored, flow, strict=True)
    )
    positions[AT_GUESS] = select_vectors(is_settled, flow.positions, positions[AT_GUESS])
    variances[AT_GUESS] = xp.where(is_settled, flow.variances, variances[AT_GUESS])
    confidences[AT_GUESS] = xp.where(is_settled, flow.confidences, confidences[AT_GUESS])
    colour_change = compute_norms(pyramid.sample_chromaticity(positions) - points.chromaticity)
    confidences = _penalize_colour_change(confidences, colour_change)

    # A template with a lens artifact also matches where only that artifact is, so the motion field must agree.
    has_drifted = compute_norms(positions - prior.expected) > SAME_POSITION * pyramid.width
    is_suspect = (points.has_lens_artifact & has_drifted).reshape(-1)
    is_on_artifact = pyramid.is_near_lens_artifact(positions.reshape(-1, 2), is_suspect).reshape(confidences.shape)
    return Matches(positions, variances, confidences * ~is_on_artifact)


def select_observation(
    points: PointState,
    candidates: Matches,
    prior: PointPrior,
    is_same_scene: DeviceArray,
    elapsed: DeviceArray,
    width: int,
) -> Observation:
    xp = get_namespace(elapsed)
    positions, variances, confidences = candidates
    is_plausible = compute_norms(positions - prior.expected) < points.search_radius
    is_continuous = (compute_norms(positions - prior.guess) < SAME_POSITION * width) & points.is_tracked
    is_strong = (confidences > VERY_HIGH_CONFIDENCE) & (variances < LOW_VARIANCE)

    # Repeated tries find weak matches, so the farther a match is from the prior, the better it must be.
    # A degraded query template may not pull a point away from the match of its refreshed template.
    is_good = (confidences > HIGH_CONFIDENCE) & (variances < HIGH_VARIANCE)
    may_jump = ~(is_continuous & is_good & (variances < MEDIUM_VARIANCE))[BY_REFRESHED]
    is_steady = is_continuous & (is_good | (is_plausible & (confidences > MATCH_CONFIDENCE)))
    is_eligible = is_strong | (is_same_scene & (is_steady | (is_plausible & is_good & may_jump)))
    drifts = xp.stack([points.refreshed_drift, points.previous_drift])
    variances = xp.concatenate([variances[BY_QUERY], variances[BY_REFRESHED:] + drifts])
    scores = (confidences / variances) ** 2

    # Reacquisition needs one position on two successive frames, or a strong match near the prior.
    is_repeated = compute_norms(positions - (points.unconfirmed + prior.motion)) < SAME_POSITION * width
    is_confirmed = is_repeated | (is_plausible & (elapsed > LONG_FRAME_INTERVAL))
    is_confirmed[:AT_SEARCH] |= is_strong[:AT_SEARCH] & (points.search_radius > 0)
    best_position = _select_best_position(positions[BY_STORED], (scores * is_eligible)[BY_STORED])
    points.unconfirmed = select_vectors(is_eligible[BY_STORED].any(0), best_position, 0 * best_position - width)
    is_accepted = is_eligible & (is_continuous | is_confirmed)
    confidence = xp.amax((confidences * is_accepted)[BY_STORED], 0)
    is_anchored = is_accepted[BY_QUERY].any(0)

    # An instrument's edge drags the flow along. So off instruments, it counts only while a stored template agrees.
    is_recent = points.unanchored_time < FLOW_ONLY_TIMEOUT
    is_supported = is_plausible[BY_FLOW] & ((confidence > MATCH_CONFIDENCE) | is_recent)
    has_flow = points.is_tracked & (confidences[BY_FLOW] > MATCH_CONFIDENCE)
    is_accepted[BY_FLOW] = is_same_scene & has_flow & (is_supported | points.has_owner)
    position, variance = _fuse_matches(positions, variances, scores * is_accepted, width)
    is_found = is_accepted.any(0)
    return Observation(is_found, is_anchored, confidence, select_vectors(is_found, position, prior.expected), variance)


def _fuse_matches(
    positions: DeviceArray, variances: DeviceArray, weights: DeviceArray, width: int
) -> tuple[DeviceArray, DeviceArray]:
    """Average the matches near the best. Newer templates drift, so they count only beside an imprecise query match."""
    weights[BY_REFRESHED:] *= ~((weights > 0) & (variances < MEDIUM_VARIANCE))[BY_QUERY].any(0)
    weights = weights * (compute_norms(positions - _select_best_position(positions, weights)) < SAME_POSITION * width)
    position = (weights[..., None] * positions).sum(0) / (weights.sum(0)[:, None] + 1e-30)
    return position, get_namespace(positions).amin(variances + (weights == 0) * 1e3, 0)


def _penalize_colour_change(confidences: DeviceArray, change: DeviceArray) -> DeviceArray:
    """The network does not see colour, which is what distinguishes a jaw from the tissue behind it."""
    odds = get_namespace(confidences).exp((1 - change / CHROMATICITY_STEP).clip(-50, 0))
    return confidences * odds / (confidences * odds + (1 - confidences))


def _select_best_position(positions: DeviceArray, weights: DeviceArray) -> DeviceArray:
    """Return the position of highest weight. A match of the query template outranks all others."""
    ranks = weights + 0
    ranks[BY_REFRESHED:] *= ~(weights[BY_QUERY] > 0).any(0)
    return select_best(ranks, positions)[0]
