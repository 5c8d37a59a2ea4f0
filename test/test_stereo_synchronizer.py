"""Pairing left and right images by stamp."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stir_tracking.settings import InputSettings
from stir_tracking.sources.synchronization import LEFT, RIGHT, StereoSynchronizer, synchronize_streams

START_STAMP = 1.8e9


def create_stream(numbers, rate=25, delay=0.0):
    return [(START_STAMP + number / rate + delay, number) for number in numbers]


def match_streams(left_entries, right_entries, **settings):
    return [
        (pair.left, pair.right) for pair in synchronize_streams(left_entries, right_entries, InputSettings(**settings))
    ]


@given(
    st.sets(st.integers(0, 39), max_size=12),
    st.sets(st.integers(0, 39)),
    st.sampled_from([25, 30, 60]),
    st.floats(-0.004, 0.004),
    st.sampled_from([0.0, 0.3, -0.3]),
)
def test_only_simultaneous_images_are_paired_despite_losses(lost_left, lost_right, rate, skew, offset):
    left_numbers, right_numbers = (sorted(set(range(-8, 40)) - lost) for lost in (lost_left, lost_right))
    pairs = list(
        synchronize_streams(
            create_stream(left_numbers, rate),
            create_stream(right_numbers, rate, offset + skew),
            InputSettings(offset=offset),
        )
    )
    assert [pair.left for pair in pairs] == left_numbers
    for pair in pairs:
        assert pair.stamp == START_STAMP + pair.left / rate
        if pair.left in right_numbers:
            assert (pair.right, pair.skew) == (pair.left, pytest.approx(skew, abs=2e-6))
        else:  # many lost images inflate the period estimate; the skew then exposes a false match
            assert pair.right is None or abs(pair.skew) > 0.5 / rate


def test_large_slop_does_not_shift_pairs_after_a_lost_image():
    assert match_streams(create_stream(range(5)), create_stream([0, 1, 3, 4]), slop=0.1) == [
        (0, 0),
        (1, 1),
        (2, None),
        (3, 3),
        (4, 4),
    ]


def test_first_image_at_60_hz_is_not_paired_with_the_next_right_image():
    assert match_streams(create_stream(range(3), 60), create_stream([1, 2], 60)) == [(0, None), (1, 1), (2, 2)]


def test_faster_right_camera_is_subsampled():
    assert match_streams(create_stream(range(3)), create_stream(range(6), 50)) == [(0, 0), (1, 2), (2, 4)]


def test_faster_left_camera_has_unmatched_frames():
    assert match_streams(create_stream(range(4), 50), create_stream(range(2))) == [(0, 0), (1, None), (2, 1), (3, None)]


@pytest.mark.parametrize("stamp_error", [-1000, 1000])
def test_outlier_stamp_affects_only_one_pair(stamp_error):
    right_entries = create_stream(range(20))
    right_entries[5] = (START_STAMP + stamp_error, 5)
    assert match_streams(create_stream(range(20)), right_entries) == [
        (number, None if number == 5 else number) for number in range(20)
    ]


@pytest.mark.parametrize("first_camera_index", [LEFT, RIGHT])
def test_pairs_are_emitted_immediately_after_time_reversal(first_camera_index):
    synchronizer = StereoSynchronizer(InputSettings())
    rng = np.random.default_rng(0)
    for _ in range(3):
        for stamp, number in create_stream(range(6)):
            assert not synchronizer.add(first_camera_index, stamp + rng.uniform(0, 0.004), number)
            (pair,) = synchronizer.add(1 - first_camera_index, stamp + rng.uniform(0, 0.004), number)
            assert (pair.left, pair.right) == (number, number)
        for stamp, number in create_stream(range(10, 30)):
            assert not synchronizer.add(RIGHT, stamp, number)
