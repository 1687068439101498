import json
import subprocess
import time
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest

from duly.config.schedules import Schedule
from duly.importers import covering_cron, crontab
from support import Site

JOBS = """
    [tick]
    cron = "@yearly"
    tz = "UTC"
    command = "echo $DULY_SLOT >> ticks"
    [tokyo]
    cron = "30 2 * * 1"
    tz = "Asia/Tokyo"
    command = "true"
    [odd-days]
    cron = "0 9 */2 * 1"
    tz = "UTC"
    command = "true"
    [once]
    at = "2030-05-06T07:08:09Z"
    command = "true"
    [rapid]
    every = "10s"
    command = "true"
"""


@pytest.fixture
def odd_site(tmp_path):
    site = Site(tmp_path / "it's 100% $HOME")
    site.write("beat/jobs.toml", JOBS.replace("2030", str(time.gmtime().tm_year + 2)))
    return site


def test_a_crontab_line_runs_its_slot_once_however_often_it_is_called(odd_site):
    done = odd_site.duly("export", "--tz", "Etc/UTC")
    assert "'rapid': it fires more than once a minute" in done.stderr
    lines = [x.options for x in crontab.entries(done.stdout, system=False, user=None, tz="UTC")]
    tick, *_, once = lines
    assert [x["cron"] for x in lines] == ["@yearly", "30 17 * * 0", "0 9 */2 * 1", "9 7 6 5 *"]
    for line in (tick, tick, once):
        environment = {"PATH": "/usr/bin:/bin"} | line["env"]
        shell = ["/bin/sh", "-c", line["command"]]
        done = subprocess.run(shell, env=environment, cwd="/", capture_output=True, check=True)
        assert not done.stdout + done.stderr, "cron would send mail"
    assert len((odd_site.root / "ticks").read_text().splitlines()) == 1
    assert [run["name"] for run in odd_site.json("runs")] == ["tick"]


def test_openclaw_gets_each_job_as_one_command_with_its_words_intact(home, odd_site):
    home.source("#!/bin/sh\nprintf '%s\\n' \"$@\" ''", "bin/openclaw").chmod(0o755)
    script = odd_site.duly("export", "--format", "openclaw").stdout
    heard = subprocess.run(["sh"], input=script, capture_output=True, text=True, check=True).stdout
    words = [call.split("\n") for call in heard.strip().split("\n\n")]
    _, tokyo, odd_days, once = (dict(zip(w[::2], w[1::2], strict=False)) for w in words)
    assert (tokyo["--cron"], tokyo["--tz"]) == ("30 2 * * 1", "Asia/Tokyo")
    assert tokyo["--command-cwd"] == str(odd_site.root)
    assert json.loads(tokyo["--command-argv"])[-5:] == [
        "run",
        "tokyo",
        "--slot",
        "latest",
        "--follow",
    ]
    assert "*/2" not in odd_days["--cron"]
    assert once["--at"].endswith("-05-06T07:08:09+00:00")


@pytest.mark.parametrize(
    ("clock", "host", "exact"),
    [
        ({"every": "15m"}, "Asia/Kolkata", True),
        ({"every": "7h"}, "UTC", False),
        ({"every": "2d"}, "Europe/Paris", False),
        ({"cron": "0 6 * * 1-5", "tz": "America/New_York"}, "Europe/Paris", False),
        ({"cron": "30 1 * * *", "tz": "UTC"}, "Europe/Paris", False),
        ({"cron": "0 8-21 * * *", "tz": "Asia/Shanghai"}, "UTC", True),
        ({"cron": "0 0 1 * *", "tz": "Asia/Tokyo"}, "UTC", False),
        ({"cron": "0 9 * * 5L", "tz": "UTC"}, "UTC", False),
        ({"cron": "0 */6 * * *", "tz": "UTC", "offset": 47}, "UTC", False),
    ],
)
def test_the_hosts_times_miss_no_slot_of_a_year(clock, host, exact):
    schedule, now = Schedule(**clock), int(time.time())
    nearest = covering_cron.covering(schedule, ZoneInfo(host), now)
    within = (now + 366 * 86_400).__gt__
    called = set(takewhile(within, Schedule(cron=nearest.cron, tz=host).slots(now)))
    due = set(takewhile(within, (slot + -slot % 60 for slot in schedule.slots(now))))
    assert due <= called
    assert nearest.exact == exact
