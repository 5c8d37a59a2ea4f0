"""The cost of stereo validation on valid recordings: the frames whose 3D it withholds, and its time per frame."""

import argparse
import time
from pathlib import Path

import av
import numpy as np

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.pipeline.sequence_runner import retract_invalid_depth
from stir_tracking.sources.scene_effects import SceneEffects
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.stereo_validation.freeze_detection import FreezeDetector
from stir_tracking.tracking.stereo_validation.validator import StereoValidator

EVENTS = {
    "advance": SceneEffects(zoom=2, duration=1),
    "retreat": SceneEffects(zoom=0.5, duration=1),
    "stretch": SceneEffects(stretch=1.5, duration=1),
    "away and back": SceneEffects(should_pan_away=True, zoom=1.4, duration=0.1),
}
frame_times = []


def add_timing(function):
    def timed_function(*arguments):
        start_time = time.thread_time()
        result = function(*arguments)
        frame_times[-1] += time.thread_time() - start_time
        return result

    return timed_function


def read_images(path):
    with av.open(str(path)) as container:
        yield from (frame.to_ndarray(format="rgb24") for frame in container.decode(video=0))


def generate_clips(data, frame_count):
    """Yield (name, camera, image pairs)."""
    calibrated = data / "stereo/calibrated"
    heart = data / "stereo/heart"
    halves = (np.hsplit(image, 2) for image in read_images(calibrated / "video.mp4"))
    yield "stereo/calibrated", StereoCamera.load(calibrated / "calibration.yaml"), halves
    # The heart has no calibration: this one puts it at 25 mm.
    projections = [np.array([[400.0, 0, 180, offset], [0, 400, 144, 0], [0, 0, 1, 0]]) for offset in (0, -2)]
    camera = StereoCamera(
        *(PinholeCamera(matrix[:, :3].copy(), np.zeros(5), np.eye(3), matrix) for matrix in projections)
    )
    yield "stereo/heart", camera, zip(read_images(heart / "left.mp4"), read_images(heart / "right.mp4"), strict=True)
    for calibration in sorted(data.glob("stir/*/calib.json")):
        videos = (read_images(next(calibration.parent.glob(f"{side}/*/frames/*.mp4"))) for side in ("left", "right"))
        yield f"stir/{calibration.parent.name}", StereoCamera.load(calibration), zip(*videos, strict=True)
    scenes = {f"synthetic {seed}": SyntheticScene(seed=seed) for seed in range(3)}
    for directory in sorted(data.glob("camera-info/*")):
        camera = StereoCamera.load(directory / "left.yaml", directory / "right.yaml")
        scenes[f"synthetic, {directory.name}"] = SyntheticScene(camera.size, camera=camera)
    for name, events in EVENTS.items():
        scenes[f"synthetic, {name}"] = SyntheticScene((640, 512), seed=1, events=events)
    for name, scene in scenes.items():
        yield name, scene.camera, ((frame.left, frame.right) for frame in scene.frames(frame_count))


def track_pairs(tracker, pairs):
    for index, pair in enumerate(pairs):
        frame_times.append(0.0)
        frame = Frame(*pair, index / 25)
        tracker.update(frame)
        if index == 0:
            tracker.add(np.random.default_rng(0).uniform(0.2, 0.8, (16, 2)) * frame.size)
        yield tracker.tracks, None


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path)
parser.add_argument("--tracker", default="tether")
parser.add_argument("--frames", type=int, default=100, help="per synthetic scene")
options = parser.parse_args()
for owner, method in (
    (FreezeDetector, FreezeDetector.update),
    (StereoValidator, StereoValidator.check_images),
    (StereoValidator, StereoValidator.validate_frame),
    (StereoValidator, StereoValidator.compute_disparity_variance),
):
    setattr(owner, method.__name__, add_timing(method))

for name, camera, pairs in generate_clips(options.data, options.frames):
    frame_times.clear()
    history = [tracks for tracks, _ in retract_invalid_depth(track_pairs(Tracker(options.tracker, camera), pairs))]
    withheld_count = sum(bool(tracks.stereo_fault or tracks.frozen) for tracks in history)
    median, p95 = 1e3 * np.percentile(frame_times[2:], [50, 95])
    times = f"{median:.2f} ms, mean {1e3 * np.mean(frame_times[2:]):.2f} ms, p95 {p95:.2f} ms"
    print(f"{name:32} {withheld_count} of {len(history)} frames withheld; {times}", flush=True)
