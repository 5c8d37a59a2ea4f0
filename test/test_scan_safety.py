"""Tracks through the predictor and the scanner: depth faults, single-point bumps, and points on the probe."""

import numpy as np
import pytest
from scan_helpers import CENTRE, UP, create_grid, create_prediction, create_tissue, run_follower, start_scanner
from scipy.spatial.transform import Rotation

from benchmarks.scan import FRAME_PERIOD, create_measured_tracks
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.predictor import Predictor
from stir_tracking.motion.scanner import Scanner
from stir_tracking.motion.scanning.surface import Status

STANDOFF = 0.005
MIN_CLEARANCE = 0.003
TISSUE = create_grid(5, 0.005)
CAMERA_POSE = Pose(np.array([0.3, -0.2, 0.5]), Rotation.from_rotvec([1.0, 2.0, 0.5]))


def run_scan(get_positions, duration, camera_pose=None, latency=0.0, max_step=0.001, max_speed=0.05, **request):
    """Return the stamps and the steps. `get_positions(stamp, last_target)` returns None while the video is lost."""
    rng = np.random.default_rng(0)
    predictor = Predictor()
    scanner = Scanner(max_step=max_step, max_speed=max_speed)
    stamps = np.arange(0, duration, FRAME_PERIOD)
    steps = []
    target = None
    for stamp in stamps:
        if (positions := get_positions(stamp, target)) is not None:
            tracks = create_measured_tracks(
                stamp, positions * rng.normal(1, 0.002, (len(positions), 1)), [2e-5, 2e-5, 1.5e-4]
            )
            predictor.update(tracks, camera_pose)
        points = predictor.at(stamp + latency)
        if not stamp:
            scanner.start(points, **{"standoff": STANDOFF, "through": [12]} | request)
        steps.append(scanner.step(points))
        target = steps[-1].target.position if steps[-1].target else target
    return stamps, steps


def get_targets(steps):
    return np.array([step.target.position if step.target else np.full(3, np.nan) for step in steps])


def compute_ramp(stamp, start, duration):
    return np.clip((stamp - start) / duration, 0, 1)


def compute_breathing(stamp):
    return 0.004 * np.sin(np.pi * stamp) * UP


DEPTH_FAULTS = {
    "scale 1.05": lambda points, fraction: points * (1 + 0.05 * fraction),
    "scale 1.1": lambda points, fraction: points * (1 + 0.1 * fraction),
    "scale 1.5": lambda points, fraction: points * (1 + 0.5 * fraction),
    "scale 0.6": lambda points, fraction: points * (1 - 0.4 * fraction),
    "zoom": lambda points, fraction: points * (1 + fraction * np.array([1.2, 1.2, 0.12])),
}


@pytest.mark.parametrize("fault", DEPTH_FAULTS)
@pytest.mark.parametrize("onset", ["step", "gradual", "gap"])
def test_depth_fault_keeps_target_out_of_tissue(fault, onset):
    def get_positions(stamp, _):
        fraction = compute_ramp(stamp, 0.5, 1.2 if onset == "gradual" else 1e-3)
        is_lost = onset == "gap" and 0.3 < stamp < 1
        return None if is_lost else DEPTH_FAULTS[fault](TISSUE + compute_breathing(stamp), fraction)

    stamps, steps = run_scan(get_positions, 2)
    clearances = CENTRE[2] + compute_breathing(stamps[:, None])[:, 2] - get_targets(steps)[:, 2]
    assert np.isfinite(clearances[:7]).all()
    assert np.nanmin(clearances) > MIN_CLEARANCE
    if fault in ("scale 1.5", "scale 0.6", "zoom"):
        assert steps[-1].status != Status.OK
        assert "implausible" in steps[-1].reason


@pytest.mark.parametrize(("jump", "gap"), [([0, 0, 0.01], 0), ([0.03, 0, 0], 0), ([0, 0, 0.03], 0.8)])
def test_rigid_jump_ends_scan(jump, gap):
    def get_positions(stamp, _):
        return None if 0.5 < stamp < 0.5 + gap else TISSUE + np.multiply(jump, stamp > 0.5)

    _, steps = run_scan(get_positions, 1 + gap)
    assert steps[-1].status == Status.NEW_EPOCH
    assert "has moved" in steps[-1].reason
    assert np.nanmax(get_targets(steps)[:, 2]) < CENTRE[2] - MIN_CLEARANCE


@pytest.mark.parametrize(("shape", "camera_pose"), [("ridge", None), ("flat", CAMERA_POSE)])
def test_axial_zoom_stops_target_on_curved_tissue_or_in_fixed_frame(shape, camera_pose):
    tissue = create_tissue(shape, 5, 0.005)
    _, steps = run_scan(lambda stamp, _: tissue * [1, 1, 1 + 0.3 * stamp], 2, camera_pose=camera_pose)
    assert steps[0].status == Status.OK
    assert steps[-1].status == Status.OFF_THE_PATCH


def test_scan_resumes_when_zoom_is_undone():
    _, steps = run_scan(lambda stamp, _: TISSUE * (1.4 if 0.5 < stamp < 1 else 1), 2)
    assert steps[20].status == Status.OFF_THE_PATCH
    assert steps[-1].target.position == pytest.approx(CENTRE + STANDOFF * UP, abs=5e-4)


def simulate_endoscope_motion(stamp):
    fraction = compute_ramp(stamp, 0.4, 0.8)
    return Rotation.from_rotvec(fraction * np.array([0.1, 0.15, 0.4])).apply(TISSUE) - 0.03 * fraction * UP


def simulate_heartbeat(stamp):
    phase = np.sin(2 * np.pi * 1.4 * stamp)
    return (TISSUE - CENTRE) * (1 + 0.06 * phase) + CENTRE + 0.004 * phase * UP


VALID_MOTIONS = {
    "breathing": lambda stamp: TISSUE + compute_breathing(stamp),
    "heartbeat": simulate_heartbeat,
    "endoscope": simulate_endoscope_motion,
    "lost video": lambda stamp: None if 0.5 < stamp < 1.5 else TISSUE + compute_breathing(stamp),
    "endoscope during lost video": lambda stamp: None if 0.5 < stamp < 1 else TISSUE - 0.02 * (stamp > 0.5) * UP,
}


@pytest.mark.parametrize("motion", VALID_MOTIONS)
def test_valid_motion_is_scanned(motion):
    _, steps = run_scan(lambda stamp, _: VALID_MOTIONS[motion](stamp), 2.4, latency=0.08, max_step=0.01, max_speed=0.5)
    assert not any("implausible" in step.reason for step in steps)
    assert all(step.status == Status.OK for step in steps[-20:])


@pytest.mark.parametrize(
    ("bump_position", "onset", "rise_time", "is_scan_point"),
    [
        ((0, 0), -1, 1e-3, True),
        ((0, 0), -1, 1e-3, False),
        ((0.01, 0), -1, 1e-3, True),
        ((0.012, 0), -1, 1e-3, False),
        ((0, 0), 0.8, 1e-3, True),
        ((0.002, 0), 0.7, 0.6, True),
        ((0.002, 0), 0.7, 0.6, False),
    ],
)
def test_single_point_bump_is_cleared(bump_position, onset, rise_time, is_scan_point):
    def get_bump(stamp):
        return CENTRE + np.r_[bump_position, -0.007 * compute_ramp(stamp, onset, rise_time)] + compute_breathing(stamp)

    def get_positions(stamp, _):
        return np.vstack([TISSUE + compute_breathing(stamp), get_bump(stamp)])

    ids = range(26 if is_scan_point else 25)
    stamps, steps = run_scan(get_positions, 2.6, ids=ids, through=[10, 14], speed=0.02)
    offsets = get_targets(steps) - [get_bump(stamp) for stamp in stamps]
    assert np.nanmin(np.linalg.norm(offsets, axis=1)) > MIN_CLEARANCE
    assert not (offsets[np.linalg.norm(offsets[:, :2], axis=1) < MIN_CLEARANCE, 2] > 0).any()
    assert np.isfinite(offsets[:, 0]).mean() > 0.8
    assert np.nanmax(get_targets(steps)[:, 0]) > 0.009


def create_bump():
    points = TISSUE.copy()
    points[12] += 0.006 * UP
    return points


@pytest.mark.parametrize("standoff", [0.0, STANDOFF])
@pytest.mark.parametrize("is_restarted", [False, True])
def test_occluded_bump_is_still_cleared(standoff, is_restarted):
    request = {"through": [10, 14], "standoff": standoff, "speed": 0.015}
    scanner = start_scanner(create_bump(), **request)
    offsets = []
    for index, stamp in enumerate(np.arange(0, 1.4, 0.02)):
        positions = create_bump() + compute_breathing(stamp)
        points = create_prediction(stamp, positions, occluded_ids=[12] if index > 5 else ())
        if index > 5:
            points.states_3d[12] = "lost"
            points.positions[12] = np.nan
        if is_restarted and index == 10:
            scanner.stop()
            scanner.start(points, **request)
        offsets.append(scanner.step(points).target.position - positions[12])
    over_apex = np.array(offsets)[abs(np.array(offsets)[:, 0]).argmin()]
    assert abs(over_apex[0]) < 3e-4
    assert -over_apex[2] == pytest.approx(standoff, abs=0.001)


def test_unknown_covariance_does_not_remove_obstacle():
    points = create_prediction(0, create_bump())
    scanner = start_scanner(TISSUE, through=[12], standoff=STANDOFF)
    points.covariances[12] = np.nan
    assert points.positions[12, 2] - scanner.step(points).target.position[2] > 0.004


@pytest.mark.parametrize("speed", [0.0, 0.005])
@pytest.mark.parametrize("probe_offset", [[0, 0, -0.003], [0.004, 0, 0]])
def test_point_on_probe_is_not_an_obstacle(speed, probe_offset):
    def get_positions(stamp, target):
        return TISSUE if stamp < 0.3 else np.vstack([TISSUE, target + probe_offset])

    _, steps = run_scan(get_positions, 2.4, through=[10, 14], speed=speed)
    assert get_targets(steps[-15:])[:, 2] == pytest.approx(CENTRE[2] - STANDOFF, abs=0.001)


def test_obstacle_above_maximum_lift_stops_target():
    scanner = start_scanner(TISSUE, through=[12], standoff=STANDOFF)
    step = scanner.step(create_prediction(0, np.vstack([TISSUE, CENTRE + 0.03 * UP])))
    assert step.status == Status.OFF_THE_PATCH
    assert "point 25" in step.reason
    assert scanner.step(create_prediction(0.01, TISSUE)).status == Status.OK


@pytest.mark.parametrize(("bump_position", "start_x"), [((0, 0), -0.01), ((0, 0.003), -0.01), ((-0.014, 0), -0.024)])
def test_follower_approach_clears_bump(bump_position, start_x):
    bump = CENTRE + np.r_[bump_position, -0.008]
    step = start_scanner(TISSUE, through=[14], standoff=STANDOFF).step(create_prediction(0, np.vstack([TISSUE, bump])))
    assert np.linalg.norm(step.surface.height_map.positions - bump, axis=1).min() < 1e-9
    tips = run_follower(CENTRE + np.array([start_x, 0, -STANDOFF]), step.target, step.surface.height_map, 270)
    assert np.linalg.norm(tips - bump, axis=1).min() > STANDOFF - 0.001
    assert tips[-1] == pytest.approx(step.target.position, abs=1e-6)
