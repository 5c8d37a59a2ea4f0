"""Scans inside an outline."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scan_helpers import CENTRE, create_grid, create_prediction, start_scanner
from scipy.spatial.transform import Rotation

from stir_tracking import StirError
from stir_tracking.motion.scanner import Area, Scanner
from stir_tracking.motion.scanning.paths import create_raster_path


def compute_inside_distances(outline, points):
    """Return each point's distance from `outline`, which is negative outside it."""
    contour = outline.astype(np.float32)
    return np.array([cv2.pointPolygonTest(contour, point, True) for point in points.tolist()])


@given(st.integers(0, 10**6))
def test_raster_covers_concave_outline_and_stays_inside(seed):
    rng = np.random.default_rng(seed)
    angles = (np.arange(9) + rng.random(9)) * 2 * np.pi / 9 * rng.choice([-1, 1])
    outline = rng.uniform(2, 10, (9, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    path_samples = create_raster_path(outline, 1.0).sample_coordinates(1500)
    assert compute_inside_distances(outline, path_samples).min() > -1e-4
    points = rng.uniform(-10, 10, (100, 2))
    interior_points = points[compute_inside_distances(outline, points) > 0.5]
    assert (np.linalg.norm(interior_points[:, None] - path_samples, axis=2).min(1) < 0.6).all()


def test_path_without_spacing_traces_outline_on_tilted_tissue():
    tilt = Rotation.from_rotvec([0.3, 0.5, 0.2])
    points = create_prediction(0, tilt.apply(create_grid(6, 0.003) - CENTRE) + CENTRE)
    corners = tilt.apply([[-0.006, -0.005, 0], [0.006, -0.005, 0], [0, 0, 0], [-0.006, 0.005, 0]]) + CENTRE
    ids = np.arange(36)[::-1]
    scanner = Scanner()
    scan = scanner.start(points, ids.tolist(), area=Area(create_prediction(0, corners).pixels, points.pixels[ids]))
    path_positions = scanner.step(points).surface.compute_positions(scan.path.corners)
    assert path_positions == pytest.approx(corners[[0, 1, 2, 3, 0]], abs=1e-4)


@pytest.mark.parametrize(
    ("outline", "pixel_count", "pattern"), [(np.eye(3, 2), 3, "each id"), (np.full((4, 2), np.nan), 9, "NaN")]
)
def test_invalid_area_is_rejected_and_running_scan_continues(outline, pixel_count, pattern):
    scanner = start_scanner()
    scan = scanner.scan
    points = create_prediction(0, create_grid())
    with pytest.raises(StirError, match=pattern):
        scanner.start(points, area=Area(outline, points.pixels[:pixel_count]))
    assert scanner.scan is scan
