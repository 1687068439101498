"""What the ledger keeps about jobs apart from their entries: pauses and offsets."""

from collections.abc import Collection, Mapping, Sequence

from pydantic_core import from_json

from duly.ledger import keys, scans
from duly.ledger.connection import Connection


class Jobs:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def published(self, only: Collection[str] | None = None) -> dict[str, list[str]]:
        """Return each published job, with the jobs and files that its entry was made from."""
        found = scans.fields(self._connection, keys.JOBS, only)
        return {job: from_json(parts) for job, parts in found.items()}

    def fault(self) -> str:
        """Return what the scheduler finds wrong with the jobs' files, if anything."""
        return str((self._connection.call("HGET", keys.META, "fault") or b"").decode())

    def set_fault(self, text: str) -> None:
        self._connection.store([("HSET", keys.META, "fault", text)])

    def paused(self) -> set[str]:
        return {name.decode() for name in self._connection.call("SMEMBERS", keys.PAUSED)}

    def set_paused(self, names: Sequence[str], paused: bool) -> None:
        self._connection.pipeline(
            [("SADD" if paused else "SREM", keys.PAUSED, name) for name in names]
        )

    def note_resumed(self, names: Sequence[str], at: float) -> None:
        """Record when jobs were resumed, so that a scheduler which was down skips their earlier slots."""
        self._connection.pipeline([("HSET", keys.RESUMED, name, int(at)) for name in names])

    def resumed(self, names: Sequence[str]) -> dict[str, float]:
        """Return when each job that has ever been resumed last was."""
        times = self._connection.pipeline([("HGET", keys.RESUMED, name) for name in names])
        return {name: float(at) for name, at in zip(names, times, strict=True) if at}

    def cursors(self, names: Sequence[str]) -> dict[str, float]:
        """Return the next slot that a scheduler will record, for each job that is published."""
        prefix = self._connection.call("HGET", keys.META, "beat_prefix")
        commands = [("ZSCORE", prefix + b":schedule", prefix + x.encode()) for x in names if prefix]
        scores = self._connection.pipeline(commands)
        return {name: float(score) for name, score in zip(names, scores, strict=False) if score}

    def offsets(self, jobs: Sequence[str]) -> dict[str, int]:
        """Return the automatic offsets of the jobs that have one. Give each job as `NAME CLOCK`."""
        found = scans.fields(self._connection, keys.STAGGER, jobs)
        return {job: int(offset) for job, offset in found.items()}

    def settle_offsets(self, offsets: Mapping[str, int]) -> dict[str, int]:
        """Store offsets, and return them as stored: another process may have been first."""
        self._connection.pipeline([("HSETNX", keys.STAGGER, job, x) for job, x in offsets.items()])
        return self.offsets(list(offsets))
