"""The `video_camera` node's settings, besides `InputSettings`. A separate module, so that it imports without ROS."""

from dataclasses import dataclass

from stir_tracking.settings import Settings, define_setting


@dataclass(frozen=True)
class VideoCameraSettings(Settings):
    input: str = define_setting("", "The left video or image directory, or a bag. Required.")
    right: str = define_setting("", "The right video or image directory.")
    calibration: str = define_setting("", "A calibration file to publish as camera_info.")
    right_calibration: str = define_setting("", "The right camera's file, where calibration is ROS's left.yaml.")
    left_topic: str = define_setting("", "The left camera's topic in a bag with several image topics.")
    right_topic: str = define_setting(
        "", "The right camera's topic, unless it is left_topic with left replaced by right."
    )
    fps: float = define_setting(
        0.0, "Frames per second. 0: the video's rate, or 25 for an image directory.", (0.0, 1000)
    )
    loop: bool = define_setting(False, "Restart at the end. The stamps keep increasing.")
