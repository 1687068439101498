from datetime import datetime

from duly import flow, step
from duly.jobs import overview, scheduling
from duly.operations import inbox

HOURLY = """
[hourly]
cron = "0 * * * *"
flow = "work"
"""


def worker(calls):
    @step
    def work(value=None):
        calls.append(value)
        return "x" * 5000

    flow("work", work.s())


def backfill(office):
    span = map(datetime.fromisoformat, ("2027-03-01T00:30Z", "2027-03-09T00:30Z"))
    return scheduling.backfill(office, "hourly", *span)


def test_why_and_list_account_for_archived_slots(office, retain):
    worker([])
    office.publish(HOURLY, at="2027-03-01T00:30Z")
    office.tick("2027-03-01T01:00Z")
    office.tick("2027-03-01T03:00Z")
    office.publish("[hourly]\nflow = 'work'")
    before = overview.why(office, "hourly", 10)

    assert retain() == 0

    assert overview.why(office, "hourly", 10) == before
    assert [slot.state for slot in before] == ["succeeded", "missed", "succeeded"]
    assert overview.overview(office, "hourly")[0].last_run.id == before[0].run
    connection = office.ledger.connection
    assert all(connection.call("TTL", key) > 0 for key in connection.call("KEYS", "duly:graph:*"))


def test_a_backfill_runs_only_the_archived_slots_that_were_passed_over(
    office, either_database, retain
):
    worker(calls := [])
    office.publish(HOURLY, at="2027-03-01T00:30Z")
    office.tick("2027-03-01T01:00Z")
    office.tick("2027-03-09T00:00Z")  # an outage, of which the first part has one record
    assert (retain("40d"), len(calls)) == (0, 2)

    assert len(backfill(office)) == 8 * 24 - 2

    office.kit.settle()
    assert len(calls) == 8 * 24
    recorded = [slot for slot in overview.why(office, "hourly", 1000) if slot.run]
    assert sum(slot.slots for slot in recorded) == 8 * 24
    assert {slot.state for slot in recorded} == {"succeeded"}


def test_an_archived_slot_does_not_run_again_even_if_history_has_lost_it(office, retain):
    worker(calls := [])
    once = "[hourly]\nat = '2027-03-01T01:00'\nflow = 'work'\nmax_late = '100d'"
    office.publish(once, at="2027-03-01T00:30Z")
    office.tick("2027-03-01T01:00Z")
    office.publish("")
    assert retain() == 0
    office.ledger.store.database().query("DELETE FROM runs")

    office.publish(once)
    office.tick("2027-03-10T00:00Z")

    assert (backfill(office), len(calls)) == ([], 1)


def test_a_published_job_keeps_its_graphs_when_all_its_runs_have_gone(office, retain):
    worker([])
    office.publish(HOURLY + "[next]\nafter = 'hourly'\nflow = 'work'", at="2027-03-01T00:30Z")
    office.tick("2027-03-01T01:00Z")
    assert retain() == 0
    connection = office.ledger.connection
    assert {connection.call("TTL", key) for key in connection.call("KEYS", "duly:graph:*")} == {-1}


def test_a_follower_under_review_keeps_the_run_whose_output_it_reads(office, retain):
    worker([])
    faults = [ValueError("once")]

    @step
    def flaky(text):
        if faults:
            raise faults.pop()
        return len(text)

    flow("flaky", flaky.s())
    office.publish("[a]\nflow = 'work'\n[b]\nafter = 'a'\nflow = 'flaky'\non_failure = 'review'")
    office.run("a")

    assert retain() == 2

    inbox.decide(office, inbox.items(office.ledger)[0], approved=True)
    assert office.kit.show("b").output == 5000
    assert retain() == 0


def test_retrying_an_archived_run_does_not_start_its_follower_again(office, retain):
    worker(calls := [])
    office.publish("[a]\nflow = 'work'\n[b]\nafter = 'a'\nflow = 'work'")
    run = office.run("a")
    assert retain() == 0
    assert office.kit.retry(run, from_step="work").state == "succeeded"
    assert calls == [None, "x" * 5000, None]


def test_the_follower_of_an_earlier_run_with_the_same_id_is_not_taken_for_its_own(office, retain):
    worker(calls := [])
    office.publish("[a]\ncommand = 'test ! -e bad && echo hi'\n[b]\nafter = 'a'\nflow = 'work'")
    new_run = office.registry.jobs["a"].prepare_run(office.kit.engine)
    office.ledger.runs.submit(new_run, "nightly")
    assert retain("31d") == 0
    office.ledger.connection.call("DEL", "duly:id:nightly")  # keys expire by the real clock
    (office.root / "bad").touch()
    run = office.kit.show(office.ledger.runs.submit(new_run, "nightly"))
    (office.root / "bad").unlink()

    assert (run.state, office.kit.retry(run).state, len(calls)) == ("failed", "succeeded", 2)
