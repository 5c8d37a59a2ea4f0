"""Decodes the messages of one image or video topic, for nodes and bags."""

import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import av

from stir_tracking.errors import StirError
from stir_tracking.frames import Array
from stir_tracking.sources.messages.images import demosaic_image, message_to_rgb
from stir_tracking.sources.videos.frame_headers import create_header_parser, has_only_h264_parameters

RAW_TYPE = "sensor_msgs/msg/Image"
COMPRESSED_TYPE = "sensor_msgs/msg/CompressedImage"
FFMPEG_TYPE = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
FOXGLOVE_TYPE = "foxglove_msgs/msg/CompressedVideo"
IMAGE_TYPES = (RAW_TYPE, COMPRESSED_TYPE, FFMPEG_TYPE, FOXGLOVE_TYPE, "foxglove_msgs/msg/CompressedImage")
MAX_VIDEO_PIXELS = 8192 * 2304  # two 4K views; a decoder buffers many frames
MAX_REORDER_DEPTH = 32  # packets
MAX_PARAMETER_BYTES = 4096
_CODEC_PATTERNS = {"h264": r"[hx]\.?264|\bavc", "hevc": r"[hx]\.?265|hevc"}


class LazyImage(NamedTuple):
    number: int
    """The index on the topic, from 0. Messages that yield no image also count."""
    stamp: float
    message: Any
    decode_rgb: Callable[[], Array]
    """Completes the decoding, and returns an (H, W, 3) RGB array. Raises `StirError` for invalid data."""
    keyframe_index: int | None = None
    """The index of the image's message, if decoding can start there."""


class TopicDecoder:
    """Must receive every message in order, because video packets refer to each other."""

    def __init__(self, message_count: int = 0, first_image_index: int | None = None) -> None:
        """To start in mid-topic, pass the number of skipped messages, and the message index of image number 0."""
        self.message_count = message_count
        self.error = ""
        """Why the video currently yields no images, or an empty string."""
        self._video_decoder: _VideoPacketDecoder | None = None
        self._first_image_index = first_image_index

    def decode_message(self, stamp: float, message: Any) -> list[LazyImage]:
        """Return the images that `message` completes. Raises `StirError` if the entire topic is unsupported."""
        index = self.message_count
        self.message_count += 1
        codec = get_codec(message)
        if not codec:
            self.error = ""
            return [LazyImage(index, stamp, message, partial(message_to_rgb, message), index)]
        if self._video_decoder is None or self._video_decoder.codec != codec:
            self._video_decoder = _VideoPacketDecoder(codec)
        images = self._video_decoder.add_packet(_VideoPacket(index, stamp, message))
        self.error = self._video_decoder.error
        return self._renumber_images(images)

    def skip_message(self) -> None:
        """Account for a message that could not be deserialized."""
        if self._video_decoder is not None:
            self._video_decoder.mark_corrupt(self.message_count, "has a packet that cannot be read")
        self.message_count += 1

    def flush(self) -> list[LazyImage]:
        """Return the images that are still buffered at the end of the topic."""
        return self._renumber_images(self._video_decoder.decode(None)) if self._video_decoder is not None else []

    def _renumber_images(self, images: list[LazyImage]) -> list[LazyImage]:
        """Number from the first decoded image, as a player does for a video that starts between keyframes."""
        if images and self._first_image_index is None:
            self._first_image_index = images[0].number
        return [image._replace(number=image.number - (self._first_image_index or 0)) for image in images]


class _VideoPacket(NamedTuple):
    message_index: int
    stamp: float
    message: Any


class _VideoPacketDecoder:
    """Decodes H.264 or H.265, and drops each frame that may be predicted from a lost or corrupt packet."""

    def __init__(self, codec: str) -> None:
        self.codec = codec
        self.error = ""
        self._context: Any = av.CodecContext.create(codec, "r")
        self._context.options = {"err_detect": "explode", "max_pixels": str(MAX_VIDEO_PIXELS)}
        self._context.thread_type = "SLICE"  # frame threading would delay the output
        self._parser = create_header_parser(codec)
        self._parameter_sets = b""
        self._recent_packets: deque[_VideoPacket] = deque(maxlen=MAX_REORDER_DEPTH)
        self._corrupt_indices = {0}
        """The message indices of the first and the last corrupt packet since the last keyframe."""
        self._last_output: _VideoPacket | None = None

    def add_packet(self, packet: _VideoPacket) -> list[LazyImage]:
        self._recent_packets.append(packet)
        data = bytes(packet.message.data)
        # FFmpeg treats an empty packet as the end of the stream, and one with only parameter sets as corrupt.
        if not data or (self.codec == "h264" and has_only_h264_parameters(data)):
            self._parameter_sets = (self._parameter_sets + data)[-MAX_PARAMETER_BYTES:]
            return []
        data = self._parameter_sets + data
        self._parameter_sets = b""
        # FFmpeg conceals a lost H.264 packet, and then outputs frames that lag behind their stamps.
        if self._parser and (header := self._parser.parse(data)) and header.follows_reference_loss:
            self.mark_corrupt(packet.message_index, "has lost a packet")
        av_packet = av.Packet(data)
        av_packet.pts = packet.message_index
        return self.decode(av_packet)

    def decode(self, av_packet: "av.Packet[Any] | None") -> list[LazyImage]:
        """Return the valid images that the packet completes. None flushes the decoder."""
        try:
            frames = self._context.decode(av_packet)
        except av.FFmpegError:
            cause = f"has a packet that is corrupt, lacks its keyframe, or is over {MAX_VIDEO_PIXELS:,} pixels"
            self.mark_corrupt(self._recent_packets[-1].message_index, cause)
            return []
        return [image for frame in frames if (image := self._accept_frame(frame))]

    def mark_corrupt(self, message_index: int, cause: str) -> None:
        first = min(self._corrupt_indices, default=message_index)
        self._corrupt_indices = {first, max(self._corrupt_indices | {message_index})}
        if not (self._last_output and self.error):
            self.error = f"the {self.codec} video {cause}"

    def _accept_frame(self, frame: Any) -> LazyImage | None:
        """Update the corruption state with a decoded frame, and return its image if it is valid."""
        packet = next((packet for packet in self._recent_packets if packet.message_index == frame.pts), None)
        if packet is None:
            return None
        index = packet.message_index
        if frame.is_corrupt:
            self.mark_corrupt(index, "has a corrupt packet")
        elif frame.key_frame:
            self._corrupt_indices = {corrupt_index for corrupt_index in self._corrupt_indices if corrupt_index > index}
        if min(self._corrupt_indices, default=index + 1) <= index:
            self.error = self.error or f"the {self.codec} video has had no keyframe yet"
            return None
        if not self._corrupt_indices:
            self.error = ""
        previous = self._last_output
        self._last_output = packet
        if previous is not None and index < previous.message_index and packet.stamp < previous.stamp:
            raise StirError(
                f"the {self.codec} video has B-frames but is stamped in decoding order, so its presentation times "
                "are unknown: encode it without B-frames"
            )
        number = index
        if self._context.has_b_frames:  # convert from decoding order to display order
            neighbours = [other for other in self._recent_packets if abs(other.stamp - packet.stamp) < 1]
            number += sum((other.stamp < packet.stamp) - (other.message_index < index) for other in neighbours)
        format_name = _get_format(packet.message)
        return LazyImage(
            number,
            packet.stamp,
            packet.message,
            lambda: demosaic_image(frame.to_ndarray(format="rgb24"), format_name),
            index if frame.key_frame and number == index else None,
        )


def _get_format(message: Any) -> str:
    return str(message.format if hasattr(message, "format") else message.encoding)


def get_codec(message: Any) -> str:
    """Return h264 or hevc, or an empty string for a single image. The format may name the codec or the encoder."""
    if hasattr(message, "step"):
        return ""
    format_name = _get_format(message)
    codec = next((name for name, pattern in _CODEC_PATTERNS.items() if re.search(pattern, format_name.lower())), "")
    if not codec and (not hasattr(message, "format") or re.search("av1|vp[89]|mpeg|theora", format_name.lower())):
        raise StirError(
            f"the video codec {format_name!r} is not supported: publish {', '.join(_CODEC_PATTERNS)} or images"
        )
    return codec
