"""UII_VRI: flow directly from the first frame, which does not drift, smoothed by a Kalman filter."""

import numpy as np

from stir_tracking.baselines.strategy import MonoStrategy, PixelKalmanFilter, PointTrackerStrategy
from stir_tracking.baselines.working_resolution import WorkingImage
from stir_tracking.frames import Array


class UiiVri(MonoStrategy):
    def initialize(self, image: WorkingImage) -> None:
        self._first_image = image
        self._queries = self.pixels
        self._filter = PixelKalmanFilter(self.pixels)

    def update(self, image: WorkingImage) -> None:
        self._filter.predict()
        self.pixels = self._filter.correct(self.backends.flow.propagate_pixels(self._first_image, image, self._queries))


class UiiVriOnAllTracker(PointTrackerStrategy):
    def initialize(self, image: WorkingImage) -> None:
        self._filter: PixelKalmanFilter | None = None
        super().initialize(image)

    def track_images(self, images: list[Array]) -> tuple[Array, Array]:
        pixels, is_visible = super().track_images(images)
        return np.array([self._filter_pixels(frame_pixels) for frame_pixels in pixels]), is_visible

    def _filter_pixels(self, pixels: Array) -> Array:
        if self._filter is None:
            self._filter = PixelKalmanFilter(self.pixels)
            return self.pixels
        self._filter.predict()
        return self._filter.correct(pixels)
