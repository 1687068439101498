"""Every due time gets one record: ran, skipped and why, or missed."""

from datetime import datetime, timedelta

import pytest

from duly import flow, sleep, wait_for
from duly.jobs import overview, scheduling
from duly.ledger import repairs
from duly.operations import inbox, runs

HOURLY = '[job]\ncron = "@hourly"\ncommand = "echo $DULY_SLOT"\n'
DAY = "2027-01-04T"


@pytest.fixture
def waiting():
    return flow("waiting", wait_for("go"))


def test_seventeen_jobs_of_one_morning_each_get_exactly_one_run(office):
    office.publish(
        "".join(
            f'[job{n}]\ncron = "{n % 3 * 30 % 60} 11 * * *"\ncommand = "true"\n' for n in range(17)
        ),
        DAY + "06:00Z",
    )
    for time in ("11:00:00Z", "11:00:01Z", "11:30:00Z", "11:31:00Z"):
        office.tick(DAY + time)
    assert sorted(run["name"] for run in office.ledger.history.runs(state="succeeded")) == sorted(
        f"job{n}" for n in range(17)
    )
    assert office.ledger.history.counts()["runs"] == 17


def test_the_first_run_is_the_first_slot_after_the_job_was_published(office):
    office.publish(HOURLY, DAY + "09:55Z")
    office.tick(DAY + "09:59:59Z")
    assert office.slots("job") == []
    office.tick(DAY + "10:00Z")
    assert office.kit.show("job@2027-01-04T10:00:00Z").output == "2027-01-04T10:00:00+00:00\n"


def test_a_restart_does_not_replay_a_slot_and_each_job_keeps_its_zone(office):
    office.publish(
        '[digest]\ncron = "0 22 * * *"\ntz = "America/Santiago"\ncommand = "true"',
        DAY + "21:00-03:00",
    )
    office.tick(DAY + "22:00-03:00")
    office.restart()
    office.publish(at=DAY + "22:30-03:00")
    office.tick("2027-01-05T21:59-03:00")
    assert office.slots("digest") == [("01:00", "succeeded")]


def test_a_scheduler_that_paused_inside_its_tick_fires_nothing_twice_or_after_removal(office):
    office.publish(HOURLY, DAY + "09:55Z")
    office.kit.now = datetime.fromisoformat(DAY + "10:00Z")
    _, then, stale, _ = office.clock.timetable.look(10)
    office.tick(DAY + "10:00Z")
    office.tick(DAY + "11:00Z")
    office.clock.fire(stale, then)
    office.tick(DAY + "11:30Z")
    assert office.slots("job") == [("10:00", "succeeded"), ("11:00", "succeeded")]
    office.kit.now = datetime.fromisoformat(DAY + "12:00Z")
    _, then, stale, _ = office.clock.timetable.look(10)
    office.publish("")
    office.clock.fire(stale, then)
    last = office.kit.show("job@2027-01-04T12:00:00Z")
    assert (last.state, "changed or removed" in last.reason) == ("skipped", True)


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        ("", ["missed", "missed", "succeeded"]),
        ('catch_up = "all"', ["succeeded"] * 3),
        ('catch_up = "none"', ["missed"] * 3),
        ('catch_up = "all"\nmax_late = "2h"', ["missed", "succeeded", "succeeded"]),
    ],
)
def test_a_deploy_keeps_the_cursor_and_catch_up_decides_what_runs(office, options, outcomes):
    office.publish(HOURLY + options, DAY + "09:55Z")
    office.restart()
    office.publish(HOURLY.replace("echo", "printf") + options, DAY + "12:30Z")
    office.tick(DAY + "12:30Z")
    assert office.slots("job") == list(zip(["10:00", "11:00", "12:00"], outcomes, strict=True))


def test_a_friday_job_is_not_run_on_sunday_past_its_lateness_limit(office):
    office.publish(
        '[weekly]\ncron = "0 16 * * 5"\nmax_late = "6h"\ncommand = "true"', "2027-01-08T12:00Z"
    )
    office.kit.now = datetime.fromisoformat("2027-01-10T10:06Z")
    assert office.slots("weekly") == [("16:00", "unrecorded")]
    office.tick("2027-01-10T10:06Z")
    [slot] = overview.why(office, "weekly", 5)
    assert (slot.state, slot.why) == (
        "missed",
        "no scheduler ran until 1d18h6m later, and max_late is 6h",
    )
    assert [item.name for item in inbox.items(office.ledger)] == ["weekly"]


def test_a_long_outage_of_a_frequent_job_is_accounted_for_in_few_records(office):
    office.publish('[job]\nevery = "1s"\ncommand = "true"', DAY + "00:00Z")
    office.tick(DAY + "06:00Z")
    found = overview.why(office, "job", 10_000)
    assert sum(each.slots for each in found) == 6 * 3600
    assert len(found) < 600
    assert [each.state for each in found].count("succeeded") == 1


def test_queueing_is_no_misfire_and_each_overlap_is_recorded(office, waiting):
    office.publish('[slow]\ncron = "*/5 * * * *"\nflow = "waiting"\n' + HOURLY, DAY + "09:59Z")
    office.tick(DAY + "10:00Z", work=False)
    office.tick(DAY + "10:05Z", work=False)
    office.tick(DAY + "10:10Z")
    office.kit.emit("go")
    office.kit.advance(0)
    office.tick(DAY + "10:15Z")
    assert office.slots("job") == [("10:00", "succeeded")]
    assert [outcome for _, outcome in office.slots("slow")] == [
        "succeeded",
        "skipped",
        "skipped",
        "waiting",
    ]
    assert (
        overview.why(office, "slow", 2)[1].why
        == "overlap: run slow@2027-01-04T10:00:00Z had not ended"
    )


@pytest.mark.parametrize(
    ("overlap", "states", "reason"),
    [
        ("skip", ["waiting", "skipped"], "overlap"),
        ("queue", ["waiting", "waiting"], "waiting for the last run of job"),
        ("replace", ["cancelled", "waiting"], "waiting for the event"),
        ("allow", ["waiting", "waiting"], "waiting for the event"),
    ],
)
def test_overlap_counts_a_manual_run_too(office, waiting, overlap, states, reason):
    office.publish(
        f'[job]\ncron = "@hourly"\nflow = "waiting"\noverlap = "{overlap}"', DAY + "09:59Z"
    )
    office.tick(DAY + "10:00Z")
    manual = office.run("job")
    assert [office.kit.show("job@2027-01-04T10:00:00Z").state, manual.state] == states
    assert manual.reason.startswith(reason)
    assert office.run("job", {"other": "input"}).reason == "waiting for the event go"


def test_a_pause_is_one_growing_record_and_resuming_catches_nothing_up(office):
    office.publish(HOURLY + 'catch_up = "all"', DAY + "09:59Z")
    scheduling.pause(office, ["job"])
    office.tick(DAY + "10:00Z")
    office.restart()
    office.publish()
    office.tick(DAY + "11:00Z")
    office.kit.now = datetime.fromisoformat(DAY + "12:30Z")  # no scheduler saw 12:00
    scheduling.resume(office, [office.registry.get("job")])
    office.tick(DAY + "13:00Z")
    ran, paused = overview.why(office, "job", 5)
    assert (ran.state, paused.why, paused.slots, paused.last_slot.hour) == (
        "succeeded",
        "the job is paused",
        3,
        12,
    )


def test_backfill_runs_in_order_the_slots_that_did_not_run_and_only_once(office):
    office.publish('[job]\ncron = "@hourly"\ncommand = "echo $DULY_SLOT >> slots"', DAY + "09:59Z")
    office.tick(DAY + "11:00Z")
    start = datetime.fromisoformat(DAY + "08:00")
    assert len(scheduling.backfill(office, "job", start, None)) == 3
    assert scheduling.backfill(office, "job", start, None) == []
    office.kit.settle()
    assert [line[11:13] for line in (office.root / "slots").read_text().split()] == [
        "11",
        "08",
        "09",
        "10",
    ]
    assert office.slots("job") == [(f"{hour:02}:00", "succeeded") for hour in (8, 9, 10, 11)]


def test_a_slot_that_the_hosts_own_cron_has_run_is_not_run_again(office):
    office.publish(HOURLY, DAY + "09:59Z")
    office.kit.now = datetime.fromisoformat(DAY + "10:00:01Z")
    ids = {scheduling.run_slot(office, "job", when) for when in ("latest", DAY + "10:00")}
    office.tick(DAY + "10:00:02Z")
    assert (ids, office.slots("job")) == ({"job@2027-01-04T10:00:00Z"}, [("10:00", "succeeded")])


def test_a_one_shot_fires_once_even_if_first_seen_late_but_not_if_it_is_old(office):
    text = f'[soon]\nat = "{DAY}09:00"\ncommand = "true"\n[old]\nat = 2026-06-01T09:00:00\ncommand = "true"'
    for time in ("09:10Z", "10:00Z"):
        office.restart()
        office.publish(text, DAY + time)
        office.tick(DAY + time)
    assert (office.slots("soon"), office.slots("old")) == (
        [("09:00", "succeeded")],
        [("09:00", "missed")],
    )


@pytest.mark.parametrize(
    "broken", ["[job", HOURLY + "timout = 3", HOURLY + '[next]\nafter = "job"\ncomand = "x"']
)
def test_the_last_good_job_goes_on_while_its_file_is_broken(office, broken):
    office.publish(HOURLY + '[next]\nafter = "job"\ncommand = "cat"', DAY + "09:59Z")
    office.restart()
    office.publish(broken)
    office.tick(DAY + "10:00Z")
    assert [run.state for run in runs.recent(office.ledger, runs.Filter(), 5, full=False)] == [
        "succeeded"
    ] * 2


def test_backfill_splits_a_record_of_many_slots_so_that_each_still_has_one(office):
    office.publish(HOURLY + "paused = true", DAY + "00:30Z")
    office.tick(DAY + "06:00Z")
    for hour in ("03", "01", "06"):
        office.kit.show(scheduling.run_slot(office, "job", f"{DAY}{hour}:00"))
    office.tick(DAY + "08:00Z")
    found = sorted((x.slot.hour, x.slots, x.state[:3]) for x in overview.why(office, "job", 20))
    assert found == [
        (1, 1, "suc"),
        (2, 1, "ski"),
        (3, 1, "suc"),
        (4, 2, "ski"),
        (6, 1, "suc"),
        (7, 2, "ski"),
    ]


def test_a_schedule_that_is_edited_during_an_outage_still_records_its_due_slots(office):
    office.publish(HOURLY, DAY + "09:59Z")
    office.publish(HOURLY.replace("@hourly", "@daily"), DAY + "11:30Z")
    assert office.slots("job") == [("10:00", "missed"), ("11:00", "missed")]


@pytest.mark.parametrize(("overlap", "other"), [("skip", "skipped"), ("replace", "cancelled")])
def test_overlap_holds_while_the_job_waits_for_its_lock(office, overlap, other):
    holder = office.kit.run(flow("holder", wait_for("go"), lock="shop"))
    office.publish(f'[job]\ncommand = "true"\nlock = "shop"\noverlap = "{overlap}"')
    started = [office.run("job") for _ in range(4)]
    office.kit.cancel(holder)
    assert sorted(office.kit.show(run).state for run in started) == [*[other] * 3, "succeeded"]


def test_a_job_that_still_fires_from_a_broken_file_can_be_listed_explained_and_paused(office):
    office.publish(HOURLY, DAY + "09:59Z")
    office.publish(HOURLY + "[oops")
    scheduling.pause(office, ["job"])
    office.tick(DAY + "10:00Z")
    assert [(job.name, job.paused) for job in overview.overview(office, only="job")] == [
        ("job", True)
    ]
    assert office.slots("job") == [("10:00", "skipped")]


def test_a_job_that_a_running_scheduler_has_not_taken_up_is_pointed_out(office):
    office.publish("")
    office.ledger.connection.call("SET", "redbeat::lock", "a scheduler with older code")
    office.write("beat/jobs.toml", HOURLY)
    assert overview.overview(office, only="job")[0].notes == [overview.NOT_LOADED]


@pytest.mark.parametrize("ahead", ["2027-01-04T13:10Z", "2027-02-04T13:10Z"])
def test_a_clock_that_is_put_right_loses_no_slot(office, ahead):
    office.publish(HOURLY, DAY + "09:55Z")
    office.tick(DAY + "10:00Z")
    office.tick(ahead)
    office.restart()
    office.kit.now = datetime.fromisoformat(DAY + "11:05Z")
    now = office.kit.now.timestamp()
    assert [office.clock.follow_clock(now) for _ in "12"] == [True, False]
    office.tick(DAY + "12:00Z")
    office.tick(DAY + "13:00Z")
    records = office.ledger.history.runs(name="job")
    found = {(x["id"][4:17], x["state"], x.get("slots", 1)) for x in records}
    ran = {DAY + "10", DAY + "12", DAY + "13", ahead[:13]}
    assert found == {(x, "succeeded", 1) for x in ran} | {(DAY + "11", "skipped", 1)}


def test_a_delay_that_began_while_the_clock_was_ahead_begins_again(kit):
    present = kit.now
    fixed = flow("fixed", sleep(1)).apply_async(eta=present + timedelta(days=2))
    kit.now = present + timedelta(days=1)
    delayed = flow("delayed", sleep("1m")).delay()
    kit.now = present
    repairs.repair(kit.ledger.connection)
    kit.advance("61s")
    states = [kit.show(x.id, settle=False).state for x in (delayed, fixed)]
    assert states == ["succeeded", "waiting"]
