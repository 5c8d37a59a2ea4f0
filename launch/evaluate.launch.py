"""Publishes a dataset to the tracker node and scores it. The launch fails if the evaluator does."""

from launch import LaunchDescription
from launch.actions import DeclareLaunchArgument, Shutdown
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import Node
from launch_ros.parameter_descriptions import ParameterValue

ARGUMENTS = {
    "dataset": (None, "The dataset's directory, or: synthetic."),
    "out": ("out", "The output directory."),
    "tracker": ("tether", "The tracking method."),
    "forecaster": ("default", "The predictor's forecaster, for SurgWMBench."),
    "pace": ("lock_step", "lock_step or real_time."),
    "device": ("auto", "auto, cpu or cuda."),
}


def create_node(executable, parameters, **options):
    """`parameters` maps the node's parameter names to launch argument names."""
    # Typed as strings, because launch would parse a directory named 2025 as a number.
    values = {
        name: ParameterValue(LaunchConfiguration(argument), value_type=str) for name, argument in parameters.items()
    }
    # A separate namespace keeps the dataset's images off a live rig's topics.
    return Node(
        package="stir_tracking",
        executable=executable,
        namespace="evaluation",
        parameters=[values],
        output="screen",
        **options,
    )


def on_evaluator_exit(event, context):
    if event.returncode != 0 and not context.is_shutdown:
        raise RuntimeError(f"the evaluator exited with status {event.returncode}")
    return Shutdown()


def generate_launch_description():
    evaluator_parameters = {name: name for name in ("dataset", "out", "forecaster", "pace")} | {"name": "tracker"}
    return LaunchDescription(
        [
            *(
                DeclareLaunchArgument(name, default_value=default, description=description)
                for name, (default, description) in ARGUMENTS.items()
            ),
            create_node("tracker", {"tracker": "tracker", "device": "device"}),
            create_node("predictor", {"forecaster": "forecaster"}),
            create_node("evaluator", evaluator_parameters, on_exit=on_evaluator_exit),
        ]
    )
