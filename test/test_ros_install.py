"""The Dockerfile and the workflow run the README's commands."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PROGRAMS = ("sudo", "rosdep", "python3", "colcon")


def run_dockerfile_step(directory, failing_program=""):
    """Run the first RUN instruction with stubs that log their calls. Return the exit status and the log."""
    (directory / "src").mkdir()
    (directory / "src" / "stir_tracking").symlink_to(ROOT)
    (directory / "install").mkdir()
    (directory / "install" / "setup.bash").touch()
    for name in PROGRAMS:
        (directory / name).write_text(f'#!/bin/sh\necho {name} "$@" >>calls\nexit {int(name == failing_program)}\n')
        (directory / name).chmod(0o755)
    command = re.search(r"^RUN (.*?) \\$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    command = f"PATH={directory}:$PATH; {command.replace('/ros_entrypoint.sh', '')}"
    status = subprocess.run(["sh", "-c", command], cwd=directory).returncode
    return status, (directory / "calls").read_text()


def test_dockerfile_runs_the_readme_commands(tmp_path):
    status, calls = run_dockerfile_step(tmp_path)
    steps = ("apt-get update", "rosdep update", "rosdep install", "pip install --user --upgrade torch", "colcon build")
    assert status == 0
    assert re.search(".*".join(steps), calls, re.DOTALL)
    assert (tmp_path / "src" / "stir_msgs" / "package.xml").is_file()


@pytest.mark.parametrize("program", PROGRAMS)
def test_failing_command_stops_the_build(tmp_path, program):
    status, calls = run_dockerfile_step(tmp_path, program)
    assert status != 0
    assert calls.splitlines()[-1].startswith(program)


def test_workflow_tests_the_image_on_each_ros_release():
    job = yaml.safe_load((ROOT / ".github" / "workflows" / "test.yml").read_text())["jobs"]["ros"]
    build, run = (step["run"] for step in job["steps"][-2:])
    assert job["strategy"]["matrix"]["distro"] == ["jazzy", "kilted", "lyrical"]
    assert "--build-arg DISTRO --target test" in build
    assert run.split()[-1] == re.search(r"--tag (\S+)", build)[1]
    stages = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    assert stages[1].startswith("ros:${DISTRO} ")
    assert ".ci/test_on_ros" in stages[2].partition("AS test")[2]
