"""The tracker on the synthetic scene, with no camera."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration, PathJoinSubstitution
from launch_ros.actions import Node
from launch_ros.substitutions import FindPackageShare


def generate_launch_description():
    rviz_config = PathJoinSubstitution([FindPackageShare("stir_tracking"), "config", "tracker.rviz"])
    return LaunchDescription(
        [
            DeclareLaunchArgument("rviz", default_value="false", description="Also start RViz."),
            Node(package="stir_tracking", executable="synthetic_camera", output="screen"),
            Node(package="stir_tracking", executable="tracker", output="screen"),
            Node(
                package="rviz2",
                executable="rviz2",
                arguments=["-d", rviz_config],
                condition=IfCondition(LaunchConfiguration("rviz")),
            ),
        ]
    )
