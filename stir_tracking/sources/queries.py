"""Reads and writes points files: CSV with u, v and an optional frame and name, or a JSON list of pairs."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.frames import Size
from stir_tracking.sources.tables import NAME_COLUMNS, TableRow, parse_table, read_table_text
from stir_tracking.utils.text import escape_cell, parse_json, unescape_cell

MAX_FILE_BYTES = 8 << 20
PIXEL_ALIASES = {"x": "u", "y": "v"}
_IMAGEJ_COLUMNS = {"area", "mean", "ch", "slice"}
_QUPATH_HEADER = re.compile(r"x\ty(\tclass(\tname)?(\tcolor)?|(\tname)?\tcolor)\n")
_FRAME_COLUMN = re.compile(
    r"(start|starting|first|query|init|initial|begin|from)?(frame(index|idx|number|num|nr|no|id)?|t)|start"
)
_AMBIGUOUS_COLUMN = re.compile(r"frame|slice|stamp|time|^start|^(t|ts|tms|tsec|sec|seconds|ms)$")


class Query(NamedTuple):
    """A point to track: its pixel in the left image, on the frame where tracking candidates."""

    u: float
    v: float
    frame: int
    location: str
    """The file and line, for error messages."""
    name: str = ""
    has_explicit_frame: bool = True
    """False if the file specifies no frame. The query then applies to the first tracked frame."""


def read_queries(path: Path) -> list[Query]:
    """Return the queries in a points file. Raises `StirError` if it has none, or is ambiguous."""
    text = read_table_text(path, MAX_FILE_BYTES)
    if text.lstrip().startswith(("[", "{")):
        queries = _parse_json_queries(text, path)
    else:
        rows = parse_table(text, path, ("u", "v"), PIXEL_ALIASES)
        frame_column = _find_frame_column(rows, path)
        queries = [_parse_query_row(row, frame_column) for row in rows]
        if _QUPATH_HEADER.match(text):  # QuPath puts integers at the corners of pixels
            queries = [query._replace(u=query.u - 0.5, v=query.v - 0.5) for query in queries]
    if not queries:
        raise StirError(f"{path} contains no points: add a row such as 640,512")
    return queries


def format_points_file(queries: Sequence[Query]) -> str:
    """Return the CSV text of a points file, from which `read_queries` restores `queries` exactly."""
    text = io.StringIO()
    rows = (
        [float(u), float(v), int(frame) if has_frame else "", escape_cell(" ".join(name.split()))]
        for u, v, frame, _, name, has_frame in queries
    )
    csv.writer(text, lineterminator="\n").writerows([["u", "v", "frame", "name"], *rows])
    return text.getvalue()


def _parse_query_row(row: TableRow, frame_column: str) -> Query:
    name = unescape_cell(next((row.cells[column] for column in NAME_COLUMNS if column in row.cells), ""))
    frame = row.parse_index(frame_column, 0)
    return Query(
        row.parse_float("u"), row.parse_float("v"), frame, row.location, name, bool(row.cells.get(frame_column))
    )


def convert_queries_to_pixels(queries: Sequence[Query], size: Size, units: str = "auto") -> list[Query]:
    """Return `queries` in pixels. `units` is pixels, fractions (of `size`), or auto, which rejects likely fractions."""
    if units == "fractions":
        return [query._replace(u=query.u * size[0] - 0.5, v=query.v * size[1] - 0.5) for query in queries]
    if units == "auto" and min(size) > 2 and all(abs(query.u) <= 1 and abs(query.v) <= 1 for query in queries):
        raise StirError(
            f"{queries[0].location}: all coordinates are within 0 to 1, like fractions of the image size: "
            "use pixels, or run stir track with `units` fractions or `units` pixels"
        )
    return list(queries)


def _find_frame_column(rows: list[TableRow], path: Path) -> str:
    """Return the name of the start frame column. An ambiguous candidate raises `StirError`, and is never ignored."""
    columns: dict[str, list[str]] = {}
    for name in {name: None for row in rows for name in row.cells}:
        cells = [row.cells.get(name, "") for row in rows]
        if any(cell[:1].isdecimal() for cell in cells):  # excludes text columns, such as ROS's frame_id
            columns[name] = cells
    if "frame" in columns and columns.get("", [])[:1] == ["1"] and _IMAGEJ_COLUMNS & columns.keys():
        raise StirError(f"{path} is from ImageJ, which counts frames from 1: keep only X, Y and Frame, and subtract 1")
    if "frame" in columns or any(row.cells.get("frame") for row in rows):
        return "frame"
    normalized_names = {name: re.sub(r"[\W_]", "", name) for name in columns}
    candidates = [name for name in columns if _FRAME_COLUMN.fullmatch(normalized_names[name])]
    candidates = [name for name in candidates if "frame" in name] or candidates
    if candidates:
        if any(columns[name] != columns[candidates[0]] for name in candidates):
            raise StirError(
                f"{path}: {' and '.join(candidates)} could each be the start frame: rename the correct one to frame"
            )
        has_fractions = any(re.search(r"[.,]\d*[1-9]", cell) for cell in columns[candidates[0]])
        if "frame" in candidates[0] or not has_fractions:
            return candidates[0]
    for name, cells in columns.items():
        if (
            normalized_names[name]
            and _AMBIGUOUS_COLUMN.search(normalized_names[name])
            and any(re.search("[1-9]", cell) for cell in cells)
        ):
            raise StirError(
                f"{path}: the column {name} may be a start time or frame: "
                "put 0-based frame numbers in a column named frame, or remove this column"
            )
    return "frame"


def _parse_json_queries(text: str, path: Path) -> list[Query]:
    pairs = parse_json(text, str(path))
    expected = "a JSON list of pairs such as [[640, 512], [700, 400]]"
    if isinstance(pairs, dict) or any(isinstance(pair, dict) for pair in pairs):
        raise StirError(f"{path} has named entries, as labelme and QuPath export: save the coordinates as {expected}")
    queries = []
    for index, pair in enumerate(pairs):
        try:
            u, v = map(float, pair if isinstance(pair, list) else ())
        except (TypeError, ValueError, OverflowError):
            raise StirError(f"{path} is not {expected}: entry {index} is {json.dumps(pair):.40}") from None
        queries.append(Query(u, v, 0, f"{path}, point {index}", has_explicit_frame=False))
    return queries
