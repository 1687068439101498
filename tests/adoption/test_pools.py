"""A worker has one pool, for messages and steps alike, and its flags mean what they say."""

import os
import signal

import pytest

from adoption import projects
from adoption.projects import ask
from duly.ledger import Connection, Ledger
from support import Server, alive, until

PROJECT = """

    app = adopt(Celery("proj", broker=os.environ["BROKER"], backend=os.environ["BROKER"]))

    @app.task(acks_late=True)
    def work(seconds=0.1):
        mark("at once", 1)
        time.sleep(seconds)
        mark("at once", -1)
        return os.getpid()

    @app.task(acks_late=True)
    def held(name):
        mark(name)
        hold(name)
        return os.getpid()

    @app.task(soft_time_limit=0.2, time_limit=0.6)
    def stubborn():
        while True:
            try:
                time.sleep(0.02)
            except SoftTimeLimitExceeded:
                mark("warned")

    @app.task
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    @app.task
    def remember(value=None):
        return os.environ.setdefault("REMEMBERED", value or "")

    @app.task
    def bloat():
        app.ballast = b"x" * 160_000_000
        return os.getpid()

    @step
    def talk():
        print("said")
        return current_run().checkpoint("key", lambda: 7)

    many = flow("many", group(work.s() for _ in range(6)))
    holding = flow("holding", held.s())
    limited = flow("limited", stubborn.s())
    talking = flow("talking", talk.s())
    bloating = flow("bloating", bloat.s())
"""
MIXED = """
    results = [many.delay(), *(work.delay() for _ in range(4))]
    steps, *plain = [result.get(60) for result in results]
    answer = steps + plain
"""


@pytest.fixture
def site(site):
    projects.write(projects.clear(site), PROJECT)
    return site


def most_at_once(site):
    changes = [int(detail) for _, _, detail in site.marks("at once")]
    return max(sum(changes[:count]) for count in range(len(changes)))


def start(stranger, name, *args):
    return stranger.send_task(name, args).id


def ended(site, run, state="succeeded"):
    until(lambda: site.ledger.runs.find(run))
    return site.wait(run, state)


def test_messages_and_steps_share_dulys_pool_and_a_message_fares_as_in_prefork(site, stranger):
    worker = site.worker("-c", 1, app="proj")
    assert len(set(ask(site, MIXED))) == 1 and most_at_once(site) == 1

    stranger.send_task("proj.remember", ["kept"]).get(30)
    ended(site, start(stranger, "talking"))
    assert stranger.send_task("proj.remember").get(30) == "kept"

    failures = [stranger.send_task(f"proj.{name}") for name in ("stubborn", "die")]
    overdue, lost = (result.get(30, propagate=False) for result in failures)
    assert type(overdue).__name__ == "TimeLimitExceeded" and site.marks("warned")
    assert type(lost).__name__ == "WorkerLostError" and "SIGKILL" in str(lost)

    running, waiting = (stranger.send_task("proj.held", [name]) for name in ("first", "second"))
    [(pid, _, _)] = until(lambda: site.marks("first"))
    stranger.control.revoke(waiting.id, reply=True, limit=1, timeout=30)
    running.revoke(terminate=True)
    until(lambda: not alive(pid))

    last = stranger.send_task("proj.held", ["last"])
    until(lambda: site.marks("last"))
    worker.terminate()
    until(lambda: "Warm shutdown" in worker.log.read_text())
    site.release("last")
    assert worker.wait(30) == 0 and last.state == "SUCCESS" and not site.marks("second")
    assert not site.ledger.connection.call("HLEN", "unacked")


def test_an_executor_is_replaced_after_so_many_tasks_or_so_much_memory(site):
    site.worker("-c", 1, "--max-tasks-per-child", 3, "--max-memory-per-child", 180_000, app="proj")
    code = "\n    answer += [bloating.delay().get(60) for _ in range(3)]"
    *pids, one, two, three = ask(site, MIXED + code)
    assert max(map(pids.count, pids)) <= 3 and len({one, two, three}) == 3


def test_prefork_counts_each_step_as_a_task(site):
    site.worker("-c", 1, "-P", "prefork", "--max-tasks-per-child", 5, app="proj")
    pids = ask(site, "answer = many.delay().get(60)")
    assert max(map(pids.count, pids)) <= 5


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_steps_run_in_the_pool_that_is_named(site, stranger, pool):
    worker = site.worker("-P", pool, "-c", 2, app="proj")
    pids = set(ask(site, MIXED))
    assert most_at_once(site) == (1 if pool == "solo" else 2)
    assert len(pids) == 2 and worker.pid not in pids if pool == "prefork" else pids == {worker.pid}

    run = start(stranger, "talking")
    assert ended(site, run).output == 7
    assert b"said" in site.ledger.connection.call("LINDEX", f"duly:log:{run}", 0)
    assert "time limit" in ended(site, start(stranger, "limited"), "failed").error
    assert site.marks("warned")

    run = start(stranger, "holding", "cancelled")
    until(lambda: site.marks("cancelled"))
    site.ledger.runs.cancel(run, "no")
    ended(site, run, "cancelled")

    run = start(stranger, "holding", "drained")
    [(pid, _, _)] = until(lambda: site.marks("drained"))
    if pool == "prefork":
        os.kill(pid, signal.SIGKILL)
        until(lambda: len(site.marks("drained")) == 2)
    worker.terminate()
    until(lambda: "Warm shutdown" in worker.log.read_text())
    site.release("drained")
    assert worker.wait(30) == 0 and site.show(run).steps[0].state == "succeeded"


@pytest.mark.parametrize(
    ("pool", "number"),
    [("threads", signal.SIGKILL), ("threads", signal.SIGQUIT), ("prefork", signal.SIGQUIT)],
)
def test_a_step_is_given_back_when_its_worker_ends_at_once(site, stranger, pool, number):
    worker = site.worker("-P", pool, "-c", 1, app="proj")
    run = start(stranger, "holding", "cut")
    [(pid, _, _)] = until(lambda: site.marks("cut"))
    worker.send_signal(number)
    worker.wait(30)
    until(lambda: site.show(run).steps[0].state == "queued" and not alive(pid))


def test_autoscale_follows_steps_and_plain_tasks_outlast_the_ledger(site, stranger, tmp_path):
    other = Server(tmp_path / "other")
    site.env["DULY_REDIS_URL"], site.ledger = other.url, Ledger(Connection(other.url))
    try:
        site.worker("--autoscale", "3,1", app="proj")
        runs = [start(stranger, "holding", "scaled") for _ in range(5)]
        until(lambda: len(site.marks("scaled")) == 3)
        site.release("scaled")
        assert len({ended(site, run).output for run in runs}) == 3
    finally:
        other.kill()
    assert stranger.send_task("proj.work").get(30)
