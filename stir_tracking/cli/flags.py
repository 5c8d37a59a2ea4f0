"""Flags that several commands share, and the conversion between settings and flags."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stir_tracking.settings import InputSettings, Settings

if TYPE_CHECKING:
    from stir_tracking.sources.source import SourceConfig


def add_setting_flags(
    parser: argparse.ArgumentParser, group: type[Settings], skip: Collection[str] = (), only: Collection[str] = ()
) -> None:
    """Add a flag for each setting of `group`, except those in `skip`. A non-empty `only` selects the settings."""
    for name, setting in group.definitions():
        if name in skip or (only and name not in only):
            continue
        flag = f"--{name.replace('_', '-')}"
        value_type = type(setting.default)
        if value_type is bool:
            parser.add_argument(flag, action="store_true", help=setting.description)
        else:
            help_text = f"{setting.description} Default: {setting.default}."
            parser.add_argument(
                flag, type=value_type, default=setting.default, choices=setting.choices or None, help=help_text
            )


def add_output_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR", help="Output directory. Default: out.")


def read_settings[Group: Settings](options: argparse.Namespace, group: type[Group], **overrides: Any) -> Group:
    """Return `group` from the parsed flags. A setting without a flag has its default."""
    values = {name: getattr(options, name) for name, _ in group.definitions() if name in options}
    return group(**values | overrides)


def add_source_flags(parser: argparse.ArgumentParser, required: bool = True) -> None:
    help_text = "The left camera's video or image directory, or a bag."
    parser.add_argument("input", type=Path, nargs=None if required else "?", metavar="INPUT", help=help_text)
    parser.add_argument("--right", type=Path, metavar="VIDEO", help="The right camera's video or image directory.")
    parser.add_argument(
        "--calibration", type=Path, nargs="+", metavar="FILE", help="calib.json, OpenCV YAML, or left.yaml right.yaml."
    )
    parser.add_argument("--left-topic", help="The left image topic, in a bag with several image topics.")
    parser.add_argument(
        "--right-topic", help="The right image topic. Default: the left topic, with left replaced by right."
    )
    parser.add_argument("--fps", type=float, help="Frame rate. Default: the video's, or 25 for an image directory.")
    add_setting_flags(parser, InputSettings)


def read_source(options: argparse.Namespace) -> "SourceConfig":
    from stir_tracking.sources.source import SourceConfig

    return SourceConfig(
        options.input,
        options.right,
        tuple(options.calibration or ()),
        options.left_topic,
        options.right_topic,
        options.fps,
        read_settings(options, InputSettings),
    )


def parse_positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_image_size_flag(parser: argparse.ArgumentParser) -> None:
    help_text = "Image size of the tracks, which sets the scale of noise against motion. Default: from summary.json."
    parser.add_argument("--size", type=parse_positive_integer, nargs=2, metavar=("WIDTH", "HEIGHT"), help=help_text)


def add_schedule_flags(parser: argparse.ArgumentParser, steps_help: str) -> None:
    parser.add_argument("--steps", type=parse_positive_integer, help=steps_help)
    parser.add_argument("--rate", type=_parse_learning_rate, help="The peak learning rate. Default: the model's.")
    parser.add_argument("--seed", type=lambda text: int(text) % 2**32, default=0, help="Default: 0.")


def _parse_learning_rate(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)
