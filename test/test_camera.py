"""Stereo geometry, and parsing calibration files."""

import json
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import make_unrectified_camera, write_ros_yaml
from hypothesis import given
from hypothesis import strategies as st

from stir_tracking import CalibrationError, StereoCamera, StirError
from stir_tracking.geometry.calibration import build_camera_info_fields
from stir_tracking.sources.synthetic import create_endoscope_camera

STIR_CALIBRATION = {
    "leftcameramat": [[1000, 0, 610], [0, 1000, 500], [0, 0, 1]],
    "rightcameramat": [[1000, 0, 700], [0, 1000, 500], [0, 0, 1]],
    "leftdistortioncoeffs": [0] * 5,
    "rightdistortioncoeffs": [0] * 5,
    "translation": [-0.004, 0, 0],
    "rotation": [0, 0, 0],
}


def create_camera_infos(camera, **overrides):
    roi = SimpleNamespace(x_offset=0, y_offset=0, width=0, height=0)
    defaults = {"roi": roi, "binning_x": 0, "binning_y": 0}
    return [
        SimpleNamespace(**build_camera_info_fields(view, camera.size) | defaults | overrides)
        for view in (camera.left, camera.right)
    ]


def load_json_calibration(directory, content):
    (directory / "calib.json").write_text(json.dumps(content))
    return StereoCamera.load(directory / "calib.json")


@given(st.floats(0, 639), st.floats(0, 511), st.floats(5, 120))
def test_back_projection_and_projection_are_inverse(u, v, disparity):
    camera = make_unrectified_camera()
    pixel = np.array([[u, v]])
    left, right = camera.project(camera.back_project(pixel, np.array([disparity])))
    np.testing.assert_allclose(left, pixel, atol=1e-3)
    np.testing.assert_allclose(np.ravel(camera.compare(left, right)), [disparity, 0], atol=0.01)


def test_covariance_matches_monte_carlo_estimate():
    rng = np.random.default_rng(0)
    camera = create_endoscope_camera((640, 512))
    samples = camera.back_project(rng.normal((500, 100), 0.5, (20000, 2)), rng.normal(40, 0.3, 20000))
    covariance = camera.covariances(samples.mean(0)[None], np.array([0.25]), np.array([0.09]))[0]
    np.testing.assert_allclose(covariance, np.cov(samples.T), rtol=0.05)


def test_stir_principal_point_offset_is_applied_once(tmp_path):
    camera = load_json_calibration(tmp_path, STIR_CALIBRATION)
    disparity, _ = camera.compare(np.array([[710.0, 450]]), np.array([[760.0, 450]]))
    np.testing.assert_allclose(camera.back_project(np.array([[710.0, 450]]), disparity), [[0.01, -0.005, 0.1]])


def test_stir_2026_keys_load_the_same_camera(tmp_path):
    names = ("K_left", "K_right", "D_left", "D_right", "t_left_to_right")
    renamed = dict(zip(names, STIR_CALIBRATION.values(), strict=False)) | {"R_left_to_right": np.eye(3).tolist()}
    assert load_json_calibration(tmp_path, renamed) == load_json_calibration(tmp_path, STIR_CALIBRATION)


def test_ros_yaml_round_trips(tmp_path):
    assert StereoCamera.load(*write_ros_yaml(tmp_path, make_unrectified_camera())) == make_unrectified_camera()


def test_camera_info_round_trips():
    assert StereoCamera.from_camera_info(*create_camera_infos(make_unrectified_camera())) == make_unrectified_camera()


def test_binning_and_region_of_interest_transform_the_projection():
    camera = make_unrectified_camera()
    position = np.array([[0.01, 0.005, 0.08]])
    roi = SimpleNamespace(x_offset=40, y_offset=20, width=400, height=300)
    cropped = StereoCamera.from_camera_info(*create_camera_infos(camera, roi=roi, binning_x=2, binning_y=2))
    assert cropped.size == (200, 150)
    np.testing.assert_allclose(cropped.project(position), (np.array(camera.project(position)) - (40, 20)) / 2)


ROTATION = np.array([0.01, 0.03, -0.02])
TRANSLATION = np.array([-0.005, 0.0003, 0.0002])


def write_opencv_yaml(path, units_per_metre=1):
    raw = make_unrectified_camera()
    file = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    entries = {"M1": raw.left.matrix, "D1": raw.left.distortion, "M2": raw.right.matrix, "D2": raw.right.distortion}
    for name, value in (entries | {"R": cv2.Rodrigues(ROTATION)[0], "T": units_per_metre * TRANSLATION}).items():
        file.write(name, np.atleast_2d(value))
    file.release()
    return path


@pytest.mark.parametrize("units_per_metre", [1, 1000])
def test_opencv_yaml_triangulates_raw_pixels(units_per_metre, tmp_path):
    raw = make_unrectified_camera()
    position = np.array([[0.012, -0.008, 0.07]])
    left = cv2.projectPoints(position, np.zeros(3), np.zeros(3), raw.left.matrix, raw.left.distortion)[0][0]
    right = cv2.projectPoints(position, ROTATION, TRANSLATION, raw.right.matrix, raw.right.distortion)[0][0]
    camera = StereoCamera.load(write_opencv_yaml(tmp_path / "c.yaml", units_per_metre))
    disparity, row_errors = camera.compare(left, right)
    np.testing.assert_allclose(camera.back_project(left, disparity) @ camera.left.rectification, position, atol=1e-6)
    assert abs(row_errors[0]) < 1e-3


def test_rectified_images_require_rectification_matrices(tmp_path):
    with pytest.raises(CalibrationError, match="how the images were rectified"):
        StereoCamera.load(write_opencv_yaml(tmp_path / "c.yaml"), rectified=True)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"translation": [0, 0, 0]}, "zero"),
        ({"translation": [0.004, 0, 0]}, "mirrored"),
        ({"translation": [-60, 0, 0]}, "60 m"),
        ({"translation": [0, 0.004, 0]}, "along the rows"),
        ({"translation": [float("nan"), 0, 0]}, "NaN"),
        ({"leftcameramat": [1, 2]}, "3x3"),
        ({"leftcameramat": np.zeros((3, 3)).tolist()}, "uncalibrated"),
    ],
)
def test_invalid_calibration_is_rejected(overrides, cause, tmp_path):
    with pytest.raises(CalibrationError, match=cause):
        load_json_calibration(tmp_path, STIR_CALIBRATION | overrides)


@pytest.mark.parametrize(("order", "cause"), [((1, 0), "swapped"), ((0, 0), "gscam"), ((1, 1), "only the right P")])
def test_mismatched_camera_infos_are_rejected(order, cause):
    messages = create_camera_infos(make_unrectified_camera())
    with pytest.raises(CalibrationError, match=cause):
        StereoCamera.from_camera_info(*(messages[index] for index in order))


def test_fisheye_camera_info_is_rejected():
    with pytest.raises(CalibrationError, match="equidistant"):
        StereoCamera.from_camera_info(*create_camera_infos(make_unrectified_camera(), distortion_model="equidistant"))


@pytest.mark.parametrize(
    "size", [(640, 512), (1024, 819), (1152, 922), (1440, 1152), (1280, 800), (1920, 1080), (2560, 1024), (1280, 720)]
)
def test_wrong_image_size_is_rejected_with_or_without_a_declared_size(size, tmp_path):
    camera = load_json_calibration(tmp_path, STIR_CALIBRATION)
    camera.check_size((1280, 1024))
    for candidate in (camera, replace(camera, size=(1280, 1024))):
        with pytest.raises(CalibrationError, match=f"{size[0]}x{size[1]}"):
            candidate.check_size(size)


def test_declared_size_permits_any_principal_point(tmp_path):
    load_json_calibration(tmp_path, STIR_CALIBRATION | {"image_width": 1024, "image_height": 819}).check_size(
        (1024, 819)
    )


@pytest.mark.parametrize(
    "size",
    [
        {"width": 1280, "height": 1024},
        {"imageSize": [1280, 1024]},
        {"image_size": [1024, 1280]},
        {"resolution": {"width": 1280, "height": 1024}},
    ],
)
def test_image_size_key_aliases_are_accepted(size, tmp_path):
    assert load_json_calibration(tmp_path, STIR_CALIBRATION | size).size == (1280, 1024)


FOUR_COEFFICIENTS = {"leftdistortioncoeffs": [-0.02, 0.005, 0, 0]}


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"distortion_model": "fisheye"}, "fisheye"),
        ({"Camera.type": "KannalaBrandt8"}, "kannalabrandt8"),
        ({"camera_model": "pinhole-equi"}, "equi"),
        ({"fisheye_model": 1}, "fisheye"),
        ({"left": {"DistortionType": "my own"}}, "my own"),
        ({"xi1": 1.2}, "omnidirectional"),
        (FOUR_COEFFICIENTS, "four coefficients, as a fisheye"),
        ({"leftcameramat": np.transpose(STIR_CALIBRATION["leftcameramat"]).tolist()}, "transposed, as MATLAB"),
        ({"rightcameramat": [[1000, 9, 700], [0, 1000, 500], [0, 0, 1]]}, "skew"),
        ({"rightcameramat": [[2000, 0, 1400], [0, 2000, 1000], [0, 0, 2]]}, "not a camera matrix"),
    ],
)
def test_unsupported_lens_model_or_matrix_is_rejected(overrides, cause, tmp_path):
    with pytest.raises(CalibrationError, match=cause):
        load_json_calibration(tmp_path, STIR_CALIBRATION | overrides)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("a.mat", "MATLAB"), ("a.xml", "XML"), ("cam0.yaml", "Kalibr"), ("CameraParameters1.yaml", "MATLAB")],
)
def test_unsupported_format_is_identified(name, tool, tmp_path):
    (tmp_path / name).write_text(f"{name.split('.')[0]}: 1")
    with pytest.raises(CalibrationError, match=tool):
        StereoCamera.load(tmp_path / name)


def test_standard_lens_model_metadata_is_accepted(tmp_path):
    entries = {"fisheye_model": 0, "camera_model": "Storz Image1 S", "distortion_model": "radtan"}
    assert (
        load_json_calibration(tmp_path, STIR_CALIBRATION | FOUR_COEFFICIENTS | entries).left.distortion.tolist()
        == FOUR_COEFFICIENTS["leftdistortioncoeffs"]
    )


def test_lens_model_is_ignored_for_rectified_images():
    fisheye = StereoCamera.from_camera_info(
        *create_camera_infos(make_unrectified_camera(), distortion_model="equidistant"), rectified=True
    )
    assert fisheye == make_unrectified_camera().for_rectified_images()


@pytest.mark.parametrize(("model", "count"), [("rational_polynomial", 8), ("thin_prism", 12), ("tilted", 14)])
def test_extended_distortion_models_use_every_coefficient(model, count, tmp_path):
    coefficients = np.array(
        [0.9, 0.3, 0.002, -0.001, 0.02, 1.3, 0.5, 0.1, 0.004, -0.002, 0.003, 0.001, 0.01, -0.02][:count]
    )
    entries = {
        "leftdistortioncoeffs": coefficients.tolist(),
        "rightdistortioncoeffs": coefficients.tolist(),
        "distortion_model": model,
    }
    camera = load_json_calibration(tmp_path, STIR_CALIBRATION | entries)
    positions = np.array([[0.04, 0.03, 0.07], [-0.04, -0.035, 0.06]])
    left, right = (
        cv2.projectPoints(positions, np.zeros(3), np.array(shift, float), view.matrix, coefficients)[0][:, 0]
        for view, shift in ((camera.left, [0, 0, 0]), (camera.right, STIR_CALIBRATION["translation"]))
    )
    np.testing.assert_allclose(camera.back_project(left, camera.compare(left, right)[0]), positions, atol=1e-5)


@given(st.binary(max_size=60) | st.text("{}[]:,- \nM1DRT0.", max_size=60).map(str.encode))
def test_arbitrary_file_is_rejected_with_a_one_line_error(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "junk.yaml"
    path.write_bytes(content)
    with pytest.raises(StirError) as error:
        StereoCamera.load(path)
    assert "\n" not in str(error.value)
    assert "junk.yaml" in str(error.value)


@pytest.mark.parametrize(
    ("rig", "baseline_millimetres"),
    [("jhu-1300x1024", 5.77), ("decklink-1920x1080", 6.33), ("attanasio-720x576", 4.80)],
)
def test_real_dvrk_calibration_has_its_known_baseline(rig, baseline_millimetres, data):
    camera = StereoCamera.load(*(data / "camera-info" / rig / name for name in ("left.yaml", "right.yaml")))
    replace(camera, size=None).check_size(camera.size)
    assert 1000 * camera.baseline == pytest.approx(baseline_millimetres, abs=0.01)
