"""The files that each release stored still open. That release wrote the files in released/: never edit them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import parse_columns, read_csv, read_json, run_cli
from layouts import evaluate_dataset
from rosbags.highlevel import AnyReader

from stir_tracking.datasets.dataset import open_dataset
from stir_tracking.settings import EvaluationSettings
from stir_tracking.sources.bags.reader import read_messages

RELEASE = Path(__file__).parent / "released" / "ba19887"
STORED_RESULTS = read_json(RELEASE / "results.json")


@pytest.mark.parametrize("bag", ["tracks_bag", "labelled_bag/scene"])
def test_message_definitions_match_the_recorded_hashes(bag, current_typestore):
    """ROS plays a bag only to subscribers whose type has the recorded hash."""
    with AnyReader([RELEASE / bag]) as reader:
        for connection in reader.connections:
            assert current_typestore.hash_rihs01(connection.msgtype) == connection.digest


def assert_matches_recorded_tracks(decoded_messages):
    expected = read_json(RELEASE / "tracks_bag.json")
    points = decoded_messages[-1].points
    assert len(decoded_messages) == expected["messages"]
    assert [[point.u, point.v] for point in points] == expected["last_pixels"]
    assert [[point.position.x, point.position.y, point.position.z] for point in points] == expected["last_positions"]


def test_tracks_bag_decodes_with_the_current_definitions(current_typestore):
    with AnyReader([RELEASE / "tracks_bag"]) as reader:
        decoded = [
            current_typestore.deserialize_cdr(data, connection.msgtype) for connection, _, data in reader.messages()
        ]
    assert_matches_recorded_tracks(decoded)


def test_tracks_bag_decodes_with_the_bag_reader():
    assert_matches_recorded_tracks(
        [record.message for record in read_messages(RELEASE / "tracks_bag", ["/rig/tracks"])]
    )


@pytest.fixture(scope="module")
def released_clip():
    (entry,) = open_dataset(RELEASE / "labelled_bag", EvaluationSettings()).entries
    return entry.open()


def test_labelled_bag_has_its_frames_and_labels(released_clip):
    frame_count = read_json(RELEASE / "run" / "summary.json")["frames"]
    stamps = [frame.stamp for _, frame in released_clip.read_frames()]
    assert stamps == pytest.approx(1 + np.arange(frame_count) / 25)
    assert released_clip.size == (320, 256)
    assert len(released_clip.labels) == 2
    assert set(released_clip.labels) <= set(stamps)


def test_labelled_bag_has_the_queries_of_the_stored_run(released_clip):
    point_count = read_json(RELEASE / "run" / "summary.json")["points"]
    first_rows = read_csv(RELEASE / "run" / "tracks.csv")[:point_count]
    assert released_clip.queries.pixels == pytest.approx(parse_columns(first_rows, "u", "v"), abs=1e-3)


@pytest.fixture(scope="module")
def current_results(tmp_path_factory):
    return evaluate_dataset(RELEASE / "labelled_bag", tmp_path_factory.mktemp("released"), "tether")


def collect_key_paths(content, path=()):
    items = content.items() if isinstance(content, dict) else ()
    return {path}.union(*(collect_key_paths(value, (*path, name)) for name, value in items))


def test_results_keep_the_released_schema(current_results):
    assert current_results["schema_version"] == STORED_RESULTS["schema_version"]
    assert collect_key_paths(current_results) >= collect_key_paths(STORED_RESULTS)


def test_labelled_bag_scores_as_in_the_stored_results(current_results):
    trackers = current_results["trackers"]
    stored_control = STORED_RESULTS["trackers"]["control"]
    assert not current_results["failures"]
    assert {name: trackers["control"][name] for name in stored_control} == stored_control
    assert trackers["tether"]["accuracy_4"] == STORED_RESULTS["trackers"]["tether"]["accuracy_4"] == 100


def test_forecast_is_added_to_the_directory_of_the_stored_run(tmp_path):
    run_directory = shutil.copytree(RELEASE / "run", tmp_path / "run")
    flags = ("--horizon", 1, "--forecaster", "constant_velocity", "--out", run_directory)
    assert run_cli("forecast", run_directory / "tracks.csv", *flags).status == 0
    pixels = parse_columns(read_csv(run_directory / "tracks.csv"), "u", "v").reshape(8, 6, 2)
    forecast = parse_columns(read_csv(run_directory / "forecast.csv"), "u", "v")
    assert forecast == pytest.approx(2 * pixels[-1] - pixels[-2], abs=1e-3)
    for path in (RELEASE / "run").iterdir():
        assert (run_directory / path.name).read_bytes() == path.read_bytes()


def test_stored_forecaster_reproduces_its_released_forecast(tmp_path):
    flags = ("--forecaster", RELEASE / "forecaster.pt", "--horizon", 3, "--size", 320, 256, "--variance")
    assert run_cli("forecast", RELEASE / "run" / "tracks.csv", *flags, "--out", tmp_path).status == 0
    expected = [[8, 193.425, 134.446, 36.9403], [9, 193.795, 134.805, 56.4419], [10, 194.318, 135.356, 64.3722]]
    rows = parse_columns(read_csv(tmp_path / "forecast.csv"), "frame", "u", "v", "variance")
    assert len(rows) == 18
    assert rows[:3] == pytest.approx(np.array(expected), abs=2e-3)
