"""A runner's own folder. Its settings hold what its jobs leave out, such as the model and the zone."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values
from pydantic.alias_generators import to_snake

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
            self.notes.append(
                f"{path} cannot be read, so its model, zone and limits on tools are not used."
            )

    def setting(self, *keys: str) -> Any:
        return within(self.config, *keys)

    def text(self, *keys: str) -> str | None:
        return value.strip() or None if isinstance(value := self.setting(*keys), str) else None

    def count(self, *keys: str) -> int | None:
        return value if type(value := self.setting(*keys)) is int and value > 0 else None

    @cached_property
    def variables(self) -> dict[str, str | None]:
        with suppress(OSError, ValueError):
            if os.path.isfile(path := self.home / ".env"):
                return dotenv_values(path, encoding="utf-8-sig")
        return {}


def within(value: object, *keys: str) -> Any:
    """Look into nested tables of any shape. A key in camelCase may also be in snake_case."""
    for key in keys:
        value = value.get(key, value.get(to_snake(key))) if isinstance(value, dict) else None
    return value


def words(value: object) -> list[str]:
    items = value if isinstance(value, list) else [value] if isinstance(value, str) else []
    return [str(item) for item in items]


def home_of(store: Path | None, variable: str, default: str) -> Path:
    """Return the folder above the store's `cron` or `state`, or else this user's own."""
    if store and store.parent.name in ("cron", "state"):
        return store.parent.parent
    return Path(os.path.expanduser(os.environ.get(variable) or default)).absolute()


def skills_in(folder: Path) -> dict[str, str]:
    """Return the folder of each skill, by name. They may be sorted into folders by category."""
    files = (x for depth in (3, 2, 1) for x in sorted(folder.glob("*/" * depth + "SKILL.md")))
    shown = (x for x in files if "/." not in f"/{x.relative_to(folder)}")  # not an archive
    return {file.parent.name: str(file.parent) for file in shown}


def in_workspace(*candidates: str | Path | None, shared: Path | None = None) -> dict[str, object]:
    """Return the options by which a prompt finds its old files and skills, if they are here.

    `shared` holds the skills that all workspaces have.
    """
    paths = (Path(os.path.expanduser(x)) for x in candidates if x)
    folder = next((x for x in paths if x.is_absolute() and os.path.isdir(x)), None)
    homes = [folder / "skills", folder / ".agents/skills"] if folder else []
    found = [str(x) for x in [*homes, shared] if x and skills_in(x)]
    return {"cwd": folder and str(folder), "skills": found or None}
