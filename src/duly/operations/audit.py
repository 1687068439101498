"""Who changed what. Each interface says who is acting, and each operation records its change.

For example, a chat's button calls `runs.retry` inside `with acting_as("Ada", "telegram")`.
"""

import getpass
import os
import time
import uuid
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from heapq import merge
from itertools import takewhile
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from duly.chunks import chunks
from duly.errors import Unavailable
from duly.ledger import Ledger, keys, replies
from duly.operations.deployment import Deployment
from duly.secrets import redact

# A busy caller's starts and events have a stream of their own, so that they push out no other record.
_FREQUENT = ("run.start", "event.emit")
_KEPT, _PAGE, _DETAIL = 50_000, 500, 500


@dataclass(frozen=True)
class Actor:
    name: str
    via: str  # the interface: cli, dashboard, api, mcp, telegram, ...


@dataclass(kw_only=True)
class Change:
    at: datetime
    by: str
    via: str
    action: str  # such as job.pause or run.cancel
    name: str  # of the job, flow, event or token
    run: str | None
    detail: str | None


_actor = ContextVar[Actor | None]("actor", default=None)


@contextmanager
def acting_as(name: str | None, via: str | None = None) -> Iterator[None]:
    """Attribute the block's changes. What is None stays as it was. A new thread must do so too."""
    before = actor() if name is None or via is None else Actor(name, via)
    token = _actor.set(Actor(name or before.name, via or before.via))
    try:
        yield
    finally:
        _actor.reset(token)


def actor() -> Actor:
    return _actor.get() or Actor(login_name(), "python")


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"user {os.getuid()}"


def describe(
    action: str,
    name: str,
    run: str | None = None,
    detail: str | None = None,
    by: Actor | None = None,
) -> str:
    """Return the record of a change, for `store`. By default the current actor has made it."""
    who, detail = by or actor(), detail and redact(detail)[:_DETAIL]
    texts = (who.name, who.via, action, name[:_DETAIL], run, detail)
    return to_json([x and x.encode(errors="replace").decode() for x in texts]).decode()


def store(ledger: Ledger, action: str, records: Sequence[str]) -> None:
    key = keys.AUDIT_STARTS if action in _FREQUENT else keys.AUDIT
    request = {"key": key, "records": records, "most": _KEPT, "token": uuid.uuid4().hex}
    ledger.connection.run(replies.AUDIT, request)


def record(
    ledger: Ledger, action: str, name: str, run: str | None = None, detail: str | None = None
) -> None:
    """Record a change that has just been made."""
    store(ledger, action, [describe(action, name, run, detail)])


def record_edit(deployment: Deployment, action: str, name: str, detail: str | None = None) -> None:
    """Record a change to the files. They can be edited with no ledger, and then a file has it."""
    if deployment.has_history:
        with suppress(Unavailable):
            return record(deployment.ledger, action, name, detail=detail)
    with _file(deployment.workspace.private()).open("a", encoding="utf-8") as file:
        file.write(f"{round(time.time() * 1000)} {describe(action, name, detail=detail)}\n")
    return None


def erase_details(ledger: Ledger, runs: Container[str]) -> None:
    """Drop the questions and reasons from the changes to forgotten runs. Who made each stays."""
    records = []
    for entry, (_, at, _, text) in _entries(ledger, keys.AUDIT):
        *kept, run, detail = from_json(text)
        if detail and run in runs:
            record = to_json([*kept, run, None]).decode()
            records.append({"id": entry.decode(), "at": at.decode(), "record": record})
    for page in chunks(records, _PAGE):
        request = {"records": page, "most": _KEPT}
        ledger.connection.run(replies.ERASE_AUDIT, request)


def carry(source: Ledger, target: Ledger, since: float) -> None:
    """Give a restored ledger the records that were made after its backup."""
    for key in (keys.AUDIT, keys.AUDIT_STARTS, keys.AUDIT_ERASED):
        had = {entry for entry, _ in _entries(target, key)}
        new = [x for entry, x in _entries(source, key) if entry not in had]
        target.connection.pipeline(
            [("XADD", key, "*", *x) for x in new[::-1] if int(x[1]) >= round(since * 1000)]
        )


def changes(deployment: Deployment) -> Iterator[Change]:
    """Yield every record that is kept, newest first."""
    streams = (keys.AUDIT, keys.AUDIT_STARTS) if deployment.has_history else ()
    sources = [_stream(deployment.ledger, key) for key in streams]
    erased = _stream(deployment.ledger, keys.AUDIT_ERASED) if streams else ()
    sources.append(iter(sorted(erased, key=lambda change: change.at, reverse=True)))
    sources.append(_filed(_file(deployment.workspace.root / ".duly")))
    return merge(*sources, key=lambda change: change.at, reverse=True)


def search(
    deployment: Deployment,
    name: str | None = None,
    by: str | None = None,
    action: str | None = None,
    since: float | None = None,
) -> Iterator[Change]:
    """Yield the records that match. `name` may be a run's id, and `action` its first word alone."""
    start = 0 if since is None else time.time() - since
    return (
        x
        for x in takewhile(lambda x: x.at.timestamp() >= start, changes(deployment))
        if name in (None, x.name, x.run)
        and by in (None, x.by)
        and action in (None, x.action, x.action.partition(".")[0])
    )


def _file(folder: Path) -> Path:
    return folder / "audit.log"


def _filed(path: Path) -> Iterator[Change]:
    for line in reversed(path.read_bytes().splitlines() if path.exists() else []):
        with suppress(ValueError):  # a line that a crash has cut short
            yield _change(*line.partition(b" ")[::2])


def _stream(ledger: Ledger, key: str) -> Iterator[Change]:
    return (_change(fields[1], fields[3]) for _, fields in _entries(ledger, key))


def _entries(ledger: Ledger, key: str) -> Iterator[tuple[bytes, list[bytes]]]:
    end = b"+"
    while entries := ledger.connection.call("XREVRANGE", key, end, "-", "COUNT", _PAGE):
        yield from entries
        end = b"(" + entries[-1][0]


def _change(at: bytes, text: bytes) -> Change:
    names = ("by", "via", "action", "name", "run", "detail")
    fields: dict[str, Any] = dict(zip(names, from_json(text), strict=True))
    return Change(at=datetime.fromtimestamp(int(at) / 1000, UTC), **fields)
