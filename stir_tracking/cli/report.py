"""Merges the results of several runs on the same data into one report, without tracking again."""

import argparse
import warnings
from pathlib import Path

from stir_tracking.errors import StirWarning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    help_text = "A results.json, its directory, or a parent of such directories."
    parser.add_argument("results", type=Path, nargs="+", metavar="RESULTS", help=help_text)
    # The default differs from that of the other commands, whose results this would replace.
    parser.add_argument(
        "--out", type=Path, default="report", metavar="DIR", help="The output directory. Default: report."
    )


def run(options: argparse.Namespace) -> None:
    from stir_tracking.evaluation.merging import find_result_files, merge_runs
    from stir_tracking.evaluation.report.writer import PAGE_FILE, REPORT_FILES, TABLE_FILES, write_report
    from stir_tracking.evaluation.results import format_results_summary
    from stir_tracking.utils.output_directory import check_replaceable, stage_outputs

    files = find_result_files(options.results, options.out)
    merged = merge_runs(files)
    check_replaceable(options.out, TABLE_FILES)
    with stage_outputs(options.out, "report", REPORT_FILES, files) as staging_directory:
        write_report(merged.results, merged.failure_images, staging_directory, merged.warnings)
    for message in merged.warnings:
        warnings.warn(message, StirWarning, stacklevel=1)
    print(f"{format_results_summary(merged.results)}\n\nSee {options.out / PAGE_FILE}")
