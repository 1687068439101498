"""Following a run to its end, with a worker of its own if none is running that could do it."""

import time
from collections.abc import Callable, Iterator

from duly.errors import Unavailable
from duly.jobs import journal
from duly.operations import runs, status
from duly.operations.deployment import Deployment
from duly.operations.outline import outline
from duly.operations.supervisor import Supervisor, queues_in_use
from duly.operations.views import StepView


def follow(
    deployment: Deployment, run: str, say: Callable[[str], None]
) -> Iterator[list[StepView]]:
    """Yield the run's outline, with large fans folded, as it changes."""
    ledger, helper = deployment.ledger, None
    pause, next_check = 0.0, 0.0
    try:
        while True:
            try:
                ended = "ended" in ledger.runs.wait(run, pause)
                began = time.monotonic()
                record = runs.find(ledger, run)
                yield outline(ledger, record, most=12, items=False)
                if ended:
                    return
                pause = max(0.1, 5 * (time.monotonic() - began))
                if helper:
                    helper.tend()
                    helper.is_ready()
                elif began >= next_check:
                    next_check = began + 1
                    if not status.workers(ledger):
                        say("No worker is running, so one is started for this run.")
                        helper = _start_worker(deployment, say)
            except Unavailable:
                time.sleep(0.5)
    finally:
        if helper:
            helper.drain()
            helper.wait(5)  # longer only if it has taken up another run's step, which it finishes
            while journal.flush(ledger, deployment.workspace):  # with no worker, likely no beat
                pass


def _start_worker(deployment: Deployment, say: Callable[[str], None]) -> Supervisor:
    helper = Supervisor(deployment, say, "follow.log")
    helper.add_worker("follow", queues_in_use(deployment))
    helper.tend()
    return helper
