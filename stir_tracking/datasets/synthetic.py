"""The synthetic scene as a labelled clip, and as input files for `stir track`."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from stir_tracking.datasets.clips import INDEXED, Clip, ClipEntry, Labels
from stir_tracking.frames import Size
from stir_tracking.sources.queries import Query, format_points_file
from stir_tracking.sources.recording import FrameSource
from stir_tracking.sources.synthetic import PERIOD, SyntheticScene
from stir_tracking.sources.videos.mono_stream import DEFAULT_RATE
from stir_tracking.utils.atomic_write import write_json, write_text

QUERY_COUNT = 12
FRAME_COUNT = round(PERIOD * DEFAULT_RATE)
SCENE_FILES = ("left.mp4", "right.mp4", "calib.json", "patch.csv")
PATCH_VERTEX_COUNT = 12
PATCH_RADII = (0.17, 0.18)  # fractions of the image's width and height


def create_synthetic_entry(seed: int, size: Size) -> ClipEntry:
    """Return the entry of one period of the scene, with exact labels on every frame."""
    return ClipEntry(f"synthetic-{seed}", Path(__file__), _build_clip, metadata={"seed": seed, "size": size})


def _build_clip(entry: ClipEntry) -> Clip:
    scene = SyntheticScene(entry.metadata["size"], entry.metadata["seed"])
    tissue_points = scene.spots(scene.queries(QUERY_COUNT))
    labels = {}
    for stamp in (np.arange(FRAME_COUNT) / DEFAULT_RATE).tolist():
        pixels, positions, is_visible_left, is_visible_right = scene.truth(tissue_points, stamp)
        labels[stamp] = Labels(
            np.where(is_visible_left[:, None], pixels, np.nan),
            np.where((is_visible_left & is_visible_right)[:, None], positions, np.nan),
        )
    source = FrameSource(partial(scene.frames, FRAME_COUNT), FRAME_COUNT, DEFAULT_RATE, is_stereo=True)
    queries = labels.pop(0.0)
    indices = {stamp: index for index, stamp in enumerate(labels, 1)}
    return Clip(
        INDEXED, lambda: source, scene.size, PERIOD, queries, labels, camera=scene.camera, frame_indices=indices
    )


def write_scene(scene: SyntheticScene, output_directory: Path, frame_count: int = FRAME_COUNT) -> None:
    """Write SCENE_FILES: two videos, their calibration, and the outline of a region."""
    # Imported here, so that reading a dataset does not load them.
    from tqdm import tqdm

    from stir_tracking.outputs.video import open_h264_writer
    from stir_tracking.utils.output_directory import check_replaceable, stage_outputs

    check_replaceable(output_directory, SCENE_FILES)
    with stage_outputs(output_directory, "demo", SCENE_FILES) as staging_directory, ExitStack() as stack:
        writers = [
            stack.enter_context(open_h264_writer(staging_directory / name, DEFAULT_RATE)) for name in SCENE_FILES[:2]
        ]
        for stamp in tqdm((np.arange(frame_count) / DEFAULT_RATE).tolist(), unit="frame", disable=None):
            for camera_index, write_image in enumerate(writers):
                write_image(scene.render(camera_index, stamp), stamp)

        cameras = {"left": scene.camera.left, "right": scene.camera.right}
        calibration = {
            "image_width": scene.size[0],
            "image_height": scene.size[1],
            **{f"{side}cameramat": camera.matrix for side, camera in cameras.items()},
            **{f"{side}distortioncoeffs": camera.distortion for side, camera in cameras.items()},
            "translation": [-scene.camera.baseline, 0, 0],
            "rotation": [0, 0, 0],
        }
        write_json(staging_directory / "calib.json", calibration)

        angles = 2 * np.pi * np.arange(PATCH_VERTEX_COUNT) / PATCH_VERTEX_COUNT
        unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
        vertices = ((0.5 + unit_circle * PATCH_RADII) * scene.size).round()
        outline = [Query(u, v, 0, "", has_explicit_frame=False) for u, v in vertices]
        write_text(staging_directory / "patch.csv", format_points_file(outline))
