"""Reads the TOML files under `beat/` and `policies/`."""

import tomllib
from pathlib import Path
from typing import Any

import tzlocal
from pydantic import Field

from duly.errors import DefinitionError
from duly.policies.base import Policy
from duly.policies.schedules import Zone
from duly.workspace import Workspace


class Settings(Policy):
    """Everything in `policies/`, merged."""

    tz: Zone = Field(default_factory=lambda: tzlocal.get_localzone_name() or "UTC")


def read_toml(path: Path, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise DefinitionError(f"{name} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise DefinitionError(f"{name} is not valid TOML: {error}.") from None
    except OSError as error:
        raise DefinitionError(f"{name} cannot be read: {error.strerror}.") from None


def read_settings(workspace: Workspace) -> Settings:
    merged: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for path in workspace.files("policies", "*.toml"):
        name = str(path.relative_to(workspace.root))
        options = read_toml(path, name)
        Settings.parse(options, name)
        for option in options:
            if sources.setdefault(option, name) != name:
                raise DefinitionError(f"{name}: {sources[option]} sets {option!r} too. Keep one.")
        merged |= options
    return Settings.model_validate(merged)
