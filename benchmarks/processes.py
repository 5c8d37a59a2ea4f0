"""Runs installed nodes in separate processes, for the ROS benchmarks."""

import signal
import subprocess
from contextlib import contextmanager

import rclpy
from ament_index_python import get_package_prefix

NAMESPACE = "/stir_benchmark"


@contextmanager
def run_nodes(*executables):
    """Start the nodes `executables`, and yield a node in this process to measure with, and their processes."""
    executable_directory = f"{get_package_prefix('stir_tracking')}/lib/stir_tracking"
    processes = [
        subprocess.Popen([f"{executable_directory}/{name}", "--ros-args", "-r", f"__ns:={NAMESPACE}"])
        for name in executables
    ]
    rclpy.init()
    try:
        yield rclpy.create_node("benchmark", namespace=NAMESPACE), processes
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
            process.wait()
        rclpy.try_shutdown()
