"""Selecting what to run_track: the grid, masks, frame ranges, and points files with names."""

import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, parse_columns, read_csv, read_json, run_cli, write_images
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.grid import generate_grid_points
from stir_tracking.sources.images import read_mask
from stir_tracking.sources.queries import Query, format_points_file, read_queries
from stir_tracking.sources.seeking import read_first_frame
from stir_tracking.sources.source import SourceConfig

TISSUE = cv2.resize(np.random.default_rng(0).integers(90, 220, (18, 32, 3), np.uint8), (320, 180))
ROWS, COLUMNS = np.mgrid[:180, :320]
FIELD_MASKS = {
    "none": ROWS >= 0,
    "round": np.hypot(COLUMNS - 170, ROWS - 90) < 100,
    "a small circle": np.hypot(COLUMNS - 100, ROWS - 90) < 45,
    "letterbox": abs(ROWS - 90) < 50,
    "pillarbox": abs(COLUMNS - 160) < 70,
}
PATCH = (abs(COLUMNS - 100) < 25) & (abs(ROWS - 60) < 20)


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("selection") / "images", [np.roll(TISSUE, n, 1) for n in range(10)])


def run_track(source, output_directory, *flags):
    result = run_cli("track", source, "--tracker", "control", "--out", output_directory, *flags)
    if not result.status:
        result.rows = parse_columns(read_csv(output_directory / "tracks.csv"), "frame", "stamp", "id", "u", "v")
    return result


def sample_image(image, pixels):
    return image[tuple(np.round(pixels).astype(int).T[::-1])]


@pytest.mark.parametrize(("black_level", "gain"), [(0, 1), (16, 1), (35, 1), (0, 0.2)])
@pytest.mark.parametrize("field_shape", FIELD_MASKS)
def test_grid_covers_the_illuminated_area_with_a_margin(field_shape, black_level, gain):
    border = black_level + np.random.default_rng(1).integers(0, 4, TISSUE.shape, np.uint8)
    cv2.putText(border, "REC 12:00", (2, 12), 0, 0.4, (255, 255, 255))
    border[150:, :30] = 200  # a logo
    points = generate_grid_points(
        np.where(FIELD_MASKS[field_shape][..., None], (gain * TISSUE).astype(np.uint8), border)
    )
    clearance = cv2.distanceTransform(np.pad(FIELD_MASKS[field_shape], 1).astype(np.uint8), cv2.DIST_L2, 5)[1:-1, 1:-1]
    assert len(points) >= 20
    assert sample_image(clearance, points).min() >= 6
    assert (np.ptp(points, axis=0) > 0.55 * np.ptp(np.argwhere(FIELD_MASKS[field_shape]), axis=0)[::-1]).all()


def test_grid_avoids_the_borders_of_real_videos(data):
    for path in [*data.glob("in-vivo/*/video.mp4"), *data.glob("clips/grasper-*/video.mp4")]:
        image = read_first_frame(SourceConfig(path).open(), 0).left
        illuminated = (cv2.blur(image.max(2), (5, 5)) > 10).astype(np.uint8)
        points = generate_grid_points(image)
        assert len(points) >= 20
        assert sample_image(cv2.distanceTransform(illuminated, cv2.DIST_L2, 5), points).min() > 6, path


@pytest.mark.parametrize("grid_size", [1, 3, 16, 60])
@pytest.mark.parametrize("long_axis", [0, 1])
def test_grid_has_square_cells_and_its_size_along_the_longer_side(grid_size, long_axis):
    image = TISSUE.swapaxes(0, 1).copy() if long_axis else TISSUE
    axes = [np.unique(coordinates) for coordinates in generate_grid_points(image, grid_size).T]
    spacings = np.concatenate([np.diff(axis) for axis in axes])
    assert len(axes[long_axis]) == grid_size
    assert spacings == pytest.approx([304 / grid_size] * len(spacings), abs=0.02)


def test_grid_is_the_default_without_points(image_directory, tmp_path):
    result = run_track(image_directory, tmp_path)
    point_count = read_json(tmp_path / "summary.json")["points"]
    assert result.err == ""
    assert point_count >= 20
    assert len(result.rows) == 10 * point_count


def test_grid_ids_come_after_those_of_the_points_file(image_directory, tmp_path):
    (tmp_path / "p.csv").write_text("u,v\n7,8\n")
    rows = run_track(image_directory, tmp_path, "--points", tmp_path / "p.csv", "--grid", 2).rows
    assert rows[:3, 2:].tolist() == [[0, 7, 8], [1, 83.5, 89.5], [2, 235.5, 89.5]]


@pytest.fixture
def fade_in_directory(tmp_path):
    gains = [0, 0, 0.02, 0.1, 0.3, 0.5, 0.8, 1, 1]
    return write_images(tmp_path / "fade", [(TISSUE * gain).astype(np.uint8) for gain in gains])


def test_grid_starts_after_a_fade_in(fade_in_directory, tmp_path):
    result = run_track(fade_in_directory, tmp_path)
    assert result.rows[0, 0] == 6
    assert len(result.rows) >= 60
    assert "frame 6" in result.err


def test_grid_on_dark_frames_is_rejected(fade_in_directory, tmp_path):
    assert_cli_error(run_track(fade_in_directory, tmp_path, "--end", "1f"), "dark", "--points")


MASKS = {
    "white.png": 255 * PATCH.astype(np.uint8),
    "ones.png": PATCH.astype(np.uint8),
    "bits.png": PATCH,
    "deep.tif": PATCH.astype(np.uint16),
    "labels.png": (PATCH * (1 + 200 * (COLUMNS > 100))).astype(np.uint8),
    "lossy.jpg": 255 * PATCH.astype(np.uint8),
    "blue.png": (PATCH[..., None] * [0, 0, 128]).astype(np.uint8),
    "opaque.png": (PATCH[..., None] * [255, 255, 255, 0] + [0, 0, 0, 255]).astype(np.uint8),
    "black paint.png": (PATCH[..., None] * [0, 0, 0, 255]).astype(np.uint8),
    "cut-out.png": np.dstack([TISSUE, 255 * PATCH.astype(np.uint8)]),
}


@pytest.mark.parametrize("name", MASKS)
def test_mask_formats_select_the_same_grid(name, image_directory, tmp_path):
    Image.fromarray(MASKS[name]).save(tmp_path / name)
    points = run_track(image_directory, tmp_path, "--mask", tmp_path / name, "--end", 0).rows[:, 3:]
    assert len(points) >= 20
    assert sample_image(PATCH, points).all()
    np.testing.assert_allclose(points, generate_grid_points(TISSUE, mask=PATCH))


@pytest.mark.parametrize("name", ["mask.JPG", "mask.webp", "mask.tif"])
def test_mask_excludes_compression_noise(name, tmp_path):
    mask = np.pad(np.ones((20, 20), bool), ((10, 10), (10, 30)))
    Image.fromarray(mask).convert("L").save(tmp_path / name)
    assert (read_mask(tmp_path / name) == mask).all()


@pytest.mark.parametrize(
    ("mask", "flags", "expected_fragments"),
    [
        (PATCH[:90], [], ["320x90", "320x180"]),
        (PATCH & False, [], ["nowhere"]),
        (PATCH, ["--grid", 1], ["increase --grid"]),
        (FIELD_MASKS["none"], ["--grid", 200], ["--grid"]),
        (PATCH, ["--grid", 10**9], ["320 pixels"]),
        (PATCH, ["--start", 5], ["past the input's end", "0.36 s"]),
        (PATCH, ["--start", "0.2", "--end", "0.1"], ["after the start"]),
        (PATCH, ["--start", "nan"], ["--start", "120f"]),
        (PATCH, ["--end=-1"], ["--end", "seconds"]),
    ],
)
def test_invalid_selection_is_rejected_without_output(mask, flags, expected_fragments, image_directory, tmp_path):
    Image.fromarray(mask).save(tmp_path / "mask.png")
    assert_cli_error(
        run_track(image_directory, tmp_path / "out", "--mask", tmp_path / "mask.png", *flags), *expected_fragments
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("start", "end", "frames"),
    [("0.12", "0.28", (3, 7)), ("0,1s", "0:00.3", (3, 7)), ("3f", "99", (3, 9)), ("0", "0f", (0, 0))],
)
def test_frame_range_keeps_numbers_and_stamps(start, end, frames, image_directory, tmp_path):
    rows = run_track(image_directory, tmp_path, "--grid", 1, "--start", start, "--end", end).rows
    assert rows[:, :2].tolist() == [[number, number / 25] for number in range(frames[0], frames[1] + 1)]


def test_bag_range_accepts_relative_and_absolute_times(tmp_path):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for index in range(10):
            bag.write_image("/image", TISSUE, 1.7e9 + index / 25)
    for start, end in (("0.12", "0.2"), ("1700000000.12", "1700000000.2")):
        rows = run_track(tmp_path / "bag", tmp_path, "--grid", 1, "--start", start, "--end", end).rows
        assert rows[:, 0].tolist() == [3, 4, 5]


def track_frames_4_to_6(image_directory, directory, points_csv, *flags):
    (directory / "p.csv").write_text(points_csv)
    return run_track(
        image_directory, directory, "--points", directory / "p.csv", "--start", "4f", "--end", "6f", *flags
    )


def test_query_without_a_frame_starts_on_the_first_frame_of_the_range(image_directory, tmp_path):
    rows = track_frames_4_to_6(image_directory, tmp_path, "u,v,frame\n7,8,\n9,9,6\n").rows
    assert rows[:, [0, 2]].tolist() == [[4, 0], [5, 0], [6, 0], [6, 1]]


def test_backward_tracking_stops_at_the_start_of_the_range(image_directory, tmp_path):
    rows = track_frames_4_to_6(image_directory, tmp_path, "u,v,frame\n9,9,6\n", "--backward").rows
    assert rows[:, 0].tolist() == [4, 5, 6]


@pytest.mark.parametrize(("frame_number", "flag"), [(0, "--start"), (7, "--end")])
def test_query_outside_the_range_is_rejected(frame_number, flag, image_directory, tmp_path):
    assert_cli_error(track_frames_4_to_6(image_directory, tmp_path, f"u,v,frame\n7,8,{frame_number}\n"), "line 2", flag)


def test_mask_with_points_requires_a_grid(image_directory, tmp_path):
    assert_cli_error(
        track_frames_4_to_6(image_directory, tmp_path, "u,v\n7,8\n", "--mask", image_directory / "0.png"), "--grid"
    )


@given(
    st.lists(
        st.tuples(
            st.floats(-1, 8192), st.floats(-1, 8192), st.integers(0, 10**6), st.text("=+-@'\",;#| u1é", max_size=6)
        ),
        min_size=1,
        max_size=5,
    )
)
def test_points_file_round_trips_without_formulas(tmp_path_factory, rows):
    rows = [(u, v, frame, " ".join(name.split())) for u, v, frame, name in rows]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_text(format_points_file([Query(u, v, frame, "", name) for u, v, frame, name in rows]))
    assert [(*query[:3], query.name) for query in read_queries(path)] == rows
    assert not any(row["name"].startswith(tuple("=+-@")) for row in read_csv(path))
