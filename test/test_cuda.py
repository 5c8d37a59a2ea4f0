"""The Triton kernels compile on any machine. On a GPU, a real capture failure selects the CPU."""

import os

import pytest
import torch
from helpers import run_tracker

from stir_tracking import Tracker
from stir_tracking.errors import StirWarning
from stir_tracking.tracking.tether.gpu.matcher import TorchPyramid

KERNEL_SIGNATURES = {
    "sampling_kernel": (["*fp16", "*i32", "*fp16", "*fp32", "*u1", "constexpr"], {"TYPE_COUNT": 3}),
    "volume_kernel": (["*fp16", "*i32", "*fp16", "*i64", "*fp32", "*fp16"], {}),
}


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="Triton's interpreter compiles nothing")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", KERNEL_SIGNATURES)
def test_kernel_compiles_with_the_installed_triton(name):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from stir_tracking.tracking.tether.gpu import kernels

    kernel = getattr(kernels, name)
    types, constants = KERNEL_SIGNATURES[name]
    source = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants)
    assert triton.compile(source, target=GPUTarget("cuda", 86, 32), options=kernels.LAUNCH_OPTIONS).asm["cubin"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_synchronization_during_capture_selects_the_cpu(open_scene, monkeypatch):
    monkeypatch.setattr(
        TorchPyramid, "get_coarse_features", lambda pyramid: pyramid.maps[-1][0].flatten(1).T.cpu().cuda()
    )
    with pytest.warns(StirWarning, match="running on the CPU"):
        tracker = Tracker()
    assert tracker.device == "cpu"
    assert run_tracker(tracker, open_scene.frames(2), [[320, 256]])[-1].states == ["measured"]
