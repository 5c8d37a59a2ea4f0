"""OpenCV's back ends, which need no download."""

import cv2
import numpy as np

from stir_tracking.baselines.backends.interfaces import DenseFlowBackend, KeypointBackend, StereoBackend
from stir_tracking.baselines.working_resolution import WorkingImage, sample_bilinear, to_grey
from stir_tracking.frames import Array
from stir_tracking.tracking.method import MAX_DISPARITY

SGBM_BLOCK_SIZE = 7
SIFT_KEYPOINT_COUNT = 1500
SIFT_CONTRAST_THRESHOLD = 0.005  # tissue has low contrast
RATIO_TEST_THRESHOLD = 0.8


class DisFlow(DenseFlowBackend):
    def load_model(self) -> None:
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        self._flow.setPatchStride(4)
        self._flow.setGradientDescentIterations(16)
        self._flow.setVariationalRefinementIterations(2)

    def compute_field(self, source: Array, target: Array) -> Array:
        return self._flow.calc(to_grey(source), to_grey(target), None)  # type: ignore[call-overload]


class SgbmStereo(StereoBackend):
    def compute_disparities(self, left: WorkingImage, right: WorkingImage, pixels: Array) -> Array:
        search_range = 16 * int(MAX_DISPARITY * left.size[0] / 16 + 1)
        matcher = cv2.StereoSGBM.create(
            numDisparities=search_range,
            blockSize=SGBM_BLOCK_SIZE,
            P1=8 * SGBM_BLOCK_SIZE**2,
            P2=32 * SGBM_BLOCK_SIZE**2,
            disp12MaxDiff=1,
            uniquenessRatio=10,
            mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
        )
        # SGBM computes no disparity for the first `search_range` columns.
        padded_pair = (
            cv2.copyMakeBorder(image.get_cached(to_grey), 0, 0, search_range, 0, cv2.BORDER_CONSTANT)
            for image in (left, right)
        )
        fixed_point = matcher.compute(*padded_pair)[:, search_range:]
        return sample_bilinear(np.where(fixed_point > 0, fixed_point / 16, np.nan), pixels)


class SiftMatcher(KeypointBackend):
    """SIFT with a ratio test and a mutual nearest-neighbour check."""

    def match_keypoints(self, source: WorkingImage, target: WorkingImage) -> tuple[Array, Array]:
        source_pixels, source_descriptors = source.get_cached(_detect_sift)
        target_pixels, target_descriptors = target.get_cached(_detect_sift)
        if min(len(source_pixels), len(target_pixels)) < 2:
            return source_pixels[:0], target_pixels[:0]
        matcher = cv2.BFMatcher(cv2.NORM_L2)
        neighbours = matcher.knnMatch(source_descriptors, target_descriptors, 2)
        forward = [best for best, second in neighbours if best.distance < RATIO_TEST_THRESHOLD * second.distance]
        backward = matcher.match(target_descriptors[[match.trainIdx for match in forward]], source_descriptors)
        mutual = [match for match, reverse in zip(forward, backward, strict=True) if reverse.trainIdx == match.queryIdx]
        return source_pixels[[match.queryIdx for match in mutual]], target_pixels[[match.trainIdx for match in mutual]]


def _detect_sift(rgb: Array) -> tuple[Array, Array]:
    """Return the keypoints' pixels (n, 2) and descriptors (n, 128)."""
    sift = cv2.SIFT.create(SIFT_KEYPOINT_COUNT, 3, SIFT_CONTRAST_THRESHOLD)
    keypoints, descriptors = sift.detectAndCompute(to_grey(rgb), None)  # type: ignore[call-overload]
    if not keypoints:
        return np.empty((0, 2)), np.empty((0, 128))
    return np.array([keypoint.pt for keypoint in keypoints]), descriptors
