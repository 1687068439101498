"""Hooks, and the options of the jobs that take their events."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from duly.config.base import ConfigModel
from duly.config.durations import TimeLimit
from duly.config.needs import unset
from duly.config.settings import Settings
from duly.errors import DefinitionError, suggest
from duly.jobs.policy import JobPolicy

HEADER = "header:"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
Scalar = str | bool | int | float


def _field_path(text: str) -> str:
    parts = PLACEHOLDER.findall(text) or [text]
    if re.search("[{}]", PLACEHOLDER.sub("", text)) or not all(
        re.fullmatch(rf"{HEADER}[\w-]+|(?!\$\.|/|{HEADER})[^.]+(\.[^.]+)*", x) for x in parts
    ):
        raise ValueError(
            'name a field as "build.id", a header as "header:X-Id", or join some as "{repo}-{id}"'
        )
    return text


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _dotted_keys(table: object) -> object:
    """Flatten a table again, since TOML reads the dots of a bare key as nesting."""

    def leaves(inner: dict[str, object], prefix: str) -> Iterator[tuple[str, object]]:
        for key, value in inner.items():
            if isinstance(value, dict) and value:
                yield from leaves(value, f"{prefix}{key}.")
            else:
                yield prefix + key, value

    return dict(leaves(table, "")) if isinstance(table, dict) else table


FieldPath = Annotated[str, AfterValidator(_field_path)]
HookName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
Texts = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
Choices = Annotated[list[Scalar], BeforeValidator(_as_list), Field(min_length=1)]
_CONTRACT_OPTIONS = ("id", "type", "time", "key", "types", "filter", "payload", "fields", "emit")
_OPENCLAW_OPTIONS = ("agents", "destinations", "models", "session_keys")


class Hook(ConfigModel):
    auth: Literal["bearer", "github", "slack", "stripe", "standard"] = "bearer"
    """How senders prove who they are."""
    secret: Texts
    """A secret, or several while it rotates."""
    shadow: bool = False
    """Records events and delivers nothing, until `duly cutover`."""
    keep: Annotated[TimeLimit, Field(ge=1)] | None = None
    """How long an event is remembered, by default 30 days."""

    id: FieldPath | None = None
    """Where an event's id is: a field's path, or `header:NAME`."""
    type: FieldPath | None = None
    """Where its type is."""
    time: FieldPath | None = None
    """Where its time is."""
    key: FieldPath | None = None
    """Where the key is that groups events."""
    types: Texts | None = None
    """The types to accept."""
    filter: Annotated[dict[FieldPath, Choices], BeforeValidator(_dotted_keys)] = {}
    """The values that fields must have."""
    payload: str | dict[str, Any] | None = Field(None, alias="schema")
    """A pydantic model or JSON Schema for payloads."""
    fields: Annotated[list[FieldPath] | dict[str, FieldPath], Field(min_length=1)] | None = None
    """The fields that go on to jobs."""
    emit: Annotated[str, Field(min_length=1)] | None = None
    """A name under which events also wake `wait_for`."""

    protocol: Literal["duly", "openclaw"] = "duly"
    """The shape of its requests."""
    agents: dict[str, str] = {}
    """Maps OpenClaw's `agentId` to jobs."""
    destinations: dict[str, str] = {}
    """Maps OpenClaw's `CHANNEL:TO` to channels."""
    models: dict[str, str] = {}
    """Maps OpenClaw's `model` to tiers or models."""
    session_keys: bool = False
    """Runs that share a `sessionKey` go in order."""

    @model_validator(mode="after")
    def _hook_options_agree(self) -> Self:
        openclaw = self.protocol == "openclaw"
        for name in self.model_fields_set & set(
            _CONTRACT_OPTIONS if openclaw else _OPENCLAW_OPTIONS
        ):
            option = Hook.model_fields[name].alias or name
            raise ValueError(f'`{option}` is {"not " * openclaw}for protocol = "openclaw"')
        if openclaw and (self.auth != "bearer" or not self.agents):
            raise ValueError(
                'OpenClaw\'s senders need auth = "bearer" and agents = { main = "JOB" }'
            )
        if self.types and not self.type and self.auth == "bearer":
            raise ValueError("`types` needs `type`, to say where an event's type is")
        if isinstance(self.fields, list) and any("{" in x or HEADER in x for x in self.fields):
            raise ValueError('name such fields in a table, as fields = { kind = "header:X-Kind" }')
        if self.emit and "{" in self.emit:
            _field_path(self.emit)
        return self

    def lacks(self) -> list[str]:
        """Return the unset variables that keep it off. One secret of several is enough."""
        return unset(self.secret) if all(map(unset, self.secret)) else []


class EventOptions(JobPolicy):
    trigger_keys = {"on": "On each event of the hook {}"}

    on: HookName | None = None
    """A hook whose events start it."""
    ordered: bool = False
    """Runs one event at a time for each key."""
    debounce: TimeLimit | None = None
    """Runs each key's latest event after this much quiet."""
    batch: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Gathers up to this many events into one run."""
    max_wait: TimeLimit | None = None
    """The longest that `debounce` or `batch` gathers. By default ten debounces, or one minute."""
    backlog: PositiveInt = 10_000
    """The most unfinished runs before its hook answers 429."""

    polls: HookName | None = None
    """The hook whose events its `hydrate` lists."""
    reconcile: HookName | None = None
    """The hook whose events its work lists."""
    missing: Literal["act", "notify", "review"] = "notify"
    """What `reconcile` does with an event that never came."""

    @model_validator(mode="after")
    def _event_options_agree(self) -> Self:
        given = self.model_fields_set
        if len(roles := [x for x in ("on", "polls", "reconcile") if getattr(self, x)]) > 1:
            raise ValueError(f"it has both `{roles[0]}` and `{roles[1]}`. Make them two jobs")
        if not self.on and (stray := given & {"ordered", "debounce", "batch", "backlog"}):
            raise ValueError(f"`{min(stray)}` is for a job with `on`")
        if self.on and (self.is_scheduled or self.after):
            raise ValueError("it has both `on` and another trigger. Make them two jobs")
        if self.on and self.stdin is not None:
            raise ValueError("`stdin` would hide the event's payload. Remove it")
        if self.debounce and self.batch:
            raise ValueError("it has both `debounce` and `batch`. Keep one")
        if self.max_wait and not (self.debounce or self.batch):
            raise ValueError("`max_wait` bounds a `debounce` or a `batch`, so give one of them")
        if "missing" in given and not self.reconcile:
            raise ValueError("`missing` is for a job with `reconcile`")
        if self.polls and not self.hydrate:
            raise ValueError("`polls` needs a `hydrate` command that prints the events as JSON")
        return self


class HookSettings(Settings):
    expanded_on_use = ("hooks",)

    hooks: dict[HookName, Hook] = {}
    """Webhooks that duly receives."""

    def hook(self, name: str, option: str | None = None) -> Hook:
        if name not in self.hooks:
            hint = suggest(name, self.hooks) or f" Add [hooks.{name}] to a file in policies/."
            raise DefinitionError(f"No hook is named {name!r}.{hint}", option=option)
        return self.hooks[name]


SETTINGS, JOB_OPTIONS = [HookSettings], [EventOptions]
