import os
import subprocess

from ament_index_python import get_package_prefix
from launch import resolve_substitutions


def Node(
    package,
    executable,
    output=None,
    namespace="",
    parameters=(),
    remappings=(),
    arguments=(),
    ros_arguments=(),
    condition=None,
    on_exit=None,
    additional_env=None,
):
    def start_process(service):
        if condition and not condition(service):
            return
        command = [
            f"{get_package_prefix(package)}/lib/{package}/{executable}",
            *arguments,
            "--ros-args",
            *ros_arguments,
        ]
        command += ["-r", f"__ns:=/{resolve_substitutions(namespace, service).strip('/')}"]
        for entry in parameters:
            command += [part for name, value in entry.items() for part in ("-p", [name, ":=", value])]
        command += [part for old, new in remappings for part in ("-r", [old, ":=", new])]
        process = subprocess.Popen(
            [resolve_substitutions(part, service) for part in command], env=os.environ | (additional_env or {})
        )

        def handle_exit(exited_process):
            if on_exit and (action := on_exit(exited_process, service)):
                action(service)

        service.processes[process] = handle_exit

    return start_process
