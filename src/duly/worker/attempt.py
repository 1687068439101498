"""One attempt of one step: its claim, its input and its definition. execute.py runs it."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Unpack, cast

from celery.app.task import Context
from celery.canvas import Signature
from pydantic_core import from_json, to_json

from duly.graph import Graph
from duly.graph.contracts import Contract
from duly.graph.semaphores import Semaphore
from duly.graph.step_policy import DEFAULT_TIME_LIMIT, StepPolicy
from duly.ledger import Ledger, NewRun, values
from duly.ledger.records import Claim, Outcome
from duly.ledger.work import Commit, ExecutorClient
from duly.secrets import references
from duly.worker.controls import Options
from duly.worker.failures import failure
from duly.worker.live_functions import LiveFunction, LiveFunctions
from duly.worker.logs import Log
from duly.worker.state import State
from duly.worker.updates import UpdateBuffer

Arguments = tuple[list[Any], dict[str, Any]]  # a call's args and kwargs
Limits = dict[str, Semaphore | bool]  # of one step or flow, in the form of lua/limits.lua

current: ContextVar[Attempt | None] = ContextVar("duly_attempt", default=None)


class StepDefinition(ABC):
    """A step's code and options, as this worker has loaded them."""

    name: str
    policy: StepPolicy
    contract: Contract
    is_async: bool
    limits: Sequence[Semaphore] = ()  # its concurrency and rate limits
    is_built_in = False  # one of duly's own, whose arguments in the graph no caller may replace
    takes_json = False  # it expects plain JSON, whatever type the step before it returned
    masks_input = False  # each secret in its input is replaced by the secret's name

    @abstractmethod
    def load(self, attempt: Attempt) -> Arguments:
        """Return the arguments to call with."""

    @abstractmethod
    def call(self, attempt: Attempt, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Run the step. An async one returns its coroutine."""


class WorkerApp(Hashable, Protocol):
    """What a worker needs from the user's app. celery/worker_app.py implements it."""

    definitions: dict[str, StepDefinition]
    queues: list[str]
    home: str  # this host's name, for the runs that must stay on one host

    def configure(self, options: Options) -> None:
        """Apply what the worker's controls have set."""

    def packages(self) -> set[str]:
        """Return the top-level packages that define steps."""

    def ready_queues(self, *, shared: bool) -> list[str]:
        """Return the ready queues of the `shared` event loop, or else of the sync executors."""

    def limits(self) -> dict[str, Limits]:
        """Return each step's and flow's limits."""

    def first_steps(self, flow: str) -> list[str]:
        """Return the steps that get a flow's input."""

    def compile(self, canvas: Signature[Any], attempt: Attempt) -> Graph:
        """Return the graph of a canvas that a step has returned."""

    def prepare_run(self, flow: str, args: list[object], kwargs: dict[str, object]) -> NewRun:
        """Prepare a child run."""

    def on_process_start(self, index: int) -> None:
        """Called in each new executor process, with its place in the pool."""

    def on_process_end(self) -> None:
        """Called as an executor process exits."""

    def on_start(self, attempt: Attempt) -> None:
        """Called just before a step's code."""

    def on_end(self, attempt: Attempt, outcome: str, result: object) -> None:
        """Called after a step's code, with what it returned or raised."""


@dataclass
class ExecutorContext:
    """What all the attempts of one executor share."""

    app: WorkerApp
    ledger: Ledger
    client: ExecutorClient
    after_code: Callable[[Attempt], None] | None = None  # called before an attempt's log is closed
    functions: LiveFunctions = field(default_factory=LiveFunctions)


class EndAttempt(BaseException):
    """Ends an attempt with the given outcome. `except Exception` in a step does not catch it."""

    def __init__(self, fields: values.Fields | None = None, /, **outcome: Unpack[Outcome]) -> None:
        self.outcome, self.fields = outcome, fields or {}


class Attempt:
    """Creating one reads the step's input from Redis, and so may block during an outage.

    Create it before the step's time limit starts.
    """

    definition: StepDefinition  # only if it `has_code`
    args: list[Any]
    kwargs: dict[str, Any]
    state: State | None = None  # `current_run().state`, once the step has asked for it
    request: Context | None = None  # Celery's `self.request`, once the step has asked for it
    pending: BaseException | None = None  # a retry or a replacement that the step has asked for
    # A function flow outlives its turns, so its code has an attempt of its own, which is never committed.
    function: LiveFunction | None = None
    turn: Attempt
    hides_secrets = False  # its results are stored with references in place of secrets
    sends = 0  # how often it has written to a socket; see send_counter.py
    was_called = passed_soft_limit = is_stopping = has_ended = False
    began = 0.0  # on time.monotonic()
    # Tells the supervisor that this step must never run twice at once, as before an effect.
    on_exclusive: Callable[[], None] | None = None
    _log: Log | None = None
    _updates: UpdateBuffer | None = None
    _sent: Commit | None = None

    def __init__(self, context: ExecutorContext, claim: Claim) -> None:
        self.context, self.claim, self.pid = context, claim, os.getpid()
        self.graph = context.ledger.graphs.load(claim.graph)
        self.position = self.graph.positions[claim.number]
        self.node = node = self.position.node
        if claim.message:
            self.node = replace(node, **context.ledger.values.read(claim.run, claim.message))
        # The other kinds of node run no function of the user's: see control_flow.py.
        self.has_code = node.kind in ("step", "branch", "function")
        if self.has_code:
            self.definition = context.app.definitions[node.step]
        # The input is either a call's [args, kwargs], behind a marker, or the previous output.
        self.is_call = values.is_arguments(claim.input)
        self.input = b"null"
        if claim.called or not node.immutable:
            masked = self.has_code and self.definition.masks_input
            stored = claim.input[self.is_call :]
            self.input = context.ledger.values.load(claim.run, stored, masked=masked)

    @classmethod
    def of(cls, context: ExecutorContext, claim: Claim) -> Attempt | Commit:
        """Return the attempt, or a failure to commit if its input cannot be read."""
        try:
            return cls(context, claim)
        except Exception as error:
            return failure(claim, error, None)

    @property
    def hostname(self) -> str:
        """The name of its Celery worker."""
        return self.context.client.executor.rpartition("#")[0]

    @property
    def time_limit(self) -> float:
        own = self.node.time_limit or self.definition.policy.time_limit
        return own or DEFAULT_TIME_LIMIT + (self.soft_time_limit or 0)

    @property
    def soft_time_limit(self) -> float | None:
        return self.node.soft_time_limit or self.definition.policy.soft_time_limit

    @property
    def log(self) -> Log:
        if self.function and not self.function.is_muted:
            return self.turn.log
        if self._log is None:
            self._log = Log(
                self.claim.address, self.claim.attempt, takes_prints=not self.node.durable
            )
        return self._log

    @property
    def updates(self) -> UpdateBuffer:
        """What it has to tell the callers that stream its run."""
        if self.function and not self.function.is_muted:
            return self.turn.updates
        if self._updates is None:  # of two threads that come here at once, both get the first one's
            vars(self).setdefault("_updates", UpdateBuffer(self.claim, self.node.name))
        return cast(UpdateBuffer, self._updates)

    def arguments(self) -> tuple[list[bytes], dict[str, bytes]]:
        """Return the input and then the signature's own arguments, as in Celery. Each is JSON."""
        node = self.node
        if node.immutable and not self.claim.called:
            args, kwargs = [], {}
        elif self.is_call or node.spread:
            given = from_json(self.input)
            first, named = given if self.is_call else (given, {})
            args, kwargs = list(map(to_json, first)), {k: to_json(v) for k, v in named.items()}
        else:
            args, kwargs = [self.input], {}
        if self.claim.called or not (node.args or node.kwargs):
            return args, kwargs
        own = {name: to_json(value) for name, value in node.kwargs.items()}
        # A caller must not be able to give a prompt other tools, or a message other channels.
        fixed = self.has_code and self.definition.is_built_in
        return [*args, *map(to_json, node.args)], kwargs | own if fixed else own | kwargs

    def as_stored(self, text: bytes) -> bytes:
        return references.conceal(text) if self.hides_secrets else text

    def commit(self, **outcome: Unpack[Outcome]) -> Commit:
        return Commit(self.claim, **outcome)

    def take_updates(self) -> Commit | None:
        """Return the log lines and updates that the ledger has not seen, if there are any."""
        if "ahead" in (self.claim.function_state or ()):  # the ledger knows of no such claim
            return None
        report: Outcome = self._log.take(last=False) if self._log else {}
        if self._updates:
            report |= self._updates.take()
        return self.commit(**report) if report else None

    def sent(self) -> Commit:
        """Return the messages that it has sent, as a part of its last commit."""
        self._sent = self._sent or self.commit()
        return self._sent

    def close(self, commit: Commit) -> None:
        """Add its messages, and the remaining log lines and updates, to the attempt's last commit."""
        if self._sent:
            commit.update(self._sent.report)
            commit.fields |= self._sent.fields
        if self._log:
            commit.update(self._log.take(last=True))
        if self._updates:
            commit.update(self._updates.take())


def current_function() -> LiveFunction | None:
    """Return the function flow whose own code is running, as against that of one of its steps."""
    attempt = current.get()
    return attempt.function if attempt else None


def current_log() -> Log | None:
    attempt = current.get()
    return attempt.log if attempt else None
