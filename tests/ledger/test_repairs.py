"""Damage strands no run, and a fault in one run's request harms no other's."""

import math

import pytest
from celery import group

from duly import approval, each, flow, sleep, step, wait_for
from duly.errors import InvalidValue
from duly.ledger import repairs
from duly.ledger.work import Commit, ExecutorClient
from support import until

pytestmark = pytest.mark.damages


@pytest.fixture
def echo():
    return step(lambda value=1: value, name="echo")


def client_for(kit, *ready_queues):
    client = ExecutorClient(kit.ledger.connection, kit.ledger.values, "other#1", ready_queues)
    client.register({"worker": "other", "pid": 0, "host": ""})
    return client


def drop(kit, pattern):
    assert kit.ledger.connection.call("DEL", *kit.ledger.connection.call("KEYS", pattern))


@pytest.mark.parametrize(
    "bad",
    [
        {"progress": [1, math.inf, ""], "outcome": "done", "value": "1"},
        {"outcome": "retry", "value": "{}", "delay": math.nan, "reason": "x"},
        {"outcome": "no such outcome"},
        {"outcome": "listen"},
    ],
)
def test_a_commit_that_raises_fails_its_own_run_and_no_other_of_its_batch(kit, echo, bad):
    started = [flow("two", echo.s() | echo.s()).delay(n).id for n in range(5)]
    client = client_for(kit, "celery|echo")
    claims = client.exchange([], capacity=5, batchable="all")
    commits = [Commit(x, outcome="done", value="7") for x in claims]
    commits[2] = Commit(claims[2], **bad)
    client.exchange(commits)
    assert repairs.inspect(kit.ledger.connection, 10) == ({}, True)
    runs = [kit.show(run) for run in started]
    assert [run.output for run in runs] == [7, 7, None, 7, 7]
    assert runs[2].error.startswith("LedgerFault")
    assert kit.retry(runs[2]).output == 2


def test_a_request_with_a_number_that_cannot_be_stored_writes_nothing(kit, echo):
    new_run = kit.engine.prepare_run(echo, [], {})
    new_run.priority = math.inf
    with pytest.raises(InvalidValue, match="priority is inf"):
        kit.ledger.runs.submit(new_run)
    assert kit.ledger.connection.call("KEYS", "duly:*") == [b"duly:meta"]


@pytest.mark.parametrize("lost", ["duly:ready:*", "duly:ready"])
def test_a_ready_step_that_is_in_no_queue_is_put_back(kit, echo, lost):
    run = echo.delay(5).id
    drop(kit, lost)
    assert list(repairs.inspect(kit.ledger.connection, 10).faults) == [run]
    assert list(repairs.inspect(kit.ledger.connection, 10).faults) == [run]  # looking mends nothing
    assert kit.show(run).output == 5


@pytest.mark.parametrize(
    ("canvas", "lost"),
    [
        (sleep("1h"), "duly:timers"),
        (wait_for("go"), "duly:listeners:*"),
        (approval(), "duly:inbox"),
        (approval(), "duly:parked:*"),
    ],
)
def test_a_wait_that_nothing_would_end_is_restored(kit, echo, canvas, lost):
    run = flow("waits", echo.s() | canvas).delay(5).id
    kit.advance(0)
    drop(kit, lost)
    assert list(repairs.inspect(kit.ledger.connection, 10).faults) == [run]
    kit.settle()
    kit.emit("go", 5)
    assert (kit.approve(run) if kit.show(run).state == "waiting" else kit.show(run)).output == 5


@pytest.mark.parametrize("lost", ["duly:claims:other*", "duly:leases"])
def test_a_claim_that_no_lease_covers_runs_again(kit, echo, lost):
    run = echo.delay(5).id
    assert client_for(kit, "celery|echo").exchange([], capacity=1)
    drop(kit, lost)
    kit.settle()
    kit.ledger.leases.report_death("other#1", [], "it died", charged=True)
    assert kit.show(run).output == 5


@pytest.mark.parametrize("lost", ["duly:waitlist:*", "duly:semaphore:*", "duly:run:first"])
def test_a_lock_that_nobody_will_free_is_handed_on(kit, echo, lost):
    locked = flow("locked", echo.s() | wait_for("go:{value}"), lock="door")
    for name in ("first", "second"):
        locked.apply_async([name], task_id=name)
    kit.advance(0)
    drop(kit, lost)
    for name in ("first", "second"):
        kit.emit(f"go:{name}", name)
    assert kit.show("second").output == "second"


def test_a_run_whose_step_has_vanished_fails_visibly_and_can_be_retried(kit, echo):
    run = flow("two", echo.s() | echo.s()).delay(5).id
    kit.ledger.connection.call("HDEL", f"duly:run:{run}", "step:0")
    assert "none of its steps is ready, running or waiting" in kit.show(run).error
    assert kit.retry(run).output == 5


def test_one_stuck_item_of_a_large_run_is_found(kit, echo):
    run = flow("many", each(sleep("1h"))).delay(list(range(3000))).id
    kit.advance(0)
    assert kit.ledger.connection.call("ZREM", "duly:timers", f"1.1234 {run}")
    assert repairs.inspect(kit.ledger.connection, 60) == ({run: "sleep has lost its timer"}, True)


def test_a_step_that_waits_for_its_own_runs_lock_fails_and_names_it(kit):
    inner = step(lambda: 1, name="inner", lock="shop")
    child = flow("child", inner.s())
    for canvas in (inner.s(), child.s()):
        run = kit.run(flow("outer", canvas, lock="shop"))
        assert run.error.startswith("Deadlock: inner can never start: it waits for the lock shop")


def test_of_two_runs_that_wait_for_each_others_locks_one_fails(kit, echo):
    one = flow("one", echo.s() | echo.s().set(lock="b"), lock="a")
    two = flow("two", echo.s() | echo.s().set(lock="a"), lock="b")
    started = [one.delay().id, two.delay().id]
    assert sorted(kit.show(run).state for run in started) == ["failed", "succeeded"]


def test_a_child_that_waits_for_the_only_place_which_its_parent_has_fails(kit):
    again = step(lambda: looping.s(), name="again")
    looping = flow("looping", again.si(), concurrency=1)
    assert kit.run(looping).error.startswith("Deadlock")


def test_damage_in_a_locks_holder_is_not_blamed_on_those_who_wait(kit, echo):
    locked = flow("locked", echo.s() | approval(), lock="door")
    holder, *_ = [locked.delay().id for _ in range(3)]
    kit.advance(0)
    kit.ledger.connection.call("HSET", f"duly:run:{holder}", "step:1", "{not json")
    assert list(repairs.inspect(kit.ledger.connection, 10).faults) == [holder]


def test_waiting_for_a_lock_that_will_be_freed_is_no_fault(kit, echo):
    locked = flow("locked", group(echo.s(), echo.s()) | approval(), lock="door")
    started = [locked.delay().id for _ in range(3)]
    assert [kit.show(run).state for run in started] == ["waiting"] * 3
    assert repairs.inspect(kit.ledger.connection, 10) == ({}, True)


def test_doctor_names_a_stuck_run_and_a_worker_mends_it(site):
    site.flows('main = flow("main", step(lambda: 7, name="seven").s())')
    run = site.call("main")
    site.ledger.connection.call("DEL", "duly:ready:celery|seven")

    def finding():
        return next(x for x in site.json("doctor", status=None) if x["check"] == "runs")

    assert f"Run {run} is stuck: seven is ready, but in no queue" in finding()["message"]
    worker = site.worker()
    assert site.wait(run).output == 7
    until(lambda: f"Run {run} was stuck" in worker.log.read_text())
    assert finding()["level"] == "ok"
