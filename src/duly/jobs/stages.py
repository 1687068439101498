"""The nodes that a job puts around its work. Each passes on the value that came to it."""

from duly.graph import Chain, Node
from duly.jobs import reports
from duly.jobs import verify as checks
from duly.jobs.policy import JobPolicy
from duly.jobs.remember import remember as remember_step
from duly.jobs.seen import seen as seen_step


def seen(policy: JobPolicy) -> Chain:
    """Unlike the others, this stage passes on less than came to it."""
    options = {"field": policy.seen, "named": isinstance(policy.hydrate, dict)}
    return [Node("step", seen_step.name, kwargs=options, immutable=True)] if policy.seen else []


def remember(policy: JobPolicy) -> Chain:
    return [stage(remember_step.name, count=policy.remember)] if policy.remember else []


def verify(policy: JobPolicy, *, in_folder: bool) -> Chain:
    if not policy.verify:
        return []
    node = stage(
        checks.verify.name,
        checks=[check.model_dump(exclude_defaults=True) for check in policy.verify],
        shell={"line": "", **policy.shell_options()},
        tz=policy.tz or "UTC",
        in_capsule=in_folder,
    )
    node.time_limit = policy.timeout
    # Checks of the output alone need none of the work's files.
    on_files = in_folder or any(x.command or x.python or x.file for x in policy.verify)
    node.host = "same" if on_files else "any"
    return [node]


def report(policy: JobPolicy) -> Chain:
    if not policy.report:
        return []
    path = {} if policy.report is True else {"path": policy.report}
    node = stage(reports.report.name, tz=policy.tz or "UTC", **path)
    node.host = "preferred"
    return [node]


def stage(step: str, **options: object) -> Node:
    """Return a node that calls a step with these options, and passes on the value that came to it."""
    return Node("step", step, kwargs=options, immutable=True, through=True)
