"""`stir plot` reads tables that a spreadsheet has saved, and rejects malformed ones."""

import csv
import re
import shutil

import numpy as np
import pytest
from helpers import assert_cli_error, run_cli
from synthetic_runs import capture_figures, rewrite_tables, write_run

from stir_tracking.errors import StirWarning
from stir_tracking.outputs.plots.quantities import compute_quantities
from stir_tracking.outputs.plots.run_data import read_run


def use_decimal_comma(cell):
    return cell.replace(".", ",")


def format_as_excel(cell):
    return f"{float(cell):.6E}" if re.fullmatch(r"-?\d*\.\d+(e.*)?", cell) else {"nan": "#NUM!"}.get(cell, cell)


def rearrange_columns(rows):
    return [*(["note", "note", *row[::-1], "", ""] for row in rows), [""] * 9]


DIALECTS = {
    "German": {"edit_cell": use_decimal_comma, "delimiter": ";", "encoding": "utf-8-sig", "preamble": "sep=;\r\n"},
    "quoted commas": {"edit_cell": use_decimal_comma},
    "tabs and quotes": {"delimiter": "\t", "quoting": csv.QUOTE_ALL, "lineterminator": "\r"},
    "scientific": {"edit_cell": format_as_excel},
    "empty for nan": {"edit_cell": lambda cell: cell.replace("nan", "")},
    "short rows": {"edit_rows": lambda rows: [re.sub("(,|nan)*$", "", ",".join(row)).split(",") for row in rows]},
    "sorted": {"edit_rows": lambda rows: [rows[0], *sorted(rows[:0:-1], key=lambda row: row[2])]},
    "rearranged": {"edit_rows": rearrange_columns, "preamble": "A\n"},
}


@pytest.fixture(scope="module", params=[False, True], ids=["2D", "3D"])
def original_run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables") / "run"
    return write_run(directory, region_names=["patch"], frames=range(4, 10), has_3d=request.param)


def read_series(directory):
    return {
        (name, series.name, series.span.start, series.span.stop): np.column_stack(series[2:])
        for name, quantity in compute_quantities(read_run(directory))
        for series in quantity.series
    }


def rewrite_stamps(directory, edit_stamp):
    def edit_rows(rows):
        return [rows[0], *([frame, edit_stamp(float(stamp)), *cells] for frame, stamp, *cells in rows[1:])]

    rewrite_tables(directory, edit_rows=edit_rows)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_spreadsheet_dialect_gives_the_same_series(dialect, original_run, tmp_path):
    run = shutil.copytree(original_run, tmp_path / "run")
    rewrite_tables(run, **DIALECTS[dialect])
    expected = read_series(original_run)
    actual = read_series(run)
    assert list(actual) == list(expected)
    for key, values in expected.items():
        np.testing.assert_allclose(values, actual[key], atol=1e-3, rtol=1e-5)


def test_sorted_spreadsheet_gives_the_same_surface(tmp_path):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=range(3))
    with capture_figures():
        assert run_cli("plot", run, "--only", "patch", "--out", tmp_path / "original").status == 0
        rewrite_tables(run, **DIALECTS["German"], **DIALECTS["sorted"])
        assert run_cli("plot", run, "--only", "patch").err == ""
    assert (run / "plots/surface_patch.ply").read_bytes() == (tmp_path / "original/surface_patch.ply").read_bytes()


def test_wall_clock_stamps_are_relative_to_the_first_frame(tmp_path):
    run = write_run(tmp_path / "run")
    rewrite_stamps(run, lambda seconds: 1.8e9 + seconds)
    assert read_run(run).time_axis.times == pytest.approx(np.arange(21) / 25, abs=1e-5)


def test_rounded_stamps_are_replaced_by_frame_numbers(tmp_path):
    run = write_run(tmp_path / "run")
    rewrite_stamps(run, lambda seconds: f"{1.8e9 + seconds:.2E}")
    with pytest.warns(StirWarning, match="rounded"):
        assert read_run(run).time_axis.label == "Frame"


@pytest.mark.parametrize(
    ("original", "replacement", "fragments"),
    [
        ("60.000", "sixty", ["line 2", "u is 'sixty'"]),
        ("60.000", '"1,060"', ["thousands"]),
        ("60.000", "60,000", ["line 2", "18 values"]),
        ("measured", "seen", ["line 2", "state is 'seen'"]),
        ("\n0,0.000000,1", "\n0,0.000000,0", ["two rows", "id 0", "frame 0"]),
        ("\n0,", "\n0.5,", ["line 2", "integer"]),
        (",state,", ",", ["no header", "state"]),
        (",x,", ",u,", ["two columns"]),
    ],
)
def test_malformed_table_is_rejected_before_anything_is_written(original, replacement, fragments, tmp_path):
    run = write_run(tmp_path / "run", frames=[0])
    table = run / "tracks.csv"
    table.write_text(table.read_text().replace(original, replacement, 1))
    assert_cli_error(run_cli("plot", run), "tracks.csv", *fragments)
    assert not (run / "plots").exists()
