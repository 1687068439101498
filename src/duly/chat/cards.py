"""A card is a chat's message about one inbox item. What it shows follows from the ledger alone.

duly:chat:card:ID              hash    card, edit and tap, as JSON; and for each of its messages,
                                       `shows:MESSAGE`, a digest of what that shows
duly:chat:open:CHANNEL         zset    the cards that may yet change, by when they were last checked
duly:chat:message:BOT:MESSAGE  string  the card that a reply to this message is about

Until a card is erased, each of its fields has one writer, so none needs a lock.
"""

import json
import time
from dataclasses import asdict, dataclass, field, replace

from duly.chat.bots import digest
from duly.delivery.extensions import ItemRef
from duly.ledger.connection import Command, Connection

_CARD, _OPEN, _MESSAGE = "duly:chat:card:", "duly:chat:open:", "duly:chat:message:"
_KEEP_SECONDS = 30 * 86_400  # from when it was last open


@dataclass
class Edit:
    """The reply that has replaced a draft, if `text` is set."""

    text: str | None = None
    by: str = ""
    updates: list[str] = field(default_factory=list)  # all that have changed it, each only once


@dataclass
class Tap:
    """The last tap that counted. It is stored before it is acted on."""

    update: str
    action: str
    by: str
    version: str  # the item's
    run: str | None
    stamp: str  # of the choices that it was made among


@dataclass
class Card:
    channel: str
    about: ItemRef
    name: str  # of the job or flow
    kind: str
    text: str  # the question and the draft, as they were first shown
    heading: str  # the question alone
    alert: str  # the run that sends it
    edit: Edit = field(default_factory=Edit)
    tap: Tap | None = None
    shows: dict[str, str] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return card_id(self.channel, self.about)

    def fixed(self) -> str:
        texts = (self.name, self.kind, self.text, self.heading, self.alert)
        return json.dumps([self.channel, self.about, *texts])


def card_id(channel: str, about: ItemRef) -> str:
    return digest(channel, about.run, about.address, about.version.partition("-")[0])


class Cards:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def get(self, card: str) -> Card | None:
        found = self._connection.call("HGETALL", _CARD + card)
        fields = {k.decode(): x.decode() for k, x in zip(found[::2], found[1::2], strict=True)}
        if "card" not in fields:
            return None
        channel, about, *texts = json.loads(fields["card"])
        stored = Card(channel, ItemRef(*about), *texts)
        stored.edit = Edit(**json.loads(fields.get("edit", "{}")))
        stored.tap = Tap(**json.loads(fields["tap"])) if fields.get("tap") else None
        stored.shows = {k[len("shows:") :]: x for k, x in fields.items() if k.startswith("shows:")}
        return stored

    def of_message(self, bot: str, message: str) -> str | None:
        found = self._connection.call("GET", f"{_MESSAGE}{bot}:{message}")
        return found.decode() if found else None

    def add(self, card: Card) -> None:
        self._set(card, "card", card.fixed())

    def erase(self, card: Card) -> None:
        """Drop its texts. The rest stays, so that a late tap is still told what was decided."""
        blank = replace(card, text=card.name, heading=card.name)
        fields = ("card", blank.fixed(), "edit", json.dumps({"updates": card.edit.updates}))
        key = _CARD + card.id
        self._connection.store([("HSET", key, *fields), ("EXPIRE", key, _KEEP_SECONDS, "NX")])

    def save_edit(self, card: Card) -> None:
        self._set(card, "edit", json.dumps(asdict(card.edit)))

    def save_tap(self, card: Card) -> None:
        self._set(card, "tap", json.dumps(asdict(card.tap)) if card.tap else "")

    def save_shown(self, card: Card, message: str, shows: str) -> None:
        self._set(card, f"shows:{message}", shows)

    def link(self, card: Card, bot: str, message: str) -> None:
        self._connection.call("SET", f"{_MESSAGE}{bot}:{message}", card.id, "EX", _KEEP_SECONDS)

    def due(self, channel: str, most: int) -> list[str]:
        """Return those that have changed, and then those that were checked longest ago."""
        return [x.decode() for x in self._connection.call("ZRANGE", _OPEN + channel, 0, most - 1)]

    def postpone(self, channel: str, card: str) -> None:
        commands: list[Command] = [("ZADD", _OPEN + channel, time.time(), card)]
        commands += [("EXPIRE", key, _KEEP_SECONDS) for key in (_OPEN + channel, _CARD + card)]
        self._connection.pipeline(commands)

    def close(self, channel: str, card: str) -> None:
        self._connection.call("ZREM", _OPEN + channel, card)

    def _set(self, card: Card, name: str, text: str) -> None:
        keys = (_CARD + card.id, _OPEN + card.channel)
        commands: list[Command] = [("HSET", keys[0], name, text), ("ZADD", keys[1], 0, card.id)]
        self._connection.pipeline([*commands, *(("EXPIRE", key, _KEEP_SECONDS) for key in keys)])
