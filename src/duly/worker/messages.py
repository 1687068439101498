"""How an executor runs Celery's own messages, which celery/pool.py hands out.

Each executor has a connection to the worker. It sends a request, and the reply is a call or None.
A result is answered too, so that no signal which was meant for a call can reach what comes next.
"""

import os
import pickle
import signal
import socket
import time
from multiprocessing.connection import Connection

from billiard.einfo import ExceptionInfo
from celery.exceptions import SoftTimeLimitExceeded

from duly.worker.status_table import StatusTable

# A request is (one of these, a value).
TAKE, WAIT, RETURNED, RAISED = "take", "wait", "returned", "raised"
WAIT_SECONDS = 0.02  # for how long the worker keeps a WAIT before it replies None
WAKE = signal.SIGURG  # has an idle executor look at the controls; by default it does nothing


class Messages:
    def __init__(self, worker: socket.socket, table: StatusTable, index: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(worker, [b"%d %d" % (index, os.getpid())], [theirs.fileno()])
        ours.setblocking(True)  # whatever default timeout the app has set
        self._connection, self._table, self._pid = Connection(ours.detach()), table, os.getpid()
        self.is_running = False
        signal.signal(signal.SIGUSR1, self._on_soft_limit)

    def run_next(self, *, wait: bool) -> bool:
        """Run a message, if there is one. Return whether there was."""
        self._connection.send((WAIT if wait else TAKE, None))
        if not (call := self._connection.recv_bytes()):
            return False
        self._table.message_since = time.monotonic()
        try:
            self.is_running = True
            function, args, kwargs = pickle.loads(call)
            result = RETURNED, function(*args, **kwargs)
            self.is_running = False
        except Exception:
            self.is_running = False
            result = RAISED, ExceptionInfo()
        if os.getpid() != self._pid:  # the task has forked, and its child has returned to us
            os._exit(0)
        try:
            reply = pickle.dumps(result)
        except Exception:
            reply = pickle.dumps((RAISED, ExceptionInfo()))
        self._connection.send_bytes(reply)
        self._connection.recv_bytes()
        self._table.message_since, self._table.terminating = 0, False
        return True

    def _on_soft_limit(self, *_: object) -> None:
        if self.is_running:
            raise SoftTimeLimitExceeded
