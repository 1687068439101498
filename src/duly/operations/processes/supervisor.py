"""Runs `celery worker`, `celery beat` and `duly web`, and starts again whichever dies."""

import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from duly.errors import DulyError, Unavailable
from duly.operations.deployment import Deployment
from duly.operations.processes import status
from duly.operations.processes.children import Child
from duly.runtime.processes import describe_exit

_STEADY_SECONDS, _LONGEST_PAUSE = 10, 30


@dataclass
class Service:
    name: str
    command: list[str]  # a module and its arguments
    files: tuple[int, ...] = ()  # that it inherits
    process: Child | None = None
    started: float = 0
    start_at: float = 0
    failures: int = 0  # in a row, each soon after a start

    @property
    def is_worker(self) -> bool:
        return self.name not in ("beat", "web")


class Supervisor:
    def __init__(
        self, deployment: Deployment, say: Callable[[str], None], log: str | None = None
    ) -> None:
        """The processes print to this one's output, or to `log` under `.duly/logs`."""
        self._log = deployment.workspace.private("logs") / log if log else None
        self.services: list[Service] = []
        self.settings: dict[str, str] = {}  # for their environment, whatever `.env` says by then
        self._retired: list[Service] = []  # finishing the steps that they had in hand
        self._deployment, self._say = deployment, say
        self._output = open(self._log, "a") if self._log else None  # noqa: SIM115

    def add_worker(self, name: str, queues: list[str], concurrency: int | None = None) -> None:
        arguments = ["worker", "-n", f"{name}@{socket.gethostname()}", "-Q", ",".join(queues)]
        arguments += ["--without-mingle", "--without-gossip"]
        arguments += ["-c", str(concurrency)] if concurrency else []
        self.services.append(Service(name, self._celery(*arguments)))

    def add_beat(self) -> None:
        self.services.append(Service("beat", self._celery("beat")))

    def add_web(self, listener: socket.socket) -> None:
        app = ["-A", self._deployment.app] if self._deployment.app else []
        arguments = ["duly", *app, "web", "--fd", str(listener.fileno())]
        self.services.append(Service("web", arguments, (listener.fileno(),)))

    def tend(self) -> None:
        """Start what is not running. One that keeps dying waits longer each time."""
        now = time.monotonic()
        self.running()  # collects the retired ones that have ended
        for service in self.services:
            if service.process and (code := service.process.poll()) is not None:
                service.process = None
                service.failures = (
                    0 if now - service.started > _STEADY_SECONDS else service.failures + 1
                )
                service.start_at = now + min(_LONGEST_PAUSE, 2 ** (service.failures - 3))
                self._say(f"{service.name} {describe_exit(code)}; starting it again")
            if not service.process and now >= service.start_at:
                service.process, service.started = self._spawn(service), now

    def is_ready(self) -> bool:
        """Whether every worker can take steps, and a scheduler leads. Raise if one cannot start."""
        if stuck := [service.name for service in self.services if service.failures >= 3]:
            log = self._log.read_text(errors="replace").splitlines() if self._log else []
            cause = "\n".join(["It last printed:", *log[-15:]]) if log else "The cause is above."
            raise DulyError(f"{stuck[0]} keeps stopping as it starts. {cause}")
        try:
            ledger = self._deployment.ledger
            pids = {worker.pid for worker in status.workers(ledger)}
            leads = ledger.history.beat_is_running()
        except Unavailable:
            return False
        return all(
            service.process
            and (
                service.process.pid in pids if service.is_worker else leads or service.name == "web"
            )
            for service in self.services
        )

    def running(self) -> list[Child]:
        self._retired = [s for s in self._retired if s.process and s.process.poll() is None]
        everything = [*self.services, *self._retired]
        return [s.process for s in everything if s.process and s.process.poll() is None]

    def retire(self) -> None:
        """Drain every service, and forget it. New ones may be added at once."""
        self.drain()
        self._retired, self.services = [*self._retired, *self.services], []

    def drain(self) -> None:
        """Ask everything to stop once its steps in hand are done."""
        for process in self.running():
            process.send(signal.SIGTERM)

    def interrupt(self) -> None:
        """Stop now. The steps in hand run again at the next start."""
        for service in [*self.services, *self._retired]:
            if service.process:
                service.process.send(signal.SIGQUIT if service.is_worker else signal.SIGTERM)
        if not self.wait(5):
            for process in self.running():
                process.send(signal.SIGKILL)
                process.poll(wait=True)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.running() and time.monotonic() < deadline:
            time.sleep(0.02)
        return not self.running()

    def _celery(self, *arguments: str) -> list[str]:
        return ["celery", "-q", "-A", self._deployment.app_name, *arguments]

    def _spawn(self, service: Service) -> Child:
        output = self._output.fileno() if self._output else None
        root = self._deployment.workspace.root
        return Child(service.command, root, output, service.files, self.settings)
