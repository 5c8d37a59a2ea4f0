"""tether through rotation, scene cuts, instruments and repetitive textures."""

import cv2
import numpy as np
import pytest
from helpers import run_tracker, stack_field
from tether_scenes import create_noisy_frames

from stir_tracking import Tracker
from stir_tracking.sources.synthetic import SyntheticScene, generate_tissue_texture
from stir_tracking.tracking.tether.keyframes import MAX_KEYFRAME_COUNT

SIZE = (448, 352)
QUERIES = np.array([[x, y] for x in (150, 224, 300) for y in (110, 176, 240)], float)


@pytest.fixture(scope="module")
def texture():
    return generate_tissue_texture(np.random.default_rng(5), 768)


@pytest.fixture(scope="module")
def other_texture():
    return generate_tissue_texture(np.random.default_rng(6), 768)


def create_pose(degrees=0, shift=(0, 0)):
    return cv2.getRotationMatrix2D((224, 176), degrees, 1) + np.column_stack([np.zeros((2, 2)), shift])


def render_view(texture, pose=None):
    pose = create_pose() if pose is None else pose
    return cv2.warpAffine(texture, pose - np.column_stack([np.zeros((2, 2)), pose[:, :2] @ (160, 208)]), SIZE)


def apply_pose(pixels, pose):
    return pixels @ pose[:, :2].T + pose[:, 2]


def assert_measured_at(tracks, expected, tolerance=0.7):
    assert (tracks.states == "measured").all()
    np.testing.assert_allclose(tracks.pixels, expected, atol=tolerance)


def test_points_do_not_drift_during_a_180_degree_roll(texture):
    frames = create_noisy_frames(render_view(texture, create_pose(min(3 * index, 180))) for index in range(70))
    assert_measured_at(run_tracker(Tracker(), frames, QUERIES)[-1], apply_pose(QUERIES, create_pose(180)))


@pytest.mark.parametrize("pose", [create_pose(0, (70, -40)), create_pose(100, (20, 10))], ids=["shifted", "rolled"])
def test_points_are_reacquired_after_another_scene(pose, texture, other_texture):
    images = [render_view(texture)] * 4 + [render_view(other_texture)] * 15 + [render_view(texture, pose)] * 35
    history = run_tracker(Tracker(), create_noisy_frames(images), QUERIES)
    assert "measured" not in stack_field(history[4:19], "states")
    assert_measured_at(history[-1], apply_pose(QUERIES, pose))


def test_hidden_point_is_relocalized_by_its_keyframe(texture, other_texture):
    occluded = render_view(texture, create_pose(0, (70, -40)))
    occluded[106:166, 264:324] = 60
    images = [render_view(texture)] * 4 + [render_view(other_texture)] * 15 + [occluded] * 30
    last = run_tracker(Tracker(), create_noisy_frames(images), [[224, 176]])[-1]
    assert last.states[0] != "measured"
    np.testing.assert_allclose(last.pixels, [[294, 136]], atol=4)


def test_points_survive_a_roll_after_keyframe_eviction(texture):
    queries = np.array([[x, y] for x in (150, 200, 250, 300) for y in (110, 150, 200, 240)], float)
    assert len(queries) > MAX_KEYFRAME_COUNT
    poses = [create_pose(np.clip(3 * (index - 17), 0, 120)) for index in range(67)]
    tracker = Tracker()
    for index, frame in enumerate(create_noisy_frames(render_view(texture, pose) for pose in poses)):
        tracker.update(frame)
        if index < len(queries):
            tracker.add(queries[index])
        if index == 27:
            tracker.remove([1, 4])
    assert_measured_at(tracker.tracks, apply_pose(np.delete(queries, [1, 4], 0), poses[-1]), tolerance=1)


def test_point_queried_before_a_fast_pan_is_found(texture):
    tracker = Tracker()
    run_tracker(
        tracker, create_noisy_frames(render_view(texture, create_pose(0, (4 * index, 0))) for index in range(26)), []
    )
    tracker.add(QUERIES, stamp=0.0)
    assert_measured_at(tracker.tracks, QUERIES + np.array([100, 0]))


def test_hidden_point_on_an_instrument_moves_with_it(texture, other_texture):
    metal = cv2.cvtColor(cv2.equalizeHist(other_texture[..., 1].copy()), cv2.COLOR_GRAY2RGB)
    images = [render_view(texture) for _ in range(55)]
    for index, image in enumerate(images):
        image[120:230, 60 + 3 * index : 220 + 3 * index] = metal[:110, :160]
        if index >= 35:
            image[140:210, 165 + 3 * index : 225 + 3 * index] = 20
    last = run_tracker(Tracker(), create_noisy_frames(images), [[200, 175]])[-1]
    assert last.states[0] != "measured"
    np.testing.assert_allclose(last.pixels, [[200 + 3 * 54, 175]], atol=8)


def test_tissue_behind_a_thin_jaw_does_not_match_the_jaw(texture):
    background = render_view(texture)
    with_jaw = cv2.line(background.copy(), (224, 176), (300, 100), (120, 120, 125), 9)
    history = run_tracker(Tracker(), create_noisy_frames([with_jaw] * 3 + [background] * 10), [[226, 174]])
    assert (stack_field(history[:3], "states") == "measured").all()
    assert "measured" not in stack_field(history[3:], "states")


PATTERNS = {
    "checkerboard": lambda x, y: np.sign(np.sin(x / 4) * np.sin(y / 4)),
    "coarse checkerboard": lambda x, y: np.sign(np.sin(x / 9) * np.sin(y / 9)),
    "mesh": lambda x, y: np.maximum(np.cos((x + 0.4 * y) / 2), np.cos((y - 0.4 * x) / 2)),
    "stripes": lambda x, y: np.sin((x + y / 3) / 3),
}


@pytest.fixture(scope="module", params=PATTERNS)
def repetitive_history(request):
    """Point 0 is in a moving pattern, and point 1 on tissue."""
    scene = SyntheticScene(SIZE, seed=4, instrument=False)
    y, x = np.mgrid[60:290, :240]
    frames = list(scene.frames(6))
    for index, frame in enumerate(frames):
        for image, shift in ((frame.left, index), (frame.right, index + 3)):
            image[60:290, :240] = (128 + 80 * PATTERNS[request.param](x - shift, y))[..., None]
    return run_tracker(Tracker(camera=scene.camera), frames, [[110, 170], [340, 170]])


def test_point_in_a_repetitive_texture_is_never_measured(repetitive_history):
    assert "measured" not in stack_field(repetitive_history[1:], "states")[:, 0]
    assert np.isnan(stack_field(repetitive_history, "positions")[:, 0]).all()


def test_point_in_a_repetitive_texture_has_a_large_variance(repetitive_history):
    assert repetitive_history[-1].pixel_variances[0] > 25


def test_point_beside_a_repetitive_texture_is_measured(repetitive_history):
    assert repetitive_history[-1].states[1] == "measured"
