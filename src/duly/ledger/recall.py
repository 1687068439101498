"""Brings runs that have left Redis back from history, for a retry or a backfill."""

import uuid

from pydantic_core import from_json

from duly.chunks import chunks
from duly.errors import NotFound
from duly.history import Store, StoredRun
from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection, Request
from duly.ledger.graphs import Graphs

_CHUNK, _STAGING_SECONDS = 500, 3600


class Recall:
    def __init__(self, connection: Connection, graphs: Graphs, store: Store) -> None:
        self._connection, self._graphs, self._store = connection, graphs, store

    def family(self, run: str) -> None:
        """Bring back a run and all that a retry of it reads, or must not start again.

        Each comes after the run that keeps it in Redis; lua/include/archiving.lua has the rules.
        """
        waiting: list[tuple[str, int | None]] = [(run, None)]  # a follower, with its earliest time
        seen = set[str]()
        while waiting:
            run, since = waiting.pop()
            if run in seen:
                continue
            seen.add(run)
            # Nothing else keeps a follower here between now and the retry.
            held = since and self._connection.run(replies.RECALL, {"run": run})["here"]
            if not held and not self.one(run, since or 0):
                if since:
                    continue
                raise NotFound(f"Run {run} is past its retention, so this retry lacks its records.")
            text, followers = self._connection.call("HMGET", keys.RUN + run, "run", "followers")
            record = from_json(text)
            origin = run.removeprefix(f"{record['name']}@")
            for follower in from_json(followers or b"[]"):
                waiting.append((f"{follower['name']}@{origin}", record["created"]))
            waiting += [(record["after"], None)] if "after" in record else []
            if "recalled" in record:  # else it never left, and so has kept its children here
                steps = scans.of_run(self._connection, self._store, run, "step:*")
                waiting += [(step["child"], None) for _, step in steps if "child" in step]

    def one(self, run: str, since: int = 0) -> bool:
        """Make sure that a run is in Redis. Return False if it is nowhere.

        An id can be used again, so an archived run that was created before `since` is another.
        """
        if self._connection.call("HEXISTS", keys.RUN + run, "run"):
            return True
        archived = self._store.get(run)
        if not archived or from_json(archived.fields["run"])["created"] < since:
            return False
        record, graphs = archived.fields["run"], archived.graphs()
        self._graphs.store(*map(self._graphs.load, {from_json(record)["graph"], *graphs}))
        request: Request = {"run": run, "staged": self._stage(archived), "record": record}
        request |= {"graphs": graphs, "created": str(archived.created)}
        return bool(self._connection.run(replies.RECALL, request)["here"])

    def _stage(self, archived: StoredRun) -> str:
        """Write a run under an id of its own, so that it appears whole or not at all."""
        staged = f"recall:{uuid.uuid4().hex}"
        fields = [x for pair in archived.fields.items() if pair[0] != "run" for x in pair]
        for chunk in chunks(fields, _CHUNK):
            self._write(("HSET", keys.RUN + staged, *chunk))
        for number, chunk in enumerate(chunks(archived.log, _CHUNK)):
            # The trim undoes a push that is sent twice.
            length = number * _CHUNK + len(chunk)
            self._write(("RPUSH", keys.LOG + staged, *chunk))
            self._connection.call("LTRIM", keys.LOG + staged, 0, length - 1)
        return staged

    def _write(self, command: tuple[str, ...]) -> None:
        self._connection.pipeline([command, ("EXPIRE", command[1], _STAGING_SECONDS)])
