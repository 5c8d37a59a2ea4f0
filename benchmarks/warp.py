"""Scores warp's points on every sequence of ten labels in labelled clips, as ratios to `hold`."""

import argparse
import json
from pathlib import Path

import av
import numpy as np

from stir_tracking.forecasting.catalogue import make_forecaster

HISTORY_LENGTH = 5
HORIZON = 5
MIN_FRAME_GAP = 3
NOISE_SIGMA = 0.01  # fraction of the image size
MASK_PROBABILITY = 0.15
FORECASTER_NAMES = ("default", "sparse_warp", "warp")


def read_windows(directory, stride):
    """Yield each window's past frames, the indices of its anchors in them, and its fully labelled tracks (n, 10, 2)."""
    labels = {int(frame): points for frame, points in json.loads((directory / "labels.json").read_text()).items()}
    labelled_indices = np.array(sorted(labels))
    tracks = np.array([[point or [np.nan] * 2 for point in labels[index]] for index in labelled_indices]).swapaxes(0, 1)
    with av.open(directory / "video.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    window_length = HISTORY_LENGTH + HORIZON
    for start in range(0, len(labelled_indices) - window_length + 1, stride):
        indices = labelled_indices[start : start + window_length]
        points = tracks[:, start : start + window_length]
        is_complete = np.isfinite(points).all((1, 2))
        if np.diff(indices).min() >= MIN_FRAME_GAP and is_complete.any():
            past_frames = frames[indices[0] : indices[HISTORY_LENGTH - 1] + 1]
            yield past_frames, indices[:HISTORY_LENGTH] - indices[0], points[is_complete]


def compute_error_ratios(directory, stride=1, names=FORECASTER_NAMES):
    """Return each forecaster's ADE@5 from clean, noisy and masked histories, as ratios to hold's from clean ones."""
    forecasters = {name: make_forecaster(name) for name in names}
    rng = np.random.default_rng(0)
    errors = {name: [] for name in names}
    hold_errors = []
    for frames, anchor_indices, points in read_windows(directory, stride):
        size = frames[0].shape[1::-1]
        clean, futures = np.split(points, [HISTORY_LENGTH], axis=1)
        is_masked = rng.random((*clean.shape[:2], 1)) < MASK_PROBABILITY
        masked = np.where(is_masked & ~is_masked.all(1, keepdims=True), np.nan, clean)
        histories = np.concatenate([clean, clean + NOISE_SIGMA * rng.normal(0, size, clean.shape), masked])
        hold_errors.append(np.linalg.norm(futures - clean[:, -1:], axis=-1))
        for name, forecaster in forecasters.items():
            images = frames if name == "warp" else [frames[index] for index in anchor_indices]
            pixels = forecaster.forecast_pixels(histories, HORIZON, size, images).reshape(3, *futures.shape)
            errors[name].append(np.linalg.norm(pixels - futures, axis=-1))
    hold_error = np.concatenate(hold_errors).mean()
    return {name: np.concatenate(parts, 1).mean((1, 2)) / hold_error for name, parts in errors.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+", help="Directories with video.mp4 and labels.json")
    options = parser.parse_args()
    print("| clip | " + " | ".join(f"{name}: clean / noise / mask" for name in FORECASTER_NAMES) + " |")
    print("|---" * 4 + "|")
    for directory in options.clips:
        cells = (" / ".join(f"{ratio:.2f}" for ratio in ratios) for ratios in compute_error_ratios(directory).values())
        print(f"| {directory.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
