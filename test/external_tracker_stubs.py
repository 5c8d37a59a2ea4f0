"""Stubs of the external trackers' code, with their interfaces and conventions. They use OpenCV's optical flow."""

import sys
from types import ModuleType, SimpleNamespace

import cv2
import numpy as np
import torch
from torch import nn

MAX_VISIBLE_ROW = 0.9  # fraction of the height; the stubs report a point below it as occluded
TRACK_ON_ENCODER_MODULE = "model.vit_adapter.dinov3_adapter.dinov3_vit_adapter"


class RedChannelTracker:
    """Tracks (column, row), with pixel centres at integers, through the red channel of RGB images."""

    def __init__(self, pixels):
        self.pixels = np.array(pixels, np.float32)
        self.previous_red = None

    def __call__(self, image):
        image = np.array(image)
        assert image.shape[2] == 3, "the channels are not last"
        assert image.max() > 2, "the range is not 0 to 255"
        assert image[..., 0].mean() > image[..., 2].mean(), "tissue is red, so this is BGR"
        red = image[..., 0].round().astype(np.uint8)
        if self.previous_red is not None:
            self.pixels = cv2.calcOpticalFlowPyrLK(self.previous_red, red, self.pixels, None, winSize=(31, 31))[0]
        self.previous_red = red
        return torch.tensor(self.pixels), torch.tensor(self.pixels[:, 1] < MAX_VISIBLE_ROW * len(red))


class StubNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_trained = nn.Parameter(torch.zeros(1))
        self.tracker = None

    def track_tensor(self, image, queries):
        assert self.is_trained == 1
        self.tracker = self.tracker or RedChannelTracker(queries)
        return self.tracker(image.permute(1, 2, 0).numpy())


class LiteTrackerStub(StubNetwork):
    model_resolution = (384, 512)
    stride = 4

    def __init__(self):
        super().__init__()
        print("All the caches are reset.")
        torch.manual_seed(0)

    def forward(self, frame, queries):
        assert not queries[..., 0].any()
        self.forward_window(coords=None)
        pixels, is_visible = self.track_tensor(frame[0], queries[0, :, 1:].numpy())
        return pixels[None, None], is_visible[None, None], None

    def forward_window(self, coords):
        """The real network starts from `coords`, in feature cells of its resized frame."""
        LiteTrackerStub.initial_coordinates = coords


class CoTrackerStub(nn.Module):
    """Like the real predictor, it takes windows that overlap by half, and returns every frame so far."""

    UNREVISED_ERROR = 0.25
    """Added to the pixels of a frame until a second window has covered it."""

    def __init__(self, checkpoint, window_len):
        super().__init__()
        self.model = StubNetwork()
        self.predictions = []

    def forward(self, window, is_first_step=False, queries=None):
        if is_first_step:
            self.queries = queries[0, :, 1:].numpy()
            return None, None
        assert len(window[0]) <= 16
        assert len(self.predictions) % 8 == 0
        for frame in window[0, 8 if self.predictions else 0 :]:
            self.predictions.append(self.model.track_tensor(frame, self.queries))
        pixels, is_visible = map(torch.stack, zip(*self.predictions, strict=True))
        pixels[len(pixels) - len(window[0]) + 8 :] += self.UNREVISED_ERROR
        return pixels[None], is_visible[None]


class TapNextStub(StubNetwork):
    """Takes BGR, and has pixel centres at half-integers."""

    received_queries = None

    @classmethod
    def from_checkpoint(cls, path, device, input_resolution):
        network = cls()
        network.load_state_dict(torch.load(path, weights_only=True)["model"])
        return network

    def track_frame(self, bgr, queries, state):
        assert self.is_trained == 1
        assert (queries is None) != (state is None)
        if state is None:
            TapNextStub.received_queries = queries
            state = RedChannelTracker(queries - 0.5)
        pixels, is_visible = state(bgr[..., ::-1])
        return pixels.numpy() + 0.5, is_visible.numpy(), state


class TrackOnStub(StubNetwork):
    """Has pixel centres at half-integers, and requests its encoder by name."""

    received_queries = None

    def __init__(self, checkpoint_path):
        super().__init__()
        self.t = 0
        sys.modules[TRACK_ON_ENCODER_MODULE].AutoModel.from_pretrained("nobody/dinov3", local_files_only=False)
        self.load_state_dict(torch.load(checkpoint_path, weights_only=True)["model"])

    def forward_frame(self, frame, queries):
        if self.t == 0:
            TrackOnStub.received_queries = queries.numpy()
        self.t += 1
        pixels, is_visible = self.track_tensor(frame[0], None if queries is None else queries.numpy() - 0.5)
        return pixels + 0.5, is_visible


def compute_dense_flow(source, target):
    """Return the flow (2, height, width) between RGB tensors (3, height, width) from 0 to 255."""
    assert source[0].mean() > source[2].mean(), "tissue is red, so this is BGR"
    assert source.max() > 4, "the range is not 0 to 255"
    pair = (image[0].round().clamp(0, 255).byte().contiguous().numpy() for image in (source, target))
    return torch.tensor(cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST).calc(*pair, None)).permute(2, 0, 1)


def compute_occlusion_logits(image):
    _, height, width = image.shape
    return torch.where(torch.arange(height) < MAX_VISIBLE_ROW * height, -9.0, 9)[:, None].expand(height, width)


class PadderStub:
    """Pads on the left, so that a caller that omits `unpad` gets wrong results."""

    def __init__(self, shape):
        pass

    def pad(self, *images):
        return [nn.functional.pad(image, (24, 0, 0, 0), "replicate") for image in images]

    def unpad(self, fields):
        return fields[..., 24:]


class AllTrackerStub(StubNetwork):
    def __init__(self, window_length, init_weights):
        super().__init__()
        assert not init_weights, "the real network would download an encoder"

    def get_fmaps(self, images, batch_size, frame_count, writer, is_training):
        assert is_training, "the real network would move the images to a GPU"
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return 255 * (images * std + mean)

    def forward_window(self, first, window, visibility, iters, flows8):
        assert self.is_trained == 1
        assert len(window[0]) == len(visibility) == len(flows8) == 16
        flows = [compute_dense_flow(first[0], window[0, 0])]
        for previous, image in zip(window[0], window[0, 1:], strict=False):
            flows.append(flows[-1] if torch.equal(image, previous) else compute_dense_flow(first[0], image))
        flow = torch.stack(flows)
        visibility = -compute_occlusion_logits(first[0]).expand_as(flow)
        return [flow], [visibility], flow, visibility, None


class MftRaftStub(StubNetwork):
    def __init__(self, config):
        super().__init__()

    def forward(self, source, target, iters, test_mode):
        assert self.is_trained == 1
        flow = compute_dense_flow(source[0], target[0])
        logits = compute_occlusion_logits(source[0])
        outputs = {"flow": flow, "occlusion": torch.stack([-logits, logits]), "uncertainty": 0 * flow[:1]}
        return {name: output[None] for name, output in outputs.items()}


class MftTrackerStub:
    """Uses only the flow from the first frame."""

    def __init__(self, config):
        self.flow_network = config.flow_config.of_class(config.flow_config)

    def init(self, image):
        self.first_image = image
        return self.track(image)

    def track(self, image):
        assert self.device == "cpu"
        flow, extras = self.flow_network.compute_flow(self.first_image, image, mode="flow")
        return SimpleNamespace(result=(flow, extras["occlusion"]))


def sample_mft_result(result, queries):
    flow, occlusion = result
    columns, rows = queries.round().long().T
    return (queries + flow[:, rows, columns].T).numpy(), occlusion[0, rows, columns].numpy()


STUB_MODULES = {
    "src.lite_tracker": {"LiteTracker": LiteTrackerStub},
    "cotracker.predictor": {"CoTrackerOnlinePredictor": CoTrackerStub},
    "tapnet.tapnextpp.votsp2026.model": {"TAPNextPP": TapNextStub},
    "model.trackon_predictor": {
        "Predictor": TrackOnStub,
        "get_points_on_a_grid": lambda *_: torch.full((1, 3, 2), 99.0),
    },
    TRACK_ON_ENCODER_MODULE: {"AutoModel": None},
    "nets.alltracker": {"Net": AllTrackerStub, "InputPadder": PadderStub},
    "MFT.raft": {"RAFT": MftRaftStub, "InputPadder": PadderStub},
    "MFT.MFT": {"MFT": MftTrackerStub},
    "MFT.point_tracking": {"convert_to_point_tracking": sample_mft_result},
}


def install_stubs(monkeypatch, directory):
    """Register the stubs as the authors' modules. Return the path of a weights file that all of them load."""
    for name, attributes in STUB_MODULES.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
    weights_path = directory / "stub.pth"
    torch.save({"model": {"is_trained": torch.ones(1)}}, weights_path)
    return weights_path


def install_windowed_tracker(monkeypatch, directory):
    """Install the stubs, and return the name of a tracker that predicts in windows of 16 frames."""
    return f"cotracker3={install_stubs(monkeypatch, directory)}"
