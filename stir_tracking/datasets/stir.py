"""The STIR dataset in its 2024/2025 layout: ROOT/COLLECTION/{left,right}/seqNN.

Labels are derived from masks and infrared images exactly as by the official loader, including its irregularities.
"""

import re
from pathlib import Path

import cv2
import numpy as np

from stir_tracking.datasets.clips import LAST_FRAME_STAMP, NEAREST, Clip, ClipEntry, Labels
from stir_tracking.errors import StirError
from stir_tracking.frames import Array, get_image_size
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.sources.images import read_image
from stir_tracking.sources.videos.video import open_video
from stir_tracking.utils.atomic_write import replace_atomically
from stir_tracking.utils.path_lookup import glob_ignoring_case, resolve_ignoring_case

PHASES = ("start", "end")
MASK_HINT = "run `stir masks` to generate masks from the infrared images"
# The official loader's limits for a stereo match, in pixels.
MAX_ROW_OFFSET = 10
MIN_DISPARITY = 8
MAX_DISPARITY = 105


def get_clip_key(path: str) -> str:
    """Return the last three components of `path`, which do not depend on the data root."""
    return "/".join(re.split(r"[/\\]", path.strip("/\\"))[-3:])


def find_clips(directory: Path) -> list[ClipEntry]:
    """Return the entry of `directory` if it is a left sequence."""
    if not (directory.name.lower().startswith("seq") and directory.parent.name.lower().startswith("left")):
        return []
    other_paths = (_get_right_directory(directory), resolve_ignoring_case(directory.parents[1], "calib.json"))
    return [ClipEntry(get_clip_key(str(directory)), directory, read_clip, other_paths)]


def read_clip(entry: ClipEntry) -> Clip:
    """Read a sequence. Only the left start mask, which holds the queries, is required: test data has no end labels."""
    directories = (entry.path, _get_right_directory(entry.path))
    camera = StereoCamera.load(resolve_ignoring_case(entry.path.parents[1], "calib.json"))
    start_path, end_path = (_get_mask_path(entry.path, phase) for phase in PHASES)
    if not start_path.is_file():
        raise StirError(f"{start_path} is missing: {MASK_HINT}")
    start_mask = _read_mask(start_path)
    end_mask = _read_mask(end_path) if end_path.is_file() else None
    if not start_mask.any():
        raise StirError(f"{start_path} is empty, so the clip has no labels")
    queries = _read_labels(directories, "start", start_mask, camera)
    labels = {}
    masks = None
    notes = []
    if end_mask is None:
        if _has_infrared_image(entry.path, "end"):
            notes.append(f"it has an infrared end image but no end mask: {MASK_HINT}")
    elif end_mask.any():
        masks = (start_mask, end_mask)
        labels[LAST_FRAME_STAMP] = _read_labels(directories, "end", end_mask, camera)
        if not (len(queries.positions) and len(labels[LAST_FRAME_STAMP].positions)):
            queries = Labels(queries.pixels)
            labels[LAST_FRAME_STAMP] = Labels(labels[LAST_FRAME_STAMP].pixels)
        if not all(_has_stereo_files(directories, phase) for phase in PHASES):
            notes.append("scored in 2D only, because 3D labels need the masks and infrared images of both views")
    return Clip(
        NEAREST,
        lambda: open_video(_find_video(directories[0]), _find_video(directories[1])),
        get_image_size(start_mask),
        _parse_duration(entry.path),
        queries,
        labels,
        camera=camera,
        masks=masks,
        notes=tuple(notes),
    )


def write_missing_masks(entry: ClipEntry, threshold: int) -> int:
    """Generate the masks that a sequence lacks from its infrared images, and return their count.

    Test data lacks some infrared images. Only the left start image is required.
    """
    missing_masks = [
        (directory, phase)
        for directory in (entry.path, _get_right_directory(entry.path))
        for phase in PHASES
        if not _get_mask_path(directory, phase).exists()
        and (_has_infrared_image(directory, phase) or (directory, phase) == (entry.path, "start"))
    ]
    for directory, phase in missing_masks:
        mask = segment_dye(_read_infrared_image(directory, phase), threshold)
        with replace_atomically(_get_mask_path(directory, phase)) as temporary_path:
            temporary_path.write_bytes(cv2.imencode(".png", mask)[1].tobytes())
    return len(missing_masks)


def segment_dye(image: Array, threshold: int) -> Array:
    """Return an (H, W) mask that is 255 on the dye: where green exceeds red by `threshold` in the RGB `image`.

    The dataset's own procedure is unpublished. This one is fitted to its masks.
    """
    green_excess = cv2.GaussianBlur(cv2.subtract(image[..., 1], image[..., 0]), (3, 3), 0)
    mask = 255 * (green_excess >= threshold).astype(np.uint8)
    return cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))


def _get_right_directory(left: Path) -> Path:
    return resolve_ignoring_case(left.parents[1], f"right{left.parent.name[len('left') :]}/{left.name}")


def _get_mask_path(directory: Path, phase: str) -> Path:
    return resolve_ignoring_case(directory, f"segmentation/icg{phase}seg.png")


def _has_infrared_image(directory: Path, phase: str) -> bool:
    return bool(glob_ignoring_case(directory, f"*_icg{phase}.png"))


def _has_stereo_files(directories: tuple[Path, Path], phase: str) -> bool:
    return all(_get_mask_path(path, phase).is_file() and _has_infrared_image(path, phase) for path in directories)


def _read_infrared_image(directory: Path, phase: str) -> Array:
    return read_image(_find_single_file(directory, f"*_icg{phase}.png"))


def _read_mask(path: Path) -> Array:
    return (read_image(path)[..., 0] > 127).astype(np.uint8)


def _find_video(directory: Path) -> Path:
    return _find_single_file(resolve_ignoring_case(directory, "frames"), "*.mp4")


def _find_single_file(directory: Path, pattern: str) -> Path:
    paths = glob_ignoring_case(directory, pattern)
    if len(paths) != 1:
        raise StirError(f"{directory} must contain one {pattern}, but has {len(paths)}")
    return paths[0]


def _parse_duration(directory: Path) -> float:
    """Return the seconds that the video's file name states, as the official loader does, or NaN."""
    for path in glob_ignoring_case(resolve_ignoring_case(directory, "frames"), "*.mp4"):
        if match := re.match(r"(\d+)ms-(\d+)ms", path.name.lower()):
            return (int(match[2]) - int(match[1])) / 1000
    return np.nan


def _read_labels(directories: tuple[Path, Path], phase: str, left_mask: Array, camera: StereoCamera) -> Labels:
    pixels = _find_blob_centres(left_mask).astype(float)
    if not _has_stereo_files(directories, phase):
        return Labels(pixels)
    right_mask = _read_mask(_get_mask_path(directories[1], phase))
    left_image, right_image = (_read_infrared_image(directory, phase) for directory in directories)
    if len({get_image_size(image) for image in (left_mask, right_mask, left_image, right_image)}) > 1:
        raise StirError(f"the {phase} masks and infrared images of {directories[0]} differ in size")
    return Labels(pixels, _triangulate_blobs(left_mask, right_mask, left_image, right_image, camera))


def _find_blob_boxes(mask: Array) -> Array:
    """Return the (N, 4) x, y, width and height of the contours of `mask`, including those of holes."""
    contours, _ = cv2.findContours(mask, cv2.RETR_TREE, cv2.CHAIN_APPROX_SIMPLE)
    return np.array([cv2.boundingRect(contour) for contour in contours], int).reshape(-1, 4)


def _find_blob_centres(mask: Array) -> Array:
    boxes = _find_blob_boxes(mask)
    return boxes[:, :2] + boxes[:, 2:] // 2


def _triangulate_blobs(
    left_mask: Array, right_mask: Array, left_image: Array, right_image: Array, camera: StereoCamera
) -> Array:
    """Return the (M, 3) positions in metres of the left blobs that have a candidate match in the right mask."""
    principal_point_offset = camera.right.centre[0] - camera.left.centre[0]
    right_centres = _find_blob_centres(right_mask)
    matches = []
    for x, y, width, height in _find_blob_boxes(left_mask):
        u, v = x + width // 2, y + height // 2
        left_patch = left_image[y : y + height, x : x + width]
        correlations = {}
        for right_u, right_v in right_centres:
            right_x = right_u - width // 2
            disparity = u + principal_point_offset - right_u
            is_in_range = abs(right_v - v) <= MAX_ROW_OFFSET and MIN_DISPARITY <= disparity <= MAX_DISPARITY
            if is_in_range and 0 <= right_x <= right_image.shape[1] - width:
                right_patch = right_image[y : y + height, right_x : right_x + width]
                correlations[disparity] = _compute_normalized_correlation(left_patch, right_patch)
        if correlations:
            matches.append((u, v, max(correlations, key=correlations.__getitem__)))
    pixels, disparities = np.split(np.array(matches).reshape(-1, 3), [2], axis=1)
    return camera.left.rays(pixels) * camera.focal_length * camera.baseline / disparities


def _compute_normalized_correlation(first: Array, second: Array) -> float:
    first = first.ravel() - first.mean()
    second = second.ravel() - second.mean()
    norm_product = np.linalg.norm(first) * np.linalg.norm(second)
    return float(first @ second / norm_product) if norm_product else 0.0
