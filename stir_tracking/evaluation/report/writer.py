"""Writes the report's files: results.json, a self-contained HTML page, and CSV tables."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment

from stir_tracking.evaluation import comparison
from stir_tracking.evaluation.clip_result import CONTROL, NATIVE_PIXELS_KEY, NO_LABELS_KEY, SECTIONS, TRACKERS
from stir_tracking.evaluation.metric_definitions import (
    METRICS,
    format_count,
    format_number,
    get_primary_metric,
    select_table_metrics,
)
from stir_tracking.evaluation.report import published
from stir_tracking.evaluation.report.charts import ReportChartRenderer
from stir_tracking.evaluation.report.failure_images import IMAGES_FILE, FailureImages, write_failure_images
from stir_tracking.utils.atomic_write import replace_atomically, write_json
from stir_tracking.utils.text import escape_cell, read_json

RESULTS_FILE = "results.json"
PAGE_FILE = "report.html"
CLIPS_FILE = "clips.csv"
DIFFERENCES_FILE = "differences.csv"
TABLE_FILES = (CLIPS_FILE, DIFFERENCES_FILE)
REPORT_FILES = (RESULTS_FILE, PAGE_FILE, IMAGES_FILE, *TABLE_FILES)
CLIP_COLUMNS = ("clip", "section", "name", "duration", "points")
PAIR_COLUMNS = ("section", "metric", "first", "second", "clips", "wins", "losses", "mean", "low", "high", "better")


class _ReportSection(NamedTuple):
    name: str
    methods: Mapping[str, Any]
    """Each method's scores by name, the best method first."""
    metrics: list[str]
    primary_metric: str
    clips: list[tuple[str, dict[str, float], float | None]]
    """Each clip's key, its primary scores by method, and the best method's lead over the second. Sorted by lead."""


def write_report(
    results: Mapping[str, Any], failure_images: FailureImages, output_directory: Path, warnings: Sequence[str] = ()
) -> None:
    """Write REPORT_FILES. All derive from the stored results.json, so that `stir report` reproduces them."""
    write_json(output_directory / RESULTS_FILE, results)
    stored_results = read_json(output_directory / RESULTS_FILE)
    write_failure_images(output_directory, stored_results, failure_images)
    _write_clip_table(output_directory / CLIPS_FILE, stored_results)
    _write_difference_table(output_directory / DIFFERENCES_FILE, stored_results)
    page = _render_page(stored_results, failure_images, warnings)
    with replace_atomically(output_directory / PAGE_FILE) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8", errors="backslashreplace")  # a clip's name need not be UTF-8


def _write_clip_table(path: Path, results: Mapping[str, Any]) -> None:
    failures = {(failure["clip"], failure["row"]): failure["reason"] for failure in results["failures"]}
    rows = [
        scores
        | {"clip": key, "section": section, "name": name, "failure": failures.get((key, name))}
        | {"duration": clip.get("duration"), "points": clip.get("points")}
        for key, clip in results["clips"].items()
        for section in SECTIONS
        for name, scores in clip[section].items()
    ]
    present = dict.fromkeys(column for row in rows for column in row if column not in (*CLIP_COLUMNS, "failure"))
    metrics = [metric for metric in dict.fromkeys([*METRICS, *present]) if metric in present]
    _write_csv(path, [*CLIP_COLUMNS, *metrics, "failure"], rows)


def _write_difference_table(path: Path, results: Mapping[str, Any]) -> None:
    rows = [row | dict(zip(("low", "high"), row["interval"] or (), strict=False)) for row in results["differences"]]
    _write_csv(path, PAIR_COLUMNS, rows)


def _write_csv(path: Path, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
    with (
        replace_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        for cells in [columns, *([row.get(column) for column in columns] for row in rows)]:
            csv.writer(file).writerow([escape_cell(cell) if isinstance(cell, str) else cell for cell in cells])


def _render_page(results: Mapping[str, Any], failure_images: FailureImages, warnings: Sequence[str]) -> str:
    sections = [_build_section(results, name) for name in SECTIONS if results[name]]
    primary_metric = next((section.primary_metric for section in sections if section.primary_metric), "")
    clips = results["clips"].values()
    hardware_names, hardware_marks = _collect_hardware(results)
    renderer = ReportChartRenderer(results)
    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {
        "format_number": format_number,
        "format_count": format_count,
        "format_significance": comparison.format_significance,
        "format_effect_size": comparison.format_effect_size,
    }
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    return template.render(
        results=results,
        warnings=warnings,
        sections=sections,
        definitions=METRICS,
        used_metrics=select_table_metrics([scores for section in sections for scores in section.methods.values()]),
        primary_metric=primary_metric,
        main_comparisons=list(comparison.select_main_comparisons(results)),
        min_clip_count=comparison.MIN_CLIP_COUNT,
        unlabelled_count=sum(NO_LABELS_KEY in clip for clip in clips),
        has_native_pixels=any(NATIVE_PIXELS_KEY in clip for clip in clips),
        has_intervals=any(any(section.values()) for section in results["intervals"].values()),
        has_reimplementations=any(
            method.get("reimplementation") for section in SECTIONS for method in results["methods"][section].values()
        ),
        published=published.find_by_results(results),
        challenge=published.STIR_2025,
        challenge_gpu=published.GPU_2025,
        hardware_names=hardware_names,
        hardware_marks=hardware_marks,
        latency_chart=renderer.render_latency_chart(primary_metric, hardware_marks) if primary_metric else None,
        curves=list(renderer.render_curves()),
        failure_images=failure_images,
        trackers_without_images=[
            name for name in results[TRACKERS] if name not in failure_images[TRACKERS] and name != CONTROL.name
        ],
    )


def _build_section(results: Mapping[str, Any], section: str) -> _ReportSection:
    metric = get_primary_metric(results, section)
    ranking = comparison.rank_methods(results, section, metric)
    differences = {}
    if len(ranking) > 1:
        differences = comparison.compute_clip_differences(results, section, metric, *ranking[:2])
    clips = []
    for key, clip in results["clips"].items():
        if values := {name: scores[metric] for name, scores in clip[section].items() if scores.get(metric) is not None}:
            # Adding 0.0 turns -0.0 into 0.0.
            lead = METRICS[metric].direction * differences[key] + 0.0 if key in differences else None
            clips.append((key, values, lead))
    clips.sort(key=lambda clip: clip[2] or 0)
    methods = {name: results[section][name] for name in (*ranking, *results[section])}
    return _ReportSection(section, methods, select_table_metrics(methods.values()), metric, clips)


def _collect_hardware(results: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Return the distinct hardware that latency was measured on and, if it varies, each method's footnote mark."""
    by_method = {
        name: results["hardware"][section][name]
        for section in SECTIONS
        for name, scores in results[section].items()
        if scores["latency_ms"]["p95"] is not None
    }
    hardware_names = list(dict.fromkeys(by_method.values()))
    marks = {name: f"({hardware_names.index(hardware) + 1})" for name, hardware in by_method.items()}
    return hardware_names, marks if len(hardware_names) > 1 else {}
