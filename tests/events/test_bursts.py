"""Many events at once: in order, debounced, in batches, or refused."""

import json
from datetime import timedelta

from duly import approval, flow, limits
from duly.operations import runs

JOB = '[work]\non = "builds"\ncommand = "cat"\n'
HELD = '[work]\non = "builds"\nflow = "held"\n'


def send(desk, n, key="a", **more):
    return desk.post({"id": n, "key": key, **more}).json()["runs"][0]["run"]


def asking(desk):
    return [run.input["id"] for run in desk.runs() if "approval" in (run.reason or "")]


def outputs(desk):
    return [json.loads(run.output) for run in desk.runs() if run.state == "succeeded"]


def test_runs_are_independent_by_default_and_overlap_drops_none(desk):
    flow("held", approval())
    desk.open(jobs=HELD + 'overlap = "skip"')
    for n in range(3):
        send(desk, n)
    assert asking(desk) == [0, 1, 2]


def test_ordered_runs_go_one_at_a_time_for_each_key_whatever_the_last_one_came_to(desk):
    flow("held", approval())
    desk.open('key = "key"', HELD + "ordered = true")
    ids = [send(desk, n, key) for n, key in enumerate("aaba")]
    assert asking(desk) == [0, 2]
    desk.kit.approve(ids[0])
    assert asking(desk) == [1, 2]
    desk.kit.reject(ids[1])
    assert asking(desk) == [2, 3]


def test_a_debounce_runs_the_latest_event_of_each_key_once_all_is_quiet(desk):
    desk.open('key = "key"\ntime = "at"', JOB + 'debounce = "10s"')
    first, other = send(desk, 1, at=100), send(desk, 2, "b", at=100)
    desk.kit.advance(6)
    assert first == send(desk, 3, at=300) == send(desk, 4, at=200) != other
    desk.kit.advance(6)
    assert [x["id"] for x in outputs(desk)] == [2]
    desk.kit.advance(4)
    assert [x["id"] for x in outputs(desk)] == [3, 2]
    assert send(desk, 5, at=50) != first


def test_a_steady_stream_cannot_put_a_debounce_off_for_ever(desk):
    desk.open(jobs=JOB + 'debounce = "10s"\nmax_wait = "20s"')
    for n in range(4):
        send(desk, n)
        desk.kit.advance(7)
    assert [x["id"] for x in outputs(desk)] == [2]


def test_a_batch_starts_when_it_is_full_or_its_time_is_up(desk):
    desk.open(jobs=JOB + 'batch = 3\nmax_wait = "1m"')
    for n in (1, 2, 2, 3, 4, 5):
        send(desk, n, text="é" * 1000 * n)
    assert [[x["id"] for x in batch] for batch in outputs(desk)] == [[1, 2, 3]]
    desk.kit.advance(60)
    assert [len(x["text"]) for x in outputs(desk)[1]] == [4000, 5000]


def test_a_cancelled_batch_takes_no_more_events_and_a_retry_runs_what_it_had(desk):
    desk.open(jobs=JOB + "batch = 9")
    first = send(desk, 1)
    runs.cancel(desk.ledger, runs.find(desk.ledger, first))
    runs.retry(desk, runs.find(desk.ledger, first))
    send(desk, 2)
    desk.kit.advance(60)
    assert [[x["id"] for x in batch] for batch in outputs(desk)] == [[1], [2]]


def test_a_full_backlog_refuses_for_all_jobs_and_takes_the_event_once_there_is_room(desk):
    flow("held", approval())
    desk.open(jobs=HELD + 'backlog = 2\n[zoo]\non = "builds"\ncommand = "cat"')
    first, _ = send(desk, 1), send(desk, 2)
    assert desk.post({"id": 3, "key": "a"}, status=429).headers["retry-after"] == "10"
    assert (send(desk, 1), len(desk.runs("zoo"))) == (first, 2)
    desk.kit.approve(first)
    send(desk, 3)
    assert (asking(desk), len(desk.runs("zoo"))) == ([2, 3], 3)


def test_a_backlog_is_also_full_of_bytes(desk, monkeypatch):
    monkeypatch.setitem(vars(limits.BACKLOG_BYTES), "value", 10_000)
    flow("held", approval())
    desk.open(jobs=HELD)
    first, second = (send(desk, n, text="x" * 6000) for n in (1, 2))
    desk.post({"id": 3}, status=429)
    desk.kit.approve(first)
    desk.kit.approve(send(desk, 3))
    desk.kit.reject(second)
    assert desk.ledger.connection.call("KEYS", "duly:backlog*") == []


def test_a_full_batch_does_not_overtake_one_that_fell_due_while_no_worker_was_up(desk):
    desk.open(
        'key = "key"', '[work]\non = "builds"\ncommand = "cat >> seen"\nbatch = 2\nordered = true'
    )
    send(desk, 1)
    assert desk.ledger.connection.call("TTL", "duly:burst:work a") > 86_400
    desk.kit.now += timedelta(hours=1)
    send(desk, 2), send(desk, 3)
    desk.kit.advance(1)
    assert [x for x in (desk.root / "seen").read_text() if x.isdigit()] == ["1", "2", "3"]
