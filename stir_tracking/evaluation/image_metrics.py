"""PSNR, SSIM and LPIPS of predicted frames: scikit-image's SSIM and AlexNet LPIPS, as in most SurgWMBench scripts."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import cv2
import numpy as np

from stir_tracking.errors import StirWarning
from stir_tracking.evaluation.metrics import MetricSums, create_mean_sums
from stir_tracking.frames import Array, get_image_size
from stir_tracking.optional_dependencies import make_missing_module_error

MAX_PSNR = 100.0  # identical frames would have an infinite PSNR
MIN_LPIPS_SIDE = 31  # AlexNet's pooling reduces a smaller image to nothing


def compute_image_metric_sums(predicted_frames: Sequence[Array], true_frames: Sequence[Array]) -> MetricSums:
    """Return one clip's PSNR, SSIM and LPIPS sums. Frames are RGB uint8, and are compared at the true frames' size."""
    from skimage.metrics import structural_similarity

    ssim_values = []
    lpips_values = []
    for predicted, target in zip(predicted_frames, true_frames, strict=True):
        pair = [image.astype(np.float32) / 255 for image in (cv2.resize(predicted, get_image_size(target)), target)]
        ssim_values.append(structural_similarity(*pair, channel_axis=2, data_range=1))
        lpips_values.append(load_lpips()(*pair))
    sums = compute_psnr_sums(predicted_frames, true_frames)
    return (
        sums
        | create_mean_sums("ssim", float(np.mean(ssim_values)))
        | create_mean_sums("lpips", float(np.mean(lpips_values)))
    )


def compute_psnr_sums(predicted_frames: Sequence[Array], true_frames: Sequence[Array], prefix: str = "") -> MetricSums:
    """Return one clip's mean PSNR over all, 5 and 10 frames, under metric names that start with `prefix`."""
    values = [
        min(cv2.PSNR(cv2.resize(predicted, get_image_size(target)), target), MAX_PSNR)
        for predicted, target in zip(predicted_frames, true_frames, strict=True)
    ]
    sums: MetricSums = {}
    for name, frame_count in {"psnr": len(values), "psnr_5": 5, "psnr_10": 10}.items():
        sums |= create_mean_sums(prefix + name, float(np.mean(values[:frame_count])))
    return sums


@cache
def load_lpips() -> Callable[[Array, Array], float]:
    """Return the LPIPS distance of RGB images from 0 to 1. Without the trained weights, warn once and return NaN."""
    try:
        import torch
        from torchmetrics.image.lpip import LearnedPerceptualImagePatchSimilarity

        network = LearnedPerceptualImagePatchSimilarity("alex", normalize=True)
    except ImportError as error:
        return _disable_lpips(str(make_missing_module_error("it", error, "frames")))
    except Exception as error:  # a failed download, a corrupt file and a mismatched build raise different types
        reason = str(error).partition("\n")[0].partition(". ")[0]
        return _disable_lpips(
            f"torchvision's AlexNet does not load ({reason}). It needs a torchvision that matches torch, and a "
            f"complete alexnet-owt-7be5be79.pth, which it downloads to {torch.hub.get_dir()}/checkpoints"
        )

    def compute_distance(*pair: Array) -> float:
        if min(get_image_size(pair[0])) < MIN_LPIPS_SIDE:
            return np.nan
        network.reset()  # it would accumulate every score
        return float(network(*(torch.from_numpy(image).permute(2, 0, 1)[None] for image in pair)))

    return compute_distance


def _disable_lpips(cause: str) -> Callable[[Array, Array], float]:
    warnings.warn(f"no LPIPS: {cause}", StirWarning, stacklevel=1)
    return lambda predicted, target: np.nan
