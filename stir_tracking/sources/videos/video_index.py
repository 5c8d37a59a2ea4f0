"""Indexes the frame numbers, stamps and keyframes of a video file, without decoding it."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import av
import numpy as np

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import MAX_IMAGE_SIDE, format_size
from stir_tracking.sources.videos.frame_headers import FrameHeader, create_header_parser
from stir_tracking.sources.videos.frame_loss import CodedFrame, FrameLoss, find_frame_loss, has_gaps, stamp_by_counter
from stir_tracking.sources.videos.mono_stream import DEFAULT_RATE, compute_median_step

SIZE_LIMIT_OPTIONS = {"max_pixels": str(MAX_IMAGE_SIDE**2)}
ELEMENTARY_FORMATS = ("h264", "hevc", "mpegvideo")
"""Formats without a container, which have no stamps."""
MAX_BLOCK_OVERHEAD = 100  # bytes of a Matroska cluster's and block's headers


class VideoKeyframe(NamedTuple):
    number: int
    """The frame number, or its lower bound if the display order is unknown."""
    packet_index: int
    ticks: int | None
    """The seek time, in the stream's time base."""
    byte_offset: int | None


class VideoIndex(NamedTuple):
    frame_numbers: dict[int, int]
    """By packet index, which counts in file order."""
    has_display_order: bool
    """False if the file does not specify the order in which its packets are displayed."""
    stamps: list[float]
    """Seconds from the first frame, by frame number. A lost frame has a number and a stamp, but no packet."""
    rate: float
    format_name: str
    start_time: float
    """The container's time at the first frame, in seconds."""
    keyframes: list[VideoKeyframe]
    """All except the first."""
    is_truncated: bool
    corrupt_packet_indices: Collection[int]
    """Packets that may be predicted from a lost frame."""


class _PacketInfo(NamedTuple):
    pts: Any
    dts: Any
    is_keyframe: bool
    is_discard: bool
    byte_offset: int | None
    duration: int | None


class _ContainerInfo(NamedTuple):
    """The values that a container declares for its video stream."""

    format_name: str
    rates: list[float]
    """The candidate frame rates, the most likely first."""
    time_base: float
    has_b_frames: bool
    frame_count: int
    duration_ticks: int
    end_time: float
    """The seconds in Matroska's DURATION tag, or 0 without one."""


def create_unreadable_error(path: Path) -> StirError:
    return StirError(f"{path} cannot be read as a video: its format is unsupported, or it is truncated (cut off)")


@contextmanager
def open_packets(path: Path, keyframe: VideoKeyframe | None) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Yield the video stream, and its packets from `keyframe` on. If seeking fails, earlier packets are skipped."""
    if keyframe is not None and keyframe.ticks is not None and keyframe.byte_offset is not None:
        with _open_video_stream(path) as stream:
            with suppress(av.FFmpegError):
                stream.container.seek(keyframe.ticks, stream=stream)
            packets = _demux_packets(stream)
            first = next((packet for packet in packets if (packet.pos or 0) >= keyframe.byte_offset), None)
            if first is not None and first.pos == keyframe.byte_offset and first.is_keyframe:
                yield stream, chain([first], packets)
                return
    with _open_video_stream(path) as stream:
        yield stream, islice(_demux_packets(stream), keyframe.packet_index if keyframe else 0, None)


def read_video_index(path: Path) -> VideoIndex:
    """Demux the file and return its index. Warns if it is truncated."""
    with _open_video_stream(path) as stream:
        packets = [
            _PacketInfo(packet.pts, packet.dts, packet.is_keyframe, packet.is_discard, packet.pos, packet.duration)
            for packet in _demux_packets(stream)
        ]
        container = _read_container_info(stream)
    if not (indices := _find_displayed_packets(packets)):
        raise create_unreadable_error(path)
    decoding_times = [packet.dts for packet in packets if packet.dts is not None]
    if any(later < earlier for earlier, later in pairwise(decoding_times)):
        raise StirError(f"time goes back in {path}, as in concatenated recordings: split it there")

    pts = [packets[index].pts for index in indices]
    dts = [packets[index].dts for index in indices]
    # AVI has no presentation times, and some other files repeat the decoding times instead.
    is_avi = container.format_name == "avi"
    has_display_order = not container.has_b_frames or (not is_avi and None not in pts and pts != sorted(pts))
    ticks = next(map(sorted, filter(_are_valid_times, (dts, pts) if is_avi else (pts, dts))), None)
    if None not in pts:
        indices.sort(key=lambda index: packets[index].pts)
    is_elementary = container.format_name in ELEMENTARY_FORMATS
    loss = _find_lost_frames(path, container.format_name, packets, indices, None if is_elementary else ticks)
    lost_totals = accumulate(loss.counts.get(rank, 0) for rank in range(len(indices)))
    numbers = [rank + lost_total for rank, lost_total in enumerate(lost_totals)]
    keyframes = [
        VideoKeyframe(number, index, packet.pts if packet.dts is None else packet.dts, packet.byte_offset)
        for number, index in zip(numbers, indices if has_display_order else sorted(indices), strict=True)
        if number and (packet := packets[index]).is_keyframe
    ]

    if ticks is None or (loss.counts and is_elementary):
        rate = container.rates[0]
        stamps = [number / rate for number in range(numbers[-1] + 1)]
        start_time = 0.0
        truncation = ""
    else:
        times = np.interp(range(numbers[-1] + 1), numbers, [(tick - ticks[0]) * container.time_base for tick in ticks])
        stamps, rate = _snap_to_declared_rate(times.tolist(), container)
        start_time = ticks[0] * container.time_base
        truncation = _describe_truncation(container, len(packets), ticks, packets[indices[-1]].duration or 0)
    if truncation:
        warnings.warn(f"{path} {truncation}: it may be truncated (cut off)", StirWarning, stacklevel=1)
    return VideoIndex(
        frame_numbers=dict(zip(indices, numbers, strict=True)),
        has_display_order=has_display_order,
        stamps=stamps,
        rate=rate,
        format_name=container.format_name,
        start_time=start_time,
        keyframes=keyframes,
        is_truncated=bool(truncation),
        corrupt_packet_indices=loss.corrupt_indices,
    )


@contextmanager
def _open_video_stream(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise StirError(f"{path} does not exist: check the path")
    try:
        container = _open_container(str(path.resolve()))  # FFmpeg would parse a relative name with a colon as a URL
    except PermissionError as error:
        raise StirError(f"cannot read {path}: {error.strerror}") from None
    except av.FFmpegError:
        raise create_unreadable_error(path) from None
    with container:
        streams = container.streams.video
        if not streams or streams[0].codec_context is None or container.format.name == "tty":  # tty renders text files
            raise create_unreadable_error(path)
        if max(size := (streams[0].codec_context.width, streams[0].codec_context.height)) > MAX_IMAGE_SIDE:
            raise StirError(f"{path} is {format_size(size)}: each side must be 1 to {MAX_IMAGE_SIDE} pixels")
        yield streams[0]


def _open_container(name: str) -> Any:
    # sortdts makes FFmpeg read an AVI by its index. Otherwise corruption hides chunks, and shifts all later numbers.
    open_file: Any = partial(av.open, name, options=dict(SIZE_LIMIT_OPTIONS), container_options={"fflags": "+sortdts"})
    try:
        return open_file()
    except UnicodeDecodeError:  # Latin-1 metadata; only the PyAV releases that raise this accept the keyword
        return open_file(metadata_errors="ignore")


def _demux_packets(stream: Any) -> Iterator[Any]:
    """Yield the non-empty packets, up to the first demuxer error."""
    with suppress(av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears in mid-file
        yield from (packet for packet in stream.container.demux(stream) if packet.size)


def _read_container_info(stream: Any) -> _ContainerInfo:
    format_name = stream.container.format.name
    end_time = 0.0
    if "matroska" in format_name and (
        match := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", ""))
    ):
        end_time = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    return _ContainerInfo(
        format_name=format_name,
        rates=[float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate] or [DEFAULT_RATE],
        time_base=float(stream.time_base),
        has_b_frames=stream.codec_context.has_b_frames,
        frame_count=stream.frames,
        duration_ticks=(stream.frames if format_name == "avi" else stream.duration) or 0,
        end_time=end_time,
    )


def _describe_truncation(container: _ContainerInfo, packet_count: int, ticks: list[int], last_duration: int) -> str:
    """Return the evidence that the file ends early, or an empty string. `ticks` are the sorted frame times."""
    tolerance = 2 * compute_median_step(ticks)
    # An edit list, or an AVI's dropped frames, also reduce the packet count, but the packets still span the duration.
    if container.frame_count > packet_count and container.duration_ticks >= ticks[-1] - ticks[0] + tolerance:
        return f"declares {container.frame_count} frames but contains {packet_count}"
    end_time = (ticks[-1] + last_duration) * container.time_base
    if container.end_time > end_time + tolerance * container.time_base:
        return f"declares {container.end_time:.3f} s but ends at {end_time:.3f} s"
    return ""


def _find_lost_frames(
    path: Path, format_name: str, packets: Sequence[_PacketInfo], indices: Sequence[int], ticks: Sequence[int] | None
) -> FrameLoss:
    """`indices` are packet indices in display order, with times `ticks`. The result also has packet indices."""
    if ticks is not None and not has_gaps(ticks):
        return FrameLoss({}, set())
    headers, is_corrupt = _inspect_packets(path, format_name)
    stamps = dict(zip(indices, ticks or indices, strict=True))
    decoding_order = sorted(indices)
    frames = [CodedFrame(stamps[i], packets[i].is_keyframe, headers[i], is_corrupt[i]) for i in decoding_order]
    # MP4 and AVI have a frame table, so they cannot lose a frame undetected.
    has_frame_table = format_name == "avi" or "mp4" in format_name
    loss = find_frame_loss(stamp_by_counter(frames) if ticks is None else frames, not has_frame_table)
    return FrameLoss(loss.counts, {decoding_order[index] for index in loss.corrupt_indices})


def _inspect_packets(path: Path, format_name: str) -> tuple[list[FrameHeader | None], list[bool]]:
    """Return, by packet index, the frame header and whether the container is corrupt at or just before the packet."""
    headers = []
    is_corrupt = []
    overheads = []
    is_matroska = "matroska" in format_name
    with _open_video_stream(path) as stream, suppress(av.FFmpegError, IndexError):
        parser = create_header_parser(stream.codec_context.name, stream.codec_context.extradata or b"")
        expected_offset = None
        for packet in stream.container.demux(*(stream.container.streams if is_matroska else [stream])):
            if packet.size and packet.stream.index == stream.index:
                headers.append(parser.parse(bytes(packet)) if parser else None)
                is_corrupt.append(packet.is_corrupt)
                overheads.append((packet.pos or 0) - (expected_offset or packet.pos or 0))
                expected_offset = packet.pos
            if expected_offset is not None:
                expected_offset += packet.size
    if is_matroska:  # after an error, its demuxer silently skips to the next cluster
        limit = MAX_BLOCK_OVERHEAD + 4 * median(overheads)
        is_corrupt = [flag or overhead > limit for flag, overhead in zip(is_corrupt, overheads, strict=True)]
    return headers, is_corrupt


def _find_displayed_packets(packets: list[_PacketInfo]) -> list[int]:
    """Return the packet indices that a player displays: none before the first keyframe, or hidden by an edit list."""
    first = next((index for index, packet in enumerate(packets) if packet.is_keyframe), 0)
    return [
        index
        for index, packet in enumerate(packets[first:], first)
        if not packet.is_discard and (None in (packet.pts, packets[first].pts) or packet.pts >= packets[first].pts)
    ]


def _are_valid_times(ticks: list[Any]) -> bool:
    return None not in ticks and len(set(ticks)) > len(ticks) / 2


def _snap_to_declared_rate(times: list[float], container: _ContainerInfo) -> tuple[list[float], float]:
    """Return the stamps and the rate. If `times` match a declared rate to within the time base, they become exact."""
    step = compute_median_step(times) or 1 / container.rates[0]
    for rate in container.rates:
        snapped = [round(time * rate) / rate for time in times]
        tolerance = min(1.01 * container.time_base, 0.1 / rate)
        if abs(step * rate - 1) < 0.1 and all(abs(a - b) <= tolerance for a, b in zip(snapped, times, strict=True)):
            return snapped, rate
    return times, 1 / step
