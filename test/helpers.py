"""Helpers that run the tracker and the command line, and that read and write test files."""

import csv
import json
import warnings
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from io import StringIO
from types import SimpleNamespace

import cv2
import numpy as np
import yaml

from stir_tracking import StereoCamera
from stir_tracking.cli.main import main
from stir_tracking.geometry.pinhole_camera import PinholeCamera


def run_tracker(tracker, frames, queries):
    """Return the tracks of every frame. `queries` are added on the first frame."""
    history = []
    for frame in frames:
        tracker.update(frame)
        if not history:
            tracker.add(queries)
        history.append(tracker.tracks)
    return history


def stack_field(history, name):
    """Stack the field `name` of each item of `history`."""
    return np.array([getattr(tracks, name) for tracks in history])


def drop_right_images(frames):
    return (replace(frame, right=None) for frame in frames)


def add_sensor_noise(image, seed):
    """Return `image` with sensor noise, so that it is not a duplicate frame."""
    return cv2.add(image, np.random.default_rng(seed).integers(0, 4, image.shape, np.uint8))


def run_cli(*arguments):
    """Run the command line in this process. Return its exit `status`, stdout as `out`, and stderr as `err`."""
    stdout = StringIO()
    stderr = StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # as Python does outside pytest
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as error:
            status = error.code
    return SimpleNamespace(status=status, out=stdout.getvalue(), err=stderr.getvalue())


def assert_cli_error(result, *fragments):
    """Assert that the command failed with a one-line message that contains every fragment."""
    assert result.status in (1, 2)
    assert len(result.err.splitlines()) == 1
    for fragment in fragments:
        assert fragment in result.err, result.err


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text())


def parse_columns(rows, *names):
    """Return the columns `names` of CSV `rows` as a float array."""
    return np.array([[float(row[name]) for name in names] for row in rows])


def write_images(directory, images, name="{}.png"):
    directory.mkdir(parents=True)
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / name.format(index)), image[..., ::-1])
    return directory


def write_video(path, images, rate=25):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, images[0].shape[1::-1])
    for image in images:
        writer.write(image[..., ::-1].copy())
    writer.release()
    return path


def make_unrectified_camera(size=(640, 512)):
    """Barrel distortion, converging optical axes and unequal principal points, as on a dVRK."""
    width, height = size
    centres = (0.47 * width, 0.54 * width)
    matrices = [np.array([[0.9 * width, 0, centre], [0, 0.9 * width, height / 2], [0, 0, 1]]) for centre in centres]
    distortions = [np.array([-0.35, 0.4, 0.002, -0.001, 0]), np.array([-0.3, 0.3, 0.004, 0.002, 0])]
    rotation, _ = cv2.Rodrigues(np.array([0.012, 0.02, 0.015]))
    translation = np.array([[-0.005], [0.0002], [0.0003]])
    r1, r2, p1, p2 = cv2.stereoRectify(
        matrices[0], distortions[0], matrices[1], distortions[1], size, rotation, translation
    )[:4]
    return StereoCamera(
        PinholeCamera(matrices[0], distortions[0], r1, p1), PinholeCamera(matrices[1], distortions[1], r2, p2), size
    )


def write_ros_yaml(directory, camera):
    paths = [directory / "left.yaml", directory / "right.yaml"]
    for path, pinhole in zip(paths, (camera.left, camera.right), strict=True):
        names = ("camera_matrix", "distortion_coefficients", "rectification_matrix", "projection_matrix")
        arrays = (pinhole.matrix, pinhole.distortion, pinhole.rectification, pinhole.projection)
        content = {name: {"data": array.ravel().tolist()} for name, array in zip(names, arrays, strict=True)}
        path.write_text(yaml.dump({"image_width": camera.size[0], "image_height": camera.size[1], **content}))
    return paths


def encode_image_rows(image, encoding):
    """Return a row of bytes per image row. YUV is computed here, independently of the library that decodes it."""
    if encoding in ("rgb8", "bgr8", "mono8"):
        channels = {"rgb8": [0, 1, 2], "bgr8": [2, 1, 0], "mono8": [1]}[encoding]
        return image[..., channels].reshape(len(image), -1)
    matrix = np.array([[0.257, 0.504, 0.098], [-0.148, -0.291, 0.439], [0.439, -0.368, -0.071]])
    y, u, v = np.moveaxis(image @ matrix.T + (16, 128, 128), 2, 0).round().astype(np.uint8)
    planes = {"u": u[:, ::2], "v": v[:, ::2], "y": y[:, ::2], "Y": y[:, 1::2]}
    byte_order = {"yuv422": "uyvY", "yuv422_yuy2": "yuYv"}[encoding]
    return np.dstack([planes[name] for name in byte_order]).reshape(len(image), -1)
