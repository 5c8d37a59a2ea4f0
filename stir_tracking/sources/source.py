"""The input that a user specifies: a video, an image directory or a bag, with its right view and its calibration."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stir_tracking.errors import StirError
from stir_tracking.geometry.stereo_camera import StereoCamera
from stir_tracking.settings import InputSettings
from stir_tracking.sources.bags.bag import open_bag
from stir_tracking.sources.bags.reader import is_bag
from stir_tracking.sources.recording import Recording
from stir_tracking.sources.videos.video import open_video
from stir_tracking.utils.path_lookup import glob_ignoring_case


@dataclass(frozen=True)
class SourceConfig:
    input: Path
    right: Path | None = None
    calibration: tuple[Path, ...] = ()
    left_topic: str | None = None
    right_topic: str | None = None
    fps: float | None = None
    settings: InputSettings = field(default_factory=InputSettings)

    @property
    def files(self) -> list[Path]:
        return [self.input, *filter(None, [self.right]), *self.calibration]

    def open(self, left_only: bool = False) -> Recording:
        """Open the input. `left_only` skips the right input and prefetching; numbers and stamps stay the same."""
        self._validate()
        if is_bag(self.input):
            return open_bag(self.input, self.left_topic, self.right_topic, self.settings, left_only)
        return open_video(
            self.input, self.right, self.settings, self.fps, should_prefetch=not left_only, left_only=left_only
        )

    def open_with_camera(self, camera: StereoCamera | None = None) -> tuple[Recording, StereoCamera | None]:
        """Return the recording and its camera: `camera`, else that of the calibration files, else the recorded one."""
        recording = self.open()
        if camera is None and not self.calibration:
            return recording, recording.read_recorded_camera(
                "2D only: there is no 3D without a calibration, so add `calibration`"
            )
        if not recording.is_stereo:
            raise StirError("a calibration needs both views: add `right`, `right_topic` or `side_by_side`")
        recording.camera_lookup = None  # an explicit calibration overrides the recorded ones
        return recording, camera or StereoCamera.load(*self.calibration, rectified=recording.is_rectified)

    def to_dict(self, absolute: bool = False) -> dict[str, Any]:
        """Return the entries for summary.json, with absolute paths if `absolute`."""
        paths = [str(path.absolute() if absolute else path) for path in self.files]
        return {
            "input": paths.pop(0),
            "right": paths.pop(0) if self.right else None,
            "calibration": paths or None,
            "left_topic": self.left_topic,
            "right_topic": self.right_topic,
            "fps": self.fps,
            **asdict(self.settings),
        }

    @staticmethod
    def from_summary(summary: Mapping[str, Any]) -> "SourceConfig":
        """Return the input of the run whose summary.json contains `summary`."""
        try:
            entries = summary.get("source") or summary["settings"]
            return SourceConfig(
                Path(entries["input"]),
                Path(entries["right"]) if entries.get("right") else None,
                tuple(map(Path, entries.get("calibration") or ())),
                entries.get("left_topic"),
                entries.get("right_topic"),
                float(entries["fps"]) if entries.get("fps") else None,
                InputSettings(**{name: entries[name] for name, _ in InputSettings.definitions() if name in entries}),
            )
        except (KeyError, TypeError, AttributeError, ValueError):
            raise StirError("the run's summary.json does not record the input: specify it explicitly") from None

    def _validate(self) -> None:
        path = self.input
        is_bag_input = is_bag(path)
        if not path.exists():
            raise StirError(f"{path} does not exist: check the path")
        if not is_bag_input and (
            storage_paths := [*glob_ignoring_case(path, "*.mcap"), *glob_ignoring_case(path, "*.db3")]
        ):
            raise StirError(
                f"{path} has no metadata.yaml, as after an interrupted recording: "
                f"run `ros2 bag reindex` on it, or pass {min(storage_paths)} directly"
            )
        if self.settings.side_by_side and (self.right or self.right_topic):
            raise StirError("a `side_by_side` input already contains the right view: omit it, or the right input")
        if is_bag_input and (self.right or self.fps):
            raise StirError("`right` and `fps` are for videos: a bag has `right_topic` and its own stamps")
        if not is_bag_input and (self.left_topic or self.right_topic):
            raise StirError(f"{path} is not a bag, so it has no topics: omit `left_topic` and `right_topic`")
        if len(self.calibration) > 2:
            raise StirError(f"`calibration` takes one file, or a left and a right file, not {len(self.calibration)}")
        if self.fps is not None and not 0 < self.fps <= 1000:
            raise StirError(f"`fps` is {self.fps:g}: pass a rate above 0 and at most 1000")
