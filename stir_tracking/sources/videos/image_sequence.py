"""Reads a directory of images whose file names contain frame numbers or times."""

import os
import re
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.sources.images import read_image
from stir_tracking.sources.prefetch import prefetch_results
from stir_tracking.sources.recording import ReadRequest
from stir_tracking.sources.videos.mono_stream import (
    DEFAULT_RATE,
    NUMBER_CLOCK,
    TIME_CLOCK,
    IndexedImage,
    MonoStream,
    compute_median_step,
)

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_DATE_TIME = re.compile(
    r"(?<!\d)(\d{4})[-_.]?(\d\d)[-_.]?(\d\d)[-_t ]?(\d\d)[-_:.h]?(\d\d)[-_:.m]?(\d\d)(?:[-_.,:s]?(\d{1,9}))?(?!\d)"
)
_UNIX_TIME = re.compile(r"(?<!\d)(\d{10})[-_.]?(\d{1,9})(?!\d)")
_DECIMAL = re.compile(r"\d+(?:\.\d+)?")
_TIME_WITH_UNIT = re.compile(r"(\d+(?:\.\d+)?)[_ ]?(s|sec|ms|us|µs|ns)(?![a-z])")
_UNITS_PER_SECOND = {"s": 1, "sec": 1, "ms": 1e3, "us": 1e6, "µs": 1e6, "ns": 1e9}


class ImageSequence(MonoStream):
    def __init__(self, directory: Path, rate: float | None) -> None:
        """Times in the file names are the stamps. Numbers count frames at `rate`, starting from the lowest."""
        paths = [path for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES and path.name[0] != "."]
        if not paths:
            raise StirError(f"{directory} contains no images and no bag: pass a video, an image directory or a bag")
        names = [path.stem.lower() for path in paths]
        mixed_series = f"{directory} contains more than one series of images"
        if len(patterns := sorted({_DECIMAL.sub("#", name) for name in names})) > 1:
            raise StirError(f"{mixed_series} ({', '.join(patterns[:3])}): move each to its own directory")

        if times := _parse_times(names):
            self._paths = dict(enumerate(path for _, path in sorted(zip(times, paths, strict=True))))
            super().__init__(directory, dict(enumerate(sorted(times))), 1 / compute_median_step(times), TIME_CLOCK, 0.0)
            return
        if not (numbers := _parse_frame_numbers(names)):
            raise StirError(
                f"{mixed_series}, as their numbers repeat: move each to its own directory, or number them consecutively"
            )
        step = compute_median_step(numbers)
        if step >= 2 and rate is None and len(numbers) > 3:
            message = (
                f"the images in {directory} are numbered in steps of {step:g}, so they are assumed to be "
                f"{step / DEFAULT_RATE:g} s apart: set `fps` to the increment per second (1000 for milliseconds)"
            )
            warnings.warn(message, StirWarning, stacklevel=1)
        first = min(numbers)
        rate = rate or DEFAULT_RATE
        self._paths = {number - first: path for number, path in sorted(zip(numbers, paths, strict=True))}
        stamps = {number: number / rate for number in self._paths}
        super().__init__(directory, stamps, rate / (step or 1), NUMBER_CLOCK, first / rate)

    def read_images(self, request: ReadRequest, should_prefetch: bool) -> Generator[IndexedImage, None, None]:
        numbers = (number for number in self._paths if request.first <= number <= request.last)
        if should_prefetch:
            jobs = (partial(self._read_image, number) for number in numbers)
            yield from prefetch_results(jobs, lambda result: result.image.nbytes, os.cpu_count() or 1)
        else:
            yield from map(self._read_image, numbers)

    def _read_image(self, number: int) -> IndexedImage:
        return IndexedImage(number, read_image(self._paths[number]))


def _parse_times(names: Sequence[str]) -> list[float] | None:
    """Return each name's time in seconds, or None unless the names contain distinct times."""
    fields = _find_varying_fields(names)
    are_counters = all(compute_median_step(values) == 1 and _are_distinct(values) for values in fields)
    # 20240105_123045_0007 and take2.07 resemble times, but only a counter varies in them.
    if fields and are_counters and not all(map(_DECIMAL.fullmatch, names)):
        return None
    candidates = _generate_time_candidates(names)
    return next((times for times in candidates if _are_distinct(times) and compute_median_step(times) >= 1e-3), None)


def _parse_frame_numbers(names: Sequence[str]) -> list[int] | None:
    """Return each name's number, or None if no integer field is distinct in all names."""
    if len(names) == 1:
        last_field = ["0", *_DECIMAL.findall(names[0])][-1]
        return [int(last_field) if last_field.isdecimal() and len(last_field.lstrip("0")) < 10 else 0]
    return min(filter(_are_distinct, _find_varying_fields(names)), key=compute_median_step, default=None)


def _generate_time_candidates(names: Sequence[str]) -> Iterator[list[float]]:
    """Yield each interpretation of `names` as seconds, the most specific first."""
    if dates := _match_all_names(_DATE_TIME, names):
        with suppress(ValueError):  # the digits are not a valid date
            seconds = [datetime(*map(int, date[:6]), tzinfo=UTC).timestamp() for date in dates]  # type: ignore
            if all(1990 <= int(date[0]) < 2100 for date in dates):
                yield _add_fractions(seconds, [date[6] for date in dates])
    if quantities := _match_all_names(_TIME_WITH_UNIT, names):
        yield [float(value) / _UNITS_PER_SECOND[unit] for value, unit in quantities]
    if matches := _match_all_names(_UNIX_TIME, names):
        times = _add_fractions([float(integer) for integer, _ in matches], [fraction for _, fraction in matches])
        if min(times) >= 1e9 and compute_median_step(times) <= 10:  # otherwise the clock has another origin
            yield times
    for field in zip(*map(_DECIMAL.findall, names), strict=False):
        if any("." in text for text in field):
            yield list(map(float, field))
    for values in _find_varying_fields(names):
        # Frame numbers do not step by thousands. At video rates, the step implies micro- or nanoseconds.
        if (step := compute_median_step(values)) >= 2000:
            yield [value / (1e6 if step < 2e6 else 1e9) for value in values]


def _add_fractions(seconds: Sequence[float], fractions: Sequence[str]) -> list[float]:
    """Add fractional digits to `seconds`. Milli-, micro- and nanoseconds are often printed without leading zeros."""
    width = max(map(len, fractions))
    has_leading_zeros = any(re.match(r"0\d", fraction) for fraction in fractions)
    has_trailing_zeros = any(re.search(r"\d0$", fraction) for fraction in fractions)
    are_integers = not has_leading_zeros and width in (3, 6, 9) and (width == 9 or has_trailing_zeros)
    return [
        integer + int(fraction or 0) / 10 ** (width if are_integers else len(fraction))
        for integer, fraction in zip(seconds, fractions, strict=True)
    ]


def _match_all_names(pattern: re.Pattern[str], names: Sequence[str]) -> list[tuple[str, ...]]:
    """Return each name's groups, or an empty list if any name does not match."""
    groups = [match.groups("") for match in map(pattern.search, names) if match]
    return groups if len(groups) == len(names) else []


def _find_varying_fields(names: Sequence[str]) -> list[list[int]]:
    """Return the values of each integer field that is not constant across `names`."""
    fields = zip(*(map(int, re.findall(r"\d+", name)) for name in names), strict=False)
    return [list(values) for values in fields if len(set(values)) > 1]


def _are_distinct(values: Sequence[float]) -> bool:
    return len(set(values)) == len(values) > 1
