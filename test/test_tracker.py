"""The contract of `Tracker`, for every method."""

import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers import drop_right_images, make_unrectified_camera, run_tracker, stack_field

from stir_tracking import CalibrationError, Frame, StirError, Tracker
from stir_tracking.errors import EpochWarning
from stir_tracking.settings import TrackerSettings

METHODS = ["tether", "csrt", "control"]


@pytest.fixture(scope="module")
def frames(open_scene):
    return list(open_scene.frames(16))


@pytest.fixture
def frame(frames):
    return replace(frames[0], stamp=1.0)


@pytest.mark.parametrize(("name", "max_pixel_error", "max_position_error"), [("tether", 1, 0.0005), ("csrt", 6, 0.008)])
def test_tracks_tissue_in_2d_and_3d(name, max_pixel_error, max_position_error, open_scene, frames):
    queries = open_scene.queries(3)
    tracks = run_tracker(Tracker(name, camera=open_scene.camera), frames[:15], queries)[-1]
    truth = open_scene.truth(open_scene.spots(queries), tracks.stamp)
    assert np.linalg.norm(truth.pixels - queries, axis=1).min() > 20
    assert np.linalg.norm(tracks.pixels - truth.pixels, axis=1).max() < max_pixel_error
    assert np.linalg.norm(tracks.positions - truth.positions, axis=1).max() < max_position_error
    assert list(tracks.states) == ["measured"] * 3
    assert list(tracks.states_3d) == ["measured"] * 3


def test_control_keeps_the_query_pixels_and_initial_depth(open_scene, frames):
    queries = open_scene.queries(3)
    tracks = run_tracker(Tracker("control", camera=open_scene.camera), frames[:10:3], queries)[-1]
    np.testing.assert_allclose(tracks.pixels, queries)
    np.testing.assert_allclose(tracks.positions, open_scene.truth(open_scene.spots(queries), 0).positions, atol=0.002)


@pytest.mark.parametrize("name", METHODS)
def test_3d_is_nan_and_lost_without_a_camera(name, frames):
    tracks = run_tracker(Tracker(name), frames[:2], [[300, 200]])[-1]
    np.testing.assert_array_equal(tracks.positions, np.full((1, 3), np.nan))
    np.testing.assert_array_equal(tracks.covariances, np.full((1, 3, 3), np.nan))
    assert list(tracks.states_3d) == ["lost"]


@pytest.mark.parametrize("name", METHODS)
def test_add_and_remove_do_not_affect_other_points(name, open_scene, frames):
    queries = open_scene.queries(6)
    expected = run_tracker(Tracker(name, camera=open_scene.camera), frames[:4], queries[[1, 3]])[-1]
    tracker = Tracker(name, camera=open_scene.camera)
    run_tracker(tracker, frames[:2], queries[:4])
    tracker.remove([0, 2])
    assert tracker.add(queries[4:]) == [4, 5]
    np.testing.assert_allclose(tracker.tracks.pixels[2:], queries[4:], atol=1e-3)
    for frame in frames[2:4]:
        tracks = tracker.update(frame)
    assert tracks.ids.tolist() == [1, 3, 4, 5]
    np.testing.assert_allclose(tracks.pixels[:2], expected.pixels, atol=0.05)
    np.testing.assert_allclose(tracks.positions[:2], expected.positions, atol=2e-5)


@pytest.mark.parametrize(("name", "frame_count"), [("tether", 16), ("csrt", 7)])
def test_point_added_on_a_recent_frame_is_tracked_to_the_latest(name, frame_count, open_scene, frames):
    queries = open_scene.queries(2)
    expected = run_tracker(Tracker(name, camera=open_scene.camera), frames[3:frame_count], queries)[-1]
    tracker = Tracker(name, camera=open_scene.camera)
    buffer = np.empty_like(frames[0].left)
    for frame in frames[:frame_count]:
        buffer[:] = frame.left  # callers reuse their buffers
        tracker.update(replace(frame, left=buffer))
    tracker.add(queries, stamp=frames[3].stamp)
    np.testing.assert_allclose(tracker.tracks.pixels, expected.pixels, atol=0.1)
    np.testing.assert_allclose(tracker.tracks.positions, expected.positions, atol=1e-4)


@pytest.mark.parametrize("stamp", [0.0, 0.5, np.nan])
def test_stamp_outside_the_history_is_rejected(stamp, frames):
    tracker = Tracker("control", history=0.1)
    run_tracker(tracker, frames[:5], [])
    with pytest.raises(StirError, match="outside the recent frames"):
        tracker.add([[10, 10]], stamp=stamp)


def reset_tracker(tracker, frame):
    tracker.reset()
    tracker.update(frame)


def reverse_time(tracker, frame):
    tracker.update(replace(frame, stamp=0.5))


def change_image_size(tracker, frame):
    tracker.update(Frame(frame.left[:400], stamp=2.0))


def change_camera(tracker, frame):
    tracker.camera = make_unrectified_camera()
    tracker.update(replace(frame, right=None))


@pytest.mark.parametrize("start_epoch", [reset_tracker, reverse_time, change_image_size, change_camera])
@pytest.mark.filterwarnings("ignore::stir_tracking.errors.EpochWarning")
def test_new_epoch_drops_points_and_does_not_reuse_ids(start_epoch, frame):
    tracker = Tracker()
    previous = run_tracker(tracker, [frame], [[100, 100], [200, 200]])[0]
    start_epoch(tracker, replace(frame, stamp=2.0))
    assert tracker.tracks.epoch != previous.epoch
    assert len(tracker.tracks) == 0
    assert tracker.add([[150, 150]]) == [2]


def test_trackers_have_distinct_epochs():
    assert Tracker("control").tracks.epoch != Tracker("control").tracks.epoch


@pytest.mark.parametrize(
    ("start_epoch", "cause"),
    [
        (reverse_time, "time went back by 0.5 s"),
        (change_image_size, "from 640x512 to 640x400"),
        (change_camera, "calibration changed"),
    ],
)
def test_new_epoch_warns_with_its_cause_and_point_count(start_epoch, cause, frame):
    tracker = Tracker("control")
    run_tracker(tracker, [frame], [[100, 100], [200, 200]])
    with pytest.warns(EpochWarning, match=f"{cause}.* drops 2 points") as caught:
        start_epoch(tracker, frame)
    assert [warning.filename for warning in caught] == [__file__]


def test_reset_and_empty_epoch_do_not_warn(frame):
    tracker = Tracker("control")
    with warnings.catch_warnings(action="error"):
        run_tracker(tracker, [frame], [[100, 100]])
        tracker.reset()
        epochs = {tracker.update(replace(frame, stamp=stamp)).epoch for stamp in (1.0, 0.0)}
    assert len(epochs) == 2


@pytest.mark.parametrize(("name", "tolerance"), [("tether", 0.001), ("csrt", 0.008)])
@pytest.mark.parametrize("has_initial_camera", [True, False])
def test_recalibrate_keeps_points_and_remeasures_depth(name, tolerance, has_initial_camera, open_scene, frames):
    camera = open_scene.camera
    queries = open_scene.queries(3)
    wrong_camera = replace(camera, right=replace(camera.right, projection=camera.right.projection * [1, 1, 1, 1.3]))
    tracker = Tracker(name, camera=wrong_camera if has_initial_camera else None)
    epoch = run_tracker(tracker, frames[:2], queries)[-1].epoch
    tracker.recalibrate(camera)
    for frame in frames[2:4]:
        tracks = tracker.update(frame)
        truth = open_scene.truth(open_scene.spots(queries), frame.stamp)
        assert tracks.epoch == epoch
        assert list(tracks.states_3d) == ["measured"] * 3
        np.testing.assert_allclose(tracks.positions, truth.positions, atol=tolerance)


def test_recalibrate_before_the_first_frame_sets_the_camera(open_scene, frame):
    tracker = Tracker("control")
    tracker.recalibrate(open_scene.camera)
    assert run_tracker(tracker, [frame], [[300, 240]])[0].states_3d[0] == "measured"


def test_method_is_selected_by_position_name_or_tracker():
    trackers = [Tracker("control"), Tracker(name="control"), Tracker(tracker="control")]
    assert [tracker.settings.tracker for tracker in trackers] == ["control"] * 3


def test_settings_object_is_used_as_passed():
    settings = TrackerSettings(tracker="control", timeout=2)
    assert Tracker(settings=settings).settings is settings


def test_arrays_are_frames_at_25_hz(open_scene, frames):
    tracks = run_tracker(Tracker(), [frame.left for frame in frames[:4]], open_scene.queries())[-1]
    expected = run_tracker(Tracker(), drop_right_images(frames[:4]), open_scene.queries())[-1]
    assert tracks.stamp == pytest.approx(0.12)
    np.testing.assert_array_equal(tracks.pixels, expected.pixels)


@pytest.mark.parametrize(("value", "message"), [("left.png", "pass Frame"), (np.zeros((2, 8, 8, 3), np.uint8), "RGB")])
def test_update_rejects_a_non_frame(value, message):
    with pytest.raises(StirError, match=message):
        Tracker("control").update(value)


def test_missing_dependency_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ptlflow", None)
    with pytest.raises(StirError, match="ptlflow, of the `flow` extra"):
        Tracker("bluejays", device="cpu")


def test_reset_tracker_matches_a_new_one_for_any_clock_origin(open_scene, frames):
    tracker = Tracker(camera=open_scene.camera)
    expected = run_tracker(tracker, frames[:12], open_scene.queries())
    tracker.reset()
    shifted_frames = (replace(frame, stamp=frame.stamp + 1.8e9) for frame in frames[:12])
    history = run_tracker(tracker, shifted_frames, open_scene.queries())
    np.testing.assert_array_equal(stack_field(history, "positions"), stack_field(expected, "positions"))


def test_equal_calibration_keeps_the_points(frame):
    tracker = Tracker("control", camera=make_unrectified_camera())
    run_tracker(tracker, drop_right_images([frame]), [[100, 100]])
    tracker.camera = make_unrectified_camera()
    assert len(tracker.tracks) == 1


def test_add_before_the_first_frame_is_rejected():
    with pytest.raises(StirError, match="no frame"):
        Tracker("control").add([[1, 1]])


def test_rejected_calls_do_not_change_state(open_scene, frames):
    tracker = Tracker(camera=open_scene.camera, max_points=2)
    epoch = run_tracker(tracker, frames[:1], [[100, 100]])[0].epoch
    for pixels, message in [
        ([[5, 5], [640, 5]], "outside"),
        ([[1, 2, 3]], "pairs"),
        ("no", "pairs"),
        ([[5, 5]] * 2, "at most 2"),
    ]:
        with pytest.raises(StirError, match=message):
            tracker.add(pixels)
    with pytest.raises(StirError, match="id 7"):
        tracker.remove([0, 7])
    with pytest.raises(CalibrationError, match="640x512"):
        tracker.update(Frame(frames[0].left[:100], stamp=0.04))
    tracks = tracker.update(frames[1])
    assert tracks.epoch == epoch
    assert tracks.ids.tolist() == [0]
    assert tracker.add([[5, 5]]) == [1]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tracker": "best"}, "choose from tether"),
        ({"timeout": -1}, "`timeout`"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "choose auto"),
        ({"timout": 2}, "'timout': use timeout$"),
        ({"colour": 2}, "use tracker, device"),
        ({"name": "csrt", "tracker": "control"}, "only one"),
        ({"camera": "calib.json"}, "StereoCamera.load"),
        ({"settings": {"timeout": 2}}, "TrackerSettings"),
        ({"settings": TrackerSettings(), "timeout": 2}, "either"),
    ],
)
def test_invalid_setting_error_has_a_hint(keywords, message):
    with pytest.raises(StirError, match=message):
        Tracker(**keywords)


def test_read_only_strided_images_are_accepted(open_scene, frames):
    def make_strided_frame(frame):
        view = frame.left[..., ::-1].copy()[..., ::-1]
        view.flags.writeable = False
        return Frame(view, stamp=frame.stamp)

    expected = run_tracker(Tracker(), drop_right_images(frames[:3]), open_scene.queries())[-1]
    tracks = run_tracker(Tracker(), map(make_strided_frame, frames[:3]), open_scene.queries())[-1]
    np.testing.assert_array_equal(tracks.pixels, expected.pixels)
