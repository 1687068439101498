"""Keeps secrets out of job files, which go into git and the ledger, by putting them in `.env`."""

import os
import re
from itertools import count

from dotenv import dotenv_values

from duly.config.workspace import Workspace
from duly.errors import UsageError
from duly.secrets import looks_secret

_IN_A_COMMAND = re.compile(
    r"""(?ix) (?: \b\w*(?:token|secret|passw(?:or)?d|api_?key)\w* = | \bbearer\s+ )
        ["']?[^\s"'$`]{6,}
      | ://[^/\s:@]*:[^/\s@$]+@ | \bmysql\w*\s.*\s-p[^\s$]"""
)


def seems_to_hold_secret(command: str) -> bool:
    return bool(_IN_A_COMMAND.search(command))


def without_secrets(env: dict[str, str]) -> dict[str, str]:
    """Return the variables that are safe to write in a job file."""
    return {name: value for name, value in env.items() if not looks_secret(name, value)}


class SecretStore:
    def __init__(self, workspace: Workspace) -> None:
        workspace.load_env()
        self._path = workspace.root / ".env"
        self._stored = dotenv_values(self._path, encoding="utf-8-sig")
        self._values = set(self._stored.values())
        self._names: dict[tuple[str, str], str] = {}
        self._numbers: dict[str, count[int]] = {}
        self.added: dict[str, str] = {}

    def add(self, hint: str, value: str) -> str:
        """Give a secret a name in `.env`, and return the ${NAME} to write in its place."""
        # The prefix keeps a job's DULY_REDIS_URL or OPENAI_API_KEY from becoming the workspace's.
        base = "SECRET_" + re.sub(r"[^A-Z0-9]+", "_", hint.upper())
        while (base, value) not in self._names:
            number = next(self._numbers.setdefault(base, count(1)))
            name = f"{base}_{number}" if number > 1 else base
            if name not in self._stored and name not in os.environ:
                self._stored[name] = self.added[name] = value
            self._names.setdefault((base, self._stored.get(name) or ""), name)
        return f"${{{self._names[base, value]}}}"

    def __contains__(self, value: str) -> bool:
        return value in self._values

    def save(self) -> None:
        lines = "".join(f"{name}='{_escaped(value)}'\n" for name, value in self.added.items())
        try:
            self._path.touch(0o600)
            self._path.chmod(0o600)
            with self._path.open("a", encoding="utf-8") as file:
                file.write("\n" * bool(file.tell()) + lines)
        except OSError as error:
            raise UsageError(f"{self._path} cannot be written: {error.strerror}.") from None


def _escaped(value: str) -> str:
    # dotenv expands ${NAME} even in single quotes. A nameless variable's default gives a plain $.
    return re.sub(r"([\\'])", r"\\\1", value).replace("${", "${:-$}{")
