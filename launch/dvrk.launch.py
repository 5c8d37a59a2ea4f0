"""The tracker on a dVRK's stereo endoscope, in the rig's namespace. Commands no arm."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.substitutions import LaunchConfiguration, PathJoinSubstitution
from launch_ros.actions import Node
from launch_ros.substitutions import FindPackageShare


def generate_launch_description():
    default_parameters = PathJoinSubstitution([FindPackageShare("stir_tracking"), "config", "tracker.yaml"])
    return LaunchDescription(
        [
            DeclareLaunchArgument("rig", description="The rig's name, as in /RIG/left/image_raw."),
            DeclareLaunchArgument("image", default_value="image_raw", description="The image topic of both cameras."),
            DeclareLaunchArgument(
                "parameters", default_value=default_parameters, description="The tracker's parameter file."
            ),
            Node(
                package="stir_tracking",
                executable="tracker",
                namespace=LaunchConfiguration("rig"),
                # With `parameters=`, launch would silently skip a missing file.
                ros_arguments=["--params-file", LaunchConfiguration("parameters")],
                remappings=[
                    (f"{side}/image_raw", [f"{side}/", LaunchConfiguration("image")]) for side in ("left", "right")
                ],
                output="screen",
            ),
        ]
    )
