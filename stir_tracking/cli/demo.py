"""Tracks and scores a synthetic stereo scene. Needs no file, network, GPU or ROS."""

import argparse
from dataclasses import asdict
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_setting_flags, read_settings
from stir_tracking.settings import EvaluationSettings, TrackerSettings

SIZE = (1280, 1024)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scene", action="store_true", help="Only write the scene, for stir track: videos, a calibration, an outline."
    )
    add_output_flag(parser)
    add_setting_flags(parser, TrackerSettings, skip=["history"])


def run(options: argparse.Namespace) -> None:
    if options.scene:
        _write_scene(options)
    else:
        _track_scene(options)


def _write_scene(options: argparse.Namespace) -> None:
    from stir_tracking.datasets.synthetic import SCENE_FILES, write_scene
    from stir_tracking.sources.synthetic import SyntheticScene

    write_scene(SyntheticScene(SIZE), options.out)
    print(f"Wrote {', '.join(SCENE_FILES)} to {options.out}")


def _track_scene(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from stir_tracking.datasets.dataset import SYNTHETIC, Dataset
    from stir_tracking.datasets.synthetic import create_synthetic_entry
    from stir_tracking.evaluation.clip_result import TRACKERS, MethodKey
    from stir_tracking.evaluation.metric_definitions import format_score_table
    from stir_tracking.evaluation.report.writer import TABLE_FILES
    from stir_tracking.evaluation.results import RESULT_FILES, check_run_succeeded, describe_hardware, write_results
    from stir_tracking.evaluation.running.runner import create_evaluation_config, evaluate_entry
    from stir_tracking.frames import Frame
    from stir_tracking.outputs.video import open_overlay_writer
    from stir_tracking.tracks import Tracks
    from stir_tracking.utils.output_directory import check_replaceable, stage_outputs

    check_replaceable(options.out, TABLE_FILES)
    entry = create_synthetic_entry(0, SIZE)
    dataset = Dataset(SYNTHETIC, Path(SYNTHETIC), [entry])
    source = entry.open().open_source()
    methods = [MethodKey(TRACKERS, name) for name in dict.fromkeys([options.tracker, "control"])]
    config = create_evaluation_config(
        dataset, methods, read_settings(options, TrackerSettings), EvaluationSettings(), is_hardware_shared=False
    )
    with stage_outputs(options.out, "demo", (*RESULT_FILES, "overlay.mp4")) as staging_directory:
        with (
            open_overlay_writer(staging_directory / "overlay.mp4", source.rate, is_asynchronous=False) as write_overlay,
            tqdm(total=source.frame_count, unit="frame", disable=None) as progress_bar,
        ):

            def on_tracks(frame: Frame, tracks: Tracks) -> None:
                write_overlay(frame, tracks)
                progress_bar.update()

            clip_results = {entry.key: evaluate_entry(entry, methods, config, on_tracks)}
        hardware = describe_hardware(config.tracker.device)
        results = write_results(dataset, clip_results, methods, asdict(config.tracker), staging_directory, hardware)
    print(format_score_table(results))
    print(f"\nSee {options.out / 'overlay.mp4'} and {options.out / 'report.html'}")
    check_run_succeeded(results)
