"""Finishes an evaluation run: writes its output files, summarizes it for the terminal, and decides if it failed."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stir_tracking.datasets import surgwmbench
from stir_tracking.datasets.dataset import SURGWMBENCH, Dataset
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import NO_LABELS_KEY, ClipResults, MethodKey
from stir_tracking.evaluation.comparison import format_significance, select_main_comparisons
from stir_tracking.evaluation.metric_definitions import format_count, format_score_table
from stir_tracking.evaluation.prediction_files import PREDICTION_FILES, write_prediction_files
from stir_tracking.evaluation.report import published
from stir_tracking.evaluation.report.failure_images import select_failure_images
from stir_tracking.evaluation.report.writer import REPORT_FILES, write_report
from stir_tracking.evaluation.summary import collect_clip_metadata, emit_failure_warnings, summarize_results

RESULT_FILES = (*REPORT_FILES, *PREDICTION_FILES)


def write_results(
    dataset: Dataset,
    clip_results: ClipResults,
    methods: Sequence[MethodKey],
    settings: Mapping[str, Any],
    output_directory: Path,
    hardware: str = "",
) -> dict[str, Any]:
    """Write RESULT_FILES, and return the content of results.json. `hardware` is what the methods ran on, if known."""
    reference = _find_published_results(dataset, clip_results, settings)
    in_vivo_collections = reference.in_vivo_collections if reference else ()
    if settings.get("in_vivo"):
        in_vivo_collections = settings["in_vivo"].split(",")
    settings = {"dataset": dataset.format_name, "root": str(dataset.root), **settings}
    results = summarize_results(clip_results, methods, settings, in_vivo_collections, hardware)
    results["published"] = reference and reference.source
    write_prediction_files(dataset, clip_results, methods, output_directory)
    write_report(results, select_failure_images(results, clip_results, methods), output_directory)
    emit_failure_warnings(results)
    return results


def format_results_summary(results: Mapping[str, Any]) -> str:
    """Return the table of scores and the main comparisons, for the terminal."""
    lines = [format_score_table(results), ""]
    for metric, comparisons in select_main_comparisons(results):
        lines += [f"{metric}: {format_significance(comparison)}" for comparison in comparisons]
    text = "\n".join(lines).rstrip()
    clips = results["clips"].values()
    if unlabelled_count := sum(NO_LABELS_KEY in clip for clip in clips):
        text += f"\n\nNot scored, for lack of labels: {unlabelled_count} of {format_count(len(clips), 'clip')}."
    return text


def check_run_succeeded(results: Mapping[str, Any]) -> None:
    """Raise StirError if a method crashed, or failed on every clip. A run tolerates individual corrupt clips."""
    clip_count = len(results["clips"])
    for name in dict.fromkeys(failure["row"] for failure in results["failures"]):
        failures = [failure for failure in results["failures"] if failure["row"] == name]
        if crash_count := sum(failure["crashed"] for failure in failures):
            raise StirError(f"the run failed: {name} crashed on {crash_count} of {clip_count} clips")
        if len(failures) == clip_count:
            raise StirError(f"the run failed: no clip of {results['settings']['root']} could be read completely")


def describe_hardware(device: str) -> str:
    """Return the CPU model, the core count and any GPU model for `device`, and nothing that identifies the host."""
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpu_info.read_text()) if cpu_info.exists() else None
    description = f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores"
    if device.startswith("cuda"):
        import torch

        description += f", {torch.cuda.get_device_name(device)}"
    return description


def _find_published_results(
    dataset: Dataset, clip_results: ClipResults, settings: Mapping[str, Any]
) -> published.PublishedResults | None:
    if dataset.format_name == SURGWMBENCH and settings.get("split") == "test":
        clip_count = len(surgwmbench.find_clips(dataset.entries[0].metadata["root"], "all"))
        return published.SURGWMBENCH if clip_count == published.SURGWMBENCH_CLIP_COUNT else None
    return published.find_by_clips(collect_clip_metadata(clip_results).values())
