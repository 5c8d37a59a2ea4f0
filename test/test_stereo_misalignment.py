"""A small, constant error in the calibration is corrected, and its unobservable part is in the covariance."""

from dataclasses import replace
from functools import cache
from itertools import islice

import cv2
import numpy as np
import pytest
import torch
from helpers import run_tracker, stack_field
from stereo_helpers import assert_no_positions, track_frames

from stir_tracking import StereoCamera, Tracker
from stir_tracking.settings import InputSettings
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.sources.videos.video import open_video
from stir_tracking.tracking.tether import method
from stir_tracking.tracking.tether.gpu.matcher import TorchMatcher
from stir_tracking.tracking.tether.network import TetherNetwork

pytestmark = pytest.mark.filterwarnings("ignore::stir_tracking.errors.StereoWarning")
SCENE = SyntheticScene((720, 576), seed=2, instrument=False)
QUERIES = SCENE.queries(12)
ROWS_OFF_BY_MINUS_2_TO_4 = {"degrees": (0.1, 0, 0.48)}


@cache
def get_frames():
    return list(SCENE.frames(4))


def perturb_camera(camera, degrees=(0, 0, 0), focal_scale=1.0, principal_shift=(0, 0), side="right"):
    pinhole_camera = getattr(camera, side)
    matrix = pinhole_camera.matrix @ np.diag([focal_scale, focal_scale, 1])
    matrix[:2, 2] += principal_shift
    rectification = cv2.Rodrigues(np.radians(np.array(degrees, float)))[0] @ pinhole_camera.rectification
    return replace(camera, **{side: replace(pinhole_camera, matrix=matrix, rectification=rectification)})


def compute_errors(history):
    expected = [SCENE.truth(SCENE.spots(QUERIES), tracks.stamp).positions for tracks in history]
    return stack_field(history, "positions") - expected


@pytest.mark.parametrize(
    ("perturbation", "max_median_error"),
    [
        (ROWS_OFF_BY_MINUS_2_TO_4, 0.0003),
        ({"degrees": (0.35, 0, 0)}, 0.0003),
        ({"degrees": (0, 0, -1)}, 0.0003),
        ({"focal_scale": 1.015}, 0.0003),
        # These shift the disparity, which cannot be corrected.
        ({"degrees": (0, 0.3, 0)}, 0.008),
        ({"degrees": (0.2, -0.2, 0.3), "side": "left"}, 0.005),
        ({"principal_shift": (2, 3)}, 0.005),
    ],
    ids=str,
)
def test_misaligned_cameras_are_measured_within_their_covariance(perturbation, max_median_error):
    history = track_frames(get_frames(), perturb_camera(SCENE.camera, **perturbation), queries=QUERIES)
    assert (stack_field(history, "states_3d") == "measured").all()
    errors = compute_errors(history)
    assert np.median(np.linalg.norm(errors, axis=2)) < max_median_error
    mahalanobis = np.einsum("tni,tnij,tnj->tn", errors, np.linalg.inv(stack_field(history, "covariances")), errors)
    assert (mahalanobis < 7.81).mean() > 0.95


def test_correction_leaves_2d_and_the_reported_row_error_unchanged():
    cameras = SCENE.camera, perturb_camera(SCENE.camera, (0.35, 0, 0))
    exact, perturbed = (track_frames(get_frames()[:3], camera, queries=QUERIES) for camera in cameras)
    np.testing.assert_array_equal(stack_field(perturbed, "pixels"), stack_field(exact, "pixels"))
    assert perturbed[-1].row_error == pytest.approx(3.6, abs=0.3)
    assert exact[-1].covariances[:, 2, 2].max() < 0.0005**2


@pytest.mark.parametrize("degrees", [(1, 0, 0), (0, 3, 0), (0, 0, 3)])
def test_large_misalignment_withholds_3d(degrees):
    history = track_frames(get_frames()[:2], perturb_camera(SCENE.camera, degrees), queries=QUERIES)
    assert all(tracks.stereo_fault for tracks in history)
    assert_no_positions(history)


def test_row_step_is_corrected_only_after_it_has_been_constant():
    frames = [SCENE.frame(index / 5) for index in range(20)]
    frames[3:] = [replace(frame, right=np.roll(frame.right, 3, 0)) for frame in frames[3:]]
    history = track_frames(frames, SCENE.camera, queries=QUERIES)
    assert all("off their rows" in tracks.stereo_fault for tracks in history[3:13])
    assert (stack_field(history[18:], "states_3d") == "measured").all()
    assert np.median(abs(compute_errors(history[18:])[..., 2])) < 0.0005


def test_torch_applies_the_correction_and_reset_clears_it(monkeypatch):
    monkeypatch.setattr(method, "create_matcher", lambda *_: TorchMatcher(TetherNetwork.load(), torch.device("cpu")))
    tracker = Tracker(camera=SCENE.camera, device="cpu")
    frame = get_frames()[0]
    for right in (np.roll(frame.right, 4, 0), frame.right):
        tracker.reset()
        assert (run_tracker(tracker, [replace(frame, right=right)], QUERIES)[0].states_3d == "measured").all()


def test_real_video_with_a_perturbed_calibration_keeps_its_depths(data):
    directory = data / "stereo" / "calibrated"
    camera = StereoCamera.load(directory / "calibration.yaml")
    frames = list(islice(open_video(directory / "video.mp4", settings=InputSettings(side_by_side=True)).frames(), 4))
    queries = np.random.default_rng(0).uniform((300, 200), (1100, 800), (16, 2))
    cameras = camera, perturb_camera(camera, **ROWS_OFF_BY_MINUS_2_TO_4)
    expected, actual = (track_frames(frames, calibration, queries=queries) for calibration in cameras)
    assert (stack_field(actual, "states_3d") == "measured").mean() > 0.9
    assert np.nanmedian(abs(stack_field(actual, "positions") - stack_field(expected, "positions"))[..., 2]) < 0.0003
