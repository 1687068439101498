"""A job, and the ordinary flow that it compiles to.

when → hydrate → seen → setup → work → verify → remember → report → delivery → teardown

Plug-ins fill some of these stages; see extensions.py.
"""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from duly.celery.engine import Engine
from duly.celery.flows import find_flow
from duly.errors import DefinitionError, DulyError
from duly.graph import Chain, Graph, Node
from duly.graph.contracts import dump
from duly.graph.nodes import first_nodes, rewrite
from duly.graph.semaphores import Semaphore, StartPolicy, fill
from duly.jobs import command, rewinding, stages
from duly.jobs.extensions import JobDefinition, Plan, job_extensions
from duly.jobs.gather import gather_chain
from duly.jobs.records import JobAlerts
from duly.ledger import NewRun
from duly.ledger.records import URGENT_PRIORITY, Rewind


def as_arguments(given: object) -> tuple[list[Any], dict[str, Any]]:
    """Read a job's or the command line's input: a table names arguments, anything else is one."""
    if isinstance(given, dict):
        return [], given
    return [] if given is None else [given], {}


@dataclass(eq=False)
class Job(JobDefinition):
    followers: list[Job] = field(default_factory=list)  # the jobs that run `after` it
    lacks: list[str] = field(default_factory=list)  # unset settings, which keep it off

    def fault(self) -> DefinitionError | None:
        """Return what keeps it from running, which for a paused job is not an error yet."""
        try:
            for extension in job_extensions.items:
                extension.check_ready(self)
        except DefinitionError as error:
            return error
        return None

    def remarks(self) -> list[str]:
        fault = self.policy.paused and self.fault()
        remarks = [remark for x in job_extensions.items for remark in x.remarks(self)]
        return remarks + [f"it cannot run yet: {fault}"] * bool(fault)

    def delay(self, now: float) -> str | None:
        return "; ".join(filter(None, (x.delay(self, now) for x in job_extensions.items))) or None

    def side_effects(self) -> str | None:
        found = (x.side_effects(self) for x in job_extensions.items)
        return "runs a command" if self.policy.command else next(filter(None, found), None)

    def defaults(self) -> dict[str, object]:
        return {k: v for x in job_extensions.items for k, v in x.defaults(self).items()}

    def plan(self) -> Plan:
        plan = Plan(output_is_data=bool(self.policy.verify or self.followers))
        plan.has_followers = bool(self.followers)
        for extension in job_extensions.items:
            try:
                extension.plan(self, plan)
                plan.check()
            except DulyError:
                raise
            except Exception as error:
                raise DefinitionError(job_extensions.describe_failure(extension, error)) from error
        return plan

    def prepare_run(self, engine: Engine, given: object = None) -> NewRun:
        """Prepare a scheduled or manual run. `given` replaces or adds to the job's own input."""
        policy = self.policy
        if isinstance(given, dict) and isinstance(policy.input, dict) and not policy.trigger:
            given = policy.input | given
        is_piped = given is not None and (
            policy.trigger or (policy.after and not isinstance(given, dict))
        )
        args, kwargs = as_arguments(policy.input if given is None or is_piped else given)
        new_run = self._prepare_run(engine, args, kwargs, is_piped=bool(is_piped))
        if is_piped:  # `given` stands in for an event, or for the output of the job before it
            new_run.arguments = dump([[given], {}], "The input")
        if policy.overlap != "allow":
            same = dump([args, sorted(kwargs.items()), given if is_piped else None], "The input")
            name = f"overlap:{self.name}|{hashlib.sha256(same).hexdigest()[:8]}"
            new_run.semaphores = [
                Semaphore(kind="overlap", name=name, limit=1, rank=0, overlap=policy.overlap),
                *new_run.semaphores,
            ]
        return new_run

    def as_follower(self, engine: Engine) -> NewRun:
        """Prepare the run that an event or another job's success starts. `overlap` does not apply."""
        new_run = self._prepare_run(engine, *as_arguments(self.policy.input), is_piped=True)
        new_run.job = {**(new_run.job or {}), "paused": self.policy.paused}
        return new_run

    def prepare_replay(self, engine: Engine, arguments: bytes, gates: Chain) -> NewRun:
        """Prepare a run whose work gets these arguments, or the output of `gates` in place of its own."""
        policy = self.policy
        is_piped = bool(gates or policy.hydrate or policy.after or policy.trigger)
        args, kwargs = as_arguments(policy.input) if is_piped else from_json(arguments)[:2]
        new_run = self._prepare_run(engine, args, kwargs, is_piped=is_piped, gates=gates)
        new_run.arguments = arguments
        return new_run

    def first_of_work(self, engine: Engine) -> Node:
        flow = self.policy.flow
        return (find_flow(engine, flow).chain if flow else self._work(self.plan()))[0]

    def _prepare_run(
        self,
        engine: Engine,
        args: list[object],
        kwargs: dict[str, object],
        *,
        is_piped: bool,
        gates: Chain | None = None,
    ) -> NewRun:
        """With `is_piped`, the work's first argument is an event or another job's output."""
        policy, is_piped = self.policy, is_piped or bool(self.policy.hydrate)
        flow = find_flow(engine, policy.flow) if policy.flow else None
        semaphores = StartPolicy(lock=policy.lock).semaphores(self.name)
        if flow and not is_piped:
            new_run = engine.prepare_run(
                flow, _as_json(args), _as_json(kwargs), semaphores=semaphores
            )
        else:
            semaphores += flow.run_policy.semaphores(flow.name) if flow else []
            semaphores = [
                semaphore | {"name": fill(semaphore["name"], kwargs)} for semaphore in semaphores
            ]
            priority = flow.run_policy.priority if flow else None
            arguments = dump([args, kwargs], "The input")
            new_run = NewRun("", _PLACEHOLDER_GRAPH, arguments, semaphores, priority)
        plan = self.plan()
        queue = policy.queue or (flow.run_policy.queue if flow else None)
        work = engine.bind(flow.chain if flow else self._work(plan), queue, policy.timeout)
        for node in first_nodes(work) if flow and is_piped else ():
            node.from_text = True
            # The piped value is the first argument, so the job's own input is bound after it.
            node.args, node.kwargs = [*node.args, *_as_json(args)], node.kwargs | _as_json(kwargs)
        if is_piped and policy.after and not policy.hydrate and _asks_a_model(first_nodes(work)):
            plan.gates.append(stages.stage(command.has_data.name))
        work = [*work, *engine.bind(plan.after_work, queue)]
        new_run.name, new_run.tags = self.name, policy.tags
        gates = [*self._gates(engine, plan), *plan.gates] if gates is None else gates
        new_run.graph, new_run.rewind = self._with_stages(engine, plan, gates, work, queue)
        failure = self.settings.failure_policy(policy.on_failure)
        new_run.retry = failure.retry_spec()
        new_run.job = JobAlerts(on_failure=failure.then, urgent=plan.urgent, muted=plan.muted)
        if plan.urgent:
            new_run.priority = URGENT_PRIORITY
        if policy.flow:
            new_run.job["flow"] = policy.flow
        if plan.holds_followers:
            new_run.job["holds_followers"] = True
        new_run.followers = [job.as_follower(engine) for job in self.followers]
        return new_run

    def _with_stages(
        self, engine: Engine, plan: Plan, gates: Chain, work: Chain, queue: str | None
    ) -> tuple[Graph, Rewind | None]:
        """Put the stages around the work. Return the graph, and where a retry starts over."""
        policy = self.policy
        # Use the work's queue, since there may be no worker on the default one.
        queue = queue or next((node.queue for node in reversed(work) if node.queue), None)
        gates = engine.bind(gates, queue, policy.timeout)
        gates = rewrite(gates, lambda node: replace(node, host="preferred"))
        for node in () if policy.flow else [*gates, *work]:
            node.pins_host, node.host = policy.host_wait, "preferred"
        for node in work if plan.setup else ():
            node.host = "same"
        before = [*gates, *engine.bind(plan.setup, queue)]
        delivery = rewrite(plan.delivery, lambda node: replace(node, host=node.host or "any"))
        verify = stages.verify(policy, in_folder=bool(plan.setup))
        after = [
            *verify,
            *stages.remember(policy),
            *stages.report(policy),
            *delivery,
            *plan.teardown,
        ]
        graph = Graph([*before, *work, *engine.bind(after, queue)])
        setup = range(len(gates), len(before))
        return graph, rewinding.plan(graph, setup, range(len(before), len(before) + len(work)))

    def _gates(self, engine: Engine, plan: Plan) -> Chain:
        policy, chain = self.policy, []
        if policy.when:
            check = self._shell(command.when.name, policy.when)
            chain.append(replace(check, through=True))
        if isinstance(policy.hydrate, dict):
            shell = policy.shell_options()
            chain += gather_chain(policy.hydrate, engine.broken, shell, whole=bool(policy.seen))
        elif policy.hydrate:
            chain.append(self._shell(command.hydrate.name, policy.hydrate))
            flags = {"for_model": _asks_a_model([*plan.work, *self.nodes()]), "whole": policy.seen}
            chain[-1].kwargs = {name: True for name, is_set in flags.items() if is_set}
        return [*chain, *stages.seen(policy)]

    def _work(self, plan: Plan) -> Chain:
        if not self.policy.command:
            return plan.work
        node = self._shell(command.command.name, self.policy.command, "stdin")
        node.interrupted = "fail"  # a second try could repeat its side effects
        flags = {"in_capsule": bool(plan.setup), "is_data": plan.output_is_data}
        node.kwargs = {name: True for name, is_set in flags.items() if is_set}
        return [node]

    def _shell(self, step: str, line: str, *more: str) -> Node:
        spec = self.policy.shell_options(*more)
        return Node("step", step, [{"line": line, **spec}], immutable=True)


_PLACEHOLDER_GRAPH = Graph([Node("group")])


def _asks_a_model(nodes: Chain) -> bool:
    return any(x.asks_a_model(node) for node in nodes for x in job_extensions.items)


def _as_json(value: object) -> Any:
    return from_json(dump(value, "The input"))
