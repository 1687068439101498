from duly.jobs.policy import JobPolicy


class OwnedJob(JobPolicy):
    owner: str = "nobody"


JOB_OPTIONS = [OwnedJob]
