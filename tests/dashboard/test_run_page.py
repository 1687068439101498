"""A run's page: where its time went, and how a large one stays small."""

import re
from datetime import timedelta

import pytest
from celery import group

from duly import approval, branch, current_run, each, flow, sleep, step, wait_for
from duly.config.settings import Retention
from duly.history import Cursor
from duly.ledger.retention import RetentionService
from duly.operations import inspection, runs, waterfall
from duly.web.dashboard.diagram import Diagram
from support.receivers import Receiver


def seconds(dashboard, run):
    """Return each step's spans, as kinds and lengths."""
    record = runs.find(dashboard.ledger, run)
    rows = inspection.inspect(dashboard.ledger, record, {}).rows
    return [
        [(span.kind, (span.end - span.start) / 1000) for span in spans]
        for spans in waterfall.spans(dashboard.ledger, record, rows)
    ]


@pytest.fixture
def work(dashboard):
    def work(seconds):
        dashboard.kit.now += timedelta(seconds=seconds)

    return work


def test_the_waterfall_tells_queueing_work_backoff_and_waiting_apart(dashboard, work):
    @step(autoretry_for=(ConnectionError,), retry_backoff=10, retry_jitter=False)
    def flaky() -> None:
        work(2)
        if current_run().attempt == 1:
            raise ConnectionError

    run = flow("timed", flaky.s() | sleep(60) | approval("Go?")).delay().id
    work(5)
    assert seconds(dashboard, run)[0] == [("queued", 5)]
    dashboard.kit.advance(6)
    assert seconds(dashboard, run)[0] == [("queued", 5), ("failed", 2), ("backoff", 4)]
    dashboard.kit.settle()
    work(7)
    assert seconds(dashboard, run) == [
        [("queued", 5), ("failed", 2), ("backoff", 10), ("work", 2)],
        [("waiting", 60)],
        [("waiting", 7)],
    ]


def test_the_time_until_a_person_retries_is_not_backoff(dashboard, work):
    @step
    def once_broken() -> None:
        work(1)
        assert current_run().attempt > 1

    run = dashboard.kit.run(flow("mended", once_broken.s()))
    work(3600)
    dashboard.kit.retry(run)
    assert seconds(dashboard, run.id) == [[("failed", 1), ("waiting", 3600), ("work", 1)]]


def test_a_run_can_be_run_again_from_a_step(dashboard):
    ran = []

    @step
    def first() -> None:
        ran.append("first")

    @step
    def second(_: None) -> None:
        ran.append("second")

    url = f"/runs/{dashboard.kit.run(flow('twice', first.s() | second.s())).id}"
    dashboard.post(url, do="retry", **{"from": dashboard.field(f"{url}?step=1", "from")})
    dashboard.kit.settle()
    assert ran == ["first", "second", "second"]
    assert "ended already" in dashboard.post(url, 409, do="cancel")


def test_the_graph_stacks_branches_and_keeps_an_each_in_one_box(dashboard):
    @step
    def same(value: list | int) -> list | int:
        return value

    inner = group(same.s(), same.s()) | same.s()
    run = dashboard.kit.run(
        flow("shapes", each(same.s()) | group(inner, same.s()) | same.s()), [1, 2]
    )
    diagram = Diagram(runs.show(dashboard.ledger, run.id)[1])
    columns = sorted({box.x for box in diagram.boxes})
    places = [(columns.index(box.x), box.y) for box in diagram.boxes]
    assert places == [(0, 81), (1, 27), (1, 81), (2, 54), (1, 135), (3, 81)]
    assert len(diagram.edges) == 7


def test_a_large_each_is_folded_and_its_items_are_paged(dashboard):
    @step
    def check(number: int) -> int:
        assert number % 100 != 7, f"item {number} is wrong"
        return number

    run = dashboard.kit.run(flow("wide", each(check.s(), errors="keep")), list(range(300)))
    url = f"/runs/{run.id}"

    def items(url):
        return [int(x) for x in re.findall(r'id="row-1\.(\d+)"', dashboard.html(url))]

    assert items(url) == [7, 107, 207] and "300 of 300, 3 failed" in dashboard.text(url)
    assert items(dashboard.follow(dashboard.follow(url, "List items"), "Next")) == list(
        range(25, 50)
    )
    assert items(troubled := dashboard.follow(url, "Only failed")) == [7, 107, 207]
    assert "item 107 is wrong" in dashboard.text(f"{troubled}&step=1.107")
    assert "280 more" in dashboard.text(url)
    assert dashboard.client.get(f"{url}?download=output").json() == run.output


def test_a_long_loop_and_a_long_log_are_paged(dashboard):
    @step
    def turn(number: int):
        print(f"turn {number}")
        return turn.si(number + 1) if number < 219 else number

    url = f"/runs/{dashboard.kit.run(flow('loops', turn.s()), 0).id}"
    assert dashboard.html(url).count('id="row-') == 150
    assert dashboard.html(dashboard.follow(url, "Later steps")).count('id="row-') == 70
    assert "turn 19 " not in dashboard.text(url) and "turn 219" in dashboard.text(url)
    assert "turn 19 " in dashboard.text(dashboard.follow(url, "Earlier<"))


@pytest.mark.parametrize("key", ["a/../b?c#d", "..", "100% é"])
def test_any_id_has_a_page(dashboard, key):
    flow("named", sleep(1))
    dashboard.run("named", key=key)
    assert key in dashboard.text(dashboard.follow("/runs", "named"))


def test_delivery_has_its_own_status(dashboard):
    with Receiver() as receiver:
        dashboard.write("policies/channels.toml", f'[channels.team]\nwebhook = "{receiver.url}"')
        dashboard.jobs('[hello]\ncommand = "echo hello"\ndeliver = "team"')
        run = dashboard.run("hello")
    assert "Delivery Channel State Note team delivered" in dashboard.text(f"/runs/{run.id}")


@pytest.mark.parametrize("few", [6, 5000])
def test_pages_of_runs_hold_each_match_once_though_their_times_tie(dashboard, monkeypatch, few):
    @step
    def sometimes(number: int) -> None:
        assert number % 3

    for name, value in {"_CHUNK": 4, "_MOST_RECORDS": few}.items():
        monkeypatch.setattr(f"duly.ledger.history.{name}", value)
    flows = [flow(name, sometimes.s()) for name in ("even", "odd")]
    made = [dashboard.kit.run(flows[n % 2], n) for n in range(40)]  # the clock stands still
    for name in (None, "odd"):
        for state in (None, "failed", "succeeded", "waiting"):
            found, at = [], Cursor()
            while at:
                ids, at = runs.page(dashboard.ledger, runs.Filter(name, state), at, 3)
                found += ids
            wanted = [x.id for x in made if name in (None, x.name) and state in (None, x.state)]
            assert sorted(found) == sorted(wanted)


def test_an_archived_run_keeps_its_page_and_its_place_in_lists(dashboard, tmp_path):
    @step
    def echo(text: str) -> str:
        print("echoed")
        return text

    flow("echoes", each(echo.s()))
    dashboard.jobs('[old]\nflow = "echoes"')
    url = f"/runs/{dashboard.run('old', ['long ' * 1000, 'short']).id}"
    dashboard.kit.advance(1)
    for _ in range(55):
        dashboard.run("echoes", ["more"])
    dashboard.kit.advance("8d")
    before, dashboard.ledger.location.root = dashboard.text(url), tmp_path
    service = RetentionService(dashboard.ledger)
    service.save()
    service.maintain(Retention())
    assert not dashboard.ledger.history.counts()["runs"]
    assert dashboard.text(url).replace(" archived", "", 1) == before != dashboard.text(url)
    assert dashboard.follow(dashboard.follow("/runs", "Older"), "old") == url
    assert f'<a class="mark succeeded" href="{url}"' in dashboard.html("/")


@pytest.mark.parametrize("ending", ["queued", "waiting", "cancelled", "failed", "retried"])
def test_every_step_of_every_kind_has_a_page(dashboard, ending):
    @step
    def same(value):
        return value

    @step(undo=same.s(), lock="one")
    def book(value):
        return same.si(value) | same.s()

    @step
    def last(value):
        assert current_run().attempt > 1

    child = flow("inner", same.s())
    choice = branch(same.s(), {"a": child.s()}, same.s())
    canvas = book.s() | choice | group(same.si([]) | each(same.s()), wait_for("go")) | last.s()
    run = flow("kinds", canvas.on_error(same.si(0))).delay("a").id
    if ending != "queued":
        dashboard.kit.settle()
    if ending == "cancelled":
        dashboard.kit.cancel(run)
    if ending in ("failed", "retried"):
        dashboard.kit.emit("go")
        dashboard.kit.settle()
    if ending == "retried":
        dashboard.kit.retry(run)
    view, rows = runs.show(dashboard.ledger, run)
    assert ending in (view.state, "retried")
    for row in rows:
        panel = dashboard.html(f"/runs/{run}?step={row.address}").partition('id="step"')[2]
        assert f"</i>{row.state}</span>" in panel and f'id="of-{row.address}"' in panel
    assert all(length >= 0 for spans in seconds(dashboard, run) for _, length in spans)
