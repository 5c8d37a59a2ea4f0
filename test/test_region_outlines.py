"""The validation, simplification and triangulation of a region's outline."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, run_cli, write_images
from hypothesis import given, settings
from hypothesis import strategies as st
from synthetic_runs import build_tracks

from stir_tracking import StirError
from stir_tracking.regions import Region

SIZE = (480, 384)
CENTRE = (240, 192)


def build_star(corner_count, inner_radius, outer_radius):
    angles = np.linspace(0, 2 * np.pi, corner_count, endpoint=False)
    radii = np.where(np.arange(corner_count) % 2, inner_radius, outer_radius)
    return CENTRE + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


def measure_transformed(outline, matrix):
    """Measure `outline` in 2D, after its seeds have been multiplied by `matrix`."""
    region = Region("star", outline, SIZE)
    tracks = replace(build_tracks(region.seeds, 0, "measured", has_3d=False), image_size=SIZE)
    region.begin(tracks, tracks.ids)
    return region.measure(replace(tracks, stamp=0.04, pixels=region.seeds @ matrix))


def run_track_command(region_path):
    images = write_images(region_path.with_name("images"), [np.full((*SIZE[::-1], 3), 99, np.uint8)])
    return run_cli("track", images, "--region", region_path, "--out", region_path.with_name("run"))


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_simple_polygon_has_the_exact_area_and_strains_of_an_affine_map(seed):
    rng = np.random.default_rng(seed)
    corner_count = rng.integers(4, 40)
    fractions = (np.arange(corner_count) + 0.9 * rng.random(corner_count)) / corner_count
    angles = 2 * np.pi * fractions * rng.choice([-1, 1])
    outline = CENTRE + rng.uniform(50, 180, (corner_count, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    matrix = np.eye(2) + rng.uniform(-0.25, 0.25, (2, 2))
    measurement = measure_transformed([*outline, outline[0]], matrix)
    assert measurement.area_pixels == pytest.approx(cv2.contourArea((outline @ matrix).astype(np.float32)), rel=1e-4)
    expected_strains = np.linalg.svd(matrix)[1] - 1
    assert (measurement.strain_major, measurement.strain_minor) == pytest.approx(expected_strains, abs=1e-4)


@pytest.mark.parametrize("outline", [build_star(400, 150, 170), build_star(400, 30, 30), build_star(3000, 100, 100.4)])
def test_outline_with_many_corners_keeps_its_area_and_shape(outline):
    measurement = measure_transformed(outline, np.eye(2))
    contour = measurement.outline.astype(np.float32)
    assert measurement.area_pixels == pytest.approx(cv2.contourArea(outline.astype(np.float32)), rel=0.005)
    assert max(abs(cv2.pointPolygonTest(contour, corner, True)) for corner in outline.tolist()) < 1.5


def test_pixel_contour_is_accepted():
    disc = cv2.circle(np.zeros(SIZE[::-1], np.uint8), (240, 190), 100, 1, -1)
    contour = cv2.findContours(disc, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0][0][:, 0]
    assert np.hypot(*(Region("traced", contour, SIZE).seeds - (240, 190)).T).max() == pytest.approx(100, abs=1)


def test_overshoot_at_the_start_is_removed():
    outline = [[100, 100], [200, 100], [200, 200], [101, 200], [101, 98]]
    assert Region("drawn", outline, SIZE).seeds.min(0) == pytest.approx([101, 100], abs=0.5)


@pytest.mark.parametrize(
    ("outline", "cause"),
    [(build_star(400, 30, 170), "too thin"), (build_star(2400, 160, 170), "more than 1000 corners")],
)
def test_outline_that_cannot_be_preserved_is_rejected_with_its_cause(outline, cause):
    with pytest.raises(StirError, match=cause):
        Region("star", outline, SIZE)


@pytest.mark.parametrize(
    ("outline", "cause"),
    [
        ([[100, 100], [200, 200], [200, 100], [100, 200]], "crosses itself at (150, 150)"),
        ([[100, 100], [200, 100], [150, 150], [200, 200], [100, 200], [150, 150]], "crosses itself"),
        ([[100, 100], [200, 100], [200, 200], [100, 200]] * 2, "itself"),
        ([[100, 100], [103, 100], [103, 103]], "too small"),
        ([[100, 100], [200, 100], [300, 100]], "too small or too thin"),
        ([[100, 100], [200, 200], [100, 100]], "fewer than 3"),
        ([[100, 100], [900, 100], [100, 200]], "outside the 480x384 image"),
    ],
)
def test_invalid_outline_is_rejected_with_its_name_and_cause(outline, cause, tmp_path):
    (tmp_path / "flap.json").write_text(str(outline))
    assert_cli_error(run_track_command(tmp_path / "flap.json"), "flap", cause)
    assert not (tmp_path / "run").exists()


def test_two_shapes_in_one_file_are_rejected(tmp_path):
    (tmp_path / "two.csv").write_text("u,v,name\n150,200,a\n100,150,a\n150,100,a\n300,100,b\n350,150,b\n300,200,b\n")
    assert_cli_error(run_track_command(tmp_path / "two.csv"), "shapes a and b")
