"""Routes one hook's events to the jobs that name it in `on`."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from duly.delivery.settings import DeliverySettings
from duly.errors import DefinitionError, DulyError, InvalidValue, UsageError, suggest
from duly.graph.step_policy import DEFAULT_TIME_LIMIT
from duly.hooks.auth import Authenticator
from duly.hooks.contract import Contract
from duly.hooks.event_log import Route, Target
from duly.hooks.settings import EventOptions, HookSettings

if TYPE_CHECKING:
    from duly.jobs.job import Job
    from duly.jobs.registry import JobRegistry

# The default `max_wait`: in seconds for a batch, and as a multiple of `debounce`.
_BATCH_WAIT, _DEBOUNCES = 60, 10


class Router:
    def __init__(self, registry: JobRegistry, name: str) -> None:
        self.name, self.registry = name, registry
        self.hook = registry.settings.of(HookSettings).hook(name)
        jobs = registry.jobs.values()
        self.jobs = [job for job in jobs if job.policy.of(EventOptions).on == name]
        self.pollers = [job for job in jobs if job.policy.of(EventOptions).polls == name]
        self.route = lru_cache(100)(self._route)  # bounded, because senders choose the variants

    @cached_property
    def contract(self) -> Contract:
        return Contract(self.hook, self.registry.root)

    def why_off(self) -> str | None:
        try:
            Authenticator(self.hook)
            self.check()
        except DulyError as error:
            return str(error)
        return None

    def check(self) -> None:
        """Raise what keeps it from taking events, other than its secret."""
        # An event that is acknowledged while one of its jobs cannot be read would never reach it.
        if faults := self.registry.faults_with("on", self.name):
            raise DefinitionError(faults[0])
        if not self.jobs and not self.hook.emit:
            raise DefinitionError(f'no job names it. Give one on = "{self.name}".')
        if self.jobs and all(job.lacks for job in self.jobs):
            job = self.jobs[0]
            raise DefinitionError(f"job {job.name!r} needs {', '.join(job.lacks)}.")
        names = [job.name for job in self.jobs]
        channels = self.registry.settings.of(DeliverySettings).channels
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
                    self._with_overrides(job, {"model": model})
                except InvalidValue as error:
                    raise DefinitionError(f"`models` has {model!r}: {error}") from None
        self.contract  # noqa: B018  loads the schema
        self.route()

    def _route(self, variant: str | None = None) -> Route:
        """A variant, from an OpenClaw request, is JSON: one `job`, and overrides of its options."""
        jobs = [job for job in self.jobs if not job.lacks]
        if variant:
            name = (overrides := from_json(variant)).pop("job")
            jobs = [self._with_overrides(job, overrides) for job in jobs if job.name == name]
            if not jobs:
                raise UsageError(f"Job {name!r} is off, or no longer on the hook {self.name!r}.")
        targets = [self._target(job) for job in jobs]
        safe = [target for job, target in zip(jobs, targets, strict=True) if _is_read_only(job)]
        return replace(self.route_to(), targets=targets, shadow_targets=safe)

    def _with_overrides(self, job: Job, overrides: dict[str, Any]) -> Job:
        """A sender may choose among the hook's models, and lower a time limit but not raise it."""
        defaults, changes = job.defaults(), {k: overrides[k] for k in ["deliver"] if k in overrides}
        if is_prompted(job):
            changes |= {k: overrides[k] for k in ["thinking"] if k in overrides}
            if (model := overrides.get("model")) in self.hook.models:
                changes["model"] = self.hook.models[model]
            elif model not in (None, dict(job.policy).get("model"), defaults.get("model")):
                raise InvalidValue(f"model {model[:60]!r} is not among the hook's `models`.")
        if "timeout" in overrides:
            most: Any = job.policy.timeout or defaults.get("timeout") or DEFAULT_TIME_LIMIT
            changes["timeout"] = min(overrides["timeout"], most)
        job = replace(job, policy=job.policy.model_copy(update=changes))
        # A fault in any other option is not the sender's doing.
        if (fault := job.fault()) and fault.option in overrides:
            raise InvalidValue(str(fault))
        return job

    def route_to(self, *targets: Target) -> Route:
        """With no targets, events are only recorded."""
        return Route(self.name, targets, shadow=self.hook.shadow, keep=self.hook.keep)

    def _target(self, job: Job) -> Target:
        policy = job.policy.of(EventOptions)
        try:
            new_run = job.as_follower(self.registry.engine)
        except UsageError as error:
            raise DefinitionError(f"{job.source}: job {job.name!r}: {error}") from None
        usual = _BATCH_WAIT if policy.batch else policy.debounce and _DEBOUNCES * policy.debounce
        ordered = policy.ordered or self.hook.session_keys
        return Target(
            new_run,
            policy.backlog,
            policy.paused,
            ordered,
            policy.batch,
            policy.debounce,
            policy.max_wait or usual,
        )


def is_prompted(job: Job) -> bool:
    return not (job.policy.command or job.policy.flow)


def _is_read_only(job: Job) -> bool:
    """Whether a job is safe to run in shadow mode. A command or a step may have side effects."""
    reads = is_prompted(job) and not job.policy.hydrate and not job.side_effects()
    return job.policy.harmless or reads
