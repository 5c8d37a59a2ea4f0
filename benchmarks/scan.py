"""Measures the accuracy of the predictor, the scan target and the follower. The tests bound the same metrics."""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import compress, cycle
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from stir_tracking import Tracker, Tracks
from stir_tracking.geometry.poses import OPTICAL_IN_DVRK, Pose
from stir_tracking.motion.arm.servo_controller import ArmFeedback, ServoController
from stir_tracking.motion.arm.simulated import SimulatedArm
from stir_tracking.motion.predictor import Predictor
from stir_tracking.motion.scanner import Scanner
from stir_tracking.motion.settings import FollowerSettings
from stir_tracking.sources.scene_effects import SceneEffects
from stir_tracking.sources.synthetic import TISSUE_DEPTH, SyntheticScene

FRAME_PERIOD = 0.04  # seconds
CONTROL_OFFSETS = np.arange(0, FRAME_PERIOD, 0.01)  # of a 100 Hz controller's steps within a frame period
LATENCY = 0.1  # seconds
NOISE_SIGMAS = np.array([3e-5, 3e-5, 3e-4])  # metres
CHI_SQUARED_95 = 7.815


def create_measured_tracks(stamp, positions, sigmas=NOISE_SIGMAS, **overrides):
    """Return measured `Tracks` of `positions` (n, 3), as a stereo tracker would report them."""
    positions = np.array(positions, float).reshape(-1, 3)
    point_count = len(positions)
    fields = {
        "stamp": stamp,
        "image_size": (1280, 1024),
        "ids": np.arange(point_count),
        "pixels": 1000 * positions[:, :2] / positions[:, 2:] + (640, 512),
        "pixel_variances": np.full(point_count, 0.2),
        "positions": positions,
        "covariances": np.tile(np.diag(np.square(sigmas)), (point_count, 1, 1)),
        "reacquired": np.zeros(point_count, int),
    }
    fields |= dict.fromkeys(["states", "states_3d"], np.full(point_count, "measured", object))
    fields |= dict.fromkeys(["last_measured", "last_measured_3d"], np.full(point_count, float(stamp)))
    return replace(Tracks.empty(1), **fields | overrides)


def is_inside_ellipsoid(errors, covariances):
    return (errors * np.linalg.solve(covariances, errors[..., None])[..., 0]).sum(-1) < CHI_SQUARED_95


def compute_breathing_position(time, frequency=0.25):
    return np.array([0, 0, 0.07 + 0.005 * np.sin(2 * np.pi * frequency * time)])


def score_synthetic_motion(get_position, duration=30.0, start_time=0.0, stride=1):
    """Return the mean error at 100 Hz relative to holding the last value, and the coverage of the 95% ellipsoid.

    Only every `stride`-th control step is scored. An odd stride samples all of `CONTROL_OFFSETS` equally.
    """
    rng = np.random.default_rng(0)
    predictor = Predictor()
    samples = []
    is_scored = cycle(np.arange(stride) == 0)
    for stamp in np.arange(0, duration, FRAME_PERIOD):
        tracks = create_measured_tracks(stamp, get_position(stamp) + NOISE_SIGMAS * rng.standard_normal((4, 3)))
        predictor.update(tracks)
        if stamp < start_time:
            continue
        for time in compress(stamp + LATENCY + CONTROL_OFFSETS, is_scored):
            prediction = predictor.at(time)
            errors = np.array([prediction.positions, tracks.positions]) - get_position(time)
            samples.append([*np.linalg.norm(errors, axis=2), is_inside_ellipsoid(errors[0], prediction.covariances)])
    error, hold_error, coverage = np.mean(samples, (0, 2))
    return error / hold_error, coverage


def score_labelled_tracks(directory, horizon_frames=3):
    """Return the mean error relative to holding. The tracks are uncalibrated, so the axes are u, v and disparity."""
    errors = []
    for path in sorted(directory.glob("*.csv")):
        predictor = Predictor()
        labels = {int(frame_index): label for frame_index, *label in np.loadtxt(path, delimiter=",", skiprows=1)}
        for frame_index, label in labels.items():
            predictor.update(create_measured_tracks(frame_index * FRAME_PERIOD, label, [0.7] * 3))
            if future_label := labels.get(frame_index + horizon_frames):
                (predicted,) = predictor.at((frame_index + horizon_frames) * FRAME_PERIOD).positions
                errors.append(np.linalg.norm(np.subtract([predicted, label], future_label), axis=1))
    error, hold_error = np.mean(errors, 0)
    return error / hold_error


def compute_true_surface(scene, coordinate, time):
    """Return the true position and unit normal at a tissue coordinate of `scene`."""
    stencil = coordinate + 1e-4 * np.array([[0, 0], [1, 0], [0, 1]])
    position, x_neighbour, y_neighbour = scene.truth(stencil, time).positions
    normal = np.cross(y_neighbour - position, x_neighbour - position)
    return position, normal / np.linalg.norm(normal)


def compute_true_clearance(scene, position, time):
    """Return the distance from the true tissue, which is negative beneath it."""
    steps = np.linspace(-0.008, 0.008, 33)
    coordinate = scene.spots(scene.camera.project(position[None])[0], time)
    neighbourhood = coordinate + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    offsets = scene.truth(neighbourhood, time).positions - position
    distances = np.linalg.norm(offsets, axis=1)
    return distances.min() * np.sign(offsets[distances.argmin(), 2])


def measure_occluded_target(size=(1280, 1024), seed=0, duration=12.0):
    """Hold a target at the centre of a grid, from rendered images. Errors count once a probe occludes the centre.

    Returns the 95th percentile of each error, and the mean of each other metric.
    """
    scene = SyntheticScene(size, seed, events=SceneEffects(has_probe=True, duration=1.5))
    tracker = Tracker(camera=scene.camera)
    predictor = Predictor()
    scanner = Scanner()
    coordinates = scene.spots(scene.grid())
    centre_index = len(coordinates) // 2
    samples = defaultdict(list)
    errors = defaultdict(list)
    for frame in scene.frames(round(duration / FRAME_PERIOD)):
        tracker.update(frame)
        if not frame.stamp:
            tracker.add(scene.grid())
        tracks = tracker.tracks
        predictor.update(tracks)
        truth = scene.truth(coordinates, frame.stamp)
        is_covered = is_inside_ellipsoid(tracks.positions - truth.positions, tracks.covariances)
        samples["measured_coverage"].extend(is_covered[tracks.states_3d == "measured"])
        samples["propagated_coverage"].extend(is_covered[tracks.states_3d == "predicted"])
        for time in frame.stamp + LATENCY + CONTROL_OFFSETS:
            prediction = predictor.at(time)
            if not scanner.scan and frame.stamp >= 0.4:
                scanner.start(prediction, standoff=0.0, through=[centre_index])
            target = scanner.step(prediction).target
            prediction_errors = prediction.positions - scene.truth(coordinates, time).positions
            is_covered = is_inside_ellipsoid(prediction_errors, prediction.covariances)
            samples["predicted_coverage"].extend(is_covered[prediction.states_3d == "predicted"])
            if frame.stamp <= 2:
                continue
            samples["occluded_fraction"].append(not truth.visible[centre_index])
            samples["target_fraction"].append(target is not None)
            if target:
                position, normal = compute_true_surface(scene, np.zeros(2), time)
                errors["error_mm"].append(1e3 * np.linalg.norm(target.position - position))
                errors["error_degrees"].append(np.degrees(np.arccos(target.rotation.apply([0, 0, 1]) @ normal)))
    means = {name: np.mean(values) for name, values in samples.items()}
    return means | {name: np.percentile(values, 95) for name, values in errors.items()}


def measure_tip_tracking(size=(640, 512), seed=0, duration=5.0, standoff=0.005, tool_length=0.0286):
    """Run a raster scan from rendered images to the simulated arm, with endoscope motion and one video dropout.

    Returns the maximum of each distance in metres, `target_fraction` and `gap_count`. A deficit is the standoff minus
    the true clearance. `tip_error` is from the true path, except in the first 1.6 s and for 0.5 s after a gap.
    """
    events = SceneEffects(duration=duration - 1, roll=20, zoom=1.15)
    scene = SyntheticScene(size, seed, instrument=False, events=events)
    tracker = Tracker(camera=scene.camera)
    predictor = Predictor()
    scanner = Scanner()
    settings = FollowerSettings(tool_length=tool_length, convention="dvrk")
    arm = SimulatedArm(tool_length)
    arm.servo(Pose(np.array([0, 0, 0.058 - tool_length]), Rotation.identity()))

    def compute_camera_pose(time):
        """Return the optical frame's pose on the cart. The scene applies the inverse motion to the tissue."""
        warp, _, zoom = events.compute_view_transform(time)
        translation = np.array([0, 0, TISSUE_DEPTH * (1 - 1 / zoom)])
        return OPTICAL_IN_DVRK.compose(Pose(translation, Rotation.from_euler("z", -np.arcsin(warp[0, 1]))))

    distances = {name: [0.0] for name in ("target_deficit", "tip_deficit", "tip_error", "step_length", "displacement")}
    controller = None
    settled_time = 0.0
    has_target = []
    for frame in scene.frames(round(duration / FRAME_PERIOD)):
        if not 2.0 <= frame.stamp < 2.6:
            tracker.update(frame)
            if not frame.stamp:
                tracker.add(scene.grid())
            predictor.update(tracker.tracks, compute_camera_pose(frame.stamp))
        for time in frame.stamp + LATENCY + CONTROL_OFFSETS:
            camera_pose = compute_camera_pose(time)
            arm.endoscope_pose = camera_pose.compose(OPTICAL_IN_DVRK)
            transform = compute_camera_pose(time - 0.01).compose(OPTICAL_IN_DVRK).inverse()  # tf lags by one step
            prediction = predictor.at(time)
            if not scanner.scan and frame.stamp >= 0.4:
                scan = scanner.start(prediction, standoff=standoff, speed=0.003, spacing=0.004)
                homogeneous = np.c_[scan.patch.coordinates, np.ones(len(scan.ids))]
                patch_to_scene = np.linalg.lstsq(homogeneous, scene.spots(scene.grid()), rcond=None)[0]
                initial_tip = arm.endoscope_pose.compose(arm.tip).position
            step = scanner.step(prediction)
            previous_wrist = arm.local_setpoint.position
            has_target.append(step.target is not None)
            if step.target:
                target = camera_pose.inverse().compose(step.target).position
                distances["target_deficit"].append(standoff - compute_true_clearance(scene, target, time))
                feedback = ArmFeedback(time, arm.setpoint, arm.local_setpoint)
                controller = controller or ServoController(settings, feedback, transform, time)
                arm.servo(controller.compute_command(feedback, transform, step.target, step.surface.height_map, time))
            else:
                settled_time = time + (0.5 if controller else 1.6)
            if not controller:
                continue
            tip = OPTICAL_IN_DVRK.compose(arm.tip).position
            distances["tip_deficit"].append(standoff - compute_true_clearance(scene, tip, time))
            distances["step_length"].append(np.linalg.norm(arm.local_setpoint.position - previous_wrist))
            distances["displacement"].append(np.linalg.norm(arm.endoscope_pose.compose(arm.tip).position - initial_tip))
            if time > settled_time:
                coordinate = np.r_[scan.path.interpolate_coordinates(np.array(scan.travelled)), 1] @ patch_to_scene
                position, normal = compute_true_surface(scene, coordinate, time)
                distances["tip_error"].append(np.linalg.norm(position + standoff * normal - tip))
    availability = {"target_fraction": np.mean(has_target), "gap_count": (np.diff(np.int8(has_target)) < 0).sum()}
    return {name: max(values) for name, values in distances.items()} | availability


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tracks", type=Path, help="A directory of CSV files with frame,u,v,disparity at 25 Hz.")
    options = parser.parse_args()
    for name, get_position, target in (
        ("breathing", compute_breathing_position, 0.4),
        ("stationary", lambda _: compute_breathing_position(0), 1),
    ):
        ratio, coverage = score_synthetic_motion(get_position)
        print(f"{name}: {ratio:.2f} of the hold error (target {target}), {coverage:.1%} coverage (target 90 to 99%)")
    if options.tracks:
        print(f"real tracks: {score_labelled_tracks(options.tracks):.3f} of the hold error (target 0.75)")
    target_report = (
        "p95 error {error_mm:.2f} mm (target 1) and {error_degrees:.1f} degrees (target 5), available "
        "{target_fraction:.0%} of the time; coverage: {measured_coverage:.1%} measured, "
        "{propagated_coverage:.1%} propagated, {predicted_coverage:.1%} predicted"
    )
    tip_report = (
        "maximum standoff deficit {target_deficit:.2f} mm for the target (limit 2) and {tip_deficit:.2f} mm for the "
        "tip; maximum tip error {tip_error:.2f} mm"
    )
    for seed in (11, 12, 13):
        print(f"occluded target, scene {seed}:", target_report.format(**measure_occluded_target(seed=seed)))
        millimetres = {name: 1e3 * value for name, value in measure_tip_tracking((1280, 1024), seed, 12.0).items()}
        print(f"tip tracking, scene {seed}:", tip_report.format(**millimetres))


if __name__ == "__main__":
    main()
