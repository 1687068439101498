"""Hooks, and the options of the jobs that take their events."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from duly.errors import DefinitionError, suggest
from duly.policies.base import Policy
from duly.policies.durations import TimeLimit
from duly.policies.needs import unset

HEADER = "header:"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
Scalar = str | bool | int | float


def _place(text: str) -> str:
    parts = PLACEHOLDER.findall(text) or [text]
    if re.search("[{}]", PLACEHOLDER.sub("", text)) or not all(
        re.fullmatch(rf"{HEADER}[\w-]+|(?!\$\.|/|{HEADER})[^.]+(\.[^.]+)*", x) for x in parts
    ):
        raise ValueError(
            'name a field as "build.id", a header as "header:X-Id", or join some as "{repo}-{id}"'
        )
    return text


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _flat(table: Any) -> Any:
    """TOML reads the dots of a bare key as nesting."""

    def leaves(inner: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in inner.items():
            nested = isinstance(value, dict) and value
            yield from leaves(value, f"{prefix}{key}.") if nested else [(prefix + key, value)]

    return dict(leaves(table, "")) if isinstance(table, dict) else table


Place = Annotated[str, AfterValidator(_place)]
HookName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
Texts = Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)]
Choices = Annotated[list[Scalar], BeforeValidator(_listed), Field(min_length=1)]
_OF_CONTRACT = ("id", "type", "time", "key", "types", "filter", "payload", "fields", "emit")
_OF_OPENCLAW = ("agents", "destinations", "models", "session_keys")


class Hook(Policy):
    auth: Literal["bearer", "github", "standard"] = "bearer"
    secret: Texts  # any one of them is accepted, which is how a secret rotates
    shadow: bool = False
    keep: Annotated[TimeLimit, Field(ge=1)] | None = None

    id: Place | None = None
    type: Place | None = None
    time: Place | None = None
    key: Place | None = None
    types: Texts | None = None
    filter: Annotated[dict[Place, Choices], BeforeValidator(_flat)] = {}
    payload: str | dict[str, Any] | None = Field(None, alias="schema")
    fields: Annotated[list[Place] | dict[str, Place], Field(min_length=1)] | None = None
    emit: Annotated[str, Field(min_length=1)] | None = None

    protocol: Literal["duly", "openclaw"] = "duly"
    agents: dict[str, str] = {}  # OpenClaw's agentId -> a job
    destinations: dict[str, str] = {}  # its "CHANNEL:TO" -> a channel
    models: dict[str, str] = {}  # its model -> a tier, or provider/model
    session_keys: bool = False

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        theirs = self.protocol == "openclaw"
        for name in self.model_fields_set & set(_OF_CONTRACT if theirs else _OF_OPENCLAW):
            option = Hook.model_fields[name].alias or name
            raise ValueError(f'`{option}` is {"not " * theirs}for protocol = "openclaw"')
        if theirs and (self.auth != "bearer" or not self.agents):
            raise ValueError(
                'OpenClaw\'s senders need auth = "bearer" and agents = { main = "JOB" }'
            )
        if self.types and not self.type and self.auth == "bearer":
            raise ValueError("`types` needs `type`, to say where an event's type is")
        if isinstance(self.fields, list) and any("{" in x or HEADER in x for x in self.fields):
            raise ValueError('name such fields in a table, as fields = { kind = "header:X-Kind" }')
        if self.emit and "{" in self.emit:
            _place(self.emit)
        return self

    def lacks(self) -> list[str]:
        """Return the unset variables that keep it off. One secret of several is enough."""
        return unset(self.secret) if all(map(unset, self.secret)) else []


class EventOptions(Policy):
    on: HookName | None = None
    ordered: bool = False  # one run at a time for each key, in order of arrival
    debounce: TimeLimit | None = None
    batch: Annotated[int, Field(ge=1, le=1000)] | None = None
    max_wait: TimeLimit | None = None
    backlog: PositiveInt = 10_000  # runs that have not ended

    polls: HookName | None = None  # its `hydrate` lists that hook's events
    reconcile: HookName | None = None  # its work lists them
    missing: Literal["act", "notify", "review"] = "notify"

    @model_validator(mode="after")
    def _one_role(self) -> Self:
        given = self.model_fields_set
        if len(roles := [x for x in ("on", "polls", "reconcile") if getattr(self, x)]) > 1:
            raise ValueError(f"it has both `{roles[0]}` and `{roles[1]}`. Make them two jobs")
        if not self.on and (stray := given & {"ordered", "debounce", "batch", "backlog"}):
            raise ValueError(f"`{min(stray)}` is for a job with `on`")
        if self.on and any(getattr(self, x, None) for x in ("cron", "every", "at", "after")):
            raise ValueError("it has both `on` and another trigger. Make them two jobs")
        if self.on and getattr(self, "stdin", None) is not None:
            raise ValueError("`stdin` would hide the event's payload. Remove it")
        if self.debounce and self.batch:
            raise ValueError("it has both `debounce` and `batch`. Keep one")
        if self.max_wait and not (self.debounce or self.batch):
            raise ValueError("`max_wait` bounds a `debounce` or a `batch`, so give one of them")
        if "missing" in given and not self.reconcile:
            raise ValueError("`missing` is for a job with `reconcile`")
        if self.polls and not getattr(self, "hydrate", None):
            raise ValueError("`polls` needs a `hydrate` command that prints the events as JSON")
        return self


class HookSettings(Policy):
    hooks: dict[HookName, Hook] = {}

    def hook(self, name: str, option: str | None = None) -> Hook:
        if name not in self.hooks:
            hint = suggest(name, self.hooks) or f" Add [hooks.{name}] to a file in policies/."
            error = DefinitionError(f"No hook is named {name!r}.{hint}")
            error.option = option
            raise error
        return self.hooks[name]

    def check_hook(self, job: EventOptions) -> None:
        for option in ("on", "polls", "reconcile"):
            if name := getattr(job, option):
                self.hook(name, option)
