"""Durable, scheduled workflows on Celery, Redis and RedBeat."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from duly.ai.durability import DulyDurability as DulyDurability
    from duly.ai.steps import ask
    from duly.budgets.meter import record_spend
    from duly.capsules.capsule import current_capsule
    from duly.celery.app import App, adopt
    from duly.celery.flows import Flow, flow
    from duly.celery.functions.api import aperform, now, patched, perform, rng, uuid4
    from duly.celery.primitives import Canvas, approval, branch, each, first, sleep, wait_for
    from duly.celery.results import RunResult, Update
    from duly.celery.steps import Step, step
    from duly.delivery.canvas import deliver
    from duly.errors import DulyError, Skip
    from duly.jobs.run_info import slot_time
    from duly.jobs.schedules import schedules
    from duly.oauth.steps import oauth_token, refresh_tokens
    from duly.worker.context import CurrentRun, current_run
    from duly.worker.control_flow import ItemError

# Names load on first use, so that `duly --help` does not wait for Celery and pydantic.
_HOMES = {
    "duly.budgets.meter": ("record_spend",),
    "duly.oauth.steps": ("oauth_token", "refresh_tokens"),
    "duly.ai.durability": ("DulyDurability",),
    "duly.ai.steps": ("ask",),
    "duly.celery.app": ("App", "adopt"),
    "duly.celery.primitives": (
        "Canvas",
        "approval",
        "branch",
        "each",
        "first",
        "sleep",
        "wait_for",
    ),
    "duly.celery.flows": ("Flow", "flow"),
    "duly.celery.results": ("RunResult", "Update"),
    "duly.celery.functions.api": ("aperform", "now", "patched", "perform", "rng", "uuid4"),
    "duly.worker.control_flow": ("ItemError",),
    "duly.celery.steps": ("Step", "step"),
    "duly.delivery.canvas": ("deliver",),
    "duly.errors": ("DulyError", "Skip"),
    "duly.jobs.run_info": ("slot_time",),
    "duly.jobs.schedules": ("schedules",),
    "duly.worker.context": ("CurrentRun", "current_run"),
    "duly.capsules.capsule": ("current_capsule",),
}

# DulyDurability is left out, or `from duly import *` would need the `ai` extra.
__all__ = [
    "App",
    "Canvas",
    "CurrentRun",
    "DulyError",
    "Flow",
    "ItemError",
    "RunResult",
    "Skip",
    "Step",
    "Update",
    "adopt",
    "aperform",
    "approval",
    "ask",
    "branch",
    "current_capsule",
    "current_run",
    "deliver",
    "each",
    "first",
    "flow",
    "now",
    "oauth_token",
    "patched",
    "perform",
    "record_spend",
    "refresh_tokens",
    "rng",
    "schedules",
    "sleep",
    "slot_time",
    "step",
    "uuid4",
    "wait_for",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(module), name)
        raise AttributeError(f"module 'duly' has no attribute {name!r}")
