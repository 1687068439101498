"""Erasing runs because the user has asked: by their age, or with `duly forget`."""

import logging
import mmap
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json, to_json

from duly.config.snapshot import Snapshot
from duly.config.workspace import Workspace, host_name
from duly.errors import DulyError
from duly.graph import Graph, Node
from duly.history import StoredRun, store
from duly.history.rows import timestamp
from duly.ledger import Ledger, RunRecord, feeds, keys, replies, saving, scans
from duly.ledger.records import parent_of
from duly.plugins import ExtensionPoint

logger = logging.getLogger("duly")

_PAGE, _KEPT_SECONDS = 200, 400 * 86_400
# What a forgotten run keeps. A field that is not named here, such as a plug-in's, is erased.
_KEPT = {"name", "state", "ending", "created", "started", "worked", "ended", "generation"}
_KEPT |= {"slot", "slots", "last_slot", "following", "missed", "parent", "after", "job", "named"}
_KEPT |= {"tags", "spend", "shadow", "sample", "delivery_tag"}
_ERROR = to_json({"module": "duly.errors", "type": "Final", "message": "Forgotten"}).decode()
_GRAPH = Graph([Node("milestone")])  # in place of its own, which holds its signatures' arguments


class HistoryExtension:
    """What a plug-in keeps of runs outside their records. Override only what you need."""

    def keep(self, ledger: Ledger, config: Snapshot) -> Mapping[str, float | None]:
        """Return for how many seconds the runs of some names are kept. None is for ever."""
        return {}

    def quoting(self, ledger: Ledger, since: float) -> Iterable[tuple[str, RunRecord]]:
        """Yield your runs since then that hold another's values, each after that other's id.

        They are forgotten with it.
        """
        return ()

    def erase(self, ledger: Ledger, run: RunRecord) -> Iterable[tuple[str, Any]]:
        """Delete what you keep in Redis of a run that is about to be erased, and yield its files.

        Each is a host, and a JSON value that a process of that host then passes to `delete`.
        """
        return ()

    def delete(self, workspace: Workspace, file: object) -> None:
        """Delete a file that `erase` has named. It may be gone already."""


HISTORY_EXTENSIONS = ExtensionPoint[HistoryExtension](
    "history", "HISTORY_EXTENSIONS", HistoryExtension
)


def prune(ledger: Ledger, config: Snapshot) -> Iterator[None]:
    """Delete the runs that are past their retention, each with its children. Yield after each batch."""
    policy, now = config.settings.retention, ledger.history.now()
    own = {k: x for each in HISTORY_EXTENSIONS.items for k, x in each.keep(ledger, config).items()}
    for name, keep in (*own.items(), (None, policy.keep)):
        before, after = timestamp((now - (keep or 0)) * 1e6), [timestamp(0), ""]
        sql = (
            "SELECT created_at, id, name FROM runs WHERE (created_at, id) > (?, ?) AND created_at < ? "
            f"AND ended_at < ? AND parent_id IS NULL {'AND name = ?' * bool(name)} ORDER BY 1, 2 "
            f"LIMIT {_PAGE}"
        )
        while keep and (database := ledger.store.existing()):
            if not (rows := database.query(sql, *after, before, before, *filter(None, [name]))):
                break
            after = [*rows[-1][:2]]
            _delete(ledger, [run for _, run, its in rows if name or its not in own], policy.ids)
            yield


def _delete(ledger: Ledger, roots: list[str], keep_ids: float) -> None:
    """Delete runs with all their children. If one of them must stay, its whole family stays."""
    database, runs = ledger.store.database(), list[RunRecord]()
    while roots:
        runs += ledger.history.records(roots)
        roots = ledger.store.children(roots)
    root_of: dict[str, str] = {}
    for run in runs:
        root_of[run["id"]] = root_of.get(parent_of(run), run["id"])

    def without(staying: Iterable[str]) -> list[RunRecord]:
        families = {root_of[run] for run in staying}
        return [run for run in runs if root_of[run["id"]] not in families]

    with database.writing():
        runs = without(root_of.keys() - saving.trim(ledger, database, [*root_of][::-1], keep_ids))
    _erase_in_plugins(ledger, runs)
    with database.writing():  # a retry may have brought one back meanwhile
        back = ledger.history.in_redis([run["id"] for run in runs])
        store.delete(database, [run["id"] for run in without(x["id"] for x in back)])


def forget(ledger: Ledger, runs: Sequence[RunRecord]) -> None:
    """Erase all of some ended runs but their names, times, states, tags and costs."""
    database, rows = ledger.store.database(), saving.rows_from(ledger)
    rows.graphs[_GRAPH.hash] = _GRAPH.text
    _erase_in_plugins(ledger, runs)
    with database.writing():
        for run in runs:
            rows.add(_forget(ledger, run))
        store.write(database, rows)


def forgotten_since(restored: Ledger) -> list[RunRecord]:
    """Return the ended runs that a restored ledger has whole, and that history has as forgotten."""
    runs = restored.history.in_redis(restored.store.with_graph(_GRAPH.hash))
    whole = [run for run in runs if "ended" in run and "forgotten" not in run]
    saved = restored.store.summaries([run["id"] for run in whole])
    # An id can be used again, once it is no longer taken.
    return [run for run in whole if from_json(saved[run["id"]][0])["created"] == run["created"]]


def _forget(ledger: Ledger, run: RunRecord) -> StoredRun:
    def read(pattern: str) -> dict[str, str]:
        found = scans.of_run(ledger.connection, ledger.store, run["id"], pattern)
        return {name: to_json(value).decode() for name, value in found}

    record = {name: value for name, value in run.items() if name in _KEPT} | {"graph": _GRAPH.hash}
    record["forgotten"] = run.get("forgotten") or round(ledger.history.now() * 1000)
    record |= {k: x for k, x in (("output", "null"), ("error", _ERROR)) if k in run}
    fields = {"run": to_json(record).decode(), "input": "([[],{}]", **read("charge:*")}
    if archived := ledger.history.archived(run["id"]):
        return StoredRun(run["id"], fields, [], archived.created)
    graphs = StoredRun(run["id"], read("frame:*") | read("followers"), []).graphs()
    request = {"run": run["id"], "generation": run.get("generation", 0), "fields": fields}
    ledger.graphs.store(_GRAPH)
    if not ledger.connection.run(replies.FORGET, request | {"graph": _GRAPH.hash})["forgotten"]:
        raise DulyError(f"Run {run['id']} has just been retried. Forget it once it has ended.")
    saving.release(ledger, graphs)
    return StoredRun(run["id"], fields, [], saving.created(ledger, run["id"], record))


def forget_mentions(ledger: Ledger, workspace: Workspace, ids: Collection[str]) -> None:
    """Erase the errors and reasons of forgotten runs from the inbox, the journal and the log files."""
    connection, journal, after = ledger.connection, keys.FEED + feeds.JOURNAL, "-"
    for key, text in scans.fields(connection, keys.NOTICES).items():
        if from_json(text).get("run") in ids:
            others = [run for run in ledger.notices.failures(key) if run not in ids]
            if others:  # it stands for those too
                notice = from_json(text) | {"run": others[-1], "text": "its runs have failed"}
                connection.store([("HSET", keys.NOTICES, key, to_json(notice))])
                connection.pipeline([("ZREM", keys.NOTICE_RUNS + key, run) for run in ids])
            else:
                ledger.notices.clear(key)
    while entries := connection.call("XRANGE", journal, after, "+", "COUNT", 1000):
        own = [entry for entry, (_, text) in entries if from_json(text).get("run") in ids]
        connection.pipeline([("XDEL", journal, entry) for entry in own])
        after = "(" + entries[-1][0].decode()
    scheduler = connection.call("HGET", keys.META, "scheduler")
    for host in {host_name(workspace), *([scheduler.decode()] if scheduler else [])}:
        _queue(ledger, host, None, sorted(ids))


def _erase_in_plugins(ledger: Ledger, runs: Iterable[RunRecord]) -> None:
    for run in (x for x in runs if "forgotten" not in x):
        for extension in HISTORY_EXTENSIONS.items:
            for host, file in extension.erase(ledger, run):
                _queue(ledger, host, HISTORY_EXTENSIONS.package_of(extension), file)


def _queue(ledger: Ledger, host: str, package: str | None, file: object) -> None:
    ledger.connection.store([("HSET", keys.ERASE + host, to_json([package, file]), "")])
    ledger.connection.call("EXPIRE", keys.ERASE + host, _KEPT_SECONDS)


def delete_files(ledger: Ledger, workspace: Workspace | None) -> None:
    """Delete the files that erased runs have left on this host."""
    key = keys.ERASE + host_name(workspace)
    owners = {HISTORY_EXTENSIONS.package_of(x): x for x in HISTORY_EXTENSIONS.items}
    for entry in scans.fields(ledger.connection, key) if workspace else ():
        assert workspace
        package, file = from_json(entry)
        try:
            if package:
                owners[package].delete(workspace, file)
            else:
                _blank_logs(workspace, set(file))
        except (OSError, DulyError, KeyError) as error:
            logger.error(
                "A file of an erased run stays, so delete it yourself: %s: %r", file, error
            )
        ledger.connection.call("HDEL", key, entry)


def _blank_logs(workspace: Workspace, ids: set[str]) -> None:
    """Overwrite in place, so that no line is lost that the scheduler adds meanwhile."""
    line = re.compile(
        rb' run=("(?:\\.|[^"\\\n])*"|\S+)(?: slot=\S+)?(?: took=\S+)? ((?:error|reason)=.*)'
    )
    for path in (x for x in workspace.root.glob(".duly/logs/*.log*") if x.stat().st_size):
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            for run, (start, end) in [(x[1], x.span(2)) for x in line.finditer(data)]:
                if (from_json(run) if run[:1] == b'"' else run.decode(errors="replace")) in ids:
                    data[start:end] = b" " * (end - start)
