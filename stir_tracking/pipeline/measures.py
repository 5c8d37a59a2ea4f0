"""Measures a run's regions and distances on each tracked frame."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from stir_tracking.auxiliary_points import PointHost
from stir_tracking.errors import StirError
from stir_tracking.frames import Size
from stir_tracking.pipeline.sequence_runner import BACKWARD, FORWARD, TrackedFrame
from stir_tracking.regions import SURFACE, Distance, Pair, Region, RegionMeasurement, check_names
from stir_tracking.regions.image_model import ImageEstimate
from stir_tracking.sources.queries import Query
from stir_tracking.tracks import LOST


class RunMeasurer:
    """A run's regions and pairs. Track `seeds`, the regions' control points, with the ids that follow `points`."""

    def __init__(
        self,
        points: Sequence[Query],
        outlines: Mapping[str, Sequence[Query]],
        pairs: Sequence[Sequence[str | int]],
        image_size: Size,
    ) -> None:
        """`outlines` maps a region's name to its corners. A pair is two point names or ids, and an optional name."""
        self.seeds: list[Query] = []
        self._regions = []
        for name, corners in outlines.items():
            region = _BidirectionalRegion(name, corners, image_size, len(points) + len(self.seeds))
            self._regions.append(region)
            self.seeds += region.seeds
        self._pairs = [_parse_pair(arguments, points) for arguments in pairs]
        check_names(pair.name for pair in self._pairs)

    def track_regions(self, step: TrackedFrame, direction: int, host: PointHost) -> list[ImageEstimate | None]:
        """Fit each region in the image. Call this on the tracker's latest frame, where points can still be added."""
        return [region.track(step, direction, host) for region in self._regions]

    def measure_backward(self, step: TrackedFrame) -> list[RegionMeasurement | None]:
        """Measure a frame of the backward pass. A region that starts on an earlier frame gives None."""
        return self._evaluate_regions(step, BACKWARD)

    def measure_forward(self, step: TrackedFrame) -> tuple[list[RegionMeasurement], list[Distance]]:
        """Measure a frame of the forward pass. A region that has not started yet uses its backward measurement."""
        backward = step.backward_result or [None] * len(self._regions)
        if step.tracks.stereo_fault:  # the fault also invalidates this frame's depth in the backward pass
            backward = [measurement and _invalidate_surface(measurement) for measurement in backward]
        forward = self._evaluate_regions(step, FORWARD)
        regions = (measurement or fallback for measurement, fallback in zip(forward, backward, strict=True))
        distances = (pair.measure(step.tracks) for pair in self._pairs)
        return list(filter(None, regions)), list(filter(None, distances))

    def to_dict(self) -> dict[str, Any]:
        """Return the entries for summary.json."""
        return {
            "regions": [region.metadata for region in self._regions],
            "distances": [{"name": pair.name, "ids": [pair.first, pair.second]} for pair in self._pairs],
        }

    def _evaluate_regions(self, step: TrackedFrame, direction: int) -> list[RegionMeasurement | None]:
        return [
            estimate and region.by_direction[direction].evaluate(estimate, step.tracks)
            for region, estimate in zip(self._regions, step.live_result, strict=True)
        ]


class _BidirectionalRegion:
    """One `Region` per direction, so that the backward pass does not affect the forward pass."""

    def __init__(self, name: str, corners: Sequence[Query], image_size: Size, first_id: int) -> None:
        label_counts = Counter(corner.name for corner in corners if corner.name)
        shapes = [label for label, count in label_counts.items() if count >= 3]
        if len(shapes) > 1:
            raise StirError(f"region {name} contains the shapes {shapes[0]} and {shapes[1]}: use one file per shape")
        outline = [corner[:2] for corner in corners]
        self.by_direction = {direction: Region(name, outline, image_size) for direction in (FORWARD, BACKWARD)}
        self._frame_number = _get_outline_frame(corners)
        seed_pixels = self.by_direction[FORWARD].seeds.tolist()
        self.seeds = [Query(u, v, self._frame_number, f"region {name}") for u, v in seed_pixels]
        self._ids = first_id + np.arange(len(self.seeds))
        self.metadata = {"name": name, "frame": self._frame_number, "outline": outline}

    def track(self, step: TrackedFrame, direction: int, host: PointHost) -> ImageEstimate | None:
        """Return None before the region's first frame. A region is stateful, so pass frames in tracking order."""
        region = self.by_direction[direction]
        if step.number == self._frame_number:
            region.initialize(step.tracks, self._ids, host)
        has_started = direction * (step.number - self._frame_number) >= 0
        return region.track(step.tracks, host) if has_started else None


def _invalidate_surface(region: RegionMeasurement) -> RegionMeasurement:
    if region.space != SURFACE:
        return region
    scalars = ("area", "perimeter", "strain_major", "strain_minor")
    names = (*scalars, *(f"{name}_sigma" for name in scalars), "positions", "local_strains")
    return replace(region, state=LOST, seen=0.0, **{name: getattr(region, name) * np.nan for name in names})


def _get_outline_frame(corners: Sequence[Query]) -> int:
    """Return the corners' frame number. It is sufficient that one corner specifies it."""
    first, *others = [corner for corner in corners if corner.has_explicit_frame] or corners
    for corner in others:
        if corner.frame != first.frame:
            raise StirError(
                f"{corner.location}: this corner is on frame {corner.frame}, but the first is on frame {first.frame}: "
                "draw each outline on one frame, and use one file per outline"
            )
    return first.frame


def _parse_pair(arguments: Sequence[str | int], points: Sequence[Query]) -> Pair:
    if len(arguments) not in (2, 3):
        raise StirError(f"`distance` takes two points and an optional name, not {' '.join(map(str, arguments))!r}")
    first, second = (_find_point_id(argument, points) for argument in arguments[:2])
    default_name = "-".join(points[point_id].name or str(point_id) for point_id in (first, second))
    return Pair(str(arguments[2]) if len(arguments) == 3 else default_name, first, second)


def _find_point_id(name_or_id: str | int, points: Sequence[Query]) -> int:
    matches = [index for index, point in enumerate(points) if point.name and point.name == name_or_id]
    if len(matches) > 1:
        raise StirError(f"`distance`: {len(matches)} points are named {name_or_id}: use unique names")
    if matches:
        return matches[0]
    if str(name_or_id) in map(str, range(len(points))):
        return int(name_or_id)
    names = ", ".join([point.name for point in points if point.name][:10])
    hint = f"a name ({names})" if names else "a name from the points file's column 'name'"
    raise StirError(f"`distance`: there is no point {name_or_id!r}: specify {hint}, or an id below {len(points)}")
