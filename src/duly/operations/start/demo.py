"""`duly demo`: a scheduled run over real data that loses a worker halfway, and finishes."""

import os
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir
from pathlib import Path

from duly.errors import DulyError
from duly.operations.deployment import Deployment
from duly.operations.history import runs
from duly.operations.history.views import StepView
from duly.operations.processes.follow import follow
from duly.operations.processes.supervisor import Supervisor
from duly.operations.start.demo_flow import JOURNAL, LIBRARY
from duly.server import find_program

Say = Callable[[str], None]
_JOB = '[stdlib-audit]\nevery = "2s"\nflow = "stdlib-audit"\n'


def demo(say: Say, narrate: Callable[[Iterable[list[StepView]]], None]) -> None:
    os.environ["DULY_REDIS_URL"] = "private"  # it must leave nothing in a real ledger
    say(f"A throwaway workspace, on {find_program()}. The data is {LIBRARY}.")
    with tempfile.TemporaryDirectory(prefix="duly-demo-") as folder, chdir(folder):
        for name, text in (
            ("flows/audit.py", "import duly.operations.start.demo_flow\n"),
            ("beat/jobs.toml", _JOB),
        ):
            Path(name).parent.mkdir()
            Path(name).write_text(text, encoding="utf-8")
        deployment = Deployment()
        supervisor = Supervisor(deployment, say, "demo.log")
        try:
            _play(deployment, supervisor, say, narrate)
        finally:
            supervisor.interrupt()
            deployment.leave_server()


def _play(
    deployment: Deployment,
    supervisor: Supervisor,
    say: Say,
    narrate: Callable[[Iterable[list[StepView]]], None],
) -> None:
    ledger = deployment.ledger
    for name in ("worker1", "worker2"):
        supervisor.add_worker(name, ["celery"], concurrency=1)
    _await(supervisor, supervisor.is_ready)
    supervisor.add_beat()
    say("Two workers are up. Waiting for the job's first slot.")
    _await(supervisor, lambda: any(ledger.history.runs()))
    run = list(ledger.history.runs())[-1]["id"]
    Path("beat/jobs.toml").unlink()
    say(f"RedBeat has fired {run}.\n")

    def with_a_kill(outlines: Iterable[list[StepView]]) -> Iterator[list[StepView]]:
        victim = supervisor.services[0].process
        for rows in outlines:
            yield rows
            if victim and any(
                row.items and row.items["done"] > row.items["total"] / 3 for row in rows
            ):
                victim.send(signal.SIGKILL)
                say(f"\r  kill -9 {victim.pid}: worker1 dies in the middle of the run".ljust(80))
                victim = None

    narrate(with_a_kill(follow(deployment, run, say)))
    view, _ = runs.show(ledger, run, details=False)
    if view.state != "succeeded":
        raise DulyError(f"The demo's run {view.state}: {view.error or view.reason}")
    journal = Path(JOURNAL).read_text(encoding="utf-8").splitlines()
    starts = Counter(line.rpartition(" ")[0] for line in journal)
    again = [name for name, count in starts.items() if count > 1]
    say(f"\n{view.output}\n")
    say(
        f"By the steps' own journal, {len(starts) - len(again)} of {len(starts)} steps ran exactly once."
    )
    say(
        f"Cut off by the kill, and run again: {', '.join(again) or 'none, as it fell between two steps'}."
    )


def _await(supervisor: Supervisor, condition: Callable[[], object]) -> None:
    while not condition():
        supervisor.tend()
        supervisor.is_ready()
        time.sleep(0.05)
