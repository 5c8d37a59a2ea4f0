"""The procedural video, `stir train matcher` and `stir adapt`."""

import functools
import os
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_cli_error, read_json, run_cli, run_tracker, write_images
from tether_scenes import create_frames, render_left_images
from torch.utils._python_dispatch import TorchDispatchMode

from stir_tracking import Tracker
from stir_tracking.sources.synthetic import SyntheticScene
from stir_tracking.tracking.tether.network import CHANNELS, STRIDES, WEIGHTS_PATH, TetherNetwork, normalize_illumination
from stir_tracking.training import adaptation, loop, tether, video_clips
from stir_tracking.training.pair_losses import ImagePairs, PairLosses
from stir_tracking.training.video import rendering
from stir_tracking.training.video.stream import BatchShape, VideoStream
from stir_tracking.training.video.textures import generate_texture_banks

OUTPUT_LAYER_KEYS = ("head.out.1.weight", "head.out.1.bias")


@functools.cache
def get_texture_banks():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return generate_texture_banks(3)


@pytest.fixture(scope="module", autouse=True)
def small_workload():
    """At their real sizes, the textures, batches and clips take minutes on a CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "generate_texture_banks", lambda _: get_texture_banks())
        patch.setitem(tether.BATCH_SHAPES, "cpu", BatchShape(1, 1, 12))
        patch.setitem(adaptation.FISHER_BATCH_SHAPES, "cpu", BatchShape(1, 1, 24))
        patch.setattr(adaptation, "FISHER_BATCH_COUNT", 1)
        patch.setattr(adaptation, "POINT_COUNT", 32)
        patch.setattr(video_clips, "CLIP_FRAME_COUNT", 3)
        patch.setattr(video_clips, "FRAME_STRIDE", 2)
        yield


@pytest.fixture(scope="module")
def fine_tuned_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fine_tuned")
    assert run_fine_tuning(directory).status == 0
    return directory


@pytest.fixture(scope="module")
def matcher_only_path(tmp_path_factory):
    """A file in the format of the releases before the per-point network."""
    path = tmp_path_factory.mktemp("matcher_only") / "matcher.pt"
    weights = {key: value for key, value in load_weights(WEIGHTS_PATH).items() if not is_point_network_key(key)}
    torch.save(weights | {key: weights[key][:4] for key in OUTPUT_LAYER_KEYS}, path)
    return path


def load_weights(path):
    return TetherNetwork.load(path).state_dict()


def is_point_network_key(key):
    return key.startswith(TetherNetwork.POINT_MODULES)


def find_changed_keys(path, initial_path):
    initial = load_weights(initial_path)
    return {key for key, value in load_weights(path).items() if not torch.equal(value, initial[key])}


def create_stream(shape, seed=0):
    stream = VideoStream(rendering.SceneRenderer(3), shape)
    torch.manual_seed(seed)
    return stream


def write_scene(directory, size, frame_count):
    return write_images(directory / "video", render_left_images(SyntheticScene(size, instrument=False), frame_count))


def run_fine_tuning(output_directory, seed=1):
    schedule = "--steps", 2, "--rate", 1e-4, "--seed", seed
    return run_cli(
        "train", "matcher", "--weights", WEIGHTS_PATH, *schedule, "--device", "cpu", "--out", output_directory
    )


def test_tracks_agree_with_the_rendered_images():
    batch = create_stream(BatchShape(3, 1, 64)).generate_batch(skipped_frames=8.0)
    is_scored = batch.labels.is_visible[:, 1] & batch.labels.is_valid[:, 1]
    images = normalize_illumination(batch.images.flatten(0, 1))

    def compute_colour_error(positions):
        grid = (2 * torch.stack([batch.queries, positions], 1) + 1) / torch.tensor(batch.images.shape[:2:-1]) - 1
        colours = F.grid_sample(images, grid.flatten(0, 1)[:, None], align_corners=False)
        first, second = colours.view(3, 2, 3, -1).unbind(1)
        return (first - second).abs().mean(1)[is_scored].median()

    assert compute_colour_error(batch.labels.positions[:, 1]) < 0.6 * compute_colour_error(batch.queries)


def test_shipped_network_follows_the_tracks_across_steps():
    trainer = tether.TetherTrainer(TetherNetwork.load(), create_stream(BatchShape(2, 2, 24)), True, 0)
    for _ in range(2):
        trainer.run_step(0)
    assert trainer.metrics["tissue_accuracy"] > 85
    assert trainer.metrics["tool_accuracy"] > 70
    assert trainer.metrics["visibility"] < 0.3


def test_training_from_scratch_lowers_the_loss(monkeypatch):
    """Every step repeats one batch, because the loss varies more between scenes than it falls in a few steps."""
    stream = create_stream(BatchShape(1, 1, 24))
    batch = stream.generate_batch()
    monkeypatch.setattr(stream, "generate_batch", lambda: batch)
    trainer = tether.TetherTrainer(TetherNetwork(), stream, False, 0)
    losses = [trainer.run_step(1e-3) for _ in range(4)]
    assert losses[-1] < losses[0] - 1


def test_training_from_scratch_estimates_batch_norm_statistics(tmp_path):
    assert run_cli("train", "matcher", "--steps", 1, "--device", "cpu", "--out", tmp_path).status == 0
    assert load_weights(tmp_path / "matcher.pt")["encoder.stages.0.norm.running_mean"].any()


def test_fine_tuning_changes_every_parameter_and_no_statistic(fine_tuned_directory):
    parameter_keys = {key for key, _ in TetherNetwork().named_parameters()}
    changed_keys = find_changed_keys(fine_tuned_directory / "matcher.pt", WEIGHTS_PATH)
    softmax_biases = {"attention.logit.1.bias", "refinement.logit.3.bias"}  # their gradient is zero
    assert changed_keys | softmax_biases == parameter_keys


def test_interrupted_training_resumes_to_the_same_weights(fine_tuned_directory, tmp_path, monkeypatch):
    def save_and_interrupt(path, state, save=loop.save_checkpoint):
        save(path, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, loop.save_checkpoint.__name__, save_and_interrupt)
        assert run_fine_tuning(tmp_path).status == 130
    assert not (tmp_path / "matcher.pt").exists()
    assert_cli_error(run_fine_tuning(tmp_path, seed=2), "other settings")
    assert run_fine_tuning(tmp_path).status == 0
    assert not list(tmp_path.glob("*.checkpoint"))
    assert not find_changed_keys(tmp_path / "matcher.pt", fine_tuned_directory / "matcher.pt")


def test_freeze_matcher_trains_only_the_point_network(matcher_only_path, tmp_path):
    flags = "--weights", matcher_only_path, "--freeze-matcher", "--steps", 1, "--device", "cpu"
    assert run_cli("train", "matcher", *flags, "--out", tmp_path).status == 0
    trained = load_weights(tmp_path / "matcher.pt")
    for key, initial in torch.load(matcher_only_path).items():
        assert torch.equal(trained[key][:4] if key in OUTPUT_LAYER_KEYS else trained[key], initial), key
    assert any(map(is_point_network_key, find_changed_keys(tmp_path / "matcher.pt", matcher_only_path)))


def test_tracker_uses_trained_weights(fine_tuned_directory, open_scene):
    frames = create_frames(render_left_images(open_scene, 4))
    paths = fine_tuned_directory / "matcher.pt", ""
    tuned, shipped = (run_tracker(Tracker(weights=str(path)), frames, [[300, 250]])[-1].pixels for path in paths)
    assert 0 < abs(tuned - shipped).max() < 1


def test_step_neither_reads_nor_uploads_a_value():
    """A CUDA graph requires this. A meta tensor has no value to read, and any upload starts from a CPU tensor."""
    host_operations = []

    class HostOperationRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if any(isinstance(value, torch.Tensor) and value.is_cpu and value.ndim for value in args):
                host_operations.append(operation)
            return operation(*args, **(kwargs or {}))

    banks = [bank.to("meta") for bank in get_texture_banks()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rendering, "generate_texture_banks", lambda _: banks)
        patch.setattr(torch.optim, "AdamW", Mock())  # it is capturable only on a real GPU
        with torch.device("meta"):
            stream = create_stream(BatchShape(2, 1, 12))
        trainer = tether.TetherTrainer(TetherNetwork().to("meta"), stream, False, 0)
        with HostOperationRecorder():
            trainer.update_weights()
    assert not host_operations


@pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="Triton's interpreter compiles nothing")
@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize("name", ["sampling_kernel", "volume_kernel"])
def test_training_kernel_compiles_with_the_installed_triton(name, is_backward):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from stir_tracking.training import triton_pyramid

    kernel = getattr(triton_pyramid, name)
    constants = {"LEVEL": 0, "STRIDE": STRIDES[0], "CHANNEL_COUNT": CHANNELS[0], "BLOCK": CHANNELS[0], "OFFSET": 0}
    constants["IS_BACKWARD"] = is_backward
    signature = dict.fromkeys(kernel.arg_names, "*bf16") | dict.fromkeys(constants, "constexpr")
    signature |= dict.fromkeys(["point_count", "height", "width"], "i32")
    signature |= {"positions": "*fp32", "gradients": "*fp32" if is_backward else "*bf16"}
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, target=GPUTarget("cuda", 86, 32)).asm["cubin"]


@pytest.mark.parametrize("content", [b"", b"not weights", {"other": torch.ones(1)}], ids=["empty", "text", "other"])
def test_invalid_weights_file_is_rejected(content, tmp_path):
    path = tmp_path / "matcher.pt"
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        torch.save(content, path)
    assert_cli_error(run_cli("evaluate", "synthetic", "--weights", path, "--out", tmp_path), "is not a matcher")


def test_adapt_changes_only_the_matcher_and_reports_no_gain(matcher_only_path, tmp_path):
    video = write_scene(tmp_path, (320, 256), 24)
    flags = "--weights", matcher_only_path, "--steps", 2, "--width", 256, "--device", "cpu"
    result = run_cli("adapt", video, *flags, "--out", tmp_path)
    report = read_json(tmp_path / "adapt.json")
    assert "no better" in result.out
    assert not report["better"]
    assert report["returned_before"] > 80
    assert (report["training_excerpts"], report["held_out_excerpts"]) == (3, 1)
    changed_keys = find_changed_keys(tmp_path / "matcher.pt", matcher_only_path)
    assert {key.split(".")[0] for key in changed_keys} == {"encoder", "head"}


def test_adapt_rejects_a_short_video(tmp_path):
    assert_cli_error(run_cli("adapt", write_scene(tmp_path, (160, 128), 10), "--out", tmp_path), "too short")


@pytest.fixture(scope="module")
def adapt_with_weights(tmp_path_factory):
    """Return a function from the weights of the two regularizers to the adapted network."""
    directory = tmp_path_factory.mktemp("regularizers")
    video = write_scene(directory, (160, 128), 12)

    @functools.cache
    def adapt_network(consolidation_weight, embedding_weight):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(adaptation, "CONSOLIDATION_WEIGHT", consolidation_weight)
            patch.setattr(adaptation, "EMBEDDING_WEIGHT", embedding_weight)
            assert (
                run_cli("adapt", video, "--steps", 16, "--width", 128, "--device", "cpu", "--out", directory).status
                == 0
            )
        return TetherNetwork.load(directory / "matcher.pt")

    return adapt_network


def test_consolidation_keeps_the_weights_near_their_start(adapt_with_weights):
    networks = TetherNetwork.load(), adapt_with_weights(1e9, 0), adapt_with_weights(0, 0)
    initial, consolidated, unconstrained = (
        torch.cat([parameter.flatten() for parameter in network.parameters()]) for network in networks
    )
    assert (consolidated - initial).norm() < 0.85 * (unconstrained - initial).norm()


def test_distillation_limits_the_drift_of_the_match_embedding(adapt_with_weights):
    batch = create_stream(BatchShape(1, 1, 64)).generate_batch()
    pairs = ImagePairs(*batch.images.unbind(1), batch.queries, *(labels[:, 1] for labels in batch.labels))
    reference = PairLosses(TetherNetwork.load(), pairs)

    def measure_drift(network):
        torch.manual_seed(0)
        return PairLosses(network, pairs).compute_embedding_drift(reference)

    anchored_drift = measure_drift(adapt_with_weights(0, adaptation.EMBEDDING_WEIGHT))
    assert anchored_drift < 0.85 * measure_drift(adapt_with_weights(0, 0))
