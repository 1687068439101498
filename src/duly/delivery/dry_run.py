"""The real delivery, with its approvals, quiet hours and lines, to channels that send nothing.

It serves the test kit and `duly simulate`, so it needs none of a channel's secrets.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from duly.delivery import steps
from duly.delivery.sender import Sender
from duly.delivery.sending import Delivery
from duly.errors import UsageError

STAGES: dict[str, Callable[..., Any]] = {  # each step's code, given a delivery
    steps.draft.name: steps.needs_approval,
    steps.send.name: steps.carry,
}


@dataclass(frozen=True)
class Sent:
    channel: str
    text: str
    run: str


class DryRunDelivery(Delivery):
    def __init__(self, value: Any, sent: list[Sent]) -> None:
        """Add to `sent` each message that would have gone, whole."""
        super().__init__(value)
        self._sent = sent

    def sender(self, name: str) -> Sender:
        channel = self.settings.channel(name)
        nobody = _Nobody(name, channel, self.message(channel))
        nobody.public, nobody.sent = channel.public, self._sent
        if channel.url and not (channel.own or channel.public):
            with suppress(UsageError):  # only its URL, if that is set, says whether it is mail
                nobody.public = super().sender(name).is_public
        return nobody


class _Nobody(Sender):
    public: bool
    sent: list[Sent]

    @property
    def is_public(self) -> bool:
        return self.public

    def send(self, parts: list[str], index: int, key: str) -> None:
        self.sent.append(Sent(self.name, parts[index], self.message.run))
