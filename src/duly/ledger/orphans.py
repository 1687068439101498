"""Large values and graphs are written beside a script, so a crash can leave some without a run."""

from duly.ledger import keys, replies
from duly.ledger.connection import Connection

_PATIENCE = 3600  # seconds for which their run may yet be recorded
_AT_ONCE = 250
_OWNERS = {keys.RUN: "run", keys.GRAPH: "users"}  # the field that such a key has if it is in use


class Orphans:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._cursor = b"0"
        self._seen: dict[str, tuple[float, str, int]] = {}  # key -> since when, its field, its size

    def look(self, now: float) -> None:
        """Look at a few more keys, and drop those that have had no owner for an hour."""
        scan = ("SCAN", self._cursor, "MATCH", "duly:[rg]*", "COUNT", _AT_ONCE, "TYPE", "hash")
        self._cursor, found = self._connection.call(*scan)
        names = [key.decode() for key in found]
        asked = [(key, x) for key in names for start, x in _OWNERS.items() if key.startswith(start)]
        owned = self._connection.pipeline([("HEXISTS", *pair) for pair in asked])
        for (key, field), has_owner in zip(asked, owned, strict=True):
            if has_owner:
                self._seen.pop(key, None)
            elif key not in self._seen and self._connection.call("PTTL", key) == -1:
                self._seen[key] = (now, field, self._connection.call("HLEN", key))
        due = [key for key, (since, _, _) in self._seen.items() if now - since > _PATIENCE]
        if due := due[:_AT_ONCE]:
            self._connection.run(
                replies.ABANDONED, {"keys": {key: self._seen.pop(key)[1:] for key in due}}
            )
