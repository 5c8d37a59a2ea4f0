"""Merges the results of several runs, provided that they score the same clips by the same rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stir_tracking.datasets.dataset import BAGS
from stir_tracking.errors import StirError
from stir_tracking.evaluation.clip_result import (
    CONTROL,
    DIGEST_KEY,
    FORECASTERS,
    HOLD,
    NATIVE_PIXELS_KEY,
    SECTIONS,
    TRACKERS,
    MethodKey,
)
from stir_tracking.evaluation.comparison import COMPARED_METRICS, compare_methods
from stir_tracking.evaluation.metric_definitions import format_count
from stir_tracking.evaluation.metrics import REFERENCE_WIDTH
from stir_tracking.evaluation.report.failure_images import FailureImages, read_failure_images
from stir_tracking.evaluation.report.writer import RESULTS_FILE
from stir_tracking.evaluation.summary import EX_VIVO, IN_VIVO, apply_accuracy_gate
from stir_tracking.utils.atomic_write import SCHEMA_VERSION
from stir_tracking.utils.text import read_json

STATIC_METHOD_METRICS = {CONTROL: ("delta_avg_2d", "endpoint_error_2d", "accuracy", "ade_15"), HOLD: ("ade_15",)}
"""These methods never move a point, so these scores depend only on the labels and the scoring rules."""
MISMATCH_HINT = "pass results of the same data, or make a separate report for each"


class MergedRuns(NamedTuple):
    results: dict[str, Any]
    failure_images: FailureImages
    warnings: list[str]


@dataclass
class _StoredRun:
    path: Path
    name: str
    results: dict[str, Any]
    failure_images: FailureImages
    merged_names: dict[MethodKey, str] = field(default_factory=dict)
    """The name in the merged results of each method that is taken from this run."""

    @property
    def methods(self) -> list[MethodKey]:
        return [MethodKey(section, name) for section in SECTIONS for name in self.results[section]]

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.results["settings"])

    def get_totals(self, method: MethodKey) -> dict[str, Any]:
        return dict(self.results[method.section][method.name])

    def get_clip_scores(self, key: str, method: MethodKey) -> dict[str, Any]:
        return dict(self.results["clips"].get(key, {}).get(method.section, {}).get(method.name, {}))

    def find_scored_clips(self) -> set[str]:
        """Return the keys of the scored clips or, if there are none, of the tracked clips."""
        metrics = {
            key: {metric for method in self.methods for metric in self.get_clip_scores(key, method)}
            for key in self.results["clips"]
        }
        scored_keys = {key for key in metrics if metrics[key] & set(COMPARED_METRICS)}
        return scored_keys or {key for key in metrics if metrics[key]}

    def get_hardware(self) -> dict[str, dict[str, str]]:
        """Return each method's hardware, by section. The placeholder for unknown hardware differs between runs."""
        hardware = self.results.get("hardware", {})
        placeholder = f"a machine that {self.name} does not name"
        return {
            section: {name: str(hardware.get(section, {}).get(name) or placeholder) for name in self.results[section]}
            for section in SECTIONS
        }


def find_result_files(paths: Sequence[Path], output_directory: Path) -> list[Path]:
    """Return `paths` without duplicates, each directory replaced by its results.json or those of its subdirectories."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif (path / RESULTS_FILE).exists():
            files.append(path / RESULTS_FILE)
        else:
            candidates = sorted(path.glob(f"[!.]*/{RESULTS_FILE}"))
            nested_files = [file for file in candidates if file.parent.resolve() != output_directory.resolve()]
            if not nested_files:
                raise StirError(
                    f"{path} contains no {RESULTS_FILE}: pass the `output_directory` of stir evaluate or stir score"
                )
            files += nested_files
    return list({path.resolve(): path for path in files}.values())


def merge_runs(files: Sequence[Path]) -> MergedRuns:
    """Merge results.json `files`. Raise StirError if one is invalid, or two are not comparable."""
    names = [path.resolve().parent.name if path.name == RESULTS_FILE else path.stem for path in files]
    if len(set(names)) < len(names):
        names = [str(path).removesuffix(f"/{RESULTS_FILE}") for path in files]
    runs = [_read_run(path, name) for path, name in zip(files, names, strict=True)]
    for first, second in combinations(runs, 2):
        if conflict := next(_find_conflicts(first, second), ""):
            raise StirError(f"{first.path} and {second.path} cannot be compared: {conflict}")
    warnings = [*_assign_merged_names(runs), *_find_comparability_warnings(runs)]
    return MergedRuns(_merge_results(runs), _merge_tables(runs, [run.failure_images for run in runs]), warnings)


def _read_run(path: Path, name: str) -> _StoredRun:
    results = read_json(path)
    try:
        if results["schema_version"] > SCHEMA_VERSION:
            raise StirError(f"{path} was written by a later version: upgrade stir_tracking to read it")
        _validate_schema(results)
    except StirError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise StirError(f"{path} is not the {RESULTS_FILE} of stir evaluate or stir score: {error!r}") from None
    return _StoredRun(path, name, results, read_failure_images(path.parent, results))


def _validate_schema(results: Any) -> None:
    """Access every field that the report needs, so that a missing key or a wrong type raises here."""
    numbers = [clip.get(name) for clip in results["clips"].values() for name in ("duration", "points", "width")]
    numbers += [group["clips"] for group in results["groups"].values()]
    for section in SECTIONS:
        for name, scores in results[section].items():
            numbers += [value for metric, value in scores.items() if metric != "latency_ms"]
            numbers += [scores["latency_ms"][statistic] for statistic in ("mean", "p95", "p99")]
            # Unlike the other numbers, a bound must not be null: the addition raises TypeError.
            for low, high in results["intervals"][section][name].values():
                numbers += [low + 0, high + 0]
        for table in (*results["clips"].values(), *results["groups"].values()):
            numbers += [value for scores in table[section].values() for value in scores.values()]
    if invalid := [value for value in numbers if not isinstance(value, int | float | None)]:
        raise ValueError(f"{invalid[0]!r:.40} is not a number")
    strings = [failure[name] for failure in results["failures"] for name in ("clip", "row", "reason")]
    strings += [note[name] for note in results.get("notes", ()) for name in ("clip", "reason")]
    strings.append(results["settings"].get("dataset", ""))
    strings += [method.get("back_end", "") for section in SECTIONS for method in results["methods"][section].values()]
    if not (results["clips"] and all(isinstance(value, str) for value in strings)):
        raise ValueError("it has no clips, or a name that is not a string")


def _get_format_names(runs: Sequence[_StoredRun]) -> list[str]:
    """Return the runs' dataset formats without BAGS, because bags can be converted from any format."""
    return [name for run in runs if (name := run.settings.get("dataset", BAGS)) != BAGS]


def _find_conflicts(first: _StoredRun, second: _StoredRun) -> Iterator[str]:
    if len(format_names := set(_get_format_names([first, second]))) > 1:
        yield f"their datasets are {' and '.join(sorted(format_names))}: {MISMATCH_HINT}"
    keys = first.find_scored_clips()
    if unmatched := sorted(keys ^ second.find_scored_clips()):
        yield f"only one of them scores {format_count(len(unmatched), 'clip')}, such as {unmatched[0]}: {MISMATCH_HINT}"
    if first.results[FORECASTERS] and second.results[FORECASTERS]:
        for name in ("noise", "mask"):
            if first.settings.get(name) != second.settings.get(name):
                yield f"their forecasters were evaluated with different `{name}`: evaluate both with the same value"
    failed = {(failure["clip"], failure["row"]) for run in (first, second) for failure in run.results["failures"]}
    for key in sorted(keys):
        clips = (first.results["clips"][key], second.results["clips"][key])
        native_clips = [clip for clip in clips if NATIVE_PIXELS_KEY in clip]
        if len(native_clips) == 1 and native_clips[0].get("width") != REFERENCE_WIDTH:
            yield "one uses native pixels, as STIR 2026 does, and one scales them to 1280: evaluate the latter again"
        for name in ("protocol", "points", "width", DIGEST_KEY):
            if len({str(clip[name]) for clip in clips if name in clip}) > 1:
                yield f"their labels of {key} differ: {MISMATCH_HINT}"
        for method, metrics in STATIC_METHOD_METRICS.items():
            if (key, method.name) not in failed and not _has_equal_scores(first, second, key, method, metrics):
                yield f"{method.name} scores differently on {key}, so their labels or rules differ: {MISMATCH_HINT}"


def _has_equal_scores(
    first: _StoredRun, second: _StoredRun, key: str, method: MethodKey, metrics: Sequence[str]
) -> bool:
    """Compare those of `metrics` that both runs have for `method` on the clip `key`."""
    first_scores = first.get_clip_scores(key, method)
    second_scores = second.get_clip_scores(key, method)
    common = [metric for metric in metrics if metric in first_scores and metric in second_scores]
    values = np.array([[scores[metric] for metric in common] for scores in (first_scores, second_scores)], float)
    return bool(np.allclose(values[0], values[1], atol=1e-6, equal_nan=True))


def _assign_merged_names(runs: Sequence[_StoredRun]) -> list[str]:
    """Fill each run's `merged_names`, and return a warning for each name that is ambiguous.

    A result that several runs contain appears once. Different results under one name get their run's name appended.
    """
    runs_by_method: dict[MethodKey, list[_StoredRun]] = {}
    candidates = [(run, method) for run in runs for method in run.methods]
    candidates.sort(key=lambda candidate: -len(candidate[0].get_totals(candidate[1])))  # the most complete first
    for run, method in candidates:
        if not any(_is_duplicate(method, run, other) for other in runs_by_method.setdefault(method, [])):
            runs_by_method[method].append(run)
    used_keys = {method for method, distinct_runs in runs_by_method.items() if len(distinct_runs) == 1}
    warnings = []
    for method, distinct_runs in runs_by_method.items():
        if len(distinct_runs) == 1:
            distinct_runs[0].merged_names[method] = method.name
            continue
        for run in distinct_runs:
            name = f"{method.name} [{run.name}]"
            while MethodKey(method.section, name) in used_keys:
                name += "'"
            used_keys.add(MethodKey(method.section, name))
            run.merged_names[method] = name
        names = ", ".join(run.merged_names[method] for run in runs if method in run.merged_names)
        warnings.append(f"{len(distinct_runs)} different runs are named {method.name}, and are shown as {names}")
    return warnings


def _is_duplicate(method: MethodKey, run: _StoredRun, other: _StoredRun) -> bool:
    """Return whether `other` has all the scores of `run` for `method`. Only a static method may differ in latency."""
    totals = run.get_totals(method)
    other_totals = other.get_totals(method)
    if method not in STATIC_METHOD_METRICS and totals["latency_ms"] != other_totals["latency_ms"]:
        return False
    if not totals.keys() <= other_totals.keys():
        return False
    metrics = [metric for metric in totals if metric not in ("latency_ms", "measured", "dropped")]
    return all(_has_equal_scores(run, other, key, method, metrics) for key in run.find_scored_clips())


def _find_comparability_warnings(runs: Sequence[_StoredRun]) -> Iterator[str]:
    legacy_files = [str(run.path) for run in runs if "notes" not in run.results]
    if 0 < len(legacy_files) < len(runs):
        yield f"release 0.1.0 wrote {', '.join(legacy_files)}, and penalized missed and repeated points less"
    for name in ("dense", "pace"):
        if len({str(run.settings[name]) for run in runs if name in run.settings}) > 1:
            yield f"the runs differ in `{name}`, so their trackers did not receive the same frames"


def _merge_tables(runs: Sequence[_StoredRun], tables: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Merge one table per run, each keyed by section and method name, under the merged names."""
    merged: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for run, table in zip(runs, tables, strict=True):
        for method in run.methods:
            if method in run.merged_names and method.name in table.get(method.section, ()):
                merged[method.section][run.merged_names[method]] = table[method.section][method.name]
    return merged


def _merge_results(runs: Sequence[_StoredRun]) -> dict[str, Any]:
    totals = _merge_tables(runs, [run.results for run in runs])
    failures = [
        failure | {"row": name}
        for run in runs
        for failure in run.results["failures"]
        for method, name in run.merged_names.items()
        if method.name == failure["row"]
    ]
    notes = [note for run in runs for note in run.results.get("notes", ())]
    clips = {}
    for key in dict.fromkeys(key for run in runs for key in run.results["clips"]):
        versions = [run.results["clips"].get(key, {}) for run in runs]
        clips[key] = {name: value for clip in versions for name, value in clip.items()} | _merge_tables(runs, versions)
    results = {
        "schema_version": SCHEMA_VERSION,
        "settings": _merge_settings(runs),
        "runs": [{"file": str(run.path), "settings": run.settings} for run in runs],
        **totals,
        "methods": _merge_tables(runs, [run.results["methods"] for run in runs]),
        "hardware": _merge_tables(runs, [run.get_hardware() for run in runs]),
        "accuracy_gate": apply_accuracy_gate(totals[TRACKERS], failures),
        "intervals": _merge_tables(runs, [run.results["intervals"] for run in runs]),
        "groups": dict(_merge_groups(runs)),
        "failures": failures,
        "notes": [note for index, note in enumerate(notes) if note not in notes[:index]],
        "clips": clips,
        "published": next((run.results["published"] for run in runs if run.results.get("published")), None),
    }
    return results | {"differences": compare_methods(results)}


def _merge_settings(runs: Sequence[_StoredRun]) -> dict[str, Any]:
    settings = {
        name: value for name, value in runs[0].settings.items() if all(value == run.settings.get(name) for run in runs)
    }
    if format_names := _get_format_names(runs):
        settings["dataset"] = format_names[0]
    return settings | {"shared": any(run.settings.get("shared") for run in runs)}


def _merge_groups(runs: Sequence[_StoredRun]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the groups that have the same clips in every run."""
    has_same_in_vivo_setting = len({str(run.settings.get("in_vivo", "")) for run in runs}) == 1
    for name, first_group in runs[0].results["groups"].items():
        groups = [run.results["groups"].get(name, {}) for run in runs]
        has_same_size = all(group.get("clips") == first_group["clips"] for group in groups)
        if has_same_size and (has_same_in_vivo_setting or name not in (IN_VIVO, EX_VIVO)):
            yield name, {"clips": first_group["clips"], **_merge_tables(runs, groups)}
