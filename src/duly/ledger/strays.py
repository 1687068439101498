"""Large values are written beside a script, so a crash can leave some that no run owns."""

from duly.ledger import keys
from duly.ledger.link import Link

_PATIENCE = 3600  # seconds for which their run may yet be recorded


class Strays:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._cursor = b"0"
        self._seen: dict[str, tuple[float, int]] = {}  # id -> since when, with how many fields

    def look(self, now: float) -> None:
        """Look at a few more keys, and delete what has had no owner for an hour."""
        scan = ("SCAN", self._cursor, "MATCH", keys.RUN + "*", "COUNT", 250, "TYPE", "hash")
        self._cursor, found = self._link.call(*scan)
        owned = self._link.pipeline([("HEXISTS", key, "run") for key in found])
        for key in (key for key, has_run in zip(found, owned, strict=True) if not has_run):
            run = key.decode().removeprefix(keys.RUN)
            self._seen.setdefault(run, (now, self._link.call("HLEN", key)))
        due = [run for run, (since, _) in self._seen.items() if now - since > _PATIENCE][:250]
        if due:
            self._link.run("abandoned", {"runs": {run: self._seen.pop(run)[1] for run in due}})
