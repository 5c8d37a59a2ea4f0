"""Draws figures, an overlay and 3D files from a run's tables, without tracking again."""

import argparse
import math
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="The output directory of stir track, or of stir convert --to csv.")
    add("--out", type=Path, metavar="DIR", help="The output directory. Default: RUN/plots.")
    add("--video", action="store_true", help="Also write the overlay as a video.")
    add(
        "--input",
        type=Path,
        help="The tracked video, image directory or bag, if it has moved or is not in the summary. Implies --video.",
    )
    add("--left-topic", help="The left image topic, if the input is a bag with several.")
    add(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="Plot only these points, regions and pairs, by id or name.",
    )
    add("--start", type=float, default=-math.inf, metavar="SECONDS", help="Where the time axis starts.")
    add("--end", type=float, default=math.inf, metavar="SECONDS", help="Where the time axis ends.")
    add("--frame", type=int, help="The frame of the overlay figure and PLY files. Default: the last well measured.")
    add("--in-image", action="store_true", help="Plot the image measurements even if 3D is available.")
    add("--strain", choices=["major", "minor"], default="major", help="The mapped strain. Default: major.")
    add("--trail", type=float, default=1.0, metavar="SECONDS", help="The trail length. Default: 1.")


def run(options: argparse.Namespace) -> None:
    from stir_tracking.outputs.plots import plot_run

    flags = {name: value for name, value in vars(options).items() if name not in ("command", "run")}
    paths = plot_run(options.run, **flags)
    names = dict.fromkeys(path.stem if path.suffix in (".png", ".pdf") else path.name for path in paths)
    print(f"Drew {', '.join(names)}: see {paths[0].parent}")
