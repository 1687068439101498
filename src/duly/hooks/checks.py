"""`duly doctor` says whether each hook takes events."""

from duly.hooks import overview
from duly.operations.checks import Check, Finding, Findings, Level
from duly.operations.deployment import Deployment


def check_hooks(deployment: Deployment) -> Findings:
    for name, router in overview.routers(deployment).items():
        if not (reason := router.why_off()):
            yield Finding("hooks", "ok", f"The hook {name} takes events.")
        else:  # a hook with no secret has not been set up yet, so nobody sends to it
            level: Level = "warning" if router.hook.lacks() else "error"
            yield Finding("hooks", level, f"The hook {name} is off: {reason}")


CHECKS = [Check("hooks", check_hooks, 30)]
