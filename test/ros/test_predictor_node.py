"""The predictor node's memory use, its forecast service, and its handling of invalid covariances and sim time."""

import itertools
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from geometry_msgs.msg import Point
from harness import create_tracks_message
from rosgraph_msgs.msg import Clock
from scan_harness import create_header, open_harness
from scan_helpers import CENTRE
from std_msgs.msg import Header
from stir_msgs.msg import TrackedPoints
from stir_msgs.srv import Forecast

from benchmarks.scan import create_measured_tracks
from stir_tracking.ros.messages.convert import from_nanoseconds, to_image_message, to_nanoseconds


def create_moving_tracks_message(stamp, point_count=1, **overrides):
    return create_tracks_message(
        create_measured_tracks(stamp, [CENTRE] * point_count, **overrides), create_header(stamp)
    )


def find_worker_pids(process):
    child_pids = " ".join(path.read_text() for path in Path(f"/proc/{process.pid}/task").glob("*/children")).split()
    return [int(pid) for pid in child_pids if "spawn_main" in Path(f"/proc/{pid}/cmdline").read_text()]


def find_large_libraries(pid):
    memory_map = Path(f"/proc/{pid}/maps").read_text()
    return {name for name in ("torch", "cv2", "cv_bridge", "av", "numba") if re.search(rf"/{name}[/.]", memory_map)}


def read_resident_megabytes(pid):
    """Return the resident memory, without DDS's shared memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    resident, shared = (int(status.split(name)[1].split()[0]) / 1024 for name in ("VmRSS:", "RssShmem:"))
    return resident - shared


def has_exited(pid):
    try:
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def request_forecast(harness, **fields):
    history = [Point(x=20.0 + index**2, y=9.0) for index in range(5)]
    return harness.call_service(Forecast, "forecast", history=history, steps=3, **fields)


class TestDefaultPredictor:
    @pytest.fixture(scope="class")
    @classmethod
    def predictor(cls, tmp_path_factory):
        """A node that predicts eight points, with its resource use before the first forecast."""
        with open_harness(tmp_path_factory) as harness:
            predictions = harness.record_topic(TrackedPoints, "predicted")
            process = harness.start_node("predictor")
            harness.wait_until(lambda: predictions)
            harness.wait_until(
                lambda: harness.publish("tracks", create_moving_tracks_message(5.0, 8)) or predictions[-1].points
            )
            yield SimpleNamespace(
                harness=harness,
                process=process,
                predictions=predictions,
                initial_megabytes=read_resident_megabytes(process.pid),
                initial_worker_pids=find_worker_pids(process),
            )

    def test_node_needs_no_worker_and_under_200_mb(self, predictor):
        print(f"the predictor uses {predictor.initial_megabytes:.0f} MB")
        assert not predictor.initial_worker_pids
        assert predictor.initial_megabytes < 200

    def test_invalid_covariance_is_published_as_nan(self, predictor):
        message = create_moving_tracks_message(5.0, 4, epoch=2)
        for point, variance in zip(message.points, (np.nan, np.inf, -1.0), strict=False):
            point.pixel_variance = variance
            point.covariance[8] = variance
        predictor.harness.publish("tracks", message)
        predictor.harness.wait_until(lambda: len(predictor.predictions[-1].points) == 4)
        points = predictor.predictions[-1].points
        variances = np.array([[point.pixel_variance, *point.covariance] for point in points])
        assert np.isnan(variances[:3]).all()
        assert np.isfinite(variances[3]).all()
        assert [point.position.z for point in points] == pytest.approx([0.07] * 4)

    def test_forecast_loads_torch_only_in_worker(self, predictor):
        assert request_forecast(predictor.harness).pixels
        assert not find_large_libraries(predictor.process.pid)
        assert "torch" in find_large_libraries(*find_worker_pids(predictor.process))

    def test_forecast_size_defaults_to_image_size(self, predictor):
        harness = predictor.harness
        images = [to_image_message(np.zeros((48, 64, 3), np.uint8), Header())]
        pixels = request_forecast(harness, images=images).pixels
        assert len(pixels) == 3
        assert pixels == request_forecast(harness, image_width=64, image_height=48).pixels
        assert pixels != request_forecast(harness, images=images, image_width=1920, image_height=1080).pixels

    def test_forecast_with_height_but_no_width_is_rejected(self, predictor):
        assert "width" in request_forecast(predictor.harness, image_height=48).reason


def test_forecast_worker_restarts_and_exits_with_node(harness):
    process = harness.start_node("predictor", forecaster="hold")
    for killed_process in ("worker", "node"):
        assert harness.call_service(Forecast, "forecast", history=[Point(x=3.0)], steps=1).pixels == [Point(x=3.0)]
        (worker_pid,) = find_worker_pids(process)
        assert "torch" not in find_large_libraries(worker_pid)
        os.kill(worker_pid if killed_process == "worker" else process.pid, signal.SIGKILL)
        harness.wait_until(lambda pid=worker_pid: has_exited(pid))
    process.wait()


def test_unknown_forecaster_is_rejected_at_startup(harness):
    assert harness.start_node("predictor", forecaster="nonsense").wait(60) == 1
    assert re.search("forecaster.* 'nonsense'", harness.log)


def test_sim_clock_slightly_behind_images_is_not_a_clock_mismatch(harness):
    predictions = harness.record_topic(TrackedPoints, "predicted")
    harness.start_node("predictor", use_sim_time="true")
    harness.wait_until(lambda: predictions)
    clock_publisher = harness.get_publisher(Clock, "/clock")

    def set_clock(nanoseconds):
        def publish_and_check_clock():
            clock_publisher.publish(Clock(clock=from_nanoseconds(nanoseconds)))
            return to_nanoseconds(predictions[-1].latency.published) == nanoseconds

        harness.wait_until(publish_and_check_clock)

    set_clock(4_990_000_000)
    harness.publish("tracks", create_moving_tracks_message(5.0))
    harness.wait_until(lambda: sum(bool(message.points) for message in predictions) > 5)
    set_clock(5_015_000_000)
    stamps = [to_nanoseconds(message.header.stamp) for message in predictions if message.points]
    assert [stamp for stamp, _ in itertools.groupby(stamps)] == [5_000_000_000, 5_015_000_000]
