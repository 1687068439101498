"""Writes the ledger's journal to plain files under `.duly/logs`: one line an event, made for grep."""

import json
import logging
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from logging.handlers import RotatingFileHandler
from pathlib import Path

from duly.config.workspace import Workspace
from duly.errors import NotFound, format_error
from duly.ledger import Ledger
from duly.ledger.feeds import JOURNAL, Feed, FeedEvent
from duly.secrets import redact

_FAILURES = ("failed", "missed", "alert", "review", "recovered")
_BATCH = 1000


def flush(ledger: Ledger, workspace: Workspace) -> bool:
    """Move some events from the ledger to the files. Return whether there were any."""
    return Feed(ledger.connection, JOURNAL).read(_BATCH, partial(_write, ledger, workspace))


def _write(ledger: Ledger, workspace: Workspace, events: list[FeedEvent]) -> None:
    lines = [(event["event"], _line(ledger, event)) for event in events]
    failures = [line for kind, line in lines if kind in _FAILURES]
    for name, chosen in (("events.log", [line for _, line in lines]), ("failures.log", failures)):
        if chosen:
            record = logging.makeLogRecord({"msg": "\n".join(chosen)})
            (file := _file(workspace.private("logs") / name)).handle(record)
            file.close()  # so that it can be moved or deleted at any time


class _File(RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # so that the lines stay in the ledger until the disk has room


@cache
def _file(path: Path) -> logging.Handler:
    return _File(path, maxBytes=20 * 2**20, backupCount=5, encoding="utf-8", delay=True)


def _line(ledger: Ledger, event: FeedEvent) -> str:
    fields = {"job": event["name"], "event": event["event"], "run": event.get("run")}
    if "slot" in event:
        fields["slot"] = _time(event["slot"])
    if "started" in event:
        fields["took"] = f"{(event['at'] - event['started']) / 1000:.3f}s"
    with suppress(NotFound):  # the run has left the ledger, and its line must not hold up the rest
        if error := ledger.values.shown(event.get("run", ""), event.get("error")):
            fields["error"] = format_error(error)[:500]
    fields["reason"] = redact(event.get("text", ""))
    pairs = (f"{key}={_quoted(text)}" for key, text in fields.items() if text)
    return " ".join([_time(event["at"] / 1000), *pairs])


def _quoted(text: str) -> str:
    plain = text.isprintable() and not set(text) & set(' "=')
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
