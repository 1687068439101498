"""Canvas primitives that Celery lacks. Each is a signature that canvas.py compiles to one node."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from celery.canvas import Signature
from pydantic import Field

from duly.celery.canvas import CONTROL
from duly.celery.registry import AnySignature
from duly.celery.steps import Seconds
from duly.celery.tasks import Chainable
from duly.config.base import ConfigModel
from duly.config.durations import Duration, instant
from duly.errors import DefinitionError
from duly.graph.contracts import dump
from duly.graph.semaphores import Count, Template

if TYPE_CHECKING:
    Canvas = AnySignature
    """Annotate a step that returns more work with it: `-> int | Canvas`."""
else:
    Canvas = Signature
_NO_DEFAULT = object()
_MOST_BRANCHES = 100  # of a `first`, which one script starts and ends


class _Options(ConfigModel):
    limit: Count | None = None
    batch: Count | None = None
    errors: Literal["fail", "stop", "keep"] = "fail"
    seconds: Duration = 0
    timeout: Duration | None = None
    question: str | None = Field(None, max_length=100_000)
    event: Template = ""


def _control(kind: str, *branches: AnySignature, **fields: object) -> Chainable:
    return Chainable(CONTROL, kwargs={"kind": kind, "branches": list(branches), **fields})


def each(
    canvas: AnySignature,
    *,
    limit: int | None = None,
    batch: int | None = None,
    errors: Literal["fail", "stop", "keep"] = "fail",
) -> Chainable:
    """Run `canvas` for every item of the list that comes in, and give the outputs in order.

    `limit` items are under way at a time. With `batch`, it gets lists of that many items, and the
    lists that it returns are joined.

    If an item fails, the others go on, and then the run fails. After ten failures in a row no more
    start. With `errors="stop"` or `limit=1` it fails at once. With `errors="keep"` it does not, and
    the item gives an ItemError; `duly retry --failed-items` runs those again.
    """
    given = _Options.parse({"limit": limit, "batch": batch, "errors": errors}, "each()")
    # Items that go one at a time may depend on those before them, as in a rollout.
    on_error = {"keeps_errors": errors == "keep", "waits_for_all": errors == "fail" and limit != 1}
    return _control("each", canvas, limit=given.limit, batch=given.batch, **on_error)


def branch(
    chooser: AnySignature,
    cases: AnySignature | Mapping[Any, AnySignature],
    otherwise: AnySignature | None = None,
) -> Chainable:
    """Let the step `chooser` pick a canvas. Both get the value that comes in.

    `cases` maps the step's answers to canvases, or is the one canvas for a true answer. A false
    answer with no `otherwise` passes the value on.
    """
    simple = isinstance(cases, Signature)
    named: Mapping[Any, Any] = {True: cases} if simple else cases
    if not isinstance(named, Mapping) or not named:
        raise DefinitionError(f"branch() needs a canvas, or a dict of them, and got {cases!r}.")
    rest = [] if otherwise is None else [otherwise]
    return _control("branch", *named.values(), *rest, chooser=chooser, cases=list(named))


def first(**branches: AnySignature) -> Chainable:
    """Start every canvas on the value that comes in, and give `[name, output]` of the first to end.

    The others are cancelled, with their child runs and approvals. They give back an event that they
    have taken, unless it woke another step too. Their finished steps are undone only if the run fails
    or is cancelled. If the first to end fails, so does this.
    """
    if not 0 < len(branches) <= _MOST_BRANCHES:
        raise DefinitionError(
            f"first() takes 1 to {_MOST_BRANCHES} canvases by name, as in "
            'first(paid=wait_for("paid"), late=sleep("3d")).'
        )
    return _control("first", *branches.values(), cases=list(branches))


def sleep(seconds: Seconds | datetime) -> Chainable:
    """Wait for a length of time, or until an instant, then pass the value on. It holds no worker."""
    if isinstance(seconds, datetime):
        return _control("sleep", at=instant(seconds))
    return _control("sleep", delay=_Options.parse({"seconds": seconds}, "sleep()").seconds)


def wait_for(
    event: str, *, timeout: Seconds | None = None, default: object = _NO_DEFAULT
) -> Chainable:
    """Wait for an event, and give its payload. After `timeout` give `default`, or else fail.

    In the event's name, {value} is the value that comes in, {field} a field of it, and {run_id}
    the run's id. Fields of those two names are {value.value} and {value.run_id}. Each turn of a loop
    needs an event of its own.
    """
    options = _Options.parse({"event": event, "timeout": timeout}, "wait_for()")
    fallback = None if default is _NO_DEFAULT else dump(default, "The default").decode()
    return _control("wait", text=options.event, timeout=options.timeout, default=fallback)


def approval(question: str = "Approve?", *, timeout: Seconds | None = None) -> Chainable:
    """Put the value that comes in before a person, and pass it on as they approve or edit it.

    A rejection, or no answer within `timeout`, cancels the run.
    """
    options = _Options.parse({"timeout": timeout, "question": str(question)}, "approval()")
    return _control("approval", text=str(question), timeout=options.timeout)
