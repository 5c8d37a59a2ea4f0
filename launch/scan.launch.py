"""The scanning pipeline on the synthetic scene, with a simulated arm. It cannot command a real arm."""

import os

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration, PathJoinSubstitution
from launch_ros.actions import Node
from launch_ros.substitutions import FindPackageShare

# A separate namespace, so that a follower on a real arm never receives this scene's targets.
NAMESPACE = "simulation"
TRACKER_THREAD_COUNT = min(max((os.cpu_count() or 1) - 2, 1), 4)  # the other nodes need cores too


def create_node(executable, condition=None, **parameters):
    return Node(
        package="stir_tracking",
        executable=executable,
        namespace=NAMESPACE,
        parameters=[parameters] if parameters else [],
        condition=condition,
        additional_env={"OMP_NUM_THREADS": str(TRACKER_THREAD_COUNT)},
        output="screen",
    )


def generate_launch_description():
    rviz_config = PathJoinSubstitution([FindPackageShare("stir_tracking"), "config", "scan.rviz"])
    use_follower = LaunchConfiguration("follower")
    return LaunchDescription(
        [
            DeclareLaunchArgument("rviz", default_value="false", description="Also start RViz."),
            DeclareLaunchArgument("follower", default_value="false", description="Drive the arm with the follower."),
            create_node("synthetic_camera", scan=True),
            create_node("tracker"),
            create_node("predictor", forecaster="hold"),
            create_node("scan_target"),
            create_node("dvrk_frame", camera_frame="simulated_ECM"),
            create_node("simulated_arm", obey=use_follower),
            create_node(
                "follower", IfCondition(use_follower), arm="simulated_arm", tool_length=0.0102, convention="dvrk"
            ),
            Node(
                package="rviz2",
                executable="rviz2",
                namespace=NAMESPACE,
                arguments=["-d", rviz_config],
                condition=IfCondition(LaunchConfiguration("rviz")),
            ),
        ]
    )
