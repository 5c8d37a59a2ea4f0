"""Extrapolates each track in a table by a number of its own steps."""

import argparse
import csv
import warnings
from pathlib import Path

from stir_tracking.cli.flags import add_image_size_flag, add_output_flag, add_setting_flags, parse_positive_integer
from stir_tracking.errors import StirError, StirWarning
from stir_tracking.settings import ForecastSettings

TABLE_NAME = "forecast.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tracks", type=Path, metavar="TRACKS.csv", help="With the columns id, frame, u and v.")
    parser.add_argument(
        "--horizon", type=parse_positive_integer, required=True, metavar="N", help="Steps to add to each track."
    )
    parser.add_argument("--variance", action="store_true", help="Add a column with the variance per axis.")
    add_setting_flags(parser, ForecastSettings)
    add_image_size_flag(parser)
    add_output_flag(parser)


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from stir_tracking.forecasting.catalogue import make_forecaster
    from stir_tracking.forecasting.forecasters import DEFAULT_SIZE, warn_default_size
    from stir_tracking.sources.track_table import read_histories, read_image_size
    from stir_tracking.utils.output_directory import stage_outputs
    from stir_tracking.utils.text import escape_cell

    histories = read_histories(options.tracks)
    forecaster = make_forecaster(options.forecaster)
    known_ids = [point_id for point_id, history in histories.items() if np.isfinite(history.pixels).all(1).any()]
    if not known_ids:
        raise StirError(f"{options.tracks} has no row with a known u and v")
    if skipped_ids := set(histories).difference(known_ids):
        id_list = ", ".join(point_id for point_id in histories if point_id in skipped_ids)
        warnings.warn(f"no forecast for the ids {id_list}: they have no known point", StirWarning, stacklevel=1)
    size = tuple(options.size) if options.size else read_image_size(options.tracks)
    forecasts = {
        point_id: forecaster.forecast(histories[point_id].pixels, options.horizon, size or DEFAULT_SIZE)
        for point_id in known_ids
    }
    if size is None and forecaster.uses_size:
        warn_default_size()  # once for all tracks

    with (
        stage_outputs(options.out, "forecast", [TABLE_NAME], [options.tracks]) as staging_directory,
        (staging_directory / TABLE_NAME).open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        column_count = 5 if options.variance else 4
        writer.writerow(["id", "frame", "u", "v", "variance"][:column_count])
        for point_id, forecast in forecasts.items():
            _, last_frame, frames_per_step = histories[point_id]
            id_cell = escape_cell(point_id)
            for step, ((u, v), variance) in enumerate(zip(forecast.pixels, forecast.variances, strict=True), 1):
                row = [id_cell, last_frame + step * frames_per_step, f"{u:.3f}", f"{v:.3f}", f"{variance:.6g}"]
                writer.writerow(row[:column_count])
    print(f"Continued {len(forecasts)} tracks by {options.horizon} steps: see {options.out / TABLE_NAME}")
