"""Reads a run's output directory."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Array
from stir_tracking.outputs.plots.table_reader import ColumnTable, read_table
from stir_tracking.outputs.region_tables import read_regions
from stir_tracking.regions import RegionMeasurement
from stir_tracking.utils.text import read_json

COVARIANCE_COLUMNS = ("cov_xx", "cov_xy", "cov_xz", "cov_yy", "cov_yz", "cov_zz")
STRAIN_COLUMNS = ("strain_major", "strain_major_sigma", "strain_minor", "strain_minor_sigma")
# An interval between frames is a gap if it exceeds both limits.
MIN_GAP_SECONDS = 0.2
MIN_GAP_PERIODS = 2.5
STAMP_TOLERANCE = 1e-5  # seconds; stamps are written to the microsecond
MIN_WALL_CLOCK_STAMP = 1e5  # seconds; a larger stamp is not an offset within a video


@dataclass(frozen=True)
class TimeAxis:
    """A sample for every frame that has a row, and for both ends of each gap, which repeat the preceding frame."""

    frames: Array
    stamps: Array
    times: Array
    """The plotted coordinate: seconds, or frame numbers if not `has_stamps`."""
    label: str
    has_stamps: bool

    def find_indices(self, frames: Array) -> Array:
        return np.searchsorted(self.frames, frames)

    def find_range(self, start: float, end: float) -> slice:
        """Return the samples from time `start` to `end` inclusive. The first and the last are not in a gap."""
        is_frame = np.diff(self.frames, prepend=-1) > 0
        is_in_range = (self.times > start - STAMP_TOLERANCE) & (self.times < end + STAMP_TOLERANCE)
        indices = np.flatnonzero(is_frame & is_in_range)
        if not len(indices):
            raise StirError(
                f"no frame lies between `start` and `end`: the run is from {self.times[0]:g} to {self.times[-1]:g}"
            )
        return slice(int(indices[0]), int(indices[-1]) + 1)

    def __getitem__(self, span: slice) -> "TimeAxis":
        return replace(self, frames=self.frames[span], stamps=self.stamps[span], times=self.times[span])


@dataclass(frozen=True)
class RunData:
    directory: Path
    points: ColumnTable
    regions: ColumnTable
    pairs: ColumnTable
    time_axis: TimeAxis
    summary: dict[str, Any]
    point_names: dict[str, str]
    """By id, for the points that the user named."""
    selected_names: Sequence[str]
    """Empty if everything is selected."""

    @property
    def has_input_path(self) -> bool:
        """True for a run of `stir track`, whose frame column is then the frame number in that input."""
        sections = (self.summary.get(key) for key in ("source", "settings"))
        return any(isinstance(section, dict) and "input" in section for section in sections)

    @property
    def point_ids(self) -> Array:
        """`points.names` as integers, with -1 where the user has replaced an id with a name."""
        return np.array([int(name) if name.isdecimal() and len(name) < 10 else -1 for name in self.points.names], int)

    def get_point_label(self, point_id: str) -> str:
        return self.point_names.get(point_id) or f"point {point_id}"

    def iterate_regions(self) -> Iterator[tuple[int, list[RegionMeasurement]]]:
        """Yield the number and the selected regions' measurements of each frame that has regions."""
        names = self.selected_names
        for frame_number, regions in read_regions(self.directory):
            yield frame_number, [region for region in regions if not names or region.name.strip() in names]


def read_run(directory: Path, only: Sequence[str] = ()) -> RunData:
    """Read the tables and the summary. `only` selects points, regions and pairs by id or name."""
    if not any((directory / name).is_file() for name in ("tracks.csv", "regions.csv", "distances.csv")):
        if directory.is_dir():
            cause = "contains no tracks.csv"
        else:
            cause = "is a file" if directory.exists() else "does not exist"
        raise StirError(
            f"{directory} {cause}: specify the output directory of `stir track` or of `stir convert BAG --to csv`"
        )
    point_columns = ["pixel_variance", "x", "y", "z", "state_3d", *COVARIANCE_COLUMNS]
    region_columns = ["area", "area_sigma", "area_pixels", "area_pixels_sigma", "image_state", *STRAIN_COLUMNS]
    region_columns += [f"image_{name}" for name in STRAIN_COLUMNS]
    pair_columns = ["distance", "distance_sigma", "distance_pixels", "distance_pixels_sigma", "image_state"]
    points = read_table(directory / "tracks.csv", "id", ["u", "v", "state"], point_columns)
    regions = read_table(directory / "regions.csv", "region", ["state"], region_columns)
    pairs = read_table(directory / "distances.csv", "pair", ["state"], pair_columns)
    if not (points.names or regions.names or pairs.names):
        raise StirError(f"the tables in {directory} contain no rows: no point was tracked")
    time_axis = _build_time_axis([points, regions, pairs], directory)
    summary = _read_summary(directory / "summary.json")
    point_names = {query["id"]: query["name"] for query in summary.get("queries", ())}
    if only:
        if unknown := set(only).difference(point_names.values(), points.names, regions.names, pairs.names):
            raise StirError(f"{directory} has no point, region or pair named {min(unknown)!r}: use ids or names")
        ids = [point_id for point_id, name in point_names.items() if name in only]
        points = points.select_names([*only, *ids])
        regions = regions.select_names(only)
        pairs = pairs.select_names(only)
    return RunData(directory, points, regions, pairs, time_axis, summary, point_names, only)


def find_frame_rows(table: ColumnTable, frame_number: int) -> Array:
    """Return the indices of one frame's rows."""
    return np.arange(*np.searchsorted(table.columns["frame"], [frame_number, frame_number + 1]))


def stack_columns(table: ColumnTable, column_names: Sequence[str], rows: Array, dtype: type = float) -> Array:
    """Return an array of shape (rows, columns)."""
    return np.column_stack([table.columns[name][rows] for name in column_names]).astype(dtype, copy=False)


def _read_summary(path: Path) -> dict[str, Any]:
    """The file is optional."""
    if not path.exists():
        return {}
    summary = read_json(path)
    try:
        width, height = summary.get("image_size") or (0, 0)
        queries = [{"id": str(query["id"]), "name": str(query["name"])} for query in summary.get("queries", ())]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise StirError(f"{path} is not a valid run summary: move it away to plot only the tables") from None
    return {**summary, "queries": queries, "image_size": [width, height] if width else None}


def _build_time_axis(tables: list[ColumnTable], directory: Path) -> TimeAxis:
    first_rows = [(table, np.flatnonzero(np.diff(table.columns["frame"], prepend=-1))) for table in tables]
    frames = np.concatenate([table.columns["frame"][rows] for table, rows in first_rows])
    stamps = np.concatenate([table.columns["stamp"][rows] for table, rows in first_rows])
    frames, unique_indices = np.unique(frames, return_index=True)
    stamps = stamps[unique_indices]
    intervals = np.diff(stamps)
    is_increasing = (intervals >= 0).all() and (intervals == 0).sum() <= len(intervals) / 10
    has_stamps = bool(np.isfinite(stamps).all() and is_increasing)
    if not has_stamps:
        message = (
            f"plotting against the frame number, because the stamps in {directory} do not increase: "
            "a spreadsheet has rounded them, or the recording's clock went backward"
        )
        warnings.warn(message, StirWarning, stacklevel=1)
        times = frames.astype(float)
        label = "Frame"
    elif abs(stamps[0]) > MIN_WALL_CLOCK_STAMP:
        times = stamps - stamps[0]
        label = "Time from the first frame (s)"
    else:
        times = stamps
        label = "Time (s)"

    intervals = np.diff(times)
    period = np.median(intervals) if len(intervals) else 0.0
    gaps = np.flatnonzero(intervals > max(MIN_GAP_PERIODS * period, MIN_GAP_SECONDS))
    gap_times = np.column_stack([times[gaps] + period, times[gaps + 1] - period]).ravel()
    indices = np.repeat(gaps + 1, 2)
    frames = np.insert(frames, indices, frames[indices - 1])
    stamps = np.insert(stamps, indices, stamps[indices - 1])
    return TimeAxis(frames, stamps, np.insert(times, indices, gap_times), label, has_stamps)
