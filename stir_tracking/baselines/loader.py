"""Builds a tracking method from its name. A missing back end raises an error, and is never substituted."""

import pkgutil

from stir_tracking.baselines.adapter import BaselineAdapter
from stir_tracking.baselines.backends.interfaces import Backend, BackendOptions, BackendSet
from stir_tracking.baselines.plugin import load_plugin
from stir_tracking.baselines.registry import (
    BackendChoice,
    get_unit_scale,
    import_backend_class,
    is_plugin,
    parse_tracker_name,
)
from stir_tracking.errors import StirError
from stir_tracking.optional_dependencies import make_missing_module_error
from stir_tracking.settings import TrackerSettings

CLASSICAL_HINT = "or append :dis to the tracker's name"


def load_baseline(settings: TrackerSettings) -> BaselineAdapter:
    """Return the published method or plug-in that `settings.tracker` names."""
    if is_plugin(settings.tracker):
        return BaselineAdapter(load_plugin(settings.tracker), BackendSet(), get_unit_scale)
    spec, choices = parse_tracker_name(settings.tracker)
    for role, choice in choices.items():
        if choice.name == "matcher" and not choice.weights:
            choices[role] = choice._replace(weights=settings.weights)
    backends = load_backends(choices, settings.device, spec.iteration_count)
    return BaselineAdapter(pkgutil.resolve_name(f"{__package__}.{spec.strategy_path}"), backends, spec.compute_scale)


def load_backends(choices: dict[str, BackendChoice], device: str, iteration_count: int) -> BackendSet:
    """Load the back end of each role in `choices`. Roles with equal choices use one instance."""
    backends = {
        choice: _load_backend(BackendOptions(choice.name, choice.weights, device, iteration_count))
        for choice in dict.fromkeys(choices.values())
    }
    return BackendSet(**{role: backends[choice] for role, choice in choices.items()})


def _load_backend(options: BackendOptions) -> Backend:
    try:
        backend_class = import_backend_class(options.name)
        return backend_class(options)
    except ImportError as error:
        raise StirError(f"{make_missing_module_error(options.name, error)}, {CLASSICAL_HINT}") from error
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise StirError(
            f"{options.name} has no weights ({cause}): {backend_class.download_hint}, {CLASSICAL_HINT}"
        ) from error
