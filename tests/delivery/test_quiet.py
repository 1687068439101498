from datetime import datetime

import pytest

from duly.delivery import progress
from duly.delivery.quiet import Quiet
from duly.jobs import overview, scheduling


def say(post, *texts):
    started = []
    for text in texts:
        post.job(text)
        started.append(post.start())
    return started


def test_the_work_runs_at_night_and_its_message_waits_for_the_morning(post, chat):
    post.write(
        "policies/zone.toml", 'tz = "Europe/Berlin"\nquiet = { from = "22:00", to = "08:30" }'
    )
    post.job(more="cron = '0 3 * * *'")
    post.tick("2027-03-02T03:00+01:00")
    run = post.after("5h29m59s", "job")
    assert (post.worked, run.delivery.state, chat.texts) == (1, "held", [])
    assert run.delivery.channels[0].due_at == datetime.fromisoformat("2027-03-02T08:30+01:00")
    assert (post.after(1, run).state, chat.texts) == ("succeeded", ["Hello"])


def test_held_messages_keep_their_order_through_a_retry_and_a_cancellation(post, chat):
    post.at("2027-03-01T23:00Z")
    first, *_ = say(post, "cancelled", "one", "two", "three")
    post.kit.ledger.runs.cancel(first.id, "not wanted")
    chat.script += [503]
    post.kit.advance("9h")
    say(post, "four")
    assert post.after(2, first).delivery.state == "cancelled"
    assert chat.texts == ["one", "two", "three", "four"]


def test_messages_arrive_in_order_after_a_long_outage(post, chat):
    chat.answer = lambda request: 503
    for text in "123":
        say(post, text)
        post.kit.advance("17m")
    chat.answer = lambda request: 200
    say(post, "4")
    post.kit.advance("10m")
    assert chat.texts == list("1234")


def test_the_line_of_a_dead_channel_does_not_grow_for_ever(post, chat):
    chat.answer = lambda request: 503
    post.policies(f"channels.down = {{ url = '{chat.apprise_url}', retry_for = '1m' }}")
    post.job(deliver="down")
    started = [post.start() for _ in range(4)]
    post.kit.advance(70)
    assert [post.after(0, run).state for run in started] == ["failed"] * 4


def test_a_message_that_keeps_failing_alerts_once_and_cancelling_it_frees_the_line(post, owner):
    owner.answer = lambda request: 503 if request.json["message"] == "bad" else 200
    post.job("bad", deliver="me")
    bad = post.start()
    post.job("good", deliver="me")
    post.start()
    for _ in range(4):
        post.kit.advance("20m")
        post.alert()
    (alert,) = owner.texts
    assert f"duly cancel {bad.id}" in alert
    assert len(post.inbox) == 1
    post.kit.ledger.runs.cancel(bad.id, "not wanted")
    post.kit.advance("5m")
    assert (owner.texts[1:], post.inbox) == (["good"], [])


def test_retries_pause_for_the_night_and_still_run_out(post, chat):
    chat.answer = lambda request: 503
    post.at("2027-03-01T22:30Z")
    post.policies(f"channels.down = {{ url = '{chat.apprise_url}', retry_for = '10h' }}")
    post.job(deliver="down")
    run = post.after("1h", post.start())
    tries = len(chat.requests)
    assert (post.after("8h", run).delivery.state, len(chat.requests)) == ("held", tries)
    assert post.after("1h", run).delivery.state == "failed"


def test_awake_releases_messages_and_suspends_quiet_hours_for_a_while(post, chat):
    post.at("2027-03-01T23:30Z")
    say(post, "one", "two")
    assert progress.awake(post.ledger, 3600).released == 2
    post.kit.advance("59m")
    say(post, "three")
    post.kit.advance("1m")
    assert say(post, "four")[0].delivery.state == "held"
    assert chat.texts == ["one", "two", "three"]


def test_an_urgent_job_passes_the_held_messages(post, chat):
    post.at("2027-03-01T02:00Z")
    say(post, "later")
    post.job("now", more="urgent = true")
    post.start()
    assert chat.texts == ["now"]


def test_quiet_hours_can_be_turned_off(post, chat):
    post.at("2027-03-01T02:00Z")
    post.policies("quiet = false")
    assert say(post, "now")[0].delivery.state == "delivered"


@pytest.mark.parametrize(
    ("hours", "now", "ends"),
    [
        ("23:00 08:00", "2027-03-27T22:59+01:00", None),
        ("23:00 08:00", "2027-03-27T23:00+01:00", "2027-03-28T08:00+02:00"),
        ("23:00 08:00", "2027-10-30T23:00+02:00", "2027-10-31T08:00+01:00"),
        ("23:00 08:00", "2027-10-31T08:00+01:00", None),
        ("23:00 02:30", "2027-10-31T02:10+01:00", "2027-10-31T02:30+01:00"),
        ("23:00 02:30", "2027-03-28T01:00+01:00", "2027-03-28T03:30+02:00"),
        ("13:00 14:00", "2027-06-01T13:30+02:00", "2027-06-01T14:00+02:00"),
        ("20:00 24:00", "2027-06-01T21:00+02:00", "2027-06-02T00:00+02:00"),
    ],
)
def test_quiet_ends_by_the_wall_clock(hours, now, ends):
    quiet = Quiet.parse(dict(zip(("from", "to"), hours.split(), strict=True)))
    found = quiet.ends(datetime.fromisoformat(now).timestamp(), "Europe/Paris")
    assert (found and found.isoformat(timespec="minutes")) == ends


@pytest.mark.parametrize(
    ("job", "note"),
    [
        ({"cron": "0 6 * * *"}, "its messages are held until 08:00 (UTC)"),
        ({"every": "5s"}, "its messages are held from 23:00 until 08:00 (UTC)"),
        ({"cron": "0 9 * * *"}, None),
        ({"cron": "0 6 * * *", "urgent": True}, None),
    ],
)
def test_add_and_list_say_when_messages_will_be_held(post, job, note):
    table = job | {"command": "date", "deliver": "team"}
    assert scheduling.add(post, "job", table, "jobs.toml", move=False).held == note
    assert overview.overview(post, "job")[0].notes == [note] * bool(note)


@pytest.mark.parametrize(
    ("answers", "arrives"),
    [
        ([], ["job:\none\n\njob:\ntwo\n\njob:\nthree", "four"]),
        ([503, 503], ["job:\none\n\njob:\ntwo\n\njob:\nthree", "four"]),
        ([400], ["job:\ntwo\n\njob:\nthree", "four"]),  # the first has failed for good
    ],
)
def test_a_digest_joins_the_nights_messages_and_sends_each_once(post, chat, answers, arrives):
    post.write(
        "policies/channels.toml", f"channels.team = {{ url = '{chat.apprise_url}', digest = true }}"
    )
    post.at("2027-03-01T23:00Z")
    _, cancelled, _, last = say(post, "one", "cancelled", "two", "three")
    post.ledger.runs.cancel(cancelled.id, "not wanted")
    chat.script += answers
    post.kit.advance("9h")
    say(post, "four")
    assert (post.after("10m", last).delivery.state, chat.texts) == ("delivered", arrives)
