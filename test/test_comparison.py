"""The paired comparison of two methods."""

import numpy as np
import pytest
from scipy import stats

from stir_tracking.evaluation.comparison import compare_methods, format_significance

# The clips differ far more than the two methods do, so only a paired test separates the methods.
BASE_SCORES = np.arange(10.0, 90, 10)
DIFFERENCES = np.array([1, 2, 3, 2, 1, 2, 4, -0.5])


def compare_scores(scores_a, scores_b, metric="accuracy", get_key=str, **metadata):
    clip_scores = [{"a": {metric: a}, "b": {metric: b}} for a, b in zip(scores_a, scores_b, strict=True)]
    clips = {get_key(index): {"trackers": scores, **metadata} for index, scores in enumerate(clip_scores)}
    (comparison,) = compare_methods({"trackers": clip_scores[0], "forecasters": {}, "clips": clips})
    return comparison


def compare_ten_clips_per_video(differences, key_pattern, protocol):
    scores = np.repeat(differences, 10)
    return compare_scores(
        scores, 0 * scores, get_key=lambda index: key_pattern.format(*divmod(index, 10)), protocol=protocol
    )


def compute_t_interval(values):
    return pytest.approx(stats.t.interval(0.95, len(values) - 1, values.mean(), stats.sem(values)))


def test_consistently_higher_score_is_better():
    comparison = compare_scores(BASE_SCORES, BASE_SCORES + DIFFERENCES)
    assert [comparison[name] for name in ("first", "better", "wins", "losses", "clips")] == ["b", "b", 7, 1, 8]
    assert format_significance(comparison) == "b is better than a."


def test_consistently_lower_error_is_better():
    comparison = compare_scores(BASE_SCORES, BASE_SCORES + DIFFERENCES, "ade_15")
    assert (comparison["better"], comparison["mean"], comparison["wins"]) == ("a", -DIFFERENCES.mean(), 7)


def test_interval_is_the_paired_t_interval():
    assert compare_scores(BASE_SCORES, BASE_SCORES + DIFFERENCES)["interval"] == compute_t_interval(DIFFERENCES)


@pytest.mark.parametrize(("pattern", "protocol"), [("video{}/trajectory{}", "anchors"), ("left{}-from-{}", "indexed")])
def test_clips_of_one_video_count_once(pattern, protocol):
    differences = np.array([5, -3, 4, -2, 6, -1, 3.0])
    comparison = compare_ten_clips_per_video(differences, pattern, protocol)
    assert comparison["interval"] == compute_t_interval(differences)
    assert comparison["better"] is None
    assert comparison["clips"] == 70


def test_many_clips_of_one_video_are_too_few_videos():
    assert "Too few videos" in format_significance(compare_ten_clips_per_video([5.0], "left{}-from-{}", "indexed"))


@pytest.mark.parametrize(
    ("differences", "message", "has_interval"),
    [
        ([9] * 5, "Too few clips", False),
        ([9] * 5 + [None], "Too few clips", False),
        ([9] * 5 + [0] * 2, "Too few clips", True),
        ([9, -8] * 5, "not significant", True),
        ([0] * 9, "the same", True),
    ],
)
def test_insufficient_evidence_names_no_better_method(differences, message, has_interval):
    comparison = compare_scores(differences, [0] * len(differences))
    assert comparison["better"] is None
    assert message in format_significance(comparison)
    assert bool(comparison["interval"]) == has_interval


def test_false_positive_rate_for_equal_methods_is_at_most_about_five_percent():
    rng = np.random.default_rng(0)
    winners = [compare_scores(*rng.binomial(10, 0.9, (2, 8)).tolist())["better"] for _ in range(1000)]
    assert 0.01 < np.mean([winner is not None for winner in winners]) < 0.06
