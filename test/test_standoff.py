"""No target is closer to the current surface than its standoff minus 2 mm, after any sequence of inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scan_helpers import (
    CENTRE,
    HEIGHT_FUNCTIONS,
    UP,
    compute_clearances,
    create_grid,
    create_prediction,
    create_tissue,
    start_scanner,
)

from stir_tracking import StirError
from stir_tracking.motion.scanner import CONTINUITY_TIMEOUT, Scanner
from stir_tracking.motion.scanning.surface import Status


def assert_motion_limits(scanner, stamps, targets):
    periods = np.diff(stamps)
    step_lengths = np.linalg.norm(np.diff(targets, axis=0), axis=1)
    limits = np.minimum(scanner.settings.max_step, scanner.settings.max_speed * periods)
    assert (step_lengths <= limits + 1e-9)[periods <= CONTINUITY_TIMEOUT].all()


@pytest.mark.parametrize(
    "interruption", ["pause", "occlusion", "stale", "stop", "next scan", "new epoch", "time reversal"]
)
def test_first_target_after_interruption_has_standoff_from_current_surface(interruption):
    scanner = start_scanner(through=[4], standoff=0.005)
    stamp = -3 if interruption == "time reversal" else 3
    epoch = 2 if interruption == "new epoch" else 1
    scanner.step(create_prediction(0, create_grid()))
    if interruption == "occlusion":
        scanner.step(create_prediction(1, create_grid(), occluded_ids=range(9)))
    elif interruption == "stale":
        scanner.step(create_prediction(0, create_grid()), now=1)
    elif interruption == "stop":
        scanner.stop()
    elif interruption == "new epoch":
        scanner.step(create_prediction(1, create_grid(), epoch=epoch))
    raised_points = create_prediction(stamp, create_grid() + 0.019 * UP, epoch=epoch)
    if interruption in ("stop", "next scan", "new epoch"):
        scanner.start(raised_points, through=[4], standoff=0.005)
    assert scanner.step(raised_points).target.position == pytest.approx(CENTRE + 0.024 * UP, abs=1e-6)


def test_tissue_approaching_faster_than_max_speed_pauses_target():
    scanner = start_scanner(through=[4], standoff=0.005)
    stamps = np.arange(0, 1, 0.01)
    heights = np.clip(0.15 * (stamps - 0.1), 0, 0.02)
    steps = [
        scanner.step(create_prediction(stamp, create_grid() + height * UP))
        for stamp, height in zip(stamps, heights, strict=True)
    ]
    has_target = np.array([step.target is not None for step in steps])
    targets = np.array([step.target.position for step in steps if step.target])
    assert (CENTRE[2] - heights[has_target] - targets[:, 2]).min() >= 0.004 - 1e-9
    assert all(step.status != Status.OK for step in steps if not step.target)
    assert all("max_speed" in step.reason for step in steps if not step.target)
    assert has_target[-60:].all()
    assert_motion_limits(scanner, stamps[has_target], targets)


def test_target_slews_without_gap_after_lateral_jump_and_new_scan():
    scanner = start_scanner(through=[0], standoff=0.003)
    stamps = np.arange(0, 1.5, 0.01)
    targets = []
    for index, stamp in enumerate(stamps):
        points = create_prediction(stamp, create_grid() + np.array([0.01, 0, 0.005]) if index > 10 else create_grid())
        if index == 60:
            scanner.start(points, through=[8], standoff=0.003)
        targets.append(scanner.step(points).target.position)
    assert_motion_limits(scanner, stamps, targets)
    assert targets[-1] == pytest.approx(points.positions[8] + 0.003 * UP, abs=1e-5)


@pytest.mark.parametrize("shape", HEIGHT_FUNCTIONS)
@settings(max_examples=2)
@given(st.integers(0, 10**6))
def test_standoff_and_limits_hold_across_random_jumps_gaps_and_scans(shape, seed):
    rng = np.random.default_rng(seed)
    scanner = Scanner()
    tissue = create_tissue(shape)
    stamp = 0.0
    translation = np.zeros(3)
    records = []
    for index in range(120):
        stamp += rng.choice([0.02, 0.1, 1.0], p=[0.94, 0.04, 0.02])
        translation = translation + rng.normal(0, 0.005 if rng.random() < 0.04 else 0.0002, 3)
        is_new_scan = index % 30 == 0
        is_occluded = not is_new_scan and rng.random() < 0.05
        points = create_prediction(stamp, tissue + translation, occluded_ids=range(81) if is_occluded else ())
        if is_new_scan:
            standoff = rng.choice([0.0, 0.003, 0.008, 0.015])
            scanner.start(points, through=rng.choice(81, 2).tolist(), standoff=standoff, speed=0.02)
        if target := scanner.step(points).target:
            records.append((stamp, standoff, target.position, translation))
    stamps, standoffs, targets, translations = map(np.array, zip(*records, strict=True))
    assert len(targets) > 40
    assert (compute_clearances(shape, targets - translations) - standoffs).min() > -0.002
    assert_motion_limits(scanner, stamps, targets)


def test_standoff_in_narrow_trough_is_measured_from_its_sides():
    tissue = create_tissue("trough")
    target = start_scanner(tissue, through=[40], standoff=0.02).step(create_prediction(0, tissue)).target
    assert 0.019 < compute_clearances("trough", [target.position])[0] < 0.022


@pytest.mark.parametrize("width", [0.005, 0.008])
def test_target_clears_growing_bulge(width):
    tissue = create_grid(7, 0.004)
    bulge = np.exp(-(tissue[:, :2] ** 2).sum(1) / (2 * width**2))[:, None] * UP
    scanner = start_scanner(tissue, through=[24], standoff=0.003)
    for stamp in np.arange(0, 1, 0.02):
        points = create_prediction(stamp, tissue + 0.01 * stamp * bulge)
        assert points.positions[24, 2] - scanner.step(points).target.position[2] > 0.001


def test_target_does_not_slew_across_unobserved_tissue():
    positions = np.vstack([create_grid(), create_grid() + np.array([0.04, 0, 0])])
    scanner = start_scanner(positions, ids=range(9), through=[4], standoff=0.003)
    scanner.step(create_prediction(0, positions))
    scanner.start(create_prediction(0, positions), ids=range(9, 18), through=[13], standoff=0.003)
    steps = [scanner.step(create_prediction(stamp, positions)) for stamp in np.arange(0.01, 0.5, 0.01)]
    assert {round(step.target.position[0], 4) for step in steps if step.target} == {0.04}


def test_path_through_point_above_surface_is_rejected():
    positions = create_grid(5)
    positions[12] += 0.01 * UP
    with pytest.raises(StirError, match=r"point 12 is .* above"):
        start_scanner(positions, through=[12], standoff=0.003)


def test_default_standoff_is_10_mm():
    points = create_prediction(0, create_grid())
    scanner = Scanner()
    scanner.start(points, through=[4])
    assert scanner.step(points).target.position == pytest.approx(CENTRE + 0.01 * UP)
