"""The implementation of `stir plot`."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path

import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.outputs.plots.input_frames import InputFrameReader, resolve_source
from stir_tracking.outputs.plots.overlay_renderer import OverlayRenderer
from stir_tracking.outputs.plots.path_figure import plot_paths
from stir_tracking.outputs.plots.ply_export import write_points, write_surfaces
from stir_tracking.outputs.plots.quantities import MEASURED_CODE, QUANTITY_FUNCTIONS, compute_quantities
from stir_tracking.outputs.plots.run_data import RunData, read_run
from stir_tracking.outputs.plots.strain_map import STRAIN_AXES, fit_strain_map
from stir_tracking.outputs.plots.style import FILE_FORMATS, save_figure, use_plot_style
from stir_tracking.outputs.plots.time_series import plot_time_series
from stir_tracking.regions import SURFACE
from stir_tracking.utils.output_directory import stage_outputs

VIDEO_NAME = "overlay_redrawn.mp4"  # overlay.mp4 belongs to `stir track`
_FIGURE_NAMES = [*QUANTITY_FUNCTIONS, *(f"{name}_image" for name in QUANTITY_FUNCTIONS), "overlay"]
PLOT_FILES = [
    *(f"{name}.{suffix}" for name in _FIGURE_NAMES for suffix in FILE_FORMATS),
    VIDEO_NAME,
    "points.ply",
    "paths.ply",
    "surface_*.ply",
]


def plot_run(
    folder: str | PathLike[str],
    out: str | PathLike[str] | None = None,
    video: bool = False,
    *,
    input: str | PathLike[str] | None = None,
    left_topic: str | None = None,
    only: Sequence[str] = (),
    start: float = -np.inf,
    end: float = np.inf,
    frame: int | None = None,
    in_image: bool = False,
    strain: str = "major",
    trail: float = 1.0,
    progress: Callable[[int, int], None] = lambda completed_count, total_count: None,
) -> list[Path]:
    """Plot the run in `folder` to `out`, by default its subdirectory plots, and return the written files.

    The keywords are the flags of `stir plot`. `progress` is called for the figures, and then for the video's frames.
    If it raises, `out` is unchanged.
    """
    if strain not in STRAIN_AXES:
        raise StirError(f"`strain` is {strain!r}, but must be major or minor")
    if not 0 <= trail <= 3600:
        raise StirError(f"`trail` is {trail:g}, but must be from 0 to 3600 seconds")
    run = read_run(Path(folder), [str(name) for name in only])
    output_directory = run.directory / "plots" if out is None else Path(out)
    span = run.time_axis.find_range(start, end)
    time_axis = run.time_axis[span]
    frame_numbers = np.unique(time_axis.frames).tolist()
    if frame is not None and frame not in frame_numbers:
        raise StirError(f"there is no frame {frame}: select a `frame` from {frame_numbers[0]} to {frame_numbers[-1]}")
    reader = _open_input(run, frame_numbers, None if input is None else Path(input), left_topic, video)
    if frame is None:
        frame = _select_default_frame(run, reader.frame_numbers if reader else frame_numbers)
    strain_map = fit_strain_map((region for _, regions in run.iterate_regions() for region in regions), strain)
    regions = next((regions for frame_number, regions in run.iterate_regions() if frame_number == frame), [])
    renderer = OverlayRenderer(run, reader, strain_map, trail) if reader else None

    input_paths = [reader.path] if reader else []
    with stage_outputs(output_directory, "plot", PLOT_FILES, input_paths) as staging_directory, use_plot_style():
        if renderer and (figure := renderer.plot_frame(frame, regions)):
            save_figure(figure, staging_directory, "overlay")
        for index, (name, quantity) in enumerate(compute_quantities(run, in_image)):
            progress(index, max(len(QUANTITY_FUNCTIONS), index + 1))
            if (cropped := quantity.crop(span)).series:
                figure = plot_paths(cropped) if name.startswith("paths") else plot_time_series(cropped, time_axis)
                save_figure(figure, staging_directory, name)
        write_points(run, frame_numbers, frame, staging_directory)
        if strain_map and strain_map.space == SURFACE:
            write_surfaces(regions, frame, strain_map, staging_directory)
        if renderer and (video or input):
            renderer.write_video(staging_directory / VIDEO_NAME, progress)
        if not any(staging_directory.iterdir()):
            raise StirError("the selection in `only` has no row between `start` and `end`")
        return [output_directory / path.name for path in sorted(staging_directory.iterdir())]


def _open_input(
    run: RunData, frame_numbers: list[int], input_path: Path | None, left_topic: str | None, needs_video: bool
) -> InputFrameReader | None:
    """An unusable input is an error if the caller requested the overlay, and otherwise a warning."""
    is_required = bool(input_path or needs_video)
    if not (is_required or run.has_input_path):
        return None
    try:
        reader = InputFrameReader(run, resolve_source(run, input_path, left_topic), frame_numbers)
        with closing(reader.read_frames(reader.frame_numbers)) as frames:
            if next(frames, None) is None:
                raise StirError(f"{reader.path} has no readable image for the tracked frames")
    except StirError as error:
        if is_required:
            raise
        warnings.warn(f"no overlay: {error}", StirWarning, stacklevel=1)
        return None
    return reader


def _select_default_frame(run: RunData, frame_numbers: list[int]) -> int:
    """Return the last frame with the most measured regions, and at least half the measured points of the best such."""
    candidates = np.unique(frame_numbers)
    criteria = (run.regions, "state", 1), (run.points, "state", 0.5), (run.points, "state_3d", 0.5)
    for table, state_column, min_fraction in criteria:
        measured_frames = table.columns["frame"][table.columns[state_column] == MEASURED_CODE]
        counts = np.searchsorted(measured_frames, candidates, "right") - np.searchsorted(measured_frames, candidates)
        candidates = candidates[counts >= min_fraction * counts.max()]
    return int(candidates[-1])
