"""Executors driven by hand, so that steps can be left queued or running at awkward moments."""

import random
from datetime import timedelta

import pytest
from celery import chain, group

from duly import Skip, approval, branch, current_run, each, flow, sleep, step, wait_for
from duly.celery.worker_app import CeleryWorkerApp
from duly.ledger.work import ExecutorClient
from duly.worker import execute
from duly.worker.attempt import Attempt, ExecutorContext


class Hand:
    """An executor that runs what it holds only when it is told to."""

    def __init__(self, kit, name, queues=("celery",)):
        program = CeleryWorkerApp(kit.engine, "test", list(queues))
        self.name, self.held = name, []
        self.client = ExecutorClient(
            kit.ledger.connection, kit.ledger.values, name, program.ready_queues(shared=False)
        )
        self.client.register({"worker": name, "worker_pid": 0, "queues": queues})
        self._shift = ExecutorContext(program, kit.ledger, self.client)

    def turn(self, capacity=1, **how):
        """Run and commit what it holds, then claim. Return whether it did either."""
        commits = [execute.run(Attempt(self._shift, claim)) for claim in self.held]
        self.held = self.client.exchange(commits, capacity=capacity, **how)
        return bool(commits or self.held)


def state(kit, run):
    return kit.ledger.runs.get(run.id)["state"]


@pytest.fixture
def fine():
    return step(lambda *_: 1, name="fine")


@pytest.fixture
def broken():
    return step(lambda *_: 1 / 0, name="broken")


def test_entries_of_a_canvas_that_a_retry_has_replaced_wedge_no_ready_queue(kit, fine):
    plan = step(
        lambda: group([fine.s()] * 6) if current_run().attempt == 1 else sleep(1), name="plan"
    )
    run, hand = plan.delay(), Hand(kit, "a")
    hand.turn(), hand.turn(capacity=0)
    kit.ledger.runs.cancel(run.id, "test")
    kit.ledger.runs.retry(run.id, ["plan"])
    hand.turn(continues=False)
    other = fine.delay()
    while hand.turn():
        pass
    assert (state(kit, other), kit.show(run.id).state) == ("succeeded", "succeeded")


def test_a_flows_lock_covers_its_child_until_that_has_stopped(kit, fine, broken):
    child = flow("child", fine.s())
    locked = flow("locked", group(child.s(), broken.s()), lock="x")
    first, second = locked.delay(), locked.delay()
    slow, quick = Hand(kit, "slow"), Hand(kit, "quick")
    slow.turn(), slow.turn()
    [inside] = slow.held
    assert (inside.name, inside.exclusive, bool(inside.run_token)) == ("child", True, True)
    quick.turn(), quick.turn(capacity=0)
    assert (state(kit, first), state(kit, second)) == ("failed", "waiting")
    slow.turn(capacity=0)
    assert state(kit, second) == "queued"


def test_a_run_that_is_failing_can_have_its_last_steps_stopped(kit, fine, broken):
    run = flow("failing", group(fine.s().set(undo=fine.s()), broken.s())).delay()
    slow, quick = Hand(kit, "slow"), Hand(kit, "quick")
    slow.turn(), quick.turn(), quick.turn()
    assert state(kit, run) == "running"
    assert kit.ledger.runs.cancel(run.id, "test")
    assert kit.ledger.leases.sweep(["slow", "quick"]).cancelling == [run.id]


def test_a_cancelled_run_frees_a_lock_that_it_was_given_but_had_not_used(kit):
    locked = step(lambda: 1, name="locked-step", lock="x")
    locked.delay()
    elsewhere, last = locked.apply_async(queue="other"), locked.delay()
    holder, gone, idle = Hand(kit, "holder"), Hand(kit, "gone", ["other"]), Hand(kit, "idle")
    holder.turn(), gone.turn(), idle.turn(), holder.turn()
    kit.ledger.runs.cancel(elsewhere.id, "test")
    idle.turn(), idle.turn()
    assert state(kit, last) == "succeeded"


class Storm:
    """Random canvases of steps that fail, skip and retry at random, until it is calm."""

    def __init__(self, seed):
        self.rng, self.calm, self.children = random.Random(seed), False, []
        policies = [{}, {"lock": "l"}, {"concurrency": 2, "rate_limit": "2/s"}, {"queue": "other"}]
        retries = {"autoretry_for": (KeyError,), "max_retries": 1, "default_retry_delay": 1}
        self.steps = [
            step(lambda *_: self._act(), name=f"s{n}", **policy, **retries)
            for n, policy in enumerate(policies)
        ]
        self.chooser = step(lambda *_: self.rng.random() < 0.5, name="chooser")
        self.planner = step(lambda *_: self.canvas(1, nested=False), name="planner")
        self.children = [flow("child", self.canvas(2), **self.rng.choice([{}, {"lock": "c"}]))]

    def _act(self):
        if not self.calm and self.rng.random() < 0.2:
            raise self.rng.choice([ValueError, ValueError, KeyError, Skip])
        return [1, 2]

    def canvas(self, depth, nested=True):
        rng = self.rng

        def inner():
            return self.canvas(depth - 1, nested)

        if depth and rng.random() < 0.75:
            errors, limit = rng.choice(["fail", "keep"]), rng.choice([None, 1])
            shapes = [
                lambda: chain(inner(), inner()),
                lambda: group(inner(), inner()),
                lambda: chain(self.steps[0].s(), each(inner(), limit=limit, errors=errors)),
                lambda: branch(self.chooser.s(), inner(), inner()),
            ]
            return rng.choice(shapes)()
        if rng.random() < 0.35:
            others = [self.planner.s(), *(child.s() for child in self.children)] * nested
            return rng.choice([sleep(2), approval(timeout=5), wait_for("e", timeout=3), *others])
        leaf = rng.choice(self.steps).s()
        return leaf.set(undo=self.canvas(1, nested=False)) if rng.random() < 0.2 else leaf


@pytest.mark.parametrize("seed", range(40))
def test_every_run_ends_and_leaves_nothing_held_whatever_befalls_it(kit, seed):
    storm, ledger = Storm(seed), kit.ledger
    rng, main = storm.rng, flow("main", storm.canvas(3), **storm.rng.choice([{}, {"lock": "m"}]))
    runs = [main.delay([1, 2]).id for _ in range(2)]
    hands = [Hand(kit, f"hand{n}", ["celery", "other"]) for n in range(3)]

    def tick():
        kit.now += timedelta(seconds=1)
        ledger.leases.sweep([hand.name for hand in hands])

    def lose_an_executor(number):
        ledger.leases.report_death(hands.pop(0).name, [], "it was lost", charged=True)
        hands.append(Hand(kit, f"later{number}", ["celery", "other"]))

    def answer():
        for run, address in list(ledger.history.inbox()):
            ledger.runs.decide(
                run, address, approved=rng.random() < 0.7, by="t", note=None, edit=None
            )

    events = {
        lambda _: rng.choice(hands).turn(
            rng.choice([0, 1, 3]), batchable=rng.choice([None, "all"])
        ): 60,
        lambda _: ledger.runs.retry(rng.choice(runs), rng.choice([[], ["s0"], ["planner"]])): 15,
        lambda _: ledger.runs.cancel(rng.choice(list(ledger.history.runs()))["id"], "test"): 3,
        lambda _: ledger.runs.emit("e", b"[1]"): 3,
        lambda _: tick(): 10,
        lambda _: answer(): 4,
        lose_an_executor: 3,
    }
    for number, event in enumerate(rng.choices(list(events), list(events.values()), k=120)):
        event(number)
    storm.calm, quiet = True, 0
    while quiet < 7:
        quiet = 0 if [hand for hand in hands if hand.turn()] else quiet + 1
        tick()
    kinds = {key.decode().split(":")[1] for key in ledger.connection.call("KEYS", "duly:*")}
    held = {
        "open",
        "semaphore",
        "waitlist",
        "ready",
        "timers",
        "parked",
        "claims",
        "cancelling",
        "inbox",
    }
    assert kinds & held == set()
