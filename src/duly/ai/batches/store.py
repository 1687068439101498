"""Deferred calls and their batches, in the ledger. Everything here blocks.

    duly:deferred:CALL       hash    batch, entry, cap, and `body` until it has a `result` (then expires)
    duly:batch:ID            string  its BatchRecord, until its last call has a result
    duly:batch:ID:calls      set     its calls that have no result yet
    duly:batch:open:GROUP    string  the batch that new calls join (expires)
    duly:batch:named:NAME    string  the batch that a provider has given this name (expires)

A deferred call's reservation has its key as its token.
"""

import hashlib
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict, TypeVar

from pydantic_core import to_json

from duly.budgets.accounts import SpendReply, as_written
from duly.budgets.spend_copy import Balances
from duly.celery.app import current_engine
from duly.chunks import chunks
from duly.graph import Graph, Node
from duly.ledger import Ledger, NewRun, keys, replies, scans
from duly.ledger.connection import Request
from duly.ledger.records import run_in
from duly.ledger.replies import FencedReply
from duly.ledger.scripts import Script
from duly.ledger.spend import Use
from duly.ledger.work import ClaimLost
from duly.secrets import references
from duly.worker.context import current_attempt

NAME = "duly.batch"  # of the step that sees a batch through, and of its runs; lua/lib knows it
DEFERRED, _BATCH = "duly:deferred:", "duly:batch:"
# Well within every provider's limits, and small enough to hold in memory with its results.
_MOST_CALLS, _MOST_BYTES = 10_000, 20_000_000
QUIET, _LONGEST = 5.0, 60.0  # seconds for which a batch gathers: after its latest call, and in all
_NAMED_SECONDS = 7 * 86_400


class BatchRecord(TypedDict):
    """Times are the ledger's, in milliseconds."""

    model: str
    group: str  # as pydantic-ai has it
    opened: int
    latest: int  # when a call last joined
    calls: int  # how many have joined
    bytes: int
    runs: int  # how many have been started for it
    deadline: NotRequired[int]
    closed: NotRequired[bool]
    sending: NotRequired[float]  # when it was last sent: in seconds, by the clock of that host
    missed: NotRequired[int]  # when it was first looked for at the provider since, in vain


class DeferReply(FencedReply, total=False):
    """It is empty for a call that has not been deferred."""

    result: str  # empty if it has been discarded
    cap: int
    batch: str  # the one that it waits in
    run: str  # which sees to that batch
    start: bool  # that run has yet to be started


class BatchReply(FencedReply, total=False):
    batch: BatchRecord  # unless it is finished
    now: int
    closes: int


class Finished(NamedTuple):
    call: str
    uses: Sequence[Use] | None
    result: bytes | None  # None: it was never sent, and is forgotten


Reply = TypeVar("Reply", bound=FencedReply)
_DEFER, _UPDATE = Script("defer_call", DeferReply), Script("update_batch", BatchReply)
_FINISH, _ERASE = Script("finish_calls", SpendReply), Script("erase_calls", replies.Reply)


def call_id(model: str, turn: int) -> str:
    """Name one turn of the current step's conversation, the same way in each attempt."""
    claim = current_attempt().claim
    name = f"{claim.key} {claim.input_generation} {model} {turn}"
    return hashlib.sha256(name.encode()).hexdigest()[:32]


def find(call: str) -> DeferReply:
    return _attended(_fenced(_DEFER, {"call": call}))


def defer(
    call: str, model: str, group: str, body: str, cap: int, deadline: tuple[float, float] | None
) -> None:
    """Add a call to a batch. `deadline` is when, and after how long, it would rather not wait."""
    due, length = deadline or (0, 0)
    about = {"model": model, "group": group} | ({"deadline": round(due * 1000)} if due else {})
    alike = to_json([model, group, current_attempt().node.queue, length])
    request: Request = {
        "call": call,
        "body": references.conceal(body.encode()).decode(),
        "cap": cap,
    }
    request |= {"group": hashlib.sha256(alike).hexdigest()[:32], "batch": uuid.uuid4().hex[:16]}
    request |= {"about": about, "most_calls": _MOST_CALLS, "most_bytes": _MOST_BYTES}
    _attended(_fenced(_DEFER, request | {"slack": (_LONGEST + length / 10) * 1000}))


def forget(calls: Sequence[str]) -> None:
    _call("DEL", *(DEFERRED + call for call in calls))


def discard_result(call: str) -> None:
    """Keep the call itself, since its charge has its name, and it cannot be reserved again."""
    _call("HSET", DEFERRED + call, "result", "")


def erase(ledger: Ledger, run: str) -> None:
    """Erase the requests and replies of an ended run's calls."""
    charges = scans.of_run(ledger.connection, ledger.store, run, f"charge:{DEFERRED}*")
    calls = [name.removeprefix("charge:") for name, _ in charges]
    for page in chunks(calls, 1000):
        ledger.connection.run(_ERASE, {"keys": page})


def update(batch: str, **fields: float) -> BatchReply:
    times = {"quiet": QUIET * 1000, "longest": _LONGEST * 1000}
    return _fenced(_UPDATE, {"batch": batch, "set": fields, **times})


def calls_of(batch: str) -> list[str]:
    return sorted(call.decode() for call in _call("SMEMBERS", f"{_BATCH}{batch}:calls"))


def bodies(calls: Sequence[str]) -> list[str]:
    return [references.reveal(body).decode() for body in _field(calls, "body")]


def abandoned(calls: Sequence[str]) -> list[str]:
    """Return those of the calls whose runs have ended."""
    runs = [run_in(entry.decode()) for entry in _field(calls, "entry")]
    records = current_attempt().context.ledger.history.in_redis(list(set(runs)))
    going = {record["id"] for record in records if "ended" not in record}
    return [call for call, run in zip(calls, runs, strict=True) if run not in going]


def finish(batch: str, finished: Sequence[Finished]) -> Balances:
    calls = [
        {"id": call}
        | ({} if uses is None else {"uses": list(map(as_written, uses))})
        | ({} if result is None else {"result": references.conceal(result).decode()})
        for call, uses, result in finished
    ]
    request = {"batch": batch, "calls": calls, "keep": keys.KEEP_MS}
    return dict(current_attempt().context.ledger.connection.run(_FINISH, request)["accounts"])


def set_owner(name: str, batch: str) -> None:
    _call("SET", f"{_BATCH}named:{name}", batch, "EX", _NAMED_SECONDS)


def owner_of(name: str) -> str | None:
    """Return the batch that a provider is known to have given this name."""
    batch: bytes | None = _call("GET", f"{_BATCH}named:{name}")
    return batch.decode() if batch else None


def _attended(reply: DeferReply) -> DeferReply:
    """Start the batch's run, on the queue of its calls, whose workers have the provider's key."""
    if reply.get("start"):
        attempt = current_attempt()
        node = Node("step", NAME, queue=attempt.node.queue, pinned=True)
        graph = Graph(current_engine().bind([node], attempt.node.queue))
        new_run = NewRun(NAME, graph, to_json([[reply["batch"]], {}]))
        attempt.context.ledger.runs.submit(new_run, reply["run"], named=False)
    return reply


def _fenced(script: Script[Reply], request: Request) -> Reply:
    attempt = current_attempt()
    claim, context = attempt.claim, attempt.context
    fence = {"executor": context.client.executor, "entry": claim.entry, "attempt": claim.attempt}
    if (reply := context.ledger.connection.run(script, request | fence)).get("stale"):
        raise ClaimLost
    return reply


def _field(calls: Sequence[str], name: str) -> list[bytes]:
    connection = current_attempt().context.ledger.connection
    return connection.pipeline([("HGET", DEFERRED + call, name) for call in calls])


def _call(*command: str | int) -> Any:
    return current_attempt().context.ledger.connection.call(*command)
