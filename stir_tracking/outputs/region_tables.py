"""The files that store a run's regions and distances, frame by frame.

The CSV tables are for users, whose spreadsheets may rewrite them. meshes.json and meshes.bin hold the complete region
measurements. meshes.json lists the regions with their triangles. meshes.bin is a sequence of records: a region's index
in that list, followed by the fields of `_build_record_dtype`.
"""

import csv
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.regions import Distance, RegionMeasurement
from stir_tracking.utils.atomic_write import SCHEMA_VERSION, write_json
from stir_tracking.utils.text import escape_cell, read_json

__all__ = ["REGION_FILES", "read_regions", "region_tables"]

_MESH_INDEX = "meshes.json"
_MESH_RECORDS = "meshes.bin"
_REGION_INDEX_BYTES = 4
# The scalar fields, after `name` and `stamp`.
_REGION_COLUMNS = [field.name for field in fields(RegionMeasurement)[2:] if field.repr]
_DISTANCE_COLUMNS = [field.name for field in fields(Distance)[2:]]
_HEADERS = {
    "regions.csv": ["frame", "stamp", "region", *_REGION_COLUMNS],
    "outlines.csv": ["frame", "stamp", "region", "vertex", "u", "v", "x", "y", "z"],
    "distances.csv": ["frame", "stamp", "pair", *_DISTANCE_COLUMNS],
}
REGION_FILES = (*_HEADERS, _MESH_INDEX, _MESH_RECORDS)


@contextmanager
def region_tables(folder: Path) -> Iterator[Callable[[int, Sequence[RegionMeasurement], Sequence[Distance]], None]]:
    """Yield `write(frame_number, regions, distances)`. Each file is created when it receives its first row."""
    with ExitStack() as stack:
        yield _MeasurementWriter(folder, stack).write_frame


def read_regions(folder: Path) -> Iterator[tuple[int, list[RegionMeasurement]]]:
    """Yield the number and the measurements of each frame that has regions, from a run's output directory."""
    path = folder / _MESH_RECORDS
    if not (path.exists() or (folder / _MESH_INDEX).exists()):
        return
    index = read_json(folder / _MESH_INDEX)
    try:
        with path.open("rb") as file:
            for frame_number, records in groupby(_read_records(file, index["regions"]), itemgetter(0)):
                yield frame_number, [region for _, region in records]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StirError(f"{path} is missing or damaged ({error}): run stir track again") from None


class _MeasurementWriter:
    def __init__(self, directory: Path, stack: ExitStack) -> None:
        """`stack` closes the files."""
        self._directory = directory
        self._stack = stack
        self._csv_writers: dict[str, Any] = {}
        self._mesh_file: IO[bytes] | None = None
        self._meshes: list[dict[str, Any]] = []
        self._mesh_layouts: dict[str, tuple[int, np.dtype[Any]]] = {}

    def write_frame(
        self, frame_number: int, regions: Sequence[RegionMeasurement], distances: Sequence[Distance]
    ) -> None:
        for region in regions:
            key = _format_key(frame_number, region)
            self._get_csv_writer("regions.csv").writerow([*key, *_format_fields(region, _REGION_COLUMNS)])
            outline = np.hstack([region.pixels, region.positions])[: region.outline_count].tolist()
            rows = ([*key, index, *map(_format_cell, vertex)] for index, vertex in enumerate(outline))
            self._get_csv_writer("outlines.csv").writerows(rows)
            self._write_mesh(frame_number, region)
        for distance in distances:
            key = _format_key(frame_number, distance)
            self._get_csv_writer("distances.csv").writerow([*key, *_format_fields(distance, _DISTANCE_COLUMNS)])

    def _get_csv_writer(self, file_name: str) -> Any:
        if file_name not in self._csv_writers:
            file = self._stack.enter_context((self._directory / file_name).open("w", encoding="utf-8", newline=""))
            self._csv_writers[file_name] = csv.writer(file, lineterminator="\n")
            self._csv_writers[file_name].writerow(_HEADERS[file_name])
        return self._csv_writers[file_name]

    def _write_mesh(self, frame_number: int, region: RegionMeasurement) -> None:
        if self._mesh_file is None:
            self._mesh_file = self._stack.enter_context((self._directory / _MESH_RECORDS).open("wb"))
        if region.name not in self._mesh_layouts:
            mesh = {
                "name": region.name,
                "outline_count": region.outline_count,
                "triangles": region.triangles,
                "vertex_count": len(region.pixels),
            }
            self._mesh_layouts[region.name] = len(self._meshes), _build_record_dtype(mesh)
            self._meshes.append(mesh)
            write_json(self._directory / _MESH_INDEX, {"schema_version": SCHEMA_VERSION, "regions": self._meshes})
        region_index, dtype = self._mesh_layouts[region.name]
        record = np.array((frame_number, *(getattr(region, name) for name in (dtype.names or ())[1:])), dtype)
        self._mesh_file.write(region_index.to_bytes(_REGION_INDEX_BYTES, "little") + record.tobytes())


def _format_key(frame_number: int, measurement: RegionMeasurement | Distance) -> tuple[int, str, str]:
    return frame_number, f"{measurement.stamp:.6f}", escape_cell(measurement.name)


def _format_fields(measurement: RegionMeasurement | Distance, names: Sequence[str]) -> list[str]:
    return [_format_cell(getattr(measurement, name), ".6f" if name == "strain_since" else ".7g") for name in names]


def _format_cell(value: object, float_format: str = ".7g") -> str:
    if not isinstance(value, float):
        return str(value)
    return "" if math.isnan(value) else format(value, float_format)


def _read_records(file: IO[bytes], meshes: list[dict[str, Any]]) -> Iterator[tuple[int, RegionMeasurement]]:
    layouts = [(mesh, np.array(mesh["triangles"], int), _build_record_dtype(mesh)) for mesh in meshes]
    while index_bytes := file.read(_REGION_INDEX_BYTES):
        mesh, triangles, dtype = layouts[int.from_bytes(index_bytes, "little")]
        (record,) = np.frombuffer(file.read(dtype.itemsize), dtype)
        values = {name: _decode_field(record[name]) for name in dtype.names or ()}
        frame_number = values.pop("frame")
        values.update(name=mesh["name"], triangles=triangles, outline_count=mesh["outline_count"])
        yield frame_number, RegionMeasurement(**values)


def _build_record_dtype(mesh: dict[str, Any]) -> "np.dtype[Any]":
    vertex_count = mesh["vertex_count"]
    scalar_fields = [field for field in fields(RegionMeasurement)[1:] if field.repr]
    return np.dtype(
        [
            ("frame", "<i8"),
            *((field.name, "S9" if field.type is str else "<f8") for field in scalar_fields),
            ("pixels", "<f4", (vertex_count, 2)),
            ("positions", "<f4", (vertex_count, 3)),
            ("measured", "?", (vertex_count,)),
            ("local_strains", "<f4", (len(mesh["triangles"]), 2)),
        ]
    )


def _decode_field(value: Any) -> Any:
    if value.ndim:
        return value.astype(bool if value.dtype == bool else float)
    return value.decode() if isinstance(value, bytes) else value.item()
