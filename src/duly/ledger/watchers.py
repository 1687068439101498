"""Turning watchers on, and reading what they need. lua/lib/watchers.lua is the writing side."""

from collections.abc import Iterator
from typing import Literal

from pydantic_core import from_json

from duly.ledger import keys
from duly.ledger.history import History
from duly.ledger.link import Link
from duly.ledger.runs import Record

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
            self._link.call("HSET", keys.META, watcher, until)

    def counters(self) -> dict[str, dict[str, int]]:
        """Return each flow's or job's counters, such as "runs failed", which only ever rise."""
        found: dict[str, dict[str, int]] = {}
        for field, value in self._scan(keys.COUNTERS, "*"):
            kind, which, name = field.split(" ", 2)
            found.setdefault(name, {})[f"{kind} {which}"] = int(value)
        return found

    def clock(self, job: str) -> str | None:
        """Return a job's schedule as it is published, in JSON."""
        prefix = self._link.call("HGET", keys.META, "beat_prefix")
        clock = prefix and self._link.call("HGET", prefix + job.encode(), "clock")
        return clock.decode() if clock else None

    def steps(self, run: str) -> Iterator[tuple[str, Record]]:
        """Yield a run's steps by their addresses, in no order. One may come twice."""
        for field, text in self._scan(keys.RUN + run, "step:*"):
            yield field.partition(":")[2], from_json(text)

    def _scan(self, key: str, pattern: str) -> Iterator[tuple[str, bytes]]:
        cursor = None
        while cursor != b"0":
            cursor, page = self._link.call(
                "HSCAN", key, cursor or 0, "MATCH", pattern, "COUNT", 500
            )
            yield from zip(map(bytes.decode, page[::2]), page[1::2], strict=True)
