"""The judgement of jobs, in the cases that the month of faults does not reach."""

import json

import click
import pytest

from duly import current_run, flow, record_spend, sleep, step
from duly.delivery import alerts
from duly.jobs import health, listing, overview, scheduling
from duly.jobs.watchdog import report_all
from duly.ledger import keys
from duly.operations import inbox, runs

HOURLY = "[job]\ncron = '@hourly'\n"


def look(post, time, *, work=True):
    """Let a scheduler look at this time of 1 March, and return what is wrong with each job."""
    if work:
        post.kit.advance(max(0, _at(post, time) - post.kit.now.timestamp()))
    post.tick(f"2027-03-01T{time}Z", work)
    report_all(post.ledger, 3600)
    post.alert() if work else alerts.dispatch(post.engine)
    return {name: f"{x.state}: {x}" for name, x in health.troubles(post.ledger).items()}


def _at(post, time):
    hour, minute = map(int, time.split(":"))
    return post.kit.now.replace(hour=hour, minute=minute, second=0).timestamp()


def test_a_long_run_has_until_its_next_slot_and_a_job_that_is_always_slow_is_told_once(post, owner):
    flow("slow", sleep("150m"))
    post.publish(HOURLY + "flow = 'slow'")
    assert [look(post, x) for x in ("13:00", "13:30", "14:00", "14:04")] == [{}] * 4
    assert "sleeping" in look(post, "14:05")["job"]
    for hour in range(15, 23):
        look(post, f"{hour}:00"), look(post, f"{hour}:10")
    assert [text[:18] for text in owner.texts] == ["job: it is overdue", "job: it works agai"]


def test_an_outage_does_not_make_a_slow_job_news_again(post, owner):
    flow("slow", sleep("150m"))
    post.publish(HOURLY + "flow = 'slow'")
    for time in ("13:00", "14:00", "14:05", "15:00", "15:31", "16:00"):
        look(post, time)
    post.at("2027-03-01T18:10Z")
    report_all(post.ledger, 3600)
    for time in ("18:11", "18:31", "19:00"):
        look(post, time)
    assert "no worker" in owner.texts[2]
    assert [look(post, x) for x in ("20:00", "20:10", "21:00", "21:10")] == [{}] * 4


def test_of_runs_side_by_side_the_earliest_is_named_and_its_whole_length_counts(post, owner):
    flow("slow", step(lambda: 1, name="begin").s() | sleep("150m"))
    post.publish(HOURLY + "flow = 'slow'\noverlap = 'allow'")
    look(post, "13:00"), look(post, "14:00")
    assert "duly cancel job@2027-03-01T13:00:00Z" in look(post, "14:05")["job"]
    look(post, "15:00"), look(post, "15:31")
    scheduling.pause(post, ["job"])
    look(post, "16:30"), look(post, "17:30")
    scheduling.resume(post, [post.registry.get("job")])
    assert [look(post, x) for x in ("18:00", "19:00", "20:00", "20:10")] == [{}] * 4


def test_a_name_stands_for_the_run_that_later_slots_were_skipped_for(post):
    flow("slow", sleep("150m"))
    post.publish(HOURLY + "flow = 'slow'")
    look(post, "13:00"), look(post, "14:00")
    assert runs.cancel(post.ledger, runs.find(post.ledger, "job"), None)
    assert runs.find(post.ledger, "job")["id"] == "job@2027-03-01T14:00:00Z"


@pytest.mark.parametrize("file", ["jobs", "other"])
def test_a_file_of_jobs_that_is_saved_empty_is_told_once_and_so_is_their_return(post, owner, file):
    jobs = HOURLY + "command = 'true'\n[other]\ncommand = 'date'"
    for text in (jobs, "", "\n"):
        post.publish(text), post.alert()
    post.write(f"beat/{file}.toml", jobs)
    post.publish(), post.alert()
    emptied, back = owner.texts
    assert emptied.startswith("beat/jobs.toml: it is empty now, so its 2 jobs no longer run")
    assert (back, post.inbox) == ("beat/jobs.toml: its jobs are back", [])


def test_a_step_that_is_retried_once_late_in_a_long_run_is_no_trouble(post, owner):
    tries = []

    @step(autoretry_for=(OSError,), default_retry_delay=120)
    def shaky(*_) -> None:
        tries.append(1)
        if len(tries) == 1:
            raise OSError

    flow("long", sleep("20m") | shaky.s())
    post.publish(HOURLY + "flow = 'long'")
    assert [look(post, x) for x in ("13:00", "13:21", "13:30")] == [{}] * 3
    assert (len(tries), owner.texts) == (2, [])


def test_the_judgement_needs_no_scheduler_and_spares_a_paused_job(post):
    post.publish(HOURLY + "command = 'true'\n[other]\ncron = '@hourly'\ncommand = 'true'")
    scheduling.pause(post, ["other"])
    post.at("2027-03-01T13:04Z")
    assert health.troubles(post.ledger) == {}
    post.at("2027-03-01T13:05Z")
    [trouble] = health.troubles(post.ledger).values()
    assert (trouble.name, trouble.cause) == ("job", "no scheduler is running")
    assert overview.overview(post, "job")[0].trouble == trouble


def test_a_job_with_no_schedule_is_overdue_when_its_run_is_not_taken(post):
    post.publish("[job]\ncommand = 'true'")
    scheduling.start(post, "job")
    assert look(post, "12:04", work=False) == {}
    assert look(post, "12:05", work=False)["job"].startswith("overdue: no worker is running")
    assert (look(post, "12:06"), post.inbox) == ({}, [])


@pytest.mark.parametrize(("lock", "told"), [("lock = 'one'", True), ("", False)])
def test_a_job_with_no_schedule_is_overdue_once_it_holds_up_another_run(post, lock, told):
    flow("hangs", sleep("100d"))
    post.publish(HOURLY + f"command = 'true'\n[b]\nafter = 'job'\nflow = 'hangs'\n{lock}")
    assert [look(post, x) for x in ("13:00", "13:50", "14:00", "14:04")] == [{}] * 4
    assert list(look(post, "14:06")) == ["b"] * told


def test_a_failure_of_its_own_is_told_after_one_that_a_cap_explained(post, owner):
    @step
    def work() -> None:
        if post.kit.now.hour == 14:
            raise OSError("its own fault")
        run = post.ledger.runs.get(current_run().id) | {"capped": True, "alerted": True}
        post.ledger.connection.call("HSET", keys.RUN + run["id"], "run", json.dumps(run))
        raise OSError("over its cap")

    flow("spends", work.s())
    post.publish(HOURLY + "flow = 'spends'")
    assert (list(look(post, "13:00")), owner.texts) == (["job"], [])
    look(post, "14:00")
    assert ["its own fault" in text for text in owner.texts] == [True]


def test_a_retried_run_forgets_that_a_cap_stopped_it(post):
    @step
    def work() -> None:
        raise OSError("over its cap")

    run = post.kit.run(flow("spends", work.s())).id
    stopped = post.ledger.runs.get(run) | {"capped": True, "alerted": True}
    post.ledger.connection.call("HSET", keys.RUN + run, "run", json.dumps(stopped))
    assert post.ledger.runs.retry(run)
    assert not post.ledger.runs.get(run).keys() & {"capped", "alerted"}


def test_finding_no_work_ends_an_outage_of_the_gate_but_not_of_the_work(post, owner):
    post.publish(HOURLY + "when = 'sh gate'\ncommand = 'false'")
    broken, empty, full = "echo broken >&2; exit 1", "exit 1", "exit 0"
    for hour, gate in enumerate(
        [broken, empty, broken, empty, full, empty, full, empty, broken], 13
    ):
        post.write("gate", gate)
        look(post, f"{hour}:00")
    said = ["gate" if "`when`" in x else "well" if "again" in x else "work" for x in owner.texts]
    assert said == ["gate", "well", "gate", "well", "work", "gate"]


def test_expect_counts_silent_outputs_as_nothing_and_not_the_time_paused(post, owner):
    post.job("NO_REPLY", more="cron = '@hourly'\nexpect = '150m'")
    scheduling.pause(post, ["job"])
    assert look(post, "15:00") == {}
    scheduling.resume(post, [post.registry.get("job")])
    assert [look(post, x) for x in ("16:00", "17:00", "17:29")] == [{}] * 3
    assert "nothing out for 2h30m" in look(post, "17:30")["job"]
    assert "job" in look(post, "18:00")
    post.write("says.txt", "News")
    assert look(post, "19:00") == {}
    assert [text[:23] for text in owner.texts] == [
        "job: it is overdue: it ",
        "job: it has put somethi",
    ]


def test_a_removed_job_is_forgotten_and_a_dismissal_settles_one_that_will_not_run_again(post):
    post.publish(HOURLY + "command = 'false'\n[once]\ncommand = 'false'")
    post.start("once")
    assert look(post, "13:00").keys() == {"job", "once"}
    for item in post.inbox:
        inbox.decide(post, item, approved=True)
    assert look(post, "14:00").keys() == {"job"}
    post.publish("")
    assert (look(post, "15:00"), post.ledger.connection.call("KEYS", "duly:health*")) == ({}, [])


def test_a_job_that_was_failing_in_format_1_is_not_told_again_and_recovers(post, owner):
    post.ledger.connection.call("HSET", "duly:incidents:job", "failing", 1)
    post.ledger.notices.post("failing:job", "job", "it is failing")
    post.publish(HOURLY + "command = 'test -e mended'")
    assert (look(post, "13:00").keys(), len(post.inbox)) == ({"job"}, 1)
    post.write("mended", "")
    assert (look(post, "14:00"), post.inbox) == ({}, [])
    assert owner.texts == ["job: it is failing", "job: it works again"]


def test_messages_of_unknown_outcome_are_one_question_and_one_answer_settles_them(
    post, chat, owner
):
    post.job()
    chat.script += [500] * 3
    started = [(post.after(1, post.start()), post.alert())[0] for _ in range(3)]
    [item] = post.inbox
    assert (item.count, len(owner.texts), inbox.page(post.ledger, 0, 1)) == (3, 1, [item])
    inbox.decide(post, inbox.find(post.ledger, item.id), approved=True)
    assert ([post.after(0, run).state for run in started], post.inbox) == (["succeeded"] * 3, [])


def test_a_failure_that_returns_within_one_message_is_its_last_word(post, owner):
    post.publish("[job]\ncommand = 'test ! -e broken'")
    for change in ("touch", "unlink", "touch"):
        getattr(post.root / "broken", change)()
        post.start()
    post.alert()
    assert [x.split("\n")[0][8:] for x in owner.texts[0].split("\n\n")] == [
        "is failing",
        "works again",
        "is failing",
    ]


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_list_puts_trouble_first_and_fits(post, width):
    weekly = "cron = '15 6,18 * * mon,wed,fri'\ntz = 'America/Los_Angeles'\ncommand = 'true'"
    post.publish(
        f"[a-job-with-a-rather-long-name]\n{weekly}\n[zebra]\ncommand = 'ls /no/such/folder'"
    )
    post.start("zebra")
    printed = listing.lines(overview.attention_first(overview.overview(post)), width)
    header, first, cause, *rest = lines = list(map(click.unstyle, printed))
    assert max(map(len, lines)) <= width
    assert (first.split()[0], first.split()[-1], header[:4]) == ("zebra", "failing", "NAME")
    assert "CommandFailed" in cause and any(
        x.startswith("a-job-with-a-rather-long-name") for x in rest
    )


def test_the_summary_comes_once_a_day_even_in_quiet_hours(post, owner):
    @step
    def buy() -> None:
        record_spend(0.25, "speech")

    flow("buy", buy.s())
    post.policies("summary = '06:00'")
    post.publish(f"""{HOURLY}flow = 'buy'
        [bad]\ncommand = 'false'\nalerts = false
        [idle]\nwhen = 'false'\ncommand = 'true'
        [letter]\ncommand = 'echo Hi'\ndeliver = 'team'\napprove = true""")
    alerts.summarise(post.engine)
    look(post, "13:00"), look(post, "14:00"), [post.start(x) for x in ("bad", "idle", "letter")]
    scheduling.pause(post, ["job"]), post.alert(), owner.requests.clear()
    for moment in ("02T05:59", "02T06:00", "02T06:01", "02T23:00", "05T07:00", "05T07:01"):
        post.at(f"2027-03-{moment}Z")
        alerts.summarise(post.engine), post.alert()
    first, after_an_outage = owner.texts
    assert first.splitlines() == [
        "Summary since Mon 01 Mar, 12:00",
        "Ran: job (2)",
        "Found no work: idle",
        "Failed: bad",
        "Still failing: bad (CommandFailed: The command exited with status 1)",
        "Waits for you: letter's approval; see `duly inbox`",
        "Cost: $0.50 yesterday, $0.00 today",
    ]
    assert after_an_outage.startswith(
        "Summary since Tue 02 Mar, 06:00\nRan: nothing\nFailed: nothing"
    )
