"""The interface that every video and bag reader implements."""

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import NamedTuple

from stir_tracking.errors import CalibrationError, StirWarning
from stir_tracking.frames import Frame
from stir_tracking.geometry.stereo_camera import StereoCamera


class ReadRequest(NamedTuple):
    """The frame numbers to read, with both ends included, and the options for reading them."""

    first: int = 0
    last: int = sys.maxsize
    suppress_warnings: bool = False
    """Suppresses the warnings for corrupt frames."""
    use_fast_seek: bool = False
    """For display only: a video reaches `first` sooner, but corruption may go undetected."""


ALL_FRAMES = ReadRequest()


class FrameSource:
    """Frames that can be read sequentially from the start, any number of times."""

    def __init__(self, frames: Callable[[], Iterator[Frame]], frame_count: int, rate: float, is_stereo: bool) -> None:
        self._create_iterator = frames
        self.frame_count = frame_count
        """The frame count that the input declares, or 0 if it declares none."""
        self.rate = rate
        """Frames per second."""
        self.is_stereo = is_stereo
        self.stamps: Mapping[int, float] = {}
        """The exact stamps by frame number. Empty if they are unknown without decoding."""
        self.is_truncated = False
        """Whether the file ends before the last frame that it declares."""

    def frames(self) -> Iterator[Frame]:
        """Iterate over all frames. Raises `StirError` on reaching data that cannot be read."""
        return self._create_iterator()


class Recording(FrameSource, ABC):
    """A seekable frame source. Each of its frames has a `number`."""

    def __init__(self, frame_count: int, rate: float, is_stereo: bool, is_rectified: bool) -> None:
        super().__init__(lambda: self.read(ALL_FRAMES), frame_count, rate, is_stereo)
        self.is_rectified = is_rectified
        self.camera_lookup: Callable[[float], StereoCamera | None] | None = None
        """Returns the recorded calibration for a frame's stamp. None if the calibration cannot change over time."""

    @abstractmethod
    def read(self, request: ReadRequest) -> Generator[Frame, None, None]:
        """Yield the valid frames in the requested range."""

    @abstractmethod
    def read_timeline(self) -> Iterator[tuple[int, float]]:
        """Yield each frame's number and stamp. Frames that fail to decode may be included."""

    def find_keyframe(self, number: int) -> int:
        """Return the number of the last frame, at or before `number`, that can be decoded independently."""
        return number

    def read_range(self, first: int, last: int | None = None) -> Generator[Frame, None, None]:
        """Yield the valid frames from `first` to `last` inclusive, without warnings for corrupt frames."""
        return self.read(ReadRequest(first, ALL_FRAMES.last if last is None else last, suppress_warnings=True))

    def read_recorded_camera(self, missing_warning: str = "") -> StereoCamera | None:
        """Return the recorded calibration. As in the node, an invalid one causes a warning and None, not an error.

        `missing_warning` is issued for a stereo recording that has no calibration.
        """
        if not self.is_stereo:
            return None
        try:
            camera = self._read_initial_camera()
            if camera is not None:
                camera.check_size(next(self.frames()).size)
        except CalibrationError as error:
            warnings.warn(f"2D only, because of the recorded calibration: {error}", StirWarning, stacklevel=1)
            return None
        if camera is None and missing_warning:
            warnings.warn(missing_warning, StirWarning, stacklevel=1)
        return camera

    def _read_initial_camera(self) -> StereoCamera | None:
        """Return the first recorded calibration, if any. Raises `CalibrationError` if it is invalid."""
        return None
