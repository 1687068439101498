"""A job keeps all that is its own under a new name, whether `duly rename` or an editor gives it."""

import re
import tomllib
from datetime import datetime

import pytest

from duly import current_run, flow, step, wait_for
from duly.errors import UsageError
from duly.jobs import editing, health, renaming, scheduling
from duly.jobs.toml_text import with_name
from duly.ledger import scans
from duly.ledger.renames import Renames
from duly.operations import inbox
from support.provider import Reply

DAY = "2027-01-04T"
JOBS = """# old does the work
[old]
cron = "@hourly"
command = "echo $DULY_JOB >> ran"
[next]
after = "old"
command = "echo $DULY_JOB >> followed"
"""


def by_command(office, old="old", new="new"):
    renaming.rename(office, old, new)


def by_hand(office, old="old", new="new"):
    text = (office.root / "beat/jobs.toml").read_text()
    office.publish(text.replace(f"[{old}]", f"[{new}]").replace(f'"{old}"', f'"{new}"'))


either_way = pytest.mark.parametrize("rename", [by_command, by_hand])


def lines(office, name):
    return (office.root / name).read_text().split()


def history(office, name):
    return [(run["id"], run["name"]) for run in office.ledger.history.runs(name)]


def kept_under(office, name):
    """Return the keys, and the fields of hashes, that have a name other than as part of a run's id."""
    connection, word = office.ledger.connection, re.compile(rf"\b{name}\b(?!@)")
    keys = {key.decode() for key in scans.keys_starting(connection, "")} - {"duly:renamed"}
    hashes = [key for key in keys if connection.call("TYPE", key) == b"hash"]
    fields = [f"{key} {field}" for key in hashes for field in scans.fields(connection, key)]
    return [x for x in (*keys, *fields) if word.search(x) and not x.startswith("duly:slots:")]


@either_way
def test_every_slot_runs_once_and_the_history_follows_even_from_the_archive(office, retain, rename):
    office.publish(JOBS, DAY + "08:59Z")
    office.tick(DAY + "09:00Z")
    retain("30m", after=1)
    office.tick(DAY + "10:00Z")
    office.kit.now = datetime.fromisoformat(DAY + "11:00:01Z")  # due, and not yet recorded
    rename(office)
    office.tick(DAY + "11:00:02Z")
    office.publish()
    office.tick(DAY + "12:00Z")
    assert scheduling.backfill(office, "new", datetime.fromisoformat(DAY + "09:00Z"), None) == []
    assert scheduling.run_slot(office, "new", DAY + "09:00") == f"old@{DAY}09:00:00Z"
    assert (lines(office, "ran"), len(lines(office, "followed"))) == (["old"] * 2 + ["new"] * 2, 4)
    ids = [f"{x}:00:00Z" for x in (f"new@{DAY}12", f"new@{DAY}11", f"old@{DAY}10", f"old@{DAY}09")]
    for _ in range(2):
        assert (history(office, "new"), history(office, "old")) == ([(x, "new") for x in ids], [])
        retain(0)
    assert (kept_under(office, "old"), inbox.items(office.ledger)) == ([], [])


@either_way
def test_it_stays_paused_staggered_and_known_to_be_failing(office, rename):
    office.write("policies/stagger.toml", "stagger = true")
    job = '[old]\ncron = "0 6 * * *"\ncommand = "false"\non_failure = "review"\n'
    office.publish('[first]\ncron = "0 6 * * *"\ncommand = "true"\n' + job, DAY + "05:00Z")
    office.publish(job)
    office.tick(DAY + "06:05Z")
    scheduling.pause(office, ["old"])
    rename(office)
    assert (office.ledger.jobs.paused(), office.registry.jobs["new"].policy.offset) == (
        {"new"},
        300,
    )
    scheduling.resume(office, [office.registry.jobs["new"]])
    assert {k: x.state for k, x in health.troubles(office.ledger).items()} == {"new": "failing"}
    assert [(x.name, x.kind) for x in inbox.items(office.ledger)] == [("new", "review")]
    assert kept_under(office, "old") == []


@either_way
def test_open_runs_keep_their_state_their_turn_and_their_followers(office, rename):
    @step
    def count(_: object) -> int:
        if current_run().state.get("n") == 1:  # in the middle of a step
            rename(office)
        current_run().state["n"] = current_run().state.get("n", 0) + 1
        return current_run().state["n"]

    flow("counting", wait_for("go:{run_id}") | count.s())
    office.publish(
        JOBS.replace('command = "echo $DULY_JOB >> ran"', 'flow = "counting"\noverlap = "queue"')
    )
    runs = [office.run("old").id for _ in range(3)]
    for run in runs[:2]:
        office.kit.emit(f"go:{run}")
        office.kit.settle()
    runs.append(office.run("new").id)
    assert "the last run of new" in office.kit.show(runs[3]).reason
    for run in runs[2:]:
        office.kit.emit(f"go:{run}")
    assert [(x.name, x.output) for x in map(office.kit.show, runs)] == [
        ("new", n) for n in (1, 2, 3, 4)
    ]
    assert (len(lines(office, "followed")), kept_under(office, "old")) == (4, [])


def test_a_follower_that_is_renamed_while_the_job_before_it_waits_runs_once(office):
    flow("waiting", wait_for("go"))
    office.publish(JOBS.replace('command = "echo $DULY_JOB >> ran"', 'flow = "waiting"'))
    run = office.run("old")
    by_command(office, "next", "then")
    office.kit.emit("go")
    assert (office.kit.show(run).state, lines(office, "followed")) == ("succeeded", ["then"])


def test_spend_counts_under_the_new_name_also_for_a_call_in_flight(home, provider):
    def answer(request):
        if len(provider.requests) == 2:
            renaming.rename(deployment, "job", "new")
        return Reply()

    deployment, provider.answer = home.deployment, answer
    home.job()
    costs = [home.run(name).cost_usd for name in ("job", "job", "new")]
    accounts = [
        (field, value)
        for key in scans.keys_starting(home.ledger.connection, "duly:spend:", "duly:costs:")
        for field, value in scans.fields(home.ledger.connection, key.decode()).items()
    ]
    assert {field for field, _ in accounts} == {"", "new", "new local/tiny"}
    assert {tuple(re.findall(rb'"(\w*usd)":(\d+)', x)) for field, x in accounts if field} == {
        ((b"usd", b"%d" % round(sum(costs) * 1e9)),),
        (),  # the count of its runs
    }


@pytest.mark.parametrize("finisher", [by_command, lambda office: office.publish()])
@pytest.mark.parametrize("step_name", ["begin", "finish"])
def test_an_interrupted_rename_is_finished(office, monkeypatch, step_name, finisher):
    office.publish(JOBS, DAY + "09:59Z")
    office.tick(DAY + "10:00Z")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Renames, step_name, lambda *_: 1 / 0)
        by_command(office)
    finisher(office)
    office.tick(DAY + "11:00Z")
    assert (len(history(office, "new")), lines(office, "ran")) == (2, ["old", "new"])


def test_a_rename_that_stopped_between_two_files_is_finished_and_one_that_fails_is_undone(
    office, monkeypatch
):
    office.write("beat/more.toml", '[more]\nafter = "old"\ncommand = "true"\n')
    office.publish(JOBS)
    write = editing._write
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="cannot be written"):
        patch.setattr(
            editing, "_write", lambda x, text: write(x / "?" if "more" in text else x, text)
        )
        by_command(office)
    assert (office.root / "beat/jobs.toml").read_text() == JOBS
    by_hand(office)
    assert renaming.rename(office, "old", "new").files == ["beat/more.toml"]
    assert not office.registry.problems


def test_a_name_can_be_taken_back_and_given_to_another_job(office):
    office.publish(JOBS, DAY + "09:59Z")
    for hour, old, new in ((10, "old", "new"), (11, "new", "old"), (12, "old", "last")):
        office.tick(f"{DAY}{hour}:00Z")
        by_command(office, old, new)
    scheduling.add(office, "old", {"every": "1h", "command": "true"}, "more.toml", move=False)
    office.publish(at=DAY + "12:30Z")
    office.tick(DAY + "13:00Z")
    assert [len(history(office, name)) for name in ("last", "old", "new")] == [4, 1, 0]


def test_a_rename_is_recognised_by_the_first_scheduler_that_ever_runs(office):
    office.write("beat/jobs.toml", JOBS)
    scheduling.pause(office, ["old"])
    office.write("beat/jobs.toml", JOBS.replace("old", "new"))
    office.run("new")
    office.publish()
    assert office.ledger.jobs.paused() == {"new"}


@pytest.mark.parametrize("reused", ["", '[old]\ncron = "@daily"\ncommand = "./other.sh"'])
def test_the_owner_hears_of_a_pause_that_passes_to_a_job_by_a_guess(office, reused):
    office.publish('[old]\ncron = "@hourly"\ncommand = "./old.sh"')
    scheduling.pause(office, ["old"])
    office.publish('[new]\ncron = "@daily"\ncommand = "./old.sh"\n' + reused)
    assert "new" in office.ledger.jobs.paused()
    assert "duly resume new" in office.ledger.notices.get("paused:new")["text"]


def test_a_paused_job_that_may_have_been_renamed_stays_paused_and_its_owner_is_told(office):
    office.publish('[old]\ncron = "@hourly"\ncommand = "./old.sh"')
    scheduling.pause(office, ["old"])
    office.publish('[new]\ncron = "@hourly"\ncommand = "./new.sh"')
    [item] = inbox.items(office.ledger)
    assert "duly rename old new" in office.ledger.notices.get("renamed:old")["text"]
    assert (item.name, "new" in office.ledger.jobs.paused()) == ("old", True)
    by_command(office)
    assert (office.ledger.jobs.paused(), inbox.items(office.ledger)) == ({"new"}, [])


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("old", "next", "already has a job"),
        ("odl", "new", "Did you mean 'old'"),
        ("gone", "old", "No job is named 'gone'"),
        ("old", "a b", "cannot be a name"),
    ],
)
def test_a_rename_that_cannot_be_meant_changes_nothing(office, old, new, said):
    office.publish(JOBS)
    with pytest.raises(UsageError, match=said):
        by_command(office, old, new)
    assert (office.root / "beat/jobs.toml").read_text() == JOBS


def test_a_hooks_agent_follows_and_other_mentions_are_listed(office):
    hook = '[hooks.old]\nprotocol = "openclaw"\nsecret = "${A}"\nagents = { old = "old" }\n'
    office.write("policies/hooks.toml", hook)
    office.publish('[old]\non = "old"\ncommand = "true"\n')
    renamed = renaming.rename(office, "old", "new")
    assert (office.root / "policies/hooks.toml").read_text() == hook.replace('"old"', '"new"')
    assert renamed.mentions[0] == "beat/jobs.toml, line 2"


@pytest.mark.parametrize("old", ["old", "after"])
@pytest.mark.parametrize("new", ["new", "v1.2", "café"])
def test_only_references_change_however_the_toml_is_written(old, new):
    text = """b = { after = 'JOB', command = "JOB" }  # "JOB"
c.after = "JOB"
[ "JOB" ]
prompt = '''
[JOB]
after = "JOB"
'''
[JOB.env]
JOB = "JOB"
[[JOB.verify]]
command = "JOB"
[JOB-2]
after = \"\"\"JOB\"\"\"
""".replace("JOB", old)
    changed, expected = with_name(text, old, new, [(), ("*", "after")], "file"), tomllib.loads(text)
    expected[new] = expected.pop(old)
    for name in ("b", "c", f"{old}-2"):
        expected[name]["after"] = new
    assert (tomllib.loads(changed), f'# "{old}"' in changed) == (expected, True)
