"""MFTIQProb: tracks a cloud of candidates around each query, and weights them by their left-right consistency."""

import numpy as np

from stir_tracking.baselines.mft import Mft
from stir_tracking.baselines.strategy import StereoStrategy
from stir_tracking.baselines.working_resolution import WorkingFrame, WorkingImage
from stir_tracking.frames import Array

CANDIDATE_COUNT = 16
CANDIDATE_SIGMA = 1.5  # pixels; 3 at STIR's full size
CONSISTENCY_SIGMA = 0.002  # metres
MIN_LIKELIHOOD = 0.01


class MftiqProb(StereoStrategy):
    def initialize(self, frame: WorkingFrame) -> None:
        samples = np.random.default_rng(0).standard_normal((CANDIDATE_COUNT // 2, 2))
        offsets = np.vstack([samples, -samples])
        queries = self.pixels
        self._weights = np.tile(np.exp(-(offsets**2).sum(1) / 2), (len(queries), 1))
        self._candidates = Mft(self.backends, frame.left, (queries[:, None] + CANDIDATE_SIGMA * offsets).reshape(-1, 2))
        self._combine_candidates(frame)
        self.pixels = queries

    def update(self, frame: WorkingFrame) -> None:
        self._candidates.update(frame.left)
        self._combine_candidates(frame)

    def _combine_candidates(self, frame: WorkingFrame) -> None:
        """Update the candidates' weights, and set each point to the weighted mean of its candidates."""
        weights = self._weights
        is_visible = self._candidates.is_visible.reshape(weights.shape)
        disparities, distances = (values.reshape(weights.shape) for values in self._match_bidirectionally(frame))
        is_observed = is_visible & np.isfinite(distances)
        likelihoods = np.exp(-((np.nan_to_num(distances) / CONSISTENCY_SIGMA) ** 2) / 2)
        # The observed candidates' total weight is redistributed among them. The others keep their weights.
        posterior = weights * likelihoods.clip(MIN_LIKELIHOOD) * is_observed
        posterior *= (weights * is_observed).sum(1, keepdims=True) / posterior.sum(1, keepdims=True).clip(1e-300)
        weights = np.where(is_observed, posterior, weights)
        weights /= weights.sum(1, keepdims=True)
        self._weights = weights

        self.pixels = (weights[..., None] * self._candidates.pixels.reshape(-1, CANDIDATE_COUNT, 2)).sum(1)
        self.is_visible = (weights * is_visible).sum(1) > 0.5
        consistent_weights = weights * (is_observed & (likelihoods > MIN_LIKELIHOOD))
        mean_disparities = np.nansum(consistent_weights * disparities, 1) / consistent_weights.sum(1).clip(1e-300)
        self.set_disparities(mean_disparities, consistent_weights.sum(1) > 0.5)

    def _match_bidirectionally(self, frame: WorkingFrame) -> tuple[Array, Array]:
        """Return each candidate's disparity, and the metres between its left-to-right and right-to-left positions."""
        pixels = self._candidates.pixels
        camera = self.camera
        if not (camera and frame.right):
            return np.full(len(pixels), np.nan), np.full(len(pixels), np.nan)
        left, right = camera.rectify_images(frame)
        rectified = camera.rectify_pixels(pixels)
        forward = self.backends.stereo.compute_disparities(left, right, rectified)
        # Mirroring both images exchanges the roles of the left and the right view.
        mirrored = np.column_stack([left.size[0] - 1 - rectified[:, 0] + np.nan_to_num(forward), rectified[:, 1]])
        backward = self.backends.stereo.compute_disparities(
            right.get_cached(_mirror_image), left.get_cached(_mirror_image), mirrored
        )
        forward = camera.mask_invalid(forward * camera.disparity_scale)
        backward = camera.mask_invalid(backward * camera.disparity_scale)
        differences = camera.triangulate_points(pixels, forward) - camera.triangulate_points(pixels, backward)
        return forward, np.linalg.norm(differences, axis=1)


def _mirror_image(rgb: Array) -> WorkingImage:
    return WorkingImage(rgb[:, ::-1].copy())
