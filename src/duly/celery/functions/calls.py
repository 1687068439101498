"""Turns a call of a step or a canvas into a graph with its input, and gives its result."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from celery.canvas import Signature
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from duly.celery import inputs, kombu_json, registry
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.celery.exceptions import rebuild
from duly.celery.functions import outputs
from duly.celery.registry import AnySignature, RegisteredFunction, RegisteredStep
from duly.errors import InvalidValue, Skip, UsageError
from duly.graph import Chain, Graph, Node
from duly.graph.contracts import dump
from duly.graph.nodes import all_nodes
from duly.worker.attempt import Attempt, current_function
from duly.worker.live_functions import Call

_NOTHING = b"[[],{}]"


class CallFailed(Exception):
    """The cause of an exception that a call has raised. Its text is the step's own traceback."""

    position: int


def of_step(
    engine: Engine,
    caller: Attempt,
    step: RegisteredStep,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Call:
    _require_known(caller, step.name)
    graph = engine.graph(step, caller.node.queue, caller.node.time_limit)
    text, load = step.contract.dump_arguments(args, kwargs), step.contract.load_output
    return Call(step.name, _digest(step.name.encode() + text), graph, text, load)


def of_canvas(
    engine: Engine,
    caller: Attempt,
    canvas: AnySignature,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> Call:
    flow = registry.tasks[caller.node.step]
    if isinstance(flow, RegisteredFunction) and flow.rerun and isinstance(canvas, Signature):
        canvas = canvas.clone().set(rerun=True)  # type: ignore[call-arg]
    chain = compile_canvas(canvas, flow.name, returned=True)
    for node in all_nodes(chain):
        _require_known(caller, node.step)
    graph = Graph(engine.bind(chain, caller.node.queue, caller.node.time_limit), caller.claim.run)
    name = " | ".join(node.name for node in chain)
    write = kombu_json.dump_input if graph.adopts else dump
    text = write([args, kwargs], f"The input of {name}") if args or kwargs else _NOTHING
    inputs.check(engine.app, chain, (args, kwargs), text, adopts=graph.adopts, by_name=False)
    digest = _digest(to_json([shape_of(chain), arguments_of(chain)]) + text)
    return Call(name, digest, graph, text, partial(outputs.load, chain, args))


def of_timer(caller: Attempt, seconds: float) -> Call:
    graph = Graph([Node("sleep", delay=(delay := round(max(0, seconds), 3)))], caller.claim.run)
    return Call("sleep", f"sleep {delay}", graph, _NOTHING, from_json)


def outcome(call: Call) -> Any:
    """Return an ended call's output, or raise. A replay does the same, from the same record."""
    assert call.result
    record, position, text = call.result
    if "output" in record:
        try:
            return call.load(text)
        except (InvalidValue, ValidationError) as unreadable:
            function = current_function()
            assert function
            asyncio._set_running_loop(None)  # in a green pool, other functions share this thread
            function.halt(call, unreadable)
    error: Exception = Skip(record.get("skipped"))
    cause = CallFailed(f"{call.name} was skipped")
    if "error" in record:
        error = rebuild(stored := from_json(text))
        cause = CallFailed(f"in {call.name}\n{stored.get('traceback') or ''}".rstrip())
    cause.position = position
    raise error from cause


def failed_call(error: BaseException | None, depth: int = 0) -> int | None:
    """Return the position of the result that an exception comes from, if it comes from one."""
    if isinstance(error, CallFailed):
        return error.position
    if error is None or depth > 100:
        return None
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    found = [at for member in members if (at := failed_call(member, depth + 1)) is not None]
    return min(found) if found else failed_call(error.__cause__ or error.__context__, depth + 1)


def arguments_of(chain: Chain) -> list[tuple[list[Any], dict[str, Any]]]:
    """Return the args and kwargs that a canvas itself gives to each node. Limits are left out."""
    return [
        (
            [*node.args, *node.cases, *filter(None, [node.text])],
            dict(sorted(node.kwargs.items())) | _options_of(node),
        )
        for node in all_nodes(chain)
    ]


def _options_of(node: Node) -> dict[str, object]:
    """Only its time tells one sleep from another."""
    times = {"seconds": node.delay, "until": node.at} if node.kind == "sleep" else {}
    options = times | {"default": node.default, "keeps_errors": node.keeps_errors or None}
    return {name: value for name, value in options.items() if value is not None}


def shape_of(chain: Chain) -> list[Any]:
    return [
        [x.kind, x.step, x.immutable, x.spread, x.through, *map(shape_of, x.branches)]
        for x in chain
    ]


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def _require_known(caller: Attempt, name: str) -> None:
    is_step = isinstance(registry.tasks.get(name), RegisteredStep)
    if is_step and name not in caller.context.app.definitions:
        raise UsageError(
            f"The step {name} was defined while {caller.node.step} was running, so no worker knows "
            "it. Define or import it at the top of a module, as you would a constant."
        )
