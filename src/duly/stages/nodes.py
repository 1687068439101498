"""The nodes that a job puts around its work. Each passes on the value that came to it."""

from typing import Any

from duly.graph import Chain, Node
from duly.policies.jobs import JobPolicy
from duly.stages import capsule_lifecycle, checks, reports


def capsule(policy: JobPolicy) -> Chain:
    if not policy.capsule:
        return []
    own = policy.capsule.model_dump(exclude_defaults=True)
    node = _stage(capsule_lifecycle.build.name, policy=own, tz=policy.tz or "UTC")
    node.anchors, node.host = policy.host_wait, "preferred"
    return [node]


def verify(policy: JobPolicy) -> Chain:
    if not policy.verify:
        return []
    options = {"shell", "user", "cwd", "env", "inherit_env"}
    node = _stage(
        checks.verify.name,
        checks=[check.model_dump(exclude_defaults=True) for check in policy.verify],
        shell={"line": "", **policy.model_dump(include=options, exclude_defaults=True)},
        tz=policy.tz or "UTC",
        in_capsule=bool(policy.capsule),
    )
    node.time_limit = policy.timeout
    # Checks of the output alone need none of the work's files.
    on_files = policy.capsule or any(x.command or x.python or x.file for x in policy.verify)
    node.host = "same" if on_files else "any"
    return [node]


def report(policy: JobPolicy) -> Chain:
    if not policy.report:
        return []
    path = {} if policy.report is True else {"path": policy.report}
    node = _stage(reports.report.name, tz=policy.tz or "UTC", **path)
    node.host = "preferred"
    return [node]


def release(policy: JobPolicy) -> Chain:
    node = _stage(capsule_lifecycle.release.name)
    node.host = "preferred"
    return [node] if policy.capsule else []


def _stage(step: str, **options: Any) -> Node:
    return Node("step", step, kwargs=options, immutable=True, through=True)
