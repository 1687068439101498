"""`duly demo`: a scheduled run over real data that loses a worker halfway, and finishes."""

import os
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir
from pathlib import Path

from duly.errors import DulyError
from duly.local.demo_flow import JOURNAL, LIBRARY
from duly.local.follow import follow
from duly.local.processes import Processes, Say
from duly.operations import runs
from duly.operations.deployment import Deployment
from duly.operations.views import StepView
from duly.server.private import find_program

Narrate = Callable[[Iterable[list[StepView]]], None]
_FILES = {
    "flows/audit.py": "import duly.local.demo_flow\n",
    "beat/jobs.toml": '[stdlib-audit]\nevery = "2s"\nflow = "stdlib-audit"\n',
}


def demo(say: Say, narrate: Narrate) -> None:
    os.environ["DULY_REDIS_URL"] = "private"  # it must leave nothing in a real ledger
    os.environ["DULY_HISTORY_URL"] = ""
    say(f"A throwaway workspace, on {find_program()}. The data is {LIBRARY}.")
    with ExitStack() as stack:
        # Not TemporaryDirectory, whose exit handler would also run in the forked workers.
        folder = tempfile.mkdtemp(prefix="duly-demo-")
        stack.callback(shutil.rmtree, folder)
        stack.enter_context(chdir(folder))
        for name, text in _FILES.items():
            Path(name).parent.mkdir()
            Path(name).write_text(text, encoding="utf-8")
        deployment = Deployment()
        processes = Processes(deployment, say, "demo.log")
        stack.callback(deployment.leave_server)
        stack.callback(processes.interrupt)
        _run(deployment, processes, say, narrate)


def _run(deployment: Deployment, processes: Processes, say: Say, narrate: Narrate) -> None:
    ledger = deployment.ledger
    first = processes.add_worker("worker1", ["celery"], concurrency=1)
    processes.add_worker("worker2", ["celery"], concurrency=1)
    _wait_until(processes, processes.is_ready)
    processes.add_beat()
    say("Two workers are up. Waiting for the job's first slot.")
    _wait_until(processes, lambda: any(ledger.history.runs()))
    run = list(ledger.history.runs())[-1]["id"]
    Path("beat/jobs.toml").unlink()
    say(f"RedBeat has fired {run}.\n")

    def with_a_kill(outlines: Iterable[list[StepView]]) -> Iterator[list[StepView]]:
        victim = first.process
        for rows in outlines:
            yield rows
            if victim and any(
                row.items and row.items["done"] > row.items["total"] / 3 for row in rows
            ):
                victim.send_signal(signal.SIGKILL)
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


def _wait_until(processes: Processes, condition: Callable[[], object]) -> None:
    while not condition():
        processes.keep_running()
        processes.is_ready()  # raises if a process cannot start
        time.sleep(0.05)
