"""What the ledger keeps about jobs apart from their entries: pauses and offsets."""

from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from duly.ledger import keys, scans
from duly.ledger.link import Link

_CHUNK = 1000


class Jobs:
    def __init__(self, link: Link) -> None:
        self._link = link

    def published(self) -> dict[str, list[str]]:
        """Return each published job, with the jobs and files that its entry was made from."""
        return {job: from_json(x) for job, x in scans.fields(self._link, keys.JOBS).items()}

    def paused(self) -> set[str]:
        return {name.decode() for name in self._link.call("SMEMBERS", keys.PAUSED)}

    def set_paused(self, names: Sequence[str], paused: bool) -> None:
        self._link.pipeline([("SADD" if paused else "SREM", keys.PAUSED, name) for name in names])

    def note_resumed(self, names: Sequence[str], at: float) -> None:
        """Slots up to now were paused, even if no scheduler was there to record them so."""
        self._link.pipeline([("HSET", keys.RESUMED, name, int(at)) for name in names])

    def cursors(self, names: Sequence[str]) -> dict[str, float]:
        """Return the next slot that a scheduler will record, for each job that is published."""
        prefix = self._link.call("HGET", keys.META, "beat_prefix")
        commands = [("ZSCORE", prefix + b":schedule", prefix + x.encode()) for x in names if prefix]
        scores = self._link.pipeline(commands)
        return {name: float(score) for name, score in zip(names, scores, strict=False) if score}

    def offsets(self, jobs: Sequence[str]) -> dict[str, int]:
        """Return the staggering of those that have one. Each is a job's name and its clock."""
        chunks = [jobs[first : first + _CHUNK] for first in range(0, len(jobs), _CHUNK)]
        replies = self._link.pipeline([("HMGET", keys.STAGGER, *chunk) for chunk in chunks])
        found = (offset for reply in replies for offset in reply)
        return {job: int(offset) for job, offset in zip(jobs, found, strict=True) if offset}

    def settle_offsets(self, offsets: Mapping[str, int]) -> dict[str, int]:
        """Store offsets, and return them as stored: another process may have been first."""
        self._link.pipeline([("HSETNX", keys.STAGGER, job, x) for job, x in offsets.items()])
        return self.offsets(list(offsets))
