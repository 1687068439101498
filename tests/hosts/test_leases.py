"""Leases when clocks jump, and when the network makes a worker's own requests hang."""

from datetime import timedelta

import pytest

from duly import limits, step
from duly.ledger.work import Commit, ExecutorClient, lease, long_lease
from duly.worker.lease_watch import LeaseWatch


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_servers_clock_ends_the_dead_workers_lease_and_no_other(kit, jump):
    task, ledger = step(lambda: 1, name="held"), kit.ledger
    for name in ("dead", "live"):
        task.delay()
        client = ExecutorClient(ledger.connection, ledger.values, name, ["celery|held"])
        client.register({})
        assert client.exchange([], capacity=1)
    ledger.leases.sweep(["dead", "live"])
    kit.now += timedelta(seconds=jump)
    ledger.leases.sweep([])
    for _ in range(int(2 * lease())):
        kit.now += timedelta(seconds=0.5)
        ledger.leases.sweep(["live"])
    assert [(x["id"], x["holds"]) for x in ledger.history.executors()] == [("live", 1)]


def test_each_worker_is_held_to_the_lease_that_it_has_asked_for(kit, monkeypatch):
    for name, seconds in {"usual": 3, "patient": 10}.items():
        monkeypatch.setitem(vars(limits.LEASE_SECONDS), "value", seconds)
        ExecutorClient(kit.ledger.connection, kit.ledger.values, name, []).register({})
    left = []
    for _ in range(12):
        kit.ledger.leases.sweep([])
        left += [x["id"] for x in kit.ledger.history.executors()]
        kit.now += timedelta(seconds=1)
    assert (left.count("usual"), left.count("patient")) == (3, 10)


@pytest.mark.parametrize("each_try", [0.01, 1.5, 5, 10, 20])
def test_a_worker_stops_its_lock_holders_in_time_however_long_its_tries_hang(each_try):
    silence, now, took = LeaseWatch(), 0, 1.5  # the first try is on the connection that it had
    while now < 100:
        now += took
        silence.refused(took)
        if silence.is_too_long:
            break
        silence.passed(took)
        took = each_try
    assert long_lease() / 2 < now < long_lease()


def test_a_sleep_in_the_middle_of_a_renewal_stops_nothing():
    silence = LeaseWatch()
    silence.refused(60)
    silence.passed(60)
    assert not silence.is_too_long


def test_an_interrupted_step_goes_ahead_of_the_backlog_but_its_later_retry_does_not(kit):
    task, ledger = step(lambda: 1, name="held"), kit.ledger
    dead, live = (
        ExecutorClient(ledger.connection, ledger.values, name, ["celery|held"]) for name in "ab"
    )
    dead.register({}), live.register({})
    runs = [task.delay().id for _ in range(3)]
    dead.exchange([], capacity=1)
    ledger.leases.report_death("a", [], "it died", charged=True)
    [again] = live.exchange([], capacity=1)
    assert (again.run, again.attempt) == (runs[0], 2)
    retry = Commit(again, outcome="retry", delay=0, value="{}")
    assert live.exchange([retry], capacity=1, continues=False)[0].run == runs[1]
