"""The scanner's surface fit, paths, statuses and input checks."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_helpers import CENTRE, INVALID_COVARIANCES, UP, create_grid, create_prediction, start_scanner
from scipy.spatial.transform import Rotation

from benchmarks.scan import measure_occluded_target
from stir_tracking import StirError
from stir_tracking.motion.scanner import Scanner
from stir_tracking.motion.scanning.surface import Status

STEP_PERIOD = 0.02


def collect_targets(scanner, get_positions, duration):
    steps = [scanner.step(create_prediction(time, get_positions(time))) for time in np.arange(0, duration, STEP_PERIOD)]
    return np.array([step.target.position for step in steps])


def test_target_from_images_is_accurate_under_probe():
    metrics = measure_occluded_target((640, 512), duration=6)
    assert metrics["occluded_fraction"] == 1
    assert metrics["target_fraction"] == 1
    assert metrics["error_mm"] < 1, metrics
    assert metrics["error_degrees"] < 5, metrics
    for name in ("measured_coverage", "propagated_coverage", "predicted_coverage"):
        assert 0.9 < metrics[name] < 0.99, metrics


@given(st.integers(0, 10**6))
def test_fit_in_any_frame_faces_camera_and_excludes_outliers(seed):
    rng = np.random.default_rng(seed)
    tilt = Rotation.from_rotvec([*rng.uniform(-0.6, 0.6, 2), rng.uniform(-3, 3)])
    positions = tilt.apply(create_grid(4) - CENTRE) + CENTRE + rng.normal(0, 5e-5, (16, 3))
    outlier_ids = rng.choice(16, 3, replace=False)
    positions[outlier_ids, 2] -= rng.uniform(0.007, 0.02, 3)
    frame_rotation = Rotation.from_quat(rng.standard_normal(4))
    points = replace(create_prediction(0, positions), positions=frame_rotation.apply(positions) + rng.uniform(-1, 1, 3))
    scanner = Scanner()
    scanner.start(points, spacing=0.003)
    step = scanner.step(points)
    assert set(np.flatnonzero(step.surface.outliers)) == set(outlier_ids)
    assert step.surface.residual < 2e-4
    assert step.pose.rotation.apply([0, 0, 1]) @ (frame_rotation * tilt).apply(UP) > np.cos(np.radians(3))


def test_axes_rotate_with_tissue_through_full_revolution():
    scanner = start_scanner(through=[5], standoff=0.003)
    for time in np.arange(0, 7, STEP_PERIOD):
        rotation = Rotation.from_euler("z", 0.9 * time)
        step = scanner.step(create_prediction(time, rotation.apply(create_grid())))
        assert step.pose.rotation.as_matrix() == pytest.approx(rotation.as_matrix() * [1, -1, -1], abs=1e-3)
        assert step.target.position == pytest.approx(rotation.apply(create_grid()[5]) + 0.003 * UP, abs=1e-5)


@pytest.mark.parametrize(("point_id", "direction"), [(4, [0, 0, -1]), (4, [1, 0, 0]), (0, [0, 0.6, -0.8])])
def test_point_that_leaves_with_probe_does_not_move_target(point_id, direction):
    velocities = 0.005 * np.outer(np.arange(9) == point_id, direction)
    targets = collect_targets(start_scanner(through=[4]), lambda time: create_grid() + velocities * time, 2)
    assert np.linalg.norm(targets - CENTRE, axis=1).max() < 0.001
    assert targets[-1] == pytest.approx(CENTRE, abs=1e-5)


def test_path_passes_its_points_at_requested_speed_on_stretching_tissue():
    def get_positions(time):
        return create_grid() * [1 + 0.05 * time, 1, 1] + [0, 0.001 * time, 0]

    targets = collect_targets(start_scanner(through=[0, 2, 8], speed=0.01, standoff=0.002), get_positions, 2.6)
    for time, point_id in ((0, 0), (1.22, 2), (2.58, 8)):
        expected = get_positions(time)[point_id] + 0.002 * UP
        assert targets[round(time / STEP_PERIOD)] == pytest.approx(expected, abs=1.5e-4)


def test_raster_covers_convex_hull_and_stays_inside():
    corners = CENTRE + np.array([[-0.008, 0, 0], [0, 0.008, 0], [0.008, 0, 0], [0, -0.008, 0], [0, 0, 0]])
    scanner = start_scanner(corners, spacing=0.002, speed=0.04)
    targets = collect_targets(scanner, lambda _: corners, 3)
    assert scanner.scan.progress == 1
    assert abs(targets - CENTRE).sum(1).max() < 0.00801
    assert np.linalg.norm(create_grid(9, 0.0009)[:, None] - targets, axis=2).min(1).max() < 0.0011


@pytest.mark.parametrize(
    ("points", "status", "fragment"),
    [
        (create_prediction(1, create_grid(), occluded_ids=range(7)), Status.TOO_FEW_POINTS, "2 of 9"),
        (create_prediction(1, create_grid()[:2]), Status.TOO_FEW_POINTS, "2 of 9"),
        (create_prediction(1, create_grid(), occluded_ids=[0, 1, 2, 6, 7, 8]), Status.POINTS_IN_A_LINE, "line"),
        (replace(create_prediction(1, create_grid()), stamp=1.4), Status.STALE, "0.40 s old"),
        (replace(create_prediction(1, create_grid()), stamp=0.6), Status.STALE, "synchronise the clocks"),
    ],
)
def test_target_pauses_with_status_and_reason(points, status, fragment):
    scanner = start_scanner()
    step = scanner.step(points)
    assert step.target is None
    assert step.status == status
    assert fragment in step.reason
    assert scanner.step(create_prediction(2, create_grid())).status == Status.OK


@pytest.mark.parametrize("epoch", [0, 2])
def test_new_epoch_ends_scan(epoch):
    scanner = start_scanner()
    step = scanner.step(create_prediction(1, create_grid(), epoch=epoch))
    assert step.target is None
    assert step.status == Status.NEW_EPOCH
    assert "new epoch and dropped the scan's 9 points" in step.reason
    assert scanner.step(create_prediction(2, create_grid())).status == Status.NEW_EPOCH


@pytest.mark.parametrize("epoch", [0, 2])
def test_start_without_points_keeps_new_epoch_status(epoch):
    scanner = start_scanner()
    scanner.step(create_prediction(1, create_grid(), epoch=epoch))
    empty = create_prediction(2, [], epoch=epoch)
    with pytest.raises(StirError, match="after each new epoch"):
        scanner.start(empty)
    assert scanner.step(replace(empty, stamp=2.01)).status == Status.NEW_EPOCH


def test_target_stops_far_from_visible_points():
    positions = np.vstack([create_grid(), CENTRE + np.array([0.04, 0, 0])])
    scanner = start_scanner(positions, through=[9])
    assert scanner.step(create_prediction(0, positions)).status == Status.OK
    assert scanner.step(create_prediction(1, positions, occluded_ids=[9])).status == Status.OFF_THE_PATCH


def test_collinear_points_with_depth_noise_are_rejected():
    with pytest.raises(StirError, match="collinear"):
        start_scanner(np.array([[0.002 * index, 0, 0.07 + 0.001 * (-1) ** index] for index in range(6)]))


@pytest.mark.parametrize("covariance", INVALID_COVARIANCES.values(), ids=INVALID_COVARIANCES)
def test_point_with_invalid_covariance_is_excluded_from_fit(covariance):
    points = create_prediction(0, create_grid())
    points.covariances[4] = covariance
    points.positions[4] = CENTRE - 0.0008 * UP
    step = start_scanner(through=[4]).step(points)
    assert step.target.position == pytest.approx(CENTRE, abs=1e-6)
    assert not step.surface.inliers[4]


@pytest.mark.parametrize("covariance", INVALID_COVARIANCES.values(), ids=INVALID_COVARIANCES)
def test_too_few_valid_covariances_stop_and_prevent_scan(covariance):
    points = create_prediction(0, create_grid())
    points.covariances[:7] = covariance
    step = start_scanner(through=[4]).step(points)
    assert step.target is None
    assert step.status == Status.TOO_FEW_POINTS
    assert "7 of 9 have a covariance" in step.reason
    with pytest.raises(StirError, match="covariance"):
        Scanner().start(points)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"ids": [0, 1, 99]}, "id 99"),
        ({"ids": [0, 1]}, "too few"),
        ({"speed": np.nan}, "speed"),
        ({"standoff": 5.0}, "metres"),
        ({"standoff": -0.001}, "standoff"),
        ({"spacing": 1e-9}, "lines"),
        ({"spacing": 0.001, "through": [0, 1]}, "region"),
        ({"ids": range(300)}, "at most 256"),
    ],
)
def test_rejected_start_leaves_running_scan_unchanged(arguments, pattern):
    scanner = start_scanner(through=[4])
    points = create_prediction(0, create_grid())
    with pytest.raises(StirError, match=pattern):
        scanner.start(points, **arguments)
    assert scanner.step(points).target.position == pytest.approx(CENTRE)
