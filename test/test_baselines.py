"""Each method of the STIR papers runs by name, and its distinguishing mechanism works."""

import pkgutil
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from helpers import assert_cli_error, drop_right_images, read_json, run_cli, run_tracker, stack_field

from stir_tracking import Frame, StirError, Tracker
from stir_tracking.baselines.backends.interfaces import Backend, BackendSet
from stir_tracking.baselines.loader import load_backends
from stir_tracking.baselines.mft import equalize_contrast
from stir_tracking.baselines.mftiq_prob import MftiqProb
from stir_tracking.baselines.registry import (
    BACKENDS,
    EXTERNAL_VARIANTS,
    METHODS,
    STIR_METHODS,
    BackendChoice,
    describe_tracker,
    import_backend_class,
)
from stir_tracking.baselines.strategy import StrategyState
from stir_tracking.baselines.working_resolution import WorkingCamera, WorkingFrame, WorkingImage
from stir_tracking.sources.synthetic import SyntheticScene

SIZE = (320, 256)
SCENE = SyntheticScene(SIZE, seed=2, instrument=False)
# On this back end, srv is identical to mft.
CLASSICAL_TRACKERS = [f"{name}:dis" for name, spec in STIR_METHODS.items() if spec.default_backends and name != "srv"]


@pytest.fixture(scope="module")
def frames():
    return list(SCENE.frames(24))


def run_baseline(name, frames, queries=((160, 128),), is_stereo=False):
    """Return each frame's tracks, and the last frame's errors in pixels and in metres."""
    queries = np.array(queries, float)
    history = run_tracker(Tracker(name, camera=SCENE.camera if is_stereo else None), frames, queries)
    truth = SCENE.truth(SCENE.spots(queries), frames[-1].stamp)
    return SimpleNamespace(
        history=history,
        tracks=history[-1],
        pixel_errors=np.linalg.norm(history[-1].pixels - truth.pixels, axis=1),
        position_errors=np.linalg.norm(history[-1].positions - truth.positions, axis=1),
    )


def add_occluder(frames):
    """Return left-only frames in which a patch of other tissue slides over the centre on frames 6 to 11."""
    result = list(drop_right_images(frames))
    for step, index in enumerate(range(6, 12)):
        image = frames[index].left.copy()
        image[68:188, 90 + 5 * step : 210 + 5 * step] = frames[0].left[:120, :120, ::-1]
        result[index] = replace(result[index], left=image)
    return result


def test_control_does_not_move_with_tissue(frames):
    assert np.median(run_baseline("control", frames[:8], SCENE.queries(4)).pixel_errors) > 5


@pytest.mark.parametrize("name", [*CLASSICAL_TRACKERS, "nct_tso", "ccg_dgist:matcher", "raft_stereo:matcher"])
def test_method_tracks_in_2d_and_3d(name, frames):
    result = run_baseline(name, frames[:8], SCENE.queries(4), is_stereo=True)
    assert np.median(result.pixel_errors) < 2
    assert np.median(result.position_errors) < 0.003
    assert (result.tracks.states_3d == "measured").mean() >= 0.75


@pytest.fixture(scope="module")
def tiny_clip():
    scene = SyntheticScene((160, 128), seed=2, instrument=False)
    return scene, list(scene.frames(4))


@pytest.mark.parametrize("name", CLASSICAL_TRACKERS)
def test_method_tolerates_point_changes_and_missing_images(name, tiny_clip):
    scene, frames = tiny_clip
    query = np.array([[100.0, 75]])
    tracker = Tracker(name, camera=scene.camera)
    run_tracker(tracker, frames[:3], [[50, 50], [0, 0]])
    tracker.add(query, stamp=frames[1].stamp)
    tracker.remove([0, 1])
    tracks = tracker.update(replace(frames[3], right=None))
    truth = scene.truth(scene.spots(query, frames[1].stamp), frames[3].stamp)
    assert tracks.pixels == pytest.approx(truth.pixels, abs=1)
    assert tracks.states_3d[0] != "measured"
    black = np.zeros_like(frames[0].left)
    assert np.isfinite(tracker.update(Frame(black, black, 1.0)).pixels).all()


def test_flow_chain_is_dragged_by_occluder(frames):
    assert run_baseline("raft:dis", add_occluder(frames[:14])).pixel_errors > 4


@pytest.mark.parametrize("name", ["mft:dis", "morilab:dis", "bluejays:dis", "nct_tso:dis"])
def test_method_recovers_from_occlusion(name, frames):
    result = run_baseline(name, add_occluder(frames[:14]))
    assert result.pixel_errors < 1
    assert result.tracks.states[0] == "measured"


def test_ccg_dgist_freezes_and_reinitializes_dragged_point(frames):
    clip = list(drop_right_images(frames[:16]))
    for index, shift in ((7, 0), (8, 9), (9, 18)):
        image = clip[index].left.copy()
        image[112:152, 140 + shift : 185 + shift] = frames[0].left[:40, :45, ::-1]
        clip[index] = replace(clip[index], left=image)
    result = run_baseline("ccg_dgist:dis", clip)
    assert run_baseline("raft:dis", clip).pixel_errors > 4
    assert result.history[8].states[0] == "predicted"
    assert result.pixel_errors < 1


def test_uii_vri_does_not_drift_after_occlusion(frames):
    assert run_baseline("uii_vri:dis", add_occluder(frames)).pixel_errors < 3


def test_uii_vri_smooths_jitter(frames):
    clip = [Frame(np.roll(frames[0].left, 3 * (index % 2), 1), stamp=index / 25) for index in range(16)]
    smoothed_range, raw_range = (
        np.ptp(stack_field(run_baseline(name, clip).history[-4:], "pixels")[..., 0])
        for name in ("uii_vri:dis", "raft:dis")
    )
    assert smoothed_range < 0.7 * raw_range


def test_morilab_equalization_raises_low_contrast(frames):
    image = frames[0].left // 6 + 30
    assert equalize_contrast(image).rgb.std((0, 1)).min() > 1.5 * image.std((0, 1)).min()


def test_nct_tso_rejects_false_stereo_match(frames):
    clip = [*frames[:5], replace(frames[5], right=np.roll(frames[5].right, -6, 1))]
    validated, unvalidated = (run_baseline(name, clip, is_stereo=True) for name in ("nct_tso:dis", "raft:dis"))
    assert validated.position_errors < 0.003
    assert validated.tracks.states_3d[0] == "predicted"
    assert unvalidated.position_errors > 0.01
    assert unvalidated.tracks.states_3d[0] == "measured"


def test_raft_stereo_recovers_from_right_view_occlusion(frames):
    right_views = add_occluder([replace(frame, left=frame.right) for frame in frames[:14]])
    clip = [replace(frame, right=view.left) for frame, view in zip(frames, right_views, strict=False)]
    assert run_baseline("raft_stereo:dis", clip, is_stereo=True).position_errors < 0.003
    assert not run_baseline("raft:dis", clip, is_stereo=True).position_errors < 0.01  # large, or NaN


def test_mftiq_prob_weights_consistent_candidates(frames):
    class InconsistentAboveCentre:
        device = "cpu"
        call_count = 0

        def compute_disparities(self, left, right, pixels):
            self.call_count += 1
            return np.where((pixels[:, 1] < 128) & (self.call_count % 2 == 1), 30.0, 18.0)

    backends = BackendSet(
        flow=load_backends({"flow": BackendChoice("dis")}, "cpu", 0).flow, stereo=InconsistentAboveCentre()
    )
    frame = WorkingFrame(WorkingImage(frames[0].left), WorkingImage(frames[0].right))
    strategy = MftiqProb(backends, WorkingCamera(SCENE.camera, SIZE, SIZE), frame, np.array([[160.0, 128]]))
    strategy.update(frame)
    assert strategy.disparities == pytest.approx(18)
    assert strategy.pixels[0, 1] > 128.3


def test_sendd_tracks_textureless_point(frames):
    surface_points = SCENE.spots(np.array([[160.0, 128]]))
    clip = frames[:10:3]
    centres = [SCENE.truth(surface_points, frame.stamp).pixels[0].round().astype(int) for frame in clip]
    blanked_clip = [
        Frame(cv2.circle(frame.left.copy(), centre.tolist(), 18, (150, 90, 80), -1), stamp=frame.stamp)
        for frame, centre in zip(clip, centres, strict=True)
    ]
    assert np.linalg.norm(centres[-1] - centres[0]) > 8
    assert run_baseline("sendd", blanked_clip).pixel_errors < 3


@pytest.mark.parametrize(
    ("name", "backends", "is_reimplementation"),
    [
        ("raft", "flow: raft_small", False),
        ("raft:raft_small=a.pth", "flow: raft_small", False),
        ("raft:raft", "flow: raft", True),
        ("raft_stereo", "flow: raft_small, stereo: raft_stereo", False),
        ("MFT", "flow: raft", True),
        ("srv:dis", "flow: dis", True),
        ("raft_stereo:DIS", "flow: dis, stereo: sgbm", True),
        ("raft_stereo:sgbm", "flow: raft_small, stereo: sgbm", True),
        ("raft_stereo:dis+dis", "flow: dis, stereo: dis", True),
        ("ccg_dgist:gmflow+sift", "flow: gmflow, keypoints: sift", True),
    ],
)
def test_name_selects_backends(name, backends, is_reimplementation):
    assert describe_tracker(name) == {"back_end": backends, "reimplementation": is_reimplementation}


def test_every_registered_class_resolves():
    for spec in (*METHODS.values(), *EXTERNAL_VARIANTS.values()):
        assert issubclass(pkgutil.resolve_name(f"stir_tracking.baselines.{spec.strategy_path}"), StrategyState)
    for name in BACKENDS:
        assert issubclass(import_backend_class(name), Backend)


@pytest.mark.parametrize(
    ("name", "fragments"),
    [
        ("mft", ["pip install torchvision", ":dis"]),
        ("srv", ["ptlflow, of the `flow` extra", ":dis"]),
        ("raft_stereo:dis+raft_stereo", ["RAFT-Stereo", "PYTHONPATH"]),
        ("mft:best", ["no back end named", "sea_raft"]),
        ("mft:sift", ["cannot use sift"]),
        ("mft:matcher=nowhere.pt", ["nowhere.pt"]),
        ("nowhere.py:Mine", ["plug-in", "No such file"]),
    ],
)
def test_missing_backend_is_reported_and_not_substituted(name, fragments, monkeypatch, tmp_path):
    for module_name in ("torchvision", "torchvision.models", "ptlflow", "core"):
        monkeypatch.setitem(sys.modules, module_name, None)
    assert_cli_error(run_cli("evaluate", "synthetic", "--tracker", name, "--out", tmp_path), *fragments)


def write_documented_plugin(path):
    manual = (Path(__file__).parents[1] / "docs" / "baselines.md").read_text()
    path.write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    return f"{path}:LucasKanade"


def test_evaluation_scores_and_describes_plugin_and_baseline(stir_root, tmp_path):
    name = write_documented_plugin(tmp_path / "mine.py")
    assert (
        run_cli("evaluate", stir_root / "01", "--tracker", name, "--tracker", "raft:dis", "--out", tmp_path).status == 0
    )
    results = read_json(tmp_path / "results.json")
    report = (tmp_path / "report.html").read_text()
    assert results["trackers"][name]["delta_avg_3d"] > 90
    assert results["trackers"]["raft:dis"]["delta_avg_3d"] > 90
    assert results["methods"]["trackers"]["raft:dis"] == {"back_end": "flow: dis", "reimplementation": True}
    assert "flow: dis" in report
    assert "reimplementation" in report


def test_invalid_plugin_result_fails_evaluation(stir_root, tmp_path):
    path = tmp_path / "mine.py"
    name = write_documented_plugin(path)
    path.write_text(path.read_text().replace("return self.pixels,", "return self.pixels[:0],"))
    assert run_cli("evaluate", stir_root / "01", "--tracker", name, "--out", tmp_path).status == 1
    assert "step must return" in read_json(tmp_path / "results.json")["failures"][0]["reason"]


def test_image_too_small_for_backend_is_rejected():
    with pytest.raises(StirError, match="32 pixels"):
        Tracker("raft:dis").update(Frame(np.zeros((8, 8, 3), np.uint8), stamp=0))
