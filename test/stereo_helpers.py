"""Cameras, frames and cached trackers for the stereo validation tests."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
from helpers import run_tracker, stack_field

from stir_tracking import StereoCamera, Tracker
from stir_tracking.errors import StereoWarning
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.sources.synthetic import SyntheticScene

SIZE = (640, 512)
SCENE = SyntheticScene(SIZE, seed=2, instrument=False)
QUERIES = SCENE.queries(6)


@cache
def get_frame(index):
    return SCENE.frame(index / 25)


@cache
def _get_noise(sigma):
    return np.random.default_rng(0).normal(0, sigma, (SIZE[1] + 200, SIZE[0], 3)).round().astype(np.int16)


def add_noise(image, seed, sigma=2.0):
    return (image + _get_noise(sigma)[seed : seed + SIZE[1]]).clip(0, 255).astype(np.uint8)


def swap_cameras(frame):
    return replace(frame, left=frame.right, right=frame.left)


def create_rectified_camera(size, focal_length, principal_columns, baseline=0.005):
    cameras = []
    for cx, offset in zip(principal_columns, (0, baseline), strict=True):
        projection = np.array(
            [[focal_length, 0, cx, -focal_length * offset], [0, focal_length, size[1] / 2, 0], [0, 0, 1, 0]]
        )
        cameras.append(PinholeCamera(projection[:, :3].copy(), np.zeros(5), np.eye(3), projection))
    return StereoCamera(*cameras, size)


@cache
def _get_tracker(name, **settings):
    """Loading a tracker takes longer than most of these tests track."""
    return Tracker(name, **settings)


def track_stereo_frames(frames, camera=SCENE.camera, name="tether", queries=QUERIES, **settings):
    """Return the tracks of every frame, and the messages of the StereoWarnings."""
    tracker = _get_tracker(name, **settings)
    tracker.reset()
    tracker.camera = camera
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        history = run_tracker(tracker, frames, queries)
    return history, [str(record.message) for record in records if record.category is StereoWarning]


def track_frames(*arguments, **settings):
    return track_stereo_frames(*arguments, **settings)[0]


def assert_withheld(history, cause):
    assert all(cause in tracks.stereo_fault for tracks in history)
    assert "measured" not in stack_field(history, "states_3d")


def assert_no_positions(history):
    assert np.isnan(stack_field(history, "positions")).all()


def assert_valid(history):
    assert not any(tracks.stereo_fault for tracks in history)
    assert not any(tracks.frozen for tracks in history)
    assert (stack_field(history, "states_3d") == "measured").mean() > 0.95
