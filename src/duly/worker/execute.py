"""Runs an attempt: calls the step's code, and turns what it returns or raises into a commit."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

from celery.canvas import Signature
from celery.exceptions import Ignore, Retry
from pydantic_core import from_json, to_json

from duly import limits
from duly.config.durations import CENTURY, instant
from duly.errors import InvalidValue, Skip
from duly.graph.semaphores import fill
from duly.ledger import values
from duly.ledger.work import ClaimLost, Commit
from duly.secrets import storable
from duly.worker import control_flow, downstream, processes
from duly.worker.attempt import Attempt, EndAttempt, current
from duly.worker.failures import failure

T = TypeVar("T")
_NO_LIMITS = nullcontext()
# The start of a JSON string whose text begins with a byte order mark, as some files do.
_TEXT_WITH_BOM = '"\ufeff'.encode()


def run(attempt: Attempt, time_limits: AbstractContextManager[None] = _NO_LIMITS) -> Commit:
    """Run an attempt to its end in this thread. Only the step's code is inside `time_limits`."""
    token = current.set(attempt)
    try:
        with time_limits:
            result = call(attempt)
            if attempt.definition.is_async:
                result = asyncio.run(result)
        return succeed(attempt, result)
    except BaseException as error:
        return fail(attempt, error)
    finally:
        current.reset(token)


def call(attempt: Attempt) -> Any:
    """Call the step's code, and return what it returns: for an async step, its coroutine."""
    if not attempt.has_code:
        raise read_input(attempt, control_flow.decide)
    definition = attempt.definition
    attempt.args, attempt.kwargs = read_input(attempt, definition.load)
    is_report = attempt.node.durable and attempt.claim.cleanup  # which is no call of its task
    if (attempt.node.semaphores or definition.limits) and not is_report:
        _require_semaphores(attempt)
    attempt.was_called = True
    attempt.context.app.on_start(attempt)
    return definition.call(attempt, attempt.args, attempt.kwargs)


def succeed(attempt: Attempt, result: object) -> Commit:
    _exit_if_forked(attempt, None)
    commit, node = attempt.commit(outcome="done"), attempt.node
    if node.kind == "branch":
        commit.update(control_flow.choose(attempt, result))
    elif isinstance(result, Signature):  # the run goes on with this canvas
        graph = attempt.context.app.compile(result, attempt)
        limits.VALUE_BYTES.check(len(graph.text), f"The canvas from {node.step}")
        attempt.context.ledger.graphs.store_to_run(graph)
        commit.report["graph"] = graph.hash
    else:
        contract = attempt.definition.contract
        output = contract.dump_output(result, partial(downstream.changes, attempt))
        commit.report["value"] = commit.pack(
            attempt.as_stored(output), f"The output of {node.step}"
        )
    if attempt.state is not None:
        commit.update(attempt.state.changes())
    return _finish(attempt, commit, result)


def fail(attempt: Attempt, error: BaseException) -> Commit:
    _exit_if_forked(attempt, error)
    try:
        commit = _commit_for(attempt, error)
    except Exception as other:  # such as a retry whose time or arguments cannot be stored
        commit = failure(attempt.claim, other, None)
    return _finish(attempt, commit, error)


def read_input(attempt: Attempt, read: Callable[[Attempt], T]) -> T:
    """Call `read`. If it refuses the text that a command printed, parse that as JSON and retry."""
    if not attempt.node.from_text:
        return read(attempt)
    if attempt.input.startswith(_TEXT_WITH_BOM):
        attempt.input = b'"' + attempt.input.removeprefix(_TEXT_WITH_BOM)
    try:
        return read(attempt)
    except InvalidValue as refusal:
        if attempt.input[:1] != b'"':
            raise
        try:
            attempt.input = to_json(from_json(from_json(attempt.input)))
        except ValueError:
            raise refusal from None
    return read(attempt)


def _require_semaphores(attempt: Attempt) -> None:
    """Send the step back to wait, if it needs semaphores that the ledger did not know to acquire.

    Those are the ones whose names are made from its arguments, and any limit that the step's code
    has gained since the run began.
    """
    node, definition = attempt.node, attempt.definition
    kinds = {x["kind"] for x in node.semaphores}
    needed = [*node.semaphores, *(x for x in definition.limits if x["kind"] not in kinds)]
    if len(needed) > attempt.claim.permits:
        named = definition.contract.named(attempt.args, attempt.kwargs)
        filled = [x | {"name": fill(x["name"], named)} for x in needed]
        raise EndAttempt(outcome="needs_semaphores", semaphores=filled)


def _commit_for(attempt: Attempt, error: BaseException) -> Commit:
    if isinstance(error, EndAttempt):
        commit = attempt.commit(**error.outcome)
        commit.fields = error.fields
        return commit
    if isinstance(error, ClaimLost):
        return attempt.commit(outcome="stopped")
    if isinstance(error, Skip | Ignore):
        reason = str(error) or f"{attempt.node.step} raised {type(error).__name__}"
        return attempt.commit(outcome="skipped", reason=storable(reason, 1000))
    # A bare `raise Retry()` has no signature. Nothing counts those, so it could retry for ever.
    if isinstance(error, Retry) and getattr(error, "sig", None):
        return _retry(attempt, error)
    policy = attempt.definition.policy if attempt.has_code else None
    delay = policy.retry_delay(error, attempt.claim.retries) if policy else None
    return failure(attempt.claim, error, delay)


def _retry(attempt: Attempt, retry: Any) -> Commit:
    """Return the commit for `self.retry()`, which has already checked `max_retries`."""
    claim, definition = attempt.claim, attempt.definition
    when, now = retry.when or 0, attempt.context.ledger.history.now
    delay = max(0, instant(when) - now() if isinstance(when, datetime | str) else when)
    if delay > CENTURY:
        raise InvalidValue(f"{attempt.node.step} asked for a retry in over a hundred years.")
    commit = failure(claim, retry.exc or retry, delay)
    # Load the arguments again, since the step may have changed them in place. Not so for an
    # errback: its request and exception would not compare equal, and cannot be stored.
    original = (attempt.args, attempt.kwargs) if claim.cleanup else definition.load(attempt)
    if (wanted := (list(retry.sig.args), retry.sig.kwargs)) != original:
        text = definition.contract.dump_arguments(*wanted)
        name = f"{claim.address}:{claim.attempt}:arguments"
        commit.report["arguments"] = values.pack_arguments(text, name, commit.fields)
    return commit


def _finish(attempt: Attempt, commit: Commit, result: object) -> Commit:
    context = attempt.context
    if attempt.was_called:
        context.app.on_end(attempt, commit.report["outcome"], result)
    attempt.has_ended = True
    if context.after_code and attempt.has_code:
        context.after_code(attempt)
    attempt.close(commit)
    return commit


def _exit_if_forked(attempt: Attempt, error: BaseException | None) -> None:
    """If the step forked and its child has returned to us, exit as a script's child would."""
    if os.getpid() != attempt.pid:
        processes.exit_fork(error, sys.stderr)
