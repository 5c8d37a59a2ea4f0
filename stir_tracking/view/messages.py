"""Formats text for the page. In a library message, each backticked parameter is replaced with the page's control."""

import os
from pathlib import Path

from stir_tracking.errors import replace_parameter_names
from stir_tracking.settings import InputSettings, TrackerSettings

_SETTING_NAMES = [name for group in (TrackerSettings, InputSettings) for name, _ in group.definitions()]
# A quoted description is the text of a control in index.html.
_PARAMETER_DESCRIPTIONS = {name: f"the {name} setting" for name in _SETTING_NAMES} | {
    "calibration": "a calibration",
    "distance": "distance",
    "end": "“to”",
    "fps": "“Frames per second”",
    "frame": "frame",
    "geometry": "whether the images are already rectified",
    "grid": "the grid size",
    "input": "“Track”",
    "left_topic": "“Left topic”",
    "output_directory": "output directory",
    "points": "points",
    "right": "“Right view”",
    "right_topic": "“Right topic”",
    "side_by_side": "“side by side”",
    "start": "“From frame”",
}


def format_page_message(message: str) -> str:
    """Return `message` with the page's names for parameters. Paths and other programs' flags are unchanged."""
    return replace_parameter_names(message, _PARAMETER_DESCRIPTIONS)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def to_valid_unicode(text: Path | str) -> str:
    """Replace the bytes of a file name that are not UTF-8 with U+FFFD."""
    return os.fsencode(text).decode(errors="replace")
