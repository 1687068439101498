"""The ledger's transitions against a small model of claims, fences, leases and a lock."""

from dataclasses import dataclass
from datetime import timedelta

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from duly import flow, step
from duly.ledger.work import ClaimLost, Commit, ExecutorClient, lease, long_lease

STEPS, MAX_CRASHES = ("first", "locked", "last"), 2
executors, any_one = st.sampled_from("abc"), st.integers(0, 1000)
outcomes = st.sampled_from(["done", "done", "done", "interrupted", "failed"])


@dataclass
class Run:
    """All that the model knows of a run of first | locked | last."""

    at: int = 0  # how many of its steps have a result
    value: str | None = None  # the latest of those
    holder: ExecutorClient | None = None
    attempt: int = 0
    crashes: int = 0
    ending: str | None = None

    @property
    def state(self):
        stopping = self.ending == "cancelled" and self.holder
        return self.ending if self.ending and not stopping else "open"


class Machine(RuleBasedStateMachine):
    def __init__(self, kit, chain):
        super().__init__()
        self.kit, self.ledger, self.chain = kit, kit.ledger, chain
        self.ledger.connection.call(
            "CONFIG", "SET", "appendonly", "no"
        )  # thousands of fsyncs take long
        self.ledger.connection.call("FLUSHDB")
        self.runs, self.clients, self.gone = {}, {}, set()
        self.claims, self.token, self.serial = [], 0, 0  # every claim so far, stale ones too
        for name in "abc":
            self.spawn(name)
        self.ledger.leases.sweep([])
        self.submit(0), self.submit(1)

    def spawn(self, name):
        self.serial += 1
        ready_queues = [f"celery|{x}" for x in STEPS]
        self.clients[name] = ExecutorClient(
            self.ledger.connection, self.ledger.values, f"{name}{self.serial}", ready_queues
        )
        self.clients[name].register({})

    def pick(self, number):
        return sorted(self.runs)[number % len(self.runs)]

    def interrupt(self, run):
        run.holder, run.crashes = None, run.crashes + 1
        if not run.ending and run.crashes >= MAX_CRASHES:
            run.ending = "failed"

    def lose(self, name):
        for run in self.runs.values():
            if run.holder is self.clients[name]:
                self.interrupt(run)
        self.gone.add(self.clients[name])
        self.spawn(name)

    @rule(number=st.integers(0, 3))
    def submit(self, number):
        """The same id again changes nothing."""
        self.chain.apply_async(task_id=f"run{number}")
        self.runs.setdefault(f"run{number}", Run())

    @rule(name=executors, outcome=outcomes)
    def work(self, name, outcome):
        """Claim and report at once, so that runs get far in few steps."""
        if self.claim(name):
            self.report(*self.claims[-1], outcome)

    @rule(name=executors)
    def hold(self, name):
        self.claim(name)

    def claim(self, name):
        client, runs = self.clients[name], self.runs
        locked = any(run.at == 1 and run.holder for run in runs.values())
        ready = {x for x, run in runs.items() if not run.ending and not run.holder}
        ready -= {x for x in ready if runs[x].at == 1 and locked}
        claims = client.exchange([], capacity=1)
        assert bool(claims) == bool(ready)
        for claim in claims:
            run = runs[claim.run]
            assert claim.run in ready and claim.number == run.at
            assert claim.attempt == run.attempt + 1
            assert not run.at or self.ledger.values.read(claim.run, claim.input) == run.value
            if run.at == 1:
                assert claim.token > self.token
                self.token = claim.token
            run.holder, run.attempt = client, claim.attempt
            for earlier in [x for x in self.claims if x[1].entry == claim.entry]:
                self.report(*earlier, "done")  # at the worst moment for the fence
            self.claims.append((client, claim))
        return claims

    @precondition(lambda self: self.claims)
    @rule(back=st.sampled_from([0, 0, 0, 1, 1, 2, 4]), outcome=outcomes)
    def commit(self, back, outcome):
        self.report(*self.claims[-1 - back % len(self.claims)], outcome)

    def report(self, client, claim, outcome):
        """Report on a claim, which may have been reported on or superseded long ago."""
        self.serial += 1
        value, run = f"value {self.serial}", self.runs[claim.run]
        commit = Commit(claim, outcome=outcome)
        text = f'"{value}"' if outcome == "done" else '{"type": "E", "module": "m", "message": ""}'
        commit.report.update(value=commit.pack(text.encode()), reason="it died", charged=True)
        try:
            client.exchange([commit])
            assert client not in self.gone
        except ClaimLost:
            assert client in self.gone
        if (run.holder, run.at, run.attempt) != (client, claim.number, claim.attempt):
            return
        run.holder = None
        if outcome == "interrupted":
            self.interrupt(run)
        elif outcome == "failed":
            run.ending = run.ending or "failed"
        else:
            run.at, run.value, run.attempt, run.crashes = run.at + 1, value, 0, 0
            run.ending = run.ending or ("succeeded" if run.at == len(STEPS) else None)

    @precondition(lambda self: self.claims)
    @rule(name=executors)
    def die(self, name):
        self.ledger.leases.report_death(self.clients[name].executor, [], "it died", charged=True)
        self.lose(name)

    @precondition(lambda self: self.claims)
    @rule(name=executors, claims=st.integers(0, 2))
    def fall_silent(self, name, claims):
        """Plain steps move on after the lease, and the lock's holder only after the long one."""
        client = self.clients[name]
        for _ in range(claims):
            self.claim(name)
        others = [x.executor for x in self.clients.values() if x is not client]
        self.ledger.leases.sweep([client.executor])
        for seconds in (lease(), long_lease() - lease()):
            for _ in range(int(seconds / 1.5)):
                self.kit.now += timedelta(seconds=1.5)
                self.ledger.leases.sweep(others)
            for run in self.runs.values():
                if run.holder is client and (run.at != 1 or seconds > lease()):
                    self.interrupt(run)
            self.agrees()
        self.lose(name)

    @precondition(lambda self: self.claims)
    @rule()
    def sleep_everything(self):
        self.ledger.leases.sweep([x.executor for x in self.clients.values()])
        self.kit.now += timedelta(hours=1)
        self.ledger.leases.sweep([])
        assert not self.ledger.leases.sweep([x.executor for x in self.clients.values()]).gone

    @precondition(lambda self: self.claims)
    @rule(number=any_one)
    def cancel_or_retry(self, number):
        run = self.runs[name := self.pick(number)]
        if not run.ending:
            assert self.ledger.runs.cancel(name, "test")
            run.ending = "cancelled"
        elif run.ending != "succeeded":
            assert self.ledger.runs.retry(name) == (not run.holder)
            if not run.holder:
                run.ending, run.crashes = "succeeded" if run.at == len(STEPS) else None, 0

    @invariant()
    def agrees(self):
        for name, run in self.runs.items():
            record = self.ledger.runs.get(name)
            assert (record["state"] if "ended" in record else "open") == run.state
            assert record.get("running", 0) == bool(run.holder)
            if run.state == "succeeded":
                assert self.ledger.values.read(name, record["output"]) == run.value
        held = {x["id"]: x["holds"] for x in self.ledger.history.executors()}
        for client in self.clients.values():
            assert held.get(client.executor, 0) == sum(
                x.holder is client for x in self.runs.values()
            )


def test_any_order_of_transitions_agrees_with_the_model(kit):
    first, locked, last = (
        step(
            lambda *_: None,
            name=name,
            max_crashes=MAX_CRASHES,
            lock="x" if name == "locked" else None,
        )
        for name in STEPS
    )
    chain = flow("modelled", first.s() | locked.s() | last.s())
    quick = settings(
        max_examples=35,
        stateful_step_count=60,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # shrinking against a real server takes minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(kit, chain), settings=quick)
