"""What a `link_error` task is called with."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import Signature, ismethod
from typing import Any

from celery.app.task import Context
from pydantic_core import from_json

from duly.celery import kombu_json
from duly.celery.exceptions import rebuild
from duly.celery.registry import AnyTask
from duly.ledger.records import split_address
from duly.worker.attempt import Attempt


def takes_error(attempt: Attempt) -> bool:
    """Whether an attempt's first argument is the error that has ended its run."""
    claim = attempt.claim
    opens = attempt.graph.opens_handler(claim.number)
    return opens and not attempt.node.immutable and not claim.called


def wants_details(
    task: AnyTask, signature: Signature, args: Sequence[object], kwargs: Mapping[str, object]
) -> bool:
    """Whether it takes a request, an exception and a traceback before `args`, and not just an id."""

    def takes(count: int) -> bool:
        with suppress(TypeError):
            return bool(signature.bind(*range(count), *args, **kwargs))
        return False

    # Celery gives a bound task only the id, so one that can be called that way expects it.
    bound = ismethod(getattr(task, "__wrapped__", None))
    return takes(3) and not (bound and takes(1))


def details(attempt: Attempt, error: bytes) -> list[Any]:
    record = from_json(error)
    return [_failed_request(attempt), rebuild(record), record.get("traceback")]


def _failed_request(attempt: Attempt) -> Context:
    """Describe the step that failed. Its id is the run's, which is what `AsyncResult` knows."""
    ledger, run = attempt.context.ledger, attempt.claim.run
    record = ledger.runs.get(run)
    address = record.get("handling") or record["failed"]
    frame, number, _ = split_address(address)
    graph = ledger.graph_of(run, frame)
    step = ledger.history.step(run, address)
    name = graph.positions[number].node.name
    request = Context(id=run, root_id=run, task=name, retries=step.get("retries", 0))
    args: list[bytes] = []
    kwargs: dict[str, bytes] = {}
    if name in attempt.context.app.definitions:
        claim = attempt.claim._replace(
            graph=graph.hash, address=address, input=step["input"], called=step.get("called", False)
        )
        args, kwargs = Attempt(attempt.context, claim).arguments()
    request.args, request.kwargs = kombu_json.load_arguments(args, kwargs)
    return request
