"""What callers do with runs: start them, wait for them, cancel, retry and answer them."""

import re
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_core import from_json

from duly.errors import Conflict, DulyError, InvalidValue, LedgerFault, NotFound, Unavailable
from duly.graph import Graph
from duly.graph.semaphores import Semaphore
from duly.history.rows import digest_of
from duly.ledger import keys, replies, values
from duly.ledger.connection import Connection, Request
from duly.ledger.graphs import Graphs, milliseconds
from duly.ledger.recall import Recall
from duly.ledger.records import (
    ALERT_PRIORITY,
    Address,
    JobSpec,
    MessageRecord,
    RetrySpec,
    Rewind,
    RunRecord,
    RunSpec,
    Value,
)
from duly.secrets import storable

MAX_ID_LENGTH, _MAX_TEXT = 200, 1000
_SCRIPT_RUNS, _SCRIPT_BYTES = 100, 2**20  # for one request
# The ids that duly makes: by `new_id`, for child runs, and for jobs' slots and events. The ids of
# Celery's tasks are UUIDs of version 4, and never match.
_OWN_ID = re.compile(r"\w{8}-\w{4}-[58]\w{3}-\w{4}-\w{12}|[\w.-]+@([\d-]+T[\d:]+Z|[\da-f-]{20,})")


@dataclass(slots=True)
class NewRun:
    """A run that is ready to be recorded. Times are seconds; `RunOptions` describes the fields."""

    name: str
    graph: Graph
    arguments: bytes  # [args, kwargs] as JSON
    semaphores: Sequence[Semaphore] = ()
    priority: int | None = None
    delay: float | None = None
    at: float | None = None
    expires: float | None = None
    slot: int | None = None
    job: JobSpec | None = None
    retry: RetrySpec | None = None
    followers: Sequence["NewRun"] = ()
    sample: int | None = None
    shadow: bool = False
    tags: dict[str, str] | None = None
    fair: str | None = None
    host: str | None = None  # only for a run whose steps all have host="preferred"
    caller: str | None = None
    rewind: Rewind | None = None
    headers: Value | None = None
    sender: Value | None = None
    messages: dict[Address, MessageRecord] | None = None
    fields: values.Fields = field(default_factory=dict)  # the large values that those refer to

    def template(self) -> RunSpec:
        """Return the run as the scripts take it, but for its id and its input."""
        template = {
            "name": self.name,
            "graph": self.graph.hash,
            "semaphores": self.semaphores or None,
            "exclusive": any(semaphore["kind"] == "lock" for semaphore in self.semaphores) or None,
            "priority": self.priority,
            "delay": milliseconds(self.delay),
            "due": milliseconds(self.at),
            "expires": milliseconds(self.expires),
            "slot": self.slot,
            "job": self.job,
            "retry": self.retry,
            "rewind": self.rewind,
            "finalizer": self.graph.finalizer,
            "headers": self.headers,
            "sender": self.sender,
            "messages": self.messages or None,
            "sample": self.sample,
            "shadow": self.shadow or None,
            "tags": self.tags or None,
            "fair": self.fair,
            "host": self.host,
            "caller": self.caller,
            "followers": [follower.template() for follower in self.followers] or None,
        }
        return cast(RunSpec, {name: x for name, x in template.items() if x is not None})

    def spec(self, run: str, fields: values.Fields) -> RunSpec:
        fields |= self.fields
        return spec_of(self.template(), self.arguments, run, fields)

    def graphs(self) -> list[Graph]:
        return [self.graph, *(graph for other in self.followers for graph in other.graphs())]


def spec_of(template: RunSpec, arguments: bytes, run: str, fields: values.Fields) -> RunSpec:
    """Complete a template. Large input goes into `fields`."""
    # Under a name of its own, or a second caller's input would overwrite the first one's.
    name = f"input:{uuid.uuid4().hex}" if len(arguments) > values.INLINE_BYTES else ""
    return template | {"id": run, "input": values.pack_arguments(arguments, name, fields)}


class Submission:
    """A new run with its id, as the scripts take it. `named` means that its caller chose the id."""

    __slots__ = ("fields", "id", "new_run", "spec")

    def __init__(self, new_run: NewRun, run: str | None = None, *, named: bool = True) -> None:
        self.new_run, self.id = new_run, new_id() if run is None else checked_id(run)
        self.fields: values.Fields = {}
        self.spec = new_run.spec(self.id, self.fields)
        if named and run is not None:  # so that the id stays taken once the run is archived
            self.spec["named"] = True


class Runs:
    def __init__(self, connection: Connection, graphs: Graphs, stored: values.Values) -> None:
        self._connection, self._graphs, self._values = connection, graphs, stored
        self._recall = Recall(connection, graphs, stored.store)

    def submit(self, new_run: NewRun, run: str | None = None, *, named: bool = True) -> str:
        """Record a run and return its id. The same id with the same input is the same run."""
        return self.record(Submission(new_run, run, named=named))

    def record(self, given: Submission) -> str:
        new_run = given.new_run
        if new_run.followers:
            self._graphs.store(*new_run.graphs())
        request: Request = {"run": given.spec}
        if new_run.priority == ALERT_PRIORITY:
            request["even_if_full"] = True
        before = list(values.store(given.id, given.fields))
        reply = self._connection.run(replies.SUBMIT, request, before)
        if reply["outcome"] == "no graph":
            self._graphs.store(new_run.graph)
            reply = self._connection.run(replies.SUBMIT, request)
        return self._check_reply(given, reply)

    def submit_many(self, runs: Sequence[Submission]) -> list[str | Exception]:
        """Record runs in order, many to a request. Return each one's id, or why it was refused."""
        results: list[str | Exception] = []
        try:
            for chunk in _requests(runs):
                results += self._submit_chunk(chunk)
        except Unavailable as error:
            results += [error] * (len(runs) - len(results))
        return results

    def _submit_chunk(self, chunk: Sequence[Submission]) -> list[str | Exception]:
        before = [command for x in chunk for command in values.store(x.id, x.fields)]
        # The script asks for a run's own graph if it lacks that, but not for its followers'.
        if graphs := [y for x in chunk if x.new_run.followers for y in x.new_run.graphs()]:
            self._graphs.store(*graphs)
        try:
            request = {"runs": [x.spec for x in chunk]}
            outcomes = self._connection.run(replies.SUBMIT_MANY, request, before)["outcomes"]
        except InvalidValue as error:  # of one of them, which must not fail the others
            return [error] if len(chunk) == 1 else [y for x in chunk for y in self.submit_many([x])]
        results: list[str | Exception] = []
        lacking = [x for x, y in zip(chunk, outcomes, strict=True) if y["outcome"] == "no graph"]
        self._graphs.store(*(x.new_run.graph for x in lacking))
        again = iter(self._submit_chunk(lacking) if lacking else ())
        for given, reply in zip(chunk, outcomes, strict=True):
            try:
                is_new = reply["outcome"] == "no graph"
                results.append(next(again) if is_new else self._check_reply(given, reply))
            except DulyError as error:
                results.append(error)
        return results

    def _check_reply(self, given: Submission, reply: replies.SubmitReply) -> str:
        if (outcome := reply["outcome"]) == "created":
            return given.id
        if outcome == "too many tags":
            raise InvalidValue(f"With those it inherits, {given.new_run.name} has over 50 tags.")
        if outcome == "damaged":
            raise LedgerFault(f"Run {given.id} could not be recorded. `duly inbox` says why.")
        self.compare(given, reply.get("digest"))
        return given.id

    def taken(self, runs: Sequence[str]) -> set[str]:
        """Return those of some ids that a run has, or had before it was archived."""
        found = self._connection.pipeline([("EXISTS", keys.RUN + x, keys.ID + x) for x in runs])
        return {run for run, count in zip(runs, found, strict=True) if count}

    def fill(self, new_run: NewRun, run: str, cut: dict[str, Any] | None) -> bool:
        """Start a slot's run, unless it has one that was not merely passed over.

        `cut` says how to split the record of a range that covers it; see lua/fill.lua.
        """
        record = self.find(run)
        if record and (record["state"] != "skipped" or "started" in record):
            return False
        if cut:
            self._recall.one(cut["id"])
        fields: values.Fields = {}
        self._graphs.store(*new_run.graphs())
        request = {"run": new_run.spec(run, fields), "token": uuid.uuid4().hex}
        request |= {"range": cut} if cut else {}
        return bool(
            self._connection.run(replies.FILL, request, list(values.store(run, fields)))["started"]
        )

    def find(self, run: str) -> RunRecord | None:
        text = self._connection.call("HGET", keys.RUN + run, "run")
        if text is None and (archived := self._values.store.summaries([run])):
            return read_run(run, archived[run][0]) | {"archived": True}
        return None if text is None else read_run(run, text)

    def get(self, run: str) -> RunRecord:
        if (record := self.find(run)) is None:
            raise NotFound(f"No run has the id {run!r}. `duly runs` lists them.")
        return record

    def task_state(self, run: str) -> bytes | None:
        """Return the state and the details that one of a run's tasks has last given Celery."""
        value = self._connection.call("HGET", keys.RUN + run, keys.TASK_STATE)
        return None if value is None else self._values.load(run, value.decode())

    def is_taken(self, run: str) -> bool:
        """Whether Redis has a run of this id, or remembers that a caller chose it for one."""
        return bool(self._connection.call("EXISTS", keys.RUN + run, keys.ID + run))

    def is_likely(self, run: str) -> bool:
        """Whether an id is taken for a run's, and not a plain task's, without asking history."""
        return bool(_OWN_ID.fullmatch(run)) or self.is_taken(run)

    def wait(self, run: str, timeout: float | None = None) -> RunRecord:
        """Return a run's record once it has ended, or as it stands after `timeout` seconds."""
        deadline = time.monotonic() + (1e9 if timeout is None else timeout)

        def listen() -> RunRecord:
            with self._connection.subscribed(
                keys.done(run, self._connection.address.db)
            ) as receive:
                # Read after subscribing, or the end could fall between the two. Read again now and
                # then, since a connection that has silently died brings no news.
                while "ended" not in (record := self.get(run)):
                    if (left := deadline - time.monotonic()) <= 0:
                        break
                    if news := receive(min(left, 5)):
                        return read_run(run, news)
                return record

        record = self.get(run)
        while "ended" not in record and time.monotonic() < deadline:
            try:
                record = listen()
            except Unavailable:  # the run outlives an outage, and so does the wait for it
                time.sleep(0.1)
        return record

    def cancel(
        self, run: str, reason: str, *, graceful: bool = False, generation: int | None = None
    ) -> bool:
        """Cancel a run. Return False if it had ended, or has been retried since its `generation`.

        If `graceful`, its running steps may finish.
        """
        self.get(run)
        request: Request = {"run": run, "reason": storable(reason, _MAX_TEXT), "graceful": graceful}
        request["token"] = uuid.uuid4().hex
        if generation is not None:
            request["generation"] = generation
        return bool(self._connection.run(replies.CANCEL, request)["cancelled"])

    def skip_unstarted(self, run: str, reason: str) -> bool:
        """Return False if the run has started or ended."""
        request = {"run": run, "reason": reason, "token": uuid.uuid4().hex, "skip": True}
        return bool(self._connection.run(replies.CANCEL, request)["cancelled"])

    def retry(
        self,
        run: str,
        redo: Iterable[str] = (),
        *,
        generation: int | None = None,
        graph: Graph | None = None,
    ) -> bool:
        """Start an ended run again. Return False if some of its steps have yet to stop.

        Nothing is done if it has been retried since its `generation`.
        """
        if "forgotten" in (record := self.get(run)):
            raise DulyError(f"Run {run} has been forgotten, so it has no input to be retried with.")
        generation = record.get("generation", 0) if generation is None else generation
        request: Request = {"run": run, "generation": generation}
        if graph:
            self._graphs.store(graph)
            request["graph"] = graph.hash
        self._recall.family(run)
        if names := dict.fromkeys(redo, True):
            request["redo"] = names
        outcome = self._connection.run(replies.RETRY, request)["outcome"]
        if outcome == "chord_ended":
            raise DulyError(
                f"Run {run} is a part of a chord that has failed already, so a retry would not run "
                "the chord's body. Send the chord again."
            )
        return outcome == "retried"

    def emit(self, event: str, payload: bytes) -> int:
        """Record an event. Return how many steps were waiting for it."""
        request = {"event": event, "payload": payload.decode(), "keep": keys.KEEP_MS}
        return int(
            self._connection.run(replies.EMIT, request | {"token": uuid.uuid4().hex})["woken"]
        )

    def decide(
        self,
        run: str,
        address: str,
        *,
        approved: bool,
        by: str,
        note: str | None,
        edit: bytes | None,
        version: str | None = None,
    ) -> bool:
        """Answer a step that waits in the inbox. Return False if it no longer does."""
        fields: values.Fields = {}
        token = uuid.uuid4().hex
        request = {"entry": f"{address} {run}", "approved": approved, "by": by, "token": token}
        request |= {"keep": keys.KEEP_MS} | (
            {"note": storable(note, 10 * _MAX_TEXT)} if note else {}
        )
        if version:
            request["version"] = version
        if edit is not None:
            request["edit"] = values.pack(edit, f"edit:{token}", fields, "The edit")
        reply = self._connection.run(replies.DECIDE, request, list(values.store(run, fields)))
        return bool(reply["outcome"] == "decided")

    def compare(self, given: Submission, digest: str | None = None) -> None:
        """Raise Conflict unless the run that has this id already is the same run."""
        new_run, run, fields = given.new_run, given.id, given.fields
        record, stored = self._connection.call("HMGET", keys.RUN + run, "run", "input")
        if fields and stored != given.spec["input"].encode():
            self._connection.call("HDEL", keys.RUN + run, *fields)
        if record and "forgotten" in from_json(record):
            return  # nothing is kept to compare
        if record:
            name, first = from_json(record)["name"], self._values.load(run, stored.decode()[1:])
            same = first == new_run.arguments or from_json(first) == from_json(new_run.arguments)
        elif digest := digest or (self._connection.call("GET", keys.ID + run) or b"").decode():
            name, same = (
                digest.partition(" ")[2],
                digest == digest_of(new_run.name, new_run.arguments),
            )
        else:
            return  # it has been forgotten or has just left, and nothing is kept to compare
        if name != new_run.name:
            raise Conflict(f"The id {run!r} belongs to a run of {name!r}. Choose another id.")
        if not same:
            raise Conflict(f"Run {run!r} was started with other input. Choose another id.")


def _requests(runs: Sequence[Submission]) -> Iterator[list[Submission]]:
    """Divide runs among requests, by their number and the size of their input."""
    chunk, size = list[Submission](), 0
    for run in runs:
        chunk.append(run)
        size += len(run.new_run.arguments)
        if size > _SCRIPT_BYTES or len(chunk) == _SCRIPT_RUNS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def new_id() -> str:
    """Return a random UUID of version 8, which a host can tell from a task's id by its form."""
    text = str(uuid.uuid4())
    return f"{text[:14]}8{text[15:]}"


def read_run(run: str, text: str | bytes) -> RunRecord:
    record: RunRecord = from_json(text)
    record["id"] = run
    return record


def checked_id(run: object) -> str:
    text = str(run)
    if not 0 < len(text) <= MAX_ID_LENGTH or not text.isprintable():
        raise InvalidValue(
            f"{text[:40]!r} cannot be a run's id. Use 1 to {MAX_ID_LENGTH} printable characters."
        )
    return text
