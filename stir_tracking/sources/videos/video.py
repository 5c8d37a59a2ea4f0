"""A recording in video files or image directories: one for each camera, or one with both views side by side."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Frame
from stir_tracking.settings import InputSettings
from stir_tracking.sources.frame_layout import make_frame
from stir_tracking.sources.recording import ReadRequest, Recording
from stir_tracking.sources.synchronization import synchronize_streams
from stir_tracking.sources.videos.image_sequence import ImageSequence
from stir_tracking.sources.videos.mono_stream import NUMBER_CLOCK, TIME_CLOCK, IndexedImage, MonoStream
from stir_tracking.sources.videos.video_file import VideoFile

FRAME_NUMBER_SLOP = 4.9e-4  # seconds: less than half a frame at the maximum rate, so only equal numbers match


def open_video(
    left: Path,
    right: Path | None = None,
    settings: InputSettings | None = None,
    rate: float | None = None,
    should_prefetch: bool = False,
    left_only: bool = False,
) -> Recording:
    """Open video files or image directories. `rate` overrides a video's frame rate."""
    # An image directory takes its rate from the right video, even with `left_only`.
    paths = [left] if right is None or (left_only and not left.is_dir()) else [left, right]
    streams = _open_streams(paths, rate)
    right_stream = None if right is None or left_only else streams[1]
    return VideoRecording(streams[0], right_stream, settings or InputSettings(), should_prefetch)


class VideoRecording(Recording):
    """Each valid left image is a frame. `should_prefetch` decodes in background threads."""

    def __init__(
        self, left: MonoStream, right: MonoStream | None, settings: InputSettings, should_prefetch: bool
    ) -> None:
        is_stereo = right is not None or settings.side_by_side
        super().__init__(len(left.stamps), left.rate, is_stereo, settings.is_rectified())
        self.stamps = left.stamps
        self.is_truncated = left.is_truncated
        self._left = left
        self._right = right
        self._settings = settings
        self._should_prefetch = should_prefetch
        self._matches = {} if right is None else _match_frames(left, right, settings)

    def read(self, request: ReadRequest) -> Generator[Frame, None, None]:
        with ExitStack() as stack:
            right_images: Iterator[IndexedImage] | None = None
            right: IndexedImage | None = None
            for number, image in stack.enter_context(closing(self._left.read_images(request, self._should_prefetch))):
                right_number, skew = self._matches.get(number, (-1, 0.0))
                if self._right and right_number >= 0 and (right is None or right.number < right_number):
                    if right_images is None:
                        images = self._right.read_images(
                            ReadRequest(right_number, suppress_warnings=request.suppress_warnings),
                            self._should_prefetch,
                        )
                        right_images = stack.enter_context(closing(images))
                    right = next((candidate for candidate in right_images if candidate.number >= right_number), None)
                if right is not None and right.number == right_number:
                    yield make_frame(image, right.image, self.stamps[number], self._settings, skew, number)
                else:
                    yield make_frame(image, None, self.stamps[number], self._settings, number=number)

    def read_timeline(self) -> Iterator[tuple[int, float]]:
        return iter(self.stamps.items())

    def find_keyframe(self, number: int) -> int:
        return self._left.find_keyframe(number)


def _open_streams(paths: list[Path], rate: float | None) -> list[MonoStream]:
    videos = [VideoFile(path) for path in paths if not path.is_dir()]
    has_rate_conflict = len(videos) == 2 and _has_rate_conflict(*videos)
    if rate is not None:
        new_rates = [rate if has_rate_conflict else rate * (video.rate / videos[0].rate) for video in videos]
        for video, new_rate in zip(videos, new_rates, strict=True):
            video.set_rate(new_rate)
    elif has_rate_conflict:
        raise StirError(
            f"{paths[0]} and {paths[1]} have the same frame count, but declare {videos[0].rate:g} and "
            f"{videos[1].rate:g} frames per second: set `fps` to the true rate"
        )
    directory_rate = videos[0].rate if videos else rate
    streams: list[MonoStream] = [
        ImageSequence(path, directory_rate) if path.is_dir() else videos.pop(0) for path in paths
    ]
    if rate is not None and streams[0].clock == TIME_CLOCK:
        warnings.warn(f"`fps` is ignored: the images in {paths[0]} are named by time", StirWarning, stacklevel=1)
    return streams


def _has_rate_conflict(left: MonoStream, right: MonoStream) -> bool:
    """Return whether two contiguous videos of equal frame count drift apart by over half a frame."""
    last = len(left.stamps) - 1
    return (
        len(right.stamps) == len(left.stamps)
        and left.is_contiguous
        and right.is_contiguous
        and abs(left.stamps[last] - right.stamps[last]) > 0.5 / left.rate
        and abs(last / left.rate - last / right.rate) > 0.5 / left.rate
    )


def _match_frames(left: MonoStream, right: MonoStream, settings: InputSettings) -> dict[int, tuple[int, float]]:
    """Return the matching right frame number and the skew in seconds, by left frame number."""
    # Inputs of different formats have no common clock, and are assumed to start simultaneously.
    start_offset = right.start_time - left.start_time if left.clock == right.clock else 0.0
    is_numbered = left.clock == right.clock == NUMBER_CLOCK
    if is_numbered:
        settings = replace(settings, slop=settings.slop or FRAME_NUMBER_SLOP)
    elif TIME_CLOCK not in (left.clock, right.clock):
        _validate_frame_counts(left, right, start_offset - settings.offset)
    pairs = synchronize_streams(
        ((stamp, number) for number, stamp in left.stamps.items()),
        ((stamp + start_offset, number) for number, stamp in right.stamps.items()),
        settings,
    )
    matches = {pair.left: (pair.right, pair.skew) for pair in pairs if pair.right is not None}
    if not matches:
        raise StirError(
            f"{left.path} and {right.path} have no {'number' if is_numbered else 'time'} in common, as the right input "
            f"starts {start_offset + right.stamps[0] - left.stamps[0]:+.3f} s from the left: pass simultaneous inputs "
            "with matching names or stamps, or set `offset`"
        )
    return matches


def _validate_frame_counts(left: MonoStream, right: MonoStream, start_offset: float) -> None:
    """A recorder that derives stamps from a counter hides a dropped frame, which desynchronizes all later pairs."""
    has_counter_stamps = left.is_contiguous and right.is_contiguous and abs(left.rate / right.rate - 1) < 1e-3
    if has_counter_stamps and abs(start_offset) < 0.5 / left.rate and len(left.stamps) != len(right.stamps):
        raise StirError(
            f"{left.path} has {len(left.stamps)} frames but {right.path} has {len(right.stamps)}, and their stamps do "
            "not identify the missing frames: trim both to the same frames"
        )
