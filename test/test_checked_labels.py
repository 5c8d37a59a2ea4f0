"""The labels.json format: only labels that a person moved or confirmed are scored."""

import json

import numpy as np
import pytest
from helpers import run_cli, write_video
from layouts import evaluate_dataset

from stir_tracking import StirError
from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.settings import EvaluationSettings

UNCHECKED = {"how": "unchecked"}
QUERIES = [[10, 10], [20, 20], [30, 30], [40, 40]]
# The control stays on the queries, so it is right on the confirmed label, and wrong on the moved and hidden ones.
PARTLY_CHECKED_LABELS = {
    0: [{"at": pixel, "how": "chosen"} for pixel in QUERIES],
    1: [UNCHECKED] * 4,
    2: [{"at": QUERIES[0], "how": "confirmed"}, {"at": [50, 2], "how": "moved"}, UNCHECKED, UNCHECKED],
    3: [{"at": QUERIES[0], "how": "unchecked"}, UNCHECKED, {"at": None, "how": "hidden"}, UNCHECKED],
}
EXPECTED_SCORES = pytest.approx([50, 25, 200 / 3], abs=1e-6)


def write_clip(directory, labels):
    directory.mkdir()
    write_video(directory / "video.avi", np.full((4, 48, 64, 3), 90, np.uint8))
    (directory / "labels.json").write_text(json.dumps(labels))
    return directory


def get_control_scores(results):
    return [results["trackers"]["control"][name] for name in ("accuracy", "jaccard", "occlusion_accuracy")]


def test_unchecked_labels_are_neither_scored_nor_reported_as_outside(tmp_path):
    results = evaluate_dataset(write_clip(tmp_path / "clip", PARTLY_CHECKED_LABELS), tmp_path / "out")
    assert get_control_scores(results) == EXPECTED_SCORES
    assert "labels_outside" not in results["clips"]["clip"]
    assert not results["notes"]


def test_unchecked_labels_stay_unscored_in_a_bag(tmp_path):
    run_cli("convert", write_clip(tmp_path / "clip", PARTLY_CHECKED_LABELS), "--out", tmp_path / "bags")
    assert get_control_scores(evaluate_dataset(tmp_path / "bags", tmp_path / "out")) == EXPECTED_SCORES


def test_bare_coordinates_count_as_checked(tmp_path):
    clip = write_clip(tmp_path / "clip", {0: QUERIES[:3], 2: [QUERIES[0], [50, 2], None]})
    assert get_control_scores(evaluate_dataset(clip, tmp_path / "out")) == EXPECTED_SCORES


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({0: [[9, 9]], 2: [UNCHECKED]}, "no label that a person has checked"),
        ({0: [UNCHECKED], 2: [[9, 9]]}, "no queries"),
        ({0: [[9, 9]], 2: [{"at": [9, 9], "how": "tracker"}]}, "not one of chosen"),
        ({0: [[9, 9]], 2: [{"at": None, "how": "moved"}]}, "format"),
        ({0: [[9, 9]], 2: [[9, None]]}, "frame 2"),
        ({0: [[9, 9]], 2: [[9, 9]], "02": [[8, 9]]}, "frame 2 twice"),
        ({0: [[9, 9]], -2: [[9, 9]]}, "count from 0"),
    ],
)
def test_invalid_labels_are_rejected(labels, message, tmp_path):
    (entry,) = open_dataset(write_clip(tmp_path / "clip", labels), EvaluationSettings()).entries
    with pytest.raises(StirError, match=message):
        entry.open()


def test_evaluation_of_only_invalid_labels_fails_with_the_cause(tmp_path):
    clip = write_clip(tmp_path / "clip", {0: [[9, 9]], 2: [UNCHECKED]})
    result = run_cli("evaluate", clip, "--tracker", "control", "--out", tmp_path / "out")
    assert result.status == 1
    assert "no label that a person has checked" in result.err
