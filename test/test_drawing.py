"""Outlines, labels and video encoding."""

import av
import numpy as np
import pytest

from stir_tracking.errors import StirWarning
from stir_tracking.outputs.overlay import STATE_COLOURS, OverlayOutline, draw_outlines, select_font
from stir_tracking.outputs.video import open_h264_writer

SQUARE = np.array([[60.0, 60], [160, 60], [160, 140], [60, 140]])
BACKGROUND = 90
VIDEO_COLOUR = (200, 60, 90)


def render_outline(name="a", pixels=SQUARE, state="measured"):
    canvas = np.full((200, 320, 3), BACKGROUND, np.uint8)
    draw_outlines(canvas, [OverlayOutline(name, pixels, state)])
    return canvas


def write_uniform_video(directory, size=(64, 48)):
    path = directory / "é \udcff.mp4"
    with open_h264_writer(path, 25) as append_image:
        for stamp in (1.8e9, 1.8e9 + 0.04, 1.8e9 + 0.2):
            append_image(np.full((*size[::-1], 3), VIDEO_COLOUR, np.uint8), stamp)
    return path


@pytest.mark.parametrize(("state", "colour"), [("measured", (255,) * 3), ("predicted", STATE_COLOURS["predicted"])])
def test_closing_edge_of_an_outline_has_the_colour_of_its_state(state, colour):
    assert tuple(render_outline(state=state)[100, 60]) == colour


def test_outline_is_not_filled():
    assert (render_outline()[70:130, 70:150] == BACKGROUND).all()


@pytest.mark.parametrize("pixels", [SQUARE * np.nan, SQUARE[:0]], ids=["nan", "empty"])
def test_outline_without_finite_corners_is_not_drawn(pixels):
    assert (render_outline(pixels=pixels, state="lost") == BACKGROUND).all()


@pytest.mark.parametrize("pixels", [SQUARE * 1e12, -SQUARE], ids=["overflow", "negative"])
def test_outline_outside_the_image_draws_only_its_label(pixels):
    assert (render_outline("é", pixels, "lost")[60:170] == BACKGROUND).all()


def test_non_ascii_labels_are_distinguishable():
    """OpenCV would draw both as question marks."""
    assert (render_outline("жир") != render_outline("шов")).any()


def test_character_without_a_font_becomes_a_code_point_with_a_warning():
    with pytest.warns(StirWarning, match="font"):
        label, _ = select_font("a\U00030000\nb")
    assert label == "a<30000> b"


def test_video_index_precedes_the_data(tmp_path):
    content = write_uniform_video(tmp_path).read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")


@pytest.mark.parametrize(("size", "encoded_size"), [((64, 48), (64, 48)), ((65, 47), (66, 48)), ((1, 1), (2, 2))])
def test_video_is_browser_compatible_and_keeps_its_colour(size, encoded_size, tmp_path):
    with write_uniform_video(tmp_path, size).open("rb") as file, av.open(file) as video:
        decoder = video.streams.video[0].codec_context
        image = list(video.decode())[-1].to_ndarray(format="rgb24")
        assert (decoder.name, decoder.pix_fmt, decoder.profile) == ("h264", "yuv420p", "High")
        assert (decoder.width, decoder.height) == encoded_size
        assert abs(image.astype(int) - VIDEO_COLOUR).max() <= 4


def test_video_keeps_irregular_timing_and_the_last_frames_duration(tmp_path):
    with write_uniform_video(tmp_path).open("rb") as file, av.open(file) as video:
        assert [frame.time for frame in video.decode()] == pytest.approx([0, 0.04, 0.2], abs=1e-4)
        assert video.duration / av.time_base == pytest.approx(0.24, abs=1e-3)
