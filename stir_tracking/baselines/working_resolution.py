"""Images and the stereo camera at the resolution that a published method works on."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from stir_tracking.frames import Array, Size, get_image_size, rescale_pixels
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.tracking.method import MAX_DISPARITY, MIN_DISPARITY

MAX_EPIPOLAR_ERROR = 0.01  # fraction of the image width
MATCH_PATCH_SIZE = (21, 21)
MIN_CORRELATION = 0.6


class WorkingImage:
    """An RGB uint8 image, with a cache of the values that are computed from it."""

    def __init__(self, rgb: Array, frame_index: int = 0, future_images: Sequence[Array] | None = None) -> None:
        """`future_images` holds the same camera's next images in a recording, and is None for live video."""
        self.rgb = rgb
        self.frame_index = frame_index
        self.future_images = future_images
        self._cache: dict[Callable[[Array], Any], Any] = {}

    @property
    def size(self) -> Size:
        return get_image_size(self.rgb)

    def get_cached[T](self, compute: Callable[[Array], T]) -> T:
        """Return `compute(self.rgb)`, which is evaluated once."""
        if compute not in self._cache:
            self._cache[compute] = compute(self.rgb)
        return self._cache[compute]

    def contains_pixels(self, pixels: Array) -> Array:
        """Return the mask (n,) of the `pixels` (n, 2) that lie inside the image."""
        return np.all((pixels >= -0.5) & (pixels + 0.5 <= self.size), axis=1)


class WorkingFrame(NamedTuple):
    left: WorkingImage
    right: WorkingImage | None


class WorkingCamera:
    """A stereo camera for resized images. Pixels are at the working size, and disparities at the full size."""

    def __init__(self, full_camera: StereoCamera, full_size: Size, working_size: Size) -> None:
        self.full_camera = full_camera
        self.disparity_scale = full_size[0] / working_size[0]
        """Full-size pixels per working pixel."""
        self._full_size = full_size
        self._working_size = working_size

    def compute_disparities(self, left_pixels: Array, right_pixels: Array) -> tuple[Array, Array]:
        """Return the disparities (n,), NaN where invalid, and the mask of the matches on their epipolar line."""
        disparities, epipolar_errors = self.full_camera.compare(self._to_full(left_pixels), self._to_full(right_pixels))
        return self.mask_invalid(disparities), abs(epipolar_errors) < MAX_EPIPOLAR_ERROR * self._full_size[0]

    def mask_invalid(self, disparities: Array) -> Array:
        """Replace disparities below the minimum with NaN."""
        return np.where(disparities > MIN_DISPARITY * self._full_size[0], disparities, np.nan)

    def triangulate_points(self, left_pixels: Array, disparities: Array) -> Array:
        """Return positions (n, 3) in metres."""
        return self.full_camera.back_project(self._to_full(left_pixels), disparities)

    def project_points(self, positions: Array) -> tuple[Array, Array]:
        """Return the left and the right pixels (n, 2) of `positions` (n, 3)."""
        left_pixels, right_pixels = self.full_camera.project(positions)
        return self._to_working(left_pixels), self._to_working(right_pixels)

    def rectify_pixels(self, left_pixels: Array) -> Array:
        return self._to_working(self.full_camera.left.rectify(self._to_full(left_pixels)))

    def rectify_images(self, frame: WorkingFrame) -> tuple[WorkingImage, WorkingImage]:
        """Rectify both images to the left principal point, so that the shift between them is the disparity."""
        assert frame.right is not None
        rectify_left, rectify_right = self._rectifiers
        return frame.left.get_cached(rectify_left), frame.right.get_cached(rectify_right)

    def search_epipolar_lines(self, frame: WorkingFrame, left_pixels: Array) -> Array:
        """Return the right pixels (n, 2) of highest normalised correlation; NaN if none exceeds MIN_CORRELATION."""
        assert frame.right is not None
        matches = np.full_like(left_pixels, np.nan)
        disparities = np.arange(MIN_DISPARITY * self._full_size[0], MAX_DISPARITY * self._full_size[0])
        for index, pixel in enumerate(left_pixels):
            _, line = self.project_points(self.triangulate_points(np.tile(pixel, (len(disparities), 1)), disparities))
            candidates = line[frame.right.contains_pixels(line)]
            if len(candidates):
                template = _extract_normalized_patches(frame.left.rgb, pixel[None])[0]
                correlations = _extract_normalized_patches(frame.right.rgb, candidates) @ template
                if correlations.max() > MIN_CORRELATION:
                    matches[index] = candidates[correlations.argmax()]
        return matches

    def _to_full(self, pixels: Array) -> Array:
        return rescale_pixels(pixels, self._working_size, self._full_size)

    def _to_working(self, pixels: Array) -> Array:
        return rescale_pixels(pixels, self._full_size, self._working_size)

    @cached_property
    def _rectifiers(self) -> list[partial[WorkingImage]]:
        scale_x, scale_y = np.divide(self._working_size, self._full_size)
        origin_x, origin_y = self._to_working(np.zeros(2))
        resize = np.array([[scale_x, 0, origin_x], [0, scale_y, origin_y], [0, 0, 1]])
        rectified_matrix = resize @ self.full_camera.left.projection[:, :3]

        def compute_maps(camera: PinholeCamera) -> tuple[Array, Array]:
            matrix = resize @ camera.matrix
            return cv2.initUndistortRectifyMap(
                matrix, camera.distortion, camera.rectification, rectified_matrix, self._working_size, cv2.CV_16SC2
            )

        return [partial(_remap_image, compute_maps(view)) for view in (self.full_camera.left, self.full_camera.right)]


def to_grey(rgb: Array) -> Array:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def sample_bilinear(channel: Array, pixels: Array) -> Array:
    """Return `channel` (height, width) at `pixels` (n, 2). The border is replicated."""
    return map_coordinates(channel, pixels.T[::-1], float, order=1, mode="nearest")


def _remap_image(maps: tuple[Array, Array], rgb: Array) -> WorkingImage:
    return WorkingImage(cv2.remap(rgb, *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE))


def _extract_normalized_patches(rgb: Array, centres: Array) -> Array:
    """Return a flattened patch of zero mean and unit norm for each of `centres` (n, 2)."""
    patches = np.array([cv2.getRectSubPix(rgb, MATCH_PATCH_SIZE, centre) for centre in centres.tolist()], np.float32)
    patches = (patches - patches.mean((1, 2), keepdims=True)).reshape(len(centres), -1)
    return patches / (np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6)
