"""An edit is checked as a whole. A bad one raises an alert, and the last good files go on."""

import json

import pytest

from duly import flow, step
from duly.celery import registry
from duly.config import watcher
from duly.delivery.outbox import Outbox
from duly.errors import DefinitionError
from duly.jobs import scheduling
from duly.jobs.loader import current_policy
from duly.jobs.publisher import Publisher
from support import until

DAY = "2027-01-04T"
JOB = '[job]\ncron = "@hourly"\ncommand = "echo old"\n'
GOOD = {
    "beat/jobs.toml": JOB,
    "beat/more.toml": '[next]\nafter = "job"\ncommand = "cat"\ndeliver = "me"\n'
    '[agent]\non = "claw"\ncommand = "cat"\n',
    "policies/me.toml": '[channels.me]\ncommand = "true"\n'
    '[hooks.claw]\nprotocol = "openclaw"\nsecret = "${CLAW}"\nagents.main = "agent"\n',
}


def restart(office):
    """Start a scheduler, which knows only what the files and the ledger hold."""
    (publisher := Publisher(office.engine, office.clock))._publish_changes()
    return publisher


def alerts(office):
    return [x for _, batch in Outbox(office.ledger.connection).alerts() for x in batch]


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("beat/jobs.toml", "cron", "corn", "beat/jobs.toml, line 2"),
        ("beat/jobs.toml", "[job]", "[job", "is not valid TOML"),
        ("beat/jobs.toml", "[job]", "[task]", "after = 'job' names no job"),
        ("beat/more.toml", "[agent]", "[job]", "has a job of that name too"),
        ("beat/more.toml", "[agent]", "[bot]", "`agents` names 'agent'"),
        ("policies/me.toml", "command", "comand", "policies/me.toml, line 2"),
        ("policies/me.toml", "channels.me", "channels.you", "job 'next'"),
    ],
)
def test_a_bad_edit_is_told_once_and_none_of_it_counts_until_it_is_mended(
    office, file, old, new, said
):
    for name, text in GOOD.items():
        office.write(name, text)
    office.publish(at=DAY + "09:59Z")
    edited = GOOD | {"beat/jobs.toml": JOB.replace("old", "new")}
    for name, text in (edited | {file: edited[file].replace(old, new)}).items():
        office.write(name, text)
    for _ in range(2):
        restart(office)
    [alert] = alerts(office)
    assert said in alert["text"]
    office.tick(DAY + "10:00Z")
    assert office.kit.show(f"next@{DAY}10:00:00Z").output == "old\n"
    assert current_policy(office.engine.config, "job").command == "echo old"
    with pytest.raises(DefinitionError, match="go on as they last were"):
        office.run("job")

    office.write(file, edited[file])
    restart(office)
    assert [x["kind"] for x in alerts(office)] == ["recovered"]
    office.tick(DAY + "11:00Z")
    assert office.kit.show(f"next@{DAY}11:00:00Z").output == "new\n"
    assert not list(office.ledger.history.inbox())


def test_what_was_broken_from_outside_holds_up_no_edit(office):
    flow("mine", step(lambda: None, name="nothing").s())
    office.publish(JOB + '[other]\nflow = "mine"\n')
    del registry.tasks["mine"]
    office.publish(JOB.replace("old", "new") + '[other]\nflow = "mine"\n')
    assert (office.run("job").output, list(office.registry.faults)) == ("new\n", ["other"])


def test_an_edit_counts_once_a_file_that_it_lacked_is_there(office, monkeypatch):
    monkeypatch.setattr(watcher, "_RETRY_SECONDS", 0)
    office.write("beat/jobs.toml", JOB)
    publisher = restart(office)
    office.write("beat/more.toml", '[more]\nprompt_file = "more.md"\n')
    publisher._publish_changes()
    assert "more.md" in office.ledger.jobs.fault()
    assert office.engine.config.refused
    office.write("more.md", "Go.")
    until(lambda: publisher._publish_changes() or not office.ledger.jobs.fault())
    until(lambda: "beat/more.toml" in office.engine.config.beat)


def test_a_faulty_job_can_be_removed_although_it_is_not_in_force(office):
    office.publish(JOB)
    office.publish(JOB + '[bad]\ncomand = "true"\n')
    scheduling.remove(office, "bad")
    assert not office.registry.problems


@pytest.mark.parametrize("damage", ["", '{"beat": {"beat/jo', "null", "[1]", '{"beat": 1}'])
def test_a_damaged_copy_is_written_anew(office, damage):
    office.write(".duly/last-good.json", damage)
    office.publish(JOB)
    assert office.workspace.last_good()["beat"] == {"beat/jobs.toml": JOB}


def test_the_settings_that_an_earlier_release_saved_still_serve(office):
    saved = {"policies": {"policies/zone.toml": 'tz = "Asia/Tokyo"'}, "jobs": {"job": {}}}
    office.write(".duly/last-good.json", json.dumps(saved))
    office.write("beat/jobs.toml", JOB)
    office.write("policies/zone.toml", "tz = 5")
    assert office.registry.jobs["job"].policy.tz == "Asia/Tokyo"


def test_when_the_saved_settings_no_longer_load_the_error_is_about_the_files(office):
    office.write(".duly/last-good.json", json.dumps({"policies": {"policies/old.toml": "x = 1"}}))
    office.write("policies/zone.toml", "tz = 5")
    with pytest.raises(DefinitionError, match=r"policies/zone\.toml, line 1"):
        office.reread()


def test_a_job_that_was_never_good_is_not_taken_for_the_flow_of_its_name(office):
    flow("job", step(lambda: None, name="nothing").s())
    office.write("beat/jobs.toml", '[job]\nflow = "job"\nbudget = 0.01')
    with pytest.raises(DefinitionError, match=r"not known: beat/jobs\.toml, line 3"):
        current_policy(office.engine.config, "job")


def test_a_duplicate_name_hides_the_keys_of_neither_job(office):
    office.write("beat/a.toml", '[job]\ncommand = "true"\nqueue = "first"')
    office.write("beat/b.toml", '[job]\ncommand = "true"\nqueue = "second"')
    fault = "beat/b.toml, line 1: job 'job': beat/a.toml has a job of that name too. Rename one."
    for queue in ("first", "second"):
        assert office.registry.faults_with("queue", queue) == [fault]
