"""Starts the runs of concurrent callers together, so that they share round trips and fsyncs."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import replace

from duly.celery.registry import tasks
from duly.errors import Conflict
from duly.jobs.current import job_registry
from duly.jobs.starting import Start, start_all
from duly.ledger.batcher import Batcher
from duly.operations.deployment import Deployment
from duly.operations.views import RunView, summary

_NAMESPACE = uuid.UUID("b1d0a3c2-5d0e-4a55-9a53-0d6f1c7e8a41")
_PLAIN = re.compile(r"\w[\w.:-]{0,199}", re.ASCII)


class Starts:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self.start = Batcher[Start, RunView](self._start_all)

    def _start_all(self, starts: list[Start]) -> Sequence[RunView | Exception]:
        # A run whose id is a job's or a flow's name would be found in place of their latest run.
        jobs = job_registry(self._deployment).jobs
        starts = [
            replace(x, key=_digest(f" {x.key}")) if x.key in jobs or x.key in tasks else x
            for x in starts
        ]
        results, ledger = start_all(self._deployment, starts), self._deployment.ledger
        records = ledger.history.records([x for x in results if isinstance(x, str)])
        views = {run["id"]: summary(ledger, run) for run in records}
        return [views.get(x) or _deleted(x) if isinstance(x, str) else x for x in results]


def _deleted(run: str) -> Exception:
    return Conflict(f"Run {run} has had that key, and is no longer kept.", field="idempotency_key")


def run_id(key: str, name: str, *, held: bool) -> str:
    """Return the id of the run that has an idempotency key. As on the command line, it is the key.

    But a caller must not take an id that duly makes, such as that of a job's next slot. Nor may one
    that is held to some flows learn which ids the others have. Those get a digest.
    """
    key = key[1:-1] if len(key) > 2 and key[0] == key[-1] == '"' else key  # as the IETF writes it
    if not held and _PLAIN.fullmatch(key):
        return key
    return _digest(f"{name * held} {key}")


def _digest(text: str) -> str:
    return str(uuid.uuid5(_NAMESPACE, text))
