"""Following a run to its end, with a worker of its own if none is running."""

import time
from collections.abc import Iterable, Iterator

from duly.delivery import alerts, progress
from duly.errors import Unavailable
from duly.ledger import Ledger, RunRecord
from duly.local.processes import Processes, Say
from duly.local.queues import queues_in_use
from duly.operations import runs, status
from duly.operations.deployment import Deployment
from duly.operations.outline import outline
from duly.operations.views import StepView
from duly.schedule import journal


def follow(deployment: Deployment, run: str, say: Say) -> Iterator[list[StepView]]:
    """Yield the run's outline as it changes. A large `each` is shown as one row."""
    ledger, worker, pause = deployment.ledger, _TemporaryWorker(deployment, say), 0.0
    try:
        while True:
            try:
                ledger.runs.wait(run, pause)
                began, record = time.monotonic(), runs.find(ledger, run)
                yield outline(ledger, record, most=12, items=False)
                if _is_settled(ledger, record):
                    return worker.finish_dependents(record)
                pause = max(0.1, 5 * (time.monotonic() - began))
                worker.start_if_needed(record)
            except Unavailable:
                time.sleep(0.5)
    finally:
        worker.stop()


def wait_for_all(deployment: Deployment, ids: Iterable[str], say: Say) -> None:
    ledger, worker = deployment.ledger, _TemporaryWorker(deployment, say)
    try:
        for run in ids:
            while "ended" not in (record := ledger.runs.wait(run, 0.5)):
                worker.start_if_needed(record | {"id": run})
    finally:
        worker.stop()


class _TemporaryWorker:
    def __init__(self, deployment: Deployment, say: Say) -> None:
        self._deployment, self._say = deployment, say
        self._processes: Processes | None = None  # None while other workers do the work
        self._next_check = 0.0
        self._last_reason: str | None = None

    def start_if_needed(self, run: RunRecord) -> None:
        """Start a worker if none is running. Say so if no worker can do this run's steps."""
        ledger = self._deployment.ledger
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + 1
        if not self._processes and not status.workers(ledger):
            self._say("No worker is running, so one is started for this run.")
            self._processes = Processes(self._deployment, self._say, "follow.log")
            self._processes.add_worker("follow", queues_in_use(self._deployment))
        if self._processes:
            self._processes.keep_running()
            if not self._processes.is_ready():
                return
        if run.get("enqueued") and status.unserved(ledger):
            reason = runs.show(ledger, run["id"], most=12, details=False)[0].reason
            if reason and reason != self._last_reason:
                self._say(reason)
            self._last_reason = reason

    def finish_dependents(self, run: RunRecord) -> None:
        """Wait for the run's alerts and the jobs `after` it, if no other worker would do them."""
        if not self._processes:
            return
        for dependent in _dependents(self._deployment.ledger, run):
            self._say(f"Waiting for {dependent['id']}, which runs after it.")
            self._wait_for(dependent["id"])
            self.finish_dependents(dependent)
        for alert in alerts.dispatch(self._deployment.engine):
            self._wait_for(alert)

    def _wait_for(self, run: str) -> None:
        ledger = self._deployment.ledger
        while not _is_settled(ledger, ledger.runs.wait(run, 0.5) | {"id": run}):
            pass

    def stop(self) -> None:
        if self._processes:
            self._processes.drain()
            self._processes.wait(5)  # if it has begun another run's step, it finishes that later
            while journal.flush(self._deployment.ledger, self._deployment.workspace):
                pass


def _is_settled(ledger: Ledger, run: RunRecord) -> bool:
    """Whether it has ended, or only has a message left to deliver, which may wait for hours."""
    return "ended" in run or progress.delivery_waits_long(run, ledger.history.now())


def _dependents(ledger: Ledger, run: RunRecord) -> list[RunRecord]:
    """Return the runs that this one's success has started."""
    origin = run["id"].removeprefix(f"{run['name']}@")
    return ledger.history.records(
        [f"{name}@{origin}" for name in ledger.history.followers(run["id"])]
    )
