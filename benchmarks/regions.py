"""Regions' errors and standard deviations: PYTHONPATH=test python benchmarks/regions.py [--data DIRECTORY]

sheets    rendered stereo sheets with exact truth
labelled  clips/occl-* in 2D and stir/ in 3D: triangles between labelled points, under real instruments
occluded  in-vivo/vivo-* with a real instrument pasted over the region, against the same region without it
"""

import argparse
import json
import time
import warnings
from collections.abc import Iterable, Iterator
from itertools import combinations, islice
from pathlib import Path

import av
import cv2
import numpy as np
from sheets import DeformingSheet

from stir_tracking import Frame, StereoCamera, Tracker
from stir_tracking.regions import Region, RegionMeasurement

SIZE = (640, 512)
SHEET_FACTORIES = {
    "plane under a bar": lambda **scene: DeformingSheet(
        frame_count=60, stretch=(1.3, 0.9), approach=0.01, bar_width=0.005, **scene
    ),
    "cylinder under a bar": lambda **scene: DeformingSheet(
        stretch=(1.2, 0.95), approach=0.005, curvature=25, bar_width=0.004, **scene
    ),
    "rigid motion": lambda **scene: DeformingSheet(rotation=(12, 18, 20), approach=0.004, curvature=20, **scene),
    "zoom": lambda **scene: DeformingSheet(approach=0.02, **scene),
}
OUTLINES = {  # as fractions of the image size
    "square": [[0.35, 0.32], [0.63, 0.32], [0.63, 0.68], [0.35, 0.68]],
    "concave": [[0.29, 0.26], [0.44, 0.26], [0.44, 0.55], [0.66, 0.55], [0.66, 0.73], [0.29, 0.73]],
    "small": [[0.54, 0.29], [0.66, 0.29], [0.66, 0.44], [0.54, 0.44]],
}
FIELDS = "area", "perimeter", "area_pixels", "perimeter_pixels", "strain_major", "strain_minor"
RANDOM_SEEDS = 201, 202, 203
PARTS = "sheets", "labelled", "occluded"
TRIANGLE_COUNT = 4  # per clip
MIN_COMPACTNESS = 0.025  # area over squared perimeter, which is at most 0.048
INSTRUMENT_OUTLINE = [[0, 745], [330, 565], [520, 500], [655, 475], [640, 520], [450, 640], [0, 890]]


def measure_sheet(sheet: DeformingSheet, durations: list[float]) -> np.ndarray:
    """Return an array by frame, outline, (value, standard deviation, truth) and field. Append to `durations`."""
    tracker = Tracker(camera=sheet.camera)
    outlines = {name: np.array(fractions) * SIZE for name, fractions in OUTLINES.items()}
    regions = [Region(name, outline, SIZE) for name, outline in outlines.items()]
    rows = []
    for frame in sheet.render_frames():
        tracker.update(frame)
        for region in regions:
            if not frame.stamp:
                ids = tracker.add(region.seeds)
                region.begin(tracker.tracks, ids)
            start_time = time.process_time()
            measurement = region.measure(tracker.tracks)
            durations.append(time.process_time() - start_time)
            values = [getattr(measurement, field) for field in FIELDS]
            sigmas = [getattr(measurement, f"{field}_sigma") for field in FIELDS]
            (true_sizes,) = sheet.compute_true_sizes(outlines[region.name], [frame.stamp])
            rows.append([values, sigmas, [*true_sizes, *sheet.compute_true_strains(frame.stamp)]])
    return np.reshape(rows, (sheet.frame_count, len(regions), 3, len(FIELDS)))


def report_sheets() -> None:
    normalized_errors = []
    durations: list[float] = []
    print("| sheet | outline | worst area error, % | worst strain error on the last frame |\n|---|---|---|---|")
    for title, create_sheet in SHEET_FACTORIES.items():
        runs = np.array([measure_sheet(create_sheet(size=SIZE, seed=seed), durations) for seed in RANDOM_SEEDS])
        values, sigmas, truth = np.moveaxis(runs, 3, 0)
        errors = abs(values - truth)
        normalized_errors.append((errors / sigmas)[:, 1:].reshape(-1, len(FIELDS)))
        for index, name in enumerate(OUTLINES):
            area_error = (errors / truth.clip(1e-12))[:, :, index, 0].max()
            strain_error = errors[:, -1, index, 4:].max()
            print(f"| {title} | {name} | {100 * area_error:.1f} | {strain_error:.3f} |")
    coverages = zip(FIELDS, (np.vstack(normalized_errors) < 2).mean(0), strict=True)
    print("Within two standard deviations:", *(f"{field} {coverage:.0%}" for field, coverage in coverages))
    print(f"A measurement takes {1e3 * np.median(durations):.1f} ms of processor time.")


def read_frames(*paths: Path) -> Iterator[Frame]:
    containers = [av.open(str(path)) for path in paths]
    rate = float(containers[0].streams.video[0].average_rate)
    for index, views in enumerate(zip(*(container.decode(video=0) for container in containers), strict=True)):
        yield Frame(*(view.to_ndarray(format="rgb24") for view in views), stamp=index / rate)


def track_regions(
    frames: Iterable[Frame], outlines: list[np.ndarray], camera: StereoCamera | None = None
) -> Iterator[list[RegionMeasurement]]:
    tracker = Tracker(camera=camera)
    regions = []
    for frame in frames:
        tracker.update(frame)
        if not regions:
            regions = [Region(f"region {index}", outline, frame.size) for index, outline in enumerate(outlines)]
            for region in regions:
                ids = tracker.add(region.seeds)
                region.begin(tracker.tracks, ids)
        yield [region.measure(tracker.tracks) for region in regions]


def measure_triangle(corners: np.ndarray, initial_corners: np.ndarray) -> np.ndarray:
    """Return the area, the perimeter and the two principal strains, in 2D or 3D."""
    gram, initial_gram = ((sides := points[1:] - points[0]) @ sides.T for points in (corners, initial_corners))
    stretches = np.sqrt(np.sort(np.linalg.eigvals(np.linalg.solve(initial_gram, gram)).real)[::-1])
    perimeter = np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1).sum()
    return np.array([np.sqrt(np.linalg.det(gram)) / 2, perimeter, *(stretches - 1)])


def select_triangles(pixels: np.ndarray) -> list[tuple[int, ...]]:
    """From (frames, points, 2) labels: the most often labelled well-shaped triangles, with no side in common."""
    selected: list[tuple[int, ...]] = []
    is_labelled = np.isfinite(pixels[..., 0])
    triangles = combinations(range(pixels.shape[1]), 3)
    for corners in sorted(triangles, key=lambda triangle: -is_labelled[:, triangle].all(1).sum()):
        area, perimeter, *_ = measure_triangle(pixels[0, corners], pixels[0, corners])
        is_well_shaped = 4000 < area < 60_000 and area > MIN_COMPACTNESS * perimeter**2
        if is_well_shaped and all(len(set(corners) & set(other)) < 2 for other in selected):
            selected.append(corners)
    return selected[:TRIANGLE_COUNT]


def score_labelled_clip(
    frames: Iterable[Frame], labels: dict[int, np.ndarray], camera: StereoCamera | None = None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield a state, errors and sigmas. Labels are (points, 2) pixels, followed by 3 metres if there is a `camera`.

    Only the corners have labels, so the error is that of the triangle through the outline's corners.
    """
    triangles = select_triangles(np.array([points[:, :2] for points in labels.values()]))
    outlines = [labels[0][corners, :2] for corners in triangles]
    columns = slice(2, 5) if camera else slice(2)
    for frame_number, measurements in enumerate(track_regions(frames, outlines, camera)):
        if frame_number == 0:
            initial = measurements
        for corners, first, region in zip(triangles, initial, measurements, strict=True):
            if not (frame_number and frame_number in labels):
                continue
            if np.isnan(labels[frame_number][corners, :]).any():
                if np.isnan(labels[frame_number][corners, :]).all():
                    yield f"hidden, {region.state}", np.zeros(4), np.zeros(4)
                continue
            rows = np.linalg.norm(first.outline - labels[0][corners, None, :2], axis=2).argmin(1)
            expected = measure_triangle(labels[frame_number][corners, columns], labels[0][corners, columns])
            points = [(mesh.positions if camera else mesh.pixels)[rows] for mesh in (region, first)]
            actual = measure_triangle(*points) if np.isfinite(points).all() else np.full(4, np.nan)
            scale = np.array([*expected[:2], 1, 1])
            yield region.state, (actual - expected) / scale, get_values(region, "_sigma") / scale


def get_values(region: RegionMeasurement, suffix: str = "") -> np.ndarray:
    area = "area" if region.space == "surface" else "area_pixels"
    return np.array([getattr(region, name + suffix) for name in (area, "perimeter", "strain_major", "strain_minor")])


def score_occl_clips(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for directory in sorted(data.glob("clips/occl-*")):
        labels = json.loads((directory / "labels.json").read_text())
        labels = {int(key): np.array([point or [np.nan] * 2 for point in points]) for key, points in labels.items()}
        yield from score_labelled_clip(read_frames(directory / "video.mp4"), labels)


def score_stir_clips(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path in sorted(data.glob("stir/*/truth.json")):
        labels = {
            int(key): np.array([point["pixel"] + point["metres"] if point else [np.nan] * 5 for point in points])
            for key, points in json.loads(path.read_text()).items()
        }
        frames = read_frames(*(next(path.parent.glob(f"{side}/*/frames/*.mp4")) for side in ("left", "right")))
        yield from score_labelled_clip(frames, labels, StereoCamera.load(path.with_name("calib.json")))


def paste_instrument(frames: list[Frame], source: np.ndarray) -> Iterator[Frame]:
    """Sweep the lower instrument of the first frame of occl-1 down across the image."""
    mask = cv2.fillPoly(np.zeros(source.shape[:2], np.uint8), [np.array(INSTRUMENT_OUTLINE)], 255)
    for index, frame in enumerate(frames):
        scale = 1.4 * frame.size[0] / source.shape[1]
        progress = index / (len(frames) - 1)
        transform = np.array([[scale, 0, 0], [0, scale, frame.size[1] * (1.2 * progress - 0.05) - 650 * scale]])
        image, alpha = (cv2.warpAffine(layer, transform, frame.size) for layer in (source, mask))
        yield Frame(np.where(alpha[..., None] > 127, image, frame.left), stamp=frame.stamp)


def score_occluded_clips(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Score the frames from the first occlusion on, where at least 90% of the reference is seen."""
    source = next(read_frames(data / "clips/occl-1/video.mp4")).left
    for path in sorted(data.glob("in-vivo/vivo-*/video.mp4")):
        frames = list(islice(read_frames(path), 50))
        square = np.array([[0, 0], [0.2, 0], [0.2, 0.2], [0, 0.2]])
        outlines = [np.add(square, corner) * frames[0].size for corner in ((0.2, 0.45), (0.42, 0.35))]
        references = list(track_regions(frames, outlines))
        has_been_covered = np.zeros(len(outlines), bool)
        for expected, actual in zip(references, track_regions(paste_instrument(frames, source), outlines), strict=True):
            for index, (reference, region) in enumerate(zip(expected, actual, strict=True)):
                has_been_covered[index] |= region.seen < reference.seen - 0.1
                if has_been_covered[index] and reference.state == "measured" and reference.seen >= 0.9:
                    scale = np.array([*get_values(reference)[:2], 1, 1])
                    errors = get_values(region) - get_values(reference)
                    yield region.state, errors / scale, get_values(region, "_sigma") / scale


def print_scores(title: str, scores: Iterable[tuple[str, np.ndarray, np.ndarray]]) -> None:
    states, errors, sigmas = map(np.array, zip(*scores, strict=True))
    if (is_hidden := np.char.startswith(states, "hidden")).any():
        measured_count = (states == "hidden, measured").sum()
        print(f"| {title} | all corners hidden: {measured_count} of {is_hidden.sum()} measured | | | | |")
        states = states[~is_hidden]
        errors = errors[~is_hidden]
        sigmas = sigmas[~is_hidden]
    for state in ("measured", "predicted"):
        if (is_selected := (states == state) & np.isfinite(errors + sigmas).all(1)).any():
            sizes = abs(errors[is_selected])
            limits = sigmas[is_selected]
            cells = [(sizes < 2 * limits).mean(0), np.median(sizes, axis=0), np.median(limits, axis=0), sizes.max(0)]
            text = " | ".join(", ".join(f"{100 * value:.1f}" for value in cell) for cell in cells)
            print(f"| {title} | {state}: {is_selected.sum()} of {len(states)} | {text} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="The test data directory, which all parts but sheets need")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    if "sheets" in arguments.parts:
        report_sheets()
    if arguments.data:
        warnings.simplefilter("ignore")
        print("\nEach cell has area, perimeter, major strain and minor strain, in %.\n")
        print("| data | samples | within 2 sigma | median error | median sigma | largest error |\n" + "|---" * 6 + "|")
        if "labelled" in arguments.parts:
            print_scores("occl, 2D", score_occl_clips(arguments.data))
            print_scores("stir, 3D", score_stir_clips(arguments.data))
        if "occluded" in arguments.parts:
            print_scores("in vivo, occluded", score_occluded_clips(arguments.data))


if __name__ == "__main__":
    main()
