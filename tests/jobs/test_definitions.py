"""Job files as people write them, and as `add` and `remove` change them."""

import pytest

from duly.errors import UsageError
from duly.jobs import scheduling
from duly.jobs.checks import check_configuration

GOOD = '[good]\ncron = "0 6 * * *"\ncommand = "true"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '[bad]\ncommand = "x"\ntimout = "5m"',
            "line 6: job 'bad': unknown option 'timout'. Did you mean 'timeout'?",
        ),
        (
            '[bad]\ncron = "0 25 * * *"\ncommand = "x"',
            "line 5: job 'bad': cron = '0 25 * * *': bad hour",
        ),
        ('[bad]\ncron = "@daily"', "exactly one of"),
        ('[bad]\nflow = "nowhere"', "No flow is named 'nowhere'"),
        ('[bad]\ncommand = "x"\nafter = "god"', "names no job. Did you mean 'good'?"),
        ('[bad]\ncommand = "x"\nafter = "bad"', "in a circle"),
        ('[bad]\ncommand = "x"\non_failure = "rety"', "Did you mean 'retry'?"),
        ('[bad.v2]\ncommand = "x"', "reads a dot as nesting"),
        ('["bad job"]\ncommand = "x"', "cannot be a name"),
    ],
)
def test_a_faulty_job_is_named_with_its_line_and_the_others_are_read(office, text, message):
    office.write("beat/jobs.toml", GOOD + text)
    [problem] = office.registry.problems
    assert problem.startswith("beat/jobs.toml")
    assert message in problem
    assert list(office.registry.jobs) == ["good"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[a]\npaused = True", "Write true or false"),
        (b"[a]\nevery = 15m", "line 2, column 11). Text goes in quotes"),
        ("[a]\ncommand = \u201ctrue\u201d".encode(), "curly quote"),
        ("[a]".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(office, content, message):
    office.write("beat/good.toml", GOOD)
    (office.root / "beat/bad.toml").write_bytes(content)
    [problem] = office.registry.problems
    assert ("beat/bad.toml" in problem, message in problem, list(office.registry.jobs)) == (
        True,
        True,
        ["good"],
    )


def test_doctor_names_a_file_that_is_not_read_for_its_mistyped_name(office):
    for name in ("beat/a.toml", "beat/b.tml", "beat/c.toml.bak", "policies/d.toml.txt"):
        office.write(name, "")
    warnings = [x.message for x in check_configuration(office) if "not read" in x.message]
    assert warnings == ["beat/b.tml is not read.", "policies/d.toml.txt is not read."]


def test_a_file_saved_on_windows_gives_the_same_jobs(office):
    text = "[a]\ncommand = '''\necho one\necho two\n'''"
    office.write("beat/jobs.toml", text)
    clean = office.registry.jobs["a"].policy
    (office.root / "beat/jobs.toml").write_bytes(
        b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    )
    assert office.registry.jobs["a"].policy == clean


def test_two_files_that_define_one_job_or_one_setting_are_both_named(office):
    office.write("beat/a.toml", GOOD)
    office.write("beat/b.toml", GOOD)
    assert office.registry.problems == [
        "beat/b.toml, line 1: job 'good': beat/a.toml has a job of that name too. Rename one."
    ]
    office.write("policies/more.toml", 'tz = "Asia/Tokyo"')
    assert "zone.toml: policies/more.toml sets tz too" in office.registry.problems[0]


def add(office, name, cron, move=False, **more):
    return scheduling.add(
        office, name, {"cron": cron, "command": "true", **more}, "jobs.toml", move=move
    )


def test_add_and_remove_keep_comments_and_shell_text(office):
    before = "# Mine.\n[first]  # the oldest\ncommand = 'true'\n\n# About good.\n" + GOOD
    office.write("beat/jobs.toml", before)
    line = """grep -q '\\d' "$HOME/x" # 100%\necho '''"""
    add(office, "new", "@daily", command=line)
    assert office.registry.jobs["new"].policy.command == line
    scheduling.remove(office, "new")
    assert (office.root / "beat/jobs.toml").read_text().strip() == before.strip()
    scheduling.remove(office, "first")
    assert "# About good.\n" + GOOD in (office.root / "beat/jobs.toml").read_text()


def test_add_writes_nothing_that_would_not_load(office):
    office.write("beat/jobs.toml", GOOD)
    for name, table in [
        ("good", {"cron": "@daily"}),
        ("new", {"cron": "0 0 31 2 *"}),
        ("new", {"at": "2020-01-01"}),
    ]:
        with pytest.raises(UsageError):
            scheduling.add(office, name, {"command": "true", **table}, "jobs.toml", move=False)
    assert (office.root / "beat/jobs.toml").read_text() == GOOD


def test_add_names_the_next_free_five_minutes_and_takes_them_if_asked(office):
    office.write("beat/jobs.toml", GOOD + '[often]\nevery = "5m"\ncommand = "true"\n')
    noticed = add(office, "a", "3 6 * * 1")
    assert (noticed.schedule, noticed.shares_with, noticed.free) == (
        "3 6 * * 1",
        ["good"],
        "8 6 * * 1",
    )
    assert [add(office, name, "0 6 * * *", move=True).schedule for name in "bc"] == [
        "5 6 * * *",
        "10 6 * * *",
    ]
    assert add(office, "d", "0 6 * * *", tz="Asia/Tokyo").shares_with == []


def test_automatic_staggering_gives_each_job_its_own_five_minutes_and_is_stable(office):
    def offsets(*names):
        text = "".join(f'[{name}]\ncron = "0 6 * * *"\ncommand = "true"\n' for name in names)
        office.write(
            "beat/jobs.toml",
            text + '[often]\ncron = "*/30 * * * *"\ncommand = "true"\n' + GOOD + "exact = true",
        )
        return {name: job.policy.offset / 60 for name, job in office.registry.jobs.items()}

    office.write("policies/stagger.toml", "stagger = true")
    assert offsets("m", "z") == {"good": 0, "often": 0, "m": 5, "z": 10}
    assert offsets("a", "m", "z") == {"good": 0, "often": 0, "m": 5, "z": 10, "a": 15}
    assert offsets("a", "z") == {"good": 0, "often": 0, "z": 10, "a": 15}
