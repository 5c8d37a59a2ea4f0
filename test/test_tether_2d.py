"""The states, positions and variances of tether's 2D output."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import run_tracker, stack_field
from tether_scenes import create_frames, create_noisy_frames, render_left_images

from stir_tracking import Frame, StirError, Tracker
from stir_tracking.sources.synthetic import SyntheticScene, generate_tissue_texture

CHI_SQUARED_95 = 5.99


@pytest.fixture(scope="module")
def open_images(open_scene):
    return render_left_images(open_scene, 60)


@pytest.fixture(scope="module")
def occlusion(scene):
    """The instrument passes over 24 points."""
    frames = create_frames(render_left_images(scene, 175))
    queries = scene.queries(24)
    history = run_tracker(Tracker(), frames, queries)
    truths = [scene.truth(scene.spots(queries), frame.stamp) for frame in frames]
    return SimpleNamespace(
        frames=frames,
        queries=queries,
        history=history,
        errors=stack_field(history, "pixels") - stack_field(truths, "pixels"),
        is_visible=stack_field(truths, "visible"),
        is_measured=stack_field(history, "states") == "measured",
    )


@pytest.fixture(scope="module", params=[0, 90], ids=["black", "grey"])
def blackout(request, open_scene, open_images):
    """Frames 5 to 49 are blank. The grey ones have sensor noise."""
    blanks = [np.full((512, 640, 3), request.param, np.uint8)] * 45
    blanks = [frame.left for frame in create_noisy_frames(blanks)] if request.param else blanks
    return run_tracker(Tracker(), create_frames([*open_images[:5], *blanks, *open_images[50:]]), open_scene.queries(16))


def test_points_on_blank_frames_are_predicted_until_the_timeout(blackout):
    assert (stack_field(blackout[5:29], "states") == "predicted").all()
    assert (stack_field(blackout[30:50], "states") == "lost").all()


def test_points_are_reacquired_after_blank_frames(blackout, open_scene):
    expected = open_scene.truth(open_scene.spots(open_scene.queries(16)), 59 / 25).pixels
    assert (blackout[-1].states == "measured").all()
    assert (blackout[-1].reacquired == 1).all()
    np.testing.assert_allclose(blackout[-1].pixels, expected, atol=2)


def test_only_new_points_are_measured_after_a_scene_cut(scene, open_images):
    tracker = Tracker()
    *frames, last_frame = create_frames([*render_left_images(scene, 5), *open_images])
    assert "measured" not in stack_field(run_tracker(tracker, frames, scene.queries(40))[5:], "states")
    tracker.add([[300, 250]])
    assert tracker.update(last_frame).states[-1] == "measured"


def test_frozen_image_stops_being_measured(open_images):
    history = run_tracker(Tracker(), create_frames([open_images[0]] * 30), [[300, 250]])
    assert [history[index].states[0] for index in (5, 15, 29)] == ["measured", "predicted", "lost"]
    assert history[-1].frozen
    assert history[-1].last_measured[0] == 0


def test_static_tissue_with_sensor_noise_stays_measured(open_images):
    history = run_tracker(Tracker(), create_noisy_frames([open_images[0]] * 40), [[300, 250]])
    assert (stack_field(history, "states") == "measured").all()
    np.testing.assert_allclose(history[-1].pixels, [[300, 250]], atol=0.5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_query_does_not_affect_other_points(value, open_images):
    tracker = Tracker()
    first, second = create_frames(open_images[:2])
    run_tracker(tracker, [first], [[300, 250]])
    with pytest.raises(StirError, match="not finite"):
        tracker.add([[value, 10]])
    tracks = tracker.update(second)
    assert np.isfinite(tracks.pixels).all()
    assert list(tracks.states) == ["measured"]


@pytest.mark.parametrize(
    "arguments",
    [
        (np.zeros((512, 640), np.uint8), None, 0),
        (np.zeros((512, 640, 1), np.uint8), None, 0),
        (np.zeros((512, 640, 3)), None, 0),
        (np.zeros((0, 640, 3), np.uint8), None, 0),
        (np.zeros((1, 9000, 3), np.uint8), None, 0),
        (np.zeros((512, 640, 3), np.uint8), np.zeros((1, 640, 3), np.uint8), 0),
        (np.zeros((512, 640, 3), np.uint8), None, np.nan),
        (None, None, 0),
    ],
)
def test_malformed_frame_is_rejected(arguments):
    with pytest.raises(StirError):
        Frame(*arguments)


def test_track_is_independent_of_other_points(occlusion):
    hidden_counts = (~occlusion.is_visible).sum(0)
    index = hidden_counts.argmax()
    alone = run_tracker(Tracker(), occlusion.frames, occlusion.queries[[index]])
    assert hidden_counts[index] > 20
    np.testing.assert_allclose(
        stack_field(alone, "pixels")[:, 0], stack_field(occlusion.history, "pixels")[:, index], atol=0.25
    )


def test_measured_state_matches_visibility(occlusion):
    assert occlusion.is_measured[occlusion.is_visible].mean() > 0.97
    assert occlusion.is_measured[~occlusion.is_visible].mean() < 0.03


def test_states_do_not_flicker(occlusion):
    assert np.diff(occlusion.is_measured, axis=0).sum() <= 1.2 * np.diff(occlusion.is_visible, axis=0).sum()


def test_reacquired_counts_transitions_to_measured(occlusion):
    transition_counts = (np.diff(occlusion.is_measured.astype(int), axis=0) > 0).sum(0)
    np.testing.assert_array_equal(occlusion.history[-1].reacquired, transition_counts)


def test_hidden_points_move_without_discontinuities(occlusion):
    assert np.linalg.norm(np.diff(occlusion.errors, axis=0), axis=2)[~occlusion.is_visible[1:]].max() < 8


def test_hidden_points_stay_near_the_tissue(occlusion):
    assert np.median(np.linalg.norm(occlusion.errors, axis=2)[~occlusion.is_visible]) < 4


@pytest.mark.parametrize("is_measured", [True, False])
def test_variance_is_calibrated(is_measured, occlusion):
    normalized_errors = np.square(occlusion.errors).sum(2) / stack_field(occlusion.history, "pixel_variances")
    selected = normalized_errors[occlusion.is_measured == is_measured]
    assert (selected < CHI_SQUARED_95).mean() > 0.9
    assert np.median(selected) > 0.15, "the variance is far too large"


def test_variance_grows_while_unmeasured(occlusion):
    assert (np.diff(stack_field(occlusion.history, "pixel_variances"), axis=0)[~occlusion.is_measured[1:]] > 0).all()


def test_single_frame_match_elsewhere_does_not_move_a_hidden_point(open_images):
    frames = create_noisy_frames([open_images[0]] * 20)
    for frame in frames[3:]:
        frame.left[140:260, 140:260] = 70
    frames[12].left[340:460, 440:560] = open_images[0][140:260, 140:260]
    history = run_tracker(Tracker(), frames, [[200, 200]])
    assert "measured" not in stack_field(history[3:], "states")
    assert np.abs(stack_field(history, "pixels") - 200).max() < 5


def test_supports_propagate_a_hidden_point_after_a_long_pan():
    texture = generate_tissue_texture(np.random.default_rng(5), 1536)
    shifts = [8 * index for index in (*range(100), *range(100, 60, -1))]
    frames = create_frames(texture[500:884, shift : shift + 480].copy() for shift in shifts)
    tracker = Tracker()
    run_tracker(tracker, frames[:101], [])
    tracker.add([[80, 200]])
    for frame, shift in zip(frames[101:], shifts[101:], strict=True):
        expected_u = 80 + 800 - shift
        frame.left[150:250, expected_u - 50 : expected_u + 50] = 60
        tracks = tracker.update(frame)
    assert tracks.states[0] != "measured"
    np.testing.assert_allclose(tracks.pixels[0], [expected_u, 200], atol=8)


def test_variance_grows_faster_without_supports(open_images):
    def compute_final_variance(hidden_region):
        images = [image.copy() for image in open_images[:25]]
        for image in images[10:]:
            image[hidden_region] = 0
        return run_tracker(Tracker(), create_frames(images), [[300, 250]])[-1].pixel_variances[0]

    assert compute_final_variance(np.s_[:]) > 9 * compute_final_variance(np.s_[190:340, 250:410])


@pytest.mark.parametrize(
    ("size", "rate", "width"),
    [((333, 271), 25, 448), ((1300, 1024), 60, 448), ((640, 360), 10, 500), ((400, 500), 25, 300)],
)
def test_any_image_size_frame_rate_and_working_width_is_tracked(size, rate, width):
    scene = SyntheticScene(size, seed=4, instrument=False)
    queries = scene.queries(6)
    last = run_tracker(Tracker(width=width), create_frames(render_left_images(scene, rate // 2, rate), rate), queries)[
        -1
    ]
    assert (last.states == "measured").all()
    expected = scene.truth(scene.spots(queries), last.stamp).pixels
    np.testing.assert_allclose(last.pixels, expected, atol=0.003 * max(size))


@pytest.mark.parametrize("rate", [10, 60])
def test_timeout_is_in_seconds(rate, open_images):
    frames = create_noisy_frames([open_images[0]] + [np.zeros((512, 640, 3), np.uint8)] * (rate * 2 // 3), rate)
    history = run_tracker(Tracker(timeout=0.5), frames, [[300, 250]])
    assert max(tracks.stamp for tracks in history if tracks.states[0] == "predicted") == pytest.approx(0.5)


def test_long_hidden_point_rejects_distant_weak_matches(open_images):
    occluded = open_images[0].copy()
    occluded[60:180, 60:180] = 70
    history = run_tracker(Tracker(), create_noisy_frames([open_images[0]] + [occluded] * 60, rate=1), [[120, 120]])
    assert "measured" not in stack_field(history[1:], "states")
    np.testing.assert_allclose(history[-1].pixels, [[120, 120]], atol=10)


def test_points_on_the_outermost_pixels_are_measured(open_images):
    image = cv2.resize(open_images[0], (1280, 1024))
    queries = [[0, 0], [1279, 0], [0, 1023], [1279, 1023], [0, 500], [1279, 500], [600, 0], [600, 1023]]
    history = run_tracker(Tracker(), create_noisy_frames([image] * 10), queries)
    assert (stack_field(history, "states") == "measured").all()
    np.testing.assert_allclose(history[-1].pixels, queries, atol=3)
