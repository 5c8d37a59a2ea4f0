"""Run directories with exact ground truth, written by the product's own writers."""

import csv
import json
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from helpers import write_images

from stir_tracking.outputs.region_tables import region_tables
from stir_tracking.outputs.table import TRACK_COLUMNS, format_track_rows
from stir_tracking.regions import Pair, Region
from stir_tracking.tracks import LOST, MEASURED, PREDICTED, Tracks

SIZE = (321, 241)
CENTRE = (160, 120)
FOCAL_LENGTH = 300.0
DEPTH = 0.06
SIGMA = 1e-4
SQUARE = [[100, 70], [220, 70], [220, 170], [100, 170]]
GREY = 120


def build_tracks(initial_pixels, frame_number, states, has_3d):
    """Return points on a plane that stretches along x by 1% per frame, about the image centre."""
    offsets = (np.asarray(initial_pixels, float) - CENTRE) * (1 + 0.01 * frame_number, 1)
    point_count = len(offsets)
    states = np.full(point_count, states, object)
    scale_3d = 1.0 if has_3d else np.nan
    return replace(
        Tracks.empty(0),
        stamp=frame_number / 25,
        image_size=SIZE,
        ids=np.arange(point_count),
        pixels=np.add(offsets, CENTRE),
        pixel_variances=np.full(point_count, 0.25),
        states=states,
        positions=scale_3d * np.column_stack([offsets * DEPTH / FOCAL_LENGTH, np.full(point_count, DEPTH)]),
        covariances=scale_3d * np.tile(np.diag([1, 1, 9]) * SIGMA**2, (point_count, 1, 1)),
        states_3d=states if has_3d else np.full(point_count, LOST, object),
    )


def write_run(
    directory, points=((60, 200), (260, 200)), region_names=(), frames=range(21), has_3d=True, hidden_width=0
):
    """Point 1 is predicted on frames 5 to 8, and lost on 9 to 11.

    After frame 0, a region's seeds in the first `hidden_width` columns are hidden. A run with regions also has a pair.
    """
    directory.mkdir(parents=True)
    regions = [Region(name, SQUARE, SIZE) for name in region_names]
    for region in regions:
        region.begin(build_tracks(region.seeds, 0, MEASURED, has_3d), range(len(region.seeds)))
    with region_tables(directory) as write_measurements, (directory / "tracks.csv").open("wb") as table:
        table.write(f"{TRACK_COLUMNS}\n".encode())
        for frame_number in frames:
            states = [MEASURED] * len(points)
            if 5 <= frame_number <= 11:
                states[1] = PREDICTED if frame_number <= 8 else LOST
            tracks = build_tracks(points, frame_number, states, has_3d)
            table.write(format_track_rows(frame_number, tracks))
            measurements = []
            for region in regions:
                seed_states = np.where((region.seeds[:, 0] < hidden_width) & (frame_number > 0), PREDICTED, MEASURED)
                measurements.append(region.measure(build_tracks(region.seeds, frame_number, seed_states, has_3d)))
            write_measurements(frame_number, measurements, [Pair("gap", 0, 1).measure(tracks)] if regions else [])
    return directory


def add_input_images(run_directory, image_count=21):
    """Write grey images, and a summary that refers to them and names point 0 apex."""
    images = [np.full((*SIZE[::-1], 3), GREY, np.uint8)] * image_count
    input_directory = write_images(run_directory.with_name("input"), images)
    summary = {"source": {"input": str(input_directory)}, "image_size": SIZE, "queries": [{"id": 0, "name": "apex"}]}
    (run_directory / "summary.json").write_text(json.dumps(summary))
    return input_directory


def rewrite_tables(directory, edit_cell=str, edit_rows=list, preamble="", encoding="utf-8", **dialect):
    """Save every table again, as a spreadsheet might."""
    for path in directory.glob("*.csv"):
        with path.open(encoding="utf-8") as file:
            rows = list(csv.reader(file))
        with path.open("w", newline="", encoding=encoding) as file:
            file.write(preamble)
            csv.writer(file, **dialect).writerows([map(edit_cell, row) for row in edit_rows(rows)])


@contextmanager
def capture_figures():
    """Yield a dictionary that receives the figures by name. Their files stay empty, because rendering is slow."""
    figures = {}

    def store_figure(figure, directory, name):
        figures[name] = figure
        (directory / f"{name}.png").touch()

    with patch("stir_tracking.outputs.plots.plotting.save_figure", store_figure):
        yield figures
