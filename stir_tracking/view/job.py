"""Converts annotations to a tracking job, and to the points files and `stir track` command with the same output."""

import shlex
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from stir_tracking.pipeline.job import TrackingJob
from stir_tracking.settings import Settings, TrackerSettings
from stir_tracking.sources.queries import Query, format_points_file
from stir_tracking.sources.source import SourceConfig
from stir_tracking.view.annotations import Annotations, RegionAnnotation

POINTS_FILE = "points.csv"
REGION_FILE = "regions/{}.csv"


def create_job(annotations: Annotations, source: SourceConfig, settings: TrackerSettings) -> TrackingJob:
    distances = []
    for distance in annotations.distances:
        endpoint_names = [point.name for point in distance.endpoints]
        distances.append([*endpoint_names, distance.custom_name] if distance.custom_name else endpoint_names)
    return TrackingJob(
        source,
        points=_create_point_queries(annotations),
        regions={region.name: _create_corner_queries(region) for region in annotations.regions},
        distances=distances,
        grid=0,
        start=None if annotations.start_frame is None else f"{annotations.start_frame}f",
        end=None if annotations.end_frame is None else f"{annotations.end_frame}f",
        backward=annotations.should_track_backward,
        units="pixels",
        settings=settings,
    )


def format_points_files(annotations: Annotations, invalid_ids: Container[str]) -> dict[str, str]:
    """Return the text of each points file by its relative path, except files that would contain an invalid item."""
    files = {}
    if annotations.points and not any(point.id in invalid_ids for point in annotations.points):
        files[POINTS_FILE] = format_points_file(_create_point_queries(annotations))
    for region in annotations.regions:
        if region.id not in invalid_ids:
            files[REGION_FILE.format(region.name)] = format_points_file(_create_corner_queries(region))
    return files


def format_command(job: TrackingJob, points_directory: Path) -> str:
    """Return the shell command that runs `job`. tracked.json stores it, so a change makes stored runs outdated."""
    source = job.source
    arguments: list[Any] = ["stir", "track", source.input.absolute()]
    if source.right:
        arguments += ["--right", source.right.absolute()]
    if source.calibration:
        arguments += ["--calibration", *(path.absolute() for path in source.calibration)]
    values_by_flag = {
        "--left-topic": source.left_topic,
        "--right-topic": source.right_topic,
        "--fps": source.fps,
        "--points": points_directory / POINTS_FILE if job.points else None,
        "--grid": None if job.points else 0,
        "--units": job.units,
        "--start": job.start,
        "--end": job.end,
    }
    for flag, value in values_by_flag.items():
        if value is not None:
            arguments += [flag, value]
    for name in job.regions:
        arguments += ["--region", points_directory / REGION_FILE.format(name)]
    for distance in job.distances:
        arguments += ["--distance", *distance]
    if job.backward:
        arguments.append("--backward")
    arguments += [*_format_setting_flags(source.settings), *_format_setting_flags(job.settings)]
    return shlex.join(map(str, arguments))


def _format_setting_flags(settings: Settings) -> Iterator[str]:
    for name, definition in settings.definitions():
        value = getattr(settings, name)
        if value != definition.default and name != "history":  # `stir track` has no such flag
            flag = f"--{name.replace('_', '-')}"
            yield flag if value is True else f"{flag}={value}"


def _create_point_queries(annotations: Annotations) -> list[Query]:
    return [Query(*point.pixel, point.frame, point.name, point.name) for point in annotations.points]


def _create_corner_queries(region: RegionAnnotation) -> list[Query]:
    return [Query(*corner, region.frame, region.name) for corner in region.corners]
