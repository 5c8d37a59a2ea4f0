"""Tracks tissue points in stereo endoscope video, in 2D and 3D, as it streams."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stir_tracking.errors import CalibrationError, StirError
    from stir_tracking.frames import Frame
    from stir_tracking.geometry.stereo_camera import StereoCamera
    from stir_tracking.pipeline.track_video import VideoTracks, track_video
    from stir_tracking.tracking.tracker import Tracker
    from stir_tracking.tracks import Tracks

# ONNX Runtime uploads telemetry unless this is set before its import. Optional dependencies import it too.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.3.0"
__all__ = ["CalibrationError", "Frame", "StereoCamera", "StirError", "Tracker", "Tracks", "VideoTracks", "track_video"]

_MODULES = {
    "CalibrationError": "errors",
    "Frame": "frames",
    "StereoCamera": "geometry.stereo_camera",
    "StirError": "errors",
    "Tracker": "tracking.tracker",
    "Tracks": "tracks",
    "VideoTracks": "pipeline.track_video",
    "track_video": "pipeline.track_video",
}


def __getattr__(name: str) -> Any:
    # Imported lazily, so that launch files and `stir --help` do not load NumPy and OpenCV.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
