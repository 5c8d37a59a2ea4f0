"""Thumbnails of predictions and their labels, for the report. Each function takes RGB, and returns a base64 JPEG."""

from base64 import b64encode
from collections.abc import Sequence

import cv2
import numpy as np

from stir_tracking.frames import Array, get_image_size, rescale_pixels

THUMBNAIL_WIDTH = 480
COORDINATE_RANGE = (-THUMBNAIL_WIDTH, 9 * THUMBNAIL_WIDTH)  # keeps distant points within OpenCV's integer range
CLOSE_UP_SIDE = 180  # pixels
MIN_CLOSE_UP_FRACTION = 1 / 7  # of the image width
STRIP_STEPS = (1, 5, 10, 15)
LABEL_BGR = (255, 255, 255)
PREDICTION_BGR = (255, 230, 0)


def render_thumbnail(image: Array, predicted: Array, labels: Array, should_connect_pairs: bool) -> str:
    """Draw `labels` (n, 2) as white rings and `predicted` as cyan dots, optionally with a line between each pair."""
    canvas = _create_canvas(image, THUMBNAIL_WIDTH)

    def to_canvas_points(pixels: Array) -> list[tuple[int, int] | None]:
        scaled = rescale_pixels(pixels, get_image_size(image), get_image_size(canvas)).clip(*COORDINATE_RANGE)
        return [(round(u), round(v)) if np.isfinite(u + v) else None for u, v in scaled.tolist()]

    predicted_points = to_canvas_points(predicted)
    label_points = to_canvas_points(labels)
    if should_connect_pairs:
        for start, end in zip(predicted_points, label_points, strict=True):
            if start and end:
                cv2.line(canvas, start, end, PREDICTION_BGR, 1, cv2.LINE_AA)
    for point in filter(None, label_points):
        cv2.circle(canvas, point, 6, LABEL_BGR, 1, cv2.LINE_AA)
    for point in filter(None, predicted_points):
        cv2.circle(canvas, point, 3, PREDICTION_BGR, cv2.FILLED, cv2.LINE_AA)
    return _encode_jpeg(canvas)


def render_close_ups(query_image: Array, query: Array, image: Array, predicted: Array, label: Array) -> str:
    """Draw a point's `query` (2,) on its image, and at the same scale its `label` and prediction on a later `image`."""
    predicted = predicted.clip(-image.shape[1] / 4, 1.25 * np.array(get_image_size(image)))
    zoom = CLOSE_UP_SIDE / max(MIN_CLOSE_UP_FRACTION * image.shape[1], 1.4 * np.abs(predicted - label).max())

    def render_tile(source: Array, ring: Array, dot: Array | None) -> Array:
        shift = CLOSE_UP_SIDE / 2 - zoom * (ring if dot is None else (ring + dot) / 2)
        canvas = cv2.warpAffine(source, np.column_stack([zoom * np.eye(2), shift]), (CLOSE_UP_SIDE, CLOSE_UP_SIDE))
        canvas = cv2.cvtColor(canvas, cv2.COLOR_RGB2BGR)
        ring_centre = (zoom * ring + shift).round().astype(int).tolist()
        if dot is not None:
            dot_centre = (zoom * dot + shift).round().astype(int).tolist()
            cv2.line(canvas, ring_centre, dot_centre, PREDICTION_BGR, 1, cv2.LINE_AA)
            cv2.circle(canvas, dot_centre, 4, PREDICTION_BGR, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, ring_centre, 8, (0, 0, 0), 3, cv2.LINE_AA)
        return cv2.circle(canvas, ring_centre, 8, LABEL_BGR, 1, cv2.LINE_AA)

    gap = np.full((CLOSE_UP_SIDE, 4, 3), 255, np.uint8)
    return _encode_jpeg(np.hstack([render_tile(query_image, query, None), gap, render_tile(image, label, predicted)]))


def render_frame_strip(
    predicted_frames: Sequence[Array], true_frames: Sequence[Array], history: Array, predicted: Array, labels: Array
) -> str:
    """Draw predicted frames above true ones, each with the true path up to it in white and the predicted in cyan."""
    size = get_image_size(true_frames[0])

    def render_tile(image: Array, step: int) -> Array:
        canvas = _create_canvas(cv2.resize(image, size), THUMBNAIL_WIDTH * 2 // 3)
        for start, path, colour in ((history, labels, LABEL_BGR), (history[-1:], predicted, PREDICTION_BGR)):
            if np.isfinite(path).all():
                line = rescale_pixels(np.vstack([start, path[:step]]), size, get_image_size(canvas))
                line = line.clip(*COORDINATE_RANGE).round().astype(np.int32)
                cv2.polylines(canvas, [line], False, colour, 1, cv2.LINE_AA)
                cv2.circle(canvas, line[-1].tolist(), 3, colour, cv2.FILLED, cv2.LINE_AA)
        return canvas

    rows = [[render_tile(frames[step - 1], step) for step in STRIP_STEPS] for frames in (predicted_frames, true_frames)]
    return _encode_jpeg(np.vstack([np.hstack(row) for row in rows]))


def _create_canvas(image: Array, width: int) -> Array:
    size = (width, max(round(width * image.shape[0] / image.shape[1]), 1))
    return cv2.cvtColor(cv2.resize(image, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)


def _encode_jpeg(canvas: Array) -> str:
    return b64encode(cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 75])[1].tobytes()).decode()
