"""Keeps a workspace's data and secrets out of git."""

from pathlib import Path

_IGNORED = (".duly/", ".env", "reports/", "__pycache__/")


def ignore_in_git(folder: Path) -> bool:
    """Add the lines that `.gitignore` lacks. Return whether there were any."""
    ignore = folder / ".gitignore"
    lines = ignore.read_bytes().splitlines(keepends=True) if ignore.exists() else []
    if missing := [name for name in _IGNORED if name.encode() not in map(bytes.strip, lines)]:
        with ignore.open("a", encoding="utf-8") as file:
            file.write("\n" * any(not x.endswith(b"\n") for x in lines) + "\n".join(missing) + "\n")
    return bool(missing)
