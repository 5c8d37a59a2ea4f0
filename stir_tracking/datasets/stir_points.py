"""STIR's point files, for labels and predictions: `{clip: [[x, y], ...]}`, or `[[X, Y, Z], ...]` in millimetres."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stir_tracking.datasets.clips import LAST_FRAME_STAMP, Clip, is_outside
from stir_tracking.datasets.stir import get_clip_key
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size, format_size
from stir_tracking.utils.text import read_json


class EndpointLabels(NamedTuple):
    """A clip's start and end labels, in pixels or in millimetres."""

    queries: Array
    """A row per required prediction. Pixels even in 3D, unless only the 3D start labels are known."""
    starts: Array
    """The control's prediction."""
    ends: Array
    outside_count: int = 0
    """The number of end labels that were excluded as invalid or outside the image."""


def read_points(path: Path) -> dict[str, Array]:
    """Return the (N, 2) or (N, 3) points of a point file, by clip key."""
    content = read_json(path)
    points = {}
    try:
        for name, rows in content.items():
            values = np.array(rows, float, ndmin=2) if rows else np.empty((0, 2))
            if values.ndim != 2 or values.shape[1] not in (2, 3):
                raise ValueError(name)
            points[get_clip_key(name)] = values
    except (AttributeError, OverflowError, TypeError, ValueError):
        raise StirError(f"{path} must map each clip to a list of [x, y] or [X, Y, Z]") from None
    if len(points) < len(content):
        raise StirError(f"{path} names a clip twice, under different roots: remove one")
    return points


def get_dimension(points: dict[str, Array], path: Path) -> int:
    """Return 2 or 3, for `points` that were read from `path`."""
    dimensions = {values.shape[1] for values in points.values() if len(values)}
    if len(dimensions) != 1:
        raise StirError(f"{path} must contain points that are all 2D or all 3D")
    return dimensions.pop()


def get_endpoint_labels(clip: Clip, dimension: int) -> EndpointLabels:
    """Return the labels of a clip under the NEAREST protocol in the units of a point file."""
    starts, ends = (
        1000 * labels.positions if dimension == 3 else labels.pixels
        for labels in (clip.queries, clip.labels[LAST_FRAME_STAMP])
    )
    return EndpointLabels(clip.queries.pixels, starts, ends)


def read_endpoint_labels(
    end_file: Path, start_files: Sequence[Path], dimension: int, size: Size
) -> dict[str, EndpointLabels]:
    """Return the labels by clip key. Start labels are required: only they give the required prediction count."""
    ends_by_clip = read_points(end_file)
    if get_dimension(ends_by_clip, end_file) != dimension:
        raise StirError(f"the predictions and {end_file} must both be 2D or both be 3D")
    starts_by_dimension = {get_dimension(points := read_points(path), path): points for path in start_files}
    queries = starts_by_dimension.get(2, starts_by_dimension.get(dimension))
    if queries is None:
        raise StirError(
            "omitted and extra predictions cannot be detected without the 2D start labels: "
            f"pass them as `queries`, or pass the dataset's directory instead of {end_file}"
        )
    if missing_keys := [key for key, ends in ends_by_clip.items() if len(ends) and key not in queries]:
        raise StirError(f"the start labels lack {missing_keys[0]}, which {end_file} has: use files of one dataset")
    if dimension == 2 and any(is_outside(pixels, size).any() for pixels in queries.values()):
        raise StirError(f"some start labels lie outside a {format_size(size)} image: set `size` to the image size")
    clips = {}
    for key, ends in ends_by_clip.items():
        is_in_view = ends[:, -1] > 0 if dimension == 3 else ~is_outside(ends, size)
        is_scored = np.isfinite(ends).all(1) & is_in_view
        starts = starts_by_dimension.get(dimension, {}).get(key, ends[:0])
        clips[key] = EndpointLabels(queries.get(key, ends[:0]), starts, ends[is_scored], int((~is_scored).sum()))
    return clips


def find_start_files(end_file: Path, explicit_files: Sequence[Path]) -> list[Path]:
    """Return `explicit_files`, or else the start file beside `end_file`, preceded by their 2D counterparts."""
    start_name = re.sub(r"GT_(\dD)_end", r"Query_\1", end_file.name)
    default_file = end_file.with_name(re.sub(r"(?<![a-z])end(?![a-z])", "start", start_name))
    files = list(explicit_files)
    if not files and default_file != end_file and default_file.is_file():
        files = [default_file]
    files_2d = (path.with_name(path.name.replace("gt_3d_", "gt_").replace("_3D_", "_2D_")) for path in files)
    return [path for path in files_2d if path not in files and path.is_file()] + files
