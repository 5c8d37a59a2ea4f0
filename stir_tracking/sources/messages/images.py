"""Converts ROS image messages to RGB arrays, for nodes and bags."""

import re
from typing import Any

import cv2
import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array, check_size
from stir_tracking.sources.images import decode_image

# OpenCV names a Bayer pattern by its second row and column.
_BAYER_CONVERSIONS = {
    "bayer_rggb": cv2.COLOR_BayerBG2RGB,
    "bayer_bggr": cv2.COLOR_BayerRG2RGB,
    "bayer_gbrg": cv2.COLOR_BayerGR2RGB,
    "bayer_grbg": cv2.COLOR_BayerGB2RGB,
}
# Bytes per pixel, and the conversion to RGB. cv_bridge shears padded rows, and cannot convert colour with NumPy 2.
_ENCODINGS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
} | {f"{name}8": (1, conversion) for name, conversion in _BAYER_CONVERSIONS.items()}


def message_to_rgb(message: Any) -> Array:
    """Return the (H, W, 3) RGB uint8 array of an Image or a CompressedImage. It may alias the message's buffer."""
    return _compressed_to_rgb(message) if hasattr(message, "format") else _raw_to_rgb(message)


def demosaic_image(image: Array, format_name: str) -> Array:
    """Demosaic a decompressed image if it is grey and the message's format names a Bayer pattern."""
    pattern = re.search("|".join(_BAYER_CONVERSIONS), format_name.lower())
    if pattern is None or cv2.norm(image[..., 0], image[..., 2], cv2.NORM_INF) > 2:
        return image
    return cv2.cvtColor(image[..., 1], _BAYER_CONVERSIONS[pattern[0]])


def _raw_to_rgb(message: Any) -> Array:
    encoding = message.encoding.lower()
    if encoding not in _ENCODINGS:
        raise StirError(f"the image encoding {message.encoding!r} is not supported: publish {', '.join(_ENCODINGS)}")
    bytes_per_pixel, conversion = _ENCODINGS[encoding]
    width, height = message.width, message.height
    step = message.step
    check_size((width, height))
    if step < width * bytes_per_pixel or len(message.data) < step * height:
        raise StirError(
            f"the image is truncated: {width}x{height} {encoding} with step {step} needs "
            f"{max(step, width * bytes_per_pixel) * height} bytes and has {len(message.data)}"
        )
    if bytes_per_pixel == 2 and width % 2:
        raise StirError(f"a {encoding} image needs an even width, not {width}")
    rows = np.frombuffer(message.data, np.uint8, step * height).reshape(height, step)[:, : width * bytes_per_pixel]
    image = np.ascontiguousarray(rows).reshape(height, width, bytes_per_pixel)
    return image if conversion is None else cv2.cvtColor(image, conversion)


def _compressed_to_rgb(message: Any) -> Array:
    if "compresseddepth" in message.format.lower():
        raise StirError(f"the topic contains depth maps ({message.format!r}): use the camera's image topic")
    name = f"the compressed image ({message.format!r}, {len(message.data)} bytes)"
    return demosaic_image(decode_image(bytes(message.data), name), message.format)
