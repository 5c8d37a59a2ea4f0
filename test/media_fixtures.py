"""Writes small videos, image directories and bags, each of whose images encodes its own index."""

from fractions import Fraction

import av
import cv2
import numpy as np
from PIL import Image
from rosbags.rosbag2 import Writer

from stir_tracking.outputs.bag_writer import BagWriter
from stir_tracking.sources.bags.bag import open_bag
from stir_tracking.sources.messages.topic_decoder import COMPRESSED_TYPE, FFMPEG_TYPE, FOXGLOVE_TYPE

LOW_LATENCY = {"tune": "zerolatency", "g": "8"}
_TEXTURE = np.random.default_rng(0).integers(60, 190, (32, 64, 1), np.uint8).repeat(3, 2)
_PANORAMA = cv2.resize(np.random.default_rng(0).integers(40, 215, (8, 24, 3), np.uint8), (288, 96))
BAG_IMAGES = [np.ascontiguousarray(_PANORAMA[:, 4 * index : 4 * index + 128]) for index in range(40)]


def create_indexed_image(index):
    """Return a 64x64 image whose lower half encodes `index` as a grey level."""
    return np.vstack([np.roll(_TEXTURE, index, 1), np.full_like(_TEXTURE, 20 + 5 * index)])


def decode_image_index(image):
    return None if image is None else round((image[40:].mean() - 20) / 5)


def write_indexed_video(path, indices, codec="libx264", rate=25, **options):
    """Encode each index's image at time index / rate, with a keyframe every 10 frames."""
    if codec in ("libx264", "mpeg4", "mpeg2video"):  # disable scene cut keyframes
        options["sc_threshold"] = "0" if codec == "libx264" else "1000000000"
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, options={"g": "10", **options})
        encoder = stream.codec_context
        encoder.width, encoder.height = 64, 64
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.bit_rate = 2_000_000
        for index in indices:
            frame = av.VideoFrame.from_ndarray(create_indexed_image(index), "rgb24")
            frame.pts = index
            frame.time_base = 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_indexed_images(directory, indices, format_name="{:04}".format):
    directory.mkdir()
    for index in indices:
        Image.fromarray(create_indexed_image(index)).save(directory / f"{format_name(index)}.png", compress_level=0)
    return directory


def corrupt_packet(path, packet_index, kept_fraction=0.0):
    """Overwrite a packet's payload, except for its first `kept_fraction`."""
    with av.open(str(path)) as container:
        packet = bytes(list(container.demux(video=0))[packet_index])
    corrupted = (packet[: int(kept_fraction * len(packet))] + b"\xff\0" * len(packet))[: len(packet)]
    path.write_bytes(path.read_bytes().replace(packet, corrupted))


def zero_two_packets(path, first_index):
    """Overwrite two consecutive packets, including the container's headers between them."""
    with av.open(str(path)) as container:
        offsets = [packet.pos for packet in container.demux(video=0)]
    start, end = offsets[first_index], offsets[first_index + 2]
    data = bytearray(path.read_bytes())
    data[start:end] = bytes(end - start)
    path.write_bytes(data)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def identify_bag_image(image):
    """Return the index in `BAG_IMAGES` of a decoded image."""
    errors = [np.abs(image.astype(int) - candidate).mean() for candidate in BAG_IMAGES]
    assert min(errors) < 6
    return int(np.argmin(errors))


def encode_packets(count, encoder="libx264", options=LOW_LATENCY):
    """Return (image index, data) for the first `count` of `BAG_IMAGES`, in decoding order."""
    context = av.CodecContext.create(encoder, "w")
    context.width, context.height = 128, 96
    context.pix_fmt = "yuv420p"
    context.time_base = Fraction(1, 25)
    context.options = options
    frames = [av.VideoFrame.from_ndarray(image) for image in BAG_IMAGES[:count]]
    for index, frame in enumerate(frames):
        frame.pts = index
    packets = [packet for frame in [*frames, None] for packet in context.encode(frame)]
    return [(packet.pts, np.frombuffer(bytes(packet), np.uint8)) for packet in packets]


def create_video_bag(path, packets, message_type=COMPRESSED_TYPE, format_name="h264"):
    """Record `packets` in list order, with stamps of 100 + index / 25 seconds, and return the opened bag."""
    with Writer(path, version=8) as writer:
        bag = BagWriter(writer)
        connection = writer.add_connection("/left/image_raw/ffmpeg", message_type, typestore=bag.store)
        for order, (index, data) in enumerate(packets):
            stamp = bag.create_message(
                "builtin_interfaces/msg/Time", sec=100 + index // 25, nanosec=index % 25 * 40_000_000
            )
            header = bag.create_message("std_msgs/msg/Header", stamp=stamp, frame_id="")
            fields = {
                COMPRESSED_TYPE: {"header": header, "format": format_name},
                FOXGLOVE_TYPE: {"timestamp": stamp, "frame_id": "", "format": format_name},
                FFMPEG_TYPE: {"header": header, "encoding": format_name, "width": 128, "height": 96}
                | {"pts": index, "flags": 0, "is_bigendian": False},
            }[message_type]
            message = bag.create_message(message_type, data=data, **fields)
            writer.write(connection, 10**11 + order * 40_000_000, bag.store.serialize_cdr(message, message_type))
    return open_bag(path)
