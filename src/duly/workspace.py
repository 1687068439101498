"""A workspace: the folder that holds a deployment's flows, jobs and data."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from dotenv import dotenv_values, load_dotenv

from duly import identity, secrets
from duly.errors import UsageError

# Common folder names alone would claim other projects, so each needs a file of its kind.
_SIGNS = ("beat/*.toml", "flows/*.py", "workers/__init__.py", ".duly/data")
_from_dotenv: set[str] = set()
LAST_GOOD = "last-good.json"  # under .duly: what the files last said without a fault


def environment_as_given() -> dict[str, str]:
    """Return the environment without what `.env` added, for a process that reads that itself."""
    return {name: value for name, value in os.environ.items() if name not in _from_dotenv}


def host_name(workspace: "Workspace | None") -> str:
    """Name a machine's copy of a workspace. Workers that give one name must see the same files."""
    copy = hashlib.sha256(os.fsencode(workspace.root if workspace else "")).hexdigest()[:4]
    return re.sub(r"[^\w.-]", "-", os.environ.get("DULY_HOST") or f"{os.uname().nodename}-{copy}")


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
            "beat/. Change to your workspace, or make one with `duly init`."
        )

    @staticmethod
    def is_at(folder: Path) -> bool:
        return any(any(folder.glob(sign)) for sign in _SIGNS)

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
        """Hide what `.env` and `policies/` hold, as they are whenever text is shown."""
        secrets.watch(self._look_for_secrets)

    def _look_for_secrets(self) -> None:
        _learn_secrets(self, (*self.stamps("policies/**/*.toml", ".env"), len(os.environ)))

    def reload_env(self) -> None:
        """Take up an edit of `.env`. Other threads never see a variable gone that has stayed."""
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
        url = os.environ.get("DULY_REDIS_URL", "").strip()
        return None if url in ("", identity.PRIVATE) else url

    def asks_for_private(self) -> bool:
        return os.environ.get("DULY_REDIS_URL", "").strip() == identity.PRIVATE

    def private(self, *parts: str) -> Path:
        """Return a folder under `.duly`, which only its owner can enter."""
        home = self.root / ".duly"
        home.mkdir(mode=0o700, exist_ok=True)
        folder = home.joinpath(*parts)
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def stamps(self, *patterns: str) -> list[tuple[Path, int, int]]:
        """Return something that is different whenever the matching files are."""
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
    """A file's fault is for its reader to report. Its secrets are then those that it last had."""
    import tomllib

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
    with suppress(OSError, ValueError, KeyError):
        texts += json.loads((workspace.root / ".duly" / LAST_GOOD).read_bytes())[
            "policies"
        ].values()
    for text in texts:
        with suppress(ValueError, RecursionError):
            secrets.learn_from(table := tomllib.loads(text))
            secrets.learn_from(table, edited)
