"""The `celery worker`, `celery beat` and `duly web` processes that one command runs."""

import signal
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from duly.errors import DulyError, Unavailable
from duly.graph.retries import RetryPolicy
from duly.local.children import Child
from duly.operations import status
from duly.operations.deployment import Deployment
from duly.supervisor import Supervised, wait_for_all
from duly.worker.processes import describe_exit

Say = Callable[[str], None]  # tells the user something
Kind = Literal["worker", "beat", "web"]
_RESTART = RetryPolicy(first_delay=0.25, max_delay=30)
_MAX_FAILED_STARTS, _GRACE_SECONDS = 3, 5


@dataclass
class _Entry:
    name: str
    kind: Kind
    child: Supervised


class Processes:
    def __init__(self, deployment: Deployment, say: Say, log: str | None = None) -> None:
        """The processes print to this one's output, or to the file `log` under `.duly/logs`."""
        self.env: dict[str, str] = {}  # added to their environment, where it overrides `.env`
        self._deployment, self._say = deployment, say
        self._log = deployment.workspace.private("logs") / log if log else None
        self._output = open(self._log, "a") if self._log else None  # noqa: SIM115
        self._current: list[_Entry] = []
        self._draining: list[_Entry] = []  # told to stop, and still finishing their steps

    def add_worker(
        self, name: str, queues: list[str], concurrency: int | None = None
    ) -> Supervised:
        arguments = ["worker", "-n", f"{name}@{socket.gethostname()}", "-Q", ",".join(queues)]
        arguments += ["--without-mingle", "--without-gossip"]
        arguments += ["-c", str(concurrency)] if concurrency else []
        return self._add(name, "worker", self._celery(*arguments))

    def add_beat(self) -> None:
        self._add("beat", "beat", self._celery("beat"))

    def add_web(self, listener: socket.socket) -> None:
        app = ["-A", self._deployment.app] if self._deployment.app else []
        command = ["duly", *app, "web", "--fd", str(listener.fileno())]
        self._add("web", "web", command, [listener.fileno()])

    def keep_running(self) -> None:
        """Start each process that is new or has died. Call this every so often."""
        self._draining = [entry for entry in self._draining if entry.child.is_running]
        for entry in self._current:
            if (code := entry.child.keep_running()) is not None:
                self._say(f"{entry.name} {describe_exit(code)}; starting it again")

    def is_ready(self) -> bool:
        """Whether every worker can take steps, and a scheduler runs. Raise if one cannot start."""
        if failing := [x for x in self._current if x.child.failed_starts >= _MAX_FAILED_STARTS]:
            log = self._log.read_text(errors="replace").splitlines() if self._log else []
            cause = "\n".join(["It last printed:", *log[-15:]]) if log else "The cause is above."
            raise DulyError(f"{failing[0].name} keeps stopping as it starts. {cause}")
        try:
            ledger = self._deployment.ledger
            workers = {worker.pid for worker in status.workers(ledger)}
            has_beat = ledger.history.beat_is_running()
        except Unavailable:
            return False

        def is_ready(entry: _Entry) -> bool:
            if not (process := entry.child.process):
                return False
            return {"worker": process.pid in workers, "beat": has_beat, "web": True}[entry.kind]

        return all(map(is_ready, self._current))

    def drain(self) -> None:
        """Have each process stop once its running steps are done. New ones may be added at once."""
        for entry in self._current:
            entry.child.send_signal(signal.SIGTERM)
        self._draining += self._current
        self._current = []

    def wait(self, seconds: float) -> bool:
        """Return whether every process ended within that time."""
        return wait_for_all([entry.child for entry in self._current + self._draining], seconds)

    def interrupt(self) -> None:
        """Stop them now. Steps that were running run again at the next start."""
        entries = self._current + self._draining
        for entry in entries:
            entry.child.send_signal(signal.SIGQUIT if entry.kind == "worker" else signal.SIGTERM)
        if not self.wait(_GRACE_SECONDS):
            for entry in entries:
                entry.child.send_signal(signal.SIGKILL)
                entry.child.wait()

    def _celery(self, *arguments: str) -> list[str]:
        return ["celery", "-q", "-A", self._deployment.app_name, *arguments]

    def _add(
        self, name: str, kind: Kind, command: list[str], pass_fds: Sequence[int] = ()
    ) -> Supervised:
        output = self._output.fileno() if self._output else None
        child = Supervised(
            lambda: Child(self._deployment, command, output, pass_fds, self.env),
            _RESTART.delay,
        )
        self._current.append(_Entry(name, kind, child))
        return child
