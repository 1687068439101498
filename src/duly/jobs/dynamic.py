"""The ledger's records of dynamic jobs: those that `schedules.put` has made, and that no file has.

duly:dynamic              hash     JOB -> options (as JSON), after, since (when it was put), token
duly:dynamic:changes      stream   the names of the latest to be put or removed
duly:dynamic:after:JOB    set      those that run after it
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Required, Self

from pydantic_core import from_json, to_json

from duly import limits
from duly.ledger import scans
from duly.ledger.connection import Connection
from duly.ledger.replies import Reply
from duly.ledger.scripts import Script

SOURCE = "the ledger"  # stands where a job's file would
KEY, _CHANGES, _FOLLOWERS = "duly:dynamic", "duly:dynamic:changes", "duly:dynamic:after:"


class PutReply(Reply, total=False):
    outcome: Required[
        Literal["changed", "unchanged", "in a file", "too many", "follows nothing", "followed"]
    ]
    other: str  # that file, or that follower


class Row(NamedTuple):
    options: str
    after: str | None = None
    since: int = 0
    token: str = ""  # tells it from the same job, removed and put again

    def table(self) -> dict[str, Any]:
        """Return it as a file would have it. Thousands may share a time, so none is staggered."""
        return {"exact": True, **from_json(self.options)}


@dataclass(frozen=True)
class DynamicJobs:
    """Some or all of them, as they were at one time."""

    rows: Mapping[str, Row] = field(default_factory=dict)
    latest: bytes | None = None  # the id of the last change that they include

    def refreshed(self, connection: Connection) -> Self:
        """Return all that there are now. That costs only what has changed since these were read."""
        changes = self.latest and connection.call("XRANGE", _CHANGES, self.latest, "+")
        # Read them all if the last change that was seen has left the stream, which happens when
        # the stream is trimmed or a backup is restored.
        if not changes or changes[0][0] != self.latest:
            last = connection.call("XREVRANGE", _CHANGES, "+", "-", "COUNT", 1)
            read = type(self)(starting_with(connection, ""), last[0][0] if last else None)
            return self if read == self else read
        if not (names := {name.decode() for _, (_, name) in changes[1:]}):
            return self
        kept = {name: row for name, row in self.rows.items() if name not in names}
        return type(self)(kept | rows_of(connection, names), changes[-1][0])


def rows_of(connection: Connection, names: Collection[str]) -> dict[str, Row]:
    return {k: Row(**from_json(x)) for k, x in scans.fields(connection, KEY, names).items()}


def starting_with(connection: Connection, prefix: str) -> dict[str, Row]:
    pages = scans.pages(connection, KEY, re.sub(r"[*?\[\\]", r"\\\g<0>", prefix) + "*")
    return {name: Row(**from_json(text)) for page in pages for name, text in page.items()}


def family(connection: Connection, name: str, row: Row | None = None) -> DynamicJobs:
    """Return one job, with all that run before and after it. `row` takes the place of its own."""
    rows = {name: row} if row else rows_of(connection, [name])
    later, before = list(rows), rows[name].after if rows else None
    while later:
        found = connection.pipeline([("SMEMBERS", _FOLLOWERS + job) for job in later])
        later = list({x.decode() for followers in found for x in followers} - rows.keys())
        rows |= rows_of(connection, later)
    while before and before not in rows:
        rows |= rows_of(connection, [before])
        before = rows[before].after if before in rows else None
    return DynamicJobs(rows)


def with_relatives(names: set[str], *versions: Mapping[str, Row]) -> set[str]:
    """Return some jobs, and all that `after` links to them. A job's runs include its followers'."""
    links = defaultdict[str, list[str]](list)
    for name, after in ((k, x.after) for rows in versions for k, x in rows.items() if x.after):
        links[name].append(after)
        links[after].append(name)
    found, waiting = set(names), list(names)
    while waiting:
        waiting += (new := set(links[waiting.pop()]) - found)
        found |= new
    return found


def copy(source: Connection, target: Connection) -> None:
    """Give a scratch ledger the jobs of another, without the slots that they have had there."""
    rows = ((k, x._replace(since=0)._asdict()) for k, x in starting_with(source, "").items())
    target.store([("HSET", KEY, name, to_json(row)) for name, row in rows])


def store(connection: Connection, name: str, row: Row | None) -> PutReply:
    """Put a job, or without a row, remove it."""
    request: dict[str, object] = {"name": name, "token": uuid.uuid4().hex, "even_if_full": not row}
    if row:
        request |= {"options": row.options, "most": limits.JOBS.value}
        request |= {"after": row.after} if row.after else {}
    return connection.run(Script("put_job", PutReply), request)
