"""Converts a run's tables to the JSON that the page displays and plots."""

import math
from collections import defaultdict
from collections.abc import Container
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.outputs.plots.quantities import MEASURED_CODE, compute_quantities
from stir_tracking.outputs.plots.run_data import find_frame_rows, read_run, stack_columns
from stir_tracking.outputs.plots.table_reader import NAME_INDEX
from stir_tracking.outputs.region_tables import read_regions
from stir_tracking.tracks import MEASURED, STATES
from stir_tracking.utils.text import read_json


class PageResult:
    """A run whose tracked items have keys: points/NAME, regions/NAME and pairs/NAME.

    The page matches keys to annotations by query frame and pixel, so a renamed item keeps its track.
    """

    def __init__(self, run_directory: Path) -> None:
        self._run = read_run(run_directory)
        self._summary = read_json(run_directory / "summary.json")
        self._outlines_by_frame: dict[int, dict[str, tuple[str, Array]]] = defaultdict(dict)
        for number, regions in read_regions(run_directory):
            for region in regions:
                outline = region.outline.astype(np.float32)
                self._outlines_by_frame[number][f"regions/{region.name}"] = (region.image_state, outline)
        self._point_keys = [f"points/{self._run.get_point_label(point)}" for point in self._run.points.names]
        # The page plots one component of one quantity at a time.
        self._components = [
            (quantity, component_index)
            for name, quantity in compute_quantities(self._run)
            if "paths" not in name
            for component_index in range(len(quantity.labels))
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the frame range, the query of each tracked item, and the plots that are available."""
        points = [
            {"key": f"points/{query['name']}", "frame": query["frame"], "at": [query["u"], query["v"]]}
            for query in self._summary["queries"]
        ]
        regions = [
            {"key": f"regions/{region['name']}", "frame": region["frame"], "corners": region["outline"]}
            for region in self._summary["regions"]
        ]
        distances = [
            {"key": f"pairs/{distance['name']}", "ends": [points[point_id]["key"] for point_id in distance["ids"]]}
            for distance in self._summary["distances"]
        ]
        plots = [
            {
                "title": _format_title(quantity.labels, component_index),
                "keys": [f"{quantity.category}/{series.name}" for series in quantity.series],
            }
            for quantity, component_index in self._components
        ]
        return {
            "first": int(self._run.time_axis.frames[0]),
            "last": int(self._run.time_axis.frames[-1]),
            "chosen": [*points, *regions, *distances],
            "quantities": plots,
        }

    def get_tracks(self, frame_number: int) -> dict[str, Any]:
        """Return, by key, a point's state, pixel and measured depth in metres, or a region's state and outline."""
        table = self._run.points
        rows = find_frame_rows(table, frame_number)
        point_indices = table.columns[NAME_INDEX][rows]
        states = STATES[table.columns["state"][rows]]
        pixels = stack_columns(table, "uv", rows)
        is_depth_measured = STATES[table.columns["state_3d"][rows]] == MEASURED
        depths = _to_json_numbers(np.where(is_depth_measured, table.columns["z"][rows], np.nan))
        tracks = {
            self._point_keys[point_index]: {"status": state, "at": _to_json_pixels(pixel), "depth": depth}
            for point_index, state, pixel, depth in zip(point_indices, states, pixels, depths, strict=True)
        }
        for key, (state, outline) in self._outlines_by_frame.get(frame_number, {}).items():
            tracks[key] = {"status": state, "corners": _to_json_pixels(outline)}
        return tracks

    def get_curves(self, plot_index: int, keys: Container[str]) -> list[dict[str, Any]]:
        """Return the time series of `keys` in one of the plots that `to_dict` lists."""
        if plot_index >= len(self._components):
            return []
        quantity, component_index = self._components[plot_index]
        return [
            {
                "key": key,
                "frames": self._run.time_axis.frames[series.span].tolist(),
                "values": _to_json_numbers(series.values[:, component_index]),
                "sigmas": _to_json_numbers(series.sigmas[:, component_index]),
                "measured": (series.states == MEASURED_CODE).tolist(),
            }
            for series in quantity.series
            if (key := f"{quantity.category}/{series.name}") in keys
        ]


def _format_title(axis_labels: tuple[str, ...], component_index: int) -> str:
    """A figure labels a subplot only "Change". Displayed alone, it needs the name of the quantity too."""
    quantity_name = axis_labels[0].partition(" (")[0]
    return " ".join(axis_labels[component_index].split()).replace("Change", f"{quantity_name}, change")


def _to_json_numbers(values: Array) -> list[float | None]:
    return [round(value, 6) if math.isfinite(value) else None for value in values.tolist()]


def _to_json_pixels(pixels: Array) -> Any:
    return pixels.astype(float).round(3).tolist() if np.isfinite(pixels).all() else None
