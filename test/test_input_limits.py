"""Parsers bound their memory use, and reject malformed text and images with a one-line error."""

import struct
import zlib
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies
from PIL import Image

from stir_tracking import StirError
from stir_tracking.sources.images import decode_image, read_image
from stir_tracking.utils.text import escape_cell, parse_json, parse_yaml, read_text, unescape_cell


def create_alias_bomb(first, template):
    """Return YAML in which each of 39 anchors expands to two copies of the previous one."""
    return f"a0: &a0 {first}\n" + "".join(f"a{i}: &a{i} {template.replace('@', f'*a{i - 1}')}\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (create_alias_bomb("[1]", "[@, @]"), "aliases"),
        (create_alias_bomb("{k: 1}", "{<<: [@, @]}"), "aliases"),
        ("M1: &a [*a]", "aliases"),
        ("a: &a '" + "x" * 100_000 + "'\nb: [" + "*a," * 1000 + "]", "aliases"),
        ("[" * 100_000, "nested"),
        ("- " * 1000, "nested"),
        ("a: " + "1:" * 100_000 + "1", "characters"),
        ("a: !!bool maybe", "not valid YAML"),
        ("a: 2024-13-45", "not valid YAML"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[:12],
)
def test_expanding_or_invalid_yaml_is_rejected(text, cause):
    with pytest.raises(StirError, match=f"^file .*{cause}"):
        parse_yaml(text, "file")


def test_yaml_aliases_are_resolved():
    assert parse_yaml("D1: &id001 [0, 1]\nD2: *id001", "file") == {"D1": [0, 1], "D2": [0, 1]}


@pytest.mark.parametrize("text", ["[" * 100_000, '{"a":' * 500 + "1" + "}" * 500, "[" * 33 + "]" * 33], ids=len)
def test_deeply_nested_json_is_rejected(text):
    with pytest.raises(StirError, match="nested"):
        parse_json(text, "file")


def test_json_at_the_depth_limit_is_accepted():
    assert parse_json("[" * 32 + "]" * 32, "file")


def test_duplicate_json_key_with_an_equal_value_is_accepted():
    assert parse_json('{"25": [1], "25": [1]}', "file") == {"25": [1]}


def test_duplicate_json_key_with_another_value_is_rejected():
    with pytest.raises(StirError, match=r"^file .*'25'"):
        parse_json('{"a": {"25": [1], "25": [2]}}', "file")


def test_endless_file_is_rejected():
    with pytest.raises(StirError, match="larger than"):
        read_text(Path("/dev/zero"), 1 << 20)


@given(strategies.text("'=+-@ \t1a", max_size=5))
def test_cell_escaping_round_trips(name):
    assert unescape_cell(escape_cell(name)) == name


@given(strategies.text("'=+-@ \t1a", max_size=5))
def test_escaped_cell_is_not_a_formula(name):
    cell = escape_cell(name)
    assert cell.lstrip()[:1] not in set("=+-@") or cell[1:].isdecimal()


def encode_image(pixels, image_format, **options):
    file = BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


@pytest.mark.parametrize("size", [(30_000, 30_000), (10_000, 10_000), (8193, 1)])
def test_oversized_image_is_rejected_by_its_header(size, recwarn):
    data = encode_image(np.zeros((1, 1), np.uint8), "PNG")
    header = b"IHDR" + struct.pack(">II", *size) + data[24:29]
    with pytest.raises(StirError, match="1 to 8192"):
        decode_image(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "the image")
    assert not recwarn


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM"])
def test_truncated_image_is_rejected(image_format):
    data = encode_image(np.random.default_rng(0).integers(0, 255, (64, 48, 3), np.uint8), image_format)
    assert decode_image(data, "the image").shape == (64, 48, 3)
    with pytest.raises(StirError, match="truncated"):
        decode_image(data[: len(data) * 2 // 3], "the image")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_exif_orientation_is_applied(image_format, tmp_path):
    upright = np.zeros((16, 32, 3), np.uint8)
    upright[:8, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # orientation: rotate clockwise
    (tmp_path / "image").write_bytes(encode_image(np.rot90(upright), image_format, exif=exif))
    np.testing.assert_allclose(read_image(tmp_path / "image"), upright * 1.0, atol=8)
