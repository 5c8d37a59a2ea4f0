"""Parses numeric CSV tables, with any common separator, decimal mark, title lines and comments."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.utils.text import read_text

_SEPARATORS = ("\t", ";", ",", "|", " ")
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]([.,])\d{3}")
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]|N/A)")  # excludes spreadsheet errors such as #DIV/0!
_PIXEL_UNIT_SUFFIX = re.compile(r"\s*[(\[](px|pixels?)[)\]]$|(?<=^[uvxy])[ _](px|pixels?)$")
_AXIS_NAME = re.compile(r"(rows?|col(umn)?s?|axis|[uvxyrc])(?![a-z])", re.IGNORECASE)
_MAX_TITLE_LINES = 50
MISSING_VALUE = re.compile(r"|n/?a|#[a-z/0]+[!?]?", re.IGNORECASE)  # missing values, as R and spreadsheets write them
NAME_COLUMNS = ("name", "label")
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a workbook: save its sheet as CSV in UTF-8"),
    ".roi": "an ImageJ selection: open it, and use File > Save As > XY Coordinates",
    ".zip": "an archive: extract it, or save each ImageJ selection in it with File > Save As > XY Coordinates",
    ".xml": "XML, as CVAT exports: write the coordinates as CSV with the columns u and v",
    **dict.fromkeys((".mat", ".npy", ".npz"), "a binary array: save it as CSV"),
}


class TableRow(NamedTuple):
    """A data row. `cells` maps lower-case column names to text."""

    location: str
    """The file and line, for error messages."""
    cells: Mapping[str, str]

    def parse_float(self, column: str, default: float | None = None) -> float:
        """Return the cell as a float, or `default` if it is empty and there is one."""
        cell = self.cells.get(column, "")
        if not cell and default is not None:
            return default
        if not _NUMBER.fullmatch(cell):
            raise StirError(f"{self.location}: {column} is {cell[:30]!r}, which is not a number")
        return float(cell.replace(",", "."))

    def parse_index(self, column: str, default: float | None = None) -> int:
        """Return the cell as a non-negative integer, or `default` if it is empty and there is one."""
        value = float(self.parse_float(column, default))
        if not value.is_integer() or value < 0:
            raise StirError(f"{self.location}: {column} is {value:g}, but must be a non-negative integer")
        return int(value)


def read_table_text(path: Path, max_bytes: int) -> str:
    """Return the text of a table file. Known non-CSV formats raise `StirError` with a conversion hint."""
    if description := _UNSUPPORTED_FORMATS.get(path.suffix.lower()):
        raise StirError(f"{path} is not supported, because it is {description}")
    return read_text(path, max_bytes)


def parse_table(text: str, path: Path, required: Sequence[str], aliases: Mapping[str, str]) -> list[TableRow]:
    """Return the data rows of `text`. Without a header, its columns must be exactly the `required` ones.

    `aliases` maps alternative column names to standard ones. It applies only if none of the latter is present.
    """
    lines = [(number, line.strip(" ")) for number, line in enumerate(text.splitlines(), 1) if line.strip(' \t\xa0;,|"')]
    separator, names, first_row_index = find_header(
        [line for _, line in lines[:_MAX_TITLE_LINES]], path, required, aliases
    )
    rows = []
    for number, line in lines[first_row_index:]:
        if _COMMENT.match(line) and not (names[0] in NAME_COLUMNS and line[1:2].isdecimal()):  # a point named #1
            continue
        cells = _split_line(line, separator)
        location = f"{path}, line {number}"
        if any(cells[len(names) :]):
            raise StirError(f"{location} has {len(cells)} values for {len(names)} columns: write decimals with a point")
        rows.append(TableRow(location, dict(zip(names, cells, strict=False))))
    _reject_thousands_separators(rows, required, separator)
    return rows


def _reject_thousands_separators(rows: list[TableRow], columns: Sequence[str], separator: str) -> None:
    """Reject a cell such as 1.024 or 1,024, unless its mark is evidently the decimal mark of the file."""
    numeric_cells = [
        (row, cell) for row in rows for name in columns if _NUMBER.fullmatch(cell := row.cells.get(name, ""))
    ]
    unambiguous_marks = {
        mark for _, cell in numeric_cells for mark in ".," if mark in cell and not _THOUSANDS.fullmatch(cell)
    }
    decimal_marks = unambiguous_marks or {"," if separator == ";" else "."}
    for row, cell in numeric_cells:
        if (match := _THOUSANDS.fullmatch(cell)) and match[1] not in decimal_marks:
            raise StirError(f"{row.location}: {cell!r} is ambiguous: write it without a thousands separator")


def find_header(
    lines: list[str], path: Path, required: Sequence[str], aliases: Mapping[str, str]
) -> tuple[str, list[str], int]:
    """Return the separator, the column names, and the index of the first data line."""
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            names = [_PIXEL_UNIT_SUFFIX.sub("", cell.lower()) for cell in _split_line(line.lstrip("# "), separator)]
            if not set(aliases.values()) & set(names):
                names = [aliases.get(name, name) for name in names]
            if set(required) <= set(names) and not (separator == " " and re.search("[\t;,]", line)):
                if duplicates := [name for name in names if name and names.count(name) > 1]:
                    raise StirError(f"{path} has two columns named {duplicates[0]}: remove one")
                return separator, names, index + 1
    hint = f"start it with a line `{','.join(required)}`"
    column_count = len(required)
    for index, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = _split_line(line, separator)
            if (
                len(cells) >= column_count
                and all(map(_NUMBER.fullmatch, cells[:column_count]))
                and not any(cells[column_count:])
            ):
                if cells == list(map(str, range(column_count))):
                    raise StirError(f"{path} starts with {line}, which may be pandas's header or a row: {hint}")
                if not _is_title_block(lines[:index], separator, column_count):
                    raise StirError(f"{path} has no known header, or a malformed first row: {hint}")
                return separator, list(required), index
    raise StirError(f"{path} has no header that names its columns: {hint}")


def _is_title_block(lines: list[str], separator: str, column_count: int) -> bool:
    """Return whether `lines` are titles, and neither an unknown header such as `row col` nor a malformed row."""
    titles = [line for line in lines if not _COMMENT.match(line)]
    if separator != " " and any(len(list(filter(None, _split_line(title, separator)))) > 1 for title in titles):
        return False
    last_line = "".join(lines[-1:])
    words = re.findall(r"[^\s#,;|]+", last_line)
    is_axis_header = len(words) == column_count and all(map(_AXIS_NAME.match, words))
    return not is_axis_header and not re.match(r"[-+.,]?\d", last_line)


def _split_line(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    except csv.Error:
        return [line]
