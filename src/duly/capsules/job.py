"""Gives a job that sets `capsule` a stage that makes one, and a stage that removes it."""

from duly.capsules import capsule, steps
from duly.capsules.settings import CapsuleOptions
from duly.config.needs import unset
from duly.jobs.extensions import Isolation, JobDefinition, JobExtension, Plan, WorkFolder
from duly.jobs.stages import stage


class Capsules(JobExtension):
    def plan(self, job: JobDefinition, plan: Plan) -> None:
        if policy := job.policy.of(CapsuleOptions).capsule:
            options = policy.model_dump(exclude_defaults=True)
            build = stage(steps.build.name, policy=options, tz=job.policy.tz or "UTC")
            release = stage(steps.release.name)
            build.pins_host = job.policy.host_wait
            build.host = release.host = "preferred"
            plan.setup.append(build)
            plan.teardown.append(release)

    def unset(self, job: JobDefinition) -> list[str]:
        return unset(job.policy.of(CapsuleOptions).capsule)

    def isolation(self, job: JobDefinition) -> Isolation | None:
        policy = job.policy.of(CapsuleOptions).capsule
        return Isolation(not policy.sandbox or policy.sandbox.network) if policy else None

    def current_folder(self) -> WorkFolder | None:
        return capsule.current()


JOB_EXTENSIONS = [Capsules()]
