"""The `stir` command."""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper
from typing import Any, NoReturn

import stir_tracking
from stir_tracking.cli import adapt, convert, demo, evaluate, forecast, masks, plot, report, score, track, train, view
from stir_tracking.errors import StirError, StirWarning, replace_parameter_names
from stir_tracking.optional_dependencies import make_missing_module_error

COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (demo, track, view, plot, evaluate, score, report, forecast, train, adapt, convert, masks)
}
EXIT_INTERRUPTED = 130


class _CommandParser(argparse.ArgumentParser):
    """Reports a usage error in one line. In the parsed options, `command_parser` is the innermost subcommand's."""

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.set_defaults(command_parser=self)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see `{self.prog} --help`)\n")

    def get_flags_by_parameter(self) -> dict[str, str]:
        """Return the flag for each library parameter that this command exposes: `--max-points` for `max_points`."""
        flags = {name.replace("-", "_"): f"--{name}" for name in re.findall(r"--(\w[\w-]*)", self.format_usage())}
        return flags | {"output_directory": "--out"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Errors and warnings go to stderr, one line each."""
    parser = _CommandParser(prog="stir", description=stir_tracking.__doc__)
    parser.add_argument("--version", action="version", version=stir_tracking.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    options = parser.parse_args(arguments)
    flags = vars(options).pop("command_parser").get_flags_by_parameter()

    def print_message(message: object, *_: Any) -> None:
        print(f"stir {options.command}: {replace_parameter_names(message, flags)}", file=sys.stderr)

    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")  # OpenCV's errors are reported as a StirError
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path need not be UTF-8
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", StirWarning)
            warnings.showwarning = print_message  # type: ignore[assignment]
            COMMANDS[options.command].run(options)
    except StirError as error:
        print_message(error)
    except OSError as error:
        print_message(f"{error.filename or getattr(options, 'out', 'a file')}: {error.strerror or error}")
    except ModuleNotFoundError as error:
        print_message(make_missing_module_error("this command", error))
    except KeyboardInterrupt:
        print_message("interrupted")
        return EXIT_INTERRUPTED
    else:
        return 0
    return 1
