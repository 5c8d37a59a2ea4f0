"""Parses the frame counter in H.264, H.265 and MPEG-1/2 headers. Unlike a stamp, it is independent of frame rate."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

MAX_HEADER_BYTES = 512
_START_CODE = re.compile(b"\0\0\1")
_H264_SLICE = 1
_H264_IDR_SLICE = 5
_H264_SPS = 7
_H264_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
_HEVC_IDR_TYPES = (19, 20)
_HEVC_IRAP_TYPES = range(16, 24)
_HEVC_VPS = 32
_HEVC_SPS = 33
_HEVC_PPS = 34


class FrameHeader(NamedTuple):
    counter: int
    """Increases by a constant step in display order, and may restart at a keyframe."""
    modulus: int
    is_keyframe: bool = False
    follows_reference_loss: bool | None = None
    """Whether a reference frame is missing just before this one, in decoding order. None if the codec omits this."""


def _split_nal_units(data: bytes, length_size: int = 0) -> Iterator[bytes]:
    """Yield the first bytes of each NAL unit. `length_size` is that of their length prefix, or 0 for start codes."""
    if not length_size:
        yield from (data[match.end() : match.end() + MAX_HEADER_BYTES] for match in _START_CODE.finditer(data))
        return
    offset = 0
    while offset + length_size < len(data):
        start = offset + length_size
        offset = start + int.from_bytes(data[offset:start])
        yield data[start : min(offset, start + MAX_HEADER_BYTES)]


class _BitReader:
    """Each method raises `ValueError` at the end of the unit."""

    def __init__(self, unit: bytes) -> None:
        data = unit.replace(b"\0\0\3", b"\0\0")  # emulation prevention
        self._value = int.from_bytes(data)
        self._bit_count = 8 * len(data)

    def read_bits(self, count: int) -> int:
        if count > self._bit_count:
            raise ValueError("the NAL unit is truncated")
        self._bit_count -= count
        bits = self._value >> self._bit_count
        self._value -= bits << self._bit_count
        return bits

    def read_golomb(self) -> int:
        """Read an unsigned Exp-Golomb code."""
        return self.read_bits(2 * (self._bit_count - self._value.bit_length()) + 1) - 1

    def skip_golombs(self, count: int) -> None:
        for _ in range(count):
            self.read_golomb()


class HeaderParser(ABC):
    """Must receive every packet, in decoding order."""

    def __init__(self, extradata: bytes = b"") -> None:
        self._length_size = 0
        if extradata:
            with suppress(ValueError, IndexError):
                self._read_extradata(extradata)

    def parse(self, packet: bytes) -> FrameHeader | None:
        """Return None for a packet without a readable frame header."""
        with suppress(ValueError):  # truncated, which the decoder reports
            for unit in _split_nal_units(packet, self._length_size):
                if header := self._read_unit(_BitReader(unit)):
                    return header
        return None

    def _read_extradata(self, extradata: bytes) -> None:
        self.parse(extradata)

    @abstractmethod
    def _read_unit(self, bits: _BitReader) -> FrameHeader | None:
        """Parse one NAL unit, and return its header if it starts a frame."""


def create_header_parser(codec: str, extradata: bytes = b"") -> HeaderParser | None:
    parser_types: dict[str, type[HeaderParser]] = {
        "h264": _H264Parser,
        "hevc": _HevcParser,
        "mpeg1video": _MpegParser,
        "mpeg2video": _MpegParser,
    }
    return parser_types[codec](extradata) if codec in parser_types else None


def has_only_h264_parameters(packet: bytes) -> bool:
    unit_types = (unit[0] & 31 for unit in _split_nal_units(packet) if unit)
    has_slice = any(_H264_SLICE <= unit_type <= _H264_IDR_SLICE for unit_type in unit_types)
    return packet.startswith((b"\0\0\1", b"\0\0\0\1")) and not has_slice


class _MpegParser(HeaderParser):
    """The counter is temporal_reference."""

    def _read_unit(self, bits: _BitReader) -> FrameHeader | None:
        return None if bits.read_bits(8) else FrameHeader(bits.read_bits(10), 1 << 10)


class _H264Parser(HeaderParser):
    """The counter is pic_order_cnt_lsb, or frame_num in a stream that has none."""

    _frame_number_bits = _order_bits = _colour_plane_bits = _last_reference = 0
    _has_fields = False

    def _read_extradata(self, extradata: bytes) -> None:
        if extradata[0] != 1:
            return super()._read_extradata(extradata)
        self._length_size = (extradata[4] & 3) + 1  # avcC
        self._read_unit(_BitReader(extradata[8:]))
        return None

    def _read_unit(self, bits: _BitReader) -> FrameHeader | None:
        is_reference = bits.read_bits(3)
        unit_type = bits.read_bits(5)
        if unit_type == _H264_SPS:
            self._read_sequence_parameters(bits)
        if unit_type not in (_H264_SLICE, _H264_IDR_SLICE) or not self._frame_number_bits:
            return None
        bits.skip_golombs(3)  # first macroblock, slice type, picture parameter set
        bits.read_bits(self._colour_plane_bits)
        frame_number = bits.read_bits(self._frame_number_bits)
        modulus = 1 << self._frame_number_bits
        is_idr = unit_type == _H264_IDR_SLICE
        follows_loss = not is_idr and (frame_number - self._last_reference) % modulus > 1
        if is_reference:
            self._last_reference = frame_number
        if not self._order_bits:
            return FrameHeader(frame_number, modulus, is_idr, follows_loss)
        if self._has_fields and bits.read_bits(1):
            bits.read_bits(1)  # bottom_field_flag
        if is_idr:
            bits.skip_golombs(1)  # idr_pic_id
        return FrameHeader(bits.read_bits(self._order_bits), 1 << self._order_bits, is_idr, follows_loss)

    def _read_sequence_parameters(self, bits: _BitReader) -> None:
        profile = bits.read_bits(24) >> 16
        self._colour_plane_bits = 0
        bits.skip_golombs(1)  # SPS id
        if profile in _H264_HIGH_PROFILES:
            if is_444 := bits.read_golomb() == 3:
                self._colour_plane_bits = 2 * bits.read_bits(1)
            bits.skip_golombs(2)  # bit depths
            if bits.read_bits(2) & 1:
                for index in range(12 if is_444 else 8):
                    if bits.read_bits(1):
                        _skip_scaling_list(bits, 16 if index < 6 else 64)
        frame_number_bits = min(bits.read_golomb() + 4, 16)
        order_type = bits.read_golomb()
        self._frame_number_bits = frame_number_bits
        self._order_bits = min(bits.read_golomb() + 4, 16) if order_type == 0 else 0
        if self._order_bits:
            bits.skip_golombs(1)  # max_num_ref_frames
            bits.read_bits(1)  # gaps_in_frame_num_value_allowed_flag
            bits.skip_golombs(2)  # width, height
            self._has_fields = not bits.read_bits(1)


def _skip_scaling_list(bits: _BitReader, length: int) -> None:
    scale = 8
    for _ in range(length):
        code = bits.read_golomb()
        if not (scale := (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256):
            return


class _HevcParser(HeaderParser):
    """The counter is slice_pic_order_cnt_lsb."""

    _order_bits = _colour_plane_bits = _output_flag_bits = _extra_bits = 0

    def _read_extradata(self, extradata: bytes) -> None:
        if extradata[0] != 1:
            return super()._read_extradata(extradata)
        self._length_size = (extradata[21] & 3) + 1  # hvcC
        offset = 23
        for _ in range(extradata[22]):
            unit_count = int.from_bytes(extradata[offset + 1 : offset + 3])
            offset += 3
            for _ in range(unit_count):
                start = offset + 2
                offset = start + int.from_bytes(extradata[offset:start])
                self._read_unit(_BitReader(extradata[start:offset]))
        return None

    def _read_unit(self, bits: _BitReader) -> FrameHeader | None:
        unit_type = bits.read_bits(16) >> 9 & 63
        if unit_type == _HEVC_SPS:
            self._read_sequence_parameters(bits)
        elif unit_type == _HEVC_PPS:
            bits.skip_golombs(2)  # PPS id, SPS id
            flags = bits.read_bits(5)  # dependent slices, output_flag_present_flag, num_extra_slice_header_bits
            self._output_flag_bits = flags >> 3 & 1
            self._extra_bits = flags & 7
        if unit_type >= _HEVC_VPS or not self._order_bits or not bits.read_bits(1):  # first_slice_segment_in_pic_flag
            return None
        if unit_type in _HEVC_IDR_TYPES:
            return FrameHeader(0, 1 << self._order_bits, is_keyframe=True)
        if unit_type in _HEVC_IRAP_TYPES:
            bits.read_bits(1)  # no_output_of_prior_pics_flag
        bits.skip_golombs(1)  # picture parameter set
        bits.read_bits(self._extra_bits)
        bits.skip_golombs(1)  # slice type
        bits.read_bits(self._output_flag_bits + self._colour_plane_bits)
        return FrameHeader(bits.read_bits(self._order_bits), 1 << self._order_bits, unit_type in _HEVC_IRAP_TYPES)

    def _read_sequence_parameters(self, bits: _BitReader) -> None:
        sublayer_count = bits.read_bits(8) >> 1 & 7
        bits.read_bits(96)  # general profile, tier and level
        if sublayer_count:
            flags = [bits.read_bits(2) for _ in range(8)][:sublayer_count]
            bits.read_bits(sum(88 * (flag >> 1) + 8 * (flag & 1) for flag in flags))
        bits.skip_golombs(1)  # SPS id
        self._colour_plane_bits = 2 * bits.read_bits(1) if bits.read_golomb() == 3 else 0
        bits.skip_golombs(2)  # width, height
        bits.skip_golombs(4 * bits.read_bits(1) + 2)  # conformance window, bit depths
        self._order_bits = min(bits.read_golomb() + 4, 16)
