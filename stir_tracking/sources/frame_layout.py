"""Converts camera images, which may be side-by-side or interlaced, to a `Frame`. Shared by readers and nodes."""

import cv2

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Frame
from stir_tracking.settings import InputSettings


def make_frame(
    left: Array,
    right: Array | None,
    stamp: float,
    settings: InputSettings,
    skew: float = 0.0,
    number: int | None = None,
) -> Frame:
    """Return a frame of (H, W, 3) RGB images, after applying `settings.field` and `settings.side_by_side`."""
    if settings.field != "both":
        left = _deinterlace_image(left, settings.field)
        right = None if right is None else _deinterlace_image(right, settings.field)
    if not settings.side_by_side:
        return Frame(left, right, stamp, skew, number)
    view_width, remainder = divmod(left.shape[1], 2)
    if remainder:
        raise StirError(
            f"a side-by-side image needs an even width, not {left.shape[1]}: omit `side_by_side` for a single view"
        )
    return Frame(left[:, :view_width], left[:, view_width:], stamp, number=number)


def _deinterlace_image(image: Array, field: str) -> Array:
    """Keep the rows of `field` (top or bottom) and interpolate the others, which preserves pixel coordinates."""
    if len(image) < 2:
        return image
    padded = cv2.copyMakeBorder(image, 1, 1, 0, 0, cv2.BORDER_REFLECT_101)
    first_row = int(field == "top")
    rows_above = padded[first_row:-2:2]
    rows_below = padded[first_row + 2 :: 2]
    padded[first_row + 1 : -1 : 2] = cv2.addWeighted(rows_above, 0.5, rows_below, 0.5, 0)
    return padded[1:-1]
