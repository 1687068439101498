"""Compiles a Celery canvas to duly's nodes, with the meaning that Celery gives it."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from celery import Task
from celery.canvas import Signature, maybe_signature
from kombu.utils.functional import maybe_list

from duly import limits
from duly.celery import dialect, registry
from duly.celery.controls import CONTROL
from duly.celery.steps import Step
from duly.celery.tasks import MOOT_OPTIONS
from duly.errors import DefinitionError, InvalidValue
from duly.graph import Chain, Node, fit
from duly.graph.contracts import Contract, dump
from duly.policies.durations import Duration, TimeLimit, instant
from duly.policies.gates import Admission
from duly.runtime.program import LISTEN, SPLIT


class _Options(Admission):
    """What `.set()` may say of a signature."""

    time_limit: TimeLimit | None = None
    soft_time_limit: TimeLimit | None = None
    countdown: Duration | None = None
    eta: datetime | None = None
    expires: Any = None
    rerun: bool | None = None


def compile_canvas(canvas: Any, name: str) -> Chain:
    """Return a canvas as a chain of nodes. Refuse one that could not work."""
    try:
        chain = _chain(canvas, 1) or [Node("group")]
        fit.check(chain, contract_of)
    except (DefinitionError, InvalidValue) as error:
        raise DefinitionError(f"In {name!r}: {error}") from None
    return chain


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
    options = {
        k: v for k, v in signature.options.items() if v is not None and k not in MOOT_OPTIONS
    }
    links, handlers = (maybe_list(options.pop(name, [])) for name in ("link", "link_error"))
    undo = options.pop("undo", None)
    if options.get("serializer") == "json":
        del options["serializer"]
    chain = _COMPILERS.get(signature["task"], _task)(signature, depth)
    if chain and options:
        _configure(chain, _Options.parse(options, f"The signature of {chain[0].name}"))
    for node in chain if handlers else ():
        node.handlers += [_chain(handler, depth + 1) for handler in handlers]
    if undo is not None:
        chain[-1].undo = [_chain(undo.s() if isinstance(undo, Task) else undo, depth + 1)]
    if links:
        chain.append(Node("group", branches=[_chain(x, depth + 1) for x in links], through=True))
    return chain


def _configure(chain: Chain, options: _Options) -> None:
    """Apply a signature's options. Those of time go to its start, and the rest to all of it."""
    for node in _heads(chain):
        if node.kind not in ("sleep", "approval"):
            node.delay = options.countdown or node.delay
            node.at = instant(options.eta) if options.eta else node.at
        if isinstance(options.expires, int | float):
            node.expires_in = options.expires - (options.countdown or 0)
        elif options.expires:
            node.expires = instant(options.expires)
    if (options.lock or options.concurrency or options.rate_limit) and (
        len(chain) > 1 or chain[0].kind != "step"
    ):
        raise DefinitionError("A lock or a limit goes on one step, or on the flow as a whole.")
    if gates := options.gates(chain[0].step):
        chain[0].gates = [*chain[0].gates, *gates]
    for node in _all(chain):
        node.queue = options.queue if options.queue and not node.pinned else node.queue
        node.pinned = node.pinned or bool(options.queue)
        node.priority = node.priority if options.priority is None else options.priority
        node.time_limit = node.time_limit or options.time_limit
        node.soft_time_limit = node.soft_time_limit or options.soft_time_limit
        if options.rerun is not None:
            node.interrupted = "rerun" if options.rerun else "ask"


def _heads(chain: Chain) -> Iterable[Node]:
    if chain[0].kind != "group":
        return chain[:1]
    return [head for branch in chain[0].branches for head in _heads(branch)]


def _all(chain: Chain) -> Iterable[Node]:
    for node in chain:
        yield node
        for branch in node.branches:
            yield from _all(branch)


def _prepend(signature: Signature[Any], chain: Chain) -> Chain:
    """Give a chain or a chord's own arguments to its first tasks, as `.clone(args)` means."""
    for node in _heads(chain) if chain and (signature.args or signature.immutable) else ():
        if not node.immutable:
            node.args = [*_plain(signature.args, node), *node.args]
    return chain


def _sequence(signature: Signature[Any], depth: int) -> Chain:
    chain: Chain = []
    for part in map(_signature, signature.kwargs["tasks"]):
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
        elif chain:
            branches.append(chain)
    return branches


def _group(signature: Signature[Any], depth: int) -> Chain:
    return [Node("group", branches=_members(signature.kwargs["tasks"], depth))]


def _chord(signature: Signature[Any], depth: int) -> Chain:
    if (body := signature.kwargs.get("body")) is None:
        raise DefinitionError("A chord has no body. Write chord(header, body).")
    header = Node("group", branches=_members(signature.kwargs["header"], depth))
    rest = _chain(body, depth + 1)
    header.handlers += rest[0].handlers if rest else []  # a body's errbacks hear of its header too
    return _prepend(signature, [header, *rest])


def _map(signature: Signature[Any], depth: int, items: list[Any] | None = None) -> Chain:
    """Celery's map and starmap call their task in turn, with the item alone."""
    (call,) = _task(Signature(_signature(signature.kwargs["task"]).task), depth + 1)
    call.spread = signature.task != "celery.map"
    given = _plain(list(signature.kwargs["it"]) if items is None else items, call)
    return [Node("each", SPLIT, given, immutable=True, branches=[[call]], limit=1)]


def _chunks(signature: Signature[Any], depth: int) -> Chain:
    items, size = list(signature.kwargs["it"]), signature.kwargs["n"]
    parts = [items[first : first + size] for first in range(0, len(items), size)]
    return [Node("group", branches=[_map(signature, depth + 1, part) for part in parts])]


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
    elif task is None:
        node.adopted, node.interrupted = True, ""  # the engine asks the task, once there is an app
    node.args, node.kwargs = _plain(list(signature.args), node), _plain(signature.kwargs, node)
    return [node]


def _plain(value: list[Any] | tuple[Any, ...] | Mapping[str, Any], node: Node) -> Any:
    subject = f"An argument of {node.name}"
    return json.loads((dialect.dump if node.adopted else dump)(value, subject)) if value else value


_COMPILERS = {
    "celery.chain": _sequence,
    "celery.group": _group,
    "celery.chord": _chord,
    "celery.map": _map,
    "celery.starmap": _map,
    "celery.chunks": _chunks,
    CONTROL: _control,
}
