"""Colour as evidence for an instrument or for glare. Pale tissue is similar, so colour alone excludes no point."""

import numpy as np

from stir_tracking.frames import Array

PATCH_RADIUS = 0.012  # of the image's longer side
BORDER_RADIUS = 0.03  # of the image's longer side
SCENE_SAMPLE_COUNT = 40  # along the image's longer side
INTENSITY_OFFSET = 20.0  # of 255
MIN_ILLUMINATED_INTENSITY = 30  # of 255
MAX_BORDER_INTENSITY = 20  # of 255
MIN_SCENE_CHROMA = 0.06  # below this, the image is monochrome
MIN_TISSUE_CHROMA = 0.35  # of the scene's, along the scene's hue
MAX_CHROMA_DISTANCE = 0.15
MAX_LOG_INTENSITY_DISTANCE = 0.4
MIN_MATCHING_FRACTION = 0.75  # of a patch's samples
_PATCH_GRID = np.stack(np.meshgrid(*[np.linspace(-1, 1, 5)] * 2), -1).reshape(-1, 2)


def sample_patches(image: Array, pixels: Array, radius: float = PATCH_RADIUS) -> Array:
    """Return the colours on a grid around each pixel, as (pixels, samples, channels)."""
    patches = np.nan_to_num(pixels)[:, None] + radius * max(image.shape[:2]) * _PATCH_GRID
    indices = patches.round().clip(0, np.array(image.shape[1::-1]) - 1).astype(int)
    return np.atleast_3d(image)[indices[..., 1], indices[..., 0]].astype(float)


def detect_black_border(image: Array, pixels: Array) -> Array:
    """Return whether each pixel is on or beside a black area, such as the endoscope's mask."""
    return (sample_patches(image, pixels, BORDER_RADIUS).max(2) <= MAX_BORDER_INTENSITY).mean(1) > 0.1


def match_colours(patches: Array, references: Array) -> Array:
    """Return whether most of each patch resembles one of its `references`, which are (pixels, k, channels)."""
    differences = _compute_colour_features(patches[:, :, None]) - _compute_colour_features(references[:, None])
    return ((differences**2).sum(-1) < 1).any(2).mean(1) >= MIN_MATCHING_FRACTION


def detect_atypical_colour(image: Array, pixels: Array) -> Array | None:
    """Return whether each pixel's patch lacks the scene's dominant colour, or None for a monochrome image."""
    stride = max(max(image.shape[:2]) // SCENE_SAMPLE_COUNT, 1)
    samples = np.concatenate(np.atleast_3d(image)[::stride, ::stride])
    chromas = _compute_chroma(samples[samples.max(1) > MIN_ILLUMINATED_INTENSITY].astype(float))
    if not len(chromas):
        return None
    # Without the least saturated quartile, so that instruments may fill half of the image.
    magnitudes = np.linalg.norm(chromas, axis=1)
    scene_chroma = np.median(chromas[magnitudes >= np.quantile(magnitudes, 0.25)], axis=0)
    if np.linalg.norm(scene_chroma) < MIN_SCENE_CHROMA:
        return None
    patch_chromas = _compute_chroma(sample_patches(image, pixels).mean(1))
    return patch_chromas @ scene_chroma < MIN_TISSUE_CHROMA * scene_chroma @ scene_chroma


def _compute_chroma(colours: Array) -> Array:
    intensities = colours.mean(-1, keepdims=True)
    return (colours - intensities) / (intensities + INTENSITY_OFFSET)


def _compute_colour_features(colours: Array) -> Array:
    """Return chroma and log intensity, scaled so that colours match within a distance of 1."""
    chromas = _compute_chroma(colours) / MAX_CHROMA_DISTANCE
    log_intensities = np.log(colours.mean(-1, keepdims=True) + INTENSITY_OFFSET) / MAX_LOG_INTENSITY_DISTANCE
    return np.concatenate([chromas, log_intensities], axis=-1)
