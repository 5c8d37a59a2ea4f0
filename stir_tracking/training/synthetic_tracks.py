"""Procedural tracks of hand-guided instruments and of tissue, cut into clips as in SurgWMBench. No real track is used.

Positions are in image widths.
"""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.signal import lfilter

from stir_tracking.forecasting.world_models.sizes import ANCHOR_COUNT
from stir_tracking.frames import Array

FRAME_RATE = 25
TRACK_LENGTH = 1000  # frames
MIN_CLIP_LENGTH = 21
MAX_CLIP_LENGTH = 300
CLIPS_PER_TRACK = 100
TISSUE_FRACTION = 0.08
CONSTANT_SPEED_FRACTION = 0.7
MIN_INSTRUMENT_MOTION = 0.02  # a clip of an instrument shows an action


class ProceduralClips(NamedTuple):
    paths: Array
    """(tracks, TRACK_LENGTH, 2): the true positions."""
    track_indices: Array
    """(clips, 1): the row of `paths` that each clip is cut from."""
    frame_indices: Array
    """(clips, ANCHOR_COUNT): the frames of its anchors."""
    anchors: Array
    """(clips, ANCHOR_COUNT, 2): the labelled positions, with label noise."""


def generate_clips(rng: np.random.Generator, track_count: int, fine_motion_fraction: float = 0.0) -> ProceduralClips:
    """`fine_motion_fraction` of the instruments make short, fast, local movements, as in dissecting or knot tying."""
    tissue_mask = rng.random(track_count) < TISSUE_FRACTION
    paths = np.array(
        [
            _generate_tissue(rng) if is_tissue else _generate_instrument(rng, rng.random() < fine_motion_fraction)
            for is_tissue in tissue_mask
        ]
    )
    labels = paths + [_generate_label_noise(rng, is_tissue) for is_tissue in tissue_mask]
    track_indices = np.arange(track_count).repeat(CLIPS_PER_TRACK)[:, None]
    log_lengths = rng.uniform(np.log(MIN_CLIP_LENGTH), np.log(MAX_CLIP_LENGTH), track_indices.shape)
    lengths = np.exp(log_lengths).round().astype(int)
    anchor_offsets = (np.linspace(0, 1, ANCHOR_COUNT) * (lengths - 1)).round().astype(int)
    frame_indices = rng.integers(TRACK_LENGTH - lengths) + anchor_offsets
    anchors = labels[track_indices, frame_indices]
    has_motion = np.linalg.norm(np.ptp(anchors, axis=1), axis=1) > MIN_INSTRUMENT_MOTION
    is_usable = tissue_mask[track_indices[:, 0]] | has_motion
    return ProceduralClips(paths, track_indices[is_usable], frame_indices[is_usable], anchors[is_usable])


def _generate_instrument(rng: np.random.Generator, is_fine_motion: bool) -> Array:
    """Long movements plus small corrections, at a varying speed, with tremor that grows with the speed."""
    slow_variation = 0.35 * _generate_smooth_noise(rng, 0.25)
    log_speed = slow_variation + _sample_lognormal(rng, 0.15, 0.4) * _generate_smooth_noise(rng, 0.06)
    times = np.cumsum(np.exp(log_speed)) / FRAME_RATE * _sample_lognormal(rng, 1, 0.4)
    if is_fine_motion:
        movements = _generate_movements(rng, times, _sample_lognormal(rng, 0.05, 0.6), 4)
        corrections = _generate_movements(rng, times, _sample_lognormal(rng, 0.012, 0.5), 0.3)
    else:
        movements = _generate_movements(rng, times, _sample_lognormal(rng, 0.12, 0.4), 2.6)
        corrections = _generate_movements(rng, times, _sample_lognormal(rng, 0.012, 0.6), 0.8)
    path = movements + corrections
    speed = gaussian_filter1d(np.linalg.norm(np.gradient(path, axis=0), axis=1), 0.2 * FRAME_RATE)
    return path + _generate_smooth_noise(rng, 0.08, 2) * speed[:, None] * _sample_lognormal(rng, 0.6, 0.5)


def _generate_movements(rng: np.random.Generator, times: Array, extent: Array, median_seconds: float) -> Array:
    """Point-to-point movements in a bounded workspace, which overlap or pause. Some accelerate and decelerate."""
    count = int(1.5 * times[-1] / median_seconds) + 10
    durations = _sample_lognormal(rng, median_seconds, 0.45, count)
    intervals = durations * rng.uniform(0.35, 1.05, count)
    intervals = intervals + rng.exponential(median_seconds, count) * (rng.random(count) < 0.2)
    start_times = np.cumsum(intervals) - intervals - 3 * median_seconds
    linear = ((times[:, None] - start_times) / durations).clip(0, 1)
    skewed = linear ** _sample_lognormal(rng, 1, 0.3, count)
    progress = np.where(rng.random(count) < CONSTANT_SPEED_FRACTION, linear, skewed**2 * (3 - 2 * skewed))
    path = progress @ np.diff(extent * rng.standard_normal((count + 1, 2)), axis=0)
    return gaussian_filter1d(path, 0.04 * median_seconds * FRAME_RATE, axis=0)


def _generate_smooth_noise(rng: np.random.Generator, sigma_seconds: float, *shape: int) -> Array:
    """Return low-pass noise (TRACK_LENGTH, *shape) with a standard deviation of 1."""
    noise = gaussian_filter1d(rng.standard_normal((TRACK_LENGTH, *shape)), sigma_seconds * FRAME_RATE, axis=0)
    return noise / noise.std()


def _generate_tissue(rng: np.random.Generator) -> Array:
    """Respiratory motion plus a pan of the endoscope."""
    times = np.arange(TRACK_LENGTH)[:, None] / FRAME_RATE
    phases = 2 * np.pi * _sample_lognormal(rng, 0.15, 0.9) * times + rng.uniform(0, 7, 2)
    respiration = np.sin(phases) * _sample_lognormal(rng, 0.01, 1.0, 2)
    return respiration + times * rng.standard_normal(2) * _sample_lognormal(rng, 0.01, 1.2)


def _generate_label_noise(rng: np.random.Generator, is_tissue: bool) -> Array:
    """White noise. On an instrument, the label also jumps occasionally, and returns within seconds."""
    jitter = rng.standard_normal((TRACK_LENGTH, 2)) * _sample_lognormal(rng, 0.0004, 0.7)
    if is_tissue:
        return jitter
    has_jump = rng.random((TRACK_LENGTH, 1)) < _sample_lognormal(rng, 1 / FRAME_RATE, 0.8)
    jumps = has_jump * rng.standard_normal((TRACK_LENGTH, 2)) * _sample_lognormal(rng, 0.004, 0.9, TRACK_LENGTH, 1)
    return jitter + lfilter([1], [1, -np.exp(-0.5 / FRAME_RATE)], jumps, axis=0)


def _sample_lognormal(rng: np.random.Generator, median: float, sigma: float, *shape: int) -> Array:
    return rng.lognormal(np.log(median), sigma, shape)
