"""Plots a quantity against time, with uncertainty bands, above a strip that shows the tracking state."""

import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from stir_tracking.frames import Array
from stir_tracking.outputs.plots.quantities import LOST_CODE, MEASURED_CODE, PREDICTED_CODE, Quantity, Series
from stir_tracking.outputs.plots.run_data import TimeAxis
from stir_tracking.outputs.plots.style import (
    DOTTED,
    MAX_NAMED_SERIES,
    PALETTE,
    SMALL_FONT_SIZE,
    LegendEntry,
    add_legend,
    compute_line_masks,
    subsample_series,
)

SPAN_COLOURS = {PREDICTED_CODE: "0.78", LOST_CODE: "0.3"}
SPAN_LABELS = {PREDICTED_CODE: "predicted span", LOST_CODE: "lost, or no frame"}
BAND_ALPHA = 0.2
MAX_BINS = 1500  # about one per printed pixel; a bin shows its widest band and its worst state
MAX_PERCENTILE_VALUES = 20_000_000  # series times samples, in memory at once
# In inches.
FIGURE_WIDTH = 4.6
PANEL_HEIGHT = 2.3
STRIP_ROW_HEIGHT = 0.075
AGGREGATE_STRIP_HEIGHT = 0.45
PANEL_GAP = 0.1


def plot_time_series(quantity: Quantity, time_axis: TimeAxis) -> Figure:
    """Return a figure with a panel per component. The state strip is omitted if every sample is measured."""
    times = time_axis.times
    is_aggregate = len(quantity.series) > MAX_NAMED_SERIES
    panel_count = len(quantity.labels)
    marked_states = [state for state in SPAN_COLOURS if _has_state(quantity.series, state)]
    heights = [PANEL_HEIGHT / panel_count**0.6] * panel_count
    if marked_states:
        heights.append(AGGREGATE_STRIP_HEIGHT if is_aggregate else STRIP_ROW_HEIGHT * (len(quantity.series) + 0.6))
    figure = Figure((FIGURE_WIDTH, sum(heights) + PANEL_GAP * panel_count))
    spacing = PANEL_GAP / np.mean(heights)
    grid = {"left": 0, "right": 1, "bottom": 0, "top": 1, "hspace": spacing, "height_ratios": heights}
    axes = list(figure.subplots(len(heights), sharex=True, squeeze=False, gridspec_kw=grid)[:, 0])
    panels = axes[:panel_count]
    legend = _plot_aggregate(panels, quantity, times) if is_aggregate else _plot_named_series(panels, quantity, times)
    if marked_states and is_aggregate:
        _plot_state_fractions(axes[-1], quantity.series, times)
    elif marked_states:
        _plot_state_spans(axes[-1], panels if len(quantity.series) == 1 else [], quantity.series, times)
    legend += [(Patch(color=SPAN_COLOURS[state], linewidth=0), SPAN_LABELS[state]) for state in marked_states]
    for component, (panel, label) in enumerate(zip(panels, quantity.labels, strict=True)):
        panel.set(ylabel=label, ylim=_compute_axis_limits(quantity, component))
        panel.grid(alpha=0.25, linewidth=0.5)
    axes[-1].set_xlabel(time_axis.label)
    if times[-1] > times[0]:
        axes[-1].set_xlim(times[0], times[-1])
    figure.align_ylabels(panels)
    add_legend(figure, legend, (1.02, 1))
    return figure


def _plot_named_series(panels: list[Any], quantity: Quantity, times: Array) -> list[LegendEntry]:
    legend: list[LegendEntry] = []
    style = {"linewidth": 0.6, "alpha": 0.7} if len(times) > MAX_BINS else {}  # dense curves would hide each other
    for series, colour in zip(quantity.series, PALETTE, strict=False):
        series_times = times[series.span]
        for component, panel in enumerate(panels):
            values = series.values[:, component]
            margins = 2 * series.sigmas[:, component]
            lower = np.maximum(values - margins, quantity.lower_bounds[component])
            _plot_band(panel, series_times, lower, values + margins, colour, BAND_ALPHA)
            _plot_line(panel, series_times, series, component, color=colour, **style)
        legend.append((Line2D([], [], color=colour), series.name))
    if any(np.isfinite(series.sigmas).any() for series in quantity.series):
        colour = PALETTE[0] if len(quantity.series) == 1 else "0.3"
        handle = Patch(color=colour, alpha=BAND_ALPHA, linewidth=0), Line2D([], [], color=colour)
        legend.append((handle, "measured ± 2 s.d."))
    return legend + _build_prediction_legend(quantity.series)


def _plot_aggregate(panels: list[Any], quantity: Quantity, times: Array) -> list[LegendEntry]:
    """Plot a subset of the series in grey, under the percentiles of all measured series."""
    subset, subset_label = subsample_series(quantity)
    grey: dict[str, Any] = {"color": "0.55", "linewidth": 0.4}
    stride = len(quantity.series) * len(times) // MAX_PERCENTILE_VALUES + 1
    strided_times = times[::stride]
    for component, panel in enumerate(panels):
        for series in subset:
            _plot_line(panel, times[series.span], series, component, rasterized=len(times) > MAX_BINS, zorder=1, **grey)
        lower, median, upper = _compute_percentiles(quantity.series, "values", component, len(times), stride)
        _plot_band(panel, strided_times, lower, upper, PALETTE[0], BAND_ALPHA)
        margins = 2 * _compute_percentiles(quantity.series, "sigmas", component, len(times), stride)[1]
        lower = np.maximum(median - margins, quantity.lower_bounds[component])
        _plot_band(panel, strided_times, lower, median + margins, PALETTE[1], 0.35)
        panel.plot(strided_times, median, color=PALETTE[1], marker="." if len(strided_times) == 1 else "", zorder=3)
    legend: list[LegendEntry] = [
        (Line2D([], [], **grey), subset_label),
        (Line2D([], [], color=PALETTE[1]), "median of those measured"),
        (Patch(color=PALETTE[0], alpha=BAND_ALPHA, linewidth=0), "their middle 90%"),
    ]
    if np.isfinite(margins).any():
        legend.append((Patch(color=PALETTE[1], alpha=0.35, linewidth=0), "± 2 s.d. of a typical one"))
    return legend + _build_prediction_legend(subset)


def _plot_state_spans(strip: Any, shaded_panels: list[Any], all_series: list[Series], times: Array) -> None:
    """Draw a row of spans per series, and shade its unmeasured spans in `shaded_panels`."""
    edges = _compute_sample_edges(times)
    for row, (series, series_colour) in enumerate(zip(all_series, PALETTE, strict=False)):
        for state, spans in _find_state_spans(series, edges).items():
            height = 0.3 if state == MEASURED_CODE else 0.85
            colour = SPAN_COLOURS.get(state, series_colour)
            strip.broken_barh(spans, (row - height / 2, height), facecolor=colour, linewidth=0)
            for panel in shaded_panels if state != MEASURED_CODE else ():
                background = {"transform": panel.get_xaxis_transform(), "zorder": 0, "alpha": 0.3}
                panel.broken_barh(spans, (0, 1), facecolor=colour, linewidth=0, **background)
    strip.set(ylim=(len(all_series) - 0.2, -0.8), yticks=[])
    strip.set_ylabel("State", rotation=0, ha="right", va="center", fontsize=SMALL_FONT_SIZE)
    strip.spines["left"].set_visible(False)


def _plot_state_fractions(strip: Any, all_series: list[Series], times: Array) -> None:
    """Stack the percentages of lost and of predicted series."""
    counts = np.zeros((3, len(times)))
    for series in all_series:
        counts[series.states, np.arange(series.span.start, series.span.stop)] += 1
    percentages = 100 * counts.cumsum(0) / np.maximum(counts.sum(0), 1)
    bin_starts = _compute_bin_starts(len(times), len(times))
    bin_edges = _compute_sample_edges(times)[[*bin_starts, -1]]
    for state, colour in SPAN_COLOURS.items():
        strip.stairs(
            np.maximum.reduceat(percentages[state], bin_starts), bin_edges, fill=True, color=colour, linewidth=0
        )
    strip.set(ylim=(0, 100), yticks=[0, 100])
    strip.set_ylabel("Not\nmeasured\n(%)", fontsize=SMALL_FONT_SIZE - 1)


def _has_state(all_series: list[Series], state: int) -> bool:
    return any((series.states == state).any() for series in all_series)


def _build_prediction_legend(all_series: list[Series]) -> list[LegendEntry]:
    if not _has_state(all_series, PREDICTED_CODE):
        return []
    return [(Line2D([], [], color="0.3", linestyle=DOTTED), "predicted value")]


def _plot_line(panel: Any, times: Array, series: Series, component: int, **style: Any) -> None:
    values = series.values[:, component]
    is_solid, is_dotted, is_isolated = compute_line_masks(series)
    panel.plot(times, np.where(is_solid, values, np.nan), **style)
    if is_dotted.any():
        panel.plot(times, np.where(is_dotted, values, np.nan), linestyle=DOTTED, **style)
    if is_isolated.any():
        panel.plot(times[is_isolated], values[is_isolated], ".", markersize=2.5 * style.get("linewidth", 1.5), **style)


def _plot_band(panel: Any, times: Array, lower: Array, upper: Array, colour: str, alpha: float) -> None:
    bin_starts = _compute_bin_starts(len(times), len(times))
    bin_centres = (times[bin_starts] + times[[*bin_starts[1:] - 1, -1]]) / 2
    lower = np.fmin.reduceat(lower, bin_starts)
    upper = np.fmax.reduceat(upper, bin_starts)
    panel.fill_between(bin_centres, lower, upper, color=colour, alpha=alpha, linewidth=0, zorder=1.5)


def _find_state_spans(series: Series, edges: Array) -> dict[int, list[tuple[float, float]]]:
    """Return, by state, the start time and the duration of each span of consecutive samples."""
    bin_starts = _compute_bin_starts(len(series.states), len(edges) - 1)
    states = np.minimum.reduceat(series.states, bin_starts)
    changes = np.flatnonzero(np.diff(states.astype(int), prepend=-1))
    span_edges = edges[[*series.span.start + bin_starts[changes], series.span.stop]]
    spans = np.column_stack([span_edges[:-1], np.diff(span_edges)])
    return {state: list(map(tuple, spans[states[changes] == state])) for state in np.unique(states).tolist()}


def _compute_bin_starts(sample_count: int, axis_sample_count: int) -> Array:
    """Divide `sample_count` samples into bins of the size that gives the axis at most `MAX_BINS`."""
    return np.arange(0, sample_count, math.ceil(axis_sample_count / MAX_BINS))


def _compute_sample_edges(times: Array) -> Array:
    """A sample's state extends halfway to its neighbours."""
    return np.concatenate([times[:1], (times[1:] + times[:-1]) / 2, times[-1:]])


def _compute_percentiles(all_series: list[Series], field: str, component: int, sample_count: int, stride: int) -> Array:
    """Return the 5th, 50th and 95th percentile of `field` over the measured series, at every `stride`th sample."""
    table = np.full((math.ceil(sample_count / stride), len(all_series)), np.nan, np.float32)
    for column, series in enumerate(all_series):
        values = np.where(series.states == MEASURED_CODE, getattr(series, field)[:, component], np.nan)
        values = values[-series.span.start % stride :: stride]
        first_row = math.ceil(series.span.start / stride)
        table[first_row : first_row + len(values), column] = values
    table.sort(1)  # np.nanpercentile would loop over the rows
    ranks = np.outer([0.05, 0.5, 0.95], np.maximum(np.isfinite(table).sum(1) - 1, 0))
    rows = np.arange(len(table))
    lower = table[rows, np.floor(ranks).astype(int)]
    upper = table[rows, np.ceil(ranks).astype(int)]
    return lower + (upper - lower) * (ranks % 1)


def _compute_axis_limits(quantity: Quantity, component: int) -> tuple[float, float]:
    """Cover every value, and bands up to the 90th percentile of the measured ones. Wider would flatten the curves."""
    lower, upper = np.inf, -np.inf
    for series in quantity.series:
        values = series.values[:, component]
        sigmas = series.sigmas[:, component]
        measured_sigmas = sigmas[(series.states == MEASURED_CODE) & np.isfinite(sigmas)]
        margins = 2 * np.fmin(sigmas, np.percentile(measured_sigmas, 90)) if len(measured_sigmas) else 0
        if np.isfinite(values).any():
            lower = min(lower, float(np.nanmin(values - margins)))
            upper = max(upper, float(np.nanmax(values + margins)))
    if lower > upper:
        return 0, 1
    padding = 0.04 * (upper - lower) or 1
    return max(lower - padding, quantity.lower_bounds[component] - padding / 4), upper + padding
