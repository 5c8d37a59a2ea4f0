"""Decodes a video file into upright RGB images, and skips corrupt frames."""

import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Array
from stir_tracking.sources.prefetch import prefetch_items
from stir_tracking.sources.recording import ALL_FRAMES, ReadRequest
from stir_tracking.sources.videos.mono_stream import IndexedImage, MonoStream
from stir_tracking.sources.videos.video_index import (
    SIZE_LIMIT_OPTIONS,
    VideoIndex,
    VideoKeyframe,
    create_unreadable_error,
    open_packets,
    read_video_index,
)

OUTPUT_DELAY = 4  # frames; a B-frame is output before its future reference, so before that is reported as corrupt
MAX_REORDER_DEPTH = 18
MAX_WARNING_COUNT = 5
MAX_SEEK_ATTEMPTS = 3


class VideoFile(MonoStream):
    def __init__(self, path: Path) -> None:
        self._index = index = read_video_index(path)
        stamps = dict(enumerate(index.stamps))
        super().__init__(path, stamps, index.rate, index.format_name, index.start_time, index.is_truncated)

    def read_images(self, request: ReadRequest, should_prefetch: bool) -> Generator[IndexedImage, None, None]:
        images = self._decode_images(request)
        return prefetch_items(images, lambda result: result.image.nbytes) if should_prefetch else images

    def find_keyframe(self, number: int) -> int:
        count = self._count_keyframes_up_to(number)
        return self._index.keyframes[count - 1].number if count else 0

    def _count_keyframes_up_to(self, number: int) -> int:
        return bisect_right(self._index.keyframes, number, key=lambda keyframe: keyframe.number)

    def _decode_images(self, request: ReadRequest) -> Generator[IndexedImage, None, None]:
        reformatter = VideoReformatter()
        orientation = None
        expected_number = request.first
        gap_count = 0
        end = min(request.last + 1, len(self.stamps))

        def warn_of_gap(gap_end: int) -> None:
            is_single = gap_end - expected_number <= 1
            subject = f"frame {expected_number} is" if is_single else f"frames {expected_number} to {gap_end - 1} are"
            suffix = ", and later corrupt frames are not reported" if gap_count == MAX_WARNING_COUNT else ""
            if not request.suppress_warnings:
                warnings.warn(f"{self.path}: {subject} corrupt and skipped{suffix}", StirWarning, stacklevel=1)

        with closing(self._seek_and_decode(request.first, request.use_fast_seek)) as frames:
            for number, frame in frames:
                if number >= end:
                    break
                if orientation is None:
                    orientation = _read_orientation(frame, self.path)
                if number < request.first:
                    continue
                if number > expected_number:
                    gap_count += 1
                    if gap_count <= MAX_WARNING_COUNT:
                        warn_of_gap(number)
                expected_number = number + 1
                image = reformatter.reformat(frame, format="rgb24").to_ndarray()
                yield IndexedImage(number, _apply_orientation(image, orientation))
        if not expected_number and request == ALL_FRAMES:
            raise create_unreadable_error(self.path)
        if expected_number < end:
            warn_of_gap(end)

    def _seek_and_decode(self, target: int, use_fast_seek: bool) -> Generator[tuple[int, Any], None, None]:
        """Yield valid (number, frame) pairs from a keyframe at or before frame `target`.

        An intra-refresh keyframe may yield its first frame after `target`. The previous keyframe is then tried.
        """
        keyframe_count = self._count_keyframes_up_to(target)
        for attempt in range(MAX_SEEK_ATTEMPTS):
            keyframe = self._index.keyframes[keyframe_count - attempt - 1] if attempt < keyframe_count else None
            with open_packets(self.path, keyframe) as (stream, packets):
                # With multiple threads, errors are reported late or never. 0 means one thread per core.
                stream.codec_context.thread_count = 0 if use_fast_seek else 1
                stream.codec_context.thread_type = "AUTO"
                frames = _decode_valid_frames(stream.codec_context, packets, self._index, keyframe, target)
                head = list(islice(frames, 1))
                if keyframe is None or (head and head[0][0] <= target) or attempt == MAX_SEEK_ATTEMPTS - 1:
                    yield from chain(head, frames)
                    return


class _CorruptionMap:
    """Corruption propagates from a packet to the end of its group of pictures (GOP). Indices are in file order."""

    def __init__(self, video_index: VideoIndex) -> None:
        self._frame_numbers = video_index.frame_numbers
        self._known_corrupt_indices = video_index.corrupt_packet_indices
        self._gop_starts = [-1]
        self._first_corrupt_by_gop: dict[int, int] = {}

    @property
    def has_corruption(self) -> bool:
        return bool(self._first_corrupt_by_gop)

    def add_packet(self, packet_index: int, packet: Any) -> None:
        if packet.is_keyframe:
            self._gop_starts.append(packet_index)
        if packet.is_corrupt or packet_index in self._known_corrupt_indices:
            self.mark_corrupt(packet_index)

    def mark_corrupt(self, packet_index: int) -> None:
        gop = self._find_gop(packet_index)
        self._first_corrupt_by_gop[gop] = min(packet_index, self._first_corrupt_by_gop.get(gop, packet_index))

    def is_in_corrupt_gop(self, packet_index: int) -> bool:
        return self._find_gop(packet_index) in self._first_corrupt_by_gop

    def is_affected(self, packet_index: int) -> bool:
        """Return whether the packet is corrupt, or may be predicted from a corrupt one."""
        gop = self._find_gop(packet_index)
        if self._first_corrupt_by_gop.get(gop, packet_index + 1) <= packet_index:
            return True
        # A leading frame, which is displayed before its keyframe, is also predicted from the previous GOP.
        is_leading = self._frame_numbers[packet_index] < self._frame_numbers.get(self._gop_starts[gop], 0)
        return is_leading and gop - 1 in self._first_corrupt_by_gop

    def _find_gop(self, packet_index: int) -> int:
        return bisect_right(self._gop_starts, packet_index) - 1


def _decode_valid_frames(
    decoder: Any, packets: Iterator[Any], video_index: VideoIndex, keyframe: VideoKeyframe | None, target: int
) -> Iterator[tuple[int, Any]]:
    """Yield (number, frame) for the valid frames of `packets`, which start at `keyframe`, or else at the start."""
    corruption = _CorruptionMap(video_index)
    frame_numbers = video_index.frame_numbers
    frame_count = len(video_index.stamps)
    has_display_order = video_index.has_display_order
    sorted_numbers = [] if has_display_order else [*sorted(frame_numbers.values()), frame_count]
    number = last_number = -1
    delayed: deque[tuple[int, Any]] = deque()

    entries: Iterator[tuple[int, Any]] = enumerate(chain(packets, [None]), keyframe.packet_index if keyframe else 0)
    if keyframe and has_display_order:  # leading frames may refer to packets that the seek skipped
        entries = (entry for entry in entries if frame_numbers.get(entry[0], keyframe.number) >= keyframe.number)
    if target and has_display_order:
        entries = _skip_unreferenced_frames(decoder, entries, frame_numbers, target)
    frames = _decode_packets(decoder, entries, corruption)
    if keyframe and not has_display_order:
        frames, number = _align_to_keyframe(frames, keyframe)

    for frame in chain(frames, [None]):
        if frame is not None and frame.pts in frame_numbers:
            has_known_number = has_display_order or (frame.key_frame and corruption.has_corruption)
            if has_known_number:
                number = frame_numbers[frame.pts]
            else:
                number = sorted_numbers[bisect_right(sorted_numbers, number, hi=len(frame_numbers))]
            # In a corrupt GOP, a lost frame may have invalidated a counted number.
            if has_known_number or not corruption.is_in_corrupt_gop(frame.pts):
                delayed.append((number, frame))
        while len(delayed) > (OUTPUT_DELAY if frame is not None and decoder.has_b_frames else 0):
            oldest_number, oldest_frame = delayed.popleft()
            if last_number < oldest_number < frame_count and not corruption.is_affected(oldest_frame.pts):
                last_number = oldest_number
                yield oldest_number, oldest_frame


def _skip_unreferenced_frames(
    decoder: Any, entries: Iterator[tuple[int, Any]], frame_numbers: dict[int, int], target: int
) -> Iterator[tuple[int, Any]]:
    """Yield `entries`, and make `decoder` skip the non-reference frames before frame `target`."""
    for packet_index, packet in entries:
        decoder.skip_frame = "NONREF" if frame_numbers.get(packet_index, target) < target else "DEFAULT"
        yield packet_index, packet


def _align_to_keyframe(frames: Iterator[Any], keyframe: VideoKeyframe) -> tuple[Iterator[Any], int]:
    """For a file without display order: return the frames from `keyframe` on, and the preceding frame's number.

    The packets of leading frames directly follow the keyframe's, so the next frame's packet index gives their count.
    """
    frames = dropwhile(lambda frame: frame.pts != keyframe.packet_index, frames)
    head = list(islice(frames, MAX_REORDER_DEPTH))
    next_packet_index = min((frame.pts for frame in head[1:]), default=None)
    if next_packet_index is None:
        return iter(()), -1
    leading_count = next_packet_index - keyframe.packet_index - 1
    return chain(head, frames), keyframe.number + leading_count - 1


def _decode_packets(decoder: Any, entries: Iterator[tuple[int, Any]], corruption: _CorruptionMap) -> Iterator[Any]:
    """Decode (packet index, packet) entries, and update `corruption`. Each frame's `pts` is its packet index."""
    # The H.264 decoder flags concealed errors, and would also abort on harmless ones. Others report only by aborting.
    decoder.options = SIZE_LIMIT_OPTIONS | ({} if decoder.name == "h264" else {"err_detect": "crccheck+explode"})
    for packet_index, packet in entries:
        if packet is not None:
            packet.pts = packet.dts = packet_index
            corruption.add_packet(packet_index, packet)
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            corruption.mark_corrupt(packet_index)
            continue
        for frame in frames:
            if frame.is_corrupt:
                corruption.mark_corrupt(frame.pts or 0)
        yield from frames


def _read_orientation(frame: Any, path: Path) -> Array:
    """Return the signs of the 2x2 display matrix, which maps a stored (column, row) row vector to the screen."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return np.eye(2)
    matrix = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].astype(float)
    signs = np.sign(matrix) * (abs(matrix) > 0.01 * abs(matrix).max())
    if np.count_nonzero(signs) > 2:
        raise StirError(f"{path} has a display rotation that is not a multiple of 90 degrees: re-encode it upright")
    return signs


def _apply_orientation(image: Array, orientation: Array) -> Array:
    if orientation[0, 1]:
        image = image.swapaxes(0, 1)
    column_step, row_step = (-1 if sign < 0 else 1 for sign in orientation.sum(0))
    return np.ascontiguousarray(image[::row_step, ::column_step])
