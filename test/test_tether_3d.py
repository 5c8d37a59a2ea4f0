"""The states, positions and covariances of tether's 3D output."""

from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import make_unrectified_camera, run_tracker, stack_field

from stir_tracking import Tracker
from stir_tracking.sources.synthetic import SyntheticScene

pytestmark = pytest.mark.filterwarnings("ignore::stir_tracking.errors.StereoWarning")
CHI_SQUARED_95 = 7.81


@pytest.fixture(scope="module")
def occlusion(scene):
    """The instrument passes over 24 points."""
    queries = scene.queries(24)
    history = run_tracker(Tracker(camera=scene.camera), scene.frames(150), queries)
    return SimpleNamespace(
        positions=stack_field(history, "positions"),
        covariances=stack_field(history, "covariances"),
        truth=stack_field([scene.truth(scene.spots(queries), tracks.stamp) for tracks in history], "positions"),
        is_measured=stack_field(history, "states_3d") == "measured",
    )


@pytest.fixture(scope="module")
def open_frames(open_scene):
    return list(open_scene.frames(12))


def test_depth_is_measured_on_the_query_frame(occlusion):
    assert occlusion.is_measured[0].all()


def test_median_position_error_is_under_0_3_mm(occlusion):
    errors = np.linalg.norm(occlusion.positions - occlusion.truth, axis=2)
    assert np.median(errors[occlusion.is_measured]) < 0.0003


def test_covariance_is_elongated_along_the_ray(occlusion):
    eigenvalues, eigenvectors = np.linalg.eigh(occlusion.covariances[5])
    rays = occlusion.positions[5] / np.linalg.norm(occlusion.positions[5], axis=1, keepdims=True)
    assert (eigenvalues[:, 0] > 0).all()
    assert (eigenvalues[:, 2] > 25 * eigenvalues[:, 1]).all()
    assert (abs((eigenvectors[:, :, 2] * rays).sum(1)) > 0.999).all()


@pytest.mark.parametrize("is_measured", [True, False])
def test_covariance_covers_the_error(is_measured, occlusion):
    errors = occlusion.positions - occlusion.truth
    normalized_errors = np.einsum("tni,tnij,tnj->tn", errors, np.linalg.inv(occlusion.covariances), errors)
    assert (normalized_errors[occlusion.is_measured == is_measured] < CHI_SQUARED_95).mean() > 0.9


def test_relative_depth_variance_grows_while_unmeasured(occlusion):
    relative_variances = occlusion.covariances[..., 2, 2] / occlusion.positions[..., 2] ** 2
    assert (np.diff(relative_variances, axis=0)[~occlusion.is_measured[1:]] > 0).all()


def test_propagated_depth_beats_holding_the_last_measurement(occlusion):
    depths = occlusion.positions[..., 2]
    last_measured_indices = np.maximum.accumulate(np.where(occlusion.is_measured, np.arange(len(depths))[:, None], 0))
    held_depths = np.take_along_axis(depths, last_measured_indices, 0)
    error, held_error = (abs(z - occlusion.truth[..., 2])[~occlusion.is_measured].mean() for z in (depths, held_depths))
    assert error < 0.6 * held_error


def occlude_centre(image):
    occluded = image.copy()
    occluded[170:350, 200:470] = 64
    return occluded


RIGHT_VIEW_FAULTS = {
    "occluded": lambda right, _: occlude_centre(right),
    "off the epipolar line": lambda right, _: np.roll(right, 6, axis=0),
    "another scene": lambda right, _: right[::-1, ::-1].copy(),
    "frozen": lambda _, last_valid: last_valid,
    "missing": lambda *_: None,
}


@pytest.mark.parametrize("fault", RIGHT_VIEW_FAULTS)
def test_invalid_right_view_makes_only_the_3d_state_predicted(fault, open_scene, open_frames):
    perturb = RIGHT_VIEW_FAULTS[fault]
    faulty_frames = [replace(frame, right=perturb(frame.right, open_frames[3].right)) for frame in open_frames[4:]]
    history = run_tracker(Tracker(camera=open_scene.camera), open_frames[:4] + faulty_frames, [[300, 240], [320, 260]])
    assert (stack_field(history, "states") == "measured").all()
    assert (stack_field(history[:4], "states_3d") == "measured").all()
    assert (stack_field(history[4:], "states_3d") == "predicted").all()
    assert np.isfinite(history[-1].positions).all()


def test_point_off_the_epipolar_line_has_a_row_error_and_no_position(open_scene, open_frames):
    frames = [replace(frame, right=np.roll(frame.right, 5, axis=0)) for frame in open_frames[:3]]
    last = run_tracker(Tracker(camera=open_scene.camera), frames, [[300, 240]])[-1]
    assert np.isnan(last.positions).all()
    assert last.states_3d[0] == "lost"
    assert last.row_error == pytest.approx(5, abs=0.5)


@pytest.mark.parametrize("is_rectified", [False, True])
def test_raw_and_rectified_images_give_the_same_positions(is_rectified):
    camera = make_unrectified_camera()
    scene = SyntheticScene(camera.size, seed=4, instrument=False, camera=camera)
    frames = list(scene.frames(6))
    queries = scene.queries()
    truth = scene.truth(scene.spots(queries), frames[-1].stamp)
    if is_rectified:
        left_maps, right_maps = (
            cv2.initUndistortRectifyMap(*vars(view).values(), camera.size, cv2.CV_32FC1)
            for view in (camera.left, camera.right)
        )
        frames = [
            replace(frame, left=cv2.remap(frame.left, *left_maps, 1), right=cv2.remap(frame.right, *right_maps, 1))
            for frame in frames
        ]
        queries = camera.left.rectify(queries)
        camera = camera.for_rectified_images()
    last = run_tracker(Tracker(camera=camera), frames, queries)[-1]
    assert (last.states_3d == "measured").all()
    np.testing.assert_allclose(last.positions, truth.positions, atol=0.0006)
