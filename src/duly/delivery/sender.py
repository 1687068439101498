"""What every kind of channel does, and the two ways in which a send goes wrong."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from duly.errors import DulyError
from duly.policies.channels import Channel
from duly.policies.files import expand
from duly.policies.silence import is_silent
from duly.secrets import learn

# An address or a link is left whole, unless Discord would find a call to everyone inside it.
_MENTION = re.compile(r"(?<![\w/])@(?=[\w!&*])|@(?=everyone|here|(?:channel|all|room)\b(?!\.\w))")


class Refused(DulyError):
    """Nothing was sent, for certain. Unless it is `final`, a later try may do better."""

    def __init__(self, why: str, *, final: bool = False, after: float = 0) -> None:
        super().__init__(why)
        self.final, self.after = final, after


class Unsure(DulyError):
    """It may have been sent. Where a repeat is allowed, it should wait for `after` seconds."""

    def __init__(self, why: str, *, after: float = 0) -> None:
        super().__init__(why)
        self.after = after


@dataclass(frozen=True)
class Message:
    name: str  # of the job or flow
    run: str
    slot: datetime | None
    value: Any
    text: str
    from_model: bool = False

    @property
    def heading(self) -> str | None:
        """The Markdown heading that it starts with, if it does."""
        found = re.match(r"\s*#{1,3} +(\S.{0,199})", self.text)
        return " ".join(found[1].split()) if found else None


class Sender:
    """One message on its way to one channel. Making one raises UsageError if it cannot work."""

    def __init__(self, name: str, channel: Channel, message: Message) -> None:
        self.name, self.channel, self.message = name, channel, message

    @property
    def is_public(self) -> bool:
        return self.channel.public

    @property
    def is_idempotent(self) -> bool:
        """Whether sending a part twice under one key does no harm."""
        return self.channel.idempotent

    @property
    def version(self) -> str:
        """What makes it another message although its text is the same."""
        return ""

    @property
    def cut(self) -> str:
        """What decides where a long text is split. Parts that were cut otherwise are other parts."""
        return ""

    def parts(self) -> list[str]:
        """Return what is to be sent, in order. None at all means silence."""
        message = self.message
        return [] if is_silent(message.value, from_model=message.from_model) else [message.text]

    def describe(self) -> str:
        """Name it for the person who is asked to approve."""
        return self.name

    def send(self, parts: list[str], index: int, key: str) -> str | None:
        """Send one part, and return its address if it has one. Raise Refused or Unsure."""
        raise NotImplementedError

    def setting(self, option: str) -> str:
        return expand(getattr(self.channel, option), f"channels.{self.name}.{option}").strip()

    def secret(self, option: str) -> str:
        """Read a setting, and keep it out of all records from now on."""
        learn(value := self.setting(option), f"channels.{self.name}.{option}")
        return value


def without_mentions(text: str) -> str:
    """A zero-width space keeps @everyone and its like from notifying anyone."""
    return _MENTION.sub("@\u200b", text)
