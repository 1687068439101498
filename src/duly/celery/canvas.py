"""Compiles a Celery canvas to duly's nodes, with the meaning that Celery gives it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from celery import Task
from celery.canvas import Signature, maybe_signature
from kombu.utils.functional import maybe_list

from duly import limits
from duly.celery import dialect, registry
from duly.celery.controls import CONTROL
from duly.celery.options import Options
from duly.celery.steps import Step
from duly.errors import DefinitionError, InvalidValue
from duly.graph import Chain, Graph, Node, fit
from duly.graph.contracts import Contract, dump
from duly.graph.nodes import first_nodes
from duly.runtime.program import LISTEN, SPLIT


def compile_canvas(canvas: Any, name: str, *, returned: bool = False) -> Chain:
    """Return a flow's canvas, or one that a step has `returned`, as nodes. Refuse a faulty one."""
    try:
        chain = _chain(canvas, 1) or [Node("group")]
        if not returned and canvas["task"] == "celery.group" and _holds_one_list(chain):
            chain = [
                replace(x, handlers=x.handlers + chain[0].handlers) for x in chain[0].branches[0]
            ]
        elif returned and _ends_in_no_members(canvas):
            chain.append(Node("group"))
        fit.check(chain, contract_of)
    except (DefinitionError, InvalidValue) as error:
        raise DefinitionError(f"In {name!r}: {error}") from None
    return chain


def _holds_one_list(chain: Chain) -> bool:
    """Celery gives the caller of a group whose only member ends in a group that inner result."""
    ends = [branch[-1] for branch in chain[0].branches]
    return len(chain) == len(ends) == 1 and ends[0].kind == "group" and not ends[0].through


def _ends_in_no_members(canvas: Any) -> bool:
    """A chain passes over an empty group, but not the last one of a replacement: that gives []."""
    parts = list(canvas["kwargs"]["tasks"]) if canvas["task"] == "celery.chain" else []
    return any(x["task"] == "celery.group" and not list(x["kwargs"]["tasks"]) for x in parts[-1:])


def contract_of(name: str) -> Contract | None:
    task = registry.tasks.get(name)
    return task.contract if isinstance(task, Step) else None


def _signature(canvas: Any) -> Signature[Any]:
    if isinstance(canvas, Task):
        raise DefinitionError(
            f"{canvas.name} is not a signature. Write {type(canvas).__name__}.s()."
        )
    if not (isinstance(canvas, dict) and "task" in canvas):
        raise DefinitionError(
            f"{canvas!r} is not a canvas. Join steps' signatures with |, as in a.s() | b.s()."
        )
    found: Signature[Any] = maybe_signature(canvas)  # type: ignore[assignment]
    return found


def _chain(canvas: Any, depth: int) -> Chain:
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
        # As in Celery, a callback that fails spoils nothing. But only a failed run calls errbacks.
        callbacks = _members(links, depth)
        harmless = not any(node.handlers for callback in callbacks for node in callback)
        chain.append(Node("group", branches=callbacks, through=True, keeps_errors=harmless))
    return chain


def _prepend(signature: Signature[Any], chain: Chain) -> Chain:
    """Give a chain or a chord's own arguments to its first tasks."""
    for node in first_nodes(chain) if signature.args or signature.immutable else ():
        if not node.immutable and node.kind != "each":
            node.args = [*_plain(signature.args, node), *node.args]
            node.immutable = signature.immutable
    return chain


def _sequence(signature: Signature[Any], depth: int) -> Chain:
    chain: Chain = []
    parts = list(map(_signature, signature.kwargs["tasks"]))
    for part in parts:
        # In a chain, Celery takes a group of one for its member, and passes over an empty one.
        members = list(part.kwargs["tasks"]) if part.task == "celery.group" else None
        if members is None or len(members) > 1:
            chain += _chain(part, depth + (part.task == "celery.chain"))
        elif members:
            chain += _chain(members[0], depth + 1)
    return _prepend(signature, chain)


def _members(tasks: Any, depth: int) -> list[Chain]:
    """Compile a group's members. A group among them is replaced by its own members."""
    branches: list[Chain] = []
    for member in map(_signature, [tasks] if isinstance(tasks, dict) else tasks):
        chain = _chain(member, depth + 1)
        if member.task == "celery.group" and len(chain) == 1:
            for inner in (node for branch in chain[0].branches for node in branch):
                inner.handlers += chain[0].handlers
            branches += chain[0].branches
        elif chain or member.kwargs["tasks"]:
            branches.append(chain or [Node("group")])  # a chain of empty groups gives []
    return branches


def _group(signature: Signature[Any], depth: int) -> Chain:
    return [Node("group", branches=_members(signature.kwargs["tasks"], depth))]


def _chord(signature: Signature[Any], depth: int) -> Chain:
    if (body := signature.kwargs.get("body")) is None:
        raise DefinitionError("A chord has no body. Write chord(header, body).")
    header = Node("group", branches=_members(signature.kwargs["header"], depth))
    rest = _chain(body, depth + 1) or [Node("group")]
    for node in (rest[0], *first_nodes(rest)):  # a body's errbacks hear of its header too
        header.handlers += node.handlers
    return _prepend(signature, [header, *rest])


def _in_turn(signature: Signature[Any], depth: int) -> Node:
    """Celery's map, starmap and chunks call their task item by item, with the item alone."""
    (call,) = _task(Signature(_signature(signature.kwargs["task"]).task), depth + 1)
    call.spread = signature.task != "celery.map"
    return Node("each", SPLIT, branches=[[call]], limit=1)


def _map(signature: Signature[Any], depth: int) -> Chain:
    each = _in_turn(signature, depth)
    items = _plain(list(signature.kwargs["it"]), each.branches[0][0])
    return [replace(each, args=items, immutable=True)]


def _chunks(signature: Signature[Any], depth: int) -> Chain:
    each, size = _in_turn(signature, depth), signature.kwargs["n"]
    if not isinstance(size, int) or size < 1:
        raise DefinitionError(f"chunks() needs a size of 1 or more, not {size!r}.")
    items = _plain(list(signature.kwargs["it"]), each.branches[0][0])
    parts = [items[first : first + size] for first in range(0, len(items), size)]
    return [Node("each", SPLIT, parts, immutable=True, branches=[[each]])]


def _control(signature: Signature[Any], depth: int) -> Chain:
    fields = dict(signature.kwargs)
    fields["branches"] = [_chain(x, depth + 1) or [Node("group")] for x in fields["branches"]]
    if "chooser" not in fields:
        return [Node(step={"each": SPLIT, "wait": LISTEN}.get(fields["kind"], ""), **fields)]
    chooser = _chain(fields.pop("chooser"), depth + 1)
    if len(chooser) != 1 or chooser[0].kind != "step":
        raise DefinitionError("branch() takes one step as its chooser, and not a canvas or a flow.")
    return [replace(chooser[0], **fields | {"cases": _plain(fields["cases"], chooser[0])})]


def _task(signature: Signature[Any], depth: int) -> Chain:
    task = registry.tasks.get(signature["task"])
    node = Node("child" if task else "step", signature["task"], immutable=signature.immutable)
    if isinstance(task, Step):
        policy = task.policy
        node.kind, node.queue, node.priority = "step", policy.queue or "", policy.priority
        node.gates, node.max_crashes = policy.gates(task.name), policy.max_crashes
        node.undo = [] if task.undo is None else [_chain(task.undo, depth + 1)]
    elif task:
        node.adopted = Graph(task.chain).adopts  # so its values are in kombu's dialect
    else:
        node.adopted, node.interrupted = True, ""  # the engine asks the task, once there is an app
        _refuse_pickle(getattr(signature, "_type", None))  # `.type` would need the app now
    node.args, node.kwargs = _plain(list(signature.args), node), _plain(signature.kwargs, node)
    changed = node.args != list(signature.args) or node.kwargs != signature.kwargs
    if changed and isinstance(task, Step) and not task.is_built_in:
        _check_arguments(task.contract, signature)
    return [node]


def _check_arguments(contract: Contract, signature: Signature[Any]) -> None:
    """Refuse what would arrive changed whether or not another argument comes before it."""
    contract.check_arguments([], signature.kwargs)
    refusals = []
    for before in ([],) if signature.immutable else ([], [None]):
        try:
            contract.check_arguments([*before, *signature.args], {})
            return
        except InvalidValue as refusal:
            refusals.append(refusal)
    raise refusals[0]


def _refuse_pickle(task: Any) -> None:
    """A task that picks pickle for itself has values that JSON cannot carry."""
    if task and task.serializer == "pickle" != task.app.conf.task_serializer:
        raise DefinitionError(f"{task.name} asks for pickle, but a flow's values travel as JSON.")


def _plain(value: list[Any] | tuple[Any, ...] | Mapping[str, Any], node: Node) -> Any:
    subject = f"An argument of {node.name}"
    return (
        json.loads((dialect.dump_input if node.adopted else dump)(value, subject))
        if value
        else value
    )


_COMPILERS = {
    "celery.chain": _sequence,
    "celery.group": _group,
    "celery.chord": _chord,
    "celery.map": _map,
    "celery.starmap": _map,
    "celery.chunks": _chunks,
    CONTROL: _control,
}
