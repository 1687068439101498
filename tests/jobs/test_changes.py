"""`duly edit`."""

import tomllib

import pytest

from duly.errors import UsageError
from duly.jobs.changes import edit

FILE = """\
# Our jobs.
short = { command = "true", every = "1h" }  # on one line

[job]  # the one
cron   = "0 6 * * *"  # early
command = "true"
budget = { run = 1 }  # dollars
hydrate.a = "echo a"
hydrate.b = "echo b"

[job.env]
# what it reads
A = "1"

# About the next.
[next]
after = "job"
command = "cat"
"""


def edited(office, name, *settings, **options):
    office.write("beat/jobs.toml", FILE)
    edit(office, name, settings, **options)
    return (office.root / "beat/jobs.toml").read_text()


@pytest.mark.parametrize(
    ("setting", "old", "new"),
    [
        ("cron=0 7 * * *", "0 6", "0 7"),
        ("schedule=0 7 * * *", "0 6", "0 7"),
        ("command=false", 'command = "true"\nb', 'command = "false"\nb'),
        ('command="$X"', 'command = "true"\nb', "command = '\"$X\"'\nb"),
        ("budget.run=2.5", "run = 1", "run = 2.5"),
        ("hydrate.a=echo c", "echo a", "echo c"),
        ("urgent=true", ' b"\n', ' b"\nurgent = true\n'),
        ("env.V=1.10", 'A = "1"\n', 'A = "1"\nV = "1.10"\n'),
        ("hydrate=date", 'hydrate.a = "echo a"\nhydrate.b = "echo b"', 'hydrate = "date"'),
    ],
)
def test_only_the_key_changes(office, setting, old, new):
    assert edited(office, "job", setting) == FILE.replace(old, new)


def test_a_new_trigger_replaces_the_old_and_keys_can_be_removed(office):
    text = edited(office, "job", "every=15m", "budget.day=3", "env={B='2'}", unset=["hydrate.b"])
    assert tomllib.loads(text)["job"] == {
        "every": "15m",
        "command": "true",
        "budget": {"run": 1, "day": 3},
        "hydrate": {"a": "echo a"},
        "env": {"B": "2"},
    }
    assert "# About the next.\n[next]" in text
    text = edited(office, "short", "cron=@daily")
    assert tomllib.loads(text)["short"] == {"command": "true", "cron": "@daily"}
    assert "# on one line" in text


@pytest.mark.parametrize(
    ("settings", "unset", "problem"),
    [
        (["timeot=5m"], [], "Did you mean 'timeout'"),
        (["after=next"], [], "circle"),
        (["command.x=1"], [], "not valid TOML"),
        (["timeout"], [], "not KEY=VALUE"),
        ([], ["lock"], "no key 'lock'"),
    ],
)
def test_a_wrong_edit_writes_nothing(office, settings, unset, problem):
    with pytest.raises(UsageError, match=problem):
        edited(office, "job", *settings, unset=unset)
    assert (office.root / "beat/jobs.toml").read_text() == FILE
