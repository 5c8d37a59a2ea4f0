"""Base classes and shared parts of the published methods. A strategy tracks points that were added on one frame.

Pixels are at the working size. Time is measured in frames, as in the papers.
"""

import numpy as np

from stir_tracking.baselines.backends.interfaces import BackendSet
from stir_tracking.baselines.working_resolution import WorkingCamera, WorkingFrame, WorkingImage
from stir_tracking.frames import Array

TRANSITION_MATRIX = np.array([[1.0, 1], [0, 1]])
PROCESS_NOISE = np.array([[0.25, 0.5], [0.5, 1]])
MEASUREMENT_VARIANCE = 2.0**2


class StrategyState:
    """A method's estimates in one view, with one row per point."""

    def __init__(self, pixels: Array) -> None:
        self.pixels = pixels
        self.is_visible = np.ones(len(pixels), bool)
        self.variances = np.full(len(pixels), np.nan)
        self.has_pixel = np.ones(len(pixels), bool)
        """False where the method returned no pixel for this frame, so that `pixels` holds an earlier one."""
        self.is_waiting = False
        """A windowed method has no prediction for this frame yet."""
        self.window_end_index = 0
        """The index of the last frame that a windowed method needed for this prediction."""

    def set_pixels(self, pixels: Array, is_visible: Array) -> None:
        """Store a prediction. A point whose pixel is NaN keeps its previous pixel, and is not visible."""
        self.has_pixel = np.isfinite(pixels.sum(1))
        self.pixels = np.where(self.has_pixel[:, None], pixels, self.pixels)
        self.is_visible = is_visible & self.has_pixel

    def copy_state(self, source: "StrategyState") -> None:
        self.pixels = source.pixels
        self.is_visible = source.is_visible
        self.variances = source.variances
        self.has_pixel = source.has_pixel
        self.is_waiting = source.is_waiting
        self.window_end_index = source.window_end_index


class MonoStrategy(StrategyState):
    """Tracks points in one view. The base class is STIR's control: points are static and always visible."""

    def __init__(self, backends: BackendSet, image: WorkingImage, pixels: Array) -> None:
        super().__init__(pixels)
        self.backends = backends
        self.initialize(image)

    def initialize(self, image: WorkingImage) -> None:
        """Start from `self.pixels` on `image`."""

    def update(self, image: WorkingImage) -> None:
        """Set `pixels` and `is_visible` for the next image."""


class StereoStrategy(StrategyState):
    """Tracks points in 3D. Without a calibration, `camera` is None. Any frame may lack its right image."""

    def __init__(self, backends: BackendSet, camera: WorkingCamera | None, frame: WorkingFrame, pixels: Array) -> None:
        super().__init__(pixels)
        self.backends = backends
        self.camera = camera
        self.is_visible_3d = np.zeros(len(pixels), bool)
        self.disparities = np.full(len(pixels), np.nan)
        self.disparity_variances = np.full(len(pixels), np.nan)
        # NaN unless the method estimates these itself. They then override those derived from the disparities.
        self.positions = np.full((len(pixels), 3), np.nan)
        self.covariances = np.full((len(pixels), 3, 3), np.nan)
        self.initialize(frame)

    def initialize(self, frame: WorkingFrame) -> None:
        raise NotImplementedError

    def update(self, frame: WorkingFrame) -> None:
        raise NotImplementedError

    def set_disparities(self, disparities: Array, is_valid: Array | bool = True) -> None:
        """Store the valid, finite `disparities` (n,). The other points keep theirs, and are not visible in 3D."""
        self.is_visible_3d = np.isfinite(disparities) & is_valid
        self.disparities = np.where(self.is_visible_3d, disparities, self.disparities)


class IndependentViewsStrategy(StereoStrategy):
    """3D as in the STIR dataset paper: match along the epipolar line once, then track each view independently."""

    def __init__(
        self,
        mono_class: type[MonoStrategy],
        backends: BackendSet,
        camera: WorkingCamera | None,
        frame: WorkingFrame,
        pixels: Array,
    ) -> None:
        self._mono_class = mono_class
        super().__init__(backends, camera, frame, pixels)

    def initialize(self, frame: WorkingFrame) -> None:
        self._left = self._mono_class(self.backends, frame.left, self.pixels)
        self._right: MonoStrategy | None = None
        if self.camera and frame.right:
            matches = self.camera.search_epipolar_lines(frame, self.pixels)
            self._is_matched = np.isfinite(matches[:, 0])
            if self._is_matched.any():
                self._right = self._mono_class(self.backends, frame.right, matches[self._is_matched])
        self._update_disparities(frame)

    def update(self, frame: WorkingFrame) -> None:
        self._left.update(frame.left)
        self.copy_state(self._left)
        if self._right and frame.right:
            self._right.update(frame.right)
        self._update_disparities(frame)

    def _update_disparities(self, frame: WorkingFrame) -> None:
        self.is_visible_3d = np.zeros_like(self.is_visible)
        if self.camera and self._right and frame.right and not (self.is_waiting or self._right.is_waiting):
            is_matched = self._is_matched
            disparities, is_on_line = self.camera.compute_disparities(self.pixels[is_matched], self._right.pixels)
            self.disparities[is_matched] = disparities
            self.disparity_variances[is_matched] = self.variances[is_matched] + self._right.variances
            self.is_visible_3d[is_matched] = is_on_line & self._right.is_visible & np.isfinite(disparities)


class PointTrackerStrategy(MonoStrategy):
    """Runs a complete point tracker, which may predict only at the end of a window of frames.

    In live video, only a frame that ends a window has a prediction. In a recording, the tracker reads ahead until its
    prediction for the current frame is final.
    """

    def initialize(self, image: WorkingImage) -> None:
        self._session = self.backends.points.start_session(self.pixels)
        self._buffer: list[Array] = []
        self._buffer_capacity = self.backends.points.window_length
        self._predictions: dict[int, tuple[Array, Array, int]] = {}
        """Pixels, visibility and `window_end_index`, by frame index."""
        self._last_buffered_index = image.frame_index - 1
        self._last_final_index = image.frame_index - 1
        self._buffer_image(image.frame_index, image.rgb)

    def update(self, image: WorkingImage) -> None:
        current_index = image.frame_index
        for index, rgb in enumerate([image.rgb, *(image.future_images or ())], current_index):
            if self._last_final_index < current_index and self._last_buffered_index < index:
                self._buffer_image(index, rgb)
        if image.future_images is not None and self._last_final_index < current_index:
            self._flush_buffer()  # the recording ends within this window
            self._last_final_index = self._last_buffered_index
        self._predictions = {index: entry for index, entry in self._predictions.items() if index >= current_index}
        self.is_waiting = current_index not in self._predictions
        if self.is_waiting:
            self.is_visible = np.zeros_like(self.is_visible)
        else:
            pixels, is_visible, self.window_end_index = self._predictions[current_index]
            self.set_pixels(pixels, is_visible)

    def track_images(self, images: list[Array]) -> tuple[Array, Array]:
        """Return pixels (frames, n, 2) and visibility (frames, n), ending on the last of `images`."""
        return self._session(images)

    def _buffer_image(self, frame_index: int, rgb: Array) -> None:
        # After dropped frames this image is repeated, so that the windows of both views still end together.
        repeat_count = (frame_index - self._last_buffered_index - 1) % self.backends.points.stride
        for index in range(frame_index - repeat_count, frame_index + 1):
            self._buffer.append(rgb)
            self._last_buffered_index = index
            if len(self._buffer) == self._buffer_capacity:
                self._flush_buffer()

    def _flush_buffer(self) -> None:
        if not self._buffer:
            return
        pixels, is_visible = self.track_images(self._buffer)
        end_index = self._last_buffered_index
        for index, prediction in enumerate(zip(pixels, is_visible, strict=True), end_index + 1 - len(pixels)):
            self._predictions[index] = *prediction, end_index
        self._buffer = []
        self._buffer_capacity = self.backends.points.stride
        self._last_final_index = end_index - self.backends.points.revised_frame_count


class PixelKalmanFilter:
    """The constant-velocity filter of UII_VRI and NCT_TSO. Both methods return the filtered pixels (n, 2)."""

    def __init__(self, pixels: Array) -> None:
        self._states = np.stack([pixels, 0 * pixels], 1)
        self._covariances = np.tile(np.diag([0, MEASUREMENT_VARIANCE]), (len(pixels), 1, 1))

    def predict(self) -> Array:
        self._states = TRANSITION_MATRIX @ self._states
        self._covariances = TRANSITION_MATRIX @ self._covariances @ TRANSITION_MATRIX.T + PROCESS_NOISE
        return self._states[:, 0]

    def correct(self, pixels: Array) -> Array:
        gains = self._covariances[..., :1] / (self._covariances[:, :1, :1] + MEASUREMENT_VARIANCE)
        self._states = self._states + gains * (pixels - self._states[:, 0])[:, None]
        self._covariances = self._covariances - gains * self._covariances[:, :1]
        return self._states[:, 0]
