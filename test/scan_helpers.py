"""Synthetic tissue, predictions and follower runs for the tests of `motion`. Units are metres and seconds."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.scan import create_measured_tracks
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.arm.follower import Follower
from stir_tracking.motion.arm.simulated import TOOL_LENGTH
from stir_tracking.motion.predictor import Predictor
from stir_tracking.motion.scanner import Scanner
from stir_tracking.motion.settings import FollowerSettings
from stir_tracking.tracks import Prediction

CENTRE = np.array([0, 0, 0.07])
UP = np.array([0, 0, -1.0])  # towards the camera
FACING_CAMERA = Rotation.from_euler("x", np.pi)
HEIGHT_FUNCTIONS = {
    "flat": lambda x, y: 0 * x,
    "slope": lambda x, y: 0.7 * x,
    "dome": lambda x, y: 0.008 * np.exp(-(x**2 + y**2) / (2 * 0.01**2)),
    "ridge": lambda x, y: 0.004 * np.cos(x / 0.006),
    "trough": lambda x, y: -0.004 * np.cos(x / 0.006),
}
INVALID_COVARIANCES = {
    "all NaN": np.full((3, 3), np.nan),
    "NaN variance": np.diag([1e-9, 1e-9, np.nan]),
    "NaN off the diagonal": np.array([[1e-8, np.nan, 0], [np.nan, 1e-8, 0], [0, 0, 1e-8]]),
    "infinite": np.diag([1e-8, 1e-8, np.inf]),
    "negative": -1e-8 * np.eye(3),
    "ROS marker for unknown": np.diag([-1.0, 0, 0]),
    "slightly negative variance": np.diag([-1e-16, 1e-9, 1e-7]),
    "indefinite": 1e-8 * np.array([[1, 2, 0], [2, 1, 0], [0, 0, 1]]),
    "asymmetric": 1e-8 * np.array([[1, 5, 0], [0, 1, 0], [0, 0, 1]]),
}


def create_grid(side_count=3, spacing=0.006):
    """Return a flat square grid of positions around `CENTRE`, in row-major order."""
    steps = spacing * (np.arange(side_count) - (side_count - 1) / 2)
    x, y = np.meshgrid(steps, steps)
    return np.column_stack([x.ravel(), y.ravel(), np.zeros(x.size)]) + CENTRE


def create_tissue(shape, side_count=9, spacing=0.004):
    positions = create_grid(side_count, spacing)
    return positions + HEIGHT_FUNCTIONS[shape](*positions.T[:2])[:, None] * UP


def compute_clearances(shape, positions):
    """Return the distances from the true surface, which are negative beneath it."""
    x, y, z = np.transpose(positions)
    signs = np.sign(CENTRE[2] - HEIGHT_FUNCTIONS[shape](x, y) - z)
    return signs * _build_surface_tree(shape).query(positions)[0]


@cache
def _build_surface_tree(shape):
    return KDTree(create_tissue(shape, 300, 0.0002))


def create_prediction(stamp, positions, occluded_ids=(), **overrides):
    tracks = create_measured_tracks(stamp, positions, [2e-5, 2e-5, 1e-4], **overrides)
    tracks = replace(tracks, last_measured_3d=np.where(np.isin(tracks.ids, occluded_ids), stamp - 0.5, stamp))
    return Prediction(
        **vars(tracks), image_stamp=stamp, pixel_velocities=0 * tracks.pixels, velocities=0 * tracks.positions
    )


def run_predictor(history, camera_pose=None, **settings):
    predictor = Predictor(**settings)
    for tracks in history:
        predictor.update(tracks, camera_pose)
    return predictor


def start_scanner(positions=None, standoff=0.0, **request):
    scanner = Scanner()
    scanner.start(create_prediction(0, create_grid() if positions is None else positions), standoff=standoff, **request)
    return scanner


def create_follower_settings(tool_length=TOOL_LENGTH, **settings):
    return FollowerSettings(tool_length=tool_length, convention="dvrk", **settings)


def run_follower(initial_tip, target, height_map, step_count):
    """Return the tip's positions (step_count, 3) on its path to `target`, at 100 Hz."""
    wrist = Pose(initial_tip, Rotation.identity()).translate_along_z(-TOOL_LENGTH)
    follower = Follower(wrist, create_follower_settings(workspace=0.06))
    commands = [follower.compute_command(target, 0.01, height_map) for _ in range(step_count)]
    return np.array([command.translate_along_z(TOOL_LENGTH).position for command in commands])
