"""Moving ended runs from Redis to the archive. Nothing is deleted before it is on disk."""

import hashlib
import logging
import uuid
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from duly.archive import Line, Writer, writing
from duly.errors import DulyError, Unavailable
from duly.ledger import keys
from duly.ledger.link import Link
from duly.ledger.recall import claim_of, graphs_in
from duly.ledger.values import Values

logger = logging.getLogger("duly")

_PAGE, _PAGES = 100, 20  # runs for one script, and pages for one fsync
_SMALL_ITEMS, _MEMBER_BYTES, _MEMBER_ITEMS = 500, 2**20, 5000
_ROUND_BYTES, _GRAPHS = 32 * 2**20, 500


class _Pick(NamedTuple):
    id: str
    size: int
    fields: int
    lines: int
    generation: int

    @property
    def is_large(self) -> bool:
        return self.fields + self.lines > _SMALL_ITEMS or self.size > _MEMBER_BYTES


class Moved(NamedTuple):
    deleted: int
    after: str | None  # where to go on, unless the pass is over


class Archiver:
    def __init__(self, link: Link, values: Values, folder: Path) -> None:
        self._link, self._values, self._folder = link, values, folder
        self._reported: set[str] = set()
        self._written: list[dict[str, Any]] = []  # what trim.lua needs to know of each

    def move(self, before: float, keep_ids: float, day: str, after: str | None = None) -> Moved:
        """Archive some of the oldest runs that had ended by `before`, in the file of `day`."""
        picks: list[_Pick] = []
        for _ in range(_PAGES):
            request = {"before": int(before * 1000), "most": _PAGE}
            reply = self._link.run("pick", request | ({"after": after} if after else {}))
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
        with writing(self._folder) as writer:
            name = writer.file_for(day)
            writer.append(name, self._members(picks, writer, name))
        return Moved(self._trim(self._written, round(keep_ids * 1000)), after)

    def _members(self, picks: list[_Pick], writer: Writer, name: str) -> Iterator[Iterable[Line]]:
        for batch in _batches(picks):
            yield self._large(batch[0]) if batch[0].is_large else self._small(batch)
        used = {x for run in self._written for x in (run["graph"], *run["graphs"]) if x}
        missing = [digest for digest in used if not writer.has_graph(name, digest)]
        for first in range(0, len(missing), _PAGE):
            page = missing[first : first + _PAGE]
            texts = self._link.pipeline([("HGET", keys.GRAPH + x, "text") for x in page])
            yield ({"graph": x, "text": text} for x, text in zip(page, texts, strict=True) if text)

    def _small(self, picks: Sequence[_Pick]) -> Iterator[Line]:
        hashes = [("HGETALL", keys.RUN + pick.id) for pick in picks]
        logs = [("LRANGE", keys.LOG + pick.id, 0, -1) for pick in picks if pick.lines]
        replies = self._link.pipeline([*hashes, *logs])
        lines = iter(replies[len(picks) :])
        for pick, reply in zip(picks, replies, strict=False):
            log = next(lines) if pick.lines else []
            if line := self._first_line(pick, _texts(reply)):
                yield line | {"log": _decoded(log)}

    def _large(self, pick: _Pick) -> Iterator[Line]:
        key, names = keys.RUN + pick.id, ("run", "input", "followers")
        first = zip(names, self._link.call("HMGET", key, *names), strict=True)
        if not (line := self._first_line(pick, {k: v.decode() for k, v in first if v})):
            return
        yield line
        count, cursor = max(1, min(500, pick.fields * _MEMBER_BYTES // pick.size)), b""
        frames: dict[str, str] = {}  # a scan may give a field twice
        while cursor != b"0":
            cursor, page = self._link.call("HSCAN", key, cursor or 0, "COUNT", count)
            fields = {name: text for name, text in _texts(page).items() if name not in names}
            frames |= {name: text for name, text in fields.items() if name.startswith("frame:")}
            yield {"id": pick.id, "fields": fields}
        self._written[-1]["graphs"] += graphs_in(frames)
        for start in range(0, pick.lines, 500):
            page = self._link.call("LRANGE", keys.LOG + pick.id, start, start + 499)
            yield {"id": pick.id, "log": _decoded(page)}

    def _first_line(self, pick: _Pick, fields: dict[str, str]) -> Line | None:
        try:
            record = from_json(fields.get("run", "{}"))
            if "ended" not in record or record.get("generation", 0) != pick.generation:
                return None  # it has been retried since it was picked
            line = {"id": pick.id, **{k: record[k] for k in ("name", "state", "created", "ended")}}
            seen = hashlib.sha1(fields["run"].encode(), usedforsecurity=False).hexdigest()
            written = {"id": pick.id, "seen": seen, "graph": record.get("graph", "")}
            written["graphs"] = graphs_in(fields)
            if "named" in record:
                arguments = self._values.load(pick.id, fields["input"][1:])
                written["claim"] = claim_of(record["name"], arguments)
        except Unavailable:
            raise
        except (ValueError, LookupError, TypeError, DulyError) as error:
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
            deleted += (count := self._link.run("trim", {"runs": page, "keep": keep})["deleted"])
            for first in range(0, len(further) if count else 0, _GRAPHS):
                graphs = further[first : first + _GRAPHS]
                self._link.run("release", {"graphs": graphs, "token": uuid.uuid4().hex})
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


def _texts(pairs: list[bytes]) -> dict[str, str]:
    texts = _decoded(pairs)
    return dict(zip(texts[::2], texts[1::2], strict=True))
