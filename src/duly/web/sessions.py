"""Who may use the dashboard. Only digests are stored, so a copy of the ledger signs nobody in."""

import hashlib
import secrets

from duly.ledger import keys
from duly.ledger.connection import Connection


class Sessions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def issue(self, person: str, seconds: int) -> str:
        """Return a ticket, which can be exchanged for one session."""
        ticket = secrets.token_urlsafe(24)
        stored = (self._connection.call("HGET", keys.META, "signed_out") or b"") + b" "
        self._connection.call(
            "SET", keys.TICKET + _digest(ticket), stored + person.encode(), "EX", seconds
        )
        return ticket

    def open(self, ticket: str, seconds: int) -> str | None:
        """Use up a ticket. Return the session's secret, or None if the ticket is no good."""
        if not (stored := self._read("GETDEL", keys.TICKET + _digest(ticket))):
            return None
        secret = secrets.token_urlsafe(32)
        self._connection.call("SET", keys.SESSION + _digest(secret), stored, "EX", seconds)
        return secret

    def person(self, secret: str) -> str | None:
        """Return whose session this is, if it is one."""
        stored = self._read("GET", keys.SESSION + _digest(secret))
        return stored.partition(b" ")[2].decode() if stored else None

    def _read(self, command: str, key: str) -> bytes | None:
        """Return a ticket or a session, unless everybody has been signed out since it was made."""
        stored, counter = self._connection.pipeline(
            [(command, key), ("HGET", keys.META, "signed_out")]
        )
        return stored if stored and stored.partition(b" ")[0] == (counter or b"") else None

    def close(self, secret: str) -> None:
        self._connection.call("DEL", keys.SESSION + _digest(secret))

    def close_all(self) -> None:
        """Each ticket and session stores this counter as it then was, and is valid while they match."""
        self._connection.call("HINCRBY", keys.META, "signed_out", 1)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
