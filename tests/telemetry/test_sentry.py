import pytest

from duly import each, flow, sleep, step
from duly.ai.errors import ModelRefused
from duly.config.schedules import Schedule
from duly.jobs.registry import JobRegistry
from duly.telemetry import monitors
from duly.telemetry.relay import NotSent


@pytest.fixture
def post(post, receiver, monkeypatch):
    monkeypatch.setenv("SENTRY_DSN", receiver.dsn)
    post.watch()
    return post


@pytest.fixture
def flaky():
    @step(name="flaky", autoretry_for=(OSError,), max_retries=2)
    def flaky(path: str = "") -> None:
        raise OSError("the disk has gone")

    return flaky


def test_a_failure_is_one_event_after_all_its_retries_and_its_jobs_tries(post, receiver, flaky):
    flow("copy", flaky.s())
    post.publish('[backup]\nflow = "copy"\ncron = "0 5 * * *"\non_failure = "retry"')
    post.tick("05:00")
    post.send()
    assert receiver.events == []
    post.kit.advance("2h")
    post.send(), post.send()
    [event], run = receiver.events, post.kit.show("backup")
    assert event["tags"] == {"job": "backup", "run": run.id, "step": "flaky"}
    assert event["contexts"]["duly"]["attempts"] == run.steps[0].attempts > 3
    [error] = event["exception"]["values"]
    assert (error["type"], error["value"]) == ("OSError", "the disk has gone")
    assert error["stacktrace"]["frames"][-1]["function"] == "flaky"


def test_a_failed_child_and_a_kept_item_are_each_told_once(post, receiver, flaky):
    post.kit.run(flow("parent", flow("child", flaky.s()).s()))
    post.kit.run(flow("all", each(flaky.s(), errors="keep")), ["a", "b"])
    post.send()
    assert [event["tags"]["job"] for event in receiver.events] == ["child", "all", "all"]
    assert len({event["event_id"] for event in receiver.events}) == 3


def test_no_argument_local_source_line_or_secret_is_sent(post, receiver, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "unseen-secret")

    @step
    def leaky(given: str) -> None:
        local = "unseen-local"
        raise ValueError("unseen-" + "secret" if local else given)

    @step
    def text() -> object:
        return "unseen-argument"

    @step
    def number(given: int) -> None: ...

    @step(bind=True, max_retries=0)
    def stubborn(self, given: str) -> None:
        raise self.retry()

    post.kit.run(leaky, "unseen-argument")
    assert "unseen-argument" in post.kit.run(stubborn, "unseen-argument").error
    assert "unseen-argument" in post.kit.run(flow("misfit", text.s() | number.s())).error
    post.send()
    assert len(receiver.events) == 3 and b"unseen" not in receiver.raw
    assert receiver.events[0]["exception"]["values"][0]["value"] == "[SHOP_TOKEN]"


def test_the_message_of_an_error_that_a_plug_in_calls_private_is_not_sent(post, receiver):
    @step
    def refused() -> None:
        raise ModelRefused("unseen-prompt")

    assert "unseen-prompt" in post.kit.run(refused).error
    post.send()
    assert len(receiver.events) == 1 and b"unseen" not in receiver.raw


def test_a_report_that_cannot_be_made_holds_up_no_other(post, receiver, flaky, caplog):
    runs = [post.kit.run(flaky).id for _ in range(3)]
    post.ledger.connection.call(
        "XADD", "duly:feed:sentry", "*", "event", '{"at": 1e13, "step": "x"}'
    )
    runs.append(post.kit.run(flaky).id)
    post.send()
    assert {event["tags"]["run"] for event in receiver.events} == set(runs)
    assert "Gave up a report" in caplog.text


def test_a_check_in_spans_the_whole_run_in_the_jobs_zone(post, receiver):
    @step
    def work(*_) -> None: ...

    flow("slow", work.s() | sleep("20m") | work.s())
    post.publish('[brief]\nflow = "slow"\ncron = "0 6 * * *"\ntz = "Europe/Paris"')
    post.tick("05:00")
    post.send()
    assert [x["status"] for x in receiver.check_ins] == ["in_progress"]
    post.kit.advance("1h")
    post.send()
    opened, closed = receiver.check_ins
    assert (closed["status"], closed["duration"]) == ("ok", 1200)
    assert opened["check_in_id"] == closed["check_in_id"] and closed["monitor_slug"] == "brief"
    assert opened["monitor_config"]["schedule"] == {"type": "crontab", "value": "0 6 * * *"}
    assert opened["monitor_config"]["timezone"] == "Europe/Paris"


def test_only_the_latest_slot_checks_in_and_finding_no_work_is_no_error(post, receiver):
    post.publish("""
        idle = { every = "1h", when = "exit 1", command = "true" }
        broken = { every = "1h", command = "exit 3", catch_up = "all" }
    """)
    post.tick("07:00")
    new_run = JobRegistry.read(post.kit.engine).prepare_run("idle")
    post.ledger.runs.submit(new_run, None)
    post.kit.advance(0)
    post.send()
    assert sorted((x["monitor_slug"], x["status"]) for x in receiver.check_ins) == [
        ("broken", "error"),
        ("broken", "in_progress"),
        ("idle", "in_progress"),
        ("idle", "ok"),
    ]


def test_an_outage_at_sentry_loses_no_failure_and_sends_no_stale_start(post, receiver):
    receiver.status = 503
    post.publish('job = { every = "1h", command = "exit 3" }')
    post.tick("05:00")
    with pytest.raises(NotSent):
        post.send()
    receiver.status = 200
    post.kit.advance("30m")
    post.send()
    assert len(receiver.events) == 1 and [x["status"] for x in receiver.check_ins] == ["error"]


def test_check_ins_can_be_turned_off(post, receiver):
    post.write("policies/sentry.toml", "sentry.crons = false")
    post.watch()
    post.publish('job = { every = "1h", command = "exit 3" }')
    post.tick("05:00")
    post.send()
    assert (len(receiver.events), receiver.check_ins) == (1, [])


@pytest.mark.parametrize(
    ("options", "schedule", "margin"),
    [
        ({"cron": "@daily", "offset": 600}, "0 0 * * *", 15),
        ({"cron": "30 0 9 * * fri-sun"}, "0 9 * * fri-7", 6),
        ({"every": "2h"}, 120, 5),
        ({"every": "90s"}, None, None),
        ({"cron": "*/10 * * * * *"}, None, None),
        ({"at": "2027-03-01T09:00"}, None, None),
    ],
)
def test_a_schedule_is_put_in_sentrys_minutes_or_has_no_monitor(options, schedule, margin):
    config = monitors.config(Schedule.parse(options), 300)
    assert (config and config["schedule"]["value"]) == schedule
    assert (config and config["checkin_margin"]) == margin


def test_different_jobs_never_share_a_monitor():
    names = ["a-b", "a.b", "A-b", "2027", "x" * 60, "x" * 61, "日報"]
    slugs = set(map(monitors.slug, names))
    assert len(slugs) == len(names) and max(map(len, slugs)) == 50 and "2027" not in slugs
