"""Fine-tunes the matcher on unlabelled video, and validates the result on held-out clips.

It uses three techniques of the STIR challenge's teams: pseudo-labels that pass a forward-backward check, cycle
consistency, and elastic weight consolidation. The per-point network is not trained, so distillation from the initial
weights anchors the match embedding that it reads. Lengths are pixels of the working image.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame
from stir_tracking.pipeline.sequence_runner import SequenceRunner, create_offline_tracker
from stir_tracking.pipeline.track_video import stack_tracked_frames
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.queries import Query
from stir_tracking.tracking.tether.network import TetherNetwork
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.training.augmentation import augment_images
from stir_tracking.training.loop import Schedule, compute_weights_digest, fit_model
from stir_tracking.training.pair_losses import ImagePairs, PairLosses
from stir_tracking.training.video.rendering import SceneRenderer
from stir_tracking.training.video.stream import BatchShape, VideoStream
from stir_tracking.training.video_clips import UnlabelledClip, read_clips
from stir_tracking.utils.atomic_write import write_json
from stir_tracking.utils.checkpoints import save_checkpoint
from stir_tracking.utils.devices import choose_device

POINT_COUNT = 96
MAX_CYCLE_ERROR = 1.0  # at the default working width, 3 px of 1280
AUGMENTED_FRACTION = 0.5
CYCLE_WEIGHT = 0.2
CONSOLIDATION_WEIGHT = 2000.0
EMBEDDING_WEIGHT = 10.0
FISHER_BATCH_COUNT = 8
FISHER_BATCH_SHAPES = {"cuda": BatchShape(24, 1, 192), "cpu": BatchShape(2, 1, 48)}
MAX_FISHER_FRAME_GAP = 100
SIGNIFICANT_GAIN = 2.0  # standard errors


class PseudoLabels(NamedTuple):
    clip: UnlabelledClip
    positions: Array
    """(frames, points, 2)."""
    valid_mask: Array
    """(frames, points): measured, on a track that passes the forward-backward check."""


def adapt_matcher(
    videos: Sequence[Path], settings: TrackerSettings, schedule: Schedule, output_path: Path, checkpoint: Path
) -> dict[str, Any]:
    """Write the weights to `output_path`, and `adapt.json` beside it. Return that file's content."""
    device = choose_device(settings.device)
    network = TetherNetwork.load(settings.weights).to(device)
    initial_network = deepcopy(network)
    _get_matcher(network).requires_grad_()
    training_clips, validation_clips = read_clips(videos, settings.width)
    labels = [labels for labels in _label_clips(training_clips, settings) if labels.valid_mask[1:].any()]
    if not labels:
        raise StirError("no track passes the forward-backward check: use video that shows tissue, in focus")
    torch.manual_seed(schedule.seed)
    importances = _estimate_fisher_information(network, device, schedule)

    def compute_loss() -> Tensor:
        with device:
            pairs = _sample_pair(labels)
        losses = PairLosses(network, pairs)
        terms = zip(
            _get_matcher(network).parameters(), _get_matcher(initial_network).parameters(), importances, strict=True
        )
        consolidation = sum((importance * (weight - initial).square()).sum() for weight, initial, importance in terms)
        return (
            CYCLE_WEIGHT * losses.compute_cycle_loss()
            + losses.compute_supervised_loss()
            + EMBEDDING_WEIGHT * losses.compute_embedding_drift(PairLosses(initial_network, pairs))
            + CONSOLIDATION_WEIGHT * consolidation
        )

    fit_model(network, compute_loss, schedule, checkpoint, (videos, settings, compute_weights_digest(network)))
    before = _label_clips(validation_clips, settings)
    save_checkpoint(output_path, network.cpu().state_dict())
    after = _label_clips(validation_clips, replace(settings, weights=str(output_path)))
    report = _compare_labels(before, after)
    report |= {"training_excerpts": len(labels), "held_out_excerpts": len(validation_clips), **asdict(schedule)}
    write_json(output_path.with_name("adapt.json"), report)
    return report


def _get_matcher(network: TetherNetwork) -> nn.Module:
    return nn.ModuleList([network.encoder, network.head])


def _label_clips(clips: Sequence[UnlabelledClip], settings: TrackerSettings) -> list[PseudoLabels]:
    """The backward pass starts from new queries on the last frame, so it cannot use the forward pass's templates."""
    tracker = create_offline_tracker(settings)
    labels = []
    for index, clip in enumerate(tqdm(clips, desc="tracking", unit="clip", disable=None)):
        images, period = clip
        queries = np.random.default_rng(index).uniform(0.05, 0.95, (POINT_COUNT, 2)) * images.shape[2:0:-1]
        forward, is_measured = _track_clip(tracker, images, period, queries)
        backward, is_measured_backward = _track_clip(tracker, images[::-1], period, forward[-1])
        has_returned = np.linalg.norm(backward[-1] - queries, axis=1) < MAX_CYCLE_ERROR
        is_consistent = is_measured[-1] & is_measured_backward[-1] & has_returned
        labels.append(PseudoLabels(clip, forward, is_measured & is_consistent))
    return labels


def _track_clip(tracker: Tracker, images: Array, period: float, starts: Array) -> tuple[Array, Array]:
    """Return the positions (frames, points, 2), and the mask of those that are measured."""
    queries = [Query(u, v, 0, "a clip") for u, v in starts.clip(0, np.array(images.shape[2:0:-1]) - 1).tolist()]
    frames = (Frame(image, stamp=index * period) for index, image in enumerate(images))
    tracks = stack_tracked_frames(
        SequenceRunner(tracker, queries).run_passes(frames), len(images), len(queries), has_3d=False
    )
    return tracks.pixels, tracks.visible


def _sample_pair(labels: Sequence[PseudoLabels]) -> ImagePairs:
    """Return a clip's first frame and a later one. Augmentation makes them harder than they were for the labeller."""
    (images, _), positions, valid_mask = labels[int(torch.randint(len(labels), ()))]
    later_index = 1 + int(torch.multinomial(torch.tensor(valid_mask[1:].sum(1) + 0.0), 1))
    indices = [0, later_index] if torch.rand(()) < 0.5 else [later_index, 0]
    frames = list((torch.tensor(images[indices]).permute(0, 3, 1, 2) / 255).split(1))
    first, second = augment_images(frames, torch.rand(1, 1, 1, 1)) if torch.rand(()) < AUGMENTED_FRACTION else frames
    start, end = torch.tensor(positions[indices][:, valid_mask[later_index]], dtype=torch.float32).split(1)
    is_visible = torch.ones(end.shape[:2], dtype=torch.bool)
    return ImagePairs(255 * first, 255 * second, start, end, is_visible, is_valid=is_visible)


def _estimate_fisher_information(network: TetherNetwork, device: torch.device, schedule: Schedule) -> list[Tensor]:
    """Return the mean squared gradient of each of the matcher's weights, on pairs of frames of procedural video."""
    batch_count = min(FISHER_BATCH_COUNT, schedule.steps)
    shape = FISHER_BATCH_SHAPES[device.type]
    parameters = list(_get_matcher(network).parameters())
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    with device:
        renderer = SceneRenderer(batch_count * shape.scene_count)
    for _ in range(batch_count):
        with device:
            frame_gaps = MAX_FISHER_FRAME_GAP ** torch.rand(shape.scene_count, 1)
            batch = VideoStream(renderer, shape).generate_batch(frame_gaps - 1)
        first, second = batch.images.unbind(1)
        pairs = ImagePairs(first, second, batch.queries, *(labels[:, 1] for labels in batch.labels))
        gradients = torch.autograd.grad(PairLosses(network, pairs).compute_supervised_loss(), parameters)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient.square() / batch_count
    return totals


def _compare_labels(before: Sequence[PseudoLabels], after: Sequence[PseudoLabels]) -> dict[str, Any]:
    old, new = (100 * np.concatenate([labels.valid_mask[-1] for labels in run]) for run in (before, after))
    standard_error = (new - old).std() / len(old) ** 0.5
    return {
        "returned_before": old.mean(),
        "returned_after": new.mean(),
        "standard_error": standard_error,
        "better": bool((new - old).mean() > SIGNIFICANT_GAIN * standard_error),
    }
