"""Inbox items that no step waits on: alerts, and failed runs under review."""

import hashlib

from pydantic_core import from_json

from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection
from duly.ledger.records import Notice

ADDRESS = "notice"  # stands where an inbox entry has a step's address, and its key for the run


def item_id(run: str, address: str) -> str:
    """Return the id by which a person answers an entry of the inbox."""
    return hashlib.sha256(f"{address} {run}".encode()).hexdigest()[:10]


class Notices:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def post(
        self, key: str, name: str, text: str, run: str | None = None, kind: str = "alert"
    ) -> bool:
        """Raise an alert about a job, flow or provider. One key is one item, however often posted.

        Return whether it is new.
        """
        notice = {"kind": kind, "name": name, "text": text} | ({"run": run} if run else {})
        return bool(self._connection.run(replies.NOTICE, {"key": key, "notice": notice})["changed"])

    def clear(self, key: str) -> bool:
        """Take an item out of the inbox. Return whether it was there."""
        return bool(self._connection.run(replies.NOTICE, {"key": key})["changed"])

    def recover(self, key: str, name: str, text: str) -> None:
        """Clear an alert, and tell the owner that its cause is over."""
        recovery = {"kind": "recovered", "name": name, "text": text}
        self._connection.run(replies.NOTICE, {"key": key, "recovery": recovery})

    def names(self, prefix: str) -> set[str]:
        """Return the rest of each key that starts so."""
        found = (key.decode() for key in self._connection.call("HKEYS", keys.NOTICES))
        return {key.removeprefix(prefix) for key in found if key.startswith(prefix)}

    def kinds(self) -> dict[str, str]:
        """Return the kind of every notice, by its key."""
        stored = scans.fields(self._connection, keys.NOTICES)
        return {key: from_json(text)["kind"] for key, text in stored.items()}

    def failures(self, key: str) -> dict[str, int]:
        """Return the runs that a notice stands for, oldest first, each with when it failed.

        That is 0 for a job's latest slot, which takes the place of the one before.
        """
        found = self._connection.call("ZRANGE", keys.NOTICE_RUNS + key, 0, -1, "WITHSCORES")
        return {run.decode(): int(at) for run, at in zip(found[::2], found[1::2], strict=True)}

    def posted_at(self, key: str) -> int:
        """Return when a notice came into the inbox, however often it has been posted since."""
        return int(self._connection.call("ZSCORE", keys.INBOX, f"{ADDRESS} {key}") or 0)

    def get(self, key: str) -> Notice | None:
        text = self._connection.call("HGET", keys.NOTICES, key)
        notice: Notice | None = from_json(text) if text else None
        return notice
