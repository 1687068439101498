"""The workspace's settings: everything in `policies/*.toml`, merged."""

import re
from typing import Annotated, Any

import tzlocal
from pydantic import Field

from duly.errors import DefinitionError, suggest
from duly.policies.base import Policy
from duly.policies.channels import DeliverySettings
from duly.policies.durations import TimeLimit
from duly.policies.files import expand, line_at, parse_toml, read_text
from duly.policies.hooks import HookSettings
from duly.policies.jobs import FAILURE_POLICIES, FailurePolicy
from duly.policies.models import READ_ON_USE, ModelSettings
from duly.policies.retention import RetentionSettings
from duly.policies.schedules import Zone
from duly.policies.telemetry import TelemetrySettings
from duly.secrets import learn_from
from duly.secrets import places as secret_places
from duly.workspace import Workspace


class Watchdog(Policy):
    late_after: TimeLimit = 300
    ping: Annotated[str, Field(pattern=r"^https?://")] | None = None
    every: TimeLimit = 60


class Settings(DeliverySettings, TelemetrySettings, RetentionSettings, HookSettings, ModelSettings):
    tz: Zone = Field(default_factory=lambda: tzlocal.get_localzone_name() or "UTC")
    stagger: bool = False
    on_failure: dict[str, FailurePolicy] = {}
    watchdog: Watchdog = Field(default_factory=Watchdog)

    def failure_policy(self, name: str) -> FailurePolicy:
        if name not in (known := {*self.on_failure, *FAILURE_POLICIES}):
            raise DefinitionError(f"on_failure = {name!r} names no policy.{suggest(name, known)}")
        return self.on_failure.get(name) or FailurePolicy(**FAILURE_POLICIES[name])


def read_settings(workspace: Workspace) -> Settings:
    workspace.load_env()
    return settings_of(policy_texts(workspace))


def policy_texts(workspace: Workspace) -> dict[str, str]:
    paths = {str(x.relative_to(workspace.root)): x for x in workspace.files("policies", "*.toml")}
    return {name: read_text(path, name) for name, path in paths.items()}


def settings_of(texts: dict[str, str]) -> Settings:
    merged: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for name, text in texts.items():
        written = parse_toml(text, name)
        learn_from(written)  # a tool may read these files, and an error may quote them
        _check_braces(written, name)
        tables = written.items()
        options = {key: x if key in READ_ON_USE else _expanded(x, name) for key, x in tables}
        try:
            own = Settings.parse(options)
        except DefinitionError as error:
            line = line_at(text, error.path)
            raise DefinitionError(f"{name}{f', line {line}' if line else ''}: {error}") from None
        own.check_channels(name)
        _merge(merged, options, name, sources)
    settings = Settings.model_validate(merged)
    settings.check_alerts(sources.get("alerts", ""))
    return settings


def _check_braces(table: dict[str, Any], file: str) -> None:
    for place, text in secret_places.texts(table):
        if found := re.fullmatch(r"\s*(?:Bearer )?\$([A-Za-z_]\w*)\s*", text):
            name = found[1] if found[1].isupper() else "NAME"  # or it may be the secret itself
            raise DefinitionError(
                f"{file}: {place} has ${name}, which would be taken as it is written. "
                f"Did you mean ${{{name}}}?"
            )


def _expanded(value: Any, file: str) -> Any:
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
