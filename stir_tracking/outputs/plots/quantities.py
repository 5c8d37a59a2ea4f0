"""Computes the plotted time series from a run's tables."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from stir_tracking.frames import Array
from stir_tracking.outputs.plots.run_data import COVARIANCE_COLUMNS, RunData, stack_columns
from stir_tracking.outputs.plots.table_reader import STATE_CODES, ColumnTable
from stir_tracking.tracks import LOST, MEASURED, PREDICTED

LOST_CODE = STATE_CODES[LOST]
PREDICTED_CODE = STATE_CODES[PREDICTED]
MEASURED_CODE = STATE_CODES[MEASURED]


class Series(NamedTuple):
    """One point, region or pair, at every sample of the time axis from its first row to its last."""

    name: str
    span: slice
    """Indexes the time axis."""
    states: Array
    values: Array
    """(samples, components), and NaN where lost."""
    sigmas: Array


class Quantity(NamedTuple):
    """The content of one figure."""

    labels: tuple[str, ...]
    """By component, with the unit."""
    category: str
    """What the series describe: points, regions or pairs."""
    series: list[Series]
    lower_bounds: tuple[float, ...] = ()
    """By component."""

    def crop(self, span: slice) -> "Quantity":
        """Restrict the series to `span` of the time axis. Relative values keep their reference."""
        cropped = []
        for name, series_span, *arrays in self.series:
            start = max(series_span.start, span.start)
            stop = min(series_span.stop, span.stop)
            if start < stop:
                samples = slice(start - series_span.start, stop - series_span.start)
                new_span = slice(start - span.start, stop - span.start)
                cropped.append(Series(name, new_span, *(array[samples] for array in arrays)))
        return self._replace(series=cropped)


def compute_quantities(run: RunData, in_image: bool = False) -> Iterator[tuple[str, Quantity]]:
    """Yield each figure's name and content, in 3D if that is available and `in_image` is false.

    If only some series have 3D, a second figure NAME_image has all of them in the image.
    """
    for name, compute_quantity in QUANTITY_FUNCTIONS.items():
        quantity = None if in_image else compute_quantity(run, True)
        has_3d = [(series.states == MEASURED_CODE).any() for series in quantity.series] if quantity else []
        if quantity and any(has_3d):
            yield name, quantity
        if not (has_3d and all(has_3d)) and (image_quantity := compute_quantity(run, False)).series:
            yield f"{name}_image" if any(has_3d) else name, image_quantity


class _PointTrack(NamedTuple):
    """One point's rows, in millimetres or pixels."""

    states: Array
    positions: Array
    covariances: Array
    build_series: Callable[[Array, Array], Series]
    """Takes values and standard deviations by row."""


def _iterate_point_tracks(run: RunData, is_3d: bool) -> Iterator[_PointTrack]:
    table = run.points
    for point_id, rows in table.group_rows():
        if is_3d:
            positions = 1e3 * stack_columns(table, "xyz", rows)
            covariances = 1e6 * stack_columns(table, COVARIANCE_COLUMNS, rows)[:, [[0, 1, 2], [1, 3, 4], [2, 4, 5]]]
        else:
            positions = stack_columns(table, "uv", rows)
            covariances = table.columns["pixel_variance"][rows, None, None] * np.eye(2)
        states = np.where(
            np.isfinite(positions).all(1), table.columns["state_3d" if is_3d else "state"][rows], LOST_CODE
        )
        build_series = partial(_build_series, run, run.get_point_label(point_id), table.columns["frame"][rows], states)
        yield _PointTrack(states, positions, covariances, build_series)


def _build_series(run: RunData, name: str, frames: Array, states: Array, values: Array, sigmas: Array) -> Series:
    """Distribute table rows over the time axis. A sample without a row is lost."""
    indices = run.time_axis.find_indices(frames)
    span = slice(int(indices[0]), int(indices[-1]) + 1)
    shape = (span.stop - span.start, values.shape[1])
    series = Series(name, span, np.zeros(shape[0], np.uint8), *np.full((2, *shape), np.nan, np.float32))
    is_valid = (states != LOST_CODE) & np.isfinite(values).all(1)
    samples = indices[is_valid] - span.start
    series.states[samples] = states[is_valid]
    series.values[samples] = values[is_valid]
    series.sigmas[samples] = sigmas[is_valid]
    return series


def _compute_displacement(run: RunData, is_3d: bool) -> Quantity:
    """The distance from a point's first measured position. The variance includes that of this origin."""
    all_series = []
    for states, positions, covariances, build_series in _iterate_point_tracks(run, is_3d):
        first = (states == MEASURED_CODE).argmax()
        offsets = positions - (positions[first] if states[first] == MEASURED_CODE else np.nan)
        lengths = np.linalg.norm(offsets, axis=1)
        offset_covariances = covariances + covariances[first]
        projections = np.einsum("ni,nij,nj->n", offsets, offset_covariances, offsets)
        mean_variances = np.einsum("nii->n", offset_covariances) / positions.shape[1]
        variances = np.where(lengths > 0, projections / np.maximum(lengths, 1e-12) ** 2, mean_variances)
        variances[first] = 0
        all_series.append(build_series(lengths[:, None], _to_sigmas(variances[:, None])))
    return Quantity(("Displacement (mm)" if is_3d else "Displacement in the image (px)",), "points", all_series, (0,))


def _compute_depth(run: RunData, is_3d: bool) -> Quantity:
    all_series = [
        track.build_series(track.positions[:, 2:], _to_sigmas(track.covariances[:, 2, 2:]))
        for track in (_iterate_point_tracks(run, True) if is_3d else ())
    ]
    return Quantity(("Depth (mm)",), "points", all_series, (0,))


def _compute_paths(run: RunData, is_3d: bool) -> Quantity:
    tracks = _iterate_point_tracks(run, is_3d)
    all_series = [track.build_series(track.positions, np.full_like(track.positions, np.nan)) for track in tracks]
    return Quantity(("x (mm)", "y (mm)", "z, depth (mm)") if is_3d else ("u (px)", "v (px)"), "points", all_series)


def _compute_distance(run: RunData, is_3d: bool) -> Quantity:
    if is_3d:
        return _add_relative_change("Distance (mm)", "pairs", _extract_series(run, run.pairs, ["distance"], 1e3, True))
    distances = _extract_series(run, run.pairs, ["distance_pixels"], 1, False)
    return _add_relative_change("Distance in\nthe image (px)", "pairs", distances)


def _compute_area(run: RunData, is_3d: bool) -> Quantity:
    if is_3d:
        areas = _extract_series(run, run.regions, ["area"], 1e6, True)
        return _add_relative_change("Surface area (mm²)", "regions", areas)
    areas = _extract_series(run, run.regions, ["area_pixels"], 1, False)
    return _add_relative_change("Image area (px²)", "regions", areas)


def _compute_strain(run: RunData, is_3d: bool) -> Quantity:
    space = "surface" if is_3d else "image"
    columns = ["strain_major", "strain_minor"] if is_3d else ["image_strain_major", "image_strain_minor"]
    labels = (f"Major strain of\nthe {space} (%)", f"Minor strain of\nthe {space} (%)")
    return Quantity(labels, "regions", _extract_series(run, run.regions, columns, 100, is_3d), (-100, -100))


def _add_relative_change(label: str, category: str, sizes: list[Series]) -> Quantity:
    """Add the change since the first measurement, because a small size looks constant on the axis of a large one."""
    all_series = []
    for series in sizes:
        first = (series.states == MEASURED_CODE).argmax()
        has_reference = series.states[first] == MEASURED_CODE and series.values[first, 0] > 0
        reference = series.values[first] if has_reference else np.nan
        ratios = series.values / reference
        ratio_sigmas = np.hypot(series.sigmas, ratios * series.sigmas[first]) / reference
        ratio_sigmas[first] *= 0  # NaN stays NaN
        values = np.hstack([series.values, 100 * (ratios - 1)])
        sigmas = np.hstack([series.sigmas, 100 * ratio_sigmas])
        all_series.append(series._replace(values=values, sigmas=sigmas))
    return Quantity((label, "Change (%)"), category, all_series, (0, -100))


def _extract_series(run: RunData, table: ColumnTable, columns: list[str], scale: float, is_3d: bool) -> list[Series]:
    """Return `columns` and their `_sigma` columns, multiplied by `scale`.

    In a row without 3D, the state and the strains are those of the image, and replace missing `image_` columns.
    """
    all_series = []
    for name, rows in table.group_rows():
        has_3d = np.isfinite(table.columns["area" if table is run.regions else "distance"][rows])
        states = np.where(has_3d == is_3d, table.columns["state"][rows], LOST_CODE)
        values = scale * stack_columns(table, columns, rows)
        sigmas = scale * stack_columns(table, [f"{column}_sigma" for column in columns], rows)
        if not is_3d:
            states = np.maximum(states, table.columns["image_state"][rows])
            fallback = scale * stack_columns(table, [column.removeprefix("image_") for column in columns], rows)
            values = np.where(np.isnan(values) & ~has_3d[:, None], fallback, values)
        all_series.append(_build_series(run, name, table.columns["frame"][rows], states, values, sigmas))
    return all_series


def _to_sigmas(variances: Array) -> Array:
    return np.sqrt(np.where(variances >= 0, variances, np.nan))


QUANTITY_FUNCTIONS: dict[str, Callable[[RunData, bool], Quantity]] = {
    "displacement": _compute_displacement,
    "depth": _compute_depth,
    "paths": _compute_paths,
    "distance": _compute_distance,
    "area": _compute_area,
    "strain": _compute_strain,
}
