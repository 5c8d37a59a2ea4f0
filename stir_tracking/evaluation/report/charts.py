"""The report's charts, as SVG in base64. The page renders the legends, so that matplotlib never parses a name."""

from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from stir_tracking.evaluation.clip_result import FORECASTERS, TRACKERS
from stir_tracking.evaluation.metric_definitions import METRICS
from stir_tracking.evaluation.metrics import ACCURACY_THRESHOLDS, DELTA_THRESHOLDS, HORIZONS
from stir_tracking.evaluation.report.published import LATENCY_2025_MS, STIR_2025

Series = Mapping[str, tuple[Sequence[float], Sequence[float]]]
"""The x and y values, by method name."""
CURVES = (
    ("2D accuracy by threshold", "pixels", "% within", "delta_{}_2d", DELTA_THRESHOLDS["2d"]),
    ("3D accuracy by threshold", "millimetres", "% within", "delta_{}_3d", DELTA_THRESHOLDS["3d"]),
    ("2D accuracy by threshold", "pixels", "% within", "accuracy_{}", ACCURACY_THRESHOLDS),
    ("3D accuracy by threshold", "millimetres", "% within", "accuracy_{}_3d", ACCURACY_THRESHOLDS),
    ("Error by horizon", "labelled points ahead", "ADE px", "ade_{}", HORIZONS),
)
DURATION_METRICS = ("endpoint_error_2d", "ade_15", "accuracy")
MARKER_SYMBOLS = {"o": "●", "s": "■", "^": "▲"}
GREY = "#59636e"


class ReportChart(NamedTuple):
    title: str
    svg: str
    legend: list[tuple[str, str, str]]
    """Each method's name, colour and marker symbol."""


class ReportChartRenderer:
    def __init__(self, results: Mapping[str, Any]) -> None:
        self._clips = results["clips"]
        self._scores = results[TRACKERS] | results[FORECASTERS]
        self._styles: dict[str, dict[str, Any]] = {
            name: {"color": to_hex(f"C{index % 10}"), "marker": list(MARKER_SYMBOLS)[index // 10 % 3]}
            for index, name in enumerate(self._scores)
        }

    def render_latency_chart(self, metric: str, hardware_marks: Mapping[str, str]) -> ReportChart | None:
        """Plot `metric` against p95 latency. Published results are not comparable, so they get a separate panel."""
        series = {
            name: ([scores["latency_ms"]["p95"]], [scores[metric]])
            for name, scores in self._scores.items()
            if scores.get(metric) is not None and (scores["latency_ms"]["p95"] or 0) > 0
        }
        if not series:
            return None
        is_percentage = METRICS[metric].unit == "%"
        latencies = [x[0] for x, _ in series.values()]
        figure = Figure((9, 3.4))
        axes = figure.add_axes((0.08, 0.15, 0.4 if is_percentage else 0.9, 0.75), ylabel=METRICS[metric].heading)
        axes.set_title("Measured on these clips", fontsize=10)
        self._plot_series(axes, series, linestyle="", markersize=8, clip_on=False)
        for name, (x, y) in series.items():
            if name in hardware_marks:
                axes.annotate(hardware_marks[name], (x[0], y[0]), (7, -4), textcoords="offset points")
        if is_percentage:
            _plot_published_results(figure.add_axes((0.58, 0.15, 0.4, 0.75), ylabel="δ 2D % on STIR's 2025 test set"))
            latencies += LATENCY_2025_MS.values()
        for panel in figure.axes:
            panel.set(xlabel="p95 latency, ms", xscale="log", xlim=(min(latencies) / 3, max(latencies) * 3))
            panel.set_ylim(0, 100 if is_percentage else None)
        return self._encode_chart("Accuracy against latency", figure, series)

    def render_curves(self) -> Iterator[ReportChart]:
        """Yield each of CURVES that the results have data for, then a metric against clip duration."""
        for title, x_label, y_label, pattern, x_values in CURVES:
            metrics = [pattern.format(x) for x in x_values]
            series = {
                name: (x_values, [scores.get(metric) for metric in metrics])
                for name, scores in self._scores.items()
                if metrics[0] in scores
            }
            if series:
                yield self._render_lines(title, series, xlabel=x_label, ylabel=y_label, xscale="log", xticks=x_values)
        available_metrics = {metric for scores in self._scores.values() for metric in scores}
        if metric := next((metric for metric in DURATION_METRICS if metric in available_metrics), None):
            curves = {name: self._compute_duration_curve(name, metric) for name in self._scores}
            if curves := {name: (x, y) for name, (x, y) in curves.items() if len(x) > 1}:
                labels = {"xlabel": "maximum clip duration, s", "ylabel": f"mean {METRICS[metric].heading}"}
                yield self._render_lines("Score by clip duration", curves, **labels)

    def _render_lines(self, title: str, series: Series, **properties: Any) -> ReportChart:
        figure = Figure((4.6, 3.3))
        axes = figure.add_axes((0.15, 0.15, 0.82, 0.82))
        self._plot_series(axes, series, markersize=4)
        for name, value in properties.items():  # in order, because setting a scale resets the ticks
            axes.set(**{name: value})
        return self._encode_chart(title, figure, series)

    def _plot_series(self, axes: Axes, series: Series, **style: Any) -> None:
        for name, (x, y) in series.items():
            axes.plot(x, np.array(y, float), **self._styles[name], **style)

    def _encode_chart(self, title: str, figure: Figure, series: Series) -> ReportChart:
        for axes in figure.axes:
            axes.xaxis.set(major_formatter=StrMethodFormatter("{x:g}"), minor_locator=NullLocator())
            axes.grid(alpha=0.25)
        figure.savefig(buffer := BytesIO(), format="svg")
        legend = [(name, self._styles[name]["color"], MARKER_SYMBOLS[self._styles[name]["marker"]]) for name in series]
        return ReportChart(title, b64encode(buffer.getvalue()).decode(), legend)

    def _compute_duration_curve(self, name: str, metric: str) -> tuple[Sequence[float], Sequence[float]]:
        """Return the clip durations, and the mean score of the clips up to each duration, as in the STIR paper."""
        rows = [
            (clip.get("duration"), (clip[TRACKERS] | clip[FORECASTERS]).get(name, {}).get(metric))
            for clip in self._clips.values()
        ]
        table = np.array(rows, float)
        durations, scores = table[np.isfinite(table).all(1)].T
        limits = np.unique(durations).tolist()
        return limits, [scores[durations <= limit].mean() for limit in limits]


def _plot_published_results(axes: Axes) -> None:
    axes.set_facecolor("#f3f4f6")
    axes.set_title("Published: from the challenge's data and hardware", fontsize=10, color=GREY)
    for (name, latency), label_offset in zip(LATENCY_2025_MS.items(), (-16, 8), strict=True):
        point = (latency, STIR_2025.scores[name]["delta_avg_2d"])
        axes.plot(*point, marker="D", markerfacecolor="none", color=GREY)
        axes.annotate(name, point, (0, label_offset), textcoords="offset points", ha="center", color=GREY, fontsize=8)
