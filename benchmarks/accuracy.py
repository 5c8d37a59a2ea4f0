"""Scores a tracker on groups of real labelled clips: accuracy, Jaccard, false measurements and variance coverage."""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from stir_tracking import Tracker
from stir_tracking.evaluation.metrics import (
    REFERENCE_WIDTH,
    compute_accuracy_sums,
    compute_metrics,
    compute_precision_sums,
)
from stir_tracking.sources.videos.video import open_video

ROLL_DEGREES = 150
REPLACED_FRACTION = 0.55
REPLACEMENT_CLIP = "in-vivo/long-032"
COVERED_FRAME_COUNT = 20
LABEL_VARIANCE = 1.5**2 / 2  # per axis
CHI_SQUARED_95 = 5.99


def keep_clip(data, frames, labels):
    return frames, labels


def roll_clip(data, frames, labels):
    frames = list(frames)
    size = frames[0].size
    angles = np.linspace(0, ROLL_DEGREES, len(frames))
    warps = [cv2.getRotationMatrix2D(np.subtract(size, 1) / 2, angle, 1) for angle in angles]
    labels = {index: pixels @ warps[index][:, :2].T + warps[index][:, 2] for index, pixels in labels.items()}
    for pixels in labels.values():
        pixels[((pixels < 0) | (pixels > np.subtract(size, 1))).any(1)] = np.nan
    pairs = zip(frames, warps, strict=True)
    return (replace(frame, left=cv2.warpAffine(frame.left, warp, size)) for frame, warp in pairs), labels


def replace_middle_frames(data, frames, labels):
    frames = list(frames)
    replacements = open_video(data / REPLACEMENT_CLIP / "video.mp4").frames()
    start, stop = (round(len(frames) * (1 + sign * REPLACED_FRACTION) / 2) for sign in (-1, 1))
    for index in range(start, stop):
        frames[index] = replace(frames[index], left=cv2.resize(next(replacements).left, frames[index].size))
    return frames, labels


def cover_points(data, frames, labels):
    """Draw a disc over every second point. Its label stays, and so scores the predicted position."""
    frames = list(frames)
    for frame in frames[-COVERED_FRAME_COUNT:]:
        for pixel in labels[max(labels)][::2]:
            cv2.circle(frame.left, pixel.astype(int), frame.size[0] // 20, (70, 70, 75), -1)
    return frames, labels


# The clips, their transform, and the targets: accuracy, Jaccard, and the percentage of false measurements.
GROUPS = {
    "vivo": ("in-vivo/vivo-*", keep_clip, (93, 88, 1)),
    "long": ("in-vivo/long-*", keep_clip, (87, 79, 1)),
    "changed": ("in-vivo/changed-*", keep_clip, (83, 75, 1)),
    "rolled": ("in-vivo/vivo-*", roll_clip, (92, 87, 1)),
    "returning": ("in-vivo/vivo-*", replace_middle_frames, (90, 85, 1)),
    "covered": ("in-vivo/vivo-*", cover_points, (0, 0, 1)),
    "occl-1": ("clips/occl-1", keep_clip, (92, 82, 1)),
    "occl-3": ("clips/occl-3", keep_clip, (98, 96, 1)),
    "joint-1": ("clips/joint-1", keep_clip, (62, 0, 5)),
    "joint-3": ("clips/joint-3", keep_clip, (58, 0, 5)),
    "tool-2": ("clips/tool-2", keep_clip, (68, 0, 5)),
    "grasper": ("clips/grasper-*", keep_clip, (45, 35, 5)),
}


def track_clip(data, directory, transform, tracker):
    """Return a row per label after the first frame: u, v, variance, is_measured, and the label's u and v.

    Pixels are scaled to `REFERENCE_WIDTH`.
    """
    content = json.loads((directory / "labels.json").read_text())
    labels = {int(index): np.array([pixel or [np.nan] * 2 for pixel in row], float) for index, row in content.items()}
    frames, labels = transform(data, open_video(directory / "video.mp4").frames(), labels)
    is_queried = np.isfinite(labels[0]).all(1)
    tracker.reset()
    rows = []
    for index, frame in enumerate(itertools.islice(frames, max(labels) + 1)):
        tracks = tracker.update(frame)
        if index == 0:
            tracker.add(labels[0][is_queried])
        elif index in labels:
            scale = REFERENCE_WIDTH / frame.size[0]
            estimates = scale * tracks.pixels, scale**2 * tracks.pixel_variances, tracks.states == "measured"
            rows.append(np.column_stack([*estimates, scale * labels[index][is_queried]]))
    return np.concatenate(rows)


def track_group(data, name, **settings):
    pattern, transform, _ = GROUPS[name]
    tracker = Tracker(history=0, **settings)
    return [track_clip(data, directory, transform, tracker) for directory in sorted(data.glob(pattern))]


def compute_scores(clip_rows):
    """Return accuracy, Jaccard, and the percentage of measured points that are far from their label."""
    rows = np.concatenate(clip_rows)
    arguments = rows[:, :2], rows[:, 3], rows[:, 4:]
    metrics = compute_metrics(compute_accuracy_sums(*arguments) | compute_precision_sums(*arguments))
    return float(metrics["accuracy"]), float(metrics["jaccard"]), float(np.nan_to_num(metrics["false_measured"]))


def count_covered_labels(clip_rows, is_measured):
    """Return the number of labels within the 95% circle, widened by their own noise, and the number of labels."""
    rows = np.concatenate(clip_rows)
    rows = rows[np.isfinite(rows[:, 4]) & (rows[:, 3] == is_measured)]
    squared_errors = np.square(rows[:, :2] - rows[:, 4:]).sum(1)
    return int((squared_errors < CHI_SQUARED_95 * (rows[:, 2] + LABEL_VARIANCE)).sum()), len(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The directory that contains in-vivo and clips.")
    parser.add_argument("--groups", nargs="+", default=list(GROUPS), choices=GROUPS)
    parser.add_argument("--tracker", default="tether")
    parser.add_argument("--weights", default="")
    options = parser.parse_args()
    print("| clips | scores | false | target | every third clip | in the 95% circle: measured; predicted |")
    print("|---" * 6 + "|")
    for name in options.groups:
        clip_rows = track_group(options.data, name, tracker=options.tracker, weights=options.weights)
        scores = "{:.1f} / {:.1f} | {:.1f}%".format(*compute_scores(clip_rows))
        target = "{} / {}, {}%".format(*GROUPS[name][2])
        held_out = "{:.1f} / {:.1f}".format(*compute_scores(clip_rows[1::3])) if clip_rows[1::3] else ""
        coverage = "; ".join("{} of {}".format(*count_covered_labels(clip_rows, state)) for state in (True, False))
        print(f"| {name} | {scores} | {target} | {held_out} | {coverage} |", flush=True)


if __name__ == "__main__":
    main()
