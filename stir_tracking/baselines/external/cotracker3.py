"""CoTracker3's online model. It resizes frames itself, and uses this package's pixel convention."""

from collections.abc import Sequence

from torch import nn

from stir_tracking.baselines.backends.interfaces import PointTrackerBackend, TrackingSession
from stir_tracking.baselines.external.base import ExternalBackend, to_prediction_arrays
from stir_tracking.frames import Array


class CoTracker3(ExternalBackend, PointTrackerBackend):
    repository = "facebookresearch/co-tracker"
    module_name = "cotracker.predictor"
    cloned_packages = ("cotracker",)
    weights_url = "https://huggingface.co/facebook/cotracker3/resolve/main/scaled_online.pth"
    window_length = 16
    stride = 8
    revised_frame_count = 8

    def instantiate_network(self) -> nn.Module:
        predictor = self.module.CoTrackerOnlinePredictor(checkpoint=None, window_len=self.window_length)
        self.load_weights(predictor.model)
        return predictor

    def start_session(self, pixels: Array) -> TrackingSession:
        predictor = self.copy_network()
        overlap: list[Array] = []

        def track_images(images: Sequence[Array]) -> tuple[Array, Array]:
            with self.enter_inference():
                window = self.to_video_tensor([*overlap, *images])[None]
                if not overlap:
                    predictor(window, is_first_step=True, queries=self.to_query_tensor(pixels))
                overlap[:] = images[-self.revised_frame_count :]
                return to_prediction_arrays(*(output[0, -window.shape[1] :] for output in predictor(window)))

        return track_images
