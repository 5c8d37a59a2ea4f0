"""Generates missing STIR masks from the infrared images. Inspect them: glare can be mistaken for dye."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import parse_positive_integer
from stir_tracking.errors import StirError
from stir_tracking.settings import EvaluationSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "root", type=Path, metavar="ROOT", help="A dataset in STIR's layout. Masks are written into it."
    )
    parser.add_argument(
        "--threshold",
        type=parse_positive_integer,
        default=14,
        help="The minimum excess of green over red in dye. Default: 14.",
    )


def run(options: argparse.Namespace) -> None:
    from stir_tracking.datasets.dataset import STIR, is_incomplete, open_dataset
    from stir_tracking.datasets.stir import write_missing_masks
    from stir_tracking.utils.atomic_write import report_full_disk
    from stir_tracking.utils.output_directory import lock_output_directory

    dataset = open_dataset(options.root, EvaluationSettings())
    if dataset.format_name != STIR:
        raise StirError(f"{options.root} contains {dataset.format_name}, which have no infrared images")
    with report_full_disk(options.root), lock_output_directory(options.root):
        entries = [entry for entry in dataset.entries if not is_incomplete(entry)]
        print(f"Wrote {sum(write_missing_masks(entry, options.threshold) for entry in entries)} masks")
