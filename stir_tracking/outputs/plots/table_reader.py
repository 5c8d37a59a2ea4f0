"""Reads a run's tables into column arrays, also after a spreadsheet has saved them.

The header and cell syntax are those of `sources.tables`. Rows are converted in chunks, because a table can have
millions of them, and `parse_table` keeps a dictionary per row.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.sources.tables import MISSING_VALUE, TableRow, find_header
from stir_tracking.tracks import STATES
from stir_tracking.utils.text import unescape_cell

MAX_FILE_BYTES = 4 << 30
MAX_HEADER_LINES = 50
MAX_HEADER_LENGTH = 1 << 16
CHUNK_ROWS = 2048
STATE_CODES = {state: code for code, state in enumerate(STATES)} | {"": 0}
NAME_INDEX = "name_index"


class ColumnTable(NamedTuple):
    """Rows are sorted by frame."""

    names: list[str]
    """The distinct values of the key column: point ids, region names or pair names."""
    columns: dict[str, Array]
    """`NAME_INDEX` indexes `names`. States are `STATE_CODES`. A column that the file lacks is NaN, or lost."""

    def select_names(self, names: Sequence[str]) -> "ColumnTable":
        """Return only the rows whose key is in `names`."""
        indices = [index for index, name in enumerate(self.names) if name in names]
        mask = np.isin(self.columns[NAME_INDEX], indices)
        return ColumnTable(self.names, {name: column[mask] for name, column in self.columns.items()})

    def group_rows(self) -> list[tuple[str, Array]]:
        """Return each name that has rows, with their indices. Numeric names come last, in ascending order."""
        name_indices = self.columns[NAME_INDEX]
        group_ends = np.bincount(name_indices, minlength=len(self.names)).cumsum()
        row_groups = np.split(np.argsort(name_indices, kind="stable"), group_ends)
        groups = [(name, rows) for name, rows in zip(self.names, row_groups, strict=False) if len(rows)]
        return sorted(groups, key=lambda group: (len(group[0]), group[0]) if group[0].isdecimal() else (0, ""))


def read_table(path: Path, key: str, required: Sequence[str], optional: Sequence[str]) -> ColumnTable:
    """Read the columns frame, stamp, `key`, `required` and `optional`. A missing file gives an empty table."""
    parser = _ColumnParser(path, key, ["frame", "stamp", *required, *optional])
    if path.exists():
        if path.stat().st_size > MAX_FILE_BYTES:
            raise StirError(f"{path} is larger than {MAX_FILE_BYTES >> 30} GiB: track fewer frames or fewer points")
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                parser.parse_file(file, ["frame", "stamp", key, *required])
        except UnicodeDecodeError:
            raise StirError(f"{path} is not UTF-8 text: save it as CSV in UTF-8") from None
        except csv.Error as error:
            raise StirError(f"{path} is not a CSV table: {error}") from None
    columns = {name: np.concatenate(parser.chunks.pop(name)) for name in list(parser.chunks)}
    names = list(parser.name_indices)
    order = np.lexsort((columns[NAME_INDEX], columns["frame"]))
    for name, column in columns.items():
        columns[name] = column[order] if len(column) else np.broadcast_to(_get_fill_value(name), len(order))
    is_duplicate = (np.diff(columns["frame"]) == 0) & (np.diff(columns[NAME_INDEX]) == 0)
    if is_duplicate.any():
        row = is_duplicate.argmax()
        name = names[columns[NAME_INDEX][row]]
        raise StirError(f"{path} has two rows for {key} {name} on frame {columns['frame'][row]}")
    return ColumnTable(names, columns)


def _get_fill_value(column_name: str) -> np.generic:
    """Return the value of a missing cell, in the column's dtype."""
    if column_name in ("frame", NAME_INDEX):
        return np.int64(0)
    if "state" in column_name:
        return np.uint8(0)
    return np.float64("nan") if column_name == "stamp" else np.float32("nan")


class _ColumnParser:
    def __init__(self, path: Path, key: str, column_names: list[str]) -> None:
        self._path = path
        self._key = key
        self._column_names = {key, *column_names}
        self._decimal_marks: set[str] = set()
        self._line_numbers: Sequence[int] = ()  # of the current chunk
        self.name_indices: dict[str, int] = {}
        self.chunks = {name: [np.empty(0, _get_fill_value(name).dtype)] for name in (*column_names, NAME_INDEX)}

    def parse_file(self, file: TextIO, required: list[str]) -> None:
        lines = [self._normalize_header(file.readline(MAX_HEADER_LENGTH)) for _ in range(MAX_HEADER_LINES)]
        separator, header, header_line_count = find_header(lines, self._path, required, {})
        file.seek(0)
        for _ in range(header_line_count):
            file.readline(MAX_HEADER_LENGTH)
        last_required_index = max(map(header.index, required))
        reader = csv.reader(file, delimiter=separator)
        numbered_rows = ((header_line_count + reader.line_num, row) for row in reader if any(map(str.strip, row)))
        for chunk in batched(numbered_rows, CHUNK_ROWS):
            for line_number, row in chunk:
                if len(row) <= last_required_index or any(row[len(header) :]):
                    raise StirError(f"{self._path}, line {line_number} has {len(row)} values for {len(header)} columns")
                row += [""] * (len(header) - len(row))  # a spreadsheet may omit trailing empty cells
            self._line_numbers, rows = zip(*chunk, strict=True)
            for name, cells in zip(header, zip(*rows, strict=False), strict=False):
                if name == self._key:
                    self.chunks[NAME_INDEX].append(self._parse_names(cells))
                elif name in self._column_names:
                    values = self._parse_states(name, cells) if "state" in name else self._parse_numbers(name, cells)
                    self.chunks[name].append(values.astype(_get_fill_value(name).dtype))

    def _normalize_header(self, line: str) -> str:
        """Convert "Strain Major" to "strain_major", and blank the names of unused columns, which may be duplicates."""

        def normalize_name(match: re.Match[str]) -> str:
            name = "_".join(match[0].lower().split())
            return name if name in self._column_names else ""

        return re.sub(r'[^,;\t"]+', normalize_name, line.rstrip())

    def _parse_names(self, cells: Sequence[str]) -> Array:
        indices = {}
        for cell in dict.fromkeys(cells):
            name = unescape_cell(cell.strip())
            if not name:
                raise self._build_error(self._key, cells, cells.index(cell), "a name")
            if self._key == "id":  # a spreadsheet may have added decimals
                name = re.sub(r"(?<=\d)[.,]0*$", "", name)
            indices[cell] = self.name_indices.setdefault(name, len(self.name_indices))
        return np.array([indices[cell] for cell in cells])

    def _parse_states(self, name: str, cells: Sequence[str]) -> Array:
        codes = {cell: STATE_CODES.get(cell.strip().lower(), -1) for cell in set(cells)}
        states = np.array([codes[cell] for cell in cells])
        if states.min() < 0:
            raise self._build_error(name, cells, int(states.argmin()), "measured, predicted or lost")
        return states

    def _parse_numbers(self, name: str, cells: Sequence[str]) -> Array:
        text = "".join(cells)
        self._decimal_marks |= {mark for mark in ".," if mark in text}
        if len(self._decimal_marks) > 1:
            raise StirError(f"{self._path} has both points and commas in numbers: save it without thousands separators")
        try:
            values = np.array([cell.replace(",", ".") for cell in cells] if "," in text else cells, float)
        except ValueError:
            values = np.fromiter(self._parse_cells(name, cells), float)
        values[abs(values) > 1e15] = np.nan
        if name == "frame" and not (is_valid := (values >= 0) & (values == values.round())).all():
            raise self._build_error(name, cells, int(is_valid.argmin()), "a non-negative integer")
        return values

    def _parse_cells(self, name: str, cells: Sequence[str]) -> Iterator[float]:
        """The slow path, for a chunk with missing or invalid numbers."""
        for line_number, cell in zip(self._line_numbers, map(str.strip, cells), strict=True):
            is_missing = MISSING_VALUE.fullmatch(cell)
            yield (
                np.nan if is_missing else TableRow(f"{self._path}, line {line_number}", {name: cell}).parse_float(name)
            )

    def _build_error(self, name: str, cells: Sequence[str], row: int, expected: str) -> StirError:
        location = f"{self._path}, line {self._line_numbers[row]}"
        return StirError(f"{location}: {name} is {cells[row][:30]!r}, which is not {expected}")
