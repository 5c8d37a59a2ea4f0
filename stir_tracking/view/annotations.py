"""The user's points, regions, distances and labels. The page sends all of them after each edit, as in work.json."""

import math
import re
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stir_tracking.datasets.labelled import CHECKED_ORIGINS, HIDDEN
from stir_tracking.errors import StirError
from stir_tracking.frames import Size
from stir_tracking.regions import Region, check_names

Pixel = tuple[float, float]
MAX_FILE_NAME_BYTES = 240
MAX_LABEL_RATE = 1000  # frames per second


class PointAnnotation(NamedTuple):
    id: str
    name: str
    frame: int
    pixel: Pixel


class RegionAnnotation(NamedTuple):
    id: str
    name: str
    frame: int
    corners: tuple[Pixel, ...]


class DistanceAnnotation(NamedTuple):
    id: str
    endpoints: tuple[PointAnnotation, PointAnnotation]
    custom_name: str

    @property
    def name(self) -> str:
        """The name in distances.csv."""
        return self.custom_name or "-".join(point.name for point in self.endpoints)


class LabelAnnotation(NamedTuple):
    pixel: Pixel | None
    """None if the point is hidden."""
    label_type: str
    """The value of `how` in labels.json."""


@dataclass(frozen=True)
class Annotations:
    points: list[PointAnnotation]
    regions: list[RegionAnnotation]
    distances: list[DistanceAnnotation]
    labels: dict[str, dict[int, LabelAnnotation]]
    """By point id, then by frame number."""
    start_frame: int | None
    end_frame: int | None
    should_track_backward: bool


def create_empty_document() -> dict[str, Any]:
    """Return the JSON form of no annotations.

    `draft` is an outline that is not closed yet. `removed_points` keep their labels, and can be restored.
    """
    return {
        "points": [],
        "regions": [],
        "distances": [],
        "labels": {},
        "start": None,
        "end": None,
        "backward": False,
        "label_rate": 1.0,
        "draft": None,
        "removed_points": [],
    }


@dataclass(frozen=True)
class AnnotationParser:
    """Validates the JSON form of annotations against a recording."""

    image_size: Size
    frame_numbers: Container[int]

    def parse_document(self, document: Any) -> Annotations:
        """Raise `StirError` only for data that the page never sends. `find_item_errors` reports the user's errors."""
        try:
            return self._parse_fields(document)
        except StirError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise StirError(f"the annotations are malformed: {error!r:.80}") from None

    def _parse_fields(self, document: Any) -> Annotations:
        ids = [item["id"] for key in ("points", "removed_points", "regions", "distances") for item in document[key]]
        are_ids_valid = len(set(ids)) == len(ids) and all(re.fullmatch(r"[\w-]+", item_id) for item_id in ids)
        _require(are_ids_valid, ids, "a list of unique ids")
        _require(isinstance(document["backward"], bool), document["backward"], "a boolean")
        _require(0 < document["label_rate"] <= MAX_LABEL_RATE, document["label_rate"], "a valid label rate")
        if document["draft"] is not None:
            self._parse_region({"id": "", "name": ""} | document["draft"])
        points = {item["id"]: self._parse_point(item) for item in document["points"]}
        all_points = points | {item["id"]: self._parse_point(item) for item in document["removed_points"]}
        return Annotations(
            points=list(points.values()),
            regions=[self._parse_region(item) for item in document["regions"]],
            distances=[_parse_distance(item, points) for item in document["distances"]],
            labels={
                all_points[point_id].id: self._parse_labels(labels) for point_id, labels in document["labels"].items()
            },
            start_frame=_parse_range_limit(document["start"]),
            end_frame=_parse_range_limit(document["end"]),
            should_track_backward=document["backward"],
        )

    def _parse_frame(self, value: Any) -> int:
        _require(type(value) is int and value in self.frame_numbers, value, "a frame of the recording")
        return int(value)

    def _parse_pixel(self, value: Any) -> Pixel:
        u, v = value
        width, height = self.image_size
        _require(0 <= u <= width - 1 and 0 <= v <= height - 1, value, "a pixel in the image")
        return float(u), float(v)

    def _parse_point(self, item: Any) -> PointAnnotation:
        name = _parse_name(item["name"])
        return PointAnnotation(item["id"], name, self._parse_frame(item["frame"]), self._parse_pixel(item["at"]))

    def _parse_region(self, item: Any) -> RegionAnnotation:
        corners = tuple(map(self._parse_pixel, item["corners"]))
        return RegionAnnotation(item["id"], _parse_name(item["name"]), self._parse_frame(item["frame"]), corners)

    def _parse_labels(self, labels_by_frame: Any) -> dict[int, LabelAnnotation]:
        labels = {}
        for frame, label in labels_by_frame.items():
            _require(label["how"] in CHECKED_ORIGINS, label["how"], "a label type")
            pixel = None if label["how"] == HIDDEN else self._parse_pixel(label["at"])
            labels[self._parse_frame(int(frame))] = LabelAnnotation(pixel, label["how"])
        return labels


def find_item_errors(annotations: Annotations, image_size: Size) -> dict[str, str]:
    """Return the errors that prevent tracking, by the id of the point, region or distance."""
    errors = {}
    for items in (annotations.points, annotations.regions, annotations.distances):
        name_counts = Counter(item.name for item in items)
        for item in items:
            try:
                check_names([item.name] * name_counts[item.name])
                if isinstance(item, RegionAnnotation):
                    _validate_region(item, image_size)
            except StirError as error:
                errors[item.id] = str(error)
    # In the equivalent command, such a name would be parsed as a flag.
    for distance in annotations.distances:
        names_by_id = {point.id: point.name for point in distance.endpoints} | {distance.id: distance.custom_name}
        for item_id, name in names_by_id.items():
            if name.startswith("-"):
                errors[item_id] = "the name of a distance or of its endpoint cannot begin with a dash"
    return errors


def find_range_error(annotations: Annotations, frame_numbers: Iterable[int]) -> str:
    """Return why the annotations' frame range cannot be tracked, or an empty string."""
    start = annotations.start_frame or 0
    end = math.inf if annotations.end_frame is None else annotations.end_frame
    if not any(start <= number <= end for number in frame_numbers):
        return f"There is no frame from {start} to {'the last' if end == math.inf else end}: change the range."
    items: list[PointAnnotation | RegionAnnotation] = [*annotations.points, *annotations.regions]
    for item in items:
        if not start <= item.frame <= end:
            limit = f"starts at frame {start}" if item.frame < start else f"ends at frame {end}"
            return f"{item.name} was added on frame {item.frame}, but the range {limit}: extend it, or remove the item."
    return ""


def _validate_region(region: RegionAnnotation, image_size: Size) -> None:
    Region(region.name, region.corners, image_size)
    if "/" in region.name or len(region.name.encode()) > MAX_FILE_NAME_BYTES or region.name != region.name.strip(" ."):
        raise StirError("the name is used as a file name: use a short name with no slash, and no dot at either end")


def _parse_distance(item: Any, points: dict[str, PointAnnotation]) -> DistanceAnnotation:
    first_id, second_id = item["ends"]
    return DistanceAnnotation(item["id"], (points[first_id], points[second_id]), _parse_name(item.get("name", "")))


def _parse_name(value: Any) -> str:
    _require(isinstance(value, str), value, "a string")
    return str(value)


def _parse_range_limit(value: Any) -> int | None:
    _require(value is None or (type(value) is int and value >= 0), value, "a frame number")
    return None if value is None else int(value)


def _require(is_valid: bool, value: Any, expected: str) -> None:
    if not is_valid:
        raise StirError(f"{value!r:.60} is not {expected}")
