"""Baseline and external trackers in the tracker node."""

import os
from pathlib import Path

import external_tracker_stubs
import pytest
from stir_msgs.msg import TrackedPoint

from stir_tracking.baselines.registry import STIR_METHODS
from stir_tracking.sources.synthetic import SyntheticScene

SCENE = SyntheticScene((320, 256), seed=2, instrument=False)
QUERIES = SCENE.queries(1)


def track_query(harness, tracker, frame_count):
    """Return the query's TrackedPoint on every frame after the first."""
    harness.start_node("tracker", tracker=tracker)
    first_frame, *later_frames = SCENE.frames(frame_count)
    harness.publish_calibration(SCENE.camera)
    harness.track_frame(first_frame)
    harness.add_points(QUERIES)
    return [harness.track_frame(frame).points[0] for frame in later_frames]


def assert_near_ground_truth(point, frame_index):
    expected = SCENE.truth(SCENE.spots(QUERIES), frame_index / 25).pixels[0]
    assert [point.u, point.v] == pytest.approx(expected, abs=2)


def test_baseline_runs_in_the_node_and_reports_its_backend(harness):
    name = next(name for name, specification in STIR_METHODS.items() if specification.default_backends)
    point = track_query(harness, f"{name}:dis", 4)[-1]
    assert_near_ground_truth(point, 3)
    assert point.state_3d == TrackedPoint.MEASURED
    harness.wait_until(harness.list_statuses)
    assert ": " in harness.get_diagnostic_value("back_end")


def test_windowed_tracker_is_measured_only_at_the_window_end_and_reports_its_licence(harness, monkeypatch, tmp_path):
    (tmp_path / "cotracker").mkdir()
    (tmp_path / "cotracker/predictor.py").write_text(
        "from external_tracker_stubs import CoTrackerStub as CoTrackerOnlinePredictor"
    )
    directories = [str(tmp_path), str(Path(external_tracker_stubs.__file__).parent)]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(directories), prepend=os.pathsep)
    points = track_query(harness, external_tracker_stubs.install_windowed_tracker(monkeypatch, tmp_path), 17)
    assert [point.state == TrackedPoint.MEASURED for point in points] == [False] * 14 + [True, False]
    assert_near_ground_truth(points[14], 15)
    harness.wait_until(
        lambda: any("non-commercial" in entry.value for status in harness.list_statuses() for entry in status.values)
    )
