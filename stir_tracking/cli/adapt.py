"""Fine-tunes tether's matcher on your own unlabelled video, and validates the result."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_schedule_flags, add_setting_flags, read_settings
from stir_tracking.settings import TrackerSettings

DEFAULT_STEPS = 500
DEFAULT_RATE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "videos", type=Path, nargs="+", metavar="VIDEO", help="Videos or image directories of one camera."
    )
    add_schedule_flags(parser, f"Default: {DEFAULT_STEPS}.")
    add_setting_flags(parser, TrackerSettings, only=["device", "width", "weights"])
    add_output_flag(parser)


def run(options: argparse.Namespace) -> None:
    from stir_tracking.training.adaptation import adapt_matcher
    from stir_tracking.training.loop import Schedule, remove_checkpoints
    from stir_tracking.utils.output_directory import stage_outputs

    schedule = Schedule(options.steps or DEFAULT_STEPS, options.rate or DEFAULT_RATE, options.seed, weight_decay=0.0)
    path = options.out / "matcher.pt"
    checkpoint = path.with_suffix(".checkpoint")  # outside the staging directory, so that it survives a kill
    with stage_outputs(
        options.out, "adapt", [path.name, "adapt.json"], [*options.videos, Path(options.weights)]
    ) as staging:
        report = adapt_matcher(
            options.videos, read_settings(options, TrackerSettings), schedule, staging / path.name, checkpoint
        )
    remove_checkpoints(checkpoint)
    print(
        "On held-out clips, {returned_after:.1f}% of points pass the forward-backward check, against "
        "{returned_before:.1f}% before (standard error {standard_error:.1f}).".format(**report)
    )
    print(f"Use it with --weights {path}" if report["better"] else f"{path} is no better: keep the weights you have.")
