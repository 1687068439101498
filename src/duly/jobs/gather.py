"""A `hydrate` that is a table of sources: they run side by side, and the work gets them all."""

import re
import shutil
from collections.abc import Mapping
from typing import Any

from celery import group

from duly.celery import registry
from duly.celery.canvas import compile_canvas
from duly.celery.steps import step
from duly.errors import DefinitionError, Skip, suggest
from duly.graph import Chain
from duly.jobs import command
from duly.jobs.silence import is_empty
from duly.worker import sampling
from duly.worker.context import current_attempt


@step(name="duly.gather")
def gather(outputs: list[Any], names: list[str], whole: bool = False) -> dict[str, Any]:
    """With `whole`, a later stage shortens the lists for a sample."""
    attempt = current_attempt()
    attempt.hides_secrets = True
    if all(map(is_empty, outputs)):
        raise Skip("its `hydrate` steps found nothing")
    outputs = outputs if whole else sampling.first_of_lists(attempt, outputs)
    return dict(zip(names, outputs, strict=True))


def gather_chain(
    sources: Mapping[str, str],
    broken: Mapping[str, str],
    shell: Mapping[str, object] | None = None,
    *,
    whole: bool = False,
) -> Chain:
    """`broken` has the modules that did not load, and `shell` the options of shell lines."""
    calls = [
        registry.tasks[source].signature(immutable=True)
        if _is_step(source, broken)
        else command.source.si({"line": source, **(shell or {})}, name)
        for name, source in sources.items()
    ]
    options = {"whole": True} if whole else {}
    return compile_canvas(group(calls) | gather.s(list(sources), **options), "hydrate")


def _is_step(source: str, broken: Mapping[str, str]) -> bool:
    """One plain word that names neither a step nor a program is taken for a misspelt step."""
    if source in registry.tasks:
        return True
    if not re.fullmatch(r"[\w.-]*", source) or (not broken and shutil.which(source)):
        return False
    hint = suggest(source, registry.tasks) + "".join(f" {file} did not load." for file in broken)
    raise DefinitionError(
        f"`hydrate` names {source!r}, which is no step, flow or program.{hint}", option="hydrate"
    )
