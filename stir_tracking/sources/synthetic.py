"""A stereo scene with exact ground truth: breathing tissue, a drifting endoscope, and an occluding instrument."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array, Frame, Size
from stir_tracking.geometry.pinhole_camera import PinholeCamera
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.sources.scene_effects import SceneEffects

PERIOD = 8.0
"""The period of all motion, in seconds."""
TISSUE_DEPTH = 0.07  # metres
TISSUE_EXTENT = 0.13  # metres
TISSUE_TEXTURE_SIDE = 1536
INSTRUMENT_DEPTH = 0.055  # metres
INSTRUMENT_WIDTH = 0.008  # metres
INSTRUMENT_TEXTURE_SIZE = (1408, 128)
NODE_SPACING = 16  # pixels between traced rays; the others are interpolated
NOISE_LEVEL_COUNT = 5
TISSUE_COLOUR = (200, 104, 92)
FAT_COLOUR = (228, 184, 122)
VESSEL_COLOUR = (128, 34, 48)


class GroundTruth(NamedTuple):
    """The (N, 2) left pixels, (N, 3) positions in metres, and (N,) visibility in the left and right view."""

    pixels: Array
    positions: Array
    visible: Array
    visible_right: Array


def create_endoscope_camera(size: Size) -> StereoCamera:
    """Return a rectified stereo camera with a 5 mm baseline and unequal principal points, like a da Vinci's."""
    width, height = size
    focal_length = 0.8 * width
    cameras = []
    for centre_x, offset in ((0.48 * width, 0.0), (0.54 * width, -0.005)):
        projection = np.array(
            [[focal_length, 0, centre_x, focal_length * offset], [0, focal_length, height / 2, 0], [0, 0, 1, 0]]
        )
        cameras.append(PinholeCamera(projection[:, :3].copy(), np.zeros(5), np.eye(3), projection))
    return StereoCamera(cameras[0], cameras[1], size)


class SyntheticScene:
    """Renders the scene through `camera`, by default a rectified one. Times are in seconds.

    `spots` are (N, 2) material coordinates on the tissue, in metres from its centre.
    """

    def __init__(
        self,
        size: Size = (1280, 1024),
        seed: int = 0,
        instrument: bool = True,
        camera: StereoCamera | None = None,
        events: SceneEffects | None = None,
    ) -> None:
        self.size = size
        self.camera = camera or create_endoscope_camera(size)
        self._effects = events or SceneEffects()
        self._has_instrument = instrument
        self._seed = seed
        tissue_texture, self._instrument_texture = _generate_textures(seed)
        self._tissue_texture = self._effects.apply_to_texture(tissue_texture)
        self._noise = np.random.default_rng(seed).integers(0, NOISE_LEVEL_COUNT, (2 * size[1], size[0], 3), np.uint8)
        columns, rows = ((np.arange(-1, side // NODE_SPACING + 2) + 0.5) * NODE_SPACING - 0.5 for side in size)
        self._node_shape = (len(rows), len(columns))
        nodes = np.stack(np.meshgrid(columns, rows), -1).reshape(-1, 2)
        self._rays = [view.rays(view.rectify(nodes)) for view in (self.camera.left, self.camera.right)]

    def queries(self, count: int = 8) -> Array:
        """Return (count, 2) pixels on a golden-angle spiral around the image centre."""
        indices = np.arange(count)
        angles = 2.39996 * indices
        radii = 0.3 * np.sqrt((indices + 0.5) / count)
        return (0.5 + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])) * self.size

    def grid(self, side: int = 5, spacing: float = 0.005) -> Array:
        """Return the (side * side, 2) pixels at time 0 of a centred, row-major grid with `spacing` in metres."""
        offsets = spacing * (np.arange(side) - (side - 1) / 2)
        return self.truth(np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2), 0.0).pixels

    def frames(self, count: int, rate: float = 25.0) -> Iterator[Frame]:
        return (self.frame(index / rate) for index in range(count))

    def frame(self, time: float) -> Frame:
        return Frame(self.render(0, time), self.render(1, time), time)

    def spots(self, pixels: Array, time: float = 0.0) -> Array:
        """Return the material coordinates of the tissue at (N, 2) left pixels."""
        return self._trace_rays(self.camera.left.rays(self.camera.left.rectify(pixels)), 0.0, time)

    def truth(self, spots: Array, time: float) -> GroundTruth:
        """Return the ground truth of the material coordinates `spots` at `time`."""
        positions = self._compute_positions(spots, time)
        projections = self.camera.project(positions)
        visibility = []
        for camera_index, pixels in enumerate(projections):
            rays = (positions - (camera_index * self.camera.baseline, 0, 0)) / positions[:, 2:]
            coordinates = self._intersect_instrument(rays, camera_index, time)[None].astype(np.float32)
            alpha = cv2.remap(self._instrument_texture, coordinates, None, cv2.INTER_LINEAR)[0, :, 3]  # type: ignore[call-overload]
            is_occluded = (alpha > 127) & self._has_instrument
            is_in_view = ((pixels >= -0.5) & (pixels <= np.array(self.size) - 0.5)).all(1)
            visibility.append(is_in_view & ~is_occluded)
        return GroundTruth(projections[0], positions, *visibility)

    def render(self, eye: int, time: float) -> Array:
        """Return the RGB uint8 image of the left camera (`eye` 0) or the right camera (`eye` 1)."""
        material_points = self._trace_rays(self._rays[eye], eye * self.camera.baseline, time)
        tissue_coordinates = (material_points / TISSUE_EXTENT + 0.5) * TISSUE_TEXTURE_SIDE
        image = self._render_texture(self._tissue_texture, tissue_coordinates, cv2.BORDER_REFLECT)
        if aged_weight := self._effects.ageing * self._effects.compute_progress(time):
            aged_image = self._render_texture(
                _generate_textures(self._seed + 1000)[0], tissue_coordinates, cv2.BORDER_REFLECT
            )
            image = cv2.addWeighted(image, 1 - aged_weight, aged_image, 0.8 * aged_weight, 0)
        if self._has_instrument:
            instrument_coordinates = self._intersect_instrument(self._rays[eye], eye, time)
            instrument = self._render_texture(self._instrument_texture, instrument_coordinates, cv2.BORDER_CONSTANT)
            instrument_mask = cv2.compare(cv2.extractChannel(instrument, 3), np.array([127.0]), cv2.CMP_GT)
            cv2.copyTo(cv2.cvtColor(instrument, cv2.COLOR_RGBA2RGB), instrument_mask, image)
        image = self._effects.apply_to_image(image, time, eye)
        first_row = np.random.default_rng([eye, round(abs(time) * 1e6)]).integers(self.size[1])
        return cv2.add(image, self._noise[first_row : first_row + self.size[1]])

    def _compute_positions(self, material_points: Array, time: float) -> Array:
        """Return the (N, 3) positions of (N, 2) material coordinates."""
        a, b = material_points.T
        phase = 2 * np.pi * time / PERIOD
        respiration = np.sin(2 * phase)
        heartbeat = np.sin(9 * phase)
        roll = 0.08 * np.sin(phase)
        x = a - roll * b + 0.006 * np.sin(phase) + 0.0012 * respiration * np.sin(55 * b + 1)
        y = b + roll * a + 0.003 * respiration + 0.0004 * heartbeat * np.cos(45 * a)
        height = 0.004 * np.sin(60 * a + 0.5) * np.cos(50 * b) + 0.1 * b
        warp, translation, zoom = self._effects.compute_view_transform(time)
        depth = TISSUE_DEPTH / zoom + height + 0.004 * respiration * np.cos(20 * a)
        return np.column_stack([np.column_stack([x, y]) @ warp + translation, depth])

    def _trace_rays(self, rays: Array, origin_x: float, time: float) -> Array:
        """Return the material coordinates where (N, 3) rays from (origin_x, 0, 0) intersect the tissue."""
        warp, translation, zoom = self._effects.compute_view_transform(time)
        inverse_warp = np.linalg.inv(warp)
        material_points = (rays[:, :2] * TISSUE_DEPTH / zoom - translation) @ inverse_warp
        for _ in range(8):  # the surface's slope is small enough for a fixed-point iteration to converge
            positions = self._compute_positions(material_points, time)
            residuals = rays[:, :2] * positions[:, 2:] + (origin_x, 0) - positions[:, :2]
            material_points = material_points + residuals @ inverse_warp
        return material_points

    def _intersect_instrument(self, rays: Array, camera_index: int, time: float) -> Array:
        """Return the instrument's texture coordinates for rays. It enters from the right, and crosses the centre."""
        phase = 2 * np.pi * time / PERIOD
        tip = np.array([0.014 + 0.03 * np.cos(phase), -0.011 * np.sin(phase)])
        if self._effects.has_probe:
            (centre,) = self._compute_positions(np.zeros((1, 2)), time)
            distance = 0.04 * (1 - self._effects.compute_progress(time))
            tip = centre[:2] * INSTRUMENT_DEPTH / centre[2] + (distance - INSTRUMENT_WIDTH / 2, -0.001)
        x, y = (rays[:, :2] * INSTRUMENT_DEPTH + (camera_index * self.camera.baseline, 0) - tip).T
        cos, sin = np.cos(0.3), np.sin(0.3)
        pixels_per_metre = INSTRUMENT_TEXTURE_SIZE[1] / INSTRUMENT_WIDTH
        return np.column_stack([cos * x + sin * y, cos * y - sin * x + INSTRUMENT_WIDTH / 2]) * pixels_per_metre

    def _render_texture(self, texture: Array, node_coordinates: Array, border_mode: int) -> Array:
        """Return an image of `texture`, from the texture coordinates at each traced ray."""
        coarse_map = node_coordinates.reshape(*self._node_shape, 2).astype(np.float32)
        dense_map = cv2.resize(coarse_map, None, fx=NODE_SPACING, fy=NODE_SPACING)[NODE_SPACING:, NODE_SPACING:]
        dense_map = dense_map[: self.size[1], : self.size[0]]
        return cv2.remap(texture, dense_map, None, cv2.INTER_LINEAR, borderMode=border_mode)  # type: ignore[call-overload]


def generate_tissue_texture(rng: np.random.Generator, side: int) -> Array:
    """Return a (side, side, 3) RGB uint8 texture of tissue, with fat, vessels, fine detail and specular highlights."""

    def generate_noise(*resolutions: int) -> Array:
        octaves = [
            cv2.resize(rng.standard_normal((n, n), np.float32), (side, side), interpolation=cv2.INTER_CUBIC) * n**-0.6
            for n in resolutions
        ]
        total = np.sum(octaves, 0)
        return total / total.std()

    channels = np.array(TISSUE_COLOUR, np.float32)[:, None, None]
    layers = [
        (FAT_COLOUR, 0.7 * np.clip(1.5 * generate_noise(7, 20, 70) - 1, 0, 1)),
        (VESSEL_COLOUR, 0.6 * np.exp(-((generate_noise(8, 17) / 0.05) ** 2))),
        (VESSEL_COLOUR, 0.4 * np.exp(-((generate_noise(22, 50) / 0.09) ** 2)) * np.clip(generate_noise(9), 0, 1)),
    ]
    for colour, opacity in layers:
        channels = channels + opacity * (np.array(colour, np.float32)[:, None, None] - channels)
    channels *= np.exp(0.11 * generate_noise(12, 40, 100, 220, 440))
    channels += 255 * np.clip(generate_noise(60, 170) - 2.7, 0, 0.5)
    return cv2.merge(list(channels.clip(0, 255).astype(np.uint8)))


def _generate_instrument_texture(rng: np.random.Generator, length: int, width: int) -> Array:
    """Return a (width, length, 4) RGBA uint8 texture of a dark shaft, with a rounded steel tip on the left."""
    axial, lateral = np.meshgrid(np.arange(length) / width * 2, np.linspace(-1.05, 1.05, width))
    edge_distance = 1 - np.hypot(np.minimum(axial - 1.1, 0), lateral)
    noise = rng.standard_normal((width // 6, length // 12))
    scratches = cv2.resize(noise, (length, width), interpolation=cv2.INTER_CUBIC)
    is_steel = axial < 4.5
    albedo = np.where(is_steel, 150 + 30 * np.sign(np.sin(4 * axial)), 62)
    grey = albedo * (0.45 + 0.55 * edge_distance.clip(0) ** 0.5)
    grey += np.where(is_steel, 14, 6) * scratches + 70 * np.exp(-(((lateral + 0.35) / 0.1) ** 2))
    return np.dstack([grey * 0.95, grey, grey * 1.08, edge_distance * width * 128]).clip(0, 255).astype(np.uint8)


@lru_cache(maxsize=4)
def _generate_textures(seed: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(seed)
    return generate_tissue_texture(rng, TISSUE_TEXTURE_SIDE), _generate_instrument_texture(
        rng, *INSTRUMENT_TEXTURE_SIZE
    )
