"""`stir convert BAG --to csv`."""

import sqlite3
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_cli_error, parse_columns, read_csv, read_json, run_cli
from rosbags.rosbag2 import Writer

from stir_tracking.sources.bags.reader import TRACKS_TYPE, load_typestore, open_bag_reader, read_messages

RELEASE = Path(__file__).parent / "released" / "ba19887"
MESSAGES = [record.message for record in read_messages(RELEASE / "tracks_bag", ["/rig/tracks"])]


def write_humble_bag(path, messages_by_topic):
    """Write a bag as ROS Humble does: in sqlite3, without message definitions."""
    with Writer(path, version=8) as writer:
        for topic, topic_messages in messages_by_topic.items():
            connection = writer.add_connection(topic, TRACKS_TYPE, typestore=load_typestore())
            for index, message in enumerate(topic_messages):
                data = message if isinstance(message, bytes) else load_typestore().serialize_cdr(message, TRACKS_TYPE)
                writer.write(connection, 10**9 + index, data)
    with sqlite3.connect(path / f"{path.name}.db3") as database:
        database.execute("DELETE FROM message_definitions")
    return path


def convert_to_csv(bag, output_directory, *flags):
    return run_cli("convert", bag, "--to", "csv", "--out", output_directory, *flags)


@pytest.mark.parametrize("name", ["tracks_bag", "tracks_bag/tracks_bag.mcap", "humble"])
def test_released_bag_converts_to_its_recorded_values(name, tmp_path):
    bag = write_humble_bag(tmp_path / "bag", {"/rig/tracks": MESSAGES}) if name == "humble" else RELEASE / name
    assert convert_to_csv(bag, tmp_path).err == ""
    expected = read_json(RELEASE / "tracks_bag.json")
    rows = read_csv(tmp_path / "tracks.csv")
    keys = [[index, 100 + index / 25, point_id] for index in range(expected["messages"]) for point_id in range(6)]
    np.testing.assert_allclose(parse_columns(rows, "frame", "stamp", "id"), keys)
    np.testing.assert_allclose(parse_columns(rows[-6:], "u", "v"), expected["last_pixels"], atol=1e-3)
    np.testing.assert_allclose(parse_columns(rows[-6:], *"xyz"), expected["last_positions"], atol=1e-7)
    assert float(rows[-1]["cov_yz"]) == pytest.approx(MESSAGES[-1].points[-1].covariance[5])


def test_bundled_message_definition_matches_the_recorded_one():
    with open_bag_reader(RELEASE / "tracks_bag") as reader:
        assert reader.connections[0].digest == load_typestore().hash_rihs01(TRACKS_TYPE)


@pytest.fixture(scope="module")
def multi_epoch_conversion(tmp_path_factory):
    """The conversion of a bag that has three epochs, reused ids, and a corrupt third message."""
    directory = tmp_path_factory.mktemp("epochs")
    first, second = MESSAGES[0].points[:2]
    recorded = [
        replace(MESSAGES[0], epoch=2**63 - 1, points=[]),
        replace(MESSAGES[1], epoch=2**63 - 1, points=[first, replace(second, state=1, state_3d=0)]),
        b"\0\1\0\0junk",
        replace(MESSAGES[2], epoch=7, points=[replace(first, id=2)]),
        replace(MESSAGES[0], epoch=8, points=[first]),
        replace(MESSAGES[1], epoch=8, points=[first, replace(second, id=3)]),
    ]
    result = convert_to_csv(write_humble_bag(directory / "bag", {"/tracks": recorded}), directory)
    return SimpleNamespace(stderr=result.err, rows=read_csv(directory / "tracks.csv"))


def test_corrupt_message_is_skipped_with_a_warning(multi_epoch_conversion):
    assert "1 of the messages" in multi_epoch_conversion.stderr
    assert {row["frame"] for row in multi_epoch_conversion.rows} == {"1", "3", "4", "5"}


def test_ids_reused_in_a_later_epoch_are_renumbered_with_a_warning(multi_epoch_conversion):
    assert "2 points" in multi_epoch_conversion.stderr
    assert parse_columns(multi_epoch_conversion.rows, "frame", "id", "epoch", "recorded_id").tolist() == [
        [1, 0, 0, 0],
        [1, 1, 0, 1],
        [3, 2, 1, 2],
        [4, 3, 2, 0],
        [5, 3, 2, 0],
        [5, 4, 2, 3],
    ]


def test_states_are_written_as_names(multi_epoch_conversion):
    row = multi_epoch_conversion.rows[1]
    assert (row["state"], row["state_3d"]) == ("predicted", "lost")


@pytest.fixture(scope="module")
def multi_topic_bag(tmp_path_factory):
    topics = {"/a/tracks": MESSAGES[:1], "/b/tracks": MESSAGES[:2], "/c": [replace(MESSAGES[0], points=[])]}
    return write_humble_bag(tmp_path_factory.mktemp("topics") / "bag", topics)


def test_topic_named_tracks_is_the_default(tmp_path):
    bag = write_humble_bag(tmp_path / "bag", {"/a/predicted": MESSAGES, "/a/tracks": MESSAGES})
    assert "on /a/tracks" in convert_to_csv(bag, tmp_path).out


def test_ambiguous_topic_is_rejected(multi_topic_bag, tmp_path):
    assert_cli_error(convert_to_csv(multi_topic_bag, tmp_path), "/a/tracks", "/b/tracks", "--topic")


def test_topic_flag_selects_the_topic(multi_topic_bag, tmp_path):
    assert convert_to_csv(multi_topic_bag, tmp_path, "--topic", "b/tracks").status == 0
    assert len(read_csv(tmp_path / "tracks.csv")) == 12


def test_input_without_tracks_is_rejected_and_keeps_the_earlier_table(multi_topic_bag, tmp_path):
    convert_to_csv(multi_topic_bag, tmp_path, "--topic", "b/tracks")
    assert_cli_error(convert_to_csv(multi_topic_bag, tmp_path, "--topic", "/c"), "no points")
    assert_cli_error(convert_to_csv(RELEASE / "labelled_bag" / "scene", tmp_path), "no tracks", "image")
    assert_cli_error(convert_to_csv(RELEASE / "run", tmp_path), "not a bag")
    assert len(read_csv(tmp_path / "tracks.csv")) == 12
