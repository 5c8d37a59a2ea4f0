"""A stalled or frozen source soon stops counting as a measurement, unlike frame rate conversion or a static scene."""

import io
from dataclasses import replace
from functools import cache

import av
import cv2
import numpy as np
import pytest
from helpers import add_sensor_noise, stack_field
from stereo_helpers import SCENE, SIZE, add_noise, get_frame, track_frames

from stir_tracking import Frame
from stir_tracking.sources.synthetic import SyntheticScene

SMALL_SCENE = SyntheticScene((320, 256), seed=2, instrument=False)
QUERIES = SMALL_SCENE.queries(4)


@cache
def get_small_frame(index):
    return SMALL_SCENE.frame(index / 25)


def track_pan(image_indices, speed, **settings):
    """Image `index` is shifted by `index * speed` pixels."""
    images = [add_sensor_noise(np.roll(get_small_frame(0).left, speed * index, 1), index) for index in image_indices]
    return track_frames(images, None, queries=QUERIES, **settings)


@pytest.mark.parametrize(("speed", "measured_count"), [(0, 3), (1, 3), (3, 1)])
def test_stalled_video_is_predicted_before_the_tissue_has_moved_far(speed, measured_count):
    history = track_pan([0, 1, 2, *[3] * 7, 10, 11, 12], speed)
    is_measured = stack_field(history, "states") == "measured"
    assert is_measured[: 4 + measured_count].all()
    assert not is_measured[4 + measured_count : 10].any()
    assert history[9].frozen
    assert (history[9].pixel_variances > (5 * speed) ** 2).all()
    assert is_measured[-1].all()
    assert not history[-1].frozen


def test_earlier_stall_is_not_treated_as_the_cadence():
    history = track_pan([0, 1, *[2] * 5, 3, *[4] * 5], 3)
    assert "measured" not in history[-1].states


def test_increasing_frozen_after_relaxes_the_stall_rules():
    assert (stack_field(track_pan([0, 1, *[2] * 8], 3, frozen_after=60), "states") == "measured").all()


@pytest.mark.parametrize("repeat_count", [2, 3, 5])
def test_frame_rate_conversion_stays_measured(repeat_count):
    frames = [replace(get_small_frame(index - index % repeat_count), stamp=index / 25) for index in range(20)]
    history = track_frames(frames, SMALL_SCENE.camera, queries=QUERIES)
    assert (stack_field(history, "states_3d") == "measured").all()
    assert not stack_field(history, "frozen").any()


def test_small_object_moving_between_the_sampled_rows_is_not_a_stall():
    images = [get_small_frame(index).left for index in (0, 1)] + [get_small_frame(1).left.copy() for _ in range(8)]
    for index, image in enumerate(images[2:]):
        image[10:22, 20 + 4 * index : 32 + 4 * index] = 255
    assert (stack_field(track_frames(images, None, queries=QUERIES), "states") == "measured").all()


def test_frozen_right_camera_gives_no_3d_on_repeated_frames():
    frames = [
        Frame(get_small_frame(index - index % 2).left, get_small_frame(min(index, 2) // 2 * 2).right, index / 25)
        for index in range(10)
    ]
    history = track_frames(frames, SMALL_SCENE.camera, queries=QUERIES)
    assert "measured" not in stack_field(history[4:], "states_3d")
    assert "right image is frozen" in history[-1].stereo_fault


def compress_images(images, codec):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream(codec, 25, options={"g": "6"}, width=SIZE[0], height=SIZE[1], bit_rate=4000000)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    with av.open(io.BytesIO(file.getvalue())) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def find_frozen_indices(images):
    frames = (Frame(image, stamp=index / 25) for index, image in enumerate(images))
    return stack_field(track_frames(frames, None, "control"), "frozen").nonzero()[0].tolist()


@pytest.mark.parametrize(("sigma", "codec"), [(0.5, None), (2.0, None), (0.5, "mpeg4")])
def test_abrupt_stop_is_frozen_despite_noise_and_compression(sigma, codec):
    images = [add_noise(get_frame(index if index > 24 else min(index, 4)).left, index, sigma) for index in range(27)]
    assert find_frozen_indices(compress_images(images, codec) if codec else images) == list(range(17, 25))


def test_static_image_with_less_noise_than_a_sensor_is_frozen():
    assert 14 in find_frozen_indices(add_noise(get_frame(0).left, index, 0.5) for index in range(15))


def test_static_image_with_sensor_noise_is_live():
    assert not find_frozen_indices(add_noise(get_frame(0).left, index, 1.1) for index in range(15))


def test_tissue_that_stops_moving_is_live():
    assert not find_frozen_indices(SCENE.render(0, min(index, 4) / 25 + 1e-5 * index) for index in range(20))


def test_weak_noise_that_is_fully_renewed_is_live():
    blurred = cv2.GaussianBlur(get_frame(0).left, (0, 0), 3)
    assert not find_frozen_indices(add_noise(blurred, index, 0.6) for index in range(15))


def test_noiseless_image_with_subpixel_drift_is_live():
    image = get_frame(0).left.astype(np.float32)
    blends = (cv2.addWeighted(image, 1 - 0.01 * index, np.roll(image, 1, 1), 0.01 * index, 0.5) for index in range(20))
    assert not find_frozen_indices(blend.astype(np.uint8) for blend in blends)
