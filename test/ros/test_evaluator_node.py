"""The `evaluator` node, and the forecast service that it calls."""

import shutil
import signal
from pathlib import Path

import pytest
from geometry_msgs.msg import Point
from helpers import read_json, run_cli
from layouts import write_labelled_clip, write_stir_2026
from rclpy.serialization import deserialize_message
from rosbags.highlevel import AnyReader
from stir_msgs.msg import Scores, TrackedPoints
from stir_msgs.srv import Forecast

from stir_tracking.utils.output_directory import lock_output_directory


def wait_for_exit(harness, process):
    harness.wait_until(lambda: process.poll() is not None, 90)
    return process.returncode


def read_metrics(directory, section, name):
    metrics = read_json(directory / "results.json")[section][name]
    return {metric: value for metric, value in metrics.items() if metric != "latency_ms"}


def test_bag_scored_through_the_node_equals_the_offline_result(harness, stir_root, tmp_path):
    run_cli("evaluate", stir_root, "--out", tmp_path / "offline")
    run_cli("convert", stir_root, "--out", tmp_path / "bags")
    scores = harness.record_topic(Scores, "/evaluation/scores")
    assert (
        wait_for_exit(
            harness, harness.start_launch_file("evaluate.launch.py", dataset=tmp_path / "bags", out=tmp_path / "node")
        )
        == 0
    ), harness.log
    for name in ("tether", "control"):
        assert read_metrics(tmp_path / "node", "trackers", name) == pytest.approx(
            read_metrics(tmp_path / "offline", "trackers", name)
        )
    (total,) = [message for message in scores if (message.name, message.clip) == ("tether", "")]
    assert total.values[total.metrics.index("delta_avg_2d")] == 100
    assert (tmp_path / "node" / "report.html").exists()
    assert (tmp_path / "node" / "positions_alltether.json").exists()


def test_unlabelled_data_gives_the_challenge_files(control_harness, tmp_path):
    write_stir_2026(tmp_path / "seq", 3)
    (tmp_path / "seq" / "queries.json").write_text('{"0/0": {"left_x": [300], "left_y": [200]}}')
    (tmp_path / "seq" / "annotations.json").unlink()
    assert (
        wait_for_exit(control_harness, control_harness.start_node("evaluator", dataset=tmp_path / "seq", out=tmp_path))
        == 0
    )
    mono, stereo = (read_json(tmp_path / f"results/{track}/tether/preds.json")["seq"] for track in ("mono", "stereo"))
    assert [frame["coords"] for frame in mono.values()] == [[[300, 200]]] * 14
    assert 0.03 < stereo["13"]["coords"][0][2] < 0.2
    assert "accuracy" not in read_metrics(tmp_path, "trackers", "tether")


def test_launch_fails_when_the_evaluator_fails(harness, tmp_path):
    launch = harness.start_launch_file(
        "evaluate.launch.py", dataset=tmp_path / "missing", tracker="control", forecaster="hold"
    )
    assert wait_for_exit(harness, launch) == 1
    assert "does not exist" in harness.log


def test_surgwmbench_through_tracker_and_predictor_equals_the_offline_result(harness, surgwmbench_root, tmp_path):
    run_cli("evaluate", surgwmbench_root, "--out", tmp_path / "offline")
    harness.start_node("tracker")
    harness.start_node("predictor")
    evaluator = harness.start_node("evaluator", dataset=surgwmbench_root, out=tmp_path / "node", forecaster="default")
    assert wait_for_exit(harness, evaluator) == 0
    for key in (("trackers", "tether"), ("forecasters", "default"), ("forecasters", "hold")):
        assert read_metrics(tmp_path / "node", *key) == pytest.approx(read_metrics(tmp_path / "offline", *key))


def test_dropped_frames_lower_the_real_time_score(harness, tmp_path):
    write_labelled_clip(tmp_path / "clip", 3, frame_count=30, label_interval=1)
    tracker = harness.start_tracker(mono=True)
    evaluator = harness.start_node("evaluator", dataset=tmp_path / "clip", out=tmp_path, pace="real_time")
    harness.wait_until(lambda: len(harness.tracks) > 3)
    tracker.send_signal(signal.SIGSTOP)
    harness.spin_for(0.5)
    tracker.send_signal(signal.SIGCONT)
    assert wait_for_exit(harness, evaluator) == 0
    metrics = read_metrics(tmp_path, "trackers", "tether")
    assert 15 < metrics["dropped"] < 80
    assert metrics["measured"] == pytest.approx(100 - metrics["dropped"])
    assert metrics["jaccard"] < 85


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "suspended"])
def test_stopped_tracker_fails_only_its_clip(signal_number, harness, stir_root, tmp_path):
    tracker = harness.start_tracker()
    evaluator = harness.start_node("evaluator", dataset=f"'{stir_root}'", out=tmp_path, timeout=1.5)
    harness.wait_until(lambda: len(harness.tracks) > 16)
    tracker.send_signal(signal_number)
    status = wait_for_exit(harness, evaluator)
    tracker.kill()
    tracker.wait()
    results = read_json(tmp_path / "results.json")
    assert status == 3
    assert results["trackers"]["tether"]["delta_avg_2d"] == 50
    assert [(failure["clip"], failure["crashed"]) for failure in results["failures"]] == [("02/left/seq00", True)]
    assert results["trackers"]["tether"]["measured"] < 80
    assert results["trackers"]["tether"]["endpoint_error_2d"] > 820


def test_plugin_crash_in_the_node_fails_the_clip(harness, tmp_path):
    write_labelled_clip(tmp_path / "clip", 3, frame_count=8, label_interval=7)
    (tmp_path / "mine.py").write_text("class Mine:\n    def __init__(self, image, pixels): pass\n")
    harness.start_tracker(mono=True, tracker=f"{tmp_path / 'mine.py'}:Mine")
    assert (
        wait_for_exit(harness, harness.start_node("evaluator", dataset=tmp_path / "clip", out=tmp_path, timeout=0.7))
        == 3
    )
    metrics = read_metrics(tmp_path, "trackers", "tether")
    assert metrics["accuracy"] == 0
    assert metrics["failed_clips"] == 1
    assert metrics["measured"] <= 100 / 8


def test_sigint_exits_without_results(control_harness, tmp_path):
    evaluator = control_harness.start_node("evaluator", out=tmp_path)
    control_harness.wait_until(lambda: len(control_harness.tracks) > 5)
    evaluator.send_signal(signal.SIGINT)
    assert wait_for_exit(control_harness, evaluator) == 130
    assert not (tmp_path / "results.json").exists()


def test_missing_tracker_is_reported(harness, tmp_path):
    assert wait_for_exit(harness, harness.start_node("evaluator", out=tmp_path, start_timeout=0.5)) == 1
    assert "no tracker" in harness.log
    assert not (tmp_path / "results.json").exists()


def test_locked_output_directory_is_rejected(harness, tmp_path):
    with lock_output_directory(tmp_path / "out"):
        assert wait_for_exit(harness, harness.start_node("evaluator", out=tmp_path / "out")) == 1
    assert "another run" in harness.log


def test_colcon_build_installs_stir_beside_the_nodes():
    directory = Path(shutil.which("stir")).parent
    assert directory.parts[-2:] == ("lib", "stir_tracking")
    assert (directory / "evaluator").exists()


def test_released_tracks_bag_deserializes_with_the_current_message():
    release = Path(__file__).parents[1] / "released" / "ba19887"
    with AnyReader([release / "tracks_bag"]) as reader:
        recorded = [deserialize_message(bytes(data), TrackedPoints) for *_, data in reader.messages()]
    expected = read_json(release / "tracks_bag.json")["last_pixels"]
    assert [[point.u, point.v] for point in recorded[-1].points] == expected


def test_forecast_service_applies_the_mask_and_rejects_invalid_requests(harness):
    harness.start_node("predictor", forecaster="constant_velocity")
    history = [Point(x=0.0), Point(x=99.0), Point(x=4.0)]
    response = harness.call_service(Forecast, "forecast", history=history, mask=[True, False, True], steps=2)
    assert [point.x for point in response.pixels] == [6, 8]
    assert not response.reason
    for fields, cause in [({"mask": [True]}, "mask"), ({"mask": [False] * 3}, "no known"), ({"steps": 0}, "steps")]:
        assert cause in harness.call_service(Forecast, "forecast", **{"history": history, "steps": 2} | fields).reason
