"""The installation methods agree with each other, and errors name missing dependencies."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_cli_error, run_cli
from packaging.specifiers import SpecifierSet

from stir_tracking.optional_dependencies import EXTRAS, make_missing_module_error

ROOT = Path(__file__).parents[1]
ROSDEP_NAMES = {"opencv-contrib-python-headless": "opencv", "pillow": "pil", "pyyaml": "yaml"}


@pytest.fixture
def setup_arguments(monkeypatch):
    arguments = {}
    monkeypatch.setattr("setuptools.setup", arguments.update)
    runpy.run_path(str(ROOT / "setup.py"))
    return arguments


def read_joined_lines(path):
    return path.read_text().replace("\\\n", "")


def get_requirement_name(requirement):
    return re.match(r"[\w-]+", requirement)[0]


def test_readme_ros_commands_install_every_dependency(setup_arguments):
    keys = re.findall(r"<exec_depend>(.*?)<", (ROOT / "package.xml").read_text())
    pip_arguments = shlex.split(
        re.search(r"pip install --user --upgrade (.*)", read_joined_lines(ROOT / "README.md"))[1]
    )
    for name in map(get_requirement_name, setup_arguments["install_requires"]):
        assert name in map(get_requirement_name, pip_arguments) or f"python3-{ROSDEP_NAMES.get(name, name)}" in keys, (
            name
        )
    assert {"setuptools<80", "packaging>=24.2"} <= set(pip_arguments)
    assert not [key for key in keys if re.fullmatch(r"python3-.+-pip", key)], "rosdep rejects them on Ubuntu 24.04"
    launched = {name for path in ROOT.glob("launch/*.py") for name in re.findall(r'package="(\w+)"', path.read_text())}
    assert launched <= {*keys, "stir_tracking"}


def test_error_hints_list_the_declared_extras(setup_arguments):
    declared = {
        name: set(requirements)
        for name, requirements in setup_arguments["extras_require"].items()
        if name not in ("test", "lint")
    }
    assert {name: set(modules.values()) for name, modules in EXTRAS.items()} == declared


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("distributed", "cluster", ["evaluate", "--tracker", "control", "--cluster", "127.0.0.1:1"]),
        ("skimage", "frames", ["evaluate", "--forecaster", "copy"]),
        ("kornia", "keypoints", ["evaluate", "--tracker", "sendd:aliked"]),
        ("flask", "view", ["view"]),
        ("diffusers", "world", ["train", "hierasurg", "--split", "test"]),
    ],
)
def test_missing_extra_error_gives_a_command_that_pins_numpy(
    module, extra, command, surgwmbench_root, tmp_path, monkeypatch
):
    class MissingModuleFinder:
        def find_spec(self, name, *_):
            if name == module:
                raise ModuleNotFoundError(name=name)

    monkeypatch.setattr(sys, "meta_path", [MissingModuleFinder(), *sys.meta_path])
    for name in [name for name in sys.modules if name.split(".")[0] == module or name.endswith(".hierasurg")]:
        monkeypatch.delitem(sys.modules, name)
    result = run_cli(*command, surgwmbench_root, "--out", tmp_path)
    assert_cli_error(result, f"`{extra}` extra", "pip install", EXTRAS[extra][module], f"numpy=={np.__version__}`")


@pytest.mark.parametrize(
    ("version", "expected"), [((3, 13), "ptlflow>=0.4.2"), ((3, 14), "supports Python up to 3.13")]
)
def test_extra_is_suggested_only_on_a_supported_python(version, expected, monkeypatch):
    monkeypatch.setattr(sys, "version_info", version)
    assert expected in str(make_missing_module_error("gmflow", ModuleNotFoundError(name="ptlflow")))


def plan_make_demo(directory, versions, **environment):
    """Runs `make --dry-run demo` with only these interpreters on PATH. `versions` maps each name to its version."""
    for name in ("Makefile", "setup.py", ".python-version"):
        shutil.copy(ROOT / name, directory)
    (directory / "bash").symlink_to(shutil.which("bash"))
    for name, version in versions.items():
        code = f"import sys; sys.version_info = {version}; exec(sys.argv[2])"
        (directory / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code])} "$@"\n')
        (directory / name).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", "demo"]
    environment["PATH"] = str(directory)
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("minor", range(11, 16))
def test_make_accepts_the_pythons_that_pip_accepts(minor, setup_arguments, tmp_path):
    is_accepted = plan_make_demo(tmp_path, {"python3": (3, minor, 1)}).returncode == 0
    assert is_accepted == (f"3.{minor}.1" in SpecifierSet(setup_arguments["python_requires"]))


@pytest.mark.parametrize(
    ("default_version", "environment", "expected"),
    [((3, 15), {}, "python3.14"), ((3, 12), {}, "python3.14"), ((3, 12), {"ROS_DISTRO": "jazzy"}, "python3")],
)
def test_make_prefers_the_project_version_unless_ros_is_sourced(default_version, environment, expected, tmp_path):
    result = plan_make_demo(tmp_path, {"python3": default_version, "python3.14": (3, 14)}, **environment)
    assert f"{expected} -m venv" in result.stdout


def test_make_reports_an_unsupported_python_in_one_line(tmp_path):
    (line,) = plan_make_demo(tmp_path, {"python3": (3, 15)}).stderr.splitlines()
    assert "install python3.14" in line


TRACK_WITH_IMPORT_GUARD = """
import os, sys

def require_telemetry_disabled(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

sys.addaudithook(require_telemetry_disabled)
import numpy, stir_tracking
stir_tracking.Tracker(device="cpu").update(numpy.zeros((64, 64, 3), "uint8"))
assert "onnxruntime" in sys.modules
"""


def test_onnx_runtime_starts_no_telemetry_outside_ci(tmp_path):
    """CI variables silence it too, so none is passed on. Its uploader would store a device id under HOME."""
    environment = {"HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", TRACK_WITH_IMPORT_GUARD], env=environment, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))
