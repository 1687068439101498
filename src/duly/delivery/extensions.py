"""How a plug-in adds a kind of channel: it lists a `Channel` class in `CHANNELS`, in `channels.py`.

    class Pager(Channel):
        key = "pager"                 # [channels.NAME] with `pager = ...` is of this kind
        pager: str
        pin: Secret = "${PAGER_PIN}"

        def sender(self, name: str, message: Message) -> Sender:
            return PagerSender(name, self, message)

    class PagerSender(Sender):
        def send(self, parts: list[str], index: int, key: str) -> None:
            if not page(self.option("pager"), self.option("pin"), parts[index]):
                raise NotSent("the line is busy")

    CHANNELS = [Pager]

`channels.py` is imported whenever settings are read, so import any slow library inside `sender`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from duly.config.base import ConfigModel
from duly.config.durations import TimeLimit
from duly.config.files import expand
from duly.errors import DulyError
from duly.jobs.policy import JobPolicy
from duly.jobs.silence import is_silent
from duly.plugins import ExtensionPoint
from duly.secrets import learn

Secret = Annotated[str, "secret"]  # an option whose value is hidden in logs and records

# An address or a link is left whole, unless Discord would find a call to everyone inside it.
MENTION = re.compile(r"(?<![\w/])@(?=[\w!&*])|@(?=everyone|here|(?i:channel|all|room)\b(?!\.\w))")


class NotSent(DulyError):
    """Nothing was sent, for certain. It is tried again, unless this is `final`."""

    def __init__(self, why: str, *, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(why)
        self.final, self.retry_after = final, retry_after


class MaybeSent(DulyError):
    """The outcome is unknown. An idempotent channel is tried again; for others a person decides."""

    def __init__(self, why: str, *, retry_after: float = 0) -> None:
        super().__init__(why)
        self.retry_after = retry_after


class ItemRef(NamedTuple):
    """An item of the inbox, as it was when an alert told of it."""

    run: str  # or a notice's key
    address: str
    version: str


@dataclass(frozen=True)
class Message:
    name: str  # of the job or flow
    run: str
    slot: datetime | None
    value: Any
    text: str
    from_model: bool = False
    items: tuple[ItemRef, ...] = ()  # what an alert tells of, that a person can answer

    @property
    def heading(self) -> str | None:
        """The Markdown heading that it starts with, if it does."""
        found = re.match(r"\s*#{1,3} +(\S.{0,199})", self.text)
        return " ".join(found[1].split()) if found else None


class Channel(ConfigModel):
    """A `[channels.NAME]` table. A subclass is a kind of channel, and its fields are its options.

    It sets `key` to the name of the option that makes a table one of its kind.
    """

    key: ClassVar[str]
    for_programs: ClassVar[bool] = False  # it gets the output exactly, and never cut short
    host: ClassVar[Literal["same", "preferred", "any"]] = "any"  # relative to the job's work
    takes_alerts: ClassVar[bool] = True
    may_be_public: ClassVar[bool] = False  # its sender overrides `is_public`; dry runs ask it too

    own: bool = False
    """It reaches only you, so it gets alerts and needs no approval."""
    public: bool = False
    """Every message needs approval. Mail and social services are public unless they are `own`."""
    quiet: bool = False
    """Quiet hours hold its messages, by default only for a `url`. They leave in order."""
    digest: bool = False
    """Held messages leave as one. A digest has up to 100 messages and 10 parts, and questions still
    go alone."""
    retry_for: TimeLimit = 86_400
    """How long a refused message is retried. Its wait behind earlier ones counts. The delay doubles
    from 2 s to 10 minutes, unless the service names a later time."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: object) -> None:
        if "sender" in vars(cls) and getattr(cls, "key", None) not in cls.model_fields:
            raise TypeError(f"{cls.__name__} must set `key` to the name of one of its fields")

    @classmethod
    def secret_options(cls) -> list[str]:
        return [
            name
            for name, field in cls.model_fields.items()
            if "secret" in field.metadata or Secret in get_args(field.annotation)
        ]

    def __repr_args__(self) -> list[tuple[str, object]]:
        return [(name, value) for name, value in self if name not in self.secret_options()]

    @property
    def is_idempotent(self) -> bool:
        """Whether sending a part twice under one key does no harm."""
        return False

    @property
    def has_buttons(self) -> bool:
        """Whether people answer the inbox there. It then gets alerts, each item in a message."""
        return False

    def fault(self) -> str | None:
        """Say what is wrong with its options, without quoting a secret. ${NAME}s are unexpanded."""
        return None

    def job_fault(self, job: JobPolicy) -> str | None:
        """Say why a job cannot deliver here, in words that follow "channel 'NAME'"."""
        return None

    def sender(self, name: str, message: Message) -> "Sender":
        """Raise UsageError if the message could never be sent."""
        raise NotImplementedError


class Sender:
    """Sends one message to one channel. Only `send` may send anything."""

    def __init__(self, name: str, channel: Channel, message: Message) -> None:
        self.name, self.channel, self.message = name, channel, message

    @property
    def is_public(self) -> bool:
        return self.channel.public

    @property
    def version(self) -> str:
        """When this changes, the message counts as a new one although its text is the same."""
        return ""

    @property
    def split_rule(self) -> str:
        """Identifies how `parts` splits a text. If it changes in mid-message, all is sent again."""
        return ""

    def parts(self) -> list[str]:
        """Return what is to be sent, in order, or nothing if the message is silent."""
        message = self.message
        return [] if is_silent(message.value, from_model=message.from_model) else [message.text]

    def describe(self) -> str:
        """Name it for the person who is asked to approve."""
        return self.name

    def send(self, parts: list[str], index: int, key: str) -> str | None:
        """Send one part, and return its URL if it has one. Raise NotSent or MaybeSent.

        `key` is an idempotency key: it is the same in every try of this part. After any other
        exception the part may have been sent.
        """
        raise NotImplementedError

    def option(self, name: str) -> str:
        """Return one of the channel's text options, with its ${NAME}s expanded."""
        where = f"channels.{self.name}.{name}"
        value = expand(getattr(self.channel, name), where).strip()
        if name in self.channel.secret_options():
            learn(value, where)
        return value


channel_kinds = ExtensionPoint[type[Channel]]("channels", "CHANNELS", subclass_of=Channel)
item_senders = ExtensionPoint[Callable[[str, Channel, Message], Sender | None]](
    "channels", "ITEM_SENDERS"
)
"""Functions that may return a sender for an alert about items of the inbox, such as one with buttons."""
"""Each may give the sender of an alert that has `items`, in place of its channel's own."""


def without_mentions(text: str) -> str:
    """A zero-width space keeps @everyone and its like from notifying anyone."""
    return MENTION.sub("@\u200b", text)
