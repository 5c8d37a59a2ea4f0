"""The predictor on non-sinusoidal periodic motion, across short gaps, and with invalid covariances."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_helpers import CENTRE, INVALID_COVARIANCES, run_predictor
from scipy.spatial.transform import Rotation

from benchmarks.prediction import sample_subsets, score_predictions, track_heart
from benchmarks.scan import FRAME_PERIOD, NOISE_SIGMAS, compute_breathing_position, create_measured_tracks
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.predictor import is_valid_covariance


def compute_heartbeat_position(time):
    """Two narrow pulses per beat, at a varying rate."""
    phase = (1.3 * time + 0.1 * np.sin(time)) % 1
    pulses = np.exp(-(((phase - 0.3) / 0.08) ** 2)) - 0.5 * np.exp(-(((phase - 0.6) / 0.1) ** 2))
    return CENTRE + np.array([0.002, 0.001, 0.003]) * pulses


def simulate_tracks(get_position, duration, period=FRAME_PERIOD, point_count=4):
    """Return noisy tracks, and the ground truth."""
    rng = np.random.default_rng(0)
    stamps = np.arange(0, duration, period)
    noise = NOISE_SIGMAS * rng.standard_normal((len(stamps), point_count, 3))
    history = [
        create_measured_tracks(stamp, get_position(stamp) + errors) for stamp, errors in zip(stamps, noise, strict=True)
    ]
    return history, [create_measured_tracks(stamp, [get_position(stamp)] * point_count) for stamp in stamps]


@pytest.fixture(scope="module")
def breathing_tracks():
    return simulate_tracks(compute_breathing_position, 8)


@pytest.fixture(scope="module")
def uninterrupted_error_ratio(breathing_tracks):
    return score_predictions(*breathing_tracks, start_time=4)[1, 0]


def test_real_heart_prediction_is_accurate_and_calibrated(data):
    history = track_heart(data / "stereo" / "heart", frame_count=300)
    for subset in (history, *sample_subsets(history, 4, 1)):
        error_ratios, coverages = score_predictions(subset).T
        assert error_ratios.max() <= 0.7
        assert coverages.min() >= 0.95
        assert coverages.max() < 0.995


@pytest.mark.parametrize(("frame_rate", "point_count", "drop_rate"), [(25, 1, 0), (30, 4, 0.1), (60, 40, 0.3)])
def test_heartbeat_is_predicted_at_any_frame_rate(frame_rate, point_count, drop_rate):
    history, truths = simulate_tracks(compute_heartbeat_position, 6, 1 / frame_rate, point_count)
    rng = np.random.default_rng(1)
    received = [tracks for tracks in history if rng.random() >= drop_rate]
    error_ratios, coverages = score_predictions(received, truths, start_time=3).T
    assert error_ratios.max() < 0.45
    assert coverages.min() >= 0.95


def test_prediction_adapts_within_one_second_after_heartbeat_stops():
    history, truths = simulate_tracks(lambda time: compute_heartbeat_position(min(time, 6)), 8.5)
    assert score_predictions(history, truths, start_time=7)[:, 0].max() < 1


def test_new_point_uses_heartbeat_learned_from_other_points():
    history, _ = simulate_tracks(compute_heartbeat_position, 8)
    history = [replace(tracks, ids=np.array([0, 1, 2, 4 if tracks.stamp > 4 else 3])) for tracks in history]
    predictor = run_predictor(history[:150])
    errors = []
    for tracks in history[150:]:
        predictor.update(tracks)
        stamp = tracks.stamp + 0.12
        estimates = [predictor.at(stamp).positions[3], tracks.positions[3]]
        errors.append(np.linalg.norm(estimates - compute_heartbeat_position(stamp), axis=1))
    error, hold_error = np.mean(errors, 0)
    assert error / hold_error < 0.5


@pytest.mark.parametrize(("fault", "gap_length"), [("held", 1), ("held", 3), ("no value", 3), ("dropped", 3)])
def test_missed_stereo_matches_do_not_restart_filters(breathing_tracks, uninterrupted_error_ratio, fault, gap_length):
    history, truths = breathing_tracks
    interrupted = []
    for index, tracks in enumerate(history):
        if index % 25 < 25 - gap_length:
            interrupted.append(replace(tracks, reacquired=np.full(4, 0 if fault == "dropped" else index // 25)))
        elif fault != "dropped":
            previous = interrupted[-1]
            positions = previous.positions if fault == "held" else np.full((4, 3), np.nan)
            states = np.full(4, "predicted" if fault == "held" else "lost", object)
            interrupted.append(replace(tracks, reacquired=previous.reacquired, states_3d=states, positions=positions))
    assert score_predictions(interrupted, truths, start_time=4)[1, 0] < 1.4 * uninterrupted_error_ratio


def test_long_3d_gap_restarts_only_position_filters():
    history, _ = simulate_tracks(compute_breathing_position, 2)
    gap = [replace(tracks, states_3d=np.full(4, "predicted", object)) for tracks in history[25:-1]]
    prediction = run_predictor([*history[:25], *gap, replace(history[-1], reacquired=np.ones(4, int))]).at(2.1)
    assert prediction.positions == pytest.approx(history[-1].positions)
    assert not prediction.velocities.any()
    assert prediction.pixel_velocities.any()


def test_points_with_many_different_start_times_converge():
    history = [
        create_measured_tracks(stamp, [CENTRE + np.array([0.01 * stamp, 0, 0])] * min(index + 1, 40))
        for index, stamp in enumerate(np.arange(70) * FRAME_PERIOD)
    ]
    assert run_predictor(history).at(70 * FRAME_PERIOD).velocities[:, 0] == pytest.approx(0.01, abs=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("covariance", INVALID_COVARIANCES.values(), ids=INVALID_COVARIANCES)
def test_invalid_covariance_is_output_as_nan_and_does_not_corrupt_filters(covariance):
    history, _ = simulate_tracks(compute_breathing_position, 1.2, point_count=3)
    camera_pose = Pose(np.zeros(3), Rotation.from_euler("z", 0.5))
    for tracks in history[:5]:
        tracks.covariances[0] = covariance
    history[-2].covariances[1] = covariance
    history[-2].positions[1, 2] += 0.05
    predictor = run_predictor(history[:5], camera_pose)
    assert np.isnan(predictor.at(0.2).covariances).all((1, 2)).tolist() == [True, False, False]
    for tracks in history[5:-1]:
        predictor.update(tracks, camera_pose)
    assert np.isnan(predictor.at(1.2).covariances).all((1, 2)).tolist() == [False, True, False]
    predictor.update(history[-1], camera_pose)
    prediction = predictor.at(1.2)
    assert prediction.positions[:, 2] == pytest.approx(compute_breathing_position(1.2)[2], abs=8e-4)
    assert (np.linalg.eigvalsh(prediction.covariances)[:, -1] > 1e-4**2).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("variance", [np.nan, np.inf, -np.inf, -1.0])
def test_pixels_with_invalid_variance_are_filtered_and_output_nan_variance(variance):
    history, truths = simulate_tracks(lambda _: CENTRE, 3, point_count=20)
    prediction = run_predictor(replace(tracks, pixel_variances=np.full(20, variance)) for tracks in history).at(3.1)
    assert np.isnan(prediction.pixel_variances).all()
    assert np.isfinite(prediction.covariances).all()
    assert abs(prediction.pixels - truths[0].pixels).mean() < 0.5 * abs(history[-1].pixels - truths[0].pixels).mean()


@given(st.integers(0, 2**32), st.lists(st.sampled_from([-1, -1e-3, 0, 1e-3, 1]), min_size=3, max_size=3))
def test_covariance_is_valid_unless_an_eigenvalue_is_negative(seed, eigenvalues):
    rotation = Rotation.from_rotvec(np.random.default_rng(seed).normal(size=3)).as_matrix()
    assert is_valid_covariance(1e-8 * (rotation * eigenvalues @ rotation.T)[None])[0] == (min(eigenvalues) >= 0)
