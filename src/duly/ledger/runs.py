"""What callers do with runs: start them, wait for them, and step in."""

import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from duly.errors import Conflict, InvalidValue, NotFound, Unavailable
from duly.graph import Graph
from duly.ledger import keys, values
from duly.ledger.graphs import Graphs, milliseconds
from duly.ledger.link import Link
from duly.ledger.recall import Recall, claim_of
from duly.policies.gates import Gate
from duly.secrets import storable

Record = dict[str, Any]  # as the scripts store it; lua/lib has the fields
MAX_ID_LENGTH, _MAX_TEXT = 200, 1000


@dataclass(slots=True)
class Launch:
    """A run that is ready to be recorded."""

    name: str
    graph: Graph
    arguments: bytes  # [args, kwargs] as JSON
    gates: Sequence[Gate] = ()
    priority: int | None = None
    delay: float | None = None
    at: float | None = None
    expires: float | None = None
    slot: int | None = None
    job: Record | None = None  # for a job's run: its failure policy; lua/lib/jobs.lua reads it
    followers: Sequence["Launch"] = ()
    sample: int | None = None  # run on only so many items, send nothing, and save no state
    shadow: bool = False  # run in full, but send nothing and save no state
    rewind: Record | None = None  # where its work starts over; see stages/rewinding.py

    def template(self) -> Record:
        """Return the run as the scripts take it, but for its id and its input."""
        template = {
            "name": self.name,
            "graph": self.graph.hash,
            "gates": self.gates or None,
            "guarded": any(gate.get("lock") for gate in self.gates) or None,
            "priority": self.priority,
            "delay": milliseconds(self.delay),
            "due": milliseconds(self.at),
            "expires": milliseconds(self.expires),
            "slot": self.slot,
            "job": self.job,
            "rewind": self.rewind,
            "sample": self.sample,
            "shadow": self.shadow or None,
            "followers": [follower.template() for follower in self.followers] or None,
        }
        return {name: value for name, value in template.items() if value is not None}

    def spec(self, run: str, fields: values.Fields) -> Record:
        return spec_of(self.template(), self.arguments, run, fields)

    def graphs(self) -> list[Graph]:
        return [self.graph, *(graph for other in self.followers for graph in other.graphs())]


def spec_of(template: Record, arguments: bytes, run: str, fields: values.Fields) -> Record:
    """Complete a template. Large input goes into `fields`."""
    # Under a name of its own, or a second caller's input would overwrite the first one's.
    name = f"input:{uuid.uuid4().hex}" if len(arguments) > values.INLINE_BYTES else ""
    return template | {"id": run, "input": values.pack_arguments(arguments, name, fields)}


class Runs:
    def __init__(self, link: Link, graphs: Graphs, stored: values.Values) -> None:
        self._link, self._graphs, self._values = link, graphs, stored
        self._recall = Recall(link, graphs, stored.archive)

    def submit(self, launch: Launch, run: str | None = None) -> str:
        """Record a run and return its id. The same id with the same input is the same run."""
        named, run = run is not None, str(uuid.uuid4()) if run is None else _checked_id(run)
        if launch.followers:
            self._graphs.store(*launch.graphs())
        fields: values.Fields = {}
        request = {"run": launch.spec(run, fields)}
        if named:  # so that the id stays taken once the run is archived
            request["run"]["named"] = True
        reply = self._link.run("submit", request, list(values.store(run, fields)))
        if reply["outcome"] == "no graph":
            self._graphs.store(launch.graph)
            reply = self._link.run("submit", request)
        if reply["outcome"] != "created":
            self._compare(launch, run, request["run"]["input"], fields, reply.get("claim"))
        return run

    def fill(self, launch: Launch, run: str, cut: Record | None) -> bool:
        """Start a slot's run, unless it has one that was not merely passed over.

        `cut` says how to split the record of a range that covers it; see lua/fill.lua.
        """
        record = self.find(run)
        if record and (record["state"] != "skipped" or "started" in record):
            return False
        if cut:
            self._recall.one(cut["id"])
        fields: values.Fields = {}
        self._graphs.store(*launch.graphs())
        request = {"run": launch.spec(run, fields), "token": uuid.uuid4().hex}
        request |= {"range": cut} if cut else {}
        return bool(self._link.run("fill", request, list(values.store(run, fields)))["started"])

    def find(self, run: str) -> Record | None:
        text = self._link.call("HGET", keys.RUN + run, "run")
        if text is None and (archived := self._values.archive.summaries([run])):
            return dict(from_json(archived[run].fields["run"]), archived=True)
        return None if text is None else dict(from_json(text))

    def get(self, run: str) -> Record:
        if (record := self.find(run)) is None:
            raise NotFound(f"No run has the id {run!r}. `duly runs` lists them.")
        return record

    def refuse_if_elsewhere(self, run: str) -> None:
        """For an id that `find` does not know: raise if it is that of a run in another archive."""
        if self._link.call("EXISTS", keys.ID + run):
            raise NotFound(
                f"Run {run} has ended, and is in the archive of another host. Ask there."
            )

    def wait(self, run: str, timeout: float | None = None) -> Record:
        """Return a run's record once it has ended, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)

        def listen() -> Record:
            with self._link.subscribed(keys.done(run, self._link.address.db)) as receive:
                # Read after subscribing, or the end could fall between the two. Read again now and
                # then, since a connection that has silently died brings no news.
                while "ended" not in (record := self.get(run)):
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    if news := receive(min(left, 5)):
                        return dict(from_json(news))
                return record

        record = self.get(run)
        while "ended" not in record and time.monotonic() < deadline:
            try:
                record = listen()
            except Unavailable:  # the run outlives an outage, and so does the wait for it
                time.sleep(0.1)
        return record

    def cancel(self, run: str, reason: str) -> bool:
        """Cancel a run. Return False if it had ended already."""
        self.get(run)
        request = {"run": run, "reason": storable(reason, _MAX_TEXT), "token": uuid.uuid4().hex}
        return bool(self._link.run("cancel", request)["cancelled"])

    def retry(self, run: str, redo: Iterable[str] = ()) -> bool:
        """Start an ended run again. Return False if some of its steps have yet to stop."""
        request = {"run": run, "generation": self.get(run).get("generation", 0)}
        self._recall.family(run)
        if names := dict.fromkeys(redo, True):
            request["redo"] = names
        return bool(self._link.run("retry", request)["outcome"] == "retried")

    def emit(self, event: str, payload: bytes) -> int:
        """Record an event. Return how many steps were waiting for it."""
        request = {"event": event, "payload": payload.decode(), "keep": keys.KEEP_MS}
        return int(self._link.run("emit", request | {"token": uuid.uuid4().hex})["woken"])

    def decide(
        self,
        run: str,
        address: str,
        *,
        approved: bool,
        by: str,
        note: str | None,
        edit: bytes | None,
    ) -> bool:
        """Answer a step that waits in the inbox. Return False if it no longer does."""
        fields: values.Fields = {}
        token = uuid.uuid4().hex
        request = {"entry": f"{address} {run}", "approved": approved, "by": by, "token": token}
        request |= {"keep": keys.KEEP_MS} | (
            {"note": storable(note, 10 * _MAX_TEXT)} if note else {}
        )
        if edit is not None:
            request["edit"] = values.pack(edit, f"edit:{token}", fields, "The edit")
        reply = self._link.run("decide", request, list(values.store(run, fields)))
        return bool(reply["outcome"] == "decided")

    def _compare(
        self, launch: Launch, run: str, given: str, fields: values.Fields, claim: str | None
    ) -> None:
        record, stored = self._link.call("HMGET", keys.RUN + run, "run", "input")
        if fields and stored != given.encode():
            self._link.call("HDEL", keys.RUN + run, *fields)
        if record:
            name, first = from_json(record)["name"], self._values.load(run, stored.decode()[1:])
            same = first == launch.arguments or from_json(first) == from_json(launch.arguments)
        elif claim := claim or (self._link.call("GET", keys.ID + run) or b"").decode():
            name, same = claim.partition(" ")[2], claim == claim_of(launch.name, launch.arguments)
        else:
            return  # it has just been archived, and nothing is kept to compare
        if name != launch.name:
            raise Conflict(f"The id {run!r} belongs to a run of {name!r}. Choose another id.")
        if not same:
            raise Conflict(f"Run {run!r} was started with other input. Choose another id.")


def _checked_id(run: object) -> str:
    text = str(run)
    if not 0 < len(text) <= MAX_ID_LENGTH or not text.isprintable():
        raise InvalidValue(
            f"{text[:40]!r} cannot be a run's id. Use 1 to {MAX_ID_LENGTH} printable characters."
        )
    return text
