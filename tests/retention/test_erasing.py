"""`duly forget`, and retention by age."""

import pytest
from retention.traces import PRIVATE, forget, traces
from stages.conftest import clone

from duly import approval, current_run, each, flow, record_spend, schedules, step
from duly.celery.backend import result_of
from duly.config.snapshot import current_snapshot
from duly.errors import DulyError, NotFound, UsageError
from duly.history.store import DETAILS
from duly.ledger import erasing
from duly.operations import audit, inbox, runs
from duly.schedule import journal

__all__ = ["clone"]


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
    [refusal] = forget(office.kit, ledger.history.latest(["child"]).values()).refusals
    assert "Forget that one" in str(refusal)

    done = forget(kit, runs.matching(ledger, runs.Filter(tags=[("customer", "c-1")])))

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


@pytest.mark.parametrize("age", ["0s", "8d"])
def test_signatures_calls_updates_and_the_audit_trail_keep_nothing_of_a_forgotten_run(
    office, either_database, retain, tmp_path, age
):
    kit, ledger = office.kit, office.ledger
    echo = step(lambda text: current_run().publish(text) or text, name="echo")
    inner = flow("inner", echo.s())

    @flow("function")
    def function(text):
        return [echo(text), inner(text)]

    chains = [flow("bound", echo.s("a") | echo.si(PRIVATE)).delay().id for _ in range(2)]
    asked = [flow("asks", echo.s("a") | approval(f"Send {PRIVATE}?")).delay().id for _ in range(2)]
    called = kit.run(function, PRIVATE)
    kit.advance(0)
    inbox.decide(kit, inbox.at(ledger, (asked[0], "1")), approved=True, by="Ada", note=PRIVATE)
    kit.advance(1)
    runs.cancel(ledger, ledger.runs.get(asked[1]), PRIVATE)
    retain(age)
    before = [(x.at, x.by, x.action, x.run) for x in audit.changes(office)]
    assert called.output == [PRIVATE] * 2 and b"duly:audit" in traces(ledger, tmp_path)

    for run in (asked[1], asked[0], called.id, chains[0]):
        forget(kit, [ledger.runs.get(run)])
    assert [x.name for x in kit.show(chains[1]).steps] == ["echo"] * 2  # it has the same graph
    forget(kit, [ledger.runs.get(chains[1])])

    assert traces(ledger, tmp_path) == []
    after = [(x.at, x.by, x.action, x.run) for x in audit.changes(office)]
    assert [x for x in after if x[2] != "run.forget"] == before and len(before) == 2


def test_a_dynamic_job_has_its_own_retention_and_a_graph_goes_with_its_last_run(
    office, either_database, retain, tmp_path
):
    echo = step(lambda text: text, name="echo")
    office.write("policies/retention.toml", 'retention.keep = "1d"')
    schedules.put("kept", command="echo news", keep="forever")
    office.run("kept")
    flow("bound", echo.s("a") | echo.si(PRIVATE)).delay().get()
    retain("2d", current_snapshot(office.workspace))
    assert [x["name"] for x in office.ledger.history.runs()] == ["kept"]
    assert traces(office.ledger, tmp_path) == []


def test_an_open_run_is_refused_and_a_forgotten_id_stays_taken(office, retain):
    calls = []
    echo = step(lambda text: calls.append(text), name="echo")
    waiting = office.kit.run(flow("asks", approval("Go?")), PRIVATE)
    echo.apply_async([PRIVATE], task_id="order-1").get()

    outcome = forget(office.kit, office.ledger.history.records([waiting.id, "order-1"]))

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
    count = len(forget(desk.kit, desk.ledger.history.runs("work")).done)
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
