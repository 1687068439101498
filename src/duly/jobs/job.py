"""A job, and the ordinary flow that it compiles to.

when → hydrate → capsule → work → verify → report → approve → deliver
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from duly import delivery
from duly.agents import prompt_work
from duly.celery import registry
from duly.celery.engine import Engine
from duly.celery.flows import Flow
from duly.errors import NotFound, suggest
from duly.graph import Chain, Graph, Node
from duly.graph.contracts import dump
from duly.graph.nodes import first_nodes, rewrite
from duly.jobs import command, listings
from duly.jobs.sources import gathering
from duly.ledger import Launch, Record
from duly.policies.gates import Admission, Gate, fill
from duly.policies.jobs import JobPolicy
from duly.policies.settings import Settings
from duly.stages import nodes, rewinding


def as_arguments(given: Any) -> tuple[list[Any], dict[str, Any]]:
    """Read a job's or the command line's input: a table names arguments, anything else is one."""
    if isinstance(given, dict):
        return [], given
    return [] if given is None else [given], {}


def flow_names() -> set[str]:
    return {name for name, task in registry.tasks.items() if isinstance(task, Flow)}


def find_flow(engine: Engine, name: str) -> Flow:
    if isinstance(task := registry.tasks.get(name), Flow):
        return task
    unread = "".join(f" {file} did not load." for file in engine.broken)
    raise NotFound(f"No flow is named {name!r}.{suggest(name, flow_names())}{unread}")


@dataclass(eq=False)
class Job:
    name: str
    policy: JobPolicy
    source: str  # the file that defines it
    settings: Settings
    followers: list[Job] = field(default_factory=list)  # the jobs that run `after` it
    lacks: list[str] = field(default_factory=list)  # unset settings, which keep it off

    def launch(self, engine: Engine, given: Any = None) -> Launch:
        """Prepare a run for a slot or a person, with the job's own input unless other is given."""
        policy = self.policy
        if isinstance(given, dict) and isinstance(policy.input, dict) and not policy.on:
            given = policy.input | given
        fed = given is not None and (policy.on or (policy.after and not isinstance(given, dict)))
        args, kwargs = as_arguments(policy.input if given is None or fed else given)
        launch = self._launch(engine, args, kwargs, fed=bool(fed))
        if fed:  # by hand, in place of an event, or of the output of the job that it follows
            launch.arguments = dump([[given], {}], "The input")
        if policy.overlap != "allow":
            same = dump([args, sorted(kwargs.items()), given if fed else None], "The input")
            name = f"the last run of {self.name} ({hashlib.sha256(same).hexdigest()[:8]})"
            launch.gates = [Gate(name=name, limit=1, rank=0, overlap=policy.overlap), *launch.gates]
        return launch

    def as_follower(self, engine: Engine) -> Launch:
        """Prepare the run that an event or another job's success starts. Overlap never drops one of these."""
        launch = self._launch(engine, *as_arguments(self.policy.input), fed=True)
        launch.job = {**(launch.job or {}), "paused": self.policy.paused}
        return launch

    def _launch(
        self, engine: Engine, args: list[Any], kwargs: dict[str, Any], *, fed: bool
    ) -> Launch:
        policy, fed = self.policy, fed or bool(self.policy.hydrate)
        flow = find_flow(engine, policy.flow) if policy.flow else None
        gates = Admission(lock=policy.lock).gates(self.name)
        if flow and not fed:
            launch = engine.launch(flow, _plain(args), _plain(kwargs), gates=gates)
        else:
            gates += flow.run_policy.gates(flow.name) if flow else []
            gates = [gate | {"name": fill(gate["name"], kwargs)} for gate in gates]
            priority = flow.run_policy.priority if flow else None
            launch = Launch("", _NO_GRAPH, dump([args, kwargs], "The input"), gates, priority)
        queue = policy.queue or (flow.run_policy.queue if flow else None)
        work = engine.bind(flow.chain if flow else self._work(), queue, policy.timeout)
        for node in first_nodes(work) if flow and fed else ():
            node.from_text = True
            # What comes in goes first, so the job's own input stands in the graph behind it.
            node.args, node.kwargs = [*node.args, *_plain(args)], node.kwargs | _plain(kwargs)
        work = [*work, *engine.bind(listings.after_work(policy), queue)]
        launch.name = self.name
        launch.graph, launch.rewind = self._staged(engine, work, queue)
        failure = self.settings.failure_policy(policy.on_failure)
        launch.job = {"on_failure": failure.model_dump()} if failure.model_fields_set else {}
        launch.job |= {"flow": policy.flow} if policy.flow else {}
        launch.job |= {"urgent": True} if policy.urgent else {}
        launch.job |= {} if policy.alerts else {"muted": True}
        launch.followers = [job.as_follower(engine) for job in self.followers]
        return launch

    def _staged(
        self, engine: Engine, work: Chain, queue: str | None
    ) -> tuple[Graph, Record | None]:
        """Put the stages around the work. Return the graph, and where a retry starts over."""
        policy = self.policy
        # Nobody need serve the default queue for a flow that has its own.
        queue = queue or next((node.queue for node in reversed(work) if node.queue), None)
        gating = engine.bind(self._gating(engine), queue, policy.timeout)
        gating = rewrite(gating, lambda node: replace(node, host="preferred"))
        for node in () if policy.flow else [*gating, *work]:
            node.anchors, node.host = policy.host_wait, "preferred"
        for node in work if policy.capsule else ():
            node.host = "same"
        before = [*gating, *engine.bind(nodes.capsule(policy), queue)]
        sending = rewrite(self._sending(), lambda node: replace(node, host=node.host or "any"))
        after = [*nodes.verify(policy), *nodes.report(policy), *sending, *nodes.release(policy)]
        graph = Graph([*before, *work, *engine.bind(after, queue)])
        return graph, rewinding.plan(graph, range(len(before), len(before) + len(work)))

    def _gating(self, engine: Engine) -> Chain:
        policy, chain = self.policy, []
        if policy.when:
            check = self._shell(command.when.name, policy.when)
            chain.append(replace(check, through=True))
        if isinstance(policy.hydrate, dict):
            chain += gathering(policy.hydrate, engine.broken)
        elif policy.hydrate:
            chain.append(self._shell(command.hydrate.name, policy.hydrate))
        return [*chain, *listings.after_hydrate(policy)]

    def _work(self) -> Chain:
        policy = self.policy
        if not policy.command:
            return prompt_work(self.name, policy, self.settings)
        node = self._shell(command.command.name, policy.command, "stdin")
        node.interrupted = "fail"  # it may have acted
        node.kwargs = {"in_capsule": True} if policy.capsule else {}
        channels = map(self.settings.channel, policy.deliver)
        for_programs = any(channel.kind in ("command", "webhook") for channel in channels)
        if policy.verify or policy.reconcile or self.followers or for_programs:
            node.kwargs["is_data"] = True
        return [node]

    def _sending(self) -> Chain:
        """Return the stages that follow the report."""
        return delivery.job_nodes(self.name, self.policy, self.settings)

    def _shell(self, step: str, line: str, *more: str) -> Node:
        options = {"shell", "user", "cwd", "env", "inherit_env", *more}
        spec = self.policy.model_dump(include=options, exclude_defaults=True)
        return Node("step", step, [{"line": line, **spec}], immutable=True)


_NO_GRAPH = Graph([Node("group")])


def _plain(value: Any) -> Any:
    return from_json(dump(value, "The input"))
