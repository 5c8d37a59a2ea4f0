"""Variants of a parameter file either give the canonical file's settings, or a one-line error that names the cause."""

import os
import sys
from pathlib import Path

import pytest
import rclpy

from stir_tracking.ros.base import node as base
from stir_tracking.settings import InputSettings, TrackerNodeSettings, TrackerSettings

DEFAULT_FILE = (Path(__file__).parents[2] / "config" / "tracker.yaml").read_text()
HEADER = "/**/tracker:\n  ros__parameters:\n"
CANONICAL = HEADER + "    timeout: 2.0\n    width: 256\n    mono: true\n    field: top\n"
EXPECTED_VALUES = {"timeout": 2.0, "width": 256, "mono": True, "field": "top"}


@pytest.fixture
def run_node(tmp_path, monkeypatch, capfd):
    """Return a function that runs a node with the tracker's parameters in-process, and gives (values, stderr lines)."""

    def run_node(text, *arguments):
        path = tmp_path / "my é.yaml"
        values = {}
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        arguments = arguments or ("--ros-args", "--params-file", "~/my é.yaml")
        monkeypatch.setattr(sys, "argv", ["tracker", *arguments, "--ros-args", "-r", "__ns:=/rig"])

        class ParameterNode(base.StirNode):
            def __init__(self):
                super().__init__("tracker")
                for settings_class in (TrackerSettings, InputSettings, TrackerNodeSettings):
                    values.update(vars(self.declare_settings(settings_class)))

            def run(self, spin_executor, shutdown):
                return 0

        status = base.spin_node(ParameterNode)
        error_lines = [line for line in capfd.readouterr().err.splitlines() if "[rcl" not in line]
        return None if status else {name: values[name] for name in EXPECTED_VALUES}, error_lines

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(base, "ShutdownFlag", lambda: None)
    monkeypatch.setattr(base.gc, "freeze", lambda: None)
    rclpy.shutdown()
    yield run_node
    rclpy.init(args=[])


EQUIVALENT_FILES = {
    "canonical": CANONICAL,
    "Notepad": ("# é\n" + CANONICAL).replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CANONICAL.replace("\n", "\r\n").encode("utf-16"),
    "2 for 2.0, and 256.0": CANONICAL.replace("2.0", "2").replace("256", "256.0"),
    "quotes": CANONICAL.replace("2.0", '"2.0"').replace("256", "'256'").replace("true", '"True"'),
    "capitals": CANONICAL.replace("true", "TRUE").replace("top", "Top"),
    "tabs that do not indent": CANONICAL.replace(": 2.0", ":\t2.0\t# seconds"),
    "every node": CANONICAL.replace("/**/tracker", "/**") + "    use_sim_time: false\n",
    "nested names": "rig:\n" + "".join(f"  {line}\n" for line in CANONICAL.replace("/**/", "").splitlines()),
    "other nodes and rigs": CANONICAL
    + "".join(f"{name}:\n  ros__parameters:\n    timeout: 9\n" for name in ("/**/predictor", "/other/tracker"))
    + "gscam:\n  ros__parameters:\n    camera_name: left\n",
}
INVALID_FILES = {
    "has no parameter timout. Did you mean timeout?": CANONICAL.replace("timeout", "timout"),
    "has no parameter Timeout. Did you mean timeout?": CANONICAL.replace("timeout", "Timeout").replace("/tracker", ""),
    "Did you mean side_by_side?": CANONICAL + "    side-by-side: true\n",
    "has no parameter input.slop. Did you mean slop?": CANONICAL + "    input:\n      slop: 0.01\n",
    "line 7: /rig/tracker has no parameter colour. It has calibration, ": CANONICAL + "    colour: red\n",
    "is for /tracker, but this node is /rig/tracker: write /**/tracker": CANONICAL.replace("/**/", ""),
    "is for /**/Tracker": CANONICAL.replace("tracker", "Tracker"),
    "is for /**/stir_tracking": CANONICAL.replace("tracker", "stir_tracking"),
    "line 3: indent with spaces": CANONICAL.replace("    ", "\t"),
    "line 3: expected a node's name": CANONICAL.replace("ros__", "ros_"),
    "line 1: expected a node's name": "timeout: 2.0\n",
    "line 7: expected a node's name": CANONICAL + "  slop: 0.01\n",
    "with a space after the colon": HEADER + "    timeout:2\n",
    "timeout is also set on line 4": DEFAULT_FILE.replace(HEADER, HEADER + "    timeout: 2.0\n"),
    "line 7: calibration has no value": CANONICAL + "    calibration:\n",
    "line 7: found unknown escape": CANONICAL + '    calibration: "C:\\data\\left.yaml"\n',
    "save it as UTF-8": ("# é\n" + CANONICAL).encode("cp1252"),
    "timeout is '2,5'": CANONICAL.replace("2.0", "2,5"),
    "width is 256.5": CANONICAL.replace("256", "256.5"),
    "frozen_after is false: it must be a number": CANONICAL + "    frozen_after: off\n",
    "save_folder was read as 2025, and must be text": CANONICAL + "    save_folder: 2025\n",
    "aliasing": CANONICAL + "    slop: &zero 0\n    offset: *zero\n",
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_file_gives_the_same_settings(run_node, name):
    assert run_node(EQUIVALENT_FILES[name]) == (EXPECTED_VALUES, [])


@pytest.mark.parametrize("expected_text", INVALID_FILES)
def test_invalid_file_gives_a_one_line_error(run_node, expected_text):
    values, (line,) = run_node(INVALID_FILES[expected_text])
    assert values is None
    assert expected_text in line


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (CANONICAL.replace("/tracker", "") + "    lead: 0.1\n", "no parameter lead, and ignores it"),
        (CANONICAL.replace("tracker", "predictor"), "contains no parameters for /rig/tracker"),
        (CANONICAL.replace("/tracker", "") + "tracker:\n  ros__parameters:\n    slop: 0.1\n", "slop is for /tracker"),
    ],
)
def test_parameter_that_may_be_for_another_node_gives_a_warning(run_node, text, expected_text):
    values, (line,) = run_node(text)
    assert values
    assert expected_text in line


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("--ros-args -p timout:=2", "Did you mean timeout?"),
        ("--ros-args -p traker:timeout:=2", "is for /traker"),
        ("--ros-args timeout:=2", "write --ros-args -p before it"),
        ("timeout:=2", "write --ros-args -p before it"),
        ("-p timeout:=2", "ROS would ignore -p"),
        ("--params-file my.yaml", "ROS would ignore --params-file"),
        ("--ros-args -p timeout=2", "timeout=2"),
        ("--ros-args --params-file absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_ineffective_arguments_give_a_one_line_error(run_node, arguments, expected_text):
    values, (line,) = run_node("", *arguments.split())
    assert values is None
    assert expected_text in line


def test_parameter_file_can_be_a_pipe(run_node):
    read_fd, write_fd = os.pipe()
    os.write(write_fd, CANONICAL.encode())
    os.close(write_fd)
    assert run_node("", "--ros-args", "--params-file", f"/dev/fd/{read_fd}") == (EXPECTED_VALUES, [])
    os.close(read_fd)


def test_misaddressed_file_is_reported_before_a_missing_required_parameter(harness, tmp_path):
    (tmp_path / "arm.yaml").write_text("follower:\n  ros__parameters:\n    arm: /PSM1\n")
    assert harness.start_node("follower", file=tmp_path / "arm.yaml").wait(60) == 1
    assert "write /**/follower" in harness.log
    assert len(harness.log.splitlines()) == 1


def test_launch_reports_a_missing_parameter_file(harness):
    harness.start_launch_file("dvrk.launch.py", rig=harness.namespace[1:], parameters="absent.yaml").wait(60)
    assert "cannot read the parameter file absent.yaml" in harness.log
