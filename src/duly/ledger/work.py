"""What workers do with the ledger: hold leases, claim steps, and report on them."""

import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import Unavailable, UsageError
from duly.ledger import keys, replies, values
from duly.ledger.connection import Command, Connection, Request
from duly.ledger.records import Claim, Outcome, Report
from duly.ledger.replies import ArriveReply, EffectReply, ExchangeReply

HEARTBEAT = 0.5  # seconds between a worker's renewals
_EXCLUSIVE_EXTRA, _USUAL_LEASE = 27, limits.LEASE_SECONDS.default
_WAKEUP_SECONDS = 2  # a wake-up is lost if its executor dies, so idle ones look this often anyway


def lease() -> float:
    """Return the seconds of a worker's silence after which its steps are claimed again."""
    if (seconds := limits.LEASE_SECONDS.value) < 4 * HEARTBEAT:
        raise UsageError(f"{limits.LEASE_SECONDS.setting} is {seconds}. Set it to 2 or more.")
    return seconds


def long_lease() -> float:
    """Return the longer lease of steps that must never run twice at once."""
    return lease() + _EXCLUSIVE_EXTRA


class Commit:
    """A report on a claim, with the large values that must be stored ahead of it."""

    __slots__ = ("fields", "report")

    def __init__(self, claim: Claim, **outcome: Unpack[Outcome]) -> None:
        self.report: Report = {
            "run": claim.run,
            "address": claim.address,
            "attempt": claim.attempt,
            **outcome,
        }
        self.fields: values.Fields = {}

    def update(self, outcome: Outcome) -> None:
        report: Outcome = self.report
        report.update(outcome)

    def pack(self, text: bytes, subject: str = "The value") -> str:
        name = f"{self.report['address']}:{self.report['attempt']}"
        return values.pack(text, name, self.fields, subject)


class ClaimLost(BaseException):
    """This executor's lease has run out, or its claim has gone to another."""


@dataclass
class Sweep:
    gone: Collection[str] = ()
    silent: dict[str, dict[str, Any]] = field(default_factory=dict)
    cancelling: Collection[str] = ()
    next: float | None = None  # seconds until a timer is due
    repair: bool = False  # whether it is this worker's turn
    urgent: int | None = None  # the priority of an urgent step that waits for an executor
    others: dict[str, dict[str, Any]] = field(default_factory=dict)


class ExecutorClient:
    """An executor's client of the ledger. Only one thread at a time may call `exchange`."""

    def __init__(
        self,
        connection: Connection,
        stored: values.Values,
        executor: str,
        ready_queues: Sequence[str],
        priority: int | None = None,
    ):
        """A spare executor has a `priority`. It claims nothing less urgent, and never waits."""
        self.executor, self._priority = executor, priority
        self.cancelling: Collection[str] = ()
        self.caught_up = True  # whether the last exchange left nothing waiting for it
        self.on_timer: Callable[[float], None] = lambda seconds: None
        self._connection, self._values = connection, stored
        self._serve(ready_queues)
        self._registration: Request | None = None  # not yet sent
        self._epoch = 0
        self._lost_a_reply = False  # whether the ledger may hold claims that never reached us

    def _serve(self, ready_queues: Sequence[str]) -> None:
        self._ready_queues = ready_queues
        wakeups = [keys.WAKEUP + ready_queue for ready_queue in ("", *ready_queues)]
        self._wakeup: Command = ("BZPOPMIN", *wakeups, _WAKEUP_SECONDS)

    def register(self, about: dict[str, Any]) -> None:
        self._connection.run(replies.REGISTER, self._request_to_register(about))

    def register_later(self, about: dict[str, object], ready_queues: Sequence[str]) -> None:
        """Register, or change the ready queues, at the start of the next exchange."""
        self._serve(ready_queues)
        self._registration = self._request_to_register(about)

    def _request_to_register(self, about: dict[str, object]) -> Request:
        return {
            "executor": self.executor,
            "ready_queues": self._ready_queues,
            "lease": lease() * 1000,
            "about": to_json(about).decode(),
        }

    def abandon_exchange(self) -> None:
        """An exchange was cut short. The next one gives back whatever that has claimed."""
        self._epoch += 1
        self._lost_a_reply = True

    def await_wakeup(self) -> None:
        self._connection.call(*self._wakeup)

    def exchange(
        self,
        commits: Sequence[Commit],
        *,
        capacity: int = 0,
        batchable: dict[str, bool] | str | None = None,
        continues: bool = True,
        wait: bool = False,
        woken: bool = False,
        once: bool = False,
        known_claims: Callable[[], Iterable[str]] = tuple,
    ) -> list[Claim]:
        """Commit, then claim up to `capacity` steps; lua/exchange.lua describes the rest.

        With `wait`, the server first holds the request until a step is ready. With `once`, an
        outage raises Unavailable.
        """
        request = {
            "executor": self.executor,
            "commits": [x.report for x in commits],
            "capacity": capacity,
        }
        request |= {"batchable": batchable or {}, "continues": continues, "woken": woken or wait}
        if self._priority is not None:
            if wait:
                raise ClaimLost  # a spare executor exits once it is idle
            request |= {"priority": self._priority, "batchable": {}, "continues": False}
        before = _stores(commits) + ([self._wakeup] if wait else [])

        def attempt() -> ExchangeReply:
            if self._registration:
                self._connection.run_once(replies.REGISTER, self._registration)
                self._registration = None
            request["epoch"] = self._epoch
            if self._lost_a_reply:
                request["known_claims"] = dict.fromkeys(known_claims(), True)
            try:
                return self._connection.run_once(replies.EXCHANGE, request, before)
            except Unavailable:
                self._epoch += 1
                self._lost_a_reply |= capacity > 0
                raise

        reply = attempt() if once else self._connection.retrying(attempt)
        if reply.get("gone"):
            raise ClaimLost
        self._lost_a_reply = False
        self._values.recent = {
            (c.report["run"], k): v for c in commits for k, v in c.fields.items()
        }
        self.cancelling, self.caught_up = reply.get("cancelling", ()), reply["caught_up"]
        if "timer" in reply:
            self.on_timer(reply["timer"] / 1000)
        return [Claim(**claim) for claim in reply["claims"]]

    def read_checkpoint(self, claim: Claim, key: str) -> bytes | None:
        """Return a checkpoint's value, if an attempt of this step has stored one."""
        value = self._connection.call("HGET", keys.RUN + claim.run, _checkpoint(claim, key))
        return None if value is None else self._values.load(claim.run, value.decode())

    def checkpoint(self, claim: Claim, key: str, text: bytes) -> None:
        self.store(claim, _checkpoint(claim, key), text, f"The checkpoint {key!r}")

    def approval_request(
        self, claim: Claim, key: str, question: str, draft: str, schema: str
    ) -> Outcome:
        """Return the outcome that asks a person. lua/decide.lua makes the answer a checkpoint."""
        field = _checkpoint(claim, key)
        return Outcome(
            outcome="needs_approval",
            reason=question,
            value=draft,
            schema=schema,
            answer_field=field,
        )

    def store(self, claim: Claim, field: str, text: bytes, subject: str) -> None:
        """Set a field of the claim's run to a value."""
        fields: values.Fields = {}
        value = values.pack(text, uuid.uuid4().hex, fields, subject)
        request = self._fence(claim) | {"field": field, "value": value}
        if self._connection.run(replies.CHECKPOINT, request, list(values.store(claim.run, fields))):
            raise ClaimLost

    def arrive(self, claim: Claim, text: bytes) -> ArriveReply:
        """Announce the output of the last step of a branch; lua/arrive.lua says what for."""
        fields: values.Fields = {}
        value = values.pack(text, f"{claim.address}:{claim.attempt}", fields)
        request = self._fence(claim) | {"value": value}
        return self._connection.run(replies.ARRIVE, request, list(values.store(claim.run, fields)))

    def effect(
        self, claim: Claim, key: str, token: str, action: str, **more: object
    ) -> EffectReply:
        """Move an effect's key along; lua/effect.lua has the actions and the replies."""
        request = {"effect": key, "token": token, "action": action, "keep": keys.KEEP_MS, **more}
        reply = self._connection.run(replies.EFFECT, self._fence(claim) | request)
        if reply.get("outcome") == "stale":
            raise ClaimLost
        return reply

    def state(self, claim: Claim) -> dict[str, str]:
        """Return what the claim's flow or job has kept, with its own run's changes, as JSON."""
        name, key = claim.name, keys.RUN + claim.run
        while True:  # the state moves with its job, which may have been renamed since the claim
            saved, (staged, run) = self._connection.pipeline(
                [("HGETALL", keys.STATE + name), ("HMGET", key, "staged", "run")]
            )
            if not run or name == (name := from_json(run)["name"]):
                break
        pairs = zip(saved[::2], saved[1::2], strict=True)
        return {k.decode(): v.decode() for k, v in pairs} | dict(from_json(staged or b"{}"))

    def _fence(self, claim: Claim) -> dict[str, object]:
        return {"executor": self.executor, "entry": claim.entry, "attempt": claim.attempt}


class Leases:
    """What a worker does on behalf of its executors, and for the ledger as a whole."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def sweep(self, renew: Sequence[str], busy_with: Collection[str] = ()) -> Sweep:
        times = {
            "heartbeat": HEARTBEAT * 1000,
            "lease": _USUAL_LEASE * 1000,
            "longer": _EXCLUSIVE_EXTRA * 1000,
        }
        busy = {"busy_with": dict.fromkeys(busy_with, True)} if busy_with else {}
        reply = self._connection.run(replies.SWEEP, {"renew": renew, **times, **busy})
        silent, others = (
            {name: from_json(about) for name, about in dict(found).items()}
            for found in (reply["silent"], reply["others"])
        )
        due = reply["next"] / 1000 if "next" in reply else None
        return Sweep(
            reply["gone"],
            silent,
            reply["cancelling"],
            due,
            reply["repair"],
            reply.get("urgent"),
            others,
        )

    def publish_limits(self, limits: dict[str, dict[str, Any]]) -> None:
        """Have queued runs go by these limits; lua/limits.lua has their form."""
        self._connection.run(replies.LIMITS, {"limits": limits})

    def report_death(
        self, executor: str, outcomes: Sequence[Commit], cause: str | None, *, charged: bool
    ) -> None:
        request = {
            "executor": executor,
            "commits": [x.report for x in outcomes],
            "charged": charged,
        }
        self._connection.run(
            replies.REPORT_DEATH, request | ({"cause": cause} if cause else {}), _stores(outcomes)
        )


def _checkpoint(claim: Claim, key: str) -> str:
    return f"checkpoint:{claim.address}:{claim.input_generation}:{key}"


def _stores(commits: Sequence[Commit]) -> list[Command]:
    return [
        command for c in commits if c.fields for command in values.store(c.report["run"], c.fields)
    ]
