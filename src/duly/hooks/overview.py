"""Finds a deployment's hooks, and lists them with their states."""

from dataclasses import dataclass

from duly.errors import NotFound
from duly.hooks.event_log import EventLog
from duly.hooks.router import Router
from duly.hooks.routes import may_have_hooks
from duly.hooks.settings import EventOptions, HookSettings
from duly.jobs.current import job_registry
from duly.operations.deployment import Deployment


@dataclass
class HookView:
    name: str
    auth: str
    state: str  # "on", "shadow" or "off"
    reason: str | None  # why it is off
    jobs: list[str]
    backlog: int  # their runs that have not ended


def routers(deployment: Deployment, *, fresh: bool = True) -> dict[str, Router]:
    """Read the hooks. In a workspace without any, this loads none of the user's code."""
    if deployment.app or not may_have_hooks(deployment.workspace):
        return {}
    registry = job_registry(deployment, fresh=fresh, dynamic=False)
    return {
        name: Router(registry, name) for name in sorted(registry.settings.of(HookSettings).hooks)
    }


def router_of(deployment: Deployment, name: str) -> Router:
    registry = job_registry(deployment)
    if name not in registry.settings.of(HookSettings).hooks and (job := registry.jobs.get(name)):
        options = job.policy.of(EventOptions)
        hook = options.on or options.polls or options.reconcile
        fix = f"Name its hook {hook!r}." if hook else "`duly retry RUN` repeats one of its runs."
        raise NotFound(f"{name!r} is a job, and events belong to hooks. {fix}")
    return Router(registry, name)


def hooks(deployment: Deployment) -> list[HookView]:
    views = []
    for name, router in routers(deployment, fresh=False).items():
        shadow, backlog, reason = router.hook.shadow, 0, router.why_off()
        jobs = [job.name for job in router.jobs]
        if deployment.has_history:
            log = EventLog(deployment.ledger.connection)
            shadow = log.is_shadow(name, in_file=shadow)
            backlog = sum(map(log.backlog, jobs))
        state = "off" if reason else "shadow" if shadow else "on"
        views.append(HookView(name, router.hook.auth, state, reason, jobs, backlog))
    return views
