"""The kind of channel that opens a pull request from a run's capsule."""

from typing import Annotated

from pydantic import Field

from duly.capsules.settings import CapsuleOptions
from duly.delivery.extensions import Channel, Message, Secret, Sender
from duly.jobs.policy import JobPolicy


class PullRequestChannel(Channel):
    key = "pull_request"
    host = "same"  # where the capsule is
    takes_alerts = False

    pull_request: Annotated[str, Field(pattern=r"^([\w.-]+/[\w.-]+|\$\{\w+\})$")]
    """A GitHub `OWNER/REPO` to open pull requests in."""
    token: Secret = "${GITHUB_TOKEN}"
    """GitHub's token."""
    api: Annotated[str, Field(pattern=r"^(https?://|\$\{)")] = "https://api.github.com"

    @property
    def is_idempotent(self) -> bool:
        """A push can be repeated, and the sender looks for the pull request before it opens one."""
        return True

    def job_fault(self, job: JobPolicy) -> str | None:
        if (capsule := job.of(CapsuleOptions).capsule) and capsule.repo:
            return None
        return 'opens a pull request, so the job needs a worktree: capsule = { repo = "PATH" }'

    def sender(self, name: str, message: Message) -> Sender:
        from duly.capsules.pull_requests import PullRequestSender  # requests is slow to import

        return PullRequestSender(name, self, message)


CHANNELS = [PullRequestChannel]
