"""`flow()`: a named canvas, which is itself a Celery task."""

import re
import sys
from collections.abc import Mapping
from typing import Any, Literal, Unpack

from celery.canvas import Signature

from duly.celery import registry
from duly.celery.canvas import compile_canvas
from duly.celery.engine import Engine
from duly.celery.extensions import app_extensions
from duly.celery.registry import Origin
from duly.celery.results import RunResult
from duly.celery.steps import AdmissionOptions, Seconds
from duly.celery.tasks import DurableTask
from duly.errors import DefinitionError, NotFound, suggest
from duly.graph.nodes import all_nodes
from duly.graph.semaphores import RunPolicy


class FlowOptions(AdmissionOptions, total=False):
    fair: str
    rerun: bool
    budget: dict[str, float]
    cron: str
    every: Seconds
    tz: str
    input: Any
    overlap: Literal["skip", "queue", "replace", "allow"]
    max_late: Seconds
    on_failure: str
    exact: bool
    report: bool | str
    catch_up: Literal["latest", "all", "none"]


class Flow(DurableTask):
    plugin_options: Mapping[str, object]  # such as its schedule and its budget

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a run, as calling a Celery chain does."""
        return self.run(*args, **kwargs) if self._is_a_message() else self.apply_async(args, kwargs)

    def delay(self, /, *args: Any, **kwargs: Any) -> RunResult:
        """Start a run. The arguments go to the first steps."""
        return self.apply_async(args, kwargs)

    async def adelay(self, /, *args: Any, **kwargs: Any) -> RunResult:
        """`delay()`, for a coroutine."""
        return await self.aapply_async(args, kwargs)


def check_name(name: object) -> str:
    """A flow's or job's name goes into ids, file names and command lines, so it is kept plain."""
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise DefinitionError(
            f"{name!r} cannot be a name. Use up to 100 letters, digits, dots, dashes and underscores."
        )
    return name


def flow(name: str, canvas: Signature[Any], **options: Unpack[FlowOptions]) -> Flow:
    """Make a canvas durable under a name. With `cron` or `every` it is also a job."""
    where = f"Flow {check_name(name)!r}"
    given: dict[str, Any] = dict(options)
    for option in given.keys() - (known := FlowOptions.__optional_keys__):
        raise DefinitionError(f"{where}: unknown option {option!r}.{suggest(option, known)}")
    if given.pop("rerun", False) and isinstance(canvas, Signature):
        canvas = canvas.clone().set(rerun=True)  # type: ignore[call-arg]
    policy = RunPolicy.parse({k: given.pop(k) for k in RunPolicy.model_fields if k in given}, where)
    for extension in app_extensions.items if given else ():
        extension.check_flow(name, given)
    frame = sys._getframe(1)
    members = {
        "name": name,
        "chain": (chain := compile_canvas(canvas, name)),
        "eager_canvas": canvas if any(node.adopted for node in all_nodes(chain)) else None,
        "run_policy": policy,
        "plugin_options": given,
        "origin": Origin.of(frame),
        "__module__": frame.f_globals.get("__name__"),
    }
    task: Flow = type(name, (Flow,), members)()
    task.register()
    return task


def flow_names() -> set[str]:
    return {name for name, task in registry.tasks.items() if isinstance(task, Flow)}


def find_flow(engine: Engine, name: str) -> Flow:
    if isinstance(task := registry.tasks.get(name), Flow):
        return task
    unread = "".join(f" {file} did not load." for file in engine.broken)
    raise NotFound(f"No flow is named {name!r}.{suggest(name, flow_names())}{unread}")
