"""Cuts a lab's videos into clips of a few seconds at the working size, and holds some out for validation."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.sources.videos.video import open_video
from stir_tracking.tracking.tether.matcher import compute_working_size

CLIP_FRAME_COUNT = 24
FRAME_STRIDE = 5
MAX_CLIP_COUNT = 80
VALIDATION_FRACTION = 0.25


class UnlabelledClip(NamedTuple):
    images: Array
    """RGB uint8, (frames, H, W, 3)."""
    period: float
    """Seconds between them."""


def read_clips(videos: Sequence[Path], width: int) -> tuple[list[UnlabelledClip], list[UnlabelledClip]]:
    """Return the training clips, and the last quarter as validation clips. Long videos are subsampled evenly."""
    clips: list[UnlabelledClip] = []
    stride = 1
    for index, clip in enumerate(clip for video in videos for clip in _cut_clips(video, width)):
        if index % stride == 0:
            clips.append(clip)
        if len(clips) > MAX_CLIP_COUNT:
            clips = clips[::2]
            stride *= 2
    if len(clips) < 2:
        raise StirError(
            f"the videos are too short for training and validation: use {2 * CLIP_FRAME_COUNT * FRAME_STRIDE} frames "
            "or more"
        )
    validation_count = max(round(VALIDATION_FRACTION * len(clips)), 1)
    return clips[:-validation_count], clips[-validation_count:]


def _cut_clips(video: Path, width: int) -> Iterator[UnlabelledClip]:
    recording = open_video(video)
    images = (
        cv2.resize(frame.left, compute_working_size(frame.size, width), interpolation=cv2.INTER_AREA)
        for frame in itertools.islice(recording.frames(), 0, None, FRAME_STRIDE)
    )
    for batch in itertools.batched(images, CLIP_FRAME_COUNT):
        if len(batch) == CLIP_FRAME_COUNT and len({image.shape for image in batch}) == 1:
            yield UnlabelledClip(np.array(batch), FRAME_STRIDE / recording.rate)
