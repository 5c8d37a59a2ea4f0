"""Reading points files and track tables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stir_tracking import StirError
from stir_tracking.outputs.plots.table_reader import read_table
from stir_tracking.sources.queries import Query, convert_queries_to_pixels, read_queries
from stir_tracking.sources.track_table import read_histories


def parse_points(directory, text):
    (directory / "points.csv").write_bytes(text.encode())
    return [query[:3] for query in read_queries(directory / "points.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "u,v\n640.5,512\n700,400\n",
        "\ufeffU, V\r\n640.5, 512\r\n\r\n,\r\n700, 400",
        "x;y\n640,5;512\n700;400\n",
        "sep=;\nv;name;u\n512;a;640,5\n400;b;700\n",
        "Points of case 3, left eye\n\nu (px)\tv (px)\n640.5\t512\n700\t400\n",
        '"u","v",\n"640,5","512",\n# the tumour\n"700","400",\n',
        "640.5,512\n700,400\n",
        "My points\n640,5;512\n700;400\n",
        "# u v\n6.405e2   512\n700 400\n",
        "u,v,frame,x,y\n640.5,512,,0.1,0.2\n700,400,0.0,0.1,0.2\n",
        " [[640.5, 512], [700, 400]]",
        "640.5,512,\n700,400,\n",
        "y_px x_px\n512 640.5\n400 700\n",
        "name,u,v\n#1,640.5,512\n#left out,1,2\n#2,700,400\n",
        " ,Area,Mean,X,Y\n1,0,9,640.500,512.000\n2,0,9,700.000,400.000\n",  # ImageJ's results
        "x\ty\tclass\tname\tcolor\n641\t512.5\tTumor\ta\t-1\n700.5\t400.5\tTumor\tb\t-1\n",  # QuPath's, from corners
    ],
)
def test_points_file_dialects_are_parsed(text, tmp_path):
    assert parse_points(tmp_path, text) == [(640.5, 512, 0), (700, 400, 0)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "header"),
        ("u,v\n", "no points"),
        ("u,v\n640,5,512,5\n", "line 2 has 4 values"),
        ("u,v\n1,2\n3\n", "line 3: v"),
        ("u,v\n1,two\n", "'two'"),
        ("u,v,frame\n1,2,-1\n", "non-negative integer"),
        ("u,v,u\n1,2,3\n", "two columns"),
        ("0,640,512\n", "header"),
        ("row,col\n512,640\n", "header"),
        ("640,5l2\n700,400\n", "header"),
        ('u,v\n"1,024",5\n', "thousands"),
        ("u;v\n1.100;400,25\n", "thousands"),
        ("u,v\n#DIV/0!,5\n1,2\n", "line 2: u"),
        ("t,x,y\n0.4,5,5\n", "column t may be a start time"),
        ("time (s),x,y\n2,5,5\n", "may be a start time"),
        ("X,Y,Slice\n5,5,3\n", "column slice"),
        ("start_frame,query_frame,x,y\n1,2,5,5\n", "could each be"),
        pytest.param("[" * 9999 + "]" * 9999, "nested", id="deep"),
        ("[[1, 2, 3]]", "pairs"),
        ('{"12": 3}', "pairs"),
        ("[[[1, 2], [3, 4]]]", r"entry 0 is \[\[1, 2\]"),
        ('{"shapes": [{"points": [[1, 2]]}]}', "labelme"),
        ('[{"type": "Feature", "geometry": {}}]', "QuPath"),
        (" ,Area,X,Y,Ch,Frame\n1,0,5,5,1,1\n", "counts frames from 1"),
        ("Image\tCentroid X px\tCentroid Y px\na\t5\t5\n", "header"),
        ("row col\n512 640\n", "no known header"),
        ("# row,col\n512,640\n", "no known header"),
        ("x(mm) y(mm)\n5 6\n", "no known header"),
        ("64O 512\n700 400\n", "malformed first row"),
        ("640.512\n700,400\n", "malformed first row"),
        ("640,\n700,400\n", "malformed first row"),
        ("0,1\n640,512\n", "pandas"),
    ],
)
def test_ambiguous_points_file_is_rejected(text, cause, tmp_path):
    with pytest.raises(StirError, match=cause):
        parse_points(tmp_path, text)


@pytest.mark.parametrize("read", [read_queries, read_histories])
@pytest.mark.parametrize(("name", "cause"), [("a.XLSX", "workbook"), ("a.roi", "ImageJ"), ("a.xml", "CVAT")])
def test_unsupported_format_is_identified(read, name, cause, tmp_path):
    (tmp_path / name).write_bytes(b"\xff\0")
    with pytest.raises(StirError, match=cause):
        read(tmp_path / name)


def test_track_table_accepts_r_and_spreadsheet_missing_values(tmp_path):
    path = tmp_path / "tracks.csv"
    path.write_text("frame,stamp,id,u,v\n0,0,'-a,5,6\n  \n1,1,'-a,NA,NA\n2,2,'-a,#N/A,n/a\n3,3,'-a,7,8\n")
    np.testing.assert_equal(read_histories(path)["-a"].pixels, [[5, 6], [np.nan] * 2, [np.nan] * 2, [7, 8]])


def test_run_table_accepts_r_and_spreadsheet_missing_values(tmp_path):
    path = tmp_path / "tracks.csv"
    path.write_text("frame,stamp,id,u,v\n0,0,'-a,5,6\n  \n1,1,'-a,NA,NA\n2,2,'-a,#N/A,n/a\n3,3,'-a,7,8\n")
    columns = read_table(path, "id", ["u", "v"], []).columns
    np.testing.assert_equal([columns["u"], columns["v"]], [[5, np.nan, np.nan, 7], [6, np.nan, np.nan, 8]])


def test_run_table_accepts_column_names_with_spaces_and_capitals(tmp_path):
    (tmp_path / "regions.csv").write_text("Frame,Stamp,Region,Strain Major\n0,0,flap,0.25\n")
    assert read_table(tmp_path / "regions.csv", "region", [], ["strain_major"]).columns["strain_major"] == [0.25]


@given(
    st.lists(st.tuples(st.floats(10, 5000), st.floats(10, 5000), st.integers(0, 999)), min_size=1),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ",")]),
)
def test_points_are_parsed_with_any_separator_and_decimal_mark(tmp_path_factory, points, style):
    separator, decimal_mark = style
    rows = [("u", "v", "frame"), *points]
    lines = [separator.join(str(cell).replace(".", decimal_mark) for cell in row) for row in rows]
    assert parse_points(tmp_path_factory.getbasetemp(), "\n".join(lines)) == points


@pytest.mark.parametrize("name", ["t", "T", "Start Frame", "start", "frame_idx", "frame_id", "Frame #", "query_frame"])
def test_frame_column_aliases_are_accepted(name, tmp_path):
    assert parse_points(tmp_path, f"{name},x,y\n10.0,640,512\n,7,4\n") == [(640, 512, 10), (7, 4, 0)]


@pytest.mark.parametrize("header", ["frame,t,x,y", "start_frame,stamp,x,y", "t,size,x,y"])
def test_frame_column_takes_precedence_over_similar_columns(header, tmp_path):
    assert parse_points(tmp_path, f"{header},frame_id\n10,0.4,640,512,camera\n") == [(640, 512, 10)]


UNIT_RANGE_QUERIES = [Query(0.5, 0.25, 0, "line 1"), Query(1, 0, 0, "line 2")]


def test_auto_units_reject_coordinates_that_resemble_fractions():
    with pytest.raises(StirError, match="within 0 to 1"):
        convert_queries_to_pixels(UNIT_RANGE_QUERIES, (640, 512))


def test_auto_units_accept_pixels_if_any_coordinate_exceeds_one():
    assert convert_queries_to_pixels([*UNIT_RANGE_QUERIES, Query(2, 0, 0, "")], (640, 512))[:2] == UNIT_RANGE_QUERIES


@pytest.mark.parametrize(
    ("units", "expected"), [("pixels", [(0.5, 0.25), (1, 0)]), ("fractions", [(319.5, 127.5), (639.5, -0.5)])]
)
def test_explicit_units_are_converted_to_pixels(units, expected):
    assert [query[:2] for query in convert_queries_to_pixels(UNIT_RANGE_QUERIES, (640, 512), units)] == expected
