"""3D is withheld while the tissue's metric shape disagrees with what it was, and only then."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import stack_field
from stereo_helpers import track_frames

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.sources.scene_effects import SceneEffects
from stir_tracking.sources.synthetic import SyntheticScene, create_endoscope_camera
from stir_tracking.sources.videos.video import open_video

pytestmark = pytest.mark.filterwarnings("ignore::stir_tracking.errors.StereoWarning")
SIZE = (480, 384)
OFFSET_CAMERA = create_endoscope_camera(SIZE)
_projection = np.column_stack([OFFSET_CAMERA.left.matrix, OFFSET_CAMERA.right.projection[:, 3]])
CAMERAS = {
    "offset": OFFSET_CAMERA,
    "centred": replace(OFFSET_CAMERA, right=replace(OFFSET_CAMERA.left, projection=_projection)),
}
"""By whether the principal points differ."""
parametrize_cameras = pytest.mark.parametrize("camera", CAMERAS)


@cache
def get_scene(camera, seed, advance):
    return SyntheticScene(SIZE, seed, False, CAMERAS[camera], SceneEffects(zoom=advance, duration=0.4))


@cache
def get_frame(index, camera="offset", seed=2, advance=1.0):
    """`advance` is the magnification from moving the endoscope, between frames 13 and 23."""
    return get_scene(camera, seed, advance).frame(index / 25)


def apply_zoom(frame, factor):
    matrix = cv2.getRotationMatrix2D((np.array(frame.size) - 1) / 2, 0, factor)
    return Frame(*(cv2.warpAffine(image, matrix, frame.size) for image in (frame.left, frame.right)), frame.stamp)


def black_out(frame):
    return Frame(0 * frame.left, 0 * frame.right, frame.stamp)


def find_faults(frames, camera="offset", name="tether"):
    """Return per frame whether 3D is withheld."""
    history = track_frames(frames, CAMERAS[camera], name, get_scene(camera, 2, 1.0).queries(6))
    is_withheld = stack_field(history, "stereo_fault") != ""
    assert "measured" not in stack_field(history, "states_3d")[is_withheld]
    return is_withheld


@pytest.mark.parametrize(
    ("camera", "factor", "name"),
    [("offset", factor, "tether") for factor in (1.08, 2, 0.6)]
    + [("centred", 1.3, "tether"), ("centred", 2, "tether"), ("offset", 2, "control")],
)
def test_zoom_step_withholds_3d_until_it_is_reverted(camera, factor, name):
    frames = [apply_zoom(get_frame(index, camera), factor if 2 <= index < 6 else 1) for index in range(9)]
    assert find_faults(frames, camera, name).nonzero()[0].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("camera", "rate", "first_index"),
    [("offset", 1.04, 2), ("offset", 0.98, 4), ("offset", 1.006, 16), ("centred", 1.04, 10)],
)
def test_gradual_zoom_withholds_3d(camera, rate, first_index):
    frames = [apply_zoom(get_frame(index, camera), rate**index) for index in range(first_index + 4)]
    assert find_faults(frames, camera)[first_index:].all()


def test_3d_returns_after_a_gradual_zoom_in_and_out():
    is_withheld = find_faults(apply_zoom(get_frame(index), 1.04 ** max(8 - abs(index - 8), 0)) for index in range(20))
    assert is_withheld[2:15].all()
    assert not is_withheld[17:].any()


@pytest.mark.parametrize(("camera", "is_textured"), [("offset", False), ("offset", True), ("centred", False)])
def test_zoom_while_the_tissue_is_occluded_withholds_3d(camera, is_textured):
    occluded = [get_frame(index, camera, 9) if is_textured else black_out(get_frame(index)) for index in range(2, 14)]
    zoomed = [apply_zoom(get_frame(index, camera), 1.6) for index in range(14, 17)]
    assert find_faults([get_frame(0, camera), get_frame(1, camera), *occluded, *zoomed], camera)[14:].all()


@parametrize_cameras
@pytest.mark.parametrize("is_occluded", [False, True], ids=["in view", "during a blackout"])
def test_advance_of_the_endoscope_is_not_withheld(camera, is_occluded):
    frames = [get_frame(index, camera, advance=1.7) for index in range(11, 28)]
    if is_occluded:
        frames[2:12] = map(black_out, frames[2:12])
    assert not find_faults(frames, camera).any()


def test_cut_to_other_tissue_is_not_withheld():
    assert not find_faults(get_frame(index, seed=2 if index < 2 else 9) for index in range(14)).any()


def test_cut_from_zoomed_to_other_tissue_ends_the_fault():
    frames = [get_frame(0), apply_zoom(get_frame(1), 1.3)]
    frames += [replace(get_frame(index, seed=9), stamp=index / 3) for index in range(2, 14)]
    is_withheld = find_faults(frames)
    assert is_withheld[1]
    assert not is_withheld[-1]


def test_real_texture_that_dilates_is_not_withheld_but_its_zoom_is(data):
    """The tissue of this clip grows by 30% within 3 s."""
    directory = data / "stir" / "01"
    tracker = Tracker(camera=StereoCamera.load(directory / "calib.json"))
    for index, frame in enumerate(open_video(*sorted(directory.rglob("*.mp4"))).frames()):
        if index == 60:
            break
        if index % 2 == 0:
            assert not tracker.update(frame).stereo_fault
    assert "zoom has changed" in tracker.update(apply_zoom(frame, 1.5)).stereo_fault
