"""Lost replies, stale executors and leases, one transition at a time on a real server."""

import pytest

from duly import flow, step
from duly.errors import Unavailable, UsageError
from duly.ledger import Connection, Ledger, keys
from duly.ledger.work import ClaimLost, Commit, ExecutorClient, lease, long_lease


@step(name="fenced.plain")
def plain(x=0): ...


@step(name="fenced.locked", lock="x")
def locked(x=0): ...


class Scene:
    def __init__(self, url):
        self.now = 1_800_000_000.0
        self.ledger = Ledger(Connection(url, clock=lambda: self.now))

    def client(self, name):
        ready_queues = [keys.ready_queue("celery", task.name) for task in (plain, locked)]
        client = ExecutorClient(self.ledger.connection, self.ledger.values, name, ready_queues)
        client.register({})
        return client

    def pass_time(self, seconds, renewing):
        for _ in range(int(seconds * 2)):
            self.now += 0.5
            self.ledger.leases.sweep(renewing)

    def lose_next_reply(self, monkeypatch):
        send = self.ledger.connection.send

        def lossy(commands):
            monkeypatch.undo()
            send(commands)
            raise Unavailable("the reply was lost")

        monkeypatch.setattr(self.ledger.connection, "send", lossy)


@pytest.fixture
def scene(kit, server):
    return Scene(server.url)


def done(claim, value="1", **more):
    return Commit(claim, outcome="done", value=value, **more)


def test_a_commit_whose_reply_is_lost_counts_once_and_strands_no_claim(scene, monkeypatch):
    run = flow("two", plain.s() | plain.s()).delay().id
    client = scene.client("a")
    [first] = client.exchange([], capacity=1)
    scene.lose_next_reply(monkeypatch)
    [second] = client.exchange(
        [done(first, lines=['[0,"0",1,"info","hello"]'], offset=0)], capacity=1
    )
    assert (second.address, second.attempt) == ("1", 1)
    assert client.exchange([done(second)], capacity=1) == []
    assert scene.ledger.runs.get(run)["state"] == "succeeded"
    assert len(list(scene.ledger.history.log(run))) == 1


def test_a_submission_whose_reply_is_lost_is_one_run(kit, scene, monkeypatch):
    plain.delay()
    scene.ledger = kit.ledger
    scene.lose_next_reply(monkeypatch)
    run = plain.delay("x" * 5000)
    assert (len(list(kit.ledger.history.runs())), kit.show(run.id).input) == (2, "x" * 5000)


def test_a_silent_executor_loses_its_step_and_its_late_result_is_refused(scene):
    run = plain.delay().id
    frozen, healthy = scene.client("frozen"), scene.client("healthy")
    [stale] = frozen.exchange([], capacity=1)
    scene.pass_time(lease() - 0.5, ["healthy"])
    assert healthy.exchange([], capacity=1) == []
    scene.pass_time(0.5, ["healthy"])
    [claim] = healthy.exchange([], capacity=1)
    with pytest.raises(ClaimLost):
        frozen.exchange([done(stale, '"stale"')])
    healthy.exchange([done(stale, '"old fence"'), done(claim, '"right"'), done(claim, '"twice"')])
    assert scene.ledger.runs.get(run)["output"] == '"right"'


def test_a_lock_holder_has_the_long_lease_unless_its_death_is_confirmed(scene):
    locked.delay()
    first, second, third = map(scene.client, ("first", "second", "third"))
    [held] = first.exchange([], capacity=1)
    scene.pass_time(long_lease() - 0.5, ["second", "third"])
    assert second.exchange([], capacity=1) == []
    scene.pass_time(0.5, ["second", "third"])
    [taken] = second.exchange([], capacity=1)
    scene.ledger.leases.report_death("second", [], "killed", charged=True)
    [again] = third.exchange([], capacity=1)
    assert held.token < taken.token < again.token


def test_a_gap_in_everyones_renewals_costs_nobody_a_step(scene):
    plain.delay()
    slow, quick = scene.client("slow"), scene.client("quick")
    [claim] = slow.exchange([], capacity=1)
    scene.pass_time(1, ["slow", "quick"])
    scene.now += 3600
    scene.pass_time(1.5, ["quick"])
    assert quick.exchange([], capacity=1) == []
    slow.exchange([done(claim)])
    assert scene.ledger.runs.get(claim.run)["state"] == "succeeded"


def test_an_executor_claims_only_the_steps_that_it_knows(scene):
    step(lambda: None, name="newer").delay()
    assert scene.client("old").exchange([], capacity=1) == []


def test_a_ledger_of_a_newer_format_is_refused_untouched(server):
    Connection(server.url).call("HSET", keys.META, "format", keys.FORMAT + 1)
    with pytest.raises(UsageError, match="Upgrade duly"):
        Connection(server.url).call("PING")


def test_finished_runs_leave_only_their_records(kit):
    kit.run(flow("tidy", locked.s() | plain.s(), lock="y"))
    kinds = {key.decode().split(":")[1] for key in kit.ledger.connection.call("KEYS", "*")}
    assert kinds == {
        "unsaved",
        "meta",
        "graph",
        "run",
        "runs",
        "created",
        "leases",
        "limits",
        "executor",
        "serves",
    }
