"""Regions on tissue that separates, under occluders and after glare, and the auxiliary points that they add."""

import gc
from functools import cache

import cv2
import numpy as np
import pytest
from helpers import parse_columns, read_csv, run_cli, stack_field, write_images
from region_scenes import CAMERA, SQUARE, TISSUE_DEPTH, Incision, Scene, Shaft

from stir_tracking import Frame, Tracker
from stir_tracking.regions import Region
from stir_tracking.regions.control_points import MAX_CONTEXT_COUNT

SQUARE_AREA = 96**2
GLARE_SCENE = Scene(Incision(speed=2.0, width=200), glare_frames=(0, 1), frame_count=10)


@cache
def get_glare_frames():
    return list(GLARE_SCENE.render_frames())


def start_region(tracker, outline=SQUARE, name="square"):
    region = Region(name, outline, tracker.tracks.image_size)
    ids = tracker.add(region.seeds)
    region.begin(tracker.tracks, ids)
    return region


def compute_outline_errors(measurements):
    return np.linalg.norm(stack_field(measurements, "outline") - measurements[0].outline, axis=2).mean(1)


@pytest.mark.parametrize(
    ("incision", "is_stereo"),
    [
        (Incision(angle=90, offset=-36, speed=3, near_fraction=0), False),
        (Incision(angle=120, offset=15, speed=3), True),
        (Incision(angle=20, offset=10, speed=3, length=180, is_dark=True), False),
        (Incision(speed=-2.5, width=40), False),
    ],
    ids=["off centre", "oblique in 3D", "dark and finite", "closing"],
)
def test_area_and_strain_include_a_band_that_opens_or_closes(incision, is_stereo):
    scene = Scene(incision, is_stereo=is_stereo, frame_count=11)
    measurements = scene.measure_square()
    expected_ratios = scene.compute_area_ratios()
    field = "area" if is_stereo else "area_pixels"
    initial_area = SQUARE_AREA * (TISSUE_DEPTH / CAMERA.focal_length) ** 2 if is_stereo else SQUARE_AREA
    ratios = stack_field(measurements, field) / initial_area
    sigmas = stack_field(measurements, f"{field}_sigma") / initial_area
    assert set(stack_field(measurements, "state")) == {"measured"}
    assert ratios == pytest.approx(expected_ratios, rel=0.03)
    assert abs(ratios - expected_ratios)[-1] < 2 * sigmas[-1]
    assert sigmas[-1] < 0.05
    strain = measurements[-1].strain_major if incision.speed > 0 else measurements[-1].strain_minor
    assert strain == pytest.approx(expected_ratios[-1] - 1, abs=0.04)


@pytest.mark.parametrize(
    ("shaft", "is_stereo"),
    [(Shaft(speed=6), False), (Shaft(angle=70, speed=6), True), (Shaft(0, -60, speed=9, width=120), False)],
    ids=["mostly covered", "mostly covered in 3D", "fully covered"],
)
def test_region_drawn_over_an_instrument_stays_on_the_tissue_and_is_measured_once_uncovered(shaft, is_stereo):
    measurements = Scene(shaft=shaft, is_stereo=is_stereo, frame_count=17).measure_square()
    errors = compute_outline_errors(measurements)
    last = measurements[-1]
    assert errors.max() < 10
    assert errors[-1] < 2
    assert measurements[3].state != "measured"
    assert (last.state, last.space) == ("measured", "surface" if is_stereo else "image")
    assert last.seen > 0.9
    assert last.area_pixels == pytest.approx(SQUARE_AREA, rel=0.03)


@pytest.mark.parametrize(
    "scene",
    [
        Scene(shaft=Shaft(has_tissue_colour=True), frame_count=9),
        Scene(shaft=Shaft(), is_monochrome=True, frame_count=9),
    ],
    ids=["tissue colour", "monochrome"],
)
def test_occluder_without_distinct_colour_makes_the_region_predicted(scene):
    measurements = scene.measure_square()
    assert set(stack_field(measurements[3:], "state")) == {"predicted"}
    assert compute_outline_errors(measurements).max() < 4
    assert measurements[-1].area_pixels_sigma > 0.1 * SQUARE_AREA


@pytest.mark.parametrize("is_backward", [False, True])
def test_stir_track_replaces_seeds_that_start_on_glare(is_backward, tmp_path):
    direction = -1 if is_backward else 1
    images = [frame.left for frame in get_glare_frames()][::direction]
    start = len(images) - 1 if is_backward else 0
    (tmp_path / "square.csv").write_text("u,v,frame\n" + "".join(f"{u},{v},{start}\n" for u, v in SQUARE))
    arguments = ["--region", tmp_path / "square.csv", "--out", tmp_path / "run"]
    if is_backward:
        arguments.append("--backward")
    assert run_cli("track", write_images(tmp_path / "images", images), *arguments).status == 0
    rows = read_csv(tmp_path / "run/regions.csv")[::direction]
    seen, areas, origins = parse_columns(rows, "seen", "area_pixels", "strain_since").T
    assert seen[2] < 0.75
    assert seen[-1] > 0.95
    assert set(origins) == {float(rows[0]["stamp"])}
    assert areas == pytest.approx(SQUARE_AREA * GLARE_SCENE.compute_area_ratios(), rel=0.03)


def test_auxiliary_points_leave_the_callers_ids_and_tracks_unchanged():
    histories = []
    for is_measured in (True, False):
        tracker = Tracker()
        history = []
        for index, frame in enumerate(get_glare_frames()):
            tracker.update(frame)
            if index == 0 and is_measured:
                region = start_region(tracker)
            elif index == 0:
                tracker.add(region.seeds)
            if is_measured:
                last = region.measure(tracker.tracks)
            tracker.add([[60 + 30 * index, 80]])
            history.append(np.column_stack([tracker.tracks.ids, tracker.tracks.pixels]))
        histories.append(np.vstack(history))
    assert last.seen > 0.95
    assert histories[0] == pytest.approx(histories[1], abs=1e-4)


def test_auxiliary_points_are_bounded_evicted_for_the_caller_and_removed_with_their_region():
    tracker = Tracker(max_points=100)
    regions = []
    frames = list(Scene(shaft=Shaft(0, -150, speed=12, has_tissue_colour=True), frame_count=14).render_frames())
    for frame in frames[:-2]:
        tracker.update(frame)
        regions = regions or [start_region(tracker)]
        regions[0].measure(tracker.tracks)
        seed_count = len(regions[0].seeds)
        assert len(tracker.tracks) == seed_count
        assert 0 < len(tracker.auxiliary_tracks) <= min(100 - seed_count, seed_count + MAX_CONTEXT_COUNT)
    assert tracker.add(np.full((90 - seed_count, 2), 50)) == list(range(seed_count, 90))
    regions[0].measure(tracker.update(frames[-2]))
    assert len(tracker.auxiliary_tracks) == 10
    regions.clear()
    gc.collect()
    assert len(tracker.update(frames[-1])) == 90
    assert len(tracker.auxiliary_tracks) == 0


def test_black_border_of_a_monochrome_image_does_not_enclose_the_moving_tissue():
    texture = next(Scene(is_monochrome=True).render_frames()).left
    mask = cv2.circle(np.zeros_like(texture), (240, 192), 165, (1, 1, 1), -1)
    tracker = Tracker()
    regions = []
    for index in range(8):
        tracker.update(Frame(np.roll(texture, 4 * index, axis=1) * mask, stamp=index / 25))
        regions = regions or [start_region(tracker), start_region(tracker, [[0, 0], [479, 0], [479, 383], [0, 383]])]
        square, _ = (region.measure(tracker.tracks) for region in regions)
    assert square.state == "measured"
    assert square.outline[0] == pytest.approx(SQUARE[0] + (28, 0), abs=1)


def test_region_reacquires_real_tissue_after_an_instrument_has_passed(data):
    capture = cv2.VideoCapture(str(data / "in-vivo/vivo-pulling_gt/video.mp4"))
    tracker = Tracker()
    measurements = []
    for index in range(37):
        tracker.update(Frame(cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2RGB), stamp=index / 30))
        if index == 0:
            region = start_region(tracker, [[150, 95], [262, 95], [275, 190], [255, 268], [195, 200]])
        measurements.append(region.measure(tracker.tracks))
    for measurement in measurements[:16]:
        assert measurement.state == "measured"
        assert measurement.strain_major < 0.1
    for measurement in measurements[35:]:
        assert measurement.seen >= 0.33
        assert 0.2 < measurement.strain_major < 0.9
