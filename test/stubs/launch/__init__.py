"""Runs the few actions that our launch files use. An action or substitution is a function of the service."""

import signal
import time


def resolve_substitutions(value, service):
    if isinstance(value, list | tuple):
        return "".join(resolve_substitutions(part, service) for part in value)
    return value(service) if callable(value) else str(value)


def LaunchDescription(actions):
    return lambda service: [action(service) for action in actions]


class LaunchService:
    def __init__(self, noninteractive):
        self.configuration = {}
        self.processes = {}  # process: exit callback
        self.is_shutdown = False
        self._descriptions = []

    def include_launch_description(self, description):
        self._descriptions.append(description)

    def run(self):
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "is_shutdown", True))
        try:
            for description in self._descriptions:
                description(self)
            while self.processes and not self.is_shutdown:
                time.sleep(0.05)
                for process in [process for process in self.processes if process.poll() is not None]:
                    self.processes.pop(process)(process)
        except RuntimeError as error:
            print(error)
            return 1
        finally:
            for process in self.processes:
                process.send_signal(signal.SIGINT)
            for process in self.processes:
                process.wait()
        return 0
