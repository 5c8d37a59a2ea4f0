"""Finds the frames that were encoded, but are absent from a stream.

A stamp gap alone is not a loss, because valid variable-rate video also has gaps. It is a loss if the encoder's counter
skips there, if the container is corrupt there, or if the missing frames would complete a fixed keyframe interval.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from stir_tracking.sources.videos.frame_headers import FrameHeader

MIN_GAP_RATIO = 1.4  # times the shortest interval
MAX_LOST_FRAMES = 100_000  # a longer gap is a corrupt stamp
MIN_REGULAR_FRACTION = 0.7


class CodedFrame(NamedTuple):
    stamp: float
    """The presentation time, in any unit."""
    is_keyframe: bool
    header: FrameHeader | None = None
    is_near_corruption: bool = False
    """The container reports an error at this packet, or skips bytes before it."""


class FrameLoss(NamedTuple):
    counts: dict[int, int]
    """The number of frames lost just before a frame, by its index in display order."""
    corrupt_indices: set[int]
    """In decoding order: the frames from each of these up to the next keyframe may be predicted from a lost frame."""


def has_gaps(stamps: Sequence[float]) -> bool:
    intervals = [later - earlier for earlier, later in pairwise(sorted(set(stamps)))]
    return bool(intervals) and max(intervals) > MIN_GAP_RATIO * min(intervals)


def find_frame_loss(frames: Sequence[CodedFrame], use_keyframe_interval: bool = True) -> FrameLoss:
    """Return the lost frames and the frames that depend on them. `frames` are in decoding order from a keyframe."""
    loss = FrameLoss({}, set())
    if not has_gaps([frame.stamp for frame in frames]):
        return loss
    order = sorted(range(len(frames)), key=lambda index: frames[index].stamp)
    keyframe_indices = list(accumulate((index if frame.is_keyframe else 0 for index, frame in enumerate(frames)), max))
    reorder_depth = max(rank - index for rank, index in enumerate(order))
    pairs = list(pairwise(order))
    intervals = [frames[later].stamp - frames[earlier].stamp for earlier, later in pairs]
    period = median(filter(None, intervals))
    min_interval = min(filter(None, intervals))
    is_constant_rate = _is_regular([abs(interval / period - 1) < 0.25 for interval in intervals])
    gap_lengths = [max(round(interval / period) - 1, 0) for interval in intervals]
    skips = _count_counter_skips(frames, pairs, keyframe_indices)
    short_groups = _find_short_groups([frames[index].is_keyframe for index in order], gap_lengths)
    margin = 2 + 2 * reorder_depth  # packets between a container's error and the gap
    unreliable_groups = {
        keyframe_index
        for keyframe_index, frame in zip(keyframe_indices, frames, strict=True)
        if frame.header is None or frame.header.follows_reference_loss is not False
    }

    for rank, ((earlier, later), interval, gap_length, skip) in enumerate(
        zip(pairs, intervals, gap_lengths, skips, strict=True), 1
    ):
        header = frames[later].header
        count = 0
        if skip:
            count = gap_length if is_constant_rate else min(skip, round(interval / min_interval) - 1)
        elif gap_length and (skip is None or (header and 2 * gap_length >= header.modulus)):
            # The counter is unknown, or may have wrapped around.
            is_corrupt = any(frame.is_near_corruption for frame in frames[max(later - margin, 0) : later + margin + 1])
            is_short = use_keyframe_interval and is_constant_rate and skip is None and rank in short_groups
            count = gap_length if is_corrupt or is_short else 0
        if not 0 < count <= MAX_LOST_FRAMES:
            continue
        loss.counts[rank] = count
        if count == skip and count <= reorder_depth and keyframe_indices[earlier] not in unreliable_groups:
            continue  # only non-reference frames were lost
        # A B-frame is predicted from a frame that is displayed after it.
        for index in order[max(rank - reorder_depth, 0) : rank + 1]:
            if not frames[index].is_keyframe:
                loss.corrupt_indices.add(index)
            elif index != later and index + 1 < len(frames) and not frames[index + 1].is_keyframe:
                loss.corrupt_indices.add(index + 1)
    return loss


def stamp_by_counter(frames: Sequence[CodedFrame]) -> list[CodedFrame]:
    """For a stream without stamps: return `frames` with their counters as stamps, or none if those are irregular."""
    headers = [frame.header for frame in frames if frame.header]
    if len(headers) < max(len(frames), 2):
        return []
    step = 1 if any(header.counter % 2 for header in headers) else 2
    is_sequential = _is_regular(
        [(b.counter - a.counter) % b.modulus == step or not b.counter for a, b in pairwise(headers)]
    )
    groups: list[list[int]] = []
    group_values: set[int] = set()
    origins: list[int | None] = []
    value = 0
    for frame, header in zip(frames, headers, strict=True):
        delta = (header.counter - value + header.modulus // 2) % header.modulus - header.modulus // 2
        is_keyframe_lost = (delta and value + delta in group_values) or (
            is_sequential and header.counter == step != delta
        )
        if frame.is_keyframe or is_keyframe_lost or not groups:
            groups.append([])
            origins.append(None if frame.is_keyframe else 0)
            group_values = set()
            value = header.counter
        else:
            value += delta
        groups[-1].append(value)
        group_values.add(value)
    stamps: list[float] = []
    end = 0.0
    for group, origin in zip(groups, origins, strict=True):
        start = min(group) if origin is None else origin
        stamps += [end + (counter - start) / step for counter in group]
        end = max(stamps[-len(group) :]) + 1
    if not _is_regular([later - earlier == 1 for earlier, later in pairwise(sorted(stamps))]):
        return []
    return [frame._replace(stamp=stamp) for frame, stamp in zip(frames, stamps, strict=True)]


def _count_counter_skips(
    frames: Sequence[CodedFrame], pairs: Sequence[tuple[int, int]], keyframe_indices: Sequence[int]
) -> list[int | None]:
    """Return the number of skipped counter values for each pair of consecutive frames, or None if it is unknown."""
    deltas = [0] * len(pairs)
    boundary_deltas = {}
    for index, (earlier, later) in enumerate(pairs):
        if (first := frames[earlier].header) and (second := frames[later].header):
            delta = (second.counter - first.counter) % second.modulus
            if keyframe_indices[earlier] == keyframe_indices[later]:
                deltas[index] = delta
            elif second.counter:  # in a new group, the counter either continues or restarts at 0
                boundary_deltas[index] = delta, second.counter
    known_deltas = list(filter(None, deltas))
    step = Counter(known_deltas).most_common(1)[0][0] if known_deltas else 0
    if not _is_regular([delta == step for delta in known_deltas]):
        return [None] * len(pairs)
    irregular_count = sum(delta != step for delta, _ in boundary_deltas.values())
    if 2 * irregular_count <= len(set(keyframe_indices)):  # otherwise this encoder restarts at another value
        for index, (delta, counter) in boundary_deltas.items():
            deltas[index] = min(delta, counter + step)
    return [max(delta // step - 1, 0) if delta else None for delta in deltas]


def _find_short_groups(is_keyframe: Sequence[bool], gap_lengths: Sequence[int]) -> set[int]:
    """Return the display indices in groups of pictures that reach the fixed keyframe interval only with their gaps.

    An encoder counts frames up to its next keyframe, so a frame that it never received does not shorten a group.
    """
    starts = [rank for rank, flag in enumerate(is_keyframe) if flag]
    groups = [(start, end, sum(gap_lengths[start:end])) for start, end in pairwise(starts)]
    complete = [(start, end) for start, end, missing_count in groups if not missing_count]
    # With open groups, the first one has another length.
    lengths = {end - start for start, end in complete if start or len(complete) == 1}
    if len(lengths) != 1:
        return set()
    (length,) = lengths
    return {
        rank
        for start, end, missing_count in groups
        if 0 < 3 * missing_count <= length and (end - start + missing_count) in (length, 2 * length)
        for rank in range(start + 1, end + 1)
    }


def _is_regular(flags: Sequence[bool]) -> bool:
    return bool(flags) and sum(flags) >= MIN_REGULAR_FRACTION * len(flags)
