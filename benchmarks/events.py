"""Tracks through each event of the synthetic scene. The tests hold these same figures to their targets."""

import argparse
import itertools
from pathlib import Path

import numpy as np

from stir_tracking import Frame, Tracker
from stir_tracking.sources.scene_effects import SceneEffects
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.sources.videos.video import open_video

# Each event, the sequence's duration in seconds, and its frame rate.
EVENTS = {
    "roll": (SceneEffects(roll=180, duration=6), 8, 25),
    "zoom in": (SceneEffects(zoom=2, duration=4), 6, 25),
    "zoom out": (SceneEffects(zoom=0.5, duration=4), 6, 25),
    "stretch": (SceneEffects(stretch=1.5, duration=4), 6, 25),
    "smoke": (SceneEffects(smoke=0.85, duration=2), 6, 25),
    "highlights": (SceneEffects(highlight_count=30), 6, 25),
    "ageing": (SceneEffects(ageing=1, duration=118), 120, 10),
    "away": (SceneEffects(should_pan_away=True, duration=10), 15, 25),
    "twin": (SceneEffects(has_duplicate_patch=True), 8, 25),
}
POINT_COUNT = 40


def create_scene(name, seed, size=(640, 512)):
    """The duplicate texture is a distractor only while the instrument hides the original."""
    return SyntheticScene(size, seed, instrument=name == "twin", events=EVENTS[name][0])


def score_event(name, seed, **settings):
    """Return the fractions of visible points that end within 8 px of 1280, and of measurements over 16 px off."""
    scene = create_scene(name, seed)
    _, seconds, rate = EVENTS[name]
    tracker = Tracker(**settings)
    spots = scene.spots(scene.queries(POINT_COUNT))
    false_flags = []
    for time in np.arange(seconds * rate + 1) / rate:
        tracker.update(Frame(scene.render(0, time), None, time))
        if not time:
            tracker.add(scene.queries(POINT_COUNT))
        truth = scene.truth(spots, time)
        errors = np.linalg.norm(tracker.tracks.pixels - truth.pixels, axis=1) * 1280 / scene.size[0]
        false_flags.extend(errors[tracker.tracks.states == "measured"] > 16)
    return np.mean(errors[truth.visible] < 8), np.mean(false_flags)


def measure_drift(video, frame_count):
    """Play forward and backward. Return each point's error and whether it is measured, on each pass of frame 0."""
    images = [frame.left for frame in open_video(video).frames()]
    cycle = images + images[-2:0:-1]
    tracker = Tracker()
    results = []
    queries = np.random.default_rng(0).uniform(0.15, 0.85, (POINT_COUNT, 2)) * images[0].shape[1::-1]
    for index, image in enumerate(itertools.islice(itertools.cycle(cycle), frame_count)):
        tracks = tracker.update(Frame(image, None, index / 25))
        if index == 0:
            tracker.add(queries)
        elif index % len(cycle) == 0:
            errors = np.linalg.norm(tracks.pixels - queries, axis=1) * 1280 / image.shape[1]
            results.append([errors, tracks.states == "measured"])
    return np.array(results).swapaxes(0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[21, 22, 23])
    parser.add_argument("--video", type=Path, help="Also play this forward and back for 5,000 frames.")
    options = parser.parse_args()
    print("| event | end within 8 px (95%) | measured, over 16 px off (1%) |\n|---|---|---|")
    for name in EVENTS:
        accurate_fraction, false_fraction = np.mean([score_event(name, seed) for seed in options.seeds], 0)
        print(f"| {name} | {accurate_fraction:.1%} | {false_fraction:.2%} |", flush=True)
    if options.video:
        errors, is_measured = measure_drift(options.video, 5000)
        print(f"worst px at each return: {errors.max(1).round(2)}; {is_measured.mean():.1%} measured")


if __name__ == "__main__":
    main()
