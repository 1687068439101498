from dataclasses import replace

import pytest
from celery import group

from duly import approval, current_run, each, flow, step
from duly.celery.backend import result_of
from duly.errors import Conflict
from duly.ledger import saving
from duly.operations import runs


def lasting(kit):
    """Return the keys that would stay for ever."""
    connection = kit.ledger.connection
    return {
        key.decode() for key in connection.call("KEYS", "*") if connection.call("PTTL", key) == -1
    }


def everything(kit, run):
    view, rows = runs.show(kit.ledger, run)
    return (
        replace(view, archived=False),
        rows,
        list(runs.log(kit.ledger, runs.find(kit.ledger, run))),
    )


@pytest.fixture
def calls():
    return []


@pytest.fixture
def echo(kit, calls):
    @step(name="echo")
    def echo(value):
        calls.append(value)
        print("saw", str(value)[:10])
        return value

    return echo


def test_an_archived_run_reads_as_it_did_and_leaves_no_key_behind(
    kit, either_database, retain, echo
):
    @step(lock="one", rate_limit="100/s")
    def canvas(items):
        current_run().checkpoint("k", lambda: "é" * 3000)
        current_run().once("sent", lambda: 1)
        return group(echo.s(item) for item in items)

    @step
    def broken(value):
        raise ValueError("x" * 3000)

    child = flow("child", each(echo.s()))
    whole = flow("whole", canvas.s() | child.s())
    given = ["ü" * 3000, {"a": 1.5}, []]
    ids = [kit.run(whole, given).id, kit.run(broken, 1).id, kit.run(child, list(range(700))).id]
    before = [everything(kit, run) for run in ids]
    listed = [run.id for run in runs.recent(kit.ledger, runs.Filter(), 10, full=True)]

    assert retain() == 0

    kit.ledger.graphs.load.cache_clear()
    assert {key for key in lasting(kit) if ":test#0" not in key} <= {
        "duly:meta",
        "duly:leases",
        "duly:limits",
        "duly:feed:journal",
    }
    for key in kit.ledger.connection.call("KEYS", "duly:graph:*"):  # as a minute later
        kit.ledger.connection.call("DEL", key)
    assert [everything(kit, run) for run in ids] == before
    assert kit.show(ids[0][:8]).archived
    assert result_of(kit.engine, ids[0]).get() == given
    assert {run.id for run in runs.recent(kit.ledger, runs.Filter(), 10, full=True)} == set(listed)
    failed = runs.recent(kit.ledger, runs.Filter(state="failed"), 10, full=False)
    assert [run.id for run in failed] == [ids[1]]


def test_young_and_unfinished_runs_stay_and_so_do_their_children(kit, retain, echo):
    asking = flow("asking", flow("inner", echo.s()).s() | approval("Go?") | echo.s())
    waiting, old = kit.run(asking, "x" * 5000), kit.run(echo, 1)
    kit.advance("6d")
    young = kit.run(echo, 2)

    assert retain("2d") == 3

    assert [kit.show(run).archived for run in (waiting, old, young)] == [False, True, False]
    kit.ledger.store._locate = None  # a worker needs no history
    kit.ledger.runs.decide(waiting.id, "1", approved=True, by="me", note=None, edit=None)
    kit.settle()
    assert kit.show(waiting).output == "x" * 5000


def test_over_the_memory_bound_young_runs_go_too_but_not_the_youngest(kit, retain, echo):
    older = kit.run(echo, 1)
    kit.advance("10m")
    newer = kit.run(echo, 2)
    assert retain("1m") == 2
    assert retain("1m", memory="1kB") == 1
    assert (kit.show(older).archived, kit.show(newer).archived) == (True, False)


def test_a_callers_id_stays_one_run_for_its_window_on_any_host(kit, retain, echo, calls):
    other = flow("other", echo.s())
    given = {"a": 1, "b": "x" * 5000}
    echo.apply_async([given], task_id="order-1").get()
    kit.run(echo, "an id that duly made")
    retain()
    locate, kit.ledger.store._locate = kit.ledger.store._locate, None

    echo.apply_async([{"b": "x" * 5000, "a": 1.0}], task_id="order-1")
    with pytest.raises(Conflict, match="other input"):
        echo.apply_async([given | {"a": 2}], task_id="order-1")
    with pytest.raises(Conflict, match="belongs to a run of 'echo'"):
        other.apply_async([given], task_id="order-1")

    kit.settle()
    connection = kit.ledger.connection
    assert len(calls) == 2
    assert connection.call("KEYS", "duly:run:*") == []
    assert connection.call("KEYS", "duly:id:*") == [b"duly:id:order-1"]
    assert connection.call("TTL", "duly:id:order-1") == pytest.approx(22 * 86_400, abs=100)
    kit.ledger.store._locate = locate
    assert result_of(kit.engine, "order-1").get() == given


def test_past_its_window_an_id_is_free(kit, retain, echo):
    echo.apply_async([1], task_id="order-1").get()
    retain(ids="1d")
    assert 0 < kit.ledger.connection.call("TTL", "duly:id:order-1") <= 600
    kit.ledger.connection.call("DEL", "duly:id:order-1")  # keys expire by the real clock
    assert echo.apply_async([2], task_id="order-1").get() == 2
    retain(ids="1d")
    assert kit.show("order-1").output == 2


def test_a_retry_brings_a_run_back_with_its_children_and_repeats_no_step(
    kit, either_database, retain, echo, calls
):
    faults = [ValueError("once")]

    @step
    def flaky(value):
        if faults:
            raise faults.pop()
        return value

    @step
    def canvas(value):
        return echo.s(value) | flow("second", echo.s() | flaky.s()).s()

    run = kit.run(flow("outer", flow("first", echo.s()).s() | canvas.s()), "x" * 5000)
    assert (run.state, retain()) == ("failed", 0)
    for key in kit.ledger.connection.call("KEYS", "duly:graph:*"):
        kit.ledger.connection.call("DEL", key)

    again = kit.retry(run)

    assert (again.state, again.output, again.archived) == ("succeeded", "x" * 5000, False)
    assert len(calls) == 3
    assert retain() == 0
    assert kit.show(run).state == "succeeded"
    assert len(runs.recent(kit.ledger, runs.Filter("outer"), 10, full=False)) == 1
    assert not [
        key for key in lasting(kit) if key.startswith(("duly:graph", "duly:run", "duly:log"))
    ]


def test_a_graph_stays_while_any_run_uses_it(kit, retain, echo):
    @step
    def canvas(value):
        return approval("Go?") | echo.si(value)

    done, waiting = kit.approve(kit.run(canvas, 1)), kit.run(canvas, 1)
    graphs = {key for key in lasting(kit) if key.startswith("duly:graph:")}
    retain()
    assert kit.show(done).archived
    assert len(graphs & lasting(kit)) == 2
    assert kit.approve(waiting).output == 1


def test_a_run_with_very_many_canvases_lets_go_of_them_all(kit, retain, monkeypatch):
    @step
    def count(n):
        return count.s(n - 1) if n else "done"

    monkeypatch.setattr(saving, "_TRIM_GRAPHS", 10)
    run = kit.run(count, 35)
    retain()
    assert not [key for key in lasting(kit) if key.startswith("duly:graph:")]
    assert kit.show(run).output == "done"


def test_a_damaged_record_stays_and_stops_nothing_else(kit, retain, echo, caplog):
    bad, good = kit.run(echo, 1), kit.run(echo, 2)
    kit.ledger.connection.call("HSET", f"duly:run:{bad.id}", "run", "{not json")
    assert retain() == 1
    assert kit.show(good).archived
    assert caplog.text.count(f"Run {bad.id} is damaged") == 1


def test_values_that_no_run_owns_are_deleted_after_an_hour(kit, retain):
    kit.ledger.values.save("never-recorded", {"value:input": b"1"})
    retain("1m")
    retain("30m")
    assert "duly:run:never-recorded" in lasting(kit)
    retain("31m")
    assert "duly:run:never-recorded" not in lasting(kit)


def test_damage_deep_in_a_large_run_stops_nothing_else(kit, retain, echo, caplog):
    bad, good = kit.run(echo, "x" * 2**21), kit.run(echo, 2)
    kit.ledger.connection.call("HSET", f"duly:run:{bad.id}", "frame:1/", "{not json")
    assert retain() == 1
    assert kit.show(good).archived
    assert caplog.text.count(f"Run {bad.id} is damaged") == 1
