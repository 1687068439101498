"""`adopt(app, durable=True)`, on the real scripts, with Celery's Redis backend or another."""

import contextvars
import json
import subprocess
import threading
from datetime import UTC, datetime
from functools import partial
from unittest.mock import MagicMock

import kombu
import pytest
import redis
from celery import Celery, Task, chain, chord, group, signals
from celery.app.control import Control
from celery.exceptions import (
    ChordError,
    Ignore,
    Reject,
    TaskRevokedError,
    TimeLimitExceeded,
    WorkerLostError,
)
from kombu.exceptions import OperationalError

from duly import adopt, flow
from duly.celery import remote_control
from duly.celery.durable import intake, reminders
from duly.celery.engine import Engine
from duly.errors import DulyError, Unavailable, UsageError
from duly.ledger import Ledger, saving
from duly.ledger.work import Commit
from duly.operations import runs
from duly.worker import execute
from duly.worker.config import WorkerConfig
from duly.worker.failures import failure
from support import free_port

on_any_backend = pytest.mark.parametrize("backend", ["redis", "redis/1", "cache+memory://"])
killed = partial(Commit, outcome="interrupted", reason="killed", charged=True)


@pytest.fixture
def backend():
    return "redis"


@pytest.fixture
def app(monkeypatch, server, backend):
    monkeypatch.setattr(Engine, "current", None)
    url = {"redis": server.url, "redis/1": server.url.removesuffix("0") + "1"}.get(backend, backend)
    app = Celery(set_as_current=False, broker=server.url, backend=url)
    assert app.backend  # as if some import had used it already
    monkeypatch.setattr("celery._state._tls.current_app", app)
    yield adopt(app, durable=True)
    if backend.startswith("redis"):  # or each result would try to unsubscribe as it is collected
        app.backend.result_consumer.cancel_for = lambda task_id: None


@pytest.fixture
def task(task):
    def define(function=None, **options):
        if function is None:
            return partial(define, **options)
        function.__name__ = options.get("name", function.__name__)  # Celery takes no <lambda>
        return task(function, **options)

    return define


@pytest.fixture
def add(task):
    return task(lambda a, b=0: a + b, name="add")


@pytest.fixture
def collect(task):
    return task(lambda values: values, name="collect")


@pytest.fixture
def heard():
    return []


@pytest.fixture
def note(task, heard):
    return task(lambda value=None: heard.append(value), name="note")


@pytest.fixture
def client(server):
    return redis.Redis.from_url(server.url)


@pytest.fixture
def lose(monkeypatch):
    """`lose(name)` has the next attempt of that task run to its end, and die before its commit."""

    def lose(name, instead=killed):
        def run(attempt):
            commit = real(attempt)
            if attempt.node.step != name:
                return commit
            monkeypatch.setattr(execute, "run", real)
            return instead(attempt.claim)

        real = execute.run
        monkeypatch.setattr(execute, "run", run)

    return lose


def settled(kit, result):
    kit.settle()
    return result.get(timeout=5)


@on_any_backend
def test_each_task_of_a_canvas_is_a_run_and_none_is_in_the_broker(kit, add, collect, client):
    inner = chord([add.s(1), add.s(2)], collect.s())
    result = (add.s(1, 1) | group(add.s(10), add.s(20) | add.s(1), inner) | collect.s()).delay()
    assert not client.exists("celery")
    assert settled(kit, result) == [12, 23, [3, 4]]
    listed = runs.recent(kit.ledger, runs.Filter(), 100, full=True)
    assert [x.state for x in listed] == ["succeeded"] * 8
    assert kit.show(result.id).output == [12, 23, [3, 4]]
    assert [1, 1] in [x.input for x in listed]


def test_adopting_connects_to_nothing_and_a_call_fails_as_without_a_broker(monkeypatch):
    monkeypatch.setattr(Engine, "current", None)
    app = adopt(Celery(set_as_current=False), durable=True)
    assert not app.configured
    app.conf.broker_url = f"redis://127.0.0.1:{free_port()}"
    with pytest.raises(OperationalError):
        app.tasks["celery.accumulate"].delay()


def test_the_request_has_the_messages_fields_and_headers(kit, task):
    @task(bind=True)
    def look(self):
        request = self.request
        fields = request.id, request.headers, request.stamps, request.delivery_info["routing_key"]
        return [*fields, request.timelimit]

    def add_header(headers, **_):
        headers["tenant"] = "acme"

    signals.before_task_publish.connect(add_header)
    signature = look.s().set(task_id="mine", queue="slow", time_limit=9)
    signature.stamp(order=7)
    result = signature.delay()
    signals.before_task_publish.disconnect(add_header)
    assert settled(kit, result) == ["mine", {"tenant": "acme"}, {"order": 7}, "slow", [9, None]]


@pytest.mark.parametrize("options", [{}, {"serializer": "pickle"}, {"compression": "gzip"}])
def test_values_travel_in_the_format_that_celery_chose(kit, app, note, heard, options):
    app.conf.accept_content = ["json", "pickle"]
    value = [datetime(2027, 1, 1, tzinfo=UTC), b"\xff", "\ud800", 2**80, "x" * 5000]
    value += [{1, 2}] * ("serializer" in options)
    note.apply_async([value], **options)
    kit.settle()
    assert heard == [value]


def test_a_format_that_the_app_does_not_accept_is_never_decoded(kit, note, heard):
    result = note.apply_async([1], serializer="pickle")
    assert "ContentDisallowed" in kit.show(result.id).error
    assert (result.state, heard) == ("FAILURE", [])


def test_a_countdown_and_a_retry_wait_in_the_ledger(kit, task, heard):
    @task(bind=True)
    def flaky(self, n):
        heard.append(n)
        if n < 2:
            raise self.retry((n + 1,), countdown=7200)
        return self.request.retries

    result = flaky.apply_async((0,), countdown=3600)
    kit.advance(3500)
    assert (heard, result.state) == ([], "PENDING")
    kit.advance(200)
    assert (heard, result.state) == ([0], "RETRY")
    assert settled(kit, result) == 2
    assert [x.id for x in runs.recent(kit.ledger, runs.Filter(), 9, full=False)] == [result.id]


def test_two_messages_with_one_id_both_run(kit, note, heard):
    for value in (1, 2):
        note.apply_async([value], task_id="same")
    kit.settle()
    note.apply_async([3], task_id="same")
    kit.settle()
    assert heard == [1, 2, 3]


def test_priorities_keep_celerys_order(kit, note, heard):
    for priority in (9, 3, None):
        note.apply_async([priority], priority=priority)
    kit.settle()
    assert heard == [None, 3, 9]


def test_what_follows_a_task_is_recorded_only_with_its_result(kit, task, note, heard, lose):
    @task(acks_late=True)
    def work():
        note.delay("from the body")
        return "linked"

    lose(work.name)
    (work.s() | note.s()).delay()
    kit.settle()
    assert sorted(heard) == ["from the body", "from the body", "linked"]


def test_a_replacement_is_recorded_once(kit, task, add, collect, lose):
    @task(bind=True, acks_late=True)
    def fan_out(self):
        return self.replace(group(add.s(1), add.s(2)))

    lose(fan_out.name)
    assert settled(kit, (fan_out.s() | collect.s()).delay()) == [1, 2]
    assert len(runs.recent(kit.ledger, runs.Filter("add"), 9, full=False)) == 2


@pytest.mark.parametrize("backend", ["redis", "redis/1"])
def test_hooks_read_the_result_before_it_is_committed(kit, app, task, heard):
    class Watching(Task):
        def on_success(self, value, task_id, *_):
            stored = app.backend.client.exists(f"celery-task-meta-{task_id}")
            heard.append((self.AsyncResult(task_id).state, stored))

    task(lambda: 1, name="one", base=Watching).delay()
    kit.settle()
    assert heard == [("SUCCESS", 0)]


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_an_interrupted_task_waits_in_the_inbox(kit, add, note, heard, lose, answer):
    lose("add")
    result = add.apply_async((1, 2), link_error=note.s())
    assert (kit.show(result.id).state, result.state) == ("waiting", "PENDING")
    getattr(kit, answer)(result.id)
    if answer == "approve":
        assert (result.get(), heard) == (3, [])
    else:
        assert (type(result.result), heard) == (WorkerLostError, [result.id])


@pytest.mark.parametrize("setting, state", [("rerun", "SUCCESS"), ("fail", "FAILURE")])
def test_one_setting_decides_what_an_interruption_does(kit, app, add, lose, setting, state):
    app.conf.duly_interrupted = setting
    lose("add")
    result = add.delay(1)
    kit.settle()
    assert result.state == state


def test_a_workers_log_tells_once_of_each_task_in_the_inbox(kit, add, lose, caplog):
    lose("add")
    result = add.delay(1)
    kit.settle()
    reminders.log_new(kit.ledger, reminders.log_new(kit.ledger, set()))
    assert caplog.text.count(f"Run {result.id} waits in `duly inbox`. add was interrupted") == 1


def test_git_ignores_the_history_of_an_adopted_app(server, tmp_path):
    subprocess.run(["git", "init", "-q", project := tmp_path / "project"], check=True)
    Ledger.at(server.url, project).store.database()
    assert (project / ".duly/history.sqlite").exists()
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=project) == b""


def test_a_wrong_setting_is_named(kit, app, add):
    app.conf.duly_interrupted = "again"
    with pytest.raises(UsageError, match="duly_interrupted is 'again'"):
        add.delay(1)


@on_any_backend
def test_a_chord_joins_once_though_its_last_part_dies(kit, task, add, note, heard, lose, client):
    last = task(lambda: "last", name="last", acks_late=True)
    lose("last")
    chord([add.s(1), last.s()], note.s()).delay()
    kit.settle()
    assert heard == [[1, "last"]]
    assert [client.hkeys(key) for key in client.keys("duly:chord:*")] == [[b"joined"]]


@pytest.mark.parametrize("in_a_chain", [False, True])
@pytest.mark.parametrize("fate", ["expires", "is revoked", "overruns", "is lost"])
def test_a_chord_fails_when_a_part_never_returns(
    kit, app, task, add, collect, note, heard, lose, fate, in_a_chain
):
    app.conf.duly_interrupted = "fail"
    part = task(lambda: 1, name="part").s().set(task_id="part")
    if fate == "expires":
        part.set(countdown=60, expires=30)
    elif fate == "overruns":
        lose("part", lambda claim: failure(claim, TimeLimitExceeded(1), None))
    elif fate == "is lost":
        lose("part")
    header = [add.s(1), part | add.s(1) if in_a_chain else part]
    result = chord(header, collect.s().on_error(note.si("errback"))).delay()
    if fate == "is revoked":
        app.control.revoke("part")
    kit.settle()
    assert (type(result.result), heard) == (ChordError, ["errback"])
    cause = {"overruns": TimeLimitExceeded, "is lost": WorkerLostError}.get(fate, TaskRevokedError)
    assert type(app.AsyncResult("part").result) is cause


def test_a_failed_chords_body_is_stored_as_failed_before_workers_hear_that_it_is_revoked(
    kit, task, collect, heard, client, monkeypatch
):
    body = group(collect.s().set(task_id="first"), collect.s())
    chord([task(lambda: 1 / 0, name="fail").s()], body).delay()
    stored = partial(client.exists, "celery-task-meta-first")
    monkeypatch.setattr(Control, "broadcast", lambda *_, **__: heard.append(stored()))
    kit.settle()
    assert heard == [1]


@pytest.mark.parametrize("backend", ["cache+memory://"])
@pytest.mark.filterwarnings("ignore:Exception raised outside body")
def test_a_chord_still_ends_after_an_outage_of_the_backend(kit, app, add, collect, monkeypatch):
    result = chord([add.s(1)], collect.s()).delay()
    with monkeypatch.context() as outage:
        outage.setattr(app.backend, "set", lambda *_: 1 / 0)
        kit.advance(60)
    assert result.state == "PENDING"
    kit.settle()
    assert type(result.result) is ChordError


def test_a_hook_that_raises_after_a_time_limit_loses_no_errback(kit, task, note, heard, lose):
    class Clumsy(Task):
        def on_failure(self, *_):
            raise OSError

    lose("slow", lambda claim: failure(claim, TimeLimitExceeded(1), None))
    result = task(lambda: 1, name="slow", base=Clumsy).apply_async(link_error=note.s())
    kit.settle()
    assert (result.state, heard) == ("FAILURE", [result.id])


def test_get_raises_a_parts_own_error_though_it_comes_in_the_middle_of_the_call(
    kit, app, task, collect, monkeypatch
):
    result = chord([task(lambda: 1 / 0, name="fail").s()], collect.s()).delay()
    monkeypatch.setattr(app.backend, "add_pending_result", lambda _: kit.settle())
    with pytest.raises(ZeroDivisionError):
        result.get(timeout=5)


def test_an_ignored_part_counts_as_none_and_a_part_can_add_another(kit, task, add, collect):
    @task(bind=True)
    def shy(self):
        self.add_to_chord(add.s(5))
        raise Ignore

    values = settled(kit, chord([add.s(1), shy.s()], collect.s()).delay())
    assert sorted(values, key=str) == [1, 5, None]


def test_a_header_is_recorded_whole_or_not_at_all(kit, add, collect):
    with pytest.raises(Exception, match="not JSON serializable"):
        chord([add.s(1), add.s(object())], collect.s()).delay()
    assert not runs.recent(kit.ledger, runs.Filter(), 9, full=False)


def test_a_crash_does_not_repeat_a_large_header(kit, task, collect, lose):
    calls = []
    first = task(lambda: 0, name="first", acks_late=True)
    part = task(lambda n: calls.append(n) or n, name="part")
    lose("first")
    result = chain(first.s(), chord([part.si(n) for n in range(250)], collect.s())).delay()
    assert settled(kit, result) == sorted(calls) == list(range(250))


def test_revoke_reaches_a_waiting_task_a_later_link_and_a_stamp(kit, app, add, note, heard):
    waiting, later = note.apply_async(countdown=60), (add.s(1) | note.s()).delay()
    stamped = note.s()
    stamped.stamp(batch="b1")
    stamped = stamped.delay()
    app.control.revoke([waiting.id, later.id])
    app.control.revoke_by_stamped_headers({"batch": ["b1"]})
    kit.settle()
    assert [x.state for x in (waiting, later, stamped)] == ["REVOKED"] * 3
    assert (later.parent.state, heard) == ("SUCCESS", [])


def test_revoke_lets_a_running_task_finish_but_not_retry(kit, app, task):
    @task(bind=True)
    def work(self, retries):
        app.control.revoke(self.request.id)
        if retries:
            raise self.retry()

    results = work.delay(False), work.delay(True)
    kit.settle()
    assert [x.state for x in results] == ["SUCCESS", "REVOKED"]


@pytest.mark.parametrize("acks_late", [True, False])
def test_reject_requeues_only_a_task_that_is_not_acknowledged(kit, task, acks_late):
    @task(bind=True, acks_late=acks_late)
    def picky(self):
        if not self.request.delivery_info["redelivered"]:
            raise Reject("later", requeue=True)

    assert kit.show(picky.delay().id).state == ("succeeded" if acks_late else "failed")


def test_a_failed_task_can_be_retried_with_the_rest_of_its_chain(kit, task, add, heard):
    result = (task(lambda: heard[0], name="first").s() | add.s(1)).delay()
    assert kit.show(result.parent.id).state == "failed"
    heard.append(1)
    kit.retry(result.parent.id)
    assert add.AsyncResult(result.id).get() == 2


def test_another_services_tasks_and_their_chords_stay_with_the_broker(kit, app, collect, client):
    theirs = app.signature("billing.charge", queue="billing")
    chord((theirs for _ in range(1)), collect.s()).delay()
    assert json.loads(client.lpop("billing"))["headers"]["task"] == "billing.charge"
    assert client.keys("celery-taskset-meta-*.s") and not client.keys("duly:chord:*")


def test_a_chord_is_known_before_a_part_of_it_goes_through_an_exchange(kit, add, collect, client):
    part = add.s(1).set(exchange="events", exchange_type="topic", routing_key="a.b")
    chord([part], collect.s()).delay()
    assert [client.hget(key, "size") for key in client.keys("duly:chord:*")] == [b"1"]


def test_a_chain_may_end_in_a_flow(kit, add):
    result = (add.s(1) | flow("more", add.s(1) | add.s(1)).s()).delay()
    assert settled(kit, result) == 3


def test_any_text_can_be_a_tasks_id(kit, app, add):
    results = [add.apply_async([1], task_id=f"{n}\n" * 3000) for n in (1, 2)]
    results[1].revoke()
    kit.settle()
    assert [x.state for x in results] == ["SUCCESS", "REVOKED"]


def test_nothing_stays_in_redis_once_the_runs_are_archived(
    kit, task, add, collect, client, tmp_path
):
    @task(bind=True, max_retries=None)
    def poll(self):
        if self.request.retries < 150:
            raise self.retry(countdown=0)

    polled = poll.delay()
    add.apply_async([1], countdown=60).revoke()
    settled(kit, chord([add.s(1), add.s(2)], collect.s()).delay())
    assert len(kit.show(polled.id).steps[0].history) < 110
    before = kit.now.timestamp() + 1
    kit.ledger.location.root = tmp_path
    saving.save(kit.ledger)
    saving.trim_older(kit.ledger, before, 0)
    lasting = {key.decode() for key in client.keys("duly:*") if client.ttl(key) < 0}
    assert {x for x in lasting if "test#0" not in x} <= {"duly:meta", "duly:leases", "duly:limits"}


@pytest.mark.parametrize("end", [killed, partial(Commit, outcome="unstarted")])
@pytest.mark.parametrize("acks_late", [True, False])
def test_a_task_that_was_revoked_as_it_ran_does_not_start_again(
    kit, app, task, heard, lose, acks_late, end
):
    @task(bind=True, acks_late=acks_late)
    def work(self):
        heard.append(app.control.revoke(self.request.id))

    lose(work.name, end)
    result = work.delay()
    kit.settle()
    assert (result.state, len(heard)) == ("REVOKED", 1)


@pytest.fixture
def deliver(app, note):
    """Give a worker's intake one and the same message, as RabbitMQ would. Return its answer."""
    consumer = MagicMock(**{"controller.state.revoked": ()})
    intake.install(app)
    take = app.tasks[note.name].start_strategy(app, consumer)

    def deliver(*, redelivered):
        answers, info = [], {"exchange": "", "routing_key": "celery", "redelivered": redelivered}
        received = kombu.Message(
            b"[[1], {}, {}]", 7, "application/json", "utf-8", info, {}, {"id": "same"}
        )
        received.headers["task"] = note.name
        take(received, None, lambda *_: answers.append("ack"), lambda *x: answers.append(x[2]), [])
        return answers

    return deliver


def test_only_a_redelivered_message_is_taken_for_one_that_is_alike(kit, deliver, heard):
    assert [deliver(redelivered=x) for x in (False, False, True)] == [["ack"]] * 3
    kit.settle()
    assert heard == [1, 1]


def test_a_redelivered_message_is_requeued_while_the_ledger_is_down(kit, deliver, monkeypatch):
    monkeypatch.setattr(intake, "time", MagicMock())
    with monkeypatch.context() as outage:
        outage.setattr(kit.ledger.connection, "send", MagicMock(side_effect=Unavailable("down")))
        outage.setattr(kit.ledger.connection, "retry_for", 0)
        assert deliver(redelivered=True) == [True]


@pytest.mark.parametrize("option", ["link", "link_error"])
def test_a_reply_that_is_retried_repeats_no_link(kit, task, note, heard, option):
    refusals = [OSError()]

    class Flaky(Task):
        def apply_async(self, *args, **options):
            if refusals:
                raise refusals.pop()
            return super().apply_async(*args, **options)

    second = task(lambda: heard.append("second"), name="second", base=Flaky)
    work = flow("work", task(lambda: 1 / (option == "link"), name="divide").s())
    work.apply_async(**{option: [note.si("first"), second.si()]})
    kit.settle()
    assert (heard, refusals) == (["first", "second"], [])


def test_a_call_from_a_copy_of_a_tasks_context_is_not_lost(kit, task, note, heard):
    contexts = []

    class Threaded(Task):
        def on_success(self, *_):
            contexts.append(contextvars.copy_context())
            thread = threading.Thread(target=contexts[0].run, args=(note.delay, "thread"))
            thread.start()
            thread.join()

    task(lambda: 1, name="one", base=Threaded).delay()
    kit.settle()
    contexts[0].run(note.delay, "late")
    kit.settle()
    assert heard == ["thread", "late"]


def test_a_crash_does_not_repeat_a_large_replacement(kit, task, note, heard, lose):
    @task(bind=True, acks_late=True)
    def fan_out(self):
        return self.replace(group([note.si(n) for n in range(210)]))

    lose(fan_out.name)
    fan_out.delay()
    kit.settle()
    assert sorted(heard) == list(range(210))


@pytest.mark.parametrize("answer", ["approve", "reject"])
def test_a_chord_waits_for_a_part_that_died_before_its_commit(
    kit, task, add, collect, lose, answer
):
    values = iter(["lost", "kept"])
    part = task(lambda: next(values), name="part").s().set(task_id="part")
    lose("part")
    result = chord([part, add.s(1).set(countdown=60)], collect.s()).delay()
    kit.settle()
    assert result.state == "PENDING"
    getattr(kit, answer)("part")
    assert result.result == ["kept", 1] if answer == "approve" else result.state == "FAILURE"


def test_a_chords_body_is_sent_by_the_commit_of_a_part_that_was_counted_earlier(
    kit, add, collect, monkeypatch
):
    def run(attempt):
        commit = real(attempt)
        monkeypatch.setattr(execute, "run", real)
        monkeypatch.setattr("duly.testing.kit._EXECUTOR", "other")
        kit.advance(0.001)
        states.append([x.state for x in (result, *result.parent.results)])
        return commit

    real, states = execute.run, []
    monkeypatch.setattr(execute, "run", run)
    result = chord([add.s(1), add.s(2)], collect.s()).delay()
    assert (settled(kit, result), states) == ([1, 2], [["PENDING", "PENDING", "SUCCESS"]])


@pytest.mark.parametrize("backend", ["cache+memory://"])
def test_a_chord_fails_though_a_failed_chain_in_it_died_before_its_commit(
    kit, app, task, add, collect, lose
):
    app.conf.duly_interrupted = "fail"
    lose("fail")
    failing = task(lambda: 1 / 0, name="fail").s() | add.s(1)
    result = chord([failing, add.s(1).set(countdown=60)], collect.s()).delay()
    kit.settle()
    assert type(result.result) is ChordError


def test_a_failed_part_can_be_retried_only_until_its_chord_fails(kit, task, add, collect, heard):
    part, slow = task(lambda: heard[0], name="part"), add.s(1).set(countdown=60)
    ended = chord([part.s().set(task_id="late")], collect.s()).delay()
    waiting = chord([part.s().set(task_id="early"), slow], collect.s()).delay()
    kit.advance(1)
    heard.append("mended")
    with pytest.raises(DulyError, match="chord that has failed already"):
        kit.retry("late")
    kit.retry("early")
    assert (ended.state, waiting.result) == ("FAILURE", ["mended", 1])


def test_termination_by_a_stamp_reaches_a_spare_executor(kit, task):
    @task(bind=True)
    def work(self):
        spare = MagicMock()
        spare.running_steps.return_value = [MagicMock(**{"claim.run": self.request.id})]
        config = MagicMock(tables=[], spares=[spare], async_table=None)
        config.all_tables = partial(WorkerConfig.all_tables, config)
        executors = MagicMock(engine=kit.engine, ledger=kit.ledger, config=config)
        remote_control.revoke_by_stamped_headers(
            executors, dict, headers={"batch": "b1"}, terminate=True
        )

    signature = work.s()
    signature.stamp(batch="b1")
    result = signature.delay()
    kit.settle()
    assert result.state == "REVOKED"
