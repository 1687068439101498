"""One attempt of one step, from its claim to its commit. It does no waiting and knows no process."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from celery.canvas import Signature
from celery.exceptions import Ignore, Retry
from pydantic_core import from_json, to_json

from duly import limits
from duly.errors import InvalidValue, Skip
from duly.graph import Node
from duly.ledger import Ledger, values
from duly.ledger.work import Claim, ClaimLost, Commit, ExecutorClient
from duly.policies.durations import CENTURY, instant
from duly.policies.gates import Gate, fill, kind_of
from duly.policies.steps import DEFAULT_TIME_LIMIT
from duly.runtime import readers, routing
from duly.runtime.failures import failure
from duly.runtime.logs import Log
from duly.runtime.program import Program, Routine
from duly.runtime.state import State
from duly.secrets import references, storable

T = TypeVar("T")
current: ContextVar[Attempt | None] = ContextVar("duly_attempt", default=None)
_UNLIMITED = nullcontext()
# A byte order mark is part of a file's bytes, but not of its text.
_MARKED_TEXT = '"\ufeff'.encode()


@dataclass
class ExecutorContext:
    """What all the attempts of one executor share."""

    program: Program
    ledger: Ledger
    client: ExecutorClient
    after_code: Callable[[Attempt], None] | None = None  # called before an attempt's log is closed


class Pause(BaseException):
    """Ends an attempt with a report of its own, past any `except Exception` in the step."""

    def __init__(self, **report: Any) -> None:
        self.report = report


class Attempt:
    """Creating one reads the step's input, which may wait out an outage. Do it off the clock."""

    routine: Routine
    args: list[Any]
    kwargs: dict[str, Any]
    progress: list[Any] | None = None  # not yet sent
    state: State | None = None  # what the job keeps between runs, once the step has asked for it
    conceals = False  # whether its results are stored with references in place of secrets
    sends = 0  # on sockets, once it has had an effect; see traffic.py
    is_stopping = has_ended = False
    on_guarded: Callable[[], None] | None = None
    request: Any = None  # Celery's, made if anything asks for it
    began = 0.0
    _log: Log | None = None
    _called = False

    def __init__(self, context: ExecutorContext, claim: Claim) -> None:
        self.context, self.claim = context, claim
        self.graph = context.ledger.graphs.load(claim.graph)
        self.position = self.graph.positions[claim.number]
        self.node: Node = self.position.node
        # Whether it runs a user's function, as against only reading a value for the ledger.
        self.has_code = self.node.kind in ("step", "branch")
        self.is_call = values.is_arguments(claim.input)
        needed = claim.called or not self.node.immutable
        stored = claim.input[self.is_call :]
        if self.has_code:
            self.routine = context.program.routines[self.node.step]
        masked, self._pid = self.has_code and self.routine.sends_out, os.getpid()
        self.input = (
            context.ledger.values.load(claim.run, stored, masked=masked) if needed else b"null"
        )

    @classmethod
    def of(cls, context: ExecutorContext, claim: Claim) -> Attempt | Commit:
        """Return the attempt, or its failure if its input cannot be read, which must stop no other."""
        try:
            return cls(context, claim)
        except Exception as error:
            return failure(claim, error, None)

    @property
    def time_limit(self) -> float:
        own = self.node.time_limit or self.routine.policy.time_limit
        return own or DEFAULT_TIME_LIMIT + (self.soft_time_limit or 0)

    @property
    def soft_time_limit(self) -> float | None:
        return self.node.soft_time_limit or self.routine.policy.soft_time_limit

    @property
    def log(self) -> Log:
        if self._log is None:
            self._log = Log(self.claim.address, self.claim.attempt)
        return self._log

    def arguments(self) -> tuple[list[bytes], dict[str, bytes]]:
        """Put what came in before the node's own arguments, as Celery does. Each is JSON."""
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
        fixed = self.has_code and self.routine.is_built_in
        return [*args, *map(to_json, node.args)], kwargs | own if fixed else own | kwargs

    def run(
        self, drive: Callable[[Any], Any], within: AbstractContextManager[Any] = _UNLIMITED
    ) -> Commit:
        """Run the attempt here and now, with the step's code inside `within`.

        `drive` takes an async step's coroutine to its end.
        """
        token = current.set(self)
        try:
            with within:
                result = self.begin()
                result = drive(result) if self.routine.is_async else result
            return self.succeed(result)
        except BaseException as error:
            return self.fail(error)
        finally:
            current.reset(token)

    def begin(self) -> Any:
        """Call the step's code, and return what it returns."""
        if not self.has_code:
            raise Pause(**self._reading(routing.route))
        self.args, self.kwargs = self._reading(self.routine.load)
        gates = self._gates() if self.node.gates or self.routine.limits else []
        if len(gates) > self.claim.gates:
            named = self.routine.contract.named(self.args, self.kwargs)
            raise Pause(
                outcome="keyed", gates=[x | {"name": fill(x["name"], named)} for x in gates]
            )
        self._called = True
        self.context.program.on_start(self)
        return self.routine.call(self, self.args, self.kwargs)

    def _gates(self) -> list[Gate]:
        """Return the node's, and any limit that the step has been given since its run began."""
        kinds = set(map(kind_of, self.node.gates))
        return [*self.node.gates, *(x for x in self.routine.limits if kind_of(x) not in kinds)]

    def as_stored(self, text: bytes) -> bytes:
        return references.conceal(text) if self.conceals else text

    def _leave_if_forked(self, error: BaseException | None) -> None:
        """End a fork that has left the step's function, as it would end at the foot of a script."""
        if os.getpid() == self._pid:
            return
        status = int(error is not None)
        try:
            if isinstance(error, SystemExit):
                status = error.code if isinstance(error.code, int) else int(error.code is not None)
            elif error:
                traceback.print_exception(error)
            sys.stdout.flush()
        finally:
            os._exit(status)

    def _reading(self, read: Callable[[Attempt], T]) -> T:
        """Read the input. Where text is not wanted, a command's text may hold the JSON that is."""
        if self.node.from_text and self.input.startswith(_MARKED_TEXT):
            self.input = b'"' + self.input.removeprefix(_MARKED_TEXT)
        try:
            return read(self)
        except InvalidValue as refusal:
            if not self.node.from_text or self.input[:1] != b'"':
                raise
            try:
                self.input = to_json(from_json(from_json(self.input)))
            except ValueError:
                raise refusal from None
        return read(self)

    def succeed(self, result: Any) -> Commit:
        self._leave_if_forked(None)
        commit = self.commit(outcome="done")
        if self.node.kind == "branch":
            commit.update(routing.choose(self, result))
        elif isinstance(result, Signature):
            graph = self.context.program.compile(result, self)
            limits.VALUE_BYTES.check(len(graph.text), f"The canvas from {self.node.step}")
            self.context.ledger.graphs.store(graph)
            commit["graph"] = graph.hash
        else:
            output = self.routine.contract.dump_output(result, partial(readers.changes, self))
            commit["value"] = commit.pack(self.as_stored(output), f"The output of {self.node.step}")
        if self.state is not None:
            commit.update(self.state.report())
        return self._close(commit, result)

    def fail(self, error: BaseException) -> Commit:
        self._leave_if_forked(error)
        try:
            commit = self._report_on(error)
        except Exception as other:  # such as a retry whose time or arguments cannot be stored
            commit = failure(self.claim, other, None)
        return self._close(commit, error)

    def _report_on(self, error: BaseException) -> Commit:
        if isinstance(error, Pause):
            commit = self.commit(**error.report)
            commit.fields = commit.pop("fields", {})
        elif isinstance(error, ClaimLost):
            commit = self.commit(outcome="stopped")
        elif isinstance(error, Skip | Ignore):
            reason = str(error) or f"{self.node.step} raised {type(error).__name__}"
            commit = self.commit(outcome="skipped", reason=storable(reason, 1000))
        elif isinstance(error, Retry) and getattr(error, "sig", None):  # else it would never end
            commit = self._retry(error)
        else:
            policy = self.routine.policy if self.has_code else None
            delay = policy.retry_delay(error, self.claim.retries) if policy else None
            commit = failure(self.claim, error, delay)
        return commit

    def commit(self, **report: Any) -> Commit:
        return Commit(self.claim.run, self.claim.address, self.claim.attempt, **report)

    def news(self) -> Commit | None:
        """Return the log lines and progress that the ledger has not seen, if there are any."""
        report = self._log.take(last=False) if self._log else {}
        if self.progress:
            report["progress"], self.progress = self.progress, None
        return self.commit(**report) if report else None

    def _retry(self, request: Any) -> Commit:
        """Honour `self.retry()`, which has already counted the retries."""
        when, now = request.when or 0, self.context.ledger.history.now
        delay = max(0, instant(when) - now() if isinstance(when, datetime | str) else when)
        if delay > CENTURY:
            raise InvalidValue(f"{self.node.step} asked for a retry in over a hundred years.")
        commit = failure(self.claim, request.exc or request, delay)
        again = list(request.sig.args), request.sig.kwargs
        # The step may have changed its arguments in place. An errback's cannot be stored.
        if again != ((self.args, self.kwargs) if self.claim.cleanup else self.routine.load(self)):
            text = self.routine.contract.dump_arguments(*again)
            name = f"{self.claim.address}:{self.claim.attempt}:arguments"
            commit["arguments"] = values.pack_arguments(text, name, commit.fields)
        return commit

    def _close(self, commit: Commit, result: Any) -> Commit:
        if self._called:
            self.context.program.on_end(self, commit["outcome"], result)
        self.has_ended = True
        if self.context.after_code and self.has_code:
            self.context.after_code(self)
        if self._log:
            commit.update(self._log.take(last=True))
        return commit


def current_log() -> Log | None:
    attempt = current.get()
    return attempt.log if attempt else None
