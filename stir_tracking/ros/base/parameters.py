"""Validates parameter files and `-p` arguments, because ROS silently ignores misspelled or misaddressed parameters."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import groupby, pairwise, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from stir_tracking.errors import StirError
from stir_tracking.settings import Setting

PARAMETERS_KEY = "ros__parameters"
COMMAND_LINE = "the command line"
MIN_TYPO_SIMILARITY = 0.8  # no two setting names are this similar
_NODE_NAMES = {path.name.removesuffix("_node.py") for path in Path(__file__).parents[1].glob("*_node.py")}


class ParameterOverride(NamedTuple):
    """One assignment in a parameter file or on the command line, without its value."""

    name: str
    node_pattern: str
    """The target node's fully qualified name, which may contain ROS wildcards."""
    source: str
    line: int = 0

    @property
    def location(self) -> str:
        return f"{self.source}, line {self.line}" if self.line else self.source

    @property
    def node_base_name(self) -> str:
        return self.node_pattern.rpartition("/")[2]

    def matches_node(self, node_name: str) -> bool:
        pattern = re.escape(self.node_pattern).replace(r"/\*\*", r"(/\w+)*").replace(r"/\*", r"/\w+")
        return bool(re.fullmatch(pattern, node_name))


def read_overrides(arguments: Sequence[str]) -> list[ParameterOverride]:
    """Return the overrides in a node's arguments. Raise `StirError` for input that ROS would ignore or reject."""
    for argument in takewhile(lambda argument: argument != "--ros-args", arguments):
        if argument in ("-p", "--param", "--params-file") or argument.endswith((".yaml", ".yml")):
            raise StirError(
                f"ROS would ignore {argument}: write --ros-args, and then -p NAME:=VALUE or --params-file FILE"
            )
    overrides: list[ParameterOverride] = []
    for flag, value in pairwise(["", *arguments]):
        if flag == "--params-file":
            overrides += _read_parameter_file(value)
        elif flag in ("-p", "--param"):
            node_name, _, name = value.partition(":=")[0].rpartition(":")
            overrides.append(ParameterOverride(name, f"/{node_name or '**'}", COMMAND_LINE))
        elif ":=" in value and flag not in ("-r", "--remap", "--log-level") and not value.startswith("__"):
            raise StirError(f"{value} sets nothing: write --ros-args -p before it, or --ros-args -r for a topic")
    return overrides


def validate_overrides(
    overrides: Sequence[ParameterOverride], node_name: str, declared_names: Collection[str]
) -> Iterator[str]:
    """Raise `StirError` for an unused override that is meant for this node. Yield a warning if it may be another's."""
    for _, group in groupby(overrides, lambda override: override.source):
        source_overrides = list(group)
        matching = [override for override in source_overrides if override.matches_node(node_name)]
        yield from _validate_node_patterns(source_overrides, matching, node_name, declared_names)
        first_lines: dict[tuple[str, str], int] = {}
        for override in matching:
            if override.name not in declared_names:
                yield _validate_undeclared(override, node_name, declared_names)
                continue
            first_line = first_lines.setdefault((override.node_pattern, override.name), override.line)
            if first_line != override.line:
                raise StirError(f"{override.location}: {override.name} is also set on line {first_line}: delete one")


def coerce_value(name: str, setting: Setting, value: Any) -> Any:
    """Convert `value` to the setting's type. To ROS, "2" is a string, 448.0 is a float, and `off` is false."""
    default = setting.default
    if isinstance(value, str) and value.lower() in setting.choices:
        return value.lower()
    if isinstance(default, str) and isinstance(value, int | float):
        raise StirError(f"{name} was read as {value!r}, and must be text: put it in quotes")
    if isinstance(default, bool):
        return {"true": True, "false": False}.get(str(value).strip().lower(), value)
    if isinstance(value, bool):
        raise StirError(f"{name} is {str(value).lower()}: it must be a number")
    if isinstance(default, int | float):
        with suppress(TypeError, ValueError):
            number = float(value)
            return int(number) if isinstance(default, int) and number.is_integer() else number
    return value


def _validate_node_patterns(
    overrides: Sequence[ParameterOverride],
    matching: Sequence[ParameterOverride],
    node_name: str,
    declared_names: Collection[str],
) -> Iterator[str]:
    """Find misaddressed overrides in one source, which may serve several nodes and several namespaces."""
    base_name = node_name.rpartition("/")[2]
    other_nodes = _NODE_NAMES - {base_name}
    # If one section addresses this node by name, the same name in another namespace is a different node.
    if any(override.node_base_name == base_name for override in matching):
        other_nodes.add(base_name)
    for override in overrides:
        if override in matching or override.name not in declared_names or override.node_base_name in other_nodes:
            continue
        hint = f"/**/{base_name}" if override.line else f"-p {override.name}:=VALUE"
        message = (
            f"{override.location}: {override.name} is for {override.node_pattern}, but this node is {node_name}: "
            f"write {hint}"
        )
        if not matching:
            raise StirError(message)
        yield message
        return
    if not matching:
        yield f"{overrides[0].source} contains no parameters for {node_name}"


def _validate_undeclared(override: ParameterOverride, node_name: str, declared_names: Collection[str]) -> str:
    """Raise `StirError`, or return a warning if the override has a wildcard and so may be for another node."""
    message = f"{override.location}: {node_name} has no parameter {override.name}"
    unqualified_name = override.name.lower().rpartition(".")[2]
    if suggestions := get_close_matches(unqualified_name, declared_names, 1, MIN_TYPO_SIMILARITY):
        raise StirError(f"{message}. Did you mean {suggestions[0]}?")
    if "*" not in override.node_base_name:
        raise StirError(f"{message}. It has {', '.join(sorted(declared_names))}")
    return f"{message}, and ignores it"


def _read_parameter_file(path: str) -> list[ParameterOverride]:
    if Path(path).is_fifo():
        return []  # reading a pipe would consume it before ROS does
    try:
        data = Path(path).read_bytes()
        documents = list(yaml.compose_all(data, yaml.CSafeLoader))  # libyaml, as in ROS
    except OSError as error:
        raise StirError(f"cannot read the parameter file {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        has_tab = re.match(rb" *\t", b"".join(data.splitlines()[line_index : line_index + 1]))
        cause = "indent with spaces, as YAML allows no tabs" if has_tab else f"{error.problem} {error.context or ''}"
        raise StirError(f"{path}, line {line_index + 1}: {cause.strip()}") from None
    except yaml.YAMLError:
        raise StirError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    return [override for document in documents for override in _parse_overrides(path, document, (), 1)]


def _parse_overrides(path: str, element: yaml.Node, keys: tuple[str, ...], line: int) -> Iterator[ParameterOverride]:
    """Yield an override per leaf of the YAML `element`, which is nested under `keys`."""
    if isinstance(element, yaml.MappingNode):
        for key, child in element.value:
            yield from _parse_overrides(path, child, (*keys, str(key.value)), key.start_mark.line + 1)
        return
    if PARAMETERS_KEY not in keys[1:-1]:
        raise StirError(
            f"{path}, line {line}: expected a node's name, indented under it `{PARAMETERS_KEY}:` with two underscores, "
            "and indented under that `name: value`, with a space after the colon"
        )
    key_index = keys.index(PARAMETERS_KEY, 1)
    node_pattern = "/" + "/".join(keys[:key_index]).lstrip("/")
    override = ParameterOverride(".".join(keys[key_index + 1 :]), node_pattern, path, line)
    if isinstance(element, yaml.ScalarNode) and not (element.value or element.style):
        raise StirError(f'{override.location}: {override.name} has no value: set one, or "" for an empty string')
    yield override
