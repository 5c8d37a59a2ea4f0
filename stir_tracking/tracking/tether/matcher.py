"""Template matching in an encoded image. The `cpu` and `gpu` packages implement the abstract methods.

Positions are (x, y) in pixels of the working image: the input, resized to `compute_working_size`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cv2
import numpy as np

from stir_tracking.frames import Array, Size
from stir_tracking.tracking.tether.arrays import (
    DeviceArray,
    compute_norms,
    get_namespace,
    select_vectors,
    to_device,
    to_numpy,
)
from stir_tracking.tracking.tether.background_task import BackgroundTask
from stir_tracking.tracking.tether.network import (
    BLOCK_SIZE,
    HEAD_OUTPUT_SIZE,
    READ_MARGIN,
    SIDE_MULTIPLE,
    STRIDES,
    compute_colour_features,
    decode_offsets,
)

MATCH_CONFIDENCE = 0.5
# Box filters on the half-size image.
COLOUR_BLUR_SIDE = 3
TEXTURE_BLUR_SIDE = 5
MIN_CONTRAST = 3  # levels of 255 between neighbouring blocks, summed over the channels
CONVERGED_STEP = 1.0  # pixels; a match that moved less needs no further iteration
SHRINKAGE_RANGE = 0.4  # pixels
MAX_SMALL_OFFSET_GAIN = 1.5
CALIBRATION_OFFSET = 0.3
CALIBRATION_POINT_COUNT = 64
CALIBRATION_SIDE = 192
PRECISE_STEP = 0.3  # likewise, where a single match must be precise
INTERIOR_MARGIN = 20.0
EDGE_TOLERANCE = 0.5  # keeps noise from pushing a point on the outermost pixel out of the image
TRIAL_SIZE = (2 * SIDE_MULTIPLE, 2 * SIDE_MULTIPLE)  # the smallest working size
_NO_MATCH = [0.0, 0.0, 4.0, -50.0] + [0.0] * (HEAD_OUTPUT_SIZE - 4)  # the head's output for an inactive row


class Templates(NamedTuple):
    """A selection from a template table (slots, types, ...). `indices` count over its first two axes, flattened."""

    table: DeviceArray
    indices: DeviceArray


class Matches(NamedTuple):
    positions: DeviceArray
    variances: DeviceArray
    confidences: DeviceArray
    """The probability that the template is visible there. Zero outside the image, without texture, and if inactive."""
    last_offsets: DeviceArray
    """The matcher's uncorrected step in the final iteration."""


RowFunction = Callable[[Templates, DeviceArray], DeviceArray]
"""Maps templates and their positions to one output row each."""


class FeaturePyramid(ABC):
    """One camera's image at the working size, and its feature maps."""

    image: DeviceArray
    """RGB uint8, (H, W, 3)."""

    def __init__(self, matcher: "Matcher", size: Size) -> None:
        reference = matcher.reference
        self.matcher = matcher
        self.size = size
        self.width = max(size)
        self.cell_centres = to_device(reference, compute_cell_centres(size))
        self._xp = get_namespace(reference)
        self.last_pixel = to_device(reference, np.array(size) - 1.0)
        self._min_position = to_device(reference, [-READ_MARGIN] * 2)
        self._max_position = self.last_pixel + READ_MARGIN
        self._no_match = to_device(reference, _NO_MATCH)
        cross = np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
        self._interior_offsets = to_device(reference, INTERIOR_MARGIN * cross[:, None])

    @abstractmethod
    def create_snapshot(self) -> "FeaturePyramid":
        """Return a copy for matching, which encoding the next image does not change."""

    @abstractmethod
    def sample_templates(self, table: DeviceArray, positions: DeviceArray, write_mask: DeviceArray) -> None:
        """Overwrite the templates in `write_mask` (slots, types) with the features at `positions` (slots, 2)."""

    @abstractmethod
    def get_coarse_features(self) -> DeviceArray:
        """Return the coarsest map as unit vectors (cells, channels), in the order of `cell_centres`."""

    @abstractmethod
    def compute_similarity(self, templates: Templates) -> DeviceArray:
        """Return the cosine similarity (templates, cells) of each template's centre to the coarse features."""

    @abstractmethod
    def apply_masked(
        self,
        active_mask: DeviceArray,
        function: RowFunction,
        templates: Templates,
        positions: DeviceArray,
        default: DeviceArray,
    ) -> DeviceArray:
        """Return `function` of the active rows, and `default` elsewhere. A CPU skips those; a GPU discards them."""

    @abstractmethod
    def _run_head(self, templates: Templates, positions: DeviceArray) -> DeviceArray:
        """Return `MatchHead`'s output for each template against the search window around its position."""

    @abstractmethod
    def blend_templates(self, table: DeviceArray, target_type: int, source_type: int, rates: DeviceArray) -> None:
        """Move each slot's `target_type` template towards its `source_type` template, by the fraction in `rates`."""

    @abstractmethod
    def _sample_smoothed(self, coordinates: DeviceArray) -> DeviceArray:
        """Return bilinear samples (..., 3) of `_smoothed` at `coordinates` (..., 2), clamped to its edge."""

    def set_image(self, image: DeviceArray, smoothed: DeviceArray, blurred: DeviceArray) -> None:
        """Store the encoded `image`, and its half-size versions for colour and for the texture mask."""
        xp = self._xp
        step = BLOCK_SIZE // 2
        blocks = blurred[step // 2 :: step, step // 2 :: step] * 1.0
        grey = blocks[..., 0] + blocks[..., 1] + blocks[..., 2]
        rows, columns = grey.shape
        neighbours = xp.stack([grey[y : rows - 2 + y, x : columns - 2 + x] for y in range(3) for x in range(3)])
        self.image = image
        self._smoothed = smoothed
        self._texture_mask = xp.amax(neighbours, 0) - xp.amin(neighbours, 0) > MIN_CONTRAST

    def is_textured(self, positions: DeviceArray) -> DeviceArray:
        """Return whether each position is inside the image and has contrast to match."""
        overshoot = abs(2 * positions - self.last_pixel) - self.last_pixel
        is_inside = (overshoot[..., 0] <= 1 + 2 * EDGE_TOLERANCE) & (overshoot[..., 1] <= 1 + 2 * EDGE_TOLERANCE)
        return is_inside & self._sample_nearest(self._texture_mask, (positions + 0.5) / BLOCK_SIZE - 1)

    def is_interior(self, positions: DeviceArray) -> DeviceArray:
        """Return whether each position is clear of the image edge and the circular mask, which match in any scene."""
        return self.is_textured(positions + self._interior_offsets).all(0)

    def sample_colours(self, positions: DeviceArray) -> DeviceArray:
        """Return `compute_colour_features` (..., 3) of the smoothed image at `positions` (..., 2)."""
        return compute_colour_features(self._sample_smoothed((positions + 0.5) / 2 - 0.5))

    def clamp_positions(self, positions: DeviceArray) -> DeviceArray:
        """Return the nearest positions whose search windows lie within the padded maps."""
        # Unlike `clip`, these turn NaN into a limit. The kernels check no index.
        return self._xp.fmin(self._xp.fmax(positions, self._min_position), self._max_position)

    def run_head(
        self, templates: Templates, starts: DeviceArray, active_mask: DeviceArray, default: DeviceArray = None
    ) -> DeviceArray:
        """Return `MatchHead`'s output for clamped `starts` (N, 2). Inactive rows get `default`, or no match."""
        default = self._no_match + 0 * starts[:, :1] if default is None else default
        return self.apply_masked(active_mask, self._run_head, templates, starts, default)

    def correct_shrinkage(self, offsets: DeviceArray) -> DeviceArray:
        """Return the matcher's `offsets` (..., 2) without their bias towards zero.

        A network that is trained on video learns that a start within a pixel is probably right, and shortens such
        offsets. That steadies a track, but it biases a disparity, a strain or a distance.
        """
        gains = self.matcher.small_offset_gain * self._xp.exp(-compute_norms(offsets) / SHRINKAGE_RANGE)
        return offsets * (1 + gains[..., None])

    def match_templates(
        self,
        templates: Templates,
        guesses: DeviceArray,
        active_mask: DeviceArray,
        max_iterations: int = 2,
        tolerance: float = CONVERGED_STEP,
    ) -> Matches:
        """Refine `guesses` (..., 2), each against its template, until a step is shorter than `tolerance` pixels."""
        xp = self._xp
        shape = active_mask.shape
        templates = Templates(templates.table, templates.indices.reshape(-1))
        positions = guesses.reshape(-1, 2)
        active_mask = active_mask.reshape(-1)
        outputs = None
        for _ in range(max_iterations):
            starts = self.clamp_positions(positions)
            outputs = self.run_head(templates, starts, active_mask, outputs)
            offsets = decode_offsets(outputs)
            positions = select_vectors(active_mask, starts + self.correct_shrinkage(offsets), positions)
            active_mask = active_mask & (compute_norms(offsets) > tolerance)
        assert outputs is not None
        confidences = self.is_textured(positions) / (1 + xp.exp(-outputs[:, 3]))
        variances = xp.exp(2 * outputs[:, 2].clip(-4, 4))
        vectors = positions.reshape(*shape, 2), offsets.reshape(*shape, 2)
        return Matches(vectors[0], variances.reshape(shape), confidences.reshape(shape), vectors[1])

    def search_templates(self, templates: Templates, active_mask: DeviceArray, default: DeviceArray) -> DeviceArray:
        """Return the centre of the most similar coarse cell for each active template, and `default` for the others."""

        def find_best_cells(templates: Templates, _: DeviceArray) -> DeviceArray:
            return self.cell_centres[self.compute_similarity(templates).argmax(1)]

        return self.apply_masked(active_mask, find_best_cells, templates, default, default)

    def _sample_nearest(self, grid: DeviceArray, coordinates: DeviceArray) -> DeviceArray:
        xp = self._xp
        x, y = (xp.asarray(coordinates[..., axis].clip(0, grid.shape[1 - axis] - 1), dtype=xp.int64) for axis in (0, 1))
        return grid[y, x]


class Matcher(ABC):
    """The matching network, prepared for one device."""

    reference: DeviceArray
    """An empty array on that device, for `to_device`."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "tether")
        self.small_offset_gain = 0.0

    def warm_up(self) -> None:
        """Run each kernel once, so that compilation neither stalls nor fails in the middle of a stream.

        Also measure by how much these weights shorten a small offset, for `correct_shrinkage`.
        """
        (pyramid,) = self.create_pyramids((CALIBRATION_SIDE, CALIBRATION_SIDE), 1)
        self.encode_images([pyramid], [create_calibration_image().astype(np.uint8)])
        rng = np.random.default_rng(0)
        positions = rng.uniform(0.2, 0.8, (CALIBRATION_POINT_COUNT, 2)) * CALIBRATION_SIDE
        templates = self.extract_templates(pyramid, to_device(self.reference, positions))
        directions = rng.choice([-1.0, 1.0], len(positions))
        starts = to_device(self.reference, positions - np.outer(directions, [CALIBRATION_OFFSET, 0]))
        matches = pyramid.match_templates(templates, starts, templates.indices >= 0, 1)
        pyramid.sample_colours(starts)
        pyramid.blend_templates(templates.table, 0, 0, starts[:, 0] * 0)
        response = np.median(to_numpy(matches.last_offsets)[:, 0] * directions) / CALIBRATION_OFFSET
        # A full inversion would amplify more noise than it removes bias.
        self.small_offset_gain = float(np.clip(1 / max(response, 0.1) - 1, 0, MAX_SMALL_OFFSET_GAIN))

    def extract_templates(self, pyramid: FeaturePyramid, positions: DeviceArray) -> Templates:
        """Return the templates at `positions` (N, 2), in a new table."""
        indices = to_device(self.reference, np.arange(len(positions)))
        table = self.create_template_table(len(positions), 1)
        pyramid.sample_templates(table, positions, (indices >= 0)[:, None])
        return Templates(table, indices)

    def schedule_task(self, task: BackgroundTask[Any], is_stereo: bool) -> None:
        task.submit_remaining_steps()

    @abstractmethod
    def create_pyramids(self, size: Size, count: int) -> Sequence[FeaturePyramid]: ...

    @abstractmethod
    def encode_images(self, pyramids: Sequence[FeaturePyramid], images: Sequence[DeviceArray]) -> None:
        """Fill the first `len(images)` pyramids. The images are RGB of any size, on the host or on the device."""

    @abstractmethod
    def run_module(self, name: str, *inputs: DeviceArray) -> Sequence[DeviceArray]:
        """Run one of `TetherNetwork.POINT_MODULES`."""

    @abstractmethod
    def create_template_table(self, slot_count: int, type_count: int) -> DeviceArray: ...

    @abstractmethod
    def compute_dot_products(self, first: DeviceArray, second: DeviceArray) -> Array:
        """Return the products (M, N) of coarse features (M, channels) and (N, channels), on the host."""


def create_calibration_image() -> Array:
    """Return RGB noise at every scale, from 0 to 255, with contrast that rises from left to right."""
    rng = np.random.default_rng(0)
    size = CALIBRATION_SIDE, CALIBRATION_SIDE
    noise = np.sum([cv2.resize(rng.normal(size=(side, side, 3)), size) for side in (6, 12, 24, 48, 96)], 0)
    noise = 0.2 * noise + noise.mean(2, keepdims=True)
    return ((160, 90, 80) * np.exp(noise * np.linspace(0.02, 0.6, CALIBRATION_SIDE)[:, None])).clip(0, 255)


def downscale_image(image: Array, size: Size) -> Array:
    """Return a copy at `size`. Bilinear steps of at most 2x skip no pixel, and are much faster than area averaging."""
    while True:
        step_size = max(image.shape[1] // 2, size[0]), max(image.shape[0] // 2, size[1])
        image = cv2.resize(image, step_size)
        if step_size == size:
            return image


def compute_working_size(size: Size, longer_side: int) -> Size:
    """Scale `size` to `longer_side`, and round each side to one that the encoder accepts."""
    width, height = (max(2, round(side * longer_side / max(size) / SIDE_MULTIPLE)) * SIDE_MULTIPLE for side in size)
    return width, height


def compute_cell_centres(size: Size) -> Array:
    """Return the positions (cells, 2) of the coarsest map's cells, row by row."""
    x, y = (np.arange(side // STRIDES[-1]) for side in size)
    return (np.stack(np.meshgrid(x, y), -1).reshape(-1, 2) + 0.5) * STRIDES[-1] - 0.5
