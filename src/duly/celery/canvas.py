"""Compiles a Celery canvas to duly's nodes, with the meaning that Celery gives it."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from celery import Task
from celery.canvas import Signature, maybe_signature
from kombu.utils.functional import maybe_list

from duly import limits
from duly.celery import kombu_json, registry
from duly.celery.options import Options
from duly.celery.registry import AnySignature, AnyTask, RegisteredStep, contract_of
from duly.errors import DefinitionError, InvalidValue
from duly.graph import Chain, Graph, Node, type_check
from duly.graph.contracts import Contract, dump
from duly.graph.nodes import all_nodes, first_nodes
from duly.worker.control_flow import EACH, WAIT_FOR

# The task name in the signatures of primitives.py. Their kwargs are the fields of a node.
CONTROL = "duly.control"


def compile_canvas(canvas: Any, name: str, *, returned: bool = False) -> Chain:
    """Return a flow's canvas, or one that a step has `returned`, as nodes. Refuse a faulty one."""
    try:
        chain = _chain(canvas, 1) or [Node("group")]
        if not returned and canvas["task"] == "celery.group" and _is_group_of_one_group(chain):
            chain = [
                replace(x, handlers=x.handlers + chain[0].handlers) for x in chain[0].branches[0]
            ]
        elif returned and _ends_in_empty_group(canvas):
            chain.append(Node("group"))
        type_check.check(chain, contract_of)
    except (DefinitionError, InvalidValue) as error:
        raise DefinitionError(f"In {name!r}: {error}") from None
    return chain


def runs_eagerly(canvas: AnySignature) -> bool:
    """Whether Celery can run it in the caller. It cannot await a step, nor run duly's primitives."""
    task = registry.tasks.get(canvas["task"])
    if isinstance(task, RegisteredStep):
        return not (task.is_built_in or inspect.iscoroutinefunction(task.function))
    if canvas["task"] in ("celery.chain", "celery.group", "celery.chord"):
        parts = [canvas["kwargs"].get(name) or [] for name in ("tasks", "header", "body")]
        return all(runs_eagerly(x) for part in parts for x in _as_list(part))
    return bool(canvas["task"] != CONTROL)


def _as_list(tasks: object) -> Any:
    return [tasks] if isinstance(tasks, dict) else tasks


def _is_group_of_one_group(chain: Chain) -> bool:
    """Celery gives the caller of a group whose only member ends in a group that inner result."""
    ends = [branch[-1] for branch in chain[0].branches]
    return len(chain) == len(ends) == 1 and ends[0].kind == "group" and not ends[0].through


def _ends_in_empty_group(canvas: AnySignature) -> bool:
    """A chain skips an empty group, except at the end of a replacement, where it gives []."""
    parts = list(canvas["kwargs"]["tasks"]) if canvas["task"] == "celery.chain" else []
    return any(x["task"] == "celery.group" and not list(x["kwargs"]["tasks"]) for x in parts[-1:])


def _signature(canvas: object) -> AnySignature:
    if isinstance(canvas, Task):
        raise DefinitionError(
            f"{canvas.name} is not a signature. Write {type(canvas).__name__}.s()."
        )
    if not (isinstance(canvas, dict) and "task" in canvas):
        raise DefinitionError(
            f"{canvas!r} is not a canvas. Join steps' signatures with |, as in a.s() | b.s()."
        )
    found: AnySignature = maybe_signature(canvas)  # type: ignore[assignment]
    return found


def _chain(canvas: object, depth: int) -> Chain:
    limits.CANVAS_DEPTH.check(depth, "The canvas")
    signature = _signature(canvas)
    options = dict(signature.options)
    links, handlers = (maybe_list(options.pop(name, None)) or [] for name in ("link", "link_error"))
    undo = options.pop("undo", None)
    if not (chain := _COMPILERS.get(signature["task"], _task)(signature, depth)):
        return chain
    if options:
        Options.of(options, f"The signature of {chain[0].name}").apply(chain)
    for node in chain if handlers else ():
        node.handlers += _members(handlers, depth)
    if undo is not None:
        chain[-1].undo = [_chain(undo.s() if isinstance(undo, Task) else undo, depth + 1)]
    if links:
        # As in Celery, a failed callback does not fail the run. It does if it has errbacks,
        # because only a failed run calls those.
        callbacks = _members(links, depth)
        harmless = not any(node.handlers for callback in callbacks for node in callback)
        chain.append(replace(_group_of(callbacks), through=True, keeps_errors=harmless))
    return chain


def _prepend(signature: AnySignature, chain: Chain) -> Chain:
    """Give a chain or a chord's own arguments to its first tasks."""
    for node in first_nodes(chain) if signature.args or signature.immutable else ():
        if not node.immutable and node.kind != "each":
            node.args = [*_as_json(signature.args, node), *node.args]
            node.immutable = signature.immutable
    return chain


def _sequence(signature: AnySignature, depth: int) -> Chain:
    chain: Chain = []
    parts = list(map(_signature, signature.kwargs["tasks"]))
    for part in parts:
        # In a chain, Celery takes a group of one for its member, and skips an empty one.
        members = list(part.kwargs["tasks"]) if part.task == "celery.group" else None
        if members is None or len(members) > 1:
            chain += _chain(part, depth + (part.task == "celery.chain"))
        elif members:
            chain += _chain(members[0], depth + 1)
    return _prepend(signature, chain)


def _members(tasks: Any, depth: int) -> list[Chain]:
    """Compile a group's members. A group among them is replaced by its own members."""
    branches: list[Chain] = []
    for member in map(_signature, _as_list(tasks)):
        chain = _chain(member, depth + 1)
        if member.task == "celery.group" and len(chain) == 1:
            for inner in (node for branch in chain[0].branches for node in branch):
                inner.handlers += chain[0].handlers
            branches += chain[0].branches
        elif chain or member.kwargs["tasks"]:
            branches.append(chain or [Node("group")])  # a chain of empty groups gives []
    return branches


def _group(signature: AnySignature, depth: int) -> Chain:
    return [_group_of(_members(signature.kwargs["tasks"], depth))]


def _group_of(branches: list[Chain]) -> Node:
    """Celery runs every member, whatever becomes of the others. A group of steps stops at once."""
    has_tasks = any(node.adopted for branch in branches for node in all_nodes(branch))
    return Node("group", branches=branches, waits_for_all=has_tasks)


def _chord(signature: AnySignature, depth: int) -> Chain:
    if (body := signature.kwargs.get("body")) is None:
        raise DefinitionError("A chord has no body. Write chord(header, body).")
    header = _group_of(_members(signature.kwargs["header"], depth))
    rest = _chain(body, depth + 1) or [Node("group")]
    for node in (rest[0], *first_nodes(rest)):  # a body's errbacks cover its header too
        header.handlers += node.handlers
    return _prepend(signature, [header, *rest])


def _item_by_item(signature: AnySignature, depth: int) -> Node:
    """Celery's map, starmap and chunks call their task item by item, with the item alone."""
    (call,) = _task(Signature(_signature(signature.kwargs["task"]).task), depth + 1)
    call.spread = signature.task != "celery.map"
    return Node("each", EACH, branches=[[call]], limit=1)


def _map(signature: AnySignature, depth: int) -> Chain:
    each = _item_by_item(signature, depth)
    items = _as_json(list(signature.kwargs["it"]), each.branches[0][0])
    return [replace(each, args=items, immutable=True)]


def _chunks(signature: AnySignature, depth: int) -> Chain:
    each, size = _item_by_item(signature, depth), signature.kwargs["n"]
    if not isinstance(size, int) or size < 1:
        raise DefinitionError(f"chunks() needs a size of 1 or more, not {size!r}.")
    items = _as_json(list(signature.kwargs["it"]), each.branches[0][0])
    parts = [items[first : first + size] for first in range(0, len(items), size)]
    is_task = each.branches[0][0].adopted  # to Celery, the chunks are a group
    return [Node("each", EACH, parts, immutable=True, branches=[[each]], waits_for_all=is_task)]


def _control(signature: AnySignature, depth: int) -> Chain:
    fields = dict(signature.kwargs)
    fields["branches"] = [_chain(x, depth + 1) or [Node("group")] for x in fields["branches"]]
    if "chooser" not in fields:
        return [Node(step={"each": EACH, "wait": WAIT_FOR}.get(fields["kind"], ""), **fields)]
    chooser = _chain(fields.pop("chooser"), depth + 1)
    if len(chooser) != 1 or chooser[0].kind != "step":
        raise DefinitionError("branch() takes one step as its chooser, and not a canvas or a flow.")
    return [replace(chooser[0], **fields | {"cases": _as_json(fields["cases"], chooser[0])})]


def _task(signature: AnySignature, depth: int) -> Chain:
    task = registry.tasks.get(signature["task"])
    node = Node("child" if task else "step", signature["task"], immutable=signature.immutable)
    if isinstance(task, RegisteredStep):
        policy = task.policy
        node.kind, node.queue, node.priority = "step", policy.queue or "", policy.priority
        node.semaphores, node.max_crashes = policy.semaphores(task.name), policy.max_crashes
        node.undo = [] if task.undo is None else [_chain(task.undo, depth + 1)]
    elif task:
        node.adopted = Graph(task.chain).adopts  # so its values are in kombu's JSON
    else:
        node.adopted, node.interrupted = True, ""  # binding.py fills it in from the task
        _refuse_pickle(getattr(signature, "_type", None))  # `.type` would need the app now
    node.args, node.kwargs = _as_json(list(signature.args), node), _as_json(signature.kwargs, node)
    changed = node.args != list(signature.args) or node.kwargs != signature.kwargs
    if changed and task and not task.is_built_in and (contract := contract_of(task.name)):
        _check_arguments(contract, signature)
    return [node]


def _check_arguments(contract: Contract, signature: AnySignature) -> None:
    """Refuse arguments that JSON would change, whether or not a previous result goes before them."""
    contract.check_arguments([], signature.kwargs)
    refusals = []
    for before in ([],) if signature.immutable else ([], [None]):
        try:
            contract.check_arguments([*before, *signature.args], {})
            return
        except InvalidValue as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _refuse_pickle(task: AnyTask | None) -> None:
    """A task that picks pickle for itself has values that JSON cannot carry."""
    if task and task.serializer == "pickle" != task.app.conf.task_serializer:
        raise DefinitionError(f"{task.name} asks for pickle, but a flow's values travel as JSON.")


def _as_json(value: list[object] | tuple[object, ...] | Mapping[str, object], node: Node) -> Any:
    if not value or (type(value) is list and all(type(x) is int and abs(x) < 2**63 for x in value)):
        return value  # as for each of the thousands of ids in a chord
    write = kombu_json.dump_input if node.adopted else dump
    return json.loads(write(value, f"An argument of {node.name}"))


_COMPILERS = {
    "celery.chain": _sequence,
    "celery.group": _group,
    "celery.chord": _chord,
    "celery.map": _map,
    "celery.starmap": _map,
    "celery.chunks": _chunks,
    CONTROL: _control,
}
