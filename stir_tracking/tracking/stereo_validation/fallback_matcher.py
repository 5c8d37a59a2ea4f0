"""Stereo correspondences from optical flow, for methods that provide none or that find no stereo match."""

import cv2
import numpy as np

from stir_tracking.frames import Array, Size, get_image_size, rescale_pixels
from stir_tracking.tracking.method import StereoCorrespondences

WORKING_LONG_SIDE = 320  # pixels
GRID_SHAPE = (8, 6)  # columns, rows
PATCH_SIZE = 15  # pixels
PYRAMID_LEVEL_COUNT = 3
MAX_FORWARD_BACKWARD_ERROR = 0.3  # pixels
MIN_CORRELATION = 0.7
MIN_PATCH_CONTRAST = 2  # the standard deviation, in grey levels
MAX_GRID_DISTANCE = 0.2  # of the image width, beyond which a point is reset to its grid position


class FallbackMatcher:
    """Tracks a grid of points in the left image, and matches them in the right one without using the calibration."""

    def __init__(self, size: Size) -> None:
        self._size = size
        self._working_size = compute_working_size(size)
        self._grid = compute_grid(self._working_size)
        self._pixels = self._grid
        self._stereo_shifts = np.full_like(self._grid, np.nan)
        self._previous_left: Array | None = None

    def find_correspondences(self, left_image: Array, right_image: Array) -> StereoCorrespondences:
        """Take the next RGB pair, and return correspondences in its pixels."""
        left = self._preprocess_image(left_image)
        right = self._preprocess_image(right_image)
        is_tracked: Array = np.zeros(len(self._grid), bool)
        if self._previous_left is not None:
            tracked_pixels, is_tracked = match_patches(self._previous_left, left, self._pixels, self._pixels)
            is_tracked &= abs(tracked_pixels - self._grid).max(1) < MAX_GRID_DISTANCE * self._working_size[0]
            self._pixels = np.where(is_tracked[:, None], tracked_pixels, self._grid)
        self._previous_left = left

        has_shift: Array = np.isfinite(self._stereo_shifts[:, 0])
        if has_shift.mean() > 0.25:
            default_shift = np.median(self._stereo_shifts[has_shift], 0)
        else:
            default_shift = estimate_global_shift(left, right)
        guesses = self._pixels + np.where((has_shift & is_tracked)[:, None], self._stereo_shifts, default_shift)
        right_pixels, is_matched = match_patches(left, right, self._pixels, guesses.astype(np.float32))
        right_pixels[~is_matched] = np.nan
        self._stereo_shifts = right_pixels - self._pixels

        left_pixels = rescale_pixels(self._pixels.astype(float), self._working_size, self._size)
        right_pixels = rescale_pixels(right_pixels.astype(float), self._working_size, self._size)
        left_pixels[_extract_patches(left, self._pixels).std(1) < MIN_PATCH_CONTRAST] = np.nan
        return StereoCorrespondences(left_pixels, right_pixels, is_tracked)

    def _preprocess_image(self, image: Array) -> Array:
        width, height = self._working_size
        double_size_image = cv2.resize(image, (2 * width, 2 * height))
        return remove_shading(cv2.pyrDown(cv2.cvtColor(double_size_image, cv2.COLOR_RGB2GRAY)))


def compute_working_size(size: Size) -> Size:
    width, height = (max(round(side * WORKING_LONG_SIDE / max(size)), 2 * PATCH_SIZE) for side in size)
    return width, height


def compute_grid(size: Size, shape: tuple[int, int] = GRID_SHAPE) -> Array:
    """Return the cell centres of a grid of `shape` (columns, rows), as (n, 2) pixels."""
    fractions = np.meshgrid(*((np.arange(count) + 0.5) / count for count in shape))
    return (np.stack(fractions, -1).reshape(-1, 2) * size).astype(np.float32)


def remove_shading(grey: Array) -> Array:
    """Apply a high-pass filter, because the shading differs between the cameras."""
    return cv2.addWeighted(grey, 2, cv2.blur(grey, (31, 31)), -2, 128)


def estimate_global_shift(left: Array, right: Array) -> Array:
    """Return the (x, y) displacement in pixels of the centre of `left` within `right`."""
    left, right = (cv2.pyrDown(cv2.pyrDown(image)) for image in (left, right))
    x, y = (side // 3 for side in get_image_size(left))
    *_, best_location = cv2.minMaxLoc(cv2.matchTemplate(right, left[y:-y, x:-x], cv2.TM_CCOEFF_NORMED))
    return 4.0 * np.subtract(best_location, (x, y))


def match_patches(source: Array, target: Array, pixels: Array, guesses: Array) -> tuple[Array, Array]:
    """Find `pixels` of `source` in `target`, starting at `guesses`. Return the (n, 2) matches and an (n,) mask."""
    matches = _compute_flow(source, target, pixels, guesses)
    margin = PATCH_SIZE // 2
    is_inside: Array = np.all((matches >= margin) & (matches < np.subtract(get_image_size(target), margin)), axis=1)
    matches = np.where(is_inside[:, None], matches, pixels)
    backward_errors = np.linalg.norm(_compute_flow(target, source, matches, pixels) - pixels, axis=1)
    source_patches = _extract_patches(source, pixels)
    target_patches = _extract_patches(target, matches)
    covariances = (source_patches * target_patches).mean(1)
    is_similar = covariances > MIN_CORRELATION * source_patches.std(1) * target_patches.std(1)
    return matches, is_inside & (backward_errors < MAX_FORWARD_BACKWARD_ERROR) & is_similar


def _compute_flow(source: Array, target: Array, pixels: Array, guesses: Array) -> Array:
    return cv2.calcOpticalFlowPyrLK(
        source,
        target,
        pixels,
        guesses.copy(),
        winSize=(PATCH_SIZE, PATCH_SIZE),
        maxLevel=PYRAMID_LEVEL_COUNT - 1,
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
    )[0]


def _extract_patches(image: Array, centres: Array) -> Array:
    """Return one flattened, zero-mean patch per row."""
    size = (PATCH_SIZE, PATCH_SIZE)
    patches = np.array([cv2.getRectSubPix(image, size, centre).ravel() for centre in centres.tolist()])
    return patches - patches.mean(1, keepdims=True, dtype=np.float32)
