"""Graphs are stored once, by hash: whole for Python, and node by node for the scripts."""

import math
import time
from functools import lru_cache
from typing import cast

from pydantic_core import to_json

from duly.chunks import chunks
from duly.errors import NotFound
from duly.graph import Graph, Node
from duly.history import Store
from duly.ledger import keys
from duly.ledger.connection import Command, Connection
from duly.ledger.records import NodeRecord

_CHUNK = 1000
_TIMES = ("delay", "at", "expires", "expires_in", "timeout", "pins_host")


class Graphs:
    def __init__(self, connection: Connection, history: Store | None = None) -> None:
        self._connection, self._history = connection, history
        self._stored_at: dict[str, float] = {}
        self._latest: Graph | None = None
        self.load = lru_cache(maxsize=256)(self._load)

    def store(self, *graphs: Graph) -> None:
        distinct = {keys.GRAPH + graph.hash: graph for graph in graphs}
        # One that has just lost its last run is about to expire: see lua/lib/graph_users.lua.
        asked = [x for key in distinct for x in (("PERSIST", key), ("HEXISTS", key, "text"))]
        known = self._connection.pipeline(asked)[1::2]
        commands: list[Command] = []
        for (key, graph), stored in zip(distinct.items(), known, strict=True):
            numbers = () if stored else range(len(graph.positions))
            for page in chunks(numbers, _CHUNK):
                records = ((n, to_json(node_record(graph, n))) for n in page)
                commands.append(("HSET", key, *(x for pair in records for x in pair)))
            if not stored:
                commands.append(("HSET", key, "text", graph.text))  # last: it means whole
        self._connection.store(commands)

    def store_unless_recent(self, *graphs: Graph) -> None:
        """A graph lasts a minute even with no user, so one that was just stored is still there."""
        now, times = time.monotonic(), self._stored_at
        if old := [graph for graph in graphs if now - times.get(graph.hash, -math.inf) > 30]:
            self.store(*old)
            if len(times) > _CHUNK:
                times.clear()
            times |= {graph.hash: now for graph in old}

    def store_to_run(self, graph: Graph) -> None:
        """Store a graph whose steps this process is about to run, and so need not read back."""
        self.store(graph)
        self._latest = graph

    def _load(self, digest: str) -> Graph:
        if self._latest and self._latest.hash == digest:
            return self._latest
        text = self._connection.call("HGET", keys.GRAPH + digest, "text")
        if not (text := text or (self._history and self._history.graph(digest))):
            raise NotFound(f"The graph {digest} is neither in Redis nor in history.")
        graph = Graph.from_text(text)
        graph.hash = digest  # which may cover more than the text
        return graph


def node_record(graph: Graph, number: int) -> NodeRecord:
    """Return what the scripts need of a node, which leaves out the users' arguments."""
    position = graph.positions[number]
    node = position.node
    in_each = position.up is not None and graph.positions[position.up].node.kind == "each"
    locks = any(semaphore["kind"] == "lock" for semaphore in node.semaphores)
    record = {
        "kind": node.kind,
        "name": node.name,
        "next": position.next,
        "up": position.up,
        "branch": position.branch,
        "item": in_each,
        "first": position.first,
        "count": len(node.branches),
        "handlers": position.handlers or None,
        "undo": position.undo,
        "cleanup": position.role != "work",
        "ready_queue": _ready_queue(node),
        "branch_queue": _branch_queue(node),
        "priority": node.priority,
        "semaphores": None if node.keyed else node.semaphores or None,
        "exclusive": locks or node.interrupted != "rerun",
        "interrupted": node.interrupted != "rerun" and node.interrupted,
        "max_crashes": node.max_crashes,
        "milestone": node.kind == "milestone",
        "through": node.through,
        "host": node.host or None,
        "limit": node.limit,
        "batch": node.batch,
        "keeps_errors": node.keeps_errors,
        "waits_for_all": node.waits_for_all,
        "question": node.kind == "approval" and node.text,
        "labels": node.kind == "first" and [to_json(name).decode() for name in node.cases],
        "default": node.default,
        **{name: milliseconds(x) for name in _TIMES if (x := getattr(node, name)) is not None},
    }
    return cast(NodeRecord, {k: x for k, x in record.items() if x is not None and x is not False})


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _ready_queue(node: Node) -> str | None:
    return keys.ready_queue(node.queue, node.step) if node.step else None


def _branch_queue(node: Node) -> str | None:
    """Return the ready queue that all of a node's branches start in, if there is just one."""
    heads = [branch[0] for branch in node.branches]
    ready_queues = {
        _branch_queue(head) if head.kind == "group" else _ready_queue(head) for head in heads
    }
    waits = any(head.delay or head.at for head in heads)
    return ready_queues.pop() if len(ready_queues) == 1 and not waits else None
