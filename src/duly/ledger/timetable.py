"""The published jobs, which are RedBeat entries, and the firing of their slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from duly.chunks import chunks
from duly.ledger import keys, replies, values
from duly.ledger.connection import Connection

_CHUNK = 200


@dataclass(frozen=True)
class Due:
    key: str
    at: float
    definition: bytes | None
    version: str | None  # only a job has one: the rest are Celery's own `beat_schedule`
    clock: str | None


class Timetable:
    """`schedule` is the key of RedBeat's sorted set."""

    def __init__(self, connection: Connection, schedule: str) -> None:
        self._connection, self._schedule = connection, schedule

    def publish(self, entries: Sequence[dict[str, Any]], prefix: str) -> None:
        """Store or remove entries; lua/publish.lua has their fields. `prefix` is RedBeat's."""
        for page in chunks(entries, _CHUNK):
            request = {"schedule": self._schedule, "entries": page}
            self._connection.run(replies.PUBLISH, request)
        self._connection.store([("HSET", keys.META, "beat_prefix", prefix)])

    def look(self, most: int) -> tuple[bool, float, list[Due], float | None]:
        """Return whether jobs were ever published, the time, what is due, and the next due time."""
        known, held, time, first = self._connection.pipeline(
            [
                ("HEXISTS", keys.META, "beat_prefix"),
                ("HEXISTS", keys.NOTICES, keys.HOLD),
                ("TIME",),
                ("ZRANGE", self._schedule, 0, "+inf", "BYSCORE", "LIMIT", 0, most, "WITHSCORES"),
            ]
        )
        now = (
            self._connection.clock()
            if self._connection.clock
            else int(time[0]) + int(time[1]) / 1e6
        )
        scores = {key.decode(): float(at) for key, at in zip(first[::2], first[1::2], strict=True)}
        following = min((at for at in scores.values() if at > now), default=None)
        return bool(known), now, [] if held else self._read(scores, now), following

    def due_among(self, entries: Sequence[str], now: float) -> list[Due]:
        scores = self._connection.pipeline([("ZSCORE", self._schedule, key) for key in entries])
        return self._read({k: float(at) for k, at in zip(entries, scores, strict=True) if at}, now)

    def _read(self, scores: dict[str, float], now: float) -> list[Due]:
        due = [key for key, at in scores.items() if 0 <= at <= now]
        stored = self._connection.pipeline(
            [("HMGET", key, "definition", "version", "clock") for key in due]
        )
        return [
            Due(
                key, scores[key], definition, version and version.decode(), clock and clock.decode()
            )
            for key, (definition, version, clock) in zip(due, stored, strict=True)
        ]

    def latest_time(self) -> float:
        """Return the latest time at which an entry has been published or fired."""
        return int(self._connection.call("HGET", keys.META, "scheduled") or 0) / 1000

    def reset_latest_time(self, now: float) -> None:
        self._connection.store([("HSET", keys.META, "scheduled", int(now * 1000))])

    def reschedule(self, name: str, key: str, slot: int, cut: dict[str, object] | None) -> None:
        """Move an entry back to an earlier slot; see lua/reschedule.lua."""
        request = {"schedule": self._schedule, "name": name, "entry": key, "next": slot, "skip": 0}
        request |= {"range": cut} if cut else {}
        while "skip" in (reply := self._connection.run(replies.RESCHEDULE, request)):
            request["skip"] = reply["skip"]

    def postpone(self, key: str, until: float) -> None:
        self._connection.call("ZADD", self._schedule, "XX", until, key)

    def fire(
        self, firings: Sequence[dict[str, Any]], fields: dict[str, values.Fields]
    ) -> list[str]:
        """Return the ids of the runs that were recorded; lua/fire.lua describes a firing."""
        before = [command for run, large in fields.items() for command in values.store(run, large)]
        reply = self._connection.run(
            replies.FIRE, {"schedule": self._schedule, "firings": firings}, before
        )
        return list(reply["fired"])
