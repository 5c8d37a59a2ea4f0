"""Device selection and the fallback to the CPU, with a mock GPU."""

import shutil
import sys
import sysconfig
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import run_tracker

from stir_tracking import StirError, Tracker
from stir_tracking.errors import StirWarning
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.tether import method
from stir_tracking.tracking.tether.cpu.matcher import CpuMatcher
from stir_tracking.tracking.tether.gpu import cuda_graph
from stir_tracking.tracking.tether.network import TetherNetwork
from stir_tracking.utils.devices import choose_device

QUERIES = [[160, 128]]


@pytest.fixture(scope="module")
def small_scene():
    return SyntheticScene((320, 256), seed=4, instrument=False)


def raise_no_kernel_image(*_, **__):
    raise RuntimeError("CUDA error: no kernel image is available\nCompile with TORCH_USE_CUDA_DSA")


@pytest.fixture
def mock_gpu(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(torch, "ones", lambda *shape, device=None, ones=torch.ones, **options: ones(*shape, **options))
    monkeypatch.setattr(shutil, "which", {"gcc": "/usr/bin/gcc"}.get)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    monkeypatch.setitem(sys.modules, "triton", ModuleType("triton"))
    monkeypatch.delenv("CC", raising=False)
    return monkeypatch


GPU_FAULTS = {
    "Triton is missing": lambda patch: patch.setitem(sys.modules, "triton", None),
    "no C compiler": lambda patch: patch.setattr(shutil, "which", lambda _: None),
    "python3-dev": lambda patch: patch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", "nowhere"),
    "capability, 6.1": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda _: (6, 1)),
    r"no kernel image is available\)": lambda patch: patch.setattr(torch, "ones", raise_no_kernel_image),
}


def test_auto_selects_a_usable_gpu(mock_gpu):
    assert str(choose_device("auto")) == "cuda:0"


@pytest.mark.parametrize("cause", GPU_FAULTS)
def test_auto_falls_back_to_the_cpu_with_a_warning(cause, mock_gpu):
    GPU_FAULTS[cause](mock_gpu)
    with pytest.warns(StirWarning, match=cause):
        assert str(choose_device("auto")) == "cpu"


@pytest.mark.parametrize("cause", GPU_FAULTS)
def test_unusable_explicit_gpu_raises(cause, mock_gpu):
    GPU_FAULTS[cause](mock_gpu)
    with pytest.raises(StirError, match=cause):
        choose_device("cuda")


def test_networks_without_custom_kernels_need_no_triton(mock_gpu):
    GPU_FAULTS["Triton is missing"](mock_gpu)
    assert str(choose_device("auto", needs_triton=False)) == "cuda:0"


def test_tracker_uses_the_cpu_without_a_compiler(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.warns(StirWarning, match="running on the CPU"):
        assert Tracker().device == "cpu"


def fail_in_compiler(*_, **__):
    try:
        raise OSError("cannot find -lcuda\ncollect2: error")
    except OSError as error:
        raise RuntimeError("operation failed due to a previous error during capture") from error


@pytest.fixture
def stub_cuda_backend(mock_gpu):
    """The CPU's matcher replaces the GPU's. Capturing fails where `should_fail(engine)` is true."""

    class StubRunner:
        should_fail = staticmethod(lambda engine: False)

        def __init__(self, engine, size):
            if self.should_fail(engine):
                fail_in_compiler()
            self.engine = engine

        def __call__(self, images, elapsed, count):
            parts = []
            self.engine.advance_frame(images, np.array(elapsed), count, parts.extend)
            return parts

    mock_gpu.setattr(method, "create_matcher", lambda weights, device: CpuMatcher(TetherNetwork.load(weights)))
    mock_gpu.setattr(cuda_graph, "CudaGraphRunner", StubRunner)
    return StubRunner


@pytest.mark.parametrize("name", ["tether", "mft:matcher"])
def test_compilation_failure_selects_the_cpu_and_names_the_first_error(name, mock_gpu, small_scene):
    mock_gpu.setitem(sys.modules, "stir_tracking.tracking.tether.gpu.kernels", kernels := ModuleType("kernels"))
    kernels.TritonMatcher = fail_in_compiler
    with pytest.warns(StirWarning, match=r"running on the CPU.*\(OSError: cannot find -lcuda\)"):
        tracker = Tracker(name)
    assert tracker.device == "cpu"
    assert run_tracker(tracker, small_scene.frames(2), QUERIES)[-1].states == ["measured"]
    with pytest.raises(StirError, match="cannot find -lcuda"):
        Tracker(name, device="cuda")


def test_capture_failure_selects_the_cpu_before_the_first_frame(stub_cuda_backend):
    stub_cuda_backend.should_fail = staticmethod(lambda engine: True)
    with pytest.warns(StirWarning, match="running on the CPU.*cannot find -lcuda"):
        assert Tracker().device == "cpu"


def test_capture_failure_at_the_image_size_gives_the_tracks_of_the_cpu(stub_cuda_backend, small_scene):
    stub_cuda_backend.should_fail = staticmethod(lambda engine: engine.width > 64)
    frames = list(small_scene.frames(3))
    tracker = Tracker(camera=small_scene.camera)
    assert tracker.device == "cuda:0"
    with pytest.warns(StirWarning, match="running on the CPU"):
        tracks = run_tracker(tracker, frames, QUERIES)[-1]
    expected = run_tracker(Tracker(camera=small_scene.camera, device="cpu"), frames, QUERIES)[-1]
    assert tracker.device == "cpu"
    assert tracks.positions == pytest.approx(expected.positions)


def test_capture_failure_on_an_explicit_gpu_raises_on_every_frame(stub_cuda_backend, small_scene):
    stub_cuda_backend.should_fail = staticmethod(lambda engine: engine.width > 64)
    tracker = Tracker(device="cuda")
    for frame in small_scene.frames(2):
        with pytest.raises(StirError, match="cannot find -lcuda"):
            tracker.update(frame)


def test_capture_failure_after_recalibration_keeps_the_points(stub_cuda_backend, small_scene):
    stub_cuda_backend.should_fail = staticmethod(lambda engine: engine.stereo is not None)
    first_frame, *later_frames = small_scene.frames(4)
    tracker = Tracker()
    run_tracker(tracker, [first_frame], QUERIES)
    tracker.recalibrate(small_scene.camera)
    with pytest.warns(StirWarning, match="without a CUDA graph"):
        tracks = [tracker.update(frame) for frame in later_frames][-1]
    assert tracks.states_3d == ["measured"]
