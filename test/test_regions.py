"""Regions and distances, on rendered stereo images with exact ground truth."""

import re
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from helpers import (
    make_unrectified_camera,
    parse_columns,
    read_csv,
    run_cli,
    run_tracker,
    stack_field,
    write_images,
    write_ros_yaml,
)
from sheets import INITIAL_DEPTH, RATE, DeformingSheet

from stir_tracking import StirError, Tracker
from stir_tracking.outputs.region_tables import read_regions, region_tables
from stir_tracking.regions import Pair, Region
from stir_tracking.tracks import select_rows

SIZE = (480, 384)
OUTLINES = {
    "square": [[168, 123], [302, 123], [302, 261], [168, 261]],
    "concave": [[140, 100], [210, 100], [210, 210], [315, 210], [315, 280], [140, 280]],
    "small": [[260, 110], [320, 115], [315, 170], [255, 165]],
}
SHEET_FACTORIES = {
    "curved": lambda: DeformingSheet(frame_count=12, stretch=(1.2, 0.95), approach=0.004, curvature=25, seed=1),
    "rigid": lambda: DeformingSheet(
        frame_count=24,
        rotation=(10, 12, 15),
        approach=0.004,
        curvature=20,
        seed=2,
        camera=make_unrectified_camera(SIZE),
    ),
    "zoom": lambda: DeformingSheet(frame_count=13, approach=0.018, seed=3),
    "covered": lambda: DeformingSheet(frame_count=30, stretch=(1.1, 1), bar_width=0.02, seed=5),
}
SIZE_FIELDS = "area", "perimeter", "area_pixels", "perimeter_pixels"
STRAIN_FIELDS = "strain_major", "strain_minor"
COMMAND_REGIONS = {"square": "square", "=L, é": "concave"}  # region name: key of OUTLINES


@cache
def get_sheet(sheet_name):
    return SHEET_FACTORIES[sheet_name]()


@cache
def get_history(sheet_name):
    """Return the tracks of the seeds of all `OUTLINES`, by frame."""
    sheet = get_sheet(sheet_name)
    seeds = np.vstack([Region(name, outline, SIZE).seeds for name, outline in OUTLINES.items()])
    return run_tracker(Tracker(camera=sheet.camera), sheet.render_frames(), seeds)


@cache
def get_measurements(sheet_name, outline_name):
    return measure_history(get_history(sheet_name), outline_name)


def measure_history(history, outline_name="square"):
    region = Region(outline_name, OUTLINES[outline_name], SIZE)
    region.begin(history[0], np.linalg.norm(history[0].pixels - region.seeds[:, None], axis=2).argmin(1))
    return [region.measure(tracks) for tracks in history]


def track_square(tracker, frames):
    return measure_history(run_tracker(tracker, frames, Region("square", OUTLINES["square"], SIZE).seeds))


def get_fields(measurements, names, suffix=""):
    return np.column_stack([stack_field(measurements, name + suffix) for name in names])


def compute_true_sizes(sheet, outline_name):
    return sheet.compute_true_sizes(OUTLINES[outline_name], np.arange(sheet.frame_count) / RATE)


def remove_depth(tracks):
    return replace(tracks, positions=tracks.positions * np.nan, states_3d=np.full(len(tracks), "lost", object))


def hide_points(tracks, state, stamp):
    """Return `tracks` in `state`, shifted by 30 pixels."""
    states = np.full(len(tracks), state, object)
    return replace(tracks, stamp=stamp, pixels=tracks.pixels + 30, states=states, states_3d=states)


def assert_calibrated(normalized_errors):
    normalized_errors = normalized_errors[np.isfinite(normalized_errors)]
    assert len(normalized_errors) > 250
    assert (abs(normalized_errors) < 2).mean() > 0.9
    assert np.sqrt((normalized_errors**2).mean()) > 0.5


@pytest.fixture(scope="module")
def stretching_sheet():
    """A plane that stretches and approaches the camera, under a bar."""
    return DeformingSheet(frame_count=24, stretch=(1.3, 0.9), approach=0.01, bar_width=0.005)


@pytest.fixture(scope="module")
def run_directory(stretching_sheet, tmp_path_factory):
    """The output of `stir track` for `stretching_sheet`, with `COMMAND_REGIONS` and a pair."""
    directory = tmp_path_factory.mktemp("regions")
    frames = list(stretching_sheet.render_frames())
    left = write_images(directory / "left", [frame.left for frame in frames], "{}.bmp")
    right = write_images(directory / "right", [frame.right for frame in frames], "{}.bmp")
    (directory / "square.json").write_text(str(OUTLINES["square"]))
    (directory / "=L, é.csv").write_text("u,v\n" + "".join(f"{u},{v}\n" for u, v in OUTLINES["concave"]))
    (directory / "points.csv").write_text("u,v,name\n180,60,a\n300,60,b\n")
    inputs = [left, "--right", right, "--calibration", *write_ros_yaml(directory, stretching_sheet.camera)]
    regions = ["--region", directory / "square.json", "--region", directory / "=L, é.csv"]
    pair = ["--points", directory / "points.csv", "--distance", "a", "b"]
    result = run_cli("track", *inputs, *regions, *pair, "--out", directory / "run")
    assert (result.status, result.err) == (0, "")
    return directory / "run"


def read_region_rows(directory, name):
    cell = f"'{name}" if name.startswith("=") else name
    return [row for row in read_csv(directory / "regions.csv") if row["region"] == cell]


def read_region_meshes(directory, name):
    return [region for _, regions in read_regions(directory) for region in regions if region.name == name]


def test_regions_table_starts_with_the_documented_columns(run_directory):
    columns = "frame,stamp,region,state,area_pixels,area,area_sigma,perimeter,strain_major,strain_minor,"
    assert (run_directory / "regions.csv").read_text().startswith(columns)


@pytest.mark.parametrize("name", COMMAND_REGIONS)
def test_regions_table_has_the_true_sizes_and_strains(name, run_directory, stretching_sheet):
    rows = read_region_rows(run_directory, name)
    expected_sizes = compute_true_sizes(stretching_sheet, COMMAND_REGIONS[name])
    assert parse_columns(rows, *SIZE_FIELDS) == pytest.approx(expected_sizes, rel=0.02)
    assert parse_columns(rows, *STRAIN_FIELDS)[-1] == pytest.approx([0.3, -0.1], abs=0.02)


@pytest.mark.parametrize("name", COMMAND_REGIONS)
def test_partly_covered_region_stays_measured(name, run_directory):
    rows = read_region_rows(run_directory, name)
    assert parse_columns(rows, "seen").min() < 0.8
    assert {row["state"] for row in rows} == {"measured"}


@pytest.mark.parametrize("name", COMMAND_REGIONS)
def test_stored_meshes_have_the_tables_area_and_the_true_local_strains(name, run_directory):
    meshes = read_region_meshes(run_directory, name)
    assert stack_field(meshes, "area") == pytest.approx(
        parse_columns(read_region_rows(run_directory, name), "area")[:, 0]
    )
    assert np.quantile(abs(meshes[-1].local_strains - [0.3, -0.1]), 0.95) < 0.03


@pytest.mark.parametrize("name", COMMAND_REGIONS)
def test_outline_vertices_stay_on_the_same_tissue(name, run_directory, stretching_sheet):
    meshes = read_region_meshes(run_directory, name)
    material_points = stretching_sheet.spots(meshes[0].outline)
    for mesh in meshes:
        truth = stretching_sheet.truth(material_points, mesh.stamp)
        assert abs(mesh.outline - truth.pixels).max() < 2
        assert abs(mesh.positions[: mesh.outline_count] - truth.positions).max() < 0.001


def test_outlines_table_starts_with_the_first_corner(run_directory):
    row = next(row for row in read_csv(run_directory / "outlines.csv") if row["region"] == "square")
    assert parse_columns([row], "u", "v", "z")[0] == pytest.approx([168, 123, INITIAL_DEPTH], rel=0.005)


def test_distances_table_has_the_true_distances(run_directory):
    distances = parse_columns(read_csv(run_directory / "distances.csv"), "distance")[:, 0]
    assert distances[[0, -1]] == pytest.approx(np.array([1, 1.3]) * 120 * INITIAL_DEPTH / 384, rel=0.01)


@pytest.mark.parametrize("outline_name", ["square", "concave"])
def test_curved_surface_has_its_true_area_and_not_its_projected_area(outline_name):
    measurements = get_measurements("curved", outline_name)
    expected_areas = compute_true_sizes(get_sheet("curved"), outline_name)[:, 0]
    assert stack_field(measurements, "area") == pytest.approx(expected_areas, rel=0.02)
    last = measurements[-1]
    assert (last.strain_major, last.strain_minor) == pytest.approx((0.2, -0.05), abs=0.02)
    projected_outline = (1e3 * last.positions[: last.outline_count, :2]).astype(np.float32)
    assert cv2.contourArea(projected_outline) < 0.98e6 * last.area


@pytest.mark.parametrize("sheet_name", ["rigid", "zoom"])
def test_rigid_motion_strains_the_image_but_not_the_surface(sheet_name):
    measurements = get_measurements(sheet_name, "square")
    assert set(stack_field(measurements, "state")) == {"measured"}
    assert abs(get_fields(measurements, STRAIN_FIELDS)).max() < 0.01
    assert measurements[-1].image_strain_major > 0.04


def test_gradual_optical_zoom_does_not_strain_the_surface():
    sheet = DeformingSheet(frame_count=12, seed=6)

    def zoom_frame(frame):
        left, right = (
            cv2.warpAffine(image, cv2.getRotationMatrix2D(camera.centre.tolist(), 0, 1 + 0.4 * frame.stamp), SIZE)
            for image, camera in ((frame.left, sheet.camera.left), (frame.right, sheet.camera.right))
        )
        return replace(frame, left=left, right=right)

    last = track_square(Tracker(camera=sheet.camera), map(zoom_frame, sheet.render_frames()))[-1]
    assert (last.strain_major, last.strain_minor) == pytest.approx((0, 0), abs=0.01)
    assert last.image_strain_minor > 0.16


def test_region_standard_deviations_are_calibrated(run_directory, stretching_sheet):
    cases = [
        (get_sheet(sheet_name), outline_name, get_measurements(sheet_name, outline_name))
        for sheet_name in SHEET_FACTORIES
        for outline_name in OUTLINES
    ]
    for name, outline_name in COMMAND_REGIONS.items():
        cases.append((stretching_sheet, outline_name, read_region_meshes(run_directory, name)))
    names = *SIZE_FIELDS, *STRAIN_FIELDS
    normalized_errors = []
    for sheet, outline_name, measurements in cases:
        strains = [sheet.compute_true_strains(measurement.stamp) for measurement in measurements]
        errors = get_fields(measurements, names) - np.hstack([compute_true_sizes(sheet, outline_name), strains])
        normalized_errors.append((errors / get_fields(measurements, names, "_sigma"))[1:])
    for field_errors in np.vstack(normalized_errors).T:
        assert_calibrated(field_errors)


def test_distance_standard_deviations_are_calibrated():
    rng = np.random.default_rng(0)
    normalized_errors = []
    for sheet_name in SHEET_FACTORIES:
        sheet = get_sheet(sheet_name)
        first_tracks, *later_tracks = get_history(sheet_name)
        material_points = sheet.spots(first_tracks.pixels)
        for tracks in later_tracks:
            positions = sheet.truth(material_points, tracks.stamp).positions
            for first, second in rng.choice(len(positions), (10, 2), replace=False).tolist():
                if (pair := Pair("pair", first, second).measure(tracks)).state == "measured":
                    error = pair.distance - np.linalg.norm(positions[first] - positions[second])
                    normalized_errors.append(error / pair.distance_sigma)
    assert_calibrated(np.array(normalized_errors))


def test_covered_region_is_predicted_with_a_larger_standard_deviation():
    first, *_, last = measurements = get_measurements("covered", "square")
    covered = min(measurements, key=lambda measurement: measurement.seen)
    assert (first.state, covered.state, last.state) == ("measured", "predicted", "measured")
    assert covered.seen < 0.2
    assert covered.measured.mean() < 0.3
    assert covered.area_sigma > 3 * last.area_sigma


def test_covered_region_is_not_dragged_by_the_occluder():
    expected_areas = compute_true_sizes(get_sheet("covered"), "square")[:, 0]
    assert stack_field(get_measurements("covered", "square"), "area") == pytest.approx(expected_areas, rel=0.05)


def test_hidden_region_moves_with_the_trackers_predictions():
    tracks = get_history("zoom")[0]
    first, predicted = measure_history([tracks, hide_points(tracks, "predicted", 0.1)])
    assert predicted.state == "predicted"
    assert predicted.outline == pytest.approx(first.outline + 30, abs=0.1)


def test_region_is_lost_when_its_points_are_lost_or_removed():
    tracks = get_history("zoom")[0]
    for measurement in measure_history([tracks, hide_points(tracks, "lost", 2), select_rows(tracks, [])])[1:]:
        assert (measurement.state, measurement.image_state) == ("lost", "lost")
        assert np.isnan([measurement.area, measurement.area_pixels]).all()


@pytest.fixture(scope="module")
def initially_occluded_clip():
    """A static sheet, and frames that start with a bar in the middle of the view."""
    sheet = DeformingSheet(frame_count=60, bar_width=0.004, seed=7)
    return sheet, [replace(sheet.frame((30 + index) / RATE), stamp=index / RATE) for index in range(12)]


@pytest.mark.parametrize(("is_stereo", "field"), [(True, "area"), (False, "area_pixels")])
def test_seeds_on_an_instrument_do_not_distort_the_region(is_stereo, field, initially_occluded_clip):
    sheet, frames = initially_occluded_clip
    measurements = track_square(Tracker(camera=sheet.camera if is_stereo else None), frames)
    expected_area = sheet.compute_true_sizes(OUTLINES["square"], [0])[0, SIZE_FIELDS.index(field)]
    assert stack_field(measurements, field) == pytest.approx(expected_area, rel=0.02)
    assert measurements[-1].seen < 0.9


def test_withheld_depth_gives_nan_and_never_falls_back_to_image_strain():
    sheet = DeformingSheet(frame_count=24, approach=0.018, seed=3)
    frames = list(islice(sheet.render_frames(), 7))
    frames[5] = replace(frames[5], right=frames[5].left)
    with pytest.warns(match="3D is withheld"):
        *_, withheld, recovered = track_square(Tracker(camera=sheet.camera), frames)
    assert (withheld.state, withheld.space, withheld.image_state) == ("lost", "surface", "measured")
    assert np.isnan([withheld.area, withheld.perimeter, withheld.strain_major, *withheld.positions.ravel()]).all()
    assert withheld.image_strain_minor > 0.04
    assert recovered.state == "measured"
    assert abs(recovered.strain_major) < 0.01


@pytest.fixture(scope="module")
def late_depth_measurements():
    """The last frame without depth, by which the sheet has approached by 9 mm, and the first frame with depth."""
    history = get_history("zoom")
    return measure_history([*map(remove_depth, history[:7]), history[7]])[-2:]


def test_region_without_depth_is_measured_in_the_image(late_depth_measurements):
    measurement = late_depth_measurements[0]
    assert (measurement.state, measurement.space) == ("measured", "image")
    assert measurement.perimeter == measurement.perimeter_pixels
    expected_strain = INITIAL_DEPTH / (INITIAL_DEPTH - 0.009) - 1
    assert (measurement.strain_major, measurement.strain_minor) == pytest.approx([expected_strain] * 2, abs=0.005)


def test_late_depth_restarts_the_strain_and_widens_its_standard_deviation(late_depth_measurements):
    measurement = late_depth_measurements[1]
    assert (measurement.space, measurement.strain_since) == ("surface", measurement.stamp)
    assert measurement.strain_major_sigma > 0.1


def test_tables_have_empty_cells_without_depth(late_depth_measurements, tmp_path):
    with region_tables(tmp_path) as write_frame:
        write_frame(6, late_depth_measurements[:1], [Pair("pair", 0, 1).measure(remove_depth(get_history("zoom")[6]))])
    (region,) = read_csv(tmp_path / "regions.csv")
    (pair,) = read_csv(tmp_path / "distances.csv")
    assert (region["area"], region["area_sigma"]) == ("", "")
    assert (pair["distance"], pair["state"]) == ("", "measured")


def test_truncated_mesh_file_is_rejected(late_depth_measurements, tmp_path):
    with region_tables(tmp_path) as write_frame:
        write_frame(6, late_depth_measurements[:1], [])
    path = tmp_path / "meshes.bin"
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(StirError, match="damaged"):
        list(read_regions(tmp_path))


def test_method_without_variances_gives_no_standard_deviations():
    last = track_square(Tracker("control"), islice(get_sheet("zoom").render_frames(), 2))[-1]
    assert last.state == "measured"
    assert last.area_pixels == pytest.approx(134 * 138)
    assert np.isnan(last.area_pixels_sigma)


def test_manual_example_runs():
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "docs/regions.md").read_text(), re.S)[1]
    namespace = {}
    exec(example, namespace)
    assert (namespace["flap"].state, namespace["span"].state) == ("measured", "measured")
    assert 4e-4 < namespace["flap"].area < 6e-4


def estimate_period(signal):
    """Return the lag, in frames, at which the signal's first difference is most similar to itself."""
    differences = np.diff(signal, axis=0)
    return min(range(15, 45), key=lambda lag: ((differences[lag:] - differences[:-lag]) ** 2).mean())


def test_image_area_of_a_real_heart_has_the_period_of_the_heartbeat(data, tmp_path):
    (tmp_path / "wall.json").write_text("[[126, 92], [227, 92], [227, 196], [126, 196]]")
    video_path = data / "stereo/heart/left.mp4"
    assert run_cli("track", video_path, "--region", tmp_path / "wall.json", "--end", 2.8, "--out", tmp_path).status == 0
    rows = read_csv(tmp_path / "regions.csv")
    areas, sigmas = parse_columns(rows, "area_pixels", "area_pixels_sigma").T
    with av.open(str(video_path)) as video:
        images = [frame.to_ndarray(format="gray")[::8, ::8] for frame in islice(video.decode(video=0), len(rows))]
    period = estimate_period(np.array(images, float))
    assert {row["state"] for row in rows} == {"measured"}
    assert abs(estimate_period(areas) - period) <= 1
    amplitudes = [np.ptp(areas[start : start + period]) for start in range(0, len(rows) - period, period)]
    assert min(amplitudes) > 5 * np.median(sigmas)
