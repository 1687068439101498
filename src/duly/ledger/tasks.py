"""What a durable Celery app does with the ledger: record its messages, count chords, and revoke."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from pydantic_core import to_json

from duly.chunks import chunks
from duly.graph import Graph
from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection
from duly.ledger.graphs import node_record
from duly.ledger.records import Batch
from duly.ledger.replies import ChordReply
from duly.ledger.runs import MAX_ID_LENGTH

_PAGE = 200  # ids for one script


class Parts(NamedTuple):
    header: str
    values: dict[str, str]  # by the name of each part


def run_id(task_id: object) -> str:
    """Return the id of a task's run: its own, unless no run can have that."""
    if len(text := str(task_id)) <= MAX_ID_LENGTH and text.isprintable():
        return text
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


@lru_cache(maxsize=1024)
def graph_fields(graph: Graph) -> list[str]:
    """Return a graph's hash as pairs, for a script that must not fail for the lack of it."""
    nodes = ((str(n), to_json(node_record(graph, n)).decode()) for n in range(len(graph.positions)))
    return [*(x for pair in nodes for x in pair), "text", graph.text]


class Tasks:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, batch: Batch) -> None:
        self._connection.run(replies.SEND_TASKS, {"batch": batch})

    def count(self, chord: str, **change: object) -> ChordReply:
        """Change a chord's count; lua/count_part.lua has the ways."""
        return self._connection.run(replies.COUNT_PART, {"chord": chord, **change})

    def parts(self, chord: str) -> Parts:
        stored = scans.fields(self._connection, keys.CHORD + chord)
        fields = {name: text.decode() for name, text in stored.items()}
        values = {k.removeprefix("part:"): x for k, x in fields.items() if k.startswith("part:")}
        return Parts(fields.get("header", ""), values)

    def revoke(self, ids: Sequence[str], *, terminate: bool) -> None:
        self._stop(list(map(run_id, ids)), reason="revoked", terminate=terminate, keep=keys.KEEP_MS)

    def withdraw(self, ids: Sequence[str], reason: str) -> None:
        """Cancel those of these tasks that are not running. Later ones may have the same ids."""
        self._stop(ids, reason=reason)

    def revoke_stamps(self, stamps: Iterable[tuple[str, object]]) -> None:
        self._connection.pipeline([("SET", _stamp(*x), 1, "PX", keys.KEEP_MS) for x in stamps])

    def has_revoked_stamp(self, stamps: Iterable[tuple[str, object]]) -> bool:
        names = [_stamp(*x) for x in stamps]
        return bool(names and self._connection.call("EXISTS", *names))

    def _stop(self, ids: Sequence[str], **how: object) -> None:
        for page in chunks(ids, _PAGE):
            self._connection.run(replies.REVOKE_TASKS, {"tasks": page, **how})


def _stamp(name: str, value: object) -> str:
    return f"{keys.REVOKED}stamp {name}={value}"
