"""The pool grows for steps that wait, so it must know which executors do."""

import subprocess

import pytest

from duly.ledger.records import Claim
from duly.worker import pool, processes
from duly.worker.status_table import StatusTable
from support import until


@pytest.mark.parametrize(("state", "waits"), [(None, True), ({"turn": ""}, False)])
def test_an_executor_that_sleeps_while_its_function_flow_works_is_not_waiting(state, waits):
    table = StatusTable.allocate(1, {"step": 0})
    table.add(0, "step", Claim("run", "flow", "graph", "0", 1, "null", function_state=state), 60)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sleeper:
        executor = pool.ExecutorProcess("id", sleeper.pid, table)
        until(lambda: processes.is_asleep(sleeper.pid))
        if waits:  # as it starts, it can wake again
            assert until(lambda: pool._waits_in_a_step(executor))
        else:
            assert not pool._waits_in_a_step(executor)
