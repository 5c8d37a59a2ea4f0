"""Accuracy floors and agreement with official results on real data. These tests skip without the data."""

import cv2
import numpy as np
import pytest
from helpers import parse_columns, read_csv, read_json, run_cli, run_tracker

from stir_tracking import StereoCamera, Tracker
from stir_tracking.baselines.registry import STIR_METHODS
from stir_tracking.datasets.clips import LAST_FRAME_STAMP
from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.datasets.stir import segment_dye
from stir_tracking.settings import EvaluationSettings, InputSettings
from stir_tracking.sources.images import read_image
from stir_tracking.sources.videos.video import open_video


def test_evaluate_meets_the_floors_on_a_labelled_clip(data, tmp_path):
    """test_accuracy.py covers the other clips."""
    run_cli("evaluate", data / "clips" / "tissue-1", "--out", tmp_path)
    scores = read_json(tmp_path / "results.json")["trackers"]["tether"]
    assert scores["accuracy"] >= 34
    assert scores["jaccard"] >= 26


def measure_3d_errors(directory, output_directory):
    """Track a STIR clip, and return the distance in metres from entry position in its truth.json."""
    truth = read_json(directory / "truth.json")
    left, right = sorted(directory.rglob("*.mp4"))
    points_path = output_directory / "points.json"
    points_path.write_text(str([point["pixel"] for point in truth["0"]]))
    inputs = [left, "--right", right, "--calibration", directory / "calib.json"]
    run_cli("track", *inputs, "--points", points_path, "--out", output_directory)
    positions = parse_columns(read_csv(output_directory / "tracks.csv"), *"xyz").reshape(-1, len(truth["0"]), 3)
    return [
        np.linalg.norm(positions[int(frame), index] - point["metres"])
        for frame, points in truth.items()
        for index, point in enumerate(points)
        if point
    ]


def test_median_3d_error_on_stir_meets_its_bound(data, tmp_path):
    errors = [error for name in ("01", "03") for error in measure_3d_errors(data / "stir" / name, tmp_path)]
    assert np.median(errors) <= 0.0006


def test_depth_on_raw_images_agrees_with_sgbm(data):
    directory = data / "stereo" / "calibrated"
    frames = list(open_video(directory / "video.mp4", settings=InputSettings(side_by_side=True)).frames())
    queries = np.random.default_rng(0).uniform((240, 60), (1220, 960), (200, 2))
    tracks = run_tracker(Tracker(camera=StereoCamera.load(directory / "calibration.yaml")), frames, queries)[-1]

    file = cv2.FileStorage(str(directory / "calibration.yaml"), cv2.FILE_STORAGE_READ)
    m1, d1, m2, d2, rotation, translation = (
        file.getNode(name).mat().astype(float) for name in ("M1", "D1", "M2", "D2", "R", "T")
    )
    r1, r2, p1, p2 = cv2.stereoRectify(m1, d1, m2, d2, (1280, 1024), rotation, translation.T, alpha=0)[:4]
    rectified_images = [
        cv2.remap(image, *cv2.initUndistortRectifyMap(*camera, (1280, 1024), cv2.CV_32FC1), cv2.INTER_LINEAR)
        for image, camera in ((frames[-1].left, (m1, d1, r1, p1)), (frames[-1].right, (m2, d2, r2, p2)))
    ]
    matcher = cv2.StereoSGBM.create(0, 192, 7, 8 * 147, 32 * 147, 1, uniquenessRatio=15)
    disparity_map = matcher.compute(*rectified_images) / 16
    rectified_pixels = cv2.undistortPoints(tracks.pixels[:, None], m1, d1, R=r1, P=p1)[:, 0]
    u, v = rectified_pixels.round().astype(int).clip(0, (1279, 1023)).T
    disparities = disparity_map[v, u]
    is_valid = (disparities > 0) & (tracks.states_3d == "measured")
    depth_ratios = 1000 * tracks.positions[is_valid, 2] * disparities[is_valid] / -p2[0, 3]
    assert is_valid.mean() > 0.6
    assert np.median(abs(depth_ratios - 1)) < 0.03


def test_evaluate_meets_the_floors_on_stir(data, tmp_path):
    run_cli("evaluate", data / "stir", "--out", tmp_path)
    scores = read_json(tmp_path / "results.json")["trackers"]["tether"]
    assert scores["delta_avg_2d"] >= 90
    assert scores["delta_avg_3d"] >= 88


def test_labels_of_a_real_sequence_match_the_official_ones(data):
    clip = open_dataset(data / "stir-real", EvaluationSettings()).entries[0].open()
    assert [len(array) for labels in (clip.queries, clip.labels[LAST_FRAME_STAMP]) for array in labels] == [
        11,
        11,
        14,
        9,
    ]
    positions_by_pixel = dict(zip(map(tuple, clip.queries.pixels.tolist()), 1000 * clip.queries.positions, strict=True))
    np.testing.assert_allclose(positions_by_pixel[743, 427], (17.20, -9.64, 133.44), atol=0.01)
    assert positions_by_pixel[719, 454][2] == pytest.approx(50.1, abs=0.05)


def test_control_scores_match_the_official_ones(data, tmp_path):
    run_cli("evaluate", data / "stir-real", "--out", tmp_path)
    scores = read_json(tmp_path / "results.json")["trackers"]["control"]
    assert scores["endpoint_error_2d"] == pytest.approx(9.6117, abs=1e-4)
    assert [round(scores[f"delta_{limit}_2d"] * 0.11) for limit in (4, 8, 16, 32, 64)] == [1, 2, 10, 11, 11]


def test_infrared_mask_matches_the_official_segmentation(data):
    directory = data / "stir-real" / "4" / "right" / "seq00"
    mask = segment_dye(read_image(next(directory.glob("*_icgstart.png"))), 14) > 0
    official = read_image(directory / "segmentation" / "icgstartseg.png")[..., 0] > 0
    assert (mask & official).sum() / (mask | official).sum() > 0.94


@pytest.mark.parametrize(("method", "error", "delta"), [("CSRT", 70.40, 52.57), ("RAFT", 65.83, 47.04)])
def test_score_reproduces_the_official_errors_of_every_clip(method, error, delta, data, tmp_path):
    directory = data / "stir-scores"
    name = f"positions_all{method}"
    run_cli("score", directory / f"{name}.json", directory / "STIR_Origin_GT_2D_end_points.json", "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    official = read_json(directory / f"endpointerrorall{method}.json")
    assert [results["trackers"][name][metric] for metric in ("endpoint_error_2d", "delta_avg_2d")] == pytest.approx(
        [error, delta], abs=0.005
    )
    clip_errors = {key: clip["trackers"][name]["endpoint_error_2d"] for key, clip in results["clips"].items()}
    del official["total"]
    assert clip_errors == pytest.approx(
        {key.split("/", 3)[3]: entry[f"endpointerror_{method}"] for key, entry in official.items()}
    )


# On the dis backend, srv is identical to mft.
PUBLISHED_METHODS = [f"{name}:dis" for name, spec in STIR_METHODS.items() if spec.default_backends and name != "srv"]


@pytest.fixture(scope="module")
def published_method_scores(data, tmp_path_factory):
    """Scores by method, from one evaluation on a few frames, which decodes the clip only once."""
    output_directory = tmp_path_factory.mktemp("methods")
    flags = [argument for method in PUBLISHED_METHODS for argument in ("--tracker", method)]
    run_cli("evaluate", data / "stir" / "01", *flags, "--skip", 20, "--out", output_directory)
    return read_json(output_directory / "results.json")["trackers"]


@pytest.mark.parametrize("metric", ["delta_avg_2d", "delta_avg_3d"])
@pytest.mark.parametrize("method", PUBLISHED_METHODS)
def test_published_method_outperforms_the_control(method, metric, published_method_scores):
    assert published_method_scores[f"{method}@skip20"][metric] > published_method_scores["control"][metric]
