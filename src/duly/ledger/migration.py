"""Brings a ledger of format 1 to format 2, when a process first connects to it.

It first saves a copy. Each step can be repeated, so after an interruption the next process to connect
does them all again. Meanwhile `migrating` in duly:meta keeps every other process waiting.
"""

import logging
import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from pydantic_core import to_json

from duly import atomic
from duly.chunks import chunks
from duly.errors import DulyError, Migrating, Unavailable
from duly.graph import Graph
from duly.history import format_1
from duly.ledger import keys, scans
from duly.ledger.connection import Command, Connection, pack, without_secrets
from duly.ledger.graphs import node_record

logger = logging.getLogger("duly")

COPY = "ledger-format-1.redis"
_LOCK, _LOCK_MS = "duly:migration", 10_000
_OLD_LEASE_SECONDS, _PAGE = 3, 200
# A write to the watched key makes Redis drop the transaction that follows.
_IF_EMPTY = f"""
if redis.call('EXISTS', 'duly:runs', '{keys.RUNS}', '{keys.JOBS}') == 0 then return end
redis.call('SET', '{_LOCK}', '', 'PX', 1)
return redis.error_reply('Nothing is restored, since this database has a ledger. Use an empty one.')
"""
_GONE_BACK = (
    "The ledger is back at the moment before its migration. Unfinished runs may repeat steps and "
    "effects, and jobs may repeat slots. Cancel the runs and pause the jobs that must not; until "
    "this is approved, all schedules and all effects wait."
)
# Scripts, because a full server refuses SET and MULTI, and can be relieved only once it is migrated.
_TAKE_LOCK = (
    "#!lua flags=allow-oom\nreturn redis.call('SET', KEYS[1], ARGV[1], 'NX', 'PX', ARGV[2])"
)
_WRITE = """#!lua flags=allow-oom
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return false end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
local at = 3 -- each command follows the number of its words
while ARGV[at] do
  redis.call(unpack(ARGV, at + 1, at + ARGV[at]))
  at = at + ARGV[at] + 1
end
return true"""


def migrate(connection: Connection, folder: Path) -> None:
    """Migrate a live ledger, with its copy in `folder`. Raise Unavailable while that must wait."""
    migration = _Migration(connection)
    migration.await_old_processes()
    migration.run(folder / COPY)


def migrate_snapshot(connection: Connection) -> None:
    """Migrate a backup that has been loaded into a server which nothing else uses."""
    _Migration(connection).run(None)


class _Migration:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection.clone(retry_for=0, timeout=60)
        self._connection.checks_format, self._connection.restoring = False, True
        self._where, self._token = without_secrets(connection.url), uuid.uuid4().hex
        prefix = self._connection.call("HGET", keys.META, "beat_prefix")
        self._beat: list[str] = [prefix.decode()] if prefix else []

    def await_old_processes(self) -> None:
        """Those that have just been stopped or killed count as live for as long as their leases."""
        deadline = time.monotonic() + _OLD_LEASE_SECONDS + 1
        while self._is_used_by_old_code():
            if time.monotonic() > deadline:
                raise self._still_used()
            time.sleep(0.1)

    def _still_used(self) -> Unavailable:
        return Unavailable(
            f"The ledger at {self._where} must be migrated, and workers or a scheduler of an "
            "older duly are still using it. Stop them, and it is migrated by itself."
        )

    def _is_used_by_old_code(self) -> bool:
        call = self._connection.call
        now = int(call("TIME")[0])
        recent = ((now + 1 - _OLD_LEASE_SECONDS) * 1000, (now + _OLD_LEASE_SECONDS) * 1000)
        has_scheduler = any(call("EXISTS", f"{prefix}:lock") for prefix in self._beat)
        is_used = has_scheduler or call("ZCOUNT", keys.LEASES, *recent)
        return bool(is_used and call("HGET", keys.META, "format") == b"1")

    def run(self, copy: Path | None) -> None:
        call = self._connection.call
        if not call("EVAL", _TAKE_LOCK, 1, _LOCK, self._token, _LOCK_MS):
            raise Migrating(f"Another process is migrating the ledger at {self._where}.")
        stored, migrating = call("HMGET", keys.META, "format", "migrating")
        if stored == b"1":
            if copy:
                self._save_copy(copy)
                if self._is_used_by_old_code():  # one has started while the copy was written
                    self._write([("DEL", _LOCK)])
                    raise self._still_used()
                logger.warning("Migrating the ledger to format 2. A copy of it is in %s.", copy)
            self._shut_out_old_code()
        if stored == b"1" or migrating:
            self._convert()
        self._write([("HDEL", keys.META, "migrating"), ("DEL", _LOCK)])

    def _save_copy(self, file: Path) -> None:
        """Write a transaction that restores each key, in the form that `redis-cli --pipe` reads."""
        now = int(self._connection.call("TIME")[0]) * 1000
        notice = {"kind": "restore", "name": "restore", "text": _GONE_BACK, "at": now}
        hold: list[Command] = [
            ("HSET", keys.NOTICES, keys.HOLD, to_json(notice)),
            ("ZADD", keys.INBOX, now, f"notice {keys.HOLD}"),
        ]
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic.writing(file, mode=0o600) as copy:
                copy.writelines(map(pack, [("WATCH", _LOCK), ("EVAL", _IF_EMPTY, 0), ("MULTI",)]))
                for names in self._keys():
                    dumps = self._connection.pipeline([("DUMP", name) for name in names])
                    times = self._connection.pipeline([("PEXPIRETIME", name) for name in names])
                    for name, data, at in zip(names, dumps, times, strict=True):
                        restore = ("RESTORE", name, max(0, at), data, "REPLACE", "ABSTTL")
                        copy.write(pack(restore) if data else b"")
                    self._write([])
                copy.writelines(map(pack, [*hold, ("EXEC",)]))
        except OSError as error:
            self._write([("DEL", _LOCK)])
            raise DulyError(
                f"The ledger at {self._where} must be migrated, and its copy cannot be written to "
                f"{file}: {error.strerror}. Nothing was changed. Make room, or run duly from a "
                "folder that it can write to."
            ) from None

    def _shut_out_old_code(self) -> None:
        """An older duly refuses the new format, but looks at it only when it connects.

        So its counter and its index of runs are replaced by text. A caller that is still connected
        then gets an error, and cannot record a run which no worker would find.
        """
        call, notice = self._connection.call, "This ledger has a newer format. Upgrade duly."
        sequence = call("HGET", keys.META, "ticket") or call("HGET", keys.META, "sequence") or 0
        index: list[Command] = [("RENAME", "duly:runs", keys.RUNS)] * call("EXISTS", "duly:runs")
        marks = ("format", keys.FORMAT, "migrating", 1, "sequence", sequence, "ticket", notice)
        self._write([*index, ("SET", "duly:runs", notice), ("HSET", keys.META, *marks)])

    def _convert(self) -> None:
        for names in self._keys():
            renames: list[Command] = []
            for name in names:
                if name.startswith(keys.RUN):
                    self._convert_run(name)
                elif name.startswith(keys.GRAPH):
                    self._convert_graph(name)
                elif name != "duly:runs" and (new := format_1.key(name)) != name:
                    renames += [("RENAME", name, new)] * self._connection.call("EXISTS", name)
            self._write(renames)
        for job in scans.fields(self._connection, keys.JOBS) if self._beat else ():
            if text := self._connection.call("HGET", entry := self._beat[0] + job, "definition"):
                self._write([("HSET", entry, "definition", format_1.schedule_entry(text.decode()))])
        for timer, due in list(scans.members(self._connection, keys.TIMERS, "gate *")):
            new = "semaphore " + format_1.semaphore_name(timer.removeprefix("gate "))
            self._write([("ZADD", keys.TIMERS, due, new), ("ZREM", keys.TIMERS, timer)])
        indexes = (f"duly:ended:{state}" for state in ("failed", "skipped", "cancelled"))
        self._write(
            [("HDEL", keys.META, "pulse", "archive", "tended"), ("DEL", "duly:limits", *indexes)]
        )
        # Every run that has ended is yet to be saved in history.
        for start in range(0, self._connection.call("ZCARD", keys.RUNS), _PAGE):
            ids = self._connection.call("ZRANGE", keys.RUNS, start, start + _PAGE - 1)
            found = zip(ids, self._connection.call("ZMSCORE", keys.OPEN, *ids), strict=True)
            self._write([("ZADD", keys.UNSAVED, 1, run) for run, is_open in found if not is_open])

    def _convert_run(self, key: str) -> None:
        # The pattern fits `run`, `step:...` and `followers`, and leaves large values unread.
        for page in scans.pages(self._connection, key, "[rsf]*"):
            old = {name: text.decode(errors="replace") for name, text in page.items()}
            new = ((name, format_1.run_field(name, text)) for name, text in old.items())
            if changed := [x for name, text in new if text != old[name] for x in (name, text)]:
                self._write([("HSET", key, *changed)])

    def _convert_graph(self, key: str) -> None:
        """It keeps its hash, by which its runs know it, although its text changes."""
        if text := self._connection.call("HGET", key, "text"):
            try:
                graph = Graph.from_text(format_1.graph(text.decode()))
                nodes = [(n, to_json(node_record(graph, n))) for n in range(len(graph.positions))]
            except (ValueError, LookupError, TypeError, AttributeError):
                # Stopping here would keep every other run from going on.
                logger.warning("%s is damaged, and was left as it is. Its runs may fail.", key)
                return
            for page in chunks(nodes, _PAGE):
                self._write([("HSET", key, *node) for node in page])
            self._write([("HSET", key, "text", graph.text)])

    def _keys(self) -> Iterator[list[str]]:
        found = (x.decode() for x in scans.keys_starting(self._connection, "duly:", *self._beat))
        while page := list(islice(filter(_LOCK.__ne__, found), _PAGE)):
            yield page

    def _write(self, commands: Sequence[Command]) -> None:
        """Write, and renew the lock, unless it has passed to another process during a stall."""
        words = (word for command in commands for word in (len(command), *command))
        try:
            held = self._connection.call("EVAL", _WRITE, 1, _LOCK, self._token, _LOCK_MS, *words)
        except RuntimeError as error:
            raise Unavailable(f"A step of the ledger's migration failed. {error}") from None
        if not held:
            raise Migrating(f"Another process is migrating the ledger at {self._where}.")
