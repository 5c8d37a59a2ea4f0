"""Scores the forecasters on 20-anchor clips cut from real instrument tracks, as ratios to `hold`."""

import argparse
from pathlib import Path

import numpy as np

from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.training.synthetic_tracks import MAX_CLIP_LENGTH, MIN_CLIP_LENGTH, generate_clips

SOURCE_WIDTH = 720
IMAGE_SIZE = (1920, 1536)
MIN_MOTION = 60  # pixels
NOISE_SIGMA = 0.01  # fraction of the image size
CLIPS_PER_TRACK = 300
LENGTH_SAMPLERS = {
    "log-uniform": lambda rng: round(np.exp(rng.uniform(np.log(MIN_CLIP_LENGTH), np.log(MAX_CLIP_LENGTH)))),
    "uniform": lambda rng: rng.integers(MIN_CLIP_LENGTH, MAX_CLIP_LENGTH + 1),
}


def cut_clips(paths, sample_length, rng):
    """Yield the anchors (20, 2) of random clips from the CSV files `paths`."""
    for path in paths:
        rows = np.loadtxt(path, delimiter=",", skiprows=1)
        track = np.full((int(rows[-1, 0]) + 1, 2), np.nan)
        track[rows[:, 0].astype(int)] = rows[:, 1:] * IMAGE_SIZE[0] / SOURCE_WIDTH
        for _ in range(CLIPS_PER_TRACK):
            length = sample_length(rng)
            anchors = track[rng.integers(len(track) - length) + np.linspace(0, length - 1, 20).round().astype(int)]
            if np.linalg.norm(np.ptp(anchors, axis=0)) >= MIN_MOTION:
                yield anchors


def score_forecaster(name, clips, rng):
    """Return ADE@5 and ADE@15 as ratios to hold's, the PDR, and the fraction of true points inside the 95% circle."""
    forecaster = make_forecaster(name)
    histories, futures = np.split(clips, [5], axis=1)
    noisy_histories = histories + NOISE_SIGMA * rng.normal(0, IMAGE_SIZE, histories.shape)
    forecasts = [forecaster.forecast(history, 15, IMAGE_SIZE) for history in histories]
    errors = np.linalg.norm([forecast.pixels for forecast in forecasts] - futures, axis=2)
    noisy_errors = np.linalg.norm(forecaster.forecast_pixels(noisy_histories, 15, IMAGE_SIZE) - futures, axis=2)
    hold_errors = np.linalg.norm(futures - histories[:, -1:], axis=2)
    return {
        "ade_5": errors[:, :5].mean() / hold_errors[:, :5].mean(),
        "ade_15": errors.mean() / hold_errors.mean(),
        "pdr": noisy_errors[:, :5].mean() / errors[:, :5].mean() - 1,
        "coverage": np.heaviside(5.99 - errors**2 / [forecast.variances for forecast in forecasts], 0).mean(),
    }


def generate_procedural_clips():
    """Return anchors (n, 20, 2) in pixels, from a seed that training did not use."""
    return 1920 * generate_clips(np.random.default_rng(99), 1000).anchors[::10]


def compute_noisy_error_ratio(clips):
    """Return the default forecaster's ADE@5 as a ratio to hold's, both from histories with 10 px of noise."""
    histories = np.random.default_rng(0).normal(clips[:, :5], 10)
    futures = clips[:, 5:10]
    pixels, _ = make_forecaster("default").forecast_batch(histories, 1 + np.arange(5), (1920, 1080))
    return np.linalg.norm(pixels - futures, axis=2).mean() / np.linalg.norm(histories[:, -1:] - futures, axis=2).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracks", type=Path, nargs="+", help="CSV files of frame, u and v, in a 720x576 image")
    parser.add_argument("--forecaster", action="append", help="Default: default and constant_velocity.")
    options = parser.parse_args()
    print("| clip lengths | forecaster | ADE@5 / hold's | ADE@15 / hold's | PDR | inside the 95% circle |")
    print("|---" * 6 + "|")
    row_format = "| {} | {} | {ade_5:.3f} | {ade_15:.3f} | {pdr:.1%} | {coverage:.0%} |"
    for distribution, sample_length in LENGTH_SAMPLERS.items():
        clips = np.array(list(cut_clips(options.tracks, sample_length, np.random.default_rng(1))))
        for name in options.forecaster or ("default", "constant_velocity"):
            print(row_format.format(distribution, name, **score_forecaster(name, clips, np.random.default_rng(2))))
    print("\nTargets for default: ADE@5 at most 0.80 of hold's, with a PDR under 25%")
    noisy_ratio = compute_noisy_error_ratio(generate_procedural_clips())
    print(f"On noisy procedural clips its ADE@5 is {noisy_ratio:.3f} of hold's (target: under 0.90)")


if __name__ == "__main__":
    main()
