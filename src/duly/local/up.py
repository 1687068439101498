"""`duly up`: the whole deployment in the foreground."""

import fcntl
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from duly.config.identity import PRIVATE
from duly.errors import DulyError
from duly.local.preflight import preflight
from duly.local.processes import Processes, Say
from duly.local.reloader import Reloader
from duly.operations import status
from duly.operations.deployment import Deployment
from duly.web import address, sign_in
from duly.worker import import_guard


def up(
    deployment: Deployment,
    say: Say,
    workers: int,
    concurrency: int | None,
    queues: list[str] | None,
    host: str,
    port: int | None,
    *,
    reload: bool,
) -> None:
    """Run until a signal. The first lets running steps finish, and a second interrupts them."""
    signals: list[int] = []
    with _only_instance(deployment), ExitStack() as stack:
        import_guard.forget(deployment.workspace)  # try such modules again: the cause may be gone
        found = preflight(deployment)
        deployment.ledger.connection.check_for_work()
        server = status.status(deployment.ledger).server
        stack.callback(deployment.leave_server)
        say(f"ledger: {server['version']} at {server['url']}")
        # This process holds the port, so requests wait, and are not refused, while `web` restarts.
        listener = stack.enter_context(
            address.listen(host, port, fixed=address.needs_fixed_port(deployment.workspace))
        )
        stack.enter_context(address.announced(deployment.workspace, address.url_of(listener)))
        say(f"web: {address.url_of(listener)}")
        say(f"dashboard: {sign_in.invitation(deployment)}")
        if found.jobs_off:
            say(f"jobs that are off: {found.jobs_off}. `duly list` says which setting each needs")
        processes = Processes(deployment, say)
        reloader = Reloader(deployment, say, found) if reload else None
        is_private = deployment.uses_private_server

        def add_processes(in_use: list[str]) -> None:
            # A process that restarts after an edit of `.env` must use the same ledger as the others.
            deployment.workspace.reload_env()
            url = PRIVATE if is_private else deployment.workspace.outside_url() or ""
            processes.env["DULY_REDIS_URL"] = url
            for number in range(1, workers + 1):
                processes.add_worker(f"worker{number}", queues or in_use, concurrency)
            processes.add_beat()
            processes.add_web(listener)

        add_processes(found.queues)
        for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (
                stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN
            ):  # nohup ignores it
                signal.signal(stop, lambda number, _: signals.append(number))
        stack.callback(processes.interrupt)
        ready = False
        while not signals:
            if ready and reloader and (changed := reloader.check()):
                say("reloading: new workers take over, and running steps finish on the old code")
                processes.drain()
                add_processes(changed)
            processes.keep_running()
            if not ready and (ready := processes.is_ready()):
                jobs, served = found.scheduled_jobs, ", ".join(queues or found.queues)
                say(f"ready: workers {workers}, scheduled jobs {jobs}, queues {served}")
            time.sleep(0.25 if ready else 0.03)
        with suppress(OSError):  # after SIGHUP there is no terminal to write to
            say("stopping: running steps may finish; Ctrl-C again interrupts them")
        processes.drain()
        while len(signals) < 2 and not processes.wait(0.1):
            pass


@contextmanager
def _only_instance(deployment: Deployment) -> Iterator[None]:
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
