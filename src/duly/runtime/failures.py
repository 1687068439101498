"""How an exception is recorded, and whether its step gets another attempt."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from kombu.utils import json
from pydantic_core import ValidationError, to_json

from duly.errors import DulyError, Final, worded
from duly.ledger.work import Claim, Commit
from duly.policies.durations import in_words
from duly.policies.steps import StepPolicy
from duly.secrets import redact, redact_value, storable

_ENGINE = str(Path(__file__).parents[1])
_MESSAGE, _TRACEBACK, _MEMBERS, _DEPTH = 100_000, 50_000, 20, 2


def _is_library(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith((sys.base_prefix, sys.prefix))


def describe(error: BaseException, depth: int = 0) -> dict[str, Any]:
    kind = type(error)
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_ENGINE)]
    timed_out = isinstance(error, TimeLimitExceeded | SoftTimeLimitExceeded) and error.args
    try:
        message = str(error.args[0] if timed_out else error)
    except Exception:
        message = "(its __str__ failed)"
    # Of what duly raises on purpose with none of the user's code in it, the message is all.
    ours = isinstance(error, DulyError | TimeLimitExceeded) and all(map(_is_library, trace.stack))
    text = worded({"type": kind.__name__, "message": message}) if ours else "".join(trace.format())
    record: dict[str, Any] = {
        "module": kind.__module__,
        "type": kind.__qualname__,
        "message": storable(message, _MESSAGE),
        "traceback": storable(text, _TRACEBACK),
    }
    # With these, a caller's get() can raise an equal exception.
    record["bases"] = [(base.__module__, base.__qualname__) for base in kind.__mro__[1:-1]]
    if isinstance(error, BaseExceptionGroup):
        members = error.exceptions[:_MEMBERS] if depth < _DEPTH else [Exception("...")]
        record["members"] = [describe(x, depth + 1) | {"traceback": None} for x in members]
    if isinstance(error, ValidationError) and error.error_count() <= _MEMBERS:
        with suppress(ValueError):
            faults = redact_value(json.loads(error.json(include_url=False)))
            record |= (
                {"title": error.title, "faults": faults} if len(str(faults)) < _MESSAGE else {}
            )
    record["details"] = json.dumps(_details(error))
    return record


def _details(error: BaseException) -> dict[str, Any]:
    """Return its arguments and attributes, as far as kombu's JSON can carry them."""
    args: Any = error.args
    if isinstance(error, OSError) and error.filename:  # which `args` leaves out
        args = (error.errno, error.strerror, error.filename, None, error.filename2)
    elif isinstance(error, BaseExceptionGroup):
        args = [error.message]
    attributes = {name: _carried(x) for name, x in list(vars(error).items())[:_MEMBERS]}
    found = {"attributes": {name: x[0] for name, x in attributes.items() if x and name.isascii()}}
    return {**found, "args": whole[0]} if (whole := _carried(list(args))) else found


def _carried(value: Any) -> list[Any]:
    """Return a list of the value without its secrets, or an empty one if it cannot be stored."""
    with suppress(TypeError, ValueError, RecursionError):
        # Bytes would be written as Base64, in which no secret can be seen.
        text = json.dumps(value)
        if len(text) <= _MESSAGE and redact(shown := repr(value)) == shown:
            return [value]
        if len(text) <= _MESSAGE and "__type__" not in text:
            return [redact_value(json.loads(text))]
    return []


def failure(claim: Claim, error: BaseException, delay: float | None) -> Commit:
    """Return the report of a failed attempt. With a `delay`, another follows after it."""
    commit = Commit(claim.run, claim.address, claim.attempt, outcome="failed")
    commit["value"] = commit.pack(to_json(describe(error)))
    if isinstance(error, Final):
        commit["final"] = True
    if delay is not None:
        commit.update(outcome="retry", delay=round(delay * 1000), reason=type(error).__name__)
    return commit


def overrun(step: str, limit: float, *, soft: bool = False) -> Exception:
    kind = SoftTimeLimitExceeded if soft else TimeLimitExceeded
    return kind(f"{step} passed its {'soft ' * soft}time limit of {in_words(limit)}")


def timeout(claim: Claim, step: str, policy: StepPolicy, limit: float) -> Commit:
    error = overrun(step, limit)
    return failure(claim, error, policy.retry_delay(error, claim.retries))
