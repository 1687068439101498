"""A workspace: the folder that holds a deployment's flows, jobs and data."""

import hashlib
import json
import os
import re
import tomllib
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from dotenv import dotenv_values, load_dotenv

from duly import secrets
from duly.config import identity
from duly.errors import UsageError

# What marks a workspace. Folder names alone would match other projects.
_MARKERS = ("beat/*.toml", "flows/*.py", "workers/__init__.py", ".duly/data")
_from_dotenv: set[str] = set()
REDIS_URL = "DULY_REDIS_URL"
"""The Redis that holds the ledger, by default a private server. `private` asks for that by name."""
HOST = "DULY_HOST"
"""A name shared by workers that see the same files.

By default it is the hostname and a digest of the workspace's path.
"""
LAST_GOOD = ".duly/last-good.json"
FileStamp = tuple[Path, int, int]  # a file, with the time of its last change and its size


def unload_env() -> None:
    """Remove what `.env` added to the environment, in a child process that will read it afresh."""
    while _from_dotenv:
        os.environ.pop(_from_dotenv.pop(), None)


def host_name(workspace: "Workspace | None") -> str:
    """Name a machine's copy of a workspace. Workers that give one name must see the same files."""
    copy = hashlib.sha256(os.fsencode(workspace.root if workspace else "")).hexdigest()[:4]
    return re.sub(r"[^\w.-]", "-", os.environ.get(HOST) or f"{os.uname().nodename}-{copy}")


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def find(cls, start: Path | None = None) -> Self:
        """Return the workspace that holds `start`, by default the current folder."""
        start = (start or Path.cwd()).resolve()
        for folder in (start, *start.parents):
            if cls.is_at(folder):
                return cls(folder)
        raise UsageError(
            f"{start} is not in a duly workspace: neither it nor a folder above it has flows/ or "
            "beat/. Change to your workspace, or make one with `duly init`. For a Celery app, "
            "write `duly -A APP`."
        )

    @staticmethod
    def is_at(folder: Path) -> bool:
        return any(any(folder.glob(sign)) for sign in _MARKERS)

    def load_env(self) -> None:
        """Add the variables in `.env` that the environment does not set already."""
        self.watch_secrets()
        try:
            given = set(os.environ)
            load_dotenv(self.root / ".env", encoding="utf-8-sig")
            _from_dotenv.update(os.environ.keys() - given)
        except UnicodeDecodeError:
            raise UsageError(f"{self.root / '.env'} is not UTF-8. Save it as UTF-8.") from None

    def watch_secrets(self) -> None:
        """Have redaction use the secrets in `.env` and `policies/`, and follow edits to them."""
        secrets.watch(self._refresh_secrets)

    def _refresh_secrets(self) -> None:
        _learn_secrets(self, (*self.stamps("policies/**/*.toml", ".env"), len(os.environ)))

    def reload_env(self) -> None:
        """Apply an edit of `.env` in place, so that other threads never miss a variable."""
        self.load_env()
        values = dotenv_values(self.root / ".env", encoding="utf-8-sig")
        for name in list(_from_dotenv):
            if (value := values.get(name)) is None:
                os.environ.pop(name, None)
                _from_dotenv.discard(name)
            else:
                os.environ[name] = value

    def outside_url(self) -> str | None:
        """Return the URL of the Redis that the user named, or None for the private server."""
        self.load_env()
        url = os.environ.get(REDIS_URL, "").strip()
        return None if url in ("", identity.PRIVATE) else url

    def asks_for_private(self) -> bool:
        return os.environ.get(REDIS_URL, "").strip() == identity.PRIVATE

    def private(self, *parts: str) -> Path:
        """Return a folder under `.duly`, which only its owner can enter."""
        home = self.root / ".duly"
        home.mkdir(mode=0o700, exist_ok=True)
        folder = home.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def last_good(self) -> dict[str, dict[str, str]]:
        """Return the files that snapshot.py last accepted, or nothing if that copy is damaged."""
        with suppress(OSError, ValueError, TypeError, AttributeError):
            saved = json.loads((self.root / LAST_GOOD).read_bytes())
            return {part: dict(texts) for part, texts in saved.items()}
        return {}

    def stamps(self, *patterns: str) -> list[FileStamp]:
        found = []
        for path in (path for pattern in patterns for path in sorted(self.root.glob(pattern))):
            with suppress(OSError):  # it has just been removed
                found.append((path, (status := path.stat()).st_mtime_ns, status.st_size))
        return found

    def files(self, folder: str, pattern: str) -> list[Path]:
        """List a folder's files, without the hidden copies that editors and macOS leave."""
        base = self.root / folder
        return sorted(
            path
            for path in base.rglob(pattern)
            if not any(part.startswith(".") for part in path.relative_to(base).parts)
        )


@lru_cache(maxsize=1)
def _learn_secrets(workspace: Workspace, version: object) -> None:
    """Errors are left to the settings' loader. A broken file's last good secrets stay hidden."""
    texts, edited = list[str](), dict[str, str]()
    with suppress(OSError, ValueError):
        values = dotenv_values(workspace.root / ".env", encoding="utf-8-sig")
        edited = {name: value for name, value in values.items() if value}
    secrets.learn_dotenv(edited)
    # The environment wins over `.env`, and its value for such a name is as secret.
    secrets.learn_dotenv({name: os.environ[name] for name in edited if name in os.environ})
    for path in workspace.files("policies", "*.toml"):
        with suppress(OSError, ValueError):
            texts.append(path.read_text(encoding="utf-8-sig"))
    texts += workspace.last_good().get("policies", {}).values()
    for text in texts:
        with suppress(ValueError, RecursionError):
            secrets.learn_from(table := tomllib.loads(text))
            secrets.learn_from(table, edited)
