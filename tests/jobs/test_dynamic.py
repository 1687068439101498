"""Jobs that `schedules.put` makes are jobs like any other, and live in the ledger."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from duly import flow, limits, schedules, slot_time, step
from duly.errors import Conflict, DefinitionError, InvalidValue, NotFound, UsageError
from duly.jobs import health, overview, renaming, scheduling
from duly.jobs.app import Jobs
from duly.jobs.publisher import Publisher

DAILY = {"flow": "digest", "cron": "0 8 * * *", "input": {"customer": "c"}}


@pytest.fixture
def sent(office):
    sent = []

    @step
    def digest(customer: str) -> None:
        assert customer != "broken"
        sent.append((customer, f"{slot_time():%d %H:%M}"))

    flow("digest", digest.s())
    office.kit.now = datetime.fromisoformat("2027-03-01T12:00Z")
    return sent


@pytest.fixture
def look(office):
    """Have one scheduler look for changes, as it does a few times a second."""
    return Publisher(office.engine, office.clock)._publish_changes


def put(customer, **options):
    schedules.put(f"digest-{customer}", **DAILY | {"input": {"customer": customer}} | options)


def test_each_customer_has_a_job_in_their_own_zone(office, sent, look):
    look()
    put("tokyo", tz="Asia/Tokyo", tags={"customer": "tokyo"})
    put("paris", tz=ZoneInfo("Europe/Paris"))
    put("gone", cron=None, every=timedelta(hours=1))
    look()
    assert schedules.remove("digest-gone") and not schedules.remove("digest-gone")
    office.tick("2027-03-01T23:00Z")
    office.tick("2027-03-02T07:00Z")
    assert sent == [("tokyo", "02 08:00"), ("paris", "02 08:00")]

    put("tokyo", tz="Asia/Tokyo", cron="0 9 * * *")
    schedules.remove("digest-paris")
    put("paris", tz="Europe/Paris")
    look()
    office.tick("2027-03-03T00:00Z")
    office.tick("2027-03-03T07:00Z")
    assert sent[2:] == [("tokyo", "03 09:00"), ("paris", "03 08:00")]
    assert sorted(office.ledger.jobs.published()) == ["digest-paris", "digest-tokyo"]
    assert [x.options["cron"] for x in schedules.list()] == ["0 8 * * *", "0 9 * * *"]
    assert schedules.list("digest-t") == [schedules.get("digest-tokyo")]
    assert schedules.list("*") == [] and schedules.get("digest-gone") is None
    first = office.kit.show(overview.why(office, "digest-tokyo", 9)[-1].run)
    assert first.tags == {"customer": "tokyo"}


def test_it_survives_a_deploy_and_loses_no_slot_while_no_scheduler_runs(office, sent):
    put("a")
    office.publish('[other]\ncommand = "true"', at="2027-03-02T09:00Z")
    office.tick("2027-03-02T09:00Z")
    office.restart()
    office.publish("")
    office.tick("2027-03-03T08:00Z")
    assert sent == [("a", "02 08:00"), ("a", "03 08:00")]


def test_it_is_listed_paused_watched_run_and_removed_like_any_job(office, sent, look):
    put("a", paused=True)
    put("broken")
    look()
    office.tick("2027-03-02T08:00Z")
    a, broken, _ = overview.overview(office, ["digest-a", "digest-broken", "digest"])
    assert (a.paused, a.source, broken.trouble.state) == (True, "the ledger", "failing")

    scheduling.resume(office, [scheduling.job_registry(office).get("digest-a")])
    scheduling.pause(office, ["digest-broken"])
    put("broken", description="Put again, it stays paused.")
    assert [x.paused for x in schedules.list()] == [False, True]
    look()
    office.tick("2027-03-03T08:00Z")
    assert office.slots("digest-a", "%d") == [("02", "skipped"), ("03", "succeeded")]
    assert office.slots("digest-broken", "%d") == [("02", "failed"), ("03", "skipped")]
    assert office.run("digest-a").state == "succeeded"
    assert Jobs().prepare_run(office.engine, "digest-a", None).name == "digest-a"
    with pytest.raises(UsageError, match=r"made by schedules\.put"):
        renaming.rename(office, "digest-a", "other")

    assert scheduling.remove(office, "digest-broken") == "the ledger"
    look()
    assert not health.troubles(office.ledger) and not office.ledger.jobs.paused()


def test_its_flow_may_be_given_as_itself(office):
    schedules.put("tidy-up", flow=flow("tidy")(lambda: None), every="1d")
    assert schedules.get("tidy-up").options == {"every": "1d", "flow": "tidy"}


def test_it_can_follow_another(office, sent, look):
    schedules.put("first", command="echo one", every="1d")
    look()
    schedules.put("second", command="cat", after="first")
    look()
    office.tick("2027-03-02T00:00Z")
    assert office.slots("second") == [("00:00", "succeeded")]
    with pytest.raises(DefinitionError, match="goes round in a circle"):
        schedules.put("first", command="cat", after="second")
    with pytest.raises(Conflict, match="'second' runs after 'first'"):
        schedules.remove("first")
    schedules.remove("second")
    look()
    office.tick("2027-03-03T00:00Z")
    assert len(list(office.ledger.history.runs("second"))) == 1 < len(office.slots("first"))


def test_a_wrong_job_is_refused_by_the_key_that_is_wrong(office, sent, monkeypatch):
    office.publish('[nightly]\ncommand = "true"')
    for name, options, error, words in [
        ("a b", {}, DefinitionError, "cannot be a name"),
        ("a", {"timezone": "UTC"}, DefinitionError, "Job 'a': unknown option .*mean 'tz'"),
        ("a", {"tz": "Tokyo"}, DefinitionError, "tz = 'Tokyo'.*Asia/Tokyo"),
        ("a", {"cron": "0 25 * * *"}, DefinitionError, "cron = "),
        ("a", {"flow": "digets"}, NotFound, "Did you mean 'digest'"),
        ("a", {"input": {"customer": 7}}, InvalidValue, "customer"),
        ("a", {"input": {"customer": "x" * 70_000}}, InvalidValue, "DULY_MAX_JOB_BYTES"),
        ("a", {"deliver": "nobody"}, DefinitionError, "nobody"),
        ("a", {"cron": None, "at": "2020-01-01T09:00"}, InvalidValue, "never fire"),
        ("a", {"cron": None, "on": "push"}, DefinitionError, "is for a job in a file"),
        ("a", {"cron": None, "after": "nightly"}, DefinitionError, "is a file's job"),
        ("a", {"cron": None, "after": "nothing"}, DefinitionError, "names no job"),
        ("nightly", {}, Conflict, r"beat/jobs\.toml already has a job 'nightly'"),
        ("digest", {}, Conflict, "A flow or a step is named"),
    ]:
        with pytest.raises(error, match=words):
            schedules.put(name, **DAILY | options)
    with pytest.raises(Conflict, match="Remove it there"):
        schedules.remove("nightly")
    office.write("beat/jobs.toml", "")  # as on a host that lacks the scheduler's files
    with pytest.raises(Conflict, match=r"beat/jobs\.toml already has"):
        schedules.put("nightly", **DAILY)
    assert schedules.list() == []

    monkeypatch.setitem(vars(limits.JOBS), "value", 1)
    put("a"), put("a", tz="UTC")
    with pytest.raises(InvalidValue, match="DULY_MAX_JOBS"):
        put("b")
    with pytest.raises(UsageError, match="the ledger already has a job"):
        scheduling.add(office, "digest-a", DAILY, "jobs.toml", move=False)


def test_a_file_that_takes_its_name_raises_an_alert_and_replaces_nothing(office, sent, look):
    put("a")
    look()
    office.write("beat/jobs.toml", '[digest-a]\ncommand = "echo file"\ncron = "0 8 * * *"')
    look()
    assert "beat/jobs.toml has a job of that name too" in office.ledger.jobs.fault()
    office.tick("2027-03-02T08:00Z")
    schedules.remove("digest-a")
    look()
    office.tick("2027-03-03T08:00Z")
    assert (sent, len(office.slots("digest-a"))) == ([("a", "02 08:00")], 2)
    assert not office.ledger.jobs.fault()


def test_a_scheduler_follows_a_ledger_that_has_been_put_back(office, sent, look):
    call, keys = office.ledger.connection.call, ("duly:dynamic", "duly:dynamic:changes")
    put("a")
    saved = [call("DUMP", key) for key in keys]
    schedules.remove("digest-a"), put("b")
    look()
    for key, dump in zip(keys, saved, strict=True):
        call("RESTORE", key, 0, dump, "REPLACE")
    look()
    assert list(office.ledger.jobs.published()) == ["digest-a"]
