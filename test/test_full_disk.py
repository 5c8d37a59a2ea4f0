"""Every writer reports a full disk in one line, and leaves earlier results intact."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SWEEP = Path(__file__).with_name("full_disk_sweep.py")
COMMANDS = ["track", "forecast", "plot", "evaluate", "mcap", "sqlite3", "surgwmbench", "weights"]


@pytest.fixture(scope="module")
def attempts(tmp_path_factory):
    """Run the sweep in a private mount namespace, where it may mount a small tmpfs."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        pytest.skip("user namespaces are not available")
    directory = tmp_path_factory.mktemp("full_disk")
    subprocess.run(["unshare", "-rm", sys.executable, SWEEP, *COMMANDS], cwd=directory, check=True)
    return json.loads((directory / "attempts.json").read_text())


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_is_reported_in_one_line(command, attempts):
    errors = [attempt["error"] for attempt in attempts[command] if attempt["status"]]
    assert errors
    for error in errors:
        assert len(error.splitlines()) == 1, error
        assert "free space" in error


@pytest.mark.parametrize("command", COMMANDS)
def test_full_disk_leaves_earlier_results_intact(command, attempts):
    for attempt in attempts[command]:
        assert attempt["is_intact"], attempt


def test_track_keeps_complete_rows(attempts):
    tables = [attempt["partial_table"] for attempt in attempts["track"] if attempt["status"]]
    assert all(table.endswith("\n") for table in tables if table)
    assert max(table.count("\n") for table in tables) == 1 + 4 * 20  # the header, and 20 points on 4 frames
