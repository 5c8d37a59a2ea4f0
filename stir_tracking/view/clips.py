"""Writes the labels as clips that `stir evaluate` scores, and compares saved clips with the current labels."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from stir_tracking.datasets.labelled import CHOSEN, UNCHECKED, write_labels
from stir_tracking.errors import StirError
from stir_tracking.outputs.video import open_h264_writer
from stir_tracking.utils.output_directory import move_to_backup, stage_outputs
from stir_tracking.utils.text import read_json
from stir_tracking.view.annotations import Annotations, LabelAnnotation, PointAnnotation
from stir_tracking.view.recording import OpenRecording

CLIP_FILE_PATTERNS = ("*/video.mp4", "*/labels.json")
X264_CRF = 8


class ClipPlan(NamedTuple):
    name: str
    frame_numbers: list[int]
    labels: dict[int, list[LabelAnnotation | None]]
    """Each point's label, by index into `frame_numbers`. Index 0 has the queries."""

    @property
    def label_count(self) -> int:
        return sum(label is not None for index, row in self.labels.items() if index > 0 for label in row)


def plan_clips(annotations: Annotations, recording: OpenRecording, clips_directory: Path) -> list[ClipPlan]:
    """Return one clip per query frame of the labelled points, because a clip's queries are on its first frame."""
    labels = annotations.labels
    points_by_query_frame: dict[int, list[PointAnnotation]] = {}
    for point in annotations.points:
        if any(frame > point.frame for frame in labels.get(point.id, {})):
            points_by_query_frame.setdefault(point.frame, []).append(point)
    plans = []
    for query_frame, points in points_by_query_frame.items():
        labelled_frames = sorted({frame for point in points for frame in labels[point.id] if frame > query_frame})
        first_index = bisect_left(recording.frame_numbers, query_frame)
        last_index = bisect_left(recording.frame_numbers, labelled_frames[-1])
        name = f"{clips_directory.parent.name}-from-{query_frame}"
        plan = ClipPlan(name, recording.frame_numbers[first_index : last_index + 1], {})
        plan.labels[0] = [LabelAnnotation(point.pixel, CHOSEN) for point in points]
        for frame in labelled_frames:
            plan.labels[bisect_left(plan.frame_numbers, frame)] = [labels[point.id].get(frame) for point in points]
        plans.append(plan)
    return plans


def are_clips_outdated(plans: list[ClipPlan], clips_directory: Path) -> bool:
    """Return whether `clips_directory` contains clips whose labels differ from `plans`."""
    try:
        saved_labels = {clip.name: read_json(clip / "labels.json") for clip in _list_clips(clips_directory)}
    except StirError:
        return True
    planned_labels = {
        plan.name: {str(index): list(map(_to_json_value, row)) for index, row in plan.labels.items()} for plan in plans
    }
    return bool(saved_labels) and saved_labels != planned_labels


def write_clips(
    plans: list[ClipPlan], recording: OpenRecording, clips_directory: Path, on_progress: Callable[[int, int], None]
) -> list[Path]:
    """Write the clips, back up earlier clips that are not in `plans`, and return the paths of those backups.

    `on_progress` receives the written and the total frame count.
    """
    if not plans and not _list_clips(clips_directory):
        raise StirError("there are no labels yet: move or confirm a point on a frame after the one it was added on")
    frame_counter = count(1)
    frame_count = sum(len(plan.frame_numbers) for plan in plans)
    with stage_outputs(clips_directory, "view", CLIP_FILE_PATTERNS) as staging_directory:
        for plan in plans:
            clip = staging_directory / plan.name
            clip.mkdir()
            _write_video(recording, plan, clip / "video.mp4", lambda: on_progress(next(frame_counter), frame_count))
            write_labels(clip, plan.labels)
        planned_names = {plan.name for plan in plans}
        obsolete_clips = [clip for clip in _list_clips(clips_directory) if clip.name not in planned_names]
        return [move_to_backup(clip, clips_directory.parent) for clip in obsolete_clips]


def _list_clips(clips_directory: Path) -> list[Path]:
    """Directories that are not named NAME-from-FRAME belong to the user, and are ignored."""
    label_paths = sorted(clips_directory.glob("*-from-*/labels.json"))
    return [path.parent for path in label_paths if path.parent.name.rpartition("-from-")[2].isdecimal()]


def _to_json_value(label: LabelAnnotation | None) -> dict[str, Any]:
    if label is None:
        return {"how": UNCHECKED}
    return {"at": None if label.pixel is None else list(label.pixel), "how": label.label_type}


def _write_video(recording: OpenRecording, plan: ClipPlan, path: Path, on_frame: Callable[[], None]) -> None:
    """An unlabelled frame that cannot be decoded is replaced with the next one, so that indices stay valid."""
    numbers = plan.frame_numbers
    index = 0
    with (
        open_h264_writer(path, recording.reader.rate, X264_CRF) as append_frame,
        closing(recording.reader.read_range(numbers[0], numbers[-1])) as frames,
    ):
        for frame in frames:
            while index < len(numbers) and numbers[index] <= (frame.number or 0):
                if numbers[index] != frame.number and index in plan.labels:
                    break
                on_frame()
                append_frame(frame.left, recording.stamps[numbers[index]])
                index += 1
    if index < len(numbers):
        unreadable_index = min(labelled_index for labelled_index in plan.labels if labelled_index >= index)
        raise StirError(f"frame {numbers[unreadable_index]} has labels, but cannot be decoded: clear them")
