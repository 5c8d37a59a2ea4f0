"""The metrics, on arrays."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stir_tracking.evaluation.image_metrics import compute_image_metric_sums
from stir_tracking.evaluation.metrics import (
    add_sums,
    compute_accuracy_sums,
    compute_displacement_sums,
    compute_endpoint_sums,
    compute_metrics,
    compute_segment_sums,
    suppress_duplicates,
)
from stir_tracking.utils.latency import summarize_latency

NAN = np.nan
SEEDS = st.integers(0, 999)
POINT_COUNTS = st.integers(1, 30)


def compute_endpoint_metrics(points, labels, expected_count):
    return compute_metrics(compute_endpoint_sums(points, labels, expected_count, "2d"))


def draw_points(seed, *counts):
    rng = np.random.default_rng(seed)
    return [rng.normal(0, 20, (count, 2)) for count in counts]


@pytest.fixture
def endpoint_metrics():
    """Errors of 4, 5 and 70 pixels, one NaN, and one omitted point."""
    points = np.array([[4.0, 0], [100, 5], [0, 70], [NAN, NAN]])
    return compute_endpoint_metrics(points, np.array([[0.0, 0], [100, 0]]), 5)


def test_delta_includes_its_threshold(endpoint_metrics):
    assert [endpoint_metrics[f"delta_{name}_2d"] for name in (4, 8, 64, "avg")] == [20, 40, 40, 36]


def test_paper_accuracy_excludes_its_threshold(endpoint_metrics):
    assert endpoint_metrics["under_5_2d"] == 20


def test_nan_and_omitted_points_are_misses(endpoint_metrics):
    assert endpoint_metrics["missing_2d"] == 2
    assert endpoint_metrics["endpoint_error_2d"] == pytest.approx((79 + 2 * 1640) / 5)


def test_endpoint_error_and_its_standard_error_weight_clips_equally():
    clips = [np.array([[error, 0.0] for error in errors]) for errors in ([1, 1, 1], [3], [8])]
    metrics = compute_metrics(add_sums(compute_endpoint_sums(points, np.zeros((1, 2)), 0, "2d") for points in clips))
    assert metrics["endpoint_error_2d"] == pytest.approx(4)
    assert metrics["endpoint_error_2d_se"] == pytest.approx(np.std([1, 3, 8], ddof=1) / 3**0.5)


@pytest.fixture
def accuracy_metrics():
    """Errors of 0, 2 and 99 pixels, a false positive, a false negative, and a hidden point without a prediction."""
    points = np.array([[0.0, 0], [2, 0], [99, 0], [0, 0], [0, 0], [NAN, NAN]])
    labels = np.array([[0.0, 0], [0, 0], [0, 0], [NAN, NAN], [0, 0], [NAN, NAN]])
    return compute_metrics(compute_accuracy_sums(points, np.array([1, 1, 1, 1, 0, NAN]), labels))


def test_accuracy_excludes_its_threshold(accuracy_metrics):
    assert (accuracy_metrics["accuracy_2"], accuracy_metrics["accuracy_4"]) == (50, 75)


def test_missing_flag_is_incorrect_for_occlusion_accuracy(accuracy_metrics):
    assert accuracy_metrics["occlusion_accuracy"] == 50


def test_jaccard_counts_distant_points_and_missing_flags_as_false_positives(accuracy_metrics):
    assert (accuracy_metrics["jaccard_2"], accuracy_metrics["jaccard_4"]) == pytest.approx((100 / 8, 200 / 7))


@given(SEEDS, POINT_COUNTS)
def test_delta_does_not_depend_on_point_order(seed, count):
    points, labels = draw_points(seed, count, 5)
    expected = compute_endpoint_metrics(points, labels, count)["delta_avg_2d"]
    assert compute_endpoint_metrics(points[::-1], labels[::-1], count)["delta_avg_2d"] == expected


@given(SEEDS, POINT_COUNTS)
def test_omitting_a_point_never_raises_delta(seed, count):
    points, labels = draw_points(seed, count, 5)
    complete_score = compute_endpoint_metrics(points, labels, count)["delta_avg_2d"]
    assert 0 <= compute_endpoint_metrics(points[1:], labels, count)["delta_avg_2d"] <= complete_score <= 100


@given(SEEDS, POINT_COUNTS)
def test_jaccard_never_exceeds_accuracy(seed, count):
    points, labels = draw_points(seed, count, count)
    metrics = compute_metrics(compute_accuracy_sums(points, np.random.default_rng(seed).integers(0, 2, count), labels))
    assert 0 <= metrics["jaccard"] <= metrics["accuracy"] <= 100


@given(SEEDS, st.sampled_from([1, 30, 3000]))
def test_replacing_predictions_with_nan_improves_no_metric(seed, error_deviation):
    rng = np.random.default_rng(seed)
    labels = rng.uniform(0, 999, (15, 2))
    is_removed = rng.random(15) < 0.3
    points = labels + rng.normal(0, error_deviation, (15, 2))
    flags = rng.integers(0, 2, 15)
    visible_labels = np.where(rng.random((15, 1)) < 0.3, NAN, labels)

    def compute_all_metrics(points, flags):
        sums = compute_endpoint_sums(suppress_duplicates(points, labels, labels, "2d"), labels, 15, "2d")
        sums |= compute_accuracy_sums(points, flags, visible_labels)
        return compute_metrics(sums | compute_displacement_sums(points, labels, (999, 999)))

    complete = compute_all_metrics(points, flags)
    reduced = compute_all_metrics(np.where(is_removed[:, None], NAN, points), np.where(is_removed, NAN, flags))
    for name in complete.keys() - {"endpoint_error_2d_se"}:
        sign = -1 if name.startswith(("endpoint", "ade", "fde", "missing")) else 1
        assert sign * reduced[name] <= sign * complete[name] + 1e-9, name


def test_displacement_errors_and_degradation_rate():
    labels = np.column_stack([np.arange(1.0, 16), np.zeros(15)])
    sums = compute_displacement_sums(0 * labels, labels, (99, 99))
    metrics = compute_metrics(sums | compute_displacement_sums(-labels / 2, labels, (99, 99), "noise_"))
    assert [metrics[name] for name in ("ade_5", "fde_5", "ade_15", "fde_10", "pdr_noise")] == [3, 5, 8, 10, 50]


@pytest.fixture
def single_pixel_mask():
    mask = np.zeros((9, 9), np.uint8)
    mask[4, 6] = 1
    return mask


def test_chamfer_distance_matches_the_papers_example(single_pixel_mask):
    assert compute_metrics(compute_segment_sums(np.array([[4.0, 4]]), single_pixel_mask)) == {"chamfer_2d": 4, "iou": 0}


def test_iou_rounds_points_to_pixels(single_pixel_mask):
    assert compute_metrics(compute_segment_sums(np.array([[6.2, 4], [5, 4]]), single_pixel_mask))["iou"] == 50


@pytest.mark.filterwarnings("ignore:.*LPIPS")
def test_predicted_frames_are_resized_before_comparison(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", None)  # it would download weights
    metrics = compute_metrics(
        compute_image_metric_sums([np.full((8, 8, 3), 100, np.uint8)], [np.full((32, 32, 3), 151, np.uint8)])
    )
    assert metrics["psnr"] == pytest.approx(13.979, abs=1e-3)
    assert metrics["ssim"] == pytest.approx(0.9207, abs=1e-3)


def test_latency_score_averages_mean_p95_and_p99():
    expected = {"mean": 50, "p50": 50, "p95": 95, "p99": 99, "score": 244 / 3}
    assert summarize_latency(np.arange(101) / 1000) == pytest.approx(expected)
