"""Writes a run's points and surfaces as binary PLY, for 3D viewers."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stir_tracking.errors import StirWarning
from stir_tracking.frames import Array
from stir_tracking.outputs.plots.quantities import MEASURED_CODE
from stir_tracking.outputs.plots.run_data import RunData, stack_columns
from stir_tracking.outputs.plots.strain_map import STRAIN_AXES, StrainMap
from stir_tracking.outputs.plots.table_reader import NAME_INDEX
from stir_tracking.regions import SURFACE, RegionMeasurement
from stir_tracking.tracks import MEASURED

MAX_STEM_LENGTH = 50
INFERRED_COLOUR = (90, 90, 90)
_PROPERTY_TYPES = {"f": ("float", "<f4"), "i": ("int", "<i4"), "u": ("uchar", "u1")}  # by NumPy's dtype.kind


def write_points(run: RunData, frame_numbers: list[int], frame_number: int, directory: Path) -> None:
    """Write the measured 3D points: those of `frame_numbers` as paths.ply, and of `frame_number` as points.ply."""
    columns = run.points.columns
    is_measured = (columns["state_3d"] == MEASURED_CODE) & np.isfinite(columns["x"] + columns["y"] + columns["z"])
    is_measured &= np.isin(columns["frame"], frame_numbers)
    for name, mask in (("paths", is_measured), ("points", is_measured & (columns["frame"] == frame_number))):
        if mask.any():
            properties = {"id": run.point_ids[columns[NAME_INDEX][mask]], "frame": columns["frame"][mask]}
            _write_ply(directory / f"{name}.ply", stack_columns(run.points, "xyz", mask, np.float32), properties)


def write_surfaces(
    regions: Sequence[RegionMeasurement], frame_number: int, strain_map: StrainMap, directory: Path
) -> None:
    """Write each region's complete mesh, so that it has the region's area. Inferred vertices are grey and flagged."""
    used_stems: set[str] = set()
    colour_comment = f"colours: {strain_map.axis} strain, {-strain_map.limit} to {strain_map.limit}"
    for region in regions:
        if region.state != MEASURED or region.space != SURFACE:
            cause = f"{region.name} is not measured in 3D on frame {frame_number}"
            warnings.warn(f"no surface file, because {cause}: select another `frame`", StirWarning, stacklevel=1)
            continue
        strains = {axis: _compute_vertex_strains(region, index) for index, axis in enumerate(STRAIN_AXES)}
        colours = strain_map.compute_colours(strains[strain_map.axis])
        colours[~region.measured] = INFERRED_COLOUR
        properties = {
            **dict(zip(("red", "green", "blue"), colours.T, strict=True)),
            **{f"strain_{axis}": values for axis, values in strains.items()},
            "measured": region.measured.astype(np.uint8),
        }
        stem = re.sub(r"[^\w-]", "_", region.name)[:MAX_STEM_LENGTH]
        while stem.casefold() in used_stems:
            stem += "_"
        used_stems.add(stem.casefold())
        comments = [f"frame {frame_number}", colour_comment]
        _write_ply(directory / f"surface_{stem}.ply", region.positions, properties, region.triangles, comments)


def _compute_vertex_strains(region: RegionMeasurement, axis_index: int) -> Array:
    """Return the mean strain of each vertex's triangles."""
    indices = region.triangles.ravel()
    vertex_count = len(region.positions)
    sums = np.bincount(indices, region.local_strains[:, axis_index].repeat(3), vertex_count)
    return sums / np.bincount(indices, minlength=vertex_count).clip(1)


def _write_ply(
    path: Path,
    positions: Array,
    properties: Mapping[str, Array],
    triangles: Array | None = None,
    comments: Sequence[str] = (),
) -> None:
    """`properties` are by vertex. Unsigned ones are written as bytes."""
    columns = {**dict(zip("xyz", positions.T, strict=True)), **properties}
    ply_types, dtypes = zip(*(_PROPERTY_TYPES[column.dtype.kind] for column in columns.values()), strict=True)
    lines = ["ply", "format binary_little_endian 1.0", "comment metres, in the rectified left optical frame"]
    lines += [f"comment {comment}" for comment in comments]
    lines += [f"element vertex {len(positions)}"]
    lines += [f"property {ply_type} {name}" for ply_type, name in zip(ply_types, columns, strict=True)]
    elements = [np.rec.fromarrays(list(columns.values()), dtype=",".join(dtypes))]
    if triangles is not None:
        lines += [f"element face {len(triangles)}", "property list uchar int vertex_indices"]
        elements.append(np.rec.fromarrays([np.full(len(triangles), 3), *triangles.T], dtype="u1,<i4,<i4,<i4"))
    with path.open("wb") as file:
        file.write("\n".join([*lines, "end_header\n"]).encode("ascii"))
        for element in elements:
            file.write(element.data)
