"""Finds the same tissue in two stereo pairs that no track connects, across a change of scale of up to MAX_SCALE."""

from functools import cached_property

import cv2
import numpy as np

from stir_tracking.frames import Array, Frame, Size, get_image_size, rescale_pixels
from stir_tracking.tracking.method import StereoCorrespondences
from stir_tracking.tracking.stereo_validation.fallback_matcher import (
    compute_grid,
    compute_working_size,
    estimate_global_shift,
    match_patches,
    remove_shading,
)

MAX_SCALE = 4.0
SCALE_COUNT = 15
COARSE_SCALE = 1 / 6  # of the working size
TEMPLATE_FRACTION = 0.6  # of the coarse image's sides
SEARCH_FRACTION = 1.4
GRID_SHAPE = (10, 8)
MIN_CORRELATION = 0.45
MIN_CONTRAST = 1.0  # grey levels


class StereoKeyframe:
    """A reduced copy of a stereo pair. Everything but the copy is computed on first use."""

    def __init__(self, frame: Frame, right: Array) -> None:
        self.size = frame.size
        self.working_size = compute_working_size(frame.size)
        self._images = [cv2.resize(image, self.working_size) for image in (frame.left, right)]

    @cached_property
    def left(self) -> Array:
        return _convert_to_grey(self._images[0])

    @cached_property
    def has_texture(self) -> bool:
        coarse = self.get_coarse_image(1.0)
        return bool(
            _crop_centre(coarse, np.multiply(get_image_size(coarse), TEMPLATE_FRACTION))[0].std() > MIN_CONTRAST
        )

    def get_coarse_image(self, scale: float) -> Array:
        """Return the band-pass filtered left image, at `scale` times COARSE_SCALE."""
        source = self._half_left if scale * COARSE_SCALE < 1 / 3 else self._smooth_left
        width, height = (max(round(side * scale * COARSE_SCALE), 8) for side in self.working_size)
        image = cv2.resize(source, (width, height)).astype(np.float32)
        return image - cv2.blur(image, (7, 7))

    def match_stereo(self, pixels: Array) -> StereoCorrespondences:
        """`pixels` are in the left image at the working size. The result is at the frame's size."""
        left = remove_shading(self.left)
        right = remove_shading(_convert_to_grey(self._images[1]))
        guesses = (pixels + estimate_global_shift(left, right)).astype(np.float32)
        right_pixels, is_matched = match_patches(left, right, pixels, guesses)
        right_pixels[~is_matched] = np.nan
        return StereoCorrespondences(
            rescale_pixels(pixels.astype(float), self.working_size, self.size),
            rescale_pixels(right_pixels.astype(float), self.working_size, self.size),
            is_matched,
        )

    @cached_property
    def _smooth_left(self) -> Array:
        return cv2.blur(self.left, (3, 3))

    @cached_property
    def _half_left(self) -> Array:
        return cv2.blur(cv2.pyrDown(self.left), (3, 3))


def match_keyframes(
    first: StereoKeyframe, second: StereoKeyframe, min_count: int
) -> tuple[StereoCorrespondences, StereoCorrespondences] | None:
    """Return the stereo matches of the same tissue in both keyframes, row by row, or None if fewer than `min_count`."""
    forward = _search_scales(first, second)
    backward = _search_scales(second, first)
    is_forward = forward[0] >= backward[0]
    wide, narrow = (first, second) if is_forward else (second, first)
    correlation, to_wide = forward if is_forward else backward
    if correlation < MIN_CORRELATION:
        return None

    # The narrow view is warped into the wide one, so that the patches have the same scale.
    narrow_pixels = compute_grid(narrow.working_size, GRID_SHAPE)
    guesses = cv2.transform(narrow_pixels[None], to_wide)[0]
    smoothed = cv2.GaussianBlur(narrow.left, (0, 0), 0.4 / to_wide[0, 0])
    warped = cv2.warpAffine(smoothed, to_wide, wide.working_size, borderMode=cv2.BORDER_REPLICATE)
    wide_pixels, is_matched = match_patches(remove_shading(warped), remove_shading(wide.left), guesses, guesses)
    if np.count_nonzero(is_matched) < min_count:
        return None
    wide_matches = wide.match_stereo(wide_pixels[is_matched])
    narrow_matches = narrow.match_stereo(narrow_pixels[is_matched])
    return (wide_matches, narrow_matches) if is_forward else (narrow_matches, wide_matches)


def _search_scales(wide: StereoKeyframe, narrow: StereoKeyframe) -> tuple[float, Array]:
    """Return the best correlation of the centre of `narrow` with `wide`, and the affine map from `narrow` to `wide`."""
    coarse = narrow.get_coarse_image(1.0)
    coarse_size = np.array(get_image_size(coarse))
    template, template_origin = _crop_centre(coarse, TEMPLATE_FRACTION * coarse_size)
    best_correlation = -1.0
    best_map = np.eye(2, 3)
    for scale in np.geomspace(1, MAX_SCALE, SCALE_COUNT).tolist():
        image = wide.get_coarse_image(scale)
        window, window_origin = _crop_centre(image, SEARCH_FRACTION * coarse_size)
        _, correlation, _, location = cv2.minMaxLoc(cv2.matchTemplate(window, template, cv2.TM_CCOEFF_NORMED))
        if correlation > best_correlation:
            ratios = coarse_size / get_image_size(image)
            origin = rescale_pixels(np.zeros(2), narrow.working_size, get_image_size(coarse))
            shift = rescale_pixels(
                origin - template_origin + window_origin + location, get_image_size(image), wide.working_size
            )
            best_correlation = correlation
            best_map = np.column_stack([np.diag(ratios), shift])
    return best_correlation, best_map


def _crop_centre(image: Array, size: Size | Array) -> tuple[Array, Array]:
    """Return the crop and its origin."""
    x, y = origin = np.maximum(np.subtract(get_image_size(image), size) // 2, 0).astype(int)
    return image[y : image.shape[0] - y, x : image.shape[1] - x], origin


def _convert_to_grey(image: Array) -> Array:
    return cv2.GaussianBlur(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (3, 3), 0.7)
