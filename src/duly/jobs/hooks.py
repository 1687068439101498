"""A hook with the jobs that name it in `on`: all that is needed to admit its events."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from duly.errors import DefinitionError, UsageError, suggest
from duly.events.contract import Contract
from duly.ledger.arrivals import Route, Target
from duly.policies.prompts import READING_TOOLS

if TYPE_CHECKING:
    from duly.jobs.catalogue import Catalogue
    from duly.jobs.job import Job

_BATCH_WAIT, _DEBOUNCES = 60, 10  # `max_wait` by default: seconds, and so many debounces


class Wiring:
    def __init__(self, catalogue: Catalogue, name: str) -> None:
        self.name, self.hook, self.catalogue = name, catalogue.settings.hook(name), catalogue
        self.jobs = [job for job in catalogue.jobs.values() if job.policy.on == name]
        self.pollers = [job for job in catalogue.jobs.values() if job.policy.polls == name]
        self._routes: dict[str | None, Route] = {}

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
        self.contract  # noqa: B018
        self.route()

    def route(self, variant: str | None = None) -> Route:
        """A variant is "JOB" for one job alone, "JOB CHANNEL" to deliver there, or "JOB " not to."""
        if variant not in self._routes:
            jobs = [job for job in self.jobs if not job.lacks]
            if variant:
                name, redirected, channel = variant.partition(" ")
                jobs = [_sent_to(x, channel) if redirected else x for x in jobs if x.name == name]
                if not jobs:
                    raise UsageError(
                        f"Job {name!r} is off, or no longer on the hook {self.name!r}."
                    )
            targets = [self._target(job) for job in jobs]
            safe = [target for job, target in zip(jobs, targets, strict=True) if _only_reads(job)]
            self._routes[variant] = replace(self.bare_route(), targets=targets, rehearsals=safe)
        return self._routes[variant]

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


def _sent_to(job: Job, channel: str) -> Job:
    policy = job.policy.model_copy(update={"deliver": [channel] if channel else []})
    return replace(job, policy=policy)


def _only_reads(job: Job) -> bool:
    """Whether a job may run beside the one that it is to replace. A command or a step may act."""
    policy = job.policy
    prompted = not (policy.command or policy.flow or policy.hydrate) and policy.runner == "duly"
    return policy.harmless or (prompted and set(policy.tool_names) <= set(READING_TOOLS))
