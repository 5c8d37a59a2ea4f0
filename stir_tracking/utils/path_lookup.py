"""Case-insensitive path lookup, for datasets that were written on Windows or macOS."""

from fnmatch import fnmatchcase
from pathlib import Path

from stir_tracking.errors import StirError


def glob_ignoring_case(directory: Path, pattern: str) -> list[Path]:
    """Return the entries that match the lowercase glob `pattern`, except hidden files such as macOS's `._NAME`."""
    paths = sorted(directory.glob("*"))
    return [path for path in paths if fnmatchcase(path.name.lower(), pattern) and not path.name.startswith(".")]


def resolve_ignoring_case(directory: Path, relative_path: str) -> Path:
    """Return `directory / relative_path` with the case that it has on disk. Missing components are unchanged."""
    if (directory / relative_path).exists():
        return directory / relative_path
    path = directory
    for name in Path(relative_path).parts:
        matches = []
        if not (path / name).exists():
            matches = [entry for entry in sorted(path.glob("*")) if entry.name.lower() == name.lower()]
        if len(matches) > 1:
            raise StirError(f"{path} contains both {matches[0].name} and {matches[1].name}: keep one")
        path = matches[0] if matches else path / name
    return path
