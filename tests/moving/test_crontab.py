import os
import pwd
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

import pytest

from duly.errors import UsageError
from duly.jobs.policy import JobPolicy

ME = pwd.getpwuid(os.getuid()).pw_name
CRONTAB = """\
SHELL=/bin/bash
 DATA = ${HOME}/data
PADDED=' x '

# Rotate the logs.
15 4 * * mon-fri\tcd /srv && bash ./rotate.sh # not a comment
@weekly /srv/report.py
@reboot /srv/warm
"""


def test_a_job_keeps_its_shell_environment_and_folder_and_arrives_paused(home):
    home.take(CRONTAB)
    job = home.tables["rotate"]
    del job["imported"]
    assert job == {
        "description": "Rotate the logs.",
        "cron": "15 4 * * mon-fri",
        "tz": "UTC",
        "command": "cd /srv && bash ./rotate.sh # not a comment",
        "shell": "/bin/bash",
        "user": ME,
        "cwd": "~",
        "inherit_env": False,
        "env": {"DATA": "$${HOME}/data", "PADDED": " x "},
        "timeout": "24h",
        "overlap": "allow",
        "catch_up": "none",
        "paused": True,
    }


@pytest.mark.parametrize(
    "saved",
    [
        CRONTAB.replace("\n", "\r\n"),
        "\ufeff" + CRONTAB,
        CRONTAB.rstrip("\n"),
        CRONTAB.replace("\n", " \n"),
    ],
)
def test_line_endings_trailing_blanks_and_a_byte_order_mark_change_nothing(home, saved):
    first = home.take(CRONTAB), home.text
    (home.root / "beat/crontab.toml").unlink()
    assert (home.take(saved), home.text) == first


@pytest.mark.parametrize(
    ("written", "command", "stdin"),
    [
        (r"date +\%F", "date +%F", None),
        ("cat%a%%b", "cat", "a\n\nb\n"),
        (r"cat%100\% \n%", "cat", "100% \\n\n"),
        ("echo '50% off'", "echo '50", " off'\n"),
        (r"echo \\%in", r"echo \\", "in\n"),
        ("cat%", "cat", None),
    ],
)
def test_a_percent_sign_means_what_it_does_to_cron(home, written, command, stdin):
    job, _ = home.one(f"* * * * * {written}\n", format="crontab")
    assert (job["command"], job.get("stdin")) == (command, stdin)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("@reboot /srv/warm", "names no times"),
        ("61 * * * * /srv/a", "bad minute"),
        ("0 0 31 2 * /srv/a", "never fire"),
        ("*/5 * * * * * /srv/a", "more than five"),
        ("0 6 * * *", "no command"),
        ("  --continued from above", "neither"),
        ("CRON_TZ=Mars/Olympus\n0 6 * * * /srv/a", "IANA"),
        ("0 6 * * * cd /w && python -m duly run a --slot latest --follow", "job of duly's"),
    ],
)
def test_a_line_that_cannot_be_imported_is_named_with_its_reason(home, line, reason):
    good, bad = home.take(f"@daily /srv/good\n{line}\n").jobs
    assert (good.outcome, bad.outcome) == ("imported", "not imported")
    assert bad.original == f"line {2 + line.count(chr(10))}"
    assert reason in bad.reason


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("MAILTO=ops@example.com\n@daily /srv/a", "mailed its output to ops@example.com"),
        ("CRON_TZ=Asia/Tokyo\n@daily /srv/a", "Debian's cron ignores"),
        ("TZ=Asia/Tokyo\n@daily /srv/a", "times are in UTC"),
        ("RANDOM_DELAY=20\n@daily /srv/a", "up to 20 minutes"),
        ("7~7 3 * * * /srv/a", "It is 7 now"),
        (r"@daily /srv/a \\", "make it one"),
        ("@daily PGPASSWORD=hunter22 /srv/a", "hold a secret"),
    ],
)
def test_a_difference_is_stated_in_the_report_and_in_the_file(home, text, note):
    assert note in home.one(text)[1]
    assert note in home.text


@pytest.mark.parametrize(
    ("name", "text", "options", "user", "command"),
    [
        ("any", "@daily www-data /srv/a", {}, "www-data", "/srv/a"),
        ("cron.d/app", "@daily deploy app", {}, "deploy", "app"),
        ("any", "@daily deploy /srv/a", {"format": "system-crontab"}, "deploy", "/srv/a"),
        ("any", "@daily deploy /srv/a", {"user": "ann"}, "ann", "deploy /srv/a"),
        ("spool/cron/crontabs/bob", "@daily root /srv/a", {}, "bob", "root /srv/a"),
        ("any", "@daily python /srv/a.py", {}, ME, "python /srv/a.py"),
        ("any", "@daily my-tool --quiet", {}, ME, "my-tool --quiet"),
    ],
)
def test_a_job_keeps_its_user(home, name, text, options, user, command):
    job, _ = home.one(text, name=name, **options)
    assert (job["user"], job["command"]) == (user, command)


@pytest.mark.parametrize("text", ["@daily deploy /srv/a", "@daily root /srv/a\n@daily /srv/b"])
def test_a_word_that_could_be_a_user_or_a_program_is_not_guessed_at(home, text):
    with pytest.raises(UsageError, match=r"line 1: .* --format system-crontab"):
        home.take(text)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("Dear diary,\n", "neither a crontab"),
        ("@daily café".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_is_no_crontab_is_refused(home, content, message):
    with pytest.raises(UsageError, match=message):
        home.take(content)


def test_a_year_of_fire_times_agrees_with_a_walk_through_its_minutes(home):
    rules = {
        "*/20 1-3 * * *": lambda t: t.minute % 20 == 0 and 1 <= t.hour <= 3,
        "0 22 1-7 * Mon": lambda t: (
            (t.minute, t.hour) == (0, 22) and (t.day <= 7 or not t.weekday())
        ),
        "0 9 */2 * 1": lambda t: (t.minute, t.hour) == (0, 9) and t.day % 2 and not t.weekday(),
        "40 5 * jan,July 7": lambda t: (
            (t.minute, t.hour, t.weekday()) == (40, 5, 6) and t.month in (1, 7)
        ),
        "@monthly": lambda t: (t.minute, t.hour, t.day) == (0, 0, 1),
    }
    home.take("CRON_TZ=Europe/Berlin\n" + "".join(f"{cron} /srv/a\n" for cron in rules))
    start, berlin = datetime(2030, 1, 1, tzinfo=UTC), ZoneInfo("Europe/Berlin")
    year = [(start + timedelta(minutes=m)).astimezone(berlin) for m in range(0, 365 * 1440, 20)]
    for table, fires in zip(home.tables.values(), rules.values(), strict=True):
        slots = JobPolicy.parse(table).slots(start.timestamp() - 1)
        expected = [moment.timestamp() for moment in year if fires(moment)]
        assert list(takewhile(year[-1].timestamp().__ge__, slots)) == expected


def test_a_second_import_says_when_only_a_secret_has_changed(home):
    crontab = "DB_PASSWORD={}\n0 6 * * * backup\n".format
    home.take(crontab("aaa111222"))
    assert home.take(crontab("aaa111222")).jobs[0].notes == []
    [note] = home.take(crontab("bbb333444")).jobs[0].notes
    assert "another DB_PASSWORD than .env" in note


@pytest.mark.parametrize(
    ("command", "missing"),
    [
        ("MODE=cron bash $APP/daily.sh", ["/gone/daily.sh"]),
        ("cd / && /gone/a.sh; python3 /gone/b.py > /gone/log", ["/gone/a.sh", "/gone/b.py"]),
        ("$HOME/a.sh; ssh host 'cd /; /gone/a.sh now' # ; /gone/b.sh", []),
    ],
)
def test_a_missing_script_is_needed_wherever_the_line_runs_it(home, command, missing):
    (job,) = home.take(f"APP=/gone\n0 1 * * * {command}\n").jobs
    assert [x for x in job.needs if "file" in x] == [f"the file {file}" for file in missing]
