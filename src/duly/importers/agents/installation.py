"""A runner's own folder. Its settings hold what its jobs leave out, such as the model and the zone."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from duly.config.files import read_text
from duly.errors import UsageError
from duly.importers.agents import stores


@dataclass
class Installation:
    home: Path
    tz: str  # of its host
    tz_is_given: bool  # by the user, and not just this host's
    config: Any = None
    notes: list[str] = field(default_factory=list)  # that apply to all of its jobs

    def read_config(self, name: str) -> None:
        if not os.path.isfile(path := self.home / name):
            return
        try:
            text = read_text(path, str(path))
            self.config = yaml.safe_load(text) if path.suffix == ".yaml" else stores.parse(text)
        except (UsageError, ValueError, RecursionError, yaml.YAMLError):
            # The parser's message would quote a line, which may hold a key.
            self.notes.append(f"{path} cannot be read, so its model and zone are not used.")

    def setting(self, *keys: str) -> Any:
        value = self.config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def text(self, *keys: str) -> str | None:
        return value.strip() or None if isinstance(value := self.setting(*keys), str) else None


def home_of(store: Path | None, variable: str, default: str) -> Path:
    """Return the folder above the store's `cron` or `state`, or else this user's own."""
    if store and store.parent.name in ("cron", "state"):
        return store.parent.parent
    return Path(os.path.expanduser(os.environ.get(variable) or default)).absolute()


def in_workspace(*candidates: str | Path | None) -> dict[str, object]:
    """Return the options by which a prompt finds its old files and skills, if they are here."""
    paths = (Path(os.path.expanduser(x)) for x in candidates if x)
    if not (folder := next((x for x in paths if x.is_absolute() and os.path.isdir(x)), None)):
        return {}
    skills = folder / "skills"
    return {"cwd": str(folder), "skills": [str(skills)] if any(skills.glob("*/SKILL.md")) else None}
