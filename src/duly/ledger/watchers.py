"""Turning watchers on, and reading what they need. lua/lib/watchers.lua is the writing side."""

from typing import Literal

from duly.ledger import keys, scans
from duly.ledger.history import History
from duly.ledger.link import Link

Watcher = Literal["metrics", "sentry", "traces"]
DURATION_BOUNDS = ("0.1", "1", "10", "60", "300", "1800", "7200", "+Inf")
_WATCH_MS, _RENEW_MS = 86_400_000, 3_600_000


class Watchers:
    def __init__(self, link: Link) -> None:
        self._link = link

    def keep_on(self, watcher: Watcher) -> None:
        """Have the scripts serve a watcher for a day, so that one which is gone costs nothing."""
        until = round(History(self._link).now() * 1000) + _WATCH_MS
        if int(self._link.call("HGET", keys.META, watcher) or 0) < until - _RENEW_MS:
            self._link.store([("HSET", keys.META, watcher, until)])  # a full server needs watching

    def counters(self) -> dict[str, dict[str, int]]:
        """Return each flow's or job's counters, such as "runs failed", which only ever rise."""
        found: dict[str, dict[str, int]] = {}
        for field, value in scans.fields(self._link, keys.COUNTERS).items():
            kind, which, name = field.split(" ", 2)
            found.setdefault(name, {})[f"{kind} {which}"] = int(value)
        return found

    def clock(self, job: str) -> str | None:
        """Return a job's schedule as it is published, in JSON."""
        prefix = self._link.call("HGET", keys.META, "beat_prefix")
        clock = prefix and self._link.call("HGET", prefix + job.encode(), "clock")
        return clock.decode() if clock else None
