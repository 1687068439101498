"""How an exception is recorded, and whether its step gets another attempt."""

import sys
import traceback
from pathlib import Path
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, TimeLimitExceeded
from pydantic_core import to_json

from duly.errors import DulyError, Final, worded
from duly.ledger.work import Claim, Commit
from duly.policies.durations import in_words
from duly.policies.steps import StepPolicy
from duly.secrets import storable

_ENGINE = str(Path(__file__).parents[1])
_MESSAGE, _TRACEBACK = 10_000, 50_000


def _is_library(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith((sys.base_prefix, sys.prefix))


def describe(error: BaseException) -> dict[str, Any]:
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
    # With its arguments, a caller's get() can raise an equal exception.
    if len(error.args) < 20 and all(
        isinstance(arg, str | int | float | None) for arg in error.args
    ):
        record["args"] = [storable(a, _MESSAGE) if isinstance(a, str) else a for a in error.args]
    return record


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
