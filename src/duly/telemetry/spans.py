"""An ended run's records, as spans. A retried run gets one more root span in the same trace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from duly.graph import Graph
from duly.ledger import Ledger, StepRecord
from duly.ledger.feeds import FeedEvent
from duly.ledger.records import AttemptRecord
from duly.telemetry import ids
from duly.telemetry.errors import Error, read_error

MAX_ITEMS = 1000  # of one `each`, beyond which only failures have spans
Attributes = Mapping[str, str | int]


@dataclass
class Span:
    id: str
    parent: str | None
    name: str
    start: int  # milliseconds
    end: int
    attributes: Attributes
    error: Error | None = None
    links: list[tuple[str, str]] = field(default_factory=list)  # trace and span


class Spans:
    def __init__(self, ledger: Ledger, run: FeedEvent) -> None:
        """`run` is the feed's event for the run's end."""
        self._ledger, self._run, self._id = ledger, run, run["run"]
        self._since: int = run.get("reopened") or run["created"]
        self._root = self._node_id("")

    def __iter__(self) -> Iterator[Span]:
        run, seen = self._run, set()
        attributes: dict[str, str | int] = {
            "duly.state": run["event"],
            "duly.generation": run.get("generation", 0),
        }
        attributes |= {"duly.slot": run["slot"]} if "slot" in run else {}
        root = Span(self._root, None, run["name"], self._since, run["at"], attributes)
        if run["event"] == "failed":
            root.error = Error("duly", "RunFailed", "a step failed", [])
        yield root
        for address, step in self._ledger.history.steps(self._id):
            number, *indices = address.rpartition("/")[2].split(".")
            shown = step["state"] == "failed" or all(int(x) < MAX_ITEMS for x in indices)
            current = step.get("ended", self._since) >= self._since  # not from before a retry
            if shown and current and number != "start" and address not in seen:
                seen.add(address)
                graph = self._ledger.graphs.load(step.get("canvas", run["graph"]))
                yield from self._of_step(address, step, graph, int(number))

    def _of_step(self, address: str, step: StepRecord, graph: Graph, number: int) -> Iterator[Span]:
        node, parent = graph.positions[number].node, self._parent(address, graph, number)
        attributes = {"duly.step": node.name, "duly.address": address, "duly.kind": node.kind}
        if node.kind != "step" and "started" in step:
            span_id = self._node_id(address)
            span = self._span(span_id, parent, node.name, step, attributes)
            for child in self._ledger.history.records([step["child"]] if "child" in step else []):
                trace = ids.trace_id(child["id"], child["created"])
                span.links.append((trace, ids.node_span_id(child["id"], "", child.get("reopened"))))
            yield span
            parent = span_id
        last = step.get("attempt", 0) if node.kind in ("step", "branch") else 0
        # Each attempt that was to be retried has its own record. The step's record has the last one.
        has_records = last > 1 or step["state"] == "cancelled"
        names = [f"{address}:{n}" for n in range(1, last + 1) if has_records]
        earlier = self._ledger.history.fields(self._id, "attempt", names)
        for attempt in range(1, last + 1):
            record = earlier.get(f"{address}:{attempt}", step if attempt == last else {})
            if record.get("started", 0) >= self._since:
                worker = record.get("executor", "").rpartition("#")[0]
                more: Attributes = {**attributes, "duly.attempt": attempt, "duly.worker": worker}
                span_id = ids.attempt_span_id(self._id, address, attempt)
                yield self._span(span_id, parent, node.name, record, more)

    def _span(
        self, span_id: str, parent: str, name: str, record: AttemptRecord, attributes: Attributes
    ) -> Span:
        start = max(record["started"], self._since)
        end = max(start, record.get("ended") or self._run["at"])
        span = Span(
            span_id, parent, name, start, end, {**attributes, "duly.state": record["state"]}
        )
        if "error" in record:
            span.error = read_error(self._ledger, self._id, record["error"])
        return span

    def _parent(self, address: str, graph: Graph, number: int) -> str:
        """Return the span of the group, each or branch that holds a node, or else the run's."""
        if (up := graph.positions[number].up) is None:
            return self._root
        frame, slash, rest = address.rpartition("/")
        indices = rest.split(".")[1:]
        kept = indices[:-1] if graph.positions[up].node.kind == "each" else indices
        return self._node_id(frame + slash + ".".join([str(up), *kept]))

    def _node_id(self, address: str) -> str:
        return ids.node_span_id(self._id, address, self._run.get("reopened"))
