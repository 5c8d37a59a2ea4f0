"""Draws tracks, their trails, outlines and labels over an RGB image."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from stir_tracking.errors import StirWarning
from stir_tracking.frames import Array
from stir_tracking.tracks import LOST, MEASURED, PREDICTED, Tracks, encode_states

STATE_COLOURS = {MEASURED: (60, 255, 120), PREDICTED: (255, 225, 40), LOST: (110, 190, 255)}
WHITE = (255, 255, 255)
BLACK = (0, 0, 0)
# More labels, or more bold markers, would hide the image.
MAX_LABELLED_POINTS = 64
MAX_BOLD_POINTS = 128
MAX_LABEL_LENGTH = 40
SUBPIXEL_BITS = 4  # so that slow motion is drawn smoothly
MAX_COORDINATE = 1e6  # pixels; OpenCV draws with 32-bit integers


class OverlayOutline(NamedTuple):
    name: str
    pixels: Array
    """(n, 2): the corners in order."""
    state: str


class Trail(NamedTuple):
    """One point's recent history, oldest first."""

    id: int
    stamps: Array
    pixels: Array
    positions: Array
    states: Array
    """(length, 2): the codes of the 2D and the 3D state."""


class TrailBuffer:
    """A ring buffer of each point's last `length` frames. Iteration yields a `Trail` per point."""

    def __init__(self, length: int) -> None:
        self._epoch = 0
        self._frame_count = 0
        self._ids: Array = np.empty(0, np.int64)
        self._stamps = np.zeros(length)
        self._buffer: Array = np.empty((0, length, 7))  # u, v, x, y, z, and the two state codes

    def extend(self, tracks: Tracks) -> None:
        """Append one frame. Points that are absent from `tracks`, or from an earlier epoch, are dropped."""
        if tracks.epoch != self._epoch or not np.array_equal(tracks.ids, self._ids):
            buffer = np.full((len(tracks), *self._buffer.shape[1:]), np.nan)
            if tracks.epoch == self._epoch:
                buffer[np.isin(tracks.ids, self._ids)] = self._buffer[np.isin(self._ids, tracks.ids)]
            self._epoch = tracks.epoch
            self._ids = tracks.ids
            self._buffer = buffer
        index = self._frame_count % len(self._stamps)
        self._stamps[index] = tracks.stamp
        codes = encode_states(tracks.states), encode_states(tracks.states_3d)
        self._buffer[:, index] = np.column_stack([tracks.pixels, tracks.positions, *codes])
        self._frame_count += 1

    def get_pixels(self) -> Array:
        """Return (points, length, 2), oldest first, with NaN before a point was added."""
        return np.roll(self._buffer[..., :2], -self._frame_count, 1)

    def __iter__(self) -> Iterator[Trail]:
        stamps = np.roll(self._stamps, -self._frame_count)
        histories = np.roll(self._buffer, -self._frame_count, 1)
        masks = ~np.isnan(histories[..., 0])
        for point_id, history, is_valid in zip(self._ids.tolist(), histories, masks, strict=True):
            rows = history[is_valid]
            yield Trail(point_id, stamps[is_valid], rows[:, :2], rows[:, 2:5], rows[:, 5:].astype(np.uint8))


def draw_tracks(image: Array, tracks: Tracks, trails: TrailBuffer, labels: Sequence[str] | None = None) -> Array:
    """Return a copy of `image` with measured points as discs, and others as rings that widen with their variance.

    `trails` must end with `tracks`. The default label is a point's id and depth.
    """
    canvas = image.copy()
    scale = get_drawing_scale(image)
    is_bold = len(tracks) <= MAX_BOLD_POINTS
    thickness = max(round(2 * scale), 1) if is_bold else 1
    diameter = round((14 if is_bold else 8) * scale)
    line_type = cv2.LINE_AA if is_bold else cv2.LINE_8
    polylines = _to_polylines(trails.get_pixels())
    radii = np.clip(2.45 * np.sqrt(np.nan_to_num(tracks.pixel_variances)), 9 * scale, 80 * scale).round().astype(int)
    for state, colour in STATE_COLOURS.items():
        if not (mask := tracks.states == state).any():
            continue
        cv2.polylines(canvas, list(polylines[mask]), False, colour, thickness, line_type)
        if state == MEASURED:  # a thick line of length 0 is a disc, so one call draws them all
            cv2.polylines(canvas, list(polylines[mask, -1:].repeat(2, 1)), False, colour, diameter, line_type)
        else:
            for centre, radius in zip(polylines[mask, -1].tolist(), radii[mask].tolist(), strict=True):
                cv2.circle(canvas, centre, radius, colour, thickness, line_type)
    for row, label in enumerate(_format_default_labels(tracks) if labels is None else labels):
        u, v = polylines[row, -1].tolist()
        draw_text(canvas, label, (u + round(14 * scale), v - round(12 * scale)), STATE_COLOURS[tracks.states[row]])
    return canvas


def draw_outlines(canvas: Array, outlines: Iterable[OverlayOutline]) -> None:
    """Draw in place. A measured outline is white. Any other has its state's colour, and its state in the label."""
    scale = get_drawing_scale(canvas)
    thickness = max(round(3 * scale), 1)
    for name, pixels, state in outlines:
        if not len(corners := pixels[np.isfinite(pixels).all(1)]):
            continue
        colour = WHITE if state == MEASURED else STATE_COLOURS[state]
        polygon = [to_fixed_point(corners)]
        cv2.polylines(canvas, polygon, True, BLACK, thickness + 2, cv2.LINE_AA, SUBPIXEL_BITS)
        cv2.polylines(canvas, polygon, True, colour, thickness, cv2.LINE_AA, SUBPIXEL_BITS)
        origin = corners[corners[:, 1].argmin()] - (30 * scale, 12 * scale)
        max_origin = np.array([canvas.shape[1] - 120 * scale, len(canvas) - 8 * scale])
        u, v = np.clip(origin, (4, 26 * scale), max_origin).round().astype(int).tolist()
        draw_text(canvas, name if state == MEASURED else f"{name} ({state})", (u, v), colour)


def draw_text(canvas: Array, text: str, origin: tuple[int, int], colour: tuple[int, int, int]) -> None:
    """Draw in place, with a black border. `origin` is the left end of the baseline."""
    scale = get_drawing_scale(canvas)
    if text.isascii():
        text = _format_label(text)
        thickness = max(round(2 * scale), 1)
        cv2.putText(canvas, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.8 * scale, BLACK, thickness + 2, cv2.LINE_AA)
        cv2.putText(canvas, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.8 * scale, colour, thickness, cv2.LINE_AA)
        return
    text, font_path = select_font(text)  # OpenCV's fonts are ASCII only
    font_size = round(26 * scale)
    u, v = origin
    top = max(v - 2 * font_size, 0)
    if (rows := canvas[top : max(v + font_size, 0)]).size:
        strip = Image.fromarray(rows)
        font = ImageFont.truetype(str(font_path), font_size)
        ImageDraw.Draw(strip).text((u, v - top), text, colour, font, "ls", stroke_width=2, stroke_fill="black")
        rows[:] = np.asarray(strip)


@lru_cache(maxsize=1024)
def select_font(name: str) -> tuple[str, Path]:
    """Return `name` as a short single-line label, and a font with all its glyphs.

    If there is no such font, warn, and write the missing characters as code points.
    """
    import matplotlib

    default_font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    supported = _read_code_points(default_font)
    label = _format_label(name)
    required = set(map(ord, label))
    if required <= supported:
        return label, default_font

    from matplotlib.font_manager import findSystemFonts

    fonts = map(Path, findSystemFonts())
    for font in sorted(fonts, key=lambda path: ("Sans" not in path.name, "Regular" not in path.name, path)):
        if required <= _read_code_points(font):
            return label, font
    message = f"no installed font has all glyphs of {label}, so code points replace some: install a font such as Noto"
    warnings.warn(message, StirWarning, stacklevel=1)
    escaped = (character if ord(character) in supported else f"<{ord(character):X}>" for character in label)
    return "".join(escaped), default_font


def get_drawing_scale(image: Array) -> float:
    """Return the factor for line widths and font sizes, which is 1 for an image width of 1280."""
    return float(max(image.shape[1] / 1280, 0.5))


def to_fixed_point(pixels: Array) -> Array:
    """Return coordinates for OpenCV's drawing functions, with `SUBPIXEL_BITS` as their shift."""
    return (np.clip(pixels, -MAX_COORDINATE, MAX_COORDINATE) * (1 << SUBPIXEL_BITS)).round().astype(np.int32)


def _to_polylines(trail_pixels: Array) -> Array:
    """Round to integers, and replace the NaNs before a point was added with its first pixel."""
    first_pixels = trail_pixels[np.arange(len(trail_pixels)), np.isnan(trail_pixels[..., 0]).argmin(1)]
    pixels = np.where(np.isnan(trail_pixels), first_pixels[:, None], trail_pixels)
    return np.clip(pixels, -MAX_COORDINATE, MAX_COORDINATE).round().astype(np.int32)


def _format_default_labels(tracks: Tracks) -> list[str]:
    if len(tracks) > MAX_LABELLED_POINTS:
        return []
    return [
        f"{point_id}" if np.isnan(depth) else f"{point_id}: {1000 * depth:.0f} mm"
        for point_id, depth in zip(tracks.ids, tracks.positions[:, 2], strict=True)
    ]


def _format_label(name: str) -> str:
    """Return one printable line. A long name is elided in the middle, because names often differ only at one end."""
    label = "".join(character if character.isprintable() else " " for character in name)
    half_length = MAX_LABEL_LENGTH // 2
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: half_length - 3]}...{label[-half_length:]}"


@cache
def _read_code_points(font_path: Path) -> frozenset[int]:
    """Return the code points that a font has glyphs for. Unreadable, bitmap and placeholder fonts have none."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(str(font_path))
    except (OSError, RuntimeError):
        return frozenset()
    return frozenset(font.get_charmap() if font.scalable and "LastResort" not in font_path.name else ())
