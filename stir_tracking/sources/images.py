"""Image decoding. The size is validated before any pixel is decoded, and a truncated image is rejected."""

import threading
import warnings
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from stir_tracking.errors import StirError
from stir_tracking.frames import MAX_IMAGE_SIDE, Array, format_size

IMAGE_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")
MAX_LABEL_COUNT = 16
_EXIF_ORIENTATION_TAG = 0x0112
_open_lock = threading.Lock()  # warning filters are global to the process


def read_image(path: Path) -> Array:
    """Return an (H, W, 3) RGB uint8 image, with its EXIF orientation applied."""
    return _load_image(path, str(path), True, _to_rgb)


def read_mask(path: Path) -> Array:
    """Return an (H, W) boolean mask: the opaque pixels if the image has transparency, else the non-black pixels."""
    return _load_image(path, str(path), True, _to_mask)


def decode_image(data: bytes, name: str) -> Array:
    """Return an (H, W, 3) RGB uint8 image, ignoring its EXIF orientation. Errors refer to it as `name`."""
    return _load_image(BytesIO(data), name, False, _to_rgb)


def _load_image(
    source: Path | BytesIO, name: str, should_orient: bool, convert: Callable[[Image.Image], Array]
) -> Array:
    hint = f"each side must be 1 to {MAX_IMAGE_SIDE} pixels"
    try:
        with _open_lock, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = Image.open(source, formats=IMAGE_FORMATS)
        with image:
            if max(image.size) > MAX_IMAGE_SIDE:
                raise StirError(f"{name} is {format_size(image.size)}: {hint}")
            if image.mode == "F":
                raise StirError(f"{name} has floating-point pixels: save it with 8 or 16 bits")
            image.load()
            # Pillow applies the orientation of a TIFF while loading it.
            if should_orient and image.format != "TIFF" and image.getexif().get(_EXIF_ORIENTATION_TAG, 1) != 1:
                return convert(ImageOps.exif_transpose(image))
            return convert(image)
    except StirError:
        raise
    except Image.DecompressionBombError:
        raise StirError(f"{name} is too large: {hint}") from None
    except UnidentifiedImageError:
        cause = f"it is truncated, or not one of {', '.join(IMAGE_FORMATS)}"
    except Exception as error:  # the exception types depend on the format
        cause = getattr(error, "strerror", None) or f"it is truncated or corrupt ({error})"
    raise StirError(f"{name} cannot be read as an image: {cause}")


def _to_rgb(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # 16-bit greyscale, which Pillow would clip
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _to_mask(image: Image.Image) -> Array:
    def binarize_levels(levels: Array) -> Array:
        """Treat a few distinct levels as labels, however low, and many as one label with soft edges and noise."""
        is_soft = image.format in ("JPEG", "WEBP") or len(np.unique(levels)) > MAX_LABEL_COUNT
        return levels > (levels.max() / 2 if is_soft else 0)

    if image.mode.startswith("I"):
        return binarize_levels(np.asarray(image))
    pixels = np.asarray(image.convert("RGBA"))
    levels = pixels[..., :3].max(2)
    is_opaque = binarize_levels(pixels[..., 3])
    # On a transparent background, a drawn mask has one colour, possibly black, and a cropped image has many.
    if not is_opaque.all() and not 1 < len(np.unique(levels[is_opaque])) <= MAX_LABEL_COUNT:
        return is_opaque
    return binarize_levels(levels * is_opaque)
