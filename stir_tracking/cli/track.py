"""Tracks points and regions in a video, an image directory or a bag."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_setting_flags, add_source_flags, read_settings, read_source
from stir_tracking.settings import TrackerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(parser)
    selection = parser.add_argument_group("what to track")
    selection.add_argument(
        "--points",
        type=Path,
        metavar="FILE",
        help="CSV with u, v and an optional frame and name, or JSON pairs. Default: a grid over the illuminated area.",
    )
    selection.add_argument("--grid", type=int, metavar="N", help="A grid with N points along the longer side. 0: none.")
    selection.add_argument(
        "--mask", type=Path, metavar="IMAGE", help="Restrict the grid to the non-black pixels of this image."
    )
    selection.add_argument(
        "--region",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="Measure area and strain within this outline, a points file whose stem is the region's name. Repeatable.",
    )
    selection.add_argument(
        "--distance",
        nargs="+",
        action="append",
        default=[],
        metavar=("A B", "NAME"),
        help="Measure the distance between two points, each a name or an id. NAME is optional. Repeatable.",
    )
    selection.add_argument(
        "--units",
        choices=["auto", "pixels", "fractions"],
        default="auto",
        help="Pixels, or fractions of the image size. auto: pixels, but an error if all coordinates are within 0 to 1.",
    )
    selection.add_argument(
        "--start", metavar="T", help="Seconds from the first frame, as 2.5 or 1:02.5, or a frame: 120f."
    )
    selection.add_argument("--end", metavar="T", help="The last time or frame to track, in the format of --start.")
    selection.add_argument("--backward", action="store_true", help="Also track each point backward from its frame.")
    parser.add_argument("--video", action="store_true", help="Also write overlay.mp4.")
    add_output_flag(parser)
    add_setting_flags(parser, TrackerSettings, skip=["history"])


def run(options: argparse.Namespace) -> None:
    from tqdm import tqdm

    from stir_tracking.pipeline.job import TrackingJob
    from stir_tracking.pipeline.track_job import run_job
    from stir_tracking.regions import check_names
    from stir_tracking.sources.queries import read_queries

    check_names(path.stem for path in options.region)
    job = TrackingJob(
        read_source(options),
        read_queries(options.points) if options.points else (),
        {path.stem: read_queries(path) for path in options.region},
        options.distance,
        grid=options.grid,
        mask=options.mask,
        start=options.start,
        end=options.end,
        backward=options.backward,
        video=options.video,
        units=options.units,
        settings=read_settings(options, TrackerSettings),
        files={"points": options.points, "region": options.region},
    )
    with tqdm(unit="frame", disable=None, delay=0.5) as progress_bar:

        def update_progress(completed_count: int, total_count: int) -> None:
            progress_bar.total = total_count
            progress_bar.update(completed_count - progress_bar.n)

        summary = run_job(job, options.out, update_progress)
    region_noun = "region" if len(job.regions) == 1 else "regions"
    regions = f" and {len(job.regions)} {region_noun}" if job.regions else ""
    space = "3D" if summary["has_3d"] else "2D"
    frame_count = summary["tracked_frames"]
    print(f"Tracked {summary['points']} points{regions} through {frame_count} frames in {space}: see {options.out}")
