"""Scores a STIR prediction file, 2D or 3D, from any program."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, parse_positive_integer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictions", type=Path, metavar="PREDICTIONS")
    parser.add_argument(
        "labels", type=Path, metavar="LABELS", help="The end labels as JSON, or the dataset's directory."
    )
    parser.add_argument(
        "--queries",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="The start labels. In 3D, pass both the 2D and the 3D file. Default: those beside LABELS.",
    )
    parser.add_argument(
        "--size",
        type=parse_positive_integer,
        nargs=2,
        default=(1280, 1024),
        metavar=("WIDTH", "HEIGHT"),
        help="The image size for a file of labels. Default: STIR's 1280 1024.",
    )
    add_output_flag(parser)


def run(options: argparse.Namespace) -> None:
    from stir_tracking.datasets.stir_points import find_start_files
    from stir_tracking.evaluation.prediction_files import score_prediction_file
    from stir_tracking.evaluation.report.writer import REPORT_FILES, RESULTS_FILE
    from stir_tracking.evaluation.results import format_results_summary
    from stir_tracking.evaluation.summary import emit_failure_warnings, summarize_results
    from stir_tracking.utils.atomic_write import write_json
    from stir_tracking.utils.output_directory import stage_outputs

    start_files = [] if options.labels.is_dir() else find_start_files(options.labels, options.queries)
    input_paths = [options.predictions, options.labels, *start_files]
    with stage_outputs(options.out, "score", REPORT_FILES, input_paths) as staging_directory:
        format_name, clip_results, methods = score_prediction_file(
            options.predictions, options.labels, start_files, tuple(options.size)
        )
        settings = {
            "dataset": format_name,
            "predictions": options.predictions,
            "labels": options.labels,
            "queries": start_files,
        }
        results = summarize_results(clip_results, methods, settings)
        write_json(staging_directory / RESULTS_FILE, results)
    emit_failure_warnings(results)
    print(format_results_summary(results))
