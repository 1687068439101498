from duly.jobs.current import job_registry
from duly.web.dashboard import PageRequest, Panel
from duly_owners.settings import OwnedJob


def owner(request: PageRequest) -> str | None:
    job = job_registry(request.deployment).jobs.get(request.job)
    return job.policy.of(OwnedJob).owner if job else None


PANELS = [Panel("job", "Owner", owner)]
