"""The base class of all nodes: ROS parameters from settings classes, start-up and shutdown."""

import gc
import os
import signal
import sys
from collections.abc import Callable
from concurrent import futures
from dataclasses import replace
from typing import Any

import rclpy
from rcl_interfaces.msg import ParameterDescriptor, SetParametersResult
from rclpy.clock import Clock, ClockType
from rclpy.event_handler import PublisherEventCallbacks, SubscriptionEventCallbacks
from rclpy.executors import SingleThreadedExecutor
from rclpy.node import Node
from rclpy.parameter import Parameter
from rclpy.publisher import Publisher
from rclpy.signals import SignalHandlerOptions
from rclpy.subscription import Subscription
from rclpy.task import Future
from rclpy.timer import Timer

from stir_tracking.errors import StirError
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.ros.base.parameters import ParameterOverride, coerce_value, read_overrides, validate_overrides
from stir_tracking.settings import Settings


class ShutdownFlag:
    """Set by SIGINT and SIGTERM. With `should_interrupt`, the first signal also raises in the main thread."""

    def __init__(self) -> None:
        self.is_set = False
        self.should_interrupt = False
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        was_set = self.is_set
        self.is_set = True
        if self.should_interrupt and not was_set:
            raise KeyboardInterrupt


class StirNode(Node):
    """The only node of a process. It initializes ROS with the process's arguments."""

    def __init__(self, name: str) -> None:
        self._unvalidated_overrides = _initialize_ros()
        super().__init__(name)
        self._settings_by_callback: dict[Callable[[Any], None], Settings] = {}
        self._declared_names = {"use_sim_time", "start_type_description_service"}  # declared by rclpy
        self.add_on_set_parameters_callback(self._on_set_parameters)

    # rclpy's default callbacks for incompatible QoS triple the cost of an executor wake-up. The peer logs it anyway.
    def create_publisher(self, *arguments: Any, **options: Any) -> Publisher:
        options.setdefault("event_callbacks", PublisherEventCallbacks(use_default_callbacks=False))
        return super().create_publisher(*arguments, **options)

    def create_subscription(self, *arguments: Any, **options: Any) -> Subscription:
        options.setdefault("event_callbacks", SubscriptionEventCallbacks(use_default_callbacks=False))
        return super().create_subscription(*arguments, **options)

    def run(self, spin_executor: Callable[[], None], shutdown: ShutdownFlag) -> int:
        """Run the node and return the exit status. `spin_executor` blocks until `shutdown` is set.

        No thread may outlive the node: a thread in native code aborts the process at exit.
        """
        spin_executor()
        return 0

    def stop_workers(self) -> None:
        """Separate from `destroy_node`, which rclpy (Kilted and later) also calls after `__init__` has raised."""

    def declare_settings[SettingsType: Settings](
        self, settings_class: type[SettingsType], on_change: Callable[[SettingsType], None] | None = None
    ) -> SettingsType:
        """Declare a ROS parameter per field of `settings_class`, and return the validated settings.

        With `on_change`, the live settings are writable at run time; all others are read-only. `on_change` receives the
        new settings object. It may reject it by raising `StirError`, provided that the node has no other `on_change`.
        """
        values = {}
        for name, setting in settings_class.definitions():
            descriptor = ParameterDescriptor(
                description=setting.description,
                additional_constraints=setting.allowed_values,
                read_only=not (setting.is_dynamic and on_change),
                dynamic_typing=True,  # so that `timeout:=2` works as well as `timeout:=2.0`
            )
            value = self.declare_parameter(name, setting.default, descriptor).value
            values[name] = coerce_value(name, setting, value)
        self._declared_names.update(values)
        settings = settings_class(**values)
        if on_change:
            self._settings_by_callback[on_change] = settings
        return settings

    def check_parameters(self) -> None:
        """Raise `StirError` for a misspelled or misaddressed parameter.

        `spin_node` calls this. A node with a required parameter calls it earlier, in case that parameter is misspelled.
        """
        overrides = self._unvalidated_overrides
        self._unvalidated_overrides = []
        for warning in validate_overrides(overrides, self.get_fully_qualified_name(), self._declared_names):
            self.get_logger().warning(warning)

    async def await_future[Result](self, future: "futures.Future[Result]") -> Result:
        """Await another thread's future without blocking the executor."""
        executor = self.executor
        completion = Future(executor=executor)
        future.add_done_callback(completion.set_result)
        future.add_done_callback(lambda _: executor.wake())
        await completion
        return future.result()

    def create_steady_timer(self, period: float, callback: Callable[[], None]) -> Timer:
        """Create a steady-clock timer, which runs even while simulated time is paused. `period` is in seconds."""
        return self.create_timer(period, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))

    def _on_set_parameters(self, parameters: list[Parameter]) -> SetParametersResult:
        """Validate all `parameters` before applying any."""
        updated = {}
        try:
            for on_change, settings in self._settings_by_callback.items():
                definitions = dict(settings.definitions())
                values = {
                    parameter.name: coerce_value(parameter.name, definitions[parameter.name], parameter.value)
                    for parameter in parameters
                    if parameter.name in definitions
                }
                if values:
                    updated[on_change] = replace(settings, **values)
            for on_change, settings in updated.items():
                on_change(settings)
        except StirError as error:
            return SetParametersResult(successful=False, reason=str(error))
        self._settings_by_callback.update(updated)
        return SetParametersResult(successful=True)


def spin_node(create_node: Callable[[], StirNode]) -> int:
    """Run a node until SIGINT or SIGTERM, and return the exit status. The node stops before ROS shuts down."""
    shutdown = ShutdownFlag()

    def spin_executor() -> None:
        while not shutdown.is_set:
            executor.spin_once(timeout_sec=0.1)

    try:
        node = create_node()
        executor = SingleThreadedExecutor()
        gc.freeze()  # a full collection over torch's objects would stall the node for many frames
        try:
            node.check_parameters()
            executor.add_node(node)
            return node.run(spin_executor, shutdown)
        finally:
            executor.shutdown()
            node.stop_workers()
            node.destroy_node()
    except StirError as error:
        print(error, file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(make_missing_module_error("this node", error), file=sys.stderr)
        return 1
    finally:
        rclpy.try_shutdown()


def _initialize_ros() -> list[ParameterOverride]:
    arguments = list(map(os.path.expanduser, sys.argv))  # a shell does not expand the ~ in parameters:=~/my.yaml
    overrides = read_overrides(arguments[1:])
    try:
        rclpy.init(args=arguments, signal_handler_options=SignalHandlerOptions.NO)
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(", at /")[0]  # without rcl's source location
        raise StirError(f"ROS cannot start: {cause}") from None
    return overrides
