"""Regression floors for tether on real clips. `benchmarks/accuracy.py` has the targets. These skip without the data."""

from functools import cache

import numpy as np
import pytest

from benchmarks.accuracy import compute_scores, count_covered_labels, track_group

# Minimum accuracy and Jaccard, and maximum percentage of false measurements: the scores reached, less the scatter
# between processors.
FLOORS = {
    "vivo": (89, 83, 2),
    "long": (80, 71, 1),
    "changed": (70, 63, 1),
    "rolled": (88, 82, 2),
    "returning": (78, 68, 1),
    "occl-1": (90, 74, 1),
    "occl-3": (97, 95.7, 1),
    "joint-1": (55.6, 47, 5),
    "joint-3": (49, 40, 5),
    "tool-2": (49, 38, 5),
    "grasper": (27, 12, 10),
}
SLOW_GROUPS = "long", "rolled", "returning"
INSTRUMENT_GROUPS = "joint-1", "joint-3", "tool-2", "grasper"
get_group_rows = cache(track_group)


@pytest.mark.parametrize(
    "group", [pytest.param(group, marks=pytest.mark.slow) if group in SLOW_GROUPS else group for group in FLOORS]
)
def test_scores_reach_the_floor(group, data):
    accuracy, jaccard, false_percentage = compute_scores(get_group_rows(data, group))
    min_accuracy, min_jaccard, max_false_percentage = FLOORS[group]
    assert accuracy >= min_accuracy
    assert jaccard >= min_jaccard
    assert false_percentage < max_false_percentage


def test_variances_cover_labels_on_instruments(data):
    """People's labels have about 2 px of noise per axis, in a clip that is about 720 px wide."""
    rows = np.concatenate([rows for group in INSTRUMENT_GROUPS for rows in get_group_rows(data, group)])
    covered_count, label_count = count_covered_labels([rows], True, label_variance=(2 * 1280 / 720) ** 2)
    assert covered_count / label_count >= 0.88


@pytest.mark.parametrize(
    ("group", "is_measured"), [("vivo", True), pytest.param("covered", False, marks=pytest.mark.slow)]
)
def test_variances_are_calibrated_on_real_tissue(group, is_measured, data):
    covered_count, label_count = count_covered_labels(get_group_rows(data, group), is_measured)
    assert 0.9 <= covered_count / label_count <= 0.99
