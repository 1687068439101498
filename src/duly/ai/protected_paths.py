"""The paths that a model's file tools may not read or write, in duly's agent or in Claude Code."""

import sys
from collections.abc import Iterator
from pathlib import Path

SECRET_NAMES = (".env", ".env.*", ".git", ".duly")
_DEFINITIONS = ("beat", "flows", "policies", "workers")


def secrets(workspace: Path) -> list[Path]:
    """Return where the workspace's secrets really are, since any of them may be a link."""
    return [path.resolve() for name in SECRET_NAMES for path in workspace.glob(name)]


def definitions(workspace: Path) -> Iterator[Path]:
    """Yield what workers load. By writing there a model could lift its own limits."""
    if sys.prefix != sys.base_prefix:
        yield Path(sys.prefix).resolve()
    for folder in (workspace / name for name in _DEFINITIONS):
        yield folder.resolve()
        yield from (path.resolve() for path in folder.rglob("*") if path.is_symlink())


def is_within(path: Path, parent: Path) -> bool:
    """Compare in lower case, since to macOS .ENV is the same file."""
    return Path(str(path).lower()).is_relative_to(str(parent).lower())
