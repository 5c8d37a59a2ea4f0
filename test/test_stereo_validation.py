"""Depth is withheld exactly while the two images are inconsistent with the calibration or with each other."""

from dataclasses import replace
from functools import cache
from itertools import islice

import av
import cv2
import numpy as np
import pytest
from helpers import make_unrectified_camera, stack_field
from sheets import DeformingSheet
from stereo_helpers import (
    QUERIES,
    SCENE,
    SIZE,
    add_noise,
    assert_no_positions,
    assert_valid,
    assert_withheld,
    create_rectified_camera,
    get_frame,
    swap_cameras,
    track_frames,
    track_stereo_frames,
)

from stir_tracking import Frame, StereoCamera, StirError
from stir_tracking.pipeline.sequence_runner import retract_invalid_depth
from stir_tracking.sources.synthetic import SyntheticScene

FOCAL_LENGTH = 515.0
BASELINE = 0.0041
LEFT_CX = 305.0
RIGHT_CX = 350.0
CY = 256.0
CAMERAS = {
    "raw": make_unrectified_camera(),
    "equal principal points": create_rectified_camera(SIZE, 512, (320, 320)),
    "da Vinci": create_rectified_camera(SIZE, FOCAL_LENGTH, (LEFT_CX, RIGHT_CX), BASELINE),
}
parametrize_trackers = pytest.mark.parametrize("name", ["tether", "control"])
parametrize_tilts = pytest.mark.parametrize("tilt", [(0, 0.4), (0, -0.2), (0.3, 0)], ids=str)


@cache
def get_first_frame(camera_name):
    return SyntheticScene(SIZE, seed=2, instrument=False, camera=CAMERAS[camera_name]).frame(0)


@cache
def get_lagged_frame(index, lag):
    return replace(get_frame(index), right=SCENE.render(1, index / 25 + lag))


def apply_zoom(image):
    return cv2.warpAffine(image, cv2.getRotationMatrix2D((320, 256), 0, 1.15), SIZE)


def compute_depth_errors_mm(history):
    expected = [SCENE.truth(SCENE.spots(QUERIES), tracks.stamp).positions for tracks in history]
    return 1e3 * abs(stack_field(history, "positions") - expected)[..., 2]


def compute_depth_sigmas_mm(history):
    return 1e3 * stack_field(history, "covariances")[..., 2, 2] ** 0.5


PERTURBATIONS = {
    "swapped": lambda frame, index: swap_cameras(frame),
    "same camera": lambda frame, index: replace(frame, right=add_noise(frame.left, index)),
    "right image is frozen": lambda frame, index: replace(frame, right=add_noise(get_frame(4).right, index)),
    "left image is frozen": lambda frame, index: replace(frame, left=add_noise(get_frame(4).left, index)),
    "off their rows": lambda frame, index: replace(frame, right=np.roll(frame.right, -2, 0)),
    "shows nothing": lambda frame, index: replace(frame, right=add_noise(0 * frame.right, index)),
    "zoom has changed": lambda frame, index: Frame(apply_zoom(frame.left), apply_zoom(frame.right), frame.stamp),
}
parametrize_faults = pytest.mark.parametrize(
    ("name", "cause"),
    [("tether", cause) for cause in PERTURBATIONS] + [("control", cause) for cause in list(PERTURBATIONS)[:3]],
)


@cache
def run_with_fault(name, cause):
    """The fault lasts from frame 5 to frame 9."""
    frames = [get_frame(index) for index in range(22)]
    frames[5:10] = [PERTURBATIONS[cause](frames[index], index) for index in range(5, 10)]
    return track_stereo_frames(frames, name=name)


@parametrize_faults
def test_fault_withholds_3d_from_its_first_frame_until_it_ends(name, cause):
    history, _ = run_with_fault(name, cause)
    assert_withheld(history[5:10], cause)
    assert_valid(history[:5] + history[20:])


@parametrize_faults
def test_fault_issues_one_warning(name, cause):
    history, messages = run_with_fault(name, cause)
    assert messages == [history[5].stereo_fault]


@parametrize_faults
def test_fault_keeps_2d_measured_and_holds_the_last_depth(name, cause):
    history, _ = run_with_fault(name, cause)
    assert (stack_field(history, "states") == "measured").mean() > 0.95
    assert (stack_field(history[5:10], "states_3d") == "predicted").all()
    assert np.ptp(stack_field(history[4:10], "positions")[..., 2], axis=0).max() == 0


@pytest.mark.parametrize("cause", PERTURBATIONS)
def test_depth_variance_grows_during_a_fault(cause):
    history, _ = run_with_fault("tether", cause)
    assert (np.diff(compute_depth_sigmas_mm(history[4:10]), axis=0) > 0).all()


@pytest.mark.parametrize("cause", PERTURBATIONS)
def test_depth_is_accurate_after_a_fault(cause):
    history, _ = run_with_fault("tether", cause)
    assert compute_depth_errors_mm(history[20:]).max() < 0.6


@parametrize_trackers
@pytest.mark.parametrize("is_exact_copy", [True, False])
def test_same_camera_on_both_inputs_never_has_depth(name, is_exact_copy):
    frames = [
        replace(frame, right=frame.left if is_exact_copy else add_noise(frame.left // 2, 0, 1.0))
        for frame in map(get_frame, range(2))
    ]
    history, messages = track_stereo_frames(frames, name=name)
    assert_withheld(history, "same camera")
    assert_no_positions(history)
    assert len(messages) == 1


def test_plane_crossing_the_convergence_depth_is_valid():
    sheet = DeformingSheet(frame_count=14, approach=0.006)
    history = track_frames(sheet.render_frames(), sheet.camera, queries=sheet.queries(6))
    assert_valid(history)
    assert history[0].positions[0, 2] > 0.069
    assert history[-1].positions[0, 2] < 0.065


def test_duplicate_right_images_are_reported_unless_there_is_only_one():
    right_indices = [0, 1, 1, 3, 4, 4, 4, 4, 4]
    frames = [replace(get_frame(index), right=get_frame(source).right) for index, source in enumerate(right_indices)]
    history, (message,) = track_stereo_frames(frames)
    assert not history[2].stereo_fault
    assert "measured" not in stack_field(history[2:3] + history[5:], "states_3d")
    assert "right image is frozen" in message


def test_frozen_left_camera_is_not_measured_in_2d():
    freeze_left = PERTURBATIONS["left image is frozen"]
    history = track_frames(
        get_frame(index) if index < 5 else freeze_left(get_frame(index), index) for index in range(20)
    )
    assert history[-1].frozen
    assert "measured" not in history[-1].states


@parametrize_trackers
@pytest.mark.parametrize("camera_name", CAMERAS)
def test_swapped_cameras_are_detected_on_the_first_frame(name, camera_name):
    frame = get_first_frame(camera_name)
    assert_valid(track_frames([frame], CAMERAS[camera_name], name))
    history, messages = track_stereo_frames([swap_cameras(frame)], CAMERAS[camera_name], name)
    assert_withheld(history, "swapped")
    assert_no_positions(history)
    assert len(messages) == 1


@cache
def run_swapped(name):
    return track_stereo_frames([swap_cameras(get_frame(index)) for index in range(10)], name=name)


@parametrize_trackers
def test_swapped_cameras_at_a_plausible_depth_are_detected_from_motion(name):
    history, messages = run_swapped(name)
    assert_withheld(history[4:], "swapped")
    assert_no_positions(history[4:])
    assert len(messages) == 1


@parametrize_trackers
def test_depth_retraction_removes_the_depths_from_before_the_detection(name):
    history, _ = run_swapped(name)
    retracted = [tracks for tracks, _ in retract_invalid_depth((tracks, None) for tracks in history)]
    assert_withheld(retracted, "swapped")
    assert_no_positions(retracted)
    np.testing.assert_array_equal(stack_field(retracted, "pixels"), stack_field(history, "pixels"))


def test_depth_retraction_yields_the_buffered_frames_before_an_error():
    expected = list(zip(track_frames(map(get_frame, range(2)), name="control"), "ab", strict=True))

    def generate_then_raise():
        yield from expected
        raise StirError("truncated")

    actual = []
    with pytest.raises(StirError, match="truncated"):
        actual.extend(retract_invalid_depth(generate_then_raise()))
    assert actual == expected


def render_unshaded_plane(depth, index):
    """Return a frame of a tilted plane, for the da Vinci camera."""
    left_matrix = cv2.getRotationMatrix2D((LEFT_CX, CY), 0, 0.07 / depth)
    right_matrix = left_matrix + np.array([[0, 0.01, 42.44 - FOCAL_LENGTH * BASELINE / depth], [0, 0, 0]])
    left, right = (
        cv2.warpAffine(get_frame(0).left, matrix, SIZE, borderMode=cv2.BORDER_REFLECT)
        for matrix in (left_matrix, right_matrix)
    )
    return Frame(add_noise(left, 2 * index), add_noise(right, 2 * index + 1), index / 25)


def test_near_tissue_without_shading_is_withheld():
    assert_withheld(track_frames([render_unshaded_plane(0.033, 0)], CAMERAS["da Vinci"]), "eye_order")


def test_near_tissue_is_measured_with_a_trusted_order():
    assert_valid(track_frames([render_unshaded_plane(0.033, 0)], CAMERAS["da Vinci"], eye_order="trusted"))


def test_near_tissue_is_measured_after_an_approach():
    frames = [render_unshaded_plane(0.07 * 0.96**index, index) for index in range(20)]
    history = track_frames(frames, CAMERAS["da Vinci"], queries=[[LEFT_CX, CY]])
    assert_valid(history)
    assert history[-1].positions[0, 2] == pytest.approx(0.0322, abs=0.001)


@pytest.fixture(scope="module")
def texture(open_scene):
    return open_scene.frame(0).left


def render_shaded_plane(texture, depth, tilt):
    """Return a frame of a plane that is at `depth` on the optical axis, and is illuminated from the camera."""
    rows, columns = np.mgrid[:512, :640].astype(np.float32)
    images = []
    for cx, offset in ((LEFT_CX, 0), (RIGHT_CX, BASELINE)):
        inverse_depths = 1 + (tilt[0] * (columns - cx) + tilt[1] * (rows - CY)) / FOCAL_LENGTH  # relative to 1 / depth
        inverse_depths /= 1 - tilt[0] * offset / depth
        left_columns = columns - cx + LEFT_CX + FOCAL_LENGTH * offset * inverse_depths / depth
        image = cv2.remap(texture, left_columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        images.append((0.8 * image * inverse_depths[..., None] ** (2 / 2.2)).clip(0, 255).astype(np.uint8))
    return Frame(*images, 0.0)


@parametrize_tilts
@pytest.mark.parametrize("depth", [0.028, 0.033])
def test_near_tissue_with_matching_shading_is_measured(depth, tilt, texture):
    (tracks,) = track_frames([render_shaded_plane(texture, depth, tilt)], CAMERAS["da Vinci"], queries=[[LEFT_CX, CY]])
    assert tracks.states_3d[0] == "measured"
    assert tracks.positions[0, 2] == pytest.approx(depth, abs=0.0005)


@parametrize_tilts
def test_swapped_cameras_with_the_disparity_of_near_tissue_are_withheld(tilt, texture):
    frame = swap_cameras(render_shaded_plane(texture, 0.082, tilt))
    history = track_frames([frame], CAMERAS["da Vinci"], queries=[[LEFT_CX, CY]])
    assert_withheld(history, "swapped")
    assert_no_positions(history)


@cache
def run_with_lag(name, lag):
    return track_stereo_frames([get_lagged_frame(index, lag) for index in range(14)], name=name)


@pytest.mark.parametrize(("name", "lag"), [("tether", -0.019), ("tether", 0.2), ("tether", -1.0), ("control", -0.019)])
def test_unsynchronized_cameras_are_withheld(name, lag):
    history, messages = run_with_lag(name, lag)
    assert_withheld(history[7:], "unsynchronized")
    assert_no_positions(history[7:])
    assert len(messages) == 1


@pytest.mark.parametrize("lag", [-0.019, 0.2, -1.0])
def test_depth_before_a_lag_is_detected_is_within_three_sigma(lag):
    history, _ = run_with_lag("tether", lag)
    is_measured = stack_field(history, "states_3d") == "measured"
    assert (compute_depth_errors_mm(history) < 3 * compute_depth_sigmas_mm(history))[is_measured].all()


def test_points_dragged_by_an_instrument_are_not_a_lag():
    sheet = DeformingSheet(frame_count=60, stretch=(1.3, 0.9), approach=0.01, bar_width=0.008, seed=22)
    assert_valid(track_frames(islice(sheet.render_frames(), 8), sheet.camera, queries=sheet.queries(6)))


def test_depth_returns_when_the_lag_ends():
    frames = [get_lagged_frame(index, -0.019) if index < 10 else get_frame(index) for index in range(36)]
    history, messages = track_stereo_frames(frames)
    assert_withheld(history[7:10], "unsynchronized")
    assert_valid(history[32:])
    assert len(messages) == 1


def generate_horizontal_pan(lag):
    def shift_image(image, time, seed):
        matrix = np.array([[1, 0, 25 * np.sin(4 * time)], [0, 1, 0]])
        return add_noise(cv2.warpAffine(image, matrix, SIZE, borderMode=cv2.BORDER_REFLECT), seed)

    frame = get_frame(0)
    for index, time in enumerate(np.arange(12) / 25):
        yield Frame(shift_image(frame.left, time, index), shift_image(frame.right, time + lag, 50 + index), time)


def test_horizontal_motion_without_a_lag_is_valid():
    assert_valid(track_frames(generate_horizontal_pan(0)))


def test_lag_is_detected_in_horizontal_motion():
    assert_withheld(track_frames(generate_horizontal_pan(0.04))[8:], "unsynchronized")


def test_stamp_skew_increases_the_covariance_to_cover_the_error():
    history = track_frames(replace(get_lagged_frame(index, -0.019), skew=-0.019) for index in range(20))
    assert_valid(history)
    errors = compute_depth_errors_mm(history)
    sigmas = compute_depth_sigmas_mm(history)
    assert errors.max() > 1.5
    assert (errors < 2 * sigmas).all()
    assert sigmas[1:].max() < 4


def test_stamp_skew_between_simultaneous_images_is_not_a_fault():
    assert_valid(track_frames(replace(get_frame(index), skew=0.015) for index in range(10)))


def test_stamp_skew_does_not_increase_the_covariance_of_static_tissue():
    frames = [replace(SCENE.frame(1e-5 * index), stamp=index / 25, skew=0.015) for index in range(3)]
    assert track_frames(frames)[-1].covariances[:, 2, 2].max() < 0.0005**2


@parametrize_trackers
@pytest.mark.parametrize("mismatch", ["raw treated as rectified", "another endoscope", "distortion omitted"])
def test_mismatched_calibration_gives_no_depth(name, mismatch):
    raw = CAMERAS["raw"]
    frame, camera = {
        "raw treated as rectified": (get_first_frame("raw"), raw.for_rectified_images()),
        "another endoscope": (get_frame(0), raw),
        "distortion omitted": (get_first_frame("raw"), replace(raw, right=replace(raw.right, distortion=np.zeros(5)))),
    }[mismatch]
    history, messages = track_stereo_frames([frame], camera, name)
    assert_withheld(history, "calibrat")
    assert_no_positions(history)
    assert len(messages) == 1


def read_images(path, count):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in islice(container.decode(video=0), count)]


def test_real_video_is_valid_only_in_the_correct_order(data):
    camera = StereoCamera.load(data / "stereo/calibrated/calibration.yaml")
    images = read_images(data / "stereo/calibrated/video.mp4", 5)
    frames = [Frame(*np.hsplit(image, 2), index / 25) for index, image in enumerate(images)]
    assert_valid(track_frames(frames, camera, queries=2 * QUERIES))
    assert_withheld(track_frames(map(swap_cameras, frames), camera, queries=2 * QUERIES), "swapped")


def track_heart(data, left_offset):
    left_images, right_images = (read_images(data / f"stereo/heart/{side}.mp4", 24) for side in ("left", "right"))
    pairs = zip(left_images[left_offset:], right_images, strict=False)
    frames = [Frame(*pair, index / 25) for index, pair in enumerate(pairs)]
    return track_frames(frames, create_rectified_camera((360, 288), 400, (180, 180)), queries=[[220, 140]])


def test_real_heart_video_has_no_fault(data):
    assert not any(tracks.stereo_fault for tracks in track_heart(data, 0))


def test_real_heart_video_with_a_lag_of_one_frame_is_withheld(data):
    assert_withheld(track_heart(data, 1), "unsynchronized")
