"""An executor's registration in the ledger, which follows the worker's controls."""

import math
import os
from typing import Literal

from duly.ledger import Ledger
from duly.ledger.work import ExecutorClient
from duly.worker import processes
from duly.worker.attempt import ExecutorContext
from duly.worker.config import WorkerConfig

Serves = Literal["sync", "async", "all", "no async"]  # "sync" has the async steps that run alone


class Registration:
    def __init__(
        self, config: WorkerConfig, executor: str, serves: Serves, priority: int | None = None
    ) -> None:
        self.config, self._serves = config, serves
        if config.folder:
            os.chdir(config.folder)
        self.version = -1  # of the options that it goes by
        # It waits out any outage, or it would lose the results that it has not committed.
        ledger = Ledger(config.connection.clone(retry_for=math.inf))
        client = ExecutorClient(ledger.connection, ledger.values, executor, (), priority)
        client.on_timer = config.request_sweep
        self.context = ExecutorContext(config.app, ledger, client)
        self.refresh()

    def refresh(self) -> None:
        """If the options have changed, apply them. The ledger hears of it with the next exchange."""
        config, app = self.config, self.config.app
        if self.version == config.controls.version:
            return
        self.version, options = config.controls.read()
        app.configure(options)
        sync, shared = app.ready_queues(shared=False), app.ready_queues(shared=True)
        ready_queues = {
            "sync": sync,
            "async": shared,
            "all": list(dict.fromkeys([*sync, *shared])),
            "no async": [name for name in sync if not name.startswith("alone|")],
        }
        # Its neighbours take it for dead once the process group `pid` is empty.
        about = {"worker": config.name, "worker_pid": config.pid, "pid": os.getpgid(0)}
        about |= {"home": app.home, "host": processes.host_identity(), "queues": app.queues}
        self.context.client.register_later(about, ready_queues[self._serves])

    def renew(self) -> None:
        """Register again, after the lease has run out in a process that must go on."""
        self.version = -1
        self.refresh()
