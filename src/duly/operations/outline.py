"""Lays a run's step records out along its graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, pairwise

from pydantic_core import to_json

from duly.chunks import chunks
from duly.graph import Graph
from duly.ledger import Ledger, RunRecord
from duly.ledger.previews import Previews
from duly.ledger.records import AttemptRecord, StepRecord, split_address
from duly.operations.formatting import one_line
from duly.operations.views import (
    ENDED,
    RUN_EXTENSIONS,
    AttemptView,
    Decision,
    Progress,
    StepView,
    error_of,
    moment,
    wait_of,
)

_PAGE = 500


def outline(
    ledger: Ledger, run: RunRecord, *, most: int | None, items: bool = True, details: bool = False
) -> list[StepView]:
    """Return a run's nodes in the order of its graph.

    A group or an each with more than `most` branches is folded into its own row, as is any each
    without `items`. With `details`, steps have their input, output and every attempt.
    """
    return (
        [] if "forgotten" in run else list(_Outline(ledger, run, most, items, details, {}).rows())
    )


def window(
    ledger: Ledger, run: RunRecord, most: int, chosen: Mapping[str, Sequence[int]], rows: range
) -> list[StepView]:
    """Return some rows of an outline. `chosen` maps a group's or each's address to branches to list."""
    every = _Outline(ledger, run, most, items=True, details=False, chosen=chosen).rows()
    return list(islice(every, rows.start, rows.stop))


def steps_of(rows: list[StepView]) -> list[StepView]:
    """Leave out the row of a group, an each or a function if what it holds is listed."""
    deeper = [below.depth > row.depth for row, below in pairwise(rows)]
    return [
        row
        for row, holds in zip(rows, [*deeper, False], strict=False)
        if not (holds and row.kind in ("group", "each", "function"))
    ]


@dataclass(frozen=True)
class _ChainStart:
    """The start of a chain that is yet to be listed."""

    graph: Graph
    number: int
    prefix: str = ""
    indices: str = ""
    depth: int = 0
    opens: str | None = None
    taken: bool = True  # false on the branches that a `branch` did not choose
    generation: int | None = None  # in a function flow, the one that made the call

    def address(self, number: int) -> str:
        return f"{self.prefix}{number}{self.indices}"


@lru_cache(maxsize=4096)
def _level(graph: Graph, start: int) -> list[int]:
    """Return the nodes along a chain, and their undo steps."""
    numbers = list(graph.walk(start))
    return numbers + [undo for n in numbers if (undo := graph.positions[n].undo) is not None]


class _Outline:
    def __init__(
        self,
        ledger: Ledger,
        run: RunRecord,
        most: int | None,
        items: bool,
        details: bool,
        chosen: Mapping[str, Sequence[int]],
    ) -> None:
        self._items, self._chosen = items, chosen
        self._ledger, self._run, self._most, self._details = ledger, run, most, details
        self._id: str = run["id"]
        self._records: dict[str, StepRecord | None] = {}
        self._cleanups: list[_ChainStart] = []

    def rows(self) -> Iterator[StepView]:
        graph = self._ledger.graphs.load(self._run["graph"])
        yield from self._walk(_ChainStart(graph, 0))
        if graph.finalizer:
            self._cleanups.append(_ChainStart(graph, int(graph.finalizer), opens="at the end"))
        cleanups = list(dict.fromkeys(self._cleanups))
        self._fetch(cleanups)
        ran = [
            (r, place) for place in cleanups if (r := self._records[place.address(place.number)])
        ]
        for _, place in sorted(ran, key=lambda pair: pair[0]["cleanup"]):
            yield from self._walk(place)

    def _walk(self, start: _ChainStart) -> Iterator[StepView]:
        """Yield the rows from `start` on. No recursion: returned canvases can nest to any depth."""
        stack = [self._chain(start)]
        while stack:
            item = next(stack[-1], None)
            if item is None:
                stack.pop()
            elif isinstance(item, _ChainStart):
                stack.append(self._chain(item))
            else:
                yield item

    def _fetch(self, places: Sequence[_ChainStart]) -> None:
        wanted = [p.address(number) for p in places for number in _level(p.graph, p.number)]
        wanted = [address for address in wanted if address not in self._records]
        found = self._ledger.history.fields(self._id, "step", wanted)
        self._records |= {address: found.get(address) for address in wanted}

    def _chain(self, place: _ChainStart) -> Iterator[StepView | _ChainStart]:
        self._fetch([place])
        for number in place.graph.walk(place.number):
            position, record = place.graph.positions[number], self._records[place.address(number)]
            generation = (
                self._run.get("generation", 0) if place.generation is None else place.generation
            )
            if record and place.prefix and record.get("generation", 0) != generation:
                record = None  # of a canvas that a step returned before the run was retried
            if position.node.kind == "group" and (rows := self._flattened(place, number)):
                yield from rows
                continue
            if position.node.kind != "milestone":
                yield self._row(place, number, record or {})
            for handler in position.handlers:
                self._cleanups.append(
                    _ChainStart(place.graph, handler, place.prefix, opens="on error")
                )
            for address in (record or {}).get("handlers", ()):
                prefix, handler, (index,) = split_address(address)
                graph = self._ledger.graph_of(self._id, prefix)
                self._cleanups.append(
                    _ChainStart(graph, handler, prefix, f".{index}", opens="on error")
                )
            if (undo := position.undo) is not None:
                self._cleanups.append(
                    _ChainStart(place.graph, undo, place.prefix, place.indices, opens="undo")
                )
            if record and "frame" in record:
                prefix = record["frame"]
                frame = self._ledger.history.fields(self._id, "frame", [prefix])[prefix]
                depth = place.depth + ("tail" not in record)
                graph = self._ledger.graphs.load(frame["graph"])
                yield _ChainStart(graph, 0, prefix, depth=depth, generation=place.generation)
            if record and "calls" in record:
                yield from self._calls(place, number, record)
            branches = self._branches(place, number, record or {})
            for page in chunks(branches, _PAGE):
                self._fetch(page)
                yield from page

    def _calls(self, place: _ChainStart, number: int, record: StepRecord) -> Iterator[_ChainStart]:
        """Yield a function flow's calls. Of too many, it is the latest that say how the run stands."""
        history, address, count = self._ledger.history, place.address(number), record["calls"]
        shown = self._chosen.get(address, range(count)[0 if self._most is None else -self._most :])
        prefix = f"{address}:{record.get('input_generation', 0)}:"
        for page in chunks(shown, _PAGE):
            names = [f"{prefix}{n}" for n in page if n < count]
            calls = [call for call in history.fields(self._id, "call", names).values() if call]
            frames = history.fields(self._id, "frame", [call["frame"] for call in calls])
            places = [
                _ChainStart(
                    self._ledger.graphs.load(frames[call["frame"]]["graph"]),
                    0,
                    call["frame"],
                    depth=place.depth + 1,
                    generation=call.get("generation", 0),
                )
                for call in calls
            ]
            self._fetch(places)
            yield from places

    def _flattened(self, place: _ChainStart, number: int) -> list[StepView] | None:
        """Return the rows that a plug-in shows in place of a group, if one does."""

        def inside() -> list[StepView]:
            first = place.graph.heads(number)[0]
            return list(self._walk(replace(place, number=first, opens=None)))

        for extension in RUN_EXTENSIONS.items:
            if rows := extension.flatten_group(place.graph.positions[number].node, inside):
                rows[0].opens = place.opens if number == place.number else None
                return rows
        return None

    def _branches(self, place: _ChainStart, number: int, record: StepRecord) -> list[_ChainStart]:
        node, heads = place.graph.positions[number].node, place.graph.heads(number)
        count = record.get("count", 0) if node.kind == "each" else len(heads)
        shown: Sequence[int] = range(count)
        most = 0 if node.kind == "each" and not self._items else self._most
        is_named = node.kind in ("branch", "first")
        if not is_named and (chosen := self._chosen.get(place.address(number))) is not None:
            shown = [index for index in chosen if index < count]
        elif most is not None and count > most and not is_named:
            shown = self._failed_branch(place, node.kind, heads)
            if record.get("failed") and most:
                failed, _ = self._ledger.history.ended_items(
                    self._id, place.address(number), range(count), most, "!"
                )
                shown = sorted({*shown, *failed})
        labels = [*map(repr, node.cases), "otherwise"]

        def branch(index: int) -> _ChainStart:
            each = node.kind == "each"
            return _ChainStart(
                place.graph,
                heads[0 if each else index],
                place.prefix,
                place.indices + (f".{index}" if each else ""),
                place.depth + 1,
                labels[index]
                if node.kind == "branch"
                else str((node.cases or range(count))[index]),
                place.taken and record.get("chosen", index) == index,
                place.generation,
            )

        return list(map(branch, shown))

    def _failed_branch(self, place: _ChainStart, kind: str, heads: range) -> list[int]:
        """Return the branch of a folded node in which the run failed, if it failed in one."""
        address = self._run.get("failed", "")
        number, *indices = address.removeprefix(place.prefix).split(".")
        if not number.isdecimal() or int(number) >= len(place.graph.positions):
            return []
        position, owner = place.graph.positions[int(number)], place.graph.positions[heads[0]].up
        while position.up not in (None, owner):
            position = place.graph.positions[position.up or 0]
        outer = place.indices.split(".")[1:]
        if position.up is None or indices[: len(outer)] != outer:
            return []
        return [int(indices[len(outer)]) if kind == "each" else position.branch]

    def _row(self, place: _ChainStart, number: int, record: StepRecord) -> StepView:
        node, ended = place.graph.positions[number].node, "ended" in self._run
        state = record.get("state", "pending" if place.taken else "skipped")
        if ended and state not in ENDED and not record.get("claimed"):
            state = "cancelled" if "started" in record else "skipped"
            if state == "cancelled" and self._run["state"] == "failed" and has_branches(record):
                state = "failed"
        error, traceback = error_of(self._ledger, self._id, record.get("error"))
        row = StepView(
            name=node.name,
            state=state,
            attempts=record.get("attempt", 0),
            address=place.address(number),
            kind=node.kind,
            depth=place.depth,
            opens=place.opens if number == place.number else None,
            reason=wait_of(record) if state == "waiting" else record.get("reason"),
            until=moment(record.get("due")),
            worker=_worker(record),
            queued_at=moment(record.get("queued")),
            started_at=moment(record.get("started")),
            ended_at=moment(record.get("ended")),
            error=error,
            traceback=traceback,
            child=record.get("child"),
            undone="undone" in record,
        )
        if error and place.depth and "input" in record:
            row.item_input = self._line_of(record["input"])
        if "count" in record:
            counts = {"done": record.get("done", 0), "failed": record.get("failed", 0)}
            counts["skipped"] = record.get("skipped", 0)
            row.items = {"total": record["count"], **counts}
        elif self._most is not None and record.get("calls", 0) > self._most:
            row.note = f"the last {self._most:,} of its {record['calls']:,} calls"
        for extension in RUN_EXTENSIONS.items:
            extension.describe_step(self._ledger, self._run, record, row)
        if "progress" in record:
            done, total, note = record["progress"]
            row.progress = Progress(done=done, total=total, note=note)
        if decision := record.get("decision"):
            row.decision = Decision(
                approved=decision.get("approved"),
                by=decision.get("by"),
                note=decision.get("note"),
                at=moment(decision["at"]),
                edited="edited" in decision,
            )
        if self._details and "count" not in record:
            self._add_details(row, record)
        return row

    def _line_of(self, value: str) -> str:
        preview = Previews(self._ledger.connection, self._ledger.store).read(self._id, value)
        return one_line(to_json(preview.value, fallback=str).decode(), 200)

    def _add_details(self, row: StepView, record: StepRecord) -> None:
        ledger = self._ledger
        row.input = ledger.values.shown(self._id, record.get("input"))
        row.output = ledger.values.shown(self._id, record.get("output"))
        row.history = attempts_of(ledger, self._id, row.address, record)


def has_branches(record: StepRecord) -> bool:
    """Whether a step's record is of a group, an each, a branch, a function or a returned canvas."""
    return bool(record.keys() & {"count", "chosen", "frame", "calls"})


def attempts_of(
    ledger: Ledger, run: str, address: str, record: StepRecord, most: int | None = None
) -> list[AttemptView]:
    """Return a step's attempts, or the last few, oldest first."""
    record_is_latest = record.get("state") not in ("queued", "waiting", "cancelled")
    numbers = range(1, record.get("attempt", 0) + 1)[-(most or 0) :]
    names = [f"{address}:{n}" for n in (numbers[:-1] if record_is_latest else numbers)]
    earlier, views = ledger.history.fields(run, "attempt", names), []
    for number in numbers:
        attempt = earlier.get(f"{address}:{number}", record)
        error, traceback = error_of(ledger, run, attempt.get("error"))
        views.append(
            AttemptView(
                attempt=number,
                state=attempt["state"],
                worker=_worker(attempt),
                started_at=moment(attempt.get("started")),
                ended_at=moment(attempt.get("ended")),
                error=error,
                traceback=traceback,
            )
        )
    return views


def _worker(record: AttemptRecord) -> str | None:
    return str(record.get("executor", "")).rpartition("#")[0] or None
