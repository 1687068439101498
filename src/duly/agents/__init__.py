"""Model steps, and the work of prompt jobs."""

from duly.errors import DefinitionError
from duly.graph import Chain
from duly.policies.jobs import JobPolicy
from duly.policies.settings import Settings


def prompt_work(name: str, policy: JobPolicy, settings: Settings) -> Chain:
    """Return the nodes that do a prompt job's work."""
    raise DefinitionError(
        "this version of duly cannot run a prompt. Give the job a command or a flow."
    )
