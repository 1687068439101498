"""Checks a job's `on`, and adds the steps of `polls` and `reconcile`."""

from collections.abc import Container, Mapping

from duly.delivery.settings import DeliverySettings
from duly.graph import Node
from duly.hooks import steps
from duly.hooks.settings import EventOptions, HookSettings
from duly.jobs.extensions import JobDefinition, JobExtension, Plan
from duly.jobs.settings import JobSettings


class Events(JobExtension):
    setting_references = (("hooks", "*", "agents", "*"),)

    def check(self, job: JobDefinition) -> None:
        for option in ("on", "polls", "reconcile"):
            if name := getattr(job.policy.of(EventOptions), option):
                job.settings.of(HookSettings).hook(name, option)

    def check_references(
        self, settings: JobSettings, jobs: Mapping[str, JobDefinition], defined: Container[str]
    ) -> dict[str, str]:
        return {
            f"hooks.{name}.agents.{agent}": f"policies/: [hooks.{name}]: `agents` names {job!r}, "
            f'which is no job with on = "{name}".'
            for name, hook in settings.of(HookSettings).hooks.items()
            for agent, job in hook.agents.items()
            if job not in defined or (job in jobs and jobs[job].policy.of(EventOptions).on != name)
        } | {
            f"hooks.{name}.destinations.{to}": f"policies/: [hooks.{name}]: `destinations` names "
            f"no channel {channel!r}."
            for name, hook in settings.of(HookSettings).hooks.items()
            for to, channel in hook.destinations.items()
            if channel not in settings.of(DeliverySettings).channels
        }

    def plan(self, job: JobDefinition, plan: Plan) -> None:
        options = job.policy.of(EventOptions)
        if options.polls:
            plan.gates.append(Node("step", steps.poll.name, [options.polls], immutable=True))
        if options.reconcile:
            arguments = [options.reconcile, options.missing]
            plan.after_work.append(Node("step", steps.reconcile.name, arguments, immutable=True))
            plan.output_is_data = True

    def unset(self, job: JobDefinition) -> list[str]:
        hook = job.policy.of(EventOptions).on
        return job.settings.of(HookSettings).hook(hook).lacks() if hook else []


JOB_EXTENSIONS = [Events()]
