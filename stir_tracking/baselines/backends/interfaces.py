"""The four roles of a back end, and the set of back ends that a method runs on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.baselines.registry import POINTS
from stir_tracking.baselines.working_resolution import WorkingImage, sample_bilinear
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, Size, format_size

FLOW_CACHE_SIZE = 32  # MFT's flow fields for one frame, in both directions and both views
SHIFT_STEP = 8  # pixels
OCCLUSION_PER_VARIANCE = 0.02 / 1.5**2  # makes MFT's occlusion threshold a forward-backward error of 1.5 px

TrackingSession = Callable[[Sequence[Array]], tuple[Array, Array]]
"""Takes the next RGB images. Returns pixels (frames, n, 2) and visibility (frames, n), ending on the last image."""


class BackendOptions(NamedTuple):
    name: str
    weights: str
    device: str
    iteration_count: int


class Backend:
    min_image_side = 32

    def __init__(self, options: BackendOptions) -> None:
        self.options = options
        self.device = "cpu"
        self.load_model()

    def load_model(self) -> None:
        pass


class StereoBackend(Backend):
    def compute_disparities(self, left: WorkingImage, right: WorkingImage, pixels: Array) -> Array:
        """Return the disparities (n,) of left `pixels` (n, 2) in a rectified pair, in its pixels. NaN if unknown."""
        raise NotImplementedError


class FlowBackend(StereoBackend):
    max_visible_occlusion = 0.0
    """For a network that predicts occlusion: the highest probability that its authors count as visible."""

    def propagate_pixels(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, initial_pixels: Array | None = None
    ) -> Array:
        """Return where `pixels` (n, 2) of `source` lie in `target`. `initial_pixels` is an estimate of the result."""
        raise NotImplementedError

    def propagate_with_errors(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, initial_pixels: Array | None = None
    ) -> tuple[Array, Array]:
        """Return the propagated pixels and their forward-backward errors (n,)."""
        forward = self.propagate_pixels(source, target, pixels, initial_pixels)
        initial_backward = None if initial_pixels is None else forward + pixels - initial_pixels
        backward = self.propagate_pixels(target, source, forward, initial_backward)
        return forward, np.linalg.norm(backward - pixels, axis=1)

    def propagate_with_uncertainty(
        self, source: WorkingImage, target: WorkingImage, pixels: Array
    ) -> tuple[Array, Array, Array]:
        """Return pixels, occlusion probabilities and variances; by default, those of the forward-backward errors."""
        propagated, errors = self.propagate_with_errors(source, target, pixels)
        return propagated, OCCLUSION_PER_VARIANCE * errors**2, errors**2

    def compute_disparities(self, left: WorkingImage, right: WorkingImage, pixels: Array) -> Array:
        return (pixels - self.propagate_pixels(left, right, pixels))[:, 0]


class DenseFlowBackend(FlowBackend):
    """Flow for every pixel. `initial_pixels` is reduced to one translation of the target image."""

    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self._get_cached_field = lru_cache(FLOW_CACHE_SIZE)(self._compute_shifted_field)

    def compute_field(self, source: Array, target: Array) -> Array:
        """Return the flow (height, width, 2) between two RGB images. Further channels may come after those two."""
        raise NotImplementedError

    def propagate_pixels(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, initial_pixels: Array | None = None
    ) -> Array:
        shift = np.zeros(2)
        if initial_pixels is not None:
            shift = np.round(np.median(initial_pixels - pixels, 0) / SHIFT_STEP) * SHIFT_STEP
        return pixels + shift + self.sample_field(source, target, pixels, *shift.tolist())[:, :2]

    def sample_field(
        self, source: WorkingImage, target: WorkingImage, pixels: Array, shift_x: float = 0.0, shift_y: float = 0.0
    ) -> Array:
        """Return the field (n, channels) at `pixels`, with `target` translated by minus the shift."""
        field = self._get_cached_field(source, target, shift_x, shift_y)
        return np.column_stack([sample_bilinear(channel, pixels) for channel in np.moveaxis(field, 2, 0)])

    def _compute_shifted_field(
        self, source: WorkingImage, target: WorkingImage, shift_x: float, shift_y: float
    ) -> Array:
        shifted = target.rgb
        if shift_x or shift_y:
            translation = np.array([[1, 0, -shift_x], [0, 1, -shift_y]])
            shifted = cv2.warpAffine(shifted, translation, target.size, borderMode=cv2.BORDER_REPLICATE)
        return self.compute_field(source.rgb, shifted)


class KeypointBackend(Backend):
    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        """Return the matched pixels (matches, 2) in each image."""
        raise NotImplementedError


class PointTrackerBackend(Backend):
    """A complete point tracker. A session gets `window_length` images, then `stride` at a time; at the end, fewer."""

    window_length = 1
    stride = 1
    revised_frame_count = 0
    """How many of the last frames of a window are predicted again, more accurately, with the next window."""

    def start_session(self, pixels: Array) -> TrackingSession:
        """Start tracking `pixels` (n, 2), which lie on the session's first image."""
        raise NotImplementedError


class BackendSet:
    """The back ends of one method, by role. Only the roles that the method needs are set."""

    flow: FlowBackend
    stereo: StereoBackend
    keypoints: KeypointBackend
    points: PointTrackerBackend

    def __init__(self, **backends_by_role: Backend) -> None:
        vars(self).update(backends_by_role)
        self._backends = list(backends_by_role.values())
        self.device = max((backend.device for backend in self._backends), default="cpu")
        self.lookahead = self.points.window_length - 1 if POINTS in backends_by_role else 0

    def validate_image_size(self, size: Size) -> None:
        for backend in self._backends:
            if min(size) < backend.min_image_side:
                raise StirError(
                    f"{backend.options.name} needs at least {backend.min_image_side} pixels per side, "
                    f"but the working size is {format_size(size)}"
                )


@contextmanager
def wrap_exceptions(origin: str) -> Iterator[None]:
    """Convert an exception or exit in third-party code to a one-line `StirError` that names `origin`."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise StirError(f"{origin} failed: {' '.join(repr(error).split())}") from error
