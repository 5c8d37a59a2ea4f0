"""The trainable world models by name, and their hyperparameters."""

from typing import NamedTuple

ANCHOR_COUNT = 20
"""Labelled frames per SurgWMBench clip."""
CONTEXT_LENGTH = 5
"""How many of the anchors a forecaster gets as input."""
FUTURE_LENGTH = ANCHOR_COUNT - CONTEXT_LENGTH


class WorldModelSizes(NamedTuple):
    """The field names are keys in stored models."""

    frame: tuple[int, int]
    """The width and height to which frames are resized, regardless of their aspect ratio."""
    cell: int
    """The autoencoder's downsampling factor."""
    coder_width: int
    """The autoencoder's hidden channels."""
    latent: int
    """Latent channels."""
    codes: int
    """The codebook size."""
    width: int
    layers: int
    heads: int
    head_width: int
    """The trajectory head's hidden channels."""
    sampling_steps: int
    batch: int
    rate: float
    """The peak learning rate."""
    steps: int
    """Training steps of the video model. The autoencoder is trained first, for half as many."""


class WorldModelSpec(NamedTuple):
    class_path: str
    """MODULE:CLASS, relative to this package."""
    small: WorldModelSizes
    paper: WorldModelSizes
    mask_probability: float = 0.15


_SMALL_SIZES = WorldModelSizes((64, 64), 8, 16, 8, 256, 64, 2, 4, 64, 8, 4, 2e-3, 400)
WORLD_MODELS = {
    "videogpt": WorldModelSpec(
        "videogpt:VideoGpt",
        small=_SMALL_SIZES,
        paper=WorldModelSizes((128, 128), 4, 240, 256, 2048, 576, 8, 4, 240, 0, 2, 3e-4, 200_000),
    ),
    "ivideogpt": WorldModelSpec(
        "ivideogpt:IVideoGpt",
        small=_SMALL_SIZES,
        paper=WorldModelSizes((256, 256), 16, 256, 64, 8192, 768, 12, 12, 768, 0, 4, 1e-4, 200_000),
        mask_probability=0.2,
    ),
    "hierasurg": WorldModelSpec(
        "hierasurg:HieraSurg",
        small=_SMALL_SIZES,
        paper=WorldModelSizes((512, 288), 8, 128, 16, 0, 1920, 30, 30, 256, 50, 4, 1e-4, 200_000),
    ),
    "surgsora": WorldModelSpec(
        "surgsora:SurgSora",
        small=_SMALL_SIZES._replace(width=32, layers=1, heads=2, batch=2),
        paper=WorldModelSizes((256, 256), 8, 128, 4, 0, 320, 2, 5, 512, 25, 1, 1e-4, 200_000),
        mask_probability=0.2,
    ),
}
