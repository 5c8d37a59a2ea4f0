"""Trains a forecaster, tether's network or a world model. Run it again to resume an interrupted run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from stir_tracking.cli.flags import (
    add_image_size_flag,
    add_output_flag,
    add_schedule_flags,
    add_setting_flags,
    parse_positive_integer,
    read_settings,
)
from stir_tracking.forecasting.world_models.sizes import WORLD_MODELS
from stir_tracking.settings import EvaluationSettings, TrackerSettings

if TYPE_CHECKING:
    from stir_tracking.training.loop import Schedule

MATCHER_STEP_COUNT = 41_000
MATCHER_FINE_TUNING_STEP_COUNT = 6000
MATCHER_LEARNING_RATE = 1e-3
FORECASTER_STEP_COUNT = 8000
FORECASTER_LEARNING_RATE = 3e-3
FINE_TUNING_STEP_COUNT = 500
FINE_TUNING_LEARNING_RATE = 5e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(dest="model", required=True)
    forecaster = subparsers.add_parser("forecaster", help="On your tracks, or from scratch on procedural ones.")
    forecaster.add_argument("data", type=Path, nargs="?", metavar="DATA", help="A CSV of tracks, or SurgWMBench.")
    forecaster.set_defaults(train_model=_train_forecaster)
    add_schedule_flags(forecaster, f"Default: {FINE_TUNING_STEP_COUNT} with DATA, {FORECASTER_STEP_COUNT} without.")
    add_image_size_flag(forecaster)
    _add_window_arguments(forecaster)

    warp = subparsers.add_parser("warp", help="The network that forecasts warp's points, on procedural tracks.")
    warp.set_defaults(train_model=_train_warp)
    add_schedule_flags(warp, f"Default: {FORECASTER_STEP_COUNT}.")

    matcher = subparsers.add_parser("matcher", help="tether's network, on procedural video.")
    matcher.set_defaults(train_model=_train_matcher)
    matcher.add_argument("--weights", type=Path, metavar="FILE", help="The initial weights. Default: random.")
    matcher.add_argument(
        "--freeze-matcher",
        action="store_true",
        help="Train only the per-point network, from --weights or else from the shipped weights.",
    )
    matcher.add_argument(
        "--batch", type=parse_positive_integer, help="The number of scenes. Default: 48 on a GPU, 6 on a CPU."
    )
    add_schedule_flags(
        matcher, f"Default: {MATCHER_STEP_COUNT} from scratch, otherwise {MATCHER_FINE_TUNING_STEP_COUNT}."
    )
    add_setting_flags(matcher, TrackerSettings, only=["device"])

    for name, spec in WORLD_MODELS.items():
        model = subparsers.add_parser(name, help="A compact version of this SurgWMBench baseline, from scratch.")
        model.add_argument("data", type=Path, metavar="DATA", help="SurgWMBench's directory.")
        model.add_argument("--preset", choices=["small", "paper"], default="small", help="The size. Default: small.")
        model.add_argument("--video-only", action="store_true", help="Omit the trajectory head.")
        model.add_argument("--noise", type=float, default=0.01, help="On the input points. Default: 0.01 of the image.")
        mask_help = f"The probability of masking each input point. Default: {spec.mask_probability}."
        model.add_argument("--mask", type=float, default=spec.mask_probability, help=mask_help)
        model.set_defaults(train_model=_train_world_model)
        add_schedule_flags(model, "Default: the preset's.")
        add_setting_flags(model, TrackerSettings, only=["device"])
        _add_window_arguments(model)
    for subparser in subparsers.choices.values():
        add_output_flag(subparser)


def run(options: argparse.Namespace) -> None:
    from stir_tracking.training.loop import remove_checkpoints
    from stir_tracking.utils.output_directory import stage_outputs

    path = options.out / f"{options.model}.pt"
    checkpoint_path = path.with_suffix(".checkpoint")  # outside the staging directory, to survive an interruption
    with stage_outputs(options.out, "train", [path.name]) as staging_directory:
        losses = options.train_model(options, staging_directory / path.name, checkpoint_path)
        window = max(len(losses) // 10, 1)
        print(f"The loss went from {sum(losses[:window]) / window:.4g} to {sum(losses[-window:]) / window:.4g}.")
    remove_checkpoints(checkpoint_path)
    print(f"Use it with --{'weights' if options.model == 'matcher' else 'forecaster'} {path}")


def _add_window_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", default="train", help="The SurgWMBench manifest. Default: train.")
    parser.add_argument(
        "--interpolation",
        choices=["linear", "pchip", "akima", "cubic_spline"],
        help="Also train on windows over SurgWMBench's frames between the anchors.",
    )
    parser.add_argument(
        "--stride", type=parse_positive_integer, default=1, help="Rows between sliding windows. Default: 1."
    )


def _read_schedule(options: argparse.Namespace, default_steps: int, default_rate: float, **fields: float) -> "Schedule":
    from stir_tracking.training.loop import Schedule

    return Schedule(options.steps or default_steps, options.rate or default_rate, options.seed, **fields)


def _train_forecaster(options: argparse.Namespace, output_path: Path, checkpoint_path: Path) -> list[float]:
    from stir_tracking.training.forecaster import read_track_windows, train_history_mixer

    if options.data:
        windows = read_track_windows(options.data, options.size, options.split, options.interpolation, options.stride)
        schedule = _read_schedule(options, FINE_TUNING_STEP_COUNT, FINE_TUNING_LEARNING_RATE)
    else:
        windows = None
        schedule = _read_schedule(options, FORECASTER_STEP_COUNT, FORECASTER_LEARNING_RATE)
    return train_history_mixer(windows, schedule, output_path, checkpoint_path)


def _train_warp(options: argparse.Namespace, output_path: Path, checkpoint_path: Path) -> list[float]:
    from stir_tracking.training.forecaster import train_path_mixer

    schedule = _read_schedule(options, FORECASTER_STEP_COUNT, FORECASTER_LEARNING_RATE)
    return train_path_mixer(schedule, output_path, checkpoint_path)


def _train_matcher(options: argparse.Namespace, output_path: Path, checkpoint_path: Path) -> list[float]:
    from stir_tracking.tracking.tether.network import WEIGHTS_PATH
    from stir_tracking.training.tether import TetherTrainingConfig, train_tether
    from stir_tracking.utils.devices import choose_device

    initial_weights = options.weights or (WEIGHTS_PATH if options.freeze_matcher else None)
    step_count = MATCHER_FINE_TUNING_STEP_COUNT if initial_weights else MATCHER_STEP_COUNT
    schedule = _read_schedule(options, step_count, MATCHER_LEARNING_RATE, weight_decay=0.03)
    config = TetherTrainingConfig(initial_weights, options.freeze_matcher, options.batch)
    return train_tether(config, schedule, choose_device(options.device), output_path, checkpoint_path)


def _train_world_model(options: argparse.Namespace, output_path: Path, checkpoint_path: Path) -> list[float]:
    from stir_tracking.training.world_model import WorldModelConfig, read_video_windows, train_world_model
    from stir_tracking.utils.devices import choose_device

    sizes = getattr(WORLD_MODELS[options.model], options.preset)
    perturbation = read_settings(options, EvaluationSettings)  # validates the ranges of noise and mask
    config = WorldModelConfig(options.model, sizes, not options.video_only, perturbation.noise, perturbation.mask)
    schedule = _read_schedule(options, sizes.steps, sizes.rate)
    windows = read_video_windows(options.data, options.split, options.interpolation, options.stride)
    device = choose_device(options.device, needs_triton=False)
    return train_world_model(windows, config, schedule, device, output_path, checkpoint_path)
