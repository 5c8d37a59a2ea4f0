"""Writes a dataset's clips as bags or in SurgWMBench's layout, or a bag's tracks as CSV."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_setting_flags, read_settings
from stir_tracking.errors import StirError
from stir_tracking.settings import EvaluationSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", type=Path, metavar="ROOT", help="A dataset, as for stir evaluate. For csv, a bag.")
    parser.add_argument(
        "--to", choices=["mcap", "sqlite3", "surgwmbench", "csv"], default="mcap", help="Default: mcap."
    )
    parser.add_argument("--topic", help="For csv: the tracks topic, if the bag has several.")
    parser.add_argument(
        "--png", action="store_true", help="Store images as PNG: smaller, but slower to write and read."
    )
    add_output_flag(parser)
    add_setting_flags(parser, EvaluationSettings, only=["split", "dense"])


def run(options: argparse.Namespace) -> None:
    if options.to == "csv":
        _convert_tracks(options)
    elif options.topic:
        raise StirError("--topic selects the tracks to write as CSV: add --to csv")
    else:
        _convert_dataset(options)


def _convert_tracks(options: argparse.Namespace) -> None:
    from stir_tracking.pipeline.bag_conversion import convert_bag_to_table

    summary = convert_bag_to_table(options.root, options.topic, options.out)
    contents = f"{summary['points']} points in {summary['frames']} messages on {summary['topic']}"
    print(f"Wrote {contents} to {options.out / 'tracks.csv'}")


def _convert_dataset(options: argparse.Namespace) -> None:
    from stir_tracking.datasets.conversion import convert_to_bags, convert_to_surgwmbench
    from stir_tracking.datasets.dataset import open_dataset

    dataset = open_dataset(options.root, read_settings(options, EvaluationSettings))
    if options.to == "surgwmbench":
        print(f"Wrote {convert_to_surgwmbench(dataset, options.out)} trajectories to {options.out}")
    else:
        print(f"Wrote {convert_to_bags(dataset, options.out, options.to, options.png)} bags to {options.out}")
