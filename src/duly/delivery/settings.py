"""Where messages go: the channels in `policies/`, and a job's options for delivering to them."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Self, Union

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from duly.config.base import ConfigModel, explain
from duly.config.durations import TimeLimit, seconds
from duly.config.files import expand
from duly.config.needs import unset
from duly.config.settings import Settings
from duly.delivery.extensions import Channel, channel_kinds
from duly.delivery.quiet import Quiet, TimeOfDay
from duly.errors import DefinitionError, PluginError, suggest
from duly.jobs.policy import JobPolicy
from duly.secrets import learn, places

APPROVAL_TIMEOUT = 3 * 86_400.0
NO_ALERT_CHANNEL = (
    "No channel gets alerts, so a job that stops shows only in the inbox and `duly status`."
)
ADD_ALERT_CHANNEL = "Give a channel `own = true` in policies/, or name one in `alerts`."


def _names(value: object) -> object:
    if value is False or value == "none":
        return []
    if not isinstance(value, str | list | tuple):
        raise ValueError('name a channel, as in "team", or list several')
    return [value] if isinstance(value, str) else value


def _approval_timeout(value: object) -> float | None:
    return APPROVAL_TIMEOUT if value is True else None if value in (False, None) else seconds(value)


Names = Annotated[
    list[str], BeforeValidator(_names), AfterValidator(lambda names: list(dict.fromkeys(names)))
]


@cache
def _kinds() -> dict[str, type[Channel]]:
    kinds: dict[str, type[Channel]] = {}
    for kind in sorted(channel_kinds.items, key=lambda kind: kind.key):
        if issubclass(kind, other := kinds.get(kind.key, Channel)):
            kinds[kind.key] = kind  # a subclass adds options to a kind
        elif not issubclass(other, kind):
            raise PluginError(
                f"{other.__module__} and {kind.__module__} both define channels with a "
                f"`{kind.key}`. Rename it in one, or uninstall one."
            )
    return kinds


def _parse_channel(name: str, given: object) -> Channel:
    """It raises no ValueError, because pydantic's message would quote the table and its secrets."""

    def error(message: str, *option: object) -> DefinitionError:
        failure = DefinitionError(message, option="channels")
        failure.path = ["channels", name, *map(str, option)]
        return failure

    def wrong(fault: str, *option: str) -> DefinitionError:
        return error(f"channel {name!r}: {fault}.", *option)

    table = {"url": given} if isinstance(given, str) else given
    if not isinstance(table, dict):
        raise wrong("write a URL, or a table of options")
    known = {option for kind in _kinds().values() for option in kind.model_fields}
    for option in sorted(table.keys() - known):
        raise error(f"unknown option 'channels.{name}.{option}'.{suggest(option, known)}", option)
    if len(kinds := [kind for key, kind in _kinds().items() if table.get(key)]) != 1:
        raise wrong(f"give it exactly one of `{'`, `'.join(_kinds())}`")
    for option in sorted(table.keys() - kinds[0].model_fields.keys()):
        keys = [f"a `{key}`" for key, kind in _kinds().items() if option in kind.model_fields]
        raise wrong(f"`{option}` is for a channel with {' or '.join(keys)}", option)
    _learn_secrets(name, kinds[0], table)  # first, since an error may quote a value
    try:
        channel = kinds[0].model_validate(table)
    except ValidationError as invalid:
        path = invalid.errors()[0]["loc"]
        raise error(explain(invalid, "channels", name), *path) from None
    if name == "none":
        raise wrong("that name means no channel")
    if channel.own and channel.public:
        raise wrong("it is both `own` and `public`. Keep one")
    if channel.digest and (not channel.quiet or not channel.takes_alerts):
        raise wrong(
            "`digest` joins texts that quiet hours have held, so it needs quiet = true", "digest"
        )
    if fault := channel.fault():
        raise wrong(fault)
    return channel


def _learn_secrets(name: str, kind: type[Channel], table: dict[str, object]) -> None:
    """Hide each `Secret` option, other than those that `places` has finer rules for."""
    for option in kind.secret_options():
        value = table.get(option, kind.model_fields[option].default)
        where = f"channels.{name}.{option}"
        if isinstance(value, str) and not unset(value) and not any(places.texts(value, where)):
            learn(expand(value, where), where)


def _parse_channels(given: object) -> dict[str, Channel]:
    if not isinstance(given, dict):
        raise ValueError("write a table for each channel, as [channels.NAME]")
    return {name: _parse_channel(name, table) for name, table in given.items()}


def _channels_schema(_: object, handler: GetCoreSchemaHandler) -> CoreSchema:
    """Called on first use, so that a plug-in's `channels.py` may itself import this module."""
    any_kind = handler.generate_schema(Union[str, *_kinds().values()])
    return core_schema.no_info_plain_validator_function(
        _parse_channels, json_schema_input_schema=core_schema.dict_schema(values_schema=any_kind)
    )


class DeliverySettings(Settings):
    expanded_on_use = ("channels",)

    channels: Annotated[dict[str, Channel], GetPydanticSchema(_channels_schema)] = {}
    """Where messages can go. Each has one of `url`, `webhook`, `command` and `pull_request`. A job
    stays off while a `${NAME}` of its channel is unset."""
    quiet: Quiet | None = Field(default_factory=Quiet)
    """Quiet hours, or `false` for none."""
    alerts: Names | None = None
    """The channels that get alerts, or false for none. By default, those with `own` or
    `approvers`."""
    summary: TimeOfDay | None = None
    """The time of day for a daily summary. It tells the channels that get alerts what ran, failed,
    waits and cost, even in quiet hours."""

    @field_validator("quiet", mode="before")
    @classmethod
    def _on_or_off(cls, given: object) -> object:
        return ({} if given else None) if isinstance(given, bool) else given

    def channel(self, name: str, option: str = "deliver") -> Channel:
        if name not in self.channels:
            hint = suggest(name, self.channels) or f" Add [channels.{name}] to a file in policies/."
            raise DefinitionError(f"{option} = {name!r} names no channel.{hint}", option=option)
        return self.channels[name]

    @property
    def alert_channels(self) -> list[str]:
        if self.alerts is not None:
            return self.alerts
        return [k for k, x in self.channels.items() if (x.own or x.has_buttons) and x.takes_alerts]

    def check_merged(self, files: Mapping[str, str]) -> None:
        file = files.get("alerts", "")
        for name in self.alerts or ():
            try:
                channel = self.channel(name, "alerts")
            except DefinitionError as error:
                raise DefinitionError(f"{file}: {error}") from None
            if channel.public or not channel.takes_alerts:
                raise DefinitionError(f"{file}: alerts cannot go to {name!r}, which others read.")


class DeliveryOptions(ConfigModel):
    deliver: Names = []
    """The channel or channels that get the output. What is not text is sent as indented JSON."""
    urgent: bool = False
    """Its messages and alerts pass quiet hours, and a job's steps pass any backlog."""
    approve: Annotated[TimeLimit | None, BeforeValidator(_approval_timeout)] = None
    """The draft waits for a person first. It expires unsent after three days, or a time such as
    "12h"."""
    alerts: bool = True
    """With false, the job's alerts stay in the inbox and go to no channel."""

    @model_validator(mode="after")
    def _approve_needs_deliver(self) -> Self:
        if self.approve and not self.deliver:
            raise ValueError("`approve` is for what a job would `deliver`, so give that too")
        return self


class DeliveringJob(JobPolicy, DeliveryOptions):
    """A job has the options of `deliver()`."""


SETTINGS, JOB_OPTIONS = [DeliverySettings], [DeliveringJob]
