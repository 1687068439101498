"""Feeds: what the ledger has to tell the log files, Sentry and a collector of traces.

An event stays in its feed until its reader has dealt with it, so a crash may repeat one, but loses none.
"""

import uuid
from collections.abc import Callable
from typing import Required, TypedDict

from pydantic_core import from_json

from duly.ledger import keys, replies
from duly.ledger.connection import Connection, Request

JOURNAL = "journal"
_TURN_MS = 60_000  # the length of a reader's lock, and so how long a dead reader keeps others out


class FeedEvent(TypedDict, total=False):
    """Something that has happened to a run or a step. The other fields are those of their records."""

    event: Required[str]
    at: Required[int]
    name: Required[str]
    run: str
    text: str
    error: str
    slot: int
    created: int
    started: int
    reopened: int
    generation: int
    graph: str
    step: str
    address: str
    attempt: int
    executor: str


class Feed:
    def __init__(self, connection: Connection, name: str) -> None:
        self._connection, self._key = connection, keys.FEED + name

    def read(self, most: int, deal: Callable[[list[FeedEvent]], object]) -> bool:
        """Give the oldest events to `deal`, and drop them if it returns. Say if there were any."""
        if not self._connection.call("XLEN", self._key):
            return False
        turn: Request = {"key": self._key, "holder": uuid.uuid4().hex}
        entries = self._connection.run(replies.FEED, turn | {"lease": _TURN_MS, "most": most})[
            "entries"
        ]
        if not entries:
            return False
        try:
            deal([from_json(fields[1]) for _, fields in entries])
            turn["through"] = entries[-1][0]
        finally:
            self._connection.run(replies.FEED, turn)
        return True
