"""SurgWMBench: manifests, annotations and interpolation files.

The writer produces this layout from clips under the INDEXED protocol, for testing while the dataset is unpublished.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import cv2
import numpy as np

from stir_tracking.datasets.clips import ANCHORS, Clip, ClipEntry, Labels
from stir_tracking.errors import StirError
from stir_tracking.forecasting.world_models.sizes import ANCHOR_COUNT, CONTEXT_LENGTH
from stir_tracking.frames import Array, Frame, Size
from stir_tracking.sources.images import read_image
from stir_tracking.sources.recording import FrameSource
from stir_tracking.sources.videos.mono_stream import DEFAULT_RATE
from stir_tracking.utils.atomic_write import write_json, write_text
from stir_tracking.utils.path_lookup import glob_ignoring_case, resolve_ignoring_case
from stir_tracking.utils.text import parse_json, read_json, read_text

SPLITS = ("train", "val", "test")
INTERPOLATIONS = ("linear", "pchip", "akima", "cubic_spline")
MAX_MANIFEST_BYTES = 256 << 20
SPLIT_CYCLE = ("test", "train", "val", "train", "train", "train", "train")  # by source video, about 70/15/15
MIN_ANCHOR_GAP = 3  # frames


@dataclass(frozen=True, kw_only=True)
class AnchoredClip(Clip):
    history_paths: list[Path]
    """The image of every frame from the first anchor to the last anchor of the forecaster's input."""


class _AnchorTrajectory(NamedTuple):
    name: str
    frame_indices: Array
    """The anchors' frames in the source video."""
    pixels: Array


def list_manifests(root: Path) -> list[Path]:
    return glob_ignoring_case(resolve_ignoring_case(root, "manifests"), "*.jsonl")


def find_clips(root: Path, split: str, is_dense: bool = False) -> list[ClipEntry]:
    """Return the entries of `split`, or of every split for "all". Their frames are the anchors', unless `is_dense`."""
    splits = (*SPLITS, "all") if split == "all" else [split]
    manifests = [path for name in splits if (path := resolve_ignoring_case(root, f"manifests/{name}.jsonl")).is_file()]
    if not manifests:
        names = ", ".join(path.stem for path in list_manifests(root))
        hint = f"choose a split from {names}" if names else "pass the directory that contains SurgWMBench's manifests"
        raise StirError(f"{root} has no {split} manifest: {hint}")
    entries: list[ClipEntry] = []
    for manifest in manifests:
        # all.jsonl repeats the splits, and supplies the clips of a split whose manifest is missing.
        listed_keys = {entry.key for entry in entries} if manifest.stem.lower() == "all" else set()
        for line_number, line in enumerate(read_text(manifest, MAX_MANIFEST_BYTES).splitlines(), 1):
            if line.strip():
                entry = _parse_manifest_line(root, line, f"{manifest}, line {line_number}", is_dense)
                if entry.key not in listed_keys:
                    entries.append(entry)
    return entries


def read_dense_track(entry: ClipEntry, method: str) -> Array:
    """Return (T, 2) pixels, a row per frame, from the clip's interpolation file, or else from its anchors."""
    if path := (entry.metadata["row"].get("interpolation_files") or {}).get(method):
        try:
            rows = read_json(_resolve_path(entry.metadata["root"], path))["coordinates"]
            return np.array([row["coord_px"] for row in sorted(rows, key=lambda row: row["local_frame_idx"])], float)
        except (KeyError, TypeError) as error:
            raise StirError(f"{path} is not an interpolation file: {error!r}") from None
    clip = entry.open()
    frame_indices = np.round(np.array(list(clip.labels)) * DEFAULT_RATE).astype(int)
    return _interpolate_anchors(frame_indices, clip.anchors, method)


def list_frame_paths(entry: ClipEntry) -> list[Path]:
    """Return the image path of every frame. Open `entry` first, because this does not validate its annotation."""
    return [_resolve_path(entry.metadata["root"], frame["frame_path"]) for frame in read_json(entry.path)["frames"]]


def _interpolate_anchors(frame_indices: Array, anchors: Array, method: str) -> Array:
    """Return a pixel for every frame up to the last anchor's. The anchors keep their exact values."""
    from scipy import interpolate

    create_spline = {
        "linear": lambda x, y: interpolate.make_interp_spline(x, y, 1),
        "pchip": interpolate.PchipInterpolator,
        "akima": interpolate.Akima1DInterpolator,
        "cubic_spline": interpolate.CubicSpline,
    }[method]
    pixels = create_spline(frame_indices, anchors)(np.arange(frame_indices[-1] + 1))
    pixels[frame_indices] = anchors
    return pixels


def _parse_manifest_line(root: Path, line: str, location: str, is_dense: bool) -> ClipEntry:
    row: Any = parse_json(line, location)
    try:
        return ClipEntry(
            f"{row['patient_id']}/{row['trajectory_id']}",
            _resolve_path(root, row["annotation_path"]),
            _read_clip,
            (_resolve_path(root, row["frames_dir"]),),
            {"root": root, "row": row, "dense": is_dense},
        )
    except (KeyError, TypeError) as error:
        raise StirError(f"{location} is not a manifest row: it lacks {error}") from None


def _resolve_path(root: Path, path: str) -> Path:
    """Accept Windows backslashes, and the U+F021 that some published paths have where the file name has an asterisk."""
    path = PureWindowsPath(path).as_posix()
    return root / path if (root / path).exists() else resolve_ignoring_case(root, path.replace("\uf021", "*"))


def _read_clip(entry: ClipEntry) -> Clip:
    annotation = read_json(entry.path)
    root = entry.metadata["root"]
    manifest_row = entry.metadata["row"]
    anchors = sorted(annotation["human_anchors"], key=lambda anchor: anchor["anchor_idx"])
    indices = [anchor["local_frame_idx"] for anchor in anchors]
    if len(set(indices)) != ANCHOR_COUNT or indices != sorted(indices) or indices != manifest_row["sampled_indices"]:
        raise StirError(f"{entry.path} must have {ANCHOR_COUNT} anchors, on the manifest's sampled_indices")
    size = annotation["image_size"]
    width, height = (size["width"], size["height"]) if isinstance(size, dict) else size
    pixels = np.array([anchor["coord_px"] for anchor in anchors], float).reshape(ANCHOR_COUNT, 1, 2)
    if not np.isfinite(pixels).all():
        raise StirError(f"{entry.path} has an anchor without coordinates")
    source_indices = range(indices[-1] + 1) if entry.metadata["dense"] else indices
    files = [frame["frame_path"] for frame in annotation["frames"]]
    paths = {index: _resolve_path(root, files[index]) for index in source_indices}

    def read_frames() -> Iterator[Frame]:
        # The format records no frame rate.
        return (Frame(read_image(path), stamp=index / DEFAULT_RATE) for index, path in paths.items())

    query_index = indices[CONTEXT_LENGTH - 1]
    return AnchoredClip(
        ANCHORS,
        lambda: FrameSource(read_frames, len(paths), DEFAULT_RATE, is_stereo=False),
        (width, height),
        indices[-1] / DEFAULT_RATE,
        Labels(pixels[CONTEXT_LENGTH - 1]),
        {index / DEFAULT_RATE: Labels(pixel) for index, pixel in zip(indices, pixels, strict=True)},
        query_stamp=query_index / DEFAULT_RATE,
        difficulty=manifest_row.get("difficulty") or "unknown",
        history_paths=[_resolve_path(root, file) for file in files[indices[0] : query_index + 1]],
    )


def write_trajectories(root: Path, video_name: str, clip: Clip) -> list[dict[str, Any]]:
    """Write a trajectory for each run of 20 labelled frames on which a point is visible. Return the manifest rows."""
    trajectories = list(_extract_trajectories(clip))
    if not trajectories:
        return []
    pending_paths: dict[int, list[Path]] = {}
    for name, frame_indices, _ in trajectories:
        for local_index, index in enumerate(range(frame_indices[0], frame_indices[-1] + 1)):
            pending_paths.setdefault(index, []).append(root / _get_frame_path(video_name, name, local_index))
    for index, frame in clip.read_frames():
        paths = pending_paths.pop(index, [])
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path == paths[0]:
                path.write_bytes(cv2.imencode(".png", frame.left[..., ::-1])[1].tobytes())
            else:
                os.link(paths[0], path)
    if pending_paths:
        raise StirError(f"frame {min(pending_paths)} is not in the video, or cannot be read")
    return [_write_annotation(root, video_name, trajectory, clip.size) for trajectory in trajectories]


def write_manifests(root: Path, rows_by_video: list[list[dict[str, Any]]]) -> None:
    """Write the manifest of each split, and all.jsonl. The rows of one video stay in one split."""
    for split in (*SPLITS, "all"):
        lines = [
            json.dumps(row) + "\n"
            for video_index, rows in enumerate(rows_by_video)
            if split in ("all", SPLIT_CYCLE[video_index % len(SPLIT_CYCLE)])
            for row in rows
        ]
        write_text(root / "manifests" / f"{split}.jsonl", "".join(lines))


def _extract_trajectories(clip: Clip) -> Iterator[_AnchorTrajectory]:
    indices = [0]
    pixels = [clip.queries.pixels]
    for stamp, labels in clip.labels.items():
        if clip.frame_indices[stamp] >= indices[-1] + MIN_ANCHOR_GAP:
            indices.append(clip.frame_indices[stamp])
            pixels.append(np.where(labels.is_unchecked[:, None], np.nan, labels.pixels))
    for start in range(0, len(indices) - ANCHOR_COUNT + 1, ANCHOR_COUNT):
        window = slice(start, start + ANCHOR_COUNT)
        for point_index, track in enumerate(np.stack(pixels[window], 1)):
            if np.isfinite(track).all():
                yield _AnchorTrajectory(f"point{point_index}_frame{indices[start]}", np.array(indices[window]), track)


def _get_frame_path(video_name: str, trajectory_name: str, local_index: int) -> str:
    return f"clips/{video_name}/{trajectory_name}/frames/{local_index:06d}.png"


def _write_annotation(root: Path, video_name: str, trajectory: _AnchorTrajectory, size: Size) -> dict[str, Any]:
    """Write annotation.json and the interpolation files, and return the manifest row.

    The format calls every anchor "human", whatever the origin of its label.
    """
    first_index = int(trajectory.frame_indices[0])
    local_indices = (trajectory.frame_indices - first_index).tolist()
    frame_count = local_indices[-1] + 1
    anchors = {
        index: {
            "anchor_idx": anchor_index,
            "local_frame_idx": index,
            "source_frame_idx": first_index + index,
            "coord_px": pixel,
            "coord_norm": pixel / size,
        }
        for anchor_index, (index, pixel) in enumerate(zip(local_indices, trajectory.pixels, strict=True))
    }
    interpolation_files = {
        method: f"interpolations/{video_name}/{trajectory.name}.{method}.json" for method in INTERPOLATIONS
    }
    for method, file in interpolation_files.items():
        coordinates = [
            {
                "local_frame_idx": index,
                "coord_px": pixel,
                "coord_norm": pixel / size,
                "source": "human" if index in anchors else "interpolated",
                "anchor_idx": anchors.get(index, {}).get("anchor_idx"),
                "confidence": 1.0 if index in anchors else 0.6,
                "label_weight": 1.0 if index in anchors else 0.5,
                "is_out_of_bounds": ((pixel < 0) | (pixel >= size)).any(),
            }
            for index, pixel in enumerate(_interpolate_anchors(np.array(local_indices), trajectory.pixels, method))
        ]
        write_json(root / file, {"coordinates": coordinates})

    frames = [
        {
            "local_frame_idx": index,
            "source_frame_idx": first_index + index,
            "frame_path": _get_frame_path(video_name, trajectory.name, index),
            "is_human_labeled": index in anchors,
            "anchor_idx": anchors.get(index, {}).get("anchor_idx"),
            "human_coord_px": anchors.get(index, {}).get("coord_px"),
            "human_coord_norm": anchors.get(index, {}).get("coord_norm"),
            "coord_source": "human" if index in anchors else "unlabeled",
        }
        for index in range(frame_count)
    ]
    common_fields = {
        "dataset_version": "SurgWMBench",
        "patient_id": video_name,
        "source_video_id": video_name,
        "trajectory_id": trajectory.name,
        "difficulty": None,
        "num_frames": frame_count,
        "num_human_anchors": ANCHOR_COUNT,
        "sampled_indices": local_indices,
        "source_video_path": "",
        "interpolation_files": interpolation_files,
        "default_interpolation_method": "linear",
    }
    annotation_fields = {
        "image_size": {"width": size[0], "height": size[1]},
        "coordinate_format": "pixel_xy",
        "coordinate_origin": "top_left",
        "available_interpolation_methods": INTERPOLATIONS,
        "frames": frames,
        "human_anchors": list(anchors.values()),
    }
    directory = f"clips/{video_name}/{trajectory.name}"
    write_json(root / directory / "annotation.json", common_fields | annotation_fields)
    return common_fields | {"annotation_path": f"{directory}/annotation.json", "frames_dir": f"{directory}/frames"}
