"""What jobs, events, reports and deliveries keep beside a run, once that has been archived."""

import re
from datetime import timedelta

import pytest

from duly.budgets import costs
from duly.errors import NotFound
from duly.hooks import events
from duly.jobs import reports
from duly.operations import inbox

# Each is one key, or one for each job, step or executor: none grows with the number of runs.
BOUNDED = re.compile(
    r"duly:(meta|leases|limits|counters|jobs|definitions|hooks|feed:journal|inbox|notices|alerts|health(:.*)?"
    r"|(executor|serves):test#0)|redbeat:(:schedule|hourly)"
)
JOBS = """
[work]
on = "builds"
command = "cat"
lock = "one"
deliver = "team"

[next]
after = "work"
command = "exit 1"

[hourly]
cron = "0 * * * *"
command = "echo news"
deliver = "team"
"""


def test_after_retention_only_bounded_keys_last_and_events_are_still_known(desk, retain):
    desk.write("policies/channels.toml", '[channels.team]\ncommand = "cat >> sent"')
    desk.open(jobs=JOBS)
    desk.publish()
    for number in range(3):
        desk.post({"n": number, "text": "x" * 3000}, id=f"e{number}")
    desk.tick((desk.kit.now + timedelta(hours=3)).isoformat())
    first = desk.runs()[0]
    report, sent = reports.of(desk.ledger, first.id), (desk.root / "sent").read_text()
    waiting = inbox.items(desk.ledger)

    assert retain() == 0

    connection = desk.ledger.connection
    lasting = [
        key.decode() for key in connection.call("KEYS", "*") if connection.call("PTTL", key) == -1
    ]
    (graph,) = [key for key in lasting if not BOUNDED.fullmatch(key)]
    assert connection.call("HGET", graph, "users") == b"1"  # the published job
    desk.post({"n": 0, "text": "x" * 3000}, id="e0")
    assert [run.archived for run in desk.runs()] == [True] * 3
    assert (desk.runs()[0].delivery, first.delivery.state) == (first.delivery, "delivered")
    assert desk.event("e0").runs[0].state == "succeeded"
    assert reports.of(desk.ledger, first.id) == report
    assert inbox.items(desk.ledger) == waiting
    assert (desk.root / "sent").read_text() == sent


def test_costs_are_the_same_once_their_runs_are_archived(home, retain):
    home.settings('[tiers.data]\nmodel = "local/tiny"')
    home.jobs('[paid]\nprompt = "hello"\nwhen = "test -e work"')
    assert home.run("paid").state == "skipped"
    (home.root / "work").touch()
    run = home.run("paid")
    before, charges = costs.costs(home.deployment), home.ledger.spend.charges(run.id)

    assert retain("1s", after="0s") == 0

    assert costs.costs(home.deployment) == before
    assert (before.skipped, len(charges)) == (1, 1)
    assert home.kit.show(run).cost_usd == before.cost_usd > 0
    assert home.ledger.spend.charges(run.id) == charges


def test_only_the_output_of_an_archived_run_that_succeeded_counts_as_given(office, retain):
    office.publish("[post]\ncommand = 'echo news'\nverify = [{ unique = true }, 'test -e good']")
    assert office.run("post").state == "failed"
    retain()
    (office.root / "good").touch()
    assert office.run("post").state == "succeeded"
    retain()
    assert office.run("post").state == "failed"


@pytest.mark.parametrize("burst", ["", "batch = 2", 'debounce = "1s"', "paused = true"])
def test_a_large_payload_leaves_redis_with_its_run_and_can_still_be_replayed(desk, retain, burst):
    job = f'on = "builds"\ncommand = "wc -c"\n{burst}\n'
    desk.open(jobs=f"[work]\n{job}[too]\n{job}")
    payloads = [{"id": n, "text": "é" * 100_000} for n in range(2)]
    for payload in payloads:
        desk.post(payload), desk.post(payload), desk.post(payload | {"other": 1}, status=409)

    assert retain() == 0

    connection = desk.ledger.connection
    assert (
        sum(connection.call("MEMORY", "USAGE", key) for key in connection.call("KEYS", "*"))
        < 100_000
    )
    assert [desk.event(id).payload for id in "01"] == payloads
    if "paused" in burst:
        desk.open(jobs=f"[work]\n{job}[too]\n{job}".replace(burst, ""))
    events.replay(desk, "builds", "0")
    desk.kit.advance(60)
    for job in ("work", "too"):
        assert desk.inputs(job)[-1] == (payloads[:1] if "batch" in burst else payloads[0])


def test_an_event_whose_payload_is_past_its_retention_is_still_shown(desk, retain):
    desk.open()
    desk.post({"id": 1, "text": "x" * 3000})
    retain()
    desk.ledger.store.database().query("DELETE FROM runs")
    assert (desk.event("1").admission, desk.event("1").payload) == ("admitted", None)
    with pytest.raises(NotFound, match="past its retention"):
        events.replay(desk, "builds", "1")
