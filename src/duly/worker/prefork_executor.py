"""The executor in a child of Celery's prefork pool.

The pool's job is only "claim some steps". So a job that Celery drops loses nothing, and the
supervisor treats the child as it does its own executors.
"""

import os
import signal
import threading
import time

from duly.ledger.work import ClaimLost
from duly.worker import processes
from duly.worker.attempt import Attempt
from duly.worker.config import WorkerConfig
from duly.worker.executor import MAX_BATCH, Executor
from duly.worker.output import Output
from duly.worker.registration import Registration
from duly.worker.status_table import StatusTable

_JOB_SECONDS = 0.25  # then Celery's messages get their turn


class PreforkExecutor(Executor):
    def __init__(self, config: WorkerConfig, table: StatusTable) -> None:
        # The supervisor frees the table once it has seen that its last owner is dead.
        while table.pid and not config.controls.draining:
            config.request_sweep()
            time.sleep(0.005)
        os.setpgid(0, 0)
        processes.adopt_orphans()
        table.occupy(executor := config.new_executor_id())
        self.output = Output(config.app.packages())
        super().__init__(Registration(config, executor, "all"), table, self.output)
        self._terminated = False
        threading.Thread(target=self._flush_while_slow, name="reporter", daemon=True).start()

    def run_job(self) -> None:
        handlers = {number: signal.signal(number, x) for number, x in self._handlers().items()}
        self._table.busy, self._draining = True, False
        try:
            self._claim_and_run()
        except ClaimLost:
            self._registration.renew()
        finally:
            self._busy.clear()
            for number, handler in handlers.items():
                signal.signal(number, handler)
        self._table.busy = False
        if self._terminated:
            signal.raise_signal(signal.SIGTERM)

    def _claim_and_run(self) -> None:
        config, began = self._config, time.monotonic()
        # Celery applies these limits between jobs, so then each step must be a job.
        is_counted = bool(config.max_tasks or config.max_memory)
        capacity, continues = 1 if is_counted else MAX_BATCH, False
        while True:
            self._registration.refresh()
            with self._client_lock:
                claims = self._context.client.exchange(
                    self._take_commits(),
                    capacity=0 if config.controls.draining else capacity,
                    batchable=self._quick,
                    continues=continues,
                )
            if not claims:
                return
            self._claims.extend(claims)
            self._busy.set()
            capacity, continues = self._run_batch() or 1, True
            if is_counted or self._draining or time.monotonic() - began > _JOB_SECONDS:
                capacity = 0

    def _after_code(self, attempt: Attempt) -> None:
        self._output.finish(attempt)  # as in any of Celery's children, changes to the process stay

    def _retire(self) -> None:
        self._on_term()  # Celery replaces a child that exits

    def _on_term(self, *_: object) -> None:
        self._draining = self._terminated = True
