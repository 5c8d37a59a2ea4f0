"""The losses of tether's network, and its metrics on procedural video. Lengths are pixels of the working image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stir_tracking.tracking.tether.network import STRIDES
from stir_tracking.tracking.tether.point_update import SEARCH_LOGIT_SCALE, PointUpdate, RawMatches
from stir_tracking.training.video.tracks import TrackLabels

SEARCH_WEIGHT = 0.3
MATCH_RANGE = 56
MATCH_TOLERANCE = 6
VISIBILITY_TOLERANCE = 4
TEMPLATE_TOLERANCE = 2
ACCURACY_THRESHOLDS = (0.7, 1.4, 2.8, 5.6, 11.2)


class TrackPredictions(NamedTuple):
    """The fields of `PointUpdate` that have a loss, as (scenes, frames, points, ...)."""

    positions: Tensor
    visibility_logits: Tensor
    log_errors: Tensor
    average_rates: Tensor
    prior_positions: Tensor
    fitted_motions: Tensor
    match_starts: Tensor
    match_outputs: Tensor
    candidate_logits: Tensor
    cluster_means: Tensor

    @staticmethod
    def stack_updates(updates: Sequence[PointUpdate]) -> "TrackPredictions":
        frames = [
            (
                update.state.position,
                update.visibility_logits,
                update.log_errors,
                update.average_rates,
                update.prior.position,
                update.prior.fitted_motion,
                *update.matches,
                update.candidate_logits,
                update.cluster_means,
            )
            for update in updates
        ]
        return TrackPredictions(*(torch.stack(values, 1) for values in zip(*frames, strict=True)))


class LabelHistory(NamedTuple):
    """The last frame of the previous step, as (scenes, points, ...)."""

    true_position: Tensor
    predicted_position: Tensor
    is_visible: Tensor
    average_error: Tensor
    """Of the positions from which the average template was sampled."""


def compute_lengths(vectors: Tensor) -> Tensor:
    """Return the Euclidean norms of the last axis, smoothed so that the gradient is finite at zero."""
    return (vectors.square().sum(-1) + 1e-6).sqrt()


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """The denominator has one extra unit of weight, so that the result is zero without any weight."""
    return (values * weights).sum() / (weights.sum() + 1)


def compute_match_loss(matches: RawMatches, targets: Tensor, is_visible: Tensor, weights: Tensor) -> Tensor:
    """Return the matcher's own loss, which keeps it calibrated for stereo and for registration."""
    errors = compute_lengths(matches.positions - targets)
    is_in_range = is_visible & ((matches.starts - targets).abs().amax(-1) < MATCH_RANGE)
    calibration = errors.detach().clamp(max=30) * torch.exp(-matches.log_errors) + matches.log_errors
    regression = (errors + 0.3).log() + 0.02 * errors + 0.2 * calibration
    is_correct = is_visible & (errors < MATCH_TOLERANCE)
    classification = F.binary_cross_entropy_with_logits(matches.logits, is_correct.float(), reduction="none")
    return compute_weighted_mean(regression, weights * is_in_range) + compute_weighted_mean(classification, weights)


def compute_search_loss(similarities: Tensor, cell_centres: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the cross-entropy of `similarities` (..., cells) against the bilinear weights of `targets` (..., 2)."""
    weights_x, weights_y = (1 - (targets[..., None, :] - cell_centres).abs() / STRIDES[-1]).clamp(min=0).unbind(-1)
    log_probabilities = (SEARCH_LOGIT_SCALE * similarities).log_softmax(-1)
    return -SEARCH_WEIGHT * compute_weighted_mean((weights_x * weights_y * log_probabilities).sum(-1), weights)


def compute_tracking_losses(
    predictions: TrackPredictions, labels: TrackLabels, history: LabelHistory, image_size: Tensor
) -> tuple[dict[str, Tensor], LabelHistory]:
    """Return the weighted loss terms by name, and the history for the next step."""
    targets, is_visible, is_valid = labels
    errors = compute_lengths(predictions.positions - targets)
    previous_targets = _shift_frames(history.true_position, targets)
    previous_positions = _shift_frames(history.predicted_position, predictions.positions)
    previous_offsets = previous_positions - previous_targets
    previous_errors = compute_lengths(previous_offsets)
    average_errors = [history.average_error]
    for frame_errors, rates in zip(errors.unbind(1), predictions.average_rates.unbind(1), strict=True):
        average_errors.append(average_errors[-1].lerp(frame_errors.clamp(max=20), rates))
    is_near_image = (2 * targets / image_size - 1).abs().amax(-1) < 2.5
    weights = (is_near_image & is_valid) * (0.35 + 0.65 * is_visible)
    losses = {}

    # A template that was sampled at the wrong position shows other tissue, and has no label.
    is_previous_correct = _shift_frames(history.is_visible, is_visible) & (previous_errors < TEMPLATE_TOLERANCE)
    is_average_correct = torch.stack(average_errors[:-1], 1) < TEMPLATE_TOLERANCE
    ones = torch.ones_like(errors)
    match_weights = torch.stack([ones, 0.7 * is_previous_correct, ones, 0.7 * is_average_correct, 0.4 * ones], -1)
    match_weights = match_weights * (is_valid * (0.3 + 0.7 * (errors < 60)))[..., None]
    match_targets = torch.stack([targets, targets + previous_offsets, targets, targets, targets], -2)
    matches = RawMatches(predictions.match_starts, predictions.match_outputs)
    losses["match"] = 2 * compute_match_loss(matches, match_targets, is_visible[..., None], match_weights)

    motions = targets - previous_targets
    fit_costs = (compute_lengths(predictions.fitted_motions - motions) + 0.15).log()
    prior_costs = (compute_lengths(predictions.prior_positions - previous_positions - motions) + 0.15).log()
    prior_weights = weights * (0.1 + 0.9 * (previous_errors < 15)) * (1.5 - is_visible.float())
    losses["prior"] = 0.5 * compute_weighted_mean(fit_costs + prior_costs, prior_weights)

    log_weights = predictions.candidate_logits.log_softmax(-1)
    costs = (compute_lengths(predictions.cluster_means - targets[..., None, :]) + 0.4).log()
    log_likelihoods = (log_weights - 2 * costs.detach()).logsumexp(-1)
    losses["position"] = 2 * compute_weighted_mean(
        (log_weights.exp() * costs).sum(-1) - 0.15 * log_likelihoods, weights
    )

    is_correct = is_visible & (errors < VISIBILITY_TOLERANCE)
    entropies = F.binary_cross_entropy_with_logits(predictions.visibility_logits, is_correct.float(), reduction="none")
    losses["visibility"] = compute_weighted_mean(entropies, is_valid)

    # The negative log likelihood of a bivariate Student's t distribution.
    scaled_errors = errors * torch.exp(-predictions.log_errors)
    error_costs = 2 * (1 + scaled_errors**2 / 2).log() + 2 * predictions.log_errors
    losses["error"] = 0.3 * compute_weighted_mean(error_costs, weights)
    return losses, LabelHistory(targets[:, -1], predictions.positions[:, -1], is_visible[:, -1], average_errors[-1])


def compute_accuracies(positions: Tensor, labels: TrackLabels, is_on_tool: Tensor) -> dict[str, Tensor]:
    """Return the percentage of visible points within each of `ACCURACY_THRESHOLDS`, averaged over the thresholds."""
    errors = compute_lengths(positions - labels.positions)
    accuracies = 100 * torch.stack([errors < threshold for threshold in ACCURACY_THRESHOLDS]).float().mean(0)
    is_scored = labels.is_visible & labels.is_valid
    return {
        "tissue_accuracy": compute_weighted_mean(accuracies, is_scored & ~is_on_tool[:, None]),
        "tool_accuracy": compute_weighted_mean(accuracies, is_scored & is_on_tool[:, None]),
    }


def _shift_frames(previous: Tensor, values: Tensor) -> Tensor:
    return torch.cat([previous[:, None], values[:, :-1]], 1)
