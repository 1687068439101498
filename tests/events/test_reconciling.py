"""The clock as the safety net, the cutover, and `duly advise`."""

import json
from datetime import timedelta

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from duly import flow, step
from duly.hooks import advice, cutover
from duly.jobs import scheduling
from duly.operations import inbox

JOB = '[work]\non = "builds"\ncommand = "cat"\n'
NET = JOB + '[net]\nreconcile = "builds"\ncommand = "cat listing"\n'
POLL = (
    JOB
    + '[poll]\nevery = "1m"\npolls = "builds"\nhydrate = "cat listing"\ncommand = "cat; test ! -e broken"'
)


def listing(desk, *ids):
    desk.write("listing", json.dumps([{"id": n} for n in ids]))


def test_acting_starts_only_what_has_no_outcome_and_a_late_hook_repeats_nothing(desk):
    desk.open("filter = { ok = false }", NET + 'missing = "act"')
    desk.post({"id": 1, "ok": False})
    desk.post({"id": 2, "ok": True})  # filtered: an earlier word on the same build
    desk.write("listing", "\n".join(json.dumps({"id": n, "ok": n == 4}) for n in (1, 2, 3, 3, 4)))
    assert desk.run("net").output.endswith("started: 2, 3.")
    assert desk.post({"id": 3, "ok": False, "more": 1}).headers["idempotent-replayed"]
    assert desk.run("net").state == "skipped"
    assert [x["id"] for x in desk.inputs()] == [1, 2, 3]


def test_by_default_it_tells_a_person_once_and_the_hook_may_still_bring_the_event(desk):
    desk.open(jobs=NET)
    desk.post({"id": 1})
    desk.write("listing", "1\r\n2\r\n\r\n")
    assert [desk.run("net").state for _ in range(2)] == ["succeeded", "skipped"]
    (item,) = inbox.items(desk.ledger)
    assert ("not started: 2." in item.question, len(desk.runs())) == (True, 1)
    desk.post({"id": 2})
    assert len(desk.runs()) == 2


def test_a_review_starts_an_event_if_it_is_approved_and_has_not_come_meanwhile(desk):
    desk.open(jobs=NET + 'missing = "review"')
    listing(desk, 1, 2, 3)
    desk.run("net")
    desk.run("net")
    desk.post({"id": 3})
    desk.kit.advance(1)
    items = inbox.items(desk.ledger)
    for item in items:
        inbox.decide(desk, item, approved=item.draft["id"] != 2)
    assert (len(items), desk.inputs()) == (3, [{"id": 3}, {"id": 1}])


def test_a_bad_item_holds_up_no_other_and_a_listing_that_is_no_listing_fails(desk):
    desk.open(jobs=NET + 'missing = "act"')
    desk.write("listing", '[{"name": "no id"}, {"id": 2}]')
    desk.run("net")
    assert "Item 1: The event has no id" in inbox.items(desk.ledger)[0].question
    for text in ("502 Bad Gateway", "<html>", '{"id": 3}\n{"id"\n[9 more characters left out]'):
        desk.write("listing", text)
        assert "of the listing" in desk.run("net").error
    assert desk.inputs() == [{"id": 2}]


def test_a_poll_that_fails_gives_its_events_back_and_a_sample_takes_none(desk):
    desk.open(jobs=POLL)
    listing(desk, 1)
    sample = desk.registry.prepare_run("poll")
    sample.sample = 1
    desk.kit.show(desk.ledger.runs.submit(sample))
    desk.write("broken", "")
    assert desk.run("poll").state == "failed"
    (desk.root / "broken").unlink()
    assert [desk.run("poll").output for _ in range(2)] == ['[{"id":1}]', None]


def test_in_shadow_no_command_runs_and_a_comparison_names_what_either_path_lacks(desk):
    desk.open("shadow = true\nfilter = { id = [1, 2, 3, 4] }", POLL)
    desk.post({"id": "starting"}, "4")  # filtered, long before the event of that id
    for n in (1, 2):
        assert desk.post({"id": n}).json()["admission"] == "shadow"
    desk.kit.advance(30)
    listing(desk, 1, 3)
    desk.run("poll")
    desk.kit.advance(1)
    desk.post({"id": 4})
    assert desk.runs() == []
    assert cutover.compare(desk, "builds", 3600) == cutover.Comparison(
        "builds", 1, ["2"], ["3"], ["4"], pytest.approx(30, abs=0.01), agree=False
    )
    assert cutover.cutover(desk, "builds").started == ["4"]
    assert cutover.cutover(desk, "builds").started == []
    assert (desk.inputs(), desk.ledger.jobs.paused()) == ([{"id": 4}], {"poll"})


def test_a_cutover_starts_the_events_that_a_failed_poll_gave_back(desk):
    desk.open("shadow = true", POLL)
    listing(desk, 1)
    desk.run("poll")
    desk.kit.advance(1)
    desk.post({"id": 2})
    listing(desk, 1, 2, 3)
    desk.write("broken", "")
    assert desk.run("poll").state == "failed"
    assert cutover.cutover(desk, "builds").started == ["2", "3"]


@pytest.mark.parametrize(
    ("options", "work", "expected"),
    [
        ('every = "15m"', lambda n: "news", ("keep", 0, 450)),
        ('every = "15m"', lambda n: None, ("keep", 1, 450)),
        ('every = "15m"', lambda n: "NO_REPLY" if n % 4 else "news", ("event", 0.75, 450)),
        ('every = "1d"\nwhen = "false"', lambda n: "news", ("slow", 1, 43_200)),
        ('cron = "0 0,6 * * *"', lambda n: "news", ("keep", 0, 27_000)),
    ],
)
def test_advice_follows_from_history(desk, options, work, expected):
    flow("look", step(work, name="glance").s())
    desk.write("beat/jobs.toml", f'[watch]\nflow = "look"\ninput = {{ n = 0 }}\n{options}')
    for n in range(12):
        desk.run("watch", {"n": n})
    (found,) = advice.advise(desk)
    assert (found.advice, found.empty_share, found.delay_seconds) == expected


def test_advice_gates_empty_runs_that_take_long_and_batches_a_job_that_times_out(desk):
    @step
    def look(n: int) -> str:
        desk.kit.now += timedelta(minutes=1)
        if n < 0:
            raise SoftTimeLimitExceeded
        return "" if n else "news"

    flow("look", look.s())
    job = 'flow = "look"\ninput = { n = 0 }\nevery = "1h"\n'
    desk.write("beat/jobs.toml", f"[idle]\n{job}[long]\n{job}")
    for name, n in [*(("idle", n) for n in range(10)), *[("long", -1)] * 3]:
        desk.kit.show(scheduling.start(desk, name, {"n": n}))
    idle, long = advice.advise(desk)
    assert (idle.advice, idle.empty_seconds, long.advice, long.timeouts) == (
        "gate",
        540,
        "batch",
        3,
    )


def test_a_bare_id_in_a_listing_does_not_replace_the_payload_that_the_hook_brought(desk):
    desk.open('shadow = true\ntype = "kind"', POLL)
    desk.post(payload := {"id": 1, "kind": "failed"})
    desk.write("listing", "1")
    assert desk.run("poll").state == "succeeded"
    assert (desk.event("1").payload, desk.event("1").type) == (payload, "failed")
