"""`duly up`: the whole deployment in the foreground."""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from duly.errors import DulyError
from duly.identity import PRIVATE
from duly.operations.deployment import Deployment
from duly.operations.processes import address, sign_in, status
from duly.operations.processes.discovery import discover
from duly.operations.processes.reloader import Reloader
from duly.operations.processes.supervisor import Supervisor
from duly.runtime import unloadable


def up(
    deployment: Deployment,
    say: Callable[[str], None],
    *,
    workers: int = 1,
    concurrency: int | None = None,
    queues: list[str] | None = None,
    host: str = address.DEFAULT_HOST,
    port: int | None = None,
    reload: bool = True,
) -> None:
    """Run until a signal. The first lets running steps finish, and a second interrupts them."""
    signals: list[int] = []
    with _alone(deployment), ExitStack() as stack:
        unloadable.forget(deployment.workspace)  # the cause may have been outside the file
        found = discover(deployment)
        deployment.ledger.link.check_for_work()
        server = status.status(deployment.ledger).server
        stack.callback(deployment.leave_server)
        say(f"ledger: {server['version']} at {server['url']}")
        # This process holds the port, so requests wait, and are not refused, while `web` restarts.
        listener = stack.enter_context(
            address.listen(host, port, fixed=address.has_senders(deployment.workspace))
        )
        stack.enter_context(address.announced(deployment.workspace, address.url_of(listener)))
        say(f"web: {address.url_of(listener)}")
        say(f"dashboard: {sign_in.invitation(deployment)}")
        if found.off:
            say(f"jobs that are off: {found.off}. `duly list` says which setting each needs")
        supervisor = Supervisor(deployment, say)
        reloader = Reloader(deployment, say, found) if reload else None

        is_private = deployment.uses_private_server

        def add_processes(in_use: list[str]) -> None:
            # One that dies after an edit of `.env` must come back to the ledger that the others use.
            deployment.workspace.reload_env()
            url = PRIVATE if is_private else deployment.workspace.outside_url() or ""
            supervisor.settings["DULY_REDIS_URL"] = url
            for number in range(1, workers + 1):
                supervisor.add_worker(f"worker{number}", queues or in_use, concurrency)
            supervisor.add_beat()
            supervisor.add_web(listener)

        add_processes(found.queues)
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:  # as by nohup
                signal.signal(stop, lambda number, _: signals.append(number))
        stack.callback(supervisor.interrupt)
        ready = False
        while not signals:
            if ready and reloader and (changed := reloader.check()):
                say("reloading: new workers take over, and running steps finish on the old code")
                supervisor.retire()
                add_processes(changed)
            supervisor.tend()
            if not ready and (ready := supervisor.is_ready()):
                served = ", ".join(queues or found.queues)
                say(f"ready: workers {workers}, scheduled jobs {found.scheduled}, queues {served}")
            time.sleep(0.25 if ready else 0.03)
        with suppress(OSError):  # the terminal may be what has gone
            say("stopping: running steps may finish; Ctrl-C again interrupts them")
        supervisor.drain()
        while len(signals) < 2 and not supervisor.wait(0.1):
            pass


@contextmanager
def _alone(deployment: Deployment) -> Iterator[None]:
    with (deployment.workspace.private() / "up.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise DulyError(
                f"duly is already running in {deployment.workspace.root}, as process "
                f"{lock.read().strip()}. `duly status` shows it."
            ) from None
        lock.truncate(0)
        print(os.getpid(), file=lock, flush=True)
        yield
