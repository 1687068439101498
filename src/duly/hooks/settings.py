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
    """How a request proves that it has the secret. A signed time may be 5 minutes off. GitHub signs
    no header, so for a job that must not repeat, take the `id` from the body."""
    secret: Texts
    """One secret, or a list while you rotate it. Any one that is set is accepted."""
    shadow: bool = False
    """Records events and delivers nothing, until `duly cutover`. It takes no event from the polling
    job. A job runs only if it is `harmless` or is a prompt that can only read."""
    keep: Annotated[TimeLimit, Field(ge=1)] | None = None
    """How long an event is remembered, by default 30 days. That counts from when it was last sent
    or listed."""

    id: FieldPath | None = None
    """Where an event's id is: a field's path, or `header:NAME`. Text with either in braces joins
    several. By default it is where the kind of `auth` has it, or else the field `id`. With none,
    every request is a new event."""
    type: FieldPath | None = None
    """Where its type is. By default it is where the kind of `auth` has it."""
    time: FieldPath | None = None
    """Where its time is, as ISO 8601 or as seconds or milliseconds since 1970."""
    key: FieldPath | None = None
    """Where the key is by which `ordered` and `debounce` divide events."""
    types: Texts | None = None
    """The types to take. GitHub's `ping` starts nothing unless it is listed."""
    filter: Annotated[dict[FieldPath, Choices], BeforeValidator(_dotted_keys)] = {}
    """The exact values that fields must have. Another event is logged with the reason and no
    payload, and leaves its id free."""
    payload: str | dict[str, Any] | None = Field(None, alias="schema")
    """A pydantic model or JSON Schema for payloads. Write `module:Name`, a `.json` file or a table.
    JSON Schema needs the extra `jsonschema`. Only the fields that it declares go on, unless it
    allows others outright."""
    fields: Annotated[list[FieldPath] | dict[str, FieldPath], Field(min_length=1)] | None = None
    """The fields that go on to jobs. Write a list of paths, or a table of new names and their
    paths. It overrides the schema's choice."""
    emit: Annotated[str, Field(min_length=1)] | None = None
    """Also wake `wait_for` under this name, as in "paid:{order.id}". A payload over 1 MiB is then
    refused."""

    protocol: Literal["duly", "openclaw"] = "duly"
    """With "openclaw", it takes the requests of OpenClaw's `/hooks/agent`. `thinking` replaces the
    job's, `timeoutSeconds` can only lower its `timeout`, and every request starts at once, whatever
    its `wakeMode`."""
    agents: dict[str, str] = {}
    """The allowed values of OpenClaw's `agentId`, each with its job. The default id is "main"."""
    destinations: dict[str, str] = {}
    """The allowed values of its "CHANNEL:TO", each with the channel that replaces `deliver`."""
    models: dict[str, str] = {}
    """The allowed values of its `model`, each with a tier or a provider/model."""
    session_keys: bool = False
    """Allows OpenClaw's `sessionKey`, and runs that share one go in order."""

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
    """The hook whose events start it. Its runs go side by side, and `overlap` does not apply."""
    ordered: bool = False
    """One run at a time for each key, in order of arrival. The next starts once the last one's work
    has ended, in any way."""
    debounce: TimeLimit | None = None
    """Runs each key's latest event after this much quiet. The hook's `time` decides which is
    latest."""
    batch: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Gathers up to this many events into one run. A batch also ends at about 8 MiB. With
    `ordered`, each key has its own."""
    max_wait: TimeLimit | None = None
    """The longest that `debounce` or `batch` gathers. By default ten debounces, or one minute."""
    backlog: PositiveInt = 10_000
    """The most runs that may be unfinished. Further events get 429."""

    polls: HookName | None = None
    """The hook whose events its `hydrate` lists. Its work gets only those that nothing else has
    taken, and gives them back if it fails."""
    reconcile: HookName | None = None
    """The hook whose events its work lists. It prints a JSON array, or one object a line. A line
    may be a bare id, which a job gets as `{"id": ...}`. It rests while the hook is in shadow."""
    missing: Literal["act", "notify", "review"] = "notify"
    """What `reconcile` does with an event that never came. It starts it, names it once in an alert,
    or asks in the inbox."""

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
    """The webhooks that are taken, each at `POST /hooks/NAME`."""

    def hook(self, name: str, option: str | None = None) -> Hook:
        if name not in self.hooks:
            hint = suggest(name, self.hooks) or f" Add [hooks.{name}] to a file in policies/."
            raise DefinitionError(f"No hook is named {name!r}.{hint}", option=option)
        return self.hooks[name]


SETTINGS, JOB_OPTIONS = [HookSettings], [EventOptions]
