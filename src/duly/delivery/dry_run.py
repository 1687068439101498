"""The real delivery, with its approvals, quiet hours and order, to channels that send nothing.

It serves the test kit and `duly simulate`, so it needs none of a channel's secrets.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from duly.delivery import steps
from duly.delivery.extensions import Message, Sender
from duly.delivery.sending import Delivery
from duly.errors import UsageError

STAGES: dict[str, Callable[..., Any]] = {  # each step's body, which takes a Delivery
    steps.draft.name: steps.needs_approval,
    steps.send.name: steps.send_to_all,
}


@dataclass(frozen=True)
class Sent:
    channel: str
    text: str
    run: str


class DryRunDelivery(Delivery):
    def __init__(self, value: object, sent: list[Sent]) -> None:
        """Add to `sent` each message that would have gone, whole."""
        super().__init__(value)
        self._sent = sent

    def sender_of(self, name: str, message: Message) -> Sender:
        channel = self.settings.channel(name)
        sender = _DryRunSender(name, channel, message)
        sender.public, sender.sent = channel.public, self._sent
        if channel.may_be_public and not (channel.own or channel.public):
            with suppress(UsageError):  # its variables may be unset
                sender.public = super().sender_of(name, message).is_public
        return sender


class _DryRunSender(Sender):
    public: bool
    sent: list[Sent]

    @property
    def is_public(self) -> bool:
        return self.public

    def send(self, parts: list[str], index: int, key: str) -> None:
        self.sent.append(Sent(self.name, parts[index], self.message.run))
