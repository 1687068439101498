"""The one representation of work: chains of nodes, some of which hold further chains."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, field, fields
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

from duly.graph.semaphores import Semaphore, is_keyed

Kind = Literal[
    "step",
    "function",
    "group",
    "each",
    "branch",
    "first",
    "child",
    "sleep",
    "wait",
    "approval",
    "milestone",
]


@dataclass(slots=True)
class Node:
    """What the canvas says about one piece of work, and what the ledger must know of it.

    Retry rules and default time limits are not here: they stay with the step's code.
    Lengths of time are seconds, and instants are seconds since the epoch.
    """

    kind: Kind
    step: str = ""  # the task that a worker must know to do this node's work
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    immutable: bool = False  # the value that comes in is left out of the call
    spread: bool = False  # the value that comes in is a list of arguments
    from_text: bool = False  # it may come as a command's output, and be JSON inside that
    adopted: bool = False  # a plain Celery task, and not a @step
    durable: bool = False  # of a durable app: its input is a whole Celery message
    branches: list[Chain] = field(default_factory=list)
    handlers: list[Chain] = field(default_factory=list)  # run if a failure here ends the run
    undo: list[Chain] = field(default_factory=list)  # at most one
    finalizer: list[Chain] = field(default_factory=list)  # of a first node: run last, at any end
    headers: dict[str, Any] = field(default_factory=dict)  # as in a message, so with any stamps

    queue: str = ""
    pinned: bool = False  # while compiling: a signature has named the queue
    routing_key: str = ""  # until the app is known, and with it the queue
    priority: int | None = None
    semaphores: list[Semaphore] = field(default_factory=list)
    time_limit: float | None = None
    soft_time_limit: float | None = None
    max_crashes: int = 5
    interrupted: Literal["rerun", "fail", "ask", ""] = "rerun"  # blank until the app is known
    delay: float | None = None
    at: float | None = None
    expires: float | None = None
    expires_in: float | None = None  # from when it is ready

    # If it is set, the rest of the run stays on the host that did this node, and waits so long for it.
    pins_host: float | None = None
    host: Literal["same", "preferred", "any", ""] = ""  # once its run is pinned; blank is "same"

    through: bool = False  # what follows it gets its input, as for Celery's `link`
    limit: int | None = None  # each
    batch: int | None = None  # each
    keeps_errors: bool = False  # each
    waits_for_all: bool = False  # group, each: when one branch fails, the others go on
    # branch, first: one for each chain but a default
    cases: list[Any] = field(default_factory=list)
    text: str = ""  # wait: the event's name. approval: the question
    timeout: float | None = None  # wait, approval
    default: str | None = None  # wait: the output after the timeout, as JSON

    @property
    def name(self) -> str:
        """What people call this node."""
        if self.kind == "each":
            return f"each({', '.join(node.name for node in self.branches[0])})"
        return "wait_for" if self.kind == "wait" else self.step or self.kind

    @property
    def keyed(self) -> bool:
        """Whether its semaphores are known only once a worker has read its input."""
        return any(map(is_keyed, self.semaphores))


Chain = list[Node]

_DEFAULTS = {
    each.name: each.default if each.default_factory is MISSING else each.default_factory()
    for each in fields(Node)
}
_NESTED = ("branches", "handlers", "undo", "finalizer")
_values_of = attrgetter(*_DEFAULTS)


@dataclass(slots=True)
class Position:
    """Where a node stands in its graph. Other nodes are named by their numbers."""

    node: Node
    role: Literal["work", "handler", "undo"] = "work"
    depth: int = 0  # how many `each` are around it
    up: int | None = None  # the node that holds its branch
    branch: int = 0  # which of that node's branches this is
    next: int | None = None
    first: int | None = None  # the first nodes of its own branches are numbered from here
    handlers: list[int] = field(default_factory=list)
    undo: int | None = None


class Graph:
    """A chain, numbered. The numbers are part of stored addresses, so their order is format."""

    def __init__(self, chain: Chain, owner: str = "") -> None:
        self.chain = chain
        self._owner = owner  # a canvas that a step returns is its run's alone, and goes with it
        self.positions: list[Position] = []
        self._handlers: dict[str, int] = {}
        self._number(chain, self._add(Position(chain[0])))
        self.finalizer = next((str(self._handler(x)) for x in chain[0].finalizer), None)

    @classmethod
    def from_text(cls, text: str | bytes) -> Graph:
        return cls(_read(json.loads(text)))

    @cached_property
    def text(self) -> str:
        return _text(self.chain)

    @cached_property
    def hash(self) -> str:
        # The salt keeps a caller of format 1 from storing its own kind of nodes under this hash.
        text = (self.text + self._owner).encode()
        return hashlib.blake2b(text, digest_size=12, salt=b"format 2").hexdigest()

    @cached_property
    def adopts(self) -> bool:
        """Whether any of its values may be in kombu's JSON, which marks types."""
        return any(position.node.adopted for position in self.positions)

    def opens_handler(self, number: int) -> bool:
        """Whether a node is the first of an error handler, and so gets the error."""
        return number in self._handlers.values()

    def walk(self, number: int | None = 0) -> Iterator[int]:
        """Yield the numbers along one chain, without entering branches."""
        while number is not None:
            yield number
            number = self.positions[number].next

    def heads(self, number: int) -> range:
        """Return the number of the first node in each branch of a node."""
        position = self.positions[number]
        return range(position.first or 0, (position.first or 0) + len(position.node.branches))

    def _add(self, position: Position) -> int:
        self.positions.append(position)
        return len(self.positions) - 1

    def _number(self, chain: Chain, start: int) -> int:
        """Number the rest of a chain, and all that it holds. `start` is its first node's number."""
        number, here = start, self.positions[start]
        for index, node in enumerate(chain):
            if index:
                following = Position(node, here.role, here.depth, here.up, here.branch)
                here.next = number = self._add(following)
                here = following
            each = node.kind == "each"
            here.first = len(self.positions) if node.branches else None
            for which, branch in enumerate(node.branches):
                self._add(Position(branch[0], here.role, here.depth + each, number, which))
            for branch, first in zip(node.branches, self.heads(number), strict=True):
                self._number(branch, first)
            here.handlers = list(dict.fromkeys(map(self._handler, node.handlers)))
            for undo in node.undo:
                first = self._add(Position(undo[0], role="undo", depth=here.depth))
                here.undo = self._number(undo, first)
        return start

    def _handler(self, chain: Chain) -> int:
        """Number a handler once, however many nodes share it, so that it is called once."""
        text = _text(chain)
        if text not in self._handlers:
            first = self._add(Position(chain[0], role="handler"))
            self._handlers[text] = self._number(chain, first)
        return self._handlers[text]


def first_nodes(chain: Chain) -> list[Node]:
    """Return the nodes that get a chain's input."""
    if not chain or chain[0].kind not in ("group", "first"):
        return chain[:1]
    return [node for branch in chain[0].branches for node in first_nodes(branch)]


def all_nodes(chain: Chain) -> Iterator[Node]:
    """Yield a chain's nodes and those of their branches, but not their handlers or undo steps."""
    for node in chain:
        yield node
        for branch in node.branches:
            yield from all_nodes(branch)


def rewrite(chain: Chain, change: Callable[[Node], Node]) -> Chain:
    """Return a copy of `chain` in which `change` has seen every node, innermost first."""

    def copy(node: Node) -> Node:
        new = Node(*_values_of(node))  # several times quicker than dataclasses.replace
        for name in _NESTED:
            parts = getattr(node, name)
            setattr(new, name, [rewrite(part, change) for part in parts] if parts else [])
        return new

    return [change(copy(node)) for node in chain]


def _text(chain: Chain) -> str:
    return json.dumps(_write(chain), separators=(",", ":"))


def _write(chain: Chain) -> list[dict[str, object]]:
    return [
        {
            name: [_write(inner) for inner in value] if name in _NESTED else value
            for (name, default), value in zip(_DEFAULTS.items(), _values_of(node), strict=True)
            if value != default
        }
        for node in chain
    ]


def _read(chain: list[dict[str, Any]]) -> Chain:
    for node in chain:
        node |= {name: list(map(_read, node[name])) for name in _NESTED if name in node}
    return [Node(**node) for node in chain]
