"""No backlog starves a small job, and urgent work passes every backlog."""

from datetime import timedelta

import pytest

from duly import each, flow, sleep, step
from duly.ledger import keys
from duly.ledger.records import STARVED_PRIORITY, URGENT_PRIORITY
from duly.ledger.work import ExecutorClient


@pytest.fixture
def seen():
    return []


@pytest.fixture
def note(seen):
    return step(lambda key: seen.append(key), name="note")


def start_urgent(kit, task, *args):
    new_run = kit.engine.prepare_run(task, args, {})
    new_run.priority = URGENT_PRIORITY
    kit.ledger.runs.submit(new_run)


@pytest.mark.parametrize("backlog", ["runs", "items", "items of a chain"])
def test_a_small_flow_takes_turns_with_a_backlog_of_the_same_step(kit, seen, backlog):
    @step
    def note(key):
        seen.append(key)
        if len(seen) == 20:
            kit.ledger.runs.submit(small)

    small = kit.engine.prepare_run(flow("small", note.s()), ["small"], {})
    if backlog == "runs":
        bulk = flow("bulk", note.s())
        for number in range(60):
            bulk.delay(number)
    else:
        item = note.s() if backlog == "items" else sleep(0) | note.s()
        flow("bulk", each(item)).delay(list(range(60)))
    kit.settle()
    assert len(seen) == 61 and seen.index("small") <= 22
    assert backlog != "runs" or [x for x in seen if x != "small"] == list(range(60))


def test_steps_take_turns(kit, seen, note):
    other = step(lambda key: seen.append(key), name="other")
    for task, key, count in [(note, "a", 4), (other, "b", 2)]:
        for _ in range(count):
            task.delay(key)
    kit.settle()
    assert "".join(seen) == "ababaa"


def test_flows_that_share_a_step_start_in_order_and_then_alternate(kit, seen, note):
    for name, count in {"c": 4, "b": 1, "a": 3}.items():
        one = flow(name, note.s())
        for number in range(count):
            one.delay(f"{name}{number}")
    kit.settle()
    assert seen == ["c0", "c1", "b0", "a0", "c2", "a1", "c3", "a2"]
    assert kit.ledger.connection.call("KEYS", "duly:places:*") == []


def test_urgent_work_and_its_children_pass_the_first_priority(kit, seen, note):
    for _ in range(5):
        note.apply_async(("bulk",), priority=0)
    child = flow("child", note.s().set(priority=9), priority=9)
    start_urgent(kit, flow("parent", child.s()), "urgent")
    kit.settle()
    assert seen[0] == "urgent"


@pytest.mark.parametrize("as_items", [True, False])
def test_an_urgent_backlog_starves_nothing_either(kit, seen, note, as_items):
    if as_items:
        start_urgent(kit, flow("flood", each(note.s())), ["flood"] * 150)
    else:
        flood = flow("flood", note.s())
        for _ in range(150):
            start_urgent(kit, flood, "flood")
    note.delay("small")
    kit.settle()
    assert 100 <= seen.index("small") <= 105


@pytest.mark.parametrize("limit", [{"rate_limit": "1/m"}, {"concurrency": 1, "rate_limit": "1/m"}])
def test_flows_take_turns_at_a_limit_that_they_share(kit, seen, limit):
    limited = step(lambda key: seen.append(key), name="limited", **limit)
    flow("bulk", each(limited.s())).delay(["bulk"] * 30)
    kit.advance(0)
    flow("small", limited.s()).delay("small")
    kit.settle()
    assert seen.index("small") <= 5
    assert kit.ledger.connection.call("KEYS", "duly:places:*") == []


def test_a_full_worker_gets_a_spare_executor_only_for_a_flow_that_has_nothing_running(kit, note):
    ledger, bulk = kit.ledger, flow("bulk", note.s())
    ready_queues = [keys.ready_queue("celery", note.name)]
    ExecutorClient(ledger.connection, ledger.values, "busy", ready_queues).register({})

    def sweep(*busy_with):
        kit.now += timedelta(seconds=1)
        return ledger.leases.sweep(["busy"], busy_with).urgent

    for number in range(30):
        bulk.delay(number)
    assert sweep("bulk") is None
    flow("last", note.s(), priority=9).delay("last")
    assert sweep("bulk") is None
    small = flow("small", note.s()).delay("small")
    assert [sweep(), sweep("bulk")] == [None, STARVED_PRIORITY]

    spare = ExecutorClient(
        ledger.connection, ledger.values, "spare", ready_queues, STARVED_PRIORITY
    )
    spare.register({})
    assert [[x.run for x in spare.exchange([], capacity=9)] for _ in "12"] == [[small.id], []]


def test_so_does_a_tenant_that_has_nothing_running(kit, note):
    ledger, exports = kit.ledger, flow("exports", note.s(), fair="{key}")
    ready_queues = [keys.ready_queue("celery", note.name)]
    busy = ExecutorClient(ledger.connection, ledger.values, "busy", ready_queues)
    busy.register({})

    def sweep():
        kit.now += timedelta(seconds=1)
        return ledger.leases.sweep(["busy"], ["exports"]).urgent

    exports.delay_many(["large"] * 30)
    assert busy.exchange([], capacity=1) and sweep() is None
    small = exports.delay("small")
    assert sweep() == STARVED_PRIORITY
    assert [x.run for x in busy.exchange([], capacity=1)] == [small.id]
