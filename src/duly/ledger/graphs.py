"""Graphs are stored once, by hash: whole for Python, and node by node for the scripts."""

from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from duly.archive import Archive
from duly.errors import NotFound
from duly.graph import Graph, Node
from duly.ledger import keys
from duly.ledger.link import Command, Link

_CHUNK = 1000
_TIMES = ("delay", "at", "expires", "expires_in", "timeout", "anchors")


class Graphs:
    def __init__(self, link: Link, archive: Archive | None = None) -> None:
        self._link, self._archive = link, archive or Archive()
        self.load = lru_cache(maxsize=256)(self._load)

    def store(self, *graphs: Graph) -> None:
        distinct = {keys.GRAPH + graph.hash: graph for graph in graphs}
        # One that has just lost its last run is about to expire: see lua/lib/keeping.lua.
        asked = [x for key in distinct for x in (("PERSIST", key), ("HEXISTS", key, "text"))]
        known = self._link.pipeline(asked)[1::2]
        commands: list[Command] = []
        for (key, graph), stored in zip(distinct.items(), known, strict=True):
            numbers = () if stored else range(len(graph.positions))
            for first in range(0, len(numbers), _CHUNK):
                routes = ((n, to_json(_route(graph, n))) for n in numbers[first : first + _CHUNK])
                commands.append(("HSET", key, *(x for pair in routes for x in pair)))
            if not stored:
                commands.append(("HSET", key, "text", graph.text))  # last: it means whole
        self._link.store(commands)

    def _load(self, digest: str) -> Graph:
        text = self._link.call("HGET", keys.GRAPH + digest, "text")
        if not (text := text or (self._archive.graph(digest) or "").encode()):
            raise NotFound(f"The graph {digest} is neither in Redis nor in this host's archive.")
        graph = Graph.from_text(text)
        graph.hash = digest  # which may cover more than the text
        return graph


def _route(graph: Graph, number: int) -> dict[str, Any]:
    """Return what the scripts need of a node, which leaves out the users' arguments."""
    position = graph.positions[number]
    node = position.node
    in_each = position.up is not None and graph.positions[position.up].node.kind == "each"
    locks = any(gate.get("lock") for gate in node.gates)
    route = {
        "kind": node.kind,
        "name": node.name,
        "next": position.next,
        "up": position.up,
        "place": position.place,
        "item": in_each,
        "first": position.first,
        "count": len(node.branches),
        "handlers": position.handlers or None,
        "undo": position.undo,
        "cleanup": position.role != "work",
        "lane": _lane(node),
        "feed": _feed(node),
        "priority": node.priority,
        "gates": None if node.keyed else node.gates or None,
        "guarded": locks or node.interrupted != "rerun",
        "interrupted": node.interrupted != "rerun" and node.interrupted,
        "max_crashes": node.max_crashes,
        "milestone": node.kind == "milestone",
        "through": node.through,
        "host": node.host or None,
        "limit": node.limit,
        "batch": node.batch,
        "keeps_errors": node.keeps_errors,
        "question": node.kind == "approval" and node.text,
        "default": node.default,
        **{name: milliseconds(getattr(node, name)) for name in _TIMES},
    }
    return {
        name: value for name, value in route.items() if value is not None and value is not False
    }


def milliseconds(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)


def _lane(node: Node) -> str | None:
    return keys.lane(node.queue, node.step) if node.step else None


def _feed(node: Node) -> str | None:
    """Return the lane that all of a fan's branches start in, whose workers will then widen it."""
    heads = [branch[0] for branch in node.branches]
    lanes = {_feed(head) if head.kind == "group" else _lane(head) for head in heads}
    waits = any(head.delay or head.at for head in heads)
    return lanes.pop() if len(lanes) == 1 and not waits else None
