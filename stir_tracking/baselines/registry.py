"""The published methods and their back ends by name. Parsing a name imports none of them."""

import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from stir_tracking.errors import StirError
from stir_tracking.frames import Size

# The roles of a back end.
FLOW = "flow"
STEREO = "stereo"
KEYPOINTS = "keypoints"
POINTS = "points"


def _compute_stir_half_scale(size: Size) -> float:
    return min(640 / max(size), 1)


def _compute_stir_full_scale(size: Size) -> float:
    return min(1280 / max(size), 1)


def get_unit_scale(size: Size) -> float:
    return 1


class MethodSpec(NamedTuple):
    strategy_path: str
    """MODULE:CLASS, relative to this package."""
    default_backends: dict[str, str]
    """The default back end of each role that the method needs."""
    is_original: bool = False
    """With its default back ends, it runs the paper's networks, weights and algorithm."""
    compute_scale: Callable[[Size], float] = _compute_stir_half_scale
    """Returns the ratio of the working size to the frame size."""
    iteration_count: int = 12


class BackendSpec(NamedTuple):
    class_path: str
    """MODULE:CLASS, relative to this package."""
    roles: tuple[str, ...]


class BackendChoice(NamedTuple):
    """A back end's name, and the path of its weights if the user passed one."""

    name: str
    weights: str = ""


STIR_METHODS = {
    "control": MethodSpec("strategy:MonoStrategy", {}, is_original=True, compute_scale=lambda _: 0.5),
    "csrt": MethodSpec("dataset_baselines:Csrt", {}, is_original=True, compute_scale=lambda _: 0.5),
    "raft": MethodSpec("dataset_baselines:FlowChain", {FLOW: "raft_small"}, is_original=True),
    "raft_stereo": MethodSpec(
        "dataset_baselines:FlowChainWithStereo", {FLOW: "raft_small", STEREO: "raft_stereo"}, is_original=True
    ),
    "mft": MethodSpec("mft:Mft", {FLOW: "raft"}),
    "srv": MethodSpec("mft:Mft", {FLOW: "waft"}),
    "morilab": MethodSpec("mft:MoriLab", {FLOW: "raft"}, iteration_count=16),
    "bluejays": MethodSpec("bluejays:BlueJays", {FLOW: "gmflow"}),
    "ccg_dgist": MethodSpec("ccg_dgist:CcgDgist", {FLOW: "raft", KEYPOINTS: "aliked"}),
    "uii_vri": MethodSpec("uii_vri:UiiVri", {FLOW: "raft"}, compute_scale=_compute_stir_full_scale),
    "nct_tso": MethodSpec("nct_tso:NctTso", {FLOW: "matcher"}),
    "mftiq_prob": MethodSpec("mftiq_prob:MftiqProb", {FLOW: "raft", STEREO: "sea_raft"}),
    "sendd": MethodSpec("sendd:Sendd", {KEYPOINTS: "sift"}),
}
"""The methods of the STIR papers."""
EXTERNAL_TRACKERS = {
    name: MethodSpec("strategy:PointTrackerStrategy", {POINTS: name}, is_original=True, compute_scale=compute_scale)
    for name, compute_scale in {
        "cotracker3": get_unit_scale,
        "litetracker": get_unit_scale,
        "tapnext": get_unit_scale,
        "track_on": get_unit_scale,
        "alltracker": _compute_stir_half_scale,
        "mft_original": _compute_stir_half_scale,
    }.items()
}
"""Published trackers that run their authors' code. Those that resize frames themselves get them at full size."""
METHODS = STIR_METHODS | EXTERNAL_TRACKERS
EXTERNAL_VARIANTS = {
    ("nct_tso", "litetracker"): MethodSpec("nct_tso:NctTsoOnLiteTracker", {POINTS: "litetracker"}),
    # At STIR's full size, the correlations of one window would need over 25 GB.
    ("uii_vri", "alltracker"): MethodSpec("uii_vri:UiiVriOnAllTracker", {POINTS: "alltracker"}),
}
"""Methods of the STIR papers that run on an external tracker, by method and back end."""

# Any flow back end can also do stereo matching.
BACKENDS = {
    "dis": BackendSpec("backends.classical:DisFlow", (FLOW, STEREO)),
    "sgbm": BackendSpec("backends.classical:SgbmStereo", (STEREO,)),
    "sift": BackendSpec("backends.classical:SiftMatcher", (KEYPOINTS,)),
    "matcher": BackendSpec("backends.tether_matcher:TetherMatcherBackend", (FLOW, STEREO, KEYPOINTS)),
    "raft": BackendSpec("backends.networks:TorchvisionRaft", (FLOW, STEREO)),
    "raft_small": BackendSpec("backends.networks:TorchvisionRaft", (FLOW, STEREO)),
    "gmflow": BackendSpec("backends.networks:PtlflowNetwork", (FLOW, STEREO)),
    "sea_raft": BackendSpec("backends.networks:PtlflowNetwork", (FLOW, STEREO)),
    "waft": BackendSpec("backends.networks:PtlflowNetwork", (FLOW, STEREO)),
    "raft_stereo": BackendSpec("backends.networks:RaftStereo", (STEREO,)),
    "aliked": BackendSpec("backends.networks:AlikedMatcher", (KEYPOINTS,)),
    "superpoint": BackendSpec("backends.networks:SuperPointMatcher", (KEYPOINTS,)),
    "roma": BackendSpec("backends.networks:RomaMatcher", (KEYPOINTS,)),
    "mft_raft": BackendSpec("external.mft:MftRaft", (FLOW, STEREO)),
    "mft_original": BackendSpec("external.mft:MftOriginal", (POINTS,)),
    "cotracker3": BackendSpec("external.cotracker3:CoTracker3", (POINTS,)),
    "litetracker": BackendSpec("external.litetracker:LiteTracker", (POINTS,)),
    "tapnext": BackendSpec("external.tapnext:TapNext", (POINTS,)),
    "track_on": BackendSpec("external.track_on:TrackOn", (POINTS,)),
    "alltracker": BackendSpec("external.alltracker:AllTracker", (POINTS,)),
}
NON_COMMERCIAL_LICENCES = {
    "cotracker3": "CC BY-NC 4.0",
    "litetracker": "CC BY-NC 4.0",
    "mft_original": "CC BY-NC-SA 4.0",
    "mft_raft": "CC BY-NC-SA 4.0",
    "superpoint": "Magic Leap's licence",
}
CLASSICAL_BACKENDS = {FLOW: "dis", STEREO: "sgbm", KEYPOINTS: "sift"}


def is_plugin(name: str) -> bool:
    """Return whether the tracker `name` is FILE.py:CLASS or MODULE:CLASS."""
    method, colon, suffix = _expand_shorthand(name).partition(":")
    if method.lower() in EXTERNAL_TRACKERS:  # a user's wrapper may be named litetracker:LiteTracker
        return suffix.isidentifier() and suffix not in BACKENDS
    return bool(colon) and method.lower() not in ("tether", *STIR_METHODS)


def _expand_shorthand(name: str) -> str:
    """Expand an external tracker's TRACKER=WEIGHTS to TRACKER:TRACKER=WEIGHTS."""
    tracker, separator, _ = name.partition("=")
    return f"{tracker}:{name}" if separator and tracker.lower() in EXTERNAL_TRACKERS else name


def parse_tracker_name(name: str) -> tuple[MethodSpec, dict[str, BackendChoice]]:
    """Parse METHOD[:BACK_END[=WEIGHTS][+...]] into the method's specification and the back end of each role.

    The first back end takes every role that it supports, and later ones take the other roles. As the first back end,
    `dis` selects all the classical ones.
    """
    method, _, suffix = _expand_shorthand(name).partition(":")
    if method.lower() not in METHODS:
        raise StirError(
            f"there is no tracker named {name!r}: choose from tether, {', '.join(METHODS)}, or pass FILE.py:CLASS"
        )
    first_backend = suffix.partition("=")[0].strip().lower()
    spec = EXTERNAL_VARIANTS.get((method.lower(), first_backend), METHODS[method.lower()])
    # An external tracker is its method's only back end, so a plus sign in its file name is not a separator.
    parts = [suffix] if POINTS in spec.default_backends else suffix.split("+")
    choices = {role: BackendChoice(backend) for role, backend in spec.default_backends.items()}
    reserved_roles: set[str] = set()
    for part in filter(None, parts):
        backend, _, weights = part.partition("=")
        backend = backend.strip().lower()
        if backend not in BACKENDS:
            raise StirError(f"there is no back end named {backend!r}: choose from {', '.join(BACKENDS)}")
        is_classical_set = backend == "dis" and not reserved_roles
        backend_by_role = CLASSICAL_BACKENDS if is_classical_set else dict.fromkeys(BACKENDS[backend].roles, backend)
        roles = [role for role in choices if role in backend_by_role]
        if not roles or spec.default_backends.get(POINTS, backend) != backend:
            requirement = spec.default_backends.get(POINTS) or " and ".join(choices) or "no back end"
            raise StirError(f"{method} cannot use {backend}: it needs {requirement}")
        if weights and backend in CLASSICAL_BACKENDS.values():
            raise StirError(f"{backend} has no weights: remove ={weights}")
        # An earlier back end keeps its primary role, unless this one supports no other.
        roles = [role for role in roles if role not in reserved_roles] or roles
        weights_path = str(Path(weights).expanduser()) if weights else ""
        choices |= {role: BackendChoice(backend_by_role[role], weights_path) for role in roles}
        reserved_roles.add(roles[0])
    return spec, choices


def describe_tracker(name: str) -> dict[str, Any]:
    """Return the metadata that results store for the tracker `name`: back ends, reimplementation and licence."""
    if name.lower() == "tether" or is_plugin(name):
        return {"back_end": "plug-in" if is_plugin(name) else "matcher", "reimplementation": False}
    spec, choices = parse_tracker_name(name)
    backend_by_role = {role: choice.name for role, choice in choices.items()}
    metadata = {
        "back_end": ", ".join(f"{role}: {backend}" for role, backend in backend_by_role.items()) or "none",
        "reimplementation": not (spec.is_original and backend_by_role == spec.default_backends),
    }
    licences = {licence for backend, licence in NON_COMMERCIAL_LICENCES.items() if backend in backend_by_role.values()}
    if licences:
        metadata["licence"] = f"{' and '.join(sorted(licences))}, non-commercial"
    return metadata


def import_backend_class(backend: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{BACKENDS[backend].class_path}")


def find_cloned_files(backend: str) -> list[Path]:
    """Return the files that `backend` reads from a clone of its authors' repository, which users may edit."""
    backend_class = import_backend_class(backend)
    return backend_class.find_cloned_files() if hasattr(backend_class, "find_cloned_files") else []
