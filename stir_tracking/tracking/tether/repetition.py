"""Detects queries in a repetitive texture, such as a mesh, where no later match could identify the right period."""

import cv2
import numpy as np

from stir_tracking.frames import Array

# Pixels of the half-size image.
PATCH_RADIUS = 7
SEARCH_RADIUS = 36
PEAK_CORRELATION = 0.85
VALLEY_CORRELATION = 0.4


def detect_repetition(image: Array, positions: Array) -> Array:
    """Return whether the patch at each of `positions` (N, 2) has two or more other correlation peaks nearby.

    The previous position resolves a single duplicate. A straight edge is one ridge of correlation, and so one peak.
    """
    grey = cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), None, fx=0.5, fy=0.5).astype(np.float32)
    grey -= cv2.blur(grey, (2 * PATCH_RADIUS + 1,) * 2)  # otherwise all smooth shading correlates
    peak_counts = []
    for x, y in (positions / 2).astype(int).clip(PATCH_RADIUS, np.array(grey.shape[::-1]) - PATCH_RADIUS - 1):
        top, left = max(y - SEARCH_RADIUS, 0), max(x - SEARCH_RADIUS, 0)
        window = grey[top : y + SEARCH_RADIUS + 1, left : x + SEARCH_RADIUS + 1]
        patch = grey[y - PATCH_RADIUS : y + PATCH_RADIUS + 1, x - PATCH_RADIUS : x + PATCH_RADIUS + 1]
        correlation = cv2.matchTemplate(window, patch, cv2.TM_CCOEFF_NORMED)
        labels = cv2.connectedComponents((correlation > VALLEY_CORRELATION).astype(np.uint8))[1]
        peak_counts.append(len(set(labels[correlation > PEAK_CORRELATION].tolist())))
    return np.array(peak_counts) > 2
