"""A hook with the jobs that name it in `on`: all that is needed to admit its events."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from duly.agents import fault_of
from duly.agents.prompts import tier_of
from duly.errors import DefinitionError, InvalidValue, UsageError, suggest
from duly.events.contract import Contract
from duly.ledger.arrivals import Route, Target
from duly.policies.prompts import READING_TOOLS
from duly.policies.steps import DEFAULT_TIME_LIMIT

if TYPE_CHECKING:
    from duly.jobs.catalogue import Catalogue
    from duly.jobs.job import Job

_BATCH_WAIT, _DEBOUNCES = 60, 10  # `max_wait` by default: seconds, and so many debounces


class Wiring:
    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self.name, self.hook, self.catalogue = name, catalogue.settings.hook(name), catalogue
        self.jobs = [job for job in catalogue.jobs.values() if job.policy.on == name]
        self.pollers = [job for job in catalogue.jobs.values() if job.policy.polls == name]
        self.route = lru_cache(100)(self._route)  # senders choose the variants

    @cached_property
    def contract(self) -> Contract:
        return Contract(self.hook, self.catalogue.root)

    def check(self) -> None:
        """Raise what keeps it from taking events, other than its secret."""
        # An event that is acknowledged while one of its jobs cannot be read would never reach it.
        if faults := self.catalogue.faults_naming(self.name):
            raise DefinitionError(faults[0])
        if not self.jobs and not self.hook.emit:
            raise DefinitionError(f'no job names it. Give one on = "{self.name}".')
        if self.jobs and all(job.lacks for job in self.jobs):
            job = self.jobs[0]
            raise DefinitionError(f"job {job.name!r} needs {', '.join(job.lacks)}.")
        names, channels = [job.name for job in self.jobs], self.catalogue.settings.channels
        for name in set(self.hook.agents.values()) - set(names):
            raise DefinitionError(
                f'`agents` names {name!r}, which is no job with on = "{self.name}".'
            )
        for name in set(self.hook.destinations.values()) - set(channels):
            raise DefinitionError(
                f"`destinations` names no channel {name!r}.{suggest(name, channels)}"
            )
        for job in (x for x in self.jobs if x.name in self.hook.agents.values() and not x.lacks):
            for model in self.hook.models:
                try:
                    self._as_asked(job, {"model": model})
                except InvalidValue as error:
                    raise DefinitionError(f"`models` has {model!r}: {error}") from None
        self.contract  # noqa: B018
        self.route()

    def _route(self, variant: str | None = None) -> Route:
        """A variant is a JSON object: one `job` alone, and the options that its sender asks for."""
        jobs = [job for job in self.jobs if not job.lacks]
        if variant:
            name = (asked := from_json(variant)).pop("job")
            if not (jobs := [self._as_asked(job, asked) for job in jobs if job.name == name]):
                raise UsageError(f"Job {name!r} is off, or no longer on the hook {self.name!r}.")
        targets = [self._target(job) for job in jobs]
        safe = [target for job, target in zip(jobs, targets, strict=True) if _only_reads(job)]
        return replace(self.bare_route(), targets=targets, rehearsals=safe)

    def _as_asked(self, job: Job, asked: dict[str, Any]) -> Job:
        """A sender may choose among the hook's models, and lower a time limit but not raise it."""
        policy, settings = job.policy, self.catalogue.settings
        changes = {"deliver": asked.get("deliver", policy.deliver)}
        tier = tier_of(policy, settings) if is_prompted(job) else None
        if is_prompted(job):
            changes["thinking"] = asked.get("thinking", policy.thinking)
            if (model := asked.get("model")) in self.hook.models:
                changes["model"] = self.hook.models[model]
            elif model not in (None, policy.model, tier and tier.model):
                raise InvalidValue(f"model {model[:60]!r} is not among the hook's `models`.")
        if "timeout" in asked:
            most = policy.timeout or (tier and tier.timeout) or DEFAULT_TIME_LIMIT
            changes["timeout"] = min(asked["timeout"], most)
        policy = policy.model_copy(update=changes)
        fault = fault_of(policy, settings, self.catalogue.root)
        if fault and fault.option in asked:  # any other is not the sender's doing
            raise InvalidValue(str(fault))
        return replace(job, policy=policy)

    def bare_route(self, *targets: Target) -> Route:
        return Route(self.name, targets, shadow=self.hook.shadow, keep=self.hook.keep)

    def _target(self, job: Job) -> Target:
        policy = job.policy
        try:
            launch = job.as_follower(self.catalogue.engine)
        except UsageError as error:
            raise DefinitionError(f"{job.source}: job {job.name!r}: {error}") from None
        usual = _BATCH_WAIT if policy.batch else policy.debounce and _DEBOUNCES * policy.debounce
        ordered = policy.ordered or self.hook.session_keys
        return Target(
            launch,
            policy.backlog,
            policy.paused,
            ordered,
            policy.batch,
            policy.debounce,
            policy.max_wait or usual,
        )


def is_prompted(job: Job) -> bool:
    return not (job.policy.command or job.policy.flow)


def _only_reads(job: Job) -> bool:
    """Whether a job may run beside the one that it is to replace. A command or a step may act."""
    policy = job.policy
    prompted = is_prompted(job) and not policy.hydrate and policy.runner == "duly"
    return policy.harmless or (prompted and set(policy.tool_names) <= set(READING_TOOLS))
