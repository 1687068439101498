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
        self._connection.call("SET", keys.TICKET + _digest(ticket), person, "EX", seconds)
        return ticket

    def open(self, ticket: str, seconds: int) -> str | None:
        """Use up a ticket. Return the session's secret, or None if the ticket is no good."""
        if (person := self._connection.call("GETDEL", keys.TICKET + _digest(ticket))) is None:
            return None
        secret = secrets.token_urlsafe(32)
        stored = (self._connection.call("HGET", keys.META, "signed_out") or b"") + b" " + person
        self._connection.call("SET", keys.SESSION + _digest(secret), stored, "EX", seconds)
        return secret

    def person(self, secret: str) -> str | None:
        """Return whose session this is, if it is one."""
        stored, counter = self._connection.pipeline(
            [("GET", keys.SESSION + _digest(secret)), ("HGET", keys.META, "signed_out")]
        )
        at_sign_in, _, person = (stored or b"").partition(b" ")
        return person.decode() if stored and at_sign_in == (counter or b"") else None

    def close(self, secret: str) -> None:
        self._connection.call("DEL", keys.SESSION + _digest(secret))

    def close_all(self) -> None:
        """Each session stores this counter as it was at sign-in, and is valid while they match."""
        self._connection.call("HINCRBY", keys.META, "signed_out", 1)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
