"""The specification of a `stir track` run, and the queries that it resolves to."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stir_tracking.errors import StirError, StirWarning
from stir_tracking.pipeline.frame_sequence import FrameSequence, RecordingSequence
from stir_tracking.settings import TrackerSettings
from stir_tracking.sources.grid import find_first_illuminated_frame, generate_grid_points
from stir_tracking.sources.images import read_mask
from stir_tracking.sources.queries import Query, convert_queries_to_pixels
from stir_tracking.sources.source import SourceConfig


@dataclass(frozen=True)
class TrackingJob:
    """The fields from `grid` to `units` are named as the flags of `stir track`, and are keys in summary.json."""

    source: SourceConfig
    points: Sequence[Query] = ()
    regions: Mapping[str, Sequence[Query]] = field(default_factory=dict)
    """The vertices of each outline, by region name."""
    distances: Sequence[Sequence[str | int]] = ()
    """Two points and an optional name per distance. A point is identified by its name, or else by its id."""
    grid: int | None = None
    """The point count along the longer side. None: a default grid if there are no `points`. 0: no grid."""
    mask: Path | None = None
    start: str | None = None
    end: str | None = None
    backward: bool = False
    video: bool = False
    units: str = "auto"
    settings: TrackerSettings = field(default_factory=TrackerSettings)
    files: Mapping[str, Any] = field(default_factory=dict)
    """The path, or list of paths, that the points and the regions were read from. The run overwrites none of them."""

    @property
    def input_paths(self) -> list[Path]:
        groups = [value if isinstance(value, list) else [value] for value in (self.mask, *self.files.values())]
        return [*self.source.files, *(path for paths in groups for path in paths if path)]

    def resolve_queries(self, queries: Sequence[Query], sequence: FrameSequence) -> list[Query]:
        """Return `queries` in pixels. With `start`, a query without a frame is on the first frame of `sequence`."""
        resolved = convert_queries_to_pixels(queries, sequence.size, self.units) if queries else []
        if not self.start:
            return resolved
        first_number = sequence.first_number
        for query in resolved:
            if query.has_explicit_frame and query.frame < first_number:
                raise StirError(
                    f"{query.location}: frame {query.frame} is before `start`, which is frame {first_number}: "
                    "use a later frame, or start earlier"
                )
        return [query if query.has_explicit_frame else query._replace(frame=first_number) for query in resolved]

    def build_grid_queries(self, sequence: RecordingSequence) -> list[Query]:
        """Return the grid's points, on the first illuminated frame of `sequence`."""
        if self.grid == 0 or (self.grid is None and self.points):
            if self.mask:
                raise StirError("`mask` restricts a grid, but there is no grid: add `grid`, or omit `points`")
            return []
        mask = read_mask(self.mask) if self.mask else None
        first_number = sequence.first_frame.number or 0
        with closing(sequence.recording.read_range(first_number, sequence.frame_range.last)) as frames:
            frame = find_first_illuminated_frame(frames)
        pixels = generate_grid_points(frame.left, self.grid, mask)
        number = frame.number or 0
        if len(pixels) > self.settings.max_points:
            raise StirError(
                f"the grid has {len(pixels)} points, more than the limit of {self.settings.max_points}: "
                "decrease `grid`, or increase `max_points`"
            )
        if number > first_number:
            message = f"the grid starts on frame {number}, because the earlier frames are darker"
            warnings.warn(message, StirWarning, stacklevel=1)
        return [Query(u, v, number, "the grid") for u, v in pixels.tolist()]
