"""The event log: what has come for each hook, by any path, and which runs have it.

duly:hooks             hash   each hook that has had events -> "live" or "shadow", if a cutover
                              has overruled its file
duly:arrival:HOOK ID   hash   record: an EventRecord. payload, unless a run holds it (expires)
duly:arrivals:HOOK     zset   their ids, by when they came (in microseconds; expires)
duly:staged:TOKEN      hash   a large payload on its way into a run (expires)
duly:backlog:JOB       set    the runs that events have started, until they end
duly:backlogs          hash   job -> the bytes of those runs' batches and large payloads
duly:burst:JOB KEY     string the run that is gathering a batch or a debounce (expires)
duly:unpolled:RUN      string marks a poll that failed, whose events are free again (expires)
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import Unavailable
from duly.graph import Graph
from duly.hooks.records import EventRecord, EventRun
from duly.ledger import keys
from duly.ledger.activity import Activity
from duly.ledger.connection import Command, Connection, Request
from duly.ledger.graphs import Graphs, milliseconds
from duly.ledger.replies import Reply
from duly.ledger.runs import NewRun
from duly.ledger.scripts import Script
from duly.ledger.values import INLINE_BYTES, Values

Source = Literal["hook", "filter", "poll", "act", "notice", "replay"]
_HOOKS, _EVENT = "duly:hooks", "duly:arrival:"
_MOST_EVENTS, _MOST_BYTES = 100, 2**20  # in one round trip
_STAGED_SECONDS = 600  # a large payload expires if the script that should take it never runs


@dataclass(frozen=True)
class Target:
    """A job that events start, with its limits. lua/lib/bursts.lua reads its `spec`."""

    new_run: NewRun
    backlog: int
    paused: bool = False
    ordered: bool = False
    batch: int | None = None
    debounce: float | None = None
    wait: float | None = None

    def spec(self, **flags: bool) -> Request:
        template: Request = {**self.new_run.template(), **flags}
        if flags:  # a shadow run starts none of the jobs that come `after` it
            template.pop("followers", None)
        return flags | _without_none(
            name=self.new_run.name,
            template=to_json(template).decode(),
            backlog=self.backlog,
            room=limits.BACKLOG_BYTES.value,
            paused=self.paused,
            ordered=self.ordered and not flags,
            batch=self.batch,
            debounce=milliseconds(self.debounce),
            wait=milliseconds(self.wait),
        )


@dataclass(frozen=True, eq=False)
class Route:
    """Where a hook's events go. It is prepared once, and used for every event."""

    hook: str
    targets: Sequence[Target] = ()
    shadow_targets: Sequence[Target] = ()  # those of them that may run in shadow mode
    shadow: bool = False
    keep: float | None = None

    @cached_property
    def graphs(self) -> list[Graph]:
        return [graph for target in self.targets for graph in target.new_run.graphs()]

    @cached_property
    def text(self) -> str:
        route = {
            "hook": self.hook,
            "keep": milliseconds(self.keep) or keys.KEEP_MS,
            "shadow": self.shadow,
            "graphs": list({graph.hash for graph in self.graphs}),
            "targets": [target.spec() for target in self.targets],
            "shadow_targets": [target.spec(shadow=True) for target in self.shadow_targets],
        }
        return to_json(route).decode()


@dataclass(slots=True)
class Event:
    id: str
    payload: str | None = None  # JSON; None if the hook's filter dropped the event
    reason: str | None = None  # why the filter dropped it
    digest: str | None = None  # the same for the same payload, however it was written
    type: str | None = None
    key: str | None = None
    time: int | None = None  # when it happened, in milliseconds
    emits: str | None = None  # the name that `wait_for` receives it under
    variant: str | None = None  # which of its hook's routes it takes, if there are several
    bare: bool = False  # only its id is known


@dataclass(slots=True)
class IncomingEvent:
    route: Route
    event: Event
    source: Source
    # If the request to the ledger is repeated, the same token gets the first result again.
    token: str = field(default_factory=lambda: os.urandom(10).hex())
    poll: tuple[str, str] | None = None  # the job and the run that found it


class AdmitResult(NamedTuple):
    # "known" is a repeat. "passed" is stored but not acted on, as in shadow mode.
    outcome: Literal["new", "known", "passed", "conflict", "full", "failed"]
    admission: str | None
    runs: dict[str, str]  # by job
    why: str = ""  # if the outcome is "failed"

    def or_raise(self) -> "AdmitResult":
        if self.outcome == "failed":
            raise Unavailable(f"The ledger could not store the event: {self.why}")
        return self


class AdmitReply(Reply, total=False):
    answers: list[dict[str, Any]]  # the fields of an AdmitResult, for as many as it had time for
    unknown: bool  # store the routes' graphs, and send the request again


_ADMIT = Script("admit", AdmitReply)


class EventLog:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._graphs = connection, Graphs(connection)

    def admit(self, incoming: Sequence[IncomingEvent]) -> list[AdmitResult]:
        """Store the events, and start their runs."""
        results: list[AdmitResult] = []
        while len(results) < len(incoming):
            results += self.admit_some(incoming[len(results) : len(results) + _MOST_EVENTS])
        return [result.or_raise() for result in results]

    def admit_some(self, incoming: Sequence[IncomingEvent]) -> list[AdmitResult]:
        """Store the first, and as many more as fit the same round trip and fsync."""
        routes: dict[Route, int] = {}
        events, before, size = [], list[Command](), 0
        for item in incoming[:_MOST_EVENTS]:
            events.append(_event_spec(item, routes.setdefault(item.route, len(routes) + 1), before))
            if (size := size + events[-1].get("size", 0)) > _MOST_BYTES:
                break
        request = {"routes": [route.text for route in routes], "events": events}
        while "unknown" in (reply := self._connection.run(_ADMIT, request, before)):
            self._graphs.store(*(graph for route in routes for graph in route.graphs))
        return [
            AdmitResult(x["outcome"], x.get("admission"), x.get("runs") or {}, x.get("why", ""))
            for x in reply["answers"]
        ]

    def hooks(self) -> dict[str, str]:
        """Return each hook that has had events, with its mode from `set_shadow`, or ""."""
        pairs = [text.decode() for text in self._connection.call("HGETALL", _HOOKS)]
        return dict(zip(pairs[::2], pairs[1::2], strict=True))

    def set_shadow(self, hook: str, *, shadow: bool, in_file: bool) -> None:
        """Only a difference from the hook's file is kept, so that a later edit of that counts."""
        mode = "" if shadow == in_file else "shadow" if shadow else "live"
        self._connection.call("HSET", _HOOKS, hook, mode)

    def is_shadow(self, hook: str, *, in_file: bool) -> bool:
        mode = self._connection.call("HGET", _HOOKS, hook)
        return bool(mode == b"shadow") if mode else in_file

    def backlog(self, job: str) -> int:
        return int(self._connection.call("SCARD", f"duly:backlog:{job}"))

    def records(self, hook: str, ids: Sequence[str]) -> list[EventRecord]:
        """Return those that exist, each with its `hook` and `id`."""
        texts = self._connection.pipeline([("HGET", f"{_EVENT}{hook} {x}", "record") for x in ids])
        found = zip(ids, texts, strict=True)
        return [from_json(text) | {"hook": hook, "id": x} for x, text in found if text]

    def newest(self, hook: str) -> Iterator[EventRecord]:
        for ids in Activity(self._connection).pages(f"duly:arrivals:{hook}"):
            yield from self.records(hook, ids)

    def erase_payloads(self, run: EventRun) -> None:
        """A run names only its first event. Any others came while it was open."""
        span = (run["created"] * 1000, (run["ended"] + 1000) * 1000, "BYSCORE")
        for hook in [run["hook"]] if "hook" in run else self.hooks():
            ids = [run["event"]] if "event" in run else []
            if run.get("events") != 1:
                ids += map(
                    bytes.decode, self._connection.call("ZRANGE", f"duly:arrivals:{hook}", *span)
                )
            for record in self.records(hook, ids):
                if (
                    record["id"] == run.get("event")
                    or run["id"] in dict(record.get("runs", {})).values()
                ):
                    self._connection.call("HDEL", f"{_EVENT}{hook} {record['id']}", "payload")

    def event(self, record: EventRecord, values: Values) -> Event:
        """Raise NotFound if the run that holds its payload has been erased."""
        key, held = f"{_EVENT}{record['hook']} {record['id']}", record.get("held")
        payload = values.load(*held) if held else self._connection.call("HGET", key, "payload")
        kept: Request = {
            k: x for k, x in record.items() if k in ("type", "key", "time", "emits", "variant")
        }
        return Event(record["id"], payload.decode() if payload else None, **kept)


def _event_spec(item: IncomingEvent, route: int, before: list[Command]) -> Request:
    """A large payload is written by commands in `before`: the script would decode it slowly."""
    event, (job, run) = item.event, item.poll or (None, None)
    spec = _without_none(
        route=route,
        source=item.source,
        token=item.token,
        job=job,
        run=run,
        **{name: getattr(event, name) for name in Event.__slots__},
    )
    if event.payload:
        spec["size"] = len(text := event.payload.encode())
        if len(text) > INLINE_BYTES:
            key, name = f"duly:staged:{item.token}", f"value:event:{item.token}"
            before += [("HSET", key, name, text), ("EXPIRE", key, _STAGED_SECONDS)]
            spec |= {"staged": key, "field": name}
            del spec["payload"]
    return spec


def _without_none(**values: object) -> Request:
    """In Lua, JSON's null is a true value."""
    return {name: value for name, value in values.items() if value is not None}
