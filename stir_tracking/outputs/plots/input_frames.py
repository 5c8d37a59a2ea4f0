"""Matches the frames in a run's tables to the frames of the input that was tracked."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stir_tracking.errors import StirError
from stir_tracking.frames import Frame, format_size
from stir_tracking.outputs.plots.run_data import RunData

if TYPE_CHECKING:
    from stir_tracking.sources.source import SourceConfig


def resolve_source(run: RunData, input_path: Path | None, left_topic: str | None) -> "SourceConfig":
    """Return the source in the run's summary, with `input_path` and `left_topic` as overrides."""
    from stir_tracking.sources.source import SourceConfig

    hint = "specify the tracked video, image directory or bag with `input`"
    if run.has_input_path:
        source = SourceConfig.from_summary(run.summary)
    elif input_path:
        source = SourceConfig(input_path)
    else:
        raise StirError(f"{run.directory} does not record what was tracked: {hint}")
    source = replace(source, input=input_path or source.input, left_topic=left_topic or source.left_topic)
    if not source.input.exists():
        raise StirError(f"{source.input} does not exist: {hint}")
    return source


class InputFrameReader:
    """Reads the left images of a run's frames. A source that does not match the run raises `StirError`."""

    def __init__(self, run: RunData, source: "SourceConfig", frame_numbers: list[int]) -> None:
        self.path = source.input
        self._image_size = run.summary.get("image_size")
        self._frame_source = source.open(left_only=True)
        self.rate = self._frame_source.rate
        input_numbers, input_stamps = np.array(list(self._frame_source.read_timeline())).reshape(-1, 2).T
        run_numbers = np.array(frame_numbers)
        run_stamps = run.time_axis.stamps[run.time_axis.find_indices(run_numbers)]
        if run.has_input_path:
            indices = np.searchsorted(input_numbers, run_numbers).clip(0, len(input_numbers) - 1)
            is_matched = input_numbers[indices] == run_numbers
            # A summary without "source" is from the first release, which derived stamps from the frame count.
            if "source" in run.summary and run.time_axis.has_stamps:
                is_matched &= abs(input_stamps[indices] - run_stamps) < 0.5 / self.rate
            if not is_matched.all():
                missing = is_matched.argmin()
                raise self._build_error(f"it has no frame {run_numbers[missing]} at {run_stamps[missing]:.2f} s")
        else:  # a recorded topic numbers its messages, which may skip images, so match the nearest stamp
            order = input_stamps.argsort()
            midpoints = (input_stamps[order][1:] + input_stamps[order][:-1]) / 2
            indices = order[np.searchsorted(midpoints, run_stamps)]
            is_matched = (abs(input_stamps[indices] - run_stamps) < 0.25 / self.rate) & run.time_axis.has_stamps
            if is_matched.mean() < 0.5:
                raise self._build_error("its stamps differ from those in the tables")
        matched_numbers = input_numbers[indices[is_matched]].astype(int).tolist()
        self._run_number_by_input = dict(zip(matched_numbers, run_numbers[is_matched].tolist(), strict=True))
        self.frame_numbers = list(self._run_number_by_input.values())
        """The run's frames that have an input frame."""

    def read_frames(self, frame_numbers: list[int]) -> Generator[tuple[int, Frame], None, None]:
        """Yield each of the run's `frame_numbers` with its input frame. Corrupt frames are skipped."""
        requested = set(frame_numbers)
        input_numbers = {number for number, run_number in self._run_number_by_input.items() if run_number in requested}
        if not input_numbers:
            return
        with closing(self._frame_source.read_range(min(input_numbers), max(input_numbers))) as frames:
            for frame in frames:
                if self._image_size and list(frame.size) != self._image_size:
                    sizes = f"{format_size(frame.size)}, not {format_size(self._image_size)}"
                    raise self._build_error(f"its images are {sizes}")
                if frame.number in input_numbers:
                    yield self._run_number_by_input[frame.number], frame

    def _build_error(self, cause: str) -> StirError:
        return StirError(f"{self.path} is not what was tracked, because {cause}: specify the correct `input`")
