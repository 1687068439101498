"""Turns a call of a step or a canvas into a graph with its input, and its result back into Python."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from celery.canvas import Signature
from pydantic import BaseModel
from pydantic_core import from_json, to_json

from duly.celery import inputs, kombu_json, registry
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.celery.exceptions import rebuild
from duly.celery.registry import RegisteredFunction, RegisteredStep
from duly.errors import Skip, UsageError
from duly.graph import Chain, Graph, Node
from duly.graph.contracts import dump
from duly.graph.nodes import all_nodes
from duly.worker.attempt import Attempt
from duly.worker.control_flow import ItemError
from duly.worker.live_functions import Call

_NOTHING = b"[[],{}]"


class CallFailed(Exception):
    """The cause of an exception that a call has raised. Its text is the step's own traceback."""

    position: int


def of_step(
    engine: Engine,
    caller: Attempt,
    step: RegisteredStep,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Call:
    _require_known(caller, step.name)
    graph = engine.graph(step, caller.node.queue, caller.node.time_limit)
    text, load = step.contract.dump_arguments(args, kwargs), step.contract.load_output
    return Call(step.name, step.name, _digest(step.name.encode() + text), graph, text, load)


def of_canvas(engine: Engine, caller: Attempt, canvas: Signature[Any], args: Sequence[Any]) -> Call:
    flow = registry.tasks[caller.node.step]
    if isinstance(flow, RegisteredFunction) and flow.rerun and isinstance(canvas, Signature):
        canvas = canvas.clone().set(rerun=True)  # type: ignore[call-arg]
    chain = compile_canvas(canvas, flow.name, returned=True)
    for node in all_nodes(chain):
        _require_known(caller, node.step)
    graph = Graph(engine.bind(chain, caller.node.queue, caller.node.time_limit), caller.claim.run)
    name = " | ".join(node.name for node in chain)
    write = kombu_json.dump_input if graph.adopts else dump
    text = write([args, {}], f"The input of {name}") if args else _NOTHING
    inputs.check(engine.app, chain, (args, {}), text, adopts=graph.adopts, by_name=False)
    shape = to_json(_shape(chain))
    digest = _digest(shape + to_json(arguments_of(chain)) + text)
    return Call(name, shape.decode(), digest, graph, text, partial(_load, chain, args))


def of_timer(caller: Attempt, seconds: float) -> Call:
    graph = Graph([Node("sleep", delay=round(max(0, seconds), 3))], caller.claim.run)
    return Call("sleep", "sleep", "sleep", graph, _NOTHING, from_json)


def outcome(call: Call) -> Any:
    """Return an ended call's output, or raise. A replay does the same, from the same record."""
    assert call.result
    record, position, text = call.result
    if "output" in record:
        return call.load(text)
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


def arguments_of(chain: Chain) -> list[Any]:
    """Return all that a canvas itself gives to its nodes. Queues, limits and times are left out."""
    return [[node.args, node.kwargs, node.text, node.cases] for node in all_nodes(chain)]


def _shape(chain: Chain) -> list[Any]:
    return [[node.kind, node.step, *map(_shape, node.branches)] for node in chain]


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=12).hexdigest()


def _require_known(caller: Attempt, name: str) -> None:
    is_step = isinstance(registry.tasks.get(name), RegisteredStep)
    if is_step and name not in caller.context.app.definitions:
        raise UsageError(
            f"The step {name} was defined while {caller.node.step} was running, so no worker knows "
            "it. Define or import it at the top of a module, as you would a constant."
        )


def _load(chain: Chain, given: Sequence[Any], text: bytes) -> Any:
    """Give a canvas's output the types that its last steps are annotated with."""
    makers = [x for x in chain if not x.through and x.kind not in ("sleep", "approval")]
    if not makers:  # it has passed its input on, which a person may have edited
        if given and isinstance(given[0], BaseModel):
            return type(given[0]).model_validate_json(text, by_name=True)
        is_same = given and from_json(dump(given[0], "The value")) == from_json(text)
        return given[0] if is_same else from_json(text)
    node = makers[-1]
    if node.kind in ("step", "child"):
        task = registry.tasks.get(node.step)
        if isinstance(task, RegisteredStep) and task.load_output:
            return task.load_output(node, text)
        if contract := registry.contract_of(node.step):
            return contract.load_output(text)
        return _load(task.chain, (), text) if task else kombu_json.load(text)
    value, inner = from_json(text), given if node is chain[0] else ()
    if node.kind == "first":
        branch = node.branches[node.cases.index(value[0])]
        return [value[0], _load(branch, inner, to_json(value[1]))]
    if node.kind == "group":
        pairs = zip(node.branches, value, strict=True)
        return [_load(branch, inner, to_json(part)) for branch, part in pairs]
    if node.kind == "each":
        return [_load_item(node, item) for item in value]
    return value


def _load_item(each: Node, item: Any) -> Any:
    if each.keeps_errors and isinstance(item, dict) and item.keys() == {"error", "message"}:
        return ItemError(**item)
    if each.batch:
        return _load(each.branches[0], (), to_json([item]))[0]
    return _load(each.branches[0], (), to_json(item))
