import random
import stat
import tomllib

import pytest

from duly.errors import UsageError
from duly.jobs.editing import add_jobs, remove_job, unset

FILE = '''\
# Our jobs.
inline = { command = "true", paused = true }

[first]  # the first
prompt = """
[second]
paused = true
"""
paused = true  # for now
tools = [
  "read",  # a ] in a comment
]

# About the second.
["second"]
# inside the second
command = 'echo "["'
paused = true

[second.env]
paused = "yes"

# About the third.
[third]
command = "true"
'''


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "jobs.toml"
    path.write_text(FILE)
    return path


def test_any_text_is_read_back_as_it_was_written(tmp_path):
    pieces, dice = (
        ["'", "''", '"', "\\", "\n", "\r", "\t", "\x1b", "\x7f", "a", "é", "#", "]"],
        random.Random(1),
    )
    texts = ["".join(dice.choices(pieces, k=dice.randrange(7))) for _ in range(1500)]
    jobs = {
        f"j.{n}": {"prompt": x, "env": {x: x}, "tools": [x], "paused": True}
        for n, x in enumerate(texts)
    }
    path = tmp_path / "beat" / "new.toml"
    add_jobs(path, jobs, {name: [job["prompt"]] for name, job in jobs.items()})
    unset(path, list(jobs), "paused")
    read = tomllib.loads(path.read_text())
    assert {name: job | {"paused": True} for name, job in read.items()} == jobs
    assert not any("paused" in job for job in read.values())


def test_adding_keeps_the_file_with_its_line_endings_and_mode(path):
    path.write_text(FILE, newline="\r\n")
    path.chmod(0o640)
    add_jobs(path, {"new": {"command": 'echo "hi"'}}, {"new": ["A note."]})
    expected = FILE + "\n[new]\n# A note.\ncommand = 'echo \"hi\"'\n"
    assert path.read_bytes().decode() == expected.replace("\n", "\r\n")
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_removing_takes_a_job_and_its_tables_and_leaves_the_comments_around_it(path):
    remove_job(path, "second")
    gone = FILE[FILE.index('["second"]') : FILE.index("\n# About the third")]
    assert path.read_text() == FILE.replace(gone, "")


@pytest.mark.parametrize("name", ["inline", "first", "second", "third"])
def test_removing_a_job_leaves_every_other_as_it_was(path, name):
    remove_job(path, name)
    others = {key: job for key, job in tomllib.loads(FILE).items() if key != name}
    assert tomllib.loads(path.read_text()) == others


def test_unsetting_touches_only_that_key_of_those_jobs(path):
    unset(path, ["inline", "first", "third"], "paused")
    expected = tomllib.loads(FILE)
    del expected["inline"]["paused"], expected["first"]["paused"]
    assert tomllib.loads(path.read_text()) == expected
    assert path.read_text().endswith(FILE[FILE.index("tools = [") :])


@pytest.mark.parametrize("jobs", [{"third": {"command": "again"}}, {"new": {"command": "\udcff"}}])
def test_an_edit_that_would_break_the_file_leaves_it_alone(path, jobs):
    with pytest.raises(UsageError, match=r"jobs\.toml"):
        add_jobs(path, jobs)
    assert path.read_text() == FILE


def test_a_job_that_is_written_with_dotted_keys_is_edited_too(path):
    path.write_text('a.command = "true"  # one\na.paused = true\na.tz = "UTC"\nb.paused = true\n')
    unset(path, ["a"], "paused")
    assert path.read_text() == 'a.command = "true"  # one\na.tz = "UTC"\nb.paused = true\n'
    remove_job(path, "a")
    assert path.read_text() == "b.paused = true\n"
