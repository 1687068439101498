"""The workspace's settings: everything in `policies/*.toml`, merged."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import tzlocal
from pydantic import BeforeValidator, ByteSize, Field

from duly.config.base import ConfigModel
from duly.config.durations import Duration, TimeLimit
from duly.config.extensible import Extensible
from duly.config.files import expand, line_at, parse_toml
from duly.config.schedules import Zone
from duly.errors import DefinitionError
from duly.plugins import ExtensionPoint
from duly.secrets import learn_from, places

_DAY = 86_400
Keep = Annotated[TimeLimit | None, BeforeValidator(lambda x: None if x == "forever" else x)]


class Retention(ConfigModel):
    """How long ended runs stay in Redis, and how long in history."""

    keep: Keep = None
    """How long an ended run stays in history, with its report and capsule, by default for ever."""
    archive: bool = True
    """With `false`, ended runs stay in Redis too."""
    after: Duration = 7 * _DAY
    """How long an ended run stays in Redis. One that another run or the inbox needs stays longer."""
    memory: ByteSize = ByteSize(256 * 2**20)
    """Redis's use of memory above which runs leave sooner. So they do above 60% of its `maxmemory`."""
    at_least: Duration = 300
    """How long they stay even then. At 85% of `maxmemory` this shrinks to 5 s."""
    ids: TimeLimit = 30 * _DAY
    """How long an ended run's id or slot stays taken."""


class Settings(Extensible):
    """A plug-in adds settings with a subclass, which its `settings.py` lists in `SETTINGS`."""

    tz: Zone = Field(default_factory=lambda: tzlocal.get_localzone_name() or "UTC")
    """The workspace's time zone, by default the host's."""
    retention: Retention = Field(default_factory=Retention)
    """How long runs are kept."""

    # Tables of tables whose ${NAME}s are expanded only when they are used, so that jobs load
    # while a key is unset. A job's `needs` can name any of their entries.
    expanded_on_use: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def parts(cls) -> Sequence[type[Self]]:
        return _plugins.items

    @classmethod
    def unexpanded(cls) -> list[str]:
        return [table for part in cls.parts() for table in part.expanded_on_use]

    def check_file(self, file: str) -> None:
        """Raise DefinitionError if one file is wrong. `self` holds only that file's settings."""

    def check_merged(self, files: Mapping[str, str]) -> None:
        """Raise it if the merged settings are wrong. `files` has the file that sets each key."""


_plugins = ExtensionPoint[Any]("settings", "SETTINGS", subclass_of=Settings)


def settings_of(texts: Mapping[str, str]) -> Settings:
    """Parse and merge the files of `policies/`, which are given by name."""
    merged: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, text in texts.items():
        written = parse_toml(text, name)
        learn_from(written)  # a tool may read these files, and an error may quote them
        _check_braces(written, name)
        tables = written.items()
        options = {
            key: x if key in Settings.unexpanded() else _expanded(x, name) for key, x in tables
        }
        try:
            own = Settings.parse(options)
        except DefinitionError as error:
            line = line_at(text, error.path)
            raise DefinitionError(f"{name}{f', line {line}' if line else ''}: {error}") from None
        for part in Settings.parts():
            part.check_file(own, name)
        _merge(merged, options, name, sources)
    settings = Settings.parse(merged)
    for part in Settings.parts():
        part.check_merged(settings, sources)
    return settings


def _check_braces(table: dict[str, Any], file: str) -> None:
    for place, text in places.texts(table):
        if found := re.fullmatch(r"\s*(?:Bearer )?\$([A-Za-z_]\w*)\s*", text):
            name = found[1] if found[1].isupper() else "NAME"  # or it may be the secret itself
            raise DefinitionError(
                f"{file}: {place} has ${name}, which would be taken as it is written. "
                f"Did you mean ${{{name}}}?"
            )


def _expanded(value: object, file: str) -> object:
    if isinstance(value, dict):
        return {key: _expanded(inner, file) for key, inner in value.items()}
    if isinstance(value, list):
        return [_expanded(inner, file) for inner in value]
    return expand(value, file) if isinstance(value, str) else value


def _merge(
    into: dict[str, Any],
    options: dict[str, Any],
    file: str,
    sources: dict[str, str],
    path: str = "",
) -> None:
    """Tables of one name add up across files. A value that two files set is an error."""
    for key, value in options.items():
        if isinstance(value, dict) and isinstance(into.setdefault(key, {}), dict):
            sources.setdefault(path + key, file)
            _merge(into[key], value, file, sources, f"{path}{key}.")
        elif sources.setdefault(path + key, file) != file:
            raise DefinitionError(f"{file}: {sources[path + key]} sets {path + key} too. Keep one.")
        else:
            into[key] = value
