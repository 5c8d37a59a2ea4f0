"""The CPU and GPU implementations agree with the plain torch network, and torch runs the same logic as NumPy."""

import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import run_tracker, stack_field

from stir_tracking import Tracker
from stir_tracking.tracking.tether import method
from stir_tracking.tracking.tether.arrays import to_device, to_numpy
from stir_tracking.tracking.tether.disparity import DisparityEstimator
from stir_tracking.tracking.tether.engine import TrackingEngine
from stir_tracking.tracking.tether.gpu.matcher import TorchMatcher
from stir_tracking.tracking.tether.matcher import TRIAL_SIZE, Templates, downscale_image
from stir_tracking.tracking.tether.network import TetherNetwork

CPU = torch.device("cpu")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_interpreter = pytest.mark.skipif(
    not (os.environ.get("TRITON_INTERPRET") and importlib.util.find_spec("triton")), reason="needs Triton's interpreter"
)


def match_random_points(matcher, scene, count=100):
    """Match templates of one image in a later one. Two of them lie outside the image."""
    first, second = pyramids = matcher.create_pyramids((192, 160), 2)
    matcher.encode_images(pyramids, [downscale_image(scene.render(0, time), first.size) for time in (0, 0.2)])
    positions = np.random.default_rng(0).uniform(0, first.size, (count, 2))
    positions[:2] = [[-9, -9], [300, 300]]
    positions = to_device(matcher.reference, positions)
    table = matcher.create_template_table(count, 2)
    first.sample_templates(table, positions, to_device(matcher.reference, [[False, True]] * count))
    assert not table[:, 0].any()
    templates = Templates(table, to_device(matcher.reference, np.arange(count) * 2 + 1))
    outputs = second.match_templates(templates, positions, templates.indices > 0)._asdict()
    outputs["colours"] = second.sample_colours(positions)
    return SimpleNamespace(**{name: to_numpy(values) for name, values in outputs.items()})


def assert_matches_agree(actual, expected):
    distances = np.linalg.norm(actual.positions - expected.positions, axis=1)
    assert np.median(distances) < 0.06
    assert np.percentile(distances, 90) < 0.15
    assert np.median(abs(np.log(actual.variances / expected.variances))) < 0.1
    assert np.percentile(abs(actual.confidences - expected.confidences), 90) < 0.02
    assert np.percentile(abs(actual.colours - expected.colours), 90) < 0.02


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_optimized_matcher_agrees_with_plain_torch(device, scene):
    actual = match_random_points(method.create_matcher("", torch.device(device)), scene)
    assert_matches_agree(actual, match_random_points(TorchMatcher(TetherNetwork.load(), CPU), scene))


def test_custom_weights_get_their_own_quantization_ranges(scene, tmp_path):
    """The network computes the same function, with ten times the range in one layer."""
    network = TetherNetwork.load()
    block = network.encoder.stages[2][1]
    block.first.norm.weight *= 10
    block.first.norm.bias *= 10
    block.second.conv.weight /= 10
    torch.save(network.state_dict(), tmp_path / "matcher.pt")
    actual = match_random_points(method.create_matcher(str(tmp_path / "matcher.pt"), CPU), scene)
    assert_matches_agree(actual, match_random_points(TorchMatcher(network, CPU), scene))


@needs_interpreter
def test_triton_kernels_agree_with_plain_torch(scene):
    from stir_tracking.tracking.tether.gpu.kernels import TritonMatcher

    actual = match_random_points(TritonMatcher(TetherNetwork.load(), CPU), scene, 12)
    assert_matches_agree(actual, match_random_points(TorchMatcher(TetherNetwork.load(), CPU), scene, 12))


def track_with_additions_and_removals(scene, point_count, device):
    tracker = Tracker(camera=scene.camera, device=device)
    frames = list(scene.frames(16))
    run_tracker(tracker, frames[:6], scene.queries(point_count))
    tracker.add(scene.queries(point_count // 2), stamp=frames[2].stamp)
    for frame in frames[6:10]:
        tracker.update(frame)
    tracker.remove(range(point_count // 6, point_count - 2))
    return list(map(tracker.update, frames[10:]))


def assert_tracks_agree(actual, expected):
    assert np.percentile(abs(stack_field(actual, "pixels") - stack_field(expected, "pixels")), 95) < 0.3
    assert np.percentile(abs(stack_field(actual, "positions") - stack_field(expected, "positions")), 95) < 0.0005
    assert (stack_field(actual, "states_3d") == stack_field(expected, "states_3d")).mean() > 0.98


def test_torch_and_numpy_give_the_same_tracks(scene, monkeypatch):
    expected = track_with_additions_and_removals(scene, 8, "cpu")
    matcher = TorchMatcher(TetherNetwork.load(), CPU)
    matcher.warm_up()
    monkeypatch.setattr(method, "create_matcher", lambda *_: matcher)
    assert_tracks_agree(track_with_additions_and_removals(scene, 8, "cpu"), expected)


@pytest.mark.parametrize("view_count", [1, 2])
def test_frame_reads_no_tensor_value_on_the_host(view_count, scene):
    """A CUDA graph requires this. The meta device has shapes and no values."""
    engine = TrackingEngine(TorchMatcher(TetherNetwork.load(), torch.device("meta")), (128, 96), 16)
    engine.stereo = DisparityEstimator(engine.right, scene.camera, scene.size) if view_count == 2 else None
    images = torch.zeros(view_count, 256, 320, 3, dtype=torch.uint8, device="meta")
    outputs = []
    engine.advance_frame(list(images), engine.buffers.upload(0.04), 16, outputs.extend)
    assert {array.device.type for array in outputs} == {"meta"}


def test_trial_frame_runs_in_torch():
    """If it did not, every GPU would fall back to the CPU."""
    engine = TrackingEngine(TorchMatcher(TetherNetwork.load(), CPU), TRIAL_SIZE, capacity=1)
    outputs = []
    engine.advance_frame(
        [torch.zeros(*TRIAL_SIZE, 3, dtype=torch.uint8)], engine.buffers.upload(0.0), 1, outputs.extend
    )
    assert outputs


@needs_gpu
def test_cuda_graph_agrees_with_the_cpu_across_capacities(scene):
    actual = track_with_additions_and_removals(scene, 60, "cuda")
    assert_tracks_agree(actual, track_with_additions_and_removals(scene, 60, "cpu"))
