"""Published results, and the detection of the datasets that they were measured on."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from stir_tracking.datasets.clips import NEAREST
from stir_tracking.evaluation.clip_result import FORECASTERS, NO_LABELS_KEY, TRACKERS


class PublishedResults(NamedTuple):
    source: str
    """Also identifies these results in a stored results.json, so it must not change."""
    section: str
    scores: dict[str, dict[str, float]]
    """By method name, then by metric."""
    in_vivo_collections: tuple[str, ...] = ()


STIR_2025 = PublishedResults(
    "Point Tracking in Surgery: the 2025 STIR Challenge",
    TRACKERS,
    {
        "Control": {"delta_avg_2d": 50.00, "delta_avg_3d": 58.68},
        "RAFT": {"delta_avg_2d": 52.56, "delta_avg_3d": 58.80},
        "CSRT": {"delta_avg_2d": 68.46},
        "MFT": {"delta_avg_2d": 83.50},
        "SRV": {"delta_avg_2d": 61.28},
        "BlueJays": {"delta_avg_2d": 71.20},
        "NCT_TSO": {"delta_avg_2d": 80.60, "delta_avg_3d": 68.46},
        "UII_VRI": {"delta_avg_2d": 82.65},
        "MoriLabNU": {"delta_avg_2d": 82.74},
        "MFTIQProb": {"delta_avg_2d": 82.91, "delta_avg_3d": 57.09},
        "CCG_DGIST": {"delta_avg_2d": 82.99},
    },
    in_vivo_collections=("01", "03", "04", "07"),
)
LATENCY_2025_MS = {"NCT_TSO": 26.25, "UII_VRI": 140.52}
"""The p95 of the two entries whose latency is published."""
GPU_2025 = "NVIDIA RTX A5000"
STIR_ORIGINAL = PublishedResults(
    "the baseline outputs shipped with STIRMetrics",
    TRACKERS,
    {
        name: {"endpoint_error_2d": error}
        for name, error in {"Control": 102.32, "CSRT": 70.40, "RAFT": 65.83, "MFT": 24.92}.items()
    },
)
SURGWMBENCH = PublishedResults(
    "SurgWMBench, tables 1 to 3, with table 3's swapped rows put right; PDR is computed from table 2",
    FORECASTERS,
    {
        name: dict(zip(("ade_5", "fde_5", "ade_15", "fde_15", "pdr_noise", "pdr_mask"), values, strict=True))
        for name, values in {
            "VideoGPT": (52.61, 70.57, 99.4, 162.4, 168.39, 149.27),
            "iVideoGPT": (51.32, 65.11, 94.6, 156.3, 155.92, 109.16),
            "HieraSurg": (176.20, 174.70, 188.0, 223.1, -0.03, 0.02),
            "SurgSora": (64.12, 81.54, 108.6, 176.2, 62.71, 92.16),
        }.items()
    },
)
SURGWMBENCH_CLIP_COUNT = 1637


def find_by_results(results: Mapping[str, Any]) -> PublishedResults | None:
    """Return the published results for the dataset that the content of a results.json was measured on."""
    return SURGWMBENCH if results.get("published") == SURGWMBENCH.source else find_by_clips(results["clips"].values())


def find_by_clips(clip_metadata: Iterable[Mapping[str, Any]]) -> PublishedResults | None:
    point_counts = [
        clip.get("points") or 0
        for clip in clip_metadata
        if clip.get("protocol") == NEAREST and NO_LABELS_KEY not in clip
    ]
    return find_by_counts(len(point_counts), sum(point_counts))


def find_by_counts(clip_count: int, point_count: int) -> PublishedResults | None:
    """Identify a STIR dataset by its counts, because none of its files names it."""
    return {(32, 234): STIR_2025, (487, 3524): STIR_ORIGINAL}.get((clip_count, point_count))
