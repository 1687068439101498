"""The tools `read`, `write` and `edit`, which reach only into the job's folder."""

import os
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from duly import atomic
from duly.ai import protected_paths
from duly.secrets import redact

_PAGE = 50_000  # characters


@dataclass
class FileTools:
    """The docstrings of the public methods are sent to the model."""

    folder: Path
    workspace: Path

    def read(self, path: str, offset: int = 0) -> str:
        """Read a text file from `offset` characters on, or list a folder. Paths are relative."""
        target = self._inside(path)
        if target.is_dir():
            return "\n".join(sorted(x.name + "/" * x.is_dir() for x in target.iterdir()))
        if not target.is_file():  # opening a pipe would never return
            raise FileNotFoundError(f"there is no file {path}")
        if protected_paths.is_within(target, (self.workspace / "policies").resolve()):
            text = target.read_text(encoding="utf-8", errors="replace")
            if redact(text) != text:
                raise PermissionError(f"{path} holds a secret, and is closed to tools")
        with target.open(encoding="utf-8", errors="backslashreplace", newline="") as file:
            for skipped in range(0, offset, _PAGE):
                if not file.read(min(_PAGE, offset - skipped)):
                    break
            text = file.read(_PAGE)
            return text + f"\n[more from offset {offset + _PAGE}]" * bool(file.read(1))

    def write(self, path: str, text: str) -> str:
        """Create a text file, or replace all that it holds."""
        target = self._writable(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        atomic.write(target, text.encode())
        return f"Wrote {path}."

    def edit(self, path: str, old: str, new: str) -> str:
        """Replace `old`, which must occur exactly once in a text file, with `new`."""
        if not (target := self._writable(path)).is_file():
            raise FileNotFoundError(f"there is no file {path}")
        text = target.read_bytes().decode()
        if (count := text.count(old)) != 1:
            raise ValueError(f"`old` occurs {count} times in {path}, and must occur once")
        return self.write(path, text.replace(old, new))

    def _inside(self, path: str) -> Path:
        target = (self.folder / os.path.expanduser(path)).resolve()  # through any links
        if not target.is_relative_to(self.folder):
            raise PermissionError(f"{path} is outside the job's folder")
        parts = [part.lower() for part in target.relative_to(self.folder).parts]
        named = any(fnmatch(part, name) for part in parts for name in protected_paths.SECRET_NAMES)
        # A job's own folder stays open even if it is inside one of these, as a capsule is in .duly.
        closed = [
            x for x in protected_paths.secrets(self.workspace) if x not in self.folder.parents
        ]
        if named or any(protected_paths.is_within(target, x) for x in closed):
            raise PermissionError(f"{path} may hold secrets, and is closed to tools")
        return target

    def _writable(self, path: str) -> Path:
        target = self._inside(path)
        if any(
            protected_paths.is_within(target, x)
            for x in protected_paths.definitions(self.workspace)
        ):
            raise PermissionError(f"{path} defines the jobs, and tools may not change it")
        return target
