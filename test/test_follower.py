"""The follower and the servo controller against the simulated arm, in simulated time."""

import numpy as np
import pytest
from scan_helpers import (
    CENTRE,
    FACING_CAMERA,
    UP,
    compute_clearances,
    create_follower_settings,
    create_prediction,
    create_tissue,
    run_follower,
    start_scanner,
)
from scipy.spatial.transform import Rotation

from benchmarks.scan import measure_tip_tracking
from stir_tracking import StirError
from stir_tracking.geometry.poses import IDENTITY_POSE, OPTICAL_IN_DVRK, Pose
from stir_tracking.motion.arm.follower import Follower
from stir_tracking.motion.arm.servo_controller import ArmFeedback, ArmPreemptedError, FrameConfig, ServoController
from stir_tracking.motion.arm.simulated import SimulatedArm
from stir_tracking.motion.scanning.height_map import HeightMap
from stir_tracking.motion.settings import FollowerSettings

TARGET = Pose(np.array([0.01, 0.008, 0.06]), FACING_CAMERA)
SERVO_PERIOD = 0.005


def read_feedback(arm, now):
    return ArmFeedback(now, arm.setpoint, arm.local_setpoint)


def create_controller(arm, transform=OPTICAL_IN_DVRK):
    return ServoController(create_follower_settings(), read_feedback(arm, 0), transform, 0.0)


def resolve_frames(frames, tf_pose):
    """Return the transform for `frames`, where every tf lookup returns `tf_pose`, or fails if that is None."""

    def get_transform(parent, child):
        if tf_pose is None:
            raise StirError("no transform")
        return tf_pose

    transform = frames.resolve_transform(get_transform)
    frames.check_convention(get_transform)
    return transform


def test_tip_tracks_raster_from_images_despite_endoscope_motion_and_dropout():
    metrics = measure_tip_tracking()
    assert metrics["displacement"] > 0.01
    assert metrics["gap_count"] >= 1
    assert metrics["target_fraction"] > 0.6
    assert metrics["target_deficit"] < 0.002
    assert metrics["tip_deficit"] < 0.002
    assert metrics["tip_error"] < 0.002
    assert metrics["step_length"] <= 0.0002 + 1e-5  # max_step, plus the endoscope's acceleration during tf's latency


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({}, "tool_length.* and `convention`"),
        ({"tool_length": 0.01}, "convention"),
        ({"convention": "dvrk"}, "tool_length"),
        ({"tool_length": 10.2, "convention": "dvrk"}, "metres"),
        ({"tool_length": -0.01, "convention": "dvrk"}, "tool_length"),
    ],
)
def test_valid_tool_length_and_convention_are_required(settings, pattern):
    with pytest.raises(StirError, match=pattern):
        Follower(IDENTITY_POSE, FollowerSettings(**settings))


@pytest.mark.parametrize("tool_length", [0.0, 0.0102, 0.0286])
def test_tip_reaches_target_with_tip_and_wrist_within_limits(tool_length):
    initial_pose = Pose(np.zeros(3), Rotation.from_euler("z", 1.0))
    follower = Follower(initial_pose, create_follower_settings(tool_length))
    target = Pose(np.full(3, 0.01) - tool_length * UP, Rotation.from_euler("x", 2.8))
    commands = [initial_pose] + [follower.compute_command(target, elapsed) for elapsed in [5.0, *[SERVO_PERIOD] * 400]]
    for offset in (0, tool_length):
        positions = [command.translate_along_z(offset).position for command in commands]
        step_lengths = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        assert step_lengths[0] <= 0.0002 + 1e-12
        assert step_lengths[1:].max() <= 0.02 * SERVO_PERIOD + 1e-12
    assert commands[-1].translate_along_z(tool_length).position == pytest.approx(target.position)
    assert commands[-1].rotation.apply([0, 0, 1]) == pytest.approx(target.rotation.apply([0, 0, -1]))


@pytest.mark.parametrize(
    ("target", "pattern"), [(Pose(np.full(3, 0.05), FACING_CAMERA), "workspace"), (IDENTITY_POSE, "points away")]
)
def test_unreachable_target_is_rejected(target, pattern):
    with pytest.raises(StirError, match=pattern):
        Follower(IDENTITY_POSE, create_follower_settings()).compute_command(target, SERVO_PERIOD)


def test_noisy_normal_does_not_slow_tip():
    rng = np.random.default_rng(0)
    follower = Follower(IDENTITY_POSE.translate_along_z(-0.0286), create_follower_settings(0.0286))
    for now in np.arange(0, 1, SERVO_PERIOD):
        target = Pose(now * np.array([0.013, 0, 0.013]), Rotation.from_rotvec(rng.normal(0, 0.02, 3)) * FACING_CAMERA)
        tip = follower.compute_command(target, SERVO_PERIOD).translate_along_z(0.0286)
        assert tip.position == pytest.approx(target.position, abs=2e-4)


@pytest.mark.parametrize(
    ("shape", "start_id", "end_id", "standoff"),
    [
        ("flat", 80, 10, 0.0),
        ("slope", 36, 44, 0.002),
        ("slope", 80, 10, 0.0),
        ("dome", 80, 10, 0.0),
        ("dome", 40, 8, 0.005),
        ("ridge", 36, 44, 0.002),
        ("trough", 36, 44, 0.002),
        ("trough", 40, 8, 0.005),
    ],
)
def test_path_to_distant_target_clears_tissue(shape, start_id, end_id, standoff):
    tissue = create_tissue(shape)
    start, end = (
        start_scanner(tissue, through=[point_id], standoff=standoff).step(create_prediction(0, tissue))
        for point_id in (start_id, end_id)
    )
    tips = run_follower(start.target.position, end.target, end.surface.height_map, 330)
    assert compute_clearances(shape, tips).min() > standoff - 0.001
    assert tips[-1] == pytest.approx(end.target.position, abs=1e-6)


def test_tip_beneath_target_ascends_before_lateral_motion():
    tips = run_follower(CENTRE, Pose(CENTRE + np.array([0.02, 0, -0.015]), FACING_CAMERA), None, 200)
    assert abs(tips[tips[:, 2] > 0.0552, :2]).max() < 1e-9
    assert tips[-1] == pytest.approx([0.02, 0, 0.055])


def test_tip_without_height_map_descends_only_above_target():
    tips = run_follower(CENTRE, Pose(CENTRE + np.array([0.02, 0, 0.015]), FACING_CAMERA), None, 200)
    assert tips[tips[:, 2] > 0.0701, 0] == pytest.approx(0.02)
    assert tips[-1] == pytest.approx([0.02, 0, 0.085])


def test_path_over_tissue_stays_inside_workspace():
    follower = Follower(Pose(CENTRE, Rotation.identity()), create_follower_settings(0.0, workspace=0.008))
    height_map = HeightMap(CENTRE + np.array([[0, 0, 0], [0.0025, 0, -0.02], [0.005, 0, 0]]), UP, 0.0025)
    target = Pose(CENTRE + np.array([0.005, 0, 0]), FACING_CAMERA)
    with pytest.raises(StirError, match="the path to the target"):
        for _ in range(200):
            tip = follower.compute_command(target, SERVO_PERIOD, height_map).position
            assert np.linalg.norm(tip - CENTRE) <= 0.008


def test_optical_x_and_y_are_negated_in_dvrk_frame():
    pose = OPTICAL_IN_DVRK.compose(Pose(np.array([0.01, 0.02, 0.07]), FACING_CAMERA))
    assert pose.position == pytest.approx([-0.01, -0.02, 0.07])
    assert pose.rotation.as_matrix() == pytest.approx(np.diag([-1, 1, -1]))


@pytest.mark.parametrize(
    ("frames", "tf_pose", "expected"),
    [
        (FrameConfig("left", "left", "left", "dvrk"), None, [-1, -2, 3]),
        (FrameConfig("left", "left", "", "dvrk"), None, [-1, -2, 3]),
        (FrameConfig("left", "left", "left", "optical"), None, [1, 2, 3]),
        (FrameConfig("left", "world", "left", "dvrk"), Pose(np.ones(3), IDENTITY_POSE.rotation), [-2, -3, 4]),
        (FrameConfig("ECM", "left", "left", "dvrk"), OPTICAL_IN_DVRK, [-1, -2, 3]),
        (FrameConfig("ECM", "ECM", "left", "dvrk"), OPTICAL_IN_DVRK, [1, 2, 3]),
        (FrameConfig("PSM1_base", "left", "left", "other"), Pose(np.ones(3), IDENTITY_POSE.rotation), [2, 3, 4]),
    ],
)
def test_transform_combines_tf_and_convention(frames, tf_pose, expected):
    target = Pose(np.array([1.0, 2, 3]), FACING_CAMERA)
    assert resolve_frames(frames, tf_pose).compose(target).position == pytest.approx(expected)


@pytest.mark.parametrize(
    ("frames", "tf_pose", "pattern"),
    [
        (FrameConfig("left", "left", "left", "other"), None, "both name"),
        (FrameConfig("ECM", "left", "left", "dvrk"), IDENTITY_POSE, "180 degrees"),
        (FrameConfig("ECM", "left", "left", "optical"), OPTICAL_IN_DVRK, "180 degrees"),
        (FrameConfig("ECM", "left", "left", "dvrk"), None, "no transform"),
        (FrameConfig("", "left", "left", "dvrk"), None, "empty frame_id"),
    ],
)
def test_ambiguous_or_contradictory_frames_are_rejected(frames, tf_pose, pattern):
    with pytest.raises(StirError, match=pattern):
        resolve_frames(frames, tf_pose)


@pytest.mark.parametrize("has_fixed_frame", [True, False])
@pytest.mark.parametrize(("velocity", "angular_velocity"), [([0.04, 0, 0], [0, 0, 0]), ([0, 0, 0.02], [0, 0.5, 0.3])])
def test_endoscope_motion_does_not_drag_tool(has_fixed_frame, velocity, angular_velocity):
    """The endoscope exceeds `max_speed`. tf lags by one period, and a target in the camera's frame is not updated."""
    arm = SimulatedArm()
    target = Pose(np.array([0, 0, 0.0502]), FACING_CAMERA)

    def get_transform():
        return arm.endoscope_pose.inverse() if has_fixed_frame else OPTICAL_IN_DVRK

    controller = create_controller(arm, get_transform())
    tips = []
    hold_count = 0
    for now in np.arange(0, 0.4, SERVO_PERIOD):
        delayed_transform = get_transform()
        arm.endoscope_pose = Pose(now * np.array(velocity), Rotation.from_rotvec(now * np.array(angular_velocity)))
        try:
            arm.servo(controller.compute_command(read_feedback(arm, now), delayed_transform, target, None, now))
        except StirError as error:
            hold_count += "endoscope" in str(error)
        tips.append(arm.endoscope_pose.compose(arm.tip).position)
    max_drag = np.linalg.norm(np.array(tips) - target.position, axis=1).max()
    if has_fixed_frame:
        assert max_drag < 0.0003
        assert hold_count == 0
    else:
        assert max_drag < 0.00101
        assert hold_count > 60


def test_controller_resumes_from_current_setpoint_after_hold():
    arm = SimulatedArm()
    controller = create_controller(arm)
    arm.servo(arm.setpoint.translate_along_z(-0.002))
    command = controller.compute_command(read_feedback(arm, 1), OPTICAL_IN_DVRK, TARGET, None, 1.0)
    assert np.linalg.norm(command.position - arm.setpoint.position) <= 0.0002 + 1e-12


def test_large_setpoint_error_preempts_controller():
    arm = SimulatedArm()
    controller = create_controller(arm)
    arm.servo(arm.setpoint.translate_along_z(-0.01))
    with pytest.raises(ArmPreemptedError, match="something else"):
        controller.compute_command(read_feedback(arm, 1), OPTICAL_IN_DVRK, TARGET, None, 1.0)


@pytest.mark.parametrize(
    ("command", "pattern"), [("pause", "PAUSED"), ("disable", "DISABLED"), ("unhome", "not homed")]
)
def test_simulated_arm_ignores_servo_unless_enabled_and_homed(command, pattern):
    arm = SimulatedArm()
    initial_tip = arm.tip.position
    arm.apply_state_command(command)
    arm.servo(TARGET)
    assert arm.tip.position == pytest.approx(initial_tip)
    with pytest.raises(ArmPreemptedError, match=pattern):
        arm.state.check_available()
