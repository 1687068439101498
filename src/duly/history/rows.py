"""A run as rows of the tables in `migrations/`.

The run is stored whole, as Redis held it, so that it can be read and retried like any other. The
columns for people are worked out from that, and duly never builds a run from them.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from duly.errors import format_error
from duly.graph import Graph
from duly.history.database import Row

ERROR_BYTES = 1000  # Postgres cannot index a row of more than 2,704
_PART_BYTES = 2**20
_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


@dataclass(slots=True)
class StoredRun:
    """A run's hash and log."""

    id: str
    fields: dict[str, str]
    log: list[str]
    created: int = 0  # in microseconds, which give its place in lists

    def graphs(self) -> list[str]:
        """Return the graphs of its frames and followers, once for each use."""
        fields = self.fields
        found = [from_json(text)["graph"] for name, text in fields.items() if name[:6] == "frame:"]
        specs = from_json(fields["followers"]) if "followers" in fields else []
        while specs:
            found.append((spec := specs.pop())["graph"])
            specs += spec.get("followers", ())
        return found


class Rows:
    """Collects runs' rows, by table."""

    def __init__(
        self,
        graph: Callable[[str], Graph],
        value: Callable[[StoredRun, str], bytes],
        error: Callable[[StoredRun, str], Mapping[str, object] | None],
    ) -> None:
        """The functions load a graph, a value as JSON, and an error without its secrets."""
        self._graph, self._value, self._error = graph, value, error
        self.tables: defaultdict[str, list[Row]] = defaultdict(list)
        self.graphs: dict[str, str] = {}  # the flows' own, by their hashes

    def add(self, run: StoredRun) -> None:
        """Add all of a run's rows, or raise and add none if it is damaged."""
        record = from_json(run.fields["run"])
        if "\0" in run.id + record["name"] + run.fields["input"]:  # Postgres would refuse the batch
            raise ValueError("it has a NUL character")
        rows = list(self._rows(run, record))
        if (digest := record.get("graph")) and digest not in self.graphs:
            self.graphs[digest] = self._graph(digest).text
        for table, row in rows:
            self.tables[table].append(row)

    def _rows(self, run: StoredRun, record: dict[str, Any]) -> Iterator[tuple[str, Row]]:
        created, given = timestamp(run.created), run.fields["input"]
        spend, (data, *parts) = record.get("spend") or {}, _parts(run)
        is_named = "named" in record and "forgotten" not in record
        digest = digest_of(record["name"], self._value(run, given[1:])) if is_named else None
        error = self._error_text(run, record)
        slots = (record[x] * 1000 if x in record else None for x in ("slot", "last_slot"))
        yield (
            "runs",
            (
                *(run.id, record["name"], record["state"], created),
                *map(_time, (record.get("started"), record["ended"], *slots)),
                record.get("parent", "").partition(" ")[2] or None,
                error,
                _text(record["reason"]) if "reason" in record else None,
                *(_cost(spend), int(spend.get("tokens", 0)), error and _text(error.lower())),
                *(record.get("graph"), digest, run.fields["run"], given, data),
            ),
        )
        for number, part in enumerate(parts, 1):
            yield "run_parts", (run.id, number, part)
        for name, value in record.get("tags", {}).items():
            yield "tags", (run.id, name, value, created)
        for other, uses in Counter(graphs).items() if (graphs := run.graphs()) else ():
            yield "graphs", (run.id, other, uses, self._graph(other).text)
        for name, text in run.fields.items():
            if name[:5] == "step:" and name != "step:start":
                yield from self._step(run, record["graph"], name[5:], from_json(text))
            elif name[:7] == "charge:":
                yield from (("model_calls", row) for row in _model_calls(run.id, from_json(text)))

    def _step(
        self, run: StoredRun, graph: str, address: str, step: dict[str, Any]
    ) -> Iterator[tuple[str, Row]]:
        frame, _, rest = address.rpartition("/")
        if frame:
            graph = from_json(run.fields[f"frame:{frame}/"])["graph"]
        if step.get("canvas", graph) != graph:  # it is of a canvas that a retry has replaced
            return
        node = self._graph(graph).positions[int(rest.partition(".")[0])].node
        yield (
            "steps",
            (
                *(run.id, address, node.name, node.kind, step.get("state"), step.get("attempt", 0)),
                *map(_time, (step.get("queued"), step.get("started"), step.get("ended"))),
                step.get("executor", "").rpartition("#")[0] or None,
                self._error_text(run, step),
            ),
        )

    def _error_text(self, run: StoredRun, record: dict[str, Any]) -> str | None:
        return error_text(self._error(run, record["error"])) if "error" in record else None


def uses_of(charge: dict[str, Any]) -> list[dict[str, Any]]:
    """Return what a charge has bought. One that has had no answer stands at its worst case."""
    uses: list[dict[str, Any]] = charge["uses"]
    return [x | {"unconfirmed": x.get("usd", 0)} for x in uses] if "unsettled" in charge else uses


def _model_calls(run: str, charge: dict[str, Any]) -> Iterator[Row]:
    for use in uses_of(charge):
        yield (
            *(run, charge["address"], charge["attempt"], _time(charge["at"]), _text(use["model"])),
            *(int(use.get("input", 0)), int(use.get("output", 0)), _cost(use)),
            to_json(use).decode(),
        )


def error_text(error: Mapping[str, object] | None) -> str | None:
    return _text(format_error(error)) if error else None


def digest_of(name: str, arguments: bytes) -> str:
    """Return what stands for a run's name and input, whatever the order of its keys."""
    value = json.loads(
        arguments, parse_float=lambda x: int(y) if (y := float(x)).is_integer() else y
    )
    digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
    return f"{digest} {name}"


def timestamp(microseconds: float) -> str:
    """Write a time so that Postgres reads it, and SQLite's text sorts by it."""
    seconds, rest = divmod(int(microseconds), 10**6)
    return f"{_second(seconds)}.{rest:06}+00:00"


def microseconds(time: datetime | str) -> int:
    return (
        (datetime.fromisoformat(time) if isinstance(time, str) else time) - _EPOCH
    ) // _MICROSECOND


@lru_cache(maxsize=256)
def _second(seconds: int) -> str:
    return (_EPOCH + timedelta(seconds=seconds)).isoformat(" ")[:19]


@lru_cache(maxsize=1024)
def _time(milliseconds: float | None) -> str | None:
    return None if milliseconds is None else timestamp(milliseconds * 1000)


def _cost(account: Mapping[str, float]) -> float | None:
    return None if account.get("unpriced") else account.get("usd", 0) / 1e9


def _text(text: str) -> str:
    """Postgres has no NUL in its text."""
    start = text[:ERROR_BYTES].replace("\0", "\ufffd").encode(errors="replace")
    return start[:ERROR_BYTES].decode(errors="ignore")


def _parts(run: StoredRun) -> Iterator[str]:
    """Yield pieces of JSON, since neither database takes a value of any size."""
    fields, log, size = dict[str, str](), run.log, 0
    for name, text in run.fields.items():
        if size > _PART_BYTES:
            yield to_json({"fields": fields, "log": [], "more": True}).decode()
            fields, size = {}, 0
        if name not in ("run", "input"):
            fields[name] = text
            size += len(text)
    yield to_json({"fields": fields, "log": log}).decode()
