"""Inbox items that no step waits on: alerts, and failed runs under review."""

import hashlib
from typing import Any

from pydantic_core import from_json

from duly.ledger import keys
from duly.ledger.link import Link

ADDRESS = "notice"  # stands where an inbox entry has a step's address, and its key for the run


def item_id(run: str, address: str) -> str:
    """Return the id by which a person answers an entry of the inbox."""
    return hashlib.sha256(f"{address} {run}".encode()).hexdigest()[:10]


class Notices:
    def __init__(self, link: Link) -> None:
        self._link = link

    def post(
        self, key: str, name: str, text: str, run: str | None = None, kind: str = "alert"
    ) -> bool:
        """Raise an alert about a job, flow or provider. One key is one item, however often posted.

        Return whether it is new.
        """
        notice = {"kind": kind, "name": name, "text": text} | ({"run": run} if run else {})
        return bool(self._link.run("notice", {"key": key, "notice": notice})["changed"])

    def clear(self, key: str) -> bool:
        """Take an item out of the inbox. Return whether it was there."""
        return bool(self._link.run("notice", {"key": key})["changed"])

    def names(self, prefix: str) -> set[str]:
        """Return the rest of each key that starts so."""
        found = (key.decode() for key in self._link.call("HKEYS", keys.NOTICES))
        return {key.removeprefix(prefix) for key in found if key.startswith(prefix)}

    def get(self, key: str) -> dict[str, Any] | None:
        text = self._link.call("HGET", keys.NOTICES, key)
        return dict(from_json(text)) if text else None
