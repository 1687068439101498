"""Turns an exception into the record that the ledger stores, and into a commit."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from kombu.utils import json
from pydantic_core import ValidationError, to_json

from duly.config.durations import in_words
from duly.errors import DulyError, Final, format_error
from duly.graph.step_policy import StepPolicy
from duly.ledger.records import Claim
from duly.ledger.work import Commit
from duly.secrets import redact, redact_value, storable

_DULY_FOLDER = str(Path(__file__).parents[1])
_MAX_MESSAGE, _MAX_TRACEBACK, _MAX_MEMBERS, _MAX_DEPTH = 100_000, 50_000, 20, 2


def _is_library(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith((sys.base_prefix, sys.prefix))


def describe(error: BaseException, depth: int = 0) -> dict[str, Any]:
    kind = type(error)
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not frame.filename.startswith(_DULY_FOLDER)]
    timed_out = isinstance(error, TimeLimitExceeded | SoftTimeLimitExceeded) and error.args
    try:
        message = str(error.args[0] if timed_out else error)
    except Exception:
        message = "(its __str__ failed)"
    # An error that duly raised on purpose needs no traceback, unless the user's code is in it.
    expected = isinstance(error, DulyError | TimeLimitExceeded) and all(
        map(_is_library, trace.stack)
    )
    text = (
        format_error({"type": kind.__name__, "message": message})
        if expected
        else "".join(trace.format())
    )
    record: dict[str, object] = {
        "module": kind.__module__,
        "type": kind.__qualname__,
        "message": storable(message, _MAX_MESSAGE),
        "traceback": storable(text, _MAX_TRACEBACK),
    }
    # With these, a caller's get() can raise an equal exception.
    record["bases"] = [(base.__module__, base.__qualname__) for base in kind.__mro__[1:-1]]
    if isinstance(error, BaseExceptionGroup):
        members = error.exceptions[:_MAX_MEMBERS] if depth < _MAX_DEPTH else [Exception("...")]
        record["members"] = [describe(x, depth + 1) | {"traceback": None} for x in members]
    if isinstance(error, ValidationError) and error.error_count() <= _MAX_MEMBERS:
        with suppress(ValueError):
            faults = redact_value(json.loads(error.json(include_url=False)))
            record |= (
                {"title": error.title, "faults": faults} if len(str(faults)) < _MAX_MESSAGE else {}
            )
    record["details"] = json.dumps(_details(error))
    return record


def _details(error: BaseException) -> dict[str, object]:
    """Return its arguments and attributes, as far as kombu's JSON can carry them."""
    args: Sequence[object] = error.args
    if isinstance(error, OSError) and error.filename:  # which `args` leaves out
        args = (error.errno, error.strerror, error.filename, None, error.filename2)
    elif isinstance(error, BaseExceptionGroup):
        args = [error.message]
    attributes = {name: _as_json(x) for name, x in list(vars(error).items())[:_MAX_MEMBERS]}
    found: dict[str, object] = {
        "attributes": {name: x[0] for name, x in attributes.items() if x and name.isascii()}
    }
    return {**found, "args": whole[0]} if (whole := _as_json(list(args))) else found


def _as_json(value: object) -> list[object]:
    """Return [value], with its secrets redacted, or [] if it cannot be stored."""
    with suppress(TypeError, ValueError, RecursionError):
        # Bytes would be written as Base64, in which no secret can be seen.
        text = json.dumps(value)
        if len(text) <= _MAX_MESSAGE and redact(shown := repr(value)) == shown:
            return [value]
        if len(text) <= _MAX_MESSAGE and "__type__" not in text:
            return [redact_value(json.loads(text))]
    return []


def failure(claim: Claim, error: BaseException, delay: float | None) -> Commit:
    """Return the commit of a failed attempt. With a `delay` in seconds, the step is retried."""
    commit = Commit(claim, outcome="failed")
    commit.report["value"] = commit.pack(to_json(describe(error)))
    if isinstance(error, Final):
        commit.report["final"] = True
    if delay is not None:
        commit.update(
            {"outcome": "retry", "delay": round(delay * 1000), "reason": type(error).__name__}
        )
    return commit


def time_limit_error(step: str, limit: float, *, soft: bool = False) -> Exception:
    kind = SoftTimeLimitExceeded if soft else TimeLimitExceeded
    return kind(f"{step} passed its {'soft ' * soft}time limit of {in_words(limit)}")


def timeout(claim: Claim, step: str, policy: StepPolicy, limit: float) -> Commit:
    error = time_limit_error(step, limit)
    return failure(claim, error, policy.retry_delay(error, claim.retries))
