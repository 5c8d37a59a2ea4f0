"""The interface between a tracking method and `Tracker`, which adds ids, states, timeouts and 3D positions."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from stir_tracking.frames import Array, Frame, Size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.settings import TrackerSettings

MIN_DISPARITY, MAX_DISPARITY = 0.002, 0.35
"""The disparity search range of every method, as fractions of the image width."""


class StereoCorrespondences(NamedTuple):
    """Points across the image that a method tracks in both views, in the caller's pixels. Row order is stable."""

    left: Array
    """(n, 2). NaN if the point is not measured on this frame."""
    right: Array
    """(n, 2), the high-confidence match at any distance from the epipolar line. NaN without one."""
    is_continuous: Array
    """(n,), whether the row is the same tissue point as on the previous frame."""


@dataclass(frozen=True)
class Estimates:
    """A row per point, in the order they were added. Pixels are the caller's; disparity is `StereoCamera`'s."""

    pixels: Array
    variances: Array
    is_visible: Array
    disparities: Array
    """NaN until the point has had a depth."""
    disparity_variances: Array
    is_visible_3d: Array
    row_error: float = float("nan")
    correspondences: StereoCorrespondences | None = None
    positions: Array | None = None
    """(n, 3), metres. Rows that are not NaN replace the back-projection of the pixel and the disparity."""
    covariances: Array | None = None
    """(n, 3, 3), of `positions`."""
    wait_time: float = 0.0
    """Seconds from this frame to the end of the work on its window, less the time that `advance` has just taken."""


class HistoryEntry(NamedTuple):
    """A recent frame, in the representation that `TrackingMethod.advance` returned."""

    stamp: float
    elapsed: float
    frame_data: Any


class TrackingMethod(Protocol):
    device: str

    def start(self, size: Size, camera: StereoCamera | None) -> None:
        """Reset all state, and prepare for frames of `size`."""

    def recalibrate(self, camera: StereoCamera | None) -> None:
        """Keep the points in 2D, and discard their depth. The next call is `advance`."""

    def advance(self, frame: Frame, elapsed: float) -> Any:
        """Track the points to `frame`, `elapsed` seconds later. Return a compact copy of it for `HistoryEntry`."""

    def add_points(self, pixels: Array, history: Sequence[HistoryEntry]) -> None:
        """Add `pixels` (n, 2) on the first entry of `history`, and track them to the last, the current frame."""

    def keep_points(self, keep_mask: Array) -> None:
        """Remove the points where `keep_mask` is false."""

    def get_estimates(self) -> Estimates: ...


@runtime_checkable
class WindowedMethod(Protocol):
    """A method that may need up to `lookahead` later frames to produce the result for a frame."""

    lookahead: int

    def set_lookahead_frames(self, frame: Frame, ahead: Sequence[Frame] | None) -> None:
        """Called before `advance`, with the frames after `frame`. `ahead` is None for live video."""


@runtime_checkable
class SupportsAuxiliaryPoints(Protocol):
    """A method that can add points without changing the track of any other point."""

    def add_auxiliary(self, pixels: Array, history: Sequence[HistoryEntry]) -> None: ...


@runtime_checkable
class EpipolarGate(Protocol):
    """A method that rejects stereo matches by their distance from the epipolar line."""

    def set_misalignment(self, parameters: Array | None) -> None:
        """Shift the epipolar lines by `geometry.misalignment`. Disparities and row errors stay uncorrected."""


def create_method(settings: TrackerSettings) -> TrackingMethod:
    """Return the method that `settings` names. It is imported lazily, so that only its own libraries load."""
    is_tether = settings.tracker.lower() == "tether"
    factory_name = "tracking.tether.method:Tether" if is_tether else "baselines.loader:load_baseline"
    try:
        factory: Callable[[TrackerSettings], TrackingMethod] = pkgutil.resolve_name(f"stir_tracking.{factory_name}")
        return factory(settings)
    except ModuleNotFoundError as error:
        raise make_missing_module_error(settings.tracker, error) from error
