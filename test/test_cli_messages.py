"""The command line replaces the parameter names in library messages with its own flags."""

import warnings

import pytest
from helpers import run_cli

from stir_tracking.cli.main import COMMANDS
from stir_tracking.errors import StirError, StirWarning


@pytest.mark.parametrize(
    ("arguments", "message", "expected"),
    [
        (["track", "clip"], "increase `max_points`", "increase --max-points"),
        (["track", "clip"], "add `grid`, or omit `points`", "add --grid, or omit --points"),
        (["track", "clip"], "choose another `output_directory`", "choose another --out"),
        (["evaluate", "clip"], "`tracker` is unknown", "--tracker is unknown"),
        (["train", "matcher"], "`device` is unknown", "--device is unknown"),
        (["track", "clip"], "`input` is a positional argument", "`input` is a positional argument"),
        (["track", "clip"], "`jobs` belongs to another command", "`jobs` belongs to another command"),
        (["track", "clip"], "run `ros2 bag reindex` on max_points", "run `ros2 bag reindex` on max_points"),
    ],
)
def test_error_names_the_flags_of_the_running_command(arguments, message, expected, monkeypatch):
    def raise_error(_):
        raise StirError(message)

    monkeypatch.setattr(COMMANDS[arguments[0]], "run", raise_error)
    assert run_cli(*arguments).err == f"stir {arguments[0]}: {expected}\n"


def test_warning_names_the_flag(monkeypatch):
    monkeypatch.setattr(COMMANDS["track"], "run", lambda _: warnings.warn("set `slop`", StirWarning, stacklevel=1))
    assert run_cli("track", "clip").err == "stir track: set --slop\n"
