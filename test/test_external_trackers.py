"""The adapters of external trackers, on stubs. test_external_trackers_real_code.py runs the authors' code."""

import re
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import external_tracker_stubs
import numpy as np
import pytest
import torch
from helpers import assert_cli_error, drop_right_images, run_cli, run_tracker, stack_field

from stir_tracking import StirError, Tracker, track_video
from stir_tracking.baselines.external.mft import CHECKPOINT_PATH
from stir_tracking.baselines.registry import EXTERNAL_TRACKERS, describe_tracker, find_cloned_files
from stir_tracking.pipeline.sequence_runner import SequenceRunner, iterate_with_lookahead
from stir_tracking.sources.queries import Query
from stir_tracking.sources.synthetic import SyntheticScene

QUERIES = np.array([[230.0, 70], [90, 150], [160, 246]])
"""The stubs report the last one as occluded."""
TRACKER_NAMES = [*EXTERNAL_TRACKERS, "mft:mft_raft", "uii_vri:alltracker", "nct_tso:litetracker"]
SCENE = SyntheticScene((320, 256), seed=2, instrument=False)


@pytest.fixture(scope="module")
def frames():
    return list(SCENE.frames(36))


@pytest.fixture(scope="module")
def truths(frames):
    return [SCENE.truth(SCENE.spots(QUERIES), frame.stamp) for frame in frames]


@pytest.fixture
def weights_path(monkeypatch, tmp_path):
    """Installs the stubs."""

    def load_encoder(name, local_files_only, **_):
        assert local_files_only
        return SimpleNamespace(layer=[]), {"missing_keys": []}

    transformers = SimpleNamespace(AutoModel=SimpleNamespace(from_pretrained=load_encoder))
    monkeypatch.setitem(sys.modules, "transformers", transformers)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    return external_tracker_stubs.install_stubs(monkeypatch, tmp_path)


def track_recording(tracker, frames):
    """Track QUERIES with lookahead, and return the result of each frame."""
    return list(SequenceRunner(tracker, [Query(u, v, 0, "") for u, v in QUERIES]).run_passes(frames))


def list_left_frames(frames, indices):
    return [replace(frame, right=None) if index in indices else frame for index, frame in enumerate(frames)]


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_adapter_tracks_in_2d_and_3d(name, weights_path, frames, truths):
    tracks = track_recording(Tracker(f"{name}={weights_path}", camera=SCENE.camera), frames[:6])[-1].tracks
    assert np.abs(truths[5].pixels - QUERIES).max() > 3
    assert tracks.pixels[:2] == pytest.approx(truths[5].pixels[:2], abs=1)
    assert tracks.positions[:2] == pytest.approx(truths[5].positions[:2], abs=0.004)
    assert list(tracks.states) == ["measured", "measured", "predicted"]
    assert list(tracks.states_3d[:2]) == ["measured"] * 2


@pytest.fixture(scope="module")
def large_clip():
    scene = SyntheticScene((960, 400), seed=2, instrument=False)
    query = np.array([[700.0, 120]])
    images = [scene.render(0, 0.04 * index) for index in range(3)]
    return images, query[0], scene.truth(scene.spots(query), 0.08).pixels


@pytest.mark.parametrize("name", ["alltracker", "mft_original", "litetracker"])
def test_large_frames_return_full_size_pixels(name, weights_path, large_clip):
    images, query, expected_pixels = large_clip
    result = track_video(images, [[0, *query]], tracker=f"{name}={weights_path}")
    assert result.pixels[-1] == pytest.approx(expected_pixels, abs=1)


@pytest.mark.parametrize(
    ("name", "stub"),
    [("tapnext", external_tracker_stubs.TapNextStub), ("track_on", external_tracker_stubs.TrackOnStub)],
)
def test_half_integer_pixel_centres_are_converted(name, stub, weights_path, frames):
    history = run_tracker(Tracker(f"{name}={weights_path}"), [frames[0], replace(frames[0], stamp=0.04)], QUERIES)
    assert stub.received_queries[:3] == pytest.approx(QUERIES + 0.5)
    assert history[-1].pixels == pytest.approx(QUERIES, abs=0.01)


@pytest.mark.parametrize("name", ["cotracker3", "alltracker"])
def test_live_windowed_tracker_measures_only_at_window_ends(name, weights_path, frames, truths):
    history = run_tracker(Tracker(f"{name}={weights_path}", camera=SCENE.camera), frames[:26], QUERIES[:1])
    for attribute in ("states", "states_3d"):
        assert list(np.flatnonzero(stack_field(history, attribute)[:, 0] == "measured")) == [0, 15, 23]
    assert history[22].last_measured == frames[15].stamp
    assert (history[22].pixels == history[15].pixels).all()
    assert history[23].pixels == pytest.approx(truths[23].pixels[:1], abs=1.5)


def test_live_windows_stay_aligned_after_missing_right_images(weights_path, frames, truths):
    clip = list_left_frames(frames[:24], (3, 4, 18))
    history = run_tracker(Tracker(f"cotracker3={weights_path}", camera=SCENE.camera), clip, QUERIES[:1])
    assert [history[index].states_3d[0] for index in (15, 23)] == ["measured"] * 2
    assert history[23].positions == pytest.approx(truths[23].positions[:1], abs=0.003)


def test_live_recalibration_does_not_restart_from_stale_pixels(weights_path, frames, truths):
    tracker = Tracker(f"cotracker3={weights_path}")
    run_tracker(tracker, frames[:12], QUERIES[:1])
    tracker.recalibrate(SCENE.camera)
    for frame in frames[12:31]:
        tracks = tracker.update(frame)
    assert tracks.states_3d[0] == "measured"
    assert tracks.pixels == pytest.approx(truths[30].pixels[:1], abs=1.5)


@pytest.mark.parametrize("frame_count", [2, 9, 16, 17, 24, 29])
def test_recording_gets_final_prediction_for_every_frame(frame_count, weights_path, frames):
    clip = list(drop_right_images(frames[:frame_count]))
    windowed, immediate = (
        [result.tracks for result in track_recording(Tracker(f"{name}={weights_path}"), clip)]
        for name in ("cotracker3", "litetracker")
    )
    differences = stack_field(windowed, "pixels") - stack_field(immediate, "pixels")
    revised_count = 8 * max((frame_count - 1) // 8, 1)
    assert differences[:revised_count] == pytest.approx(0, abs=1e-4)
    assert differences[revised_count:] == pytest.approx(external_tracker_stubs.CoTrackerStub.UNREVISED_ERROR, abs=1e-4)
    assert (stack_field(windowed, "states")[:, 0] == "measured").all()


@pytest.mark.parametrize(
    ("name", "stub", "method_name", "window_ends"),
    [
        ("cotracker3", external_tracker_stubs.CoTrackerStub, "forward", [15] * 7 + [23] * 8 + [27] * 12),
        ("alltracker", external_tracker_stubs.AllTrackerStub, "forward_window", [15] * 15 + [23] * 8 + [27] * 4),
    ],
)
def test_recording_latency_includes_wait_and_window_time(
    name, stub, method_name, window_ends, weights_path, frames, monkeypatch
):
    clock = SimpleNamespace(seconds=0.0)
    original_method = getattr(stub, method_name)

    def run_for_five_seconds(self, *arguments, **keywords):
        clock.seconds += 0 if keywords.get("is_first_step") else 5
        return original_method(self, *arguments, **keywords)

    monkeypatch.setattr(stub, method_name, run_for_five_seconds)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    results = track_recording(Tracker(f"{name}={weights_path}"), drop_right_images(frames[:28]))[1:]
    waits = [frames[end].stamp - frames[index].stamp for index, end in enumerate(window_ends, 1)]
    assert [result.latency for result in results] == pytest.approx(5 + np.array(waits))


def test_recording_tracks_late_query_in_both_directions(weights_path, frames, truths):
    expected_pixels = stack_field(truths, "pixels")[:, 0]
    images = [frame.left for frame in frames]
    result = track_video(images, [[19, *expected_pixels[19]]], tracker=f"cotracker3={weights_path}")
    assert result.visible.all()
    assert result.pixels[:, 0] == pytest.approx(expected_pixels, abs=1.5)


def test_recording_tolerates_missing_right_images(weights_path, frames, truths):
    tracker = Tracker(f"cotracker3={weights_path}", camera=SCENE.camera)
    history = [result.tracks for result in track_recording(tracker, list_left_frames(frames[:28], (3, 8, 20)))]
    assert list(np.flatnonzero(stack_field(history, "states_3d")[:, 0] != "measured")) == [3, 8, 20]
    assert history[-1].positions[0] == pytest.approx(truths[27].positions[0], abs=0.003)


def test_lookahead_yields_frames_before_read_error(frames):
    def read_frames():
        yield from frames[:3]
        raise StirError("corrupt")

    lookahead_lengths = []
    with pytest.raises(StirError, match="corrupt"):
        lookahead_lengths.extend(len(ahead) for _, ahead in iterate_with_lookahead(read_frames(), 15))
    assert lookahead_lengths == [2, 1, 0]


def test_frame_after_end_of_recording_is_rejected(weights_path, frames):
    tracker = Tracker(f"cotracker3={weights_path}")
    tracker.update(frames[0], ahead=[])
    with pytest.raises(StirError, match="15 frames ahead"):
        tracker.update(frames[1], ahead=[])


def test_uii_vri_smooths_alltracker_predictions(weights_path, frames):
    images = [np.roll(frames[0].left, 3 * (index % 2), 1) for index in range(20)]
    smoothed_range, raw_range = (
        np.ptp(track_video(images, [[0, 160, 128]], tracker=f"{name}={weights_path}").pixels[-4:, 0, 0])
        for name in ("uii_vri:alltracker", "alltracker")
    )
    assert raw_range == pytest.approx(3, abs=0.3)
    assert smoothed_range < 0.7 * raw_range


def test_nct_tso_initializes_litetracker_from_motion_model(weights_path, frames):
    images = [np.roll(frames[0].left, (-index, 3 * index), (0, 1)) for index in range(10)]
    track_video(images, [[0, 100, 128]], tracker=f"nct_tso:litetracker={weights_path}")
    initial_pixel = (
        external_tracker_stubs.LiteTrackerStub.initial_coordinates[0, 0, 0].numpy() * 4 * (319, 255) / (511, 383)
    )
    assert initial_pixel == pytest.approx([100 + 27, 128 - 9], abs=0.3)


def test_loading_does_not_reseed_or_print(weights_path, capsys):
    rng_state = torch.random.get_rng_state()
    Tracker(f"litetracker={weights_path}")
    assert torch.equal(rng_state, torch.random.get_rng_state())
    assert not capsys.readouterr().out


def test_point_batches_have_independent_state(weights_path, frames, truths):
    tracker = Tracker(f"litetracker={weights_path}")
    run_tracker(tracker, frames[:4], QUERIES[:1])
    tracker.add(truths[2].pixels[1:2], stamp=frames[2].stamp)
    assert tracker.update(frames[4]).pixels == pytest.approx(truths[4].pixels[:2], abs=1)


def test_weights_load_from_path_in_error_hint(weights_path):
    with pytest.raises(StirError, match="litetracker=FILE") as error:
        Tracker("litetracker")
    suggested_path = Path(re.search(r"-o (\S+) https://huggingface.co/facebook", str(error.value))[1])
    suggested_path.parent.mkdir(parents=True)
    weights_path.rename(suggested_path)
    assert Tracker("LiteTracker").lookahead == 0
    assert Tracker("cotracker3").lookahead == 15


@pytest.fixture
def mft_clone(weights_path, monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "MFT", raising=False)
    for name in ("MFT", "checkpoints"):
        (tmp_path / name).mkdir()
    (tmp_path / "MFT" / "__init__.py").touch()
    weights_path.rename(tmp_path / CHECKPOINT_PATH)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_mft_weights_load_from_clone(mft_clone):
    assert Tracker("mft:mft_raft", device="cpu").device == "cpu"


def test_cloned_files_include_code_and_weights(mft_clone):
    assert find_cloned_files("mft_original") == [mft_clone / "MFT" / "__init__.py", mft_clone / CHECKPOINT_PATH]
    assert find_cloned_files("dis") == []


@pytest.mark.parametrize("name", ["litetracker", "nct_tso:litetracker"])
def test_weights_path_may_contain_separators(name, weights_path, monkeypatch):
    weights_path.rename(weights_path.with_name("run 2:a+b=c.pth"))
    monkeypatch.setenv("HOME", str(weights_path.parent))
    assert Tracker(f"{name}=~/run 2:a+b=c.pth", device="cpu").device == "cpu"


class FailsWhenUnpickled:
    def __reduce__(self):
        return pytest.fail, ("code in the file ran",)


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_mismatched_weights_are_rejected(name, weights_path):
    for state in ({}, {"is_trained": torch.ones(1), "extra": torch.ones(1)}, FailsWhenUnpickled()):
        torch.save({"model": state}, weights_path)
        with pytest.raises(StirError, match=r"stub.pth is not a file of weights .* get https://"):
            Tracker(f"{name}={weights_path}")


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_truncated_weights_are_rejected(name, weights_path):
    torch.save({"model": {"is_trained": torch.ones(30000)}}, weights_path)
    weights_path.write_bytes(weights_path.read_bytes()[:50000])
    with pytest.raises(StirError, match="is not a file of weights"):
        Tracker(f"{name}={weights_path}")


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_missing_weights_error_names_url(name, weights_path):
    with pytest.raises(StirError, match=r"there is no file nowhere.pth: get https://"):
        Tracker(f"{name}=nowhere.pth")


@pytest.mark.parametrize("name", TRACKER_NAMES)
def test_missing_clone_error_names_code_and_weights(name, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    for module_name in external_tracker_stubs.STUB_MODULES:
        monkeypatch.setitem(sys.modules, module_name, None)
    result = run_cli("evaluate", "synthetic", "--tracker", name, "--out", tmp_path / "out")
    assert_cli_error(result, "clone https://github.com/", "PYTHONPATH", "curl", "=FILE")
    assert not (tmp_path / "out" / "results.json").exists()


@pytest.mark.parametrize(
    ("dependency", "message"), [("absent", "pip install absent"), ("utils.misc", "utils.py from shadowing")]
)
def test_missing_or_shadowed_dependency_is_named(dependency, message, monkeypatch, tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "alltracker.py").write_text(f"import {dependency}")
    (tmp_path / "utils.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for module_name in ("nets", "nets.alltracker", "utils"):
        monkeypatch.setitem(sys.modules, module_name, None)  # so that the entry is restored afterwards
        del sys.modules[module_name]
    with pytest.raises(StirError, match=message):
        Tracker("alltracker")


def test_track_on_does_not_download_encoder(weights_path):
    sys.modules["transformers"].AutoModel.from_pretrained = Mock(side_effect=OSError)
    with pytest.raises(StirError, match="hf download nobody/dinov3"):
        Tracker(f"track_on={weights_path}")


def test_exception_in_external_code_becomes_one_line(weights_path, frames, monkeypatch):
    tracker = Tracker(f"litetracker={weights_path}")
    run_tracker(tracker, frames[:1], QUERIES)
    monkeypatch.setattr(external_tracker_stubs.LiteTrackerStub, "forward", Mock(side_effect=RuntimeError("two\nlines")))
    with pytest.raises(StirError, match=r"^litetracker, in the code of ImFusionGmbH/lite-tracker, failed: .*$"):
        tracker.update(frames[1])


@pytest.mark.parametrize(
    ("name", "is_reimplementation", "licence"),
    [
        ("cotracker3", False, "CC BY-NC 4.0, non-commercial"),
        ("litetracker=a:b.pth", False, "CC BY-NC 4.0, non-commercial"),
        ("nct_tso:litetracker", True, "CC BY-NC 4.0, non-commercial"),
        ("mft_original", False, "CC BY-NC-SA 4.0, non-commercial"),
        ("morilab:mft_raft", True, "CC BY-NC-SA 4.0, non-commercial"),
        ("tapnext", False, None),
        ("uii_vri:alltracker", True, None),
    ],
)
def test_metadata_names_non_commercial_licence(name, is_reimplementation, licence):
    metadata = describe_tracker(name)
    assert metadata["reimplementation"] == is_reimplementation
    assert metadata.get("licence") == licence


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cotracker3:dis", "needs cotracker3"),
        ("litetracker:tapnext", "needs litetracker"),
        ("mft:alltracker", "needs flow"),
        ("nct_tso:cotracker3", "needs flow"),
    ],
)
def test_incompatible_backend_is_rejected(name, message):
    with pytest.raises(StirError, match=message):
        Tracker(name)
