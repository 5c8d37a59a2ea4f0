"""The common interface to every tracking method: ids, states, timeouts, epochs and 3D positions."""

import secrets
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from stir_tracking.auxiliary_points import NO_ID, AuxiliaryOwners, register_host, split_tracks
from stir_tracking.errors import EpochWarning, StereoWarning, StirError
from stir_tracking.frames import Array, Frame, Size, describe_discontinuity, describe_invalid_pixel, parse_pixels
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.settings import TrackerSettings
from stir_tracking.tracking.frame_history import STAMP_TOLERANCE, FrameHistory
from stir_tracking.tracking.method import (
    EpipolarGate,
    Estimates,
    HistoryEntry,
    SupportsAuxiliaryPoints,
    WindowedMethod,
    create_method,
)
from stir_tracking.tracking.point_table import PointTable
from stir_tracking.tracking.stereo_validation.faults import LEFT_FROZEN, StereoFault, WarningThrottle
from stir_tracking.tracking.stereo_validation.freeze_detection import DuplicateFrameDetector, FreezeDetector
from stir_tracking.tracking.stereo_validation.validator import StereoValidator
from stir_tracking.tracks import Tracks

DEFAULT_FRAME_PERIOD = 0.04  # seconds


class Tracker:
    """Tracks points through frames in 2D and, with a camera, in 3D.

    Pass a `TrackerSettings` as `settings`, or its fields as keywords. A call that raises `StirError` changes nothing.
    """

    def __init__(
        self,
        name: str | None = None,
        camera: StereoCamera | None = None,
        *,
        settings: TrackerSettings | None = None,
        **keywords: Any,
    ) -> None:
        if name is not None and keywords.setdefault("tracker", name) != name:
            raise StirError(f"`name` is {name!r} but `tracker` is {keywords['tracker']!r}: pass only one of them")
        if settings is not None and (keywords or not isinstance(settings, TrackerSettings)):
            raise StirError("pass either a TrackerSettings as `settings`, or its fields as keywords")
        self.settings = settings or TrackerSettings.from_keywords(keywords, other_names=["camera"])
        _check_camera(camera)
        self._method = create_method(self.settings)
        self._windowed_method = (
            self._method if isinstance(self._method, WindowedMethod) and self._method.lookahead else None
        )
        self._epipolar_gate = self._method if isinstance(self._method, EpipolarGate) else None
        self._camera = camera
        self._point_table = PointTable()
        self.reset()

    @property
    def device(self) -> str:
        """The device in use, with "auto" resolved."""
        return self._method.device

    @property
    def lookahead(self) -> int:
        """The number of later frames that a windowed method may need. 0 for other methods."""
        return self._windowed_method.lookahead if self._windowed_method else 0

    @property
    def wait(self) -> float:
        """Seconds that the last result would have taken on live video, beyond the duration of `update`."""
        return self._wait_time

    @property
    def tracks(self) -> Tracks:
        """The points on the last frame, including later calls to `add` and `remove`."""
        return self._caller_tracks

    @property
    def camera(self) -> StereoCamera | None:
        return self._camera

    @camera.setter
    def camera(self, camera: StereoCamera | None) -> None:
        _check_camera(camera)
        if camera != self._camera:
            self._camera = camera
            self._start_new_epoch("the calibration changed", stacklevel=3)

    def recalibrate(self, camera: StereoCamera | None) -> None:
        """Change the calibration within the current epoch. The points remain, and their depth is measured again."""
        _check_camera(camera)
        if camera == self._camera or not self._history:
            self._camera = camera
            return
        if camera is not None:
            camera.check_size(self._size)
        self._point_table.clear_depths()
        self._camera = camera
        self._should_reset_depths = True
        self._reset_validator()

    def reset(self) -> None:
        """Start a new epoch, with no points and no frames."""
        self._epoch = secrets.randbits(63) or 1
        self._size: Size = (0, 0)
        self._history = FrameHistory()
        self._warning_throttle = WarningThrottle()
        self._point_table.clear()
        self._freeze_detector = FreezeDetector()
        self._last_change_stamp = -np.inf
        self._duplicates = DuplicateFrameDetector()
        self._validator: StereoValidator | None = None
        self._should_reset_depths = False  # the method must discard its depths before the next frame
        self._wait_time = 0.0
        self._tracks = Tracks.empty(self._epoch)
        self._caller_tracks = self.auxiliary_tracks = self._tracks
        self._auxiliary_owners = AuxiliaryOwners()
        self.left_image: Array | None = None
        register_host(self._epoch, self)

    def update(self, frame: Frame | Array, ahead: Sequence[Frame] | None = None) -> Tracks:
        """Track the points to `frame`. An array is a left image, `DEFAULT_FRAME_PERIOD` after the previous frame.

        For a recording, `ahead` passes a windowed method the next `lookahead` frames, or as many as remain.
        """
        frame = self._validate_frame(frame, ahead or ())
        self._prepare_method(frame)
        if len(self.auxiliary_tracks):
            self.remove_auxiliary(self._auxiliary_owners.pop_orphans(self.auxiliary_tracks.ids))
        self.left_image = frame.left
        if self._windowed_method:
            self._windowed_method.set_lookahead_frames(frame, ahead)
        elapsed = self._history.compute_elapsed(frame.stamp)
        self._freeze_detector.update(frame.left, frame.stamp)
        self._duplicates.update(frame.left, bool(self._freeze_detector.difference), frame.stamp)
        is_right_usable = self._validator and self._validator.check_images(frame, self._freeze_detector)
        if not is_right_usable and frame.right is not None:
            frame = replace(frame, right=None)
        frame_data = self._method.advance(frame, elapsed)
        self._history.append(HistoryEntry(frame.stamp, elapsed, frame_data), self.settings.history)
        estimates = self._method.get_estimates()
        if self._duplicates.duration == 0 and 0 < self._duplicates.interval < np.inf:
            self._point_table.speeds[:] = (
                np.hypot(*(estimates.pixels - self._tracks.pixels).T) / self._duplicates.interval
            )
        if self._validator:
            self._validate_stereo(self._validator, frame, estimates, elapsed)
        if not (self._fault and self._fault.cause == LEFT_FROZEN):
            self._last_change_stamp = self._freeze_detector.live_at
        self._update_tracks(estimates)
        self._wait_time = estimates.wait_time
        if self._fault and self._warning_throttle.should_warn(self._fault, frame.stamp):
            warnings.warn(self._fault.message, StereoWarning, 2)
        return self.tracks

    def add(self, pixels: ArrayLike, stamp: float | None = None) -> list[int]:
        """Add `pixels` (n, 2) on the last frame, or on the recent frame at `stamp`, and return their ids."""
        points = parse_pixels(pixels)
        if not len(points):
            return []
        if reason := next(filter(None, self.refusals(points, stamp)), None):
            raise StirError(reason)
        entries = self._history.get_entries_since(stamp)
        if (excess_count := len(self._point_table) + len(points) - self.settings.max_points) > 0:
            self.remove_auxiliary(self.auxiliary_tracks.ids[-excess_count:])
        self._method.add_points(points, entries)
        ids = self._point_table.add_points(len(points), entries[0].stamp)
        self._update_tracks(self._method.get_estimates())
        return ids

    def refusals(self, pixels: ArrayLike, stamp: float | None = None) -> list[str]:
        """Return, per point, why `add` would reject it, or an empty string."""
        points = parse_pixels(pixels)
        try:
            self._history.get_entries_since(stamp)
        except StirError as error:
            return [str(error)] * len(points)
        reasons = []
        max_points = self.settings.max_points
        free_count = max_points - len(self.tracks)
        for u, v in points.tolist():
            reason = describe_invalid_pixel(u, v, self._size)
            if not reason and (free_count := free_count - 1) < 0:
                reason = f"at most {max_points} points can be tracked: remove some, or increase `max_points`"
            reasons.append(reason)
        return reasons

    def remove(self, ids: Iterable[int]) -> None:
        if len(removed_ids := np.array(list(ids))):
            self._method.keep_points(self._point_table.remove_points(removed_ids))
            self._update_tracks(self._method.get_estimates())

    def add_auxiliary(self, owner: object, pixels: Array, stamp: float | None = None) -> Array:
        """Implements `PointHost`."""
        ids = np.full(len(pixels), NO_ID)
        is_valid = np.array([not reason for reason in self.refusals(pixels, stamp)], bool)
        accepted_indices = np.flatnonzero(is_valid)[: self.settings.max_points - len(self._point_table)]
        if len(accepted_indices) and isinstance(self._method, SupportsAuxiliaryPoints):
            entries = self._history.get_entries_since(stamp)
            self._method.add_auxiliary(pixels[accepted_indices], entries)
            ids[accepted_indices] = self._point_table.add_points(
                len(accepted_indices), entries[0].stamp, is_auxiliary=True
            )
            self._auxiliary_owners.register(owner, ids[accepted_indices].tolist())
            self._update_tracks(self._method.get_estimates())
        return ids

    def remove_auxiliary(self, ids: Array) -> None:
        """Implements `PointHost`."""
        self.remove(np.intersect1d(ids, self.auxiliary_tracks.ids))

    @property
    def _fault(self) -> StereoFault | None:
        return self._validator.fault if self._validator else None

    def _validate_frame(self, frame: Frame | Array, ahead: Sequence[Frame]) -> Frame:
        if isinstance(frame, np.ndarray):
            frame = Frame(frame, stamp=self._history.latest_stamp + DEFAULT_FRAME_PERIOD if self._history else 0.0)
        for item in (frame, *ahead):
            if not isinstance(item, Frame):
                raise StirError(f"update received a {type(item).__name__}: pass Frame(left, right, stamp=seconds)")
        if self._camera is not None:
            self._camera.check_size(frame.size)
        return frame

    def _prepare_method(self, frame: Frame) -> None:
        if self._history:
            elapsed = frame.stamp - self._history.latest_stamp
            if discontinuity := describe_discontinuity(elapsed, self._size, frame.size):
                self._start_new_epoch(discontinuity, stacklevel=4)
        if not self._history:
            self._size = frame.size
            self._method.start(frame.size, self._camera)
            self._reset_validator()
        elif self._should_reset_depths:
            self._method.recalibrate(self._camera)
        self._should_reset_depths = False

    def _start_new_epoch(self, cause: str, stacklevel: int) -> None:
        count = len(self.tracks)
        self.reset()
        if count:
            points = "1 point" if count == 1 else f"{count} points"
            warnings.warn(
                f"{cause}, so a new epoch begins and drops {points}: add them again", EpochWarning, stacklevel
            )

    def _reset_validator(self) -> None:
        is_trusted = self.settings.eye_order == "trusted"
        self._validator = None if self._camera is None else StereoValidator(self._camera, self._size, is_trusted)

    def _validate_stereo(self, validator: StereoValidator, frame: Frame, estimates: Estimates, elapsed: float) -> None:
        previous_fault = validator.fault
        validator.validate_frame(frame, estimates.correspondences)
        fault = validator.fault
        # A method without correspondences tracks each view from its first stereo match, which the fault invalidated.
        self._should_reset_depths = bool(
            previous_fault and not fault and estimates.correspondences is None and len(self._point_table)
        )
        if self._epipolar_gate:
            self._epipolar_gate.set_misalignment(validator.misalignment)
        if fault:
            self._point_table.hold_depths(fault.invalid_since)
        self._point_table.grow_held_uncertainty(elapsed)

    def _update_tracks(self, estimates: Estimates) -> None:
        stamp = self._history.latest_stamp
        fault = self._fault
        duplicates = self._duplicates
        frozen_after = self.settings.frozen_after
        is_frozen = stamp - self._last_change_stamp > frozen_after + STAMP_TOLERANCE or duplicates.has_timed_out(
            frozen_after
        )
        is_visible = estimates.is_visible
        if duplicates.is_stalled:
            # The tissue has probably kept moving, at each point's last speed.
            drifts = np.nan_to_num(self._point_table.speeds) * duplicates.duration
            has_drifted = duplicates.find_drifted(drifts, self._size[0], frozen_after)
            is_visible = is_visible & ~has_drifted
            estimates = replace(estimates, variances=estimates.variances + drifts**2)
        is_visible_3d = is_visible & estimates.is_visible_3d & (not (fault or self._should_reset_depths))
        is_measured = np.column_stack([is_visible, is_visible_3d]) & (not is_frozen)
        self._point_table.record_measurements(is_measured, self._freeze_detector.changed_at)
        positions, covariances = self._compute_positions(estimates)
        self._tracks = Tracks(
            stamp=stamp,
            epoch=self._epoch,
            image_size=self._size,
            pixels=estimates.pixels,
            pixel_variances=estimates.variances,
            positions=positions,
            covariances=covariances,
            row_error=estimates.row_error,
            frozen=is_frozen,
            stereo_fault=fault.message if fault else "",
            false_since=np.nan if fault is None or fault.invalid_since is None else fault.invalid_since,
            **self._point_table.build_track_fields(stamp, self.settings.timeout),
        )
        self._caller_tracks, self.auxiliary_tracks = split_tracks(self._tracks)

    def _compute_positions(self, estimates: Estimates) -> tuple[Array, Array]:
        """Return positions (n, 3) in metres, and their covariances (n, 3, 3)."""
        if self._camera is None or self._validator is None:
            return np.full((len(self._point_table), 3), np.nan), np.full((len(self._point_table), 3, 3), np.nan)
        added_variance = self._validator.compute_disparity_variance(
            self._point_table.speeds if self._validator.skew else None
        )
        corrected = self._validator.correct_disparities(estimates.pixels, estimates.disparities)
        disparities, variances = self._point_table.update_disparities(
            corrected, estimates.disparity_variances + added_variance
        )
        direction_variance = self._validator.direction_variance
        positions = self._camera.back_project(estimates.pixels, disparities)
        covariances = self._camera.covariances(positions, estimates.variances + direction_variance, variances)
        if estimates.positions is not None and estimates.covariances is not None:
            # The method's own positions apply where the depth is not held.
            mask = np.isfinite(estimates.positions[:, 2]) & (disparities == corrected)
            zeros = np.zeros(len(mask))
            positions[mask] = (estimates.positions * (estimates.disparities / corrected)[:, None])[mask]
            added_covariances = self._camera.covariances(positions, zeros + direction_variance, zeros + added_variance)
            covariances[mask] = (estimates.covariances + added_covariances)[mask]
        return positions, covariances


def _check_camera(camera: object) -> None:
    if not (camera is None or isinstance(camera, StereoCamera)):
        raise StirError(f"`camera` is a {type(camera).__name__}: pass a StereoCamera, as from StereoCamera.load")
