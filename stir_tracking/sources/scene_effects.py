"""Optional camera motion, deformation and appearance changes for the synthetic scene."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from stir_tracking.frames import Array

ONSET_TIME = 0.5  # seconds
PAN_DISTANCE = 0.085  # metres, which is the full field of view
PAN_DURATION = 1.5  # seconds
# Fractions of the tissue texture's side.
DUPLICATE_RADIUS = 0.05
DUPLICATE_OFFSET = (-0.2, -0.15)
SMOKE_GREY_LEVEL = 190


@dataclass(frozen=True)
class SceneEffects:
    """Each effect ramps up over `duration` seconds, and then remains constant."""

    duration: float = 8.0
    roll: float = 0.0
    """The rotation around the optical axis, in degrees."""
    zoom: float = 1.0
    """The magnification that the endoscope reaches by moving along its optical axis."""
    stretch: float = 1.0
    """The tissue's scale factor along x."""
    smoke: float = 0.0
    """The maximum opacity of the smoke."""
    highlight_count: int = 0
    """The number of moving specular highlights."""
    ageing: float = 0.0
    """The blending weight of a second, darker tissue texture."""
    should_pan_away: bool = False
    """The endoscope pans away for `duration`, and returns."""
    has_duplicate_patch: bool = False
    """The texture contains an exact copy of the tissue's centre."""
    has_probe: bool = False
    """The instrument stops over the tissue's centre."""

    def compute_progress(self, time: float) -> float:
        """Return the ramp's value, from 0 to 1, at `time` seconds."""
        return _ease_in_out((time - ONSET_TIME) / self.duration)

    def compute_view_transform(self, time: float) -> tuple[Array, Array, float]:
        """Return a 2x2 matrix for (x, y) row vectors, the translation that follows it in metres, and the zoom."""
        progress = self.compute_progress(time)
        angle = np.radians(self.roll) * progress
        rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        pan_out = _ease_in_out((time - ONSET_TIME) / PAN_DURATION)
        pan_back = _ease_in_out((time - ONSET_TIME - PAN_DURATION - self.duration) / PAN_DURATION)
        pan = PAN_DISTANCE * (pan_out - pan_back) if self.should_pan_away else 0.0
        return rotation * [[self.stretch**progress], [1]], np.array([pan, 0]), self.zoom**progress

    def apply_to_texture(self, texture: Array) -> Array:
        """Return the square tissue texture with the static effects applied."""
        if self.has_duplicate_patch:
            side = len(texture)
            texture = texture.copy()
            x, y = (round(side * fraction) for fraction in DUPLICATE_OFFSET)
            centre = (side // 2 + x, side // 2 + y)
            disc_mask = cv2.circle(np.zeros((side, side)), centre, int(DUPLICATE_RADIUS * side), (1,), -1) > 0
            texture[disc_mask] = np.roll(texture, (y, x), (0, 1))[disc_mask]
        return cv2.blur(texture, (3, 3)) if self.zoom < 1 else texture  # anti-aliasing

    def apply_to_image(self, image: Array, time: float, camera_index: int) -> Array:
        """Return a rendered RGB image with specular highlights and smoke added."""
        height, width = image.shape[:2]
        if self.highlight_count:
            origins, phases = np.random.default_rng(0).random((2, self.highlight_count, 2))
            oscillations = 0.08 * np.sin(0.9 * time + 2 * np.pi * phases)
            centres = (origins + oscillations + (0.003 * camera_index, 0)) * (width, height)
            highlight_layer = np.zeros_like(image)
            for (x, y), (size, angle) in zip(centres.tolist(), phases.tolist(), strict=True):
                axes = ((0.01 + 0.025 * size) * width, 0.012 * width)
                cv2.ellipse(highlight_layer, ((x, y), axes, 180 * angle), (255, 255, 255), -1)
            image = cv2.add(image, cv2.blur(highlight_layer, (width // 160 + 1,) * 2))
        if self.smoke:
            drift = np.array([[24 / width, 0, 3 * time + 0.7 * camera_index], [0, 24 / width, 2 * time]])
            flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
            texture = _generate_smoke_texture()
            opacity = cv2.warpAffine(texture, drift, (width, height), flags=flags, borderMode=cv2.BORDER_REFLECT)
            opacity = opacity * np.float32(self.smoke * self.compute_progress(time))
            image = cv2.blendLinear(image, np.full_like(image, SMOKE_GREY_LEVEL), 1 - opacity, opacity)
        return image


def _ease_in_out(fraction: float) -> float:
    return float(0.5 - 0.5 * np.cos(np.pi * np.clip(fraction, 0, 1)))


@cache
def _generate_smoke_texture() -> Array:
    noise = cv2.GaussianBlur(np.random.default_rng(0).standard_normal((128, 128), np.float32), (0, 0), 1.2)
    return np.clip(0.65 + 0.2 * noise / noise.std(), 0, 1)
