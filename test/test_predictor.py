"""The predictor's accuracy, states and restarts."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest
from scan_helpers import CENTRE, run_predictor
from scipy.spatial.transform import Rotation

from benchmarks.scan import (
    FRAME_PERIOD,
    compute_breathing_position,
    create_measured_tracks,
    score_labelled_tracks,
    score_synthetic_motion,
)
from stir_tracking import StirError
from stir_tracking.geometry.poses import Pose
from stir_tracking.motion.predictor import Predictor

STRIDE = 5  # control steps per scored prediction


def compute_linear_position(time):
    return np.array([0.01 * time, 0, 0.07])


def run_linear_motion(**settings):
    """Return a predictor that has received constant-velocity tracks up to the stamp 2.0."""
    stamps = np.arange(0, 2 + FRAME_PERIOD / 2, FRAME_PERIOD)
    return run_predictor(
        (create_measured_tracks(stamp, compute_linear_position(stamp)) for stamp in stamps), **settings
    )


@pytest.mark.parametrize("frequency", [0.25, 0.37])
def test_breathing_prediction_is_accurate_and_calibrated(frequency):
    error_ratio, coverage = score_synthetic_motion(
        lambda time: compute_breathing_position(time, frequency), 20, stride=STRIDE
    )
    assert error_ratio < 0.4
    assert 0.9 < coverage < 0.99


def test_heartbeat_superimposed_on_breathing_is_predicted():
    def get_position(time):
        return compute_breathing_position(time) + 0.001 * np.sin(2 * np.pi * 1.35 * time)

    error_ratio, _ = score_synthetic_motion(get_position, 16, start_time=10, stride=STRIDE)
    assert error_ratio < 0.25  # extrapolating the true velocity would give about 0.4


def test_prediction_adapts_after_breathing_stops():
    error_ratio, _ = score_synthetic_motion(
        lambda time: compute_breathing_position(min(time, 14)), 20, start_time=15, stride=STRIDE
    )
    assert error_ratio < 1


@pytest.mark.parametrize(("duration", "stride"), [(0.3, 1), (10, STRIDE)])
def test_error_on_stationary_tissue_is_below_hold_error(duration, stride):
    error_ratio, _ = score_synthetic_motion(lambda _: CENTRE, duration, stride=stride)
    assert error_ratio < 1


def test_error_on_real_tracks_is_below_hold_error(data):
    assert score_labelled_tracks(data / "motion" / "tissue-stereo") < 0.75


def test_camera_delay_extends_horizon():
    prediction = run_linear_motion(camera_delay=0.05).at(2.05)
    assert prediction.positions[0] == pytest.approx(compute_linear_position(2.1), abs=1e-4)


def test_prediction_has_velocities_states_and_image_stamp():
    prediction = run_linear_motion().at(2.1)
    assert prediction.velocities[0] == pytest.approx([0.01, 0, 0], abs=1e-3)
    assert prediction.pixel_velocities[0] == pytest.approx([10 / 0.07, 0], abs=15)
    assert prediction.states[0] == "predicted"
    assert prediction.states_3d[0] == "predicted"
    assert prediction.image_stamp == 2.0


@pytest.mark.parametrize(("stamp", "expected"), [(2.49, "predicted"), (2.51, "lost")])
def test_point_is_lost_after_timeout(stamp, expected):
    prediction = run_linear_motion(timeout=0.5).at(stamp)
    assert prediction.states[0] == expected
    assert prediction.states_3d[0] == expected


def test_lost_point_stops_while_variance_grows():
    predictor = run_linear_motion(timeout=0.5)
    before, after, much_later = (predictor.at(stamp) for stamp in (2.49, 2.51, 60))
    assert much_later.positions == pytest.approx(after.positions)
    assert not much_later.velocities.any()
    assert before.covariances[0, 0, 0] < after.covariances[0, 0, 0] < much_later.covariances[0, 0, 0]


def test_reacquired_point_jumps_without_velocity_spike():
    predictor = run_linear_motion()
    predictor.update(create_measured_tracks(2.04, [0, 0.01, 0.07], reacquired=np.array([1])))
    prediction = predictor.at(2.14)
    assert prediction.positions[0] == pytest.approx([0, 0.01, 0.07])
    assert not prediction.velocities.any()


@pytest.mark.parametrize(("stamp", "epoch"), [(2.04, 2), (0.5, 1)], ids=["new epoch", "time reversal"])
def test_discontinuity_clears_filters(stamp, epoch):
    predictor = run_linear_motion()
    predictor.update(create_measured_tracks(stamp, [0, 0.01, 0.07], epoch=epoch))
    assert predictor.at(stamp + 0.1).positions[0] == pytest.approx([0, 0.01, 0.07])


def test_point_keeps_filter_state_when_others_are_added_and_removed():
    predictor = Predictor()
    for index, stamp in enumerate(np.arange(0, 2, FRAME_PERIOD)):
        ids = np.array([[3, 5], [5, 8], [1, 5]][index // 20])
        positions = [compute_linear_position(stamp) if point_id == 5 else CENTRE for point_id in ids]
        predictor.update(create_measured_tracks(stamp, positions, ids=ids))
    assert predictor.at(2.0).velocities[:, 0] == pytest.approx([0, 0.01], abs=1e-3)


def test_camera_pose_compensates_endoscope_motion():
    predictor = Predictor()
    position = np.array([0.01, 0.02, 0.07])
    for stamp in np.arange(0, 2, FRAME_PERIOD):
        camera_pose = Pose(np.array([0.01 * stamp, 0, 0]), Rotation.from_euler("y", 0.3 + 0.1 * stamp))
        predictor.update(
            create_measured_tracks(stamp, camera_pose.rotation.inv().apply(position - camera_pose.position)),
            camera_pose,
        )
    prediction = predictor.at(2.1)
    major_axis = np.linalg.eigh(prediction.covariances[0])[1][:, -1]
    assert prediction.positions[0] == pytest.approx(position)
    assert abs(prediction.velocities).max() < 1e-9
    assert abs(major_axis @ camera_pose.rotation.apply([0, 0, 1])) > 0.97


def test_pixels_are_predicted_without_depth_or_variance():
    predictor = Predictor()
    for stamp in np.arange(0, 2, FRAME_PERIOD):
        tracks = create_measured_tracks(stamp, compute_linear_position(stamp), states_3d=np.array(["lost"], object))
        predictor.update(replace(tracks, positions=np.full((1, 3), np.nan), pixel_variances=np.array([np.nan])))
    prediction = predictor.at(2.06)
    assert prediction.pixels == pytest.approx(create_measured_tracks(0, compute_linear_position(2.06)).pixels, abs=2)
    assert prediction.states[0] == "predicted"
    assert prediction.states_3d[0] == "lost"
    assert np.isnan(prediction.positions).all()


def test_rejected_update_leaves_state_unchanged():
    predictor = run_linear_motion()
    expected = predictor.at(2.1).positions
    with pytest.raises(StirError, match="same id"):
        predictor.update(create_measured_tracks(2.04, [CENTRE] * 2, ids=np.array([0, 0])))
    assert predictor.at(2.1).positions == pytest.approx(expected)


def test_uninitialized_memory_does_not_affect_prediction():
    """np.einsum reads one value from an empty operand, and multiplies it by zero."""
    predictor = run_linear_motion()
    predictor.update(create_measured_tracks(2.8, compute_linear_position(2.8)))  # after a gap there are no analogs
    for _ in range(3):
        for empty in [np.empty(0) for _ in range(30)]:
            ctypes.memset(empty.ctypes.data, 0xFF, 8)  # NaN; every allocator returns at least 8 bytes
        del empty
        assert predictor.at(2.9).positions[0] == pytest.approx(compute_linear_position(2.8), abs=1e-3)
