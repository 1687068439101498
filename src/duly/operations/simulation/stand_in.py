"""Performs a claim without running its step: it only takes time, spends money and may fail."""

import random
from dataclasses import dataclass

from duly.agents.errors import ModelUnavailable
from duly.agents.meter import Meter
from duly.agents.prompts import tier_of
from duly.celery import registry
from duly.celery.engine import Engine
from duly.delivery import dry_run
from duly.errors import Final, Skip
from duly.jobs.catalogue import Catalogue
from duly.ledger import Launch, values
from duly.ledger.spend import Cap, Need, Refusal, Use
from duly.ledger.work import Claim, Commit, split_address
from duly.operations.simulation import messages
from duly.operations.simulation.parts import Course, Part, Parts, is_work, prompt_of
from duly.policies.gates import Gate
from duly.policies.steps import DEFAULT_TIME_LIMIT
from duly.runtime import failures
from duly.runtime.attempt import Attempt, ExecutorContext, Pause, current

_VALUE = '"A simulated output."'
_ITEMS = 50  # the most that an each is given; each of them then stands for several
_UNPRICED_TOKENS = 5000


@dataclass
class Trip:
    cap: Cap
    at: float
    job: str


class StandIn:
    def __init__(
        self,
        engine: Engine,
        context: ExecutorContext,
        catalogue: Catalogue,
        parts: Parts,
        failure_rate: float,
    ) -> None:
        self._engine, self._context, self._settings = engine, context, catalogue.settings
        self._parts, self._failure_rate = parts, failure_rate
        self._courses: dict[str, Course] = {}
        self._children: set[str] = set()  # the flows that another has called
        self.trips: list[Trip] = []
        self.held: dict[tuple[str, str], messages.Held] = {}

    def perform(self, claim: Claim) -> tuple[float, Commit]:
        """Return how long the attempt takes, and its report."""
        own = values.is_arguments(claim.input)  # any other value was made up by another stand-in
        attempt = Attempt(self._context, claim if own else claim._replace(input=_VALUE))
        token = current.set(attempt)
        try:
            if claim.run not in self._courses:
                job = Meter().outermost["name"] if claim.name in self._children else claim.name
                self._courses[claim.run] = self._parts.course(job, claim.name, attempt.graph)
            course = self._courses[claim.run]
            if not attempt.has_code:
                return 0, self._route(attempt, course.parts[claim.number])
            if attempt.node.step in dry_run.STAGES:
                return 0, attempt.succeed(messages.deliver(attempt, course.silent, self.held))
            return self._act(attempt, course)
        except (Skip, Final, Pause) as error:
            return 0, attempt.fail(error)
        finally:
            current.reset(token)

    def _act(self, attempt: Attempt, course: Course) -> tuple[float, Commit]:
        node, claim = attempt.node, attempt.claim
        part, prompt = course.parts[claim.number], prompt_of(node)
        if node.keyed and not claim.token:
            return 0, attempt.commit(outcome="keyed", gates=_keyed(node.gates, claim))
        if course.idle:
            raise Skip("it found no work")
        if is_work(node) and random.random() < self._failure_rate:
            # Of the kind that passes, so that the step's own retries apply if it has any.
            kind = ModelUnavailable if prompt else ConnectionError
            return part.seconds / 2, attempt.fail(kind("A simulated failure."))
        tier = prompt and tier_of(prompt, self._settings)
        weight, limit = _weight(attempt, course), attempt.time_limit
        if prompt and not prompt.timeout:
            limit = min(limit, (tier and tier.timeout) or DEFAULT_TIME_LIMIT)
        if part.usd != 0:
            self._spend(attempt, tier.model if tier else node.name, part.usd, weight)
        if part.seconds > limit:
            return limit, failures.timeout(claim, node.step, attempt.routine.policy, limit)
        if part.skips:
            return part.seconds, attempt.fail(Skip("it found no work"))
        if node.kind == "branch":
            place = {} if part.place is None else {"place": min(part.place, len(node.branches) - 1)}
            return part.seconds, attempt.commit(outcome="choose", **place)
        return part.seconds * weight, attempt.commit(outcome="done", value=_VALUE)

    def _spend(self, attempt: Attempt, model: str, usd: float | None, weight: float) -> None:
        meter, tokens = Meter(), round(_UNPRICED_TOKENS * weight)
        use = Use(model, None, tokens) if usd is None else Use(model, usd * weight)
        if not prompt_of(attempt.node):  # as `record_spend`, which no cap stops
            return meter.charge(use)
        amount = tokens if use.usd is None else use.usd
        answer = meter.reserve(model, {"usd" if usd else "unpriced": Need(amount, amount)}, ())
        if isinstance(answer, Refusal):
            if answer.kind == "over" and answer.cap:
                now = self._context.ledger.history.now()
                self.trips.append(Trip(answer.cap, now, meter.outermost["name"]))
            meter.stop(answer)
        return meter.settle(answer, [use], answered=True)

    def _route(self, attempt: Attempt, part: Part) -> Commit:
        """Decide what a real worker would read from the value."""
        node, claim = attempt.node, attempt.claim
        if node.kind == "wait":
            return attempt.commit(outcome="listen", event=node.text)
        if node.kind == "each":
            name, size = f"{claim.address}:{claim.attempt}", min(part.items, _ITEMS)
            page = values.PAGE_ITEMS
            commit = attempt.commit(outcome="split", count=size, items=name, page=page)
            values.pack_items([_VALUE.encode()] * size, name, commit.fields)
            return commit
        flow = registry.tasks[node.step]
        policy = flow.run_policy
        self._children.add(flow.name)
        gates = _keyed(policy.gates(flow.name), claim)
        graph = self._engine.graph(flow, policy.queue, None)
        self._context.ledger.graphs.store(graph)
        launch = Launch(flow.name, graph, b"[[],{}]", gates, policy.priority)
        return attempt.commit(outcome="spawn", child=launch.spec(claim.key, {}))


def _keyed(gates: list[Gate], claim: Claim) -> list[Gate]:
    """With no values to make keys from, each item of an each is taken to have a key of its own."""
    item = ".".join(split_address(claim.address)[2])
    return [gate | {"name": gate["name"].replace("}", f"}}{item}")} for gate in gates]


def _weight(attempt: Attempt, course: Course) -> float:
    """Return how many real steps this one stands for."""
    weight, positions, up = 1.0, attempt.graph.positions, attempt.position.up
    while up is not None:
        if positions[up].node.kind == "each":
            weight *= max(1, course.parts[up].items / _ITEMS)
        up = positions[up].up
    return weight
