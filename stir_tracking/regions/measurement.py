"""Named measurements: the record that a region produces, and the distance between two tracked points."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.tracks import STATES, Tracks, encode_states

SURFACE = "surface"
IMAGE = "image"
MAX_NAME_LENGTH = 255


@dataclass(frozen=True, eq=False)
class RegionMeasurement:
    """One region on one frame. A missing value is NaN, and each `_sigma` is a standard deviation."""

    name: str
    stamp: float
    state: str
    """Applies to `area`, `perimeter` and the strains."""
    area_pixels: float
    area: float
    """Surface area in square metres."""
    area_sigma: float
    perimeter: float
    strain_major: float
    """The larger principal engineering strain, averaged over the region: 0.3 is 30% longer."""
    strain_minor: float
    space: str
    """The space of `perimeter` and the strains: `IMAGE`, in pixels, until 3D is available, and then `SURFACE`."""
    seen: float
    """The fraction of the region that is measured, in `space`."""
    perimeter_sigma: float
    strain_major_sigma: float
    strain_minor_sigma: float
    strain_since: float
    """The stamp at which the strains are 0."""
    image_state: str
    """Applies to the outline, and to the fields with `pixels` or `image` in their name."""
    area_pixels_sigma: float
    perimeter_pixels: float
    perimeter_pixels_sigma: float
    image_strain_major: float
    image_strain_minor: float
    image_strain_major_sigma: float
    image_strain_minor_sigma: float
    pixels: Array = field(repr=False)
    """(V, 2): the vertices of a mesh over the region. The first `outline_count` are the outline."""
    positions: Array = field(repr=False)
    """(V, 3): the same vertices in metres."""
    measured: Array = field(repr=False)
    """(V,): whether the control point nearest to a vertex is measured, in `space`. Other vertices are inferred."""
    triangles: Array = field(repr=False)
    """(F, 3): vertex indices, wound to face the camera."""
    local_strains: Array = field(repr=False)
    """(F, 2): the major and the minor strain of each triangle, in `space`."""
    outline_count: int = field(repr=False)

    @property
    def outline(self) -> Array:
        return self.pixels[: self.outline_count]


@dataclass(frozen=True)
class Distance:
    """One pair on one frame. A missing value is NaN, and each `_sigma` is a standard deviation."""

    name: str
    stamp: float
    state: str
    """The worse of the two points' states, in 3D if 3D is available."""
    distance_pixels: float
    distance: float
    """In metres."""
    distance_sigma: float
    distance_pixels_sigma: float
    image_state: str
    first: int
    second: int


@dataclass(frozen=True)
class Pair:
    """Two tracked points, by id."""

    name: str
    first: int
    second: int

    def __post_init__(self) -> None:
        check_names([self.name])
        if self.first == self.second:
            raise StirError(f"pair {self.name} names point {self.first} twice: specify two different points")

    def measure(self, tracks: Tracks) -> Distance | None:
        """Return the Euclidean distance between the points, or None if either is absent from `tracks`."""
        rows = tracks.rows_of(np.array([self.first, self.second]))
        if rows.min() < 0:
            return None
        image_state = STATES[encode_states(tracks.states[rows]).min()]
        state_3d = STATES[encode_states(tracks.states_3d[rows]).min()]
        is_stereo = tracks.stereo_fault or np.isfinite(tracks.positions).any()
        (pixel_offset,) = np.diff(tracks.pixels[rows], axis=0)
        (offset,) = np.diff(tracks.positions[rows], axis=0)
        distance = float(np.linalg.norm(offset))
        covariance = tracks.covariances[rows].sum(0)
        axial_variance = offset @ covariance @ offset / max(distance**2, 1e-30)
        # Noise perpendicular to `offset` also increases the distance, which matters if the points are close.
        lateral_variance = np.trace(covariance) ** 2 / (distance**2 + np.trace(covariance) + 1e-30)
        return Distance(
            name=self.name,
            stamp=tracks.stamp,
            state=state_3d if is_stereo else image_state,
            distance_pixels=float(np.hypot(*pixel_offset)),
            distance=distance,
            distance_sigma=float(np.sqrt(axial_variance + 0.75 * lateral_variance)),
            distance_pixels_sigma=float(np.sqrt(tracks.pixel_variances[rows].sum())),
            image_state=image_state,
            first=self.first,
            second=self.second,
        )


def check_names(names: Iterable[str]) -> None:
    """Raise `StirError` unless `names` are unique and can label table rows, curves and messages."""
    for name, count in Counter(names).items():
        if not isinstance(name, str) or not name.strip() or len(name) > MAX_NAME_LENGTH or _has_invalid_character(name):
            raise StirError(f"{name!r:.60} cannot be a name: use one line of 1 to {MAX_NAME_LENGTH} characters")
        if count > 1:
            raise StirError(f"name {name} is used {count} times: use unique names")


def _has_invalid_character(name: str) -> bool:
    """Detect control characters, and the surrogates that stand for the non-UTF-8 bytes of a file name."""
    return any(character < " " or "\ud800" <= character <= "\udfff" for character in name)
