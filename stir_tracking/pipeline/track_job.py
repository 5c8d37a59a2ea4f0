"""Tracks a recording into an output directory, for `stir track` and `stir view`."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import chain, count
from pathlib import Path
from typing import Any

from stir_tracking.baselines.registry import describe_tracker
from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Frame
from stir_tracking.outputs.overlay import OverlayOutline
from stir_tracking.outputs.region_tables import REGION_FILES, region_tables
from stir_tracking.outputs.table import TRACK_COLUMNS, format_text_cells, format_track_rows, open_partial_table
from stir_tracking.outputs.video import open_overlay_writer
from stir_tracking.pipeline.frame_sequence import RecordingSequence
from stir_tracking.pipeline.job import TrackingJob
from stir_tracking.pipeline.measures import RunMeasurer
from stir_tracking.pipeline.sequence_runner import SequenceRunner, TrackedFrame, create_offline_tracker
from stir_tracking.pipeline.statistics import RunStatistics
from stir_tracking.sources.queries import Query
from stir_tracking.sources.recording import ALL_FRAMES, Recording
from stir_tracking.sources.seeking import FrameRange, find_frame_range
from stir_tracking.tracking.tracker import Tracker
from stir_tracking.tracks import select_rows
from stir_tracking.utils.atomic_write import SCHEMA_VERSION, write_json
from stir_tracking.utils.output_directory import check_writable, stage_outputs

MIN_PEAK_INTENSITY = 17  # of 255
PARTIAL_TABLE = "tracks.partial.csv"
TRACK_FILES = ("tracks.csv", "summary.json", "overlay.mp4", *REGION_FILES)


def run_job(
    job: TrackingJob,
    output_directory: Path,
    on_progress: Callable[[int, int], object] = lambda completed_count, total_count: None,
) -> dict[str, Any]:
    """Write the results of `job`, and return the content of summary.json.

    To cancel, raise from `on_progress`. After a failure, the completed rows are in `PARTIAL_TABLE`.
    """
    recording, camera = job.source.open_with_camera()
    sequence = RecordingSequence(recording, _find_frame_range(job, recording))
    points = job.resolve_queries(job.points, sequence) + job.build_grid_queries(sequence)
    if sequence.first_frame.left.max() < MIN_PEAK_INTENSITY and (job.points or job.regions):
        message = "the first image is nearly black: if it has 8 to 12 bits in a 16-bit file, scale it to the full range"
        warnings.warn(message, StirWarning, stacklevel=1)
    outlines = {name: job.resolve_queries(vertices, sequence) for name, vertices in job.regions.items()}
    measures = RunMeasurer(points, outlines, job.distances, sequence.size)
    queries = [*points, *measures.seeds]
    _check_point_count(len(points), len(measures.seeds), job.settings.max_points)
    sequence.check_queries(queries, job.settings.max_points, has_explicit_end=bool(job.end))
    check_writable(output_directory, _list_output_files(job), job.input_paths)

    pass_count = 2 if job.backward and sequence.needs_backward_pass(queries) else 1
    total_count = pass_count * sequence.frame_range.frame_count
    completed_counter = count(1)
    partial_table = output_directory / PARTIAL_TABLE
    with stage_outputs(
        output_directory, "track", TRACK_FILES, job.input_paths, {"tracks.csv": PARTIAL_TABLE}
    ) as staging_directory:
        runner = SequenceRunner(
            create_offline_tracker(job.settings, camera),
            queries,
            get_camera=recording.camera_lookup,
            should_keep_images=job.video,
            on_backward_step=measures.measure_backward,
            on_frame=lambda: on_progress(next(completed_counter), total_count),
            on_live_step=measures.track_regions,
        )
        with closing(sequence.run_tracker(runner, job.backward)) as steps:
            statistics = _write_results(steps, points, measures, recording, partial_table, staging_directory, job.video)
        summary = {
            "schema_version": SCHEMA_VERSION,
            **statistics.to_dict(),
            "image_size": sequence.size,
            "rate": recording.rate,
            "points": len(points),
            "source": job.source.to_dict(absolute=True),
            "settings": _summarize_settings(job, runner.tracker),
            "method": describe_tracker(job.settings.tracker),
            **measures.to_dict(),
            "queries": [
                {"id": index, "name": point.name, "u": point.u, "v": point.v, "frame": point.frame}
                for index, point in enumerate(points)
            ],
        }
        write_json(staging_directory / "summary.json", summary)
    if camera is not None and (reason := statistics.describe_missing_depth()):
        warnings.warn(reason, StirWarning, stacklevel=1)
    return summary


def _find_frame_range(job: TrackingJob, recording: Recording) -> FrameRange:
    """A bag is scanned before tracking only if its last frame number is required."""
    queries = chain(job.points, *job.regions.values())
    is_beyond_count = any(query.frame >= recording.frame_count for query in queries)  # lost messages have numbers too
    if job.start or job.end or job.backward or recording.stamps or is_beyond_count:
        return find_frame_range(recording, job.start, job.end)
    return FrameRange(ALL_FRAMES.first, ALL_FRAMES.last, recording.frame_count)


def _check_point_count(point_count: int, region_point_count: int, max_points: int) -> None:
    total_count = point_count + region_point_count
    if not total_count:
        raise StirError("there is nothing to track: specify points, a region or a grid")
    if point_count <= max_points < total_count:
        raise StirError(
            f"the regions need {region_point_count} points, so the total of {total_count} exceeds the limit of "
            f"{max_points}: increase `max_points`"
        )


def _list_output_files(job: TrackingJob) -> list[str]:
    names = ["tracks.csv", "summary.json", PARTIAL_TABLE]
    if job.video:
        names.append("overlay.mp4")
    if job.regions:
        names.extend(REGION_FILES)
    if job.distances:
        names.append("distances.csv")
    return names


def _write_results(
    steps: Iterator[TrackedFrame],
    points: Sequence[Query],
    measures: RunMeasurer,
    recording: Recording,
    table_path: Path,
    staging_directory: Path,
    should_write_video: bool,
) -> RunStatistics:
    statistics = RunStatistics(recording.is_stereo)
    name_cells = format_text_cells([point.name for point in points])
    first_step = next(steps)  # most input errors are raised here, before any file is written
    with ExitStack() as stack:
        table = stack.enter_context(open_partial_table(table_path))
        write_measurements = stack.enter_context(region_tables(staging_directory))
        write_overlay = None
        if should_write_video:
            write_overlay = stack.enter_context(open_overlay_writer(staging_directory / "overlay.mp4", recording.rate))
        table.write(f"{TRACK_COLUMNS},name\n".encode())
        for step in chain([first_step], steps):
            tracks = select_rows(step.tracks, step.tracks.ids < len(points)) if measures.seeds else step.tracks
            table.write(format_track_rows(step.number, tracks, [name_cells[tracks.ids]]))
            table.flush()  # before any other file can fill the disk
            regions, distances = measures.measure_forward(step)
            write_measurements(step.number, regions, distances)
            if write_overlay and step.image is not None:
                outlines = [OverlayOutline(region.name, region.outline, region.image_state) for region in regions]
                write_overlay(Frame(step.image, stamp=tracks.stamp), tracks, outlines)
            statistics.record_step(step)
            statistics.record_output(tracks, regions)
    return statistics


def _summarize_settings(job: TrackingJob, tracker: Tracker) -> dict[str, Any]:
    options = {name: getattr(job, name) for name in ("units", "grid", "mask", "start", "end", "backward", "video")}
    return {**job.source.to_dict(), **job.files, **options, **asdict(tracker.settings), "device": tracker.device}
