import importlib
import os
import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import rclpy
from ament_index_python import get_package_share_directory
from harness import Harness

IS_REAL_ROS = os.environ.get("STIR_TEST_ROS") == "real"
SKIPPABLE_TESTS = {"test_large_frames_from_a_best_effort_camera_arrive"}


def pytest_configure(config):
    config.addinivalue_line("markers", "real_time: runs at a camera's frame rate, and so must not run in parallel")


def find_stubs():
    """Yield the names of the ROS components that are stubbed in this environment."""
    for name in ("launch", "launch_ros", "sensor_msgs_py", "tf2_ros"):
        if "stubs" in Path(importlib.import_module(name).__file__).parts:
            yield name
    for name in ("crtk_msgs", "tf2_msgs"):
        if "test stub" in Path(get_package_share_directory(name), "package.xml").read_text().lower():
            yield name
    if not shutil.which("ros2"):
        yield "ros2"


@pytest.fixture(scope="session", autouse=True)
def ros():
    if IS_REAL_ROS and (stub_names := list(find_stubs())):
        pytest.exit(f"real ROS is required, but these are stubs: {', '.join(stub_names)}", 1)
    # Some topics, such as /tf and clicks, have no namespace, so every xdist worker needs a separate domain.
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        os.environ["ROS_DOMAIN_ID"] = str(int(os.environ["ROS_DOMAIN_ID"]) + int(worker.removeprefix("gw")))
    rclpy.init(args=[])
    yield
    rclpy.shutdown()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    """On real ROS, a run must not pass by skipping."""
    report = (yield).get_result()
    if IS_REAL_ROS and report.skipped and not hasattr(report, "wasxfail") and item.name not in SKIPPABLE_TESTS:
        report.outcome = "failed"
        report.longrepr = f"skipped on real ROS: {report.longrepr[-1]}"


@pytest.fixture
def harness(tmp_path) -> Harness:
    harness = Harness(tmp_path)
    yield harness
    harness.close()


@pytest.fixture(scope="module")
def get_shared_tracker(tmp_path_factory):
    """Return a function that gives a harness with a freshly reset tracker node, started once per module and arguments.

    The node keeps its calibration and its frame counters between tests.
    """
    rigs = {}
    with ExitStack() as stack:

        def get_harness(**parameters) -> Harness:
            key = tuple(sorted(parameters.items()))
            if key in rigs:
                rigs[key].reset_tracker()
                return rigs[key]
            shared_harness = stack.enter_context(closing(Harness(tmp_path_factory.mktemp("tracker"))))
            shared_harness.start_tracker(**parameters)
            rigs[key] = shared_harness
            return shared_harness

        yield get_harness


@pytest.fixture
def tether_harness(get_shared_tracker) -> Harness:
    return get_shared_tracker()


@pytest.fixture
def control_harness(get_shared_tracker) -> Harness:
    return get_shared_tracker(tracker="control")
