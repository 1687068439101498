"""How long each simulated step takes and what it costs, from past runs or else from estimates."""

import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import islice

from duly.celery.flows import FunctionFlow, find_flow
from duly.celery.functions.mentions import mentions
from duly.celery.registry import tasks
from duly.config.snapshot import Snapshot
from duly.delivery.progress import delivery_of
from duly.graph import Graph, Node
from duly.jobs.registry import JobRegistry
from duly.ledger import Ledger, RunRecord, StepRecord
from duly.ledger.records import split_address
from duly.ledger.spend import Charge
from duly.simulate.extensions import PaidCall, paid_call
from duly.simulate.settings import Estimate, EstimateOptions
from duly.worker.previous_steps import enclosing_eaches

_RUNS_REPLAYED, _RUNS_SCANNED = 20, 100
_MAX_CALLS = 100  # of a function flow; with more, each simulated call counts for several
_DEFAULT_SECONDS, _DEFAULT_ITEMS = 2, 3  # for a job with neither past runs nor an `estimate`


@dataclass
class StepProfile:
    """What one node does, each time that it runs."""

    seconds: float = 0
    usd: float | None = 0  # None if its model has no price
    skips: bool = False
    items: int = 1  # of an `each`
    branch: int | None = 0  # the index of the one that it chooses


@dataclass
class RunProfile:
    steps: dict[int, StepProfile]  # by the node's number
    idle: bool = False  # its first step finds no work
    silent: bool = False  # its output is sent to nobody
    calls: list[tuple[Graph, "RunProfile"]] = field(default_factory=list)  # of a function flow


class Profiles:
    """Gives each simulated run a profile. Recent real runs are replayed in rotation."""

    def __init__(self, registry: JobRegistry, past: Ledger | None) -> None:
        self.registry, self._past = registry, past
        self._config = Snapshot(registry.settings, registry.root)
        self._cache: dict[tuple[str, str, str], tuple[list[RunProfile], RunProfile]] = {}
        self._work: dict[str, list[Node]] = {}  # each job's steps, with those of its child flows
        self._uses = Counter[str]()
        self.past_runs: dict[str, int] = {}  # how many real runs each job or flow is replayed from

    def for_run(self, job: str, name: str, graph: Graph) -> RunProfile:
        """`name` is the job's own, or that of a flow which it has called."""
        if job not in self._work:
            self._work[job] = self._steps(graph, {name})
        if (key := (job, name, graph.hash)) not in self._cache:
            guess = self._estimate(job, graph)
            real = [self._from_run(job, run, graph, guess) for run in self._recent(name)]
            self._cache[key], self.past_runs[name] = (real, guess), len(real)
        real, guess = self._cache[key]
        self._uses[name] += 1
        if real:
            return real[self._uses[name] % len(real)]
        return replace(guess, idle=name == job and random.random() < self._given(job).idle)

    def paid_call(self, node: Node) -> PaidCall | None:
        return paid_call(node, self._config)

    def is_work(self, node: Node) -> bool:
        """False for the stages that duly puts around a job's work, such as its report."""
        built_in = node.step.startswith("duly.") and not self.paid_call(node)
        is_stage = built_in and node.step not in ("duly.command", "duly.refresh_tokens")
        if node.kind == "function":  # its calls do the work, if any are known
            return not self._mentions(node)
        return node.kind in ("step", "branch") and not is_stage

    def _mentions(self, node: Node) -> list[Graph]:
        engine = self.registry.engine
        flow = find_flow(engine, node.step) if node.kind == "function" else None
        chains = mentions(flow) if isinstance(flow, FunctionFlow) else []
        others = (x for x in chains if x[0].step != node.step)  # it would call itself for ever
        return [Graph(engine.bind(chain, node.queue)) for chain in others]

    def _steps(self, graph: Graph, callers: set[str]) -> list[Node]:
        nodes = [x.node for x in graph.positions if x.role == "work"]
        steps = [node for node in nodes if self.is_work(node)]
        for call in (call for node in nodes for call in self._mentions(node)):
            steps += self._steps(call, callers)
        for name in (x.step for x in nodes if x.kind == "child" and x.step not in callers):
            child = Graph(find_flow(self.registry.engine, name).chain)
            steps += self._steps(child, {*callers, name})
        return steps

    def _given(self, name: str) -> Estimate:
        job = self.registry.jobs.get(name)
        return (job and job.policy.of(EstimateOptions).estimate) or Estimate()

    def _estimate(self, job: str, graph: Graph) -> RunProfile:
        """Share a job's time among its steps, and its cost among those that pay, or else among all."""
        given, steps = self._given(job), {n: StepProfile() for n in range(len(graph.positions))}
        count, paying = len(self._work[job]), sum(bool(self.paid_call(x)) for x in self._work[job])
        for step, position in zip(steps.values(), graph.positions, strict=True):
            if position.role != "work":
                continue
            step.items = _DEFAULT_ITEMS if given.takes is given.cost is None else 1
            if not self.is_work(position.node):
                continue
            call = self.paid_call(position.node)
            usual = call.seconds if call else _DEFAULT_SECONDS
            step.seconds = usual if given.takes is None else given.takes / max(1, count)
            if given.cost is None:
                step.usd = call.price() if call else 0
            elif call or not paying:
                step.usd = given.cost / (paying or count or 1)
        calls = [call for position in graph.positions for call in self._mentions(position.node)]
        return RunProfile(steps, calls=[(call, self._estimate(job, call)) for call in calls])

    def _recent(self, name: str) -> list[RunRecord]:
        """Return the latest runs that did all their work, or found none."""
        runs = islice(self._past.history.runs(name), _RUNS_SCANNED) if self._past else ()
        finished = (x for x in runs if x["state"] in ("succeeded", "skipped") and "started" in x)
        return list(
            islice(
                (run for run in finished if not run.keys() & {"sample", "shadow"}), _RUNS_REPLAYED
            )
        )

    def _from_run(self, job: str, run: RunRecord, graph: Graph, guess: RunProfile) -> RunProfile:
        past = self._past
        assert past
        charges = list(past.spend.charges(run["id"])) if "spend" in run else []
        profile, steps = self._from_frame(run, "", graph, guess, charges)
        profile.silent, profile.calls = delivery_of(run).state == "silent", guess.calls
        for address, step in steps.items():
            if not (count := step.get("calls", 0)):
                continue
            prefix, weight = (
                f"{address}:{step.get('input_generation', 0)}:",
                max(1, count / _MAX_CALLS),
            )
            names = [f"{prefix}{int(n * weight)}" for n in range(min(count, _MAX_CALLS))]
            profile.calls = []
            for call in filter(None, past.history.fields(run["id"], "call", names).values()):
                inner = past.graph_of(run["id"], call["frame"])
                if not self._still_exists(inner):
                    continue
                own, _ = self._from_frame(
                    run, call["frame"], inner, self._estimate(job, inner), charges
                )
                for each in own.steps.values():
                    each.seconds, each.usd = each.seconds * weight, each.usd and each.usd * weight
                profile.calls.append((inner, own))
        return profile

    def _still_exists(self, graph: Graph) -> bool:
        nodes = (x.node for x in graph.positions if x.node.kind in ("step", "branch", "child"))
        return all(self.registry.engine.app.tasks.get(x.step) or x.step in tasks for x in nodes)

    def _from_frame(
        self, run: RunRecord, frame: str, graph: Graph, guess: RunProfile, charges: list[Charge]
    ) -> tuple[RunProfile, dict[str, StepRecord]]:
        """Match steps by name, since the flow may have changed. In an `each`, read the first item only."""
        assert self._past
        old = self._past.graph_of(run["id"], frame)
        addresses = [f"{n}{'.0' * position.depth}" for n, position in enumerate(old.positions)]
        found = self._past.history.fields(run["id"], "step", [frame + x for x in addresses])
        steps = {address.removeprefix(frame): step for address, step in found.items()}
        costs = _costs(frame, old, steps, charges)
        seen: dict[str, list[StepProfile | None]] = defaultdict(list)
        for number, address in enumerate(addresses):
            step = steps.get(address, {})
            profile = StepProfile(
                seconds=max(0, step.get("ended", 0) - step.get("started", 1e18)) / 1000,
                usd=costs.get(number, 0),
                skips=run["state"] == step.get("state") == "skipped" and "started" in step,
                items=step.get("count", 0),
                branch=step.get("chosen"),
            )
            seen[old.positions[number].node.name].append(profile if step else None)
        profiles = {}
        for number, position in enumerate(graph.positions):
            same_name = seen[position.node.name]
            profile = profiles[number] = (same_name.pop(0) if same_name else None) or guess.steps[
                number
            ]
            if position.node.kind != "step":  # its time is that of the steps inside it
                profiles[number] = replace(profile, seconds=0, skips=False)
        return RunProfile(profiles), steps


def _costs(
    own: str, graph: Graph, steps: dict[str, StepRecord], charges: list[Charge]
) -> dict[int, float | None]:
    """Return each node's mean cost in a frame. A step that returned a canvas bears that one's costs."""
    callers = {x["frame"]: address for address, x in steps.items() if "frame" in x}
    # The frames of a loop are not all read, and go to the step that began it.
    is_of_function = own or any("calls" in step for step in steps.values())
    other = None if is_of_function else next(iter(callers.values()), "0")
    paid: dict[int, list[float | None]] = defaultdict(list)
    for charge in charges:
        frame = split_address(charge.address)[0]
        if address := charge.address if frame == own else callers.get(frame, other):
            paid[split_address(address)[1]] += [use.usd for use in charge.uses]
    return {
        number: None
        if None in amounts
        else sum(filter(None, amounts)) / _run_count(graph, number, steps)
        for number, amounts in paid.items()
    }


def _run_count(graph: Graph, number: int, steps: dict[str, StepRecord]) -> int:
    """Return how often a node ran, going by the size of every `each` around it."""
    addresses = (f"{x}{'.0' * graph.positions[x].depth}" for x in enclosing_eaches(graph, number))
    return math.prod(steps.get(address, {}).get("count") or 1 for address in addresses)
