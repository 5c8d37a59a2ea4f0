"""tether through the synthetic scene's events, and over a long real video."""

import pytest

from benchmarks.events import EVENTS, measure_drift, score_event


@pytest.mark.parametrize(
    "event", [pytest.param(event, marks=pytest.mark.slow) if event == "ageing" else event for event in EVENTS]
)
def test_points_are_tracked_through_event(event):
    accurate_fraction, false_fraction = score_event(event, seed=1)
    assert accurate_fraction >= 0.95
    assert false_fraction < 0.01


def test_points_do_not_drift_on_a_beating_heart(data):
    errors, is_measured = measure_drift(data / "stereo" / "heart" / "left.mp4", 600)
    assert errors.max() < 2
    assert is_measured.all()
