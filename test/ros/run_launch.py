"""The equivalent of `ros2 launch stir_tracking NAME name:=value ...`, for machines without ros2cli."""

import runpy
import signal
import sys

from ament_index_python import get_package_share_directory
from launch import LaunchDescription, LaunchService
from launch.actions import SetLaunchConfiguration

signal.signal(signal.SIGINT, signal.default_int_handler)
launch_file = f"{get_package_share_directory('stir_tracking')}/launch/{sys.argv[1]}"
description = runpy.run_path(launch_file)["generate_launch_description"]()
service = LaunchService(noninteractive=True)
arguments = [SetLaunchConfiguration(*argument.split(":=")) for argument in sys.argv[2:]]
service.include_launch_description(LaunchDescription([*arguments, description]))
sys.exit(service.run())
