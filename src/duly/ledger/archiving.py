"""Moving ended runs from Redis to the archive. Nothing is deleted before it is on disk."""

import hashlib
import logging
import socket
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from duly.archive import Line, Writer, writing
from duly.errors import DulyError, Unavailable
from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection
from duly.ledger.unarchiving import digest_of, graphs_in
from duly.ledger.values import Values

logger = logging.getLogger("duly")

_PAGE, _PAGES = 100, 20  # runs for one script, and pages for one fsync
_SMALL_ITEMS, _MEMBER_BYTES, _MEMBER_ITEMS = 500, 2**20, 5000
_ROUND_BYTES, _GRAPHS = 32 * 2**20, 500
_DAMAGE = (ValueError, LookupError, TypeError, DulyError)


class _Pick(NamedTuple):
    id: str
    size: int
    fields: int
    lines: int
    seen: str  # the SHA-1 of its record

    @property
    def is_large(self) -> bool:
        return self.fields + self.lines > _SMALL_ITEMS or self.size > _MEMBER_BYTES

    def is_still(self, record: bytes | None) -> bool:
        """False if the run has been retried or deleted since it was picked."""
        return hashlib.sha1(record or b"", usedforsecurity=False).hexdigest() == self.seen


class Moved(NamedTuple):
    deleted: int
    after: str | None  # where to go on, unless the pass is over


class _Changed(Exception):
    """Part of a run is written, and the rest is no longer to be had."""


def place_of(folder: Path) -> str:
    return f"{socket.gethostname()}:{folder}"


def current_place(connection: Connection, since: float) -> str | None:
    """Return where the archive is, if it has been tended since then."""
    place, tended = connection.call("HMGET", keys.META, "archive", "tended")
    return place.decode() if place and int(tended) >= since * 1000 else None


class Archiver:
    def __init__(self, connection: Connection, values: Values, folder: Path) -> None:
        self._connection, self._values, self._folder = connection, values, folder
        self._reported: set[str] = set()
        self._written: list[dict[str, Any]] = []  # what trim.lua needs to know of each

    def move(
        self, before: float, keep_ids: float, day: str, after: str | None, *, writable: bool
    ) -> Moved:
        """Archive some of the oldest runs that had ended by `before`, in the file of `day`.

        It does nothing while the archive is elsewhere. A folder that is not `writable` gives way.
        """
        picks: list[_Pick] = []
        request = {"before": int(before * 1000), "most": _PAGE}
        about = {"place": place_of(self._folder), "writable": writable}
        for _ in range(_PAGES):
            reply = self._connection.run(
                replies.PICK, request | about | ({"after": after} if after else {})
            )
            picks += (_Pick(*x) for x in reply["runs"] if x[0] not in self._reported)
            for run, why in dict(reply["faults"]).items():
                self._report(run, why)
            if sum(pick.size for pick in picks) > _ROUND_BYTES:  # this page will be read again
                sizes = accumulate(pick.size for pick in picks)
                picks = picks[: 1 + sum(size <= _ROUND_BYTES for size in sizes)]
                after = after or "0"
                break
            if not (after := reply.get("after")):
                break
        if not picks:
            return Moved(0, after)
        self._written = []
        try:
            with writing(self._folder) as writer:
                name = writer.file_for(day)
                writer.append(name, self._members(picks, writer, name))
                # Under the lock, or another scheduler here would copy the same runs.
                return Moved(self._trim(self._written, round(keep_ids * 1000)), after)
        except _Changed:  # the file is as it was, and the pass starts over
            return Moved(0, "0")

    def _members(self, picks: list[_Pick], writer: Writer, name: str) -> Iterator[Iterable[Line]]:
        for batch in _batches(picks):
            yield self._large(batch[0]) if batch[0].is_large else self._small(batch)
        used = {x for run in self._written for x in (run["graph"], *run["graphs"]) if x}
        missing = [digest for digest in used if not writer.has_graph(name, digest)]
        for first in range(0, len(missing), _PAGE):
            page = missing[first : first + _PAGE]
            texts = self._connection.pipeline([("HGET", keys.GRAPH + x, "text") for x in page])
            yield ({"graph": x, "text": text} for x, text in zip(page, texts, strict=True) if text)

    def _small(self, picks: Sequence[_Pick]) -> Iterator[Line]:
        # Logs first: a run that is still here after them has had its whole log read.
        logs = [("LRANGE", keys.LOG + pick.id, 0, -1) for pick in picks if pick.lines]
        replies = self._connection.pipeline([*logs, *(("HGETALL", keys.RUN + x.id) for x in picks)])
        lines = iter(replies)
        for pick, pairs in zip(picks, replies[len(logs) :], strict=True):
            log = next(lines) if pick.lines else []
            fields = dict(zip(_decoded(pairs[::2]), pairs[1::2], strict=True))
            if line := self._first_line(pick, fields):
                yield line | {"log": _decoded(log)}

    def _large(self, pick: _Pick) -> Iterator[Line]:
        key, names = keys.RUN + pick.id, ("run", "input", "followers")
        first = zip(names, self._connection.call("HMGET", key, *names), strict=True)
        if not (line := self._first_line(pick, {name: text for name, text in first if text})):
            return
        yield line
        size = max(1, min(500, pick.fields * _MEMBER_BYTES // pick.size))
        frames: dict[str, str] = {}
        for page in scans.pages(self._connection, key, size=size):
            fields = _texts({name: text for name, text in page.items() if name not in names})
            frames |= {name: text for name, text in fields.items() if name.startswith("frame:")}
            yield {"id": pick.id, "fields": fields}
        for start in range(0, pick.lines, 500):
            log = self._connection.call("LRANGE", keys.LOG + pick.id, start, start + 499)
            yield {"id": pick.id, "log": _decoded(log)}
        if not pick.is_still(self._connection.call("HGET", key, "run")):
            raise _Changed
        try:
            self._written[-1]["graphs"] += graphs_in(frames)
        except _DAMAGE as error:
            self._report(pick.id, repr(error))
            raise _Changed from None

    def _first_line(self, pick: _Pick, stored: dict[str, bytes]) -> Line | None:
        if not pick.is_still(stored.get("run")):
            return None
        fields = _texts(stored)
        try:
            record = from_json(fields["run"])
            line = {"id": pick.id, **{k: record[k] for k in ("name", "state", "created", "ended")}}
            written = {"id": pick.id, "seen": pick.seen, "graph": record.get("graph", "")}
            written["graphs"] = graphs_in(fields)
            if "named" in record:
                arguments = self._values.load(pick.id, fields["input"][1:])
                written["digest"] = digest_of(record["name"], arguments)
        except Unavailable:
            raise
        except _DAMAGE as error:
            self._report(pick.id, repr(error))
            return None
        self._written.append(written)
        return (
            line
            | ({"first_slot": record["slot"]} if "slots" in record else {})
            | {"fields": fields}
        )

    def _trim(self, runs: list[dict[str, Any]], keep: int) -> int:
        deleted, pages, room = 0, [list[dict[str, Any]]()], 0
        for run in runs:
            if (room := room + 5 + len(run["graphs"])) > _GRAPHS:
                pages.append([])
                room = 5 + len(run["graphs"])
            pages[-1].append(run)
        for page in filter(None, pages):
            further = page[0]["graphs"][_GRAPHS:]  # a run with so many has a page to itself
            del page[0]["graphs"][_GRAPHS:]
            deleted += (
                count := self._connection.run(replies.TRIM, {"runs": page, "keep": keep})["deleted"]
            )
            for first in range(0, len(further) if count else 0, _GRAPHS):
                graphs = further[first : first + _GRAPHS]
                self._connection.run(replies.RELEASE, {"graphs": graphs, "token": uuid.uuid4().hex})
        return deleted

    def _report(self, run: str, why: str) -> None:
        if run not in self._reported:
            self._reported.add(run)
            logger.error("Run %s is damaged, and stays in Redis: %s", run, why)


def _batches(picks: Iterable[_Pick]) -> Iterator[list[_Pick]]:
    """Group runs into members that are quick to read for the sake of one run."""
    batch, size, items = list[_Pick](), 0, 0
    for pick in picks:
        if pick.is_large:
            yield [pick]
            continue
        batch.append(pick)
        size, items = size + pick.size, items + pick.fields + pick.lines
        if len(batch) == _PAGE or size > _MEMBER_BYTES or items > _MEMBER_ITEMS:
            yield batch
            batch, size, items = [], 0, 0
    if batch:
        yield batch


def _decoded(texts: list[bytes]) -> list[str]:
    return [text.decode(errors="replace") for text in texts]


def _texts(fields: dict[str, bytes]) -> dict[str, str]:
    return dict(zip(fields, _decoded(list(fields.values())), strict=True))
