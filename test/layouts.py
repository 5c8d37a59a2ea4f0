"""Small datasets in each layout, rendered from the synthetic scene, and a helper that evaluates one."""

import json
from functools import cache

import cv2
import numpy as np
from helpers import run_cli, write_video

from stir_tracking.sources.synthetic import SyntheticScene

SIZE = (640, 512)
SMALL_SIZE = (320, 256)
SIDES = ("left", "right")


@cache
def render_scene(seed, frame_count, size):
    """Return the scene, its frames, and the ground truth of four points on each frame."""
    scene = SyntheticScene(size, seed, instrument=False)
    frames = list(scene.frames(frame_count))
    tissue_points = scene.spots(scene.queries(4).round())
    return scene, frames, [scene.truth(tissue_points, frame.stamp) for frame in frames]


def write_mp4(path, frames, side):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, frames[0].size)
    for frame in frames:
        writer.write(getattr(frame, side)[..., ::-1].copy())
    writer.release()


def write_stir(root, collection, seed, frame_count=14, size=SIZE):
    scene, frames, truths = render_scene(seed, frame_count, size)
    calibration = {"translation": [-scene.camera.baseline, 0, 0], "rotation": [0, 0, 0]}
    for camera_index, side in enumerate(SIDES):
        directory = root / collection / side / "seq00"
        write_mp4(directory / "frames" / f"00000000ms-{40 * frame_count:08d}ms-visible.mp4", frames, side)
        (directory / "segmentation").mkdir()
        for phase, truth in (("start", truths[0]), ("end", truths[-1])):
            mask = np.zeros(size[::-1], np.uint8)
            for pixel in scene.camera.project(truth.positions)[camera_index].round().astype(int).tolist():
                cv2.circle(mask, pixel, 4, 255, cv2.FILLED)
            cv2.imwrite(str(directory / "segmentation" / f"icg{phase}seg.png"), mask)
            cv2.imwrite(str(directory / f"0ms_icg{phase}.png"), np.dstack([mask * 0, mask // 8, mask * 0]) + 20)
        calibration[f"{side}cameramat"] = getattr(scene.camera, side).matrix.tolist()
        calibration[f"{side}distortioncoeffs"] = [0] * 5
    (root / collection / "calib.json").write_text(json.dumps(calibration))
    return truths


def write_stir_2026(directory, seed, size=SIZE):
    """Write 14 frames, with labels on frames 0, 6 and 13, and an empty record of an instance that is not scored."""
    scene, frames, truths = render_scene(seed, 14, size)
    for side in SIDES:
        write_mp4(directory / f"{side}.mp4", frames, side)
    camera = scene.camera
    calibration = {
        "K_left": camera.left.matrix.tolist(),
        "K_right": camera.right.matrix.tolist(),
        "D_left": [0] * 5,
        "D_right": [0] * 5,
        "R_left_to_right": np.eye(3).tolist(),
        "t_left_to_right": [-camera.baseline, 0, 0],
    }
    (directory / "calib.json").write_text(json.dumps(calibration))
    annotations = {
        f"{index}/0": {
            "left_x": truths[index].pixels[:, 0].tolist(),
            "left_y": truths[index].pixels[:, 1].tolist(),
            "disparity": (camera.focal_length * camera.baseline / truths[index].positions[:, 2]).tolist(),
            "left_visibility": [True] * 4,
            "right_visibility": [True] * 4,
        }
        for index in (0, 6, 13)
    }
    (directory / "annotations.json").write_text(json.dumps(annotations | {"6/1": {}}))


def write_labelled_clip(directory, seed, frame_count=14, label_interval=3, size=SIZE):
    _, frames, truths = render_scene(seed, frame_count, size)
    directory.mkdir(parents=True)
    write_video(directory / "video.avi", [frame.left for frame in frames])
    labels = {index: truths[index].pixels.tolist() for index in range(0, frame_count, label_interval)}
    (directory / "labels.json").write_text(json.dumps(labels))
    return truths


def read_strict_json(path):
    """Read JSON as the official scorers do, which reject NaN and infinity."""

    def reject_constant(name):
        raise AssertionError(f"{path} contains {name}")

    return json.loads(path.read_text(), parse_constant=reject_constant)


def evaluate_dataset(root, output_directory, tracker="control", *flags):
    """Run `stir evaluate`, which must succeed, and return the content of its results.json."""
    result = run_cli("evaluate", root, "--tracker", tracker, "--out", output_directory, *flags)
    assert result.status == 0, result.err
    return read_strict_json(output_directory / "results.json")
