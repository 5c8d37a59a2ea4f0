"""Flat scenes with exact ground truth: separating or stretching tissue, an occluder, and glare. Lengths are pixels."""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np

from stir_tracking import Frame, Tracker
from stir_tracking.regions import Region
from stir_tracking.sources.synthetic import SyntheticScene, create_endoscope_camera

SIZE = (480, 384)
RATE = 25.0
CENTRE = np.divide(SIZE, 2)
SQUARE = CENTRE + 48 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
CAMERA = create_endoscope_camera(SIZE)
TISSUE_DEPTH = 0.07
OCCLUDER_DEPTH = 0.05
PIXELS = np.dstack(np.meshgrid(*map(np.arange, SIZE))).astype(np.float32)


@cache
def get_texture(seed):
    return SyntheticScene(SIZE, seed=seed, instrument=False).render(0, 0.0)


def compute_normal(degrees):
    return np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])


def compute_column_shift(camera_index, depth):
    """Return the horizontal offset from the left image of a point at `depth`, in metres."""
    pixels = np.ravel(CAMERA.project(np.array([[0, 0, depth]])))
    return pixels[2 * camera_index] - pixels[0]


def remove_colour(image):
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


@dataclass(frozen=True)
class Incision:
    """A band of `width`, at `offset` from the centre along the normal at `angle`, widens by `speed` per frame."""

    angle: float = 0.0
    offset: float = 0.0
    speed: float = 1.5
    width: float = 8.0
    near_fraction: float = 0.5  # of the opening, by which the near side moves
    length: float = np.inf
    is_dark: bool = False

    def _project(self, pixels, index):
        along = (pixels - CENTRE) @ compute_normal(self.angle + 90)
        opening = self.speed * index * (1 - (2 * along / self.length) ** 2).clip(0)
        return (pixels - CENTRE) @ compute_normal(self.angle) - self.offset + self.width / 2, opening

    def move(self, pixels, index):
        across, opening = self._project(pixels, index)
        shift = opening * ((across / self.width).clip(0, 1) - self.near_fraction)
        return pixels + shift[..., None] * compute_normal(self.angle)

    def render(self, texture, index):
        if not self.speed and not self.is_dark:
            return texture.copy()
        across, opening = self._project(PIXELS, index)
        fraction = ((across + self.near_fraction * opening) / (self.width + opening)).clip(0, 1)
        sources = PIXELS - (opening * (fraction - self.near_fraction))[..., None] * compute_normal(self.angle)
        image = cv2.remap(texture, sources.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        if self.is_dark:
            image[(fraction > 0) & (fraction < 1)] //= 5
        return image


@dataclass(frozen=True)
class Shaft:
    """A strip across the image. Its near edge starts at `offset` from the centre, along the normal at `angle`."""

    angle: float = 90.0
    offset: float = -20.0
    speed: float = 4.0
    width: float = 100.0
    has_tissue_colour: bool = False

    def draw(self, image, index, column_shift):
        normal = compute_normal(self.angle)
        local = PIXELS - (column_shift, 0) - self.speed * index * normal
        across = (local - CENTRE) @ normal - self.offset
        texture = get_texture(9)
        if not self.has_tissue_colour:
            texture = remove_colour(texture)
        shaft = cv2.remap(texture, local.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)
        return np.where(((across > 0) & (across < self.width))[..., None], shaft, image)


@dataclass(frozen=True)
class Scene:
    incision: Incision = Incision(speed=0.0)
    shaft: Shaft | None = None
    glare_frames: tuple[int, ...] = ()
    is_stereo: bool = False
    is_monochrome: bool = False
    frame_count: int = 22
    seed: int = 2

    def render_frames(self):
        rng = np.random.default_rng(0)
        for index in range(self.frame_count):
            tissue = self.incision.render(get_texture(self.seed), index)
            views = []
            if index in self.glare_frames:
                cv2.circle(tissue, (CENTRE + 22).astype(int).tolist(), 42, (255, 255, 255), -1)
            for camera_index in range(2 if self.is_stereo else 1):
                shift = np.array([[1, 0, compute_column_shift(camera_index, TISSUE_DEPTH)], [0, 1, 0]])
                image = cv2.warpAffine(tissue, shift, SIZE, borderMode=cv2.BORDER_REFLECT)
                if self.shaft:
                    image = self.shaft.draw(image, index, compute_column_shift(camera_index, OCCLUDER_DEPTH))
                if self.is_monochrome:
                    image = remove_colour(image)
                views.append(cv2.add(image, rng.integers(0, 5, image.shape, np.uint8)))
            yield Frame(*views, stamp=index / RATE)

    def compute_area_ratios(self):
        """Return the area of `SQUARE` on each frame, relative to the first."""
        outline = np.linspace(SQUARE, np.roll(SQUARE, -1, 0), 100, endpoint=False, axis=1).reshape(-1, 2)
        outlines = [self.incision.move(outline, index).astype(np.float32) for index in range(self.frame_count)]
        return np.array([cv2.contourArea(moved) for moved in outlines]) / cv2.contourArea(outlines[0])

    def measure_square(self):
        tracker = Tracker(camera=CAMERA if self.is_stereo else None)
        region = Region("square", SQUARE, SIZE)
        measurements = []
        for frame in self.render_frames():
            tracker.update(frame)
            if not measurements:
                ids = tracker.add(region.seeds)
                region.begin(tracker.tracks, ids)
            measurements.append(region.measure(tracker.tracks))
        return measurements
