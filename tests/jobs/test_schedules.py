"""Which instants a schedule names."""

import random
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise, takewhile
from zoneinfo import ZoneInfo

import pytest

from duly.config.schedules import Schedule
from duly.errors import DefinitionError


def slots(after, count, **options):
    schedule = Schedule.parse({"tz": "UTC"} | options)
    found = islice(schedule.slots(schedule.instant(datetime.fromisoformat(after))), count)
    return [datetime.fromtimestamp(slot, schedule.zone).isoformat()[5:] for slot in found]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 0 13 * 5", ["01-08", "01-13", "01-15"]),  # either day field is enough
        ("0 0 */2 * 1", ["01-11", "01-25", "02-01"]),  # unless one starts with a star
        ("0 0 * * 7", ["01-03", "01-10", "01-17"]),
        ("0 0 * * 0", ["01-03", "01-10", "01-17"]),
        ("0 0 * * Sat-SUN", ["01-02", "01-03", "01-09"]),
        ("0 0 * * sun-sun", ["01-03", "01-10", "01-17"]),
        ("0\t0  1 feb-MAR *", ["02-01", "03-01", "02-01"]),
        ("@Weekly", ["01-03", "01-10", "01-17"]),
    ],
)
def test_days_mean_what_they_mean_to_cron(cron, days):
    assert [slot[:5] for slot in slots("2027-01-01T00:00", 3, cron=cron)] == days


def test_a_sixth_field_is_seconds_and_goes_first():
    assert slots("2027-01-01", 2, cron="*/20 5 9 * * *") == [
        "01-01T09:05:00+00:00",
        "01-01T09:05:20+00:00",
    ]


def test_an_interval_keeps_to_its_anchor_whenever_it_is_asked():
    for after in ("2027-01-01T00:00:01", "2027-01-01T00:06:59.9"):
        assert slots(after, 1, every="90m", anchor="2026-12-31T22:37") == ["01-01T00:07:00+00:00"]


def test_a_one_shot_is_in_the_jobs_zone_and_comes_once():
    assert slots("2027-01-01", 2, at="2027-03-01T09:00", tz="Asia/Kolkata") == [
        "03-01T09:00:00+05:30"
    ]


@pytest.mark.parametrize(
    ("cron", "after", "expected"),
    [
        ("30 2 * * *", "2027-03-14T00:00", ["03-14T03:00:00-04:00", "03-15T02:30:00-04:00"]),
        ("30 1 * * *", "2027-11-07T00:00", ["11-07T01:30:00-04:00", "11-08T01:30:00-05:00"]),
        ("0 9 * * *", "2027-11-06T12:00", ["11-07T09:00:00-05:00", "11-08T09:00:00-05:00"]),
        ("0 * * * *", "2027-11-07T00:30", ["11-07T01:00:00-04:00", "11-07T01:00:00-05:00"]),
    ],
)
def test_across_a_clock_change_fixed_times_come_once_and_wildcards_follow_real_time(
    cron, after, expected
):
    assert slots(after, 2, cron=cron, tz="America/New_York") == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "0 0 31 2 *"}, "never fire"),
        ({"cron": "0 0 30 feb *"}, "never fire"),
        ({"cron": "61 * * * *"}, "bad minute"),
        ({"cron": "* * * *"}, "wrong number of fields"),
        ({"cron": "@reboot"}, "names no times"),
        ({"every": "1mm"}, "such as"),
        ({"every": "500ms"}, "whole number"),
        ({"cron": "@daily", "every": "1h"}, "Keep one"),
        ({"cron": "@daily", "tz": "new york"}, "Did you mean 'America/New_York'"),
    ],
)
def test_a_schedule_that_cannot_work_is_refused(options, message):
    with pytest.raises(DefinitionError, match=message):
        Schedule.parse(options)


# Changes of an hour, of half an hour, of two hours, and at midnight; offsets of 30 and 45 minutes.
ZONES = ["America/New_York", "Europe/Dublin", "Australia/Lord_Howe", "Antarctica/Troll"]
ZONES += [
    "America/Santiago",
    "America/Havana",
    "Africa/Cairo",
    "Pacific/Chatham",
    "America/St_Johns",
]
MINUTES = {
    "0": {0},
    "30": {30},
    "15,45": {15, 45},
    "59": {59},
    "*/20": {0, 20, 40},
    "*": set(range(60)),
}
HOURS = {"0": {0}, "1": {1}, "2": {2}, "23": {23}, "0-3": {0, 1, 2, 3}, "*": set(range(24))}
HOURS |= {"*/2": set(range(0, 24, 2)), "*/3": set(range(0, 24, 3))}
DAYS = {"*": set(range(7)), "0": {0}, "6,0": {6, 0}, "1-5": {1, 2, 3, 4, 5}}


def clock_changes(zone):
    days = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=n) for n in range(365)]
    return [
        b
        for a, b in pairwise(days)
        if a.astimezone(zone).utcoffset() != b.astimezone(zone).utcoffset()
    ]


def as_cron_would(minute, hour, day, zone, start, end):
    """Walk through real time a minute at a go, as the daemon does."""

    def matches(wall):
        return (
            wall.minute in MINUTES[minute]
            and wall.hour in HOURS[hour]
            and wall.isoweekday() % 7 in DAYS[day]
        )

    def wall_at(second):
        return datetime.fromtimestamp(second, zone).replace(tzinfo=None)

    latest = wall_at(start)
    for second in range(start + 60, end + 1, 60):
        wall = wall_at(second)
        # A fixed time fires when the clock first reaches or passes it.
        passed = [
            latest + timedelta(minutes=n + 1)
            for n in range((wall - latest) // timedelta(minutes=1))
        ]
        if any(map(matches, [wall] if "*" in minute + hour else passed)):
            yield second
        latest = max(latest, wall)


@pytest.mark.parametrize("name", ZONES)
def test_slots_always_advance_and_none_is_lost_or_doubled(name):
    rng, zone = random.Random(name), ZoneInfo(name)
    changes = clock_changes(zone)
    assert len(changes) == 2
    for change in changes * 15:
        minute, hour, day = (rng.choice(list(field)) for field in (MINUTES, HOURS, DAYS))
        schedule = Schedule(cron=f"{minute} {hour} * * {day}", tz=name)
        start, end = int(change.timestamp()) - 2 * 86_400, int(change.timestamp()) + 86_400
        expected = list(as_cron_would(minute, hour, day, zone, start, end))
        assert list(takewhile(end.__ge__, schedule.slots(start))) == expected, schedule
        # A scheduler may start from any instant, one in a repeated hour included.
        for after in range(start + rng.randrange(1800), expected[-1] if expected else 0, 1800):
            assert next(schedule.slots(after)) == next(x for x in expected if x > after), (
                schedule,
                after,
            )
