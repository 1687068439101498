"""What duly needs of a chat service."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

from duly.errors import DulyError


class Contested(DulyError):
    """Another program takes the bot's updates, or some of them."""


@dataclass(frozen=True)
class Update:
    """A tap on a button, or a reply to a message."""

    id: str  # the same if the service hands it over again
    user: str
    name: str  # the user's, for people to read
    message: str  # that was tapped or replied to, as `Bot.post` names it
    button: str | None  # the data of the button, or of any button on the message replied to
    reply: str | None
    tell: Callable[[str], None]  # answers that user


class Bot(Protocol):
    service: str
    id: str  # channels that have the same share one poller

    def post(self, text: str, buttons: dict[str, str]) -> str:
        """Send plain text, with each button's label by its data. Return the message's name.

        Like `edit`, it raises NotSent or MaybeSent.
        """

    def edit(self, message: str, text: str, buttons: dict[str, str]) -> None: ...

    def updates(self) -> Iterator[Update | bool]:
        """Yield updates for ever. Each is confirmed to the service when the next is asked for.

        Now and then it yields whether it has shown that no other program gets them.
        """


def digest(*texts: object, length: int = 16) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:length]
