"""A `hydrate` that is a table of steps or flows: they run side by side, and the work gets them all."""

from collections.abc import Mapping
from typing import Any

from celery import group

from duly.celery import registry
from duly.celery.canvas import compile_canvas
from duly.celery.steps import step
from duly.errors import DefinitionError, Skip, suggest
from duly.graph import Chain
from duly.jobs.silence import is_empty
from duly.worker import sampling
from duly.worker.context import current_attempt


@step(name="duly.gather")
def gather(outputs: list[Any], names: list[str]) -> dict[str, Any]:
    if all(map(is_empty, outputs)):
        raise Skip("its `hydrate` steps found nothing")
    return dict(zip(names, sampling.first_of_lists(current_attempt(), outputs), strict=True))


def gather_chain(sources: Mapping[str, str], broken: Mapping[str, str]) -> Chain:
    """`broken` has the modules that did not load, any of which may hold a missing step."""
    for name in set(sources.values()) - registry.tasks.keys():
        unread = "".join(f" {file} did not load." for file in broken)
        hint = suggest(name, registry.tasks) + unread
        raise DefinitionError(
            f"`hydrate` names {name!r}, which is no step or flow.{hint}", option="hydrate"
        )
    calls = [registry.tasks[name].signature(immutable=True) for name in sources.values()]
    return compile_canvas(group(calls) | gather.s(list(sources)), "hydrate")
