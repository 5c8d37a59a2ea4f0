"""The tracker on a video or a stereo pair, published on camera topics. Commands no arm."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.substitutions import LaunchConfiguration, PathJoinSubstitution
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue
from launch_ros.substitutions import FindPackageShare

STRING_ARGUMENTS = {
    "input": (None, "The left video or image directory, or a bag."),
    "right": ("", "The right video or image directory."),
    "calibration": ("", "calib.json, an OpenCV YAML file, or ROS's left.yaml."),
    "right_calibration": ("", "ROS's right.yaml."),
    "geometry": ("auto", "rectified, if the images are already rectified."),
}
OTHER_ARGUMENTS = {
    "side_by_side": ("false", "Each image contains both views."),
    "fps": ("0.0", "Frames per second. 0: the video's rate, or 25 for an image directory."),
    "loop": ("false", "Restart at the end."),
}


def on_camera_exit(event, context):
    if event.returncode != 0 and not context.is_shutdown:
        raise RuntimeError(f"video_camera exited with status {event.returncode}")


def generate_launch_description():
    default_parameters = PathJoinSubstitution([FindPackageShare("stir_tracking"), "config", "tracker.yaml"])
    # Typed as strings, because launch would parse a directory named 2025 as a number.
    camera_parameters = {name: ParameterValue(LaunchConfiguration(name), value_type=str) for name in STRING_ARGUMENTS}
    camera_parameters |= {name: LaunchConfiguration(name) for name in OTHER_ARGUMENTS}
    node_options = {"package": "stir_tracking", "namespace": LaunchConfiguration("rig"), "output": "screen"}
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value=default, description=description)
                for name, (default, description) in (STRING_ARGUMENTS | OTHER_ARGUMENTS).items()
            ),
            DeclareLaunchArgument(
                "rig", default_value="rehearsal", description="The namespace. Do not use a live rig's."
            ),
            DeclareLaunchArgument(
                "parameters", default_value=default_parameters, description="The tracker's parameter file."
            ),
            Node(executable="video_camera", parameters=[camera_parameters], on_exit=on_camera_exit, **node_options),
            # With `parameters=`, launch would silently skip a missing file.
            Node(
                executable="tracker", ros_arguments=["--params-file", LaunchConfiguration("parameters")], **node_options
            ),
        ]
    )
