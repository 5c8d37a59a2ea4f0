"""Latency statistics, shared by `stir track`, the evaluator and the tracker node."""

from collections.abc import Sequence

import numpy as np

WARM_UP_FRAMES = 10
FIRST_TIMED_FRAME_2026 = 11
"""The first frame number that the STIR 2026 scorer milliseconds. It excludes the query frame and the next ten."""


def summarize_latency(seconds: Sequence[float]) -> dict[str, float]:
    """Return statistics in milliseconds, NaN if empty. `score` is the STIR challenge's mean of mean, p95 and p99."""
    milliseconds = 1000 * np.array(seconds if len(seconds) else [np.nan])
    mean = float(milliseconds.mean())
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).tolist()
    return {"mean": mean, "p50": p50, "p95": p95, "p99": p99, "score": (mean + p95 + p99) / 3}
