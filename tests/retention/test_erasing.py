"""`duly forget`, and retention by age."""

from types import SimpleNamespace

import pytest
from stages.conftest import clone

from duly import approval, current_run, each, flow, record_spend, step
from duly.celery.backend import result_of
from duly.config.snapshot import current_snapshot
from duly.errors import DulyError, NotFound, UsageError
from duly.history.store import DETAILS
from duly.ledger import erasing
from duly.operations import inbox, runs
from duly.operations.forgetting import forget
from duly.schedule import journal

__all__ = ["clone"]
PRIVATE = "private-matter"


def traces(ledger, root):
    """Return every key, table and file that has the private text."""
    connection, found = ledger.connection, []
    reads = {b"hash": ["HGETALL"], b"string": ["GET"], b"list": ["LRANGE", 0, -1]}
    reads |= {b"set": ["SMEMBERS"], b"zset": ["ZRANGE", 0, -1], b"stream": ["XRANGE", "-", "+"]}
    for key in connection.call("KEYS", "*"):
        verb, *more = reads[connection.call("TYPE", key)]
        is_leaving = key.startswith(b"duly:graph:") and 0 < connection.call("TTL", key) <= 60
        found += [key] * (PRIVATE in str(connection.call(verb, key, *more)) and not is_leaving)
    for table in ("runs", *DETAILS):
        found += [table] * (PRIVATE in str(ledger.store.database().query(f"SELECT * FROM {table}")))
    files = (x for x in root.rglob("*") if x.is_file() and "redis" not in x.parts)
    return found + [x for x in files if PRIVATE.encode() in x.read_bytes()]


def deployment(office):
    return SimpleNamespace(ledger=office.ledger, workspace=office.workspace, has_loaded_code=False)


@pytest.mark.parametrize("age", ["0s", "8d"])
def test_a_forgotten_run_leaves_no_trace_but_its_row_and_its_cost(
    office, either_database, retain, tmp_path, age
):
    kit, ledger = office.kit, office.ledger

    @step(name="echo")
    def echo(text):
        print("saw", text[:50])
        current_run().checkpoint("k", lambda: text)
        return text

    @step(name="plan")
    def plan(text):
        record_spend(0.5, "speech")
        return flow("child", each(echo.s())).si([text, text * 500])

    @step(name="fail")
    def fail(texts):
        raise ValueError(texts[0])

    flow("work", plan.s()), flow("fails", fail.s())
    office.publish(
        "[a]\nflow = 'work'\ntags = { customer = 'c-1' }\n"
        "[b]\nafter = 'a'\nflow = 'fails'\non_failure = 'review'"
    )
    run, kept = office.run("a", PRIVATE), kit.run(echo, "another's")
    journal.flush(ledger, office.workspace)
    office.run("a", PRIVATE)
    retain(age)
    assert {"runs", "graphs", office.root / ".duly/logs/events.log"} < set(traces(ledger, tmp_path))
    [refusal] = forget(deployment(office), ledger.history.latest(["child"]).values()).refusals
    assert "Forget that one" in str(refusal)

    done = forget(
        deployment(office), runs.matching(ledger, runs.Filter(tags=[("customer", "c-1")]))
    )

    assert (len(done.done), done.refusals, traces(ledger, tmp_path)) == (6, [], [])
    for _ in range(2):
        view = kit.show(run)
        assert (view.state, view.output, view.cost_usd, view.steps) == ("succeeded", None, 0.5, [])
        assert (kit.show("b").error, kit.show(kept).output) == ("Forgotten", "another's")
        assert (retain(), traces(ledger, tmp_path), inbox.items(ledger)) == (0, [], [])
    with pytest.raises(NotFound, match="forgotten"):
        result_of(kit.engine, run.id).get()
    with pytest.raises(DulyError, match="forgotten"):
        kit.retry("b")
    assert "event=failed" in (office.root / ".duly/logs/failures.log").read_text()


def test_an_open_run_is_refused_and_a_forgotten_id_stays_taken(office, retain):
    calls = []
    echo = step(lambda text: calls.append(text), name="echo")
    waiting = office.kit.run(flow("asks", approval("Go?")), PRIVATE)
    echo.apply_async([PRIVATE], task_id="order-1").get()

    outcome = forget(deployment(office), office.ledger.history.records([waiting.id, "order-1"]))

    assert (outcome.done, len(outcome.refusals)) == (["order-1"], 1)
    assert office.kit.approve(waiting).output == PRIVATE
    for _ in range(2):
        echo.apply_async([PRIVATE], task_id="order-1")
        retain()
    assert calls == [PRIVATE]


@pytest.mark.parametrize("burst", ["", "batch = 2"])
def test_events_lose_their_payloads_with_their_run_and_stay_known(desk, retain, tmp_path, burst):
    desk.open(jobs=f'[work]\non = "builds"\ncommand = "cat"\n{burst}')
    for number in range(2):
        desk.post({"id": number, "text": PRIVATE})
    desk.kit.settle()
    count = len(forget(deployment(desk), desk.ledger.history.runs("work")).done)
    desk.post({"id": 1, "text": PRIVATE})
    assert (traces(desk.ledger, tmp_path), len(desk.runs())) == ([], count)


def test_retention_deletes_only_what_is_asked_with_its_reports_and_capsules(
    home, either_database, retain, clone
):
    flow("parent", flow("child", step(lambda: "x" * 5000, name="make").s()).s())
    jobs = f"""
        usual = {{ flow = "parent" }}
        brief = {{ command = "echo news", keep = "1d", report = "out/brief.txt" }}
        kept = {{ command = "echo news", keep = "forever" }}
        broken = {{ command = "touch x; false", capsule = {{ repo = "{clone.path}" }} }}
    """
    home.jobs(jobs)
    for name in ("usual", "brief", "kept", "broken"):
        home.start(name)
    home.kit.run(flow("asks", flow("asked", step(lambda: 1, name="one").s()).s() | approval("Go?")))
    workspace = home.kit.engine.workspace

    def left(wait):
        retain(wait, current_snapshot(workspace))
        erasing.delete_files(home.ledger, workspace)
        files = [*home.root.glob("reports/*/*"), *home.root.glob("out/*")]
        files += home.root.glob(".duly/capsules/*/*.json")
        return {x["name"] for x in home.ledger.history.runs()}, {x.parent.name for x in files}

    names = {"usual", "child", "brief", "kept", "broken", "asks", "asked"}
    assert left("23h") == (names, {"usual", "out", "kept", "broken"})
    assert left("2h") == left("900d") == (names - {"brief"}, {"usual", "kept", "broken"})

    home.write("policies/retention.toml", 'retention.keep = "30d"')
    home.write("beat/jobs.toml", jobs.replace('"forever"', '"for ever"'))
    (home.root / ".duly/last-good.json").unlink(missing_ok=True)
    with pytest.raises(UsageError, match="Nothing is deleted"):
        left("2h")
    home.jobs(jobs)
    assert left("2h") == ({"kept", "asks", "asked"}, {"kept"})
    ids = {x["id"] for x in home.ledger.history.runs()} | {""}
    for table in DETAILS:
        assert {
            x for (x,) in home.ledger.store.database().query(f"SELECT run_id FROM {table}")
        } <= ids
    assert clone.branches == []
