"""`Frame`, which every source produces, and functions on image sizes and pixel coordinates."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stir_tracking.errors import DiscontinuityError, StirError

Array = NDArray[Any]
Size = tuple[int, int]
"""Width and height in pixels."""

MAX_IMAGE_SIDE = 8192
OPTICAL_FRAME = "camera_optical"
"""The frame_id of the images that this package publishes or records."""


@dataclass(frozen=True, eq=False)
class Frame:
    """RGB uint8 images of shape (height, width, 3), and their timestamp in seconds."""

    left: Array = field(repr=False)
    right: Array | None = field(default=None, repr=False)
    stamp: float = field(default=math.nan)
    skew: float = 0.0
    """Seconds by which the right image is later than the left. `stamp` is the time of the left image."""
    number: int | None = None
    """The index in the recording, from 0, counting unreadable frames. None: the previous frame's number plus 1."""

    def __post_init__(self) -> None:
        _check_image("left", self.left)
        if self.right is not None:
            _check_image("right", self.right)
            if self.right.shape != self.left.shape:
                raise StirError(
                    f"the left image is {format_size(self.size)} "
                    f"but the right is {format_size(get_image_size(self.right))}: "
                    "both images must have the same size"
                )
        if not math.isfinite(self.stamp):
            raise StirError(f"the frame's stamp is {self.stamp}: pass its time in seconds, as in stamp=0.04")
        if not math.isfinite(self.skew):
            raise StirError(f"the frame's skew is {self.skew}: pass the right image's delay in seconds, or 0")
        object.__setattr__(self, "stamp", float(self.stamp))
        object.__setattr__(self, "skew", float(self.skew))

    @property
    def size(self) -> Size:
        return get_image_size(self.left)


def get_image_size(image: Array) -> Size:
    return image.shape[1], image.shape[0]


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def rescale_pixels(pixels: Array, old_size: Size, new_size: Size) -> Array:
    """Return the coordinates of `pixels` (..., 2) in the resized image. Pixel centres are at integers."""
    return (pixels + 0.5) * (new_size[0] / old_size[0], new_size[1] / old_size[1]) - 0.5


def parse_pixels(pixels: ArrayLike, description: str = "points") -> Array:
    """Return `pixels` as a float array of shape (n, 2). `description` names them in the error message."""
    try:
        points = np.array(pixels, dtype=float, ndmin=2)
    except (TypeError, ValueError):
        points = np.empty(1)
    if points.size and (points.ndim != 2 or points.shape[1] != 2):
        raise StirError(f"{description} must be pairs of numbers, as in [[640, 512], [700, 400], [650, 300]]")
    return points.reshape(-1, 2)


def describe_invalid_pixel(u: float, v: float, size: Size) -> str:
    """Return why (u, v) is not in an image of `size`, or an empty string if it is."""
    if -0.5 <= u <= size[0] - 0.5 and -0.5 <= v <= size[1] - 0.5:
        return ""
    problem = "is outside" if np.isfinite([u, v]).all() else "is not finite (NaN or infinity), so it is not in"
    return f"the point ({u:g}, {v:g}) {problem} the {format_size(size)} image: use its column and row in the left image"


def describe_discontinuity(elapsed: float, previous_size: Size | None = None, size: Size | None = None) -> str:
    """Return why a frame that is `elapsed` seconds after the previous one cannot continue it, or an empty string."""
    if previous_size and size and previous_size != size:
        return f"the image size changed from {format_size(previous_size)} to {format_size(size)}"
    return f"time went back by {-elapsed:.3g} s" if elapsed < 0 else ""


def check_continuity(number: int, elapsed: float, previous_size: Size | None = None, size: Size | None = None) -> None:
    """Raise `DiscontinuityError` if frame `number` of a recording cannot continue the previous frame."""
    if discontinuity := describe_discontinuity(elapsed, previous_size, size):
        raise DiscontinuityError(
            f"{discontinuity} at frame {number}: split the recording wherever time goes back or the image size changes"
        )


def check_size(size: Size) -> None:
    if min(size) < 1 or max(size) > MAX_IMAGE_SIDE:
        raise StirError(f"the image is {format_size(size)}: each side must be 1 to {MAX_IMAGE_SIDE} pixels")


def _check_image(side: str, image: Array) -> None:
    if not isinstance(image, np.ndarray):
        raise StirError(f"the {side} image is a {type(image).__name__}: pass a NumPy array")
    if image.ndim != 3 or image.shape[2] != 3 or image.dtype != np.uint8:
        raise StirError(
            f"the {side} image is {image.dtype} of shape {image.shape}: pass RGB uint8 of shape (height, width, 3)"
        )
    check_size(get_image_size(image))
