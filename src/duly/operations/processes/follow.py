"""Following a run to its end, with a worker of its own if none is running."""

import time
from collections.abc import Callable, Iterator

from duly.delivery import alerts
from duly.errors import Unavailable
from duly.jobs import journal
from duly.ledger import Ledger, Record
from duly.operations.deployment import Deployment
from duly.operations.history import deliveries, runs
from duly.operations.history.outline import outline
from duly.operations.history.views import StepView
from duly.operations.processes import status
from duly.operations.processes.queues import queues_in_use
from duly.operations.processes.supervisor import Supervisor

Say = Callable[[str], None]


def follow(deployment: Deployment, run: str, say: Say) -> Iterator[list[StepView]]:
    """Yield the run's outline, with large fans folded, as it changes."""
    ledger, standby, pause = deployment.ledger, _Standby(deployment, say), 0.0
    try:
        while True:
            try:
                ledger.runs.wait(run, pause)
                began, record = time.monotonic(), runs.find(ledger, run)
                yield outline(ledger, record, most=12, items=False)
                if _is_settled(ledger, record):
                    return standby.see_out(record)
                pause = max(0.1, 5 * (time.monotonic() - began))
                standby.look_after(record)
            except Unavailable:
                time.sleep(0.5)
    finally:
        standby.stop()


class _Standby:
    """Starts a worker if there is none, and says so if those there are cannot do the run."""

    def __init__(self, deployment: Deployment, say: Say) -> None:
        self._deployment, self._say = deployment, say
        self._own: Supervisor | None = None
        self._next_look = 0.0
        self._said: str | None = None

    def look_after(self, run: Record) -> None:
        ledger = self._deployment.ledger
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + 1
        if not self._own and not status.workers(ledger):
            self._say("No worker is running, so one is started for this run.")
            self._own = Supervisor(self._deployment, self._say, "follow.log")
            self._own.add_worker("follow", queues_in_use(self._deployment))
        if self._own:
            self._own.tend()
        if (
            (not self._own or self._own.is_ready())
            and run.get("listed")
            and status.unserved(ledger)
        ):
            reason = runs.show(ledger, run["id"], most=12, details=False)[0].reason
            if reason and reason != self._said:
                self._say(reason)
            self._said = reason

    def see_out(self, run: Record) -> None:
        """With no other worker, this run's alerts and the jobs `after` it would be left waiting."""
        for follower in _followers(self._deployment.ledger, run) if self._own else ():
            self._say(f"Waiting for {follower['id']}, which runs after it.")
            self._await(follower["id"])
            self.see_out(follower)
        for alert in alerts.dispatch(self._deployment.engine) if self._own else ():
            self._await(alert)

    def _await(self, run: str) -> None:
        ledger = self._deployment.ledger
        while not _is_settled(ledger, ledger.runs.wait(run, 0.5) | {"id": run}):
            pass

    def stop(self) -> None:
        if self._own:
            self._own.drain()
            # Longer only if it has taken up another run's step, which it finishes.
            self._own.wait(5)
            while journal.flush(self._deployment.ledger, self._deployment.workspace):
                pass


def _is_settled(ledger: Ledger, run: Record) -> bool:
    """Whether it has ended, or may wait for hours to deliver. Nobody should sit that out."""
    return "ended" in run or deliveries.is_parked(run, ledger.history.now())


def _followers(ledger: Ledger, run: Record) -> list[Record]:
    """Return the runs that this one's success has started."""
    origin = run["id"].removeprefix(f"{run['name']}@")
    return ledger.history.records(
        [f"{name}@{origin}" for name in ledger.history.followers(run["id"])]
    )
