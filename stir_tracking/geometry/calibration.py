"""Parses calibration files and CameraInfo messages into two pinhole cameras and, if specified, their image size."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from stir_tracking.errors import CalibrationError, StirError
from stir_tracking.frames import Array, Size, format_size
from stir_tracking.geometry.pinhole_camera import MAX_BASELINE, RECALIBRATION_HINT, PinholeCamera, validate_rotation
from stir_tracking.utils.text import parse_json, parse_yaml, read_text

MAX_FILE_BYTES = 1 << 20
MIN_BASELINE_MILLIMETRES = 1.0
MAX_SKEW = 0.002  # fraction of the focal length; OpenCV ignores skew, which then causes up to 1 pixel of error
# Left K and D, right K and D, rotation and translation from the left frame to the right.
STIR_KEYS = (
    ("leftcameramat", "leftdistortioncoeffs", "rightcameramat", "rightdistortioncoeffs", "rotation", "translation"),
    ("K_left", "D_left", "K_right", "D_right", "R_left_to_right", "t_left_to_right"),
)
OPENCV_KEYS = (("M1", "D1", "M2", "D2", "R", "T"), ("K1", "D1", "K2", "D2", "R", "T"))
ROS_KEYS = ("camera_matrix", "distortion_coefficients", "rectification_matrix", "projection_matrix")
WIDTH_HEIGHT_KEYS = (("image_width", "image_height"), ("imagewidth", "imageheight"), ("width", "height"))
SIZE_KEYS = ("image_size", "imagesize", "img_size", "imsize", "resolution", "size")
UNSUPPORTED_FORMAT_KEYS = {"cam0": "Kalibr's camchain", "cameraparameters1": "MATLAB's stereoParameters"}
"""The names of unsupported formats, by a key that identifies them."""
UNSUPPORTED_SUFFIXES = {".mat": "MATLAB", ".xml": "XML", ".npz": "NumPy", ".npy": "NumPy", ".pkl": "Python pickle"}
FORMAT_HINT = "use STIR's calib.json, OpenCV YAML with M1, D1, M2, D2, R and T, or ROS's left.yaml and right.yaml"

# Names of OpenCV's standard distortion model, which has 4, 5, 8, 12 or 14 coefficients.
_STANDARD_MODEL = re.compile(r"plumb.?bob|rational|thin.?prism|tilted|rad.*tan|brown|pinhole|opencv|standard|none")
_UNSUPPORTED_MODEL = re.compile(
    r"fish.?eye|equi|kannala|omni|sphere|unified|division|inverse|\b(kb\d?|mei|ds|e?ucm|fov)\b"
)
_MODEL_KEY = re.compile(r"(dist|lens).*(model|type)")

StereoCalibration = tuple[PinholeCamera, PinholeCamera, Size | None]


class _CalibrationFields:
    """A calibration's entries, with case-insensitive keys. The getters raise `CalibrationError` for invalid values."""

    def __init__(self, entries: Mapping[Any, Any]) -> None:
        self.entries = {str(key).lower(): value for key, value in entries.items()}

    def __contains__(self, key: str) -> bool:
        return key.lower() in self.entries

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise CalibrationError(f"{key} is missing: use the complete, unmodified calibration file")
        return self.entries[key.lower()]

    def get_array(self, key: str, *shape: int) -> Array:
        """Return the entry as finite floats of `shape`, or flattened if there is no `shape`."""
        value = self[key]
        try:
            array = np.array(value["data"] if isinstance(value, dict) else value, dtype=float).reshape(shape or -1)
        except (KeyError, TypeError, ValueError, OverflowError):
            expected = "x".join(map(str, shape)) or "a list of"
            raise CalibrationError(f"{key} must be {expected} numbers, written with decimal points") from None
        if not np.isfinite(array).all():
            raise CalibrationError(f"{key} contains NaN, infinity or an empty value: {RECALIBRATION_HINT}")
        return array

    def get_camera_matrix(self, key: str, column_count: int = 3) -> Array:
        """Return a 3x3 camera matrix, or a 3x4 projection matrix if `column_count` is 4."""
        matrix = self.get_array(key, 3, column_count)
        transposed = matrix.reshape(column_count, 3).T
        if matrix[2, :2].any() and not transposed[2, :2].any():
            raise CalibrationError(
                f"{key} is transposed, as MATLAB writes it: export the calibration with stereoParametersToOpenCV, "
                "which also transposes the rotation and converts to 0-based pixels"
            )
        if matrix[2, :2].any() or matrix[1, 0] or (matrix.any() and abs(matrix[2, 2] - 1) > 1e-6):
            raise CalibrationError(f"{key} is not a camera matrix: its rows must start fx 0 cx, 0 fy cy and 0 0 1")
        if abs(matrix[0, 1]) > MAX_SKEW * abs(matrix[0, 0]):
            raise CalibrationError(
                f"{key} has a skew of {matrix[0, 1]:g}, which is not supported: calibrate with zero skew"
            )
        return matrix

    def get_distortion(self, key: str) -> Array:
        """Return the coefficients of OpenCV's standard distortion model. Any other model is an error."""
        models = list(filter(None, _find_distortion_models(self.entries)))
        for model in models:
            if _UNSUPPORTED_MODEL.search(model) or not _STANDARD_MODEL.search(model):
                raise CalibrationError(
                    f"the lens model {model[:40]!r} is not supported: calibrate with plumb_bob or "
                    "rational_polynomial, or rectify the images first and set `geometry` to rectified"
                )
        coefficients = self.get_array(key)
        if len(coefficients) == 4 and coefficients.any() and not models:
            raise CalibrationError(
                f"{key} has four coefficients, as a fisheye calibration has, which is not supported: "
                "if they are k1, k2, p1 and p2, add the entry distortion_model with the value plumb_bob"
            )
        return coefficients if len(coefficients) else np.zeros(5)

    def get_image_size(self, camera_matrix: Array) -> Size | None:
        for width_key, height_key in WIDTH_HEIGHT_KEYS:
            if width_key in self:
                return int(self.get_array(width_key, 1)[0]), int(self.get_array(height_key, 1)[0])
        key = next((key for key in SIZE_KEYS if key in self), None)
        if key is None:
            return None
        if isinstance(self[key], dict) and "data" not in self[key]:
            return _CalibrationFields(self[key]).get_image_size(camera_matrix)
        # NumPy and MATLAB put the height first, so the orientation is inferred from the principal point.
        shorter, longer = sorted(map(int, self.get_array(key, 2)))
        return (longer, shorter) if camera_matrix[0, 2] >= camera_matrix[1, 2] else (shorter, longer)


@contextmanager
def open_calibration(
    path: str | PathLike[str], right_path: str | PathLike[str] | None, is_rectified: bool
) -> Iterator[StereoCalibration]:
    """Yield the calibration in one or two files. A `CalibrationError` in the block is prefixed with their paths."""
    paths = [Path(path)] if right_path is None else [Path(path), Path(right_path)]
    files = list(map(_read_fields, paths))
    try:
        if ROS_KEYS[0] not in files[0]:
            # OpenCV's stereo sample writes intrinsics and extrinsics to two files.
            entries = {key: value for file in files for key, value in file.entries.items()}
            yield _parse_stereo_fields(_CalibrationFields(entries), is_rectified)
        elif right_path is None:
            raise CalibrationError("a ROS calibration file describes one camera: pass both left.yaml and right.yaml")
        else:
            yield _combine_cameras([_parse_ros_fields(file, is_rectified) for file in files])
    except CalibrationError as error:
        raise CalibrationError(f"{' and '.join(map(str, paths))}: {error}") from None


def parse_camera_infos(left: Any, right: Any, is_rectified: bool) -> StereoCalibration:
    """Return the calibration in two sensor_msgs/CameraInfo messages."""
    return _combine_cameras([_parse_camera_info(info, is_rectified) for info in (left, right)])


def build_camera_info_fields(camera: PinholeCamera, size: Size) -> dict[str, Any]:
    """Return the calibration fields of a sensor_msgs/CameraInfo message for `camera`."""
    arrays = {"d": camera.distortion, "k": camera.matrix, "r": camera.rectification, "p": camera.projection}
    return {
        "width": size[0],
        "height": size[1],
        "distortion_model": "plumb_bob" if len(camera.distortion) <= 5 else "rational_polynomial",
        **{name: np.array(array, float).ravel() for name, array in arrays.items()},
    }


def _read_fields(path: Path) -> _CalibrationFields:
    if format_name := UNSUPPORTED_SUFFIXES.get(path.suffix.lower()):
        raise CalibrationError(f"{path} is in {format_name} format, which is not supported: {FORMAT_HINT}")
    text = read_text(path, MAX_FILE_BYTES).strip()
    parse = parse_json if text.startswith("{") or path.suffix.lower() == ".json" else parse_yaml
    try:
        entries = parse(text, str(path))
    except StirError as error:
        raise CalibrationError(str(error)) from None
    return _CalibrationFields(entries if isinstance(entries, dict) else {})


def _find_distortion_models(entries: Mapping[Any, Any]) -> Iterator[str]:
    """Yield the name of each distortion model that `entries` specify or imply, at any nesting level."""
    for key, value in entries.items():
        name = str(key).lower()
        text = str(value).lower()
        if isinstance(value, dict):
            yield from _find_distortion_models(value)
        if re.fullmatch(r"xi_?(\d|left|right)?", name):
            yield "omnidirectional"
        elif "fisheye" in name and text not in ("0", "0.0", "false", "no", "none", ""):
            yield "fisheye"
        elif isinstance(value, str) and (
            _MODEL_KEY.search(name)
            or (re.search("model|type|lens|projection|distortion|method", name) and _UNSUPPORTED_MODEL.search(text))
            or (name == "model" and _STANDARD_MODEL.search(text))
        ):
            yield text


def _parse_ros_fields(fields: _CalibrationFields, is_rectified: bool) -> tuple[PinholeCamera, Size]:
    matrix_key, distortion_key, rectification_key, projection_key = ROS_KEYS
    camera = PinholeCamera(
        fields.get_camera_matrix(matrix_key),
        np.zeros(5) if is_rectified else fields.get_distortion(distortion_key),
        fields.get_array(rectification_key, 3, 3),
        fields.get_camera_matrix(projection_key, 4),
    )
    if (size := fields.get_image_size(camera.matrix)) is None:
        raise CalibrationError("image_width is missing: use the complete, unmodified calibration file")
    return camera, size


def _parse_camera_info(info: Any, is_rectified: bool) -> tuple[PinholeCamera, Size]:
    arrays = dict(zip(ROS_KEYS, (info.k, info.d, info.r, info.p), strict=True))
    metadata = {"distortion_model": info.distortion_model, "width": info.width, "height": info.height}
    camera, _ = _parse_ros_fields(_CalibrationFields(arrays | metadata), is_rectified)
    # The matrices describe the full sensor, before the region of interest and binning are applied (REP 104).
    roi = info.roi
    bin_x, bin_y = max(info.binning_x, 1), max(info.binning_y, 1)
    crop = np.array([[1 / bin_x, 0, -roi.x_offset / bin_x], [0, 1 / bin_y, -roi.y_offset / bin_y], [0, 0, 1]])
    size = ((roi.width or info.width) // bin_x, (roi.height or info.height) // bin_y)
    return PinholeCamera(crop @ camera.matrix, camera.distortion, camera.rectification, crop @ camera.projection), size


def _combine_cameras(cameras: list[tuple[PinholeCamera, Size]]) -> StereoCalibration:
    (left, left_size), (right, right_size) = cameras
    if left_size != right_size:
        raise CalibrationError(
            f"the left calibration is for {format_size(left_size)} but the right is for {format_size(right_size)}: "
            f"{RECALIBRATION_HINT}"
        )
    return left, right, left_size


def _parse_stereo_fields(fields: _CalibrationFields, is_rectified: bool) -> StereoCalibration:
    """Parse STIR's or OpenCV's format: two cameras' intrinsics, and the transform between them."""
    keys = next((keys for keys in STIR_KEYS + OPENCV_KEYS if keys[0] in fields), None)
    if keys is None:
        for key, format_name in UNSUPPORTED_FORMAT_KEYS.items():
            if key in fields:
                raise CalibrationError(f"the format is {format_name}, which is not supported: {FORMAT_HINT}")
        raise CalibrationError(f"the file contains no calibration: {FORMAT_HINT}")
    rotation_key, translation_key = keys[4:]
    has_rectification = "P1" in fields
    matrices = [fields.get_camera_matrix(key) for key in keys[0:4:2]]
    # Rectified images have no distortion, so their lens model does not matter.
    distortions = [
        np.zeros(5) if is_rectified and has_rectification else fields.get_distortion(key) for key in keys[1:4:2]
    ]
    rotation = fields.get_array(rotation_key)
    rotation = cv2.Rodrigues(rotation)[0] if len(rotation) == 3 else fields.get_array(rotation_key, 3, 3)
    validate_rotation(rotation, f"matrix {rotation_key}")
    translation = fields.get_array(translation_key, 3)
    # OpenCV files specify no unit, but no baseline is plausible both in metres and in millimetres.
    baseline = np.linalg.norm(translation)
    is_in_millimetres = keys in OPENCV_KEYS and MIN_BASELINE_MILLIMETRES <= baseline <= 1000 * MAX_BASELINE
    metres_per_unit = 0.001 if is_in_millimetres else 1.0
    size = fields.get_image_size(matrices[0])

    if has_rectification:
        rotations = [fields.get_array(key, 3, 3) for key in ("R1", "R2")]
        projections = [fields.get_camera_matrix(key, 4) * (1, 1, 1, metres_per_unit) for key in ("P1", "P2")]
    else:
        rotations, projections = _compute_rectification(matrices, rotation, translation * metres_per_unit)
    left, right = map(PinholeCamera, matrices, distortions, rotations, projections)
    is_identity = not np.concatenate(distortions).any() and np.allclose(rotations, np.eye(3), atol=1e-4)
    if is_rectified and not is_identity and not has_rectification:
        raise CalibrationError(
            "the file does not specify how the images were rectified: add R1, R2, P1 and P2, or use raw images"
        )
    return left, right, size


def _compute_rectification(
    matrices: list[Array], rotation: Array, translation: Array
) -> tuple[list[Array], list[Array]]:
    """Return the left and right R, and the left and right P. Each camera keeps its own cx, as in STIR's files."""
    baseline = float(np.linalg.norm(translation))
    if abs(translation[0]) < baseline / 2:
        raise CalibrationError(f"the baseline {translation.tolist()} is not along the rows: {RECALIBRATION_HINT}")
    rotations: list[Array] = [np.eye(3), np.eye(3)]
    if baseline > 0:
        # The rotations depend only on the extrinsics.
        intrinsics = (np.eye(3), np.zeros(5))
        rotations = list(cv2.stereoRectify(*intrinsics, *intrinsics, (2, 2), rotation, translation.reshape(3, 1))[:2])
    projections = [np.column_stack([matrices[0], np.zeros(3)]) for _ in matrices]
    projections[1][0, 2] = matrices[1][0, 2]
    projections[1][0, 3] = matrices[0][0, 0] * baseline * np.sign(translation[0])
    return rotations, projections
