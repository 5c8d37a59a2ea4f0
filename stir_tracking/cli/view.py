"""Opens a page in your browser, to select points and regions, track, review and label."""

import argparse
from pathlib import Path

from stir_tracking.cli.flags import add_output_flag, add_setting_flags, add_source_flags, read_settings, read_source
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.settings import TrackerSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_flags(parser, required=False)
    parser.add_argument("--port", type=_parse_port, help="On 127.0.0.1. Default: 8750, or a free port if it is in use.")
    parser.add_argument("--no-browser", action="store_true", help="Only print the link.")
    add_output_flag(parser)
    add_setting_flags(parser, TrackerSettings, skip=["history"])


def run(options: argparse.Namespace) -> None:
    try:
        import flask  # noqa: F401
        import waitress  # noqa: F401
    except ModuleNotFoundError as error:
        raise make_missing_module_error("the page", error, "view") from None
    from stir_tracking.view.application import ViewApplication
    from stir_tracking.view.server import run_server

    is_input_omitted = options.input is None
    if is_input_omitted:
        options.input = Path()
    source = read_source(options)
    settings = read_settings(options, TrackerSettings, history=0.0)
    application = ViewApplication(source, settings, options.out, should_force_listing=is_input_omitted)
    run_server(application, options.port, should_open_browser=not options.no_browser)


def _parse_port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
