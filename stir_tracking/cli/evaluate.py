"""Scores trackers and forecasters on STIR, SurgWMBench, labelled clips or bags, and writes the challenge's files."""

import argparse
from dataclasses import asdict
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_setting_flags, parse_positive_integer, read_settings
from stir_tracking.errors import StirError
from stir_tracking.settings import EvaluationSettings, TrackerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("root", type=Path, metavar="ROOT", help="The dataset as it was downloaded, or: synthetic.")
    for name, help_text in (("tracker", "Default: tether."), ("forecaster", "For SurgWMBench. Default: default.")):
        parser.add_argument(
            f"--{name}", dest=f"{name}s", action="append", default=[], metavar="NAME", help=f"Repeatable. {help_text}"
        )
    parser.add_argument(
        "--skip",
        type=parse_positive_integer,
        action="append",
        metavar="N",
        help="Track only every Nth frame. Repeatable.",
    )
    execution = parser.add_mutually_exclusive_group()
    execution.add_argument(
        "--jobs", type=parse_positive_integer, default=1, metavar="N", help="Number of worker processes."
    )
    execution.add_argument(
        "--cluster", metavar="ADDRESS", help="A Dask scheduler whose workers see ROOT at the same path."
    )
    add_output_flag(parser)
    add_setting_flags(parser, TrackerSettings, skip=["tracker", "history"])
    add_setting_flags(parser, EvaluationSettings)


def run(options: argparse.Namespace) -> None:
    from stir_tracking.datasets.dataset import has_anchors, open_dataset
    from stir_tracking.evaluation.clip_result import CONTROL, FORECASTERS, HOLD, TRACKERS, MethodKey
    from stir_tracking.evaluation.report.writer import TABLE_FILES
    from stir_tracking.evaluation.results import (
        RESULT_FILES,
        check_run_succeeded,
        describe_hardware,
        format_results_summary,
        write_results,
    )
    from stir_tracking.evaluation.running.runner import create_evaluation_config, evaluate_dataset
    from stir_tracking.utils.output_directory import check_replaceable, stage_outputs

    settings = read_settings(options, EvaluationSettings)
    dataset = open_dataset(options.root, settings)
    is_surgwmbench = has_anchors(dataset)
    if options.forecasters and not is_surgwmbench:
        raise StirError(
            "forecasters are scored on SurgWMBench: `stir convert --to surgwmbench` creates it from labelled clips"
        )
    trackers = options.trackers
    forecasters = options.forecasters
    if not trackers and not forecasters:
        trackers = ["tether"]
        forecasters = ["default", "constant_velocity"]
    methods = [MethodKey(TRACKERS, name, stride) for name in trackers for stride in options.skip or [1]]
    if trackers:
        methods.append(CONTROL)
    if is_surgwmbench:
        methods += [*(MethodKey(FORECASTERS, name) for name in forecasters), HOLD]
    methods = list(dict.fromkeys(methods))

    is_shared = options.jobs > 1 or bool(options.cluster)
    check_replaceable(options.out, TABLE_FILES)
    with stage_outputs(options.out, "evaluate", RESULT_FILES) as staging_directory:
        config = create_evaluation_config(
            dataset, methods, read_settings(options, TrackerSettings), settings, is_shared
        )
        clip_results = evaluate_dataset(dataset, methods, config, options.out, options.jobs, options.cluster)
        recorded_settings = asdict(config.tracker) | asdict(settings) | {"tracker": trackers, "shared": is_shared}
        hardware = "a cluster's workers" if options.cluster else describe_hardware(config.tracker.device)
        if is_shared:
            hardware += ", shared between jobs"
        results = write_results(dataset, clip_results, methods, recorded_settings, staging_directory, hardware)
        method_results = [result for by_method in clip_results.values() for result in by_method.values()]
        if not any(result.sums for result in method_results):
            raise StirError(f"no clip of {options.root} could be read")
    print(format_results_summary(results), end="\n\n")
    if is_shared:
        print("Latency was measured while jobs shared the hardware.")
    if any(result.predictions for result in method_results):
        caveat = ", but failed clips are misses there, or absent" if results["failures"] else ""
        print(f"The challenge's prediction files are in {options.out}{caveat}.")
    print(f"See {options.out / 'report.html'}")
    check_run_succeeded(results)
