"""The definition of each setting, from which flags, ROS parameters and the reference tables are generated."""

import dataclasses
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Self

from stir_tracking.errors import StirError

MAX_POINTS = 32768
MAX_AUTOMATIC_SLOP = 0.025  # seconds
_RECTIFIED_NAMESPACE = r"((left|right|stereo)_)?rect(ified)?"  # as in /left/rect/image


def strip_transport_suffix(topic: str) -> str:
    """Return `topic` without its image transport suffix."""
    return re.sub(r"/(compressed|compressed_video|ffmpeg|foxglove|h26[45])$", "", topic)


@dataclass(frozen=True)
class Setting:
    default: Any
    description: str
    bounds: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    is_dynamic: bool = False
    """Whether it can safely change while a node runs."""

    @property
    def allowed_values(self) -> str:
        return f"{self.bounds[0]:g} to {self.bounds[1]:g}" if self.bounds else ", ".join(self.choices)

    def validate_value(self, name: str, value: Any) -> Any:
        """Return `value` as the type of the default, or raise `StirError`."""
        value_type = type(self.default)
        is_compatible = isinstance(value, {float: numbers.Real, int: numbers.Integral}.get(value_type, value_type))
        if not is_compatible or isinstance(value, bool) != (value_type is bool):  # bool is a subclass of int
            raise StirError(f"{name} is {value!r}: `{name}` must be of type {value_type.__name__}")
        is_out_of_bounds = self.bounds and not self.bounds[0] <= value <= self.bounds[1]
        if is_out_of_bounds or (self.choices and value not in self.choices):
            raise StirError(f"{name} is {value!r}: for `{name}`, the values allowed are {self.allowed_values}")
        return value_type(value)


def define_setting(
    default: Any,
    description: str,
    bounds: tuple[float, float] | None = None,
    choices: tuple[str, ...] = (),
    is_dynamic: bool = False,
) -> Any:
    """Return a dataclass field for a subclass of `Settings`."""
    return dataclasses.field(
        default=default, metadata={"setting": Setting(default, description, bounds, choices, is_dynamic)}
    )


def define_timeout_setting() -> Any:
    return define_setting(
        1.0, "Seconds without a measurement after which a point is lost.", (0.01, 3600), is_dynamic=True
    )


@dataclass(frozen=True)
class Settings:
    """A group of settings that is validated on construction."""

    def __post_init__(self) -> None:
        for name, definition in self.definitions():
            object.__setattr__(self, name, definition.validate_value(name, getattr(self, name)))

    @classmethod
    def definitions(cls) -> Iterator[tuple[str, Setting]]:
        return ((entry.name, entry.metadata["setting"]) for entry in dataclasses.fields(cls))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], other_names: Sequence[str] = ()) -> Self:
        """An unknown keyword raises `StirError` with the closest match among the fields and `other_names`."""
        known = [name for name, _ in cls.definitions()]
        for name in keywords:
            if name not in known:
                choices = get_close_matches(name, [*known, *other_names], 1) or known
                raise StirError(f"there is no setting {name!r}: use {', '.join(choices)}")
        return cls(**keywords)


@dataclass(frozen=True)
class TrackerSettings(Settings):
    tracker: str = define_setting("tether", "Tracking method: tether, control, a published method, or a plug-in.")
    device: str = define_setting("auto", "Device for the networks: auto, cpu, cuda or cuda:N.")
    timeout: float = define_timeout_setting()
    frozen_after: float = define_setting(
        0.5,
        "Seconds after which an image with no motion and no sensor noise stops counting as a measurement. "
        "For a stream that stalls on duplicate frames, the limit is 0.3 times this.",
        (0.0, 3600),
        is_dynamic=True,
    )
    history: float = define_setting(
        2.0, "Seconds of frame history in which a point can still be added.", (0.0, 10), is_dynamic=True
    )
    max_points: int = define_setting(4096, "Maximum number of tracked points.", (1, MAX_POINTS))
    width: int = define_setting(
        448, "Working resolution of tether, in pixels along the image's longer side.", (128, 1280)
    )
    weights: str = define_setting("", "Matcher weights from stir train or stir adapt. Empty: the bundled weights.")
    eye_order: str = define_setting(
        "check",
        "trusted: accept the input order even if the depths suggest swapped left and right views.",
        choices=("check", "trusted"),
    )


@dataclass(frozen=True)
class InputSettings(Settings):
    side_by_side: bool = define_setting(False, "Each image contains the left and right views side by side.")
    field: str = define_setting("both", "The field of interlaced video to keep.", choices=("both", "top", "bottom"))
    geometry: str = define_setting(
        "auto",
        "Whether the images are already rectified. auto: only on a topic named like image_rect.",
        choices=("auto", "raw", "rectified"),
    )
    slop: float = define_setting(
        0.0,
        "Maximum stamp difference within a stereo pair, in seconds. 0: half a frame period.",
        (0.0, 1),
        is_dynamic=True,
    )
    offset: float = define_setting(
        0.0, "Seconds by which the right camera's stamps are later than the left camera's.", (-1, 1), is_dynamic=True
    )

    def is_rectified(self, topic: str = "") -> bool:
        if self.geometry != "auto":
            return self.geometry == "rectified"
        *namespaces, name = strip_transport_suffix(topic).lower().split("/")
        if re.search(r"(^|_)(?<!un_)(?<!not_)(?<!non_)rect(ified)?(_|$)", name):
            return True
        has_rectified_namespace = any(re.fullmatch(_RECTIFIED_NAMESPACE, namespace) for namespace in namespaces[-2:])
        return "raw" not in name.split("_") and has_rectified_namespace

    def compute_slop(self, period: float) -> float:
        """Return the pairing tolerance in seconds. Over half a `period` could pair adjacent frames: wrong depth."""
        return self.slop or min(period / 2, MAX_AUTOMATIC_SLOP)


@dataclass(frozen=True)
class TrackerNodeSettings(Settings):
    mono: bool = define_setting(False, "Subscribe to the left camera only.")
    transport: str = define_setting(
        "auto",
        "Image transport. auto: compressed if only compressed images are published.",
        choices=("auto", "raw", "compressed"),
    )
    reliability: str = define_setting(
        "auto", "QoS of the camera topics. auto: match the publishers.", choices=("auto", "reliable", "best_effort")
    )
    calibration: str = define_setting("", "A calibration file to use instead of camera_info.")
    right_calibration: str = define_setting("", "The right camera's file, if calibration is a ROS left.yaml.")
    frame_id: str = define_setting("", "The frame_id of the outputs. Empty: the left image's, without a leading slash.")
    trajectory_length: int = define_setting(
        50, "Number of frames in each published trajectory.", (1, 500), is_dynamic=True
    )
    save_folder: str = define_setting("~/.ros/stir_tracking", "Output directory of the save_points service.")


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    split: str = define_setting("test", "The SurgWMBench manifest to read.", choices=("train", "val", "test", "all"))
    dense: bool = define_setting(
        False, "Run trackers on every SurgWMBench frame. The benchmark uses only the anchor frames."
    )
    noise: float = define_setting(
        0.01, "Noise added to a forecaster's history, as a fraction of the image size.", (0.0, 1)
    )
    mask: float = define_setting(0.15, "Probability that each point of that history is dropped.", (0.0, 1))
    frames: bool = define_setting(
        False, "Pass frames to every forecaster, not only to world models, and score its predicted frames."
    )
    segments: bool = define_setting(False, "Also track every pixel of STIR's start masks, for chamfer and IoU. Slow.")
    in_vivo: str = define_setting(
        "", "Comma-separated STIR collections that are in vivo. The dataset does not record this."
    )
    points: str = define_setting(
        "", "The points to track in bags without labels, as for stir track. Empty: a 3x3 grid."
    )


@dataclass(frozen=True)
class EvaluatorNodeSettings(Settings):
    dataset: str = define_setting("synthetic", "The dataset to publish, as ROOT of stir evaluate.")
    out: str = define_setting("out", "Output directory.")
    name: str = define_setting("tether", "The tracker's name in the results.")
    forecaster: str = define_setting("", "The predictor's name in the results on SurgWMBench. Empty: do not call it.")
    pace: str = define_setting(
        "lock_step",
        "lock_step: wait for each frame's tracks. real_time: publish at the clip's frame rate.",
        choices=("lock_step", "real_time"),
    )
    timeout: float = define_setting(
        5.0, "Seconds after which a frame or service call without a response counts as a miss.", (0.01, 3600)
    )
    start_timeout: float = define_setting(60.0, "Seconds to wait for the other nodes to start.", (0.01, 3600))


@dataclass(frozen=True)
class ForecastSettings(Settings):
    forecaster: str = define_setting(
        "default", "default, hold, constant_velocity, copy, warp, sparse_warp, or a weights file from stir train."
    )
