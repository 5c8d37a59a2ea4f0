"""Parses user-supplied text, JSON and YAML in bounded memory and time, and escapes CSV cells."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from stir_tracking.errors import StirError

MAX_DEPTH = 32
MAX_YAML_VALUES = 100_000
MAX_YAML_SCALAR_LENGTH = 10_000  # parsing a base-60 YAML number takes quadratic time
_WRONG_FILE_HINT = "check that it is the intended file"
_FORMULA = re.compile(r"'*\s*[-=+@]")  # a spreadsheet evaluates these, unless an apostrophe precedes them


class _OpenCvYamlLoader(yaml.SafeLoader):
    """Also reads OpenCV's tagged matrices."""


yaml.add_constructor("tag:yaml.org,2002:opencv-matrix", _OpenCvYamlLoader.construct_yaml_map, _OpenCvYamlLoader)


def read_text(path: Path, max_bytes: int) -> str:
    size_error = StirError(f"{path} is larger than the limit of {max_bytes >> 20} MiB: {_WRONG_FILE_HINT}")
    try:
        if path.stat().st_size > max_bytes:
            raise size_error
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_bytes + 1)  # a pipe or a device reports no size
    except OSError as error:
        raise StirError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise StirError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if len(text) > max_bytes:
        raise size_error
    return text


def escape_cell(name: str) -> str:
    """Escape `name` so that a spreadsheet does not evaluate it as a formula. `unescape_cell` is the inverse."""
    return f"'{name}" if _FORMULA.match(name) and not re.fullmatch(r"-\d+", name) else name


def unescape_cell(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def read_json(path: Path, max_bytes: int = 256 << 20) -> Any:
    return parse_json(read_text(path, max_bytes), str(path))


def parse_json(text: str, source_name: str) -> Any:
    """Reject conflicting duplicate keys and excessive nesting. `source_name` prefixes error messages."""

    def build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(last_values := dict(pairs)) < len(pairs):
            for key, value in pairs:
                if value is not last_values[key] and value != last_values[key]:
                    raise StirError(f"{source_name} defines {key[:60]!r} twice, with different values: remove one")
        return last_values

    try:
        content = json.loads(text, object_pairs_hook=build_object)
    except StirError:
        raise
    except RecursionError:
        raise _make_depth_error(source_name) from None
    except ValueError as error:
        raise StirError(f"{source_name} is not valid JSON: {error}") from None
    level = [[content]]
    for _ in range(MAX_DEPTH + 1):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for items in children for item in items if type(item) in (list, dict)]
    if level:
        raise _make_depth_error(source_name)
    return content


def read_yaml(path: Path, max_bytes: int = 1 << 20) -> Any:
    return parse_yaml(read_text(path, max_bytes), str(path))


def parse_yaml(text: str, source_name: str) -> Any:
    text = text.replace("%YAML:", "#", 1)  # OpenCV's first line is not valid YAML
    try:
        _check_expansion(text, source_name)
        return yaml.load(text, _OpenCvYamlLoader)
    except StirError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, OverflowError, RecursionError) as error:
        raise StirError(f"{source_name} is not valid YAML: {' '.join(str(error).split())[:300]}") from None


def _check_expansion(text: str, source_name: str) -> None:
    """Limit the value count that `text` would have with every alias expanded, without expanding any."""
    value_count = 0
    anchor_sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _OpenCvYamlLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = MAX_YAML_VALUES  # an alias within its own anchor expands without end
            value_count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        elif isinstance(event, yaml.AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_YAML_SCALAR_LENGTH and (event.tag or not event.style):
                raise StirError(
                    f"{source_name} has a value of over {MAX_YAML_SCALAR_LENGTH} characters: {_WRONG_FILE_HINT}"
                )
            anchor_sizes[event.anchor] = 1 + len(event.value) // 100
            value_count += anchor_sizes[event.anchor]
        if len(open_collections) > MAX_DEPTH:
            raise _make_depth_error(source_name)
        if value_count > MAX_YAML_VALUES:
            raise StirError(
                f"{source_name} contains more than {MAX_YAML_VALUES} values, counting its aliases: {_WRONG_FILE_HINT}"
            )


def _make_depth_error(source_name: str) -> StirError:
    return StirError(f"{source_name} is nested more than {MAX_DEPTH} levels deep: {_WRONG_FILE_HINT}")
