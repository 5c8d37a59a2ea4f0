"""Redraws the overlay from a run's tables: as a video, or one frame as a figure."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from tqdm import tqdm

from stir_tracking.errors import StirWarning
from stir_tracking.frames import Array, rescale_pixels
from stir_tracking.outputs.overlay import STATE_COLOURS, OverlayOutline, TrailBuffer, draw_outlines, draw_tracks
from stir_tracking.outputs.plots.input_frames import InputFrameReader
from stir_tracking.outputs.plots.run_data import RunData, find_frame_rows, stack_columns
from stir_tracking.outputs.plots.strain_map import COLOUR_MAP, StrainMap
from stir_tracking.outputs.plots.style import MAX_NAMED_SERIES, SMALL_FONT_SIZE, LegendEntry, add_legend
from stir_tracking.outputs.plots.table_reader import NAME_INDEX
from stir_tracking.outputs.video import open_h264_writer
from stir_tracking.regions import RegionMeasurement
from stir_tracking.tracks import MEASURED, STATES, Tracks

MAX_TRAIL_FRAMES = 500
MIN_PRINT_SIZE = 1280  # pixels; a smaller image is enlarged before the figure's overlay is drawn


class OverlayRenderer:
    def __init__(
        self, run: RunData, reader: InputFrameReader, strain_map: StrainMap | None, trail_seconds: float
    ) -> None:
        self._run = run
        self._reader = reader
        self._strain_map = strain_map
        self._frame_numbers = np.unique(run.time_axis.frames)
        self._trail_length = min(round(trail_seconds * reader.rate), MAX_TRAIL_FRAMES) + 1
        self._reset(zoom=1)

    def plot_frame(self, frame_number: int, regions: Sequence[RegionMeasurement]) -> Figure | None:
        """Return one frame as a figure. If the input lacks that frame, warn and return None."""
        frame = dict(self._reader.read_frames([frame_number])).get(frame_number)
        if frame is None:
            cause = f"{self._reader.path} has no image for frame {frame_number}"
            warnings.warn(f"no overlay figure, because {cause}: select another `frame`", StirWarning, stacklevel=1)
            return None
        self._reset(zoom=math.ceil(MIN_PRINT_SIZE / max(frame.size)))
        canvas = self._render_frame(frame.left, frame_number, regions)
        height, width = canvas.shape[:2]
        inches = 4.6 * np.array([width, height]) / max(width, height)
        figure = Figure(tuple(np.maximum(inches, 0.5)))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(canvas)
        axes.set_axis_off()
        if strain_map := self._strain_map:
            mappable = ScalarMappable(Normalize(-100 * strain_map.limit, 100 * strain_map.limit), COLOUR_MAP)
            figure.colorbar(mappable, figure.add_axes((1.025, 0, 0.035, 1)), label=strain_map.label, extend="both")
        title = f"Frame {frame_number}"
        time_axis = self._run.time_axis
        if time_axis.has_stamps:
            title += f", {time_axis.times[time_axis.find_indices(np.array(frame_number))]:.2f} s"
        axes.set_title(title, loc="left", fontsize=SMALL_FONT_SIZE, pad=3)
        codes = np.unique(self._run.points.columns["state"][self._find_drawable_rows(frame_number)])
        if legend := [_build_legend_entry(state) for state in STATES[codes[::-1]]]:
            add_legend(figure, legend, (0, -0.01), len(legend))
        return figure

    def write_video(self, path: Path, progress: Callable[[int, int], None]) -> None:
        """Call `progress(completed_count, frame_count)` before each frame."""
        self._reset(zoom=1)
        frame_count = len(self._reader.frame_numbers)
        frames = self._reader.read_frames(self._reader.frame_numbers)
        region_frames = self._run.iterate_regions()
        region_frame_number = -1
        regions: list[RegionMeasurement] = []
        with (
            open_h264_writer(path, self._reader.rate) as append_image,
            tqdm(frames, total=frame_count, unit="frame", disable=None) as progress_bar,
        ):
            for index, (frame_number, frame) in enumerate(progress_bar):
                progress(index, frame_count)
                while region_frame_number < frame_number:
                    region_frame_number, regions = next(region_frames, (frame_number, []))
                has_regions = region_frame_number == frame_number
                canvas = self._render_frame(frame.left, frame_number, regions if has_regions else [])
                if self._strain_map:
                    self._strain_map.draw_colour_bar(canvas)
                append_image(canvas, frame.stamp)

    def _reset(self, zoom: int) -> None:
        self._zoom = zoom
        self._trails = TrailBuffer(self._trail_length)
        self._next_index = 0  # of the first of `_frame_numbers` that is not yet in the trails

    def _render_frame(self, image: Array, frame_number: int, regions: Sequence[RegionMeasurement]) -> Array:
        """`frame_number` must increase between calls, and may skip frames."""
        end_index = int(np.searchsorted(self._frame_numbers, frame_number, "right"))
        for trail_frame in self._frame_numbers[max(self._next_index, end_index - self._trail_length) : end_index]:
            self._trails.extend(self._build_tracks(trail_frame))
        self._next_index = end_index
        canvas = cv2.resize(image, None, fx=self._zoom, fy=self._zoom)
        regions = [replace(region, pixels=self._zoom_pixels(region.pixels)) for region in regions]
        if self._strain_map and regions:
            self._strain_map.draw_regions(canvas, regions)
        if len(tracks := self._build_tracks(frame_number)):
            canvas = draw_tracks(canvas, tracks, self._trails, self._get_labels(tracks))
        draw_outlines(canvas, [OverlayOutline(region.name, region.outline, region.image_state) for region in regions])
        return canvas

    def _zoom_pixels(self, pixels: Array) -> Array:
        return rescale_pixels(pixels, (1, 1), (self._zoom, self._zoom))

    def _get_labels(self, tracks: Tracks) -> list[str]:
        """Points are labelled only if the charts' legends name them too."""
        if len(tracks) > MAX_NAMED_SERIES:
            return []
        point_ids = [self._run.points.names[index] for index in tracks.ids]
        return [self._run.point_names.get(point_id) or point_id for point_id in point_ids]

    def _find_drawable_rows(self, frame_number: int) -> Array:
        rows = find_frame_rows(self._run.points, frame_number)
        return rows[np.isfinite(stack_columns(self._run.points, "uv", rows)).all(1)]

    def _build_tracks(self, frame_number: int) -> Tracks:
        """Return the fields that the overlay uses. The ids are indices of the table's names."""
        table = self._run.points
        rows = self._find_drawable_rows(frame_number)
        return replace(
            Tracks.empty(0),
            ids=table.columns[NAME_INDEX][rows],
            pixels=self._zoom_pixels(stack_columns(table, "uv", rows)),
            pixel_variances=abs(table.columns["pixel_variance"][rows]) * self._zoom**2,
            states=STATES[table.columns["state"][rows]],
            positions=stack_columns(table, "xyz", rows),
            states_3d=STATES[table.columns["state_3d"][rows]],
        )


def _build_legend_entry(state: str) -> LegendEntry:
    style: dict[str, Any] = {"marker": "o", "linestyle": "none", "color": np.array(STATE_COLOURS[state]) / 255}
    border = [withStroke(linewidth=2.2, foreground="0.3")]
    return Line2D([], [], fillstyle="full" if state == MEASURED else "none", path_effects=border, **style), state
