"""Each adapter returns the same results as its authors' demo code, on seeded untrained weights.

A test is skipped unless the authors' clone is on PYTHONPATH. Frames are not square, and the queries are asymmetric.
"""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import run_tracker, stack_field

from stir_tracking import StirError, Tracker, track_video
from stir_tracking.baselines import nct_tso
from stir_tracking.baselines.external import litetracker
from stir_tracking.baselines.loader import load_backends
from stir_tracking.baselines.registry import BackendChoice
from stir_tracking.sources.synthetic import SyntheticScene

pytestmark = pytest.mark.filterwarnings("ignore")
QUERIES = np.array([[231, 70], [90, 151], [160, 33], [41, 97], [270, 172], [123, 119], [199, 140], [66, 48]], float)
SMALL_RESOLUTION = (96, 128)  # a sixteenth of the pixels, for speed


@pytest.fixture(autouse=True)
def seeded_cpu(monkeypatch):
    torch.manual_seed(1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with torch.no_grad():
        yield


@pytest.fixture
def without_cuda(monkeypatch):
    """For demo code that hard-codes the GPU."""
    monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self)
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, device: self)


def render_video(length, size=(312, 200)):
    return np.array([frame.left for frame in SyntheticScene(size, seed=2).frames(length)])


def to_video_tensor(images):
    return torch.tensor(images).permute(0, 3, 1, 2).float()


def to_query_tensor(queries):
    return torch.tensor(np.insert(queries, 0, 0, 1)[None]).float()


def save_weights(directory, content):
    torch.save(content, path := directory / "untrained.pth")
    return path


def randomize_heads(*heads, sigma):
    """Untrained heads output almost zero, which would make the comparison trivial."""
    for head in heads:
        head.weight.normal_(0, sigma)


def assert_tracks_match(name, images, pixels, is_visible, queries=QUERIES, tolerance=0.01):
    """The first frame is skipped, because it returns the queries. Points outside the image are not visible."""
    result = track_video(images, np.insert(queries, 0, 0, 1), tracker=name)
    pixels = np.array(pixels)[1:]
    is_visible = np.array(is_visible)[1:]
    is_inside = ((pixels >= -0.5) & (pixels + 0.5 <= images.shape[2:0:-1])).all(2)
    assert np.abs(pixels - queries).mean((0, 1)).min() > 50 * tolerance
    assert result.pixels[1:] == pytest.approx(pixels, abs=tolerance)
    assert (result.visible[1:] == is_visible & is_inside).all()
    assert 0 < is_visible[is_inside].mean() < 1


def save_cotracker_weights(model, directory, visibility):
    randomize_heads(model.updateformer.flow_head, sigma=0.003)
    randomize_heads(model.updateformer.vis_conf_head, sigma=0.01)
    model.updateformer.vis_conf_head.bias.fill_(visibility)
    return save_weights(directory, model.state_dict())


def test_cotracker3_matches_demo(monkeypatch, tmp_path):
    module = pytest.importorskip("cotracker.predictor")
    builder = pytest.importorskip("cotracker.models.build_cotracker")
    monkeypatch.setattr(
        builder, "CoTrackerThreeOnline", partial(builder.CoTrackerThreeOnline, model_resolution=SMALL_RESOLUTION)
    )
    weights = save_cotracker_weights(module.CoTrackerOnlinePredictor(None).model, tmp_path, 0.2)
    demo = module.CoTrackerOnlinePredictor(weights)
    images = render_video(27)
    demo(to_video_tensor(images[:8])[None], is_first_step=True, queries=to_query_tensor(QUERIES))
    for first in (0, 8, 16):
        pixels, is_visible = demo(to_video_tensor(images[first : first + 16])[None])
    assert_tracks_match(f"cotracker3={weights}", images, pixels[0], is_visible[0])


@pytest.fixture
def litetracker_weights(monkeypatch, tmp_path):
    module = pytest.importorskip("src.lite_tracker")
    monkeypatch.setattr(module, "LiteTracker", partial(module.LiteTracker, model_resolution=SMALL_RESOLUTION))
    return save_cotracker_weights(module.LiteTracker(), tmp_path, -0.8)


def test_litetracker_matches_demo(litetracker_weights):
    demo = pytest.importorskip("src.eval.lite_tracker_wrapper").LiteTrackerWrapper(litetracker_weights, True)
    images = render_video(20)
    outputs = [demo.trackpoints2D(QUERIES, torch.tensor(images[[index - 1, index], None])) for index in range(1, 20)]
    pixels = [QUERIES, *(output[0] for output in outputs)]
    is_visible = [[True] * 8, *(output[1][0] for output in outputs)]
    assert_tracks_match(f"litetracker={litetracker_weights}", images, pixels, is_visible)


def test_litetracker_loads_cotracker3_weights(tmp_path):
    pytest.importorskip("src.lite_tracker")
    model = pytest.importorskip("cotracker.predictor").CoTrackerOnlinePredictor(None).model
    assert Tracker(f"litetracker={save_weights(tmp_path, model.state_dict())}").lookahead == 0


def test_nct_tso_initializes_litetracker_from_prediction(litetracker_weights):
    backend = load_backends({"points": BackendChoice("litetracker", str(litetracker_weights))}, "cpu", 0).points
    images = render_video(2)
    session = backend.start_session(QUERIES)
    guided_session = backend.start_guided_session(QUERIES)
    session(images[:1])
    guided_session(images[:1])
    assert guided_session.track_image(images[1], QUERIES, False)[0] == pytest.approx(
        session(images[1:])[0][0], abs=1e-3
    )
    backend.network.updateformer.flow_head.weight.zero_()
    backend.network.updateformer.flow_head.bias.zero_()
    initial_pixels = np.add(QUERIES, (7, -3))
    for should_refine in (False, True):
        assert guided_session.track_image(images[1], initial_pixels, should_refine)[0] == pytest.approx(
            initial_pixels, abs=1e-3
        )


def test_nct_tso_refines_with_keyframes_in_both_views(litetracker_weights, monkeypatch):
    scene = SyntheticScene((312, 200), seed=2)
    frames = list(scene.frames(6))
    runs = []
    for interval, confidence in ((99, 0), (2, 1), (2, 0)):
        monkeypatch.setattr(nct_tso, "REFINEMENT_INTERVAL", interval)
        monkeypatch.setattr(litetracker, "MIN_KEYFRAME_CONFIDENCE", confidence)
        runs.append(
            stack_field(
                run_tracker(
                    Tracker(f"nct_tso:litetracker={litetracker_weights}", camera=scene.camera), frames, QUERIES
                ),
                "pixels",
            )
        )
    unrefined, without_keyframes, with_keyframes = runs
    assert np.isfinite(runs).all()
    assert list(np.flatnonzero((unrefined != without_keyframes).any((1, 2)))) == [2, 3, 4, 5]
    assert list(np.flatnonzero((with_keyframes != without_keyframes).any((1, 2)))) == [4, 5]


def test_alltracker_matches_demo(without_cuda, tmp_path):
    network = pytest.importorskip("nets.alltracker").Net(16, init_weights=False).eval()
    randomize_heads(network.visconf_head[-1], sigma=0.01)
    network.visconf_head[-1].bias.fill_(0.0)
    images = render_video(19)
    columns, rows = QUERIES.astype(int).T
    flows, confidences = (
        output[0, :, :, rows, columns] for output in network.forward_sliding(to_video_tensor(images)[None])[:2]
    )
    weights = save_weights(tmp_path, {"model": network.state_dict()})
    assert_tracks_match(f"alltracker={weights}", images, QUERIES + flows.mT.numpy(), confidences.prod(1) >= 0.6)


@pytest.fixture
def mft_demo(without_cuda, monkeypatch, tmp_path):
    """Runs the authors' demo configuration. Returns the weights, the images, and its pixels and occlusions."""
    package = pytest.importorskip("MFT")
    if not (Path(package.repo_path) / "configs").is_dir():
        pytest.skip("this clone has no configuration")
    monkeypatch.chdir(package.repo_path)
    settings = pytest.importorskip("MFT.config").load_config("configs/MFT_cfg.py")
    network = pytest.importorskip("MFT.raft").RAFT(settings.flow_config.raft_params)
    network.update_block.flow_head.conv2.weight.mul_(0.3)
    network.update_block.flow_head.conv2.bias.mul_(0.3)
    randomize_heads(network.occlusion_block.occl_head.conv2, sigma=0.3)
    settings.flow_config.model = save_weights(tmp_path, torch.nn.DataParallel(network).state_dict())
    demo = settings.tracker_class(settings)
    demo.device = "cpu"
    images = render_video(4, (236, 132))
    sample_result = pytest.importorskip("MFT.point_tracking").convert_to_point_tracking
    results = [demo.init(images[0, ..., ::-1]), *(demo.track(image[..., ::-1]) for image in images[1:])]
    samples = [sample_result(entry.result, torch.tensor(MFT_QUERIES).float()) for entry in results]
    return settings.flow_config.model, images, *map(np.array, zip(*samples, strict=True))


MFT_QUERIES = (0.7 * QUERIES).round()


def test_mft_original_and_reimplementation_match_demo(mft_demo):
    """At integer pixels, chaining only the points equals chaining every pixel."""
    weights, images, pixels, occlusions = mft_demo
    for name in ("mft_original", "mft:mft_raft"):
        assert_tracks_match(f"{name}={weights}", images, pixels, occlusions <= 0.5, MFT_QUERIES)


def test_tapnext_matches_notebook(tmp_path):
    """As its PyTorch notebook: frames at 256x256 from -1 to 1, and points as frame, row, column from the corner."""
    module = pytest.importorskip("tapnet.tapnext.tapnext_torch")
    utilities = pytest.importorskip("tapnet.tapnext.tapnext_torch_utils")
    network = module.TAPNext((256, 256)).eval()
    images = render_video(2)
    for name, parameter in network.named_parameters():
        if "ssm_block" in name:  # some are left uninitialized
            parameter.normal_(0, 0.02)
    scale = 256 / np.array(images.shape[2:0:-1])
    resized = torch.nn.functional.interpolate(to_video_tensor(images), (256, 256), mode="bilinear").permute(0, 2, 3, 1)
    pixels, _, logits, _ = network(resized[None] / 127.5 - 1, to_query_tensor(((QUERIES + 0.5) * scale)[:, ::-1]))
    threshold = logits[0, 1].mean()
    network.visible_head[-1].bias -= threshold
    np.savez(weights := tmp_path / "untrained.npz", **utilities.convert_pytorch_model_to_jax_checkpoint(network))
    for file in (save_weights(tmp_path, {"state_dict": network.state_dict()}), weights):
        assert_tracks_match(
            f"tapnext={file}", images, pixels[0].numpy()[..., ::-1] / scale - 0.5, logits[0, ..., 0] > threshold
        )
    weights.write_bytes(b"PK\3\4 truncated")
    with pytest.raises(StirError, match="not a file of weights"):
        Tracker(f"tapnext={weights}")


def test_track_on_matches_demo(monkeypatch, tmp_path):
    module = pytest.importorskip("model.trackon_predictor")
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)  # a local directory with the encoder's name takes precedence over the hub
    shape = {"hidden_size": 384, "intermediate_size": 1536, "num_register_tokens": 4, "use_gated_mlp": True}
    encoder = transformers.DINOv3ViTModel(transformers.DINOv3ViTConfig(hidden_act="silu", **shape))
    encoder.save_pretrained("facebook/dinov3-vits16plus-pretrain-lvd1689m")
    settings = module.Predictor._default_args(None)
    tensors = {
        name: tensor for name, tensor in module.Track_On2(settings).state_dict().items() if ".dinov3." not in name
    }
    images = render_video(2)
    logits = []
    for _ in range(2):  # the first run finds the bias that leaves half of the points visible
        weights = save_weights(tmp_path, {"model": tensors})
        demo = module.Predictor(checkpoint_path=weights, support_grid_size=20).eval()
        demo.model.prediction_head.vis_layer.register_forward_hook(lambda *call: logits.append(call[-1].flatten()))
        pixels, is_visible = demo(to_video_tensor(images)[None], to_query_tensor(QUERIES + 0.5))
        tensors["prediction_head.vis_layer.2.bias"] += np.log(4) - logits[-1][: len(QUERIES)].mean()
    assert_tracks_match(f"track_on={weights}", images, pixels[0] - 0.5, is_visible[0])
