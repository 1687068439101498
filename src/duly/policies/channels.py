"""Where messages go: the channels in `policies/`, and a job's options for delivering to them."""

from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from duly.errors import DefinitionError, suggest
from duly.policies.base import Policy
from duly.policies.durations import TimeLimit, seconds
from duly.policies.files import expand
from duly.policies.needs import FOR_A_SHELL, unset
from duly.policies.quiet import Quiet

KINDS = ("url", "webhook", "command", "pull_request")
DRAFT_SECONDS = 3 * 86_400.0


def _names(value: Any) -> Any:
    if value is False or value == "none":
        return []
    if not isinstance(value, str | list | tuple):
        raise ValueError('name a channel, as in "team", or list several')
    return [value] if isinstance(value, str) else value


def _patience(value: Any) -> Any:
    return DRAFT_SECONDS if value is True else None if value in (False, None) else seconds(value)


Names = Annotated[
    list[str], BeforeValidator(_names), AfterValidator(lambda names: list(dict.fromkeys(names)))
]


class Channel(Policy):
    """Its ${NAME}s are read when it is used. Its faults never quote it: a URL is a secret."""

    url: str | None = Field(default=None, repr=False)  # Apprise's
    format: Literal["text", "markdown"] = "text"
    webhook: str | None = Field(default=None, repr=False)
    secret: str | None = Field(default=None, repr=False)
    idempotent: bool = False  # its receiver drops a key that it has seen
    command: str | None = Field(default=None, json_schema_extra=FOR_A_SHELL)
    pull_request: Annotated[str, Field(pattern=r"^([\w.-]+/[\w.-]+|\$\{\w+\})$")] | None = None
    token: str | None = Field(default=None, repr=False)
    api: Annotated[str, Field(pattern=r"^(https?://|\$\{)")] = "https://api.github.com"

    own: bool = False  # it reaches the owner, and nobody else
    public: bool = False
    quiet: bool | None = None
    retry_for: TimeLimit = 86_400

    @model_validator(mode="before")
    @classmethod
    def _in_full(cls, given: Any) -> Any:
        if isinstance(given, dict) and "pull_request" in given:
            return {"token": "${GITHUB_TOKEN}"} | given
        return {"url": given} if isinstance(given, str) else given

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind))

    @property
    def keeps_quiet(self) -> bool:
        """Whether quiet hours hold its messages. By default they do for people, not programs."""
        return bool(self.url) if self.quiet is None else self.quiet

    def fault(self) -> str | None:
        if sum(bool(getattr(self, kind)) for kind in KINDS) != 1:
            return "give it exactly one of `url`, `webhook`, `command` and `pull_request`"
        if self.url and "${" not in self.url and "://" not in self.url:
            return "its `url` must be one of Apprise's, such as tgram://TOKEN/CHAT"
        if (
            self.url
            and not unset(self.url)
            and _is_only_a_web_address(expand(self.url, "").strip())
        ):
            return "Apprise knows no service at its `url`. To POST to that address, write `webhook`"
        if self.webhook and not self.webhook.startswith(("http://", "https://", "${")):
            return "its `webhook` must start with https:// or http://"
        if self.own and self.public:
            return "it is both `own` and `public`. Keep one"
        for option in self.model_fields_set & _ONLY_FOR.keys():
            if self.kind not in _ONLY_FOR[option]:
                return f"`{option}` is for a channel with a `{_ONLY_FOR[option][0]}`"
        return None


@lru_cache(maxsize=256)
def _is_only_a_web_address(url: str) -> bool:
    """Apprise takes the addresses that some services hand out, such as Discord's and Slack's."""
    if not url.lower().startswith(("http://", "https://")):
        return False
    import apprise

    services: Any = apprise.plugins.N_MGR
    return not any(service.parse_native_url(url) for service in services.plugins())


_ONLY_FOR = {
    "format": ("url",),
    "secret": ("webhook",),
    "idempotent": ("webhook", "command"),
    "token": ("pull_request",),
    "api": ("pull_request",),
}


class DeliverySettings(Policy):
    channels: dict[str, Channel] = {}
    quiet: Quiet | None = Field(default_factory=Quiet)
    alerts: Names | None = None  # by default the channels that are the owner's own

    @field_validator("quiet", mode="before")
    @classmethod
    def _on_or_off(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    def channel(self, name: str, option: str = "deliver") -> Channel:
        if name not in self.channels:
            hint = suggest(name, self.channels) or f" Add [channels.{name}] to a file in policies/."
            error = DefinitionError(f"{option} = {name!r} names no channel.{hint}")
            error.option = option
            raise error
        return self.channels[name]

    @property
    def alert_channels(self) -> list[str]:
        own = [name for name, x in self.channels.items() if x.own and not x.pull_request]
        return own if self.alerts is None else self.alerts

    def check_channels(self, file: str) -> None:
        for name, channel in self.channels.items():
            if fault := "that name means no channel" if name == "none" else channel.fault():
                raise DefinitionError(f"{file}: channel {name!r}: {fault}.")

    def check_alerts(self, file: str) -> None:
        for name in self.alerts or ():
            try:
                channel = self.channel(name, "alerts")
            except DefinitionError as error:
                raise DefinitionError(f"{file}: {error}") from None
            if channel.pull_request or channel.public:
                raise DefinitionError(f"{file}: alerts cannot go to {name!r}, which others read.")


class DeliveryOptions(Policy):
    deliver: Names = []
    urgent: bool = False
    approve: Annotated[TimeLimit | None, BeforeValidator(_patience)] = None  # how long it may take
    alerts: bool = True

    @model_validator(mode="after")
    def _has_somewhere_to_go(self) -> Self:
        if self.approve and not self.deliver:
            raise ValueError("`approve` is for what a job would `deliver`, so give that too")
        return self
