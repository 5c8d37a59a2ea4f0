"""Plots the points' paths in 3D or in the image, with the same scale on every axis."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from stir_tracking.frames import Array
from stir_tracking.outputs.plots.quantities import MEASURED_CODE, PREDICTED_CODE, Quantity
from stir_tracking.outputs.plots.style import (
    DOTTED,
    MAX_NAMED_SERIES,
    PALETTE,
    LegendEntry,
    add_legend,
    compute_line_masks,
    subsample_series,
)

MAX_VECTOR_VERTICES = 50_000  # more are rasterized
MIN_AXIS_RANGE = 0.4  # of the largest


def plot_paths(quantity: Quantity) -> Figure:
    """`quantity` has the components x, y and z, or u and v."""
    is_3d = len(quantity.labels) == 3
    has_names = len(quantity.series) <= MAX_NAMED_SERIES
    components = [0, 2, 1] if is_3d else [0, 1]  # the camera's view: y points down, and z away
    figure = Figure((4.6, 4.0))
    axes: Any = figure.add_axes((0, 0, 1, 1), projection="3d" if is_3d else None, anchor="NE")
    subset, subset_label = subsample_series(quantity)
    width = 1.1 if has_names else 0.6
    style = {"linewidth": width, "rasterized": sum(len(series.states) for series in subset) > MAX_VECTOR_VERTICES}
    marker_edge = {"markeredgecolor": "white", "markeredgewidth": 0.6 * width}
    for series, colour in zip(subset, cycle(PALETTE)):
        is_solid, is_dotted, is_isolated = compute_line_masks(series)
        positions = series.values[:, components]
        axes.plot(*np.where(is_solid[:, None], positions, np.nan).T, color=colour, **style)
        axes.plot(*np.where(is_dotted[:, None], positions, np.nan).T, color=colour, linestyle=DOTTED, **style)
        axes.plot(*positions[is_isolated].T, ".", color=colour, markersize=width, **style)
        axes.plot(*positions[is_solid][:1].T, "o", color=colour, markersize=4.5 * width, zorder=3, **marker_edge)
    origins = np.vstack([series.values[series.states == MEASURED_CODE][:1, components] for series in quantity.series])
    if len(subset) < len(quantity.series):
        axes.plot(*origins.T, "o", color="0.6", markersize=1.2, markeredgewidth=0, zorder=1)
    positions = np.vstack([origins, *(series.values[:, components] for series in subset)])
    _configure_axes(axes, positions, components, quantity.labels)

    legend: list[LegendEntry] = [(Line2D([], [], color="0.3"), subset_label)]
    if has_names:
        legend = [(Line2D([], [], color=colour), series.name) for series, colour in zip(subset, PALETTE, strict=False)]
    legend.append((Line2D([], [], color="0.3", linestyle="none", marker="o", markersize=3.5), "first measured"))
    if any((series.states == PREDICTED_CODE).any() for series in subset):
        legend.append((Line2D([], [], color="0.3", linestyle=DOTTED), "predicted"))
    add_legend(figure, legend, (1.14, 0.9) if is_3d else (1.02, 1))
    return figure


def _configure_axes(axes: Any, positions: Array, components: list[int], labels: tuple[str, ...]) -> None:
    """Set labels, ticks, and limits that contain `positions`, whose columns are `components`."""
    if np.isfinite(positions).any():
        positions = positions[np.isfinite(positions).all(1)]
    else:
        positions = np.zeros((1, len(components)))
    centres = (positions.min(0) + positions.max(0)) / 2
    ranges = 1.08 * np.ptp(positions, axis=0)
    ranges = np.maximum(ranges, max(MIN_AXIS_RANGE * ranges.max(), 1))
    for axis, component, centre, axis_range in zip("xyz", components, centres, ranges, strict=False):
        half_range = -axis_range / 2 if component == 1 else axis_range / 2
        axes.set(**{f"{axis}label": labels[component], f"{axis}lim": (centre - half_range, centre + half_range)})
        max_interval_count = round(6 * axis_range / ranges.max()) + 1
        getattr(axes, f"{axis}axis").set_major_locator(MaxNLocator(max_interval_count, steps=[1, 2, 5]))
    if len(components) == 3:
        axes.set_box_aspect(ranges)
        axes.view_init(22, -62)
    else:
        axes.set_aspect("equal")
        axes.grid(alpha=0.25, linewidth=0.5)
