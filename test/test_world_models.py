"""Training and evaluation of the four world models, and the image metrics."""

import json
import shutil
import sys
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from helpers import read_json, run_cli

from stir_tracking.datasets import surgwmbench
from stir_tracking.errors import StirWarning
from stir_tracking.evaluation.image_metrics import compute_image_metric_sums, load_lpips
from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.forecasting.forecasters import CopyForecaster
from stir_tracking.forecasting.world_models import trained
from stir_tracking.forecasting.world_models.sizes import WORLD_MODELS
from stir_tracking.forecasting.world_models.trained import (
    build_world_model,
    resize_for_model,
    save_world_model,
    to_model_history,
    to_model_video,
)
from stir_tracking.sources.images import read_image
from stir_tracking.training import loop
from stir_tracking.training.world_model import read_video_windows

for_each_model = pytest.mark.parametrize("name", WORLD_MODELS)


@pytest.fixture(scope="module")
def one_clip_root(surgwmbench_root, tmp_path_factory):
    """Its frames are small, so that they are fast to score."""
    root = shutil.copytree(surgwmbench_root, tmp_path_factory.mktemp("world_models") / "data")
    manifest_path = root / "manifests" / "test.jsonl"
    manifest_path.write_text(manifest_path.read_text().splitlines()[0])
    for path in (root / read_json(manifest_path)["frames_dir"]).iterdir():
        cv2.imwrite(str(path), cv2.resize(cv2.imread(str(path)), (80, 64), interpolation=cv2.INTER_AREA))
    return root


@pytest.fixture(autouse=True)
def tiny_presets(monkeypatch):
    for name, spec in WORLD_MODELS.items():
        sizes = spec.small._replace(frame=(32, 32), sampling_steps=2)
        monkeypatch.setitem(WORLD_MODELS, name, spec._replace(small=sizes))


@pytest.fixture(autouse=True)
def lpips_class(monkeypatch):
    """Replaces torchmetrics, which would download weights."""
    mock_class = Mock(return_value=Mock(return_value=0.25))
    monkeypatch.setitem(sys.modules, "torchmetrics.image.lpip", Mock(LearnedPerceptualImagePatchSimilarity=mock_class))
    load_lpips.cache_clear()
    yield mock_class
    load_lpips.cache_clear()


def run_training(name, root, output_directory, *flags):
    return run_cli("train", name, root, "--split", "test", "--device", "cpu", "--out", output_directory, *flags)


def build_small_model(name):
    torch.manual_seed(0)
    return build_world_model(name, WORLD_MODELS[name].small, is_joint=True).eval()


def load_untrained_forecaster(name, directory):
    save_world_model(directory / "model.pt", name, build_small_model(name))
    return make_forecaster(str(directory / "model.pt"))


@for_each_model
def test_training_lowers_losses_and_model_is_scored(name, one_clip_root, tmp_path):
    flags = "--steps", 30, "--interpolation", "pchip", "--stride", 10
    assert run_training(name, one_clip_root, tmp_path, *flags).status == 0
    model_path = str(tmp_path / f"{name}.pt")
    weights = torch.load(model_path)["weights"]
    (window,) = read_video_windows(one_clip_root, "test", None, 1)
    frames = [resize_for_model(read_image(path), WORLD_MODELS[name].small) for path in window.frame_paths]
    video = to_model_video(np.array([frames] * 4), "cpu")
    points = torch.tensor(window.points).float().expand(4, -1, -1)

    @torch.no_grad()
    def compute_losses(trained_prefix):
        model = build_small_model(name)
        model.load_state_dict({key: weights[key] for key in weights if key.startswith(trained_prefix)}, strict=False)
        return torch.stack(model.compute_losses(video, to_model_history(points[:, :5]), points))

    assert (compute_losses("") < 0.8 * compute_losses("coder")).all()
    assert run_cli("evaluate", one_clip_root, "--forecaster", model_path, "--out", tmp_path).status == 0
    results = read_json(tmp_path / "results.json")
    metrics = ("ade_15", "rollout_ade_15", "pdr_noise", "pdr_mask", "psnr_5", "rollout_psnr", "ssim")
    assert not results["failures"]
    assert np.isfinite([results["forecasters"][model_path][metric] for metric in metrics]).all()
    report = (tmp_path / "report.html").read_text()
    assert "not comparable" in report
    assert "Predicted frames" in report


@for_each_model
def test_first_point_does_not_depend_on_future(name):
    """Prediction uses only the context, so training must too."""
    model = build_small_model(name)
    video = torch.rand(1, 20, 3, 32, 32) * 2 - 1
    points = torch.rand(1, 20, 2)
    history = to_model_history(points[:, :5])
    first_points = []
    model.write_points.register_forward_hook(lambda _, inputs, output: first_points.append(output.reshape(-1, 2)[0]))
    with torch.no_grad():
        model.compute_losses(video, history, points)
        video[:, 5:] = -video[:, 5:]
        points[:, 5:] = 1 - points[:, 5:]
        model.compute_losses(video, history, points)
        model.predict_points(video[:, :5], history)
    assert torch.allclose(first_points[0], first_points[1])
    assert torch.allclose(first_points[0], first_points[2], atol=1e-5)


@for_each_model
def test_context_is_encoded_once_and_points_do_not_depend_on_rendering(name, tmp_path, monkeypatch):
    forecaster = load_untrained_forecaster(name, tmp_path)
    rng = np.random.default_rng(0)
    images = list(rng.integers(0, 255, (9, 40, 60, 3), np.uint8))
    histories = rng.uniform(0, 40, (3, 5, 2))
    calls = []
    monkeypatch.setattr(
        trained, "resize_for_model", lambda *inputs: calls.append("resize") or resize_for_model(*inputs)
    )
    model = forecaster._model
    encoder = model.context if name == "videogpt" else getattr(model.coder, "frames", model.coder).network.encoder
    encoder.register_forward_hook(lambda *_: calls.append("encode"))
    if name == "ivideogpt":  # at this size, a frame is one token
        model.transformer.model.register_forward_hook(lambda *_: calls.append("token"))

    def get_expected_calls(step_count):
        return ["resize"] * 5 + ["encode"] + (["token"] * step_count if name == "ivideogpt" else [])

    forecast = forecaster.forecast(histories[1], 2, images=images[::2])
    assert calls == get_expected_calls(2)
    assert len(forecast.images) == 2
    calls.clear()
    pixels = forecaster.forecast_pixels(histories, 15, images=images)
    assert calls == get_expected_calls(15)
    assert pixels.shape == (3, 15, 2)
    assert pixels[1, :2] == pytest.approx(forecast.pixels, abs=1e-3)


def test_points_are_normalized_by_each_image_side(tmp_path, monkeypatch):
    forecaster = load_untrained_forecaster("hierasurg", tmp_path)
    monkeypatch.setattr(forecaster._model, "_run_head", lambda _, history: history[:, -1:, :2].expand(-1, 15, -1) + 0.1)
    forecast = forecaster.forecast(np.array([[0.0, 0], [45, 10]]), 1, images=[np.zeros((40, 60, 3), np.uint8)] * 2)
    assert forecast.pixels[0] == pytest.approx([51, 14])


@for_each_model
def test_paper_preset_builds(name):
    with torch.device("meta"):
        model = build_world_model(name, WORLD_MODELS[name].paper, is_joint=True)
    assert sum(parameter.numel() for parameter in model.parameters()) > 40e6


def test_evaluator_passes_no_future_frames_or_points(one_clip_root, tmp_path, monkeypatch):
    received_points = []
    received_images = []

    def record_inputs(method):
        def call_method(self, history, steps, size, images):
            received_points.extend(point for point in history.reshape(-1, 2) if np.isfinite(point).all())
            received_images.extend(images)
            return method(self, history, steps, size, images)

        return call_method

    for method_name in ("forecast", "forecast_pixels"):
        monkeypatch.setattr(CopyForecaster, method_name, record_inputs(getattr(CopyForecaster, method_name)))
    run_cli("evaluate", one_clip_root, "--forecaster", "copy", "--noise", 0, "--out", tmp_path)
    (window,) = read_video_windows(one_clip_root, "test", None, 1)
    anchors = surgwmbench.find_clips(one_clip_root, "test")[0].open().anchors
    context = {read_image(path).tobytes() for path in window.frame_paths[:5]}
    assert {image.tobytes() for image in received_images} == context
    assert set(map(tuple, received_points)) == set(map(tuple, anchors[:5]))


def test_interrupted_training_resumes_identically(one_clip_root, tmp_path, monkeypatch):
    def save_and_interrupt(path, checkpoint, save=loop.save_checkpoint):
        save(path, checkpoint)
        if "model" in path.name and len(checkpoint["losses"]) == 2:
            raise KeyboardInterrupt

    flags = "--steps", 4, "--video-only"
    run_training("videogpt", one_clip_root, tmp_path / "reference", *flags)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, loop.save_checkpoint.__name__, save_and_interrupt)
        assert run_training("videogpt", one_clip_root, tmp_path, *flags).status == 130
    assert run_training("videogpt", one_clip_root, tmp_path, *flags).status == 0
    reference, resumed = (torch.load(path / "videogpt.pt")["weights"] for path in (tmp_path / "reference", tmp_path))
    torch.testing.assert_close(resumed, reference, rtol=0, atol=0)


def test_video_only_model_has_no_trajectory_scores(one_clip_root, tmp_path):
    run_training("hierasurg", one_clip_root, tmp_path, "--steps", 1, "--video-only")
    run_cli("evaluate", one_clip_root, "--forecaster", tmp_path / "hierasurg.pt", "--out", tmp_path)
    scores = read_json(tmp_path / "results.json")["forecasters"][str(tmp_path / "hierasurg.pt")]
    assert scores["psnr"] > 0
    assert "ade_5" not in scores


def test_interpolation_adds_sliding_windows(one_clip_root):
    assert json.loads((one_clip_root / "manifests" / "test.jsonl").read_text())["num_frames"] == 58
    assert len(read_video_windows(one_clip_root, "test", "linear", 4)) == 1 + 10


def test_lpips_receives_unit_range_rgb_at_true_frame_size(lpips_class):
    red = np.full((20, 30, 3), (255, 0, 0), np.uint8)
    blue = np.full((40, 60, 3), (0, 0, 51), np.uint8)
    assert compute_image_metric_sums([red], [blue])["sum:lpips"] == 0.25
    lpips_class.assert_called_once_with("alex", normalize=True)
    predicted, target = lpips_class.return_value.call_args.args
    assert predicted.shape == target.shape == (1, 3, 40, 60)
    assert torch.cat([predicted, target]).mean((2, 3)).numpy() == pytest.approx(np.array([[1, 0, 0], [0, 0, 0.2]]))


def test_lpips_of_small_images_is_nan():
    image = np.zeros((30, 60, 3), np.uint8)
    assert np.isnan(compute_image_metric_sums([image], [image])["sum:lpips"])


@pytest.mark.parametrize("error", [OSError("no route"), RuntimeError("invalid hash"), EOFError("Ran out of input")])
def test_missing_lpips_weights_leave_other_metrics_intact(error, lpips_class):
    lpips_class.side_effect = error
    image = np.zeros((40, 60, 3), np.uint8)
    with pytest.warns(StirWarning, match=f"no LPIPS.*{error}") as caught:
        sums = compute_image_metric_sums([image] * 2, [image + 51] * 2)
    assert len(caught) == 1
    assert np.isnan(sums["sum:lpips"])
    assert sums["sum:psnr"] == pytest.approx(13.98, abs=0.01)
