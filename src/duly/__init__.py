"""Durable, scheduled workflows on Celery, Redis and RedBeat."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duly.agents.meter import record_spend
    from duly.agents.oauth import oauth_token, refresh_tokens
    from duly.agents.steps import ask
    from duly.app import App, adopt
    from duly.celery.controls import Canvas, ItemError, approval, branch, each, sleep, wait_for
    from duly.celery.flows import Flow, flow
    from duly.celery.steps import Step, step
    from duly.delivery import deliver
    from duly.errors import DulyError, Skip
    from duly.jobs.times import slot_time
    from duly.runtime.context import CurrentRun, current_run
    from duly.stages.capsules import current_capsule

# Names load on first use, so that `duly --help` does not wait for Celery and pydantic.
_HOMES = {
    "duly.agents.meter": ("record_spend",),
    "duly.agents.oauth": ("oauth_token", "refresh_tokens"),
    "duly.agents.steps": ("ask",),
    "duly.app": ("App", "adopt"),
    "duly.celery.controls": (
        "Canvas",
        "ItemError",
        "approval",
        "branch",
        "each",
        "sleep",
        "wait_for",
    ),
    "duly.celery.flows": ("Flow", "flow"),
    "duly.celery.steps": ("Step", "step"),
    "duly.delivery": ("deliver",),
    "duly.errors": ("DulyError", "Skip"),
    "duly.jobs.times": ("slot_time",),
    "duly.runtime.context": ("CurrentRun", "current_run"),
    "duly.stages.capsules": ("current_capsule",),
}

__all__ = [
    "App",
    "Canvas",
    "CurrentRun",
    "DulyError",
    "Flow",
    "ItemError",
    "Skip",
    "Step",
    "adopt",
    "approval",
    "ask",
    "branch",
    "current_capsule",
    "current_run",
    "deliver",
    "each",
    "flow",
    "oauth_token",
    "record_spend",
    "refresh_tokens",
    "sleep",
    "slot_time",
    "step",
    "wait_for",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'duly' has no attribute {name!r}")
