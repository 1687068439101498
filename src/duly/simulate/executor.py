"""Performs a claim without running its step: it only takes time, spends money and may fail."""

import math
import random
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from duly.budgets.accounts import Cap, Need, Refusal
from duly.budgets.meter import Meter
from duly.celery import registry
from duly.delivery.dry_run import STAGES, DryRunDelivery
from duly.delivery.sending import Progress
from duly.errors import Final, Skip
from duly.graph.semaphores import Semaphore
from duly.ledger import NewRun, values
from duly.ledger.records import Claim, FunctionState, NewCall, split_address
from duly.ledger.spend import Use
from duly.ledger.work import Commit
from duly.simulate.profiles import Profiles, RunProfile, StepProfile
from duly.worker import execute, failures
from duly.worker.attempt import Attempt, EndAttempt, ExecutorContext, current
from duly.worker.previous_steps import enclosing_eaches

_VALUE = '"A simulated output."'
_MAX_ITEMS = 50  # of an `each`; with more, each simulated item counts for several
_UNPRICED_TOKENS = 5000


@dataclass
class HeldMessage:
    name: str
    channel: str
    held_at: datetime
    due_at: datetime


@dataclass
class TrippedBudget:
    owner: str | None  # None for the workspace
    period: str
    unit: str
    limit: float
    first_at: datetime
    stopped: dict[str, int]  # how many calls of each job


class _Delivery(DryRunDelivery):
    """Sends nothing, and adds to `held` what quiet hours hold back, by run and channel."""

    def __init__(
        self, value: object, held: dict[tuple[str, str], HeldMessage], zone: ZoneInfo
    ) -> None:
        super().__init__(value, [])
        self._held, self._zone = held, zone

    def report(self, name: str, progress: Progress, leave: str | None = None) -> None:
        super().report(name, progress, leave)
        if progress.state == "held" and progress.until:
            times = (datetime.fromtimestamp(x, self._zone) for x in (self._now, progress.until))
            self._held.setdefault((self._run.key, name), HeldMessage(self._run.name, name, *times))


class SimulatedExecutor:
    def __init__(self, context: ExecutorContext, profiles: Profiles, failure_rate: float) -> None:
        self._context, self._engine = context, profiles.registry.engine
        self._profiles, self._failure_rate = profiles, failure_rate
        self._zone = ZoneInfo(profiles.registry.settings.tz)
        self._runs: dict[str, RunProfile] = {}
        self._children: set[str] = set()  # the flows that another has called
        self.tripped: dict[tuple[str, str, str, float], TrippedBudget] = {}
        self.held: dict[tuple[str, str], HeldMessage] = {}

    def perform(self, claim: Claim) -> tuple[float, Commit]:
        """Return how long the attempt takes, and the commit that ends it."""
        is_real = values.is_arguments(claim.input)  # and not the output of a simulated step
        attempt = Attempt(self._context, claim if is_real else claim._replace(input=_VALUE))
        token = current.set(attempt)
        try:
            if claim.run not in self._runs:
                job = Meter().root_run["name"] if claim.name in self._children else claim.name
                self._runs[claim.run] = self._profiles.for_run(job, claim.name, attempt.graph)
            run = self._runs[claim.run]
            if frame := split_address(claim.address)[0]:
                run = replace(run, steps=run.calls[int(frame[:-1], 16)][1].steps)
            if claim.function_state and run.calls:
                return 0, self._take_turn(attempt, claim.function_state, run)
            if not attempt.has_code:
                return 0, self._route(attempt, run.steps[claim.number])
            if stage := STAGES.get(attempt.node.step):
                (value, *args), kwargs = attempt.definition.load(attempt)
                delivery = _Delivery("" if run.silent else value, self.held, self._zone)
                return 0, execute.succeed(attempt, stage(delivery, *args, **kwargs))
            return self._run_step(attempt, run)
        except (Skip, Final, EndAttempt) as error:
            return 0, execute.fail(attempt, error)
        finally:
            current.reset(token)

    def _take_turn(self, attempt: Attempt, state: FunctionState, run: RunProfile) -> Commit:
        """A simulated function flow makes its calls one after another, and catches no failure."""
        latest, number = state.get("latest"), state["calls"]
        if latest and "error" in latest:
            return attempt.commit(outcome="failed", value=latest["error"])
        if latest and "skipped" in latest:
            raise Skip(latest["skipped"])
        if number >= len(run.calls) or "retried" in state:
            return attempt.commit(outcome="done", value=_VALUE)
        self._context.ledger.graphs.store(graph := run.calls[number][0])
        call = NewCall(
            number=number, frame=f"{number:x}/", name="", digest="", graph=graph.hash, input=_VALUE
        )
        return attempt.commit(outcome="calls", calls=[call], seen=number, turn=str(number))

    def _run_step(self, attempt: Attempt, run: RunProfile) -> tuple[float, Commit]:
        node, claim = attempt.node, attempt.claim
        step, call = run.steps[claim.number], self._profiles.paid_call(node)
        if node.keyed and not claim.token:
            return 0, attempt.commit(
                outcome="needs_semaphores", semaphores=_per_item(node.semaphores, claim)
            )
        if run.idle:
            raise Skip("it found no work")
        if (call or self._profiles.is_work(node)) and random.random() < self._failure_rate:
            # A transient error, so that the step's own retries apply if it has any.
            kind = call.transient_error if call else ConnectionError
            return step.seconds / 2, execute.fail(attempt, kind("A simulated failure."))
        sizes = (run.steps[x].items for x in enclosing_eaches(attempt.graph, claim.number))
        weight = math.prod(
            max(1, size / _MAX_ITEMS) for size in sizes
        )  # the real steps it counts for
        limit = attempt.time_limit
        if call and call.time_limit:
            limit = min(limit, call.time_limit)
        if step.usd != 0:
            self._spend(call.model if call else node.name, step.usd, weight, reserve=bool(call))
        if step.seconds > limit:
            return limit, failures.timeout(claim, node.step, attempt.definition.policy, limit)
        if step.skips:
            return step.seconds, execute.fail(attempt, Skip("it found no work"))
        if node.kind == "branch":
            commit = attempt.commit(outcome="choose")
            if step.branch is not None:
                commit.report["chosen"] = min(step.branch, len(node.branches) - 1)
            return step.seconds, commit
        return step.seconds * weight, attempt.commit(outcome="done", value=_VALUE)

    def _spend(self, model: str, usd: float | None, weight: float, *, reserve: bool) -> None:
        meter, tokens = Meter(), round(_UNPRICED_TOKENS * weight)
        use = Use(model, None, tokens) if usd is None else Use(model, usd * weight)
        if not reserve:  # as `record_spend`, which no cap stops
            return meter.charge(use)
        amount = tokens if use.usd is None else use.usd
        answer = meter.reserve(model, {"usd" if usd else "unpriced": Need(amount, amount)}, ())
        if isinstance(answer, Refusal):
            if answer.kind == "over" and answer.cap:
                self._tripped(answer.cap).stopped[meter.root_run["name"]] += 1
            meter.raise_for(answer)
        return meter.settle(answer, [use], answered=True)

    def _tripped(self, cap: Cap) -> TrippedBudget:
        now = datetime.fromtimestamp(self._context.ledger.history.now(), self._zone)
        first = TrippedBudget(cap.owner or None, cap.period, cap.unit, cap.limit, now, Counter())
        return self.tripped.setdefault(cap[:4], first)

    def _route(self, attempt: Attempt, step: StepProfile) -> Commit:
        """Perform a `wait`, an `each` or a child flow, for which a real worker reads the input."""
        node, claim = attempt.node, attempt.claim
        if node.kind == "wait":
            return attempt.commit(outcome="listen", event=node.text)
        if node.kind == "each":
            name, size = f"{claim.address}:{claim.attempt}", min(step.items, _MAX_ITEMS)
            page = values.PAGE_ITEMS
            commit = attempt.commit(outcome="split", count=size, items=name, page=page)
            values.pack_items([_VALUE.encode()] * size, name, commit.fields)
            return commit
        flow = registry.tasks[node.step]
        policy = flow.run_policy
        self._children.add(flow.name)
        semaphores = _per_item(policy.semaphores(flow.name), claim)
        graph = self._engine.graph(flow, policy.queue, None)
        self._context.ledger.graphs.store(graph)
        new_run = NewRun(flow.name, graph, b"[[],{}]", semaphores, policy.priority)
        return attempt.commit(outcome="spawn", child=new_run.spec(claim.key, {}))


def _per_item(semaphores: list[Semaphore], claim: Claim) -> list[Semaphore]:
    """There is no real input to fill in a name, so give every item of an `each` its own semaphore."""
    item = ".".join(split_address(claim.address)[2])
    return [
        semaphore | {"name": semaphore["name"].replace("}", f"}}{item}")}
        for semaphore in semaphores
    ]
