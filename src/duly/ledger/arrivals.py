"""The event log: what has come for each hook, by any path, and which runs have it."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import Unavailable
from duly.graph import Graph
from duly.ledger import keys
from duly.ledger.graphs import Graphs, milliseconds
from duly.ledger.history import History
from duly.ledger.link import Command, Link
from duly.ledger.runs import Launch, Record
from duly.ledger.values import INLINE_BYTES, Values

Source = Literal["hook", "filter", "poll", "act", "notice", "replay"]
_MOST_EVENTS, _MOST_BYTES = 100, 2**20  # in one round trip
_STAGED_SECONDS = 600  # in case the script behind it never comes


@dataclass(frozen=True)
class Target:
    """A job as events start it. lua/lib/bursts.lua reads it."""

    launch: Launch
    backlog: int
    paused: bool = False
    ordered: bool = False
    batch: int | None = None
    debounce: float | None = None
    wait: float | None = None

    def spec(self, **flags: bool) -> Record:
        template = self.launch.template() | flags
        if flags:  # a rehearsal sets nothing else off
            template.pop("followers", None)
        return flags | _present(
            name=self.launch.name,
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
    rehearsals: Sequence[Target] = ()  # those of them that may run in shadow
    shadow: bool = False
    keep: float | None = None

    @cached_property
    def graphs(self) -> list[Graph]:
        return [graph for target in self.targets for graph in target.launch.graphs()]

    @cached_property
    def text(self) -> str:
        route = {
            "hook": self.hook,
            "keep": milliseconds(self.keep) or keys.KEEP_MS,
            "shadow": self.shadow,
            "graphs": list({graph.hash for graph in self.graphs}),
            "targets": [target.spec() for target in self.targets],
            "rehearsals": [target.spec(shadow=True) for target in self.rehearsals],
        }
        return to_json(route).decode()


@dataclass(slots=True)
class Event:
    id: str
    payload: str | None = None  # JSON; none if a filter has turned it away
    reason: str | None = None  # why it has
    digest: str | None = None  # the same for the same payload, however it was written
    type: str | None = None
    key: str | None = None
    time: int | None = None  # when it happened, in milliseconds
    emits: str | None = None  # the name under which `wait_for` hears it
    variant: str | None = None  # which of its hook's routes it takes, if there are several
    bare: bool = False  # only its id is known


@dataclass(slots=True)
class Arrival:
    route: Route
    event: Event
    source: Source
    token: str = field(default_factory=lambda: os.urandom(10).hex())
    poll: tuple[str, str] | None = None  # the job and the run that found it


class Answer(NamedTuple):
    outcome: Literal["new", "known", "passed", "conflict", "full", "failed"]
    admission: str | None
    runs: dict[str, str]  # by job
    why: str = ""  # it has failed

    def checked(self) -> "Answer":
        if self.outcome == "failed":
            raise Unavailable(f"The ledger could not store the event: {self.why}")
        return self


class Arrivals:
    def __init__(self, link: Link) -> None:
        self._link, self._graphs = link, Graphs(link)

    def admit(self, arrivals: Sequence[Arrival]) -> list[Answer]:
        answers: list[Answer] = []
        while len(answers) < len(arrivals):
            answers += self.admit_some(arrivals[len(answers) : len(answers) + _MOST_EVENTS])
        return [answer.checked() for answer in answers]

    def admit_some(self, arrivals: Sequence[Arrival]) -> list[Answer]:
        """Store the first, and as many more as fit the same round trip and fsync."""
        routes: dict[Route, int] = {}
        events, before, size = [], list[Command](), 0
        for arrival in arrivals[:_MOST_EVENTS]:
            events.append(_spec(arrival, routes.setdefault(arrival.route, len(routes) + 1), before))
            if (size := size + events[-1].get("size", 0)) > _MOST_BYTES:
                break
        request = {"routes": [route.text for route in routes], "events": events}
        while "unknown" in (reply := self._link.run("admit", request, before)):
            self._graphs.store(*(graph for route in routes for graph in route.graphs))
        return [
            Answer(x["outcome"], x.get("admission"), x.get("runs") or {}, x.get("why", ""))
            for x in reply["answers"]
        ]

    def hooks(self) -> dict[str, str]:
        """Return each hook that has had events, with what `switch` last said of it, or ""."""
        pairs = [text.decode() for text in self._link.call("HGETALL", keys.HOOKS)]
        return dict(zip(pairs[::2], pairs[1::2], strict=True))

    def switch(self, hook: str, *, shadow: bool, in_file: bool) -> None:
        """Only a difference from the hook's file is kept, so that a later edit of that counts."""
        mode = "" if shadow == in_file else "shadow" if shadow else "live"
        self._link.call("HSET", keys.HOOKS, hook, mode)

    def is_shadow(self, hook: str, *, in_file: bool) -> bool:
        mode = self._link.call("HGET", keys.HOOKS, hook)
        return bool(mode == b"shadow") if mode else in_file

    def backlog(self, job: str) -> int:
        return int(self._link.call("SCARD", keys.BACKLOG + job))

    def records(self, hook: str, ids: Sequence[str]) -> list[Record]:
        """Return those that exist, each with its `hook` and `id`. lua/admit.lua has the fields."""
        texts = self._link.pipeline([("HGET", f"{keys.ARRIVAL}{hook} {x}", "record") for x in ids])
        found = zip(ids, texts, strict=True)
        return [{**from_json(text), "hook": hook, "id": x} for x, text in found if text]

    def newest(self, hook: str) -> Iterator[Record]:
        for ids in History(self._link)._pages(keys.ARRIVALS + hook):
            yield from self.records(hook, ids)

    def event(self, record: Record, values: Values) -> Event:
        """Raise NotFound if the run that holds its payload is in another host's archive."""
        key, held = f"{keys.ARRIVAL}{record['hook']} {record['id']}", record.get("held")
        payload = values.load(*held) if held else self._link.call("HGET", key, "payload")
        kept = {x: record[x] for x in ("type", "key", "time", "emits", "variant") if x in record}
        return Event(record["id"], payload.decode() if payload else None, **kept)


def _spec(arrival: Arrival, route: int, before: list[Command]) -> Record:
    """A large payload goes into `before`, since the script would take long to decode it."""
    event, (job, run) = arrival.event, arrival.poll or (None, None)
    spec = _present(
        route=route,
        source=arrival.source,
        token=arrival.token,
        job=job,
        run=run,
        **{name: getattr(event, name) for name in Event.__slots__},
    )
    if event.payload:
        spec["size"] = len(text := event.payload.encode())
        if len(text) > INLINE_BYTES:
            key, name = keys.STAGED + arrival.token, f"value:event:{arrival.token}"
            before += [("HSET", key, name, text), ("EXPIRE", key, _STAGED_SECONDS)]
            spec |= {"staged": key, "field": name}
            del spec["payload"]
    return spec


def _present(**values: Any) -> Record:
    """Lua takes JSON's null for true."""
    return {name: value for name, value in values.items() if value is not None}
