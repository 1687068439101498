"""What stands in for the work: how long each step takes and what it costs, by history or estimate."""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

from duly import extras
from duly.agents.prompts import Prompt, instructions, tier_of
from duly.graph import Graph, Node
from duly.jobs.catalogue import Catalogue
from duly.jobs.job import find_flow
from duly.ledger import Ledger, Record
from duly.ledger.work import split_address
from duly.operations.history.deliveries import delivery_of
from duly.policies.estimates import Estimate
from duly.policies.prompts import PROMPT_ARGUMENT

_PAST_RUNS, _LOOKED_AT = 20, 100
# What is assumed where there is neither history nor an `estimate`.
_STEP_SECONDS, _MODEL_SECONDS, _ITEMS = 2, 30, 3
_DATA_TOKENS, _REPLY_TOKENS = 4000, 1000


@dataclass
class Part:
    """What one node does, each time that it runs."""

    seconds: float = 0
    usd: float | None = 0  # None if its model has no price
    skips: bool = False
    items: int = 1  # of an each
    place: int | None = 0  # the branch that it chooses


@dataclass
class Course:
    """One run's parts, by their nodes' numbers."""

    parts: dict[int, Part] = field(default_factory=dict)
    idle: bool = False  # its first step finds no work
    silent: bool = False  # its output is sent to nobody


def is_work(node: Node) -> bool:
    """False for the stages that duly puts around the work."""
    own = node.step.startswith("duly.") and node.step not in ("duly.command", "duly.refresh_tokens")
    return node.kind in ("step", "branch") and (PROMPT_ARGUMENT in node.kwargs or not own)


def prompt_of(node: Node) -> Prompt | None:
    return (
        Prompt.model_validate(node.kwargs[PROMPT_ARGUMENT])
        if PROMPT_ARGUMENT in node.kwargs
        else None
    )


class Parts:
    """Gives each simulated run its course: that of a recent real run, or else one made of estimates."""

    def __init__(self, catalogue: Catalogue, past: Ledger | None) -> None:
        self._catalogue, self._past = catalogue, past
        self._known: dict[tuple[str, str, str], tuple[list[Course], Course]] = {}
        self._work: dict[str, list[Node]] = {}  # each job's steps, with those of its child flows
        self._turns: dict[str, int] = defaultdict(int)
        self.remembered: dict[str, int] = {}  # how many real runs stand behind each name

    def course(self, job: str, name: str, graph: Graph) -> Course:
        """`name` is the job's own, or that of a flow which it has called."""
        if job not in self._work:
            self._work[job] = self._steps(graph, {name})
        if (key := (job, name, graph.hash)) not in self._known:
            guess = self._estimate(job, graph)
            real = [self._recall(run, graph, guess) for run in self._recent(name)]
            self._known[key], self.remembered[name] = (real, guess), len(real)
        real, guess = self._known[key]
        self._turns[name] += 1
        if real:
            return real[self._turns[name] % len(real)]
        return Course(guess.parts, idle=name == job and random.random() < self._given(job).idle)

    def _steps(self, graph: Graph, callers: set[str]) -> list[Node]:
        nodes = [x.node for x in graph.positions if x.role == "work"]
        steps = [node for node in nodes if is_work(node)]
        for name in (x.step for x in nodes if x.kind == "child" and x.step not in callers):
            child = Graph(find_flow(self._catalogue.engine, name).chain)
            steps += self._steps(child, {*callers, name})
        return steps

    def _given(self, name: str) -> Estimate:
        job = self._catalogue.jobs.get(name)
        return (job and job.policy.estimate) or Estimate()

    def _estimate(self, job: str, graph: Graph) -> Course:
        given, parts = self._given(job), {n: Part() for n in range(len(graph.positions))}
        work, asking = (
            len(self._work[job]),
            sum(PROMPT_ARGUMENT in x.kwargs for x in self._work[job]),
        )
        for number, node in (
            (n, x.node) for n, x in enumerate(graph.positions) if x.role == "work"
        ):
            part, prompt = parts[number], prompt_of(node)
            part.items = _ITEMS if given.takes is given.cost is None else 1
            if not is_work(node):
                continue
            usual = _MODEL_SECONDS if prompt else _STEP_SECONDS
            part.seconds = usual if given.takes is None else given.takes / work
            if given.cost is None:
                part.usd = self._price(prompt) if prompt else 0
            elif prompt or not asking:
                part.usd = given.cost / (asking or work)
        return Course(parts)

    def _price(self, prompt: Prompt) -> float | None:
        if not extras.is_installed("ai"):
            return None
        from genai_prices import Usage

        from duly.agents.prices import cost

        settings = self._catalogue.settings
        if not (tier := tier_of(prompt, settings)):
            return None
        usage = Usage(
            input_tokens=len(instructions(prompt, self._catalogue.root)) // 4 + _DATA_TOKENS,
            output_tokens=min(_REPLY_TOKENS, tier.max_tokens or _REPLY_TOKENS),
        )
        return cost(tier.model, usage, settings)

    def _recent(self, name: str) -> list[Record]:
        """Return the latest runs that did all their work, or found none."""
        runs = islice(self._past.history.runs(name), _LOOKED_AT) if self._past else ()
        whole = (x for x in runs if x["state"] in ("succeeded", "skipped") and "started" in x)
        return list(
            islice((run for run in whole if not run.keys() & {"sample", "shadow"}), _PAST_RUNS)
        )

    def _recall(self, run: Record, graph: Graph, guess: Course) -> Course:
        """Match steps by name, since the flow may have changed. An each's first item stands for all."""
        assert self._past
        old = self._past.graphs.load(run["graph"])
        addresses = [f"{n}{'.0' * position.depth}" for n, position in enumerate(old.positions)]
        steps = self._past.history.fields(run["id"], "step", addresses)
        costs = self._costs(run, old, steps)
        seen: dict[str, list[Part | None]] = defaultdict(list)
        for number, address in enumerate(addresses):
            step = steps.get(address)
            part = step and Part(
                seconds=max(0, step.get("ended", 0) - step.get("started", 1e18)) / 1000,
                usd=costs.get(number, 0),
                skips=run["state"] == step["state"] == "skipped" and "started" in step,
                items=step.get("count", 0),
                place=step.get("place"),
            )
            seen[old.positions[number].node.name].append(part or None)
        parts = {}
        for number, position in enumerate(graph.positions):
            alike = seen[position.node.name]
            part = parts[number] = (alike.pop(0) if alike else None) or guess.parts[number]
            if position.node.kind != "step":  # its time is that of the steps inside it
                parts[number] = Part(0, part.usd, False, part.items, part.place)
        return Course(parts, silent=delivery_of(run).state == "silent")

    def _costs(
        self, run: Record, graph: Graph, steps: dict[str, Record]
    ) -> dict[int, float | None]:
        """Return what each node cost each time. A canvas's costs go to the step that returned it."""
        assert self._past
        callers = {x["frame"]: address for address, x in steps.items() if "frame" in x}
        paid: dict[int, list[float | None]] = defaultdict(list)
        for charge in self._past.spend.charges(run["id"]) if "spend" in run else ():
            frame = split_address(charge.address)[0]
            address = (
                callers.get(frame) or next(iter(callers.values()), "0") if frame else charge.address
            )
            paid[split_address(address)[1]] += [use.usd for use in charge.uses]
        return {
            number: None
            if None in amounts
            else sum(filter(None, amounts)) / _times(graph, number, steps)
            for number, amounts in paid.items()
        }


def _times(graph: Graph, number: int, steps: dict[str, Record]) -> int:
    """Return how often a node ran, going by the sizes of the eaches around it."""
    times, up = 1, graph.positions[number].up
    while up is not None:
        position = graph.positions[up]
        if position.node.kind == "each":
            times *= steps.get(f"{up}{'.0' * position.depth}", {}).get("count") or 1
        up = position.up
    return times
