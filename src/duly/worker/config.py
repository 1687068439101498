"""What all of a worker's processes share. The worker makes it before it forks any of them."""

import os
import socket
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from duly.ledger import Connection
from duly.ledger.work import HEARTBEAT
from duly.worker.attempt import WorkerApp
from duly.worker.controls import Controls
from duly.worker.status_table import StatusTable


@dataclass
class WorkerConfig:
    name: str
    app: WorkerApp
    connection: Connection
    controls: Controls
    tables: list[StatusTable]  # one for each executor that there may be, but for the event loop
    async_table: StatusTable | None = None
    spares: list[StatusTable] = field(default_factory=list)  # for urgent steps in a full pool
    is_sized: bool = True  # by the user, whose number only urgent steps and alerts may exceed
    in_celery_pool: bool = False  # Celery starts the executors' processes, and not the supervisor
    folder: Path | None = None  # where steps run, if not where the worker was started
    max_tasks: int | None = None  # for each process
    max_memory: int | None = None  # in KiB, as Celery gives it
    messages: socket.socket | None = None  # where executors connect for them; see messages.py
    pid: int = field(default_factory=os.getpid)
    wakeup: tuple[int, int] = field(default_factory=os.pipe)  # the supervisor sleeps on it

    def __post_init__(self) -> None:
        os.set_blocking(self.wakeup[1], False)

    def all_tables(self) -> list[StatusTable]:
        return list(filter(None, (*self.tables, *self.spares, self.async_table)))

    def totals(self) -> Counter[str]:
        """Return how often this worker has started each step."""
        totals = Counter[str]()
        for table in self.all_tables():
            totals.update(table.totals())
        return totals

    def new_executor_id(self) -> str:
        return f"{self.name}#{uuid.uuid4().hex[:8]}"

    def request_sweep(self, seconds: float = 0) -> None:
        """Wake the supervisor, if a timer that is due in so many seconds is before its next sweep."""
        if seconds < HEARTBEAT:
            with suppress(OSError):
                os.write(self.wakeup[1], b"\0")
