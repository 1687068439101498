"""Renaming a job in the ledger and in history.

One script moves all that decides what the job does next. Its history follows in parts, and the ledger
lists each rename, so that any process can finish one that was interrupted.
"""

import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress

from pydantic_core import from_json

from duly.errors import HistoryUnavailable
from duly.history import Store, store
from duly.ledger import keys, replies, scans
from duly.ledger.connection import Connection


class Renames:
    def __init__(self, connection: Connection, history: Store) -> None:
        self._connection, self._history = connection, history

    def begin(self, names: Mapping[str, str]) -> None:
        """Rename some jobs, each from its old name to its new. `finish` moves their history."""
        self._finish_in_ledger()  # a name may be the result of an earlier rename
        spend = self._keys(keys.SPEND)
        for old, new in names.items():
            request = {"old": old, "new": new, "spend": spend, "token": uuid.uuid4().hex}
            self._connection.run(replies.RENAME, request)

    def finish(self) -> None:
        """Move what is left of the history of every rename."""
        with suppress(HistoryUnavailable):  # whoever saves runs does it, once it can
            self.finish_everywhere()

    def finish_everywhere(self) -> None:
        # Redis first: a run that is trimmed meanwhile is then found in one place or the other.
        renames = self._finish_in_ledger()
        if renames and (database := self._history.existing()):
            with database.writing():
                store.rename(database, renames)

    def _finish_in_ledger(self) -> list[tuple[str, str, int]]:
        """Return all the renames that there have been."""
        texts, done = self._connection.pipeline(
            [("LRANGE", keys.RENAMES, 0, -1), ("HGET", keys.META, "renames")]
        )
        renames = [(old, new, at) for old, new, at in map(from_json, texts)]
        if pending := renames[int(done or 0) :]:
            days = self._keys(keys.COSTS)
            for old, new, at in pending:
                request = {"old": old, "new": new, "at": at}
                while self._connection.run(replies.RENAME_HISTORY, request)["moved"]:
                    pass
                for day in days:
                    self._connection.run(replies.RENAME_HISTORY, request | {"costs": day})
            self._connection.store([("HSET", keys.META, "renames", len(renames))])
        return renames

    def renamed(self) -> dict[str, str]:
        """Return the former names that no job has taken since, each with the current one."""
        return {k: x.decode() for k, x in scans.fields(self._connection, keys.RENAMED).items()}

    def release(self, names: Collection[str]) -> None:
        """Let new jobs have these former names."""
        self._connection.pipeline([("HDEL", keys.RENAMED, name) for name in names])

    def former_names(self, name: str) -> list[str]:
        return list(from_json(self._connection.call("HGET", keys.FORMERLY, name) or b"{}"))

    def has_kept(self, name: str) -> bool:
        """Whether the ledger keeps any state or spend under a name."""
        commands = [("HEXISTS", key, name) for key in self._keys(keys.SPEND)]
        return any(self._connection.pipeline([("EXISTS", keys.STATE + name), *commands]))

    def _keys(self, prefix: str) -> list[str]:
        return sorted({key.decode() for key in scans.keys_starting(self._connection, prefix)})
