"""Turns on the counters and feeds that lua/lib/subscribers.lua writes, and reads them.

duly:counters   hash   "KIND WHICH NAME" -> a count for Prometheus
duly:meta       hash   metrics, sentry, traces: until when each is on
"""

from typing import Literal

from duly.ledger import keys, scans
from duly.ledger.activity import Activity
from duly.ledger.connection import Connection

Subscriber = Literal["metrics", "sentry", "traces"]
DURATION_BOUNDS = ("0.1", "1", "10", "60", "300", "1800", "7200", "+Inf")
_WATCH_MS, _RENEW_MS = 86_400_000, 3_600_000


class Subscribers:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def keep_on(self, subscriber: Subscriber) -> None:
        """It stays on for a day, so that a subscriber which has gone soon costs nothing."""
        until = round(Activity(self._connection).now() * 1000) + _WATCH_MS
        if int(self._connection.call("HGET", keys.META, subscriber) or 0) < until - _RENEW_MS:
            self._connection.store([("HSET", keys.META, subscriber, until)])

    def counters(self) -> dict[str, dict[str, int]]:
        """Return each flow's or job's counters, such as "runs failed", which only ever rise."""
        found: dict[str, dict[str, int]] = {}
        for field, value in scans.fields(self._connection, "duly:counters").items():
            kind, which, name = field.split(" ", 2)
            found.setdefault(name, {})[f"{kind} {which}"] = int(value)
        return found

    def clock(self, job: str) -> str | None:
        """Return a job's schedule as it is published, in JSON."""
        prefix = self._connection.call("HGET", keys.META, "beat_prefix")
        clock = prefix and self._connection.call("HGET", prefix + job.encode(), "clock")
        return clock.decode() if clock else None
