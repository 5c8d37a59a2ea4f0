"""BlueJays: flow from each point's last visible frame. A point that fails the forward-backward check does not move."""

import numpy as np

from stir_tracking.baselines.strategy import MonoStrategy
from stir_tracking.baselines.working_resolution import WorkingImage

# GMFlow's forward-backward check.
RELATIVE_TOLERANCE = 0.01  # fraction of the summed lengths of both flows
ABSOLUTE_TOLERANCE = 0.5  # pixels


class BlueJays(MonoStrategy):
    def initialize(self, image: WorkingImage) -> None:
        self._reference_images = np.full(len(self.pixels), image, object)

    def update(self, image: WorkingImage) -> None:
        pixels = self.pixels.copy()
        self.is_visible = np.zeros(len(pixels), bool)
        for reference in set(self._reference_images):
            mask = self._reference_images == reference
            pixels[mask], errors = self.backends.flow.propagate_with_errors(reference, image, self.pixels[mask])
            flow_lengths = np.linalg.norm(pixels[mask] - self.pixels[mask], axis=1)
            self.is_visible[mask] = errors <= 2 * RELATIVE_TOLERANCE * flow_lengths + ABSOLUTE_TOLERANCE
        self.pixels = np.where(self.is_visible[:, None], pixels, self.pixels)
        self._reference_images[self.is_visible] = image
