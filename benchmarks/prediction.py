"""Tracks real clips, and measures the predictor's error relative to that of holding the last value."""

import argparse
from itertools import islice
from pathlib import Path

import av
import numpy as np

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.motion.predictor import Predictor
from stir_tracking.tracks import select_rows

HORIZON = 0.12  # seconds
CHI_SQUARED_95 = {2: 5.991, 3: 7.815}
MAX_FRAME_COUNT = 500


def read_images(path, frame_count=MAX_FRAME_COUNT):
    """Yield (image, stamp) pairs."""
    with av.open(str(path)) as video:
        for frame in islice(video.decode(video=0), frame_count):
            yield frame.to_ndarray(format="rgb24"), frame.time


def track_grid(frames, column_count, row_count, camera=None):
    """Return the `Tracks` of each frame, for a grid over the centre of the image."""
    tracker = Tracker(camera=camera)
    history = []
    for frame in frames:
        tracker.update(frame)
        if not history:
            grid = np.meshgrid(np.linspace(0.2, 0.8, column_count), np.linspace(0.2, 0.8, row_count))
            tracker.add(np.reshape(grid, (2, -1)).T * frame.size)
        history.append(tracker.tracks)
    return history


def track_heart(directory, frame_count=MAX_FRAME_COUNT):
    """Track the heart clip. It has no calibration, so a typical one for its image size is assumed."""
    matrix = np.array([[400, 0, 179.5], [0, 400, 143.5], [0, 0, 1]])
    cameras = [
        PinholeCamera(matrix, np.zeros(5), np.eye(3), np.column_stack([matrix, [-400 * x, 0, 0]])) for x in (0, 0.005)
    ]
    pairs = zip(*(read_images(directory / name, frame_count) for name in ("left.mp4", "right.mp4")), strict=True)
    frames = (Frame(left, right, stamp) for (left, stamp), (right, _) in pairs)
    return track_grid(frames, 8, 8, StereoCamera(*cameras))


def score_predictions(history, references=None, start_time=0.0):
    """Return (2, 2): for 2D and 3D, the mean error relative to holding, and the coverage of the 95% region.

    Each point that is not lost is scored against its later measurement, or against `references`.
    """
    references = references or history
    period = (references[-1].stamp - references[0].stamp) / (len(references) - 1)
    predictor = Predictor()
    samples_2d = []
    samples_3d = []
    for tracks in history:
        predictor.update(tracks)
        index = round((tracks.stamp - references[0].stamp) / period) + round(HORIZON / period)
        if tracks.stamp < start_time or index >= len(references):
            continue
        reference = references[index]
        prediction = predictor.at(reference.stamp)
        for samples, value_field, state_field, covariances in (
            (samples_2d, "pixels", "states", prediction.pixel_variances[:, None, None] * np.eye(2)),
            (samples_3d, "positions", "states_3d", prediction.covariances),
        ):
            is_scored = (getattr(tracks, state_field) != "lost") & (getattr(reference, state_field) == "measured")
            errors = (getattr(prediction, value_field) - getattr(reference, value_field))[is_scored]
            hold_errors = (getattr(tracks, value_field) - getattr(reference, value_field))[is_scored]
            chi_squared = (errors * np.linalg.solve(covariances[is_scored], errors[..., None])[..., 0]).sum(1)
            is_covered = chi_squared < CHI_SQUARED_95[errors.shape[1]]
            samples.extend(np.column_stack([*np.linalg.norm([errors, hold_errors], axis=2), is_covered]))
    means = np.array([np.mean(samples, 0) if samples else [np.nan] * 3 for samples in (samples_2d, samples_3d)])
    return np.column_stack([means[:, 0] / means[:, 1], means[:, 2]])


def sample_subsets(history, point_count, subset_count):
    """Return histories of seeded random subsets of the points that are measured in 3D on most frames."""
    rng = np.random.default_rng(0)
    candidate_rows = np.flatnonzero(np.mean([tracks.states_3d == "measured" for tracks in history], 0) > 0.5)
    subsets = [np.sort(rng.choice(candidate_rows, point_count, replace=False)) for _ in range(subset_count)]
    return [[select_rows(tracks, rows) for tracks in history] for rows in subsets]


def format_score(error_ratio, coverage):
    return f"{error_ratio:.3f} of the hold error, {coverage:.1%} inside the 95% region"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heart", type=Path, help="A directory with left.mp4 and right.mp4, rectified, of 360x288.")
    parser.add_argument("--clips", type=Path, help="A directory of subdirectories, each with a video.mp4.")
    options = parser.parse_args()
    if options.heart:
        history = track_heart(options.heart)
        for subsets in (sample_subsets(history, 1, 20), sample_subsets(history, 4, 10), [history]):
            subset_scores = np.array([score_predictions(subset) for subset in subsets])
            for name, scores in zip(("2D", "3D"), subset_scores.swapaxes(0, 1), strict=True):
                worst = f"the worst of {len(subsets)} subsets is {scores[:, 0].max():.3f} (target 0.7)"
                print(f"heart, {len(subsets[0][0])} points, {name}: {format_score(*scores.mean(0))}; {worst}")
    if options.clips:
        clip_scores = []
        for path in sorted(options.clips.glob("*/video.mp4")):
            frames = (Frame(image, stamp=stamp) for image, stamp in read_images(path))
            clip_scores.append(score_predictions(track_grid(frames, 4, 3))[0])
            print(f"{path.parent.name}: {format_score(*clip_scores[-1])}")
        print(f"mean of the clips: {format_score(*np.mean(clip_scores, 0))}")


if __name__ == "__main__":
    main()
