"""Reads one image topic of a bag, from its start or from a seek point that an earlier read recorded."""

import math
import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import NamedTuple

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.frames import Array
from stir_tracking.sources.bags.lost_messages import find_lost_messages
from stir_tracking.sources.bags.reader import read_records
from stir_tracking.sources.messages.topic_decoder import MAX_REORDER_DEPTH, LazyImage, TopicDecoder
from stir_tracking.sources.videos.frame_loss import MIN_GAP_RATIO

SEEK_POINT_INTERVAL = 8  # images
SEEK_RESOLUTION = 1e-5  # seconds; a seek cannot distinguish receive times that are closer


class SeekPoint(NamedTuple):
    """An image at which decoding can start. Its `number` does not count lost messages."""

    number: int
    stamp: float
    message_index: int
    receive_time: float


class ImageTopic:
    """The state that all reads of a topic have in common: its seek points and its lost messages."""

    def __init__(self, path: Path, name: str, period: float = math.inf) -> None:
        """`period` is the median stamp interval in seconds. Without it, lost messages are not counted."""
        self.path = path
        self.name = name
        self._period = period
        self._lost_totals: list[tuple[float, int]] | None = None
        self.seek_points: list[SeekPoint] = []
        head = list(islice(read_records(path, [name]), 2))
        # A zero stamp means that there is none, except on a topic whose stamps start at zero.
        self.has_zero_origin = len(head) == 2 and head[1].message is not None and 0 < head[1].header_stamp < 1

    def find_seek_point_by_number(self, number: int) -> SeekPoint | None:
        """Return the last seek point at or before frame `number`."""
        count = bisect_right(self.seek_points, number, key=lambda point: point.number + self.count_lost(point.stamp))
        return self.seek_points[count - 1] if count else None

    def find_seek_point_by_stamp(self, stamp: float) -> SeekPoint | None:
        """Return the last seek point at or before `stamp`."""
        count = bisect_right(self.seek_points, stamp, key=lambda point: point.stamp)
        return self.seek_points[count - 1] if count else None

    def count_lost(self, stamp: float, interval: float = 0.0) -> int:
        """Return the number of messages lost before `stamp`. The topic is scanned at the first `interval` gap."""
        if self._lost_totals is None and interval > MIN_GAP_RATIO * self._period:
            counts = find_lost_messages(self.path, self.name, self.has_zero_origin)
            self._lost_totals = list(zip(counts, accumulate(counts.values()), strict=True))
        index = bisect_right(self._lost_totals or [], (stamp, math.inf))
        return self._lost_totals[index - 1][1] if self._lost_totals and index else 0


class ImageTopicReader:
    """One sequential read of a topic. It counts the images that are lost or fail to decode."""

    def __init__(self, topic: ImageTopic, seek_point: SeekPoint | None = None) -> None:
        self._topic = topic
        self._seek_point = seek_point
        self._location = f"{topic.path}, {topic.name}"
        self.decoded_count = 0
        self._failure_count = 0
        self._first_failure = ""

    def read_images(self) -> Iterator[tuple[float, LazyImage]]:
        """Yield (stamp, image). An image is dropped if its stamp is not between those of its ordered neighbours."""
        previous = current = None
        for following in chain(self._start_decoding(), [None]):
            if (
                current
                and previous
                and following
                and previous.stamp <= following.stamp
                and not previous.stamp <= current.stamp <= following.stamp
            ):
                self._record_failure(current.number, f"its stamp, {current.stamp:.3f}, is out of order")
            elif current:
                previous_stamp = (previous or current).stamp
                previous = current
                lost_total = self._topic.count_lost(current.stamp, current.stamp - previous_stamp)
                for offset in range(self._topic.count_lost(previous_stamp), lost_total):
                    self._record_failure(current.number + offset, "its message is lost")
                yield current.stamp, current._replace(number=current.number + lost_total)
            current = following

    def decode_image(self, image: LazyImage) -> Array | None:
        """Return the RGB array, or record the failure and return None."""
        try:
            array = image.decode_rgb()
        except StirError as error:
            self._record_failure(image.number, str(error))
            return None
        self.decoded_count += 1
        return array

    def create_no_images_error(self) -> StirError:
        cause = self._first_failure or "no image: the topic is video, such as H.264, and has no keyframe"
        return StirError(f"{self._location}, {cause}")

    def warn_of_failures(self, consequence: str) -> None:
        if self._failure_count:
            subject = "1 image" if self._failure_count == 1 else f"{self._failure_count} images"
            text = f"{subject} on {self._topic.name} cannot be used, {consequence}. The first is {self._first_failure}"
            warnings.warn(text, StirWarning, stacklevel=1)

    def _start_decoding(self) -> Iterator[LazyImage]:
        """Decode from the seek point. A video that sends its parameter sets only once is decoded from its start."""
        if self._seek_point:
            images = self._decode_messages(self._seek_point)
            first = next(images, None)
            if first and first.number == self._seek_point.number:
                return chain([first], images)
            self._failure_count = 0
            self._first_failure = ""
        return self._decode_messages(None)

    def _decode_messages(self, start: SeekPoint | None) -> Iterator[LazyImage]:
        topic = self._topic
        decoder = TopicDecoder(start.message_index, start.message_index - start.number) if start else TopicDecoder()
        receive_times = deque([-math.inf], maxlen=MAX_REORDER_DEPTH + 1)
        for record in read_records(topic.path, [topic.name], start.receive_time if start else 0.0):
            message_index = decoder.message_count
            receive_times.append(record.receive_time)
            if record.message is None:
                decoder.skip_message()
                self._record_failure(message_index, "the message is corrupt")
                continue
            try:
                images = decoder.decode_message(
                    record.header_stamp if topic.has_zero_origin else record.stamp, record.message
                )
            except StirError as error:
                raise StirError(f"{self._location}: {error}") from None
            for image in images:
                last_number = topic.seek_points[-1].number if topic.seek_points else 0
                if image.keyframe_index is not None and image.number >= last_number + SEEK_POINT_INTERVAL:
                    delay = message_index - image.keyframe_index
                    receive_time = receive_times[-1 - delay]
                    if receive_time - receive_times[-2 - delay] > SEEK_RESOLUTION:
                        point = SeekPoint(image.number, image.stamp, image.keyframe_index, receive_time)
                        topic.seek_points.append(point)
            yield from images
            if decoder.error:
                self._record_failure(message_index, decoder.error)
        yield from decoder.flush()

    def _record_failure(self, number: int, cause: str) -> None:
        self._failure_count += 1
        self._first_failure = self._first_failure or f"frame {number}: {cause}"
