"""Feeds: what the ledger has to tell the log files, Sentry and a collector of traces.

An event stays in its feed until its reader has dealt with it, so a crash may repeat one, but loses none.
"""

import uuid
from collections.abc import Callable

from pydantic_core import from_json

from duly.ledger import keys
from duly.ledger.link import Link
from duly.ledger.runs import Record

JOURNAL = "journal"
_TURN_MS = 60_000  # for which a reader that has died keeps the others out


class Feed:
    def __init__(self, link: Link, name: str) -> None:
        self._link, self._key = link, keys.FEED + name

    def read(self, most: int, deal: Callable[[list[Record]], object]) -> bool:
        """Give the oldest events to `deal`, and drop them if it returns. Say if there were any."""
        if not self._link.call("XLEN", self._key):
            return False
        turn = {"key": self._key, "holder": uuid.uuid4().hex}
        entries = self._link.run("feed", turn | {"lease": _TURN_MS, "most": most})["entries"]
        if not entries:
            return False
        try:
            deal([from_json(fields[1]) for _, fields in entries])
            turn["through"] = entries[-1][0]
        finally:
            self._link.run("feed", turn)
        return True
