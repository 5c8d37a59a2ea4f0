"""Exact values that callers depend on: states, stamps, units and columns."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import (
    add_sensor_noise,
    make_unrectified_camera,
    parse_columns,
    read_csv,
    read_json,
    run_cli,
    run_tracker,
    stack_field,
    write_images,
    write_ros_yaml,
)

from benchmarks.scan import create_measured_tracks
from stir_tracking import StereoCamera, StirError, Tracker, track_video
from stir_tracking.motion.predictor import Predictor
from stir_tracking.motion.scanner import Scanner
from stir_tracking.regions import Pair, Region
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.tether.method import Tether

OCCLUDED_PLUGIN = """
import time

class Occluded:
    '''Reports its points as not visible on frames 2 to 8. Each step takes 20 ms.'''

    def __init__(self, image, pixels):
        self.pixels = pixels
        self.frame_number = 0

    def step(self, image):
        self.frame_number += 1
        time.sleep(0.02)
        return self.pixels, [not 2 <= self.frame_number <= 8] * len(self.pixels)
"""


@pytest.fixture(scope="module")
def occluded_plugin(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugin") / "occluded.py"
    path.write_text(OCCLUDED_PLUGIN)
    return f"{path}:Occluded"


@pytest.fixture(scope="module")
def small_scene():
    return SyntheticScene((320, 256), seed=4, instrument=False)


@pytest.fixture(scope="module")
def frames(small_scene):
    return list(small_scene.frames(12))


@pytest.fixture(scope="module")
def occluded_history(occluded_plugin, frames):
    return run_tracker(Tracker(occluded_plugin, timeout=0.12), frames[:10], [[100, 100]])


def test_occluded_point_is_predicted_until_the_timeout_and_then_lost(occluded_history):
    expected = ["measured"] * 2 + ["predicted"] * 3 + ["lost"] * 4 + ["measured"]
    assert list(stack_field(occluded_history, "states")[:, 0]) == expected


def test_occlusion_does_not_update_last_measured(occluded_history):
    assert stack_field(occluded_history, "last_measured")[:, 0] == pytest.approx([0] + [0.04] * 8 + [0.36])


def test_reacquired_counts_the_end_of_an_occlusion(occluded_history):
    assert list(stack_field(occluded_history, "reacquired")[:, 0]) == [0] * 9 + [1]


def test_track_video_marks_only_measured_points_visible(occluded_plugin, frames):
    result = track_video([frame.left for frame in frames[:10]], [[0, 100, 100]], tracker=occluded_plugin)
    assert list(result.visible[:, 0]) == [True] * 2 + [False] * 7 + [True]


def test_point_that_is_not_measured_in_2d_is_not_measured_in_3d(small_scene, frames, monkeypatch):
    tracker = Tracker(camera=small_scene.camera)
    assert run_tracker(tracker, frames[:2], [[160, 128]])[-1].states_3d[0] == "measured"
    original = Tether.get_estimates
    monkeypatch.setattr(
        Tether, original.__name__, lambda method: replace(original(method), is_visible=np.array([False]))
    )
    assert tracker.update(frames[2]).states_3d[0] == "predicted"


def test_duplicate_frame_does_not_update_last_measured(frames):
    tracks = run_tracker(Tracker(), [*frames[:3], replace(frames[2], stamp=0.12)], [[160, 128]])[-1]
    assert tracks.states[0] == "measured"
    assert tracks.last_measured[0] == 0.08


def test_variances_are_in_input_pixels(open_scene):
    images = [cv2.resize(frame.left, (448, 352)) for frame in open_scene.frames(3)]
    original = run_tracker(Tracker(), images, [[200, 150]])[-1]
    doubled = run_tracker(Tracker(), [image.repeat(2, 0).repeat(2, 1) for image in images], [[400.5, 300.5]])[-1]
    assert doubled.pixels == pytest.approx(2 * original.pixels + 0.5, abs=0.05)
    assert doubled.pixel_variances == pytest.approx(4 * original.pixel_variances, rel=0.05)


def test_point_outside_the_image_is_not_measured(open_scene):
    texture = open_scene.frame(0.0).left
    images = [add_sensor_noise(texture[80:432, 100 + shift : 548 + shift].copy(), shift) for shift in range(6)]
    repeated_images = [image for image in images for _ in range(2)]
    history = run_tracker(Tracker(), repeated_images, [[0, row] for row in range(40, 320, 20)])
    is_outside = stack_field(history, "pixels")[..., 0] < -1.5
    assert is_outside.sum() > 50
    assert "measured" not in stack_field(history, "states")[is_outside]


def test_covariance_columns_match_their_names(small_scene, frames, tmp_path):
    for side in ("left", "right"):
        write_images(tmp_path / side, [getattr(frame, side) for frame in frames[:2]])
    (tmp_path / "points.csv").write_text("u,v\n250,60\n")
    flags = ["--right", tmp_path / "right", "--points", tmp_path / "points.csv", "--out", tmp_path]
    flags += ["--calibration", *write_ros_yaml(tmp_path, small_scene.camera)]
    assert run_cli("track", tmp_path / "left", *flags).status == 0
    names = [f"cov_{min(first, second)}{max(first, second)}" for first in "xyz" for second in "xyz"]
    expected = run_tracker(Tracker(camera=small_scene.camera), frames[:2], [[250, 60]])[-1].covariances[0]
    np.testing.assert_allclose(
        parse_columns(read_csv(tmp_path / "tracks.csv"), *names)[-1], expected.ravel(), rtol=1e-5
    )


@pytest.fixture(scope="module")
def fractional_run(occluded_plugin, frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fractional_run")
    write_images(directory / "left", [frame.left for frame in frames])
    (directory / "points.csv").write_text("u,v\n0.5,0.25\n")
    flags = ["--points", directory / "points.csv", "--units", "fractions", "--tracker", occluded_plugin]
    assert run_cli("track", directory / "left", *flags, "--out", directory).status == 0
    return directory


def test_fractions_are_measured_from_the_image_edge(fractional_run):
    assert parse_columns(read_csv(fractional_run / "tracks.csv"), "u", "v")[0] == pytest.approx([159.5, 63.5])


def test_latency_is_in_milliseconds(fractional_run):
    assert 20 <= read_json(fractional_run / "summary.json")["latency_ms"]["mean"] < 20_000


@pytest.mark.parametrize("scale", [1, 1000], ids=["metres", "millimetres"])
def test_stored_projection_has_the_unit_of_the_translation(scale, tmp_path):
    camera = make_unrectified_camera()
    storage = cv2.FileStorage(str(tmp_path / "c.yaml"), cv2.FILE_STORAGE_WRITE)
    for number, pinhole in enumerate((camera.left, camera.right), 1):
        arrays = pinhole.matrix, pinhole.distortion, pinhole.rectification, pinhole.projection * (1, 1, 1, scale)
        for letter, array in zip("MDRP", arrays, strict=True):
            storage.write(f"{letter}{number}", np.atleast_2d(array))
    storage.write("R", np.eye(3))
    storage.write("T", scale * np.array([[-0.005, 0, 0]]))
    storage.release()
    assert StereoCamera.load(tmp_path / "c.yaml").baseline == pytest.approx(camera.baseline)


@pytest.mark.parametrize("worse_state", ["predicted", "lost"])
def test_distance_has_the_worse_state_of_its_endpoints(worse_state):
    states = np.array(["measured", worse_state], object)
    tracks = create_measured_tracks(0, [[0, 0, 0.07], [0.01, 0, 0.07]], states=states, states_3d=states)
    measurement = Pair("span", 0, 1).measure(tracks)
    assert measurement.state == worse_state
    assert measurement.image_state == worse_state
    assert measurement.distance == pytest.approx(0.01)


@pytest.mark.parametrize(("max_visible_u", "expected_state"), [(700, "measured"), (560, "predicted")])
def test_region_is_measured_only_while_half_is_visible(max_visible_u, expected_state):
    region = Region("square", [[440, 312], [840, 312], [840, 712], [440, 712]], (1280, 1024))
    positions = 0.07 * np.column_stack([(region.seeds - (640, 512)) / 1000, np.ones(len(region.seeds))])
    region.begin(create_measured_tracks(0, positions), range(len(positions)))
    states = np.where(region.seeds[:, 0] < max_visible_u, "measured", "predicted").astype(object)
    measurement = region.measure(create_measured_tracks(0.04, positions, states=states, states_3d=states))
    assert measurement.state == expected_state
    assert measurement.seen == pytest.approx((max_visible_u - 440) / 400, abs=0.08)


@pytest.mark.parametrize("factory", [Tracker, Predictor, Scanner])
def test_unknown_setting_is_rejected(factory):
    with pytest.raises(StirError, match="there is no setting 'timout'"):
        factory(timout=1)


@pytest.mark.parametrize("factory", [Tracker, Predictor, Scanner])
def test_bool_is_rejected_for_a_float_setting(factory):
    definitions = factory().settings.definitions()
    name = next(name for name, definition in definitions if isinstance(definition.default, float))
    with pytest.raises(StirError, match=f"{name} is True"):
        factory(**{name: True})
