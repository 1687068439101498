"""The steps and flows that this process has defined, and the app that they belong to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kombu.utils.imports import symbol_by_name

from duly.errors import DefinitionError

if TYPE_CHECKING:
    from duly.celery.engine import Engine
    from duly.celery.tasks import DurableTask

tasks: dict[str, DurableTask] = {}
engine: Engine | None = None
adopted: tuple[str, str | None] | None = None  # which app that was, and its broker


def add(task: DurableTask) -> None:
    """Register a step or a flow. Only a module that is run again may reuse a name."""
    other = tasks.get(task.name)
    if other and other.origin != task.origin and other.origin.lasting and task.origin.lasting:
        raise DefinitionError(
            f"The name {task.name!r} is given twice, at {other.origin} and {task.origin}. "
            "Rename one."
        )
    tasks[task.name] = task
    if engine:
        engine.register(task)


def current_engine() -> Engine:
    """Return the engine of the app that this process uses. Without one, load its workspace's."""
    if engine is None:
        load: Any = symbol_by_name("duly.app:load")
        load()
    assert engine is not None
    return engine
